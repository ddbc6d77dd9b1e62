"""Between the user's images and the networks' pixels: output sizes, their limits, and crops."""

from numbers import Integral
from typing import Any

from PIL import Image
from torch import Tensor

from camera import Camera, Size, check_image_size, compute_centre_crop
from nanonvs.errors import Refusal
from nanonvs.scenes.scene import Views, crop_and_resize, to_image, to_tensor

MAX_OUTPUT_PIXELS = 1024 * 1024
MAX_SIDE = 4096  # the small networks resize with one matrix for each side
MAX_ASPECT_RATIO = 4  # a longer photo is cropped


def resolve_output_size(config: Any, size: Any, photo_size: Size | None) -> Size:
    """`size` if it is (width, height). Otherwise the aspect ratio of `photo_size`, with `size` as the shorter side.

    That side is by default the photos' own, up to `config.largest_side`, or else the one of training.
    """
    if size is not None and not isinstance(size, Integral):
        return check_image_size("size", size)
    shape = config.image_size if photo_size is None else check_image_size("photo_size", photo_size)
    side = min(config.image_size)
    if size is not None:
        side = int(size)
    elif config.largest_side > side:
        side = min(*shape, config.largest_side)
    width, height = (round(side * min(n / min(shape), MAX_ASPECT_RATIO)) for n in shape)
    return width, height


def check_size(size: Size) -> None:
    if min(size) < 1 or size[0] * size[1] > MAX_OUTPUT_PIXELS:
        raise Refusal(f"size {size[0]}x{size[1]}: an image must have 1 to {MAX_OUTPUT_PIXELS:,} pixels (1024x1024)")
    if max(size) > MAX_SIDE:
        raise Refusal(f"size {size[0]}x{size[1]}: a side has at most {MAX_SIDE:,} pixels")


class Canvas:
    """Images have any `size`. Networks see them stretched to `network_size`, a multiple of their stride.

    Normalized intrinsics are the same for both.
    """

    def __init__(self, size: Size, stride: int) -> None:
        check_size(size)
        self.size = size
        self.network_size = size[0] + -size[0] % stride, size[1] + -size[1] % stride

    def crop_intrinsics(self, camera: Camera) -> Tensor:
        return compute_centre_crop(camera.normalized_K, self.size)[0]

    def preprocess_image(self, image: Image.Image, camera: Camera) -> tuple[Views, Tensor]:
        """The centre crop of an RGB image as the networks see it, and the crop's normalized box."""
        K, box = compute_centre_crop(camera.normalized_K, self.size)
        pixels = crop_and_resize(image, box, self.network_size)
        return Views(pixels[None], camera.c2w[None], K[None]), box

    def stretch_image(self, image: Image.Image, camera: Camera) -> Views:
        """The whole of an RGB image at the networks' size, whatever its shape."""
        pixels = to_tensor(image.resize(self.network_size, Image.Resampling.BICUBIC))
        return Views(pixels[None], camera.c2w[None], camera.normalized_K[None])

    def postprocess_image(self, pixels: Tensor) -> Image.Image:
        """From the networks' uint8 [3, H, W]."""
        return to_image(pixels).resize(self.size, Image.Resampling.LANCZOS)

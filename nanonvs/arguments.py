"""Validation and conversion of the Python interface's arguments. Each error is a Refusal that names the parameter."""

from math import isclose
from numbers import Integral, Real
from typing import Any, cast

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from camera import Camera
from nanonvs.errors import Refusal
from nanonvs.scenes.photos import to_rgb

ImageLike = Image.Image | np.ndarray | Tensor
MIN_NORMALIZED_FOCAL_LENGTH = 0.04  # a field of view of 171 degrees


def check_int(name: str, value: Any, low: int, high: int) -> int:
    if not isinstance(value, Integral):
        raise Refusal(f"{name} must be an integer, not {value!r}")
    check_float(name, value, low, high)
    return int(value)


def check_float(name: str, value: Any, low: float, high: float) -> float:
    if not (isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)):
        raise Refusal(f"{name} must be a number, not {value!r}")
    if not low <= cast(float, value) <= high:
        raise Refusal(f"{name} must be {low} to {high}, not {value}")
    return float(value)


def check_camera(camera: Any) -> Camera:
    """Also refuses a `size` that does not fit K. A size of (1, 1) stands for normalized intrinsics."""
    if not isinstance(camera, Camera):
        raise Refusal(f"camera must be a nanonvs.Camera(c2w, K, (width, height)), not {type(camera).__name__}")
    (width, height), (cx, cy) = camera.size, camera.K[:2, 2].tolist()
    if width * height > 1 and camera.normalized_K.diagonal().min() < MIN_NORMALIZED_FOCAL_LENGTH:
        raise Refusal(f"camera: K must be in pixels of its size {camera.size}, but fx is {camera.K[0, 0]:.3g}")
    is_transposed = isclose(2 * cx, height, rel_tol=0.03) and isclose(2 * cy, width, rel_tol=0.03)
    if is_transposed and not isclose(width, height, rel_tol=0.1):
        raise Refusal(f"camera: size must be (width, height), but K is centred on {(height, width)}, not {camera.size}")
    return camera


def convert_image(image: Any, camera: Camera) -> Image.Image:
    """An RGB image of the shape that `camera` describes. EXIF orientation is applied if that shape calls for it."""
    if not isinstance(image, Image.Image):
        image = _convert_array_to_image(_convert_to_tensor("image", image))
    if not _fits_camera(image.size, camera):
        upright = ImageOps.exif_transpose(image)
        if not _fits_camera(upright.size, camera):
            expected = "{}x{}".format(*camera.size) if camera.size != (1, 1) else "that shape turned by 90 degrees"
            raise Refusal(f"image is {image.width}x{image.height} (width x height), but its camera is for {expected}")
        image = upright
    return to_rgb(image)


def convert_depth(depth: Any) -> Tensor | None:
    """To float32 [H, W]."""
    if depth is None:
        return None
    tensor = _convert_to_tensor("depth", depth)
    if tensor.ndim == 3:
        tensor = tensor.squeeze(0 if len(tensor) == 1 else 2)
    if tensor.ndim != 2 or not tensor.numel():
        raise Refusal(f"depth must be [H, W], [1, H, W] or [H, W, 1], not {list(tensor.shape)}")
    return tensor.float()


def _fits_camera(size: tuple[int, int], camera: Camera) -> bool:
    """A resized copy fits. Normalized intrinsics also fit a stretched one, unless it is their shape transposed."""
    aspect = size[0] / size[1]
    if camera.size != (1, 1):
        return isclose(aspect, camera.size[0] / camera.size[1], rel_tol=0.02 + 1 / min(size))
    expected = float(camera.K[1, 1] / camera.K[0, 0])
    return isclose(aspect, expected, rel_tol=0.2) or not isclose(1 / aspect, expected, rel_tol=0.02)


def _convert_to_tensor(name: str, value: Any) -> Tensor:
    try:
        return value.detach().cpu() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError):
        raise Refusal(f"{name} must be a PIL image, an array or a tensor, not {type(value).__name__}") from None


def _convert_array_to_image(pixels: Tensor) -> Image.Image:
    is_rgb = pixels.ndim == 3 and 3 in (pixels.shape[0], pixels.shape[2]) and pixels.numel()
    if not (is_rgb and (pixels.dtype == torch.uint8 or pixels.is_floating_point())):
        raise Refusal(f"image must be uint8 or float, [H, W, 3] or [3, H, W], not {pixels.dtype} {list(pixels.shape)}")
    if pixels.is_floating_point():
        low, high = pixels.aminmax()
        if not -0.25 <= low <= high <= 1.25:  # bicubic resizing overshoots
            raise Refusal(f"image: float values must be 0 to 1, not {low:.3g} to {high:.3g}")
        pixels = (255 * pixels.float().clamp(0, 1)).round().byte()
    return Image.fromarray((pixels if pixels.shape[2] == 3 else pixels.permute(1, 2, 0)).numpy())

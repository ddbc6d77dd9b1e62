"""Images as one file: an MP4, or what Pillow can write. Each has a signature, which --overwrite checks."""

import importlib.util
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from fractions import Fraction
from pathlib import Path

from PIL import Image, PngImagePlugin

from camera import Size
from nanonvs.errors import import_optional
from nanonvs.scenes.photos import SIGNATURE
from nanonvs.scenes.photos import has_signature as has_signature

SUFFIXES = (".mp4", ".gif", ".png")
MAX_ANIMATION_PIXELS = 60_000_000  # Pillow builds an animation in memory, so a longer one shows every n-th frame

AddFrame = Callable[[Image.Image], None]


def can_write_mp4() -> bool:
    return importlib.util.find_spec("av") is not None


def create_png_signature() -> PngImagePlugin.PngInfo:
    text = PngImagePlugin.PngInfo()
    text.add_text("Software", SIGNATURE)
    return text


def open_animation(path: Path, size: Size, frame_count: int, fps: float) -> AbstractContextManager[AddFrame]:
    """Its value adds a frame, and leaving it completes the file. The suffix of `path` selects the format."""
    if path.suffix.lower() == ".mp4":
        return _open_mp4(path, size, fps)
    # A GIF counts in hundredths of a second, and browsers slow down one that is faster than 50 frames a second.
    stride = math.ceil(max(frame_count * math.prod(size) / MAX_ANIMATION_PIXELS, fps / 50))
    return _open_pillow_animation(path, stride, 10 * round(100 * stride / fps))


@contextmanager
def _open_pillow_animation(path: Path, stride: int, milliseconds: int) -> Iterator[AddFrame]:
    is_gif = path.suffix.lower() == ".gif"
    frames = []
    indices = itertools.count()

    def add_frame(image: Image.Image) -> None:
        if next(indices) % stride == 0:
            frames.append(image.quantize(method=Image.Quantize.FASTOCTREE) if is_gif else image)

    yield add_frame
    options = {"comment": SIGNATURE, "optimize": False} if is_gif else {"pnginfo": create_png_signature()}
    frames[0].save(path, None, save_all=True, append_images=frames[1:], duration=milliseconds, loop=0, **options)


@contextmanager
def _open_mp4(path: Path, size: Size, fps: float) -> Iterator[AddFrame]:
    """H.264 in 4:2:0, which every player takes. That needs even sides, so an odd one loses a pixel."""
    av = import_optional("av", "video")
    with av.open(str(path.absolute()), "w", format="mp4", options={"movflags": "faststart"}) as video:
        video.metadata["comment"] = SIGNATURE
        options = {"crf": "16", "preset": "veryfast"}  # a slower preset would take a large share of a view's time
        stream = video.add_stream("libx264", Fraction(fps).limit_denominator(1001), options)
        codec = stream.codec_context
        codec.width, codec.height = (side - side % 2 for side in size)
        codec.colorspace = codec.color_primaries = 1  # BT.709, which sRGB shares
        codec.color_trc = 13  # sRGB's transfer function (IEC 61966-2-1)
        codec.color_range = 1  # limited

        def add_frame(image: Image.Image) -> None:
            frame = av.VideoFrame.from_image(image.crop((0, 0, codec.width, codec.height)))
            video.mux(stream.encode(frame.reformat(format="yuv420p", dst_colorspace="ITU709")))

        yield add_frame
        video.mux(stream.encode())

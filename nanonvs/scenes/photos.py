"""Pixels from disk: listing and decoding photos and depth maps."""

import io
import os
import re
import struct
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from camera import Size
from nanonvs.errors import Refusal, import_optional
from nanonvs.scenes.colour import to_rgb

MAX_PIXELS = 80_000_000
HEIC_SUFFIXES = (".heic", ".heif", ".hif")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", *HEIC_SUFFIXES)
DOWNSCALE_SUFFIXES = ("", "_2", "_4", "_8")  # downloads often hold only a smaller copy, images_4/ for images/
STANDARD_IMAGE_DIRECTORIES = tuple(f"images{copy}" for copy in DOWNSCALE_SUFFIXES)


def get_natural_sort_key(name: str) -> list[Any]:
    """A sort key under which numbers count as numbers: 8.jpg comes before 10.jpg."""
    parts: list[Any] = re.split(r"(\d{1,100})", name)
    parts[1::2] = map(int, parts[1::2])
    return parts


def is_heic(name: object) -> bool:
    return str(name).lower().endswith(HEIC_SUFFIXES)


def list_images(folder: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[str]:
    """Names, sorted as text. A HEIC photo that lies beside its export is left out."""
    names = os.listdir(folder) if os.path.isdir(folder) else []
    names = sorted(name for name in names if name.lower().endswith(suffixes) and name[0] != ".")
    if heic := {name for name in names if name.lower().endswith(HEIC_SUFFIXES)}:
        exported = {name.rpartition(".")[0] for name in names if name not in heic}
        return [name for name in names if name not in heic or name.rpartition(".")[0] not in exported]
    return names


@contextmanager
def _open_image_file(source: Path | bytes, name: object) -> Iterator[Image.Image]:
    if isinstance(source, Path) and is_heic(source):
        import_optional("pillow_heif", "heic", f"{name} is a HEIC photo").register_heif_opener()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of odd tags, and of sizes, for which ours is the lower limit
            with Image.open(source if isinstance(source, Path) else io.BytesIO(source)) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                yield image
    except Image.DecompressionBombError:
        raise Refusal(f"{name}: more than the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except Refusal as cause:
        raise Refusal(f"{name}: {cause}") from None
    except (OSError, SyntaxError, ValueError, TypeError, EOFError, RuntimeError, OverflowError, struct.error) as error:
        raise Refusal(f"{name}: the image does not decode ({str(error).strip()})") from None


def _needs_exif_rotation(image: Image.Image, aspect: float, upright: bool) -> bool:
    """Whether to turn a photo as its EXIF tag says.

    Some tools compute cameras for the stored pixels, others for the turned ones. A quarter turn is settled
    by `aspect`, the camera's width over height. Otherwise `upright` decides.
    """
    orientation = image.getexif().get(ExifTags.Base.Orientation) if "exif" in image.info else None
    if orientation in (5, 6, 7, 8) and abs(aspect - 1) > 0.05:
        return image.width == image.height or (image.height > image.width) == (aspect > 1)
    return upright and orientation is not None


def open_image(
    source: Path | bytes,
    name: object,
    aspect: float = 1.0,
    side: int | None = None,
    upright: bool = True,
    longest: int | None = None,
) -> Image.Image:
    """A photo's pixels in sRGB, with none of its tags. For `aspect` and `upright`, see `_needs_exif_rotation`.

    With `side`, a large JPEG may come back reduced, to no less than that. With `longest`, no side is longer.
    """
    with _open_image_file(source, name) as image:
        if side := longest and longest * min(image.size) // max(image.size) or side:
            shrink = max(n for n in (1, 2, 4, 8) if n == 1 or all(x % n == 0 and x >= n * side for x in image.size))
            image.draft("RGB", (image.width // shrink, image.height // shrink))
        image.load()
        if longest:
            image.thumbnail((longest, longest))
        if _needs_exif_rotation(image, aspect, upright):
            ImageOps.exif_transpose(image, in_place=True)
        photo = to_rgb(image)
    photo.info = {}  # Pillow would write comments and XMP into every copy
    return photo


def map_in_threads(decode: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """`map`, on as many threads as torch has, and only a few items ahead. A loader's worker has one."""
    if (threads := torch.get_num_threads()) == 1:
        yield from map(decode, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        for batch in batched(items, 2 * threads):  # noqa: B911
            with warnings.catch_warnings(action="ignore"):  # threads would put each other's filters back
                done = list(pool.map(decode, batch))
            yield from done


def read_image_size(path: Path, aspect: float = 1.0, upright: bool = True) -> Size:
    """The size that `open_image` gives, from the file's header."""
    with _open_image_file(path, path) as image:
        is_sideways = _needs_exif_rotation(image, aspect, upright) and image.getexif()[ExifTags.Base.Orientation] in (
            5,
            6,
            7,
            8,
        )
        return image.size[::-1] if is_sideways else image.size


def read_focal_tags(path: Path) -> tuple[Any, Any]:
    """A photo's focal length in millimetres: as on 35 mm film, and the true one. Either may be None."""
    with _open_image_file(path, path) as image:
        tags = image.getexif().get_ifd(ExifTags.IFD.Exif) if "exif" in image.info else {}
        return tags.get(ExifTags.Base.FocalLengthIn35mmFilm), tags.get(ExifTags.Base.FocalLength)


def open_array(path: Path) -> np.ndarray:
    """An .npy file of real numbers, mapped and not yet read."""
    try:
        with warnings.catch_warnings(action="ignore"):
            array = np.lib.format.open_memmap(path, "r")
    except (ValueError, TypeError, EOFError, SyntaxError, OverflowError, TokenError):
        raise Refusal(f"{path}: damaged, or not an .npy array of numbers") from None
    if array.dtype.kind not in "fiu" or not array.ndim or array.size > MAX_PIXELS:
        raise Refusal(f"{path}: not an array of up to {MAX_PIXELS:,} real numbers")
    return array


def open_depth(path: Path, steps_per_unit: float = 1000) -> Tensor:
    """z [H, W], 0 in holes: an .npy of floats, or a 16-bit image (by default of millimetres, to give metres)."""
    if path.suffix.lower() == ".npy":
        depth = open_array(path).squeeze()
        if depth.ndim != 2 or depth.dtype.kind != "f":
            raise Refusal(f"{path}: a depth map is one 2-D array of floats")
        return torch.from_numpy(np.array(depth, np.float32))
    with _open_image_file(path, path) as image:
        if not image.mode.startswith("I"):
            raise Refusal(f"a depth map must be a 16-bit image in millimetres, not {image.mode}")
        steps = torch.from_numpy(np.array(image).astype(np.float32))
    return torch.where(steps == 65535, 0, steps / steps_per_unit)


def fingerprint_files(paths: Iterable[Path | None]) -> bytes:
    """Changes when one of these files does."""
    stats = [(str(path.absolute()), (stat := path.stat()).st_size, stat.st_mtime_ns) for path in paths if path]
    return repr(stats).encode()

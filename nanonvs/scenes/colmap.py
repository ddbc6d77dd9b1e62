"""COLMAP's sparse models, text or binary, as its doc/format.rst defines them.

pycolmap is not used to read them: it cuts names at a space, needs the points, and drops a last image that has
no line of keypoints.
"""

import os
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from nanonvs.errors import Refusal
from nanonvs.scenes.finder import find_files
from nanonvs.scenes.lens import UNDISTORT_ADVICE, Distortion
from nanonvs.scenes.photos import IMAGE_SUFFIXES, STANDARD_IMAGE_DIRECTORIES, list_images
from nanonvs.scenes.reading import NEWLINE_ADVICE, build_scene, check_frame_count, is_numeric_line, report_malformed
from nanonvs.scenes.scene import MAX_FRAMES, Scene

MAX_POINTS = 5000  # enough for the scene's median depth
MAX_MODEL_DEPTH = 3  # directories between a scene's and its model's, as in colmap/sparse/0
IMAGE_DIRECTORIES = ("images", "input", "photos", "frames", "rgb")  # a model does not record where its images are
CAMERA_MODELS = {  # by number: name and parameters. The others are fisheyes and panoramas
    0: ("SIMPLE_PINHOLE", "f cx cy"),
    1: ("PINHOLE", "f fy cx cy"),
    2: ("SIMPLE_RADIAL", "f cx cy k1"),
    3: ("RADIAL", "f cx cy k1 k2"),
    4: ("OPENCV", "f fy cx cy k1 k2 p1 p2"),
    6: ("FULL_OPENCV", "f fy cx cy k1 k2 p1 p2 k3 k4 k5 k6"),
    12: ("SIMPLE_DIVISION", "f cx cy division"),
    13: ("DIVISION", "f fy cx cy division"),
}
CAMERA_PARAMETERS = {key: names.split() for number, (name, names) in CAMERA_MODELS.items() for key in (number, name)}
CameraRecord = tuple[Sequence[float], Sequence[int], Distortion]  # fx fy cx cy in pixels, the size, and the lens


class ImageRecord(NamedTuple):
    name: str
    id: int
    camera: int
    pose: Sequence[float]  # world-to-camera: qw qx qy qz tx ty tz


def find_model_suffix(directory: Path) -> str | None:
    """.bin or .txt, or None if the directory holds no model."""
    for suffix in (".bin", ".txt"):
        if os.path.isfile(f"{directory}/cameras{suffix}") and os.path.isfile(f"{directory}/images{suffix}"):
            return suffix
    return None


def has_images(directory: Path) -> bool:
    """Whether a model under this directory would find its images here."""
    has_subdirectory = any(os.path.isdir(f"{directory}/{name}") for name in STANDARD_IMAGE_DIRECTORIES)
    return has_subdirectory or bool(list_images(directory))


def find_models(directory: Path, depth: int = MAX_MODEL_DEPTH) -> list[Path]:
    """The models in or under a scene's directory, the standard locations first. Nested scenes are skipped."""
    models = []
    with suppress(OSError), os.scandir(directory) as entries:
        children = [e.name for e in islice(entries, 2000 if depth else 0) if e.name[0] != "." and e.is_dir()]
        for name in sorted(children, key=lambda name: (name != "sparse", name != "colmap", name)):
            if name not in (*STANDARD_IMAGE_DIRECTORIES, *IMAGE_DIRECTORIES) and not has_images(directory / name):
                models += find_models(directory / name, depth - 1)
    return [*models, directory] if find_model_suffix(directory) else models


def select_best_model(models: list[Path]) -> Path:
    """Of the first model and those numbered beside it, the one with most images. Model 0 may be a fragment."""
    siblings = [model for model in models if model.parent == models[0].parent and model.name.isdecimal()]
    if len(siblings) > 1 and models[0] in siblings:
        return max(siblings, key=lambda model: len(read_image_names(model)))
    return models[0]


def _read_lines(path: Path) -> Iterator[tuple[int, str, bool]]:
    """One at a time, since keypoints can take gigabytes: the number, the text, and whether the line break is absent."""
    with path.open(encoding="utf-8-sig") as file:
        try:
            for n, line in enumerate(file, 1):
                if (text := line.strip()) and text[0] != "#":
                    yield n, text, not line[-1].isspace()
        except UnicodeDecodeError:
            raise Refusal(f"{path}: not UTF-8 text; save it as UTF-8") from None


def _check_header_count(path: Path, count: int) -> None:
    with path.open(encoding="ascii", errors="replace") as file:
        match = re.search(r"# Number of (cameras|images): (\d{1,9})", file.read(1000))
    if match and count < int(match[2]):
        cause = f"it has {count} {match[1]} and its header says {match[2]}"
        raise Refusal(f"{path}: it looks truncated: {cause}; if some were removed on purpose, correct the header")


def _is_last_parameter_truncated(width: int, height: int, name: str, words: list[str]) -> bool:
    """Whether a camera's last parameter, `name`, has lost digits, to judge by its others."""
    last = float(words[-1])
    if name != "cy":  # a distortion coefficient that has lost its exponent, or most of its 17 digits
        return abs(last) >= 1 or (len(words[0]) > 12 and len(words[-1]) < 7)
    return last != height / 2 if float(words[-2]) == width / 2 else last < height / 8


def _read_struct(file: IO[bytes], layout: str) -> tuple[Any, ...]:
    if len(data := file.read(size := struct.calcsize(layout))) < size:
        raise Refusal(f"{file.name}: it is truncated or damaged")
    return struct.unpack(layout, data)


def _iterate_records(path: Path) -> Iterator[IO[bytes]]:
    """A binary file, at the start of each of its records."""
    with path.open("rb") as file:
        for _ in range(_read_struct(file, "<Q")[0]):
            yield file
        if file.tell() != path.stat().st_size:
            raise Refusal(f"{path}: it is truncated or damaged")


def _get_parameter_names(path: Path, model: int | str) -> list[str]:
    if model not in CAMERA_PARAMETERS:
        raise Refusal(f"{path}: camera model {str(model)[:40]} is a fisheye, a panorama or unknown; {UNDISTORT_ADVICE}")
    return CAMERA_PARAMETERS[model]


def _parse_camera(size: Sequence[int], names: list[str], values: Sequence[float]) -> CameraRecord:
    if len(names) != len(values) or not 1 <= min(size) <= max(size) < 2**31:
        raise ValueError(f"expected a width, a height and {len(names)} parameters")
    p = dict(zip(names, values, strict=True))
    k1, k2, k3, k4, k5, k6, p1, p2 = (p.get(name, 0.0) for name in ("k1", "k2", "k3", "k4", "k5", "k6", "p1", "p2"))
    distortion = Distortion((k1, k2, k3), (k4, k5, k6), (p1, p2), p.get("division", 0.0))
    return (p["f"], p.get("fy", p["f"]), p["cx"], p["cy"]), size, distortion


def _read_cameras(path: Path) -> Iterator[tuple[int, CameraRecord]]:
    if path.suffix == ".bin":
        for file in _iterate_records(path):
            number, model, *size = _read_struct(file, "<IiQQ")
            names = _get_parameter_names(path, model)
            with report_malformed(path, f"camera {number}"):
                yield number, _parse_camera(size, names, _read_struct(file, f"<{len(names)}d"))
        return
    _check_header_count(path, len(lines := list(_read_lines(path))))
    for n, line, is_unterminated in lines:
        with report_malformed(path, f"line {n}"):
            number, model, width, height, *words = line.split()
            names = _get_parameter_names(path, model)
            yield int(number), _parse_camera((int(width), int(height)), names, [*map(float, words)])
        if is_unterminated and _is_last_parameter_truncated(int(width), int(height), names[-1], words):
            raise Refusal(f"{path}: it looks truncated: line {n} ends with {names[-1]} {words[-1]}; {NEWLINE_ADVICE}")


def _read_images(path: Path) -> Iterator[ImageRecord]:
    if path.suffix == ".bin":
        for file in _iterate_records(path):
            number, *pose, camera = _read_struct(file, "<I7dI")
            name = bytearray()
            while (byte := _read_struct(file, "B")[0]) and len(name) < 4096:
                name.append(byte)
            file.seek(min(24 * _read_struct(file, "<Q")[0], 2**40), os.SEEK_CUR)  # past the keypoints
            yield ImageRecord(name.decode(errors="replace"), number, camera, pose)
        return
    follows_image = False
    has_suffix = []
    for n, line, is_unterminated in _read_lines(path):
        # The line of keypoints after each image may be empty or absent, so it is recognized by its triples of numbers.
        follows_image = not (follows_image and len(words := line.split()) % 3 == 0 and is_numeric_line(words[-1]))
        if follows_image:
            with report_malformed(path, f"line {n}"):
                if len(words := line.split(maxsplit=9)) < 10:
                    raise ValueError("expected an id, 7 numbers, a camera's id and a name")
                yield ImageRecord(words[9], int(words[0]), int(words[8]), [*map(float, words[1:8])])
            has_suffix.append(line.lower().endswith(IMAGE_SUFFIXES))
            if is_unterminated and any(has_suffix) and not has_suffix[-1]:
                raise Refusal(f"{path}: it looks truncated: its last name is {words[9][:100]}; {NEWLINE_ADVICE}")
    _check_header_count(path, len(has_suffix))


def _read_points(path: Path) -> Iterator[tuple[Sequence[float], int]]:
    """Each point, and an image that sees it."""
    if path.suffix == ".bin":
        for file in _iterate_records(path):
            *xyz, observations = _read_struct(file, "<8x3d11xQ")
            if observations:
                yield xyz, _read_struct(file, "<I4x")[0]
                file.seek(min(8 * (observations - 1), 2**40), os.SEEK_CUR)
        return
    for _, line, _ in _read_lines(path):
        if len(words := line.split(maxsplit=9)) > 8:
            yield [*map(float, words[1:4])], int(words[8])


def _compute_w2c(poses: np.ndarray) -> np.ndarray:
    """Quaternions and translations [N, 7] to [N, 3, 4]."""
    norm = np.linalg.norm(poses[:, :4], axis=1)
    w, x, y, z = poses[:, :4].T / norm
    rows = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y), poses[:, 4]],
        [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x), poses[:, 5]],
        [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y), poses[:, 6]],
    ]
    # The quaternion's norm stays in the matrix: it shows how coarsely the file was rounded, or that it is damaged.
    return (np.array(rows) * norm).transpose(2, 0, 1)


def _read_sorted_images(model: Path) -> list[ImageRecord]:
    """By name as text, which is how splits count them."""
    return sorted(islice(_read_images(model / f"images{find_model_suffix(model) or '.txt'}"), MAX_FRAMES + 1))


def read_image_names(model: Path) -> list[str]:
    """A model that cannot be read has none."""
    with suppress(Refusal):
        return [image.name for image in _read_sorted_images(model)]
    return []


def read_colmap(model: Path, directory: str) -> Scene:
    """The scene of a model whose images are under `directory`. Its points give a depth hint."""
    root, images = Path(directory), _read_sorted_images(model)
    check_frame_count(path := model / f"images{find_model_suffix(model)}", len(images))
    if len({image.name for image in images}) < len(images):
        raise Refusal(f"{path}: it lists one image twice")
    cameras = dict(_read_cameras(path.with_stem("cameras")))
    if unknown := {image.camera for image in images} - cameras.keys():
        raise Refusal(f"{path.with_stem('cameras')}: it lacks camera {min(unknown)}, which an image uses")
    intrinsics, sizes, distortions = zip(*(cameras[image.camera] for image in images), strict=True)
    with report_malformed(path):
        w2c = _compute_w2c(np.array([image.pose for image in images]))
    depth_rows = {image.id: pose[2].tolist() for image, pose in zip(images, w2c, strict=True)}
    depths = []
    with suppress(OSError, ValueError, KeyError):  # the points are often left out
        for (x, y, z), image_id in islice(_read_points(path.with_stem("points3D")), MAX_POINTS):
            a, b, c, d = depth_rows[image_id]
            if 0 < (depth := a * x + b * y + c * z + d) < np.inf:
                depths.append(depth)
    is_distorted = "distorted" in model.resolve().parts[-MAX_MODEL_DEPTH:]  # 3DGS's layout: images/ is undistorted
    candidates = ("input",) * is_distorted + IMAGE_DIRECTORIES
    searches = (find_files(root, [f"{candidate}/{image.name}" for image in images]) for candidate in candidates)
    fields: dict[str, Any] = {"root": root, "directory": root, "found": next(filter(any, searches), None)}
    fields |= {"distortions": list(distortions), "depth_hint": float(np.median(depths)) if depths else None}
    if others := ", ".join(str(other) for other in find_models(root) if not other.samefile(model)):
        fields["notes"] = [f"read {model}; there are other COLMAP models, which their paths open: {others}"]
    names = [f"images/{image.name}" for image in images]
    return build_scene(model, names, w2c, "OpenCV w2c", intrinsics, sizes, **fields)

"""What the readers share: errors for malformed files, tables of numbers, and a scene from cameras and photo files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from camera import Size, build_intrinsics
from nanonvs.errors import Refusal
from nanonvs.files import read_text
from nanonvs.scenes import photos
from nanonvs.scenes.depth_maps import DepthFiles, has_8_bits
from nanonvs.scenes.finder import ResolvedPaths, find_files
from nanonvs.scenes.lens import UNDISTORT_ADVICE, Distortion, compute_max_displacement, undistort_image
from nanonvs.scenes.posecheck import count_inliers
from nanonvs.scenes.scene import MAX_FRAMES, NO_FILE, OPENGL_AXIS_SIGNS, Scene

HOMOGENEOUS_ROW = (0, 0, 0, 1)
MAX_DISPLACEMENT = 2  # by lens distortion, in image sides
NEWLINE_ADVICE = "if it is complete, end it with a line break"
Convention = Literal["OpenCV c2w", "OpenGL c2w", "OpenCV w2c"]


@contextmanager
def report_malformed(path: Path, subject: str = "the file") -> Iterator[None]:
    """Turn an error in parsing `subject`, a part of the file `path`, into a Refusal that names both."""
    try:
        with np.errstate(all="ignore"):  # `Scene` refuses the resulting NaNs
            yield
    except Refusal:
        raise
    except KeyError as error:
        raise Refusal(f"{path}: {subject} has no {error}") from None
    except (TypeError, ValueError, IndexError, AttributeError, RuntimeError, ArithmeticError, EOFError) as error:
        raise Refusal(f"{path}: {subject} is malformed ({str(error).partition(chr(10))[0][:200]})") from None


def check_frame_count(path: Path, frame_count: int) -> None:
    if not 0 < frame_count <= MAX_FRAMES:
        raise Refusal(f"{path}: it has {frame_count:,} frames; expected 1 to {MAX_FRAMES:,}")


def is_numeric_line(line: str) -> bool:
    try:
        return bool([float(word) for word in line.split()])
    except ValueError:
        return False


def read_table(path: Path, columns: int, has_title: bool = False) -> np.ndarray:
    """Rows of `columns` numbers. Blank lines are skipped, and with `has_title` so is a non-numeric first line."""
    text = read_text(path)
    lines = {n: line for n, line in enumerate(text.splitlines(), 1) if line.strip()}
    if has_title and lines and not is_numeric_line(lines[first := min(lines)]):
        del lines[first]
    check_frame_count(path, len(lines))
    try:
        table = np.loadtxt(lines.values(), comments=None, ndmin=2).reshape(len(lines), columns)
    except ValueError:
        invalid = (n for n, line in lines.items() if not is_numeric_line(line) or len(line.split()) != columns)
        raise Refusal(f"{path}: line {next(invalid, min(lines))} is not {columns} space-separated numbers") from None
    if not text[-1].isspace():  # truncation inside the last number leaves it fewer decimals than the others
        *rows, row = (line.split()[-4:] for line in lines.values())
        *others, last = (len(word.partition(".")[2]) for word in [*(other[-1] for other in rows), *row])
        if last < min(others) == max(others):
            raise Refusal(f"{path}: it looks truncated in line {max(lines)}; {NEWLINE_ADVICE}")
    return table


def parse_pose_matrix(rows: Any) -> np.ndarray:
    """A 3x4 or 4x4 pose, as 4x4. None gives a lost pose."""
    m = np.full((4, 4), np.nan) if rows is None else np.asarray(rows, dtype=np.float64)
    if m.shape not in ((3, 4), (4, 4)):
        raise ValueError(f"a pose has the shape {m.shape}, not 4x4")
    return m if len(m) == 4 else np.vstack([m, HOMOGENEOUS_ROW])


def convert_poses(rows: Any, convention: Convention, notes: list[str]) -> Tensor:
    """N matrices to OpenCV camera-to-world [N, 4, 4]. An invalid matrix stays invalid, for `Scene` to refuse."""
    is_stacked = isinstance(rows, np.ndarray) and rows.shape[1:] == (4, 4)
    poses = np.array(rows if is_stacked else [parse_pose_matrix(pose) for pose in rows])
    R = poses[:, :3, :3]
    poses[~np.isfinite(R).any((1, 2)) | ~R.any((1, 2))] = np.nan  # tools mark a lost pose by infinities or zeros too
    if convention == "OpenCV w2c":
        c2w, failed = (x.numpy() for x in torch.linalg.inv_ex(torch.from_numpy(poses)))  # files round their rotations
        c2w[:, 3] = HOMOGENEOUS_ROW
        valid = (failed == 0) & (np.abs(poses[:, 3] - HOMOGENEOUS_ROW) <= 1e-4).all(1) & np.isfinite(poses).all((1, 2))
        poses[valid] = c2w[valid]
        return torch.from_numpy(poses)
    lengths = np.linalg.norm(R, axis=1)
    scale = lengths.mean(1)
    scaled = (abs(scale - 1) > 2e-3) & (abs(lengths / scale[:, None] - 1).max(1) < 2e-3)
    if scaled.any():
        notes.append(f"divided a scale of {scale[scaled][0]:.4g} out of the rotations; positions are as written")
        R[scaled] /= scale[scaled, None, None]
        poses[scaled & np.isclose(poses[:, 3, 3], scale, rtol=1e-3), 3, 3] = 1
    return torch.from_numpy(poses) * (OPENGL_AXIS_SIGNS if convention == "OpenGL c2w" else 1)


def read_image_sizes(directory: Path, found: ResolvedPaths, aspects: Sequence[float] = ()) -> list[Size | None]:
    """For formats that declare no size: each photo's own. A frame with none takes the first photo's, if any."""
    sizes = {}
    for i, file in enumerate(found):
        with suppress(Refusal):  # reported when the photo is loaded
            sizes[i] = photos.read_image_size(directory / file, aspects[i] if aspects else 1) if file else None
    first = next(filter(None, sizes.values()), None)
    return [sizes.get(i) or first for i in range(len(found))]


def build_scene(
    path: Path,
    names: Sequence[str | None],
    poses: Any,
    convention: Convention,
    intrinsics: Any,
    sizes: Any = (),
    *,
    root: Path | None = None,
    found: ResolvedPaths | None = None,
    depths: DepthFiles | None = None,
    distortions: Sequence[Distortion] = (),
    sort_by_name: bool = True,
    **fields: Any,
) -> Scene:
    """The scene of the camera file `path`, from one entry per frame. `fields` are further ones of `Scene`.

    intrinsics: fx fy cx cy, in pixels of `sizes` (width, height), or normalized if there are none.
    found: the files of `names` under `root`, which is by default the camera file's directory.
    sort_by_name: whether the names give the capture order.
    """
    check_frame_count(path, len(names))
    root = root or path.parent
    fields.setdefault("directory", path.parent)
    with report_malformed(path, "a camera"):
        c2w = convert_poses(poses, convention, fields.setdefault("notes", []))
        K = build_intrinsics(*(np.array(intrinsics, float) / np.tile(sizes if len(sizes) else (1, 1), 2)).T)
        fields["sizes"] = [(round(width), round(height)) for width, height in sizes]
        found = found or find_files(root, names)
    files = [file or name or NO_FILE for name, file in zip(names, found, strict=True)]
    depth_paths = {i: root / file for i, file in enumerate(depths.paths if depths else ()) if file}
    distortions = distortions if any(distortions) else ()
    aspects = (K[:, 1, 1] / K[:, 0, 0]).tolist()
    present = [i for i, file in enumerate(found) if file]
    if sort_by_name:
        present.sort(key=lambda i: photos.get_natural_sort_key(files[i]))

    def get_image_path(i: int) -> Path:
        scene.check_posed(i)
        if not found[i]:
            raise Refusal(f"{path}: the photo of frame {i} is missing: {files[i]}")
        return root / files[i]

    def load_image(i: int, side: int | None, is_upright: photos.OrientationRule) -> Image.Image:
        image = photos.open_image(file := get_image_path(i), file, aspects[i], side, is_upright)
        width, height = scene.sizes[i] if scene.sizes else (1, 1)
        if abs(width / height - 1) > 0.1 and abs(image.width / image.height * width / height - 1) < 0.02:
            raise Refusal(f"{file}: it was rotated after calibration; its camera is for {width}x{height}")
        return undistort_image(image, K[i].numpy(), distortions[i], side) if distortions else image

    def load_images(frames: Sequence[int], side: int | None, is_upright: photos.OrientationRule) -> Any:
        return photos.map_in_threads(partial(load_image, side=side, is_upright=is_upright), frames)

    @cache
    def is_upright() -> bool:
        """COLMAP and nerfstudio calibrate the stored pixels, so EXIF is applied only if more matches then fit."""
        stored = replace(scene, photos=partial(load_images, is_upright=lambda: False))
        upright = replace(scene, photos=partial(load_images, is_upright=lambda: True))
        return count_inliers(upright) > 1.2 * count_inliers(stored)

    def load_depth(i: int) -> Tensor | None:
        if not depths or i not in depth_paths or has_8_bits(depth_paths[i]):
            return None
        z = depths.read_map(depth_paths[i], c2w)
        if not distortions:
            return z
        return torch.from_numpy(np.array(undistort_image(Image.fromarray(z.numpy()), K[i].numpy(), distortions[i])))

    def compute_fingerprint() -> bytes:
        fingerprint = photos.fingerprint_files([*(root / file for file in found if file), *depth_paths.values()])
        return fingerprint + (repr(distortions).encode() if distortions else b"")

    scene = Scene(str(path), files, c2w, K, present, partial(load_images, is_upright=is_upright), load_depth, **fields)
    scene.read_stored_size = lambda i: photos.read_image_size(get_image_path(i), aspects[i], is_upright)
    scene.find_8_bit_depth_maps = lambda: [i for i, file in depth_paths.items() if has_8_bits(file)]
    scene.get_fingerprint = compute_fingerprint
    for distortion, i in {distortion: i for i, distortion in enumerate(distortions) if i not in scene.lost}.items():
        if not compute_max_displacement(K[i].numpy(), distortion) < MAX_DISPLACEMENT:
            raise Refusal(f"{path}: frame {i}: its distortion moves pixels far out of the image; {UNDISTORT_ADVICE}")
    return scene


def compute_depth_from_bounds(path: Path, bounds: np.ndarray) -> float | None:
    """The harmonic mean of the median near and far bounds [N, 2]."""
    with report_malformed(path, "the bounds"):
        bounds = np.array(bounds, np.float64).reshape(-1, 2)
        bounds = bounds[(bounds[:, 0] > 0) & (bounds[:, 0] <= bounds[:, 1]) & np.isfinite(bounds[:, 0])]
        return float(2 / (1 / np.median(bounds, 0)).sum()) if len(bounds) else None

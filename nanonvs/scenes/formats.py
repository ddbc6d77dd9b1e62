"""One short reader for each format on disk, beside those in transforms.py and colmap.py. docs/data.md lists them.

Every reader returns a Scene: OpenCV axes, camera-to-world, and normalized K.
That is the file's K divided by its *declared* size, so it fits any resized copy of the photo.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from camera import build_intrinsics
from nanonvs.errors import Refusal
from nanonvs.files import read_json
from nanonvs.scenes import colmap, photos, reading
from nanonvs.scenes.depth_maps import DepthFiles
from nanonvs.scenes.finder import ResolvedPaths, find_files, find_files_by_timestamp
from nanonvs.scenes.reading import build_scene, check_frame_count, parse_pose_matrix, read_table, report_malformed
from nanonvs.scenes.scene import Scene
from nanonvs.scenes.video import read_video_frames

DEFAULT_FOV, MIN_FOV, MAX_FOV = 60, 1, 170  # degrees along the longer side of a lone photo


def _parse_re10k_w2c(rows: np.ndarray) -> np.ndarray:
    """From rows of normalized fx fy cx cy, two zeros, and a 3x4 matrix."""
    return np.hstack([rows[:, 6:], np.tile(reading.HOMOGENEOUS_ROW, (len(rows), 1))]).reshape(len(rows), 4, 4)


def _build_packed_clip(name: str, files: list[str], rows: np.ndarray, source: Path, load: Callable[..., Any]) -> Scene:
    """A RealEstate10K clip whose photos are all in the one file `source`."""
    c2w, K = reading.convert_poses(_parse_re10k_w2c(rows), "OpenCV w2c", []), build_intrinsics(*rows[:, :4].T)
    scene = Scene(name, files, c2w, K, list(range(len(files))), load)
    scene.get_fingerprint = lambda: photos.fingerprint_files([source])
    return scene


def read_re10k(path: Path, media: str) -> Scene:
    """RealEstate10K: a URL, then a timestamp and a camera a line. `media` is its directory of frames or its video."""
    table, source = read_table(path, 19, has_title=True), Path(media)
    if not (np.abs(table[:, 0]) < 2**62).all():
        raise Refusal(f"{path}: a timestamp is not a number of microseconds")
    times, rows = table[:, 0].astype(np.int64).tolist(), table[:, 1:]
    if not source.is_file():
        found: ResolvedPaths = find_files_by_timestamp(source, times) if media else [None] * len(times)
        names, w2c = [*map(str, times)], _parse_re10k_w2c(rows)
        return build_scene(path, names, w2c, "OpenCV w2c", rows[:, :4], root=source, found=found, sort_by_name=False)
    is_uncut = source.stem != path.stem  # a video that is named after the clip has one frame per row

    def load_images(frames: Sequence[int], side: int | None) -> list[Image.Image]:
        return read_video_frames(source, [times[i] for i in frames] if is_uncut else frames, by_time=is_uncut)

    return _build_packed_clip(str(path), [f"{source.name}#{time}" for time in times], rows, source, load_images)


@lru_cache(maxsize=2)
def _load_chunk(path: Path, fingerprint: bytes) -> dict[str, Any]:
    try:
        return {str(clip["key"]): clip for clip in torch.load(path, "cpu", weights_only=True, mmap=True)}
    except Exception:  # damage shows as nearly any error
        raise Refusal(f"{path}: damaged, or not a pixelSplat chunk of plain tensors") from None


def load_chunk_clips(path: Path) -> dict[str, Any]:
    return _load_chunk(path, photos.fingerprint_files([path]))


def read_chunk(path: Path, key: str) -> Scene:
    """pixelSplat: a list of clips, each with RealEstate10K's camera rows and whole JPEG files."""

    def load_images(frames: Sequence[int], side: int | None) -> Iterator[Image.Image]:
        for i in frames:
            with report_malformed(path, f"clip {key}"):
                jpeg = clip["images"][i].numpy().tobytes()
            yield photos.open_image(jpeg, f"{path}: {key}/{files[i]}", side=side)

    with report_malformed(path, f"clip {key}"):
        clip = load_chunk_clips(path)[key]
        check_frame_count(path, len(rows := clip["cameras"].double().numpy()))
        files = [f"{time}.jpg" for time, _, _ in zip(clip["timestamps"].tolist(), clip["images"], rows, strict=True)]
        return _build_packed_clip(f"{path}:{key}", files, rows, path, load_images)


def read_lvsm(path: Path) -> Scene:
    """LVSM: intrinsics in pixels of the stored photos. Its paths break when the directory moves."""
    root = path.parent / ".." / "images" / path.stem
    with report_malformed(path):
        frames = read_json(path)["frames"]
        names = [frame["image_path"].replace("\\", "/") for frame in frames]
        found = find_files(root, [name.rpartition("/")[2] for name in names])
        if not any(found):
            found = find_files(root, [str(Path(name).absolute()) for name in names])
        w2c, intrinsics = ([frame[key] for frame in frames] for key in ("w2c", "fxfycxcy"))
        stored_sizes = reading.read_image_sizes(root, found)
        sizes = stored_sizes if any(stored_sizes) else [(2 * cx, 2 * cy) for _, _, cx, cy in intrinsics]
    return build_scene(path, names, w2c, "OpenCV w2c", intrinsics, sizes, root=root, found=found, sort_by_name=False)


def _find_llff_images(path: Path, pose_count: int, notes: list[str]) -> list[str]:
    """Row i is the i-th photo, sorted as text. Where COLMAP registered only some, its model names them."""
    listings = {name: photos.list_images(path.parent / name) for name in photos.STANDARD_IMAGE_DIRECTORIES}
    for directory, names in listings.items():
        if len(names) == pose_count:
            return [f"{directory}/{name}" for name in names]
    counts = f"{pose_count} poses but {max(map(len, listings.values()))} photos"
    for model in colmap.find_models(path.parent):
        names = [f"images/{name}" for name in colmap.read_image_names(model)]
        if len(names) == pose_count and any(find_files(path.parent, names)):
            notes.append(f"{counts}: {model} names the photos that have one")
            return names
    raise Refusal(f"{path}: {counts}. LLFF pairs them by order; put the COLMAP model that names them in sparse/0")


def read_llff(path: Path) -> Scene:
    """LLFF: for each photo, the columns (down, right, back, position, height-width-focal), and two bounds."""
    array, notes = photos.open_array(path), list[str]()
    if array.shape[1:] != (17,):
        raise Refusal(f"{path}: expected 17 numbers a photo, found the shape {array.shape}")
    check_frame_count(path, len(array))
    names = _find_llff_images(path, len(array), notes)
    down, right, back, position, hwf = np.array(array[:, :15], np.float64).reshape(-1, 3, 5).transpose(2, 0, 1)
    c2w = np.stack([right, down, -back, position], 2)
    intrinsics = [(focal, focal, width / 2, height / 2) for height, width, focal in hwf.tolist()]
    hint = reading.compute_depth_from_bounds(path, array[:, 15:])
    return build_scene(path, names, c2w, "OpenCV c2w", intrinsics, hwf[:, [1, 0]], depth_hint=hint, notes=notes)


def find_seven_scenes_poses(directory: Path) -> list[Path]:
    return sorted([*directory.glob("frame-*.pose.txt"), *directory.glob("seq-*/frame-*.pose.txt")])


def read_seven_scenes(path: Path) -> Scene:
    """7-Scenes and 3DMatch: a pose in metres and a depth map beside each photo."""
    files = find_seven_scenes_poses(path)
    stems = [file.relative_to(path).as_posix().removesuffix(".pose.txt") for file in files]
    names = [f"{stem}.color.png" for stem in stems]
    depths = DepthFiles(find_files(path, [f"{stem}.depth.png" for stem in stems], is_depth=True))
    normalized = 585 / 640, 585 / 480, 0.5, 0.5  # the published default. It is the depth camera's
    above = [path / ".." / "camera-intrinsics.txt"] * path.resolve().name.startswith("seq-")  # as 3DMatch has it
    if intrinsics_file := next(filter(Path.exists, [path / "camera-intrinsics.txt", *above]), None):
        first = next(filter(None, find_files(path, names)), None)
        width, height = reading.read_image_sizes(path, [first])[0] or (640, 480)
        with report_malformed(intrinsics_file, "the matrix"):
            (fx, _, cx), (_, fy, cy), _ = read_table(intrinsics_file, 3).tolist()
        normalized = fx / width, fy / height, cx / width, cy / height
    c2w = []
    for file in files:
        with report_malformed(file, "the pose"):
            c2w.append(parse_pose_matrix(read_table(file, 4)))
    intrinsics = [normalized] * len(files)
    return build_scene(path, names, c2w, "OpenCV c2w", intrinsics, root=path, depths=depths, directory=path)


def read_polycam(path: Path) -> Scene:
    """Polycam's raw keyframes/: for each photo, a JSON file with a pose in metres, and a depth map."""
    prefix = "corrected_" * all((path / f"corrected_{name}").is_dir() for name in ("cameras", "images"))
    files = sorted((path / f"{prefix}cameras").glob("[!.]*.json"))
    c2w, intrinsics, sizes = [], [], []
    for file in files:
        with report_malformed(file, "the camera"):
            fields = read_json(file)
            c2w.append([[float(fields[f"t_{i}{j}"]) for j in range(4)] for i in range(3)])
            intrinsics.append([float(fields[key]) for key in ("fx", "fy", "cx", "cy")])
            sizes.append((float(fields["width"]), float(fields["height"])))
    names = [f"{path.name}/{prefix}images/{file.stem}.jpg" for file in files]
    depths = find_files(path.parent, [f"{path.name}/depth/{file.stem}.png" for file in files], is_depth=True)
    return build_scene(path, names, c2w, "OpenGL c2w", intrinsics, sizes, depths=DepthFiles(depths))


def read_3dgs_cameras(path: Path) -> Scene:
    """3D Gaussian Splatting's cameras.json, whose principal point is the centre."""
    with report_malformed(path, "a camera"):
        cameras = read_json(path)
        c2w = [np.column_stack([camera["rotation"], camera["position"]]) for camera in cameras]
        intrinsics = [(camera["fx"], camera["fy"], camera["width"] / 2, camera["height"] / 2) for camera in cameras]
        sizes = [(camera["width"], camera["height"]) for camera in cameras]
    return build_scene(path, [camera.get("img_name") for camera in cameras], c2w, "OpenCV c2w", intrinsics, sizes)


def read_described_frames(path: Path) -> Scene:
    """What `data.py --json` prints."""
    with report_malformed(path, "a frame"):
        frames = read_json(path)["frames"]
        c2w, matrices, sizes = ([frame[key] for frame in frames] for key in ("c2w", "K", "size_wh"))
        intrinsics = [(fx, fy, cx, cy) for (fx, _, cx), (_, fy, cy), _ in matrices]
    return build_scene(path, [frame.get("file") for frame in frames], c2w, "OpenCV c2w", intrinsics, sizes)


def read_nerfstudio_path(path: Path, scene_file: Path | None = None) -> Scene:
    """nerfstudio's camera_path.json, moved from the training run's world frame to that of `scene_file`."""

    def find_beside(name: str) -> Path | None:  # the viewer saves paths one level below the scene's files
        return next(filter(Path.is_file, (parent / name for parent in path.absolute().parents[:2])), None)

    if not (dataparser_file := find_beside("dataparser_transforms.json")):
        raise Refusal(f"{path}: it is in a nerfstudio run's world frame; copy dataparser_transforms.json to beside it")
    scene_file = scene_file or find_beside("transforms.json")
    applied = read_json(scene_file) if scene_file and scene_file.match("transforms*.json") else {}
    with report_malformed(dataparser_file):
        # The dataparser's transform and scale include those that the scene's file has already applied.
        dataparser = read_json(dataparser_file)
        to_scene = parse_pose_matrix(applied.get("applied_transform", np.eye(4)))
        to_scene = to_scene @ np.linalg.inv(parse_pose_matrix(dataparser["transform"]))
        scale = float(applied.get("applied_scale", 1)) / float(dataparser["scale"])
    with report_malformed(path, "the path"):
        content = read_json(path)
        if (camera_type := content.get("camera_type", "perspective")).lower() != "perspective":
            raise Refusal(f"{path}: camera_type is {camera_type}; expected perspective")
        cameras, width, height = content["camera_path"], content["render_width"], content["render_height"]
        c2w = np.array([camera["camera_to_world"] for camera in cameras], np.float64).reshape(len(cameras), 4, 4)
        c2w[:, :3, 3] *= scale
        focals = [height / 2 / math.tan(math.radians(camera["fov"]) / 2) for camera in cameras]
        intrinsics = [(focal, focal, width / 2, height / 2) for focal in focals]
        names, sizes = [None] * len(cameras), [(width, height)] * len(cameras)
        return build_scene(path, names, to_scene @ c2w, "OpenGL c2w", intrinsics, sizes)


def read_single_image(path: Path, fov: float | None, depth: Path | None) -> Scene:
    """A lone photo at the origin. `fov` is in degrees along its longer side; None takes it from EXIF if it can."""
    notes = []
    if fov is None:
        fov, source = photos.read_exif_fov(path), "from its EXIF focal length"
        if not (fov and MIN_FOV <= fov <= MAX_FOV):
            fov, source = DEFAULT_FOV, "assumed"
        notes.append(f"field of view: {fov:.0f} degrees along the photo's longer side, {source}; --fov overrides it")
    if not MIN_FOV <= fov <= MAX_FOV:
        raise Refusal(f"--fov {fov:g}: it must be {MIN_FOV} to {MAX_FOV} degrees")
    width, height = photos.read_image_size(path)
    focal = max(width, height) / 2 / math.tan(math.radians(fov) / 2)
    c2w, K = torch.eye(4).double()[None], build_intrinsics(focal / width, focal / height, 0.5, 0.5)[None]

    def load_images(frames: Sequence[int], side: int | None) -> list[Image.Image]:
        return [photos.open_image(path, path, side=side) for _ in frames]

    scene = Scene(str(path), [path.name], c2w, K, [0], load_images, notes=notes)
    scene.depth = lambda frame: DepthFiles(float_scale=1).read_map(depth, c2w) if depth else None
    scene.read_stored_size = lambda frame: (width, height)
    return scene

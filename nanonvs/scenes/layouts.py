"""Detecting scenes from the files in a directory: which reader applies, and where the photos are."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from camera import Camera
from nanonvs.errors import Refusal
from nanonvs.files import read_json
from nanonvs.scenes import colmap, formats
from nanonvs.scenes.photos import get_natural_sort_key, list_images
from nanonvs.scenes.reading import is_numeric_line
from nanonvs.scenes.scene import Scene
from nanonvs.scenes.transforms import describe_intrinsics, is_result, read_transforms
from nanonvs.scenes.video import VIDEO_SUFFIXES

READERS: dict[str, Callable[..., Scene]] = {
    "transforms.json": read_transforms,
    "COLMAP": colmap.read_colmap,
    "RealEstate10K": formats.read_re10k,
    "pixelSplat": formats.read_chunk,
    "LVSM": formats.read_lvsm,
    "LLFF": formats.read_llff,
    "7-Scenes": formats.read_seven_scenes,
    "Polycam": formats.read_polycam,
    "nerfstudio path": formats.read_nerfstudio_path,
    "3DGS": formats.read_3dgs_cameras,
    "data.py": formats.read_described_frames,
}
GENERIC_DIRECTORY_NAME = re.compile(r"\d|.*(sparse|colmap).*|distorted|text|txt|model", re.IGNORECASE)
MAX_SEARCH_DEPTH = 5  # directory levels below a data root
MAX_MEDIA_SIBLINGS = 16  # more subdirectories than this are clips or videos, not their parents
LAYOUTS = (
    "<clip>.txt with <clip>/<timestamp>.jpg or a video (RealEstate10K), 000000.torch (pixelSplat), "
    "metadata/<clip>.json (LVSM), or scene directories with transforms.json, poses_bounds.npy, sparse/0/ or seq-01/"
)


class NoCameras(Refusal):
    """The path has no camera file of any kind, though it may have photos."""


class SceneEntry(NamedTuple):
    """A scene that was found and not yet read."""

    name: str
    format: str  # a key of READERS
    path: str
    argument: str | None = None  # the reader's second argument
    video: str = ""  # the YouTube id. Clips of one video show the same location

    def read(self) -> Scene:
        return READERS[self.format](Path(self.path), *([] if self.argument is None else [self.argument]))


def _create_colmap_entry(model: Path) -> SceneEntry:
    """A model's scene is the nearest directory above it that holds images."""
    parents = [Path(os.path.normpath(model.joinpath(*[".."] * n))) for n in range(colmap.MAX_MODEL_DEPTH + 1)]
    is_generic = [bool(GENERIC_DIRECTORY_NAME.fullmatch(parent.resolve().name)) for parent in parents]
    level = is_generic.index(False) if False in is_generic else len(parents) - 1
    # More than one level above the first specifically named directory, images are probably another scene's.
    directory = next(filter(colmap.has_images, parents[: level + 2]), parents[level])
    return SceneEntry(directory.resolve().name, "COLMAP", str(model), str(directory))


def _detect_scene_directory(directory: Path, names: set[str]) -> SceneEntry | None:
    name = directory.resolve().name
    for file in ("transforms.json", "nerfstudio/transforms.json", "transforms_train.json", "poses_bounds.npy"):
        if file.partition("/")[0] in names and (directory / file).is_file():
            return SceneEntry(name, "LLFF" if file.endswith(".npy") else "transforms.json", str(directory / file))
    is_workspace = names & {"sparse", "colmap", "0", "cameras.bin", "cameras.txt"} or colmap.has_images(directory)
    if is_workspace and (models := colmap.find_models(directory)):
        return _create_colmap_entry(colmap.select_best_model(models))
    if any(n.startswith(("seq-", "frame-")) for n in names) and formats.find_seven_scenes_poses(directory):
        return SceneEntry(name, "7-Scenes", str(directory))
    keyframes = directory.resolve() if name == "keyframes" else directory / "keyframes"
    if "keyframes" in (name, *names) and any(keyframes.glob("*cameras/*.json")):
        return SceneEntry(keyframes.resolve().parent.name, "Polycam", str(keyframes))
    return None


def _parse_youtube_id(url: object) -> str:
    return match[1] if (match := re.search(r"(?:v=|youtu\.be/)([\w-]+)", str(url))) else ""


def is_clip_name(name: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{16}", name))


def find_media_directories(roots: Sequence[Path], depth: int = 3) -> list[Path]:
    """Directories under `roots` that may hold RealEstate10K's frames or videos, nearest first."""
    below = []
    for root in roots if depth else ():
        with os.scandir(root) as entries:
            visible = [entry for entry in islice(entries, 1000) if entry.is_dir() and entry.name[0] != "."]
        children = [Path(entry) for entry in visible if not is_clip_name(entry.name)]
        below += sorted(children) if len(children) <= MAX_MEDIA_SIBLINGS else []
    return [*roots, *(find_media_directories(below, depth - 1) if below else [])]


def _create_re10k_entry(path: Path, media: Sequence[Path]) -> SceneEntry | None:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        url, *words = file.read(1000).split() or [""]
    has_camera_row = len(words) >= 7 and is_numeric_line(" ".join(words[:7]))  # a note of a URL has none
    if not (url.startswith("http") and has_camera_row) and not is_clip_name(path.stem):
        return None
    clip, video = path.stem, _parse_youtube_id(url)
    videos = [name + suffix for suffix in VIDEO_SUFFIXES for name in (clip, f"{video or '.'}/{clip}", video or clip)]
    candidates = (f"{parent}/{name}" for name in (f"{clip}/images", clip, *videos) for parent in (path.parent, *media))
    return SceneEntry(clip, "RealEstate10K", str(path), next(filter(os.path.exists, candidates), ""), video)


def _list_chunk_entries(path: Path) -> list[SceneEntry]:
    try:
        clips = formats.load_chunk_clips(path)
    except Refusal:
        return [SceneEntry(path.name, "pixelSplat", str(path), "")]  # reading it raises the Refusal
    return [SceneEntry(key, "pixelSplat", str(path), key, _parse_youtube_id(clips[key].get("url"))) for key in clips]


def find_scenes(
    directory: Path, media: Sequence[Path], visited: set[Path], depth: int = MAX_SEARCH_DEPTH
) -> Iterator[SceneEntry]:
    """Every scene in or under a directory, in a fixed order. `visited` collects the directories that were listed."""
    if directory.resolve() in visited:  # a symbolic link forms a cycle
        return
    visited.add(directory.resolve())
    names = {name for name in os.listdir(directory) if not name.startswith(".")}
    # Generated views count as a scene only if the search starts at their directory, and it has no other photos.
    is_generated = "transforms.json" in names and is_result(directory / "transforms.json")
    if is_generated and (depth < MAX_SEARCH_DEPTH or len(list_images(directory)) > 1):
        return
    if entry := _detect_scene_directory(directory, names):
        yield entry
        return
    if "index.json" in names and any(name.endswith(".torch") for name in names):
        index = read_json(directory / "index.json")
        for key, chunk in index.items() if isinstance(index, dict) else ():
            if str(chunk) not in names:  # a partial download. Reading it raises the error
                yield SceneEntry(key, "pixelSplat", str(directory / str(chunk)), key)
    for name in sorted(names):
        suffix = name.rpartition(".")[2].lower()
        if suffix == "txt" and (directory / name).is_file() and (entry := _create_re10k_entry(directory / name, media)):
            yield entry
        elif suffix == "torch":
            yield from _list_chunk_entries(directory / name)
        elif suffix == "json" and directory.name == "metadata":
            yield SceneEntry(name[:-5], "LVSM", str(directory / name))
        elif depth and os.path.isdir(child := f"{directory}/{name}") and os.access(child, os.R_OK | os.X_OK):
            yield from find_scenes(directory / name, media, visited, depth - 1)


def _list_scenes_in_directory(directory: Path, media: Sequence[Path]) -> list[SceneEntry]:
    """The scenes in or under a directory, or the RealEstate10K or LVSM clip whose frames it holds. May be empty."""
    if entries := list(find_scenes(directory, media, set())):
        return entries
    real = directory.resolve()
    if (cameras := Path(f"{real}.txt")).is_file() and (entry := _create_re10k_entry(cameras, media)):
        return [entry]
    if (cameras := real.parent.parent / "metadata" / f"{real.name}.json").is_file():
        return [SceneEntry(real.name, "LVSM", str(cameras))]
    return []


def _detect_json_format(path: Path) -> str:
    content = read_json(path)
    if isinstance(content, list):
        return "3DGS"
    if isinstance(content, dict) and "camera_path" in content:
        return "nerfstudio path"
    start = str(content)[:2000]
    if "fxfycxcy" in start or path.resolve().parent.name == "metadata":
        return "LVSM"
    return "data.py" if "'size_wh'" in start else "transforms.json"


def list_scenes(path: Path, frames_root: Path | None = None) -> list[SceneEntry]:
    """The scenes at `path`: a scene's directory or camera file, a chunk, or a directory of scenes."""
    if not path.exists():
        raise Refusal(f"{path}: no such file or directory")
    if frames_root and not frames_root.is_dir():
        raise Refusal(f"--frames-root {frames_root}: not a directory")
    real = path.resolve()
    media = [frames_root] if frames_root else []
    if path.is_dir():
        if entries := _list_scenes_in_directory(path, find_media_directories([*media, path])):
            return entries
    elif re.fullmatch(r"(cameras|images|points3D)\.(bin|txt)", path.name) and colmap.find_model_suffix(path.parent):
        return [_create_colmap_entry(path.parent)]
    elif path.suffix.lower() == ".txt":
        # Under train/ or test/, the frames usually lie in another branch of the data set's directory.
        root = real.parents[min(2, len(real.parents) - 1) if real.parent.name in ("train", "test") else 0]
        if entry := _create_re10k_entry(path, find_media_directories([*media, root])):
            return [entry]
        raise Refusal(f"{path}: not a RealEstate10K camera file, which has a URL and then rows of 19 numbers")
    elif path.suffix == ".torch":
        return _list_chunk_entries(path)
    elif path.suffix.lower() == ".json":
        json_format = _detect_json_format(path)
        return [SceneEntry(path.stem if json_format == "LVSM" else real.parent.name, json_format, str(path))]
    elif path.name == "poses_bounds.npy":
        return [SceneEntry(real.parent.name, "LLFF", str(path))]
    raise NoCameras(f"{path}: no cameras here. Expected transforms.json, poses_bounds.npy, sparse/0/ or a clip's .txt")


def select_scene(path: Path, clip: str | None = None, frames_root: Path | None = None) -> SceneEntry:
    """The scene at `path` (see `list_scenes`), or the one named `clip` if there are several."""
    entries = list_scenes(path, frames_root)
    named = [entry for entry in entries if clip in (None, entry.name)]
    if len(named) > 1 and clip is not None:
        raise Refusal(f"{path}: {len(named)} scenes are named {clip}; give the path of one, such as {named[0].path}")
    if len(named) != 1:
        names = ", ".join(entry.name for entry in entries[:3])
        raise Refusal(f"{path}: it holds {len(entries)} scenes; choose one with --clip, such as {names}")
    return named[0]


def open_scene(path: Path | str, clip: str | None = None, frames_root: Path | str | None = None) -> Scene:
    """Read the scene at `path`: a directory or a camera file. `clip` names one of several."""
    return select_scene(Path(path), clip, Path(frames_root) if frames_root else None).read()


def read_camera_path(path: Path, scene: Scene, frame: int) -> list[Camera]:
    """The cameras at `path`, in playing order. A size or intrinsics that they lack are those of `scene`'s `frame`."""
    entry = select_scene(path)
    if entry.format == "transforms.json":
        size = scene.sizes[frame] if scene.sizes else scene.get_image_size(frame)
        cameras = read_transforms(Path(entry.path), describe_intrinsics(scene.K[frame], size))
    elif entry.format == "nerfstudio path":
        cameras = formats.read_nerfstudio_path(path, Path(scene.name))
    else:
        cameras = entry.read()
    frames = cameras.posed
    if cameras.files == sorted(cameras.files):  # a tool sorted the names as text, which puts 10.jpg before 8.jpg
        frames = sorted(frames, key=lambda i: get_natural_sort_key(cameras.files[i]))
    return [cameras.camera(i) for i in frames]

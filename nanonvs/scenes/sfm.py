"""Cameras for photos or a video that have none, by COLMAP's structure from motion. Their unit of length is arbitrary.

The cameras are for upright, reduced copies of the photos. The cache keeps the cameras. The copies are rebuilt in
memory, and reach the disk only while COLMAP reads them, and in a result's inputs/.
"""

import importlib.util
import io
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor
from tqdm import tqdm

from camera import Size, build_intrinsics
from nanonvs.errors import Refusal, create_import_error, import_optional
from nanonvs.files import compute_digest, get_cache_directory, load_cached, read_json, save_cached
from nanonvs.scenes import photos
from nanonvs.scenes.layouts import NoCameras, open_scene
from nanonvs.scenes.reading import compute_depth_from_bounds, convert_poses
from nanonvs.scenes.scene import Scene
from nanonvs.scenes.transforms import read_transforms, write_transforms
from nanonvs.scenes.video import is_video, sample_video_frames

MAX_IMAGES = 200
VIDEO_FRAME_COUNT = 30
MAX_IMAGE_SIDE = 1024  # of the copies. A larger size finds few further matches, and takes longer
LARGE_IMAGE_SIDE = 900  # copies this large have enough features without upsampling
CAPTURE_ADVICE = "Photograph a still, textured scene while stepping sideways, so that neighbouring photos overlap"
PROGRESS_PATTERNS = {  # each stage's lines in COLMAP's log
    "extracting features": r"Processed file \[(?P<index>\d+)/(?P<count>\d+)",
    "matching photos": r"Processing (image|block) \[(?P<index>\d+)/(?P<count>\d+)",
    "registering photos": r"Registering image #\d+ \(num_reg_frames=(?P<index>\d+)",
}
# The axes of an upright camera, as columns, in those of its copy that is turned a quarter to the left.
PORTRAIT_ROTATION = torch.tensor([[0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]], dtype=torch.float64)


class ResizedImage(NamedTuple):
    jpeg: bytes  # pixels only
    size: Size
    focal: tuple[Any, Any] = (None, None)  # EXIF's, in millimetres: the 35 mm equivalent, and the true one


class EstimatedCameras(NamedTuple):
    """What the cache keeps."""

    sources: list[str]  # photos' names, or times in the video
    c2w: Tensor  # [N, 4, 4]
    K: Tensor  # [N, 3, 3] normalized K
    bounds: Tensor  # [1, 2] near and far depth
    left_out: dict[str, str]  # the reason, by source


class RegisteredImages(NamedTuple):
    cameras: EstimatedCameras
    copies: list[ResizedImage]

    def to_scene(self, path: Path) -> Scene:
        sources, c2w, K, bounds, left_out = self.cameras

        def load_images(frames: Sequence[int], side: int | None) -> Iterator[Image.Image]:
            return photos.map_in_threads(lambda i: photos.open_image(self.copies[i].jpeg, path, side=side), frames)

        scene = Scene(str(path), sources, c2w, K, list(range(len(sources))), load_images)
        scene.depth_hint = compute_depth_from_bounds(path, bounds.numpy())
        scene.sizes = [copy.size for copy in self.copies]
        scene.notes.append(f"registered {len(sources)} of {len(sources) + len(left_out)} photos")
        for name in sorted(left_out, key=photos.get_natural_sort_key):
            scene.notes.append(f"could not register {name}: {left_out[name]}")
        return scene

    def write(self, directory: Path) -> None:
        """As a scene directory, which gives the same generated views."""
        sources, c2w, K, bounds, left_out = self.cameras
        frames = [{"file_path": f"images/{i:03d}.jpg", "source": name} for i, name in enumerate(sources)]
        (directory / "images").mkdir(parents=True)
        for frame, copy in zip(frames, self.copies, strict=True):
            (directory / frame["file_path"]).write_bytes(copy.jpeg)
        np.save(directory / "bounds.npy", bounds.numpy())
        sizes = [copy.size for copy in self.copies]
        write_transforms(directory / "transforms.json", frames, c2w, K, sizes, nanonvs={"left_out": left_out})


def open_or_register(
    path: Path, clip: str | None = None, frames_root: Path | None = None
) -> tuple[Scene, RegisteredImages | None]:
    """`open_scene`. For a video or photos with no cameras: a scene with estimated ones, and its images to save."""
    try:
        return open_scene(path, clip, frames_root), None
    except NoCameras:
        if not (sources := _list_sources(path)):
            raise
    registered = register_images(path, sources)
    return registered.to_scene(path), registered


def _list_sources(path: Path) -> list[Path]:
    if path.is_file():
        return [path] * is_video(path)
    directories = [path, *(path / name for name in photos.STANDARD_IMAGE_DIRECTORIES)]
    listings = ([directory / name for name in photos.list_images(directory)] for directory in directories)
    files = max(listings, key=lambda files: min(len(files), 2))  # the first with more than a cover image
    return [file for file in files if file.suffix != ".png" or not photos.has_signature(file)]  # not our own views


def register_images(path: Path, sources: list[Path]) -> RegisteredImages:
    if len(sources) > MAX_IMAGES:
        raise Refusal(f"{path}: {len(sources):,} photos without cameras, and the limit is {MAX_IMAGES}")
    file = get_cache_directory() / "placed" / f"{compute_digest(photos.fingerprint_files(sources))}.pt"
    _migrate_cache(file.with_suffix(""), file)
    cameras = EstimatedCameras(**cached) if (cached := load_cached(file)) else None
    if not cameras and not importlib.util.find_spec("pycolmap"):
        raise create_import_error(f"{path} has no cameras, and estimating them takes pycolmap", "colmap")
    copies, left_out = (_load_video_copies(path), {}) if is_video(path) else _load_photo_copies(sources)
    if not cameras or not copies.keys() >= set(cameras.sources):
        cameras = _estimate_cameras(path, copies, left_out)
        save_cached(file, cameras._asdict())
    return RegisteredImages(cameras, [copies[name] for name in cameras.sources])


def _migrate_cache(directory: Path, file: Path) -> None:
    """Format 1 cached a whole scene directory. Keep its cameras, and delete its copies of the photos."""
    with suppress(Refusal, OSError, KeyError, TypeError):  # there is none, or it is damaged
        scene, content = read_transforms(directory / "transforms.json"), read_json(directory / "transforms.json")
        sources = [frame["source"] for frame in content["frames"]]
        bounds = torch.tensor(np.load(directory / "bounds.npy"))
        cameras = EstimatedCameras(sources, scene.c2w, scene.K, bounds, content["nanonvs"]["left_out"])
        save_cached(file, cameras._asdict())
    shutil.rmtree(directory, ignore_errors=True)


def _encode_jpeg(photo: Image.Image) -> bytes:
    photo.save(file := io.BytesIO(), "jpeg", quality=95)
    return file.getvalue()


def _load_video_copies(path: Path) -> dict[str, ResizedImage]:
    names: dict[ResizedImage, str] = {}  # a short video gives a frame more than once
    for time, frame in sample_video_frames(path, VIDEO_FRAME_COUNT, MAX_IMAGE_SIDE):
        names.setdefault(ResizedImage(_encode_jpeg(frame), frame.size), f"{time / 1e6:.2f} s")
    return {name: copy for copy, name in names.items()}


def _load_photo_copies(sources: list[Path]) -> tuple[dict[str, ResizedImage], dict[str, str]]:
    """The copies by name, in capture order, and the reason for each source that has none."""

    def load_copy(source: Path) -> tuple[str, ResizedImage | None]:
        with suppress(Refusal):
            photo, tags = photos.open_image(source, source, longest=MAX_IMAGE_SIDE), photos.read_exif_tags(source)
            focal = tags.get("FocalLengthIn35mmFilm"), tags.get("FocalLength")
            return source.name, ResizedImage(_encode_jpeg(photo), photo.size, focal)
        return source.name, None

    if heic := [source.name for source in sources if photos.is_heic(source)]:
        names = ", ".join(heic[:5]) + ", ..." * (len(heic) > 5)
        cause = f"{sources[0].parent}: {len(heic)} of {len(sources)} photos are HEIC: {names}"
        import_optional("pillow_heif", "heic", cause)
    loaded = photos.map_in_threads(load_copy, sorted(sources, key=lambda file: photos.get_natural_sort_key(file.name)))
    copies = list(tqdm(loaded, "reading photos", len(sources), delay=1, disable=None))
    left_out = {name: "it does not decode, or is too large" for name, copy in copies if not copy}
    return {name: copy for name, copy in copies if copy}, left_out


def _write_for_colmap(copies: dict[str, ResizedImage], directory: Path) -> dict[str, str]:
    """A directory for each camera, whose photos share intrinsics. Returns each source's file.

    Portrait photos are rotated to landscape, so that both orientations of a camera share its intrinsics.
    """
    files: dict[str, str] = {}
    camera_indices: dict[Any, int] = {}
    for name, (jpeg, (width, height), focal) in copies.items():
        camera_index = camera_indices.setdefault((*sorted((width, height)), focal), len(camera_indices))
        files[name] = f"{camera_index:03d}/{len(files):03d}.jpg"
        exif = Image.Exif()
        if focal[0]:  # COLMAP's initial focal length
            exif[ExifTags.IFD.Exif] = {ExifTags.Base.FocalLengthIn35mmFilm: focal[0]}
        (directory / files[name]).parent.mkdir(parents=True, exist_ok=True)
        landscape = photos.open_image(jpeg, name).rotate(90 * (height > width), expand=True)
        landscape.save(directory / files[name], quality=95, exif=exif)
    return files


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Raise SystemExit on SIGTERM, whose default action skips all cleanup. Only the main thread can."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _show_progress(log: Iterable[str], image_count: int) -> str:
    """Print each stage of COLMAP's log as it starts, with a progress bar. Returns the last error line."""
    error_line = current_stage = ""
    with tqdm(total=1, leave=False, disable=None, bar_format="{l_bar}{bar}| {elapsed}") as bar:
        for line in log:
            if line.strip() and not re.match(r"[IW]\d{4}", line):  # glog's prefix for info and warnings
                error_line = line.strip()
            for stage, pattern in PROGRESS_PATTERNS.items():
                if match := re.search(pattern, line):
                    if stage != current_stage:
                        bar.write(current_stage := stage)
                        bar.reset()
                    bar.n = min(int(match["index"]) / int(match.groupdict().get("count", image_count)), 1)
                    bar.refresh()
    return error_line


def _run_colmap(path: Path, workspace: Path, copies: dict[str, ResizedImage]) -> Any:
    """The result of reconstruct.py."""
    is_large = min(max(copy.size) for copy in copies.values()) >= LARGE_IMAGE_SIDE
    command: list[Any] = [sys.executable, "-P", Path(__file__).with_name("reconstruct.py"), workspace]
    command += ["large"] * is_large + ["video"] * is_video(path)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace") as child:
        try:
            cause = _show_progress(child.stdout or (), len(copies))[:200]
            child.wait()
        finally:
            child.kill()  # it is still running only after an exception
    if child.returncode:
        raise Refusal(f"{path}: COLMAP failed with status {child.returncode}: {cause or 'is the memory full?'}")
    return read_json(workspace / "result.json")


def _estimate_cameras(path: Path, copies: dict[str, ResizedImage], left_out: dict[str, str]) -> EstimatedCameras:
    if len(copies) < 2:
        raise Refusal(f"{path}: estimating cameras takes two photos that decode. Give a lone photo as --scene FILE")
    print(f"{path} has no cameras; estimating them with COLMAP", flush=True)
    with exit_on_sigterm(), TemporaryDirectory(prefix="nanonvs-") as workspace:
        files = _write_for_colmap(copies, Path(workspace, "copies"))
        result = _run_colmap(path, Path(workspace), copies)
    if len(names := [name for name, file in files.items() if file in result["c2w"]]) < 2:
        cause = "the photos match, but have no parallax" if result["matched"] else "no two photos have enough in common"
        raise Refusal(f"{path}: no cameras found: {cause}. {CAPTURE_ADVICE}")
    for name in files.keys() - names:
        left_out[name] = "it has too few matches" if files[name] in result["matched"] else "it matches no other"
    c2w = convert_poses([result["c2w"][files[name]] for name in names], "OpenCV c2w", [])
    focal = c2w.new_tensor([result["focals"][files[name]] for name in names])
    width, height = torch.tensor([copies[name].size for name in names]).T
    c2w[height > width] @= PORTRAIT_ROTATION
    bounds = torch.tensor(np.quantile(result["depths"], [0.1, 0.9]))[None]
    return EstimatedCameras(names, c2w, build_intrinsics(focal / width, focal / height, 0.5, 0.5), bounds, left_out)

"""Generated views on disk: a scene that this project and nerfstudio read back, with an animation of it.

A result is staged in a hidden directory and then committed, so it appears complete or not at all. Its
transforms.json lists its files, and only those are ever replaced.
"""

import itertools
import os
import re
import shutil
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from PIL import Image

from camera import Camera
from nanonvs import animation
from nanonvs.errors import Refusal, import_optional
from nanonvs.files import read_json, write_json
from nanonvs.point_cloud import DepthMap, PointCloud
from nanonvs.scenes.depth_maps import MILLIMETRES_PER_METRE
from nanonvs.scenes.photos import IMAGE_SUFFIXES, has_signature
from nanonvs.scenes.sfm import RegisteredImages, exit_on_sigterm
from nanonvs.scenes.transforms import is_result, write_transforms
from nanonvs.scenes.video import VIDEO_SUFFIXES

FPS = 24.0
PARTIAL_PREFIX, COMMITTED_PREFIX = ".nanonvs-partial-", ".nanonvs-committed-"
MAX_PENDING_VIEWS = 32  # generated, but not yet written
SUBDIRECTORIES = ("images", "depth", "inputs/images", "inputs")
RESULT_FILES = re.compile(
    r"transforms\.json|animation\.(gif|mp4)|points\.ply|images/\d{5}\.png|depth/\d{5}\.npy"
    r"|inputs/(transforms\.json|bounds\.npy|images/\d+\.jpg)"
)


def check_can_write(path: Path) -> Path:
    """Refuse a path under a file or in a read-only directory. Returns its nearest existing ancestor."""
    ancestor = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not ancestor.is_dir():
        raise Refusal(f"{ancestor}: not a folder")
    if not os.access(ancestor, os.W_OK):
        raise Refusal(f"{ancestor}: no permission to write here")
    return ancestor


def list_result_files(directory: Path) -> set[str]:
    """The files that a result's transforms.json lists. Empty if nanonvs did not write it."""
    try:
        scene = read_json(directory / "transforms.json")
        notes = scene["nanonvs"]
        names = [frame["file_path"] for frame in scene["frames"]]
        if "checkpoint" not in notes:  # registered photos, whose directory the user may have copied here
            return set()
        if "files" in notes:
            names += notes["files"]
        else:  # results of version 0.1
            names += ["animation.gif", *_list_registered_files(directory / "inputs")]
        return {"transforms.json", *filter(RESULT_FILES.fullmatch, names)}
    except (Refusal, OSError, KeyError, TypeError):
        return set()


def read_result_scale(path: Path) -> float | None:
    """The scene depth that a result was generated with, given its directory or transforms.json."""
    file = path / "transforms.json" if path.is_dir() else path
    return read_json(file)["nanonvs"].get("scene_depth") if is_result(file) else None


def _list_registered_files(directory: Path) -> list[str]:
    file = directory / "transforms.json"
    if not file.exists() or "nanonvs" not in (scene := read_json(file)):
        return []
    names = ["transforms.json", "bounds.npy", *(frame["file_path"] for frame in scene["frames"])]
    return [f"inputs/{name}" for name in names]


def _list_matching_files(directory: Path) -> list[str]:
    """The existing files whose names a result may use."""
    found = (file for name in ("", *SUBDIRECTORIES) for file in (directory / name).glob("*"))
    return sorted(filter(RESULT_FILES.fullmatch, (file.relative_to(directory).as_posix() for file in found)))


@dataclass
class Destination:
    """Where a result goes: a directory, one animation file, or with `numbered` the first free of path/1, path/2, ..."""

    path: Path
    overwrite: bool = False
    numbered: bool = False

    @property
    def is_file(self) -> bool:
        return not self.numbered and self.path.suffix.lower() in animation.SUFFIXES

    def check(self, source: Path | None = None) -> None:
        """Refuse to replace anything but an earlier result, and that unless asked. `source` is the run's input."""
        out = self.path
        suffix = out.suffix.lower()
        check_can_write(out if self.is_file else out / "images")
        if self.numbered:
            return
        if self.is_file:
            if suffix == ".mp4":
                import_optional("av", "video")
            existing = [out] if os.path.lexists(out) else []
            foreign = [file for file in existing if not has_signature(file)]
        else:
            if suffix in IMAGE_SUFFIXES + VIDEO_SUFFIXES and not out.is_dir():
                raise Refusal(f"{out}: --out is a folder, or a file that ends in {', '.join(animation.SUFFIXES)}")
            listed = {out / name for name in list_result_files(out)}
            existing = [out / name for name in _list_matching_files(out)]
            foreign = [file for file in existing if file not in listed]
            for directory in (out / name for name in SUBDIRECTORIES):  # never mix with a user's photos
                if os.path.lexists(directory) and not (directory.is_dir() and (listed or not any(directory.iterdir()))):
                    foreign.append(directory)
        if foreign:
            raise Refusal(f"{foreign[0]}: nanonvs did not write it, and will not replace it; choose another --out")
        replaced = {path.resolve() for file in existing for path in (file, *(() if self.is_file else [file.parent]))}
        if source and source.resolve() in replaced | {out.resolve()}:
            raise Refusal(f"{out}: a result may replace an earlier one, but never its input; choose another --out")
        if existing and not self.overwrite:
            raise Refusal(f"{out}: it holds an earlier result; choose another --out, or add --overwrite")

    def write(
        self,
        cameras: list[Camera],
        images: Iterable[Image.Image],
        notes: dict[str, Any],
        fps: float = FPS,
        registered: RegisteredImages | None = None,
        depth_maps: Iterable[DepthMap] | None = None,
    ) -> Path:
        """Returns the file to show the user. `registered` photos, whose cameras were estimated, are kept as inputs/."""
        ancestor = check_can_write(self.path if self.is_file else self.path / "images")
        with exit_on_sigterm(), TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=ancestor) as temporary:
            (staged := Path(temporary, "result")).mkdir()
            if self.is_file:
                file = staged / self.path.name
                with animation.open_animation(file, cameras[0].size, len(cameras), fps) as add_frame:
                    _write_in_background(add_frame, zip(images))
                self._recheck_destination(file)
                self.path.parent.mkdir(parents=True, exist_ok=True)
                return file.replace(self.path)
            if registered:
                registered.write(staged / "inputs")
            preview = _write_scene(staged, cameras, images, depth_maps, notes, fps)
            return (_rename_to_unused(staged, self.path) if self.numbered else self._commit(staged)) / preview

    def _recheck_destination(self, staged: Path) -> None:
        """Another run, or the user, may have written here since the start. Then both results are kept."""
        try:
            self.check()
        except Refusal:
            directory = staged.parent if self.is_file else staged
            fallback = _rename_to_unused(directory, self.path.parent, f"{self.path.stem}-")
            raise Refusal(f"{self.path}: it was written to during this run, so this result is in {fallback}") from None

    def _commit(self, staged: Path) -> Path:
        out = self.path
        out.parent.mkdir(parents=True, exist_ok=True)
        if not out.exists():
            with suppress(OSError):  # another run was faster
                return staged.rename(out)
        self._recheck_destination(staged)
        _replace_result(_rename_to_unused(staged, out, COMMITTED_PREFIX), out)
        return out


def _replace_result(committed: Path, out: Path) -> None:
    """Copy the result `committed`, a subdirectory of `out`, over the one in `out`, which may hold a user's files too.

    If the process is killed at any point, out/transforms.json describes one complete result, the old or the new, and
    lists every file that the next --overwrite must replace.
    """
    old, new = (list_result_files(directory) - {"transforms.json"} for directory in (out, committed))
    interim = read_json(committed / "transforms.json")
    interim["nanonvs"]["files"] = sorted(old | new)
    for fields in (interim, *interim["frames"]):
        fields |= {key: f"{committed.name}/{name}" for key, name in fields.items() if key.endswith("file_path")}
    write_json(committed / "interim.json", interim)
    (committed / "interim.json").replace(out / "transforms.json")
    for name in old:
        (out / name).unlink(missing_ok=True)
    for name in SUBDIRECTORIES:
        with suppress(OSError):  # it is absent, or has files of the user's
            (out / name).rmdir()
    for name in new:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(committed / name, out / name)
    (committed / "transforms.json").replace(out / "transforms.json")
    for directory in out.glob(f"{COMMITTED_PREFIX}*"):  # also those of killed runs
        shutil.rmtree(directory)


def _rename_to_unused(staged: Path, parent: Path, prefix: str = "") -> Path:
    """Renaming a directory onto one that has files fails, so two runs never take the same number."""
    parent.mkdir(parents=True, exist_ok=True)
    numbers = itertools.count(1)
    while True:
        out = parent / f"{prefix}{next(numbers)}"
        try:
            if not os.path.lexists(out):
                return staged.rename(out)
        except OSError:
            if not os.path.lexists(out):
                raise


def _write_in_background(write_view: Callable[..., None], views: Iterable[tuple]) -> None:
    """Call `write_view(*view)` in order on another thread, while this one generates the next views."""
    with ThreadPoolExecutor(1) as executor:
        pending = deque[Future]()
        for view in views:
            pending.append(executor.submit(write_view, *view))
            while pending and (pending[0].done() or len(pending) > MAX_PENDING_VIEWS):
                pending.popleft().result()
        for future in pending:
            future.result()


def _write_scene(
    directory: Path,
    cameras: list[Camera],
    images: Iterable[Image.Image],
    depth_maps: Iterable[DepthMap] | None,
    notes: dict[str, Any],
    fps: float,
) -> str:
    """Returns the name of the file to show the user."""
    count = len(cameras)
    frames = [{"file_path": f"images/{i:05d}.png"} for i in range(count)]
    animations = ["animation.gif", "animation.mp4"][: 1 + (count > 1 and animation.can_write_mp4())]
    cloud = PointCloud(count)
    (directory / "images").mkdir()

    def write_view(i: int, image: Image.Image, depth_map: DepthMap | None = None) -> None:
        image.save(directory / frames[i]["file_path"], compress_type=zlib.Z_RLE)  # fast, and still small
        for add_frame in encoders:
            add_frame(image)
        if depth_map:  # nerfstudio reads any depth file as thousandths of the unit. 16 bits would not fit every unit
            frames[i]["depth_file_path"] = name = f"depth/{i:05d}.npy"
            (directory / "depth").mkdir(exist_ok=True)
            np.save(directory / name, MILLIMETRES_PER_METRE * depth_map.depth.numpy())
            cloud.add_view(cameras[i], image, depth_map)

    with ExitStack() as stack:
        files = (animation.open_animation(directory / name, cameras[0].size, count, fps) for name in animations)
        encoders = list(map(stack.enter_context, files))
        columns = (images, depth_maps) if depth_maps else (images,)
        _write_in_background(write_view, zip(range(count), *columns, strict=True))
    fields: dict[str, Any] = {}
    if depth_maps:
        cloud.write_ply(directory / "points.ply")
        fields = {"ply_file_path": "points.ply", "depth_unit_scale_factor": 1 / MILLIMETRES_PER_METRE}
    notes = notes | {"files": [name for name in _list_matching_files(directory) if not name.startswith("images/")]}
    c2w, K, sizes = zip(*((camera.c2w, camera.normalized_K, camera.size) for camera in cameras), strict=True)
    write_transforms(
        directory / "transforms.json", frames, torch.stack(c2w), torch.stack(K), sizes, nanonvs=notes, **fields
    )
    return animations[-1] if count > 1 else frames[0]["file_path"]

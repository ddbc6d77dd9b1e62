"""Frames that a user or a benchmark names by index, counted from 0 in the order of the camera file."""

from pathlib import Path

from nanonvs.errors import Refusal
from nanonvs.files import read_json
from nanonvs.scenes.reading import report_malformed
from nanonvs.scenes.scene import Scene


def read_split(scene: Scene, name: str) -> tuple[list[int], list[int]]:
    """SEVA's train_test_split_<name>.json: inputs and targets, in its order. A target with a lost pose is left out."""
    camera_file = Path(scene.name)
    directories = [scene.directory or camera_file.parent, camera_file if camera_file.is_dir() else camera_file.parent]
    paths = [directory / f"train_test_split_{name}.json" for directory in directories]
    if not (path := next(filter(Path.is_file, paths), None)):
        files = (file for directory in directories for file in directory.glob("train_test_split_*.json"))
        available = {file.stem.rpartition("_")[2] for file in files}
        raise Refusal(f"{paths[0]}: no such split (this scene has: {', '.join(sorted(available)) or 'none'})")
    with report_malformed(path, "the split"):
        split = read_json(path)
        inputs, targets = (check_frames(list(split[key]), len(scene.files), path) for key in ("train_ids", "test_ids"))
    targets = [frame for frame in targets if frame not in scene.lost]
    if not inputs or not targets:
        raise Refusal(f"{path}: train_ids and test_ids must each name a frame that has a pose")
    return inputs, targets


def check_frames(indices: list[int], frame_count: int, source: object) -> list[int]:
    for n in indices:
        if type(n) not in (int, float):
            raise Refusal(f"{source}: frame {n!r} is not a number")
        if not 0 <= n < frame_count or n != int(n):
            raise Refusal(f"{source}: frame {n!r} is out of range; the scene has frames 0 to {frame_count - 1}")
    return [int(n) for n in indices]

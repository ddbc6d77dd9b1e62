"""The data set, and a command that shows what was read from one scene.

    python data.py PATH [--json] [--draw cameras.png]

A data set is a sequence of `Scene`s, whatever their format on disk:

    write_index(file, ["re10k"], [data_root])   # find the clips once, and split them
    scenes = IndexedScenes(file, "train")       # or "held_out"
    images, c2w, K = scenes[0].views([0, 8], (256, 256))

The index is in nanonvs/scenes/dataset.py. nanonvs/scenes/layouts.py detects each format and names its reader.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from PIL.PngImagePlugin import PngInfo

from camera import to_pixel_intrinsics
from nanonvs.errors import Refusal, handle_command_errors
from nanonvs.files import open_atomic
from nanonvs.scenes.dataset import IndexedScenes, read_clip_names, summarize_index, write_index
from nanonvs.scenes.drawing import draw_cameras
from nanonvs.scenes.layouts import open_scene
from nanonvs.scenes.photos import get_natural_sort_key
from nanonvs.scenes.posecheck import check_poses
from nanonvs.scenes.scene import NO_FILE, Scene

__all__ = ["IndexedScenes", "describe_frames", "read_clip_names", "summarize_index", "write_index"]

DRAWING_SIGNATURE = "nanonvs data.py --draw"


def describe_frames(scene: Scene) -> list[dict[str, Any]]:
    """The frames that have a photo, with K in its pixels. Without any photos, all frames at their declared size."""
    if frames := scene.present:
        side = 1 if scene.read_stored_size else None  # the smallest copy shows that a photo decodes
        photos = (photo for i in range(0, len(frames), 64) for photo in scene.photos(frames[i : i + 64], side))
        sizes = [scene.get_image_size(i) if side else photo.size for i, photo in zip(frames, photos, strict=True)]
    else:
        frames = sorted(scene.posed, key=lambda i: get_natural_sort_key(scene.files[i])) if scene.sizes else scene.posed
        sizes = [scene.sizes[i] if scene.sizes else (1, 1) for i in frames]
    return [
        {
            "frame": i,
            "file": None if scene.files[i] == NO_FILE else scene.files[i],
            "size_wh": size,
            "K": to_pixel_intrinsics(scene.K[i], size).tolist(),
            "c2w": scene.c2w[i].tolist(),
        }
        for i, size in zip(frames, sizes, strict=True)
    ]


def _save_drawing(scene: Scene, path: Path) -> None:
    """It replaces an earlier drawing, and no other file."""
    if path.suffix.lower() != ".png" or path.is_dir():
        raise Refusal(f"--draw {path}: name a .png file")
    if path.exists():
        with path.open("rb") as file:
            if DRAWING_SIGNATURE.encode() not in file.read(200):
                raise Refusal(f"--draw {path}: nanonvs did not draw it, and will not replace it")
    tags = PngInfo()
    tags.add_text("Software", DRAWING_SIGNATURE)
    with open_atomic(path) as file:
        draw_cameras(scene).save(file, "png", pnginfo=tags)


@handle_command_errors
def main(argv: list[str] | None) -> None:
    parser = argparse.ArgumentParser(description="Show what is read from a scene, and check its poses by its photos.")
    parser.add_argument("path", type=Path, help="a scene's directory or camera file (docs/data.md)")
    parser.add_argument("--clip", help="which scene, if the path holds several")
    parser.add_argument("--frames-root", type=Path, help="the directory of a RealEstate10K clip's frames or video")
    parser.add_argument("--json", action="store_true", help="print every camera: OpenCV c2w, and K in pixels")
    parser.add_argument("--draw", type=Path, metavar="PNG", help="draw the cameras")
    args = parser.parse_args(argv)
    scene = open_scene(args.path, args.clip, args.frames_root)
    if args.draw:
        _save_drawing(scene, args.draw)
    frames = describe_frames(scene)
    verdict = check_poses(scene)
    remarks = scene.list_warnings()
    if args.json:
        print(json.dumps({"frames": frames, "pose_check": verdict, "remarks": remarks}))
        sys.stderr.writelines(f"{line}\n" for line in remarks)
        return
    first = frames[0]
    (fx, _, cx), (_, fy, cy), _ = first["K"]
    print(f"{scene.name}: {len(scene.posed)} cameras, {len(scene.present)} photos", *remarks, sep="\n")
    width, height = first["size_wh"]
    print(f"{scene.files[first['frame']]}: {width}x{height}, f ({fx:.1f}, {fy:.1f}), c ({cx:.1f}, {cy:.1f})")
    print(f"depth maps: {'no' if scene.depth(first['frame']) is None else 'yes'}")
    print(f"pose check: {verdict}")


if __name__ == "__main__":
    main()

"""Seeded damage to each format gives a one-line refusal or valid cameras, in bounded time and memory.

A changed digit makes another valid file, so only a cut file, or one with a byte that no number has, is held to the true
cameras.
"""

import json
import random
import re
import resource
import time
from contextlib import contextmanager
from pathlib import Path

import layouts_on_disk as disk
import numpy as np
import pytest
from helpers import write_room_directory

import data
from camera import check_cameras
from nanonvs.errors import Refusal
from nanonvs.scenes.layouts import open_scene
from nanonvs.scenes.splits import read_split

INVALID_VALUES = (b"nan NaN -Infinity 1e999 -1 0 " + b"9" * 30 + b' null "x" [] {} true').split()


def write_room_scene(root):
    return write_room_directory(root, side=16, depth=True)


FILES = [
    (disk.write_re10k, "*.txt"),
    (disk.write_re10k, "999000.jpg"),
    (disk.write_re10k_cut_video, "*.mp4"),
    (disk.write_re10k_whole_video, "*.mp4"),
    (disk.write_chunk, "*.torch"),
    (disk.write_lvsm, "*.json"),
    (disk.write_dl3dv, "transforms.json"),
    (disk.write_blender, "*.json"),
    (write_room_scene, "transforms.json"),
    (write_room_scene, "train_test_split_2.json"),
    (write_room_scene, "images/000.png"),
    (write_room_scene, "depth/000.png"),
    (disk.write_llff, "*.npy"),
    *((disk.write_colmap, f"{part}.txt") for part in ("cameras", "images", "points3D")),
    *((disk.write_colmap_binary, f"{part}.bin") for part in ("cameras", "images", "points3D")),
    (disk.write_polycam, "999000.json"),
    (disk.write_seven_scenes, "*2.pose.txt"),
    (disk.write_seven_scenes, "camera-intrinsics.txt"),
]


def generate_corruptions(original, is_text, rounds, rng):
    """Damaged copies, and whether the cameras that are read from each must be true ones."""
    for _ in range(rounds):
        offset = rng.randrange(len(original))
        span = rng.randrange(1, 40)
        yield original[:offset], True
        yield original[:offset] + bytes([original[offset] ^ 1 << rng.randrange(8)]) + original[offset + 1 :], False
        yield original[:offset] + original[offset + span :], False
        if is_text:
            is_table = b"{" not in original  # in JSON, a changed key is one that is left out
            yield original[:offset] + rng.choice([b"\0", b"\xff", b"?"]) + original[offset:], is_table
            number = rng.choice(list(re.finditer(rb"-?[\d.]+(e-?\d+)?", original)))
            yield original[: number.start()] + rng.choice(INVALID_VALUES) + original[number.end() :], False
        else:  # counts and sizes lie near the start
            offset = rng.randrange(min(len(original), 200))
            yield original[:offset] + rng.choice([b"\xff", b"\x7f", b"\0"]) * 4 + original[offset + 4 :], False


@contextmanager
def limit_memory():
    """Where the system tells how much is in use, taking 1 GiB more fails."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    if (status := Path("/proc/self/status")).exists():
        used = int(re.search(r"VmData:\s*(\d+)", status.read_text())[1]) * 1024
        resource.setrlimit(resource.RLIMIT_DATA, (used + 2**30, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def read_scene(root):
    scene = open_scene(root)
    if frames := scene.present:
        check_cameras(*scene.views(frames, (8, 8))[1:], "what was read")
        scene.depth(frames[0])
    if (root / "train_test_split_2.json").exists():
        assert all(0 <= frame < len(scene.files) for frames in read_split(scene, "2") for frame in frames)
    described = data.describe_frames(scene)
    json.dumps([described, scene.depth_hint, scene.list_warnings()], allow_nan=False)
    return {frame["file"]: frame for frame in described if frames}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rounds", [6, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("write", "pattern"), FILES)
def test_damage_gives_a_refusal_or_the_right_cameras(tmp_path, write, pattern, rounds):
    write(tmp_path)
    (file,) = tmp_path.rglob(pattern)
    expected = read_scene(tmp_path)
    refusal_count = 0
    copies = generate_corruptions(file.read_bytes(), file.suffix in (".txt", ".json"), rounds, random.Random(pattern))
    with limit_memory():
        for content, must_be_true in copies:
            file.write_bytes(content)
            start = time.process_time()
            try:
                for name, frame in read_scene(tmp_path).items():
                    for key in ("K", "c2w") if must_be_true else ():
                        np.testing.assert_allclose(frame[key], expected[name][key], atol=1e-4, err_msg=repr(content))
            except Refusal as error:
                refusal_count += 1
                assert str(tmp_path) in str(error) and "\n" not in str(error) and len(str(error)) < 600
                assert "allocate" not in str(error).lower()
            assert time.process_time() - start < 5
    assert refusal_count or "points3D" in pattern  # the points give only a hint

"""Where results go. Nothing of the user's is lost, and a result appears whole or not at all."""

import json
import os
import shutil
import signal
import sys
import threading

import numpy as np
import pytest
import torch
from helpers import edit_json, get_refusal_message, read_output_images, run_command, write_room_directory
from PIL import Image

import sample
from camera import Camera, build_intrinsics
from nanonvs import Refusal, open_scene
from nanonvs.results import MAX_PENDING_VIEWS, Destination

CAMERA = Camera(torch.eye(4), build_intrinsics(16, 16, 8, 8), (16, 16))
NOTES = {"checkpoint": "weights.pt"}


def generate_views(*greys):
    """Cameras and images. A function among the greys is called when its image is generated."""
    images = (Image.new("RGB", (16, 16), (grey() if callable(grey) else grey,) * 3) for grey in greys)
    return [CAMERA] * len(greys), images


def read_grey_levels(directory):
    return read_output_images(directory)[:, 0, 0, 0].tolist()


def read_contents(directory):
    return {file: file.is_file() and file.read_bytes() for file in directory.rglob("*")}


@pytest.fixture
def scene(tmp_path):
    return write_room_directory(tmp_path / "scene", views=4, side=32)


@pytest.fixture
def fast_args(scene):
    return ["--scene", scene, "--steps", 1, "--frames", 3]


def test_an_earlier_result_is_replaced_only_when_asked_and_a_scene_never(scene, fast_args, tmp_path):
    out = tmp_path / "out"
    run_command(sample, *fast_args, "--out", out)
    before = read_contents(tmp_path)
    assert "--overwrite" in get_refusal_message(sample, *fast_args, "--out", out)
    assert "out of range" in get_refusal_message(sample, *fast_args, "--out", out, "--overwrite", "--inputs", 9)
    assert "did not write it" in get_refusal_message(sample, "--out", scene, "--overwrite")
    assert "never its input" in get_refusal_message(sample, "--scene", out, "--out", out, "--overwrite")
    assert "never its input" in get_refusal_message(sample, "--scene", scene / "images", "--out", scene / "images")
    assert read_contents(tmp_path) == before
    run_command(sample, *fast_args, "--out", out, "--overwrite", "--frames", 2)
    assert len(read_output_images(out)) == 2


@pytest.mark.parametrize("version", ["0.1", "today"])
def test_overwriting_keeps_the_users_files(fast_args, tmp_path, version):
    out = tmp_path / "out"
    run_command(sample, *fast_args, "--out", out)
    if version == "0.1":
        (out / "animation.mp4").unlink(missing_ok=True)
        edit_json(out / "transforms.json", lambda content: content["nanonvs"].pop("files"))
    (out / "inputs").mkdir()
    user_files = [out / name for name in ("notes.txt", "images/best.png", "inputs/photo.jpg")]
    for file in user_files:
        file.write_text("user data")
    run_command(sample, *fast_args, "--out", out, "--overwrite", "--frames", 2)
    assert all(file.read_text() == "user data" for file in user_files) and not (out / "images/00002.png").exists()
    (out / "images/00002.png").write_text("user data")
    assert "00002.png: nanonvs did not write it" in get_refusal_message(sample, *fast_args, "--out", out, "--overwrite")


def test_an_interrupted_run_changes_no_file(tmp_path):
    def interrupt():
        assert read_grey_levels(tmp_path / "out") == [1, 2, 3]  # what a kill would leave
        raise KeyboardInterrupt

    Destination(tmp_path / "out").write(*generate_views(1, 2, 3), NOTES)
    before = read_contents(tmp_path)
    for name in ("out", "new", "new.gif"):
        with pytest.raises(KeyboardInterrupt):
            Destination(tmp_path / name, overwrite=True).write(*generate_views(4, interrupt), NOTES)
    assert read_contents(tmp_path) == before


def test_sigterm_during_generation_leaves_no_partial_directory(tmp_path):
    def fail(*_):
        pytest.fail("SIGTERM was not handled")

    previous_handler = signal.signal(signal.SIGTERM, fail)
    try:
        with pytest.raises(SystemExit, match="143"):
            Destination(tmp_path / "out").write(*generate_views(1, lambda: signal.raise_signal(signal.SIGTERM)), NOTES)
    finally:
        assert signal.signal(signal.SIGTERM, previous_handler) is fail
    assert not list(tmp_path.iterdir())


def test_a_kill_at_any_step_of_overwriting_leaves_a_complete_result_that_can_be_overwritten(tmp_path, monkeypatch):
    out, snapshots = tmp_path / "out", []
    Destination(out).write(*generate_views(1, 2, 3), NOTES)
    (out / "notes.txt").write_text("user data")

    def snapshot_before(operation):
        """A kill leaves the files as they are before some operation."""

        def run_operation(*args, **kwargs):
            snapshots.append(read_contents(out))
            return operation(*args, **kwargs)

        return run_operation

    with monkeypatch.context() as patch:
        for module, name in [(os, "rename"), (os, "replace"), (os, "unlink"), (os, "rmdir"), (shutil, "copyfile")]:
            patch.setattr(module, name, snapshot_before(getattr(module, name)))
        Destination(out, overwrite=True).write(*generate_views(7, 8), NOTES)
    results = set()
    for snapshot in snapshots:
        shutil.rmtree(out)
        for file, content in snapshot.items():
            (file.parent if content else file).mkdir(parents=True, exist_ok=True)
            if content:
                file.write_bytes(content)
        scene = open_scene(out)
        results.add(tuple(image.getpixel((0, 0))[0] for image in scene.photos(scene.posed, None)))
        (again := Destination(out, overwrite=True)).check()
        again.write(*generate_views(9), NOTES)
        assert read_grey_levels(out) == [9] and (out / "notes.txt").exists() and not list(out.glob(".*committed*"))
    assert results == {(1, 2, 3), (7, 8)}


def test_views_are_written_during_generation_and_a_write_error_stops_it(tmp_path, monkeypatch):
    is_saving = threading.Event()

    def fail(*_, **__):
        is_saving.set()
        assert threading.current_thread() is not threading.main_thread()
        raise OSError("the disk is full")

    monkeypatch.setattr(Image.Image, "save", fail)
    greys = [1, lambda: int(is_saving.wait(60)), *[3] * MAX_PENDING_VIEWS, lambda: pytest.fail("generation went on")]
    with pytest.raises(OSError, match="the disk is full"):
        Destination(tmp_path / "out").write(*generate_views(*greys), NOTES)
    assert not list(tmp_path.iterdir())


def test_runs_that_overlap_never_share_a_directory(tmp_path):
    def write_concurrently(out):
        out.write(*generate_views(1, lambda: out.write(*generate_views(7, 8), NOTES) and 2), NOTES)

    write_concurrently(Destination(tmp_path / "out", numbered=True))
    assert [read_grey_levels(tmp_path / "out" / n) for n in "12"] == [[7, 8], [1, 2]]
    with pytest.raises(Refusal, match="this result is in .*named-1"):
        write_concurrently(Destination(tmp_path / "named"))
    assert [read_grey_levels(tmp_path / name) for name in ("named", "named-1")] == [[7, 8], [1, 2]]


def test_an_mp4_has_every_view_at_the_given_rate(fast_args, tmp_path):
    av = pytest.importorskip("av")
    run_command(sample, *fast_args, "--out", tmp_path / "out")
    run_command(sample, *fast_args, "--out", tmp_path / "fly.mp4", "--fps", 12)
    for file, fps in (("fly.mp4", 12), ("out/animation.mp4", 24)):
        with av.open(tmp_path / file) as video:
            frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
            assert video.streams.video[0].average_rate == fps
            assert video.streams.video[0].codec_context.color_trc == 13  # sRGB
        error = np.stack(frames)[:, None] - read_output_images(tmp_path / "out")
        assert abs(error).mean((2, 3, 4)).argmin(1).tolist() == [0, 1, 2]
        assert abs(error.mean((0, 1, 2, 3))).max() < 2  # no shift of colour


@pytest.mark.parametrize("name", ["fly.mp4", "fly.gif", "fly.png"])
def test_an_animation_replaces_only_one_that_nanonvs_wrote(fast_args, tmp_path, name):
    if name.endswith("mp4"):
        pytest.importorskip("av")
    args = [*fast_args, "--out", tmp_path / name]
    run_command(sample, *args)
    assert "--overwrite" in get_refusal_message(sample, *args)
    run_command(sample, *args, "--overwrite")
    (tmp_path / name).write_text("user data")
    assert "did not write it" in get_refusal_message(sample, *args, "--overwrite")


def test_without_the_video_extra_there_is_a_gif_and_a_line_on_mp4(fast_args, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "av", None)
    run_command(sample, *fast_args, "--out", tmp_path / "out", "--fps", 10)
    assert ".[video]" in capsys.readouterr().out and ".[video]" in get_refusal_message(
        sample, *fast_args, "--out", tmp_path / "a.mp4"
    )
    assert json.loads((tmp_path / "out/transforms.json").read_text())["nanonvs"]["files"] == ["animation.gif"]
    with Image.open(tmp_path / "out/animation.gif") as gif:
        assert (gif.n_frames, gif.info["duration"]) == (3, 100)


def test_a_copy_of_the_kept_inputs_is_not_taken_for_a_result(scene, fast_args, tmp_path):
    copy = shutil.copytree(scene, tmp_path / "copy")
    edit_json(copy / "transforms.json", lambda content: content.update(nanonvs={"left_out": {}}))
    assert "did not write it" in get_refusal_message(sample, *fast_args, "--out", copy, "--overwrite")

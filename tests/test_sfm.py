"""Photos and videos without cameras."""

import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    assert_close,
    edit_json,
    get_refusal_message,
    read_output_images,
    run_command,
    write_room_directory,
)
from layouts_on_disk import require_pycolmap
from PIL import ExifTags, Image

import sample
from camera import axis_angle_to_matrix, build_pose, compute_relative_pose
from nanonvs.animation import create_png_signature
from nanonvs.errors import Refusal
from nanonvs.files import compute_digest, read_json
from nanonvs.scenes import reconstruct, sfm
from nanonvs.scenes.layouts import open_scene
from nanonvs.scenes.photos import fingerprint_files
from nanonvs.scenes.video import read_video_frames, sample_video_frames
from nanonvs.synthetic.rooms import FIRST_HELD_OUT_SEED, Room

FAST_FLAGS = ["--steps", 1, "--frames", 2]


@pytest.fixture(scope="module")
def ground_truth():
    require_pycolmap()
    scene = Room(FIRST_HELD_OUT_SEED + 318, views=5).to_scene(400)
    return [photo.crop((0, 50, 400, 350)) for photo in scene.photos(scene.present, None)], scene.c2w


def compute_pose_errors(found, true):
    """The largest errors of rotation (degrees) and position (a fraction of the path), after the best scale."""
    a, b = compute_relative_pose(found[0], found), compute_relative_pose(true[0], true)
    rotation_error = (((a[:, :3, :3] * b[:, :3, :3]).sum((1, 2)) - 1) / 2).clamp(max=1).acos().rad2deg()
    a, b = a[:, :3, 3], b[:, :3, 3]
    return rotation_error.max(), (a * (a * b).sum() / (a * a).sum() - b).norm(dim=1).max() / b.norm(dim=1).max()


def test_a_directory_of_photos_is_registered_and_kept_with_the_result(ground_truth, tmp_path, capsys):
    photos, c2w = ground_truth
    (directory := tmp_path / "my photos é").mkdir()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for i, photo in enumerate(photos):
        photo.rotate(90, expand=True).save(directory / f"IMG {i}.JPG", quality=95, exif=exif)
    Image.new("RGB", (400, 300), "grey").save(directory / "wall.png")
    (directory / "broken.jpg").write_text("no")
    run_command(sample, *FAST_FLAGS, "--scene", directory, "--out", tmp_path / "out")
    output = capsys.readouterr().out
    assert (
        "5 of 7" in output and "wall.png: it matches no other" in output and "broken.jpg: it does not decode" in output
    )
    assert "extracting features\nmatching photos\nregistering photos\n" in output
    assert read_output_images(tmp_path / "out").shape == (2, 300, 400, 3)
    rotation_error, position_error = compute_pose_errors(open_scene(tmp_path / "out/inputs").c2w, c2w)
    assert rotation_error < 2 and position_error < 0.1
    assert read_json(tmp_path / "out/inputs/transforms.json")["frames"][3]["source"] == "IMG 3.JPG"
    shutil.rmtree(directory)
    run_command(sample, *FAST_FLAGS, "--scene", tmp_path / "out/inputs", "--out", tmp_path / "again")
    assert (read_output_images(tmp_path / "again") == read_output_images(tmp_path / "out")).all()


def test_a_phones_video_is_rotated_upright_and_registered(ground_truth, tmp_path, monkeypatch):
    av = pytest.importorskip("av")
    photos, c2w = ground_truth
    with av.open(str(tmp_path / "walk.MOV"), "w", "mov") as file:
        stream = file.add_stream("mpeg4", rate=10)
        codec = stream.codec_context
        codec.width, codec.height, codec.bit_rate = 300, 400, 20_000_000
        stream.set_display_rotation(-90)
        for photo in [*photos, photos[-1]]:
            file.mux(stream.encode(av.VideoFrame.from_image(photo.rotate(90, expand=True))))
        file.mux(stream.encode(None))
    assert read_video_frames(tmp_path / "walk.MOV", [0], by_time=False)[0].size == (400, 300)
    monkeypatch.setattr(sfm, "VIDEO_FRAME_COUNT", 5)
    run_command(sample, *FAST_FLAGS, "--scene", tmp_path / "walk.MOV", "--out", tmp_path / "out")
    rotation_error, position_error = compute_pose_errors(open_scene(tmp_path / "out/inputs").c2w, c2w)
    assert rotation_error < 2 and position_error < 0.1


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NANONVS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def save_images(photos, directory, **tags):
    directory.mkdir()
    for i, photo in enumerate(photos):
        photo.save(directory / f"IMG_{8 + i}.jpg", quality=95, **tags)
    return directory


def read_contents(directory):
    return b"".join(file.read_bytes() for file in directory.rglob("*") if file.is_file())


@pytest.fixture(scope="module")
def mixed_photos(ground_truth, tmp_path_factory):
    """A directory of portrait and landscape photos with private tags, and a cache that holds their cameras."""
    root = tmp_path_factory.mktemp("mixed")
    (exif := Image.Exif())[ExifTags.Base.Artist] = "secret"
    angles = 0, 90, 0, -90, 90
    photos = [photo.rotate(angle, expand=True) for photo, angle in zip(ground_truth[0], angles, strict=True)]
    save_images(photos, root / "photos", comment=b"secret", xmp=b"secret", exif=exif)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NANONVS_CACHE", str(root / "cache"))
        return root, *sfm.open_or_register(root / "photos")


def test_portraits_and_landscapes_share_one_camera(ground_truth, mixed_photos):
    _, scene, _ = mixed_photos
    rolls = torch.tensor([0, 1, 0, -1, 1]).double()[:, None] * torch.tensor([0, 0, torch.pi / 2])
    expected = ground_truth[1] @ build_pose(axis_angle_to_matrix(rolls), 0 * rolls)
    rotation_error, position_error = compute_pose_errors(scene.c2w, expected)
    assert rotation_error < 2 and position_error < 0.1
    assert scene.sizes == [(400, 300), (300, 400), (400, 300), (300, 400), (300, 400)]
    focals = scene.K[:, [0, 1], [0, 1]] * torch.tensor(scene.sizes)
    assert_close(focals, focals[0, 0].expand(5, 2))


def test_the_cache_keeps_cameras_and_a_result_keeps_pixels_only(mixed_photos, tmp_path, monkeypatch):
    root, scene, registered = mixed_photos
    registered.write(tmp_path / "inputs")
    assert b"secret" not in read_contents(tmp_path / "inputs") and 0 < len(read_contents(root / "cache")) < 5000
    monkeypatch.setenv("NANONVS_CACHE", str(root / "cache"))
    monkeypatch.setattr(sfm, "_estimate_cameras", lambda *args: pytest.fail("the cache was not used"))
    assert sfm.open_or_register(root / "photos")[0].c2w.equal(scene.c2w)
    monkeypatch.setenv("NANONVS_CACHE", str(root / "photos/IMG_8.jpg"))  # it cannot be written
    monkeypatch.setattr(sfm, "_estimate_cameras", lambda *args: registered.cameras)
    assert len(sfm.open_or_register(root / "photos")[0].files) == 5


def test_a_format_1_cache_gives_its_cameras_and_loses_its_photos(tmp_path, cache, monkeypatch):
    directory = write_room_directory(tmp_path / "room", side=16)
    photos = sorted((directory / "images").iterdir())
    expected = open_scene(directory)
    old = shutil.copytree(directory, cache / "placed" / compute_digest(fingerprint_files(photos)))
    np.save(old / "bounds.npy", np.array([[2, 6]], np.float32))
    edit_json(old / "transforms.json", lambda c: [f.update(source=f["file_path"][7:]) for f in c["frames"]])
    edit_json(old / "transforms.json", lambda c: c.update(nanonvs={"left_out": {"x.png": "it matches no other"}}))
    monkeypatch.delattr(sfm, "_estimate_cameras")
    for _ in range(2):
        scene, _ = sfm.open_or_register(directory / "images")
        assert scene.c2w.equal(expected.c2w) and scene.K.equal(expected.K) and scene.depth_hint == pytest.approx(3)
        assert "could not register x.png: it matches no other" in scene.list_warnings()
        assert [file.suffix for file in (cache / "placed").iterdir()] == [".pt"]


@pytest.mark.parametrize("result", ["out/1", "."])
def test_an_earlier_result_is_not_taken_for_the_photos_scene(tmp_path, monkeypatch, result):
    directory = save_images([Image.new("RGB", (8, 8))] * 2, tmp_path / "photos")
    write_room_directory(directory / result, side=16)
    Image.new("RGB", (8, 8)).save(directory / "view.png", pnginfo=create_png_signature())
    edit_json(directory / result / "transforms.json", lambda c: c.update(nanonvs={"checkpoint": "causnvs.pt"}))
    monkeypatch.setattr(sfm, "register_images", lambda path, sources: sys.exit([source.name for source in sources]))
    with pytest.raises(SystemExit, match=r"\['IMG_8.jpg', 'IMG_9.jpg'\]"):
        sfm.open_or_register(directory)
    assert len(open_scene(directory / result / "transforms.json").present) == 5


def test_pycolmap_never_shares_a_process_with_torch(mixed_photos):
    assert "pycolmap" not in sys.modules
    code = "import sys, runpy; runpy.run_path('nanonvs/scenes/reconstruct.py'); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.parametrize(("quick_count", "attempts"), [(10, [(False, False)]), (5, [(False, False), (True, True)])])
def test_a_quick_attempt_that_misses_photos_is_followed_by_a_thorough_one(tmp_path, monkeypatch, quick_count, attempts):
    (tmp_path / "copies").mkdir()
    save_images([Image.new("RGB", (8, 8))] * 10, tmp_path / "copies/0")
    recorded = []

    def run_sfm_stub(workspace, photos, *options):
        recorded.append(options)
        return {"c2w": dict.fromkeys(range(8 if options[0] else quick_count)), "options": options}

    monkeypatch.setattr(reconstruct, "run_sfm", run_sfm_stub)
    reconstruct.reconstruct_scene(tmp_path, is_large=True, is_video=True)
    assert recorded == attempts and read_json(tmp_path / "result.json")["options"] == list(attempts[-1])


def test_without_their_extra_heic_photos_are_named_and_never_dropped(ground_truth, tmp_path, monkeypatch):
    directory = save_images(ground_truth[0][:2], tmp_path / "photos")
    for name in ("a.HEIC", "b.heic"):
        (directory / name).touch()
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImportError, match=r"2 of 4 photos are HEIC: a\.HEIC, b\.heic .*\[heic\]"):
        sfm.open_or_register(directory)


def test_a_crash_of_colmap_is_one_line(ground_truth, tmp_path, monkeypatch):
    (tmp_path / "pycolmap.py").write_text("raise RuntimeError('no OpenMP')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(Refusal, match=r"photos: COLMAP failed with status 1: RuntimeError: no OpenMP$"):
        sfm.open_or_register(save_images(ground_truth[0][:2], tmp_path / "photos"))


def test_sigterm_ends_colmap_and_deletes_the_copies(ground_truth, tmp_path, monkeypatch):
    """The stand-in for pycolmap records its process and workspace, and then signals its parent: this process."""
    record = tmp_path / "record"
    code = f"import os, sys, time; print(os.getpid(), sys.argv[1], file=open({str(record)!r}, 'w'), flush=True)"
    (tmp_path / "pycolmap.py").write_text(f"{code}; os.kill(os.getppid(), {signal.SIGTERM:d}); time.sleep(20)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    previous_handler = signal.signal(signal.SIGTERM, signal.SIG_IGN)  # so that a failure does not end pytest
    try:
        with pytest.raises(SystemExit, match="143"):
            sfm.open_or_register(save_images(ground_truth[0][:2], tmp_path / "photos"))
    finally:
        assert signal.signal(signal.SIGTERM, previous_handler) == signal.SIG_IGN
    process_id, workspace = record.read_text().split(maxsplit=1)
    assert not os.path.exists(workspace.strip())
    with pytest.raises(ProcessLookupError):
        os.kill(int(process_id), 0)


def test_a_video_is_opened_once_and_gives_the_frames_at_its_times(tmp_path, monkeypatch):
    av = pytest.importorskip("av")
    opened = []
    with av.open(str(path := tmp_path / "a.mp4"), "w") as file:
        stream = file.add_stream("mpeg4", rate=10)
        codec = stream.codec_context
        codec.width, codec.height, codec.gop_size, codec.max_b_frames = 32, 32, 12, 2
        codec.qmin, codec.qmax = 1, 1
        for frame in [*(av.VideoFrame.from_image(Image.new("RGB", (32, 32), (8 * i,) * 3)) for i in range(31)), None]:
            file.mux(stream.encode(frame))
    colours = [frame.getpixel((9, 9)) for frame in read_video_frames(path, range(30), by_time=False)]
    assert len(set(colours)) == 30
    monkeypatch.setattr(av, "open", lambda *args, real=av.open: opened.append(args) or real(*args))
    for count in (2, 6, 30):
        assert [frame.getpixel((9, 9)) for _, frame in sample_video_frames(path, count, 32)] == colours[:: 30 // count]
    assert len(opened) == 3


def test_a_failure_says_why_and_writes_nothing(ground_truth, tmp_path, monkeypatch):
    args = "--scene", tmp_path, "--out", tmp_path / "out"
    ground_truth[0][0].save(tmp_path / "a.png")
    assert "takes two" in get_refusal_message(sample, *args)
    Image.new("RGB", (400, 300), "grey").save(tmp_path / "b.png")
    assert "no two photos have enough in common" in get_refusal_message(sample, *args)
    ground_truth[0][0].save(tmp_path / "b.png")
    assert "no parallax" in get_refusal_message(sample, *args)
    monkeypatch.setattr(sfm, "MAX_IMAGES", 1)
    assert "the limit is 1" in get_refusal_message(sample, *args)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_fountain_without_its_cameras(reference):
    require_pycolmap()
    directory = reference / "data/colmap/fountain"
    found = sfm.open_or_register(directory / "images_8")[0]
    rotation_error, position_error = compute_pose_errors(found.c2w, open_scene(directory).c2w)
    assert rotation_error < 2 and position_error < 0.05
    torch.testing.assert_close(found.K, open_scene(directory).K, rtol=0.05, atol=0)

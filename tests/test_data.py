"""Readers, files as people save them, the command, and the latent cache."""

import json
import pickle
import shutil
import unicodedata

import layouts_on_disk as disk
import numpy as np
import pytest
import torch
from helpers import assert_close, edit_json, get_refusal_message, randomize_weights, run_command, write_room_directory
from layouts_on_disk import assert_reads_ground_truth
from PIL import ExifTags, Image

import data
from metrics import compute_epipolar_distance
from nanonvs.architectures import find_architecture
from nanonvs.errors import Refusal
from nanonvs.scenes import photos, reading
from nanonvs.scenes.formats import read_single_image
from nanonvs.scenes.layouts import list_scenes, open_scene
from nanonvs.synthetic.rooms import Room
from nanonvs.training.batches import ExampleDataset, collate_examples, compute_latents_key
from nanonvs.training.tasks import draw_frames
from vae import Autoencoder


@pytest.mark.parametrize("write", disk.WRITERS)
def test_every_layout_is_recognised_and_gives_the_same_scene(tmp_path, write):
    root = tmp_path / "mes données [1]"
    assert_reads_ground_truth(write(root))
    assert_reads_ground_truth(root)


def test_depth_is_in_metres_with_holes_at_zero(tmp_path):
    assert open_scene(disk.write_seven_scenes(tmp_path / "a")).depth(2).tolist() == [[1.5, 0, 0]]
    room = Room(0, 5)
    exact = room.trace_rays(room.c2w[2:3], room.K[:1], (64, 64))[0].view(64, 64)
    assert_close(open_scene(write_room_directory(tmp_path / "b", depth=True)).depth(2), exact, 1e-3)


TEXT_VARIANTS = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "tabs": lambda text: text.replace(" ", "\t"),
    "blank lines": lambda text: "\n" + text.replace("\n", " \n\n"),
}


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
@pytest.mark.parametrize(
    "write", [disk.write_re10k, disk.write_lvsm, disk.write_dl3dv, disk.write_seven_scenes, disk.write_colmap]
)
def test_text_as_people_save_it(tmp_path, write, variant):
    write(tmp_path)
    for file in [*tmp_path.rglob("*.txt"), *tmp_path.rglob("*.json")]:
        file.write_bytes(TEXT_VARIANTS[variant](file.read_text()).encode())
    assert_reads_ground_truth(tmp_path)


def test_names_match_loosely_and_system_files_are_ignored(tmp_path):
    directory = disk.write_dl3dv(tmp_path) / "nerfstudio"
    for i, file in enumerate(sorted((directory / "images_4").iterdir())):
        Image.open(file).save(file.with_name(unicodedata.normalize("NFD", f"Café {i}.JPG")), quality=97)
        file.unlink()
    for system_file in (".DS_Store", "images_4/._Café 0.JPG", "images_4/Thumbs.db"):
        (directory / system_file).write_bytes(b"\0\1")
    names = iter(range(disk.VIEW_COUNT - 1, -1, -1))
    edit_json(
        directory / "transforms.json",
        lambda c: [f.update(file_path=f".\\images\\café {next(names)}.jpg") for f in c["frames"]],
    )
    assert_reads_ground_truth(directory)


@pytest.mark.parametrize("write", [disk.write_dl3dv, disk.write_colmap])
@pytest.mark.parametrize(("orientation", "degrees"), [(6, 90), (8, -90), (3, 180), (6, 0), (3, 0)])
def test_exif_rotation(tmp_path, write, orientation, degrees):
    """With 0 degrees, the cameras were computed for the stored pixels, and the tag must be ignored."""
    directory = write(tmp_path)
    for file in directory.rglob("*.png"):
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        Image.open(file).rotate(degrees, expand=True).save(file, exif=exif)
    assert_reads_ground_truth(directory)


@pytest.mark.parametrize("size", [(1601, 1203), (1600, 1200)])
def test_a_jpeg_of_any_size_is_decoded_reduced_and_aligned(tmp_path, size):
    x, y = np.meshgrid(*map(np.arange, size))
    Image.fromarray((128 + 60 * np.sin(x / 12) + 60 * np.sin(y / 12)).astype(np.uint8)).save(path := tmp_path / "a.jpg")
    reduced = photos.open_image(path, path, side=128)
    assert 150 <= reduced.height <= 151
    expected = photos.open_image(path, path).resize(reduced.size, Image.Resampling.BOX)
    assert np.abs(np.array(reduced, float) - np.array(expected)).mean() < 2


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_copy_with_a_longest_side_is_pillows_and_keeps_its_orientation(tmp_path, mode):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    disk.render_ground_truth()[0][0].convert(mode).save(path := tmp_path / "a.png", exif=exif)
    copy = photos.open_image(path, path, longest=disk.W // 3)
    expected = photos.open_image(path, path).resize((disk.H // 3, disk.W // 3))
    assert np.abs(np.array(copy, float) - np.array(expected)).max() <= 3


@pytest.mark.parametrize(
    ("tags", "fov", "focal"),
    [
        ({"FocalLengthIn35mmFilm": 24}, None, 60),
        (
            {"FocalLength": 50, "FocalPlaneXResolution": 4000, "ExifImageWidth": 6000, "ExifImageHeight": 4000},
            None,
            118.1,
        ),
        ({"FocalLengthIn35mmFilm": 0, "FocalLength": 4}, None, 77.9),
        ({}, None, 77.9),
        ({"FocalLengthIn35mmFilm": 24}, 90, 45),
    ],
)
def test_a_lone_photos_focal_length_is_the_flags_or_exifs_or_60_degrees(tmp_path, tags, fov, focal):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.IFD.Exif] = {ExifTags.Base[name]: value for name, value in tags.items()}
    Image.new("RGB", (90, 60)).save(tmp_path / "a.jpg", exif=exif)
    scene = read_single_image(tmp_path / "a.jpg", fov, None)
    (frame,) = data.describe_frames(scene)
    assert frame["size_wh"] == (60, 90) and frame["K"][1][1] == pytest.approx(focal, abs=0.1)
    assert len(scene.list_warnings()) == (fov is None)


@pytest.mark.parametrize("write", [write_room_directory, disk.write_re10k_cut_video])
def test_every_method_of_a_scene_refuses_deleted_files(tmp_path, write):
    write(tmp_path / "scene")
    scene = open_scene(tmp_path / "scene")
    shutil.rmtree(tmp_path / "scene")
    for call in (
        scene.get_fingerprint,
        lambda: scene.get_image_size(0),
        lambda: scene.views([0], (8, 8)),
        lambda: scene.views([], (8, 8)),
        lambda: scene.load_readable_views(scene.present, (8, 8)),
    ):
        with pytest.raises(Refusal, match="scene"):
            call()


def test_grey_and_transparent_photos(tmp_path):
    Image.new("L", (4, 4), 100).save(tmp_path / "grey.png")
    Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)).save(tmp_path / "16-bit.png")
    Image.new("RGBA", (4, 4), (9, 9, 9, 0)).save(tmp_path / "clear.png")
    colours = [photos.open_image(tmp_path / f"{n}.png", n).getpixel((0, 0)) for n in ("grey", "16-bit", "clear")]
    assert colours == [(100,) * 3, (100,) * 3, (255,) * 3]


def test_limits_are_refused_by_name(tmp_path, monkeypatch):
    path = disk.write_re10k(tmp_path)
    monkeypatch.setattr(photos, "MAX_PIXELS", 1000)
    assert "999000.jpg: more than the limit" in get_refusal_message(data, path)
    monkeypatch.setattr(reading, "MAX_FRAMES", 4)
    assert "has 5 frames" in get_refusal_message(data, path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda c: c.pop("frames"), "has no 'frames'"),
        (lambda c: c.update(frames=[]), "0 frames"),
        (lambda c: c["frames"][2].update(fl_x=None, fl_y=None), "frame 2 has no 'fl_x'"),
        (lambda c: c["frames"][1].update(transform_matrix=[[1, 2]]), "frame 1 is malformed"),
        (lambda c: c["frames"][1].update(w=0), "frame 1 is malformed"),
        (lambda c: c["frames"][3]["transform_matrix"][0].__setitem__(3, float("nan")), "frame 3: the pose has a NaN"),
        (lambda c: c.update(camera_model="OPENCV_FISHEYE"), "undistort"),
        (lambda c: c.update(ftheta_p0=0, ftheta_p1=0.001), "ftheta_p1 is set"),
        (lambda c: c["frames"][1].update(orthographic=True), "frame 1: orthographic is set"),
    ],
)
def test_a_bad_camera_file_is_refused_with_its_name_and_cause(tmp_path, change, cause):
    edit_json(write_room_directory(tmp_path, side=16) / "transforms.json", change)
    message = get_refusal_message(data, tmp_path)
    assert "transforms.json" in message and cause in message and "\n" not in message


def test_a_chunk_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save([Payload()], tmp_path / "0.torch", pickle_module=pickle)
    assert "0.torch" in get_refusal_message(data, tmp_path / "0.torch")
    assert not (tmp_path / "ran").exists()


def test_the_command_prints_and_draws(tmp_path, capsys):
    run_command(data, disk.write_re10k(tmp_path), "--json", "--draw", tmp_path / "cameras.png")
    assert [f["file"] for f in json.loads(capsys.readouterr().out)["frames"]] == [f"{t}.jpg" for t in disk.TIMESTAMPS]
    assert len(Image.open(tmp_path / "cameras.png").getcolors(1000)) > disk.VIEW_COUNT


def test_a_drawing_replaces_only_a_drawing(tmp_path):
    path, photo = disk.write_nerfstudio(tmp_path), tmp_path / "images/0.png"
    before = path.read_bytes(), photo.read_bytes()
    for _ in range(2):
        run_command(data, path, "--draw", tmp_path / "new/cameras.png")
    assert "will not replace it" in get_refusal_message(data, path, "--draw", photo)
    assert "name a .png" in get_refusal_message(data, path, "--draw", path)
    assert (path.read_bytes(), photo.read_bytes()) == before


def test_each_path_flag_refuses_the_wrong_kind_of_path_in_one_line(tmp_path):
    path = disk.write_re10k(tmp_path / "clip")
    for directory in ("empty", "directory.png", "directory.json", "odd/transforms.json"):
        (tmp_path / directory).mkdir(parents=True)
    photo = path.with_suffix("") / "999000.jpg"
    for args in (
        *([tmp_path / name] for name in ("absent", "empty", "directory.json", "odd", "x" * 300)),
        [photo],
        [photo / "below"],
        [path, "--frames-root", photo],
        [path, "--frames-root", tmp_path / "absent"],
        [path, "--draw", tmp_path / "directory.png"],
        [path, "--draw", photo / "cameras.png"],
        [path, "--clip", "nan"],
    ):
        message = get_refusal_message(data, *args)
        assert "\n" not in message and str(tmp_path) in message


def test_real_samples_give_their_cameras_and_epipolar_errors(reference):
    checks = sorted((reference / "data").rglob("expected.json"))
    assert checks
    for check in checks:
        expected = json.loads(check.read_text())
        scene = open_scene(check.parent)
        frames = data.describe_frames(scene)
        assert len(frames) == expected["frame_count"], check
        for expected_frame in expected["frames"]:
            actual_frame = frames[expected_frame["index"]]
            assert (actual_frame["file"], list(actual_frame["size_wh"])) == (
                expected_frame["file"],
                expected_frame["size_wh"],
            ), check
            np.testing.assert_allclose(actual_frame["K"], expected_frame["K"], atol=1e-5)
            np.testing.assert_allclose(actual_frame["c2w"], expected_frame["c2w"], atol=1e-5)
            if "depth_median_m" in expected_frame:
                depth = scene.depth(actual_frame["frame"])
                assert float(depth[depth > 0].median()) == pytest.approx(expected_frame["depth_median_m"], abs=2e-3)
        matches = check.with_name("matches.json")
        for pair in json.loads(matches.read_text())["pairs"] if matches.exists() else ():
            c2w, K = (
                torch.tensor([frames[pair[i]][k] for i in ("index_a", "index_b")], dtype=torch.float64)
                for k in ("c2w", "K")
            )
            error = compute_epipolar_distance(*torch.tensor(pair["xa_ya_xb_yb"]).chunk(2, 1), c2w, K).quantile(0.5)
            assert float(error) == pytest.approx(pair["median_epipolar_px"], abs=0.02), check


def test_real_chunks_and_videos_repeat_their_clips(reference):
    pytest.importorskip("av")
    clips = {entry.name: entry for entry in list_scenes(reference / "data/re10k")}
    copies = [
        e for name in ("pixelsplat", "re10k_video") for e in list_scenes(reference / "data" / name) if e.name in clips
    ]
    assert copies
    for entry in copies:
        a, b = (e.read().views([0, 3], (64, 64)) for e in (entry, clips[entry.name]))
        assert_close(a.c2w, b.c2w, 1e-5)
        assert_close(a.K, b.K, 1e-5)
        assert (a.images.float() - b.images).abs().mean() < 3


def draw_example(scene, generator):
    return {"frames": draw_frames(scene, 2, generator)[0]}


def test_frames_come_in_random_order():
    scene = Room(0).to_scene(16)
    generator = torch.Generator().manual_seed(0)
    drawn = torch.stack([draw_frames(scene, 8, generator)[0] for _ in range(200)])
    assert all(len(set(row)) == 8 for row in drawn.tolist())
    assert_close(drawn.float().mean(0), torch.full((8,), 4.5), 0.7)


def test_the_latent_cache_is_filled_once_and_is_keyed_by_autoencoder_size_and_photos(tmp_path):
    vae, other = (randomize_weights(Autoencoder(find_architecture("vae").presets["tiny"])) for _ in range(2))
    settings = [(vae, (32, 32)), (other, (32, 32)), (vae, (48, 32))]
    scenes = [open_scene(disk.write_re10k(tmp_path))]

    def load_example(vae, size):
        return ExampleDataset(scenes, draw_example, size, 0, compute_latents_key(vae, size, torch.float32))[0]

    for vae, size in settings:
        assert load_example(vae, size).uncached
        fresh = collate_examples([load_example(vae, size)], vae)
        assert not load_example(vae, size).uncached
        assert collate_examples([load_example(vae, size)], None)["latents"].equal(fresh["latents"])
        pixels = collate_examples([ExampleDataset(scenes, draw_example, size, 0)[0]], None)["images"]
        assert_close(fresh["latents"][0].float(), vae.encode(pixels[0] / 127.5 - 1), 5e-3)
    Image.new("RGB", (96, 54)).save(tmp_path / disk.get_clip_name(0) / "999000.jpg")
    assert load_example(vae, size).uncached

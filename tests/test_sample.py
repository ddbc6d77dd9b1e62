"""sample.py and the Python interface, with the bundled weights."""

import json
import re
import shutil
from contextlib import suppress

import numpy as np
import pytest
import torch
from helpers import (
    assert_close,
    create_tiny_unet,
    edit_json,
    get_refusal_message,
    read_output_images,
    run_command,
    sample_world_transform,
    write_room_directory,
)
from PIL import ExifTags, Image

import data
import nanonvs
import sample
import viewer
from camera import invert_pose
from metrics import psnr
from nanonvs import causnvs, checkpoint, inference
from nanonvs.architectures import create_network, find_architecture
from nanonvs.evaluation.baselines import warp_through_plane
from nanonvs.scenes.layouts import open_scene
from nanonvs.scenes.scene import OPENGL_AXIS_SIGNS, to_tensor
from nanonvs.synthetic.rooms import FIRST_HELD_OUT_SEED, Room
from nanonvs.trajectories import compute_orbit_pose

FAST_FLAGS = ["--size", 64, 64, "--steps", 1, "--precision", "fp32"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_room_directory(tmp_path_factory.mktemp("room"), views=4)


@pytest.fixture
def scene(original, tmp_path):
    return shutil.copytree(original, tmp_path / "scene")


def test_with_no_arguments_it_animates_the_bundled_scene_into_a_new_directory(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_command(sample, *FAST_FLAGS, "--frames", 3)
    run_command(sample, *FAST_FLAGS, "--frames", 2)
    assert [Image.open(f"out/{n}/animation.gif").n_frames for n in (1, 2)] == [3, 2]
    first_line = capsys.readouterr().out.splitlines()[0]
    assert "not the paper's" in first_line and "StereoNet in nanonvs/models/sweep/network.py" in first_line


@pytest.mark.parametrize("model", ["causnvs", "metaview"])
def test_the_output_is_a_scene_with_the_targets_cameras_and_needs_no_target_photo(scene, tmp_path, model):
    (scene / "images/001.png").unlink()
    (scene / "images/002.png").write_text("not an image")
    run_command(sample, *FAST_FLAGS, "--model", model, "--scene", scene, "--split", 2, "--out", tmp_path / "out")
    source, result = open_scene(scene), open_scene(tmp_path / "out")
    assert result.present == [0, 1]
    assert_close(result.c2w, source.c2w[1:3], 1e-12)
    assert_close(result.K, source.K[1:3], 1e-12)
    run_command(
        sample,
        *FAST_FLAGS,
        "--model",
        model,
        "--scene",
        scene,
        "--inputs",
        0,
        3,
        "--path",
        tmp_path / "out",
        "--out",
        tmp_path / "again",
    )
    assert (read_output_images(tmp_path / "again") == read_output_images(tmp_path / "out")).all()


@pytest.mark.parametrize("targets", [["--split", 1], ["--split", 2], ["--inputs", 0, 3, "--frames", 3]])
def test_the_world_frame_and_the_unit_change_no_image(scene, tmp_path, targets):
    def transform_world(content):
        for frame in content["frames"]:
            pose = sample_world_transform(1000) @ (
                torch.tensor(frame["transform_matrix"], dtype=torch.float64) * OPENGL_AXIS_SIGNS
            )
            pose[:3, 3] *= 100
            frame["transform_matrix"] = (pose * OPENGL_AXIS_SIGNS).tolist()

    run_command(sample, *FAST_FLAGS, "--scene", scene, *targets, "--out", tmp_path / "a")
    edit_json(scene / "transforms.json", transform_world)
    run_command(sample, *FAST_FLAGS, "--scene", scene, *targets, "--out", tmp_path / "b")
    assert np.abs(read_output_images(tmp_path / "a") - read_output_images(tmp_path / "b")).max() <= 1


def read_notes(directory):
    return json.loads((directory / "transforms.json").read_text())["nanonvs"]


def test_every_photo_is_an_input_up_to_the_capacity_and_they_span_the_scene(tmp_path):
    args = ["--size", 16, "--frames", 1, "--scene", write_room_directory(tmp_path / "scene", views=40, side=16)]
    run_command(sample, *args, "--out", tmp_path / "all")
    run_command(sample, *args, "--capacity", 6, "--out", tmp_path / "subset")
    assert read_notes(tmp_path / "all")["inputs"] == list(range(40))
    subset = read_notes(tmp_path / "subset")["inputs"]
    assert len(subset) == 6 and (subset[0], subset[-1]) == (0, 39) and max(np.diff(subset)) < 16


@pytest.mark.parametrize(
    ("photo", "args", "size"),
    [
        ((150, 101), [], (150, 101)),
        ((600, 800), [], (384, 512)),
        ((150, 100), ["--size", 50], (75, 50)),
        ((150, 100), ["--size", 33, 47], (33, 47)),
        pytest.param((600, 400), ["--encoding", "cape"], (192, 128), marks=pytest.mark.slow),
        ((60, 40), ["--model", "metaview"], (192, 128)),
    ],
)
def test_images_have_the_photos_size_as_far_as_the_weights_allow(tmp_path, photo, args, size):
    Image.new("RGB", photo, "teal").save(tmp_path / "photo.png")
    run_command(sample, "--scene", tmp_path / "photo.png", "--yaw", 0, "--steps", 1, *args, "--out", tmp_path / "out")
    assert Image.open(tmp_path / "out/images/00000.png").size == size


def test_a_size_that_the_stride_does_not_divide_shows_the_right_part_of_the_scene():
    scene, size = Room(FIRST_HELD_OUT_SEED + 301, views=7).to_scene(256), (130, 99)
    stream = nanonvs.load(size=size)
    for frame, photo in zip([2, 3, 4], scene.photos([2, 3, 4], None), strict=True):
        stream.observe(photo, scene.camera(frame))
    assert psnr(to_float_tensor(stream.generate(scene.camera(3))), scene.views([3], size).images) > 28


def test_sampling_defaults_come_from_the_weights(tmp_path):
    content = checkpoint.read_checkpoint(checkpoint.get_bundled_path("causnvs"))
    content["networks"]["unet"]["config"] |= {"steps": 3, "window": 2, "context_timestep": 90, "largest_side": 600}
    torch.save(content, tmp_path / "weights.pt")
    stream = nanonvs.load(tmp_path / "weights.pt", photo_size=(900, 900), capacity=2)
    assert (stream.steps, stream.window, stream.rollout.context_timestep, stream.size) == (3, 2, 90, (600, 600))


def test_the_papers_unet_takes_guidance_and_joint_denoising_and_the_projection_network_does_not():
    vae = create_network(find_architecture("vae").presets["tiny"])
    cameras = [Room(0).to_scene(32).camera(frame) for frame in (0, 1)]
    stream = nanonvs.Stream(create_tiny_unet("tiny-paper"), vae, guidance=2)
    assert len(stream.generate_together(cameras)) == 2 and len(stream.rollout.cache.occupied) == 2
    with pytest.raises(nanonvs.Refusal, match="--together: the projection network"):
        nanonvs.Stream(create_tiny_unet("tiny"), vae).generate_together(cameras)


@pytest.mark.parametrize("steps", [1, 3])
def test_a_known_path_is_batched_within_a_bound_and_has_the_same_images(steps, monkeypatch):
    monkeypatch.setitem(causnvs.BATCH_PIXELS, "cpu", 3 * 48**2)
    scene, stream = Room(FIRST_HELD_OUT_SEED + 202).to_scene(48), nanonvs.load(size=48, steps=steps, device="cpu")
    inputs, cameras = [0, 2, 5, 7, 9], [scene.camera(frame) for frame in (1, 3, 4, 6, 8)]
    batch_sizes, paths = [], []
    stream.network.register_forward_hook(lambda _, args, __: batch_sizes.append(args[0].shape[1]))
    for together in (1, None):
        stream.reset()
        stream.observe(list(scene.photos(inputs, None)), list(map(scene.camera, inputs)))
        paths.append(np.stack(list(stream.generate_path(cameras, together))).astype(float))
    assert batch_sizes[-2 * steps :] == [3] * steps + [2] * steps
    assert np.abs(paths[0] - paths[1]).mean() < (0.01 if stream.dtype == torch.float32 else 0.5)


def test_load_selects_weights_as_the_command_does(monkeypatch):
    for name, (_, options) in inference.LOADERS.items():
        monkeypatch.setitem(inference.LOADERS, name, (lambda path, **_: path.name, options))
    for options, expected in [
        ({}, "causnvs-urope.pt"),
        ({"arch": "sweep"}, "causnvs-urope.pt"),
        ({"arch": "paper"}, "causnvs-cape.pt"),
        ({"encoding": "cape"}, "causnvs-cape.pt"),
        ({"model": "metaview"}, "metaview.pt"),
    ]:
        args = sample.parse_args([f"--{name}={value}" for name, value in options.items()])
        assert nanonvs.load(**options) == inference.load_model(args, 1) == expected
    for options, cause in [
        ({"model": "vae"}, "model must be"),
        ({"checkpoint": "weights.pt", "arch": "paper"}, "arch and encoding"),
        ({"model": "metaview", "window": 2}, "metaview has no option window"),
    ]:
        with pytest.raises(nanonvs.Refusal, match=cause):
            nanonvs.load(**options)


def test_a_path_and_a_precision_of_the_wrong_kind_are_refused():
    stream, camera = nanonvs.load(size=32), Room(0).to_scene(32).camera(0)
    for arguments, name in [([camera], "cameras"), ([iter([camera])], "cameras"), ([[camera], 1.5], "together")]:
        with pytest.raises(nanonvs.Refusal, match=f"{name} must be"):
            list(stream.generate_path(*arguments))
    with pytest.raises(nanonvs.Refusal, match="precision must be"):
        nanonvs.load(precision="fp16")


def test_a_refused_setting_is_named_and_changes_nothing():
    stream = nanonvs.load(size=32, capacity=5, steps=2, window=3)
    with pytest.raises(nanonvs.Refusal, match="window must be 1 to 5, not 6"):
        stream.configure(1, 6)
    assert (stream.steps, stream.window) == (2, 3)


def test_bad_input_is_refused_before_anything_is_written(scene, tmp_path):
    weights = bytearray(checkpoint.get_bundled_path("causnvs").read_bytes())
    (tmp_path / "cut.pt").write_bytes(weights[:100_000])
    weights[len(weights) // 2] ^= 1
    (tmp_path / "flipped.pt").write_bytes(weights)
    torch.save({"weight": torch.ones(1)}, tmp_path / "other.pt")
    torch.save({"format": "nanonvs", "version": checkpoint.VERSION + 1}, tmp_path / "newer.pt")
    (scene / "images/001.png").unlink()
    (scene / "images/002.png").write_text("not an image")
    for args, cause in [
        (["--inputs", 1], "missing: images/001.png"),
        (["--inputs", 2], "002.png: the image does not decode"),
        (["--inputs", 4], "frame 4 is out of range"),
        (["--inputs", -1], "frame -1 is out of range"),
        (["--split", 3], "this scene has: 1, 2, 4"),
        (["--path", "loop"], "neither a file"),
        (["--scale", 0], "--scale"),
        (["--size", 2048, 2048], "1024x1024"),
        (["--size", 1024, "--capacity", 1000], "capacity must be 1 to 64"),
        (["--size", 1024, "--window", 64], "window must be 1 to 16"),
        (["--guidance", 2], "guidance must be 1 with the sweep network"),
        (["--together", 2, "--context-level", 15, "--inputs", 0], "--together: the sweep network cannot"),
        (["--encoding", "urope"], "choose --encoding cape or --arch sweep"),
        (["--device", "abacus"], "not available"),
        (["--device", "cpu:x"], "not available"),
        (["--checkpoint", tmp_path / "none.pt"], "none.pt: no such file"),
        (["--checkpoint", tmp_path / "cut.pt"], "cut.pt: the file is damaged"),
        (["--checkpoint", tmp_path / "flipped.pt"], "flipped.pt: the file is damaged"),
        (["--checkpoint", tmp_path / "other.pt"], "not a nanonvs checkpoint"),
        (["--checkpoint", tmp_path / "newer.pt"], "newer nanonvs"),
        (["--checkpoint", checkpoint.get_bundled_path("metaview")], "a metaview checkpoint"),
    ]:
        message = get_refusal_message(sample, "--scene", scene, "--out", tmp_path / "out", *args)
        assert cause in message and "\n" not in message
        assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", [sample, viewer])
def test_wrong_poses_stop_the_command_with_the_message_of_data_py(tmp_path, command, capsys, monkeypatch):
    def flip(content):
        for frame in content["frames"]:
            frame["transform_matrix"] = (torch.tensor(frame["transform_matrix"]) * OPENGL_AXIS_SIGNS).tolist()

    if command is viewer:
        pytest.importorskip("viser")
        monkeypatch.setattr(viewer, "run_server", lambda *_: None)
    edit_json((scene := write_room_directory(tmp_path / "scene", seed=2, side=96)) / "transforms.json", flip)
    monkeypatch.chdir(tmp_path)
    with suppress(SystemExit):
        run_command(data, scene)
    verdict = re.search("WRONG.*", capsys.readouterr().out)[0]
    args = ["--scene", scene, "--size", 16, *["--frames", 1] * (command is sample)]
    message = get_refusal_message(command, *args)
    assert verdict in message and "--trust-poses" in message and not (tmp_path / "out").exists()
    run_command(command, *args, "--trust-poses")


def test_a_camera_far_from_the_others_is_named_and_the_path_avoids_it(tmp_path, capsys):
    scene = write_room_directory(tmp_path / "scene", views=7)
    edit_json(scene / "transforms.json", lambda content: content["frames"][4]["transform_matrix"][0].__setitem__(3, 90))
    run_command(sample, *FAST_FLAGS, "--scene", scene, "--path", "through", "--frames", 5, "--out", tmp_path / "out")
    assert "frame 4" in capsys.readouterr().out and open_scene(tmp_path / "out").c2w[:, 0, 3].abs().max() < 2


def test_with_one_photo_the_rounding_of_poses_is_no_first_move():
    scene, stream = Room(FIRST_HELD_OUT_SEED + 202).to_scene(32), nanonvs.load(size=32)
    rotated = scene.c2w[0] @ compute_orbit_pose(torch.eye(4).double(), 0, yaw=3, pitch=1)
    cameras = [
        nanonvs.Camera(invert_pose(invert_pose(c2w).round(decimals=5)), scene.K[0], (1, 1))
        for c2w in (scene.c2w[0], rotated, scene.c2w[1])
    ]
    stream.observe(next(scene.photos([0], None)), cameras[0])
    for camera in cameras[1:]:
        stream.generate(camera)
    assert stream.scale == pytest.approx(float((scene.c2w[1] - scene.c2w[0])[:3, 3].norm()) / 0.04, rel=0.01)


def test_metaview_turns_around_an_ordinary_photo(scene, tmp_path, capsys):
    Image.open(scene / "images/000.png").resize((200, 150)).save(tmp_path / "photo.JPG")
    args = ["--model", "metaview", "--scene", tmp_path / "photo.JPG", "--yaw", -20, "--pitch", 5]
    np.save(tmp_path / "depth.npy", np.full((15, 20), 2.0))
    run_command(sample, *args, "--depth", tmp_path / "depth.npy", "--out", tmp_path / "given")
    run_command(sample, *args, "--out", tmp_path / "estimated")
    assert "60 degrees" in capsys.readouterr().out
    pose = open_scene(tmp_path / "given").c2w[0]
    assert_close(pose @ pose.new_tensor([0, 0, 2, 1]), torch.tensor([0, 0, 2, 1]))
    assert pose[0, 3] < 0 and read_output_images(tmp_path / "estimated").shape == (1, 128, 171, 3)


def to_float_tensor(image):
    return to_tensor(image)[None]


@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        ({}, [0, 6]),
        pytest.param({"encoding": "cape"}, [0, 6], marks=pytest.mark.slow),
        pytest.param({"model": "metaview"}, [0], marks=pytest.mark.slow),
    ],
)
def test_the_bundled_weights_follow_the_cameras(options, inputs):
    model = nanonvs.load(**options)
    gains = []
    for seed in range(4):
        scene = Room(FIRST_HELD_OUT_SEED + 200 + seed, views=7).to_scene(128)
        *photos, truth = scene.photos([*inputs, 3], None)
        model.reset()
        for i, photo in zip(inputs, photos, strict=True):
            model.observe(photo, scene.camera(i), scene.depth(i))
        generated, copied = (
            psnr(to_float_tensor(p), to_float_tensor(truth)) for p in (model.generate(scene.camera(3)), photos[0])
        )
        gains.append(generated - copied)
    assert torch.cat(gains).mean() > 2


def test_the_bundled_weights_beat_the_plane():
    stream, gains = nanonvs.load(), []
    for seed in range(4):
        scene = Room(FIRST_HELD_OUT_SEED + 300 + seed, views=7).to_scene(128)
        inputs, truth = scene.views([0, 6], stream.size), scene.views([3], stream.size)
        stream.reset()
        for i, image in zip([0, 6], inputs.images, strict=True):
            stream.observe(image.permute(1, 2, 0), scene.camera(i))
        generated, warped = (
            to_float_tensor(stream.generate(scene.camera(3))),
            warp_through_plane(inputs, truth.c2w, truth.K),
        )
        gains.append(psnr(generated, truth.images) - psnr(warped, truth.images))
    assert torch.cat(gains).mean() > 4.8  # the UNet's prior alone, without the scores, gains 3.5


def test_a_photo_observed_mid_stream_is_used():
    scene, stream = Room(FIRST_HELD_OUT_SEED + 202).to_scene(128), nanonvs.load(steps=1)
    first, last = scene.photos([0, 9], None)
    stream.generate(scene.camera(0))  # from nothing, and with no move to estimate the scale from
    stream.reset()
    stream.observe(np.array(first), scene.camera(0))
    stream.generate(scene.camera(0))
    assert stream.scale is None
    stream.generate(scene.camera(1))
    before = stream.generate(scene.camera(9))
    stream.observe(last, scene.camera(9))
    after = stream.generate(scene.camera(9))
    assert (
        psnr(to_float_tensor(after), to_float_tensor(last)) > psnr(to_float_tensor(before), to_float_tensor(last)) + 2
    )


def test_the_default_cache_evicts_nothing_in_the_papers_80_view_rollout():
    assert nanonvs.load(size=16, context_level=200).rollout.cache.capacity >= causnvs.DEFAULT_INPUT_COUNT + 80
    args = sample.parse_args(["--size", "16", "--context-level", "200"])
    assert inference.load_model(args, 80).rollout.cache.capacity >= causnvs.DEFAULT_INPUT_COUNT + 80


@pytest.mark.parametrize(("flags", "input_count", "capacity"), [([], 9, 9), (["--window", "6"], 2, 6), ([], 99, 64)])
def test_the_cache_has_no_entries_that_known_inputs_leave_unused(flags, input_count, capacity):
    args = sample.parse_args(["--size", "16", *flags])
    assert inference.load_model(args, 1, None, input_count).rollout.cache.capacity == capacity


def test_a_single_photos_exif_focal_length_is_used_unless_fov_is_given(tmp_path):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = 72
    Image.new("RGB", (48, 32)).save(photo := tmp_path / "photo.jpg", exif=exif)
    for flags, focal_length in (([], 2), (["--fov", "90"], 0.5)):
        scene, _ = inference.open_input_scene(sample.parse_args(["--scene", str(photo), *flags]))
        assert scene.K[0, 0, 0] == pytest.approx(focal_length, rel=0.01)


def test_observing_forever_takes_bounded_memory():
    scene, stream = Room(0).to_scene(32), nanonvs.load(size=(32, 32), capacity=4)
    for i, photo in enumerate(scene.photos(range(10), None)):
        stream.observe(photo, scene.camera(i))
    assert len(stream._pending_inputs) == 0 and len(stream.rollout.cache.occupied) == 4

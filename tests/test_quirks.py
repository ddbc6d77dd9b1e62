"""Irregular scenes that tools and people write. Each gives the right cameras and pixels, or a refusal that says why."""

import json
import math
import re
import shutil

import layouts_on_disk as disk
import numpy as np
import pytest
import torch
from helpers import assert_close, edit_json, get_refusal_message, run_command
from layouts_on_disk import VIEW_COUNT, H, W, assert_reads_ground_truth
from PIL import Image

import data
import metrics
import sample
from camera import to_pixel_intrinsics
from nanonvs.errors import Refusal
from nanonvs.scenes.formats import read_single_image
from nanonvs.scenes.layouts import NoCameras, open_scene, read_camera_path
from nanonvs.scenes.posecheck import check_poses

NAMES = [f"{i}.png" for i in range(VIEW_COUNT)]


def capture_output(capsys, path):
    run_command(data, path)
    return capsys.readouterr().out


def edit_frames(path, change):
    edit_json(path, lambda content: [change(frame) for frame in content["frames"]])


@pytest.mark.parametrize("model", ["colmap_sparse/0", "distorted/sparse/0", "sparse/1", "colmap_text", "my run"])
def test_a_colmap_model_is_found_in_any_subdirectory(tmp_path, model):
    disk.write_colmap(tmp_path, model=model)
    for path in (tmp_path, tmp_path / model, tmp_path / model / "images.txt"):
        assert_reads_ground_truth(path)


def test_of_several_colmap_models_the_largest_is_read(tmp_path, capsys):
    disk.write_colmap(tmp_path, model="sparse/1", binary=True)
    disk.write_colmap_model(tmp_path / "sparse/0", NAMES[:2], binary=True)
    assert_reads_ground_truth(tmp_path)
    assert f"other COLMAP models, which their paths open: {tmp_path / 'sparse/0'}" in capture_output(capsys, tmp_path)
    assert_reads_ground_truth(tmp_path / "sparse/0", range(2))


@pytest.mark.parametrize("binary", [False, True])
def test_colmap_names_with_spaces_and_no_points_file(tmp_path, binary):
    disk.write_colmap(tmp_path, name="día 2/photo ({}) 3.png", binary=binary)
    assert assert_reads_ground_truth(tmp_path).depth_hint == pytest.approx(4)
    next(tmp_path.rglob("points3D.*")).unlink()
    assert assert_reads_ground_truth(tmp_path).depth_hint is None


def test_colmaps_last_image_needs_no_line_of_keypoints(tmp_path):
    file = disk.write_colmap(tmp_path) / "sparse/0/images.txt"
    file.write_text(file.read_text().rstrip())
    assert_reads_ground_truth(tmp_path)


@pytest.mark.parametrize(
    ("camera", "part", "cut"),
    [
        ((1, "PINHOLE", [160, 160, W, H]), "cameras", lambda text: text[:-2]),
        ((1, "PINHOLE", [160, 160, W + 1.5, H + 0.5]), "cameras", lambda text: text[:-4]),
        ((2, "SIMPLE_RADIAL", [160, W, H, 1.2e-05]), "cameras", lambda text: text[:-5]),
        ((2, "SIMPLE_RADIAL", [160.00000000001, W, H, -0.0912345678]), "cameras", lambda text: text[:-10]),
        (
            None,
            "images",
            lambda text: "# Number of images: 5, mean observations: 1\n" + text[: text.index("\n28 ") + 1],
        ),
        (None, "images", lambda text: text[: text.rindex(".png")]),
    ],
)
def test_a_truncated_colmap_text_file_is_refused(tmp_path, camera, part, cut):
    file = disk.write_colmap(tmp_path, camera=camera) / f"sparse/0/{part}.txt"
    text = file.read_text()
    file.write_text(text.rstrip())  # only the line break is missing
    assert len(open_scene(tmp_path).present) == VIEW_COUNT
    file.write_text(cut(text))
    assert f"{part}.txt: it looks truncated" in get_refusal_message(data, tmp_path)


def test_a_model_under_distorted_takes_the_photos_in_input(tmp_path):
    disk.write_colmap(tmp_path, model="distorted/sparse/0")
    (tmp_path / "images").rename(tmp_path / "input")
    disk.save_images([Image.new("RGB", (W - 4, H - 2))], [tmp_path / "images/0.png"])
    assert assert_reads_ground_truth(tmp_path / "distorted/sparse/0").files[0] == "input/0.png"


def test_polycams_corrected_cameras_are_preferred(tmp_path):
    disk.write_polycam(tmp_path, seed=1)
    disk.write_polycam(tmp_path, prefix="corrected_")
    assert assert_reads_ground_truth(tmp_path / "keyframes").depth(1).unique().tolist() == [1.5]


def test_a_text_file_with_a_url_is_not_a_clip(tmp_path):
    (tmp_path / "source.txt").write_text("https://example.com/photos\n2024 by somebody\n")
    with pytest.raises(NoCameras):
        open_scene(tmp_path)
    disk.write_re10k(tmp_path).rename(tmp_path / "kitchen.txt")
    assert len(open_scene(tmp_path).posed) == VIEW_COUNT


def test_ignored_masks_are_reported(tmp_path):
    edit_frames(path := disk.write_nerfstudio(tmp_path), lambda frame: frame.update(mask_path="mask.png"))
    assert open_scene(path).list_warnings()[0].startswith("mask_path is ignored")


def save_depth(path, values):
    if path.suffix == ".npy":
        np.save(path, values)
    else:
        Image.fromarray(values).save(path)


@pytest.mark.parametrize(
    ("name", "dtype", "stored", "pose_scale", "fields", "expected"),
    [
        ("d.npy", np.float32, 1851, 1, {}, 1.851),
        ("d.npy", np.uint16, 1851, 1, {}, 1.851),
        ("d.tiff", np.float32, 1851, 1, {}, 1.851),
        ("d.npy", np.float32, 1.851, 1, {}, 1.851),
        ("d.tiff", np.float32, 1.851, 1, {}, 1.851),
        ("d.npy", np.float32, 1.851, 1e-4, {}, 1.851),  # a camera that barely moves
        ("d.npy", np.float32, 1851, 1000, {}, 1851),  # poses in millimetres too
        ("d.npy", np.float32, 20, 1, {"depth_unit_scale_factor": 0.001}, 0.02),
    ],
)
def test_depth_maps_come_in_the_unit_of_the_poses(tmp_path, name, dtype, stored, pose_scale, fields, expected):
    def edit_frame(frame):
        for row in frame["transform_matrix"][:3]:
            row[3] *= pose_scale
        frame["depth_file_path"] = name

    edit_frames(path := disk.write_nerfstudio(tmp_path), edit_frame)
    edit_json(path, lambda content: content.update(fields))
    save_depth(tmp_path / name, np.array([[stored, 0]] * 2, dtype))
    scene = open_scene(path)
    assert_close(scene.depth(1), torch.tensor([[expected, 0.0]] * 2))
    (tmp_path / name).unlink()
    with pytest.raises(Refusal, match=name):
        scene.depth(1)


@pytest.mark.parametrize("name", ["d.png", "d.jpg", "d.npy"])
def test_8_bit_depth_is_skipped_in_a_scene_and_refused_for_a_lone_photo(tmp_path, name):
    edit_frames(path := disk.write_nerfstudio(tmp_path), lambda frame: frame.update(depth_file_path=name))
    save_depth(tmp_path / name, np.full((4, 4), 200, np.uint8))
    scene = open_scene(path)
    assert scene.depth(0) is None and "depth maps ignored" in scene.list_warnings()[0]
    with pytest.raises(Refusal, match="8 bits"):
        read_single_image(tmp_path / "images/0.png", 60, tmp_path / name).depth(0)


def test_a_lone_photos_float_depth_is_in_metres(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    np.save(tmp_path / "a.npy", np.array([[400, np.nan]] * 2))
    assert read_single_image(tmp_path / "a.png", 60, tmp_path / "a.npy").depth(0).tolist() == [[400, 0]] * 2


def test_subdirectories_in_a_downscaled_copy(tmp_path):
    disk.write_colmap(tmp_path, name="cam{}/000.png")
    (tmp_path / "images").rename(tmp_path / "images_4")
    assert assert_reads_ground_truth(tmp_path).files[1] == "images_4/cam1/000.png"


@pytest.mark.parametrize("binary", [False, True])
def test_colmaps_fisheyes_are_refused(tmp_path, binary):
    for number, name, extra in ((16, "EUCM", 2), (5, "OPENCV_FISHEYE", 4)):
        disk.write_colmap(tmp_path / name, binary=binary, camera=(number, name, [160, 160, W, H, *[0.6] * extra]))
        assert "undistort" in get_refusal_message(data, tmp_path / name)


def create_coordinate_image():
    """An image whose red and green tell where each pixel is."""
    x, y = np.meshgrid(np.arange(W) + 0.5, np.arange(H) + 0.5)
    return Image.fromarray(np.stack([2.5 * x, 4 * y, 0 * x], -1).round().astype(np.uint8))


def assert_undistorted(scene, distort):
    """Each pixel comes from where the lens put its ray."""
    grid = np.stack(np.meshgrid(np.arange(W) + 0.5, np.arange(H) + 0.5), -1)
    expected = distort((grid - [W / 2, H / 2]) / 80) * 80 + [W / 2, H / 2]
    source = np.array(next(iter(scene.photos([0], None))))[..., :2] / [2.5, 4]
    inside = ((expected > 2) & (expected < [W - 2, H - 2])).all(-1)
    assert np.abs(expected - grid)[inside].max() > 3 and np.abs(source - expected)[inside].max() < 0.7


def test_strong_distortion_is_removed(tmp_path):
    edit_json(path := disk.write_nerfstudio(tmp_path), lambda c: c.update(k1=-0.4, k2=0.12))
    create_coordinate_image().save(tmp_path / "images/0.png")
    assert_undistorted(open_scene(path), lambda xy: xy * np.polyval([0.12, -0.4, 1], (xy**2).sum(-1, keepdims=True)))


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize(
    ("name", "terms"),
    [
        ("DIVISION", [-0.4]),
        ("OPENCV", [-0.3, 0.05, 0.03, -0.02]),
        ("FULL_OPENCV", [0.1, 0.2, 0.01, 0.02, 0.1, 0.6, 0.1, 0.2]),
    ],
)
def test_colmaps_lenses_are_undistorted_as_colmap_defines_them(tmp_path, name, terms, binary):
    code = "import json, sys, numpy, pycolmap; name, p, rays = json.load(sys.stdin)"
    code += "; c = pycolmap.Camera(model=name, width=9, height=9, params=p)"
    code += "; print([int(c.model), c.img_from_cam(numpy.array(rays)).tolist()])"
    rays = np.stack(
        [*np.meshgrid((np.arange(W) + 0.5 - W / 2) / 80, (np.arange(H) + 0.5 - H / 2) / 80), np.ones((H, W))], -1
    )
    number, points = disk.run_pycolmap(code, [name, [1, 1, 0, 0, *terms], rays.reshape(-1, 3).tolist()])
    disk.write_colmap(tmp_path, binary=binary, camera=(number, name, [160, 160, W, H, *terms]))
    create_coordinate_image().save(tmp_path / "images/0.png")
    assert_undistorted(open_scene(tmp_path), lambda xy: np.reshape(points, xy.shape))


def test_a_frames_intrinsics_override_the_top_level(tmp_path, capsys):
    edit_frames(path := disk.write_nerfstudio(tmp_path), lambda frame: frame.update(fl_x=80, fl_y=80))
    assert "disagree" not in capture_output(capsys, path)
    edit_json(path, lambda c: c.update(fl_x=50, fl_y=50))
    assert_reads_ground_truth(path)
    assert "disagree on fl_x, fl_y" in capture_output(capsys, path)


def test_with_no_declared_size_each_photo_has_its_own(tmp_path):
    edit_json(path := disk.write_nerfstudio(tmp_path), lambda c: [c.pop(key) for key in ("w", "h", "cx", "cy")])
    Image.new("RGB", (H, W)).save(tmp_path / "images/2.png")
    assert data.describe_frames(open_scene(path))[2]["K"] == [[80, 0, H / 2], [0, 80, W / 2], [0, 0, 1]]


@pytest.mark.parametrize(
    "prefix", ["/home/someone/data/fox/", "C:\\Users\\me\\fox\\", "./data/nerf/fox/", "../../fox/"]
)
def test_paths_that_were_written_elsewhere(tmp_path, prefix):
    edit_frames(
        path := disk.write_nerfstudio(tmp_path), lambda frame: frame.update(file_path=prefix + frame["file_path"])
    )
    assert assert_reads_ground_truth(path).files[0] == "images/0.png"


def test_a_shortened_path_never_gives_two_frames_one_photo(tmp_path):
    path = disk.write_nerfstudio(tmp_path, name="cam{}/0.png")
    disk.save_images(disk.render_ground_truth()[0][:1], [tmp_path / "images/0.png"])
    for i in range(VIEW_COUNT):
        shutil.rmtree(tmp_path / f"cam{i}")
    assert open_scene(path).present == []


@pytest.mark.parametrize(("scale", "corner"), [(0.21, 1), (0.004, 0.004), (30, 1)])
def test_a_scale_inside_the_rotations(tmp_path, capsys, scale, corner):
    factors = np.block([[np.full((4, 3), scale), np.array([[1], [1], [1], [corner]])]])
    path = disk.write_nerfstudio(tmp_path)
    edit_frames(path, lambda frame: frame.update(transform_matrix=(frame["transform_matrix"] * factors).tolist()))
    assert_reads_ground_truth(path)
    assert f"divided a scale of {scale}" in capture_output(capsys, path)


def test_instant_ngps_depth(tmp_path, capsys):
    edit_frames(
        path := disk.write_nerfstudio(tmp_path), lambda f: f.update(depth_path=f["file_path"][:-3] + "depth.png")
    )
    for i in range(VIEW_COUNT):
        Image.fromarray(np.array([[20000, 0]], np.uint16)).save(tmp_path / f"images/{i}.depth.png")
    assert "its unit is unknown" in capture_output(capsys, path)
    edit_json(path, lambda c: c.update(integer_depth_scale=2e-4))
    assert_close(open_scene(path).depth(3), torch.tensor([[4.0, 0]]))
    assert "depth maps: yes" in capture_output(capsys, path)


def test_names_sort_numerically(tmp_path):
    path = disk.write_nerfstudio(tmp_path, numbers=[8, 9, 10, 99, 100])
    edit_json(path, lambda c: c["frames"].sort(key=lambda frame: frame["file_path"]))
    assert assert_reads_ground_truth(path).present == [2, 3, 0, 4, 1]


@pytest.mark.parametrize("lost", [None, *([[x] * 4] * 4 for x in (-math.inf, math.nan, 0))])
def test_a_lost_pose_is_left_out_and_the_others_keep_their_indices(tmp_path, capsys, lost):
    edit_json(path := disk.write_nerfstudio(tmp_path), lambda c: c["frames"][0].update(transform_matrix=lost))
    assert assert_reads_ground_truth(path, [1, 2, 3, 4]).present == [1, 2, 3, 4]
    run_command(data, path, "--draw", tmp_path / "cameras.png")
    assert "marked as lost: 1 of 5, frame 0" in capsys.readouterr().out


def test_timestamps_that_were_rounded_another_way(tmp_path):
    frames = disk.write_re10k(tmp_path).with_suffix("")
    for time, error in zip(disk.TIMESTAMPS, (1, -1, 0, 900, 33_000), strict=True):  # the last is another frame
        (frames / f"{time}.jpg").rename(frames / f"{time + error}.jpg")
    assert_reads_ground_truth(tmp_path, range(4))


def test_llff_with_fewer_poses_than_photos(tmp_path):
    Image.new("RGB", (W, H)).save(disk.write_llff(tmp_path) / "images_8/IMG_2b.JPG")
    assert "5 poses but 6 photos" in get_refusal_message(data, tmp_path)
    disk.write_colmap_model(tmp_path / "sparse/0", [f"IMG_{i}.JPG" for i in range(VIEW_COUNT)])
    assert_reads_ground_truth(tmp_path)


@pytest.mark.parametrize("write", [disk.write_dl3dv, disk.write_colmap])
def test_a_split_counts_frames_as_listed_in_both_commands(tmp_path, write):
    directory = write(tmp_path / "scene")
    c2w = disk.render_ground_truth()[1]
    (directory / "train_test_split_2.json").write_text(json.dumps({"train_ids": [4, 1], "test_ids": [3, 0]}))
    views = [3, 0] if write is disk.write_colmap else [1, 4]  # the other lists its frames backwards
    run_command(sample, "--scene", directory, "--split", 2, "--size", 32, "--steps", 1, "--out", tmp_path / "out")
    np.testing.assert_allclose(open_scene(tmp_path / "out").c2w, c2w[views], atol=1e-6)
    disk.save_images(
        [disk.render_ground_truth()[0][i] for i in views],
        [tmp_path / f"predictions/{directory.name}/{i}.png" for i in range(2)],
    )
    scoring = "--predictions", tmp_path / "predictions", "--score-size", 32, "--metrics", "ssim", "--no-baselines"
    run_command(metrics, "--scenes", directory, "--split", 2, *scoring, "--out", tmp_path / "scores.json")
    assert json.loads((tmp_path / "scores.json").read_text())["mean"]["ssim"] > 0.99


def test_the_reference_cases_give_their_cameras(reference, capsys):
    cases = {file.parent: json.loads(file.read_text()) for file in sorted(reference.glob("cases/*/expected.json"))}
    posed = {directory: case for directory, case in cases.items() if case["format"] != "photos" and "frames" in case}
    assert posed
    for directory, case in posed.items():
        words = case["command"].replace("<dir>", ".").split()
        if "declared_wh" in case or "shrink" in case:  # the file does not determine the right intrinsics
            assert re.match("WRONG: the (camera is for|principal point)", check_poses(open_scene(directory)))
            continue
        if "--path" in words:
            cameras = read_camera_path(directory / words[-1], open_scene(directory), 0)
            for camera, expected in zip(cameras, case["frames"], strict=True):
                np.testing.assert_allclose(to_pixel_intrinsics(camera.K, expected["size_wh"]), expected["K"], atol=1e-5)
                np.testing.assert_allclose(camera.c2w, expected["c2w"], atol=1e-5)
            continue
        run_command(data, path := directory / words[1] if words[0] == "data.py" else directory, "--json")
        output = json.loads(capsys.readouterr().out)
        assert len(output["frames"]) == case["frame_count"] and not output["pose_check"].startswith("WRONG"), path
        for expected in case["frames"]:
            actual = output["frames"][expected["index"]]
            assert (actual["file"], actual["size_wh"]) == (expected["file"], expected["size_wh"]), path
            for key in ("K", "c2w"):
                np.testing.assert_allclose(actual[key], expected[key], atol=1e-5, err_msg=str(path))
        for frame, median in enumerate(case.get("median_depth", [])):
            assert float(open_scene(path).depth(frame).median()) == pytest.approx(median, rel=0.01)

"""The scene scale: which evidence sets it, and when it is revised."""

import json
import re

import numpy as np
import pytest
import torch
from helpers import edit_json, read_output_images, run_command, sample_intrinsics, sample_poses

import nanonvs
import sample
from camera import Camera, build_pose, compute_relative_pose
from nanonvs import metaview
from nanonvs.scenes import scale
from nanonvs.scenes.layouts import list_scenes
from nanonvs.scenes.scale import (
    DEPTH_MAPS,
    METRES,
    TYPICAL_BASELINE,
    TYPICAL_PATH_EXTENT,
    estimate_depth_from_motion,
    estimate_depth_from_path,
    estimate_scene_depth,
    warp_image,
)
from nanonvs.scenes.scene import Views
from nanonvs.synthetic.rooms import Room, write_room
from nanonvs.trajectories import compute_orbit_pose

IDENTITY = torch.eye(4).double()


@pytest.fixture(scope="module")
def room():
    scene = Room(1).to_scene(64)
    return scene, list(scene.photos(range(10), None))


@pytest.fixture(scope="module")
def stream():
    return nanonvs.load(size=32, precision="fp32", context_level=500)


@pytest.fixture(scope="module")
def metric_model():
    return metaview.load(size=32, steps=1, precision="fp32")


def translate(x, y=0.0, z=0.0):
    return build_pose(torch.eye(3).double(), torch.tensor([x, y, z], dtype=torch.float64))


def build_camera(c2w):
    return Camera(c2w, [[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]], (1, 1))


def test_the_plane_sweep_finds_the_scene_depth_in_any_unit():
    ratios = []
    for seed in range(8):
        scene = Room(seed).to_scene(48)
        views = scene.views([0, 9], (48, 48))
        estimate = estimate_scene_depth(views, [None], 123.0)
        scaled = views._replace(c2w=views.c2w.clone())
        scaled.c2w[:, :3, 3] *= 100
        rescaled = estimate_scene_depth(scaled, [None], 12300.0)
        assert rescaled.depth == pytest.approx(100 * estimate.depth, rel=1e-9)
        ratios += [estimate.depth / scene.depth(5).median()] if estimate.source == "a plane sweep" else []
    assert len(ratios) >= 6  # the ends of a path may not overlap
    assert all(0.5 < ratio < 2 for ratio in ratios)  # it finds the best-correlated plane, not the median depth


def test_the_plane_sweep_finds_a_wall():
    c2w, K = sample_poses(2, turn=0.05), sample_intrinsics(2)
    wall = Room(0).to_scene(96).views([0], (96, 96)).images[0].float()
    warped = warp_image(wall, K[1], K[0], compute_relative_pose(c2w[1], c2w[0]), torch.tensor([[2.5]]))[0][0]
    views = Views(torch.stack([warped, wall]).byte(), c2w, K)
    assert estimate_scene_depth(views, [], None).depth == pytest.approx(2.5, rel=0.1)


def test_the_order_of_the_rules_with_a_zero_baseline():
    views = Views(torch.randint(255, (2, 3, 48, 48)).byte(), sample_poses().expand(2, 4, 4), sample_intrinsics(2))
    assert estimate_scene_depth(views, [torch.tensor([[0, 2.0, torch.nan]])], 7.0)[:2] == (2.0, DEPTH_MAPS)
    assert estimate_scene_depth(views, [torch.zeros(2, 2)], 7.0).depth == 7.0
    assert estimate_scene_depth(views, [], None) is None
    assert estimate_depth_from_motion(views.c2w, views.c2w[0]) is None
    moved = views.c2w[0] @ translate(0.5)
    assert estimate_depth_from_motion(views.c2w, moved) == pytest.approx(0.5 / TYPICAL_BASELINE)


@pytest.mark.parametrize("seed", [1, 2, 6])
def test_depth_maps_are_checked_against_the_photos(seed):
    scene = Room(seed).to_scene(64)
    views, maps = scene.views([0, 9], (64, 48)), [scene.depth(0), scene.depth(9)]
    expected = float(torch.stack(maps).median())
    assert estimate_scene_depth(views, maps, None)[:3] == (expected, DEPTH_MAPS, True)
    for factor in (0.001, 0.4, 2.5, 1000):
        estimate = estimate_scene_depth(views, [factor * depth for depth in maps], None)
        assert estimate.depth == pytest.approx(expected, rel=0.15) and "disagree" in estimate.source


@pytest.mark.parametrize("inputs", [[0], [0, 4]])
def test_other_photos_check_the_depth_of_inputs_that_do_not_overlap_and_a_targets_never_does(tmp_path, capsys, inputs):
    room = Room(1, views=5)
    room.c2w[4] = room.c2w[4] * torch.tensor([-1, 1, -1, 1])  # it faces the other way
    write_room(room, tmp_path, 64, True)
    expected = float(torch.stack([room.to_scene(64).depth(frame) for frame in inputs]).median())
    edit_json(tmp_path / "transforms.json", lambda content: content.update(depth_unit_scale_factor=0.003))
    for targets, factor in (([2], 1), ([1, 2, 3], 3)):
        (tmp_path / "train_test_split_a.json").write_text(json.dumps({"train_ids": inputs, "test_ids": targets}))
        run_command(sample, "--scene", tmp_path, "--split", "a", "--size", 32, "--out", tmp_path / f"out{factor}")
        depth = float(re.search(r"scene depth (\S+),", capsys.readouterr().out)[1])
        assert depth == pytest.approx(factor * expected, rel=0.15)


def test_a_weak_match_on_a_repeated_pattern_does_not_overrule_depth_maps(reference):
    scenes = [scene for entry in list_scenes(reference / "data/rgbd") if (scene := entry.read()).depth(0) is not None]
    assert {scale.measure_depth_factor(scene, [i]) for scene in scenes for i in scene.present[::3]} <= {None, 1}


@pytest.mark.parametrize(
    ("depth", "hint", "path", "expected"),
    [
        (2, None, [translate(0.01)], 2),
        (2, None, [translate(6)], 2),
        (2000, None, [translate(0.3)], 0.3 / TYPICAL_PATH_EXTENT),
        (2, None, [translate(300)], 300 / TYPICAL_PATH_EXTENT),
        (2, None, [compute_orbit_pose(IDENTITY, 1.0, yaw, 0) for yaw in (5, 10, 15)], 2),
        (2, None, [compute_orbit_pose(IDENTITY, 15.0, yaw, 0) for yaw in (5, 10, 15)], 15),
        (2, 15.0, [translate(1)], 15),
    ],
)
def test_an_unconfirmed_depth_map_yields_to_a_hint_or_path_in_another_unit(stream, room, depth, hint, path, expected):
    stream.reset(depth_hint=hint)
    stream.observe(room[1][0], build_camera(IDENTITY), np.full((4, 4), float(depth)))
    stream.plan_path([build_camera(c2w) for c2w in path])
    assert stream.scale == pytest.approx(expected) and (stream.scale_source == DEPTH_MAPS) == (depth == expected)


def test_large_depth_maps_are_subsampled_before_they_are_kept(stream, room):
    scene, photos = room
    stream.reset()
    stream.observe(photos[0], scene.camera(0), torch.linspace(1, 3, 1920).expand(1440, 1920))
    assert stream._list_inputs()[0].depth.untyped_storage().nbytes() <= 4 * scale.MAX_DEPTH_MAP_SIDE**2
    assert stream.measure_scale() == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize("evidence", [{}, {"depth_hint": 500.0}, {"depth": np.full((4, 4), 500.0)}])
def test_an_unmeasured_scale_is_revised_by_a_second_photo_and_the_cache_is_rebuilt(stream, room, evidence):
    scene, photos = room

    def generate_after_both_photos(generate_early):
        stream.reset(depth_hint=evidence.get("depth_hint"))
        stream.observe(photos[0], scene.camera(0), evidence.get("depth"))
        if generate_early:
            stream.generate(scene.camera(8))
        stream.observe(photos[9], scene.camera(9))
        stream.rollout.generator.manual_seed(1)
        return stream.generate(scene.camera(4), as_tensor=True)

    assert generate_after_both_photos(True).equal(generate_after_both_photos(False))
    assert stream.scale == pytest.approx(float(scene.depth(0).median()), rel=0.4)


def test_a_measured_or_given_scale_stays_and_so_do_the_generated_views(stream, room):
    scene, photos = room
    for given in (None, 50.0):
        stream.reset(given)
        stream.observe(photos[::9], [scene.camera(0), scene.camera(9)])
        stream.generate(scene.camera(2))
        before = stream.scale
        stream.observe(photos[5], scene.camera(5), np.ones((4, 4)))
        stream.generate(scene.camera(3))
        assert stream.scale == before and len(stream.rollout.cache.occupied) == 5


@pytest.mark.parametrize("noise", [1.2345678901234567e-17, float(np.float32(3.3e-8))])
def test_rounding_at_the_origin_is_not_a_move(stream, room, noise):
    stream.reset()
    stream.observe(room[1][0], build_camera(IDENTITY))
    stream.generate(build_camera(translate(noise)))
    assert stream.scale is None
    stream.generate(build_camera(translate(0.1)))
    assert stream.scale == pytest.approx(0.1 / TYPICAL_BASELINE)


def test_a_guess_is_replaced_when_a_later_move_is_implausible_under_it(stream, room):
    stream.reset()
    stream.observe(room[1][0], build_camera(IDENTITY))
    for x in (0.001234, 0.5):
        stream.generate(build_camera(translate(x)))
    assert stream.scale == pytest.approx(0.5 / TYPICAL_PATH_EXTENT, rel=0.01)


def test_a_result_used_as_a_path_gives_the_same_images(room, tmp_path):
    room[1][0].save(tmp_path / "photo.jpg")
    args = ["--scene", tmp_path / "photo.jpg", "--size", 32]
    run_command(sample, *args, "--path", "through", "--frames", 3, "--out", tmp_path / "a")
    run_command(sample, *args, "--path", tmp_path / "a/transforms.json", "--out", tmp_path / "b")
    assert np.abs(read_output_images(tmp_path / "a") - read_output_images(tmp_path / "b")).max() <= 1


def test_one_photo_uses_the_whole_path_in_any_order(stream, room):
    scene, photos = room
    scales = []
    for frames in ([1, 2, 6], [6, 2, 1]):
        stream.reset()
        stream.observe(photos[0], scene.camera(0))
        stream.generate([scene.camera(frame) for frame in frames])
        scales.append(stream.scale)
    assert scales[0] == pytest.approx(scales[1]) and 0.4 < scales[0] / scene.depth(0).median() < 2.5


@pytest.mark.parametrize("yaws", [[40], [5, 10, 15], [90, 180, 270]])
def test_an_orbit_gives_the_depth_of_its_pivot(yaws):
    poses = torch.stack([compute_orbit_pose(IDENTITY, 26.0, yaw, 0) for yaw in (0, *yaws)])
    assert estimate_depth_from_path(sample_poses() @ poses) == pytest.approx(26)


def test_metaview_takes_poses_as_metres_only_where_that_is_plausible(metric_model, room):
    def plan_path(poses):
        metric_model.reset()
        metric_model.observe(room[1][0], build_camera(IDENTITY))
        metric_model.plan_path([build_camera(c2w) for c2w in poses])
        return metric_model.scale_source

    assert plan_path([translate(0.5)]) == METRES
    pivot = metric_model.compute_pivot_depth()
    assert plan_path([compute_orbit_pose(IDENTITY, 1.2 * pivot, yaw, 0) for yaw in (5, 10, 15)]) == METRES
    plan_path([compute_orbit_pose(IDENTITY, 3 * pivot, yaw, 0) for yaw in (3, 6, 9)])
    assert metric_model.compute_pivot_depth() == pytest.approx(3 * pivot)
    for x in (0.001, 50):
        plan_path([translate(x)])
        assert metric_model.scale == pytest.approx(x / TYPICAL_PATH_EXTENT)


def test_metaview_converts_depth_and_poses_that_are_not_in_metres(metric_model, room):
    scene, photos = room

    def generate_in_unit(factor):
        metric_model.reset()
        metric_model.observe(photos[0], build_camera(IDENTITY), factor * scene.depth(0))
        return metric_model.generate(build_camera(translate(0.3 * factor)), as_tensor=True)

    assert (generate_in_unit(1000) - generate_in_unit(0.01)).abs().max() < 0.01


def test_the_case_of_depth_in_another_unit(reference, tmp_path, capsys):
    case = reference / "cases/depth_unit_unlike_poses"
    run_command(sample, "--scene", case, "--split", 2, "--size", 48, "--out", tmp_path / "out")
    depth, source = re.search(r"scene depth (\S+), from (.*)", capsys.readouterr().out).groups()
    expected = json.loads((case / "expected.json").read_text())["scene_depth"]
    assert float(depth) == pytest.approx(expected, rel=0.1) and "disagree" in source

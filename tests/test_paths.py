"""Camera paths suit the capture, and stay within what the photos cover."""

import math

import pytest
import torch
from helpers import assert_close, get_refusal_message, run_command, write_room_directory

import sample
from camera import (
    Camera,
    axis_angle_to_matrix,
    build_intrinsics,
    compute_pose_distance,
    invert_pose,
    look_at,
    project_points,
    transform_points,
)
from nanonvs import open_scene
from nanonvs.trajectories import X, Y, Z, build_named_path, interpolate_keyframes, select_path


def build_walk_poses(distances):
    """At these distances along a bend, facing ahead."""
    s = torch.tensor(distances, dtype=torch.float64)[:, None]
    eye = s * Z + 0.3 * s**2 * X
    return look_at(eye, eye + Z + 0.6 * s * X, Y)


def build_ring_poses(degrees, count):
    """Around the origin, from a little above."""
    angle = math.radians(degrees) * torch.arange(count).double()[:, None] / count
    return look_at(angle.sin() * X - angle.cos() * Z - 0.4 * Y, 0 * Z, Y)


def build_grid_poses():
    """Back and forth in front of a wall, as LLFF's photos are taken."""
    eye = torch.stack([0.1 * (x if y % 2 else 4 - x) * X + 0.07 * y * Y for y in range(4) for x in range(5)])
    return look_at(eye, eye + Z, Y)


CAPTURES = {
    "through": build_walk_poses([0, 0.1, 0.15, 0.4, 0.5, 0.7, 0.8]),
    "orbit": build_ring_poses(360, 24),
    "spiral": build_grid_poses(),
}


@pytest.mark.parametrize(
    ("name", "c2w"), [*CAPTURES.items(), ("orbit", build_ring_poses(120, 9)), ("spiral", build_walk_poses([0]))]
)
def test_the_default_path_suits_the_capture_and_stays_near_the_photos(name, c2w):
    assert select_path(c2w, 1.0) == (name, list(range(len(c2w))))
    assert compute_pose_distance(build_named_path(name, c2w, 1.0)[:, None], c2w).amin(1).max() < 0.27


def test_many_shaky_photos_of_a_short_walk_are_still_a_walk():
    c2w = build_walk_poses(torch.linspace(0, 0.5, 60).tolist())
    c2w[:, :3, 3] += 0.015 * torch.randn(60, 3)
    assert select_path(c2w, 1.0)[0] == "through"


def test_shuffled_photos_of_a_walk_are_put_in_order():
    distances = torch.linspace(0, 2, 20)[torch.randperm(20)]
    name, order = select_path(build_walk_poses(distances.tolist()), 1.0)
    assert name == "through" and len(distances[order].diff().sign().unique()) == 1


def test_a_walk_does_not_cross_an_unobserved_gap_unless_all_its_photos_are_that_sparse():
    assert select_path(build_walk_poses([0, 0.05, 2, 2.05, 2.1, 2.15, 4, 4.05]), 1.0) == ("through", [2, 3, 4, 5])
    assert select_path(build_walk_poses([0, 1, 2, 4]), 1.0) == ("through", [0, 1, 2, 3])


def test_through_is_smooth_and_of_even_speed_among_uneven_shaky_photos():
    c2w = build_walk_poses([0, 0.02, 0.05, 0.3, 0.32, 0.6, 0.62, 0.64, 1])
    c2w[:, :3, 3] += 0.004 * torch.randn(9, 3)
    c2w[:, :3, :3] = c2w[:, :3, :3] @ axis_angle_to_matrix(0.01 * torch.randn(9, 3).double())
    path = build_named_path("through", c2w, 1.0, 100)
    steps = path[:, :3, 3].diff(dim=0)
    speed = steps.norm(dim=1)
    assert speed.max() < 1.15 * speed.min() and steps.diff(dim=0).norm(dim=1).max() < 0.1 * speed.mean()
    assert_close(path[[0, -1]], c2w[[0, -1]])
    assert compute_pose_distance(c2w[:, None], path).amin(1).max() < 0.05


@pytest.mark.parametrize(("degrees", "min_range", "max_range"), [(360, 350, 360), (120, 80, 110)])
def test_an_orbit_goes_as_far_round_as_the_photos(degrees, min_range, max_range):
    eyes = build_named_path("orbit", build_ring_poses(degrees, 12), 1.0, 100)[:, :3, 3]
    azimuth = torch.atan2(eyes[:, 0], -eyes[:, 2]).rad2deg().add(1e-6) % 360
    assert min_range < azimuth.max() - azimuth.min() < max_range
    assert_close(eyes[:, 1], torch.full((100,), -0.4), 0.01)


def test_close_ups_do_not_pull_an_orbit_towards_the_subject():
    c2w = build_ring_poses(360, 24)
    distance = float(c2w[0, :3, 3].norm())
    c2w[6:16, :3, 3] *= 0.6
    assert_close(build_named_path("orbit", c2w, 1.0, 12)[:, :3, 3].norm(dim=1), torch.full((12,), distance), 0.01)


@pytest.mark.parametrize("name", ["orbit", "spiral", "dolly"])
def test_radius_scales_a_path(name):
    c2w = build_ring_poses(360, 12) if name == "orbit" else build_walk_poses([0])
    default, doubled = (build_named_path(name, c2w, 1.0, 8, radius)[:, :3, 3] for radius in (1, 2))
    assert_close(doubled, 2 * default)


def test_keyframes_are_interpolated_smoothly_with_their_intrinsics():
    c2w = build_ring_poses(240, 3)
    focals = [1, 2, 1.5]
    keyframes = [Camera(pose, build_intrinsics(f, f, 0.5, 0.5), (1, 1)) for pose, f in zip(c2w, focals, strict=True)]
    cameras = interpolate_keyframes(keyframes, 1.0, 101)
    path = torch.stack([camera.c2w for camera in cameras])
    assert_close(path[::50], c2w, 0.005)
    assert [float(camera.K[0, 0]) for camera in cameras[::25]] == pytest.approx([1, 1.5, 2, 1.75, 1.5])
    steps = path[:, :3, 3].diff(dim=0)
    assert steps.diff(dim=0).norm(dim=1).max() < 0.1 * steps.norm(dim=1).mean()  # a corner would give 1.3


def test_the_flags_that_adjust_a_path(tmp_path):
    scene = open_scene(directory := write_room_directory(tmp_path / "scene", seed=1, depth=True))
    args = ["--scene", directory, "--size", 32, "--precision", "fp32", "--frames", 3]
    run_command(sample, *args, "--path", "spiral", "--zoom", 2, "--look-at", 20.5, 40.5, "--out", tmp_path / "a")
    result = open_scene(tmp_path / "a")
    assert_close(result.K[:, 0, 0], 2 * scene.K[:3, 0, 0])
    ray = scene.K[0].inverse() @ torch.tensor([20.5 / 64, 40.5 / 64, 1]).double()
    point = transform_points(scene.c2w[0], scene.depth(0)[40, 20] * ray[None])
    assert_close(
        project_points(result.K, transform_points(invert_pose(result.c2w), point))[:, 0], result.K[:, :2, 2], 0.03
    )
    assert "which is 64x64" in get_refusal_message(sample, *args, "--look-at", 70, 0, "--out", tmp_path / "b")

    run_command(sample, *args, "--path", tmp_path / "a", "--frames", 5, "--out", tmp_path / "b")
    assert len(interpolated := open_scene(tmp_path / "b").c2w) == 5
    assert_close(interpolated[[0, -1]], result.c2w[[0, -1]])

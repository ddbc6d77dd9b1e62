"""Cameras, crops, paths and the renderer."""

import pytest
import torch
from helpers import assert_close, sample_intrinsics, sample_poses, sample_world_transform
from PIL import Image, ImageDraw

from camera import (
    Camera,
    build_intrinsics,
    check_cameras,
    compute_centre_crop,
    compute_relative_pose,
    get_pixel_centres,
    invert_pose,
    project_points,
)
from nanonvs.models.conditioning import compute_overlap
from nanonvs.scenes.scale import warp_image
from nanonvs.scenes.scene import crop_and_resize
from nanonvs.synthetic.rooms import MOTIONS, Room
from nanonvs.trajectories import PATH_NAMES, build_named_path, compute_orbit_pose, interpolate_poses


def test_closed_form_inverses():
    a, b = sample_poses(2, 3, turn=2, spread=5)
    assert_close(invert_pose(a), a.inverse(), 1e-12)
    assert_close(compute_relative_pose(a, b), a.inverse() @ b, 1e-12)


@pytest.mark.parametrize("stored", [(640, 360), (384, 256), (300, 500)])
@pytest.mark.parametrize("size", [(64, 64), (96, 48)])
def test_a_crop_moves_pixels_and_intrinsics_together_and_has_square_pixels(stored, size):
    """A 16:9 view, stored with any stretch."""
    K, point = build_intrinsics(0.5, 0.5 * 16 / 9, 0.46, 0.53), torch.tensor([[0.2, -0.15, 1]]).double()
    x, y = (project_points(K, point)[0] * torch.tensor(stored)).round().tolist()
    photo = Image.new("RGB", stored)
    ImageDraw.Draw(photo).rectangle([x - 12, y - 12, x + 11, y + 11], fill="white")
    cropped, box = compute_centre_crop(K, size)
    mass = crop_and_resize(photo, box, size)[0].flatten().double()
    assert_close(
        mass @ get_pixel_centres(size[1], size[0], mass) / mass.sum(), project_points(cropped, point)[0], 0.004
    )
    assert_close(cropped[0, 0] * size[0], cropped[1, 1] * size[1], 1e-9)


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda m: m * torch.nan, "NaN"),
        (lambda m: m * torch.tensor([0.21, 0.21, 0.21, 1]), "not rigid"),
        (lambda m: m * torch.tensor([-1, 1, 1, 1]), "mirror"),
        (lambda m: m.T, "transposed"),
        (lambda m: m[:3], "4x4"),
    ],
)
def test_impossible_cameras_are_refused(corrupt, cause):
    with pytest.raises(ValueError, match=cause):
        Camera(corrupt(sample_poses()), sample_intrinsics(), (1, 1))


@pytest.mark.parametrize("name", PATH_NAMES)
@pytest.mark.parametrize("inputs", [1, 2, 3])
def test_paths_move_and_follow_the_world_frame_and_unit(name, inputs):
    c2w, world = sample_poses(inputs), sample_world_transform(7)
    path = build_named_path(name, c2w, 2.0, 9)
    check_cameras(path, sample_intrinsics(9), name)
    assert (path[2] - path[0]).abs().max() > 0.02
    moved, expected = world @ c2w, world @ path
    moved[:, :3, 3] *= 100
    expected[:, :3, 3] *= 100
    assert_close(build_named_path(name, moved, 200.0, 9), expected, 1e-4)


def test_a_path_through_the_inputs_passes_them():
    c2w = sample_poses(3, turn=1.5)
    assert_close(interpolate_poses(c2w, torch.linspace(0, 1, 5).double())[::2], c2w, 1e-7)


def test_yaw_goes_right_and_pitch_goes_up_around_the_pivot():
    pose = compute_orbit_pose(torch.eye(4).double(), 3, yaw=20, pitch=5)
    assert pose[0, 3] > 1 and pose[1, 3] < -0.2
    assert_close(pose @ torch.tensor([0, 0, 3, 1]).double(), torch.tensor([0, 0, 3, 1]))


@pytest.mark.parametrize("seed", range(len(MOTIONS)))
def test_the_renderers_depth_reprojects_between_views(seed):
    room, size = Room(seed), (96, 96)
    c2w, K = room.c2w[[3, 6]], room.K[:2]
    (a, b), depth = room.render(c2w, K, size), room.trace_rays(c2w, K, size)[0]
    pose = compute_relative_pose(c2w[1], c2w[0])
    assert compute_overlap(depth[0].view(size), depth[1].view(size), K.float(), invert_pose(pose).float()) > 0.55

    def compute_colour_error(pose, depth):
        warped, visible = warp_image(b, K[1], K[0], pose, depth[None])
        return (warped[0] - a).abs().mean(0)[visible[0, 0]].median()

    error = compute_colour_error(pose, depth[0])
    assert error < 0.01
    assert error < 0.7 * compute_colour_error(pose, 0.6 * depth[0])
    assert error < 0.5 * compute_colour_error(invert_pose(pose), depth[0])

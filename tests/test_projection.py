"""The projection networks: attention that follows the geometry at initialization, and the painter."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, assert_differs, create_tiny_unet, sample_intrinsics, sample_poses

from attention import Window, build_clip_window
from camera import axis_angle_to_matrix, build_intrinsics, build_pose, compute_relative_pose, invert_pose
from diffusion import TIMESTEPS, build_training_mask
from nanonvs.legacy.projection import aimed
from nanonvs.legacy.projection import attention as projection
from nanonvs.models.conditioning import build_condition
from nanonvs.models.planes import depth_to_plane
from nanonvs.models.sweep import lookup
from nanonvs.synthetic.rooms import Room

SIDE = 48
SCENE_SCALE = 3.0


@pytest.fixture(scope="module")
def room():
    """Three views of a room, their depth, and the middle one's window on the other two."""
    room = Room(2, views=3)
    images = F.avg_pool2d(room.render(room.c2w, room.K, (SIDE, SIDE)), 3, 1, 1, count_include_pad=False)
    depth = room.trace_rays(room.c2w, room.K, (SIDE, SIDE))[0].view(3, SIDE, SIDE)
    pose = compute_relative_pose(room.c2w[1], room.c2w[::2], SCENE_SCALE).float()
    K = room.K.float()
    window = Window(*(t[None, None] for t in (K[1], torch.arange(2), torch.ones(2), K[::2], pose)))
    return images, depth, window


def compute_error(predicted, expected):
    """The median absolute error, which ignores the few occluded pixels."""
    return float((predicted - expected).abs().mean(0).median())


def run_heads(room, plane, generated=(0.0, 0.0), valid=(1.0, 1.0)):
    """The outputs of the head pair and the memory head, with RGB and the view's index as values."""
    images, _, window = room
    window = window._replace(valid=torch.tensor([[valid]]))
    view_index = torch.arange(2.0).view(2, 1, 1, 1).expand(-1, -1, SIDE, SIDE)
    cached = F.pad(torch.cat([images[::2], view_index], 1), (0, 0, 0, 0, projection.BLOCK_WIDTH, 0))[None]
    context = projection.encode_context(cached, torch.tensor([generated]), window)
    learned = torch.zeros(1, 3 * projection.BLOCK_WIDTH, SIDE, SIDE)
    return projection.attend(learned, context, window, plane[None, None], projection.VIEW_DIRECTIONS[0])[0]


def test_cape_attention_is_initialized_as_a_projection(room):
    images, depth, _ = room
    plane = depth_to_plane(depth[1] / SCENE_SCALE)
    correct, wrong = run_heads(room, plane), run_heads(room, plane + 6)
    assert sorted(round(float(head[3].mean())) for head in correct[:2]) == [0, 1]  # one input view each
    for i in range(3):
        assert compute_error(correct[i, :3], images[1]) < 0.015 < compute_error(wrong[i, :3], images[1]) / 3


@pytest.mark.parametrize("view", [0, 1])
def test_head_pair_selects_inputs_and_memory_head_selects_generated_views(room, view):
    plane = depth_to_plane(room[1][1] / SCENE_SCALE)
    one_hot = (1.0 - view, float(view))
    assert run_heads(room, plane, generated=one_hot)[:, 3].mean((1, 2)).tolist() == pytest.approx(
        [1 - view, 1 - view, view]
    )
    assert run_heads(room, plane, valid=one_hot)[:, 3].mean((1, 2)).tolist() == pytest.approx([view] * 3)


def test_float16_attention_matches_float32(room, monkeypatch):
    plane = depth_to_plane(room[1][1] / SCENE_SCALE)
    full = run_heads(room, plane)
    monkeypatch.setattr(projection, "attend_precisely", projection.attend_in_float16)
    assert (run_heads(room, plane) - full)[:, :3].abs().mean() < 1e-3


def test_sweep_samples_at_the_projected_point(room):
    images, depth, window = room
    plane = depth_to_plane(depth[1] / SCENE_SCALE)
    coordinates = lookup.project_to_context(window, torch.stack([plane, plane + 6])[None])
    sampled = lookup.sample_features(images[None, ::2], coordinates)[0]
    for view in sampled:
        assert compute_error(view[:, 0], images[1]) < 0.015 < compute_error(view[:, 1], images[1]) / 3
    grid = coordinates[0].movedim(1, -1).flatten(1, 2)
    assert torch.allclose(lookup.grid_sample_by_gather(images[::2], grid).view_as(sampled), sampled, atol=1e-4)


def test_metaview_heads_are_initialized_as_a_projection(room):
    images, depth, window = room
    mmdit = aimed.AimedMMDiT(aimed.AimedConfig(width=32, heads=1, blocks=1, geometry_width=8))
    pose = invert_pose(window.pose[0, 0, :1])
    pose[:, :3, 3] *= SCENE_SCALE
    K = torch.stack([window.K[0], window.context_K[0, :, 0]], 1)
    latents = torch.zeros(1, 24, SIDE // 2, SIDE // 2)
    geometry = mmdit.compute_position_encodings(
        build_condition(latents, torch.zeros(1, 1, 8), None, depth[:1], pose, K, torch.zeros(1))
    )[1]
    correct, wrong = (
        aimed.attend_by_projection(geometry, geometry.depth * factor, 1, images[:1])[0, :3] for factor in (1, 0.5)
    )
    assert compute_error(correct, images[1]) < 0.015 < compute_error(wrong, images[1]) / 3


def test_skipping_the_painter_at_the_max_timestep_changes_nothing(monkeypatch):
    unet = create_tiny_unet("tiny-painter")
    window = build_clip_window(sample_poses(1), sample_intrinsics(1), build_training_mask(1), 1)
    inputs = torch.randn(1, 1, 16, 8, 8), torch.tensor([[TIMESTEPS]]), Window(*(part[None] for part in window))
    runs = []
    unet.painter.register_forward_hook(lambda *_: runs.append(1))
    skipped = unet(*inputs).prediction
    assert not runs
    monkeypatch.setattr("nanonvs.legacy.projection.unet.is_pure_noise", lambda _: False)
    assert_close(unet(*inputs).prediction, skipped)
    assert runs


@pytest.mark.parametrize(
    ("yaw", "t", "unseen"),
    [(0, [0, 500], 0), (0.46, [0, 500], 8), (2, [0, 500], 16), (0, [15, 500], 16), (2, [0, TIMESTEPS], 0)],
)
def test_painter_changes_only_regions_outside_the_inputs(yaw, t, unseen):
    """A yaw of 0.46 is half of the image's width. `unseen` is the count of columns without overlap, ±1.

    A context view with t > 0 counts as generated.
    """
    turns = torch.tensor([[0, 0, 0], [0, yaw, 0]], dtype=torch.float64)
    window = build_clip_window(
        build_pose(axis_angle_to_matrix(turns), 0 * turns),
        build_intrinsics(1, 1, 0.5, 0.5).expand(2, 3, 3),
        build_training_mask(2),
        1,
    )
    inputs = torch.randn(1, 2, 16, 16, 16), torch.tensor([t]), Window(*(part[None, 1:] for part in window))
    unet = create_tiny_unet("tiny-painter")
    painted = unet(*inputs).prediction[0, 0, :, 4:-4]
    unet.painter = None
    unpainted = unet(*inputs).prediction[0, 0, :, 4:-4]
    for column in range(16):
        if column < 15 - unseen or not unseen:
            assert_close(painted[..., column], unpainted[..., column])
        elif column > 16 - unseen:
            assert_differs(painted[..., column], unpainted[..., column], 0.5)


def test_painter_guidance_changes_details_but_not_mean_colour():
    painter = create_tiny_unet("tiny-painter").painter
    z, estimate = torch.randn(2, 1, 16, 32, 32)
    inputs = (
        z,
        torch.tensor([500]),
        torch.full((1, 1, 1, 1), 0.3),
        estimate,
        torch.zeros(1, 1, 32, 32),
        estimate[..., :1, :1],
    )
    assert_close(painter.predict_with_guidance(0, *inputs), predicted := painter(*inputs))
    difference = predicted - painter(*inputs, shallow=True)
    change = painter.predict_with_guidance(1, *inputs) - predicted
    assert F.cosine_similarity(difference.flatten(), change.flatten(), 0) > 0.3
    assert change.mean((2, 3)).norm() < 0.2 * difference.mean((2, 3)).norm()

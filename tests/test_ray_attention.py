"""Frame attention with ray terms starts as a projection, through CaPE alone."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, randomize_weights, sample_intrinsics, sample_poses

import nanonvs
from attention import Clip, FrameAttention, centre_poses
from camera import (
    axis_angle_to_matrix,
    build_pose,
    compute_rays,
    compute_relative_pose,
    project_points,
    transform_points,
)
from diffusion import TIMESTEPS
from metrics import psnr
from nanonvs.architectures import create_network, find_architecture
from nanonvs.kernels import use_flash_attention
from nanonvs.models.ray_attention import MATCHING_LAYERS, RayAttention, compute_inverse_depth_loss
from nanonvs.synthetic.rooms import FIRST_HELD_OUT_SEED, Room
from scripts.ablations import generate_views

SIDE = 16
GRID = SIDE, SIDE


def attend_to_positions(c2w, K, t, inverse_depth, layer=None):
    """For the last view's tokens and each head of a pair: the attended keys' mean (x, y, view index), as [2, L, 3]."""
    layer, clip = layer or RayAttention(32, 2), Clip(K[None].float(), centre_poses(c2w)[None])
    layer.inverse_depth.bias.data.fill_(inverse_depth - 1)
    q, kv, _ = layer.project(torch.randn(len(c2w), SIDE**2, 32), clip, GRID, t)
    positions = project_points(K, compute_rays(K, *GRID))
    view_index = torch.arange(len(c2w))[:, None, None].expand(-1, SIDE**2, 1)
    kv[0, :, 1] = F.pad(torch.cat([positions, view_index], -1), (0, 13))[:, None]
    return layer.attend_clip(q, kv, clip)[-1, ..., :3].detach()


@pytest.mark.parametrize("inverse_depth", [0.5, 1.5])
def test_a_pair_of_heads_samples_the_projected_point_in_two_views(inverse_depth):
    c2w, K = sample_poses(3, turn=0.03, spread=0.01), sample_intrinsics(1).expand(3, 3, 3)
    c2w[:2, 0, 3] += torch.tensor([-0.12, 0.1])
    attended = attend_to_positions(c2w, K, torch.tensor([[0, 0, 1000]]), inverse_depth)
    views = attended[..., 2].median(1).values.round().long()
    assert sorted(views.tolist()) == [0, 1]
    for head, view in zip(attended, views, strict=True):
        points = transform_points(compute_relative_pose(c2w[view], c2w[2]), compute_rays(K[2], *GRID) / inverse_depth)
        expected = project_points(K[view], points)
        is_inside = ((expected - 0.5).abs() < 0.4).all(-1)
        assert (head[:, :2] - expected)[is_inside].abs().mean() * SIDE < 0.05  # in tokens


def test_rendering_pairs_sample_four_positions_within_a_token():
    c2w, K = torch.eye(4).double().expand(2, 4, 4), sample_intrinsics(1).expand(2, 3, 3)
    layers = [RayAttention(32, 2, layer=MATCHING_LAYERS + i) for i in range(4)]
    centres = project_points(K[0], compute_rays(K[0], *GRID))
    attended = torch.stack([attend_to_positions(c2w, K, torch.tensor([[0, 1000]]), 1.0, layer)[0] for layer in layers])
    shifts = SIDE * (attended[..., :2] - centres).median(1).values
    assert sorted((shifts * (shifts.abs() > 0.05)).sign().tolist()) == [[-1, -1], [-1, 1], [1, -1], [1, 1]]


def test_teacher_forcing_replaces_the_rendering_depth_only_where_it_is_known():
    config = replace(find_architecture("causnvs", preset="tiny").presets["tiny"], channels=4)
    unet = randomize_weights(create_network(config))
    clip = Clip(sample_intrinsics(1, 2).float(), centre_poses(sample_poses(1, 2, turn=0.05, spread=0.2)))
    inputs = torch.randn(1, 2, 4, 8, 8), torch.tensor([[0, 1000]]), clip
    expected = unet(*inputs)
    unet.set_true_depth(torch.zeros(2, 16, 16))
    assert torch.equal(unet(*inputs).prediction, expected.prediction)
    unet.set_true_depth(torch.full((2, 16, 16), 0.4))
    forced = unet(*inputs)
    assert not torch.allclose(forced.prediction[:, 1], expected.prediction[:, 1], atol=1e-3)
    assert all(map(torch.equal, forced.extras[: MATCHING_LAYERS + 1], expected.extras))


def test_noisy_views_are_not_selected():
    c2w, K = sample_poses(3, turn=0.03, spread=0.1), sample_intrinsics(3)
    assert_close(attend_to_positions(c2w, K, torch.tensor([[1000, 15, 1000]]), 1.0)[..., 2], torch.ones(2, SIDE**2))


def test_it_overrides_only_project():
    methods = {name for name in vars(RayAttention) if callable(getattr(FrameAttention, name, None))}
    assert {name for name in methods if not name.startswith("__")} == {"project"}


def test_split_bfloat16_attention_is_accurate_where_plain_bfloat16_is_not():
    layer, x = randomize_weights(RayAttention(64, 2)), torch.randn(2, 4 * SIDE**2, 64)
    clip = Clip(sample_intrinsics(1, 2).float(), centre_poses(sample_poses(1, 2, turn=0.1, spread=0.1)))
    inputs = x, clip, (2 * SIDE, 2 * SIDE)
    expected, attend = layer(*inputs)[0], layer.attend_causally
    layer.attend_causally = lambda *qkv: attend(*(t.bfloat16() for t in qkv))
    assert (layer(*inputs)[0] - expected).norm() > 0.2 * expected.norm()
    use_flash_attention(layer)
    assert (layer(*inputs)[0] - expected).norm() < 0.02 * expected.norm()


def test_the_depth_loss_ignores_unknown_depth():
    depth = torch.tensor([[[2.0, 0], [2, 0]]])
    assert_close(compute_inverse_depth_loss([torch.full((1, 1, 1, 1), 0.5)], depth), torch.zeros(1))
    assert_close(compute_inverse_depth_loss([torch.full((1, 1, 2, 2), 1.5)], depth), torch.tensor([0.5]))


def test_bundled_inpainting_depends_on_the_seed_and_is_consistent_on_revisit():
    scene = Room(FIRST_HELD_OUT_SEED + 102).to_scene(64)
    start = scene.camera(4)
    turn = torch.tensor([0, 1.22, 0], dtype=torch.float64)
    away = nanonvs.Camera(start.c2w @ build_pose(axis_angle_to_matrix(turn), 0 * turn), start.K, start.size)

    def generate_visits(seed=0, **options):
        stream = nanonvs.load(arch="paper", size=64, steps=8, **options)
        return generate_views(stream, scene, [3, 5], [away, start, away], seed)[::2, None]

    first, second = generate_visits()
    assert psnr(first, second) > max(25, psnr(*generate_visits(context_level=TIMESTEPS)) + 5)
    assert psnr(first, generate_visits(seed=1)[0]) < psnr(first, second) - 5

"""Projection and sampling, and the sweep of format 1. Rollouts are in test_attention.py and test_diffusion.py."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, assert_differs, randomize_weights, sample_intrinsics, sample_poses

from attention import Window, build_clip_window
from camera import compute_rays, get_pixel_centres, project_points, transform_points
from nanonvs.legacy import sweep
from nanonvs.models import planes
from nanonvs.models.sweep import lookup

H, W = 12, 16


def build_last_window(c2w, K):
    """The last view attends to all the others."""
    n = len(c2w)
    return Window(*(t[None, -1:] for t in build_clip_window(c2w, K, torch.ones(n, n).tril(-1).bool(), n - 1)))


def test_projection_matches_the_pinhole_model():
    c2w = sample_poses(3, turn=0.05, spread=0.05)
    K = sample_intrinsics(3)
    depth = 0.5 + 3 * torch.rand(H * W, 1).double()
    plane = planes.depth_to_plane(depth).view(1, 1, H, W).float()
    coordinates = lookup.project_to_context(build_last_window(c2w, K), plane)
    world = transform_points(c2w[2], depth * compute_rays(K[2], H, W))
    for view in range(2):
        expected = 2 * project_points(K[view], transform_points(c2w[view].inverse(), world)) - 1
        assert_close(coordinates[0, view].flatten(1).T, expected)


def test_keys_agree_at_the_depth_of_a_wall():
    """Each view's keys are a smooth function of the point that it sees. The third view's are noise, with weight 0."""
    c2w = sample_poses(4, turn=0.02, spread=0.08)
    c2w[3] = torch.eye(4)
    K = sample_intrinsics(4)
    plane = 17
    depth = 1 / planes.plane_to_inverse_depth(torch.tensor(plane))
    frequencies = 6 * torch.randn(3, 8).double()
    directions = compute_rays(K[:3], 64, 64) @ c2w[:3, :3, :3].mT
    origins = c2w[:3, None, :3, 3]
    points = origins + directions * (depth - origins[..., 2:]) / directions[..., 2:]
    keys = F.pad((points @ frequencies).sin(), (0, 1), value=1).mT.reshape(1, 3, 9, 64, 64).float()
    keys[0, 2] = 5 * torch.randn(9, 64, 64)
    keys[0, 2, 8] = 0
    candidates = sweep.get_plane_indices(keys).expand(1, -1, H, W)
    score, confidence, _ = sweep.ContextGrids(build_last_window(c2w, K), keys, None).compute_matching_scores(candidates)
    visible = (confidence > 0.9).all(1)
    assert visible.sum() > 20 and (score.argmax(1)[visible] == plane).all()
    keys[0, 1, 8] = 0  # a single view has no confidence
    assert sweep.ContextGrids(build_last_window(c2w, K), keys, None).compute_matching_scores(candidates)[1].max() < 1e-3


def test_blending_ignores_padding_and_depends_on_the_plane():
    layer = randomize_weights(sweep.LegacyWarpAndBlend(32))
    x = torch.randn(1, 32, H, W)
    window = build_last_window(sample_poses(3), sample_intrinsics(3))
    window = window._replace(valid=torch.tensor([[[1.0, 0.0]]]))
    keys, values = torch.rand(1, 2, 9, H, W), torch.randn(1, 2, 4, H, W)
    plane = torch.full((1, 1, H, W), 14.0)
    keys[0, 1, 8] = 0
    before = layer(x, sweep.ContextGrids(window, keys, values), plane)[0]
    keys[0, 1, :8], values[0, 1] = 3.0, 7.0
    assert_close(layer(x, sweep.ContextGrids(window, keys, values), plane)[0], before)
    assert_differs(layer(x, sweep.ContextGrids(window, keys, values), plane + 2)[0], before)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_gathering_matches_grid_sample(mode):
    features = torch.randn(2, 3, 5, 7, requires_grad=True)
    grid = (2.6 * torch.rand(2, 4, 9, 2) - 1.3).requires_grad_()
    actual = lookup.grid_sample_by_gather(features, grid, mode)
    expected = F.grid_sample(features, grid, mode, "border", align_corners=False)
    assert_close(actual.view_as(expected), expected)
    gradients = (torch.autograd.grad(y.square().sum(), (features, grid)) for y in (actual, expected))
    for a, b in zip(*gradients, strict=True):
        assert_close(a, b)


def test_a_diverged_plane_does_not_crash_the_gradient():
    features = torch.randn(1, 2, 4, H, W, requires_grad=True)
    window = build_last_window(sample_poses(3), sample_intrinsics(3))
    coordinates = lookup.project_to_context(window, torch.full((1, 1, H, W), torch.nan))
    lookup.sample_features(features, coordinates).sum().backward()
    assert_close(features.grad.sum(), torch.tensor(float(features.numel())), 0.1)


def test_convex_upsampling_is_initially_smooth():
    ramp, fine = (get_pixel_centres(n * H, n * W, torch.zeros(1)).T.reshape(1, 2, n * H, n * W) for n in (1, 4))
    upsampled = sweep.upsample_convex(ramp, torch.zeros(1, 144, H, W))
    assert_close(upsampled[..., 4:-4, 4:-4], fine[..., 4:-4, 4:-4], 0.1 / H)


def test_the_depth_loss_is_minimal_at_the_true_depth_and_skips_holes():
    depth = torch.ones(1, 2 * H, 2 * W)
    target = float(planes.depth_to_plane(torch.tensor(1.0)))

    def compute_loss(plane, depth):
        logits = -(sweep.get_plane_indices(depth) - plane).square().expand(1, -1, H, W)
        return float(sweep.compute_depth_loss(logits, torch.full((1, 1, 4 * H, 4 * W), plane), depth))

    assert compute_loss(target, depth) < min(compute_loss(target - 0.4, depth), compute_loss(target + 0.4, depth))
    assert compute_loss(target, 0 * depth) == 0

"""StereoNet, mostly untrained, its layers, and the procedural rooms that it trains on."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, randomize_weights

import nanonvs
from attention import Window
from camera import build_intrinsics, build_pose
from nanonvs.models import layers, planes
from nanonvs.models.layers import gaussian_blur
from nanonvs.models.sweep import attention, lookup
from nanonvs.models.sweep.network import COARSE_GRID_SIDE, StereoConfig, StereoNet, compute_offset_scale
from nanonvs.synthetic.rooms import FIRST_HELD_OUT_SEED
from nanonvs.synthetic.walks import Walk
from scripts.ablations import generate_views
from vae import to_float

SIDE = 64
GRID_SIDE = SIDE // attention.PATCH_SIZE
PLANE = 14
DEPTH = float(1 / planes.plane_to_inverse_depth(torch.tensor(PLANE)))


def create_wall_scene(*shifts):
    """Cameras `shifts` pixels to the right of the view's: their window, their images of a wall, and the view's."""
    count = len(shifts)
    wall = 4 * gaussian_blur(torch.rand(3, SIDE, 3 * SIDE) - 0.5, 1.5)
    *images, expected = (wall[..., SIDE + x : 2 * SIDE + x] for x in (*shifts, 0))
    K = build_intrinsics(1, 1, 0.5, 0.5).float()
    poses = build_pose(torch.eye(3).expand(count, 3, 3), F.pad(torch.tensor(shifts)[:, None] * DEPTH / SIDE, (0, 2)))
    fields = K, torch.arange(count), torch.ones(count), K.expand(count, 3, 3), poses
    return Window(*(t[None, None] for t in fields)), torch.stack(images)[None], expected


def build_views(window, weights=None):
    return attention.build_context_views(window, window.valid[0] if weights is None else torch.tensor([weights]))


def run_warp_and_blend(layer, images, views):
    x = torch.ones(1, 8, GRID_SIDE, GRID_SIDE)
    plane = torch.full((1, 1, GRID_SIDE, GRID_SIDE), float(PLANE))
    return F.pixel_shuffle(layer(x, images + 1, views, plane)[0].flatten(1, 2), attention.PATCH_SIZE)[0]


def compute_scores(keys, views):
    """The scores and confidences [20, GRID_SIDE, GRID_SIDE] of the first 20 planes."""
    candidates = torch.arange(20.0).view(1, -1, 1, 1).expand(-1, -1, GRID_SIDE, GRID_SIDE)
    coordinates = lookup.apply_projection(views.projection, candidates)
    samples = lookup.sample_features(keys, coordinates)
    scores, confidence = attention.compute_matching_scores(samples, lookup.compute_distance_outside(coordinates), views)
    return scores[0], confidence[0]


def test_keys_agree_at_the_wall_and_near_views_weigh_most():
    window, images, _ = create_wall_scene(-3, 4, 16)
    views = build_views(window)
    columns = slice(7, 9)  # which every view sees
    assert (compute_scores(images, views)[0][..., columns].argmax(0) == PLANE).all()
    corrupted = (images + (torch.arange(3) == i).view(3, 1, 1, 1) for i in (1, 2))
    near, far = (compute_scores(keys, views)[0][PLANE, :, columns].mean() for keys in corrupted)
    assert far > near + 1


def test_the_matching_score_is_a_weighted_mean_over_pairs():
    views = build_views(create_wall_scene(-3, 4, 9, 16)[0], [1.0, 0.2, 0.0, 0.7])
    keys = torch.randn(1, 4, 8, 5, 2, 3)
    weights = (views.weight.square() / (1 + 400 * views.squared_distance)).flatten()
    pair_weights = torch.outer(weights, weights).triu(1)
    distances = (keys[0, :, None] - keys[0]).square().sum(2)
    expected = -(torch.tensordot(pair_weights / pair_weights.sum(), distances) + 0.1).log()
    assert_close(attention.compute_matching_scores(keys, torch.zeros(1, 4, 1, 5, 2, 3), views)[0][0], expected)


def test_a_single_view_has_zero_confidence():
    window, images, _ = create_wall_scene(-3, 4)
    both, single = (compute_scores(images, build_views(window, [1.0, weight]))[1][PLANE] for weight in (1, 0))
    assert both[..., 4:12].min() > 0.9 and single.max() == 0


def test_warping_by_the_true_depth_gives_the_true_image():
    window, images, expected = create_wall_scene(-12, 20)
    assert_close(run_warp_and_blend(attention.WarpAndBlend(8, 3), images, build_views(window)), expected, 0.02)


def test_images_of_unequal_exposure_leave_no_seam():
    window, images, expected = create_wall_scene(-16, 16)
    images = (images + 1) * torch.tensor([0.93, 1.07]).view(2, 1, 1, 1) - 1
    actual = run_warp_and_blend(attention.WarpAndBlend(8, 3), images, build_views(window))
    brightness = ((actual + 1).sum((0, 1)) / (expected + 1).sum((0, 1)))[1:-1]
    assert brightness.max() - brightness.min() < 0.02


def test_blending_ignores_empty_slots():
    window, images, _ = create_wall_scene(-12, 20, 2)
    layer = randomize_weights(attention.WarpAndBlend(8, 3))
    images[:, 2] *= 9
    padded = run_warp_and_blend(layer, images, build_views(window, [1.0, 1.0, 0.0]))
    assert_close(padded, run_warp_and_blend(layer, images[:, :2], build_views(window.select_slots(slice(2)))))


def test_candidates_span_a_discontinuity_but_not_a_slope():
    columns = torch.arange(32.0).expand(1, 1, 32, -1)
    assert 1.5 * compute_offset_scale(6.0 * (columns > 15), 1.5)[..., 15:17].min() > 5
    assert compute_offset_scale(columns / 2, 1.5)[..., 10:22].max() < 1.01


@pytest.mark.parametrize(("grid", "coarse"), [((8, 6), (8, 6)), ((2 * COARSE_GRID_SIDE, 70), (COARSE_GRID_SIDE, 35))])
def test_the_coarse_grid_has_one_size_for_all_large_images(grid, coarse):
    network = StereoNet(StereoConfig(widths=(8, 8, 8, 32))).requires_grad_(False)
    window, *_ = create_wall_scene(-3, 4)
    _, kv, estimates = network(torch.randn(1, 3, 48, *grid), torch.tensor([[0, 0, 1000]]), window)
    assert [plane.shape[2:] for plane in estimates[:3]] == [coarse, coarse, grid]
    assert [part.shape[2:] for part in kv[:-1]] == network.get_cache_shapes(*grid)


def test_every_parameter_has_a_gradient_with_one_input_after_inference_mode():
    """DDP needs every gradient. Constants that were cached in inference mode could not be saved for backward."""
    network = StereoNet(StereoConfig(widths=(8, 8, 8, 32)))
    inputs = torch.randn(1, 2, 48, 6, 14), torch.tensor([[0, 500]]), create_wall_scene(4)[0]
    with torch.inference_mode():
        network(*inputs)
    network(*inputs).prediction.sum().backward()
    assert [name for name, parameter in network.named_parameters() if parameter.grad is None] == []


def test_the_bundled_weights_in_bfloat16_stay_near_float32():
    scene = Walk(FIRST_HELD_OUT_SEED + 1, views=5).to_scene(SIDE)
    streams = (nanonvs.load(size=SIDE, device="cpu", precision=precision) for precision in ("fp32", "bf16"))
    exact, rounded = (to_float(generate_views(stream, scene, [0, 4], [scene.camera(2)])) for stream in streams)
    assert 0 < (rounded - exact).norm() < 0.03 * exact.norm()


def test_a_side_too_long_to_resize_is_refused():
    with pytest.raises(nanonvs.Refusal, match="a side has at most"):
        nanonvs.load(size=(65536, 16))


@pytest.mark.parametrize("size", [(5, 9), (12, 20), (31, 40), (5, 40)])
def test_bilinear_resizing_matches_interpolate_on_every_device(size):
    x = torch.randn(1, 2, 12, 20)
    expected = F.interpolate(x, size, mode="bilinear", antialias=True)
    assert_close(layers.resize_bilinear(x, *size), expected)
    assert_close(layers._apply_separable_filter(x, *size, "bilinear"), expected)  # as on other devices


def test_upsampling_to_patches_matches_interpolate():
    x = torch.randn(1, 2, 5, 7)
    expected = F.pixel_unshuffle(F.interpolate(x, scale_factor=4, mode="bilinear"), 4)
    assert_close(attention.upsample_to_patches(x).flatten(1, 2), expected)


@pytest.mark.parametrize("size", [(2, 3), (6, 9), (12, 18), (4, 6)])
def test_the_depth_loss_resizes_estimates_by_area(size):
    plane = 31 * torch.rand(2, 1, *size)
    depth = (0.5 + torch.rand(2, 6, 9)) * (torch.rand(2, 6, 9) > 0.3)
    resized = F.adaptive_avg_pool2d(F.interpolate(plane, (12, 18)), (6, 9))[:, 0]
    error = torch.where(depth > 0, resized - planes.depth_to_plane(depth), 0)
    assert_close(planes.compute_depth_loss([plane], depth), (2 * error.abs()).log1p().mean((1, 2)))


@pytest.mark.parametrize("seed", range(6))
def test_a_walk_passes_furniture_and_touches_none(seed):
    walk = Walk(seed, views=9)
    depth, shape, _ = walk.trace_rays(walk.c2w, walk.K, (24, 24))
    assert depth.min() > 0.25 and depth.max() < 15 and len(shape.unique()) > 8

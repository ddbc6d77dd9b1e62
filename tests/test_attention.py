"""Causal frame attention, the cache, and the window. A test that takes `kind` runs on a UNet with each encoding."""

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    assert_close,
    assert_differs,
    create_tiny_unet,
    perturb_pose,
    randomize_weights,
    sample_intrinsics,
    sample_poses,
    sample_world_transform,
)

from attention import Clip, EscherNetAttention, FrameAttention, KVCache, Window, build_clip_window, centre_poses
from camera import axis_angle_to_matrix, build_pose, compute_rays, get_pixel_centres
from diffusion import Rollout, build_training_mask
from model import UNet, UNetConfig
from nanonvs.architectures import ATTENTIONS, create_schedule
from nanonvs.models.ray_attention import RayAttention
from nanonvs.models.urope import URoPEAttention, compute_key_angles, compute_value_angles, get_head_depths

GRID = (4, 8)


def build_batched_window(c2w, K, mask):
    return Window(*(t[None] for t in build_clip_window(c2w, K, mask, len(c2w) - 1)))


def build_causal_mask(n):
    return torch.ones(n, n, dtype=torch.bool).tril(-1)


def compute_naive_attention(layer, x, c2w, K):
    """Every pair of views and every head in turn, with explicit matrices and world poses. For CaPE and URoPE."""
    view_count, L, width = x.shape
    d = width // layer.heads
    q, k, v = layer.qkv(layer.norm(x)).double().view(view_count, L, 3, layer.heads, d).unbind(2)
    q, k = (F.normalize(t, dim=-1) * d**0.5 * gain[:, 0] for t, gain in zip((q, k), layer.gain, strict=True))

    def build_rope_matrices(position, angles=compute_key_angles):
        angle = angles(position, GRID, d)
        cos, sin = angle.cos().diag_embed(), angle.sin().diag_embed()
        return torch.cat([torch.cat([cos, -sin], 2), torch.cat([sin, cos], 2)], 1)

    def build_matrices(i, j, head):
        """Those for the query, the key and the value, [L, d, d] each."""
        if layer.encoding == "cape":
            psi = c2w[i].inverse().T, c2w[j], torch.eye(4).double()
            if isinstance(layer, EscherNetAttention):
                psi = c2w[i], c2w[j].inverse().T, psi[2]
            return [torch.kron(torch.eye(d // 4), m.contiguous()).expand(L, d, d) for m in psi]
        points = F.pad(get_head_depths(layer.heads, layer.layer, K)[head] * compute_rays(K[j], *GRID), (0, 1), value=1)
        pixel = (K[i] @ (c2w[i].inverse() @ c2w[j] @ points.T)[:3]).T
        projected = (pixel[:, :2] / pixel[:, 2:]).clamp(-1, 2)
        return (
            build_rope_matrices(get_pixel_centres(*GRID, K)),
            build_rope_matrices(projected),
            build_rope_matrices(projected, compute_value_angles),
        )

    out = torch.zeros_like(q)
    for i in range(view_count):
        for head in range(layer.heads):
            scores, values = [], []
            for j in range(i + 1):
                M_q, M_k, M_v = build_matrices(i, j, head)
                scores.append((M_q @ q[i, :, head, :, None])[..., 0] @ (M_k @ k[j, :, head, :, None])[..., 0].T)
                values.append((M_v @ v[j, :, head, :, None])[..., 0])
            attended = (torch.cat(scores, 1) / d**0.5).softmax(1) @ torch.cat(values)
            inverse_rope = build_rope_matrices(get_pixel_centres(*GRID, K), compute_value_angles).mT
            out[i, :, head] = attended if layer.encoding == "cape" else (inverse_rope @ attended[..., None])[..., 0]
    return layer.out(out.flatten(2).float())


@pytest.mark.parametrize("attention", [FrameAttention, EscherNetAttention, URoPEAttention])
def test_the_masked_pass_equals_a_naive_pairwise_reference(attention):
    layer = randomize_weights(attention(32, 2, layer=1))
    x = torch.randn(4, 32, 32)
    c2w, K = sample_poses(4, turn=0.1, spread=0.1), sample_intrinsics(4)
    window = build_batched_window(c2w, K, build_causal_mask(4))
    assert_close(layer(x, window, GRID)[0], compute_naive_attention(layer, x, c2w, K))


@pytest.mark.parametrize("attention", [a for a in ATTENTIONS if a.encoding == "cape"])
def test_the_clip_path_equals_the_window_path(attention):
    layer = randomize_weights(attention(48, 2))
    x = torch.randn(4, 32, 48, requires_grad=True)
    c2w, K = sample_world_transform(1000) @ sample_poses(4), sample_intrinsics(4)
    t = torch.tensor([[0, 15, 300, 1000]])
    results = []  # the ray terms' scores reach 10³, and their rounding errors grow with them
    for cameras in (Clip(K[None].float(), centre_poses(c2w)[None]), build_batched_window(c2w, K, build_causal_mask(4))):
        update = layer(x, cameras, GRID, t=t)[0]
        results.append((update, torch.autograd.grad(update.square().mean(), x)[0]))
    for from_clip, from_window in zip(*results, strict=True):
        assert (from_clip - from_window).norm() < (1e-3 if attention is RayAttention else 1e-5) * from_window.norm()


def test_the_unet_ignores_the_world_frame_and_follows_the_relative_pose(kind):
    unet = create_tiny_unet(kind)
    z = torch.randn(1, 3, 16, *GRID)
    t = torch.tensor([[0, 0, 900]])
    c2w, K = sample_poses(3, turn=0.1, spread=0.1), sample_intrinsics(3)

    def predict(c2w):
        return unet(z, t, build_batched_window(c2w, K, build_causal_mask(3))).prediction[0, 2]

    assert_close(predict(sample_world_transform(1000) @ c2w), predict(c2w))
    for perturbed in perturb_pose(c2w, 2):
        assert_differs(predict(perturbed), predict(c2w), by=2e-3)


def test_padding_changes_nothing(kind):
    unet = create_tiny_unet(kind)
    z = torch.randn(1, 4, 16, *GRID)
    t = torch.tensor([[0, 0, 0, 900]])
    c2w, K = sample_poses(4, turn=0.1, spread=0.1), sample_intrinsics(4)
    mask = build_causal_mask(4)
    mask[:, 1] = False
    unmasked = [0, 2, 3]
    window = build_batched_window(c2w[unmasked], K[unmasked], build_causal_mask(3))
    expected = unet(z[:, unmasked], t[:, unmasked], window).prediction[0, -1]
    assert_close(unet(z, t, build_batched_window(c2w, K, mask)).prediction[0, -1], expected)
    assert_differs(unet(z, t, build_batched_window(c2w, K, build_causal_mask(4))).prediction[0, -1], expected, by=2e-3)


def test_a_later_frame_never_changes_an_earlier_one(kind):
    unet = create_tiny_unet(kind)
    z = torch.randn(1, 5, 16, *GRID)
    t = torch.randint(1000, (1, 5))
    c2w, K = sample_poses(5), sample_intrinsics(5)

    def predict(is_causal):
        return unet(z, t, build_batched_window(c2w, K, build_training_mask(5, is_causal)))[0][0]

    causal, non_causal = predict(True), predict(False)
    z[0, 3], t[0, 3] = torch.randn(16, *GRID), 0
    c2w[3], K[3] = sample_poses(), sample_intrinsics()
    assert_close(predict(True)[:3], causal[:3], 1e-5)
    assert_differs(predict(True)[4], causal[4])
    assert_differs(predict(False)[:3], non_causal[:3])  # the paper's ablation


@pytest.mark.parametrize("size", [2, 6])
def test_cached_equals_the_masked_full_pass(kind, size):
    """Record each call of a rollout, and replay it as one pass with the same windows and timesteps."""
    unet = create_tiny_unet(kind)
    c2w, K = sample_poses(6), sample_intrinsics(6)
    rollout = Rollout(unet, create_schedule(unet.config), GRID, steps=2, window=size, context_timestep=150)
    calls = []
    hook = unet.register_forward_hook(lambda _, inputs, outputs: calls.append((*inputs[:3], outputs)))
    mask = torch.zeros(6, 6, dtype=torch.bool)
    z, t, checks = [], [], []
    for i in range(6):
        calls.clear()
        rollout.observe(torch.randn(16, *GRID), c2w[i], K[i]) if i in (0, 3) else rollout.generate(c2w[i], K[i])
        window = calls[-1][2]
        mask[i, window.views[window.valid > 0]] = True
        checks += [(i, torch.cat([*z, call[0]], 1), torch.cat([*t, call[1]], 1), call[3]) for call in calls]
        z.append(calls[-1][0])
        t.append(calls[-1][1])
    hook.remove()
    assert torch.cat(t, 1).tolist() == [[rollout.schedule.input_timestep if i in (0, 3) else 150 for i in range(6)]]
    assert len(checks) == 6 + 4 * 2  # one pass to write each view, and the denoising steps
    assert mask.equal(build_causal_mask(6)) == (size == 6)
    for i, zs, ts, cached in checks[1:]:
        n = i + 1
        full = unet(zs, ts, build_batched_window(c2w[:n], K[:n], mask[:n, :n]))
        if cached.kv or ts[0, i] <= 150:  # a denoising step need not make keys
            for cached_kv, kv in zip(cached.kv, full.kv, strict=True):
                assert_close(cached_kv[0, 0], kv[0, i])
        if ts[0, i] > 150:  # a pass that only fills the cache predicts nothing
            assert_close(cached.prediction[0, 0], full.prediction[0, i])


def test_views_denoised_together_equal_the_masked_full_pass(kind):
    unet = create_tiny_unet(kind)
    c2w, K = sample_poses(4), sample_intrinsics(4)
    image = torch.randn(1, 1, 16, *GRID)
    rollout = Rollout(unet, create_schedule(unet.config), GRID, steps=1, window=3, context_timestep=150)
    calls = []
    unet.register_forward_hook(lambda _, inputs, outputs: calls.append((inputs[0], outputs[0])))
    rollout.observe(image[0, 0], c2w[0], K[0])
    rollout.generate_together(c2w[1:], K[1:])
    (cached, _), (noise, together) = calls[:2]
    t = torch.tensor([[rollout.schedule.input_timestep, 1000, 1000, 1000]])
    window = build_batched_window(c2w, K, build_causal_mask(4))
    assert_close(together, unet(torch.cat([cached, noise], 1), t, window).prediction[:, 1:])
    assert rollout.cache.c2w[:4].equal(c2w)


def build_pose_on_x_axis(x, yaw=0.0):
    R = axis_angle_to_matrix(torch.tensor([0, yaw, 0]).double())
    return build_pose(R, torch.tensor([x, 0, 0], dtype=torch.float64))


def create_filled_cache(capacity, views):
    cache = KVCache([torch.zeros(capacity, 1)])
    for c2w, is_input in views:
        cache.write([c2w[:1, 3:].float()], c2w, torch.eye(3), is_input, 1.0)
    return cache


def get_positions(cache, entries):
    return [round(float(cache.layers[0][entry]), 3) for entry in entries]


def select_window(cache, c2w, size, scene_scale=1.0):
    window = cache.build_window(c2w[None], torch.eye(3)[None], size, scene_scale)
    return get_positions(cache, window.views[window.valid > 0])


def test_the_window_picks_the_nearest_views_and_keeps_inputs():
    inputs = [(build_pose_on_x_axis(x), True) for x in (9, 5, 7)]
    generated = [(build_pose_on_x_axis(x), False) for x in (0.3, 0.1, 0.2, 0.4)]
    cache = create_filled_cache(9, [*inputs, *generated, (build_pose_on_x_axis(0.05, yaw=1), False)])
    assert select_window(cache, build_pose_on_x_axis(0), 1) == [5]
    assert select_window(cache, build_pose_on_x_axis(0), 2) == [5, 0.1]
    assert select_window(cache, build_pose_on_x_axis(0), 4) == [5, 7, 0.1, 0.2]
    assert select_window(cache, build_pose_on_x_axis(0, yaw=1), 2) == [5, 0.05]  # the direction counts
    assert select_window(cache, build_pose_on_x_axis(0), 2, 0.01) == [5, 0.05]  # and so does the scene's depth
    assert select_window(cache, build_pose_on_x_axis(8), 3) == [9, 7, 5]


def test_rounding_cannot_reorder_a_tie():
    for offset in (-1e-7, 1e-7):
        cache = create_filled_cache(4, [(build_pose_on_x_axis(1), True), (build_pose_on_x_axis(-1), True)])
        assert select_window(cache, build_pose_on_x_axis(offset), 1) == [1]


def test_a_full_cache_drops_the_most_redundant_generated_view():
    inputs = [(build_pose_on_x_axis(x), True) for x in (0, 0.001)]
    generated = [(build_pose_on_x_axis(x), False) for x in (1, 2, 2.1, 5)]
    cache = create_filled_cache(5, inputs + generated)
    assert get_positions(cache, cache.occupied) == [0, 0.001, 1, 2, 5]
    views = [(0, True), (3, True), (1, False), (3.1, True)]
    cache = create_filled_cache(2, [(build_pose_on_x_axis(x), is_input) for x, is_input in views])
    assert get_positions(cache, cache.occupied) == [0, 3.1]


def test_the_paper_unet_has_the_papers_size():
    with torch.device("meta"):
        unet = UNet(UNetConfig())
    sizes = {name: p.numel() for name, p in unet.named_parameters()}
    assert sum(n for name, n in sizes.items() if ".frame." not in name) == 865_910_724  # Stable Diffusion 2.1
    assert sum(sizes.values()) == pytest.approx(915e6, rel=0.01)
    assert sorted(32 >> n for _, n in unet.frame_layers) == [4] + [8] * 5 + [16] * 5


def test_new_frame_attention_changes_nothing(attention):
    layer = attention(32, 2)
    x = torch.randn(3, 32, 32)
    window = build_batched_window(sample_poses(3), sample_intrinsics(3), build_causal_mask(3))
    assert not layer(x, window, GRID)[0].any()

"""The fast layers compute the same values as the standard ones."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, create_tiny_unet, sample_intrinsics, sample_poses

from attention import Window, build_clip_window
from model import Conv, Upsample
from nanonvs import kernels
from nanonvs.device import move_to_device, prepare_for_inference

CPU = torch.device("cpu")


@pytest.mark.parametrize("m", [2, 4])
@pytest.mark.parametrize("shape", [(1, 8, 8), (7, 4, 4), (2, 13, 7), (1, 1, 1), (1, 6, 50), (3, 21, 9)])
def test_winograd_is_a_convolution_with_its_gradients(m, shape, monkeypatch):
    monkeypatch.setattr(kernels, "TILES_PER_CHUNK", 8)  # several images per chunk, several chunks per image
    inputs = [torch.randn(size, requires_grad=True) for size in ((shape[0], 5, *shape[1:]), (3, 5, 3, 3), (3,))]
    actual, expected = kernels.Winograd.apply(*inputs, m), F.conv2d(*(t.double() for t in inputs), padding=1)
    assert_close(actual, expected)
    dy = torch.randn_like(actual)
    for a, b in zip(torch.autograd.grad(actual, inputs, dy), torch.autograd.grad(expected, inputs, dy), strict=True):
        assert_close(a, b, 3e-4)


@pytest.mark.parametrize(
    ("layer", "side", "m"),
    [(Conv(64, 80), 16, 4), (Conv(80, 64), 8, 2), (Conv(64, 64), 4, 0), (Conv(64, 64, 2), 4, 0), (Upsample(64), 8, 4)],
)
@pytest.mark.parametrize("frozen", [False, True])
def test_fast_conv_selects_the_tile_size_and_matches_conv(layer, side, m, frozen, monkeypatch):
    tile_sizes = [0]
    winograd = kernels.winograd_conv2d
    x = torch.randn(1 if frozen else 3, layer.in_channels, side, side)
    monkeypatch.setattr(kernels, "winograd_conv2d", lambda *args: tile_sizes.append(args[-1]) or winograd(*args))
    fast = move_to_device(deepcopy(layer).requires_grad_(not frozen), CPU)
    assert_close(fast(x), layer(x), 2e-5)
    assert tile_sizes[-1] == m and fast.state_dict().keys() == layer.state_dict().keys()
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(fast(x).float(), layer(x), 0.03)


def test_memoized_tensors_follow_the_weights():
    old, new = (create_tiny_unet("paper", widths=(64, 64), channels=4) for _ in range(2))
    clip = build_clip_window(sample_poses(2), sample_intrinsics(2), torch.ones(2, 2).tril(-1).bool(), 1)
    window = Window(*(t[None] for t in clip))
    inputs = torch.randn(1, 2, 4, 16, 16), torch.tensor([[0, 500]]), window
    fast = prepare_for_inference(deepcopy(old), CPU, torch.float32)
    assert_close(fast(*inputs).prediction, old(*inputs).prediction)
    memoizing = {type(layer).__name__ for layer in fast.modules() if "memoized" in vars(layer)}
    assert memoizing == {"FastConv", "FastUpsample"}
    fast.load_state_dict(new.state_dict())
    assert_close(fast(*inputs).prediction, new(*inputs).prediction)


def test_a_network_created_in_inference_mode_runs_and_leaves_training_intact():
    for cached in (kernels.get_transform_matrices, kernels.build_tile_transform, kernels.build_output_transform):
        cached.cache_clear()
    x = torch.randn(3, 64, 16, 16)
    with torch.inference_mode():
        conv = prepare_for_inference(Conv(64, 64), CPU, torch.float32)
        assert_close(conv(x), F.conv2d(x, conv.weight, conv.bias, padding=1))
    conv = move_to_device(Conv(64, 64), CPU)
    conv(x).add_(1).sum().backward()
    assert conv.weight.grad.any()

"""The default network. It estimates a view's depth from coarse to fine, warps the inputs by it, and refines that.

    cost volume ─ UNet ─ depth head     twice, on a coarse grid of at most COARSE_GRID_SIDE tokens a side
    cost volume ─ UNet ─ depth head     on the image's own tokens
    warp and blend ─ UNet               on its pixels

The coarse stages see every image at about one resolution, so what they learn holds at any image size. Views interact
only in the cost volumes and the blend (sweep/attention.py). There is no autoencoder: a token is its own 4x4 pixels,
so an input's detail passes through unchanged.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attention import Window
from diffusion import TIMESTEPS
from nanonvs.models.layers import (
    PointwiseConv,
    ResidualBlock,
    SelfAttention,
    TimeEmbedding,
    UNetLevel,
    gaussian_blur,
    normalize_channels,
    resize_bilinear,
)
from nanonvs.models.planes import INITIAL_PLANE, DepthHead
from nanonvs.models.sweep.attention import (
    APPEARANCE_WIDTH,
    KEY_WIDTH,
    PATCH_SIZE,
    ContextViews,
    CostVolume,
    FeatureExtractor,
    WarpAndBlend,
    build_context_views,
    upsample_to_patches,
)
from nanonvs.models.views import ViewsConfig, ViewsNet, compute_ray_slopes

COARSE_GRID_SIDE = 32
DEPTH_CANDIDATES = ((31, 15.0, 1.0), (9, 3.5, 1.6), (7, 1.5, 1.6))  # each stage's count, radius and power
GENERATED_VIEW_DISCOUNT = 0.8  # subtracted from a generated view's weight


@dataclass(frozen=True)
class PatchesConfig:
    patch: int = PATCH_SIZE


class Patches(nn.Module):
    """A substitute for an autoencoder. Its latents are the pixels, folded into channels."""

    def __init__(self, config: PatchesConfig) -> None:
        super().__init__()
        self.config = config
        self.stride = config.patch
        self.channels = 3 * config.patch**2

    def encode(self, images: Tensor) -> Tensor:
        return F.pixel_unshuffle(images.float(), self.stride)

    def decode(self, z: Tensor) -> Tensor:
        return F.pixel_shuffle(z.float(), self.stride)


@dataclass(frozen=True)
class StereoConfig(ViewsConfig):
    channels: int = 3 * PATCH_SIZE**2
    widths: tuple[int, ...] = (48, 64, 96, 128)  # of the fine stage, and of the coarse stages' three levels
    encoding: str = "urope"
    window: int = 4
    fade: float = 0.5
    context_timestep: int = TIMESTEPS
    largest_side: int = 384


def get_coarse_grid(h: int, w: int) -> tuple[int, int]:
    factor = min(1, COARSE_GRID_SIDE / min(h, w))
    return round(factor * h), round(factor * w)


def compute_offset_scale(plane: Tensor, radius: float) -> Tensor:
    """A factor on the candidates' offsets, so that near a depth discontinuity they span both sides."""
    return 1 + 4 / radius * gaussian_blur((plane - gaussian_blur(plane, 1.5)).abs(), 1.5)


class SweepAttention(nn.Module):
    """All the layers that read other views. Checkpoints store these attribute names."""

    def __init__(self, fine: int, coarse: int, colours: int) -> None:
        super().__init__()
        self.coarse, self.fine = FeatureExtractor(colours, deep=True), FeatureExtractor(colours, deep=False)
        self.compares = nn.ModuleList(CostVolume(width) for width in (coarse, coarse, fine))
        self.read = WarpAndBlend(fine, colours)


def _create_unet_blocks(outer: int, width: int, *inner_blocks: nn.Module) -> list[nn.Module]:
    return [ResidualBlock(outer), UNetLevel(outer, width, list(inner_blocks), normed=True), ResidualBlock(outer)]


class StereoNet(ViewsNet):
    def __init__(self, config: StereoConfig) -> None:
        super().__init__()
        self.config = config
        self.colours = config.channels // PATCH_SIZE**2
        fine, w0, w1, w2 = config.widths
        self.time = TimeEmbedding()
        self.rays_in = PointwiseConv(2, w0, gain=0.5)
        self.frame = SweepAttention(fine, w0, self.colours)
        heads = zip((w0, w0, fine), DEPTH_CANDIDATES, strict=True)
        self.choose: Any = nn.ModuleList(DepthHead(width, *candidates) for width, candidates in heads)
        self.refine = PointwiseConv(w0, fine)  # from the coarse stages to the fine one
        stages = (
            _create_unet_blocks(w0, w1, *_create_unet_blocks(w1, w2, ResidualBlock(w2), SelfAttention(w2))),
            _create_unet_blocks(w0, w1, *_create_unet_blocks(w1, w2, ResidualBlock(w2), SelfAttention(w2))),
            _create_unet_blocks(fine, w0, ResidualBlock(w0)),
            _create_unet_blocks(w0, w0, ResidualBlock(w0)),
        )
        self.stages: Any = nn.ModuleList(map(nn.ModuleList, stages))
        # The input and output layers of `refine_image`.
        self.mend_in = PointwiseConv(fine + 2 * config.channels + self.colours + self.frame.read.uncertainty_width, w0)
        self.mend_out = PointwiseConv(w0, config.channels, gain=0.02, channels_first=True)
        self.gates = PointwiseConv(w0, 2, gain=0, channels_first=True)

    def compute_kv(self, z: Tensor, t: Tensor) -> list[Tensor]:
        pixels = F.pixel_shuffle(self.compute_alpha(t) * z, PATCH_SIZE)
        h, w = get_coarse_grid(*z.shape[2:])
        coarse_pixels = resize_bilinear(pixels, PATCH_SIZE * h, PATCH_SIZE * w)
        image = pixels.permute(0, 2, 3, 1) + 1  # channels last, so that a bicubic sample reads few cache lines
        return [*self.frame.coarse(coarse_pixels), *self.frame.fine(pixels), image]

    def get_cache_shapes(self, h: int, w: int) -> list[tuple[int, ...]]:
        coarse_h, coarse_w = get_coarse_grid(h, w)
        return [
            (APPEARANCE_WIDTH, coarse_h, coarse_w),
            (KEY_WIDTH, 2 * coarse_h, 2 * coarse_w),
            (KEY_WIDTH, coarse_h, coarse_w),
            (APPEARANCE_WIDTH, h, w),
            (KEY_WIDTH, 2 * h, 2 * w),
            (PATCH_SIZE * h, PATCH_SIZE * w, self.colours),
        ]

    def encode_context(self, cached: list[Tensor], generated: Tensor, window: Window) -> list[Tensor]:
        """Poses apply to the queries here, not to the keys. The last tensor is each view's weight."""
        return [*(t.float().contiguous() for t in cached), 1 - GENERATED_VIEW_DISCOUNT * generated.float()]

    def denoise(self, z: Tensor, t: Tensor, window: Window, context: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        coarse_appearance, coarse_keys, wide_keys, appearance, keys, images, view_weight = context
        views = build_context_views(window, view_weight * window.valid.flatten(0, 1))
        time = self.time(t)
        h, w = z.shape[2:]

        x = self.rays_in(compute_ray_slopes(window.K, *coarse_appearance.shape[3:]))
        initial = torch.full_like(x[:, :1], INITIAL_PLANE, dtype=torch.float32)
        x, first = self.run_sweep_stage(0, x, initial, wide_keys, coarse_appearance, views, time)
        x, second = self.run_sweep_stage(1, x, first, coarse_keys, coarse_appearance, views, time)
        x = resize_bilinear(self.refine(x), h, w).to(x.dtype, memory_format=torch.channels_last)
        x, third = self.run_sweep_stage(2, x, resize_bilinear(second, h, w), keys, appearance, views, time)

        patches, uncertainty, pixel_planes = self.frame.read(x, images.movedim(4, 2), views, third)
        clean = self.refine_image(x, patches, uncertainty, self.compute_alpha(t) * z, time)
        return clean, [first, second, third, F.pixel_shuffle(pixel_planes, PATCH_SIZE)]

    def run_sweep_stage(
        self, stage: int, x: Tensor, plane: Tensor, keys: Tensor, appearance: Tensor, views: ContextViews, time: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Match the `views` at candidates around `plane` [N, 1, h, w]. Returns the updated features and plane."""
        depth_head = self.choose[stage]
        offset_scale = compute_offset_scale(plane.detach(), depth_head.radius) if stage else 1  # at first it is flat
        candidates = depth_head.get_candidates(plane, offset_scale)
        update, scores = self.frame.compares[stage](keys, appearance, views, candidates)
        x, scores = depth_head.add_scores(x + update, scores)
        for block in self.stages[stage]:
            x = block(x, time)
        # Normalize x so that it does not dominate the next stage's matching scores.
        return depth_head(normalize_channels(x), scores, plane, offset_scale)

    def refine_image(self, x: Tensor, patches: Tensor, uncertainty: Tensor, z: Tensor, time: Tensor) -> Tensor:
        """Sharpen or soften `patches` [N, 3, P, h, w] and fill holes. z is α times the noisy latents."""
        colour = patches.mean(2)
        detail = (patches - upsample_to_patches(colour)).flatten(1, 2)
        x = self.mend_in(x, 4 * detail, z, colour, uncertainty)
        for block in self.stages[-1]:
            x = block(x, time)
        detail_gate, skip_gate = self.gates(normalize_channels(x)).float().split(1, 1)
        refined = patches.flatten(1, 2).add(self.mend_out(x), alpha=1 / 4)
        return refined.addcmul(detail_gate.tanh(), detail).addcmul(skip_gate, z)

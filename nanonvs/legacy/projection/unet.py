"""A small latent UNet with CaPE, which refines each token's depth by attending to context views at candidate depths.

    stem ─ cost ─ UNet ─ depth ─ cost ─ depth ─ cost ─ UNet ─ depth ─ blend ─ output ─ painter
      └─ cached features

`cost` (a cost volume) and `blend` are the paper's frame attention (attention.py). All other layers work per view.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attention import Window
from diffusion import TIMESTEPS
from nanonvs.legacy.projection.attention import ProjectionAttention, encode_context
from nanonvs.legacy.projection.painter import Painter
from nanonvs.models.layers import (
    PointwiseConv,
    ResidualBlock,
    SelfAttention,
    TimeEmbedding,
    UNetLevel,
    normalize_channels,
    upsample_bilinear,
)
from nanonvs.models.planes import INITIAL_PLANE, DepthHead
from nanonvs.models.views import ViewsConfig, ViewsNet, compute_ray_slopes

MIN_TIMESTEP_BEFORE_PAINTER = 500  # the stages before the painter get t clamped to at least this


def is_pure_noise(t: Tensor) -> bool:
    """Whether every t equals TIMESTEPS. False on accelerators and under compilation, where reading t would sync."""
    return t.is_cpu and not torch.compiler.is_compiling() and bool((t == TIMESTEPS).all())


@dataclass(frozen=True)
class SmallUNetConfig(ViewsConfig):
    widths: tuple[int, ...] = (96, 160, 192)  # at the latents' resolution, at half of it, and at a quarter
    blocks: int = 3  # residual blocks at the second UNet's lowest level
    self_attention: bool = True  # after each of those blocks
    painter: tuple[int, ...] = ()  # the widths of the last stage (painter.py), if there is one
    painter_guidance: float = 3.0  # see `Painter.predict_with_guidance`


class SmallUNet(ViewsNet):
    def __init__(self, config: SmallUNetConfig) -> None:
        super().__init__()
        self.config = c = config
        w0, w1, w2 = c.widths
        self.time = TimeEmbedding()
        self.conv_in = nn.Conv2d(c.channels + 1, w0, 3, padding=1)
        self.stem = ResidualBlock(w0)
        self.rays_in = PointwiseConv(2, w0, gain=0.5)
        self.frame = ProjectionAttention(c.widths)
        rows = zip((w1, w0, w0), self.frame.candidates, strict=True)
        self.choose: Any = nn.ModuleList(DepthHead(width, *row) for width, row in rows)
        self.down = nn.Conv2d(w0, w1, 2, stride=2)
        self.up = PointwiseConv(w1, 4 * w0)
        bottom: list[Any] = [
            layer_class(w2)
            for _ in range(c.blocks)
            for layer_class in (ResidualBlock, SelfAttention)[: 1 + c.self_attention]
        ]
        second_unet = UNetLevel(w0, w1, [ResidualBlock(w1), UNetLevel(w1, w2, bottom), ResidualBlock(w1)])
        self.stages: Any = nn.ModuleList(
            nn.ModuleList(blocks)
            for blocks in (
                [ResidualBlock(w1), UNetLevel(w1, w1, [ResidualBlock(w1)]), ResidualBlock(w1)],
                [ResidualBlock(w0)],
                [ResidualBlock(w0), second_unet, ResidualBlock(w0)],
                [ResidualBlock(w0), ResidualBlock(w0)],
            )
        )
        self.conv_out = nn.Conv2d(w0, c.channels, 3, padding=1)
        self.keep = PointwiseConv(w0, c.channels, gain=0)
        nn.init.normal_(self.conv_out.weight, std=0.03 * w0**-0.5)
        self.painter = Painter(c.channels, c.painter) if c.painter else None

    def embed(self, z: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """The pose-free stem. Returns the features of z [N, C, h, w] and the embedding of timesteps t [N]."""
        time = self.time(t)
        noise_level = (t.float() / TIMESTEPS)[:, None, None, None]
        x = torch.cat([self.compute_alpha(t) * z, noise_level.expand(-1, -1, *z.shape[2:])], 1)
        x = x.to(self.conv_in.weight.dtype, memory_format=torch.channels_last)
        return self.stem(self.conv_in(x), time), time

    def compute_kv(self, z: Tensor, t: Tensor) -> list[Tensor]:
        return self.frame.compute_kv(self.embed(z, t)[0])

    def get_cache_shapes(self, h: int, w: int) -> list[tuple[int, ...]]:
        return [(channels, cells * h, cells * w) for channels, cells in self.frame.cache_layout]

    def encode_context(self, cached: list[Tensor], generated: Tensor, window: Window) -> list[Tensor]:
        return [encode_context(features, generated, window) for features in cached]

    def denoise(self, z: Tensor, t: Tensor, window: Window, context: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        if not self.painter or is_pure_noise(t):
            return self.predict_from_context(z, t, window, context)[:2]
        # Clamp t before the painter, so that noise in z does not pass through and get sharpened.
        alpha = self.compute_alpha(t)
        clamped_t = t.clamp(min=MIN_TIMESTEP_BEFORE_PAINTER)
        clean, planes, visible = self.predict_from_context(
            self.compute_alpha(clamped_t) / alpha * z, clamped_t, window, context
        )
        guidance = 0 if torch.is_grad_enabled() else self.config.painter_guidance  # training would cancel it
        painted = self.painter.predict_with_guidance(
            guidance, z, t, alpha, clean, visible[:, :1], clean.mean((2, 3), keepdim=True)
        )
        skip_painter = (visible[:, 1:] > 0) | (t[:, None, None, None] == TIMESTEPS)  # visible in an input, or t = T
        return torch.where(skip_painter, clean, painted), planes

    def predict_from_context(
        self, z: Tensor, t: Tensor, window: Window, context: list[Tensor]
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """All stages but the painter. Returns clean latents, each stage's planes, and `AttendAndBlend`'s visibility."""
        x, time = self.embed(z, t)
        skip = x + self.rays_in(compute_ray_slopes(window.K, *z.shape[2:]))
        x = self.down(skip)
        planes = []
        plane = torch.full_like(x[:, :1], INITIAL_PLANE, dtype=torch.float32)
        for stage, depth_head in enumerate(self.choose):
            if stage == 1:
                x = skip + F.pixel_shuffle(self.up(x), 2)
                plane = upsample_bilinear(plane, 2)
            candidates = depth_head.get_candidates(plane)
            update, scores = self.frame.compares[stage](x, context[0], window, candidates)
            x, scores = depth_head.add_scores(x + update, scores)
            for block in self.stages[stage]:
                x = block(x, time)
            x, plane = depth_head(x, scores, plane)
            planes.append(plane)
        update, plane, visible = self.frame.reader(x, context[1], window, plane)
        x = x + update
        for block in self.stages[-1]:
            x = block(x, time)
        # α z is the best linear estimate of the clean latents.
        clean = self.conv_out(x).float() + self.keep(normalize_channels(x)) * self.compute_alpha(t) * z
        return clean, [*planes, plane], visible

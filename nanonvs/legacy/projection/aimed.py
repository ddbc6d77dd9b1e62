"""A small MetaView in which two extra heads of the parallel attention are initialized as a projection.

On a block of 4 projective channels, the xyz-RoPE's score is q · P_query P_key⁻¹ k. One block is set analytically:

    key     (K X, 1) / |X - c|    X is the source cell's unprojected point, and c is the target's camera centre
    query   S (K⁻ᵀ r, 0)          r is the target cell's unit ray
    score   S cos θ               θ is the angle between r and the direction from c to X

The RoPE maps (0, 0, 0, 1) from the target to the source, which gives c. The geometry tokens correct each cell's depth,
the target tokens gate the result, and all values are learned. The adapter's other heads are the paper's. The backbone
is a small MM-DiT that is trained without cameras and frozen while the adapter trains.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from attention import ParallelAttention
from camera import get_focal_lengths, get_pixel_centres
from cape import apply_blocks
from mmdit import Block, Condition, MMDiT, MMDiTConfig
from model import embed_timesteps
from nanonvs.legacy.projection.attention import attend_precisely, compute_sharpness
from nanonvs.models.layers import PointwiseConv, SubpixelConv, gaussian_blur, upsample_bilinear
from nanonvs.models.scratch_mmdit import MIN_TRAINING_SIGMA, ScratchBlock, ScratchMMDiTConfig, init_local_attention
from rope3d import XYZEncoding

CELLS_PER_TOKEN = 4  # along each side
VALUE_WIDTH = 12  # value channels per cell
PROJECTION_HEAD_COUNT = 2
BLUR_SIGMAS = (1.0, 3.0)  # in cells; blurred copies of the heads' output serve where the depth is uncertain


@dataclass(frozen=True)
class AimedConfig(ScratchMMDiTConfig):
    channels: int = 24
    width: int = 160
    heads: int = 5
    geometry_width: int = 384
    steps: int = 1


class ProjectionGeometry(NamedTuple):
    """The xyz-RoPE, and the projection heads' intrinsics and per-cell depth."""

    rope: XYZEncoding
    K: Tensor  # [B, 2, 3, 3] as in `Condition`
    depth: Tensor  # [B, 1, CELLS_PER_TOKEN h, CELLS_PER_TOKEN w] of the source


def unproject_points(K: Tensor, x: Tensor) -> Tensor:
    """K⁻¹ x, for K [B, 3, 3] and x [B or 1, L, 3]."""
    xy = (x[..., :2] - x[..., 2:] * K[:, None, :2, 2]) / get_focal_lengths(K)
    return torch.cat([xy, x[..., 2:].expand(len(K), -1, -1)], -1)


def attend_by_projection(projection: ProjectionGeometry, depth: Tensor, peak_width: float, values: Tensor) -> Tensor:
    """One projection head on cells [B, C, H, W]. Returns the attended `values` and 4 channels of key position."""
    H, W = depth.shape[2:]
    depth = depth.flatten(1)[..., None].float()
    with torch.autocast(depth.device.type, enabled=False):
        P, P_inverse, K = projection.rope.P, projection.rope.P_inverse, projection.K[:, 0]
        pixels = F.pad(get_pixel_centres(H, W, K) - 0.5, (0, 1), value=1.0)  # K is centred, so the image spans -½ to ½
        r = F.normalize(unproject_points(K, pixels[None]), dim=-1)
        k = F.pad(depth * pixels, (0, 1), value=1.0)
        k = apply_blocks(k, P[:, 0] @ P_inverse[:, 1])  # (P_queryᵀ q) · (P_key⁻¹ k) = q · (P_query P_key⁻¹ k)
        point = unproject_points(K, k[..., :3])
        distance = point.norm(dim=-1, keepdim=True).clamp(min=1e-2)
        xy = r[..., :2] / get_focal_lengths(K)
        q = torch.cat([xy, r[..., 2:] - (xy * K[:, None, :2, 2]).sum(-1, keepdim=True)], -1)
        # The block's last channel penalizes log distance, so that a near surface occludes a far one.
        q = F.pad(compute_sharpness(K, W)[:, None, None] / peak_width**2 * q, (0, 1), value=-4.0)
        k = torch.cat([k[..., :3] / distance, distance.log()], -1)
        v = torch.cat([values.flatten(2).mT.float(), point / distance, distance.log()], -1)
    attended, direction, log_distance = attend_precisely(q, k, v).split([values.shape[1], 3, 1], -1)
    offset = (direction - r)[..., :2] * get_focal_lengths(K) * W  # in cells; large in disocclusions
    key_position = ((offset.square().sum(-1, keepdim=True) + 1).log() / 3, offset.tanh(), log_distance - 1.2)
    return rearrange(torch.cat([attended, *key_position], -1), "b (h w) c -> b c h w", h=H)


class ProjectionAdapter(ParallelAttention):
    def __init__(self, width: int, heads: int, geometry: bool, has_projection_heads: bool) -> None:
        super().__init__(width, heads, geometry)
        self.has_projection_heads = has_projection_heads
        if has_projection_heads:
            self.values = SubpixelConv(width * (1 + geometry), VALUE_WIDTH, CELLS_PER_TOKEN)
            self.correction = PointwiseConv(width, PROJECTION_HEAD_COUNT, gain=0)
            self.hint = PointwiseConv(width, 4 * CELLS_PER_TOKEN**2)
            self.judge = nn.Sequential(
                nn.Conv2d(PROJECTION_HEAD_COUNT * (VALUE_WIDTH + 4) + 4, 48, 3, padding=1),
                nn.SiLU(),
                nn.Conv2d(48, PROJECTION_HEAD_COUNT + len(BLUR_SIGMAS) + VALUE_WIDTH, 3, padding=1),
            )
            # Zero-initialized, so that the untrained model equals the backbone.
            self.aimed_out = PointwiseConv(VALUE_WIDTH * CELLS_PER_TOKEN**2, width, gain=0)

    def forward(self, x: Tensor, g: Tensor | None, projection: Any) -> tuple[Tensor, list[Tensor]]:
        update, extras = super().forward(x, g, projection.rope)
        if not self.has_projection_heads:
            return update, extras
        tokens = x if g is None else torch.cat([x, g], 1)
        h, w = (n // CELLS_PER_TOKEN for n in projection.depth.shape[2:])
        target, *source = rearrange(tokens, "b (v h w) c -> v b c h w", h=h, w=w)
        values = self.values(*source)
        corrections = upsample_bilinear(0.05 * self.correction(source[-1]), CELLS_PER_TOKEN).clamp(-1, 1).split(1, 1)
        attended = torch.stack(
            [
                attend_by_projection(projection, projection.depth * c.exp(), 1 + 0.7 * i, values)
                for i, c in enumerate(corrections)
            ],
            1,
        )
        gate_input = torch.cat(
            [attended.flatten(1, 2).to(x.dtype), F.pixel_shuffle(self.hint(target), CELLS_PER_TOKEN)], 1
        )
        gates, residual = self.judge(gate_input.contiguous(memory_format=torch.channels_last)).tensor_split(
            [-VALUE_WIDTH], 1
        )
        attended = attended[:, :, :VALUE_WIDTH]
        attended = torch.cat(
            [attended, *(gaussian_blur(attended.mean(1, keepdim=True), sigma) for sigma in BLUR_SIGMAS)], 1
        )
        blend = (gates.softmax(1)[:, :, None] * attended).sum(1) + residual
        head_update = self.aimed_out(F.pixel_unshuffle(blend, CELLS_PER_TOKEN)).flatten(2).mT
        return update + F.pad(head_update, (0, 0, 0, update.shape[1] - h * w)), extras


class ProjectionBlock(ScratchBlock):
    def create_adapter(self, config: MMDiTConfig) -> ParallelAttention:
        adapter = ProjectionAdapter(config.width, config.heads, config.geometry_width > 0, self.attention_supervised)
        init_local_attention(adapter, slice(config.split[0], sum(config.split[:3])))
        return adapter


class AimedMMDiT(MMDiT):
    """Takes (1 - σ) z, a linear estimate of the clean latents, and predicts the clean latents, not the velocity."""

    def __init__(self, config: AimedConfig) -> None:
        super().__init__(config)
        self.hint_in = nn.Linear(4 * config.channels, config.width, bias=False)
        nn.init.normal_(self.img_in.bias, std=1.5)  # with a large bias, layer norm preserves the input's contrast

    def create_block(self, index: int) -> Block:
        return ProjectionBlock(self.config, index in (0, self.config.blocks - 1))

    def compute_position_encodings(self, condition: Condition) -> tuple[Tensor, Any]:
        angle, rope = super().compute_position_encodings(condition)
        cell_size = condition.depth.shape[2] // (CELLS_PER_TOKEN * condition.source.shape[2] // 2)  # in pixels
        centres = slice(cell_size // 2, None, cell_size)  # average pooling would mix depths across edges
        return angle, ProjectionGeometry(
            rope, condition.K, condition.depth[:, 1:, centres, centres].float().clamp(1e-2, 1000)
        )

    def denoise(self, z: Tensor, sigma: Tensor, condition: Condition, hint: Tensor | None = None) -> Tensor:
        """Predict the clean latents. `hint` is a corrupted copy of them, which the backbone is pretrained to restore.

        That prepares the backbone for the partial views that an adapter provides.
        """
        X, C, G = self.embed((1 - sigma)[:, None, None, None] * z, sigma, condition)
        if hint is not None:
            hint_tokens = self.hint_in(rearrange(hint, "b c (h y) (w x) -> b (h w) (c y x)", y=2, x=2))
            X = X + F.pad(hint_tokens, (0, 0, 0, hint_tokens.shape[1]))
        e = self.time_text_embed(embed_timesteps(1000 * sigma, 256).to(self.img_in.weight.dtype))
        angle, cameras = self.compute_position_encodings(condition)
        for block in self.transformer_blocks:
            X, C, G, _ = block(X, C, G, e, angle, cameras)
        return self.predict_output(X, e, z.shape[2] // 2)

    def forward(
        self, z: Tensor, sigma: Tensor, condition: Condition, hint: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        # The velocity is zero below MIN_TRAINING_SIGMA, where the prediction error would exceed the remaining noise.
        inverse_sigma = (sigma >= MIN_TRAINING_SIGMA) / sigma
        return (z - self.denoise(z, sigma, condition, hint)) * inverse_sigma[:, None, None, None], []

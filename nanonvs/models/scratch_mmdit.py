"""MetaView's MM-DiT, for training from scratch at a small size. The paper starts from Qwen-Image-Edit instead.

`ScratchMMDiT` is `mmdit.MMDiT` with other initial weights, rays as an input, and a loss on the adapter's attention.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attention import ParallelAttention
from camera import get_focal_lengths, get_pixel_centres, project_points, transform_points
from mmdit import Block, Condition, MMDiT, MMDiTConfig
from rope3d import XYZEncoding

ATTENTION_LOSS_WEIGHT = 0.2
MIN_TRAINING_SIGMA = 0.1  # of a network that predicts x


@dataclass(frozen=True)
class ScratchMMDiTConfig(MMDiTConfig):
    image_size: tuple[int, ...] = (128, 128)
    width: int = 128
    heads: int = 4
    blocks: int = 4
    text_width: int = 8
    rope_axes: tuple[int, ...] = (8, 12, 12)
    geometry_width: int = 192
    split: tuple[int, ...] = (12, 8, 8, 4)
    rope_base: float = 100  # with 8 channels per axis, 10000 would leave one useful frequency on so small a grid
    shift: float = 2.0  # geometry is learned at high noise, where the noisy target reveals little
    steps: int = 4
    guidance: float = 1.0  # there is no prompt
    prediction: str = "velocity"  # or "x": the blocks predict the clean latents, and need not carry the noise
    ray_input: bool = False  # add each token's ray to its embedding


def init_local_attention(layer: Any, channels: slice) -> None:
    """Make attention start local: queries and keys share a large constant vector in these RoPE channels."""
    for linear, norm in ((layer.to_q, layer.norm_q), (layer.to_k, layer.norm_k)):
        nn.init.constant_(linear.bias.view(-1, len(norm.weight))[:, channels], 1.5)
        nn.init.constant_(norm.weight, 2.5)


class SupervisedAttention(ParallelAttention):
    def forward(self, x: Tensor, g: Tensor | None, D: XYZEncoding) -> tuple[Tensor, list[Tensor]]:
        """Also returns the queries and keys of every second head, for `compute_attention_loss`."""
        q, k, v = self.project(x, g, D)
        return self.attend(q, k, v, D), [q[:, ::2], k[:, ::2]]


class ScratchBlock(Block):
    def __init__(self, config: MMDiTConfig, attention_supervised: bool) -> None:
        self.attention_supervised = attention_supervised
        super().__init__(config)
        init_local_attention(self.attn, slice(config.rope_axes[0], None))
        # The gates start at 1. The adapter's output passes through one, which is frozen while the adapter trains.
        for modulation in (self.img_mod, self.txt_mod):
            nn.init.constant_(modulation[1].get_parameter("bias").view(2, 3, -1)[:, 2], 1.0)

    def create_adapter(self, config: MMDiTConfig) -> ParallelAttention:
        adapter_class = SupervisedAttention if self.attention_supervised else ParallelAttention
        adapter = adapter_class(config.width, config.heads, config.geometry_width > 0)
        init_local_attention(adapter, slice(config.split[0], sum(config.split[:3])))
        return adapter


class ScratchMMDiT(MMDiT):
    config: ScratchMMDiTConfig

    def __init__(self, config: ScratchMMDiTConfig) -> None:
        super().__init__(config)
        self.ray_in = nn.Linear(5, config.width, bias=False) if config.ray_input else None
        if config.prediction == "x":  # a large constant keeps layer norms from discarding a patch's contrast
            nn.init.normal_(self.img_in.bias, std=1.0)

    def create_block(self, index: int) -> Block:
        return ScratchBlock(self.config, attention_supervised=index > 0)  # matching needs the first block's features

    def embed(self, z: Tensor, sigma: Tensor, condition: Condition) -> tuple[Tensor, Tensor, Tensor | None]:
        if self.config.prediction == "x":  # (1 - σ) z is close to the best linear estimate of x
            z = (1 - sigma)[:, None, None, None] * z
        X, C, G = super().embed(z, sigma, condition)
        if self.ray_in:
            pixels, rays = compute_token_rays(condition)
            features = torch.cat(
                [pixels.expand_as(rays[..., :2]), rays[..., :2], rays[..., :2].square().sum(-1, True)], -1
            )
            embedding = self.ray_in((3 * features).to(X.dtype))  # [B, 2, L, D]
            X = X + embedding.flatten(1, 2)
            G = None if G is None else G + embedding[:, 1]
        return X, C, G

    def forward(self, z: Tensor, sigma: Tensor, condition: Condition) -> tuple[Tensor, list[Tensor]]:
        prediction, extras = super().forward(z, sigma, condition)
        if self.config.prediction == "x":  # z = x + σ v. Below the trained range of σ, the step is damped
            prediction = (z - prediction) / sigma.clamp(min=MIN_TRAINING_SIGMA)[:, None, None, None]
        return prediction, extras

    def compute_extra_loss(self, extras: list[Tensor], condition: Condition) -> Tensor:
        coverage = compute_correspondence(condition)
        losses = [compute_attention_loss(q, k, coverage) for q, k in zip(extras[::2], extras[1::2], strict=True)]
        return ATTENTION_LOSS_WEIGHT * torch.stack(losses).mean()


def compute_token_rays(condition: Condition) -> tuple[Tensor, Tensor]:
    """The tokens' image coordinates [L, 2] in (-½, ½), and their rays [B, 2, L, 3] at depth 1 in each view's camera."""
    h, w = (n // 2 for n in condition.source.shape[2:])
    pixels = get_pixel_centres(h, w, condition.K) - 0.5
    return pixels, F.pad((pixels - condition.K[..., None, :2, 2]) / get_focal_lengths(condition.K), (0, 1), value=1.0)


def compute_correspondence(condition: Condition) -> Tensor:
    """[B, L, L]: the fraction of each target token that each source token covers, by the source's depth."""
    h, w = (n // 2 for n in condition.source.shape[2:])
    depth = F.avg_pool2d(condition.depth[:, 1:], condition.depth.shape[2] // h).flatten(1)[..., None]
    with torch.autocast(depth.device.type, enabled=False):
        pixels, rays = compute_token_rays(condition)
        points = transform_points(condition.w2c[:, 0], depth * rays[:, 1])
        projected = project_points(condition.K[:, 0], points, near=0.01)
    dx, dy = (pixels[:, None] - projected[:, None]).abs().unbind(-1)
    return (1 - w * dx).clamp(min=0) * (1 - h * dy).clamp(min=0)


def compute_attention_loss(q: Tensor, k: Tensor, coverage: Tensor) -> Tensor:
    """Cross-entropy between the target tokens' attention and `compute_correspondence`. q, k are [B, H, tokens, d].

    The xyz-RoPE lets attention follow the cameras, but a small adapter does not learn that from the flow loss alone.
    """
    L = coverage.shape[1]
    attention = (q[:, :, :L] @ k.mT * q.shape[-1] ** -0.5).float().softmax(-1)
    per_cell = attention[..., L:].unflatten(-1, (-1, L)).sum(-2)  # a source token and its geometry token both count
    expected = coverage / coverage.sum(-1, keepdim=True).clamp(min=1)
    return -(expected[:, None] * (per_cell + 1e-9).log()).sum(-1).mean()

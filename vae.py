"""The KL autoencoder between pixels and latents. At paper size it is Stable Diffusion's."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from model import Conv, ResBlock, Upsample, attend, create_group_norm

KL_WEIGHT = 1e-3
VARIANCE_SCALE = 1e-3  # of the encoder's variance, in training
MIN_LATENT_STD = 0.15  # of the noise added to scaled latents, in training


@dataclass(frozen=True)
class VAEConfig:
    channels: int = 4
    widths: tuple[int, ...] = (128, 256, 512, 512)  # one per level; each level halves the resolution
    blocks: int = 2
    patch: int = 1  # fold patches into channels first: full-resolution convolutions are slow on a CPU
    groups: int = 32  # 0 drops the norms and the attention. Every layer is then local, and any size works
    scale: float = 0.18215  # normalizes latents to about unit variance


class SpatialAttention(nn.Module):
    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(groups, width, 1e-6)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(rearrange(self.norm(x), "n c h w -> n (h w) c")).chunk(3, -1)
        return x + rearrange(self.out(attend(q, k, v, heads=1)), "n (h w) c -> n c h w", h=x.shape[2])


class Downsample(nn.Conv2d):
    def __init__(self, width: int) -> None:
        super().__init__(width, width, 3, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(F.pad(x, (0, 1, 0, 1)))


class Autoencoder(nn.Module):
    def __init__(self, config: VAEConfig) -> None:
        super().__init__()
        self.config = c = config
        self.channels = c.channels
        self.stride = c.patch * 2 ** (len(c.widths) - 1)  # pixels per latent, along each side
        patch_channels = 3 * c.patch**2
        middle_width = c.widths[-1]

        def create_res_block(c_in: int, c_out: int) -> nn.Module:
            return ResBlock(c_in, c_out, c.groups, eps=1e-6)

        def create_levels(widths: tuple[int, ...], block_count: int, resample: type[nn.Module]) -> list[nn.Module]:
            layers = []
            for i, width in enumerate(widths):
                layers += [create_res_block(widths[max(i - 1, 0)], width)]
                layers += [create_res_block(width, width) for _ in range(block_count - 1)]
                layers += [resample(width)] if i < len(widths) - 1 else []
            return layers

        def create_middle_blocks() -> list[nn.Module]:
            widths = middle_width, middle_width
            rest = [SpatialAttention(middle_width, c.groups), create_res_block(*widths)] if c.groups else []
            return [create_res_block(*widths), *rest]

        def create_output_layers(c_in: int, c_out: int) -> list[nn.Module]:
            return [*([create_group_norm(c.groups, c_in, 1e-6), nn.SiLU()] if c.groups else []), Conv(c_in, c_out)]

        self.encoder = nn.Sequential(
            Conv(patch_channels, c.widths[0]),
            *create_levels(c.widths, c.blocks, Downsample),
            *create_middle_blocks(),
            *create_output_layers(middle_width, 2 * c.channels),
            nn.Conv2d(2 * c.channels, 2 * c.channels, 1),
        )
        self.decoder = nn.Sequential(
            nn.Conv2d(c.channels, c.channels, 1),
            Conv(c.channels, middle_width),
            *create_middle_blocks(),
            *create_levels(c.widths[::-1], c.blocks + 1, Upsample),
            *create_output_layers(c.widths[0], patch_channels),
        )
        for layer in [*self.encoder, *self.decoder]:
            if isinstance(layer, nn.Conv2d):  # the default initialization shrinks the activations at each layer
                nn.init.orthogonal_(layer.weight)

    def compute_posterior(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Images [N, 3, H, W] in [-1, 1] to the mean and log variance [N, C, h, w] of q(z | x), before scaling."""
        x = F.pixel_unshuffle(images, self.config.patch).to(next(self.parameters()).dtype)
        mean, log_variance = self.encoder(x).float().chunk(2, 1)
        return mean, log_variance.clamp(-30, 20)

    def encode(self, images: Tensor) -> Tensor:
        return self.compute_posterior(images)[0] * self.config.scale

    def decode(self, z: Tensor) -> Tensor:
        x = self.decoder((z / self.config.scale).to(next(self.parameters()).dtype))
        return F.pixel_shuffle(x.float(), self.config.patch)

    def forward(self, images: Tensor, noise: Tensor) -> Tensor:
        """The training loss: the squared reconstruction error, plus a weighted KL(q(z | x) ‖ N(0, I))."""
        mean, log_variance = self.compute_posterior(images)
        # A minimum variance makes the decoder robust to a diffusion model's errors. It also makes the encoder give
        # the largest range to the most important image content, which the diffusion loss then weights most.
        variance = log_variance.exp() * VARIANCE_SCALE + (MIN_LATENT_STD / self.config.scale) ** 2
        error = self.decode((mean + variance.sqrt() * noise) * self.config.scale) - images
        kl = 0.5 * (mean.square() + variance - 1 - variance.log())
        return error.square().mean() + KL_WEIGHT * self.config.scale**2 * kl.mean()


def to_float(images: Tensor) -> Tensor:
    """uint8 to [-1, 1]."""
    return images.float() / 127.5 - 1


def to_uint8(images: Tensor) -> Tensor:
    return ((images + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)

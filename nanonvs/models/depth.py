"""A small monocular depth network, which replaces Depth Anything 3 in the small MetaView."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from camera import get_pixel_centres
from model import Conv, ResBlock


@dataclass(frozen=True)
class DepthConfig:
    channels: int = 16  # of the latents
    width: int = 64


DEPTH_CONFIGS = {"tiny": DepthConfig(width=32), "small": DepthConfig(width=128)}


class DepthNet(nn.Module):
    """Metric depth from one image's latents. Reading latents, not pixels, lets it train from the latent cache."""

    def __init__(self, config: DepthConfig) -> None:
        super().__init__()
        self.config, self.feature_width = config, 3 * config.width
        self.stem = nn.Conv2d(4 * config.channels + 2, config.width, 1)
        self.blocks = nn.ModuleList(ResBlock(config.width, config.width, groups=8) for _ in range(4))
        self.head = Conv(config.width, 4)
        nn.init.zeros_(self.head.weight)

    def forward(self, images: Tensor | None, latents: Tensor) -> tuple[Tensor, Tensor]:
        x = F.pixel_unshuffle(latents, 2)
        B, _, h, w = x.shape
        # A cell's image position distinguishes floor from ceiling, and reaches the adapter through the features.
        position = 16 * (get_pixel_centres(h, w, x) - 0.5).T.reshape(2, h, w).expand(B, -1, -1, -1)
        layers = [self.stem(torch.cat([x, position], 1).to(self.stem.weight.dtype))]
        for block in self.blocks:
            layers.append(block(layers[-1]))
        log_depth = F.pixel_shuffle(self.head(layers[-1]), 2)[:, 0].float()
        return torch.cat(layers[::2], 1).permute(0, 2, 3, 1), 3.5 * (0.3 * log_depth).exp()

"""The paper's UNet, for training from scratch at a small size. The paper fine-tunes Stable Diffusion instead.

`ScratchUNet` is `model.UNet` with another input layer and other initial weights. `UNet.forward` does the work.
"""

from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor, nn

from camera import compute_rays
from diffusion import TIMESTEPS, Schedule
from model import Conv, ForwardState, ResBlock, Transformer, UNet, UNetConfig
from nanonvs.models import ray_attention


@dataclass(frozen=True)
class ScratchConfig(UNetConfig):
    image_size: tuple[int, ...] = (128, 128)
    channels: int = 16
    widths: tuple[int, ...] = (128, 128)
    heads: tuple[int, ...] = (4, 4)
    blocks: int = 1
    groups: int = 0  # group norms discard the brightness and contrast that views must share
    transformer_levels: tuple[int, ...] = (0, 1)
    frame_levels: tuple[int, ...] = (0, 1)
    text: tuple[int, ...] = ()
    prediction: str = "v"  # or "x". Unlike ε, both determine x at α = 0
    betas: tuple[float, ...] = ()
    steps: int = 2
    fade: float = 0.5
    noise_scale: float = 2.0  # a larger one puts more timesteps at high noise

    def compute_alphas_cumprod(self, t: Tensor) -> Tensor:
        """α² at timesteps t, with α : σ = cos : noise_scale sin. α = 0 at t = T, so only the context informs a view."""
        angle = t * (torch.pi / 2 / TIMESTEPS)
        return angle.cos() ** 2 / (angle.cos() ** 2 + self.noise_scale**2 * angle.sin() ** 2)

    def create_schedule(self) -> Schedule:
        return ScratchSchedule(self)


class ScratchSchedule(Schedule):
    """The config's α², and the clean latents x as a third prediction type."""

    config: ScratchConfig
    input_timestep = 0  # these networks train on clean context frames

    def compute_alphas_cumprod(self) -> Tensor:
        return self.config.compute_alphas_cumprod(torch.arange(TIMESTEPS + 1, dtype=torch.float64))

    def compute_target(self, x: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        return x if self.prediction == "x" else super().compute_target(x, noise, t)

    def split_prediction(self, z: Tensor, prediction: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        if self.prediction != "x":
            return super().split_prediction(z, prediction, t)
        alpha, sigma = self.get_coefficients(t)
        return prediction, (z - alpha * prediction) / sigma


class ScratchUNet(UNet):
    """Its input also holds each token's ray direction, since CaPE ignores intrinsics."""

    config: ScratchConfig

    def __init__(self, config: ScratchConfig) -> None:
        super().__init__(config)
        width = config.widths[0]
        self.conv_in = Conv(config.channels + 2, width)
        # To predict x, the input must be scaled by a function of t, which an additive embedding cannot do.
        self.gain_in = nn.Linear(4 * width, width) if config.prediction == "x" else None
        self.has_rays = issubclass(config.attention, ray_attention.RayAttention)
        if self.has_rays:  # there is no pretrained output to preserve
            for block in self.modules():
                if isinstance(block, Transformer) and isinstance(block.frame, ray_attention.RayAttention):
                    ray_attention.init_pair_comparison(block, block.frame)
                elif isinstance(block, ResBlock) and isinstance(block.shortcut, nn.Conv2d):
                    nn.init.orthogonal_(block.shortcut.weight)

    @property
    def depth_cells(self) -> int:
        """The resolution of the depth maps that training takes, relative to the latents. 0 for none."""
        return 2 * self.has_rays

    def embed(self, z: Tensor, state: ForwardState) -> Tensor:
        if self.gain_in:  # α z is the best linear estimate of x. A small network is slow to learn to ignore noise
            z = self.config.compute_alphas_cumprod(state.t).sqrt()[..., None, None, None] * z
        h, w = z.shape[3:]
        directions = rearrange(compute_rays(state.cameras.K, h, w)[..., :2], "b f (h w) c -> b f c h w", h=h)
        x = super().embed(torch.cat([z, 4 * directions], 2), state)
        return x * (1 + self.gain_in(state.time))[:, :, None, None] if self.gain_in else x

    def allocate_cache(self, capacity: int, h: int, w: int) -> list[Tensor]:
        cache = super().allocate_cache(capacity, h, w)
        return [kv.float() for kv in cache] if self.has_rays else cache

    def set_true_depth(self, depth: Tensor) -> None:
        """Teacher forcing: the rendering layers use `depth` in place of their predictions, where it is above 0.

        Trained on predicted depth alone, they would learn to blur over its errors. `depth` is as below.
        """
        for layer, level in self.frame_layers:
            if not layer.is_matching:
                inverse_depth, _ = ray_attention.pool_inverse_depth(depth, self.depth_cells << level)
                layer.true_inverse_depth = inverse_depth.flatten(2).mT

    def compute_extra_loss(self, extras: list[Tensor], depth: Tensor) -> Tensor:
        """[B F], for `depth` [B F, H, W] in units of scene depth, with 0 where it is unknown."""
        return ray_attention.compute_inverse_depth_loss(extras, depth)

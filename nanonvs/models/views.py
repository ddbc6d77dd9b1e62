"""The base of the sweep and projection networks: their noise schedule, and gathering each view's context.

The paper's UNet takes keys and values from each layer's own input. Here they all come from the first layers, so caching
a view costs a tenth of a denoising step, and training runs the other layers only on target views.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from attention import Window
from camera import compute_rays
from diffusion import TIMESTEPS, Schedule
from model import UNetOutput
from nanonvs.models.scratch import ScratchSchedule


@dataclass(frozen=True)
class ViewsConfig:
    image_size: tuple[int, ...] = (128, 128)  # width and height by default
    channels: int = 24  # of the latents
    encoding: str = "cape"
    causal: bool = True
    steps: int = 1  # the default number of DDIM steps
    window: int = 3  # the default number of context views
    fade: float = 0.0  # see `attention.compute_fade_weights`; 0 for heads that select a single view
    context_timestep: int = 15  # the timestep at which a generated view enters the cache
    largest_side: int = 0  # the largest shorter side that the weights support; 0 if only `image_size`

    prediction = "x"  # the clean latents. Unlike ε, they are informative at α = 0
    stride = 2  # the latents' sides are multiples of this

    def compute_alphas_cumprod(self, t: Tensor) -> Tensor:
        """α² at timesteps t, with α : σ = cos : 4 sin.

        α is 0 at t = TIMESTEPS, where a view depends on its context alone. The 4 shifts steps to high noise,
        where the content of unobserved regions is determined.
        """
        angle = t * (torch.pi / 2 / TIMESTEPS)
        return angle.cos() ** 2 / (angle.cos() ** 2 + 16 * angle.sin() ** 2)

    def create_schedule(self) -> Schedule:
        return ScratchSchedule(self)  # type: ignore[arg-type]


def compute_ray_slopes(K: Tensor, h: int, w: int) -> Tensor:
    """Twice the x and y of each token's ray at depth 1, for normalized intrinsics [B, F, 3, 3]: [B F, 2, h, w]."""
    return rearrange(2 * compute_rays(K, h, w)[..., :2], "b f (h w) c -> (b f) c h w", h=h)


class ViewsNet(nn.Module, ABC):
    """Its four abstract methods take N = B F views along one axis: z [N, C, h, w] at timesteps t [N]."""

    config: Any

    @abstractmethod
    def compute_kv(self, z: Tensor, t: Tensor) -> list[Tensor]:
        """Each view's keys and values, which hold no pose."""

    @abstractmethod
    def get_cache_shapes(self, h: int, w: int) -> list[tuple[int, ...]]:
        """The shapes of `compute_kv`'s tensors for one view of h x w tokens."""

    @abstractmethod
    def encode_context(self, cached: list[Tensor], generated: Tensor, window: Window) -> list[Tensor]:
        """Apply the window's cameras to `cached` keys and values [N, W, ...]. `generated` [N, W] is 0 for inputs."""

    @abstractmethod
    def denoise(self, z: Tensor, t: Tensor, window: Window, context: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The clean latents, and the successive depth estimates."""

    def forward(
        self, z: Tensor, t: Tensor, window: Window, context: list[Tensor] | None = None, predict: bool = True
    ) -> UNetOutput:
        """As `UNet.forward`. The prediction is the clean latents, and the extras are the depth estimates.

        A window with fewer rows than F belongs to the last views. The others are only context, and get no prediction.
        """
        t = t.expand(z.shape[:2])
        target_count = window.K.shape[1]
        dtype = next(self.parameters()).dtype
        peers = window.select_slots(slice(context[0].shape[2] if context else 0, None))
        kv = []
        if peers.views.shape[2] or not predict:
            parts = *self.compute_kv(z.flatten(0, 1), t.flatten()), t.flatten() > 0  # > 0: a generated view
            kv = [part.to(dtype).unflatten(0, t.shape) for part in parts]
        if not predict:
            return UNetOutput(z, kv, [])
        if peers.views.shape[2]:  # kv[b, views] as a product, whose gradient is fast and deterministic
            one_hot = (peers.views[..., None] == torch.arange(t.shape[1], device=t.device)).to(dtype)
            gathered = [torch.einsum("bfwg,bg...->bfw...", one_hot, part) for part in kv]
            encoded = self._encode_gathered(gathered, peers)
            context = [torch.cat(pair, 2) for pair in zip(context, encoded, strict=True)] if context else encoded
        z, t = (part[:, -target_count:].flatten(0, 1) for part in (z, t))
        clean, depth_estimates = self.denoise(z, t, window, [part.flatten(0, 1) for part in context or ()])
        clean = clean.contiguous()  # as z is, so that one graph serves all steps
        return UNetOutput(clean.unflatten(0, (-1, target_count)), kv, depth_estimates)

    def compute_alpha(self, t: Tensor) -> Tensor:
        return self.config.compute_alphas_cumprod(t).sqrt()[:, None, None, None]

    def _encode_gathered(self, gathered: list[Tensor], window: Window) -> list[Tensor]:
        *features, generated = (part.flatten(0, 1) for part in gathered)
        return [part.unflatten(0, window.K.shape[:2]) for part in self.encode_context(features, generated, window)]

    def allocate_cache(self, capacity: int, h: int, w: int) -> list[Tensor]:
        return [next(self.parameters()).new_zeros(capacity, *shape) for shape in (*self.get_cache_shapes(h, w), ())]

    def read_cache(self, cache: list[Tensor], window: Window, h: int, w: int) -> list[Tensor]:
        gathered = [part.index_select(0, window.views.flatten()).unflatten(0, window.views.shape) for part in cache]
        return self._encode_gathered(gathered, window)

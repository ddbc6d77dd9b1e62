"""The noise levels of the small networks' training examples.

The papers draw them uniformly. From scratch, too few examples would then have a clean view to learn geometry from,
and too few would be at the highest noise level, where only the cameras tell what the target shows.
Each function maps uniform numbers in [0, 1), which its caller draws on the host or on the device.
"""

from typing import Any

import torch
from torch import Tensor

from diffusion import TIMESTEPS
from nanonvs.models.scratch_mmdit import MIN_TRAINING_SIGMA

INPUT_COUNT_CDF = (0.03, 0.2, 0.8, 0.92)  # the probability that a clip has at most 0, 1, 2, 3 input frames
GENERATED_COUNT_CDF = (0.5, 0.87)  # the same for frames that stand for generated views
MAX_CONTEXT_FRAMES = 4


def to_target_timestep(u: Any) -> Any:
    """A target's timestep below T, skewed towards high noise."""
    return 50 + u**0.7 * (TIMESTEPS - 50)


def to_generated_timestep(u: Any) -> Any:
    """The timestep of a context view that stands for a generated one."""
    return 1 + 120 * u**2


def to_target_sigma(pure_noise_draw: Tensor, u: Tensor) -> Tensor:
    """MetaView's σ."""
    return torch.where(pure_noise_draw < 0.55, 1, MIN_TRAINING_SIGMA + (1 - MIN_TRAINING_SIGMA) * u**0.5)


def to_streaming_timesteps(u: Tensor) -> tuple[Tensor, Tensor]:
    """u [3, ..., F] to each frame's timestep [..., F], and whether that frame is in the loss.

    A clip is ordered as a stream is: clean inputs, then frames that stand for generated views, then the targets.
    """
    level, count_draw, pure_noise_draw = u
    frame = torch.arange(u.shape[-1], device=u.device)
    input_count = sum(count_draw[..., :1] > p for p in INPUT_COUNT_CDF)
    context_count = input_count + sum(count_draw[..., -1:] > p for p in GENERATED_COUNT_CDF)
    is_target = (frame >= context_count) | (frame >= min(MAX_CONTEXT_FRAMES, len(frame) - 1))
    # A less noisy target reveals the scene to later ones. So in many clips, every target is pure noise.
    is_pure_noise = (pure_noise_draw[..., :1] < 0.45) | (pure_noise_draw < 0.15)
    target_t = torch.where(is_pure_noise, TIMESTEPS, to_target_timestep(level))
    context_t = torch.where(frame < input_count, 0, to_generated_timestep(level))
    return torch.where(is_target, target_t, context_t).long(), is_target


def to_clean_context_timesteps(u: Tensor) -> tuple[Tensor, Tensor]:
    """As `to_streaming_timesteps`, but each frame is context with a probability that falls with its index."""
    level, context_draw, input_draw = u
    frame = torch.arange(u.shape[-1], device=u.device)
    is_context = (context_draw < 0.95 * 0.75**frame**1.5) & (frame < len(frame) - 1)
    target_t = (1.15 * level.sqrt() * TIMESTEPS + 1).clamp(max=TIMESTEPS)
    context_t = torch.where(input_draw < 0.7, 0, 0.3 * level * TIMESTEPS)
    return torch.where(is_context, context_t, target_t).long(), ~is_context


def keep_lowest_timesteps(mask: Tensor, t: Tensor, size: int) -> Tensor:
    """An attention mask [..., F, F] with at most `size` frames in each row: those of lowest timestep t [..., F]."""
    rank = torch.where(mask, t[..., None, :], TIMESTEPS + 1).argsort(dim=-1, stable=True).argsort(dim=-1)
    return mask & (rank < size)

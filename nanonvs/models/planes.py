"""Depth as a fractional index into the planes of a plane sweep, from infinity (0) to near the camera (31).

A token's plane is an estimate that selects where to sample other views. Inference needs no depth map.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanonvs.models.layers import PointwiseConv, cache_on_cpu, gaussian_blur, normalize_channels, resize_area

PLANE_COUNT = 32
INITIAL_PLANE = PLANE_COUNT / 2 - 1  # the estimate before any matching
PLANE_RANGE = -0.5, PLANE_COUNT + 2  # of the planes at which views are sampled
TYPICAL_PLANE = 14  # about the scene's depth
PLANE_SPREAD = 4  # most surfaces lie within this many planes of TYPICAL_PLANE
LOG_DEPTH_STEP = 2.2 / PLANE_COUNT  # of log(1 + 2 / depth) between planes
BLUR_SIGMAS = (0.7, 2.0)  # in tokens. The matching scores of a single token are too noisy


def plane_to_inverse_depth(plane: Tensor) -> Tensor:
    """In units of the scene's depth: 0 to 4. Far planes are densest, since most surfaces are far."""
    return 0.5 * torch.expm1((plane + 0.5) * LOG_DEPTH_STEP)


def depth_to_plane(depth: Tensor) -> Tensor:
    """The inverse of `plane_to_inverse_depth`, for a depth in units of the scene's."""
    return (torch.log1p(2 / depth) / LOG_DEPTH_STEP - 0.5).clamp(0, PLANE_COUNT - 1)


@cache_on_cpu
def _build_offsets(device: torch.device, count: int, radius: float, power: float) -> tuple[Tensor, Tensor]:
    """The candidates' offsets in planes, and a Gaussian log prior over them: [count, 1, 1] each."""
    steps = torch.linspace(-1, 1, count, device=device)[:, None, None]
    offsets = radius * steps.sign() * steps.abs() ** power
    return offsets, -3 * (offsets / radius).square()


class DepthHead(nn.Module):
    """Updates each token's plane by a soft argmax over the matching scores of candidates around it."""

    def __init__(self, width: int, count: int, radius: float, power: float) -> None:
        """`count` candidates, up to `radius` planes either way. A `power` above 1 concentrates them at the centre."""
        super().__init__()
        self.count, self.radius, self.power = count, radius, power
        self.scores_in = PointwiseConv(count + 3 * len(BLUR_SIGMAS), width)
        self.output_sizes = [count, len(BLUR_SIGMAS), 1]
        self.opinion = PointwiseConv(width, sum(self.output_sizes), gain=0, channels_first=True)  # the logits head
        self.choice_in = PointwiseConv(2, width)  # embeds the updated plane

    def get_offsets(self, like: Tensor) -> Tensor:
        return _build_offsets(like.device, self.count, self.radius, self.power)[0]

    def get_candidates(self, plane: Tensor, offset_scale: Tensor | float = 1) -> Tensor:
        """The candidate planes [N, D, h, w] around an estimate [N, 1, h, w]."""
        return (plane.detach() + offset_scale * self.get_offsets(plane)).clamp(*PLANE_RANGE)

    def _compute_distribution(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Logits [N, any, D, h, w] to probabilities, and the offsets' mean and mean absolute deviation."""
        offsets, log_prior = _build_offsets(logits.device, self.count, self.radius, self.power)
        probability = (logits + log_prior).softmax(2)
        mean = (probability * offsets).sum(2)
        return probability, mean, (probability * (offsets - mean[:, :, None]).abs()).sum(2)

    def add_scores(self, x: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Add the candidates' scores [N, D, h, w] to features [N, C, h, w]. Also returns them blurred, for `forward`.

        Convolutions smooth and complete a depth more easily than its scores, so the features get both.
        """
        blurred = torch.stack([gaussian_blur(scores, sigma) * sigma**0.5 for sigma in BLUR_SIGMAS], 1)
        probability, mean, deviation = self._compute_distribution(4 * blurred.detach())
        mean_score = (probability * blurred).sum(2)
        return x + self.scores_in(scores, 3 / self.radius * mean, 5 / self.radius * deviation, mean_score), blurred

    def forward(
        self, x: Tensor, blurred_scores: Tensor, plane: Tensor, offset_scale: Tensor | float = 1
    ) -> tuple[Tensor, Tensor]:
        """The features with the updated plane embedded, and that plane [N, 1, h, w]."""
        logits, gains, shift = self.opinion(normalize_channels(x)).float().split(self.output_sizes, 1)
        logits = logits + (2 * F.softplus(gains)[:, :, None] * blurred_scores).sum(1)
        _, mean, deviation = self._compute_distribution(logits[:, None])
        plane = plane + offset_scale * (mean + self.radius**0.5 / 2 * shift)
        standardized = (plane.detach() - TYPICAL_PLANE) / PLANE_SPREAD
        return x + self.choice_in(standardized, 3 / self.radius * deviation.detach()), plane


def compute_depth_loss(estimates: list[Tensor], depth: Tensor, weight: Tensor | float = 1) -> Tensor:
    """[N]: the robust error of planes [N, 1, any, any] against the true `depth` [N, H, W], where that is above 0.

    The image loss alone improves depth only once it is nearly correct. `weight` [N, H, W] weights each pixel.
    """
    target = depth_to_plane(depth.clamp(min=1e-3))
    errors = torch.stack([resize_area(plane[:, 0], depth.shape[1], depth.shape[2]) - target for plane in estimates])
    return ((depth > 0).float() * weight * (2 * errors.abs()).log1p()).mean((0, 2, 3))

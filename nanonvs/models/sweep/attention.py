"""Sweep attention, which is in neither paper: a token samples other views where its ray crosses a depth plane.

A lookup replaces the softmax over all tokens of frame attention. It is far cheaper, so it can cover more
depths, every view of the window, and every pixel. Keys are learned, and values are the pixels. Neither holds a pose.

Shapes: N = B F views in this pass, W window slots, D candidate depths, h x w tokens of P = PATCH_SIZE² pixels each.
Images are laid out as patches, [..., P, h, w], so that a token's mean is a reduction over one axis.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attention import Window
from camera import get_pixel_centres
from nanonvs.models.layers import PointwiseConv, cache_on_cpu, normalize_channels
from nanonvs.models.planes import PLANE_RANGE
from nanonvs.models.sweep.lookup import apply_projection, compute_distance_outside, compute_projection, sample_features

KEY_WIDTH = 8
APPEARANCE_WIDTH = 8
PATCH_SIZE = 4


class FeatureExtractor(nn.Module):
    """Images [N, 3, H, W] to appearance features at a quarter of their resolution, and keys at half.

    If `deep`, it also returns keys at a quarter, which are smooth enough for widely spaced planes.
    """

    def __init__(self, colours: int, deep: bool) -> None:
        super().__init__()
        width = 32 if deep else 16
        self.edges = nn.Conv2d(colours, width, 6, stride=2, padding=2)
        self.keys = nn.Conv2d(width, KEY_WIDTH, 3, padding=1)
        self.tokens = nn.Conv2d(width, 48 if deep else APPEARANCE_WIDTH, 2, stride=2)
        self.wide = nn.Conv2d(48, APPEARANCE_WIDTH + KEY_WIDTH, 3, padding=1) if deep else None

    def forward(self, pixels: Tensor) -> list[Tensor]:
        pixels = pixels.to(self.edges.weight.dtype, memory_format=torch.channels_last)
        edges = F.leaky_relu(self.edges(4 * pixels), 0.5)
        keys = [self.keys(edges)]
        appearance = self.tokens(edges)
        if self.wide:
            appearance, wide_keys = self.wide(F.leaky_relu(2 * appearance, 0.5)).split([APPEARANCE_WIDTH, KEY_WIDTH], 1)
            keys.append(wide_keys)
        keys = [k.contiguous() for k in keys]
        return [appearance, *(k * (k.square().sum(1, keepdim=True) + 0.02).rsqrt().to(k.dtype) for k in keys)]


class ContextViews(NamedTuple):
    """What all stages need of a window's cameras. All but the first two are [N, W, 1, 1, 1]."""

    projection: Tensor  # [N, W, 3, 4], see `compute_projection`
    position: Tensor  # [N, W, 3, 1, 1] in the view's frame
    squared_distance: Tensor
    weight: Tensor  # 1 for an input image, less for a generated or fading view
    valid: Tensor  # False for an empty slot
    prior: Tensor  # a logit that favours near views of large weight, and masks empty slots


def build_context_views(window: Window, view_weight: Tensor) -> ContextViews:
    """`view_weight` is [N, W], and 0 for an empty slot."""
    position = window.pose.flatten(0, 1)[..., :3, 3, None, None]
    squared_distance = position.square().sum(2, keepdim=True)
    weight = view_weight[..., None, None, None]
    valid = weight > 0
    prior = torch.where(valid, 2 * (weight + 1e-6).log() - (squared_distance + 1e-4).log() / 2, -1e4)
    return ContextViews(compute_projection(window), position, squared_distance, weight, valid, prior)


def compute_outside_penalty(outside: Tensor) -> Tensor:
    """What a view's logit loses where the point projects a distance `outside` its image."""
    return (150 * outside).clamp_(max=6).add_(outside, alpha=4)


def compute_weighted_sum(weights: Sequence[Tensor], parts: Iterable[Tensor]) -> Tensor:
    """Σ w_i x_i. On a CPU, a loop is faster than a product and a reduction: each part stays in the cache."""
    pairs = zip(weights, parts, strict=True)
    total = torch.mul(*next(pairs))
    for w, x in pairs:
        total.addcmul_(w, x)
    return total


def compute_matching_scores(keys: Tensor, outside: Tensor, views: ContextViews) -> tuple[Tensor, Tensor]:
    """How well sampled `keys` [N, W, C, D, h, w] agree, and the confidence that two views see them: [N, D, h, w] each.

    The score is -log of the mean of ‖k_i - k_j‖² over pairs of views, weighted by w_i w_j. Near views weigh most,
    since a point is less often occluded in them. `views.weight` is squared because even a second view of small weight
    determines a depth, which would otherwise jump as that view fades in.
    """
    visibility = views.weight.square() * torch.rsub(outside[:, :, 0], 1, alpha=20).clamp_(min=0)
    weights = visibility / (1 + 400 * views.squared_distance)
    # Welford's online algorithm. Σ w_i w_j ‖k_i - k_j‖² over pairs is Σ w_i times the scatter Σ w_i ‖k_i - mean‖².
    (mean, total, visible), *others = zip(keys.unbind(1), weights.unbind(1), visibility.unbind(1), strict=True)
    scatter = 0 * mean[:, 0]  # so that the keys have a gradient even in a window of one
    pair_weight = visible_pairs = torch.zeros_like(total)
    for count, (k, w, v) in enumerate(others, 1):
        difference = k - mean
        fraction = w / (total + w + 1e-9)
        if count < len(others):
            mean = mean.addcmul(fraction[:, None], difference)
        scatter = scatter.addcmul(total * fraction, difference.square().sum(1))
        pair_weight, total = pair_weight.addcmul(total, w), total + w
        visible_pairs, visible = visible_pairs.addcmul(visible, v), visible + v
    return -(total / (pair_weight + 1e-10) * scatter + 0.1).log(), visible_pairs / (visible_pairs + 0.05)


class CostVolume(nn.Module):
    """Scores each candidate depth, and embeds the context views' appearance at the middle one."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.out = PointwiseConv(2 * APPEARANCE_WIDTH + 7, width)

    def forward(
        self, keys: Tensor, appearance: Tensor, views: ContextViews, candidates: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The features' update [N, width, h, w], and the centred scores of `candidates` [N, D, h, w]."""
        coordinates = apply_projection(views.projection, candidates)
        outside = compute_distance_outside(coordinates)
        score, confidence = compute_matching_scores(sample_features(keys, coordinates), outside, views)
        total_confidence = confidence.sum(1, keepdim=True)
        mean_score = (confidence * score).sum(1, keepdim=True) / (total_confidence + 1e-3)

        middle = candidates.shape[1] // 2
        samples = sample_features(appearance, coordinates.narrow(3, middle, 1))[:, :, :, 0]
        outside = outside[:, :, :, middle]
        logits = 2 * (views.prior - compute_outside_penalty(outside))
        weights = logits.softmax(1) * views.valid
        blended = (weights * samples).sum(1, keepdim=True)
        uncertainty = [2 * (samples - blended).abs(), (20 * outside).tanh(), outside, logits.clamp(min=-16) / 8]
        update = self.out(
            blended[:, 0],
            (weights * torch.cat(uncertainty, 2)).sum(1),
            mean_score,
            (candidates[:, -1:] - candidates[:, :1] + 1).log() - 1.5,
            confidence.narrow(1, middle, 1),
            total_confidence / candidates.shape[1],
        )
        return update, confidence * (score - mean_score)  # 0 where fewer than two views see the point


@cache_on_cpu
def _build_upsampling_weights(device: torch.device) -> tuple[Tensor, Tensor]:
    """From 3x3 neighbouring tokens to a token's pixels, [9, P] each: bilinear weights, and a Gaussian log prior."""
    like = torch.empty(0, device=device)
    offsets = 3 * get_pixel_centres(3, 3, like)[:, None] - 1 - get_pixel_centres(PATCH_SIZE, PATCH_SIZE, like)
    x, y = (1 - offsets.abs()).clamp(min=0).unbind(2)
    return x * y, -2.5 * offsets.square().sum(2)


def _stack_neighbours(x: Tensor) -> Tensor:
    """[..., h, w] to each token's 3x3 neighbourhood [..., 9, h, w], with replicated borders."""
    h, w = x.shape[-2:]
    x = torch.cat([x[..., :1, :], x, x[..., -1:, :]], -2)
    x = torch.cat([x[..., :1], x, x[..., -1:]], -1)
    return torch.stack([x[..., i : i + h, j : j + w] for i in range(3) for j in range(3)], -3)


def upsample_to_patches(x: Tensor) -> Tensor:
    """Bilinear upsampling from tokens [..., h, w] to their pixels [..., P, h, w], in float32."""
    weights = _build_upsampling_weights(x.device)[0]
    with torch.autocast(x.device.type, enabled=False):
        return (weights.T @ _stack_neighbours(x).flatten(-2)).unflatten(-1, x.shape[-2:])


def upsample_convex(x: Tensor, logits: Tensor) -> Tensor:
    """Tokens [N, 1, h, w] to pixels [N, P, h, w], by learned `logits` [N, 9 P, h, w] that keep edges (as in RAFT)."""
    log_prior = _build_upsampling_weights(x.device)[1]
    # A softmax that is normalized after the sum.
    logits = logits.unflatten(1, (9, -1)) + log_prior[..., None, None]
    weights = logits.sub_(logits.detach().amax(1, keepdim=True)).exp_().unbind(1)
    return compute_weighted_sum(weights, _stack_neighbours(x).unbind(2)) / sum(weights)


def estimate_exposure_gains(colours: Tensor, visibility: Tensor, weights: Tensor) -> Tensor:
    """Gains [N, W, 3, 1, 1] that bring each view's non-negative `colours` [N, W, 3, h, w] to their mean by `weights`.

    They hide the seam at an image's border. Only tokens count that two views see, by `visibility` [N, W, 1, h, w].
    """
    mean = (weights * colours).sum(1, keepdim=True)
    similarity = 1 / (1 + 10 * (colours - mean).square().sum(2, keepdim=True))  # low at occlusions and mismatches
    overlap = visibility * (visibility.sum(1, keepdim=True) - visibility).clamp(max=1) * similarity
    expected, actual = ((overlap * part).mean((3, 4), keepdim=True) + 0.003 for part in (mean, colours))
    return (expected / actual).clamp(0.5, 2)


def _build_view_keys(colours: Tensor, weights: Tensor, coordinates: Tensor, views: ContextViews) -> Tensor:
    """Occlusion cues [N, W, 10, h, w]: a view's colour against the mean by `weights`, its border, and its camera."""
    residual = colours - (colours * weights).sum(1, keepdim=True) / (weights.sum(1, keepdim=True) + 1e-6)
    log_error = (residual.square().mean(2, keepdim=True) + 0.002).log()
    border = (10 * coordinates.detach().abs().amax(2, keepdim=True) - 8).clamp(0, 2)
    camera = torch.cat([4 * views.position, views.prior.clamp(min=-8), views.weight], 2)
    return torch.cat([4 * residual, log_error, border, camera.expand(-1, -1, -1, *colours.shape[3:])], 2)


class WarpAndBlend(nn.Module):
    """Warps the context images by each pixel's depth, and blends them by attention over the window."""

    def __init__(self, width: int, colours: int) -> None:
        super().__init__()
        self.uncertainty_width = colours + 2
        self.output_sizes = [colours + 7, 9 * PATCH_SIZE**2]  # the query, and the logits of `upsample_convex`
        self.query = PointwiseConv(width, sum(self.output_sizes), gain=0, channels_first=True)

    def forward(self, x: Tensor, images: Tensor, views: ContextViews, plane: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From features [N, C, h, w], `images` [N, W, 3, any, any] in [0, 2], and the tokens' `plane` [N, 1, h, w].

        Returns patches [N, 3, P, h, w] in [-1, 1], the tokens' uncertainty features, and planes [N, P, h, w].
        """
        q, upsampling_logits = self.query(normalize_channels(x)).float().split(self.output_sizes, 1)
        plane = upsample_convex(plane, upsampling_logits)
        coordinates = apply_projection(views.projection, plane.clamp(*PLANE_RANGE), PATCH_SIZE)
        penalty = compute_outside_penalty(compute_distance_outside(coordinates))
        warped = sample_features(images, coordinates, "bicubic")

        colours, token_penalty = warped.mean(3), penalty.mean(3)
        prior_weights = (views.prior - token_penalty).softmax(1) * views.valid
        visibility = views.weight * (1 - token_penalty).clamp(min=0)
        gain = estimate_exposure_gains(colours.detach().clamp(min=0), visibility, prior_weights)

        centres = coordinates[:, :, :, PATCH_SIZE + 1]  # of pixel (1, 1) of each patch
        k = _build_view_keys(gain * colours, visibility + prior_weights / 2, centres, views)
        logits = (q[:, None] * k).sum(2, keepdim=True) / 2 + views.prior
        weights = (upsample_to_patches(logits) - penalty).softmax(1).unbind(1)
        values = (warped * (gain * views.valid)[..., None]).unbind(1)
        blended = compute_weighted_sum(weights, values)

        # The uncertainty: how much the views differ, how far outside them the point is, and how few contribute.
        deviation = compute_weighted_sum(weights, ((value - blended).abs() for value in values)).mean(2)
        token_weights = (logits - token_penalty).softmax(1) * views.valid
        uncertainty = [8 * deviation, (token_weights * token_penalty).sum(1) / 4, token_weights.square().sum(1)]
        return blended - views.valid.any(1, keepdim=True).float(), torch.cat(uncertainty, 1), plane

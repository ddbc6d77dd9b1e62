"""The plane-sweep UNet of format 1 checkpoints: only what loading, sampling and resuming them need.

Each token samples its window's views where its ray crosses each of a set of depth planes:

    match_views          Score each plane by how well the window's keys agree on it. The UNet gets these scores.
    select_depth         Before the UNet's last stage, a softmax over the planes gives each token a depth.
    LegacyWarpAndBlend   After each of these: attention over the window's views, sampled at the estimated depth.

Keys and values are learned from the UNet's features, and cached without pose like any others.

Shapes: N = B F views in this pass, W views per window, D planes, h x w tokens.
A `plane` is a depth as a fractional index into the planes.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attention import FrameAttention, Window, gather_context
from camera import get_pixel_centres
from model import UNetOutput
from nanonvs.models.planes import PLANE_COUNT, depth_to_plane
from nanonvs.models.scratch import ScratchConfig, ScratchUNet
from nanonvs.models.sweep.lookup import compute_distance_outside, project_to_context, sample_features
from nanonvs.models.urope import URoPEAttention

# A token spans several pixels, so it holds a small grid of keys and a finer one of values.
KEY_CELLS, KEY_WIDTH = 2, 8  # a key has one more channel: its view's weight
VALUE_CELLS, VALUE_WIDTH = 4, 4
TYPICAL_PLANE, PLANE_SPREAD = 14, 4  # the offset and scale that normalize a plane for the UNet
DEPTH_WEIGHT = 0.08  # of `compute_depth_loss`, on scenes that have depth maps
BLUR_SIGMAS = (0.8, 2.0, 5.0)  # in tokens. A single token's scores are too noisy


def get_plane_indices(like: Tensor) -> Tensor:
    """Every plane's index, [D, 1, 1]."""
    return torch.arange(PLANE_COUNT, device=like.device)[:, None, None]


class ContextGrids(NamedTuple):
    """A window's keys and values as grids, [N, W, C, any, any]. Padding has a view weight of 0."""

    window: Window
    keys: Tensor
    values: Tensor

    def compute_matching_scores(self, plane: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """How well the keys agree at each `plane`, and the confidence in that, [N, D, h, w] each. Also the keys there.

        The score is -log of the mean of ‖k_i - k_j‖² over pairs of views, weighted by their view weights w_i w_j.
        """
        positions = project_to_context(self.window, plane)
        sampled_keys = sample_features(self.keys, positions)
        inside = (1 - 20 * compute_distance_outside(positions)).clamp(min=0)
        views = [
            view.split(KEY_WIDTH, 1) for view in sampled_keys.unbind(1)
        ]  # on a CPU, faster than sums along the window
        views = [(k, view_weight * visible) for (k, view_weight), visible in zip(views, inside.unbind(1), strict=True)]
        total: Any = sum(w for _, w in views) + 1e-6
        mean = sum(w / total * k for k, w in views)
        pair_weight: Any = sum(w * (total - w) for _, w in views) / 2  # Σ w_i w_j, without forming the pairs
        disagreement = total * sum(w * (k - mean).square().sum(1, keepdim=True) for k, w in views)
        score = -(disagreement / (pair_weight + 1e-3) + 0.15).log()
        confidence = pair_weight / (pair_weight + 0.05)
        return score[:, 0], confidence[:, 0], sampled_keys


class ChannelsFirstPointwiseConv(nn.Linear):
    """A 1x1 convolution whose result and gradient have channels first, as lookups do. Mixed layouts are slow."""

    def forward(self, x: Tensor) -> Tensor:
        y = torch.baddbmm(self.bias[:, None], self.weight.expand(len(x), -1, -1), x.flatten(2))
        return y.unflatten(2, x.shape[2:])


def normalize_channels(x: Tensor) -> Tensor:
    """An RMS norm over the channels of [N, C, h, w]."""
    return x * (x.square().mean(1, keepdim=True) + 0.1).rsqrt()


def gaussian_blur(x: Tensor, sigma: float) -> Tensor:
    """A Gaussian mean over the last two axes."""
    steps = (torch.arange(n, device=x.device, dtype=x.dtype) / sigma for n in x.shape[-2:])
    rows, columns = ((-0.5 * (s[:, None] - s).square()).clamp(min=-30).softmax(1) for s in steps)
    return (rows @ x @ columns.T).to(x.dtype)


def pad_replicate(x: Tensor, n: int) -> Tensor:
    """[N, C, h, w] with its edges repeated n times. F.pad's replicate mode does not compile after a pixel shuffle."""
    x = torch.cat([x[:, :, :1]] * n + [x] + [x[:, :, -1:]] * n, 2)
    return torch.cat([x[..., :1]] * n + [x] + [x[..., -1:]] * n, 3)


def upsample_convex(x: Tensor, mix_logits: Tensor) -> Tensor:
    """Tokens [N, C, h, w] to value cells. Each mixes 3x3 tokens by learned weights, so edges stay sharp (as RAFT)."""
    h, w = x.shape[2:]
    offsets = 3 * get_pixel_centres(3, 3, x)[:, None] - 1 - get_pixel_centres(VALUE_CELLS, VALUE_CELLS, x)
    weights = (mix_logits.unflatten(1, (9, -1)) - 2.5 * offsets.square().sum(-1)[..., None, None]).softmax(1)
    x = pad_replicate(x, 1)
    neighbours = torch.stack([x[:, :, i : i + h, j : j + w] for i in range(3) for j in range(3)], 2)
    with torch.autocast(x.device.type, enabled=False):  # planes stay in float32
        return F.pixel_shuffle(torch.einsum("nckhw,nkshw->ncshw", neighbours, weights).flatten(1, 2), VALUE_CELLS)


class LegacyWarpAndBlend(nn.Module):
    """Attend to the window's views, where they see each token."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.sizes = [KEY_WIDTH + 6, 9 * VALUE_CELLS**2]
        self.query = ChannelsFirstPointwiseConv(width, sum(self.sizes))  # and the weights of `upsample_convex`
        self.out = ChannelsFirstPointwiseConv(VALUE_WIDTH * VALUE_CELLS**2, width)
        self.gate = ChannelsFirstPointwiseConv(width + VALUE_WIDTH + 4, width)
        self.report = ChannelsFirstPointwiseConv(VALUE_WIDTH + 4, width)  # embeds the matching statistics

    def forward(self, x: Tensor, grids: ContextGrids, plane: Tensor) -> tuple[Tensor, Tensor]:
        """Features [N, C, h, w] plus the window's values at their planes [N, 1, h, w]; and the cells' planes."""
        h = normalize_channels(x)
        q, mix_logits = self.query(h).float().split(self.sizes, 1)
        score, confidence, sampled_keys = grids.compute_matching_scores(plane.detach())

        # Append occlusion cues to each key: its camera's position, and its deviation from the other keys.
        keys, view_weight = sampled_keys[:, :, :, 0].split(KEY_WIDTH, 2)
        eye = grids.window.pose[..., :3, 3].flatten(0, 1)[..., None, None].expand(-1, -1, -1, *x.shape[2:])
        log_distance = (eye.square().sum(2, keepdim=True) + 1e-4).log() / 2
        log_weight = (view_weight + 1e-6).log()
        mean = (view_weight * keys).sum(1, keepdim=True) / (view_weight.sum(1, keepdim=True) + 1e-6)
        deviation = ((keys - mean).square().mean(2, keepdim=True) + 0.02).log()
        k = torch.cat([2 * keys, 4 * eye, log_distance, log_weight, deviation], 2)
        logits = (q[:, None] * k).sum(2) / 2 + (log_weight - log_distance)[:, :, 0]

        cells = upsample_convex(torch.cat([plane, logits], 1), mix_logits)
        positions = project_to_context(grids.window, cells[:, :1])
        outside = compute_distance_outside(positions)[:, :, 0, 0]
        valid = grids.window.valid.flatten(0, 1)[..., None, None]
        logits = cells[:, 1:] - (150 * outside).clamp(max=6) - 4 * outside  # penalize samples outside a view
        attention = (torch.where(valid > 0, logits + 2 * valid.log(), -1e4).softmax(1) * (valid > 0))[:, :, None]
        values = sample_features(grids.values, positions)[:, :, :, 0]
        out = (attention * values).sum(1)

        # The uncertainty: how much the views' values differ, and how far outside the views the samples are.
        uncertainty = torch.cat([(values - out[:, None]).abs(), (20 * outside[:, :, None]).tanh()], 2)
        uncertainty = F.avg_pool2d((attention * uncertainty).sum(1), VALUE_CELLS)
        statistics = torch.cat([2 * uncertainty, confidence * score, confidence, plane.detach() / 8 - 2], 1).to(x.dtype)
        gate = 2 * self.gate(torch.cat([statistics, h], 1)).sigmoid()
        update = gate * self.out(F.pixel_unshuffle(out, VALUE_CELLS).to(x.dtype)) + self.report(statistics) / 2
        return x + update, cells[:, :1]


class LegacySweepAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.sizes = [(KEY_WIDTH + 1) * KEY_CELLS**2, VALUE_WIDTH * VALUE_CELLS**2]
        self.value = ChannelsFirstPointwiseConv(width, self.sizes[1])
        self.trust = ChannelsFirstPointwiseConv(width, 1)  # the logit of the view weight
        self.key = nn.Parameter(torch.zeros(KEY_WIDTH, VALUE_WIDTH, 8, 8))
        self.scores_in = ChannelsFirstPointwiseConv(PLANE_COUNT + 3 * len(BLUR_SIGMAS) + 4, width)
        self.scores_out = ChannelsFirstPointwiseConv(width, len(BLUR_SIGMAS) + 2)  # a gain per blur, and a prior
        self.reads = nn.ModuleList([LegacyWarpAndBlend(width), LegacyWarpAndBlend(width)])

    def get_cache_shape(self, h: int, w: int) -> tuple[int, ...]:
        return sum(self.sizes), h, w

    def encode_context(self, kv: Tensor, window: Window, grid: tuple[int, int]) -> Tensor:
        return kv  # poses move the queries here, not the keys

    def compute_kv(self, x: Tensor) -> Tensor:
        """A key describes the values in its neighbourhood, normalized for brightness and contrast."""
        values = self.value(x)
        padded = pad_replicate(F.pixel_shuffle(values, VALUE_CELLS), 3)
        kernel = self.key - 0.9 * self.key.mean((2, 3), keepdim=True)
        keys = F.conv2d(padded, kernel / 2, stride=VALUE_CELLS // KEY_CELLS).contiguous()
        keys = keys * (keys.square().sum(1, keepdim=True) + 0.02).rsqrt()
        view_weight = self.trust(x).expand(-1, KEY_CELLS**2, -1, -1)
        return torch.cat([F.pixel_unshuffle(keys, KEY_CELLS), view_weight, values], 1)

    def match_views(
        self, x: Tensor, window: Window, context: Tensor | None
    ) -> tuple[Tensor, Tensor, ContextGrids, Tensor]:
        """Features [N, C, h, w], updated; their keys and values; their window's; and scores [N, blurs, D, h, w]."""
        h, w = x.shape[2:]
        kv = self.compute_kv(x).unflatten(0, window.views.shape[:2])
        cells = torch.cat(gather_context(self, kv, window, (h, w), context), 2).flatten(0, 2).float()
        keys, values = (
            F.pixel_shuffle(part, n).unflatten(0, (len(x), -1))
            for part, n in zip(cells.split(self.sizes, 1), (KEY_CELLS, VALUE_CELLS), strict=True)
        )
        view_weight = keys[:, :, KEY_WIDTH:].sigmoid() * window.valid.flatten(0, 1)[..., None, None, None] ** 2
        grids = ContextGrids(window, torch.cat([keys[:, :, :KEY_WIDTH], view_weight], 2), values)

        score, confidence, _ = grids.compute_matching_scores(get_plane_indices(x).expand(1, -1, h, w))
        mean = (confidence * score).sum(1, keepdim=True) / (confidence.sum(1, keepdim=True) + 1e-3)
        score = confidence * (score - mean)  # where fewer than two views see, no plane is favoured
        scores = torch.stack([gaussian_blur(score, sigma) * sigma**0.5 for sigma in BLUR_SIGMAS], 1)

        # Convolutions smooth and complete a depth far more easily than its scores, so the UNet gets both.
        scaled = (get_plane_indices(x) - TYPICAL_PLANE) / PLANE_SPREAD
        probability = (4 * scores.detach() - scaled.square() / 4).softmax(2)
        estimate = (probability * scaled).sum(2)
        uncertainty = (probability * (scaled - estimate[:, :, None]).abs()).sum(2)
        summary = [scores[:, 1], estimate, 2 * uncertainty, (probability * scores).sum(2), confidence[:, 4::8]]
        x = x + self.scores_in(torch.cat(summary, 1).to(x.dtype))
        plane = TYPICAL_PLANE + PLANE_SPREAD * estimate.mean(1, keepdim=True)
        return self.reads[0](x, grids, plane)[0], kv, grids, scores

    def select_depth(self, x: Tensor, grids: ContextGrids, scores: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Combine the scores with the UNet's prior, and sample the views at the expected plane under their softmax.

        Also returns what `compute_depth_loss` needs.
        """
        outputs = self.scores_out(normalize_channels(x)).float()
        gains, estimate, precision = outputs.split([len(BLUR_SIGMAS), 1, 1], 1)
        error = F.softplus(precision) * ((get_plane_indices(x) - TYPICAL_PLANE) / PLANE_SPREAD - estimate)
        prior = -3 * error.square().log1p()  # Student's t, which a clear match can overrule
        logits = prior + (2 * F.softplus(gains)[:, :, None] * scores).sum(1)
        x, cell_planes = self.reads[1](x, grids, (logits.softmax(1) * get_plane_indices(x)).sum(1, keepdim=True))
        return x, [logits, cell_planes]


def compute_depth_loss(logits: Tensor, plane: Tensor, depth: Tensor) -> Tensor:
    """[N]: the cross-entropy of `logits` and the error of `plane`, for a true `depth` [N, 2h, 2w] (0: unknown)."""
    is_known = (depth > 0)[:, None].float()
    true_plane = depth_to_plane(depth.clamp(min=1e-3))[:, None]
    target = F.avg_pool2d(is_known * (1 - (true_plane - get_plane_indices(depth)).abs()).clamp(min=0), 2)
    error = is_known * (F.avg_pool2d(plane, VALUE_CELLS // 2) - true_plane).abs()
    return -(target * logits.log_softmax(1)).sum(1).mean((1, 2)) + error.log1p().mean((1, 2, 3))


@dataclass(frozen=True)
class SweepConfig(ScratchConfig):
    """For latents at twice the resolution: one more level, and frame attention only at the coarsest."""

    channels: int = 24
    widths: tuple[int, ...] = (64, 64, 96)
    heads: tuple[int, ...] = (2, 2, 3)
    transformer_levels: tuple[int, ...] = (2,)
    frame_levels: tuple[int, ...] = (2,)
    attention: type[FrameAttention] = URoPEAttention
    prediction: str = "x"
    steps: int = 1
    context_timestep: int = 750  # a sweep would copy a generated view's errors in every detail
    largest_side: int = 384


class SweepUNet(ScratchUNet):
    """Matches the views after the first stage, and selects the depth before the last."""

    depth_cells = 2  # `compute_extra_loss` takes depth at this many cells per latent, along each side

    def __init__(self, config: SweepConfig) -> None:
        super().__init__(config)
        self.sweep = LegacySweepAttention(config.widths[0])
        self.frame_layers.insert(int(0 in config.frame_levels), (self.sweep, 0))

    def create_frame_attention(self, level: int, layer: int) -> FrameAttention:
        return super().create_frame_attention(level, layer + 1)  # the sweep is layer 0

    def forward(
        self, z: Tensor, t: Tensor, cameras: Any, context: list[Tensor] | None = None, predict: bool = True
    ) -> UNetOutput:
        state = self.create_state(t.expand(z.shape[:2]), cameras, context)
        skips = [self.embed(z, state)]
        x = self.run_stage(self.down[0], skips[0], state)
        x, kv, grids, scores = self.sweep.match_views(x, cameras, state.get_next_context())
        state.kv.append(kv)
        skips.append(x)
        for stage in list(self.down)[1:]:
            skips.append(self.run_stage(stage, skips[-1], state))
        x = self.run_stage(self.middle, skips[-1], state)
        for stage in self.up:
            if not predict and len(state.kv) == len(self.frame_layers):
                return UNetOutput(z, state.kv, [])
            if stage is self.up[-1]:
                x, state.extras = self.sweep.select_depth(x, grids, scores)
            x = self.run_stage(stage, torch.cat([x, skips.pop()], 1), state)
        prediction = self.conv_out(self.norm_out(x))  # with no activation, which would distort the warped values
        return UNetOutput(prediction.float().unflatten(0, z.shape[:2]), state.kv, state.extras)

    def compute_extra_loss(self, extras: list[Tensor], depth: Tensor) -> Tensor:
        logits, cell_planes = extras
        return DEPTH_WEIGHT * compute_depth_loss(logits, cell_planes, depth)

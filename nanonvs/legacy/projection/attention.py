"""Frame attention with CaPE, initialized as a projection so that it trains without a pretrained UNet.

In EscherNet's convention a block of 4 channels scores (M q) · k, where M = [R t] maps the query's camera frame to the
key's. From a random initialization, attention needs many hours to learn to use that. So five blocks are analytic:

    block           query                 key           score
    projection      S (r, ρ)              (u, 0)        S (R r + ρ t) · u     peaks at the key that sees the point
    direction (x3)  S (0, 0, λ, c - ρ r)  (axis, 0)     S (c · t + λ R_zz)    constant over a view: selects one view
    view type       S (0, 0, 0, ±1)       (0, 0, 0, g)  ± S g                 g is 1 for a generated view

r and u are the tokens' unit rays, each in its own camera frame, ρ is the head's inverse depth estimate, and S is large.
Poses enter only through CaPE, not through q or k. One more block, and all values, are learned from features.

The score is linear in t, so a sharp head cannot select a middle view. Heads therefore come in pairs, ±c, which select
the window's outermost input views. A memory head selects the generated view with the most similar optical axis.

Shapes: N = B F views in this pass, W window slots, D candidate depths, h x w tokens.
"""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

import cape
from attention import Window
from camera import compute_rays, get_pixel_centres, invert_pose
from nanonvs.models.layers import PointwiseConv, SubpixelConv, normalize_channels, upsample_bilinear
from nanonvs.models.planes import PLANE_RANGE, plane_to_inverse_depth

PEAK_WIDTH = 0.43  # the width of a head's peak, in tokens
BLOCK_WIDTH = 4  # channels that CaPE transforms together
GEOMETRIC_KEY_WIDTH = 10  # channels of the analytic blocks whose query is not always zero
FIXED_VALUE_WIDTH = 4  # value channels that are not learned: the ray's x and y, is on the border, is generated
MATCHING_WIDTH = 12  # channels in which a pair of heads is compared
VIEW_DIRECTIONS = ((2.0, 0.9, 1.2), (2.0, -0.9, -1.2), (2.0, 0.9, -1.2), (2.0, 0.9, 1.2))  # c of each layer


def compute_sharpness(K: Tensor, w: int) -> Tensor:
    """S [N], at which a peak is PEAK_WIDTH tokens wide: cos θ ≈ 1 - θ²/2, and a token spans 1 / (f w) radians."""
    return (K[:, 0, 0] * w / PEAK_WIDTH).square()


def _scale_gradient(x: Tensor, factor: float) -> Tensor:
    return x.detach() + factor * (x - x.detach())


def _truncate_mantissa(x: Tensor) -> Tensor:
    """Keep the 11 significant bits of float16. torch.compile would optimize a round-trip cast away."""
    return (x.detach().view(torch.int32) & -(2**13)).view(torch.float32)


def attend_in_float16(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """`attend_precisely` in float16, which a GPU runs about ten times as fast.

    The first block needs 20 bits, so it enters three times, as (a + δa)(b + δb) ≈ a b + a δb + δa b. Scores are
    scaled down and gradients up, to stay within float16's range.
    """
    q, k, v = (_scale_gradient(t, 2.0**-13) for t in (q / 64, k, v))
    a, b = _truncate_mantissa(q[..., :BLOCK_WIDTH]), _truncate_mantissa(k[..., :BLOCK_WIDTH])
    q = torch.cat([a, a, q[..., :BLOCK_WIDTH] - a, q[..., BLOCK_WIDTH:]], -1) / 16
    k = torch.cat([b, k[..., :BLOCK_WIDTH] - b, k], -1)
    return _scale_gradient(_attend(q.half(), k.half(), v.half(), 1024.0).float(), 2.0**13)


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    width = -(-max(q.shape[-1], v.shape[-1]) // 16) * 16  # the fused kernels need equal widths for q, k and v
    value_width = v.shape[-1]
    q, k, v = (F.pad(t, (0, width - t.shape[-1]))[:, None] for t in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, scale=scale)[:, 0, :, :value_width]


def attend_precisely(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """softmax(q kᵀ) v for float32 [N, tokens, any], where scores near 100,000 must be accurate to 0.1."""
    with torch.autocast(q.device.type, enabled=False):
        return attend_in_float16(q, k, v) if q.is_cuda else _attend(q, k, v, 1.0)


def encode_context(cached: Tensor, generated: Tensor, window: Window) -> Tensor:
    """Encode a window's cached features [N, W, C, h, w] as concatenated keys and values.

    The result is [N, W, h w, GEOMETRIC_KEY_WIDTH + C + FIXED_VALUE_WIDTH].
    The first block of the features is the learned key, and the rest are values. `generated` is [N, W].
    """
    h, w = cached.shape[3:]
    learned, values = rearrange(cached.float(), "n v c h w -> n v (h w) c").tensor_split([BLOCK_WIDTH], -1)
    with torch.autocast(cached.device.type, enabled=False):
        ray = compute_rays(window.context_K.flatten(0, 1), h, w)
        axes = torch.eye(3, 4, device=ray.device).flatten().expand(*ray.shape[:3], -1)
        k = torch.cat([F.pad(F.normalize(ray, dim=-1), (0, 1)), axes, learned], -1)
        k = cape.apply_blocks(k, invert_pose(window.pose.flatten(0, 1)).mT)  # CaPE: (M q) · k = q · (Mᵀ k)
    # Channels whose query is always 0 are dropped. One channel masks empty slots, so no kernel needs a mask.
    flags = generated, window.valid.flatten(0, 1) == 0
    is_generated, is_empty = (flag.float()[..., None, None].expand_as(ray[..., :1]) for flag in flags)
    k = torch.cat([k[..., :4], k[..., 7:16:4], k[..., 14:15], is_generated, is_empty, k[..., 16:]], -1)
    # Values include the token's position. A query that projects outside an image attends to its border.
    border = ((get_pixel_centres(h, w, ray) - 0.5).abs() > 0.5 - 0.75 / min(h, w)).any(-1, keepdim=True)
    return torch.cat([k, values, ray[..., :2], border.float().expand_as(is_generated), is_generated], -1)


def has_context(window: Window) -> Tensor:
    """[N, 1, 1, 1]: whether the window holds a view."""
    return (window.valid.flatten(0, 1) > 0).any(1)[:, None, None, None]


def attend(learned: Tensor, context: Tensor, window: Window, plane: Tensor, direction: tuple[float, ...]) -> Tensor:
    """Run a pair of heads on each of `plane` [N, D, h, w], and the memory head on the middle one.

    `learned` [N, 3 BLOCK_WIDTH, h, w] is the query's learned block for each head. Returns [N, 2D + 1, C, h, w].
    """
    _, D, h, w = plane.shape
    K = window.K.flatten(0, 1)
    with torch.autocast(plane.device.type, enabled=False):
        ray = compute_rays(K, h, w)[:, None]
        r = F.normalize(ray, dim=-1)
        head_planes = torch.cat([plane, plane, plane[:, D // 2 :][:, :1]], 1)
        rho = plane_to_inverse_depth(head_planes).flatten(2)[..., None] * r[..., 2:]
        head = torch.arange(2 * D + 1, device=plane.device)[:, None, None] // D
        memory = (head == 2).float()
        sign = (head == 0).float() - (head == 1).float()
        view_query = torch.cat([*(sign * c for c in direction), 3 * memory, 12 * memory - 6, 0 * memory - 20], -1)
        q = torch.cat([r.expand(-1, 2 * D + 1, -1, -1), rho, view_query - F.pad(rho * r, (0, 3))], -1)
        learned = rearrange(learned.float() / 4, "n (a c) h w -> n a (h w) c", a=3)  # / 4 limits the score noise
        learned = torch.cat([learned[:, i : i + 1].expand(-1, n, -1, -1) for i, n in enumerate((D, D, 1))], 1)
        q = torch.cat([compute_sharpness(K, w)[:, None, None, None] * q, learned], -1)
    k, v = context.flatten(1, 2).tensor_split([GEOMETRIC_KEY_WIDTH + BLOCK_WIDTH], -1)
    out = attend_precisely(q.flatten(1, 2), k, v).unflatten(1, (-1, h * w))
    out = torch.cat(
        [out[..., :-FIXED_VALUE_WIDTH], 4 * (out[..., -FIXED_VALUE_WIDTH:-2] - ray[..., :2]), out[..., -2:]], -1
    )
    return rearrange(out * has_context(window), "n a (h w) c -> n a c h w", h=h)


class ProjectionCostVolume(nn.Module):
    """Attend at several candidate depths, and score each by the feature similarity of a pair's two heads."""

    def __init__(self, width: int, value_width: int, direction: tuple[float, ...]) -> None:
        super().__init__()
        self.direction = direction
        self.query = PointwiseConv(width, 3 * BLOCK_WIDTH, gain=0)
        self.out = PointwiseConv(3 * (value_width + FIXED_VALUE_WIDTH) + 8, width)

    def forward(self, x: Tensor, context: Tensor, window: Window, plane: Tensor) -> tuple[Tensor, Tensor]:
        D = plane.shape[1]
        out = attend(self.query(normalize_channels(x)), context, window, plane, self.direction)
        a, b = out[:, :D], out[:, D:-1]
        inside = (1 - a[:, :, -2]) * (1 - b[:, :, -2])
        a_key, b_key = (
            t * (t.square().sum(2, keepdim=True) + 0.02).rsqrt()
            for t in (a[:, :, :MATCHING_WIDTH], b[:, :, :MATCHING_WIDTH])
        )
        score = -3 * ((a_key - b_key).square().sum(2) + 0.1).log()
        score = inside * (score - (inside * score).sum(1, keepdim=True) / (inside.sum(1, keepdim=True) + 1e-2))
        # The disparity between the first and the last candidate encodes the direction and length of the baseline.
        disparity = torch.cat([t[:, -1, -FIXED_VALUE_WIDTH:-2] - t[:, 0, -FIXED_VALUE_WIDTH:-2] for t in (a, b)], 1)
        return self.out(a[:, D // 2], b[:, D // 2], out[:, -1], disparity, disparity.abs()), score


class AttendAndBlend(nn.Module):
    """Attend from each of a token's 2x2 cells at one depth, and blend the three heads' outputs."""

    def __init__(self, width: int, value_width: int, direction: tuple[float, ...]) -> None:
        super().__init__()
        self.direction = direction
        self.sizes = [3, 1, value_width]
        self.query = PointwiseConv(width, 4 * (3 * BLOCK_WIDTH + 1), gain=0)
        self.hint = PointwiseConv(width, 4 * 16)
        self.judge = nn.Sequential(
            nn.Conv2d(3 * (value_width + FIXED_VALUE_WIDTH) + 16, 32, 3, padding=1),
            nn.SiLU(),
            PointwiseConv(32, sum(self.sizes), gain=0.3),
        )
        self.out = PointwiseConv(4 * value_width, width, gain=2)

    def forward(self, x: Tensor, context: Tensor, window: Window, plane: Tensor) -> tuple[Tensor, ...]:
        """Returns the update to x, each cell's plane, and visibility [N, 2, h, w]: in any view, and in an input."""
        h = normalize_channels(x)
        learned, shift = F.pixel_shuffle(self.query(h), 2).tensor_split([3 * BLOCK_WIDTH], 1)
        plane = upsample_bilinear(plane, 2) + shift
        out = attend(learned, context, window, plane.clamp(*PLANE_RANGE), self.direction)
        gate_input = torch.cat([out.flatten(1, 2).to(x.dtype), F.pixel_shuffle(self.hint(h), 2)], 1)
        logits, gate, residual = self.judge(gate_input.contiguous(memory_format=torch.channels_last)).split(
            self.sizes, 1
        )
        weights = (logits - 4 * out[:, :, -2]).softmax(1)[:, :, None]
        blend = 2 * gate.sigmoid() * (weights * out[:, :, :-FIXED_VALUE_WIDTH]).sum(1) + residual
        occluded = out[:, :, -2:].cumsum(2).amin(1)  # minimum over heads of: on a border; on a border or generated
        inside = F.max_pool2d(-occluded, 2) > -0.5
        return self.out(F.pixel_unshuffle(blend, 2)), plane, (inside & has_context(window)).float()


class ProjectionAttention(nn.Module):
    """The four frame attentions of `SmallUNet`: three cost volumes, and one that blends."""

    candidates = ((15, 14.0, 1.0), (5, 3.0, 1.5), (3, 0.8, 1.0))  # for `DepthHead`
    cache_layout = ((32, 1), (16, 2))  # channels, and cells per token along each side

    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.pixels = SubpixelConv(widths[0], 4, 4)
        self.fine = nn.Conv2d(4, 16, 4, stride=2, padding=1)
        self.middle = nn.Conv2d(16, 32, 4, stride=2, padding=1)
        self.compares = nn.ModuleList(
            ProjectionCostVolume(widths[i], 28, direction)
            for i, direction in zip((1, 0, 0), VIEW_DIRECTIONS, strict=False)
        )
        self.reader = AttendAndBlend(widths[0], 12, VIEW_DIRECTIONS[3])

    def compute_kv(self, x: Tensor) -> list[Tensor]:
        """A view's pose-free features: per token for the cost volumes, and per cell for blending."""
        fine = 2 * self.fine(self.pixels(x))
        return [2 * self.middle(F.leaky_relu(fine, 0.5)), fine]

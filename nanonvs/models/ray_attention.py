"""CaPE frame attention whose queries and keys also hold each token's ray. It is not in the paper.

The paper fine-tunes a pretrained UNet on many GPU-days of data. From a random start, a small UNet spends most of a
short run discovering that CaPE can project points. `RayAttention` starts there, by setting the first four blocks of
4 channels in each head. In EscherNet's convention a block scores (M q) · k, where M = [R t] is the pose from the
query's camera to the key's:

    block    query                      key         score
    0        S (r, ρ)                   (u, -κ)     S (R r + ρ t) · u - S ρ κ
    1 to 3   S (0, 0, 0, c_i - ρ r_i)   (e_i, 0)    S (c - ρ r) · t

r and u are the two tokens' unit rays, each in its own camera. ρ is the inverse distance of the query's point, which
the layer predicts. Block 0 peaks at the key that sees this point, with a width set by S, and κ penalizes noisy views.
Blocks 1 to 3 are constant within a view. They cancel the first-order change of the peak's height with t, and make the
head prefer the view that lies furthest along its direction c. Heads come in pairs with opposite c, so a pair samples
the same point in two views. There are two kinds of layer:

    matching   The pairs sample a range of depths around the prediction, and their differences refine it.
    rendering  The pairs sample the predicted depth at different positions within the token. Without that, the output
               could hold no detail finer than the token grid.

Neither q nor k depends on a pose: cameras enter through cape.py alone. The remaining channels, and all values, are
learned as in the paper.
"""

import torch
import torch.nn.functional as F
from einops import repeat
from torch import Tensor, nn

from attention import Clip, EscherNetAttention, Grid, Window
from camera import compute_rays
from diffusion import TIMESTEPS
from model import Transformer

MATCHING_LAYERS = 5  # the later layers render
FIRST_DEPTH_SPACING, DEPTH_SPACING_DECAY = 0.45, 0.8  # between the inverse depths of a matching layer's pairs
MATCHING_PEAK_WIDTH, RENDERING_PEAK_WIDTH = 0.5, 0.33  # in tokens
QUERY_SHIFTS = (-0.25, -0.25), (0.25, 0.25), (-0.25, 0.25), (0.25, -0.25)  # in tokens, of the rendering pairs in turn
MIN_INVERSE_DEPTH, MAX_INVERSE_DEPTH = 0.05, 3.0  # in units of scene depth


class RayAttention(EscherNetAttention):
    ray_channels = 16
    supports_fade = False  # its scores are too sharp for a view's weight to matter
    direction: Tensor  # [H, 1, 3] c
    offset: Tensor  # [H, 1, 1] added to the predicted inverse depth
    shift: Tensor  # [H, 1, 2] of the query within its token
    true_inverse_depth: Tensor | None = None  # [B F, L, 1] in training. Where above 0, it replaces the prediction

    def __init__(self, width: int, heads: int, layer: int = 0) -> None:
        super().__init__(width, heads, layer)
        self.is_matching = layer < MATCHING_LAYERS
        self.peak_width = MATCHING_PEAK_WIDTH if self.is_matching else RENDERING_PEAK_WIDTH
        head = torch.arange(heads)[:, None, None]
        pair = head // 2
        # The direction is mostly lateral. It alternates, so that no baseline is perpendicular to that of every layer.
        self.register_buffer("direction", (-1) ** head * torch.tensor([0.5, 0.25, 0.4 * (-1) ** layer]))
        spacing = FIRST_DEPTH_SPACING * DEPTH_SPACING_DECAY**layer * self.is_matching
        self.register_buffer("offset", spacing * (pair - pair.float().mean()))
        shift = torch.tensor(QUERY_SHIFTS)[(pair[..., 0] + layer * heads // 2) % len(QUERY_SHIFTS)]
        self.register_buffer("shift", shift * (not self.is_matching))
        self.inverse_depth = nn.Linear(width, 1)
        nn.init.zeros_(self.inverse_depth.weight)
        nn.init.zeros_(self.inverse_depth.bias)

    def project(
        self, x: Tensor, cameras: Clip | Window, grid: Grid, t: Tensor | None = None
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """As the base class, but in float32, since S reaches 10⁴. The list holds the inverse depth [B F, 1, h, w]."""
        q, kv, _ = super().project(x, cameras, grid)
        k, v = kv.float().unbind(2)
        inverse_depth = predicted = 1 + self.inverse_depth(self.norm(x)).float()
        if self.true_inverse_depth is not None:
            inverse_depth = torch.where(self.true_inverse_depth > 0, self.true_inverse_depth, predicted)

        rays = compute_rays(cameras.K, *grid)[:, :, None]
        focal_length = cameras.K[..., None, None, :1, 0] * grid[1]  # in tokens
        u = F.normalize(rays, dim=-1).expand(-1, -1, self.heads, -1, -1)
        r = F.normalize(rays + F.pad(self.shift / focal_length, (0, 1)), dim=-1)
        rho = (inverse_depth.unflatten(0, (len(q), -1, 1)) + self.offset).clamp(min=MIN_INVERSE_DEPTH) * r[..., 2:]
        # cos θ ≈ 1 - θ²/2, and a token spans 1 / focal_length radians. √d cancels the softmax's scale.
        S = q.shape[-1] ** 0.5 * (focal_length / self.peak_width).square()
        ray_q = S * torch.cat([r, rho, F.pad((self.direction - rho * r)[..., None], (3, 0)).flatten(-2)], -1)

        kappa = torch.zeros_like(rho)
        if t is not None:  # 0 for inputs and generated views, which are cached below t = T / 10
            kappa = kappa + (4 * (t / TIMESTEPS - 0.1)).clamp(0, 2)[..., None, None, None]
        axes = torch.eye(3, 4, device=x.device).flatten().expand(*rho.shape[:-1], -1)
        q = torch.cat([ray_q, q[..., self.ray_channels :]], -1)
        k = torch.cat([u, -kappa, axes, k[..., self.ray_channels :]], -1)
        return q, torch.stack([k, v], 2), [predicted.view(-1, 1, *grid)]


@torch.no_grad()
def init_pair_comparison(block: Transformer, layer: RayAttention) -> None:
    """Initial weights under which half of the block's channels get each pair's mean, and half get its difference.

    In a matching layer the MLP squares the differences, which gives a matching cost for each depth. In a rendering
    layer it adds them to the means through its gates, which selects one view or the other.
    """
    width, d = layer.out.in_features, layer.gain.shape[-1]
    half, pair_count = width // 2, layer.heads // 2
    nn.init.orthogonal_(block.proj_in.weight)
    nn.init.orthogonal_(block.proj_out.weight, gain=0.5)
    nn.init.normal_(block.proj_in.bias)  # a large constant keeps the layer norms from discarding contrast
    block.proj_in.weight[half:] = block.proj_in.bias[half:] = 0

    values = layer.qkv.weight[2 * width :].view(pair_count, 2, d, width)
    values[:] = nn.init.orthogonal_(torch.empty(half, width)).view(pair_count, 1, d, width)
    layer.qkv.bias[2 * width :] = 0
    identity = torch.eye(half).view(half, pair_count, 1, d)
    sum_weights, difference_weights = torch.tensor([[0.5, 0.5], [1.0, -1.0]])[..., None]
    layer.out.weight[:] = torch.cat([identity * sum_weights, identity * difference_weights]).flatten(1)

    # The MLP's first `width` or `half` hidden units. Index 0 is a unit's value, and 1 its gate.
    weight, bias = block.mlp_in.weight.view(2, -1, width), block.mlp_in.bias.view(2, -1)
    differences = torch.eye(width)[half:]
    if layer.is_matching:
        values[:] = values[0, 0].clone()  # costs are comparable only if every depth matches the same features
        layer.out.weight[half:] *= 3
        block.proj_out.weight[:, half:] *= 0.1
        weight[:, :width] = torch.cat([differences, -differences])  # x gelu(x) - x gelu(-x) = x²
        bias[:, :width] = 0
        mixing = torch.randn(half, pair_count) / d
        block.mlp_out.weight[:half, :width] = repeat(mixing - mixing.mean(1, True), "c p -> c (2 p d)", d=d)
    else:
        weight[0, :half] = differences
        bias[0, :half] = 0
        block.mlp_out.weight[:, :half] = torch.eye(width, half)


def pool_inverse_depth(depth: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    """For `depth` [N, H, W] with 0 where unknown: each token's mean inverse depth and known fraction [N, 1, h, w]."""
    is_known = (depth > 0)[:, None].float()
    inverse_depth = is_known / depth[:, None].clamp(min=1 / MAX_INVERSE_DEPTH)
    total, known_fraction = (F.avg_pool2d(t, stride) for t in (inverse_depth, is_known))
    return total / known_fraction.clamp(min=1e-6), known_fraction


def compute_inverse_depth_loss(estimates: list[Tensor], depth: Tensor) -> Tensor:
    """[N]: the mean absolute error of the layers' estimates [N, 1, h, w], where `depth` [N, H, W] is above 0."""
    errors = []
    for estimate in estimates:
        expected, weight = pool_inverse_depth(depth, depth.shape[1] // estimate.shape[2])
        errors.append((weight * (estimate - expected).abs()).mean((1, 2, 3)))
    return torch.stack(errors).mean(0)

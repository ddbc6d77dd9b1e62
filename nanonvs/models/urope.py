"""URoPE (arXiv 2604.18747), a camera encoding that is in neither paper. It learns more than CaPE from little compute.

Each attention head has one depth. A key is lifted along its ray to that depth and projected into the query's
view, where it gets ordinary 2D RoPE. Each head thus attends along one plane of a plane sweep. Like CaPE it reads
relative poses only.
"""

import torch
from torch import Tensor, nn

from attention import FrameAttention, Grid, Window
from camera import compute_rays, get_pixel_centres, project_points, transform_points
from rope3d import rotate_pairs

MAX_KEY_FREQUENCY = 1.8  # radians per token
KEY_FREQUENCY_RATIO = 36.0  # of the highest to the lowest
GOLDEN_HALF_TURN = 1.9416  # π / φ: its multiples spread directions evenly


def apply_urope(x: Tensor, angle: Tensor) -> Tensor:
    """Rotate tokens [..., d] by angles [..., d/2]. Channel i pairs with i + d/2, which vectorizes well."""
    a, b = x.chunk(2, -1)
    return torch.cat(rotate_pairs(a, b, angle), -1)


def compute_key_angles(position: Tensor, grid: Grid, d: int) -> Tensor:
    """Positions [..., 2] in normalized image coordinates to angles [..., d/2]: half for x, half for y."""
    steps = torch.arange(d // 4, dtype=position.dtype, device=position.device) / (d // 4 - 1)
    frequency = MAX_KEY_FREQUENCY * KEY_FREQUENCY_RATIO**-steps
    x, y = (position - 0.5).split(1, -1)
    return torch.cat([x * grid[1] * frequency, y * grid[0] * frequency], -1)


def compute_value_angles(position: Tensor, grid: Grid, d: int) -> Tensor:
    """The same for values, but with the spatial frequencies within a token, in all directions.

    Not in URoPE. Shifting a sinusoid by a fraction of a token rotates its phase, so these angles let attention
    move detail with sub-token precision. A quarter of the pairs have frequency 0, for constant colour.
    """
    pair = torch.arange(d // 2, dtype=position.dtype, device=position.device)
    frequency = 6 * ((pair + 1 - d // 8).clamp(min=0) / (d // 2 - d // 8)) ** 0.7  # radians per token
    direction = GOLDEN_HALF_TURN * pair
    x, y = (position - 0.5).split(1, -1)
    return (x * grid[1] * direction.cos() + y * grid[0] * direction.sin()) * frequency


def compute_kv_angles(position: Tensor, grid: Grid, d: int) -> Tensor:
    """Positions [..., H, L, 2] to the angles of keys and of values, [..., 2, H, L, d/2]."""
    return torch.stack([compute_key_angles(position, grid, d), compute_value_angles(position, grid, d)], -4)


def get_head_depths(heads: int, layer: int, like: Tensor) -> Tensor:
    """Depths [heads] in units of the scene's depth: even in inverse depth, and staggered between layers."""
    offset = (0.5 + 0.618 * layer) % 1
    return 1 / (0.35 + 1.4 * (torch.arange(heads, dtype=like.dtype, device=like.device) + offset) / heads)


def project_key_positions(K_query: Tensor, K_key: Tensor, pose: Tensor, depth: Tensor, grid: Grid) -> Tensor:
    """π(K_query · pose · depth · K_key⁻¹ u): each key token's normalized coordinates in the query's image.

    K_query, K_key [..., 3, 3]; pose [..., 4, 4] from the key's camera to the query's; depth [H].
    Returns [..., H, h w, 2].
    """
    with torch.autocast(pose.device.type, enabled=False):  # poses stay in float32
        points = depth[:, None, None] * compute_rays(K_key, *grid)[..., None, :, :]
        position = project_points(K_query[..., None, :, :], transform_points(pose[..., None, :, :], points), near=0.02)
    return position.clamp(-1, 2)  # RoPE is periodic: distant positions would alias into the image


class URoPEAttention(FrameAttention):
    encoding = "urope"

    def __init__(self, width: int, heads: int, layer: int = 0) -> None:
        super().__init__(width, heads, layer)
        # Similar queries and keys of large norm: attention initially peaks at the projected position.
        nn.init.constant_(self.qkv.bias[: 2 * width], 1.5)
        nn.init.constant_(self.gain, 2.0)

    def compute_own_angles(self, window: Window, grid: Grid) -> Tensor:
        """A view's tokens lie at their own pixels, at any depth."""
        return compute_kv_angles(get_pixel_centres(*grid, window.pose)[None], grid, self.gain.shape[-1])

    def encode_own(self, q: Tensor, kv: Tensor, window: Window, grid: Grid) -> tuple[Tensor, Tensor]:
        angle = self.compute_own_angles(window, grid)
        return apply_urope(q, angle[0]), apply_urope(kv, angle)

    def encode_context(self, kv: Tensor, window: Window, grid: Grid) -> Tensor:
        depth = get_head_depths(self.heads, self.layer, window.pose)
        position = project_key_positions(window.K[:, :, None], window.context_K, window.pose, depth, grid)
        return apply_urope(kv, compute_kv_angles(position, grid, kv.shape[-1]))

    def output(self, mixed: Tensor, window: Window, grid: Grid) -> Tensor:
        """The inverse rotation leaves only the values' offset from the query."""
        return super().output(apply_urope(mixed, -self.compute_own_angles(window, grid)[1]), window, grid)

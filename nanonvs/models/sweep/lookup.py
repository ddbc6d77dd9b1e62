"""Project a view's tokens into its context views at given depths, and sample features there.

Shapes: N = B F views in this pass, W window slots, D candidate depths, h x w tokens.
"""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from attention import Window
from camera import get_focal_lengths, get_pixel_centres, invert_pose
from nanonvs.models.layers import cache_on_cpu
from nanonvs.models.planes import plane_to_inverse_depth


def compute_projection(window: Window) -> Tensor:
    """K_key [R K_query⁻¹, t], as [N, W, 3, 4]: from (x, y, 1, 1 / depth) to a context image that spans -1 to 1."""
    with torch.autocast(window.pose.device.type, enabled=False):  # poses stay in float32
        K_query, K_key = window.K.flatten(0, 1)[:, None], window.context_K.flatten(0, 1)
        K_key = torch.cat([2 * K_key[..., :2, :] - K_key[..., 2:, :], K_key[..., 2:, :]], -2)
        xy, z, translation = (K_key @ invert_pose(window.pose.flatten(0, 1))[..., :3, :]).split([2, 1, 1], -1)
        xy = xy / get_focal_lengths(K_query)
        return torch.cat([xy, z - xy @ K_query[..., :2, 2:], translation], -1)


@cache_on_cpu
def _build_homogeneous_grid(device: torch.device, h: int, w: int, cells: int) -> Tensor:
    """(x, y, 1) at the centres of each token's `cells` x `cells` cells: [3, cells² h w]."""
    centres = get_pixel_centres(cells * h, cells * w, torch.empty(0, device=device))
    return F.pad(rearrange(centres, "(h i w j) xy -> xy (i j h w)", h=h, w=w, i=cells), (0, 0, 0, 1), value=1)


def apply_projection(projection: Tensor, plane: Tensor, cells: int = 1) -> Tensor:
    """The coordinates [N, W, 2, D, h, w] at which each context view sees the tokens, on `plane` [N, D, h, w].

    With `cells` above 1, the axis D holds each token's `cells` x `cells` cells, row by row, instead of candidates.
    """
    h, w = plane.shape[2:]
    with torch.autocast(plane.device.type, enabled=False):
        directions = projection[..., :3] @ _build_homogeneous_grid(plane.device, h, w, cells)
    translation, inverse_depth = projection[..., 3, None, None, None], plane_to_inverse_depth(plane)[:, None, None]
    xy, z = torch.addcmul(directions.unflatten(3, (-1, h, w)), translation, inverse_depth).split([2, 1], 2)
    # A NaN would make the gradient of `sample_features` write out of bounds, where the step should only be skipped.
    return (xy / z.clamp(min=0.02)).clamp_(-3, 3).nan_to_num_()


def project_to_context(window: Window, plane: Tensor) -> Tensor:
    return apply_projection(compute_projection(window), plane)


def compute_distance_outside(coordinates: Tensor) -> Tensor:
    """How far `coordinates` [N, W, 2, D, h, w] lie outside their image: [N, W, 1, D, h, w]."""
    x, y = coordinates.detach().abs().split(1, 2)
    return torch.maximum(x, y).sub_(0.99).clamp_(min=0)


def sample_features(features: Tensor, coordinates: Tensor, mode: str = "bilinear") -> Tensor:
    """Sample `features` [N, W, C, any, any] at `coordinates`, with border padding: [N, W, C, D, h, w]."""
    grid = coordinates.flatten(3, 4).flatten(0, 1).permute(0, 2, 3, 1)
    if grid.is_cpu or grid.is_cuda:
        samples = F.grid_sample(features.flatten(0, 1), grid, mode, padding_mode="border", align_corners=False)
    else:
        samples = grid_sample_by_gather(features.flatten(0, 1), grid, mode)
    return samples.view(*features.shape[:3], *coordinates.shape[3:])


def grid_sample_by_gather(features: Tensor, grid: Tensor, mode: str = "bilinear") -> Tensor:
    """`sample_features`'s grid_sample, for the devices that lack it or its gradient: XLA and MPS."""
    _, channels, h, w = features.shape
    x, y = grid.flatten(1, 2).unbind(2)
    columns, column_weights = _compute_taps(x, w, mode)
    rows, row_weights = _compute_taps(y, h, mode)
    index = (rows[:, :, None] * w + columns[:, None]).flatten(1)
    weights = row_weights[:, :, None] * column_weights[:, None]
    taps = features.flatten(2).gather(2, index[:, None].expand(-1, channels, -1))
    return (taps.view(-1, channels, *weights.shape[1:]) * weights[:, None]).sum((2, 3))


def _compute_taps(coordinates: Tensor, size: int, mode: str) -> tuple[Tensor, Tensor]:
    """The indices around `coordinates` [N, L] on an axis of `size` cells, and their weights: [N, 2 or 4, L] each."""
    x = ((coordinates + 1) * size / 2 - 0.5)[:, None]
    left = x.detach().floor()
    f, g = x - left, 1 - (x - left)
    weights = [g, f]
    if mode == "bicubic":  # Keys' kernel, with a = -3/4
        inner = [(1.25 * d - 2.25) * d * d + 1 for d in (f, g)]
        weights = [-0.75 * f * g * g, *inner, -0.75 * f * f * g]
    steps = torch.arange(len(weights), device=x.device)[:, None] + 1 - len(weights) // 2
    return (left.long() + steps).clamp(0, size - 1), torch.cat(weights, 1)

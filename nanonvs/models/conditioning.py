"""MetaView's geometry priors: a frozen network's features and metric depth, merged with the user's depth map.

A prior takes an image both as pixels and as latents, and reads whichever it needs. It returns features
[B, h, w, C] on the MM-DiT's token grid, and depth in metres [B, any, any]. The paper's is Depth Anything 3
(released.py). The small model's is in depth.py.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from camera import Size, build_pose, compute_rays, invert_pose, project_points, transform_points
from mmdit import Condition


def is_valid_depth(depth: Tensor) -> Tensor:
    return (depth > 0) & depth.isfinite()


def compute_mean_log_depth(depth: Tensor, mask: Tensor) -> Tensor:
    """The mean log depth [B] over `mask` [B, H, W], or 0. A median would leave an XLA graph."""
    return torch.where(mask, depth, 1).log().sum((1, 2)) / mask.sum((1, 2)).clamp(min=1)


def crop_depth(depth: Tensor | None, box: Tensor, size: Size) -> Tensor:
    """The `box` of a depth map [any, any] as [H, W], by nearest neighbour: interpolation would add false surfaces."""
    if depth is None:
        return torch.zeros(size[1], size[0])
    x, y = (
        ((low + (high - low) * (torch.arange(n) + 0.5) / n) * full).long().clamp(0, full - 1)
        for low, high, n, full in zip(box[:2], box[2:], size, depth.shape[::-1], strict=True)
    )
    return depth[y][:, x]


def crop_depths(maps: Iterable[Tensor | None], boxes: Iterable[Tensor], size: Size) -> Tensor:
    return torch.stack([crop_depth(depth, box, size) for depth, box in zip(maps, boxes, strict=True)])


def extract_source_geometry(
    networks: Mapping[str, Any], images: Tensor | None, latents: Tensor, depth: Tensor
) -> tuple[Tensor, Tensor]:
    """A source view's geometry features, and `depth` [B, H, W] with its holes filled by the monocular estimate."""
    features, estimate = networks["depth"](images, latents)
    if "features" in networks:
        features = networks["features"](images, latents)
    estimate = F.interpolate(estimate[:, None].float(), depth.shape[1:], mode="bilinear")[:, 0].clamp(min=1e-3)
    return features, fill_depth_holes(depth, estimate)[0]


def fill_depth_holes(depth: Tensor, estimate: Tensor) -> tuple[Tensor, Tensor]:
    """`depth` [B, H, W] with `estimate` times `ratio` in its holes, and `ratio` [B]: that of their geometric means."""
    valid = is_valid_depth(depth)
    ratio = compute_mean_log_depth(depth / estimate, valid).exp()
    return torch.where(valid, depth, estimate * ratio[:, None, None]), ratio


def build_condition(
    latents: Tensor, text: Tensor, features: Tensor, depth: Tensor, pose: Tensor, K: Tensor, scale: Tensor
) -> Condition:
    """The MM-DiT's inputs. `pose` [B, 4, 4] is the target camera in the source frame; K [B, 2, 3, 3] is normalized.

    `scale` [B] is the scene's typical depth in the pose's unit, or 0 if that unit is the metre already.
    """
    metres_per_unit = torch.where(scale > 0, compute_mean_log_depth(depth, is_valid_depth(depth)).exp() / scale, 1)
    with torch.autocast(pose.device.type, enabled=False):  # poses stay in float32
        w2c = invert_pose(build_pose(pose[:, :3, :3], pose[:, :3, 3] * metres_per_unit[:, None]))
    w2c = torch.stack([w2c, torch.eye(4, device=pose.device).expand_as(w2c)], 1)
    centred = torch.cat([K[..., :2], K[..., 2:] - 0.5 * (torch.arange(3, device=K.device) < 2)[:, None]], -1)
    return Condition(latents, text, features, w2c, centred, torch.stack([torch.zeros_like(depth), depth], 1))


def compute_overlap(source: Tensor, target: Tensor, K: Tensor, pose: Tensor, align: bool = False) -> float:
    """The fraction of a source's pixels that the target sees: in front of it, inside it, and within 10 % of its depth.

    Depth maps [h, w]; normalized K [2, 3, 3] of (target, source); `pose` is the target's camera in the source's frame.
    Holes in the source do not count. `align` first fits the target's scale, for a depth that is only estimated.
    """
    h, w = source.shape
    points = transform_points(invert_pose(pose), source.flatten()[:, None] * compute_rays(K[1], h, w))
    x, y = (project_points(K[0], points) * torch.tensor([w, h])).floor().T
    target_depth = target[y.nan_to_num().clamp(0, h - 1).long(), x.nan_to_num().clamp(0, w - 1).long()]
    in_frustum = (points[:, 2] > 0) & (x >= 0) & (x < w) & (y >= 0) & (y < h)
    ratio = (points[:, 2] / target_depth)[in_frustum & is_valid_depth(source).flatten() & is_valid_depth(target_depth)]
    ratio = ratio / ratio.median() if align else ratio
    return float(((ratio - 1).abs() < 0.1).sum() / is_valid_depth(source).sum().clamp(min=1))

"""Random crops that show the same part of a scene in every view. Attention costs the square of an image's area."""

import torch
import torch.nn.functional as F
from torch import Tensor

from camera import compute_relative_pose, get_focal_lengths, project_points, transform_points


def compute_crop_corners(c2w: Tensor, K: Tensor, scene_scale: float, size: Tensor, side: Tensor, u: Tensor) -> Tensor:
    """Corners [..., F, 2] in even pixels, for cameras [..., F, ...] and an image `size` and a crop `side` [2].

    u [..., 2] in [0, 1) positions the last view's crop. The others centre on its middle point at scene depth.
    """
    centre = (u * (size - side) + side / 2) / size
    point = F.pad((centre - K[..., -1, :2, 2]) / get_focal_lengths(K)[..., -1, 0, :], (0, 1), value=1.0)
    pose = compute_relative_pose(c2w, c2w[..., -1:, :, :], scene_scale)
    projected = project_points(K, transform_points(pose, point[..., None, None, :]))[..., 0, :]
    return 2 * ((projected * size - side / 2).clamp(min=0).minimum(size - side) / 2).round().long()


def crop_intrinsics(K: Tensor, corner: Tensor, size: Tensor, side: Tensor) -> Tensor:
    """The normalized K [..., 3, 3] of crops at `corner` [..., 2]."""
    rows = (K[..., :2, :] * size[:, None] - F.pad(corner[..., None].to(K.dtype), (2, 0))) / side[:, None]
    return torch.cat([rows, K[..., 2:, :]], -2)


def crop_images(images: Tensor, corner: Tensor, side: tuple[int, int]) -> Tensor:
    """[B, F, C, H, W] at corners [B, F, 2]. By index, since a slice's bounds would be constants of a compiled graph."""
    for axis, start, length in zip((4, 3), corner.unbind(2), side, strict=True):
        index = (start[..., None] + torch.arange(length, device=images.device))[:, :, None]
        shape = [length if i == axis else n for i, n in enumerate(images.shape)]
        images = images.gather(axis, index.unsqueeze(7 - axis).expand(shape))
    return images

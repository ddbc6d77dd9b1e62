"""Camera conventions, and the geometry that everything else builds on.

Axes are OpenCV's: x right, y down, z forward. A pose `c2w` [4, 4] takes camera coordinates to world
coordinates. An image spans (0, 0) to (width, height), so pixel centres lie at halves. Users give K
in pixels. Inside the project K is *normalized*, divided by width and height: the image then spans
(0, 0) to (1, 1), and resizing it changes nothing.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

Size = tuple[int, int]  # width, height


class Refusal(ValueError):
    """Bad input. The message names the file or option and the cause, in a line or two."""


@dataclass(init=False, eq=False)
class Camera:
    """A pose, and intrinsics in pixels of an image of `size`. Takes tensors, arrays or lists."""

    c2w: Tensor  # [4, 4] float64
    K: Tensor  # [3, 3] float64
    size: Size

    def __init__(self, c2w: Any, K: Any, size: Size) -> None:
        self.c2w = _convert_matrix("c2w", c2w, 4)
        self.K = _convert_matrix("K", K, 3)
        self.size = check_image_size("size", size)
        check_cameras(self.c2w[None], self.normalized_K[None], "camera")

    @property
    def normalized_K(self) -> Tensor:
        return self.K / self.K.new_tensor([*self.size, 1])[:, None]

    def cropped(self, size: Size) -> "Camera":
        """The camera of this one's central crop (see `compute_centre_crop`), which is what the models generate."""
        return Camera(self.c2w, to_pixel_intrinsics(compute_centre_crop(self.normalized_K, size)[0], size), size)


def _convert_matrix(name: str, matrix: Any, side: int) -> Tensor:
    try:
        tensor = matrix.detach().cpu() if isinstance(matrix, Tensor) else torch.from_numpy(np.array(matrix, float))
    except (TypeError, ValueError):
        raise Refusal(f"{name} must be a {side}x{side} matrix of numbers, not this {type(matrix).__name__}") from None
    if tensor.shape != (side, side):
        raise Refusal(f"{name} must be a {side}x{side} matrix, not {list(tensor.shape)}")
    return tensor.to(torch.float64, copy=True)


def check_image_size(name: str, size: Any) -> Size:
    """Any two positive whole numbers, as Python integers."""
    with suppress(TypeError, ValueError, OverflowError):
        width, height = size
        if int(width) == width > 0 and int(height) == height > 0:
            return int(width), int(height)
    raise Refusal(f"{name} must be (width, height) in positive integers, not {size!r}")


def check_cameras(c2w: Tensor, K: Tensor, where: str) -> None:
    """Refuse poses [N, 4, 4] or normalized K [N, 3, 3] that no pinhole camera has."""
    R = c2w[:, :3, :3]
    faults = {
        "the pose has a NaN or an infinite number": ~c2w.isfinite().flatten(1).all(1),
        "the pose is not rigid: its rotation is scaled or skewed": (R.mT @ R - torch.eye(3)).abs().amax((1, 2)) > 5e-3,
        "the pose is not rigid: it is a mirror image": (torch.linalg.cross(R[:, 0], R[:, 1]) * R[:, 2]).sum(1) < 0,
        "the pose's last row is not 0 0 0 1 (is it transposed?)": (c2w[:, 3] - torch.eye(4)[3]).abs().amax(1) > 1e-4,
        "the intrinsics have a NaN or an infinite number": ~K.isfinite().flatten(1).all(1),
        "K's last row is not 0 0 1 (is it transposed?)": (K[:, 2] - torch.eye(3)[2]).abs().amax(1) > 1e-4,
        "the focal length is not positive": (K[:, 0, 0] <= 0) | (K[:, 1, 1] <= 0),
        "the principal point is far outside the image (wrong units?)": (K[:, :2, 2] - 0.5).abs().amax(1) > 4,
    }
    for cause, is_invalid in faults.items():
        if is_invalid.any():
            frame = f" frame {int(is_invalid.nonzero()[0])}:" if len(is_invalid) > 1 else ""
            raise Refusal(f"{where}:{frame} {cause}")


def build_intrinsics(fx: Any, fy: Any, cx: Any, cy: Any) -> Tensor:
    """Numbers or arrays [...] to K [..., 3, 3] in float64."""
    fx, fy, cx, cy = torch.broadcast_tensors(*(torch.as_tensor(v, dtype=torch.float64) for v in (fx, fy, cx, cy)))
    zero = torch.zeros_like(fx)
    return torch.stack([fx, zero, cx, zero, fy, cy, zero, zero, zero + 1], -1).unflatten(-1, (3, 3))


def to_pixel_intrinsics(K: Tensor, size: Size) -> Tensor:
    return K * K.new_tensor([*size, 1])[:, None]


def build_pose(R: Tensor, t: Tensor) -> Tensor:
    """Rotations [..., 3, 3] and translations [..., 3] to [..., 4, 4]."""
    top = torch.cat([R, t[..., None]], -1)
    last = torch.cat([torch.zeros_like(t), torch.ones_like(t[..., :1])], -1)
    return torch.cat([top, last[..., None, :]], -2)


def invert_pose(pose: Tensor) -> Tensor:
    """The inverse of rigid transforms [..., 4, 4], in closed form (`linalg.inv` would leave an XLA graph)."""
    R, t = pose[..., :3, :3].mT, pose[..., None, :3, 3]
    return build_pose(R, -(R * t).sum(-1))  # -R t, in a form that autocast leaves in float32


def compute_relative_pose(c2w_to: Tensor, c2w_from: Tensor, scene_scale: float = 1.0) -> Tensor:
    """Transforms [..., 4, 4] from one camera's coordinates to another's, with lengths divided by `scene_scale`.

    Give it float64 poses. The world frame cancels here, so the result is safe in any precision.
    """
    R = c2w_to[..., :3, :3].mT
    return build_pose(
        R @ c2w_from[..., :3, :3], (R @ (c2w_from[..., :3, 3:] - c2w_to[..., :3, 3:]))[..., 0] / scene_scale
    )


def transform_points(pose: Tensor, points: Tensor) -> Tensor:
    """Apply poses [..., 4, 4] to points [..., L, 3]."""
    return points @ pose[..., :3, :3].mT + pose[..., None, :3, 3]


def axis_angle_to_matrix(axis_angle: Tensor) -> Tensor:
    """Rotations [..., 3, 3] about vectors [..., 3] by their length in radians."""
    axes = torch.eye(3, dtype=axis_angle.dtype).expand(*axis_angle.shape[:-1], 3, 3)
    return torch.linalg.matrix_exp(torch.linalg.cross(axes, axis_angle[..., None, :]))


def look_at(eye: Tensor, target: Tensor, down: Tensor) -> Tensor:
    """Poses [..., 4, 4] at `eye` [..., 3] that face `target`, with their y axis nearest to `down`."""
    z = torch.nn.functional.normalize(target - eye, dim=-1)
    x = torch.nn.functional.normalize(torch.linalg.cross(down.expand_as(z), z), dim=-1)
    return build_pose(torch.stack([x, torch.linalg.cross(z, x), z], -1), eye.expand_as(z))


def _get_grid_coordinates(h: int, w: int, like: Tensor) -> list[Tensor]:
    """The x of each column [w] and the y of each row [h] of a grid over the normalized image."""
    return [(torch.arange(n, dtype=like.dtype, device=like.device) + 0.5) / n for n in (w, h)]


def get_pixel_centres(h: int, w: int, like: Tensor) -> Tensor:
    """(x, y) of each cell of an h x w grid over the normalized image, row by row: [h w, 2]."""
    return torch.stack(torch.meshgrid(_get_grid_coordinates(h, w, like), indexing="xy"), -1).flatten(0, 1)


def compute_rays(K: Tensor, h: int, w: int) -> Tensor:
    """K⁻¹u for each cell u of an h x w grid: points [..., h w, 3] at depth 1 in the camera's own frame."""
    x, y = ((t - K[..., i, 2, None]) / K[..., i, i, None] for i, t in enumerate(_get_grid_coordinates(h, w, K)))
    planes = torch.broadcast_tensors(x[..., None, :], y[..., None], K.new_ones(()))
    return torch.stack(planes, -3).flatten(-2).mT  # stored a coordinate at a time, which a CPU can vectorise


def project_points(K: Tensor, points: Tensor, near: float = 1e-9) -> Tensor:
    """Points [..., L, 3] in the camera's frame to the normalized image [..., L, 2]. Depth is clamped to `near`."""
    return points[..., :2] / points[..., 2:].clamp(min=near) * get_focal_lengths(K) + K[..., None, :2, 2]


def get_focal_lengths(K: Tensor) -> Tensor:
    """(fx, fy) as [..., 1, 2], to broadcast over points."""
    return torch.stack([K[..., 0, 0], K[..., 1, 1]], -1)[..., None, :]


def compute_centre_crop(K: Tensor, size: Size) -> tuple[Tensor, Tensor]:
    """The largest central crop that has square pixels at `size`.

    Returns its normalized K [..., 3, 3] and its box (left, top, right, bottom) [..., 4] in the normalized image.
    An image is 1/fx by 1/fy wide at depth 1, however its file was stretched, so the file's size is not needed.
    """
    f = get_focal_lengths(K)[..., 0, :]
    fraction = f * K.new_tensor(size)
    fraction = fraction / fraction.amax(-1, keepdim=True)  # of the width and of the height that the crop keeps
    corner = (1 - fraction) / 2
    cropped = build_intrinsics(*(f / fraction).unbind(-1), *((K[..., :2, 2] - corner) / fraction).unbind(-1))
    return cropped, torch.cat([corner, corner + fraction], -1)


def compute_pose_distance(a: Tensor, b: Tensor, scene_scale: float = 1.0) -> Tensor:
    """Translation divided by `scene_scale`, plus the angle between optical axes, for poses [..., 4, 4]."""
    chord = (a[..., :3, 2] - b[..., :3, 2]).norm(dim=-1)  # unlike a dot product, exact for small angles
    return (a[..., :3, 3] - b[..., :3, 3]).norm(dim=-1) / scene_scale + 2 * (chord / 2).clamp(max=1).asin()

"""Cameras that are rolled about their optical axis, such as a phone that was turned between shots.

The networks match and generate only views of about the same roll. So a rolled input is rotated upright before they
see it, and a rolled target is generated upright and rotated back. The first input defines upright.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from camera import Camera, Size, axis_angle_to_matrix, build_intrinsics, build_pose, to_pixel_intrinsics

MAX_ROLL = math.radians(30)  # below this, the networks lose less than a rotated crop would
MIN_COSINE = 0.5  # of the angle between optical axes that are compared, and of a level camera's pitch


def find_roll(c2w: Tensor, references: list[Tensor]) -> float:
    """The roll in radians of c2w [4, 4] against the reference with the nearest optical axis. 0 if it is small."""
    if not references:
        return 0.0
    rotations = torch.stack(references)[:, :3, :3].mT @ c2w[:3, :3]
    R = rotations[rotations[:, 2, 2].round(decimals=6).argmax()]
    # Two level cameras that look down at an object from different sides also differ by a roll. That one stays.
    down = F.normalize(torch.linalg.cross(R.new_tensor([1, 0, 0]), R[:, 0]), dim=0)
    are_level = down[1].abs() > MIN_COSINE and down[1].sign() * (down @ R[:, 1]) > MIN_COSINE
    if are_level or R[2, 2] < MIN_COSINE:
        return 0.0
    angle = math.atan2(R[1, 0] - R[0, 1], R[0, 0] + R[1, 1])
    right_angle = round(angle / (math.pi / 2)) * math.pi / 2  # these lose no corners
    return right_angle if abs(angle - right_angle) < MAX_ROLL else angle


def remove_roll(c2w: Tensor, angle: float) -> Tensor:
    return c2w @ build_pose(axis_angle_to_matrix(c2w.new_tensor([0, 0, -angle])), c2w.new_zeros(3))


def align_rolls(c2w: Tensor) -> Tensor:
    """Input poses [N, 4, 4], upright as the networks see them."""
    upright: list[Tensor] = []
    for pose in c2w:
        upright.append(remove_roll(pose, find_roll(pose, upright)))
    return torch.stack(upright)


def build_upright_camera(camera: Camera, angle: float, size: Size, cover: bool) -> Camera:
    """A camera of `size` without the roll: the widest inside `camera`'s image, or the narrowest that covers it."""
    K, c2w = camera.normalized_K, remove_roll(camera.c2w, angle)
    rotation = (c2w[:3, :3].inverse() @ camera.c2w[:3, :3])[:2, :2]
    extent, pixels = 1 / K.diagonal()[:2], K.new_tensor(size)  # the extent is the image's size at depth 1
    focal = (pixels / (rotation.abs() @ extent)).min() if cover else (rotation.abs() @ pixels / extent).max()
    principal_point = pixels / 2 - focal * rotation @ ((0.5 - K[:2, 2]) * extent)
    return Camera(c2w, build_intrinsics(focal, focal, *principal_point), size)


def rotate_image(image: Image.Image, source: Camera, target: Camera, resample: Image.Resampling) -> Image.Image:
    """The image of `source`, as `target` sees it. The cameras differ only in roll and intrinsics."""
    rotation = source.c2w[:3, :3].inverse() @ target.c2w[:3, :3]
    affine = to_pixel_intrinsics(source.normalized_K, image.size) @ rotation @ target.K.inverse()
    return image.transform(target.size, Image.Transform.AFFINE, affine[:2].flatten().tolist(), resample)


def rotate_upright(
    image: Image.Image, camera: Camera, depth: Tensor | None, angle: float, size: Size
) -> tuple[Image.Image, Camera, Tensor | None]:
    """An input without its roll. A right `angle` keeps the whole photo, and any other a crop of the shape of `size`."""
    if not angle:
        return image, camera, depth
    focal = camera.normalized_K.diagonal()[:2]
    if angle % (math.pi / 2) == 0:
        width, height = image.width, max(1, round(float(image.width * focal[0] / focal[1])))
        size = (height, width) if angle % math.pi else (width, height)
    upright = build_upright_camera(camera, angle, size, cover=False)
    zoom = float(focal[0] * image.width / upright.K[0, 0])  # keeps the photo's resolution
    upright = upright.cropped((max(1, round(zoom * size[0])), max(1, round(zoom * size[1]))))
    if depth is not None:
        rotated = rotate_image(Image.fromarray(depth.numpy()), camera, upright, Image.Resampling.NEAREST)
        depth = torch.from_numpy(np.array(rotated))
    return rotate_image(image, camera, upright, Image.Resampling.BICUBIC), upright, depth

"""Which pixels of a generated depth map the inputs confirm, and a coloured point cloud of those pixels."""

from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from camera import Camera, compute_rays, compute_relative_pose, transform_points
from nanonvs.scenes.scale import compute_baseline, warp_image
from nanonvs.scenes.scene import Views

MIN_PARALLAX = 0.01  # a pair's baseline as a fraction of the depth. With less, any depth matches
MAX_COLOUR_ERROR = 20  # of 255, between two warped inputs, averaged over 5x5 pixels
MAX_DEPTH_SLOPE = 6  # of log depth per image side. Steeper pixels lie between two surfaces
MAX_POINT_COUNT = 500_000


class DepthMap(NamedTuple):
    depth: Tensor  # [H, W] float32: z in the poses' unit
    is_confident: Tensor  # [H, W] bool


def find_confident_pixels(depth: Tensor, camera: Camera, inputs: list[Views]) -> Tensor:
    """[H, W]: where `depth` [H, W] is smooth, and two of the `inputs`, each a single view, match at it."""
    warps = []
    for [image], [c2w], [K] in inputs:
        pose = compute_relative_pose(c2w, camera.c2w)
        image = F.interpolate(image[None].float(), depth.shape, mode="bilinear")[0]
        warps.append((c2w, *warp_image(image, K, camera.normalized_K, pose, depth.view(1, -1))))
    is_matched = torch.zeros_like(depth, dtype=torch.bool)
    for (c2w_a, image_a, in_a), (c2w_b, image_b, in_b) in combinations(warps, 2):
        error = F.avg_pool2d((image_a - image_b).abs().mean(1), 5, 1, 2, count_include_pad=False)
        has_parallax = compute_baseline(c2w_a, c2w_b) > MIN_PARALLAX * depth
        is_matched |= (in_a & in_b & has_parallax & (error < MAX_COLOUR_ERROR))[0, 0]
    log_range = sum(F.max_pool2d(sign * depth.log()[None], 3, 1, 1)[0] for sign in (1, -1))
    return is_matched & (log_range / 2 * min(depth.shape) < MAX_DEPTH_SLOPE)


class PointCloud:
    """A random sample of the confident pixels of `view_count` views, in the world frame."""

    # nerfstudio reads positions and colours. 3D Gaussian Splatting also requires normals, and ignores their values.
    PROPERTIES = {"double": ["x", "y", "z"], "float": ["nx", "ny", "nz"], "uchar": ["red", "green", "blue"]}
    VERTEX = np.dtype([("position", "<f8", 3), ("normal", "<f4", 3), ("colour", "u1", 3)])

    def __init__(self, view_count: int) -> None:
        self.points_per_view = MAX_POINT_COUNT // view_count
        self.parts: list[np.ndarray] = []

    def add_view(self, camera: Camera, image: Image.Image, depth_map: DepthMap) -> None:
        rng = np.random.default_rng(len(self.parts))
        pixels = rng.permutation(np.flatnonzero(depth_map.is_confident.numpy()))[: self.points_per_view]
        points = compute_rays(camera.normalized_K, *depth_map.depth.shape) * depth_map.depth.view(-1, 1)
        self.parts.append(vertices := np.zeros(len(pixels), self.VERTEX))
        vertices["position"] = transform_points(camera.c2w, points[torch.from_numpy(pixels)]).numpy()
        vertices["colour"] = np.asarray(image).reshape(-1, 3)[pixels]

    def write_ply(self, path: Path) -> None:
        vertices = np.concatenate(self.parts)
        properties = "".join(f"property {kind} {name}\n" for kind, names in self.PROPERTIES.items() for name in names)
        header = f"ply\nformat binary_little_endian 1.0\nelement vertex {len(vertices)}\n{properties}end_header\n"
        path.write_bytes(header.encode() + vertices.tobytes())

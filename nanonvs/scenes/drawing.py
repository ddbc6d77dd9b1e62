"""A drawing of a scene's cameras."""

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw

from camera import compute_rays, compute_relative_pose, transform_points
from nanonvs.scenes.scene import Scene

# A panel's title, its horizontal and vertical axes, and the vertical axis's sign.
PANELS = ("from above", 0, 2, -1), ("from the side", 2, 1, 1), ("from behind", 0, 1, 1)


def draw_cameras(scene: Scene, side: int = 480) -> Image.Image:
    """The frustums in the first camera's frame, in three panels of `side` pixels. Blue is first, red is last."""
    poses = compute_relative_pose(scene.c2w[scene.posed[0]], scene.c2w[scene.posed])
    length = 0.08 * (float(poses[:, :3, 3].norm(dim=1).max()) or 1.0)
    corners = compute_rays(scene.K[scene.posed], 2, 2)[:, [0, 1, 3, 2]] * torch.tensor([2, 2, 1])
    points = transform_points(poses, F.pad(length * corners, (0, 0, 1, 0)))  # [N, the centre and four corners, 3]
    low, high = points.amin((0, 1)), points.amax((0, 1))
    points = (points - (low + high) / 2) / (high - low).max() * 0.9 * side
    canvas = Image.new("RGB", (len(PANELS) * side, side), "white")
    draw = ImageDraw.Draw(canvas)
    for panel, (title, x, y, sign) in enumerate(PANELS):
        draw.text((panel * side + 8, 8), title, fill="black")
        for i, frustum in enumerate(points.tolist()):
            xy = [(p[x] + (panel + 0.5) * side, sign * p[y] + side / 2) for p in frustum]
            red = 255 * i // max(len(points) - 1, 1)
            draw.line([xy[j] for j in (0, 1, 2, 0, 3, 4, 0, 1, 4, 3, 2)], fill=(red, 60, 255 - red))
    return canvas

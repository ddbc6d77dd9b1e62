"""Two model-free baselines. They are for comparison only: no model output contains their pixels."""

import torch
from torch import Tensor

from camera import compute_relative_pose
from nanonvs.scenes.scale import compute_baseline, warp_image
from nanonvs.scenes.scene import Views

DEPTH_CANDIDATE_COUNT = 60  # log-spaced, from 1 to 100 baselines
MIN_OVERLAP = 0.2


def find_nearest_input(inputs: Views, c2w: Tensor) -> int:
    return int((inputs.c2w[:, :3, 3] - c2w[:3, 3]).norm(dim=1).argmin())


def copy_nearest_input(inputs: Views, c2w: Tensor, K: Tensor) -> Tensor:
    """For each target camera c2w [T, 4, 4], the input whose camera is nearest, as uint8 [T, 3, H, W]."""
    return inputs.images[[find_nearest_input(inputs, pose) for pose in c2w]]


def _warp_input(
    inputs: Views, index: int, c2w: Tensor, K: Tensor, depth: Tensor, scene_scale: float
) -> tuple[Tensor, Tensor]:
    pose = compute_relative_pose(inputs.c2w[index], c2w, scene_scale)
    return warp_image(inputs.images[index].float(), inputs.K[index], K, pose, depth)


def _find_best_depth(inputs: Views, baseline: float) -> Tensor:
    """The depth, in baselines, that minimizes the photometric error between the first two inputs in both directions."""
    depths = torch.logspace(0, 2, DEPTH_CANDIDATE_COUNT)[:, None]
    errors = torch.zeros(DEPTH_CANDIDATE_COUNT)
    for target, source in ((0, 1), (1, 0)):
        warped, visible = _warp_input(inputs, source, inputs.c2w[target], inputs.K[target], depths, baseline)
        overlap = visible.float().mean((1, 2, 3))
        difference = ((warped - inputs.images[target]).abs() * visible).mean((1, 2, 3)) / overlap
        errors += torch.where(overlap > MIN_OVERLAP, difference, torch.inf)
    return depths[errors.argmin(), None]


def warp_through_plane(inputs: Views, c2w: Tensor, K: Tensor) -> Tensor:
    """The inputs, warped through one fronto-parallel plane and blended by inverse squared camera distance.

    With one input the plane is at infinity.
    """
    input_count = len(inputs.c2w)
    baseline = compute_baseline(inputs.c2w[0], inputs.c2w[1]) if input_count > 1 else 0
    depth = _find_best_depth(inputs, baseline) if baseline else torch.tensor([[1e9]])
    predicted = []
    for target_c2w, target_K in zip(c2w, K, strict=True):
        warps = (_warp_input(inputs, i, target_c2w, target_K, depth, baseline or 1) for i in range(input_count))
        warped, visible = map(torch.cat, zip(*warps, strict=True))
        distance = (inputs.c2w[:, :3, 3] - target_c2w[:3, 3]).norm(dim=1)
        view_weight = ((distance.min() + 1e-30) / (distance + 1e-30)).square().float()
        weight = (visible + 1e-4) * view_weight[:, None, None, None]  # where no input is visible, borders extend
        predicted.append((weight * warped).sum(0) / weight.sum(0))
    return torch.stack(predicted).round().byte()


BASELINES = {"copy": copy_nearest_input, "plane": warp_through_plane}  # by their names in a report

"""MetaView's pairs, for training and evaluation: a source and a target that are far apart and still overlap."""

from functools import cache

import torch
from torch import Tensor

from camera import Size, compute_centre_crop, compute_relative_pose
from nanonvs.architectures import Networks
from nanonvs.errors import Refusal
from nanonvs.models.conditioning import compute_mean_log_depth, compute_overlap, crop_depth, is_valid_depth
from nanonvs.scenes.clip_cache import get_clip_depth
from nanonvs.scenes.scene import Scene
from vae import to_float

MAX_FRAME_GAP = 39  # the authors' code draws gaps of 20 to 39 frames, and smaller ones in short clips
FRAME_GAP_RANGE = 19
MAX_NEAREST_DEPTH = 50.0  # metres
MAX_TRANSLATION = 100.0  # metres
OVERLAP_SIZE = (32, 32)
ESTIMATOR_WIDTH, ESTIMATOR_STRIDE = 128, 16


class PairEvaluator:
    """Measures pairs of a clip's frames. Without depth maps it uses `estimator`: a "vae" and a "depth" network."""

    def __init__(self, scene: Scene, size: Size, estimator: Networks) -> None:
        self.scene, self.size, self.estimator = scene, size, estimator
        self.K, self.boxes = compute_centre_crop(scene.K, size)
        self.depth = cache(scene.depth)
        self._get_coarse_depth = cache(self._compute_coarse_depth)

    @torch.no_grad()
    def _compute_coarse_depth(self, frame: int) -> tuple[Tensor, float]:
        """A depth map of OVERLAP_SIZE in the poses' unit, and that unit in metres."""
        if (depth := self.depth(frame)) is not None:
            return crop_depth(depth, self.boxes[frame], OVERLAP_SIZE), 1.0
        height = ESTIMATOR_STRIDE * max(1, round(ESTIMATOR_WIDTH / ESTIMATOR_STRIDE * self.size[1] / self.size[0]))
        images = to_float(self.scene.views([frame], (ESTIMATOR_WIDTH, height)).images)
        _, estimate = self.estimator["depth"](images, self.estimator["vae"].encode(images))
        metres = float(compute_mean_log_depth(estimate, is_valid_depth(estimate)).exp()) / get_clip_depth(self.scene)
        return crop_depth(estimate[0] / metres, torch.tensor([0, 0, 1, 1]), OVERLAP_SIZE), metres

    def compute_pose(self, target: int, source: int) -> Tensor:
        return compute_relative_pose(self.scene.c2w[source], self.scene.c2w[target]).float()

    def compute_overlap(self, target: int, source: int) -> float:
        depths = self._get_coarse_depth(source)[0], self._get_coarse_depth(target)[0]
        is_estimated = self.depth(source) is None or self.depth(target) is None
        K = self.K[[target, source]].float()
        return compute_overlap(*depths, K, self.compute_pose(target, source), align=is_estimated)

    def is_valid_pair(self, target: int, source: int, min_overlap: float) -> bool:
        """The paper's filters, which need depth. Those on depth alone reject the whole clip."""
        if not self.estimator and any(self.depth(frame) is None for frame in (target, source)):
            return True
        for frame in (target, source):
            coarse, metres = self._get_coarse_depth(frame)
            if (depth := self.depth(frame)) is not None and not depth.isfinite().all():
                raise Refusal(f"{self.scene.name}: its depth has NaN or infinite values")
            if is_valid_depth(coarse).any() and metres * coarse[is_valid_depth(coarse)].min() > MAX_NEAREST_DEPTH:
                raise Refusal(f"{self.scene.name}: nothing in view is nearer than {MAX_NEAREST_DEPTH:g} m")
        is_near = metres * self.compute_pose(target, source)[:3, 3].norm() <= MAX_TRANSLATION
        return bool(is_near) and (not min_overlap or self.compute_overlap(target, source) >= min_overlap)


def draw_pairs(
    evaluator: PairEvaluator, count: int, generator: torch.Generator, min_overlap: float = 0.3
) -> list[tuple[int, int]]:
    """(target, source) frames. Unlike in the authors' code the target may come first, which doubles the data."""
    frames = evaluator.scene.present
    max_gap = min(MAX_FRAME_GAP, len(frames) - 1)
    rejected_count = 0
    pairs: list[tuple[int, int]] = []
    while len(pairs) < count:
        min_gap = max(1, (max_gap - FRAME_GAP_RANGE) >> (rejected_count // 4))  # halves after every 4 rejections
        gap = int(torch.randint(min_gap, max_gap + 1, (), generator=generator))
        first = int(torch.randint(len(frames) - gap, (), generator=generator))
        a, b = frames[first], frames[first + gap]
        pair = (a, b) if torch.rand((), generator=generator) < 0.5 else (b, a)
        if evaluator.is_valid_pair(*pair, min_overlap):
            pairs.append(pair)
        elif (rejected_count := rejected_count + 1) > 24 + 8 * len(pairs):
            raise Refusal(f"{evaluator.scene.name}: no pair overlaps by {min_overlap:.0%} within {MAX_TRANSLATION:g} m")
    return pairs

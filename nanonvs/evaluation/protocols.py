"""Evaluation protocols: which frames of a scene are the inputs and the targets, and how images are resized."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from camera import Size, build_intrinsics, compute_centre_crop
from nanonvs.errors import Refusal
from nanonvs.evaluation.pairs import MAX_FRAME_GAP, PairEvaluator
from nanonvs.scenes.scene import Scene, Views, crop_and_resize, to_tensor
from nanonvs.scenes.splits import check_frames

OVERLAP_RANGES = {"easy": (0.8, 1.0), "medium": (0.5, 0.8), "hard": (0.0, 0.5)}  # (low, high]
PAIRS_PER_SCENE = 4
PAIR_CANDIDATE_FRAMES = 12
MAX_PIXEL_ASPECT_ERROR = 0.005  # an image whose K implies more was stretched when it was stored


class EvaluationCase(NamedTuple):
    """One rollout. Its targets are generated in this order."""

    inputs: list[int]
    targets: list[int]


def select_by_index(scene: Scene, entry: Any) -> EvaluationCase:
    """pixelSplat's: the scene's entry in an evaluation index, which counts the rows of the full clip."""
    keys = "context", "target"
    if not isinstance(entry, dict) or not all(isinstance(entry.get(key), list) and entry[key] for key in keys):
        raise Refusal(f"{scene.name}: the index gives it no context and target")
    return EvaluationCase(*(check_frames(entry[key], len(scene.files), scene.name) for key in keys))


def select_by_count(scene: Scene, input_count: int, frame_count: int) -> EvaluationCase:
    """CausNVS's N-to-M: `frame_count` evenly spaced frames, of which `input_count` evenly spaced ones are inputs."""
    if frame_count > len(scene.present):
        raise Refusal(f"{scene.name}: --views needs {frame_count} images, but it has {len(scene.present)}")
    frames = _subsample_evenly(scene.present, frame_count)
    inputs = _subsample_evenly(frames, input_count)
    return EvaluationCase(inputs, [frame for frame in frames if frame not in inputs])


def select_by_overlap(evaluator: PairEvaluator, difficulty: str) -> list[EvaluationCase]:
    """MetaView's: pairs of evenly spaced frames whose overlap is in the range of `difficulty`."""
    low, high = OVERLAP_RANGES[difficulty]
    frames = _subsample_evenly(list(enumerate(evaluator.scene.present)), PAIR_CANDIDATE_FRAMES)
    pairs = [(source, target) for i, source in frames for j, target in frames if 0 < j - i <= MAX_FRAME_GAP]
    pairs = [(source, target) for source, target in pairs if low < evaluator.compute_overlap(target, source) <= high]
    if not pairs:
        raise Refusal(f"{evaluator.scene.name}: it has no {difficulty} pair, with an overlap in ({low}, {high}]")
    return [EvaluationCase([source], [target]) for source, target in _subsample_evenly(pairs, PAIRS_PER_SCENE)]


def _subsample_evenly[T](items: list[T], count: int) -> list[T]:
    return [items[i] for i in torch.linspace(0, len(items) - 1, min(count, len(items))).round().int()]


class Scoring(NamedTuple):
    """The crop and resize that both inputs and ground truth go through, and the SSIM window."""

    description: str
    filter: Image.Resampling
    gaussian_ssim: bool = False
    width_multiple: int = 0  # if set, the image is resized to a multiple of this width, then cropped at whole pixels

    def resample(self, image: Image.Image, box: Tensor, size: Size) -> Tensor:
        """The normalized `box` of an image as uint8 [3, H, W]. A box filter cannot enlarge, so bicubic does that."""
        use_bicubic = self.filter == Image.Resampling.BOX and float(box[2] - box[0]) * image.width < size[0]
        return crop_and_resize(image, box, size, Image.Resampling.BICUBIC if use_bicubic else self.filter)

    def resize(self, image: Image.Image, size: Size, K: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The protocol's crop as uint8 [3, H, W], and its normalized box [4]. Without K, pixels are square."""
        K = build_intrinsics(1 / image.width, 1 / image.height, 0.5, 0.5) if K is None else K
        if not self.width_multiple:
            box = compute_centre_crop(K, size)[1]
            return self.resample(image, box, size), box
        width, height = size
        aspect = float(K[1, 1] / K[0, 0])
        if abs(image.width / image.height / aspect - 1) < MAX_PIXEL_ASPECT_ERROR:
            aspect = image.width / image.height
        scaled_width = max(width, round(height * aspect / self.width_multiple) * self.width_multiple)
        scaled_height = max(height, round(width / aspect))
        left, top = (scaled_width - width) // 2, (scaled_height - height) // 2
        pixel_box = left, top, left + width, top + height
        cropped = image.resize((scaled_width, scaled_height), self.filter).crop(pixel_box)
        return to_tensor(cropped), K.new_tensor(pixel_box) / K.new_tensor([scaled_width, scaled_height] * 2)

    def resize_centre(self, image: Image.Image, size: Size) -> Tensor:
        """The exact central crop of an image with square pixels, not rounded to whole pixels."""
        return self._replace(width_multiple=0).resize(image, size)[0]

    def load_views(self, scene: Scene, frames: Sequence[int], size: Size) -> tuple[Views, Tensor]:
        """The frames after `resize`, and their boxes [V, 4]."""
        c2w, K = scene.c2w[list(frames)], scene.K[list(frames)]
        crops = [self.resize(image, size, k) for image, k in zip(scene.photos(frames, None), K, strict=True)]
        images, boxes = map(torch.stack, zip(*crops, strict=True))
        left, top, right, bottom = boxes.T
        return Views(images, c2w, build_intrinsics(right - left, bottom - top, left, top).inverse() @ K), boxes


SCORINGS = {
    "box": Scoring("central crop, box filter, uniform 7x7 SSIM", Image.Resampling.BOX),
    "pixelsplat": Scoring("pixelSplat's crop, Lanczos, Gaussian 11x11 SSIM", Image.Resampling.LANCZOS, True, 1),
    "lvsm": Scoring("LVSM's crop, Lanczos, Gaussian 11x11 SSIM", Image.Resampling.LANCZOS, True, 8),
}

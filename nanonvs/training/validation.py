"""Validation of a run's EMA weights: their loss on fixed examples, and views generated as sample.py does."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from camera import Size, compute_centre_crop, compute_pose_distance
from nanonvs.causnvs import Stream
from nanonvs.errors import Refusal
from nanonvs.evaluation import baselines
from nanonvs.metaview import MetaView
from nanonvs.models.conditioning import crop_depths
from nanonvs.scenes.clip_cache import get_clip_depth
from nanonvs.scenes.scene import Scene, to_tensor
from nanonvs.training.batches import ExampleDataset, collate_examples
from nanonvs.training.engine import Engine
from nanonvs.training.tasks import Task
from vae import to_float, to_uint8

MAX_CASES = 6  # rows of the contact sheet
TARGETS_PER_CASE = 3
MAX_POSE_DISTANCE = 0.5  # how far a case's camera travels, in scene depths plus radians


class ValidationCase(NamedTuple):
    """Images as uint8 [N, 3, H, W]."""

    inputs: Tensor
    ground_truth: Tensor
    predicted: Tensor
    nearest_inputs: Tensor | None = None  # the nearest input to each view


@torch.no_grad()
def compute_mean_loss(task: Task, network: Callable, examples: ExampleDataset, count: int, engine: Engine) -> float:
    """The whole training loss, extra terms included, on the first `count` examples."""
    total = 0.0
    for n in range(count):
        batch = collate_examples([examples[n]], task.networks.get("vae"))
        with engine.autocast():
            total += float(task.compute_loss(network, {name: t.to(engine.device) for name, t in batch.items()}))
    return total / count


def select_frames(scene: Scene, seed: int) -> list[int]:
    """Up to TARGETS_PER_CASE + 2 frames, evenly spaced in a segment of the clip whose ends still overlap."""
    frames = scene.present
    first = int(torch.randint(max(1, len(frames) // 2 - 1), (), generator=torch.Generator().manual_seed(seed)))
    distances = compute_pose_distance(scene.c2w[frames[first:]], scene.c2w[frames[first]], get_clip_depth(scene))
    near_count = int((distances <= MAX_POSE_DISTANCE).cumprod(0).sum())
    segment = frames[first : first + max(3, near_count)]
    indices = torch.linspace(0, len(segment) - 1, min(len(segment), TARGETS_PER_CASE + 2)).round().int()
    return [segment[i] for i in indices]


def _generate_novel_views(model: Stream | MetaView, size: Size, scene: Scene, seed: int) -> ValidationCase:
    """CausNVS gets both ends of a segment, and MetaView its first frame."""
    frames = select_frames(scene, seed)
    inputs = [frames[0], frames[-1]] if isinstance(model, Stream) and len(frames) > 2 else frames[:1]
    targets = [frame for frame in frames if frame not in inputs][:TARGETS_PER_CASE]
    model.reset(get_clip_depth(scene), seed=seed)
    for frame, image in zip(inputs, scene.photos(inputs, max(size)), strict=True):
        model.observe(image, scene.camera(frame), scene.depth(frame))
    predicted = torch.stack([to_tensor(model.generate(scene.camera(frame))) for frame in targets])
    input_views, expected = scene.views(inputs, size), scene.views(targets, size)
    nearest_inputs = baselines.copy_nearest_input(input_views, expected.c2w, expected.K)
    return ValidationCase(input_views.images, expected.images, predicted, nearest_inputs)


def _predict_single_views(
    networks: dict[str, Any], trained_name: str, device: torch.device, size: Size, scene: Scene, seed: int
) -> ValidationCase:
    """What the autoencoder or the depth network predicts for single images. Near is white."""
    frames = select_frames(scene, seed)[:TARGETS_PER_CASE]
    images = scene.views(frames, size).images
    latents = networks["vae"].encode(to_float(images.to(device)))
    if trained_name == "vae":
        return ValidationCase(images[:0], images, to_uint8(networks["vae"].decode(latents)).cpu())
    expected = crop_depths(map(scene.depth, frames), compute_centre_crop(scene.K[frames], size)[1], size)[:, None]
    predicted = F.interpolate(networks["depth"](None, latents)[1][:, None].cpu(), size[::-1], mode="bilinear")
    depth_images = (to_uint8(3 / depth.clamp(min=0.1) - 1).expand_as(images) for depth in (expected, predicted))
    return ValidationCase(images[:1], *depth_images)


@torch.no_grad()
def run_validation(
    task: Task, network: Any, examples: ExampleDataset, count: int, engine: Engine, psnr: Callable
) -> tuple[dict[str, float], list[ValidationCase]]:
    """The scores for the log, and the images that they measure. Every process calls it."""
    networks: Any = {**task.networks, task.trained_name: network}
    size = examples.size
    precision = "bf16" if engine.dtype == torch.bfloat16 else "fp32"
    device = "xla" if engine.device.type == "xla" else str(engine.device)
    options: dict[str, Any] = {"size": size, "device": device, "precision": precision, "compile": False}
    if task.trained_name == "unet":
        predict = partial(_generate_novel_views, Stream(network, networks["vae"], **options))
    elif task.trained_name == "mmdit":
        predict = partial(_generate_novel_views, MetaView(networks, **options))
    else:
        predict = partial(_predict_single_views, networks, task.trained_name, engine.device)
    scores = {"val_loss": compute_mean_loss(task, network, examples, count, engine)}
    cases = []
    for n in range(min(count, MAX_CASES)):
        with suppress(Refusal):  # an unreadable image removes its row from every validation
            cases.append(predict(size, examples.scenes[n % len(examples.scenes)], n))
    if cases and task.trained_name != "depth":
        scores["val_psnr"] = float(torch.cat([psnr(case.predicted, case.ground_truth) for case in cases]).mean())
    copy_scores = [psnr(case.nearest_inputs, case.ground_truth) for case in cases if case.nearest_inputs is not None]
    if copy_scores:
        scores["copy_psnr"] = float(torch.cat(copy_scores).mean())
    return scores, cases

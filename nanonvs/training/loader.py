"""A run's data: its scenes, and the stream of micro-batches that each process gets from them or from the pool."""

import os
import sys
from argparse import Namespace
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset
from tqdm import tqdm

from camera import Size
from nanonvs.errors import Refusal
from nanonvs.files import open_atomic
from nanonvs.models.sweep.network import Patches
from nanonvs.pretrained.released import ExternalModel
from nanonvs.scenes import dataset
from nanonvs.scenes.posecheck import check_scene_sample
from nanonvs.synthetic.dataset import RoomDataset
from nanonvs.synthetic.pool import RoomPool
from nanonvs.synthetic.rooms import FIRST_HELD_OUT_SEED
from nanonvs.training.batches import ExampleDataset, collate_examples, compute_latents_key, load_examples
from nanonvs.training.engine import Engine
from nanonvs.training.run_directory import RunDirectory
from nanonvs.training.startup import RunPlan
from nanonvs.training.tasks import Batch, Task

HELD_OUT_ROOMS = 16
EXAMPLES_PER_NEW_ROOM = 4  # the pool grows at this rate, so that training starts before all rooms are rendered
MAX_WORKERS = 8


def compute_step_seed(seed: int, step: int) -> int:
    return int(np.random.default_rng([seed, step, 2]).integers(2**63))


def print_pose_warnings(scenes: dataset.IndexedScenes) -> None:
    for warning in check_scene_sample(len(scenes), scenes.__getitem__):
        print(warning, file=sys.stderr)


def write_held_out_names(directory: RunDirectory, keep: bool) -> None:
    if not (keep and directory.held_out.exists()):
        with open_atomic(directory.held_out) as file:
            file.writelines(os.fsencode(f"{e.name}\n") for e in dataset.read_entries(directory.index, "held_out"))


class BatchLoader:
    def __init__(self, args: Namespace, plan: RunPlan, task: Task, engine: Engine, resuming: bool) -> None:
        """Call it while the task's frozen networks are on the host, in float32."""
        self.args = args
        self.recipe = recipe = plan.recipe
        self.task = task
        self.engine = engine
        self.replaced_count = 0  # of this process's examples
        if recipe.batch % engine.device_count:
            raise Refusal(f"--batch {recipe.batch} is not a multiple of the {engine.device_count} devices")
        # A step's examples are split between processes, and each one's part into micro-batches that accumulate.
        self.per_rank_batch_size = recipe.batch // engine.world_size
        chips = engine.device_count // engine.world_size
        sizes = range(chips, chips * recipe.micro_batch + 1, chips)
        self.micro_batch_size = max(n for n in sizes if self.per_rank_batch_size % n == 0)
        self.accumulation_steps = self.per_rank_batch_size // self.micro_batch_size

        if 0 < recipe.pool_side < 16 or recipe.pool_side % 2:
            raise Refusal(f"--pool-side must be 0, or even and at least 16, not {recipe.pool_side}")
        self.uses_pool = bool(recipe.pool_side) and not args.real
        needs_workers = args.real or (self.uses_pool and engine.device.type == "cuda")
        default_workers = min(MAX_WORKERS, (os.cpu_count() or 1) // 2) if needs_workers else 0
        self.workers = default_workers if args.workers is None else args.workers
        scenes, held_out = self._open_scenes(RunDirectory(args.out), resuming)
        latents_key = self._get_latents_key(plan)
        self.examples = ExampleDataset(scenes, task.draw, recipe.image_size, args.seed, latents_key)
        self.held_out = ExampleDataset(held_out, task.draw, recipe.image_size, 0, latents_key)

    def _open_scenes(self, directory: RunDirectory, resuming: bool) -> tuple[ConcatDataset, ConcatDataset]:
        """The scenes to train on, and those to validate on."""
        args, recipe, engine = self.args, self.recipe, self.engine
        index = directory.index
        parts: list[tuple[Any, Any]] = []
        if args.real:
            sources = args.real, args.data_root, args.frames_root, args.exclude
            engine.run_on_rank_zero(partial(dataset.write_index, index, *sources, resuming))
            if not index.exists():
                raise Refusal(f"--out {args.out}: every machine of a run must see the same directory")
            engine.print_on_rank_zero(dataset.summarize_index(index))
            scenes = dataset.IndexedScenes(index, "train")
            if not (args.trust_poses or resuming):
                engine.run_on_rank_zero(partial(print_pose_warnings, scenes))
            engine.run_on_rank_zero(partial(write_held_out_names, directory, resuming))
            parts.append((scenes, dataset.IndexedScenes(index, "held_out")))
        if "synthetic" in args.dataset:
            device = "cpu" if self.workers or engine.device.type == "xla" else engine.device
            rooms = RoomDataset(range(recipe.rooms), recipe.size, device, recipe.rough, recipe.furnished)
            held_out_seeds = range(FIRST_HELD_OUT_SEED, FIRST_HELD_OUT_SEED + HELD_OUT_ROOMS)
            parts.append((rooms, replace(rooms, seeds=held_out_seeds, device="cpu")))
        train, held_out = (ConcatDataset[Any](part) for part in zip(*parts, strict=True))
        if recipe.validate and not len(held_out):
            engine.print_on_rank_zero("no scene is left to hold out, so validation uses the training scenes")
        return train, held_out if len(held_out) else train

    def _get_latents_key(self, plan: RunPlan) -> str | None:
        """The latent cache's key, or None if the run does not use that cache."""
        args, networks = self.args, self.task.networks
        # With real clips or a single noisy target, the cache would encode more views than it saves.
        is_default = (
            not args.real and not self.uses_pool and (plan.architecture.task == "causnvs" or args.preset == "paper")
        )
        needs_pixels = args.model == "vae" or any(isinstance(n, ExternalModel | Patches) for n in networks.values())
        if needs_pixels or not (is_default if args.cache_latents is None else args.cache_latents):
            return None
        return compute_latents_key(networks["vae"], self.recipe.image_size, self.engine.dtype)

    def iterate_batches(self, completed_steps: int) -> Generator[Batch]:
        """This process's micro-batches for the steps after `completed_steps`, on its devices. Close it when done."""
        steps = range(completed_steps, self.recipe.steps)
        with closing(self._iterate_pool(steps) if self.uses_pool else self._iterate_scenes(steps)) as batches:
            for batch in batches:
                yield {name: self.engine.move_batch(t) for name, t in batch.items()}

    def _list_micro_batches(self, first: int) -> list[range]:
        """This process's example indices, for a step whose global batch starts at `first`."""
        first += self.engine.rank * self.per_rank_batch_size
        starts = range(first, first + self.per_rank_batch_size, self.micro_batch_size)
        return [range(start, start + self.micro_batch_size) for start in starts]

    def _iterate_scenes(self, steps: range) -> Generator[Batch]:
        indices = (part for step in steps for part in self._list_micro_batches(step * self.recipe.batch))
        reported_causes: set[str] = set()
        with closing(load_examples(self.examples, indices, self.workers)) as loader:
            for count, examples in enumerate(loader):
                for cause in {cause for example in examples for cause in example.skipped} - reported_causes:
                    reported_causes.add(cause)
                    tqdm.write(f"replaced an example: {cause}", sys.stderr)
                self.replaced_count += sum(bool(example.skipped) for example in examples)
                if count % self.accumulation_steps == 0:  # for the perceptual loss's crop
                    torch.manual_seed(compute_step_seed(self.args.seed, steps[count // self.accumulation_steps]))
                yield collate_examples(examples, self.task.networks.get("vae"))

    def _iterate_pool(self, steps: range) -> Generator[Batch]:
        """Every process draws the whole global batch and takes its part, so the number of devices changes nothing."""
        recipe, device = self.recipe, self.engine.device
        device = device if device.type == "cuda" else torch.device("cpu")
        capacity = min(recipe.rooms, 1 + recipe.steps * recipe.batch // EXAMPLES_PER_NEW_ROOM)
        with closing(RoomPool(capacity, recipe.pool_side, device, self.workers * (self.engine.rank == 0))) as pool:
            for step in steps:
                pool.grow(1 + step * recipe.batch // EXAMPLES_PER_NEW_ROOM)
                torch.manual_seed(compute_step_seed(self.args.seed, step))
                batch = self.task.draw_from_pool(pool, recipe.batch, self._get_image_size(step))
                for part in self._list_micro_batches(0):
                    yield {name: t[part.start : part.stop] for name, t in batch.items()}

    def _get_image_size(self, step: int) -> Size:
        width, height = self.recipe.image_size
        is_wide = self.recipe.wide_every and (step + 1) % self.recipe.wide_every == 0
        return 16 * round(height / 9) if is_wide else width, height

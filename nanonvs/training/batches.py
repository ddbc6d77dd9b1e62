"""Training examples from scenes, loaded by worker processes, with an optional cache of each clip's latents.

Example n of a run (n = step x batch + index) depends only on the seed and n: its clip, frames, noise,
and its replacement if an image is unreadable. Workers, processes and restarts therefore change nothing.
"""

import io
import pickle
import signal
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from camera import Size
from nanonvs.device import configure_allocator, exit_with_parent
from nanonvs.errors import Refusal
from nanonvs.files import compute_digest, load_cached, save_cached
from nanonvs.scenes.clip_cache import get_cache_path
from nanonvs.scenes.scene import Scene
from nanonvs.training.tasks import Batch
from vae import Autoencoder, to_float

MAX_ATTEMPTS = 200  # to draw a usable example
SAME_CLIP_ATTEMPTS = 3  # after these, each attempt draws another clip


class SceneSequence(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, i: int, /) -> Scene: ...


@dataclass
class Example:
    """A task's tensors. Among them "frames" [F] names the views, and "images" or "latents" holds them."""

    tensors: Batch
    skipped: list[str] = field(default_factory=list)  # why earlier draws were replaced
    uncached: tuple[Path, list[int], Tensor] | None = None  # a whole clip to encode first: file, frames, images


@lru_cache(maxsize=2)
def _get_epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


@dataclass
class ExampleDataset(Dataset):
    scenes: SceneSequence
    draw: Callable[[Scene, torch.Generator], Batch]  # the task's random choices for one clip
    size: Size
    seed: int
    latents: str | None = None  # `compute_latents_key` to use the latent cache

    def __getitem__(self, n: int) -> Example:
        epoch, position = divmod(n, len(self.scenes))
        clip_index = _get_epoch_order(self.seed, epoch, len(self.scenes))[position]
        skipped: list[str] = []
        for attempt in range(MAX_ATTEMPTS):
            rng = np.random.default_rng([self.seed, n, attempt, 1])
            if attempt >= SAME_CLIP_ATTEMPTS:
                clip_index = rng.integers(len(self.scenes))
            try:
                scene = self.scenes[int(clip_index)]
                generator = torch.Generator().manual_seed(int(rng.integers(2**63)))
                example = self._load_example(scene, self.draw(scene, generator))
                example.skipped = skipped
                return example
            except (ValueError, OSError) as error:
                skipped.append(str(error))
        return Example({}, skipped)

    def _load_example(self, scene: Scene, tensors: Batch) -> Example:
        frames = tensors["frames"].tolist()
        if not self.latents:
            return Example({**tensors, "images": scene.views(frames, self.size).images})
        path = get_cache_path(self.latents, scene)
        if cached := load_cached(path):
            readable = cached["frames"]
            uncached = None
            tensors["latents"] = cached["latents"]
        else:
            readable, views = scene.load_readable_views(scene.present, self.size)
            uncached = path, readable, views.images
        if unreadable := set(frames) - set(readable):
            raise Refusal(f"{scene.name}: {scene.files[min(unreadable)]} does not decode")
        tensors["rows"] = torch.tensor([readable.index(frame) for frame in frames])
        return Example(tensors, uncached=uncached)


def compute_latents_key(vae: Autoencoder, size: Size, dtype: torch.dtype) -> str:
    """Latents of another autoencoder, crop or precision are cached in another directory."""
    return "latents/" + compute_digest(vae.config, size, dtype, *(t.float() for t in vae.state_dict().values()))


@torch.no_grad()
def collate_examples(examples: list[Example], vae: Autoencoder | None) -> Batch:
    """Stack examples on the host. A clip that the cache lacks is encoded here, in the process that has the device."""
    for example in examples:
        if not example.tensors:
            raise Refusal(f"no usable clip in {len(example.skipped)} draws. The last: {example.skipped[-1]}")
        if example.uncached and vae:
            path, frames, images = example.uncached
            device = next(vae.parameters()).device
            # One image at a time: a fixed shape, and the same latents whatever else is in the clip.
            latents = torch.cat([vae.encode(to_float(image[None].to(device))).half().cpu() for image in images])
            save_cached(path, {"frames": frames, "latents": latents})
            example.tensors["latents"] = latents
        if "rows" in example.tensors:
            example.tensors["latents"] = example.tensors["latents"][example.tensors.pop("rows")]
    return torch.utils.data.default_collate([example.tensors for example in examples])


def _init_worker(worker: int) -> None:
    """A worker ignores signals, so that the trainer can finish its step. It exits when the trainer does."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    configure_allocator()
    exit_with_parent()


class _TensorPickler(pickle.Pickler):
    """Sends tensors as bytes. A DataLoader would spend a file descriptor and some shared memory on each."""

    def reducer_override(self, value: Any) -> Any:
        return (torch.from_numpy, (value.numpy(),)) if isinstance(value, Tensor) else NotImplemented


def _serialize_examples(examples: list[Example]) -> bytes:
    _TensorPickler(buffer := io.BytesIO(), protocol=5).dump(examples)
    return buffer.getvalue()


def load_examples(examples: ExampleDataset, indices: Iterable[Any], workers: int) -> Generator[list[Example]]:
    """The examples of each list of indices, decoded ahead by `workers` processes.

    Close it when done. The workers ignore SIGTERM, so Python would wait for them for ever as it exits.
    """
    loader = DataLoader(
        examples,
        batch_sampler=indices,
        num_workers=workers,
        collate_fn=_serialize_examples if workers else list,
        worker_init_fn=_init_worker,
        multiprocessing_context="spawn" if workers else None,  # a fork server would exit on SIGTERM
    )
    batches: Any = iter(loader)
    try:
        yield from map(pickle.loads, batches) if workers else batches
    finally:
        if workers:
            batches._shutdown_workers()  # a traceback may keep `batches` alive

"""What the training loop needs of each model, what the tasks share, and the autoencoder's task."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from camera import Size
from model import ResBlock
from nanonvs.architectures import NetworkName, Networks
from nanonvs.errors import Refusal
from nanonvs.scenes.scene import Scene
from nanonvs.synthetic.pool import VIEWS_PER_ROOM, RoomPool
from nanonvs.training.recipes import Recipe
from vae import Autoencoder, to_float

Batch = dict[str, Tensor]


class Task(Protocol):
    """A task's constructor takes the recipe, the networks, train.py's arguments and the device."""

    networks: Networks
    trained_name: NetworkName  # the network that trains; the others are frozen
    blocks: Any  # the classes of the modules that are compiled, recomputed or sharded one by one
    loss_description: str
    draw: Callable[[Scene, torch.Generator], Batch]  # one clip's random choices. It runs on the host, in a worker

    def draw_from_pool(self, pool: RoomPool, count: int, size: Size) -> Batch:
        """A batch like `count` stacked results of `draw`, with its images, drawn on the device."""

    def compute_loss(self, network: Callable, batch: Batch) -> Tensor:
        """It runs on the device, in training and in validation."""


def draw_frames(scene: Scene, count: int, generator: torch.Generator, max_span: int = 0) -> tuple[Tensor, Tensor]:
    """`count` frame indices in random order, and which of them are real: a short clip is padded at the end.

    With a `max_span` they come from one segment, so that the views of a long video still overlap.
    """
    present = torch.tensor(scene.present)
    span = len(present)
    if max_span:
        longest = min(span, max(count, max_span))
        span = int(torch.randint(min(count, longest), longest + 1, (), generator=generator))
    start = int(torch.randint(len(present) - span + 1, (), generator=generator))
    order = torch.randperm(span, generator=generator)
    return present[start + order[torch.arange(count) % span]], torch.arange(count) < span


def draw_single_views(pool: RoomPool, count: int, size: Size, frame_count: int) -> Batch:
    views = torch.randint(VIEWS_PER_ROOM, (count, frame_count), device=pool.device)
    return pool.sample_views(pool.sample_rooms(count), views, size)._asdict()


def get_latent_shape(vae: Autoencoder, size: Size, multiple: int = 1, flag: str = "--size") -> tuple[int, int, int]:
    if any(side % (vae.stride * multiple) for side in size):
        raise Refusal(f"{flag}: these networks need multiples of {vae.stride * multiple}, not {size[0]}x{size[1]}")
    return vae.channels, size[1] // vae.stride, size[0] // vae.stride


@torch.no_grad()
def get_batch_images(vae: Autoencoder, batch: Batch) -> Tensor:
    """[B, F, 3, H, W] in [-1, 1]. A batch from the latent cache is decoded."""
    if "images" in batch:
        return batch["images"] if batch["images"].is_floating_point() else to_float(batch["images"])
    return vae.decode(batch["latents"].float().flatten(0, 1)).unflatten(0, batch["latents"].shape[:2])


@torch.no_grad()
def get_batch_latents(vae: Autoencoder, batch: Batch) -> Tensor:
    """[B, F, C, h, w], from the latent cache or from the images."""
    if "latents" in batch:
        return batch["latents"].float()
    return vae.encode(get_batch_images(vae, batch).flatten(0, 1)).unflatten(0, batch["images"].shape[:2])


def _draw_vae_example(recipe: Recipe, shape: tuple[int, ...], scene: Scene, generator: torch.Generator) -> Batch:
    frames, _ = draw_frames(scene, recipe.frames, generator, recipe.span)
    return {"frames": frames, "noise": torch.randn(recipe.frames, *shape, generator=generator)}


class VAETask:
    trained_name: NetworkName = "vae"
    blocks = ResBlock
    loss_description = "reconstruction and KL (Autoencoder.forward in vae.py)"

    def __init__(self, recipe: Recipe, networks: Networks, args: Namespace, device: torch.device) -> None:
        self.recipe = recipe
        self.networks = Networks(vae=networks["vae"])
        self.draw = partial(_draw_vae_example, recipe, get_latent_shape(networks["vae"], recipe.image_size))

    def draw_from_pool(self, pool: RoomPool, count: int, size: Size) -> Batch:
        noise = torch.randn(
            count, self.recipe.frames, *get_latent_shape(self.networks["vae"], size), device=pool.device
        )
        return draw_single_views(pool, count, size, self.recipe.frames) | {"noise": noise}

    def compute_loss(self, network: Callable, batch: Batch) -> Tensor:
        return network(get_batch_images(self.networks["vae"], batch).flatten(0, 1), batch["noise"].flatten(0, 1))

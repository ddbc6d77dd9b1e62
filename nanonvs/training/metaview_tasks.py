"""MetaView's training tasks (see tasks.py): its depth network, and its MM-DiT with or without the adapter.

A checkpoint holds the frozen networks too, so each stage's can be the next one's --init.
"""

from argparse import Namespace
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from camera import Size, compute_centre_crop, compute_relative_pose
from diffusion import TIMESTEPS, compute_flow_loss, get_training_sigmas
from mmdit import Block, Condition, MMDiT, MMDiTConfig, is_adapter_parameter, replace_adapter
from model import ResBlock
from nanonvs import checkpoint
from nanonvs.architectures import NetworkName, Networks, find_architecture
from nanonvs.errors import Refusal
from nanonvs.evaluation.pairs import PairEvaluator, draw_pairs
from nanonvs.metaview import create_empty_prompt
from nanonvs.models.conditioning import (
    build_condition,
    crop_depth,
    crop_depths,
    extract_source_geometry,
    is_valid_depth,
)
from nanonvs.models.depth import DepthNet
from nanonvs.scenes.clip_cache import get_clip_depth
from nanonvs.scenes.scene import Scene
from nanonvs.synthetic.pool import VIEWS_PER_ROOM, RoomPool, sample_scene_scale
from nanonvs.synthetic.rooms import is_panning_seed
from nanonvs.training.losses import PerceptualLoss, compute_pixel_loss
from nanonvs.training.noise_levels import to_target_sigma
from nanonvs.training.recipes import Recipe
from nanonvs.training.tasks import (
    Batch,
    draw_frames,
    draw_single_views,
    get_batch_images,
    get_batch_latents,
    get_latent_shape,
)

MEASURED_DEPTH_PROBABILITY = 0.35  # the other sources from the pool get estimated depth, as most users' images do


def _draw_depths(recipe: Recipe, grid: Size, scene: Scene, generator: torch.Generator) -> Batch:
    frames, _ = draw_frames(scene, recipe.frames, generator, recipe.span)
    maps = [scene.depth(frame) for frame in frames.tolist()]
    if any(depth is None for depth in maps):
        raise Refusal(f"{scene.name}: --model depth needs depth maps")
    return {
        "frames": frames,
        "depth": crop_depths(maps, compute_centre_crop(scene.K[frames], recipe.image_size)[1], grid),
    }


class DepthTask:
    trained_name: NetworkName = "depth"
    blocks = ResBlock
    loss_description = "the absolute error of log depth"

    def __init__(self, recipe: Recipe, networks: Networks, args: Namespace, device: torch.device) -> None:
        self.recipe = recipe
        self.networks = Networks(vae=networks["vae"], depth=networks["depth"])
        _, h, w = get_latent_shape(networks["vae"], recipe.image_size, 2)
        self.draw = partial(_draw_depths, recipe, (w, h))

    def draw_from_pool(self, pool: RoomPool, count: int, size: Size) -> Batch:
        batch = draw_single_views(pool, count, size, self.recipe.frames)
        _, h, w = get_latent_shape(self.networks["vae"], size)
        return batch | {"depth": F.interpolate(batch["depth"], (h, w), mode="nearest-exact")}

    def compute_loss(self, network: Callable, batch: Batch) -> Tensor:
        depth = batch["depth"].flatten(0, 1)
        _, estimate = network(None, get_batch_latents(self.networks["vae"], batch).flatten(0, 1))
        is_known = is_valid_depth(depth)
        return (is_known * (estimate.log() - torch.where(is_known, depth, 1).log()).abs()).mean()


def draw_noise_levels(config: Any, count: int, generator: torch.Generator | None = None) -> Batch:
    """σ [count] and the loss weight at each. The authors' code draws one σ per batch, which is the same on average."""
    if getattr(config, "prediction", None) == "x":
        sigma = to_target_sigma(*torch.rand(2, count, generator=generator))
        return {"sigma": sigma, "weight": sigma.square()}  # which makes it the squared error of x
    t = torch.randint(TIMESTEPS, (count,), generator=generator)
    sigma, weight = get_training_sigmas(config.shift)
    # The paper's weight is 0 at σ = 1, where a network without pretraining must learn to follow the cameras.
    return {"sigma": sigma[t], "weight": weight[t] if type(config) is MMDiTConfig else torch.ones(count)}


def _draw_pairs(
    recipe: Recipe, shape: tuple[int, ...], config: MMDiTConfig, depth_estimator: Any,
    scene: Scene, generator: torch.Generator,
) -> Batch:  # fmt: skip
    size = recipe.image_size
    clip = PairEvaluator(scene, size, depth_estimator)
    pairs = draw_pairs(clip, recipe.frames, generator, recipe.overlap)
    return draw_noise_levels(config, len(pairs), generator) | {
        "frames": torch.tensor(pairs).flatten(),
        "pose": torch.stack([clip.compute_pose(*pair) for pair in pairs]),
        "K": clip.K[torch.tensor(pairs)].float(),
        "depth": torch.stack([crop_depth(clip.depth(source), clip.boxes[source], size) for _, source in pairs]),
        "scale": torch.tensor([get_clip_depth(scene) if clip.depth(source) is None else 0.0 for _, source in pairs]),
        "noise": torch.randn(len(pairs), *shape, generator=generator),
    }


def load_depth_estimator(networks: Networks) -> Networks:
    """A copy of the small networks that estimate depth, with which workers select pairs on the host."""
    if isinstance(networks["depth"], DepthNet):
        return deepcopy(Networks(vae=networks["vae"], depth=networks["depth"]))
    return checkpoint.load_networks(find_architecture("depth").bundled_path, "vae", "depth", others=False)


def attach_adapter(backbone: MMDiT, geometry_width: int, z: bool) -> MMDiT:
    """The backbone with an adapter of this kind: the one that it has, or else a new one."""
    c = backbone.config
    if z and len(c.split) == 3:
        raise Refusal("the initial weights were trained with --no-z; repeat that flag")
    split = c.split if z else (c.split[0] + sum(c.split[3:]), *c.split[1:3])  # the camera gets z's channels
    config = replace(c, adapter=True, geometry_width=geometry_width, split=split)
    return backbone if config == c else replace_adapter(backbone, config)


class MetaViewTask:
    """--model metaview trains the adapter. --model backbone trains the MM-DiT without it, which sees no pose.

    An MM-DiT whose layers return extras has `compute_extra_loss`, as `ScratchMMDiT` does.
    """

    trained_name: NetworkName = "mmdit"
    blocks = Block
    loss_description = "flow matching (compute_flow_loss in diffusion.py)"

    def __init__(self, recipe: Recipe, networks: Networks, args: Namespace, device: torch.device) -> None:
        mmdit = networks["mmdit"]
        if args.model == "metaview":
            geometry_width = networks.get("features", networks["depth"]).feature_width * args.geometry_tokens
            mmdit = attach_adapter(mmdit, geometry_width, args.z)
            for name, parameter in mmdit.named_parameters():
                parameter.requires_grad_(recipe.train_backbone or is_adapter_parameter(name))
        elif mmdit.config.adapter:
            mmdit = replace_adapter(mmdit, replace(mmdit.config, adapter=False))
        mmdit.config = replace(mmdit.config, image_size=recipe.image_size)
        self.recipe = recipe
        self.config = mmdit.config
        self.networks: Networks = {**networks, "mmdit": mmdit}
        self.perceptual_loss = PerceptualLoss(recipe.perceptual_weight, args.vgg, device)
        shape = get_latent_shape(networks["vae"], recipe.image_size, 2)
        # At paper size, pairs are filtered only by a clip's own depth maps.
        depth_estimator = {} if args.preset == "paper" else load_depth_estimator(networks)
        self.draw = partial(_draw_pairs, recipe, shape, self.config, depth_estimator)

    def draw_from_pool(self, pool: RoomPool, count: int, size: Size) -> Batch:
        """Each example is `recipe.frames` pairs, each from its own room."""
        device, pair_count = pool.device, count * self.recipe.frames
        rooms = pool.sample_rooms(pair_count)
        source, target = torch.randint(VIEWS_PER_ROOM, (2, pair_count, 1), device=device)
        is_panning = is_panning_seed(rooms)  # its distant views do not overlap
        target = torch.where(is_panning, source + ((target - source) / 3).round().long(), target)
        images, depth, c2w, K = pool.sample_views(rooms, torch.cat([target, source], 1), size)
        true_depth = F.interpolate(depth[:, 1:], size[::-1], mode="bilinear")[:, 0]
        is_measured = torch.rand(pair_count, device=device) < MEASURED_DEPTH_PROBABILITY
        batch = {
            name: t.to(device, non_blocking=True) for name, t in draw_noise_levels(self.config, pair_count).items()
        }
        batch |= {
            "pose": compute_relative_pose(c2w[:, 1], c2w[:, 0]),
            "K": K,
            "depth": true_depth * is_measured[:, None, None],
            "true_depth": true_depth,
            "scale": sample_scene_scale(depth[:, 1], self.recipe.scale_jitter) * ~is_measured,
            "noise": torch.randn(pair_count, *get_latent_shape(self.networks["vae"], size, 2), device=device),
        }
        batch = {name: t.unflatten(0, (count, -1)) for name, t in batch.items()}
        return batch | {"images": images.reshape(count, -1, *images.shape[2:])}

    @torch.no_grad()
    def encode_batch(self, batch: Batch) -> tuple[Tensor, Condition]:
        """The targets' latents, and the frozen networks' encoding of the sources. Pairs lie along the batch axis."""
        networks: Any = self.networks
        target, source = get_batch_latents(networks["vae"], batch).flatten(0, 1).unflatten(0, (-1, 2)).unbind(1)
        images = get_batch_images(networks["vae"], batch)[:, 1::2].flatten(0, 1) if "images" in batch else None
        depth, pose, K, scale = (batch[name].flatten(0, 1) for name in ("depth", "pose", "K", "scale"))
        features, depth = extract_source_geometry(networks, images, source, depth)
        text = networks["text"](images) if "text" in networks else create_empty_prompt(self.config.text_width, source)
        return target, build_condition(source, text, features, depth, pose, K, scale)

    def compute_loss(self, network: Callable, batch: Batch) -> Tensor:
        recipe, vae = self.recipe, self.networks["vae"]
        x, condition = self.encode_batch(batch)
        noise, sigma, weight = (batch[name].flatten(0, 1) for name in ("noise", "sigma", "weight"))
        loss, velocity, extras = compute_flow_loss(lambda z, s: network(z, s, condition), x, noise, sigma, weight)
        if extras:
            if "true_depth" in batch:  # attention is supervised by it, even where the network got an estimate
                depth, pose, K, scale = (batch[name].flatten(0, 1) for name in ("true_depth", "pose", "K", "scale"))
                condition = build_condition(*condition[:3], depth, pose, K, torch.zeros_like(scale))
            mmdit: Any = self.networks["mmdit"]
            loss = loss + recipe.auxiliary_weight * mmdit.compute_extra_loss(extras, condition)
        if recipe.pixel_weight or recipe.perceptual_weight:
            s = sigma[:, None, None, None]
            predicted = vae.decode(x.lerp(noise, s) - s * velocity)
            expected = get_batch_images(vae, batch)[:, ::2].flatten(0, 1)
            pixel_loss = recipe.pixel_weight * compute_pixel_loss(predicted, expected)
            loss = loss + (pixel_loss + self.perceptual_loss(predicted, expected)).mean()
        return loss

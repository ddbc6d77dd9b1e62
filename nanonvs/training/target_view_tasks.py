"""The training tasks of our own networks (see tasks.py), which are not the papers'.

An example has one noisy target, most often at t = T, and the loss is on its decoded image.
"""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attention import Window
from camera import (
    Size,
    axis_angle_to_matrix,
    build_pose,
    compute_centre_crop,
    compute_pose_distance,
    compute_relative_pose,
)
from diffusion import TIMESTEPS
from nanonvs.architectures import NetworkName, Networks, create_schedule
from nanonvs.errors import Refusal
from nanonvs.models.conditioning import crop_depth, is_valid_depth
from nanonvs.models.layers import ResidualBlock, gaussian_blur
from nanonvs.models.planes import compute_depth_loss
from nanonvs.scenes.clip_cache import get_clip_depth
from nanonvs.scenes.scene import Scene
from nanonvs.synthetic.pool import VIEWS_PER_ROOM, RoomPool, degrade_views, sample_scene_scale
from nanonvs.training import crops
from nanonvs.training.losses import PerceptualLoss, compute_texture_weights, compute_view_loss
from nanonvs.training.metaview_tasks import MetaViewTask
from nanonvs.training.noise_levels import to_generated_timestep, to_target_sigma, to_target_timestep
from nanonvs.training.recipes import Recipe
from nanonvs.training.tasks import Batch, get_batch_images, get_latent_shape

DEPTH_LOSS_WEIGHT = 0.1
IDENTITY_PROBABILITY = 0.07  # the target is one of its own inputs, which trains the network to preserve all detail
BRACKET_PROBABILITY = 0.8  # the first two inputs lie on either side of the target


class WindowDistribution(NamedTuple):
    input_counts: tuple[float, ...]  # the probabilities of 0, 1, ... inputs in a window
    generated_probability: float  # that a free slot holds a generated view
    max_timestep_probability: float  # that the target is at t = T


WINDOW_DISTRIBUTIONS = {  # by the config's encoding. The sweep samples in one step, and caches no generated view
    "cape": WindowDistribution((0.03, 0.15, 0.65, 0.17), 0.65, 0.35),
    "urope": WindowDistribution((0.0, 0.08, 0.38, 0.12, 0.42), 0.06, 0.92),
}


def draw_neighbours(scene: Scene, count: int, span: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """A target frame, and up to `count` frames near it."""
    present = torch.tensor(scene.present)
    target = int(torch.randint(len(present), (), generator=generator))
    radius_draw, bracket_draw = torch.rand(2, generator=generator)
    distance = compute_pose_distance(scene.c2w[present], scene.c2w[present[target]], get_clip_depth(scene))
    distance[(torch.arange(len(present)) - target).abs() > (span or len(present))] += 1000
    distance[target] = torch.inf
    near = distance.argsort(stable=True)[: max(count, int((distance < 0.1 + 0.5 * radius_draw).sum()))]
    near = near[near != target] if len(near) > 1 else near
    near = near[torch.randperm(len(near), generator=generator)]
    if bracket_draw < BRACKET_PROBABILITY:
        is_after = near > target
        is_first_on_side = torch.where(is_after, is_after.cumsum(0), (~is_after).cumsum(0)) == 1
        near = torch.cat([near[is_first_on_side], near[~is_first_on_side]])
    return present[target], present[near[:count]]


def fill_window(distribution: WindowDistribution, input_count: Tensor, slot: Tensor, u: Tensor) -> Batch:
    """The weights [..., W] of a window's slots, and the timesteps and degradations [..., W + 1] with the target's.

    `input_count` is [..., 1], `slot` [W] holds the slots' indices or -1 for unusable ones, and u is [6, ..., 1].
    """
    generated_draw, max_timestep_draw, target_level, generated_level, degradation, fade = u
    is_generated = (slot == input_count) & (generated_draw < distribution.generated_probability)
    is_used = ((slot < input_count) & (slot >= 0)) | is_generated
    is_pure_noise = max_timestep_draw < distribution.max_timestep_probability
    target_t = torch.where(is_pure_noise, TIMESTEPS, to_target_timestep(target_level))
    return {
        "valid": (is_used * torch.where(slot < 2, 1.0, (4 * fade).clamp(max=1)))[..., None, :],  # later slots may fade
        "timestep": torch.cat([is_generated * to_generated_timestep(generated_level), target_t], -1).long(),
        "degradation": F.pad(is_generated * degradation.sqrt(), (0, 1)),
    }


def _draw_window(
    recipe: Recipe, shape: tuple[int, ...], distribution: WindowDistribution, scene: Scene, generator: torch.Generator
) -> Batch:
    """W context views, then the target. A generated view is imitated by blur, noise and a small rotation."""
    slot = torch.arange(min(recipe.window, recipe.frames - 1))
    target, context = draw_neighbours(scene, len(slot), recipe.span, generator)
    identity_draw, window_draws, crop_draw = torch.rand(9, generator=generator).split([1, 6, 2])
    input_count = torch.multinomial(torch.tensor(distribution.input_counts), 1, generator=generator)
    usable_slot = torch.where(slot < len(context), slot, -1)
    example = fill_window(distribution, input_count.clamp(max=len(context)), usable_slot, window_draws[:, None])
    frames = torch.cat([context[slot % len(context)], target[None]])
    frames[0] = target if identity_draw < IDENTITY_PROBABILITY else frames[0]

    scene_scale = get_clip_depth(scene) * float((recipe.scale_jitter * torch.randn((), generator=generator)).exp())
    c2w = scene.c2w[frames]
    K, boxes = compute_centre_crop(scene.K[frames], recipe.image_size)
    size, side = torch.tensor([recipe.image_size, recipe.crop_size]).double()
    corner = crops.compute_crop_corners(c2w, K, scene_scale, size, side, crop_draw)
    K = crops.crop_intrinsics(K, corner, size, side).float()
    rotation_noise = torch.randn(len(slot), 3, generator=generator, dtype=torch.float64)
    R = axis_angle_to_matrix(0.012 * example["degradation"][:-1, None] * rotation_noise)
    pose = compute_relative_pose(c2w[-1], c2w[:-1], scene_scale) @ build_pose(R, torch.zeros_like(R[:, 0]))

    start, pixel_size = boxes[-1, :2], (boxes[-1, 2:] - boxes[-1, :2]) / size
    box = torch.cat([start + corner[-1] * pixel_size, start + (corner[-1] + side) * pixel_size])
    depth = crop_depth(scene.depth(int(target)), box, (2 * shape[2], 2 * shape[1]))
    return example | {
        "frames": frames,
        "corner": corner,
        "K": K[-1:],
        "views": slot[None],
        "context_K": K[None, :-1],
        "pose": pose[None].float(),
        "noise": torch.randn(len(frames), *shape, generator=generator),
        "depth": torch.where(is_valid_depth(depth), depth / scene_scale, 0),
    }


def sample_window_views(count: int, slot_count: int, device: torch.device) -> Tensor:
    """View indices [count, W + 1] into a room of the pool: the context, then the target."""
    view = torch.arange(VIEWS_PER_ROOM, device=device)
    bracket_draw, identity_draw, before_draw, after_draw = torch.rand(4, count, 1, device=device)
    target = torch.randint(1, VIEWS_PER_ROOM - 1, (count, 1), device=device)
    # Half of the brackets reach the end of the path on each side.
    before = ((2 * before_draw - 1).clamp(min=0) * target).long()
    after = VIEWS_PER_ROOM - 1 - ((2 * after_draw - 1).clamp(min=0) * (VIEWS_PER_ROOM - 1 - target)).long()
    rank = torch.rand(count, VIEWS_PER_ROOM, device=device)
    rank = rank + 2 * (bracket_draw < BRACKET_PROBABILITY) * ((view == before) | (view == after))
    rank = rank + torch.where(identity_draw < IDENTITY_PROBABILITY, 20, -20) * (view == target)
    return torch.cat([rank.topk(slot_count).indices, target], 1)


class TargetViewTask:
    trained_name: NetworkName = "unet"
    blocks = ResidualBlock
    loss_description = "the target's pixels and depth (nanonvs/training/target_view_tasks.py)"

    def __init__(self, recipe: Recipe, networks: Networks, args: Namespace, device: torch.device) -> None:
        vae, unet = networks["vae"], networks["unet"]
        unet.config = replace(unet.config, image_size=recipe.image_size)
        self.recipe = recipe
        self.networks = Networks(vae=vae, unet=unet)
        self.schedule = create_schedule(unet.config).to(device)
        self.perceptual_loss = PerceptualLoss(recipe.perceptual_weight, args.vgg, device)
        self.distribution = WINDOW_DISTRIBUTIONS[unet.config.encoding]
        get_latent_shape(vae, recipe.image_size, unet.config.stride)
        shape = get_latent_shape(vae, recipe.crop_size, unet.config.stride, "--crop")
        self.draw = partial(_draw_window, recipe, shape, self.distribution)

    def draw_from_pool(self, pool: RoomPool, count: int, size: Size) -> Batch:
        recipe, device = self.recipe, pool.device
        if recipe.crop:
            raise Refusal("this network trains on whole images from the pool; set --crop 0 or --pool-side 0")
        slot = torch.arange(min(recipe.window, recipe.frames - 1, VIEWS_PER_ROOM - 1), device=device)
        input_counts = torch.multinomial(torch.tensor(self.distribution.input_counts), count, replacement=True)
        u = torch.rand(6, count, 1, device=device)
        batch = fill_window(self.distribution, input_counts[:, None].to(device, non_blocking=True), slot, u)
        views = pool.sample_views(pool.sample_rooms(count), sample_window_views(count, len(slot), device), size)
        images, depth, c2w, K = degrade_views(views, batch.pop("degradation"))
        scene_scale = sample_scene_scale(depth[:, 0], recipe.scale_jitter)[:, None, None]
        pose = compute_relative_pose(c2w[:, -1:], c2w[:, :-1])
        pose[..., :3, 3] /= scene_scale
        return batch | {
            "images": images,
            "K": K[:, -1:],
            "views": slot.expand(count, 1, -1),
            "context_K": K[:, None, :-1],
            "pose": pose[:, None],
            "noise": torch.randn(*images.shape[:2], *get_latent_shape(self.networks["vae"], size), device=device),
            "depth": depth[:, -1] / scene_scale,
        }

    def compute_loss(self, network: Callable, batch: Batch) -> Tensor:
        recipe, vae, t = self.recipe, self.networks["vae"], batch["timestep"]
        with torch.no_grad():
            images = get_batch_images(vae, batch)
            if "corner" in batch:  # a batch from the pool is augmented already
                images = crops.crop_images(images, batch["corner"], recipe.crop_size)
                images = images.lerp(gaussian_blur(images, 1.3), batch["degradation"][..., None, None, None])
            x = vae.encode(images.flatten(0, 1)).unflatten(0, t.shape)
        window = Window(*(batch[name] for name in Window._fields))
        latents, _, depth_estimates = network(self.schedule.add_noise(x, batch["noise"], t), t, window)
        predicted, expected = vae.decode(latents[:, 0]), images[:, -1]
        depth_weight = compute_texture_weights(expected) if recipe.texture_weighting else 1
        depth_loss = compute_depth_loss(depth_estimates, batch["depth"], depth_weight).mean()
        loss = compute_view_loss(predicted, expected, latents[:, 0], x[:, -1])
        loss = loss + self.perceptual_loss(predicted, expected).mean()
        return loss + recipe.auxiliary_weight * DEPTH_LOSS_WEIGHT * depth_loss


def _draw_hinted_pairs(draw_pairs: Callable, scene: Scene, generator: torch.Generator) -> Batch:
    batch = draw_pairs(scene, generator)
    count, _, h, w = batch["noise"].shape
    identity_draw, pure_noise_draw, level, blur, coverage = torch.rand(5, count, generator=generator)
    is_identity = identity_draw < IDENTITY_PROBABILITY
    for pair in (batch["frames"].view(-1, 2), batch["K"]):
        pair[is_identity, 0] = pair[is_identity, 1]
    batch["pose"][is_identity] = torch.eye(4)
    coverage = coverage[:, None, None, None]
    smooth_noise = 14 * gaussian_blur(torch.randn(count, 1, h, w, generator=generator), 4)
    hint_mask = (smooth_noise < 6 * coverage - 1.5) & (coverage > 0.15)
    return batch | {"sigma": to_target_sigma(pure_noise_draw, level), "blur": blur, "hint_mask": hint_mask}


class ProjectionMetaViewTask(MetaViewTask):
    """Without the adapter, the backbone trains to restore a hint: blurred patches of the target."""

    loss_description = "the target's pixels (nanonvs/training/target_view_tasks.py)"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.recipe.pool_side:
            raise Refusal("--arch projection does not train from the pool; set --pool-side 0")
        self.draw = partial(_draw_hinted_pairs, self.draw)

    def compute_loss(self, network: Callable, batch: Batch) -> Tensor:
        vae = self.networks["vae"]
        x, condition = self.encode_batch(batch)
        noise, sigma, blur, mask = (batch[name].flatten(0, 1) for name in ("noise", "sigma", "blur", "hint_mask"))
        expected = get_batch_images(vae, batch)[:, ::2].flatten(0, 1)
        hint = None
        if not self.config.adapter:
            hint = mask * vae.encode(expected.lerp(gaussian_blur(expected, 1.5), blur[:, None, None, None] ** 2))
        z = x.lerp(noise, sigma[:, None, None, None])
        latents = z - sigma[:, None, None, None] * network(z, sigma, condition, hint)[0]
        return compute_view_loss(vae.decode(latents), expected, latents, x)

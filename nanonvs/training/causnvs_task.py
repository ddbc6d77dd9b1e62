"""The training task of CausNVS's UNet (see tasks.py): clips with a timestep per frame, and the loss of eq. (1)."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attention import Clip, Window, centre_poses, mask_to_slots
from camera import Size, compute_centre_crop, compute_relative_pose
from diffusion import TIMESTEPS, build_training_mask, compute_causal_loss, to_uniform_timesteps
from model import ResBlock, Transformer
from nanonvs.architectures import NetworkName, Networks, create_schedule
from nanonvs.models.conditioning import crop_depths, is_valid_depth
from nanonvs.scenes.clip_cache import get_clip_depth
from nanonvs.scenes.scene import Scene
from nanonvs.synthetic.pool import VIEWS_PER_ROOM, RoomPool, degrade_views, sample_scene_scale
from nanonvs.synthetic.rooms import is_panning_seed
from nanonvs.training import crops, noise_levels
from nanonvs.training.losses import PerceptualLoss, compute_pixel_loss, pseudo_huber
from nanonvs.training.recipes import Recipe
from nanonvs.training.tasks import Batch, draw_frames, get_batch_images, get_batch_latents, get_latent_shape

MIN_BRACKET_SPAN = 3  # in views of a room
PERCEPTUAL_FRAMES = 3  # the perceptual loss covers this many frames at the end of a clip


def to_timesteps(recipe: Recipe, u: Tensor) -> tuple[Tensor, Tensor]:
    """Uniform numbers [3, ..., F] to each frame's timestep [..., F], and whether that frame is in the loss."""
    if recipe.streaming_order:
        return noise_levels.to_streaming_timesteps(u)
    if recipe.clean_context:
        return noise_levels.to_clean_context_timesteps(u)
    return to_uniform_timesteps(u[0]), torch.ones_like(u[0], dtype=torch.bool)


def select_window_slots(recipe: Recipe, mask: Tensor, t: Tensor) -> Batch:
    """The "views" and "valid" of a `Window`, for an attention mask [F, F] and timesteps [..., F]."""
    size = min(recipe.window, recipe.frames - 1)
    views, valid = mask_to_slots(noise_levels.keep_lowest_timesteps(mask, t, size), size)
    return {"views": views, "valid": valid}


def _reorder_frames(frames: Tensor, generator: torch.Generator) -> Tensor:
    """Make the widest baseline and a repeated pose more frequent than a random order does."""
    outermost_draw, repeat_draw = torch.rand(2, generator=generator)
    if outermost_draw < 0.6:  # the outermost frames go first, and are the context
        frames = frames[((frames > frames.min()) & (frames < frames.max())).int().argsort(stable=True)]
    # A return to the first frame trains the network to preserve all of an input's detail.
    return torch.cat([frames[:-1], frames[:1]]) if repeat_draw < 0.35 else frames


def draw_clip(
    recipe: Recipe, shape: tuple[int, ...], causal: bool, depth_size: Size | None,
    scene: Scene, generator: torch.Generator,
) -> Batch:  # fmt: skip
    """With a `depth_size`, the clip also has depth maps in units of scene depth, where 0 is unknown."""
    frames, is_real = draw_frames(scene, recipe.frames, generator, recipe.span)
    if recipe.widen and is_real.all():
        frames = _reorder_frames(frames, generator)
    t, in_loss = torch.zeros_like(frames), is_real.clone()
    t[is_real], in_loss[is_real] = to_timesteps(recipe, torch.rand(3, int(is_real.sum()), generator=generator))
    scene_scale = get_clip_depth(scene) * float((recipe.scale_jitter * torch.randn((), generator=generator)).exp())
    K, boxes = compute_centre_crop(scene.K[frames], recipe.image_size)
    clip = select_window_slots(recipe, build_training_mask(recipe.frames, causal) & is_real, t) | {
        "frames": frames,
        "timestep": t,
        "in_loss": in_loss,
        "c2w": centre_poses(scene.c2w[frames], scene_scale),
        "K": K.float(),
        "noise": torch.randn(recipe.frames, *shape, generator=generator),
        "crop_draw": torch.rand(2, generator=generator),
        "forcing_draw": torch.rand(1, generator=generator),
    }
    if depth_size:
        maps = (scene.depth(i) if is_used else None for i, is_used in zip(frames.tolist(), in_loss, strict=True))
        depth = crop_depths(maps, boxes, depth_size)
        clip["depth"] = torch.where(is_valid_depth(depth), depth / scene_scale, 0)
    return clip


def sample_view_order(is_panning: Tensor, frame_count: int) -> Tensor:
    """View indices [B, F] for rooms that pan or not [B, 1]: in path order, or the two ends first, or at random."""
    count, device = len(is_panning), is_panning.device
    view, frame = torch.arange(VIEWS_PER_ROOM, device=device), torch.arange(frame_count, device=device)
    order_draw, reverse_draw = torch.rand(2, count, 1, device=device)
    is_sequential = order_draw < 0.08 + 0.6 * is_panning
    has_ends_first = (order_draw > 0.5) & ~is_panning
    is_end = (view == 0) | (view == VIEWS_PER_ROOM - 1)
    rank = 2.5 * torch.rand(count, VIEWS_PER_ROOM, device=device) + is_sequential * view - 3 * has_ends_first * is_end
    views = rank.argsort(1)[:, frame % VIEWS_PER_ROOM]
    earlier_draw, repeat_draw = torch.rand(2, count, frame_count, device=device)
    earlier_views = views.gather(1, (earlier_draw * frame).long())
    views = torch.where(repeat_draw < (0.05 + 0.1 * is_panning) * (frame > 1), earlier_views, views)  # a repeated pose
    return torch.where(reverse_draw < 0.5, views, VIEWS_PER_ROOM - 1 - views)


def sample_bracketed_views(count: int, frame_count: int, device: torch.device) -> Tensor:
    """View indices [count, F]: two views, most often near each other, and then views between them."""
    span_draw, start_draw, reverse_draw = torch.rand(3, count, 1, device=device)
    span = MIN_BRACKET_SPAN + (span_draw**1.5 * (VIEWS_PER_ROOM - MIN_BRACKET_SPAN)).long()
    between = (torch.rand(count, 1, device=device) * span).long() + torch.arange(frame_count - 2, device=device)
    views = (start_draw * (VIEWS_PER_ROOM - span)).long() + torch.cat([0 * span, span, 1 + between % (span - 1)], 1)
    return torch.where(reverse_draw < 0.5, views, VIEWS_PER_ROOM - 1 - views)


class CausNVSTask:
    """A UNet whose layers return extras has `depth_cells` and `compute_extra_loss`, as `ScratchUNet` does."""

    trained_name: NetworkName = "unet"
    blocks = ResBlock | Transformer
    loss_description = "eq. (1) (compute_causal_loss in diffusion.py)"

    def __init__(self, recipe: Recipe, networks: Networks, args: Namespace, device: torch.device) -> None:
        vae, unet = networks["vae"], networks["unet"]
        unet.config = replace(unet.config, image_size=recipe.image_size, causal=args.causal)
        self.recipe = recipe
        self.networks = Networks(vae=vae, unet=unet)
        self.schedule = create_schedule(unet.config).to(device)
        self.perceptual_loss = PerceptualLoss(recipe.perceptual_weight, args.vgg, device)
        # CaPE under the full causal mask needs no window per frame.
        self.uses_clip = unet.config.encoding == "cape" and args.causal and recipe.window >= recipe.frames - 1
        _, h, w = get_latent_shape(vae, recipe.image_size, unet.config.stride)
        shape = get_latent_shape(vae, recipe.crop_size, unet.config.stride, "--crop")
        depth_cells = getattr(unet, "depth_cells", 0)
        depth_size = (depth_cells * w, depth_cells * h) if depth_cells else None
        self.draw = partial(draw_clip, recipe, shape, args.causal, depth_size)

    def draw_from_pool(self, pool: RoomPool, count: int, size: Size) -> Batch:
        recipe, device = self.recipe, pool.device
        rooms = pool.sample_rooms(count)
        is_panning = is_panning_seed(rooms)
        order = sample_view_order(is_panning, recipe.frames)
        t, in_loss = to_timesteps(recipe, torch.rand(3, count, recipe.frames, device=device))
        # The inputs determine these targets, so their gradient is far less noisy than that of the other clips.
        is_interpolation = (torch.rand(count, 1, device=device) < recipe.interpolation) & ~is_panning
        is_target = torch.arange(recipe.frames, device=device) >= min(2, recipe.frames - 1)
        order = torch.where(is_interpolation, sample_bracketed_views(count, recipe.frames, device), order)
        t = torch.where(is_interpolation, TIMESTEPS * is_target, t)
        in_loss = torch.where(is_interpolation, is_target, in_loss)
        views = pool.sample_views(rooms, order, size)
        # A generated view has errors where inputs show the same content. In a pan, it is the only evidence.
        degradation = (~in_loss & (t > 0)) * torch.rand(t.shape, device=device).sqrt() * (1 - 0.85 * is_panning)
        views = degrade_views(views, degradation)
        scene_scale = sample_scene_scale(views.depth[:, 0], recipe.scale_jitter)[:, None, None]
        c2w = centre_poses(views.c2w)
        c2w[..., :3, 3] /= scene_scale
        crop_size = recipe.crop_size if recipe.crop else size
        batch = {
            "images": views.images,
            "depth": views.depth / scene_scale[..., None],
            "timestep": t,
            "in_loss": in_loss,
            "c2w": c2w,
            "K": views.K,
            "noise": torch.randn(*t.shape, *get_latent_shape(self.networks["vae"], crop_size), device=device),
            "crop_draw": torch.rand(count, 2, device=device),
            "forcing_draw": torch.rand(count, 1, device=device),
        }
        if not self.uses_clip:
            mask = build_training_mask(recipe.frames, self.networks["unet"].config.causal)
            batch |= select_window_slots(recipe, mask.to(device, non_blocking=True), t)
        return batch

    def crop_batch(self, batch: Batch) -> Batch:
        images, crop_size = get_batch_images(self.networks["vae"], batch), self.recipe.crop_size
        height, width = images.shape[3:]
        size, side = torch.tensor([(width, height), crop_size]).float().to(images.device, non_blocking=True)
        corner = crops.compute_crop_corners(batch["c2w"], batch["K"], 1.0, size, side, batch["crop_draw"])
        batch = {name: t for name, t in batch.items() if name != "latents"}
        batch["images"] = crops.crop_images(images, corner, crop_size)
        batch["K"] = crops.crop_intrinsics(batch["K"], corner, size, side)
        if "depth" in batch:
            stride = width // batch["depth"].shape[3]
            depth_size = crop_size[0] // stride, crop_size[1] // stride
            batch["depth"] = crops.crop_images(batch["depth"][:, :, None], corner // stride, depth_size)[:, :, 0]
        return batch

    def get_cameras(self, batch: Batch) -> Clip | Window:
        c2w, K = batch["c2w"], batch["K"]
        if self.uses_clip:
            return Clip(K, c2w)
        views, clip = batch["views"], torch.arange(len(K), device=K.device)[:, None, None]
        pose = compute_relative_pose(c2w[:, :, None], c2w[clip, views])
        return Window(K, views, batch["valid"], K[clip, views], pose)

    def compute_loss(self, network: Callable, batch: Batch) -> Tensor:
        recipe, vae, t = self.recipe, self.networks["vae"], batch["timestep"]
        with torch.autocast(t.device.type, enabled=False):  # poses stay in float32
            batch = self.crop_batch(batch) if recipe.crop else batch
            cameras = self.get_cameras(batch)
        x = get_batch_latents(vae, batch)
        unet: Any = self.networks["unet"]  # in validation `network` is another, which gets no teacher forcing
        if getattr(unet, "has_rays", False):
            is_forced = batch["in_loss"] & (batch["forcing_draw"] < recipe.teacher_forcing)
            unet.set_true_depth((batch["depth"] * is_forced[..., None, None]).flatten(0, 1))
        error, output = compute_causal_loss(network, self.schedule, x, batch["noise"], t, cameras)
        loss = pseudo_huber(error, recipe.huber).mean((2, 3))  # [B, F]
        if output.extras:
            extra_loss = unet.compute_extra_loss(output.extras, batch["depth"].flatten(0, 1))
            loss = loss + recipe.auxiliary_weight * extra_loss.view_as(loss)
        if recipe.pixel_weight or recipe.perceptual_weight:
            z = self.schedule.add_noise(x, batch["noise"], t)
            predicted = vae.decode(self.schedule.split_prediction(z, output.prediction, t)[0].flatten(0, 1))
            loss = loss + self.compute_image_losses(predicted.unflatten(0, t.shape), get_batch_images(vae, batch))
        return ((loss * batch["in_loss"]).sum(1) / batch["in_loss"].sum(1).clamp(min=1)).mean()

    def compute_image_losses(self, predicted: Tensor, expected: Tensor) -> Tensor:
        """[B, F] for images [B, F, 3, H, W]."""
        clip_count, frame_count = predicted.shape[:2]
        pixel_loss = compute_pixel_loss(predicted.flatten(0, 1), expected.flatten(0, 1)).view(clip_count, -1)
        last_frames = (images[:, -PERCEPTUAL_FRAMES:].flatten(0, 1) for images in (predicted, expected))
        perceptual_loss = self.perceptual_loss(*last_frames).view(clip_count, -1)
        padding = frame_count - perceptual_loss.shape[1]
        return self.recipe.pixel_weight * pixel_loss + torch.nn.functional.pad(perceptual_loss, (padding, 0))

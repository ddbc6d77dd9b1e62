"""What the small networks' examples are made of."""

from argparse import Namespace
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, create_tiny_unet

from camera import compute_relative_pose, invert_pose
from diffusion import TIMESTEPS
from nanonvs.architectures import create_network, find_architecture
from nanonvs.scenes.scale import warp_image
from nanonvs.synthetic.pool import VIEWS_PER_ROOM, RoomPool
from nanonvs.synthetic.rooms import Room
from nanonvs.training.causnvs_task import CausNVSTask, sample_bracketed_views
from nanonvs.training.crops import crop_images
from nanonvs.training.metaview_tasks import MetaViewTask
from nanonvs.training.noise_levels import to_streaming_timesteps
from nanonvs.training.recipes import RECIPES
from nanonvs.training.target_view_tasks import TargetViewTask, draw_neighbours

CPU = torch.device("cpu")


def create_task(task_class, recipe, **networks):
    args = Namespace(model="metaview", preset="tiny", causal=True, geometry_tokens=True, z=True, vgg="")
    return task_class(recipe, {"vae": create_network(find_architecture("vae").presets["small"]), **networks}, args, CPU)


@pytest.fixture(scope="module")
def pool():
    pool = RoomPool(10, 64, CPU)
    pool.grow(10)
    return pool


def compute_warp_errors(images, K, other_images, other_K, pose, depth):
    """The median error of warping each of `other_images` [B, 3, H, W] onto `images`, by their depth and `pose`.

    Then the same error with the inverse pose, which a wrong convention would need.
    """
    depth = F.interpolate(depth[:, None], images.shape[2:], mode="bilinear").flatten(2)
    results = []
    for poses in (pose, invert_pose(pose)):
        errors = []
        for i, image in enumerate(images):
            warped, is_visible = warp_image(other_images[i], other_K[i], K[i], poses[i], depth[i])
            errors.append((warped - image).abs().mean(1, keepdim=True)[is_visible])
        results.append(float(torch.cat(errors).median()))
    return results


@pytest.mark.parametrize(("size", "crop"), [((48, 48), 0), ((48, 24), 0), ((48, 48), 32)])
def test_a_clip_from_the_pool_has_consistent_images_cameras_and_depth(pool, size, crop):
    recipe = replace(RECIPES["causnvs"]["small"], size=size[0], height=size[1], crop=crop, frames=3)
    task = create_task(CausNVSTask, recipe, unet=create_tiny_unet("tiny-paper"))
    for _ in range(4):  # the zoom and the mirroring vary between batches
        batch = task.draw_from_pool(pool, 12, size)
        images, K, c2w, depth = (
            task.crop_batch(batch)[name] if crop else batch[name] for name in ("images", "K", "c2w", "depth")
        )
        pose = compute_relative_pose(c2w[:, 0], c2w[:, 2])
        error, wrong_error = compute_warp_errors(images[:, 2], K[:, 2], images[:, 0], K[:, 0], pose, depth[:, 2])
        assert error < 0.1 and error < wrong_error / 2.5


def test_a_sweep_example_from_the_pool_is_consistent(pool):
    task = create_task(TargetViewTask, RECIPES["sweep"]["tiny"], unet=create_tiny_unet("tiny-sweep"))
    batch = task.draw_from_pool(pool, 12, (48, 48))
    images, pose = batch["images"], invert_pose(batch["pose"][:, 0, 0])
    error, wrong_error = compute_warp_errors(
        images[:, -1], batch["K"][:, 0], images[:, 0], batch["context_K"][:, 0, 0], pose, batch["depth"]
    )
    assert error < 0.1 and error < wrong_error / 2.5


def test_a_metaview_pair_from_the_pool_is_consistent(pool):
    networks = {
        name: create_network(find_architecture(model).presets["tiny"])
        for name, model in [("mmdit", "metaview"), ("depth", "depth")]
    }
    batch = create_task(MetaViewTask, RECIPES["metaview"]["tiny"], **networks).draw_from_pool(pool, 12, (48, 48))
    (target, source), K, pose = batch["images"].unbind(1), batch["K"][:, 0], invert_pose(batch["pose"][:, 0])
    error, wrong_error = compute_warp_errors(source, K[:, 1], target, K[:, 0], pose, batch["true_depth"][:, 0])
    assert error < 0.1 and error < wrong_error / 2.5


def test_a_pool_reads_its_rooms_back_from_the_cache(pool, monkeypatch):
    second = RoomPool(10, 64, CPU)
    monkeypatch.setattr("nanonvs.synthetic.pool.render_rooms", None)
    second.grow(3)
    torch.testing.assert_close(second.rooms, pool.rooms, atol=0, rtol=0)


def test_a_streaming_clip_has_inputs_then_generated_views_then_targets():
    t, is_target = to_streaming_timesteps(torch.rand(3, 2000, 6))
    kind = is_target.long() + (t > 0)
    assert (kind.diff() >= 0).all() and is_target[:, -2:].all()
    assert (t[~is_target] < TIMESTEPS / 8).all() and 0.45 < (t[is_target] == TIMESTEPS).float().mean() < 0.6
    assert set((t == 0).sum(1).tolist()) == {0, 1, 2, 3, 4}


@pytest.mark.parametrize("frame_count", [2, 3, 6])
def test_bracketed_targets_lie_between_the_first_two_views(frame_count):
    views = sample_bracketed_views(2000, frame_count, torch.device("cpu"))
    low, high = views[:, :2].aminmax(dim=1, keepdim=True)
    assert views.shape[1] == frame_count and ((low < views[:, 2:]) & (views[:, 2:] < high)).all()
    assert views.unique().tolist() == list(range(VIEWS_PER_ROOM))


def test_cropping_by_index_is_slicing():
    images, corner = torch.randn(2, 3, 3, 10, 12), torch.randint(5, (2, 3, 2))
    crops = crop_images(images, corner, (7, 4))
    for image, (x, y), crop in zip(images.flatten(0, 1), corner.flatten(0, 1), crops.flatten(0, 1), strict=True):
        assert crop.equal(image[:, y : y + 4, x : x + 7])


def test_a_crops_cameras_and_depth_carry_its_context_onto_its_target():
    recipe = replace(RECIPES["projection"]["small"], size=96, height=64, crop=32)
    task = create_task(TargetViewTask, recipe, unet=create_tiny_unet("tiny"))
    errors, shares, corners = [], [], set()
    for seed in range(8):
        scene = Room(seed).to_scene(96)
        b = task.draw(scene, torch.Generator().manual_seed(seed))
        photos = scene.views(b["frames"].tolist(), recipe.image_size).images
        first, *_, target = crop_images(photos[None].float(), b["corner"][None], recipe.crop_size)[0]
        depth = F.interpolate(b["depth"][None, None], (32, 32)).view(1, -1)
        warped, seen = warp_image(first, b["context_K"][0, 0], b["K"][0], invert_pose(b["pose"][0, 0]), depth)
        errors.append((warped - target).abs().mean(1, keepdim=True)[seen].median())
        shares.append(seen.float().mean())
        corners.add(tuple(b["corner"][-1].tolist()))
    assert torch.stack(errors).median() < 3 and torch.stack(shares).mean() > 0.7 and len(corners) > 4


@pytest.mark.parametrize("views", [1, 2, 3, 40])
def test_context_is_other_frames_near_the_target_and_mostly_around_it(views):
    scene, generator = Room(1, views=40).to_scene(16), torch.Generator().manual_seed(0)
    scene.present, around = scene.present[:views], []
    for _ in range(60):
        target, context = draw_neighbours(scene, 3, 5, generator)
        assert len(set(context.tolist())) == max(1, min(3, views - 1)) and (views == 1 or target not in context)
        assert (context - target).abs().max() <= 5
        around.append((context[:2] - target).prod() < 0)
    if views == 40:
        assert_close(torch.tensor(around).float().mean(), torch.tensor(0.87), 0.12)

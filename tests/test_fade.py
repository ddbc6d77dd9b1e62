"""Inputs fade in and out of the window, so that the image is continuous at a switch."""

import pytest
import torch
from helpers import assert_close, assert_differs, create_tiny_unet, sample_intrinsics, sample_poses

import nanonvs
from camera import build_pose
from diffusion import TIMESTEPS, Rollout
from nanonvs.architectures import create_schedule
from nanonvs.synthetic.rooms import FIRST_HELD_OUT_SEED, Room
from nanonvs.trajectories import build_named_path
from scripts import flicker

GRID = (4, 8)


def build_pose_on_x_axis(x):
    return build_pose(torch.eye(3).double(), torch.tensor([x, 0, 0], dtype=torch.float64))


def create_rollout_with_inputs(unet, K, count=5, **options):
    """Inputs lie 0.1 apart. With a window of 2, input 2 replaces input 0 at x = 0.1."""
    rollout = Rollout(unet, create_schedule(unet.config), GRID, steps=1, **{"window": 2} | options)
    generator = torch.Generator().manual_seed(1)
    for i in range(count):
        rollout.observe(torch.randn(16, *GRID, generator=generator), build_pose_on_x_axis(0.1 * i), K)
    return rollout


def test_a_switch_of_the_window_changes_the_image_only_without_fading(kind):
    if kind in ("tiny", "tiny-painter", "RayAttention", "tiny-paper"):
        pytest.skip("this network's attention is too sharp for a weight to fade a view")
    unet, K = create_tiny_unet(kind), sample_intrinsics()

    def measure_jump(fade):
        """At the tie the older input stays. The step past it is minimal, since the move itself changes pixels."""
        views = [
            create_rollout_with_inputs(unet, K, window=4, fade=fade).generate(build_pose_on_x_axis(x), K)
            for x in (0.2, 0.2001)
        ]
        return (views[0] - views[1]).abs().mean()

    assert measure_jump(0.5) < 0.1 * measure_jump(0)


def test_fading_is_refused_for_attention_with_ray_terms():
    with pytest.raises(nanonvs.Refusal, match="fade must be 0, not 0.5"):
        nanonvs.load(encoding="cape", fade=0.5)


def test_weights_are_1_until_an_input_is_excluded_and_the_nearest_keeps_weight_1():
    unet, K = create_tiny_unet("FrameAttention"), sample_intrinsics()

    def get_weights(x, **options):
        return (
            create_rollout_with_inputs(unet, K, **options)
            .read_window(build_pose_on_x_axis(x)[None], K[None])[0]
            .valid[0, 0]
        )

    assert_close(get_weights(0.1, count=3, window=4, fade=0.5), torch.tensor([1, 1, 1, 0]))
    assert_close(get_weights(0.1, fade=0), torch.tensor([1, 1]))
    assert_close(get_weights(0.1, window=1, fade=0.5), torch.tensor([1]))
    assert_close(get_weights(0.15, fade=0.5), torch.tensor([1, 1]))
    assert_close(get_weights(0.11, fade=0.5), torch.tensor([1, 0.4]), 0.01)


def test_at_the_last_timestep_generated_views_stay_out_of_the_cache_and_of_each_other(kind):
    unet, K, c2w = create_tiny_unet(kind), sample_intrinsics(), sample_poses(3)
    alone, together = (create_rollout_with_inputs(unet, K, window=4, context_timestep=TIMESTEPS) for _ in range(2))
    noise = torch.randn(1, 3, 16, *GRID)
    calls = []
    draws = iter(noise.split(1, 1))
    alone.draw_noise, together.draw_noise = lambda _: next(draws), lambda _: noise
    unet.register_forward_hook(lambda *_: calls.append(1))
    views = torch.stack([alone.generate(pose, K) for pose in c2w])
    assert len(calls) == 3 and len(alone.cache.occupied) == 5
    assert_close(together.generate_together(c2w, K.expand(3, 3, 3)), views)
    assert_differs(views[0], views[1])


@pytest.mark.slow
def test_with_the_bundled_weights_a_slow_path_has_no_jump_at_a_switch():
    scene = Room(FIRST_HELD_OUT_SEED + 301, views=5, rough=True).to_scene(64)

    def measure_jumps(fade):
        stream = nanonvs.load(size=64, window=3, fade=fade, context_level=TIMESTEPS)
        for frame, photo in enumerate(scene.photos(scene.present, None)):
            stream.observe(photo, scene.camera(frame))
        path = build_named_path("through", scene.c2w, stream.measure_scale(), 160)[40:120]
        return flicker.measure_flicker(stream, [nanonvs.Camera(c2w, scene.K[0], (1, 1)) for c2w in path])

    assert measure_jumps(0.5).max() < 1.25 and measure_jumps(0).max() > 1.5

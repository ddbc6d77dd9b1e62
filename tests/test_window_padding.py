"""When generated views are not cached, a window is not padded with empty slots."""

import torch
from helpers import assert_close, create_tiny_unet, sample_intrinsics, sample_poses

from diffusion import TIMESTEPS, Rollout, get_ddim_timesteps
from nanonvs.architectures import create_schedule


def test_a_window_without_its_padding_gives_the_same_view(kind):
    unet = create_tiny_unet(kind)
    c2w, K = sample_poses(3), sample_intrinsics(3)
    latents = torch.randn(2, 16, 8, 8)
    rollout = Rollout(unet, create_schedule(unet.config), (8, 8), steps=1, window=4, context_timestep=TIMESTEPS)
    for i in range(2):
        rollout.observe(latents[i], c2w[i], K[i])
    rollout.generator.manual_seed(0)
    view = rollout.generate(c2w[2], K[2])
    assert rollout.last_window.valid.shape == (1, 1, 2)
    rollout.generator.manual_seed(0)
    padded = rollout.step(
        rollout.draw_noise(1), *get_ddim_timesteps(1).view(2, 1, 1), *rollout.read_window(c2w[2:], K[2:])
    )
    assert rollout.last_window.valid.tolist() == [[[1, 1, 0, 0]]]
    assert_close(view, padded[0, 0])

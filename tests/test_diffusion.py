"""Schedules, the loss, DDIM, and whole rollouts."""

from argparse import Namespace
from dataclasses import replace

import pytest
import torch
from helpers import (
    TINY_UNETS,
    assert_close,
    assert_differs,
    create_tiny_unet,
    perturb_pose,
    sample_intrinsics,
    sample_poses,
    sample_world_transform,
)

from diffusion import (
    TIMESTEPS,
    Rollout,
    Schedule,
    build_training_mask,
    compute_causal_loss,
    get_ddim_timesteps,
    to_uniform_timesteps,
)
from model import UNetConfig, UNetOutput
from nanonvs.architectures import create_network, create_schedule, find_architecture
from nanonvs.device import accelerate_step
from nanonvs.models.scratch import ScratchConfig
from nanonvs.synthetic.rooms import Room
from nanonvs.training.causnvs_task import CausNVSTask
from nanonvs.training.noise_levels import keep_lowest_timesteps
from nanonvs.training.recipes import Recipe

GRID = (4, 8)
CONFIGS = [UNetConfig(), replace(UNetConfig(), prediction="v"), ScratchConfig(), ScratchConfig(prediction="x")]


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("steps", [1, 7, 50])
def test_ddim_recovers_the_data_under_an_exact_denoiser(config, steps):
    schedule = create_schedule(config)
    x, z = torch.randn(2, 3, *GRID)
    timesteps = get_ddim_timesteps(steps)
    for t, next_t in zip(timesteps, timesteps[1:], strict=False):
        alpha, sigma = schedule.get_coefficients(t)
        noise = (z - alpha * x) / sigma
        z = schedule.ddim_step(z, schedule.compute_target(x, noise, t), t, next_t)
        assert_close(z, schedule.add_noise(x, noise, next_t))  # and it stays on one path
    assert_close(z, x)


@pytest.mark.parametrize("config", CONFIGS)
def test_ddim_agrees_with_diffusers(config):
    diffusers = pytest.importorskip("diffusers")
    schedule = create_schedule(config)
    alphas_cumprod = schedule.table[:, 0].double() ** 2
    betas = {"trained_betas": (1 - alphas_cumprod[1:] / alphas_cumprod[:-1]).tolist()}
    if config.betas:
        betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    kind = {"epsilon": "epsilon", "v": "v_prediction", "x": "sample"}[config.prediction]
    reference = diffusers.DDIMScheduler(**betas, prediction_type=kind, clip_sample=False, timestep_spacing="trailing")
    reference.set_timesteps(20)
    timesteps = get_ddim_timesteps(20)
    assert reference.timesteps.tolist() == (timesteps[:-1] - 1).tolist()
    actual = expected = torch.randn(3, *GRID)
    for t, next_t in zip(timesteps, timesteps[1:], strict=False):
        actual = schedule.ddim_step(actual, (actual + t / 1000).tanh(), t, next_t)
        expected = reference.step((expected + t / 1000).tanh(), t - 1, expected).prev_sample
    assert_close(actual, expected, 1e-3)


def test_the_papers_timesteps_are_uniform():
    t = to_uniform_timesteps((torch.arange(3000) + 0.5) / 3000)
    assert t.bincount().tolist() == [0] + [3] * TIMESTEPS


def test_each_frame_of_a_training_clip_has_its_own_timestep():
    networks = {"vae": create_network(find_architecture("vae").presets["tiny"]), "unet": create_tiny_unet("paper")}
    task = CausNVSTask(Recipe(size=32), networks, Namespace(causal=True, vgg=""), torch.device("cpu"))
    scene = Room(0).to_scene(32)
    generator = torch.Generator().manual_seed(0)
    t = torch.stack([task.draw(scene, generator)["timestep"] for _ in range(100)])
    assert_close(t.T.float().corrcoef(), torch.eye(8), 0.35)


def test_the_loss_is_equation_1():
    schedule = Schedule(UNetConfig())
    x, noise = torch.randn(2, 1, 2, 4, *GRID)
    t = torch.tensor([[10, 900]])
    loss, _ = compute_causal_loss(lambda z, *_: UNetOutput(z, [], []), schedule, x, noise, t, None)
    betas = torch.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2
    alphas_cumprod = (1 - betas).cumprod(0)[t - 1, None, None, None]
    z = alphas_cumprod**0.5 * x + (1 - alphas_cumprod) ** 0.5 * noise
    assert_close(loss, (z - noise).square().mean(2))


def test_training_windows_are_causal_and_prefer_clean_frames():
    assert build_training_mask(5).equal(torch.ones(5, 5).tril(-1).bool())
    assert build_training_mask(5, causal=False).equal(~torch.eye(5).bool())
    t = torch.tensor([900, 0, 500, 100, 700])
    assert keep_lowest_timesteps(build_training_mask(5), t, 4).equal(build_training_mask(5))
    assert keep_lowest_timesteps(build_training_mask(5), t, 2)[4].tolist() == [False, True, False, True, False]


def run_rollout(unet, c2w, K, **options):
    rollout = Rollout(unet, create_schedule(unet.config), GRID, steps=2, window=3, **options)
    generator = torch.Generator().manual_seed(1)
    for i in range(2):
        rollout.observe(torch.randn(16, *GRID, generator=generator), c2w[i], K[i])
    return torch.stack([rollout.generate(c2w[i], K[i]) for i in range(2, len(c2w))])


@pytest.mark.parametrize(("dtype", "distance"), [(torch.float32, 10), (torch.bfloat16, 1000)])
def test_a_rollout_ignores_the_world_frame_and_follows_the_relative_pose(kind, dtype, distance):
    unet = create_tiny_unet(kind).to(dtype)
    c2w, K = sample_poses(7), sample_intrinsics(7)
    world = sample_world_transform(distance)
    assert_close(run_rollout(unet, world @ c2w, K, capacity=4), run_rollout(unet, c2w, K, capacity=4))
    unperturbed = run_rollout(unet, c2w[:3], K)  # so few views that the window holds them all, wherever they are
    for perturbed in perturb_pose(c2w[:3], 2):
        assert_differs(run_rollout(unet, perturbed, K), unperturbed, by=2e-3)


def test_an_input_is_cached_at_the_lowest_trained_timestep_and_a_generated_view_at_the_context_timesteps_noise():
    unet = create_tiny_unet("paper")
    c2w, K = sample_poses(2), sample_intrinsics(2)
    image = torch.randn(16, *GRID)
    unet_inputs, timesteps = [], []
    unet.register_forward_pre_hook(lambda _, inputs: unet_inputs.append(inputs[0][0, 0]))
    unet.register_forward_pre_hook(lambda _, inputs: timesteps.append(int(inputs[1])))
    rollout = Rollout(unet, Schedule(unet.config), GRID, steps=1, context_timestep=400)
    rollout.observe(image, c2w[0], K[0])
    view, (alpha, sigma) = rollout.generate(c2w[1], K[1]), rollout.schedule.get_coefficients(torch.tensor(400))
    assert timesteps == [int(to_uniform_timesteps(torch.tensor(0.0))), TIMESTEPS, 400]
    assert (unet_inputs[0] - image).std() == pytest.approx(0.00085**0.5, rel=0.15)
    noise = (unet_inputs[-1] - alpha * view) / sigma
    covariance = torch.stack([noise, view, unet_inputs[1]]).flatten(1).cov()[0]
    assert_close(covariance, torch.tensor([1, 0, 0]), 0.15)  # the noise is independent of the initial noise


@pytest.mark.parametrize("kind", [kind for kind in TINY_UNETS if kind != "tiny-sweep"])
def test_bfloat16_stays_near_float32(kind):
    """The sweep copies pixels, so on white noise any shift changes them all. test_stereo.py tests it on images."""
    unet = create_tiny_unet(kind)
    c2w, K = sample_world_transform(1000) @ sample_poses(5), sample_intrinsics(5)
    expected = run_rollout(unet, c2w, K)
    assert (run_rollout(unet.bfloat16(), c2w, K) - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("kind", [pytest.param(k, marks=[pytest.mark.slow] * (k != "paper")) for k in TINY_UNETS])
def test_ten_times_the_training_length_in_bounded_memory(kind):
    unet = create_tiny_unet(kind)
    c2w, K = sample_poses(82), sample_intrinsics()
    rollout = Rollout(unet, create_schedule(unet.config), GRID, steps=1, capacity=8, context_timestep=150)
    buffers = [(t.data_ptr(), t.shape) for t in rollout.cache.layers]
    views = []
    for i in range(82):
        if i in (0, 40):
            rollout.observe(torch.randn(16, *GRID), c2w[i], K)
        else:
            views.append(rollout.generate(c2w[i], K))
    cache = rollout.cache
    view_stds = torch.stack(views).std((1, 2, 3))
    assert [(t.data_ptr(), t.shape) for t in cache.layers] == buffers
    assert sorted(cache.occupied) == list(range(8))
    assert cache.c2w[[s for s in cache.occupied if cache.is_input[s]]].equal(c2w[[0, 40]])
    assert 0.8 < view_stds[-10:].mean() / view_stds[:10].mean() < 1.2


def test_guidance_moves_away_from_the_view_without_context(kind):
    unet = create_tiny_unet(kind)
    c2w, K = sample_poses(2), sample_intrinsics(2)
    image = torch.randn(16, *GRID)

    def generate_view(guidance, observe=True):
        rollout = Rollout(unet, create_schedule(unet.config), GRID, steps=1, guidance=guidance)
        if observe:
            rollout.observe(image, c2w[0], K[0])
        rollout.generator.manual_seed(1)
        return rollout.generate(c2w[1], K[1])

    unconditional, conditional = generate_view(1, observe=False), generate_view(1)
    assert_differs(conditional, unconditional)
    assert_close(generate_view(3), unconditional + 3 * (conditional - unconditional))


@pytest.mark.slow
def test_a_rollout_is_two_whole_graphs(kind):
    """One for the denoising step, one for the cache pass. A read from the device would break them."""
    graphs = []
    one_level = {"widths": (32,), "heads": (2,), "frame_levels": (0,)}  # the other kinds trace the down and up paths
    unet = create_tiny_unet(kind, **one_level if kind.endswith("Attention") else {})
    c2w, K = sample_poses(7), sample_intrinsics(7)

    def wrap(function):
        return torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)

    torch.compiler.reset()
    assert_close(run_rollout(unet, c2w, K, capacity=4, wrap=wrap), run_rollout(unet, c2w, K, capacity=4))
    assert len(graphs) == 2


@pytest.mark.slow
def test_the_compiled_rollout_equals_the_eager_one():
    unet = create_tiny_unet("tiny-sweep")
    c2w, K = sample_poses(5), sample_intrinsics(5)
    torch.compiler.reset()
    compiled = run_rollout(unet, c2w, K, wrap=lambda f: accelerate_step(f, torch.device("cpu"), True))
    assert_close(compiled, run_rollout(unet, c2w, K), 1e-3)

"""--preset paper is the papers' recipe, on the papers' networks."""

import pytest
import torch
from helpers import TINY_FLAGS, get_refusal_message

import train
from nanonvs import checkpoint
from nanonvs.synthetic.rooms import Room
from nanonvs.training.recipes import RECIPES, compute_ema_decay, compute_learning_rate
from nanonvs.training.tasks import draw_frames


def test_causnvs_is_appendix_a_and_nothing_besides():
    recipe = RECIPES["causnvs"]["paper"]
    assert (recipe.image_size, recipe.frames, recipe.window, recipe.batch, recipe.steps) == (
        (256, 256),
        8,
        7,
        128,
        150_000,
    )
    assert [compute_learning_rate(recipe, step, []) for step in (500, 1000, 150_000)] == [5e-5, 1e-4, 1e-4]
    assert [compute_ema_decay(recipe, step) for step in (1, 1000, 150_000)] == [0.9999] * 3
    additions = "muon", "clip", "weight_decay", "scale_jitter", "span", "clean_context", "widen", "huber"
    assert not any(getattr(recipe, name) for name in additions)


def test_the_paper_preset_draws_frames_from_the_whole_clip():
    scene = Room(0, views=400).to_scene(16)
    generator = torch.Generator().manual_seed(0)

    def sample_spans(max_span):
        frames = torch.stack([draw_frames(scene, 8, generator, max_span)[0] for _ in range(200)])
        return (frames.amax(1) - frames.amin(1)).float()

    expected_span = 401 * 7 / 9  # of 8 uniform draws from 400 frames
    assert sample_spans(RECIPES["causnvs"]["paper"].span).mean() == pytest.approx(expected_span, abs=10)
    assert sample_spans(150).max() < 150


@pytest.mark.parametrize(
    "args",
    [
        ["--init", "shipped"],
        ["--init", checkpoint.get_bundled_path("causnvs", "cape")],
        ["--init", "scratch", "--vae", checkpoint.get_bundled_path("causnvs", "cape")],
        *(["--model", model, "--init", init] for model in ("metaview", "backbone") for init in ("shipped", "scratch")),
        ["--model", "vae", "--init", "shipped"],
        ["--model", "depth"],
    ],
)
def test_small_networks_are_refused(tmp_path, args):
    flags = ["--size", 32, "--height", 32, "--batch", 1, "--steps", 1, "--validate", 0]
    message = get_refusal_message(train, *TINY_FLAGS, *flags, "--preset", "paper", *args, "--out", tmp_path / "run")
    assert "--preset paper" in message
    assert not any(tmp_path.iterdir())

"""The training loop: it learns, it resumes exactly, and it loses nothing."""

import os
import shutil
import signal
import subprocess
import time
from dataclasses import replace

import layouts_on_disk as disk
import pytest
import torch
from helpers import (
    TINY_FLAGS,
    assert_close,
    assert_same_run,
    get_refusal_message,
    read_checkpoint_tensors,
    read_log,
    read_losses,
    read_output_images,
    run_command,
    start_training,
    train_tiny,
)
from PIL import Image

import sample
import train
from mmdit import is_adapter_parameter
from nanonvs import checkpoint
from nanonvs.scenes import dataset
from nanonvs.training import causnvs_task, loader
from nanonvs.training.optim import Optimizer
from nanonvs.training.recipes import RECIPES

MODELS = ["causnvs", "metaview"]


@pytest.mark.parametrize(
    "flags",
    [
        "--model causnvs",
        "--model metaview",
        pytest.param("--encoding urope --frames 3", marks=pytest.mark.slow),
        pytest.param("--arch sweep", marks=pytest.mark.slow),
        pytest.param("--arch projection", marks=pytest.mark.slow),
        "--model vae",
        "--model depth",
        "--model backbone",
    ],
)
def test_a_tiny_run_learns(tmp_path, flags):
    steps = 60 if flags == "--arch sweep" else 30  # untrained, the sweep already warps the inputs
    loss = train_tiny(tmp_path, *flags.split(), "--steps", steps, "--validate", 2)
    assert sum(loss[-8:]) < 0.9 * sum(loss[1:9])
    lines = read_log(tmp_path)
    assert [line["step"] for line in lines] == list(range(steps + 1))
    assert lines[-1]["val_loss"] < lines[0]["val_loss"]
    assert Image.open(tmp_path / f"samples/{steps:07d}.png").width >= 4 * 32


@pytest.mark.parametrize("model", MODELS)
def test_raising_steps_ends_bit_identical_to_an_uninterrupted_run(tmp_path, model):
    train_tiny(tmp_path / "uninterrupted", "--model", model, "--batch", 2, "--steps", 4)
    for steps in (2, 4, 4, 3):
        train_tiny(tmp_path / "resumed", "--model", model, "--batch", 2, "--steps", steps)
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "resumed")


@pytest.mark.parametrize("model", MODELS)
def test_accumulation_equals_one_large_batch(tmp_path, model):
    args = ["--model", model, "--steps", 3, "--batch", 2]
    assert train_tiny(tmp_path / "a", *args, "--micro-batch", 1) == pytest.approx(
        train_tiny(tmp_path / "b", *args), rel=1e-4
    )


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_killed_run_ends_bit_identical(tmp_path, signal_number):
    """A terminal's or a scheduler's signal goes to the workers too. SIGKILL hits the trainer alone, inside a write."""
    out = tmp_path / "broken"
    data = ["--dataset", "re10k", "--data-root", tmp_path / "data", "--validate", 0, "--batch", 2, "--frames", 2]
    for seed in range(3):
        disk.write_re10k(tmp_path / "data", seed)
    flags = ["--steps", 1000, "--save-every", 1 if signal_number == signal.SIGKILL else 1000, "--workers", 1]
    process = start_training(out, *data, *flags, start_new_session=True, stderr=subprocess.PIPE)
    wait_until(lambda: (out / "log.jsonl").exists() and (out / "log.jsonl").read_text().count("\n") >= 2, process)
    if signal_number == signal.SIGKILL:
        wait_until(lambda: any(out.glob("checkpoint.pt.*.partial")), process)
        process.kill()
    else:
        os.killpg(process.pid, signal_number)
    assert b"Traceback" not in process.communicate(timeout=60)[1]  # stderr closes only when the workers end too
    saved = checkpoint.read_checkpoint(out / "checkpoint.pt")["run"]["step"]
    if signal_number != signal.SIGKILL:
        assert (saved, process.returncode) == (len(read_losses(out)), 128 + signal_number)
    for directory in (out, tmp_path / "uninterrupted"):
        train_tiny(directory, *data, "--steps", saved + 2)
    assert_same_run(out, tmp_path / "uninterrupted")
    assert not any(out.glob("*.partial"))


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path):
    resource = pytest.importorskip("resource")
    train_tiny(tmp_path, "--steps", 1, "--batch", 1)
    previous, limits = (tmp_path / "checkpoint.pt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(previous) // 2, limits[1]))
    try:
        message = get_refusal_message(train, *TINY_FLAGS, "--out", tmp_path, "--steps", 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "checkpoint.pt: could not write" in message
    assert (tmp_path / "checkpoint.pt").read_bytes() == previous and not any(tmp_path.glob("*.partial"))


@pytest.mark.parametrize("factor", [torch.nan, torch.inf])
def test_a_non_finite_step_changes_nothing(tmp_path, monkeypatch, factor):
    train_tiny(tmp_path, "--steps", 2, "--batch", 1)
    before, loss = read_checkpoint_tensors(tmp_path), causnvs_task.compute_pixel_loss
    monkeypatch.setattr(causnvs_task, "compute_pixel_loss", lambda *args: factor * loss(*args))
    assert train_tiny(tmp_path, "--steps", 3)[-1] is None
    torch.testing.assert_close(read_checkpoint_tensors(tmp_path), before, atol=0, rtol=0)


def test_the_sweep_neither_takes_nor_gives_an_autoencoder(tmp_path):
    sweep, cape = (checkpoint.get_bundled_path("causnvs", encoding) for encoding in (None, "cape"))
    assert "own pixels" in get_refusal_message(train, *TINY_FLAGS, "--out", tmp_path, "--arch", "sweep", "--vae", cape)
    for args in (["--vae", sweep], ["--model", "vae", "--init", sweep]):
        assert "causnvs-urope.pt: these weights read pixels" in get_refusal_message(
            train, *TINY_FLAGS, "--out", tmp_path, *args
        )


@pytest.mark.parametrize(("arch", "is_cached"), [("paper", True), ("sweep", False)])
def test_only_an_autoencoders_latents_are_cached(tmp_path, monkeypatch, arch, is_cached):
    keys = []
    monkeypatch.setattr(loader, "compute_latents_key", lambda *args: keys.append(args))
    train_tiny(tmp_path, "--arch", arch, "--pool-side", 0, "--cache-latents", "--steps", 1, "--batch", 1)
    assert bool(keys) == is_cached


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--arch", "sweep", "--encoding", "urope"], "--encoding goes with --arch paper"),
        (["--arch", "sweep", "--no-causal"], "--no-causal goes with --arch paper"),
        (["--arch", "sweep", "--model", "metaview"], "no network with --arch sweep"),
        (["--arch", "projection", "--encoding", "urope"], "--encoding urope: the network uses cape"),
        (["--arch", "paper", "--init", checkpoint.get_bundled_path("causnvs")], "have --arch sweep"),
    ],
)
def test_flags_that_do_not_fit_the_architecture_are_refused(tmp_path, flags, message):
    assert message in get_refusal_message(train, *TINY_FLAGS, "--out", tmp_path, *flags)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], "UNet in model.py, ScratchUNet in nanonvs/models/scratch.py, RayAttention in"),
        (["--no-causal"], "UNet in model.py"),
        (["--encoding", "urope"], "URoPEAttention in nanonvs/models/urope.py"),
        (["--model", "metaview"], "MMDiT in mmdit.py"),
        (["--arch", "sweep"], "not the paper's: StereoNet in nanonvs/models/sweep/network.py"),
        (["--arch", "projection"], "not the paper's: SmallUNet in"),
    ],
)
def test_the_flags_choose_the_network_and_the_first_lines_name_it(tmp_path, capsys, flags, expected):
    train_tiny(tmp_path, *flags, "--steps", 1, "--batch", 1)
    network_line, loss_line, *_ = capsys.readouterr().out.splitlines()
    assert expected in network_line and ("diffusion.py" in loss_line) == ("--arch" not in flags)
    networks = checkpoint.load_networks(tmp_path / "checkpoint.pt")
    assert "mmdit" in networks or networks["unet"].config.causal == ("--no-causal" not in flags)


def test_each_configuration_has_its_own_default_directory():
    variants = ["", "--no-causal", "--encoding urope", "--arch sweep", "--model metaview", "--model metaview --no-z"]
    assert len({train.parse_args(flags.split()).out for flags in variants}) == len(variants)


def test_a_clip_whose_images_were_deleted_is_skipped_and_counted(tmp_path, capsys):
    for seed in range(3):
        disk.write_re10k(tmp_path / "data", seed)
    flags = ["--dataset", "re10k", "--data-root", tmp_path / "data", "--frames", 2]
    train_tiny(tmp_path / "run", *flags, "--steps", 1)
    (held_out_name,) = (tmp_path / "run/held_out.txt").read_text().splitlines()
    assert dataset.IndexedScenes(tmp_path / "run/clips.sqlite", "held_out")[0].name.endswith(f"{held_out_name}.txt")
    for directory in sorted({image.parent for image in tmp_path.rglob("data/**/*.jpg")})[1:]:
        shutil.rmtree(directory)
    assert len(train_tiny(tmp_path / "run", *flags, "--steps", 3, "--validate", 1)) == 3
    assert "examples were unusable" in capsys.readouterr().out


def test_conflicting_settings_are_refused_by_name(tmp_path):
    train_tiny(tmp_path, "--steps", 2, "--batch", 1)
    for flag, *values in (
        ["--encoding", "urope"],
        ["--arch", "sweep"],
        ["--lr", 1],
        ["--seed", 1],
        ["--model", "vae"],
    ):
        assert f"trained with {flag}" in get_refusal_message(train, *TINY_FLAGS, "--out", tmp_path, flag, *values)
    assert "starts at 2 or later" in get_refusal_message(train, *TINY_FLAGS, "--out", tmp_path, "--cooldown", 1, 5)
    assert len(train_tiny(tmp_path, "--steps", 3, "--cooldown", 2, 3)) == 3  # it changes no step already taken


def test_a_run_keeps_its_recipe_when_the_preset_changes(tmp_path, monkeypatch):
    train_tiny(tmp_path / "uninterrupted", "--lr", 0.004, "--batch", 1, "--steps", 2)
    train_tiny(tmp_path / "resumed", "--lr", 0.004, "--batch", 1, "--steps", 1)
    monkeypatch.setitem(RECIPES["causnvs"], "tiny", replace(RECIPES["causnvs"]["tiny"], frames=3))
    train_tiny(tmp_path / "resumed", "--steps", 2)
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "resumed")


def test_a_run_that_continues_after_its_cooldown_warms_up_again(tmp_path):
    args = ["--model", "depth", "--batch", 1, "--lr", 0.01, "--warmup", 2]
    train_tiny(tmp_path, *args, "--cooldown", 2, 4, "--steps", 4)
    train_tiny(tmp_path, *args, "--cooldown", 2, 4, "--steps", 5)
    train_tiny(tmp_path, *args, "--cooldown", 7, 9, "--steps", 10)
    assert [line["lr"] for line in read_log(tmp_path)] == [x / 200 for x in (1, 2, 2, 1, 1, 2, 2, 2, 1, 1)]


def test_with_no_data_it_says_where_it_looked_and_what_it_accepts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    message = get_refusal_message(train, "--dataset", "re10k")
    assert all(x in message for x in (str(tmp_path / "data/re10k"), "000000.torch", "unzip", "--dataset synthetic"))
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("cache", ["--cache-latents", "--no-cache-latents"])
def test_mixed_data_with_a_bad_image_trains_and_the_checkpoint_samples(tmp_path, capsys, model, cache):
    clip, _ = disk.write_re10k(tmp_path / "a", 0), disk.write_chunk(tmp_path / "a", 1)
    disk.write_dl3dv(tmp_path / "b", 2), disk.write_dl3dv(tmp_path / "b", 6)
    for image in [*tmp_path.rglob("1399000.jpg"), *tmp_path.rglob("frame_00002.png")]:
        image.write_bytes(image.read_bytes()[:500])
    data = ["--dataset", "re10k", "dl3dv", "--data-root", tmp_path / "a", tmp_path / "b"]
    assert len(train_tiny(tmp_path / "run", *data, "--model", model, cache, "--steps", 3, "--frames", 2)) == 3
    printed = capsys.readouterr()
    assert "3 clips to train on, 1 held out" in printed.out and "does not decode" in printed.err
    weights = ["--model", model, "--checkpoint", tmp_path / "run/checkpoint.pt"]
    run_command(sample, *weights, "--scene", clip, "--inputs", 0, "--frames", 2, "--out", tmp_path / "out")
    assert read_output_images(tmp_path / "out").shape == (2, 32, 57, 3)  # the images' shape


def test_metaview_trains_its_adapter_and_no_frozen_weight(tmp_path):
    train_tiny(tmp_path / "backbone", "--model", "backbone", "--steps", 1)
    args = ["--model", "metaview", "--init", tmp_path / "backbone/checkpoint.pt", "--steps"]
    train_tiny(tmp_path / "adapter", *args, 1)
    backbone, early = read_checkpoint_tensors(tmp_path / "backbone"), read_checkpoint_tensors(tmp_path / "adapter")
    train_tiny(tmp_path / "adapter", *args, 3)
    for name, t in read_checkpoint_tensors(tmp_path / "adapter").items():
        part, _, parameter = name.partition("/")
        if part in ("vae", "depth", "mmdit") and not is_adapter_parameter(parameter):
            assert t.equal(backbone[name]), name
        elif part == "mmdit" and t.ndim == 2 and "to_q_3D" not in name:
            assert not t.equal(early[name]), name


@pytest.mark.parametrize(
    ("flag", "field", "value"), [("--no-z", "split", (16, 8, 8)), ("--no-geometry-tokens", "geometry_width", 0)]
)
def test_the_ablation_flags_reach_the_checkpoint(tmp_path, flag, field, value):
    for steps in (1, 2):
        train_tiny(tmp_path, "--model", "metaview", flag, "--batch", 1, "--steps", steps)
    assert getattr(checkpoint.load_networks(tmp_path / "checkpoint.pt")["mmdit"].config, field) == value


@pytest.mark.parametrize(("muon", "fused"), [(False, True), (False, False), (True, True), (True, False)])
@pytest.mark.parametrize("clip", [1.0, 0.0])
def test_the_optimizer_agrees_with_pytorchs(muon, fused, clip):
    ours, theirs = torch.nn.Linear(48, 32, bias=False), torch.nn.Linear(48, 32, bias=False)
    theirs.load_state_dict(ours.state_dict())
    start = ours.weight.detach().clone()
    optimizer, ema = Optimizer(ours, muon, clip, 0.1, torch.bfloat16), start
    optimizer.fused = fused
    options = {"momentum": 0.9, "adjust_lr_fn": "match_rms_adamw"} if muon else {}
    reference = (torch.optim.Muon if muon else torch.optim.AdamW)(
        theirs.parameters(), 0.01, weight_decay=0.1, **options
    )
    for step in range(1, 5):
        gradient = torch.randn(32, 48) * 0.01 * step  # the last two are clipped
        ours.weight.grad, theirs.weight.grad = gradient.clone(), gradient
        assert_close(optimizer.step(step, 0.01, 0.9), torch.nn.utils.clip_grad_norm_(theirs.parameters(), clip or 1e9))
        reference.step()
        ema = 0.9 * ema + 0.1 * ours.weight.detach()
    assert (ours.weight - theirs.weight).norm() < (0.05 if muon else 1e-4) * (theirs.weight - start).norm()
    assert_close(optimizer.ema["weight"], ema, 1e-6)


@pytest.mark.parametrize("muon", [False, True])
@pytest.mark.parametrize("clip", [1.0, 0.0])
def test_fused_and_stacked_steps_equal_single_ones_with_channels_last_and_a_bad_gradient(muon, clip):
    convs = [torch.nn.Sequential(*(torch.nn.Conv2d(32, 32, 2) for _ in range(3))) for _ in range(2)]
    convs = [conv.to(memory_format=torch.channels_last) for conv in convs]
    convs[1].load_state_dict(convs[0].state_dict())
    optimizers, x = [Optimizer(conv, muon, clip, 0.1, torch.float32) for conv in convs], torch.randn(2, 32, 8, 8)
    assert optimizers[0].fused
    optimizers[1].fused = False
    for conv, optimizer in zip(convs, optimizers, strict=True):
        for step, factor in enumerate([1, torch.nan, 3], 1):
            (factor * conv(x).square().sum()).backward()
            optimizer.step(step, 0.01, 0.9)
    torch.testing.assert_close(*([o.weights, o.exp_avg, o.exp_avg_sq, o.ema] for o in optimizers))

"""train.py's interface: its flags, the run's directory, its images and its printed output."""

import shlex
from dataclasses import fields

import layouts_on_disk as disk
import numpy as np
import pytest
import torch
from helpers import (
    TINY_FLAGS,
    get_refusal_message,
    read_checkpoint_tensors,
    read_log,
    read_output_images,
    run_command,
    train_tiny,
    write_room_directory,
)
from PIL import Image, ImageColor

import sample
import train
from metrics import psnr
from nanonvs import checkpoint
from nanonvs.scenes.layouts import open_scene
from nanonvs.scenes.scene import to_tensor
from nanonvs.training import report, target_view_tasks
from nanonvs.training.recipes import Recipe
from scripts import export

NUMERIC_FLAGS = [f.name for f in fields(Recipe) if f.type is not bool] + ["seed", "workers"]
ZERO_ALLOWED = {"height", "span", "overlap", "scale_jitter", "huber", "warmup", "weight_decay", "clip", "ema"}
ZERO_ALLOWED |= {"ema_warmup", "crop", "validate", "seed", "workers"}
ZERO_ALLOWED |= {"pool_side", "wide_every", "pixel_weight", "perceptual_weight", "auxiliary_weight"}
ZERO_ALLOWED |= {"interpolation", "teacher_forcing"}


def get_one_line_error(*args):
    message = get_refusal_message(train, *TINY_FLAGS, "--workers", 0, "--steps", 1, *args)
    assert "\n" not in message
    return message


@pytest.mark.parametrize("name", NUMERIC_FLAGS)
def test_a_number_out_of_range_is_refused_in_one_line(tmp_path, name):
    flag = "--" + name.replace("_", "-")
    for value in ["-1", "nan", "inf", "1e999", "9" * 30, *["0"] * (name not in ZERO_ALLOWED)]:
        assert flag in get_one_line_error("--out", tmp_path / "run", f"{flag}={value}")
    assert not any(tmp_path.iterdir())


def test_every_other_number_may_be_zero(tmp_path):
    zeros = [f"--{name.replace('_', '-')}=0" for name in ZERO_ALLOWED]
    assert np.isfinite(train_tiny(tmp_path, *zeros, "--steps", 2, "--batch", 1)).all()


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        (["--size", 4096], "pixels"),
        (["--size", 36], "multiples of"),
        (["--height", 3], "multiples of"),
        (["--crop", 20], "--crop: these networks need multiples of"),
        (["--frames", 1], "at least 2"),
        (["--cooldown", 5, 5], "FROM must come before TO"),
        (["--cooldown", "nan", 5], "--cooldown"),
        (["--device", "gpu"], "gpu"),
        (["--no-z"], "--model metaview"),
        (["--model", "vae", "--no-causal"], "--model causnvs"),
        (["--exclude", "names.txt"], "a real --dataset"),
    ],
)
def test_invalid_flags_are_refused_and_create_no_files(tmp_path, args, expected_message):
    assert expected_message in get_one_line_error("--out", tmp_path / "runs/new", *args)
    assert not any(tmp_path.iterdir())


def test_a_path_of_the_wrong_type_is_refused_by_name(tmp_path):
    disk.write_re10k(tmp_path / "data")
    (file := tmp_path / "a file").write_text("mine")
    (directory := tmp_path / "a folder").mkdir()
    data = ["--dataset", "re10k", "--model", "metaview", "--out", tmp_path / "run"]
    assert f"{file}: a file, not a folder" in get_one_line_error(*data, "--data-root", file)
    data += ["--data-root", tmp_path / "data"]
    for flag, path in (("--out", file), ("--out", file / "run"), ("--frames-root", file)):
        assert f"{file}: a file, not a folder" in get_one_line_error(*data, flag, path)
    assert f"{directory}: a folder, not a file" in get_one_line_error(*data, "--exclude", directory)
    for flag in ("--init", "--vae", "--geometry", "--exclude", "--frames-root"):
        for path in [tmp_path / "absent", *[file, directory] * (flag in ("--init", "--vae", "--geometry"))]:
            assert str(path) in get_one_line_error(*data, flag, path)
    assert file.read_text() == "mine" and not (tmp_path / "run").exists()


def test_a_concurrent_run_in_the_same_directory_is_refused(tmp_path, monkeypatch):
    take_step = train.Trainer.take_step
    messages = []

    def step_with_concurrent_run(self):
        monkeypatch.undo()
        messages.append(get_one_line_error("--out", tmp_path))
        return take_step(self)

    monkeypatch.setattr(train.Trainer, "take_step", step_with_concurrent_run)
    train_tiny(tmp_path, "--steps", 1, "--batch", 1)
    assert "another run is training here" in messages[0]
    assert len(train_tiny(tmp_path, "--steps", 2)) == 2


@pytest.mark.parametrize(
    "name",
    [
        "log.jsonl",
        "curves.png",
        "samples/0000001.png",
        "clips.sqlite",
        "held_out.txt",
        "shards-0000005/a",
        "checkpoint.pt",
    ],
)
def test_a_file_that_no_run_wrote_is_never_replaced(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"step": 7}\n')
    before = set(tmp_path.rglob("*"))
    for _ in range(2):
        assert name.partition("/")[0] in get_one_line_error("--out", tmp_path)
    assert (tmp_path / name).read_text() == '{"step": 7}\n' and set(tmp_path.rglob("*")) == before


def test_tensorboard_gets_the_logs_numbers(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train_tiny(tmp_path, "--steps", 1)
    train_tiny(tmp_path, "--steps", 2, "--validate", 1)
    accumulator = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in ("loss", "val_psnr"):
        expected = {record["step"]: record[name] for record in read_log(tmp_path) if name in record}
        assert expected and {event.step: event.value for event in accumulator.Scalars(name)} == pytest.approx(expected)


def test_resuming_repairs_a_corrupt_log(tmp_path):
    train_tiny(tmp_path, "--steps", 1, "--batch", 1)
    with (tmp_path / "log.jsonl").open("ab") as file:
        file.write(b'\0\0\xff\n{"step": 2, "loss": 1.0}\n{"step": 3, "lo')
    train_tiny(tmp_path, "--steps", 2)
    assert [record["step"] for record in read_log(tmp_path)] == [1, 2]


@pytest.mark.parametrize(("model", "input_count"), [("causnvs", 2), ("metaview", 1)])
def test_a_run_reports_its_initial_weights_its_scores_and_the_sampling_command(tmp_path, capsys, model, input_count):
    scene = open_scene(write_room_directory(tmp_path / "data/room", side=32, depth=True))
    out = tmp_path / "my run"
    args = ["--model", model, "--dataset", "scenes", "--data-root", tmp_path / "data", "--validate", 1, "--batch", 1]
    train_tiny(out, *args, "--steps", 4, "--save-every", 2)
    printed = capsys.readouterr().out.splitlines()
    assert printed[2].startswith("starting from random weights") and any("hold out" in line for line in printed)
    validations = [record for record in read_log(out) if "val_psnr" in record]
    assert [record["step"] for record in validations] == [0, 2, 4]
    assert (
        len({record["val_psnr"] for record in validations}) == 3
        and len({record["copy_psnr"] for record in validations}) == 1
    )
    for record in validations:
        assert any(f"{record['val_psnr']:.2f} dB" in x and f"{record['copy_psnr']:.2f}" in x for x in printed)

    # The scores are those of the sheet's images, whose true views are images that the model was not given.
    sheet = to_tensor(Image.open(out / "samples/0000004.png"))[:, 18:50]
    views = scene.views(scene.present, (32, 32))
    input_tiles = torch.stack(sheet[..., : 32 * input_count].split(32, -1))
    pairs = sheet[..., 32 * input_count :].split(72, -1)
    expected, predicted = (torch.stack([pair[..., x : x + 32] for pair in pairs]) for x in (8, 40))
    assert float(psnr(expected, predicted).mean()) == pytest.approx(validations[-1]["val_psnr"])
    sources = [int(psnr(views.images, tile).argmax()) for tile in input_tiles]
    targets = [int(psnr(views.images, tile).argmax()) for tile in expected]
    assert views.images[targets].equal(expected) and not set(sources) & set(targets)
    nearest = torch.cdist(views.c2w[targets, :3, 3], views.c2w[sources, :3, 3]).argmin(1)
    assert float(psnr(expected, input_tiles[nearest]).mean()) == pytest.approx(validations[-1]["copy_psnr"])
    colours = {colour for _, colour in Image.open(out / "curves.png").getcolors(10**6)}
    assert all(ImageColor.getrgb(colour) in colours for _, colour in (report.LOSS_SERIES | report.PSNR_SERIES).values())

    python, script, *flags = shlex.split(printed[-1])
    assert (python, script[-9:], flags[-1]) == ("python", "sample.py", str(out / "checkpoint.pt"))
    run_command(sample, *flags, "--inputs", 0, "--frames", 1, "--size", 32, "--out", tmp_path / "views")
    assert len(read_output_images(tmp_path / "views")) == 1


def test_validation_changes_no_step(tmp_path):
    for count in (0, 1):
        train_tiny(tmp_path / str(count), "--steps", 2, "--batch", 1, "--save-every", 1, "--validate", count)
    expected, actual = (read_checkpoint_tensors(tmp_path / name) for name in ("0", "1"))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_extra_losses_count_in_validation(tmp_path, monkeypatch):
    args = ["--arch", "projection", "--steps", 1, "--batch", 1, "--validate", 1]
    depth_loss = target_view_tasks.compute_depth_loss
    train_tiny(tmp_path / "baseline", *args)
    monkeypatch.setattr(target_view_tasks, "compute_depth_loss", lambda *arguments: depth_loss(*arguments) + 100)
    train_tiny(tmp_path / "increased", *args)
    baseline, increased = (read_log(tmp_path / name)[-1]["val_loss"] for name in ("baseline", "increased"))
    assert increased - baseline == pytest.approx(100 * target_view_tasks.DEPTH_LOSS_WEIGHT, abs=0.01)


def test_weights_that_are_trained_are_named_and_fine_tuned(tmp_path, capsys):
    first = tmp_path / "first/checkpoint.pt"
    train_tiny(first.parent, "--steps", 1, "--batch", 1)
    for init, name in ((first, str(first)), ("shipped", "the bundled causnvs-cape.pt")):
        capsys.readouterr()
        train_tiny(out := tmp_path / str(init == first), "--init", init, "--steps", 1, "--batch", 1)
        assert capsys.readouterr().out.splitlines()[2].startswith(f"starting from {name}")
        assert read_log(out)[0]["lr"] < read_log(first.parent)[0]["lr"] / 100
    train_tiny(first.parent, "--steps", 1, "--batch", 1)
    assert capsys.readouterr().out.splitlines()[2].startswith(f"resuming {first} at step 1")


def test_an_exported_file_has_no_local_path_but_a_published_networks(tmp_path, capsys):
    for seed, name in enumerate(("included", "excluded")):
        write_room_directory(tmp_path / "data" / name, seed, side=32)
    (tmp_path / "names.txt").write_text("excluded")
    bundled_path = checkpoint.get_bundled_path("causnvs", "cape")
    args = ["--dataset", "scenes", "--data-root", tmp_path / "data", "--exclude", tmp_path / "names.txt"]
    train_tiny(tmp_path / "run", *args, "--vae", bundled_path, "--trust-poses", "--steps", 1, "--batch", 1)
    run_command(export, tmp_path / "run/checkpoint.pt", tmp_path / "exported.pt")
    for path in (tmp_path, bundled_path):
        assert str(path).encode() in (tmp_path / "run/checkpoint.pt").read_bytes()
        assert str(path).encode() not in (tmp_path / "exported.pt").read_bytes()

    networks = {"features": {"class": "Dino", "config": {"source": str(tmp_path / "dino")}, "weights": {}}}
    checkpoint.save_checkpoint(tmp_path / "dino.pt", "metaview", networks, run={"settings": {}})
    run_command(export, tmp_path / "dino.pt", tmp_path / "exported-dino.pt")
    assert f"keeps the local path {tmp_path / 'dino'}" in capsys.readouterr().err

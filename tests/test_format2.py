"""Format 2 checkpoints generate the images, and resume with the losses, that they did at commit 203ca75.

format2.pt was recorded with the code of that commit (torch 2.16, CPU, float32). For each entry of RUN_FLAGS:

1. `run_training` trained for SAVED_STEP steps. No preset has a painter or a ScratchMMDiT, so those two runs started
   from an untrained network of the tiny preset's size, in INITIAL_CHECKPOINT.
2. The run's log.jsonl was stored verbatim, and so was its checkpoint.pt except for the tensors' values (47 MB in all).
   Each weight and optimizer moment became a placeholder with its shape and a value range (see `expand_tensors`). The
   ranges follow the trained tensors' statistics, adjusted so that zero-initialised layers affect the images and few
   pixels saturate.
3. `generate_images` and `resume_training` ran on the expanded run directory, and their results were stored.

Do not record the fixture again: it stands for the files that users have. If a flag is renamed, change RUN_FLAGS. If a
class, config field or tensor is renamed, migrate it when the checkpoint is read. This file uses only public names.
"""

import hashlib
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import nanonvs
import nanonvs.metaview
import train

RECORDED_RUNS = torch.load(Path(__file__).with_name("format2.pt"), weights_only=True)

INITIAL_CHECKPOINT = "initial.pt"
COMMON_FLAGS = "--preset tiny --batch 2 --device cpu --precision fp32 --log-every 1 --validate 0"
RUN_FLAGS = {  # each run is named after the class that its checkpoint stores
    "SmallUNet": "",
    "SmallUNet-painter": f"--init {INITIAL_CHECKPOINT} --lr 0.003 --warmup 5",
    "StereoNet": "--arch sweep",
    "ScratchUNet-cape": "--arch paper",
    "ScratchUNet-urope": "--encoding urope",
    "AimedMMDiT": "--model metaview",
    "AimedMMDiT-backbone": "--model backbone",
    "ScratchMMDiT": f"--model metaview --init {INITIAL_CHECKPOINT}",
    "DepthNet": "--model depth",
}
SAVED_STEP = 10
FINAL_STEP = 13

# The loader and its options. Other options come from the checkpoint's config.
SAMPLERS = {
    "SmallUNet": (nanonvs.load, {}),
    "SmallUNet-painter": (nanonvs.load, {"steps": 4}),  # the painter does not run in the first DDIM step
    "StereoNet": (nanonvs.load, {}),
    "ScratchUNet-cape": (nanonvs.load, {}),
    "ScratchUNet-urope": (nanonvs.load, {}),
    "AimedMMDiT": (nanonvs.metaview.load, {"steps": 3}),
    "ScratchMMDiT": (nanonvs.metaview.load, {}),
}
IMAGE_SIZE = (32, 32)

MAX_PIXEL_ERROR = 1  # in 8-bit levels
# These tolerances are at least 5 times the largest error measured with torch 2.9 or with non-AVX CPU kernels.
MAX_MEAN_PIXEL_ERROR = 0.02
FIRST_LOSS_RELATIVE_TOLERANCE = 2e-4  # tighter, because no optimizer step has amplified rounding errors yet
RELATIVE_TOLERANCES = {"loss": 3e-3, "grad_norm": 1e-2, "lr": 1e-6, "weight_norm": 1e-5}


def expand_tensors(content, key_path=""):
    """Replace each placeholder `("uniform", shape, low, high)` by a float32 tensor with values from low to high.

    The values are a hash of the key path, so they do not depend on any library's random number generator.
    """
    match content:
        case dict():
            return {key: expand_tensors(value, f"{key_path}/{key}") for key, value in content.items()}
        case ("uniform", shape, low, high):
            digest = hashlib.shake_128(key_path.encode()).digest(2 * math.prod(shape))
            fractions = np.frombuffer(digest, "<u2").reshape(shape) / 0xFFFF
            return torch.tensor(low + (high - low) * fractions, dtype=torch.float32)
    return content


def write_run_directory(recorded_run, run_directory):
    run_directory.mkdir()
    torch.save(expand_tensors(recorded_run["checkpoint"]), run_directory / "checkpoint.pt")
    (run_directory / "log.jsonl").write_text(recorded_run["log"])
    (run_directory / "run.lock").touch()


def make_camera(x, yaw, focal_length):
    """A camera at `x` on a curved path, rotated by `yaw` radians about the vertical axis."""
    c2w = np.eye(4)
    c2w[:3, :3] = [[math.cos(yaw), 0, math.sin(yaw)], [0, 1, 0], [-math.sin(yaw), 0, math.cos(yaw)]]
    c2w[:3, 3] = x, 0.3 * x**2, 0.2 * x
    return nanonvs.Camera(c2w, [[focal_length, 0, 16.5], [0, focal_length, 15], [0, 0, 1]], IMAGE_SIZE)


def generate_images(run_name, checkpoint_path):
    """Return uint8 [3, H, W, 3]: a view between two input images, then two that overlap mostly outside the inputs."""
    load_model, options = SAMPLERS[run_name]
    model = load_model(checkpoint_path, scale=2.0, size=IMAGE_SIZE, seed=0, device="cpu", precision="fp32", **options)
    rows, columns = np.indices(IMAGE_SIZE)
    for index, camera in enumerate([make_camera(-0.13, 0.04, 30), make_camera(0.21, -0.03, 33)]):
        phases = np.stack([columns / 2 + index, rows / 3, (columns + rows) / 5 + index], -1)
        model.observe((127 + 120 * np.sin(phases)).astype(np.uint8), camera)
    targets = [make_camera(0.07, 0.01, 31), make_camera(0.37, 0.43, 29), make_camera(0.46, 0.61, 32)]
    return np.stack([np.array(model.generate(camera)) for camera in targets])


def run_training(run_name, run_directory, step_count):
    flags = f"{COMMON_FLAGS} {RUN_FLAGS[run_name]} --steps {step_count}".split()
    train.main([*flags, "--out", str(run_directory)])


def resume_training(run_name, run_directory):
    """Train until FINAL_STEP. Return the new steps' logged values, and the L2 norm of the saved (EMA) weights."""
    run_training(run_name, run_directory, FINAL_STEP)
    log_entries = [json.loads(line) for line in (run_directory / "log.jsonl").read_text().splitlines()]
    assert [entry["step"] for entry in log_entries] == list(range(1, FINAL_STEP + 1))
    metrics = {key: [entry[key] for entry in log_entries[SAVED_STEP:]] for key in ("loss", "grad_norm", "lr")}
    networks = torch.load(run_directory / "checkpoint.pt", weights_only=True)["networks"]
    weights = torch.cat([tensor.flatten() for entry in networks.values() for tensor in entry["weights"].values()])
    return metrics | {"weight_norm": weights.double().norm().item()}


@pytest.mark.parametrize("run_name", SAMPLERS)
def test_checkpoint_generates_recorded_images(run_name, tmp_path):
    recorded_run = RECORDED_RUNS[run_name]
    write_run_directory(recorded_run, tmp_path / "run")

    images = generate_images(run_name, tmp_path / "run/checkpoint.pt")

    pixel_errors = np.abs(images.astype(int) - recorded_run["images"].numpy())
    assert pixel_errors.max() <= MAX_PIXEL_ERROR
    assert pixel_errors.mean() <= MAX_MEAN_PIXEL_ERROR


@pytest.mark.parametrize("run_name", RUN_FLAGS)
def test_run_resumes_with_recorded_losses(run_name, tmp_path, monkeypatch):
    recorded_run = RECORDED_RUNS[run_name]
    monkeypatch.setenv("NANONVS_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)  # the run's settings hold --init as a relative path
    write_run_directory(recorded_run, tmp_path / "run")
    shutil.copy(tmp_path / "run/checkpoint.pt", INITIAL_CHECKPOINT)  # a resumed run does not use its weights

    metrics = resume_training(run_name, tmp_path / "run")

    expected = recorded_run["metrics"]
    assert metrics["loss"][0] == pytest.approx(expected["loss"][0], rel=FIRST_LOSS_RELATIVE_TOLERANCE)
    for key, tolerance in RELATIVE_TOLERANCES.items():
        assert metrics[key] == pytest.approx(expected[key], rel=tolerance), key

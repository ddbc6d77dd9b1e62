import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import train
from camera import axis_angle_to_matrix, build_intrinsics, build_pose
from model import UNetConfig
from nanonvs.architectures import ATTENTIONS, create_network, find_architecture
from nanonvs.legacy.sweep import SweepConfig
from nanonvs.models.scratch import ScratchConfig
from nanonvs.synthetic.rooms import Room, write_room

ROOT = Path(__file__).parent.parent
_SIZES = {"image_size": (32, 32), "widths": (32, 32), "heads": (2, 2), "blocks": 1, "frame_levels": (0, 1)}
_PROJECTION = find_architecture("causnvs", "projection").presets["tiny"]
TINY_UNETS = {
    "paper": UNetConfig(**_SIZES, groups=4, text=(2, 8), prediction="v"),
    **{attention.__name__: ScratchConfig(**_SIZES, attention=attention) for attention in ATTENTIONS},
    "tiny-paper": find_architecture("causnvs").presets["tiny"],
    "tiny-sweep": find_architecture("causnvs", "sweep").presets["tiny"],
    "tiny": _PROJECTION,
    "tiny-painter": replace(_PROJECTION, painter=(32, 32, 32), painter_guidance=0.0),
    "format-1-sweep": SweepConfig((32, 32), widths=(32, 32, 32), heads=(1, 1, 1)),
}


def assert_close(a, b, tolerance=1e-4):
    torch.testing.assert_close(a, b.to(a.dtype), atol=tolerance, rtol=0)


def assert_differs(a, b, by=1e-2):
    assert (a - b).abs().max() > by


def randomize_weights(network):
    """Layers that start at zero would let any property hold."""
    for p in network.parameters():
        if not p.any():
            torch.nn.init.normal_(p, std=p[0].numel() ** -0.5 if p.ndim > 1 else 0.1)
    return network.requires_grad_(False)


def create_tiny_unet(kind, **changes):
    unet = randomize_weights(create_network(replace(TINY_UNETS[kind], **{"channels": 16} | changes)))
    if kind == "tiny-sweep":  # random depths in images of white noise would amplify rounding errors 1000-fold
        for choose in unet.choose:
            choose.opinion.weight.mul_(0.25)
    return unet


def sample_poses(*shape, turn=0.2, spread=0.2):
    """General poses: identities and pure flips would hide a missing inverse."""
    return build_pose(
        axis_angle_to_matrix(turn * torch.randn(*shape, 3).double()), spread * torch.randn(*shape, 3).double()
    )


def sample_intrinsics(*shape):
    return build_intrinsics(*(0.8 + 0.5 * torch.rand(2, *shape)), *(0.4 + 0.2 * torch.rand(2, *shape)))


def sample_world_transform(distance):
    return build_pose(
        axis_angle_to_matrix(torch.tensor([1.0, -2.0, 0.5]).double()),
        distance * torch.tensor([0.6, 0.0, -0.8]).double(),
    )


def perturb_pose(c2w, view):
    """Two copies of poses [N, 4, 4] in which one view has another relative pose: shifted, and turned on the spot."""
    step = torch.tensor([0.2, -0.1, 0.1]).double()
    for change in (build_pose(axis_angle_to_matrix(0 * step), step), build_pose(axis_angle_to_matrix(step), 0 * step)):
        yield torch.cat([c2w[:view], c2w[view, None] @ change.to(c2w.dtype), c2w[view + 1 :]])


def write_room_directory(directory, seed=0, views=5, side=64, depth=False):
    write_room(Room(seed, views), directory, side, depth)
    return directory


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def read_output_images(directory):
    return np.stack([np.array(Image.open(p)) for p in sorted((directory / "images").iterdir())]).astype(float)


def run_command(command, *args):
    command.main([str(arg) for arg in args])


def get_refusal_message(command, *args):
    """The message of a command that must refuse."""
    with pytest.raises(SystemExit) as stop:
        run_command(command, *args)
    assert isinstance(stop.value.code, str)
    return stop.value.code


TINY_FLAGS = ["--preset", "tiny", "--device", "cpu", "--precision", "fp32", "--log-every", "1"]


def train_tiny(run_directory, *args):
    run_command(train, *TINY_FLAGS, "--workers", 0, "--validate", 0, "--out", run_directory, *args)
    return read_losses(run_directory)


def start_training(run_directory, *args, launcher=(), **options):
    command = [sys.executable, *launcher, ROOT / "train.py", *TINY_FLAGS, "--out", run_directory, *args]
    return subprocess.Popen([str(x) for x in command], **options)


def read_log(run_directory):
    return [json.loads(line) for line in (run_directory / "log.jsonl").read_text().splitlines()]


def read_losses(run_directory):
    return [line["loss"] for line in read_log(run_directory)]


def read_checkpoint_tensors(run_directory):
    """Every tensor of a run's checkpoint."""
    saved = torch.load(run_directory / "checkpoint.pt", weights_only=True)
    parts = {name: entry["weights"] for name, entry in saved["networks"].items()} | saved["resume"]
    return {f"{part}/{name}": t for part, named in parts.items() for name, t in named.items()}


def assert_same_run(a, b):
    torch.testing.assert_close(read_checkpoint_tensors(a), read_checkpoint_tensors(b), atol=0, rtol=0)
    assert read_losses(a) == read_losses(b)

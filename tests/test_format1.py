"""Checkpoints of format 1 give the images that they gave, and their runs resume.

format1.pt holds the runs that `train.py --preset tiny --steps 10` saved in that format, with their flags, and the
images that the code of that time made from them. To keep it small its tensors have only a shape: see `fill_tensors`.
"""

import json
import zlib

import numpy as np
import pytest
import torch
from helpers import ROOT, read_checkpoint_tensors, train_tiny

import nanonvs
from nanonvs import metaview

RUNS = torch.load(ROOT / "tests/format1.pt", weights_only=True)


def fill_tensors(content, name=""):
    """Seeded numbers of a trained network's size in every tensor."""
    if isinstance(content, dict):
        squares = {key: fill_tensors(t, key).square() for key, t in content.items()} if name == "square" else None
        return squares or {key: fill_tensors(value, key) for key, value in content.items()}
    if not isinstance(content, torch.Tensor) or not content.numel():
        return content
    u = 2 * torch.rand(content.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))) - 1
    is_gain = name.endswith("gain") or (name.endswith("weight") and u.ndim == 1)
    return 1 + u / 10 if is_gain else u / 10 if u.ndim == 1 else u * (2 / u[0].numel()) ** 0.5


def generate_images(load, Camera, path):
    model = load(path, scale=2.0, size=(32, 32), device="cpu", precision="fp32")
    y, x = np.mgrid[:32, :32]
    images = []
    for i in range(6):
        c2w = np.eye(4)
        c2w[:3, 3], c2w[0, 1], c2w[1, 0] = (0.11 * i, 0.013 * i * i, 0.05 * (i % 2)), 0.002 * i, -0.002 * i
        camera = Camera(c2w, [[30 + i, 0, 16], [0, 30 + i, 15], [0, 0, 1]], (32, 32))
        if i < 3:
            model.observe((127 + 120 * np.sin(np.stack([x / 2 + i, y / 3, (x + y) / 5], -1))).astype(np.uint8), camera)
        else:
            images.append(np.array(model.generate(camera)))
    return torch.tensor(np.stack(images))


@pytest.mark.parametrize("name", [name for name, run in RUNS.items() if "pictures" in run])
def test_format_1_weights_give_the_images_that_they_gave(name, tmp_path):
    torch.save(fill_tensors(RUNS[name]["checkpoint"]), path := tmp_path / "old.pt")
    images = generate_images(metaview.load if name == "metaview" else nanonvs.load, nanonvs.Camera, path)
    assert (images.int() - RUNS[name]["pictures"]).abs().max() <= 1


@pytest.mark.parametrize("name", RUNS)
def test_a_format_1_run_resumes_under_the_command_that_began_it(name, tmp_path):
    torch.save(fill_tensors(RUNS[name]["checkpoint"]), tmp_path / "checkpoint.pt")
    before = read_checkpoint_tensors(tmp_path)
    flags = [flag for flag in RUNS[name]["flags"] if flag != "--no-sweep"]  # the upgrade step in CHANGELOG.md
    train_tiny(tmp_path, *flags, "--steps", 11)
    lines, after = map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines()), read_checkpoint_tensors(tmp_path)
    assert [line["step"] for line in lines if line.get("loss")] == [11]
    assert after.keys() == before.keys()
    for part in ("weights/", "mean/", "square/"):  # one step on from what was saved, and not from a new start
        old, new = (torch.cat([t[key].flatten() for key in before if key.startswith(part)]) for t in (before, after))
        assert 0 < (new - old).norm() < 0.3 * old.norm()

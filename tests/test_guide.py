"""docs/method.md: all that it names exists, and its worked example is right and works as it says."""

import pkgutil
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, assert_close, randomize_weights, sample_intrinsics, sample_poses

import rope3d
from attention import Window, build_clip_window
from camera import invert_pose
from diffusion import build_training_mask

GUIDE = (ROOT / "docs/method.md").read_text("utf-8")
TRAINING_EXAMPLE, EXAMPLE = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)


def test_every_test_file_and_function_that_the_guide_names_exists():
    names = set(re.findall(r"`([\w./]+)`", GUIDE)) - {"nanonvs/models/prope.py", "nanonvs.model"}
    tests = re.findall(r"def (test_\w+)", "".join(path.read_text("utf-8") for path in ROOT.glob("tests/*.py")))
    paths = {name for name in names if "/" in name or name.endswith(".py")}
    assert {name for name in names if name.startswith("test_")} - set(tests) == set()
    assert [path for path in paths if not (ROOT / path).exists()] == []
    for name in names - paths:
        if "." in name:
            pkgutil.resolve_name(name)


def test_the_map_has_every_directory():
    directories = {path.parent.relative_to(ROOT).as_posix() for path in ROOT.glob("nanonvs/*/*.py")}
    assert [directory for directory in directories if f"`{directory}/`" not in GUIDE] == []


def test_the_training_example_updates_frame_attention():
    exec(TRAINING_EXAMPLE, example := {})
    assert all(layer.out.weight.any() for layer, _ in example["unet"].frame_layers)


def test_the_example_is_the_xyz_rope_without_depth():
    exec(EXAMPLE, example := {})
    layer, x, grid = randomize_weights(example["PRoPEAttention"](32, 2)), torch.randn(3, 15, 32), (3, 5)
    c2w, K = sample_poses(3), sample_intrinsics(3)
    window = Window(*(t[None] for t in build_clip_window(c2w, K, build_training_mask(3, causal=False), 2)))
    q, kv, _ = layer.project(x, window, grid)
    q, k, v = (t.transpose(1, 2).flatten(2, 3) for t in (q, *kv.unbind(2)))  # [1, H, F L, d]
    K[:, :2, 2] -= 0.5
    D = rope3d.build_xyz_encoding(
        invert_pose(c2w)[None].float(), K[None].float(), torch.zeros(1, 3, *grid), (8, 4, 4), base=100
    )
    mixed = F.scaled_dot_product_attention(
        rope3d.encode_xyz_query(q, D), rope3d.encode_xyz_key(k, D), rope3d.encode_xyz_key(v, D)
    )
    assert_close(
        layer(x, window, grid)[0], layer.out(rope3d.decode_xyz_output(mixed, D).transpose(1, 2).reshape(x.shape))
    )


@pytest.mark.slow
def test_the_examples_steps_test_train_and_sample_a_new_encoding(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    ignore = shutil.ignore_patterns(".*", "runs", "out", "data", "build", "__pycache__")
    clone = shutil.copytree(ROOT, tmp_path / "clone", ignore=ignore)
    (clone / "nanonvs/models/prope.py").write_text(EXAMPLE, "utf-8")
    networks = clone / "nanonvs/architectures.py"
    named = "from nanonvs.models.prope import PRoPEAttention\n" + r"\1 PRoPEAttention,"
    networks.write_text(re.sub(r"(?m)^(ATTENTIONS.* = \[)", named, networks.read_text("utf-8")), "utf-8")

    test, train, sample = (shlex.split(line) for line in GUIDE.split("```")[-2].strip().splitlines())
    tested, _, _ = (
        subprocess.run([sys.executable, *command], cwd=clone, check=True, stdout=subprocess.PIPE, text=True).stdout
        for command in (["-m", *test, "-rp"], [*train[1:], "--steps", "3"], [*sample[1:], "--frames", "2"])
    )
    for name in ("cached_equals", "a_later_frame", "the_unet_ignores_the_world_frame", "scores_ignore_the_world_frame"):
        assert re.search(rf"PASSED \S+test_{name}\w*\[PRoPEAttention", tested)
    saved = torch.load(clone / "runs/prope/checkpoint.pt", weights_only=True)
    assert saved["networks"]["unet"]["config"]["attention"] == "PRoPEAttention"
    assert any(clone.glob("out/*/images/*.png"))

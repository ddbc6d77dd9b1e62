"""XLA on four CPU devices. It needs an environment of its own (see .ci/run), and a process of its own."""

import importlib.util
import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from helpers import (
    ROOT,
    TINY_FLAGS,
    create_tiny_unet,
    randomize_weights,
    read_losses,
    read_output_images,
    run_command,
    train_tiny,
)

import sample
from nanonvs import checkpoint
from nanonvs.architectures import create_network, find_architecture
from nanonvs.models.depth import DEPTH_CONFIGS, DepthNet
from nanonvs.models.sweep.network import Patches, PatchesConfig
from vae import Autoencoder

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("torch_xla"), reason="needs torch_xla")]

# Runs a command, and records the number of compilations after each call of one method.
INSTRUMENTED_SCRIPT = """
import json, sys
import torch_xla.backends
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import nanonvs, sample, train
from nanonvs import metaview
command, owner, method = eval(sys.argv[1])
original, counts = getattr(owner, method), []
def instrumented(self, *args):
    result = original(self, *args)
    counts.append(met.metric_data("CompileTime")[0])
    if owner is train.Trainer:
        import torch_xla
        tensors = self.state.list_tensors() + list(self.network.parameters())  # frozen ones too
        sharded = [t for t in tensors if "devices=" in torch_xla._XLAC._get_xla_sharding_spec(t)]
        report["sharded"] = sum(t.numel() for t in sharded) / sum(t.numel() for t in tensors)
        report["fallbacks"] = met.executed_fallback_ops()
    return result
report = {"barriers": 0}
add_barrier = xm.optimization_barrier_
def count_barrier(tensors):
    report["barriers"] += 1
    add_barrier(tensors)
xm.optimization_barrier_ = count_barrier
setattr(owner, method, instrumented)
command.main(sys.argv[2:])
report["precision"] = torch_xla.backends.get_mat_mul_precision()
print(json.dumps({"fallbacks": met.executed_fallback_ops(), **report, "compilations": counts}))
"""


def get_model_flag(model):
    return "causnvs" if model == "sweep" else model


def save_minimal_checkpoint(model, path):
    """A checkpoint with one layer of each kind: on a CPU, XLA compiles for minutes even at the tiny preset."""
    networks = {"vae": Autoencoder(replace(find_architecture("vae").presets["tiny"], widths=(8,), patch=8))}
    if model == "causnvs":
        sizes = {"widths": (32,), "heads": (2,), "transformer_levels": (), "frame_levels": ()}
        networks["unet"] = create_tiny_unet("tiny-paper", **sizes)
    elif model == "sweep":
        networks["vae"] = Patches(PatchesConfig())
        networks["unet"] = create_tiny_unet("tiny-sweep", channels=48, widths=(8, 8, 8, 32))
    else:
        config = replace(
            find_architecture("metaview").presets["tiny"], channels=16, width=32, heads=1, blocks=1, geometry_width=96
        )
        networks["depth"] = DepthNet(DEPTH_CONFIGS["tiny"])
        networks["mmdit"] = create_network(config)
    entries = {name: checkpoint.serialize_network(randomize_weights(network)) for name, network in networks.items()}
    checkpoint.save_checkpoint(path, get_model_flag(model), entries)
    return path


def run_on_xla(instrumented_method, *args):
    environment = os.environ | {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "4"}
    environment["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    command = [sys.executable, "-c", INSTRUMENTED_SCRIPT, instrumented_method, *map(str, args), "--device", "xla"]
    result = subprocess.run(command, env=environment, cwd=ROOT, stdout=subprocess.PIPE, check=True, text=True)
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize("model", ["causnvs", "sweep", "metaview"])
def test_four_devices_match_one_and_stop_compiling(tmp_path, model):
    args = ["--model", get_model_flag(model), "--batch", 8, "--micro-batch", 1, "--no-cache-latents", "--validate", 0]
    args += ["--frames", 3, "--recompute"] if model == "causnvs" else []
    args += ["--init", save_minimal_checkpoint(model, tmp_path / "start.pt")]
    expected = train_tiny(tmp_path / "one", *args, "--steps", 9)
    train_tiny(tmp_path / "four", *args, "--steps", 1)  # XLA resumes a CPU's run, and then the CPU resumes XLA's
    xla_args = [*TINY_FLAGS, *args, "--steps", 7, "--validate", 1, "--out", tmp_path / "four"]
    report = run_on_xla("train, train.Trainer, 'take_step'", *xla_args)
    assert read_losses(tmp_path / "four") == pytest.approx(expected[:7], rel=1e-4)
    assert train_tiny(tmp_path / "four", *args, "--steps", 9) == pytest.approx(expected, rel=1e-4)
    assert len(set(report["compilations"][2:])) == 1 and not report["fallbacks"]
    assert report["sharded"] > 0.95 and report["precision"] == "highest"
    assert bool(report["barriers"]) == ("--recompute" in args)


@pytest.mark.parametrize(
    ("model", "owner"), [("causnvs", "nanonvs.Stream"), ("sweep", "nanonvs.Stream"), ("metaview", "metaview.MetaView")]
)
def test_sampling_matches_the_cpu_and_stops_compiling(tmp_path, model, owner):
    args = ["--model", get_model_flag(model), "--frames", 6, "--steps", 2, "--precision", "fp32"]
    args += [] if model == "metaview" else ["--capacity", 5]
    args += ["--checkpoint", save_minimal_checkpoint(model, tmp_path / "start.pt")]
    run_command(sample, *args, "--device", "cpu", "--out", tmp_path / "cpu")
    report = run_on_xla(f"sample, {owner}, '_generate_pixels'", *args, "--out", tmp_path / "xla")
    assert np.abs(read_output_images(tmp_path / "cpu") - read_output_images(tmp_path / "xla")).max() <= 1
    assert len(set(report["compilations"][1:])) == 1 and not report["fallbacks"]

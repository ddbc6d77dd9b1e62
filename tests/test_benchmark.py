"""benchmark.py runs, and its baselines compute what ours does. No time is asserted here."""

import json
import re

import pytest
import torch
from helpers import (
    assert_close,
    get_refusal_message,
    randomize_weights,
    run_command,
    sample_intrinsics,
    sample_poses,
    write_room_directory,
)

import benchmark
import train
from attention import FrameAttention
from mmdit import Condition, MMDiT, MMDiTConfig
from model import UNet, UNetConfig
from nanonvs.errors import Refusal
from nanonvs.evaluation import device_report, peers
from vae import Autoencoder, VAEConfig


def run_benchmark(capsys, *args):
    run_command(benchmark, "--quick", "--device", "cpu", *args)
    rows = re.findall(r"^\| (.+) \| ([\d,.]+) \| (\S*) \|", capsys.readouterr().out, re.MULTILINE)
    return {name: (float(ms.replace(",", "")), ratio) for name, ms, ratio in rows}


@pytest.mark.parametrize(
    ("part", "last_row", "required_module"),
    [
        ("sizes", "64x64", None),
        pytest.param("metaview", "Qwen-Image block", "diffusers", marks=pytest.mark.slow),
        pytest.param("paper", "its VAE", "diffusers", marks=pytest.mark.slow),
        pytest.param("data", "cached latents", None, marks=pytest.mark.slow),
        pytest.param("small", "DMD", "cv2", marks=pytest.mark.slow),
    ],
)
def test_each_part_runs_to_its_last_row(part, last_row, required_module, capsys):
    if required_module:
        pytest.importorskip(required_module)
    assert last_row in list(run_benchmark(capsys, part))[-1]


@pytest.mark.slow
def test_training_is_timed_with_and_without_frame_attention(capsys, monkeypatch):
    pytest.importorskip("diffusers")
    frame_attention_counts = []
    take_step = train.Trainer.take_step
    forward = FrameAttention.forward

    def count_step(self):
        frame_attention_counts.append(0)
        return take_step(self)

    def count_forward(*args):
        frame_attention_counts[-1] += 1
        return forward(*args)

    monkeypatch.setattr(train.Trainer, "take_step", count_step)
    monkeypatch.setattr(FrameAttention, "forward", count_forward)
    assert "diffusers loop" in list(run_benchmark(capsys, "training"))[-1]
    assert [count > 0 for count in frame_attention_counts] == [True, False]


def test_the_stereo_row_reports_the_given_program(tmp_path, capsys):
    scene = write_room_directory(tmp_path / "scenes/room")
    for n in (2, 4):
        (scene / f"train_test_split_{n}.json").write_text(json.dumps({"train_ids": [0, 4, 1, 3][:n], "test_ids": [2]}))
    (program := tmp_path / "stereo.py").write_text("import sys; print(f'{int(sys.argv[-1]) / 8} s a view')")
    args = ["stereo", "--stereo", program, "--scenes", scene.parent]
    table = run_benchmark(capsys, *args)
    assert [table[f"stereo, {n} inputs"][0] for n in (2, 4)] == [250, 500]
    assert float(table["stereo, 4 inputs"][1][:-1]) == pytest.approx(500 / table["ours, 4 inputs"][0], 0.02, 0.01)
    program.write_text("raise SystemExit('no OpenCV')")
    assert "stereo.py: no OpenCV" in get_refusal_message(benchmark, *args)
    assert "needs --stereo" in get_refusal_message(benchmark, "stereo")
    assert "unknown part 'smal'" in get_refusal_message(benchmark, "smal")


FAKE_SAMPLE_COMMAND = """
import os, sys
from PIL import Image
os.mkdir(directory := f"{sys.argv[-1]}/images")
Image.new("RGB", (8, 8), (20 * ("cuda" in sys.argv and "metaview" in sys.argv),) * 3).save(f"{directory}/0.png")
"""


def test_the_report_records_each_failure_and_continues(tmp_path, monkeypatch):
    monkeypatch.setattr(device_report, "MODELS", ([], ["--model", "metaview"]))
    monkeypatch.setattr(device_report, "TRAINED_MODELS", ([],))
    monkeypatch.setattr(device_report, "BENCHMARK_PARTS", ["sizes"])
    monkeypatch.setattr(device_report, "COMPILED_PARTS", ["paper"])
    (tmp_path / "pytest.py").write_text("raise SystemExit('1 failed')")
    (tmp_path / "sample.py").write_text(FAKE_SAMPLE_COMMAND)
    (tmp_path / "train.py").write_text("")  # it writes no log
    (tmp_path / "benchmark.py").write_text(
        "import sys; print('compiling failed, so this runs more slowly' * (len(sys.argv) > 4))"
    )
    report = device_report.DeviceReport(tmp_path, "cuda", time_limit=600, quick=False)
    failed = report.write(tmp_path / "report.md", "a GPU")
    assert failed == ["device tests", "sample.py --model metaview", "train.py", "benchmark.py paper --compile"]
    text = (tmp_path / "report.md").read_text()
    assert all(part in text for part in ("1 failed", "22.1 dB", "log.jsonl", "benchmark.py sizes: passed"))
    report.stage_timeout = 0.1
    with pytest.raises(Refusal, match="timeout"):
        report.run_python("-c", "import time; time.sleep(60)")


def test_the_reference_block_matches_ours():
    c = MMDiTConfig(blocks=1, width=256, heads=2, text_width=8, geometry_width=8)
    mmdit = randomize_weights(MMDiT(c))
    z, source = torch.randn(2, 1, 16, 4, 6)
    cameras = sample_poses(1, 2).float(), sample_intrinsics(1, 2).float(), 3 * torch.rand(1, 2, 2, 3)
    condition = Condition(source, torch.randn(1, 5, 8), torch.randn(1, 2, 3, 8), *cameras)
    tokens = mmdit.embed(z, torch.ones(1), condition)
    inputs = *tokens, torch.randn(1, 256), *mmdit.compute_position_encodings(condition)
    block = mmdit.transformer_blocks[0]
    for actual, expected in zip(block(*inputs)[:3], peers.run_reference_block(block, *inputs), strict=True):
        assert_close(actual, expected)


@pytest.mark.slow  # importing diffusers takes seconds
def test_diffusers_networks_are_ours_without_frame_attention():
    pytest.importorskip("diffusers")

    def count_parameters(network):
        return sum(p.numel() for name, p in network.named_parameters() if ".frame." not in name)

    with torch.device("meta"):
        assert count_parameters(peers.create_unet(UNetConfig())) == count_parameters(UNet(UNetConfig())) == 865_910_724
        assert count_parameters(peers.create_vae(VAEConfig())) == count_parameters(Autoencoder(VAEConfig()))

"""MetaView's paper preset, on a small random Qwen-Image-Edit in its released layout."""

from statistics import fmean

import layouts_on_disk as disk
import pytest
from helpers import read_log, train_tiny
from test_pretrained import qwen  # noqa: F401

from nanonvs import checkpoint
from nanonvs.metaview import MetaView
from nanonvs.scenes.layouts import open_scene
from nanonvs.scenes.scene import to_tensor


@pytest.mark.parametrize("model", ["backbone", "metaview"])
def test_qwen_trains_on_clips_without_depth_and_with_no_small_network(qwen, tmp_path, monkeypatch, model):  # noqa: F811
    scene = open_scene(disk.write_re10k(tmp_path / "data"))
    monkeypatch.delattr(checkpoint, "get_bundled_path")
    generate = MetaView.generate
    expected_psnrs = []

    def record_psnr(self, camera):
        self.steps = 2
        predicted = to_tensor(image := generate(self, camera)).double()
        frame = int((scene.c2w - camera.c2w).abs().sum((1, 2)).argmin())
        assert len(predicted.unique()) > 3  # NaN would give a constant image
        squared_error = (predicted - scene.views([frame], (64, 32)).images[0]).square().mean()
        expected_psnrs.append(float(10 * (255**2 / squared_error).log10()))
        return image

    monkeypatch.setattr(MetaView, "generate", record_psnr)
    args = ["--model", model, "--preset", "paper", "--init", tmp_path / "qwen", "--geometry", tmp_path / "da3"]
    args += ["--dataset", "re10k", "--data-root", tmp_path / "data", "--size", 64, "--height", 32, "--batch", 1]
    train_tiny(tmp_path / "run", *args, "--steps", 1, "--validate", 1)
    networks = checkpoint.load_networks(tmp_path / "run/checkpoint.pt")
    assert {type(network).__name__ for network in networks.values()} == {
        "MMDiT",
        "QwenVAE",
        "QwenText",
        "DepthAnything",
    }
    assert networks["mmdit"].img_in.weight.equal(qwen.img_in.weight) == (model == "metaview")
    after_training = expected_psnrs[len(expected_psnrs) // 2 :]  # validation also runs before the first step
    assert read_log(tmp_path / "run")[-1]["val_psnr"] == pytest.approx(fmean(after_training))

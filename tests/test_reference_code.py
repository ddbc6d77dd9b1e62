"""The top-level files are the code that runs: an edit to them changes the default training and the bundled weights."""

import layouts_on_disk as disk
import pytest
import torch
from helpers import read_checkpoint_tensors, run_command, train_tiny

import attention
import cape
import model
import nanonvs
import rope3d
from nanonvs import checkpoint
from nanonvs.errors import Refusal
from nanonvs.synthetic.walks import Walk
from scripts import ablations


def drop_context(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)


def drop_rope(x, angle):
    return x


EDITS = {  # the model, and the attribute to replace
    "cape": ("causnvs", cape, "apply_blocks", lambda x, matrix: x),
    "mask": ("causnvs", attention.FrameAttention, "attend_causally", staticmethod(drop_context)),
    "xyz-projection": ("metaview", rope3d, "apply_blocks", lambda x, matrix: x),
    "xyz-rope": ("metaview", rope3d, "rope", drop_rope),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_changes_the_loss_on_real_data(tmp_path, monkeypatch, edit):
    model_name, *replacement = EDITS[edit]
    disk.write_re10k(tmp_path / "data", 0)
    flags = ["--model", model_name, "--dataset", "re10k", "--data-root", tmp_path / "data", "--steps", 3, "--batch", 1]
    flags += ["--frames", 2]
    before = train_tiny(tmp_path / "before", *flags)
    monkeypatch.setattr(*replacement)
    assert train_tiny(tmp_path / "after", *flags)[-1] != pytest.approx(before[-1], rel=1e-5)


def generate_bundled_view(model_name):
    scene = Walk(3, 5).to_scene(64)
    stream = nanonvs.load(model=model_name, arch="paper", size=64, scale=3.0, device="cpu", precision="fp32")
    return ablations.generate_views(stream, scene, [0, 4], [scene.camera(2)]).float()


def hide_context(self, q, kv, window, grid, context):
    return drop_context(*(t.flatten(0, 1) for t in (q, *kv.unbind(2))))


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_changes_the_bundled_weights_images(monkeypatch, edit):
    model_name, *replacement = EDITS[edit]
    before = generate_bundled_view(model_name)
    if edit == "mask":  # when sampling, the window takes the mask's place
        replacement = attention.FrameAttention, "attend_window", hide_context
    monkeypatch.setattr(*replacement)
    assert (generate_bundled_view(model_name) - before).abs().mean() > 2  # grey levels


@pytest.mark.slow
def test_the_bundled_unet_depends_on_frame_attention_and_on_the_cameras(tmp_path, capsys):
    run_command(ablations, "layers", "--rooms", 2, "--runs", tmp_path, "--out", tmp_path)
    cells = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    psnr, *ablated = (float(cell.split()[0]) for cell in cells)
    assert psnr > max(ablated) + 3


@pytest.fixture
def add_parameter(monkeypatch):
    """Returns a function that edits every UNet to have one more parameter."""
    initialize = model.UNet.__init__

    def initialize_with_gate(self, config):
        initialize(self, config)
        self.my_gate = torch.nn.Parameter(torch.full((1,), 3.0))

    return lambda: monkeypatch.setattr(model.UNet, "__init__", initialize_with_gate)


def test_an_edited_network_trains_from_scratch_and_a_stored_run_names_the_missing_tensor(tmp_path, add_parameter):
    train_tiny(tmp_path / "before", "--steps", 1, "--batch", 1)
    add_parameter()
    train_tiny(tmp_path / "after", "--steps", 1, "--batch", 1)
    assert "unet/my_gate" in read_checkpoint_tensors(tmp_path / "after")
    with pytest.raises(Refusal, match="unet.my_gate: missing from the file"):
        checkpoint.load_networks(tmp_path / "before/checkpoint.pt")


def test_bundled_weights_load_into_an_edited_network_and_the_new_tensor_is_named(add_parameter, capsys):
    before = generate_bundled_view("causnvs")
    add_parameter()
    assert checkpoint.load_networks(checkpoint.get_bundled_path("causnvs", "cape"))["unet"].my_gate == 3
    assert "unet.my_gate: missing from the file" in capsys.readouterr().err
    assert generate_bundled_view("causnvs").equal(before)

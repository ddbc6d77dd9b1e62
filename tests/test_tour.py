"""`record_attention`, and the tour that draws its weights."""

import pytest
import torch
from helpers import assert_close, create_tiny_unet, get_refusal_message, run_command
from PIL import Image

import nanonvs
from nanonvs import metaview
from nanonvs.inspection import record_attention
from nanonvs.synthetic.rooms import Room
from scripts import tour
from vae import Autoencoder, VAEConfig

SIZE = (64, 32)


def observe_room(model, frames):
    scene = Room(2, views=3).to_scene(64)
    model.reset(scale=3.0)
    model.observe(list(scene.photos(frames, None)), [scene.camera(frame) for frame in frames])
    return scene.camera(1)


def create_stream(kind):
    vae = Autoencoder(VAEConfig(channels=16, widths=(16, 16), blocks=1, patch=2, groups=0))
    return nanonvs.Stream(create_tiny_unet(kind), vae, size=SIZE, steps=1, window=3, precision="fp32", compile=False)


def test_recorded_weights_reproduce_frame_attentions_output_at_the_pixel():
    stream = create_stream("FrameAttention")
    camera = observe_room(stream, [0, 2])
    stream.rollout.keeps_generated = True  # so that the window has a padded slot
    layer, _ = stream.rollout.unet.frame_layers[0]
    calls = []
    layer.register_forward_hook(lambda _, args, outputs: calls.append((args, outputs)))
    with record_attention(stream, [(50, 10)]) as layers:
        stream.generate(camera)
    weights = next(iter(layers.values()))[0]  # [heads, views, h, w]
    assert len(layers) == len(stream.rollout.unet.frame_layers) and not weights[:, 3].any()

    (_, _, (h, w), context, *_), (update, kv, *_) = calls[-1]
    values = torch.cat([kv[0, :, 1], context[0, 0, :, 1]])  # [views, heads, h w, d]
    attended = torch.einsum("hvl,vhld->hd", weights.flatten(2), values)
    assert_close(layer.out(attended.flatten()), update[0, (10 * h // 32) * w + 50 * w // 64])


def test_recording_metaview_changes_no_image_and_ends_with_its_block():
    model = metaview.load(size=SIZE, steps=1, compile=False)
    camera = observe_room(model, [0])
    with record_attention(model, [(0, 0), (63, 31)]) as layers:
        image = model.generate(camera)
    assert len(layers) == model.config.blocks
    for weights in layers.values():
        assert weights.shape[0] == 2 and weights.shape[2] == 3 and weights.shape[4] == 2 * weights.shape[3]
    layers.clear()
    assert model.generate(observe_room(model, [0])) == image and not layers


def test_other_networks_and_pixels_outside_the_image_are_refused():
    for kind, pixel, cause in [("tiny-sweep", (0, 0), "no FrameAttention"), ("FrameAttention", (0, 32), "64x32")]:
        with pytest.raises(nanonvs.Refusal, match=cause), record_attention(create_stream(kind), [pixel]):
            pass


@pytest.mark.slow
def test_the_tour_writes_a_figure_and_refuses_to_overwrite_it(tmp_path):
    pytest.importorskip("matplotlib")
    run_command(tour, "--out", figure := tmp_path / "tour.png")
    assert Image.open(figure).convert("L").entropy() > 4
    assert "exists already" in get_refusal_message(tour, "--out", figure)

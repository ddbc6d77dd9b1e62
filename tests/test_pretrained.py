"""Published weights: small random models saved by their own libraries, and the real ones that are small."""

import gc
import json
import re
import sys
import types
import weakref

import layouts_on_disk as disk
import numpy as np
import pytest
import torch
from helpers import (
    assert_close,
    assert_differs,
    edit_json,
    get_refusal_message,
    read_output_images,
    run_command,
    sample_intrinsics,
    sample_poses,
    train_tiny,
    write_room_directory,
)
from hub_models import require_hub_model

import sample
from attention import Window, build_clip_window
from mmdit import Condition, is_adapter_parameter, replace_adapter
from nanonvs import checkpoint
from nanonvs.pretrained import hub, released, stable_diffusion
from nanonvs.scenes.layouts import open_scene
from nanonvs.scenes.scene import to_image
from vae import to_float, to_uint8

diffusers, transformers = pytest.importorskip("diffusers"), pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
CPU = torch.device("cpu")


def jitter_weights(model):
    """Norm gains and biases start at 1 and 0, where a swap of two would go undetected."""
    for p in model.requires_grad_(False).parameters():
        p += 0.1 * torch.randn_like(p) if p.ndim == 1 else 0
    return model.eval()


def save_pipeline(directory, version, prediction="epsilon", full_size=False):
    """A pipeline's directory, and its UNet, its autoencoder and the empty prompt's features."""
    width = 1024 if full_size else 24
    sizes = {"block_out_channels": (32, 64, 64, 64), "norm_num_groups": 8, "attention_head_dim": (2, 4, 4, 4)}
    sizes = {"attention_head_dim": (5, 10, 20, 20)} if full_size else sizes
    layout = {"use_linear_projection": True} if version == 2 else {"attention_head_dim": 4}
    unet = jitter_weights(diffusers.UNet2DConditionModel(cross_attention_dim=width, **sizes | layout))
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    vae = jitter_weights(
        diffusers.AutoencoderKL(block_out_channels=(8, 16, 16), norm_num_groups=4, layers_per_block=2, **blocks)
    )
    tokenizer = transformers.CLIPTokenizer(
        vocab={"!": 0, "<|startoftext|>": 1, "<|endoftext|>": 2}, merges=[], pad_token="!"
    )
    small = {
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    text = jitter_weights(
        transformers.CLIPTextModel(transformers.CLIPTextConfig(vocab_size=3, hidden_size=width, **small))
    )
    scheduler = diffusers.DDIMScheduler(
        beta_start=0.001, beta_end=0.01, beta_schedule="scaled_linear", prediction_type=prediction
    )
    for name, part in {
        "unet": unet,
        "vae": vae,
        "tokenizer": tokenizer,
        "text_encoder": text,
        "scheduler": scheduler,
    }.items():
        part.save_pretrained(directory / name)
    return unet, vae, text(torch.tensor([[1, 2] + [0] * 75]))[0]


@pytest.mark.parametrize(
    ("version", "prediction", "full_size"),
    [(1, "epsilon", False), (2, "v_prediction", False), pytest.param(2, "epsilon", True, marks=pytest.mark.slow)],
)
@torch.no_grad()
def test_at_step_0_our_unet_is_stable_diffusions_on_each_frame(tmp_path, version, prediction, full_size):
    reference_model, _, text = save_pipeline(tmp_path, version, prediction, full_size)
    model = stable_diffusion.load_unet(str(tmp_path))
    z, t = torch.randn(1, 3, 4, 16, 8), torch.tensor([[1, 400, 1000]])
    clip_window = build_clip_window(sample_poses(3), sample_intrinsics(3), torch.ones(3, 3).tril(-1).bool(), 2)
    window = Window(*(tensor[None] for tensor in clip_window))
    assert_close(model(z, t, window)[0][0], reference_model(z[0], t[0] - 1, text.expand(3, -1, -1)).sample)
    assert (model.config.prediction, model.config.betas) == (prediction.removesuffix("_prediction"), (0.001, 0.01))
    (tmp_path / "unet" / hub.DIFFUSERS_FILENAMES[0]).unlink()  # gigabytes, at full size


@torch.no_grad()
def assert_same_autoencoder(model, reference_model, images):
    z = reference_model.encode(images).latent_dist.mean
    assert_close(model.encode(images), z * reference_model.config.scaling_factor)
    assert_close(model.decode(z * reference_model.config.scaling_factor), reference_model.decode(z).sample)


def test_the_paper_preset_trains_from_a_stable_diffusion_directory_and_no_longer_needs_it(tmp_path):
    _, vae, _ = save_pipeline(tmp_path / "sd", 2)
    assert_same_autoencoder(stable_diffusion.load_vae(str(tmp_path / "sd")), vae, torch.randn(2, 3, 16, 24))
    args = ["--preset", "paper", "--init", tmp_path / "sd", "--size", 32, "--batch", 2, "--frames", 2, "--steps"]
    train_tiny(tmp_path / "run", *args, 1)
    edit_json(tmp_path / "sd/scheduler/scheduler_config.json", lambda c: c.update(beta_schedule="linear"))
    with pytest.raises(ValueError, match="beta_schedule"):
        stable_diffusion.load_unet(str(tmp_path / "sd"))
    (tmp_path / "sd").rename(tmp_path / "moved")
    assert len(train_tiny(tmp_path / "run", *args, 2)) == 2
    flags = ["--frames", 1, "--steps", 1, "--inputs", 0]
    run_command(sample, "--checkpoint", tmp_path / "run/checkpoint.pt", *flags, "--out", tmp_path / "out")


@pytest.mark.slow
def test_the_real_autoencoder_matches_diffusers_on_a_real_image(reference):
    require_hub_model(name := "stabilityai/sd-vae-ft-mse")
    scene = open_scene(min((reference / "bench").glob("*/transforms.json")))
    image = to_float(scene.views([0], (256, 256)).images)
    assert_same_autoencoder(stable_diffusion.load_vae(name), diffusers.AutoencoderKL.from_pretrained(name), image)


@pytest.mark.slow
def test_the_real_dinov2_gives_the_geometry_tokens(tmp_path):
    clip = disk.write_re10k(tmp_path / "data")
    data = ["--dataset", "re10k", "--data-root", tmp_path / "data"]
    train_tiny(tmp_path / "run", *data, "--model", "metaview", "--geometry", "facebook/dinov2-small", "--steps", 2)
    networks = checkpoint.load_networks(weights := tmp_path / "run/checkpoint.pt")
    assert networks["mmdit"].config.geometry_width == 4 * 384
    images = torch.zeros(1, 3, 64, 96)
    images[..., :32, 48:] = torch.rand(32, 48)  # only the top right quarter has texture
    features = networks["features"](images, torch.zeros(1, 16, 8, 12))[0]
    assert features.shape == (4, 6, 1536)
    assert (features[0, 4] - features[1, 5]).norm() < (features[0, 4] - features[3, 1]).norm()
    run_command(
        sample, "--model", "metaview", "--checkpoint", weights, "--scene", clip, "--yaw", 10, "--out", tmp_path / "out"
    )


class StubDepthAnything(torch.nn.Module):
    """Depth Anything 3's interface, as its source has it: [B, S, 3, H, W] in, 14-pixel patches, a dictionary out."""

    def forward(self, image, extrinsics=None, intrinsics=None, export_feat_layers=None):
        B, S, _, H, W = image.shape
        assert H % 14 == W % 14 == 0 and export_feat_layers == [19, 27, 33, 39]
        patches = torch.nn.functional.avg_pool2d(image.flatten(0, 1), 14).permute(0, 2, 3, 1).unflatten(0, (B, S))
        aux = {f"feat_layer_{i}": patches.repeat(1, 1, 1, 1, 512) / i for i in export_feat_layers}
        return {"depth": 3 + image.mean(2).tanh(), "aux": aux}


def create_qwen_text_encoder():
    special = [
        "<|endoftext|>",
        "<|im_start|>",
        "<|im_end|>",
        "<|vision_start|>",
        "<|vision_end|>",
        "<|image_pad|>",
        "<|video_pad|>",
    ]
    letters = sorted(pytest.importorskip("tokenizers").pre_tokenizers.ByteLevel.alphabet())
    vocab = {token: i for i, token in enumerate(special + letters)}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocab, merges=[], extra_special_tokens=special[1:])
    text = {"vocab_size": len(vocab), "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
    text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e6}}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    ids = {"vision_start_token_id": 3, "vision_end_token_id": 4, "image_token_id": 5, "video_token_id": 6}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **ids)
    return transformers.Qwen2_5_VLForConditionalGeneration(config), tokenizer


@pytest.fixture
def qwen(tmp_path, monkeypatch):
    """Qwen-Image-Edit, the adapter and Depth Anything 3 in their released layouts. Yields diffusers' transformer."""
    directory = tmp_path / "qwen"
    sizes = {"num_layers": 2, "attention_head_dim": 32, "num_attention_heads": 2, "joint_attention_dim": 16}
    transformer = jitter_weights(diffusers.QwenImageTransformer2DModel(axes_dims_rope=(8, 12, 12), **sizes))
    transformer.save_pretrained(directory / "transformer", max_shard_size="300KB")
    diffusers.AutoencoderKLQwenImage(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1).save_pretrained(
        directory / "vae"
    )
    encoder, tokenizer = create_qwen_text_encoder()
    encoder.save_pretrained(directory / "text_encoder")
    tokenizer.save_pretrained(directory / "processor")
    images = {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": "Qwen2VLProcessor"}
    (directory / "processor/preprocessor_config.json").write_text(
        json.dumps(images | {"min_pixels": 784, "max_pixels": 3136})
    )

    backbone = released.load_backbone(str(directory), CPU, torch.float32)["mmdit"]
    adapted = replace_adapter(backbone, released.replace(backbone.config, adapter=True))
    adapter = {
        name: 0.1 * torch.randn_like(t) for name, t in adapted.state_dict().items() if is_adapter_parameter(name)
    }
    (tmp_path / "adapter").mkdir()
    safetensors.save_file(adapter, tmp_path / "adapter/model.safetensors")
    (tmp_path / "da3").mkdir()
    (tmp_path / "da3/config.json").write_text('{"model_name": "da3nested-giant-large"}')
    safetensors.save_file({}, tmp_path / "da3/model.safetensors")
    cfg = types.SimpleNamespace(load_config=str, create_object=lambda _: StubDepthAnything())
    registry = types.SimpleNamespace(MODEL_REGISTRY={"da3nested-giant-large": "", "da3-giant": ""})
    for name, module in {"": types.ModuleType("da3"), ".cfg": cfg, ".registry": registry}.items():
        monkeypatch.setitem(sys.modules, "depth_anything_3" + name, module)
    gc.freeze()  # unload_model collects garbage, which is slow over every imported object
    yield transformer
    gc.unfreeze()


@torch.no_grad()
def test_the_loaded_backbone_is_diffusers_but_for_its_activation(qwen, tmp_path):
    model = released.load_backbone(str(tmp_path / "qwen"), CPU, torch.float32)["mmdit"]
    z, source = torch.randn(2, 1, 16, 4, 6)
    text = torch.randn(1, 5, 16)
    for module in qwen.modules():
        if hasattr(module, "gelu"):
            module.gelu = lambda u: u * torch.sigmoid(1.702 * u)
    tokens = torch.cat([torch.nn.functional.pixel_unshuffle(x, 2).flatten(2).mT for x in (z, source)], 1)
    expected = qwen(tokens, text, timestep=torch.tensor([0.6]), img_shapes=[[(1, 2, 3), (1, 2, 3)]]).sample[:, :6]
    condition = Condition(
        source, text, None, sample_poses(1, 2).float(), sample_intrinsics(1, 2).float(), torch.ones(1, 2, 2, 3)
    )
    assert_close(
        torch.nn.functional.pixel_unshuffle(model.predict_velocity(z, torch.tensor([0.6]), condition), 2).flatten(2).mT,
        expected,
    )


@torch.no_grad()
def test_the_prompt_is_the_pipelines_with_the_image_on_rows_and_columns(qwen, tmp_path):
    """diffusers' pipeline, given the positions that Qwen2.5-VL was trained with. Left alone it counts 0, 1, 2, ..."""
    directory = tmp_path / "qwen"
    images = torch.rand(2, 3, 28, 84) * 2 - 1
    encoder = transformers.Qwen2_5_VLForConditionalGeneration.from_pretrained(directory / "text_encoder")
    for layer in encoder.model.language_model.layers:  # sharp attention, so that positions matter
        layer.self_attn.q_proj.weight *= 20
        layer.self_attn.k_proj.weight *= 20
    encoder.save_pretrained(directory / "text_encoder")
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory / "processor")
    to_patches = transformers.Qwen2VLImageProcessorPil.from_pretrained(directory / "processor")

    def process_inputs(text, images, **options):
        tokens = tokenizer(text[0].replace("<|image_pad|>", "<|image_pad|>" * 3), **options)
        return transformers.BatchFeature({**tokens, **to_patches(images=images, return_tensors="pt")})

    def add_positions(module, args, kwargs):  # the image is 1 x 3 tokens; its temporal position is constant
        first = kwargs["input_ids"][0].tolist().index(5)
        positions = torch.arange(kwargs["input_ids"].shape[1]).repeat(3, 1, 1)
        positions[:2, 0, first : first + 3] = first
        return args, kwargs | {"position_ids": positions}

    unused = dict.fromkeys(["transformer", "vae", "scheduler", "tokenizer"])
    pipeline = diffusers.QwenImageEditPipeline(text_encoder=encoder, processor=process_inputs, **unused)

    def run_reference():
        return torch.cat([pipeline.encode_prompt(released.PROMPT, to_image(x), CPU)[0] for x in to_uint8(images)])

    features = released.QwenText(released.Source(str(directory)))(images)
    assert_differs(features, run_reference())
    encoder.register_forward_pre_hook(add_positions, with_kwargs=True)
    assert_close(features, run_reference())


def test_the_default_geometry_is_two_checkpoints_as_the_authors_have_it(qwen, tmp_path):
    assert set(released.load_prior(str(tmp_path / "da3"))) == {"depth"}
    edit_json(tmp_path / "da3/config.json", lambda c: c.update(model_name="da3-giant"))
    prior = released.load_prior(str(tmp_path / "da3"))
    assert prior["features"](torch.zeros(1, 3, 32, 48), torch.zeros(1, 16, 4, 6)).shape == (1, 2, 3, 6144)
    assert checkpoint.build_network(checkpoint.serialize_network(prior["features"])).config.source == str(
        tmp_path / "da3"
    )
    assert prior["depth"].config.source == released.DEPTH_SOURCE
    edit_json(tmp_path / "da3/config.json", lambda c: c.update(model_name="da3-small"))
    with pytest.raises(ValueError, match="giant or nested"):
        released.load_prior(str(tmp_path / "da3"))


@pytest.mark.slow
def test_the_real_depth_anything_library_with_a_small_nested_model(tmp_path, monkeypatch):
    cfg = pytest.importorskip("depth_anything_3.cfg", reason=released.DEPTH_INSTALL_COMMAND)
    registry, omegaconf = (pytest.importorskip(name) for name in ("depth_anything_3.registry", "omegaconf"))
    config, small = (cfg.load_config(registry.MODEL_REGISTRY[n]) for n in ("da3nested-giant-large", "da3-small"))
    config.anyview.merge_with(small)
    config.anyview.gs_head.merge_with({"dim_in": 768, "features": 32, "out_channels": [32] * 4})
    config.metric.net.merge_with({"name": "vits", "out_layers": [5, 7, 9, 11]})
    config.metric.head.merge_with({"dim_in": 384, "features": 32, "out_channels": [32] * 4})
    omegaconf.OmegaConf.save(config, tmp_path / "small.yaml")
    monkeypatch.setitem(registry.MODEL_REGISTRY, "da3nested-small", str(tmp_path / "small.yaml"))
    monkeypatch.setattr(released.DepthAnything, "LAYERS", [5, 7, 9, 11])
    published = torch.nn.ModuleDict({"model": released.create_depth_anything("da3nested-small")}).eval()
    published["model"].da3.cam_dec.fc_fov[0].bias.data.fill_(1)  # a random field of view may be 0
    safetensors.save_model(published, str(tmp_path / "model.safetensors"))
    (tmp_path / "config.json").write_text('{"model_name": "da3nested-small"}')

    images, latents = torch.rand(1, 3, 64, 96) * 2 - 1, torch.zeros(1, 16, 8, 12)
    features, depth = released.load_prior(str(tmp_path))["depth"](images, latents)
    with torch.no_grad():
        expected = published["model"](released._preprocess_for_vit(images, latents)[None], export_feat_layers=[5, 11])
    assert features.shape == (1, 4, 6, 4 * 384) and expected.is_metric and depth.isfinite().all()
    assert_close(features[..., -384:], expected.aux.feat_layer_11[0])
    assert_close(depth, expected.depth[0])


def get_released_options(tmp_path):
    sources = ["--checkpoint", tmp_path / "adapter", "--backbone", tmp_path / "qwen", "--geometry", tmp_path / "da3"]
    return ["--model", "metaview", *sources, "--size", 64, 32, "--steps", 2, "--precision", "fp32", "--inputs", 0]


def test_the_released_layout_samples_with_one_external_network_in_memory_at_a_time(qwen, tmp_path, monkeypatch):
    references = []
    get_model = released.ExternalModel.get_model

    def record_call(self, device):
        loaded = get_model(self, device)
        assert all(other() in (None, loaded) for other in references)
        references.append(weakref.ref(loaded))
        return loaded

    monkeypatch.setattr(released.ExternalModel, "get_model", record_call)
    args = [*get_released_options(tmp_path), "--scene", write_room_directory(tmp_path / "room", views=2)]
    for name, flags in {"a": [], "unguided": ["--guidance", 1], "pitched": ["--pitch", 20]}.items():
        run_command(sample, *args, "--yaw", 20, *flags, "--out", tmp_path / name)
    assert read_output_images(tmp_path / "a").shape == (1, 32, 64, 3)
    assert all(
        np.any(read_output_images(tmp_path / "a") != read_output_images(tmp_path / name))
        for name in ("unguided", "pitched")
    )


def test_released_weights_load_strictly(qwen, tmp_path):
    file = tmp_path / "adapter/model.safetensors"
    adapter = {name: t.clone() for name, t in safetensors.load_file(file).items()}
    args = [*get_released_options(tmp_path), "--out", tmp_path / "out"]
    safetensors.save_file(adapter | {"unknown.weight": torch.ones(1)}, file)
    assert "unknown.weight: unexpected or duplicate tensor" in get_refusal_message(sample, *args)
    safetensors.save_file(adapter | {"_3D_in.bias": torch.ones(1)}, file)
    assert "_3D_in.bias: expected shape [64], got [1]" in get_refusal_message(sample, *args)
    safetensors.save_file({name: t for name, t in adapter.items() if name != "_3D_in.bias"}, file)
    assert "_3D_in.bias: missing from the file" in get_refusal_message(sample, *args)
    safetensors.save_file(adapter, file)
    min((tmp_path / "qwen/transformer").glob("*.safetensors")).unlink()
    assert re.search(r"transformer: \S+: missing", get_refusal_message(sample, *args))


def test_the_paper_preset_trains_an_adapter_over_the_released_backbone(qwen, tmp_path):
    args = ["--model", "metaview", "--preset", "paper", "--init", tmp_path / "qwen", "--geometry", tmp_path / "da3"]
    for steps in (1, 2):
        train_tiny(tmp_path / "run", *args, "--size", 64, "--height", 32, "--batch", 2, "--steps", steps)
    mmdit = checkpoint.load_networks(tmp_path / "run/checkpoint.pt")["mmdit"]
    assert mmdit.transformer_blocks[0].prope_attn.to_out[0].weight.any()
    assert mmdit.img_in.weight.equal(qwen.img_in.weight)

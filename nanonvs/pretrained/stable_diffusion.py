"""Stable Diffusion's weights, in our own networks.

A source is a directory or a Hugging Face name in diffusers' layout, or one file in the original layout. Loading is
strict: no tensor may be unexpected, and only those of the new frame attention may be missing.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from attention import FrameAttention
from model import ResBlock, Transformer, UNet, UNetConfig
from nanonvs.errors import Refusal, import_optional
from nanonvs.files import read_json
from nanonvs.pretrained import single_file
from nanonvs.pretrained.hub import DIFFUSERS_FILENAMES, TRANSFORMERS_FILENAMES, fetch_file, fetch_files, read_weights
from vae import Autoencoder, SpatialAttention, VAEConfig

SUPPORTED_UNET_CONFIG = {
    "_class_name": "UNet2DConditionModel", "act_fn": "silu", "flip_sin_to_cos": True, "freq_shift": 0,
    "norm_eps": 1e-5, "downsample_padding": 1, "mid_block_scale_factor": 1, "center_input_sample": False,
}  # fmt: skip
SUPPORTED_SCHEDULER_CONFIG = {
    "beta_schedule": "scaled_linear", "num_train_timesteps": 1000, "trained_betas": None,
    "rescale_betas_zero_snr": False,
}  # fmt: skip


def _check_config(config: dict[str, Any], path: Path, **expected: Any) -> None:
    """Refuse settings that change what the network computes without changing its tensors' names."""
    for key, value in expected.items():
        if config.get(key, value) != value:
            raise Refusal(f"{path}: {key} = {config[key]!r} is not supported, only {value!r}")


# For each of our blocks, its layers and their names in diffusers. A "+" joins layers that we fuse.
_BLOCK_PREFIX = "transformer_blocks.0."
_LAYER_NAMES: dict[type, dict[str, str]] = {
    ResBlock: {
        "norm1": "norm1", "conv1": "conv1", "norm2": "norm2", "conv2": "conv2",
        "time": "time_emb_proj", "shortcut": "conv_shortcut",
    },
    SpatialAttention: {"norm": "group_norm", "qkv": "to_q+to_k+to_v", "out": "to_out.0"},
    Transformer: {
        "norm": "norm", "proj_in": "proj_in", "proj_out": "proj_out",
        "image.norm1": _BLOCK_PREFIX + "norm1", "image.out1": _BLOCK_PREFIX + "attn1.to_out.0",
        "image.qkv": f"{_BLOCK_PREFIX}attn1.to_q+{_BLOCK_PREFIX}attn1.to_k+{_BLOCK_PREFIX}attn1.to_v",
        "image.norm2": _BLOCK_PREFIX + "norm2", "image.out2": _BLOCK_PREFIX + "attn2.to_out.0",
        "image.q": _BLOCK_PREFIX + "attn2.to_q", "image.kv": f"{_BLOCK_PREFIX}attn2.to_k+{_BLOCK_PREFIX}attn2.to_v",
        "mlp_norm": _BLOCK_PREFIX + "norm3", "mlp_in": _BLOCK_PREFIX + "ff.net.0.proj",
        "mlp_out": _BLOCK_PREFIX + "ff.net.2",
    },
}  # fmt: skip


def _copy_weights(blocks: list[tuple[nn.Module, str]], weights: dict[str, Tensor], path: Path) -> None:
    """Copy `weights` into our blocks, each given with its name in diffusers."""
    for block, prefix in blocks:
        for name, parameter in block.named_parameters():
            layer, _, kind = name.rpartition(".")
            if layer.startswith("frame"):
                continue
            keys = [f"{prefix}.{part}" for part in _LAYER_NAMES[type(block)][layer].split("+")] if layer else [prefix]
            try:
                parameter.data.copy_(torch.cat([weights.pop(f"{t}.{kind}") for t in keys]).view_as(parameter))
            except (KeyError, RuntimeError):
                raise Refusal(f"{path}: {keys[0]}.{kind} is missing, or does not fit {[*parameter.shape]}") from None
    if weights:
        raise Refusal(f"{path}: unexpected tensor {min(weights)}")


def _name_blocks(blocks: list[nn.Module], direction: str) -> Iterator[tuple[nn.Module, str]]:
    """Name a sequence of blocks as diffusers does. `direction` is "down", "up" or "mid"; a resampling ends a level."""
    level = resnet_count = 0
    for block in blocks:
        prefix = "mid_block" if direction == "mid" else f"{direction}_blocks.{level}"
        if isinstance(block, ResBlock):
            yield block, f"{prefix}.resnets.{resnet_count}"
            resnet_count += 1
        elif isinstance(block, Transformer | SpatialAttention):
            yield block, f"{prefix}.attentions.{resnet_count - 1}"
        else:
            yield block, f"{prefix}.{direction}samplers.0.conv"
            level += 1
            resnet_count = 0


def load_vae(source: str) -> Autoencoder:
    """An `AutoencoderKL`, alone (stabilityai/sd-vae-ft-mse) or as part of a whole model."""
    if (path := Path(source)).is_file():
        config, weights = single_file.read_vae(path)
    else:
        config_path = fetch_file(source, "vae/config.json", "config.json")
        config = read_json(config_path)
        _check_config(config, config_path, _class_name="AutoencoderKL", act_fn="silu", shift_factor=None)
        prefix = "vae/" if config_path.parent.name == "vae" and config_path.parent != path else ""
        weights = read_weights(path := fetch_file(source, *(prefix + name for name in DIFFUSERS_FILENAMES)))
    widths = tuple(config["block_out_channels"])
    groups = config.get("norm_num_groups", 32)
    scale = config.get("scaling_factor", 0.18215)
    vae = Autoencoder(VAEConfig(config["latent_channels"], widths, config["layers_per_block"], 1, groups, scale))
    e, d = list(vae.encoder), list(vae.decoder)
    encoder = [(e[0], "conv_in"), *_name_blocks(e[1:-7], "down"), *_name_blocks(e[-7:-4], "mid")]
    encoder += [(e[-4], "conv_norm_out"), (e[-2], "conv_out")]
    decoder = [(d[1], "conv_in"), *_name_blocks(d[2:5], "mid"), *_name_blocks(d[5:-3], "up")]
    decoder += [(d[-3], "conv_norm_out"), (d[-1], "conv_out")]
    blocks = [(b, f"encoder.{name}") for b, name in encoder] + [(b, f"decoder.{name}") for b, name in decoder]
    old_names = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}  # as in sd-vae-ft-mse
    weights = {".".join(old_names.get(x, x) for x in name.split(".")): t for name, t in weights.items()}
    _copy_weights([*blocks, (e[-1], "quant_conv"), (d[0], "post_quant_conv")], weights, path)
    return vae


def _read_unet_directory(source: str) -> tuple[dict[str, Any], Path, Tensor]:
    """The UNet's config with its schedule, the file of its weights, and the text encoder's output for no text."""
    parts = ("unet", "scheduler", "tokenizer", "text_encoder")
    directory = fetch_files(source, *(f"{part}/*.json" for part in parts), "tokenizer/*")
    if missing := [part for part in parts if not (directory / part).is_dir()]:
        raise Refusal(f"{source}: a Stable Diffusion directory needs {missing[0]}/")
    config = read_json(directory / "unet/config.json")
    scheduler = read_json(directory / "scheduler/scheduler_config.json")
    _check_config(config, directory / "unet", **SUPPORTED_UNET_CONFIG)
    _check_config(scheduler, directory / "scheduler", **SUPPORTED_SCHEDULER_CONFIG)
    config["prediction"] = "v" if scheduler.get("prediction_type") == "v_prediction" else "epsilon"
    config["betas"] = scheduler["beta_start"], scheduler["beta_end"]
    if config["prediction"] != "v":
        _check_config(scheduler, directory / "scheduler", prediction_type="epsilon")

    transformers = import_optional("transformers", "hub")
    tokenizer = transformers.CLIPTokenizer.from_pretrained(directory / "tokenizer")
    text_config = transformers.CLIPTextConfig.from_dict(read_json(directory / "text_encoder/config.json"))
    tokens = tokenizer("", padding="max_length", max_length=text_config.max_position_embeddings, return_tensors="pt")
    text_path = fetch_file(source, *(f"text_encoder/{name}" for name in TRANSFORMERS_FILENAMES))
    text = single_file.encode_text(text_config, read_weights(text_path), tokens.input_ids, text_path)
    return config, fetch_file(source, *(f"unet/{name}" for name in DIFFUSERS_FILENAMES)), text


@torch.no_grad()
def load_unet(source: str, attention: type[FrameAttention] = FrameAttention) -> UNet:
    """Stable Diffusion 1.x or 2.x's UNet, with new frame attention that changes nothing yet."""
    if (path := Path(source)).is_file():
        config, weights, text = single_file.read_unet(path)
    else:
        config, path, text = _read_unet_directory(source)
        weights = read_weights(path)
    widths = tuple(config["block_out_channels"])
    heads = config["attention_head_dim"]
    levels = tuple(i for i, kind in enumerate(config["down_block_types"]) if "CrossAttn" in kind)
    unet = UNet(
        UNetConfig(
            channels=config["in_channels"],
            widths=widths,
            heads=(heads,) * len(widths) if isinstance(heads, int) else tuple(heads),  # diffusers misnames the count
            blocks=config["layers_per_block"],
            groups=config["norm_num_groups"],
            transformer_levels=levels,
            frame_levels=tuple(level for level in levels if level > 0),
            text=tuple(text.shape),
            attention=attention,
            betas=config.get("betas", UNetConfig.betas),
        )
    )
    unet.text.copy_(text)
    down, up = ([block for stage in stages for block in stage.children()] for stages in (unet.down, unet.up))
    blocks = [*_name_blocks(down, "down"), *_name_blocks(list(unet.middle), "mid"), *_name_blocks(up, "up")]
    blocks += [(unet.time[0], "time_embedding.linear_1"), (unet.time[2], "time_embedding.linear_2")]
    blocks += [(unet.conv_in, "conv_in"), (unet.norm_out, "conv_norm_out"), (unet.conv_out, "conv_out")]
    _copy_weights(blocks, weights, path)
    unet.config = replace(unet.config, prediction=config.get("prediction") or single_file.detect_prediction_type(unet))
    return unet

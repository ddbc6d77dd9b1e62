"""Stable Diffusion as one .safetensors or .ckpt file, in its original layout, converted to diffusers' layout.

Such a file has no configuration. Sizes are inferred from its tensors, and the rest is that of version 1.x or 2.x.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from attention import Window, build_clip_window
from diffusion import TIMESTEPS
from model import UNet
from nanonvs.errors import Refusal, check_tensors, import_optional
from nanonvs.pretrained.hub import read_weights

Weights = dict[str, Tensor]
UNET_PREFIX = "model.diffusion_model."
CLIP_PREFIX = "cond_stage_model.transformer."
OPEN_CLIP_PREFIX = "cond_stage_model.model."
HEAD_WIDTH = 64  # of version 2's UNet and of both text encoders


def _import_converters() -> Any:
    return import_optional("diffusers.loaders.single_file_utils", "hub")


@contextmanager
def _report_missing_keys(path: Path, expected: str) -> Iterator[None]:
    try:
        yield
    except LookupError as error:
        hint = "Give the directory that has it" if path.name.startswith("diffusion_pytorch") else f"Missing {error}"
        raise Refusal(f"{path}: not {expected} as one file. {hint}") from None


def _select_by_prefix(weights: Weights, prefix: str) -> Weights:
    return {name.removeprefix(prefix): t for name, t in weights.items() if name.startswith(prefix)}


def _find_layer_indices(weights: Weights, pattern: str) -> list[int]:
    """The indices at `#` in the tensors' names, in order."""
    return sorted({int(m[1]) for name in weights if (m := re.match(pattern.replace("#", r"(\d+)"), name))})


def read_vae(path: Path) -> tuple[dict[str, Any], Weights]:
    """The config and weights of a whole model's autoencoder, or of one that is published alone."""
    weights = read_weights(path)
    weights = _select_by_prefix(weights, "first_stage_model.") or weights
    with _report_missing_keys(path, "Stable Diffusion or its autoencoder"):
        config: dict[str, Any] = {"latent_channels": weights["decoder.conv_in.weight"].shape[1]}
        indices = _find_layer_indices(weights, "encoder.down.#") or [0]
        widths = [len(weights[f"encoder.down.{i}.block.0.conv2.bias"]) for i in indices]
        config["block_out_channels"] = widths
        config["layers_per_block"] = len(_find_layer_indices(weights, "encoder.down.0.block.#"))
        levels = dict.fromkeys(["down_block_types", "up_block_types"], widths)  # only their number is read
        return config, _import_converters().convert_ldm_vae_checkpoint(weights, levels)


def read_unet(path: Path) -> tuple[dict[str, Any], Weights, Tensor]:
    """The UNet's config and weights, and the text encoder's output for the empty prompt."""
    weights = read_weights(path)
    with _report_missing_keys(path, "Stable Diffusion 1.x or 2.x"):
        channels = weights[UNET_PREFIX + "input_blocks.0.0.weight"].shape[1]
        unet = _select_by_prefix(weights, UNET_PREFIX)
        if channels != len(unet["out.2.bias"]) or "label_emb.0.0.weight" in unet:
            raise Refusal(f"{path}: an XL, inpainting, depth or unCLIP model; only plain 1.x and 2.x are supported")
        is_version_2 = OPEN_CLIP_PREFIX + "ln_final.weight" in weights
        stages = _find_layer_indices(unet, "input_blocks.#")
        period = _find_layer_indices(unet, "input_blocks.#.0.op.")[0]  # a level's blocks, and its downsampling
        level_prefixes = [f"input_blocks.{i}." for i in stages[1::period]]
        widths = [len(unet[prefix + "0.out_layers.3.bias"]) for prefix in level_prefixes]
        config = {
            "in_channels": channels,
            "block_out_channels": widths,
            "attention_head_dim": [width // HEAD_WIDTH for width in widths] if is_version_2 else 8,
            "layers_per_block": period - 1,
            "norm_num_groups": 32,
            "down_block_types": ["CrossAttn" * (prefix + "1.norm.weight" in unet) for prefix in level_prefixes],
        }
        converted = _import_converters().convert_ldm_unet_checkpoint(weights, config)
        return config, converted, _encode_empty_prompt(weights, is_version_2, path)


def _encode_empty_prompt(weights: Weights, is_version_2: bool, path: Path) -> Tensor:
    transformers = import_optional("transformers", "hub")
    text = _select_by_prefix(weights, CLIP_PREFIX)
    if is_version_2:  # the converter asks an encoder for its width
        stub = SimpleNamespace(config=SimpleNamespace(hidden_size=len(weights[OPEN_CLIP_PREFIX + "ln_final.weight"])))
        text = _import_converters().convert_open_clip_checkpoint(stub, weights)
    text = {name.removeprefix("text_model."): t for name, t in text.items()}
    vocab_size, width = text["embeddings.token_embedding.weight"].shape
    config = transformers.CLIPTextConfig(
        vocab_size=vocab_size, hidden_size=width, num_attention_heads=width // HEAD_WIDTH,
        intermediate_size=len(text["encoder.layers.0.mlp.fc1.bias"]),
        # Version 2 never runs its 24th layer, which is left out.
        num_hidden_layers=len(_find_layer_indices(text, "encoder.layers.#")),
        hidden_act="gelu" if is_version_2 else "quick_gelu", bos_token_id=vocab_size - 2, eos_token_id=vocab_size - 1,
    )  # fmt: skip
    padding = [0 if is_version_2 else vocab_size - 1] * (config.max_position_embeddings - 2)
    return encode_text(config, text, torch.tensor([[vocab_size - 2, vocab_size - 1, *padding]]), path)


@torch.no_grad()
def encode_text(config: Any, weights: Weights, tokens: Tensor, path: Path) -> Tensor:
    """CLIP's features [77, width] of tokens [1, 77]."""
    encoder = import_optional("transformers", "hub").CLIPTextModel(config).float().eval()
    weights = {name.removeprefix("text_model."): t for name, t in weights.items()}
    parameters = dict(encoder.named_parameters())
    check_tensors(parameters, {name: t for name, t in weights.items() if name in parameters}, f"{path}: text encoder: ")
    encoder.load_state_dict(weights, strict=False)
    return encoder(tokens)[0][0]


def detect_prediction_type(unet: UNet) -> str:
    """Whether a UNet predicts ε or v. Version 2 comes in both kinds, and its file does not say which.

    At the last timestep the input is nearly all noise. ε is then the input, while v is minus the clean image, which is
    nearly uncorrelated with it.
    """
    z = torch.randn(1, 1, unet.config.channels, 32, 32, generator=torch.Generator().manual_seed(0))
    empty_window = build_clip_window(torch.eye(4)[None], torch.eye(3)[None], torch.tensor([[False]]), 1)
    predicted = unet(z, torch.tensor([[TIMESTEPS]]), Window(*(t[None] for t in empty_window)))[0]
    return "epsilon" if (predicted * z).sum() > z.square().sum() / 2 else "v"

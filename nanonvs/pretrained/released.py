"""MetaView's released weights, and the frozen networks that other libraries run for it.

The transformer is ours (mmdit.py). The autoencoder, the text encoder and the geometry networks are
*external*: a checkpoint names their source and holds none of their weights. Each loads at its first call.
"""

import gc
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmdit import MMDiT, MMDiTConfig, is_adapter_parameter
from nanonvs.device import pick_dtype
from nanonvs.errors import Refusal, check_tensors, import_optional
from nanonvs.files import read_json
from nanonvs.pretrained.hub import TRANSFORMERS_FILENAMES, fetch_file, fetch_files, read_weights
from nanonvs.scenes.scene import to_image
from vae import to_uint8

BACKBONE_SOURCE = "Qwen/Qwen-Image-Edit"
# Two checkpoints of Depth Anything 3, both under CC BY-NC 4.0: the adapter's features, and depth in metres.
GEOMETRY_SOURCE = "depth-anything/DA3-GIANT-1.1"
DEPTH_SOURCE = "depth-anything/DA3NESTED-GIANT-LARGE-1.1"
# Its own requirements (numpy 1, Python up to 3.13.0) do not resolve, and its networks need only these three.
DEPTH_INSTALL_COMMAND = (
    "pip install addict evo omegaconf && pip install --no-deps --ignore-requires-python depth-anything-3"
)
PROMPT = "镜头视角转到指定位置"  # "turn the camera to the given position": the only prompt it was trained with


@dataclass(frozen=True)
class Source:
    source: str  # a directory or a hub name


def _pick_external_dtype(device: torch.device) -> torch.dtype:
    return pick_dtype(device, None) if device.type == "cuda" else torch.float32


class ExternalModel(nn.Module):
    def __init__(self, config: Source) -> None:
        super().__init__()
        self.config = config
        self._loaded: list[Any] = []  # in a list, which keeps it out of the state dict

    def load_model(self, dtype: torch.dtype) -> Any:
        raise NotImplementedError

    def get_model(self, device: torch.device) -> Any:
        if not self._loaded:
            self._loaded.append(self.load_model(_pick_external_dtype(device)).to(device))
        return self._loaded[0]

    def unload_model(self) -> None:
        self._loaded.clear()
        gc.collect()
        torch.cuda.empty_cache()


class QwenVAE(ExternalModel):
    stride = 8
    channels = 16

    def load_model(self, dtype: torch.dtype) -> Any:
        directory = fetch_files(self.config.source, "vae/*") / "vae"
        return import_optional("diffusers", "hub").AutoencoderKLQwenImage.from_pretrained(directory, torch_dtype=dtype)

    def _get_latent_statistics(self, device: torch.device) -> list[Tensor]:
        config = self.get_model(device).config
        return [torch.tensor(x, device=device)[:, None, None] for x in (config.latents_mean, config.latents_std)]

    def encode(self, images: Tensor) -> Tensor:
        vae = self.get_model(images.device)
        mean, std = self._get_latent_statistics(images.device)
        video = images[:, :, None].to(vae.dtype)  # of one frame
        return (vae.encode(video).latent_dist.mode()[:, :, 0].float() - mean) / std

    def decode(self, z: Tensor) -> Tensor:
        vae = self.get_model(z.device)
        mean, std = self._get_latent_statistics(z.device)
        return vae.decode((z * std + mean)[:, :, None].to(vae.dtype)).sample[:, :, 0].float()


class QwenText(ExternalModel):
    def load_model(self, dtype: torch.dtype) -> Any:
        directory = fetch_files(self.config.source, "text_encoder/*") / "text_encoder"
        transformers = import_optional("transformers", "hub")
        return transformers.Qwen2_5_VLForConditionalGeneration.from_pretrained(directory, dtype=dtype).model

    def forward(self, images: Tensor, prompt: str = PROMPT) -> Tensor:
        """Qwen2.5-VL reads the prompt and the source images [B, 3, H, W]: features [B, S, width].

        This is diffusers' `encode_prompt`, plus `mm_token_type_ids`. Without them transformers 5 gives the image's
        tokens 1-D text positions, instead of the rows and columns (M-RoPE) that they were trained with.
        """
        encoder = self.get_model(images.device)
        template, prefix_length, tokenizer, to_patches = self._processor
        features = []
        for image in to_uint8(images):
            patches = to_patches(images=to_image(image), return_tensors="pt")
            pads = "<|image_pad|>" * int(patches["image_grid_thw"].prod() // to_patches.merge_size**2)
            tokens = tokenizer(template.format(prompt).replace("<|image_pad|>", pads), return_tensors="pt").input_ids
            inputs = {"input_ids": tokens, "mm_token_type_ids": (tokens == encoder.config.image_token_id).int()}
            inputs = {name: t.to(images.device) for name, t in (inputs | dict(patches)).items()}
            features.append(encoder(**inputs, use_cache=False).last_hidden_state[:, prefix_length:])
        return torch.cat(features)

    @cached_property
    def _processor(self) -> tuple[str, int, Any, Any]:
        """The prompt's template, how many of its tokens are dropped, and Qwen2VLProcessor's parts for an image.

        That class also loads a video processor, which needs torchvision.
        """
        transformers = import_optional("transformers", "hub")
        directory = fetch_files(self.config.source, "processor/*") / "processor"
        parts = dict.fromkeys(["transformer", "vae", "scheduler", "tokenizer", "text_encoder", "processor"])
        pipeline = import_optional("diffusers", "hub").QwenImageEditPipeline(**parts)
        return (
            pipeline.prompt_template_encode,
            pipeline.prompt_template_encode_start_idx,
            transformers.AutoTokenizer.from_pretrained(directory),
            transformers.Qwen2VLImageProcessorPil.from_pretrained(directory),
        )


def _preprocess_for_vit(images: Tensor, latents: Tensor) -> Tensor:
    """Resize so that 14-pixel patches fall on the MM-DiT's token grid, and normalise as ImageNet models expect."""
    x = F.interpolate(images, (7 * latents.shape[2], 7 * latents.shape[3]), mode="bilinear", antialias=True)
    mean, std = x.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return ((x + 1) / 2 - mean) / std


class Dino(ExternalModel):
    """DINOv2's features from four layers. It predicts no depth, so it needs a depth network too."""

    @property
    def feature_width(self) -> int:
        return 4 * read_json(fetch_file(self.config.source, "config.json"))["hidden_size"]

    def load_model(self, dtype: torch.dtype) -> Any:
        fetch_file(self.config.source, "config.json")
        directory = fetch_file(self.config.source, *TRANSFORMERS_FILENAMES[:2]).parent
        return import_optional("transformers", "hub").Dinov2Model.from_pretrained(directory, dtype=dtype)

    def forward(self, images: Tensor, latents: Tensor) -> Tensor:
        dino = self.get_model(images.device)
        layers = dino(_preprocess_for_vit(images, latents).to(dino.dtype), output_hidden_states=True).hidden_states
        features = [dino.layernorm(layers[(len(layers) - 1) * sixths // 6]) for sixths in (3, 4, 5, 6)]
        return torch.cat(features, -1)[:, 1:].unflatten(1, (latents.shape[2] // 2, -1))  # without the class token


def create_depth_anything(name: str) -> nn.Module:
    """Depth Anything 3's network alone, untrained. Its `api` also imports a dozen packages for export and video."""
    from unittest import mock

    try:
        from depth_anything_3.cfg import create_object, load_config
        from depth_anything_3.registry import MODEL_REGISTRY

        if name not in MODEL_REGISTRY:
            raise Refusal(f"the installed Depth Anything 3 has no model {name!r}")
        # It decorates a helper with torch.jit.script, which torch no longer has.
        with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
            return create_object(load_config(MODEL_REGISTRY[name]))
    except ImportError as error:
        raise ImportError(f"{error}. Run: {DEPTH_INSTALL_COMMAND}") from None


class DepthAnything(ExternalModel):
    """Depth Anything 3's features from four layers, and its depth, which a nested model scales to metres."""

    LAYERS = [19, 27, 33, 39]
    feature_width = 6144

    def load_model(self, dtype: torch.dtype) -> Any:
        name = read_json(fetch_file(self.config.source, "config.json"))["model_name"]
        published = nn.ModuleDict({"model": create_depth_anything(name)})  # float32, run under autocast
        weights = read_weights(file := fetch_file(self.config.source, "model.safetensors"))
        # The auxiliary and Gaussian heads are not used, and may be missing.
        used = {key: p for key, p in published.named_parameters() if key in weights or not re.search("aux|gs_", key)}
        check_tensors(used, {key: t for key, t in weights.items() if key in used}, f"{file}: ")
        published.load_state_dict(weights, strict=False)
        return published["model"].eval()

    @torch.no_grad()
    def forward(self, images: Tensor, latents: Tensor) -> Any:
        """Features [B, h, w, C], and depth [B, any, any] in whatever unit the model has."""
        model = self.get_model(images.device)
        patches = _preprocess_for_vit(images, latents)
        use_autocast = _pick_external_dtype(images.device) != torch.float32
        with torch.autocast(images.device.type, torch.bfloat16, enabled=use_autocast):
            # One image at a time: the metric branch fits one scale to its whole batch.
            results = [model(x[None, None], export_feat_layers=self.LAYERS) for x in patches]
        features = [torch.cat([r["aux"][f"feat_layer_{i}"][0] for i in self.LAYERS], -1) for r in results]
        return torch.cat(features).float(), torch.cat([r["depth"][0] for r in results]).float()


class DepthAnythingFeatures(DepthAnything):
    def forward(self, images: Tensor, latents: Tensor) -> Tensor:
        return super().forward(images, latents)[0]


def load_prior(source: str) -> dict[str, ExternalModel]:
    """The geometry networks of a source, keyed by role: "features" or "depth"."""
    config = read_json(fetch_file(source, "config.json"))
    if config.get("model_type") == "dinov2":
        return {"features": Dino(Source(source))}
    name = str(config.get("model_name"))
    if name.startswith("da3nested"):
        return {"depth": DepthAnything(Source(source))}
    if name != "da3-giant":
        raise Refusal(f"{source}: neither DINOv2 nor a giant or nested Depth Anything 3, such as {GEOMETRY_SOURCE}")
    return {"features": DepthAnythingFeatures(Source(source)), "depth": DepthAnything(Source(DEPTH_SOURCE))}


def _load_shards(network: MMDiT, files: list[Path], is_adapter: bool, device: torch.device, dtype: torch.dtype) -> None:
    """Fill exactly the adapter's tensors, or exactly the others, holding one file in memory at a time."""
    remaining = {name: t for name, t in network.state_dict().items() if is_adapter_parameter(name) == is_adapter}
    for file in files:
        shard = read_weights(file)
        check_tensors({name: remaining.pop(name) for name in shard if name in remaining}, shard, f"{file}: ")
        network.load_state_dict({name: t.to(device, dtype) for name, t in shard.items()}, strict=False, assign=True)
    check_tensors(remaining, {}, f"{files[0].parent}: ")


def _list_shards(source: str) -> list[Path]:
    """`source` is a file, a directory or a hub name."""
    if Path(source).is_file():
        return [Path(source)]
    if files := sorted(fetch_files(source, "*.safetensors").rglob("*.safetensors")):
        return files
    raise Refusal(f"{source}: no .safetensors file here")


def load_backbone(source: str, device: torch.device, dtype: torch.dtype, adapter: str | None = None) -> dict[str, Any]:
    """Qwen-Image-Edit as MetaView's networks, with the released `adapter` or with none."""
    adapter_files = _list_shards(adapter) if adapter else []
    directory = fetch_files(source, "transformer/*") / "transformer"
    published = read_json(directory / "config.json")
    if published.get("_class_name") != "QwenImageTransformer2DModel":
        raise Refusal(f"{directory}: not Qwen-Image's transformer")
    heads, head_width = published["num_attention_heads"], published["attention_head_dim"]
    config = MMDiTConfig(
        channels=published["in_channels"] // 4, width=heads * head_width, heads=heads, blocks=published["num_layers"],
        text_width=published["joint_attention_dim"], rope_axes=tuple(published["axes_dims_rope"]),
        adapter=bool(adapter),
    )  # fmt: skip
    if head_width != sum(config.split):  # keep about the released proportions
        pose_width = head_width // 8 * 4
        xy_width = 2 * (5 * head_width // 64) or 2
        config = replace(config, split=(pose_width, xy_width, xy_width, head_width - pose_width - 2 * xy_width))
    for file in adapter_files:  # the adapter's first layer gives the geometry network's width
        with import_optional("safetensors", "hub").safe_open(file, "pt") as tensors:
            if "_3D_in.weight" in tensors.keys():  # noqa: SIM118
                config = replace(config, geometry_width=tensors.get_slice("_3D_in.weight").get_shape()[1])
    with torch.device("meta"):
        mmdit = MMDiT(config)
    if adapter:
        _load_shards(mmdit, adapter_files, True, device, dtype)
    _load_shards(mmdit, _list_shards(str(directory)), False, device, dtype)
    return {"mmdit": mmdit, "vae": QwenVAE(Source(source)), "text": QwenText(Source(source))}

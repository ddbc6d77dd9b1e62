"""The table of networks: for each, its config, presets, training task and bundled weights.

Checkpoints store the names of the classes below, so renaming one needs a migration in checkpoint.py.
"""

import inspect
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypedDict

from attention import EscherNetAttention, FrameAttention
from diffusion import Schedule
from mmdit import MMDiT, MMDiTConfig
from model import UNet, UNetConfig
from nanonvs.errors import Refusal
from nanonvs.legacy.projection.aimed import AimedConfig, AimedMMDiT
from nanonvs.legacy.projection.unet import SmallUNet, SmallUNetConfig
from nanonvs.legacy.sweep import SweepConfig, SweepUNet
from nanonvs.models.depth import DEPTH_CONFIGS, DepthConfig, DepthNet
from nanonvs.models.ray_attention import RayAttention
from nanonvs.models.scratch import ScratchConfig, ScratchUNet
from nanonvs.models.scratch_mmdit import ScratchMMDiT, ScratchMMDiTConfig
from nanonvs.models.sweep.network import Patches, PatchesConfig, StereoConfig, StereoNet
from nanonvs.models.urope import URoPEAttention
from nanonvs.pretrained.released import DepthAnything, DepthAnythingFeatures, Dino, QwenText, QwenVAE, Source
from vae import Autoencoder, VAEConfig

ASSETS = Path(__file__).parent.parent / "nanonvs_assets"
ARCH_NAMES = ("paper", "sweep", "projection")
NetworkName = Literal["unet", "mmdit", "vae", "depth", "features", "text"]


class Networks(TypedDict, total=False):
    """A model's networks, by their names in a checkpoint."""

    unet: UNet  # or a network with its interface
    mmdit: MMDiT
    vae: Autoencoder  # or a network with its interface
    depth: DepthNet | DepthAnything  # MetaView's depth and geometry features
    features: Dino | DepthAnythingFeatures  # geometry features, in place of the depth network's
    text: QwenText


@dataclass(frozen=True)
class Architecture:
    model: str  # the value of --model
    name: str  # the value of --arch
    network_class: Any
    config_class: Any
    description: str
    task: str  # a key of `training.startup.TASKS` and `training.recipes.RECIPES`
    presets: dict[str, Any] = field(default_factory=dict)  # a config for each --preset
    bundled_file: str = ""
    supports_guidance: bool = False  # it trains on frames with an empty window
    supports_joint_denoising: bool = False  # it trains on frames with noisy context

    @property
    def network_name(self) -> NetworkName:
        return NETWORK_NAMES[self.model]

    @property
    def bundled_path(self) -> Path:
        if not self.bundled_file:
            raise Refusal(
                f"--model {self.model} --arch {self.name} has no bundled weights; train.py makes a checkpoint"
            )
        return ASSETS / self.bundled_file


NETWORK_NAMES: dict[str, NetworkName] = {
    "causnvs": "unet",
    "metaview": "mmdit",
    "backbone": "mmdit",
    "vae": "vae",
    "depth": "depth",
}
ATTENTIONS: list[type[FrameAttention]] = [
    FrameAttention,
    EscherNetAttention,
    RayAttention,
    URoPEAttention,
]
_RAY_UNET: dict[str, Any] = {
    "attention": RayAttention, "prediction": "x", "noise_scale": 4.0,
    "steps": 1, "window": 3, "fade": 0.0, "context_timestep": 15,
}  # fmt: skip
_RAY_MMDIT: dict[str, Any] = {"prediction": "x", "ray_input": True, "steps": 1}
ARCHITECTURES = [
    Architecture(
        "causnvs", "paper", ScratchUNet, ScratchConfig, "CausNVS, the paper's network at a small size", "causnvs",
        {
            "tiny": ScratchConfig((32, 32), widths=(48, 48), heads=(2, 2), **_RAY_UNET),
            "small": ScratchConfig(widths=(80, 120), heads=(4, 6), **_RAY_UNET),
        },
        "causnvs-cape.pt", supports_guidance=True, supports_joint_denoising=True,
    ),
    Architecture(
        "causnvs", "paper", UNet, UNetConfig, "CausNVS, the paper's network", "causnvs",
        {"paper": UNetConfig()}, supports_guidance=True, supports_joint_denoising=True,
    ),
    Architecture(
        "metaview", "paper", ScratchMMDiT, ScratchMMDiTConfig, "MetaView, the paper's network at a small size",
        "metaview",
        {
            "tiny": ScratchMMDiTConfig((32, 32), width=64, heads=2, blocks=2, **_RAY_MMDIT),
            "small": ScratchMMDiTConfig(split=(16, 6, 6, 4), **_RAY_MMDIT),
        },
        "metaview.pt",
    ),
    Architecture(
        "metaview", "paper", MMDiT, MMDiTConfig, "MetaView, the paper's network", "metaview", {"paper": MMDiTConfig()}
    ),
    Architecture(
        "causnvs", "sweep", StereoNet, StereoConfig, "our own plane-sweep network, which is not the paper's", "sweep",
        {"tiny": StereoConfig((32, 32), widths=(16, 16, 32, 32), largest_side=0), "small": StereoConfig()},
        "causnvs-urope.pt",
    ),
    Architecture(
        "causnvs", "projection", SmallUNet, SmallUNetConfig, "our own projection network, which is not the paper's",
        "projection", {"tiny": SmallUNetConfig((32, 32), widths=(32, 32, 32), blocks=1), "small": SmallUNetConfig()},
    ),
    Architecture(
        "metaview", "projection", AimedMMDiT, AimedConfig, "our own variant of MetaView, which is not the paper's",
        "metaview-projection",
        {"tiny": AimedConfig((32, 32), width=64, heads=2, blocks=2, geometry_width=96), "small": AimedConfig()},
    ),
    Architecture("causnvs", "sweep", SweepUNet, SweepConfig, "our own plane-sweep network of format 1", "causnvs"),
    Architecture(
        "vae", "paper", Autoencoder, VAEConfig, "the autoencoder", "vae",
        {
            "tiny": VAEConfig(channels=16, widths=(16, 16), blocks=1, patch=4, groups=0, scale=1.0),
            "small": VAEConfig(channels=24, widths=(48,), blocks=1, patch=4, groups=0, scale=1.0),  # nearly lossless
            "paper": VAEConfig(),
        },
        "causnvs-cape.pt",
    ),
    Architecture(
        "depth", "paper", DepthNet, DepthConfig, "MetaView's small depth network", "depth",
        DEPTH_CONFIGS, "metaview.pt",
    ),
]  # fmt: skip
CONFIG_CLASSES: dict[Any, Any] = {
    **{architecture.network_class: architecture.config_class for architecture in ARCHITECTURES},
    Patches: PatchesConfig,  # these are never trained
    **dict.fromkeys([QwenVAE, QwenText, Dino, DepthAnything, DepthAnythingFeatures], Source),
}


def find_architecture(model: str, arch: str = "paper", preset: str = "small") -> Architecture:
    for architecture in ARCHITECTURES:
        if (architecture.network_name, architecture.name) == (
            NETWORK_NAMES[model],
            arch,
        ) and preset in architecture.presets:
            return architecture
    raise Refusal(f"--model {model} has no network with --arch {arch} and --preset {preset}")


def select_architecture(model: str, arch: str | None, encoding: str | None) -> Architecture:
    """The architecture whose bundled weights these options name. CausNVS defaults to the sweep."""
    if encoding and (model != "causnvs" or arch == "sweep"):
        raise Refusal(
            f"--encoding {encoding} applies to CausNVS's frame attention, which {arch or model} does not have"
        )
    if encoding not in (None, "cape"):
        raise Refusal(f"no bundled weights use --encoding {encoding}; choose --encoding cape or --arch sweep")
    return find_architecture(model, arch or ("paper" if encoding or model != "causnvs" else "sweep"))


def get_architecture(network: Any) -> Architecture:
    by_class = {architecture.network_class: architecture for architecture in ARCHITECTURES}
    return next(by_class[base] for base in type(network).__mro__ if base in by_class)  # FSDP adds a subclass


def describe_network(network: Any) -> str:
    """One line that says whose network this is, and where to read it."""
    architecture = get_architecture(network)
    classes = [architecture.network_class]
    if architecture.name == "paper":
        classes = [base for base in (UNet, MMDiT) if isinstance(network, base)] + classes
        classes += [network.config.attention] if isinstance(network, UNet) else []
    paths = {cls.__name__: Path(inspect.getfile(cls)).relative_to(ASSETS.parent).as_posix() for cls in classes}
    return f"{architecture.description}: {', '.join(f'{name} in {path}' for name, path in paths.items())}"


def list_encodings() -> list[str]:
    return list(dict.fromkeys(attention.encoding for attention in ATTENTIONS))


def get_attention_class(encoding: str) -> type[FrameAttention]:
    """The first frame attention with this encoding."""
    for attention in ATTENTIONS:
        if attention.encoding == encoding:
            return attention
    raise Refusal(f"encoding must be one of {', '.join(list_encodings())}, not {encoding!r}")


def create_network(config: Any) -> Any:
    """An untrained network of the class that goes with this config."""
    return {config_class: cls for cls, config_class in CONFIG_CLASSES.items()}[type(config)](config)


def create_schedule(config: Any) -> Schedule:
    return Schedule(config) if type(config) is UNetConfig else config.create_schedule()

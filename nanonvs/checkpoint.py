"""Our checkpoint files: named networks with their sizes, and what a run needs to resume.

Format 2 is a `torch.save` of tensors and plain values, so it loads with `weights_only=True`:

    {"format": "nanonvs", "version": 2, "model": "causnvs" | "metaview" | ...,
     "networks": {name: {"class": ..., "config": {...}, "weights": {...}}},  # the trained network's are its EMA
     "run": {"step": ..., "settings": {...}},
     "resume": {"weights": {...}, "mean": {...}, "square": {...}},     # optional
     "shards": {"folder": ..., "network": ..., "sha256": {...}}}       # only from a run under FSDP: see shards.py

A UNet's config names its frame attention, and with it the encoding and CaPE's convention.
`read_checkpoint` upgrades format 1.
"""

import pickle
import sys
import zipfile
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from nanonvs import shards
from nanonvs.architectures import ASSETS, ATTENTIONS, CONFIG_CLASSES, Networks, select_architecture
from nanonvs.errors import Refusal, check_tensors, find_mismatches
from nanonvs.files import open_atomic

VERSION = 2


def get_bundled_path(model: str, encoding: str | None = None) -> Path:
    """The weights that sample.py loads for these options."""
    return select_architecture(model, None, encoding).bundled_path


def _find_class(name: str, classes: Iterable[Any]) -> Any:
    if found := next((candidate for candidate in classes if candidate.__name__ == name), None):
        return found
    raise Refusal(f"{name!r} is not a network or an encoding that nanonvs/architectures.py names")


def serialize_network(network: Any, weights: dict[str, Tensor] | None = None) -> dict[str, Any]:
    """A network's entry under "networks"."""
    weights = weights or {key: t.cpu() for key, t in network.state_dict().items()}
    network_class = next(base for base in type(network).__mro__ if base in CONFIG_CLASSES)  # FSDP adds a subclass
    config = asdict(network.config)
    if "attention" in config:
        config["attention"] = _find_class(config["attention"].__name__, ATTENTIONS).__name__
    return {"class": network_class.__name__, "config": config, "weights": weights}


class _NoInit(torch.overrides.TorchFunctionMode):
    """Initialising on the meta device does nothing, but takes a slow import."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return kwargs.get("tensor") if getattr(func, "__module__", "") == "torch.nn.init" else func(*args, **kwargs)


def build_network(entry: dict[str, Any], name: str = "network", strict: bool = True) -> Any:
    """The network that `serialize_network` described, on the CPU. Half precision is only for storage.

    Unless `strict`, tensors that do not fit the class are reported, and keep their initial values.
    """
    network_class, fields = _find_class(entry["class"], CONFIG_CLASSES), dict(entry["config"])
    if "attention" in fields:
        fields["attention"] = _find_class(fields["attention"], ATTENTIONS)
    config = CONFIG_CLASSES[network_class](**fields)
    with torch.device("meta"), _NoInit():
        network: nn.Module = network_class(config)
    weights = {key: t.float() if t.dtype == torch.half else t.clone() for key, t in entry["weights"].items()}
    if strict:
        check_tensors(network.state_dict(), weights, f"{name}.")
    elif mismatches := find_mismatches(network.state_dict(), weights):
        lines = "".join(f"\n  {name}.{key}: {cause}" for key, cause in mismatches.items())
        print(f"the network differs from the bundled weights, so these are not loaded:{lines}", file=sys.stderr)
        network = network_class(config)
        weights = {key: t for key, t in weights.items() if key not in mismatches}
    network.load_state_dict(weights, strict=False, assign=True)
    return network


def save_checkpoint(path: Path, model: str, networks: dict[str, Any], **rest: Any) -> None:
    with open_atomic(path) as file:
        torch.save({"format": "nanonvs", "version": VERSION, "model": model, "networks": networks, **rest}, file)


def read_checkpoint(path: Path | str, gather: bool = True) -> dict[str, Any]:
    """A file's content. Without `gather`, weights that are in shards stay there, and meta tensors stand for them."""
    if not (path := Path(path)).is_file():
        raise Refusal(f"{path}: no such file")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not verify the archive's checksums
            if archive.testzip():
                raise zipfile.BadZipFile
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=path.stat().st_size > 2**26)
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, EOFError, ValueError, OSError):
        raise Refusal(f"{path}: the file is damaged, or is not a nanonvs checkpoint") from None
    if not isinstance(content, dict) or content.get("format") != "nanonvs":
        raise Refusal(f"{path}: not a nanonvs checkpoint")
    if content.get("version") == 1:
        try:
            upgrade_format_1(content)
        except (KeyError, TypeError, AttributeError):
            raise Refusal(f"{path}: the checkpoint is incomplete") from None
    if content.get("version") != VERSION:
        raise Refusal(f"{path}: checkpoint format {content.get('version')} needs a newer nanonvs")
    if gather and (record := content.get("shards")):
        entry = content["networks"][record["network"]]
        entry["weights"] = {name: torch.empty_like(t, device="cpu") for name, t in entry["weights"].items()}
        shards.load_shards(shards.verify_shards(path.parent, record), {"network": entry["weights"]})
    return content


def upgrade_format_1(content: dict[str, Any]) -> None:
    """Format 1 has one class of UNet and one of MM-DiT, with switches. Its tensors keep their names."""
    for entry in content["networks"].values():
        config = entry["config"]
        if entry["class"] == "UNet":
            rays, sweep, encoding = config.pop("rays"), config.pop("sweep", False), config.pop("encoding")
            entry["class"] = "SweepUNet" if sweep else "ScratchUNet" if rays else "UNet"
            config["attention"] = {"cape": "FrameAttention", "urope": "URoPEAttention"}.get(encoding, encoding)
            config["steps"] = 1 if sweep else 2 if rays else 50
            config["context_timestep"] = 750 if sweep else 200
            config["fade"] = 0.0
        elif entry["class"] == "MMDiT" and config.pop("from_scratch"):
            entry["class"] = "ScratchMMDiT"
    if "resume" in content:
        settings = content["run"]["settings"]
        is_sweep = settings["sweep"] and content["model"] == "causnvs"
        settings |= {"widen": is_sweep, "scale_jitter": 0.25 if is_sweep else 0.1}
        settings |= {"crop": 0, "span": 150, "overlap": 0.3, "ema_warmup": 15}
        settings["cooldown"] = [settings["cooldown"]] if settings["cooldown"] else []
    content["version"] = 2


def load_networks(path: Path | str, *names: str, others: bool = True) -> Networks:
    """A file's networks of these `names`, which it must have, and optionally its `others`.

    Bundled weights also load into a network that a reader has edited, as far as they fit.
    """
    content = read_checkpoint(path)
    strict = Path(path).resolve().parent != ASSETS.resolve()
    try:
        if absent := [name for name in names if name not in content["networks"]]:
            raise Refusal(f"this is a {content['model']} checkpoint, which has no {absent[0]}")
        entries = {name: entry for name, entry in content["networks"].items() if others or name in names}
        return cast(Networks, {name: build_network(entry, name, strict) for name, entry in entries.items()})
    except Refusal as error:
        raise Refusal(f"{path}: {error}") from None
    except (KeyError, TypeError, RuntimeError) as error:
        raise Refusal(f"{path}: its networks cannot be built ({type(error).__name__}: {str(error)[:100]})") from None

"""Finding and reading published files: in a directory or on the Hugging Face hub, in any of the usual formats."""

import pickle
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanonvs.errors import Refusal, import_optional

# The names under which each library's weights are published, in order of preference.
DIFFUSERS_FILENAMES = [
    f"diffusion_pytorch_model{variant}.{suffix}" for variant in ("", ".fp16") for suffix in ("safetensors", "bin")
]
TRANSFORMERS_FILENAMES = ["model.safetensors", "pytorch_model.bin", "model.fp16.safetensors", "pytorch_model.fp16.bin"]


@contextmanager
def _open_hub(source: str) -> Iterator[Any]:
    """Yields huggingface_hub, to download from the repository `source`. Its errors become a Refusal."""
    if Path(source).is_file():
        raise Refusal(f"{source}: expected a directory or a hub name, got a file")
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) or Path(source).parent.is_dir():
        raise Refusal(f"{source}: no such file or directory")
    hub = import_optional("huggingface_hub", "hub")
    try:
        yield hub
    except Exception as error:  # the hub's errors share no base class
        message = f"{source}: not a file or directory, and the download from the hub failed ({type(error).__name__})"
        if source.startswith("stabilityai/stable-diffusion-2"):
            message += f". It has moved to sd2-community/{Path(source).name}"
        raise Refusal(message) from None


def fetch_files(source: str, *patterns: str) -> Path:
    """The directory `source`, or the cached snapshot of that hub repository, with the files that match."""
    if Path(source).is_dir():
        return Path(source)
    with _open_hub(source) as hub:
        return Path(hub.snapshot_download(source, allow_patterns=list(patterns)))


def fetch_file(source: str, *names: str) -> Path:
    """The first of `names` that the directory or hub repository `source` has. Only that one is downloaded."""
    if Path(source).is_dir():
        if path := next(filter(Path.is_file, (Path(source, name) for name in names)), None):
            return path
        raise Refusal(f"{Path(source, names[0])}: no such file" + f", nor {', '.join(names[1:])}" * (len(names) > 1))
    with _open_hub(source) as hub:
        for name in names[:-1]:
            with suppress(hub.errors.EntryNotFoundError):
                return Path(hub.hf_hub_download(source, name))
        return Path(hub.hf_hub_download(source, names[-1]))


class _IgnoredObject:
    """Replaces the trainer's objects that a .ckpt holds beside its tensors. None of their code is imported."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def read_weights(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        safetensors = import_optional("safetensors", "hub")
        try:
            return import_optional("safetensors.torch", "hub").load_file(path)
        except safetensors.SafetensorError as error:
            raise Refusal(f"{path}: the file is damaged ({error})") from None
    try:
        is_zip = zipfile.is_zipfile(path)  # as torch has saved since 1.6
        unsafe_names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
        with torch.serialization.safe_globals([(_IgnoredObject, name) for name in unsafe_names]):
            content = torch.load(path, "cpu", weights_only=True, mmap=is_zip)
        return {name: t for name, t in content.get("state_dict", content).items() if isinstance(t, Tensor)}
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, TypeError, LookupError, AttributeError):
        raise Refusal(f"{path}: the file is damaged, or holds no weights") from None

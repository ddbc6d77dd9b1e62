"""File I/O: atomic writes, size-limited text and JSON reads, and the disk cache."""

import hashlib
import json
import os
import secrets
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

import torch

from nanonvs.errors import Refusal

MAX_TEXT_BYTES = 64 * 2**20


@contextmanager
def open_atomic(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """Write beside `path`, then rename. A crash or a full disk leaves the old file as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")  # unique across machines
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
        raise OSError(f"{path}: could not write it ({error.__context__ or error}); an earlier copy is intact") from None
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise Refusal(f"{path}: larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise Refusal(f"{path}: not UTF-8 text; save it as UTF-8") from None


def read_json(path: Path) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{path}: not valid JSON ({error})") from None


def write_json(path: Path, content: Any) -> None:
    with open_atomic(path) as file:
        file.write(json.dumps(content, indent=1).encode())


def get_cache_directory() -> Path:
    return Path(os.environ.get("NANONVS_CACHE") or Path.home() / ".cache" / "nanonvs")


def compute_digest(*parts: Any) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        is_tensor = isinstance(part, torch.Tensor)
        hasher.update(part.detach().cpu().numpy().tobytes() if is_tensor else repr(part).encode())
    return hasher.hexdigest()[:32]


def load_cached(path: Path) -> Any:
    """A cached value, or None if it is absent or damaged."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not compare the checksums
            is_intact = archive.testzip() is None
        return torch.load(path, "cpu", weights_only=True) if is_intact else None
    except Exception:  # a corrupt file can raise nearly any error
        return None


def save_cached(path: Path, value: Any) -> None:
    """Cache a value, if the cache can be written."""
    try:
        with open_atomic(path, durable=False) as file:
            torch.save(value, file)
    except OSError:
        _warn_once(f"the cache {get_cache_directory()} cannot be written, so work is repeated; set NANONVS_CACHE")


@cache
def _warn_once(line: str) -> None:
    print(line, file=sys.stderr)

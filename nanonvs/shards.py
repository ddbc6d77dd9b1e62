"""A sharded run's tensors on disk, through torch.distributed.checkpoint: each process writes and reads its own part.

They are in a directory beside checkpoint.pt, which stores its name and its files' checksums. The state is
{"network": the trained network with its EMA, "weights": ..., "mean": ..., "square": ...}, each by parameter name.
torch.distributed.checkpoint takes a second to import, so each function imports it.
"""

import hashlib
import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanonvs.errors import Refusal

ShardedState = dict[str, dict[str, Tensor]]
# The globals that the pickled index (.metadata) may refer to, by module. Paths are replaced by None.
_INDEX_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        "Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata",
        "TensorProperties", "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
}  # fmt: skip


class _IndexUnpickler(pickle.Unpickler):
    """Allows only _INDEX_CLASSES, like `weights_only`. torch would unpickle the index with no restriction."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":
            return lambda *parts: None
        if name not in _INDEX_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"{module}.{name} is not allowed in .metadata")
        return super().find_class(module, name)


def _compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def save_shards(directory: Path, state: ShardedState) -> dict[str, str]:
    """Write the state, and return each file's checksum. Every process calls it."""
    import torch.distributed.checkpoint as dcp

    try:
        dcp.save(state, checkpoint_id=directory)
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise OSError(f"{directory}: could not write it ({cause}); the earlier checkpoint is intact") from None
    rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    files = [directory / ".metadata", *sorted(directory.glob("*.distcp"))]
    checksums: list[Any] = [None] * world_size
    local_checksums = {path.name: _compute_sha256(path) for path in files[rank::world_size]}
    torch.distributed.all_gather_object(checksums, local_checksums)
    return {name: value for part in checksums for name, value in part.items()}


def verify_shards(run_directory: Path, record: dict[str, Any], rank: int = 0, world_size: int = 1) -> Path:
    """Verify this rank's files of a checkpoint's "shards" record, and return their directory."""
    directory = run_directory / record["folder"]
    for name, expected in sorted(record["sha256"].items())[rank::world_size]:
        path = directory / name
        if not path.is_file():
            raise Refusal(f"{path}: no such file. A sharded run's checkpoint needs this directory beside it")
        if _compute_sha256(path) != expected:
            raise Refusal(f"{path}: the file is damaged: its SHA-256 differs from the one in the checkpoint")
    return directory


def load_shards(directory: Path, state: ShardedState) -> None:
    """Load into the tensors of `state`, which may be sharded differently from the saved ones."""
    import torch.distributed.checkpoint as dcp

    class Reader(dcp.FileSystemReader):
        def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
            return index

    try:
        with (directory / ".metadata").open("rb") as file:
            index = _IndexUnpickler(file).load()
    except pickle.UnpicklingError as error:
        raise Refusal(f"{directory}: not the shards of a nanonvs checkpoint ({error})") from None
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("ignore", "torch.distributed is")
        dcp.load(state, storage_reader=Reader(directory), no_dist=True)

"""A run's directory: its lock, its logs, and the paths of its other files."""

import json
import math
import re
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nanonvs.errors import Refusal
from nanonvs.files import open_atomic

LogRecord = dict[str, Any]


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock = path / "run.lock"
        self.checkpoint = path / "checkpoint.pt"
        self.index = path / "clips.sqlite"
        self.held_out = path / "held_out.txt"
        self.log = path / "log.jsonl"
        self.samples = path / "samples"
        self.curves = path / "curves.png"
        self._tensorboard: Any = None

    def get_shard_directory(self, step: int) -> Path:
        return self.path / f"shards-{step:07d}"

    def _list_shard_directories(self) -> list[Path]:
        return [path for path in self.path.glob("shards-*") if re.fullmatch(r"shards-\d{7,}", path.name)]

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Exclude other runs. It uses SQLite's file lock, which is portable and is released when its process exits.

        The lock file also marks the directory as a run's. Without it, existing files are never overwritten.
        """
        is_new = not self.lock.exists()
        output_paths = [self.curves, self.held_out, *self._list_shard_directories()]
        output_paths += [] if self.checkpoint.exists() else [self.log, self.index, self.samples]  # format 1 had no lock
        if is_new and (conflicts := [path for path in output_paths if path.exists()]):
            raise Refusal(f"{conflicts[0]}: a run would overwrite this. Move it, or choose another --out")
        created_directories = [directory for directory in (self.path, *self.path.parents) if not directory.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        self.lock.touch()
        with closing(sqlite3.connect(self.lock, timeout=1)) as db:
            try:
                db.executescript("pragma journal_mode = off; begin exclusive")
            except sqlite3.Error as error:  # any other error is a file system that has no locks
                if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                    message = f"{self.path}: another run is training here. Stop it, or choose another --out"
                    raise Refusal(message) from None
            initial_files = set(self.path.iterdir())
            try:
                yield
            finally:
                if is_new and set(self.path.iterdir()) == initial_files:  # the run wrote no file
                    with suppress(OSError):
                        self.lock.unlink()
                        for directory in created_directories:
                            directory.rmdir()

    def remove_stale_files(self, step: int) -> None:
        """Remove a killed run's partial files, and the shards of every step but `step`."""
        for file in (self.checkpoint, self.index, self.held_out, self.log, self.curves):
            for partial_file in self.path.glob(f"{file.name}.{'[0-9a-f]' * 8}.partial"):
                partial_file.unlink()
        for directory in self._list_shard_directories():
            if directory != self.get_shard_directory(step):
                shutil.rmtree(directory)

    def append_log(self, record: LogRecord) -> None:
        with self.log.open("a") as file:
            file.write(_format_record(record))
        self.write_tensorboard(**record)

    def write_tensorboard(self, step: int, **values: float | None) -> None:
        """If TensorBoard is installed. It hides any earlier events from the first step that this process writes."""
        if not self._tensorboard and find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self._tensorboard = SummaryWriter(self.path / "tensorboard", purge_step=step)
        if self._tensorboard:
            for name, value in values.items():
                if value is not None:
                    self._tensorboard.add_scalar(name, value, step)
            self._tensorboard.flush()

    def close(self) -> None:
        if self._tensorboard:
            self._tensorboard.close()

    def read_log(self) -> list[LogRecord]:
        """The log's records, without any line that is not valid JSON, as after a crash."""
        records = []
        for line in self.log.read_bytes().splitlines() if self.log.exists() else ():
            with suppress(ValueError):
                records.append(json.loads(line))
        return records

    def truncate_log(self, step: int, **extra_fields: float) -> None:
        """Drop the records after `step`, which a resumed run repeats, and add `extra_fields` to the last one."""
        records = [record for record in self.read_log() if record["step"] <= step]
        if records:
            records[-1] |= extra_fields
        with open_atomic(self.log) as file:
            file.write("".join(map(_format_record, records)).encode())


def _format_record(record: LogRecord) -> str:
    """One line of JSON, with null for non-finite values."""
    return json.dumps({key: None if x is None or not math.isfinite(x) else x for key, x in record.items()}) + "\n"

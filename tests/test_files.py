"""Atomic writes, the disk cache, and the message for a missing extra."""

import random
import sys

import pytest
import torch

from nanonvs.errors import create_import_error
from nanonvs.files import load_cached, open_atomic, save_cached


def test_writers_with_the_same_process_id_do_not_share_a_partial_file(tmp_path):
    with open_atomic(tmp_path / "x") as first, open_atomic(tmp_path / "x") as second:
        first.write(b"first")
        second.write(b"the second")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"first"]


@pytest.mark.parametrize(
    ("extra", "minor", "expected_version"), [("colmap", 15, "3.14"), ("tpu", 14, "3.13"), ("colmap", 14, "")]
)
def test_a_missing_extra_names_the_python_that_it_needs(monkeypatch, extra, minor, expected_version):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, minor, 0))
        message = str(create_import_error("no module", extra))
    assert f'pip install ".[{extra}]"' in message and (f"Python {expected_version}" in message) == bool(
        expected_version
    )


def test_a_corrupt_cache_file_never_loads_as_another_value(tmp_path):
    save_cached(path := tmp_path / "x.pt", value := torch.arange(200.0))
    content = path.read_bytes()
    rng = random.Random(0)
    assert load_cached(path).equal(value)
    for _ in range(100):
        offset = rng.randrange(len(content))
        for corrupt in (content[:offset], content[:offset] + bytes([content[offset] ^ 16]) + content[offset + 1 :]):
            path.write_bytes(corrupt)
            assert (loaded := load_cached(path)) is None or loaded.equal(value)


def test_a_cache_that_cannot_be_written_warns_once(tmp_path, monkeypatch, capsys):
    (cache := tmp_path / "a file").touch()
    monkeypatch.setenv("NANONVS_CACHE", str(cache))
    for name in "ab":
        save_cached(cache / name, 1.0)
        assert load_cached(cache / name) is None
    assert capsys.readouterr().err.count("a file cannot be written") == 1

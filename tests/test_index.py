"""Which scenes a run trains on, holds out and skips."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path, PureWindowsPath

import layouts_on_disk as disk
import pytest
from helpers import edit_json, write_room_directory

import data
from nanonvs.errors import Refusal
from nanonvs.scenes import dataset
from nanonvs.scenes.dataset import read_entries


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("NANONVS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "data"


def build_index(root, *others, exclude=None):
    """The summary, and the names of the scenes to train on and of those held out."""
    file = root.parent / "run/clips.sqlite"
    exclude_file = root.parent / "exclude.txt"
    exclude_file.write_text(exclude or "")
    data.write_index(file, ["scenes"] * (1 + len(others)), [root, *others], exclude=exclude and exclude_file)
    tables = (data.IndexedScenes(file, table) for table in ("train", "held_out"))
    return data.summarize_index(file), *([scene.name.removeprefix(f"{root}/") for scene in table] for table in tables)


def test_a_partial_copy_is_indexed_once_with_a_count_of_what_it_lacks(root, monkeypatch):
    for seed in range(4):
        disk.write_re10k(root, seed)
    shutil.rmtree(root / disk.get_clip_name(1))
    (root / f"{disk.get_clip_name(2)}.txt").write_text(disk.URL + "x\n1 2 3\n")
    (root / "README.txt").write_text("not a clip")
    summary = build_index(root)[0]
    assert summary.startswith("1 clips to train on, 1 held out")
    assert "skipped 1: no photos" in summary and "skipped 1: unreadable" in summary and "line 2" in summary
    with monkeypatch.context() as patch:
        patch.delattr(dataset, "_find_clips")
        assert build_index(root)[0] == summary
    disk.write_re10k(root, 1)
    assert build_index(root)[0].startswith("2 clips")


def test_validation_never_shares_a_location_with_training(root):
    for seed, split in enumerate(["train", "train", "train", "test"]):
        cameras = disk.write_re10k_separate_frames(root, seed, split)
        cameras.write_text(cameras.read_text().replace("video2", "video3"))  # two clips of one house
    summary, train, held_out = build_index(root)
    assert [name[-20:-4] for name in held_out] == [disk.get_clip_name(3)]
    assert [name[-20:-4] for name in train] == [disk.get_clip_name(0), disk.get_clip_name(1)]
    assert "skipped 1: a location that is held out" in summary


@pytest.mark.parametrize("name", ["val", "validation", "Validation", "valid_set"])
def test_test_and_validation_directories_are_never_trained_on(root, name):
    for directory in ("train/a", "train/contest", f"{name}/b", "TEST/c"):
        disk.write_llff(root / directory)
    summary, train, held_out = build_index(root)
    assert train == ["train/a/poses_bounds.npy", "train/contest/poses_bounds.npy"]
    assert held_out == [f"{name}/b/poses_bounds.npy"] and "skipped 1: in a test directory" in summary
    shutil.rmtree(root / "train")
    with pytest.raises(Refusal, match="give that directory itself"):
        build_index(root)
    assert len(build_index(root / "TEST")[1]) == 1


@pytest.mark.parametrize("write", [disk.write_llff, disk.write_colmap, disk.write_blender])
def test_scenes_that_share_a_name_are_all_kept(root, write):
    for directory in ("data/train/garden", "data/test/garden", "more/train/garden", "more/test/garden"):
        write(root.parent / directory)
    assert build_index(root, root.parent / "more", root)[0] == "2 clips to train on, 2 held out"


def test_generated_views_are_not_trained_on(root):
    for directory in ("room", "out/1", "out/1/inputs"):
        write_room_directory(root / directory, side=16)
    edit_json(root / "out/1/transforms.json", lambda c: c.update(nanonvs={"checkpoint": "causnvs.pt"}))
    assert build_index(root)[1:] == (["room/transforms.json"], [])


def test_excluded_names_that_match_nothing_are_reported(root):
    for seed, split in enumerate(["train", "train", "train", "test"]):
        disk.write_re10k_separate_frames(root, seed, split)
    summary, train, _ = build_index(root, exclude=f"train\\{disk.get_clip_name(0).upper()}.txt\nvideo1\ngardne\n")
    assert [name[-20:-4] for name in train] == [disk.get_clip_name(2)]
    assert "skipped 1: named in --exclude, but not found (such as gardne)" in summary
    with pytest.raises(Refusal, match=r"exclude\.txt: none of its names, such as gardne"):
        build_index(root, exclude="gardne")


def test_a_damaged_or_unwritable_cache_costs_only_time(root, monkeypatch):
    disk.write_re10k(root)
    expected = build_index(root)
    (cached,) = (root.parent / "cache/index").iterdir()
    cached.write_bytes(cached.read_bytes().replace(b".txt", b".txx"))
    assert build_index(root) == expected
    monkeypatch.setenv("NANONVS_CACHE", str(cached))  # a file
    assert build_index(root) == expected


def test_a_runs_index_is_written_once_and_format_1_still_opens(root):
    """Neither a later rank nor a resumed run replaces the file that others read."""
    path = disk.write_colmap(root)
    file = root.parent / "clips.sqlite"
    with closing(sqlite3.connect(file, isolation_level=None)) as db:
        for table in ("train", "held_out"):
            db.execute(f"create table {table} (name, format, path, more, video, place, lot, is_test)")
        db.execute("create table skipped (cause, detail)")
        db.execute("insert into train values ('data', 'COLMAP', ?, ?, '', '', '', 0)", (f"{path}/sparse/0", str(path)))
    before = file.stat()
    data.write_index(file, ["scenes"], [root], keep=True)
    assert (file.stat().st_ino, file.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert data.summarize_index(file) == "1 clips to train on, 0 held out"
    assert data.IndexedScenes(file, "train")[0].present == list(range(disk.VIEW_COUNT))
    file.write_bytes(file.read_bytes()[:50])
    with pytest.raises(Refusal, match=r"clips\.sqlite: damaged"):
        data.summarize_index(file)


def test_index_on_a_windows_share_opens(root, monkeypatch):
    """On POSIX the share's path is one file name with backslashes, so SQLite gets the URI that Windows would give."""
    disk.write_nerfstudio(root)
    monkeypatch.chdir(root.parent)
    file = r"\\server\share\run 100%?#\clips.sqlite"
    data.write_index(Path(file), ["scenes"], [root])
    assert data.summarize_index(PureWindowsPath(file)) == "1 clips to train on, 0 held out"


def test_a_clip_deleted_after_indexing_is_a_refusal(root):
    cameras = disk.write_re10k(root)
    file = root.parent / "clips.sqlite"
    data.write_index(file, ["re10k"], [root])
    assert [entry.path for entry in read_entries(file, "train")] == [str(cameras)]
    shutil.rmtree(cameras.with_suffix(""))
    with pytest.raises(Refusal, match="photos were deleted"):
        data.IndexedScenes(file, "train")[0]
    cameras.unlink()
    with pytest.raises(Refusal, match="can no longer be read"):
        data.IndexedScenes(file, "train")[0]

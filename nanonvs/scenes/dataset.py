"""A data set: the clips under some directories, split into those to train on, those held out and those skipped.

A run keeps them in an SQLite index file and reads one at a time, so that a data loader holds no list of them.
"""

import json
import os
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from tqdm import tqdm

from nanonvs.errors import Refusal
from nanonvs.files import compute_digest, get_cache_directory, load_cached, open_atomic, read_text, save_cached
from nanonvs.scenes.layouts import LAYOUTS, SceneEntry, find_media_directories, find_scenes, is_clip_name
from nanonvs.scenes.scene import Scene

INDEX_VERSION = 3  # in the cache key. Raise it when the same files give other scenes
MAX_HELD_OUT_LOCATIONS = 16  # if the data has no validation directory
SPLIT_DIRECTORIES = {"test": "test|testing|eval|evaluation", "val": "val|valid|validation"}  # the first match counts
DOWNLOAD_INSTRUCTIONS = {
    "re10k": "Fetch the copy of https://github.com/dcharatan/pixelsplat, which is hundreds of GB: "
    "`curl -O http://schadenfreude.csail.mit.edu:8000/re10k.zip && unzip re10k.zip -d data`",
    "dl3dv": "Fetch it with the script of https://github.com/DL3DV-10K/Dataset: "
    "`python download.py --odir data/dl3dv --subset 1K --resolution 480P --file_type images+poses`",
    "scenes": "Make scenes from your own photos with COLMAP or nerfstudio's ns-process-data",
}
Tables = dict[str, list[Any]]  # train and held_out have rows of `SceneEntry`; skipped has (cause, detail, name)


class IndexedScenes:
    """The scenes in one table of an index file: "train" or "held_out"."""

    def __init__(self, file: Path, table: str) -> None:
        self.file, self.table = file, table
        self.count = _run_query(file, f"select count(*) from {table}")[0][0]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, i: int) -> Scene:
        (entry,) = read_entries(self.file, self.table, f"rowid = {range(self.count)[i] + 1}")
        try:
            scene = entry.read()
        except OSError as error:
            raise Refusal(f"{entry.path}: it was indexed, but can no longer be read ({error})") from None
        if len(scene.present) < 2:
            raise Refusal(f"{scene.name}: its photos were deleted after indexing; {len(scene.present)} remain")
        return scene


def _run_query(file: Path, query: str) -> list[Any]:
    # Path.as_uri would make the server of a Windows share the URI's authority, which SQLite rejects.
    try:
        with closing(sqlite3.connect(f"file:{quote(os.fsencode(file), safe='')}?immutable=1", uri=True)) as db:
            return db.execute(query).fetchall()
    except sqlite3.Error as error:
        raise Refusal(f"{file}: damaged ({error}); delete it, and the clips are indexed again") from None


def read_entries(file: Path, table: str, condition: str = "true") -> list[SceneEntry]:
    """Rows of a table of an index file. No scene is read."""
    rows = _run_query(file, f"select * from {table} where {condition}")
    return [SceneEntry(*row[: len(SceneEntry._fields)]) for row in rows]  # earlier formats have more columns


def summarize_index(file: Path) -> str:
    counts = (len(IndexedScenes(file, table)) for table in ("train", "held_out"))
    return _format_summary(*counts, skipped=_run_query(file, "select * from skipped"))


def _format_summary(*counts: int, skipped: list[Any], separator: str = "\n") -> str:
    lines = ["{:,} clips to train on, {:,} held out".format(*counts)]
    for cause in sorted({row[0] for row in skipped}):
        details = [row[1] for row in skipped if row[0] == cause]
        lines.append(f"skipped {len(details):,}: {cause} (such as {min(details)})")
    return separator.join(lines)


def read_clip_names(path: Path) -> list[str]:
    """Clip names, one per line. A path or a camera file's name stands for its clip."""
    lines = (line.strip().strip('"').replace("\\", "/") for line in read_text(path).splitlines())
    return sorted({Path(line).name.removesuffix(".txt") for line in lines if line and line[0] != "#"})


def write_index(
    file: Path,
    datasets: Sequence[str],
    roots: Sequence[Path],
    frames_root: Path | None = None,
    exclude: Path | None = None,
    keep: bool = False,
) -> None:
    """Index the clips under `roots` into `file`. With `keep`, an existing file stays: a run resumes on its clips."""
    if keep and file.exists():
        return
    if frames_root and not frames_root.is_dir():
        raise Refusal(f"--frames-root {frames_root}: not a directory")
    roots = [root.resolve() for root in roots]
    excluded_names = read_clip_names(exclude) if exclude else []
    for dataset, root in zip(datasets, roots, strict=True):
        if not root.is_dir() or not any(find_scenes(root, [], set())):
            raise Refusal(
                f"no {dataset} data in {root}; pass its directory as --data-root. Expected {LAYOUTS}.\n"
                f"{DOWNLOAD_INSTRUCTIONS[dataset]}. `python train.py --dataset synthetic` needs no download."
            )
    tables = _load_tables(roots, frames_root and frames_root.resolve())
    if not tables["train"]:
        summary = _format_summary(0, len(tables["held_out"]), skipped=tables["skipped"], separator="; ")
        advice = ". To train on a test or validation directory, give that directory itself" * bool(tables["held_out"])
        raise Refusal(f"no usable clip in {', '.join(map(str, roots))}: {summary}{advice}")
    if excluded_names and _exclude_clips(tables, excluded_names) == excluded_names:
        raise Refusal(f"{exclude}: none of its names, such as {excluded_names[0]}, is a clip's")
    if not tables["train"]:
        raise Refusal("--exclude leaves no clip to train on")
    # In memory, since a network file system may have no locks.
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as db, open_atomic(file) as output:
        for table, rows in tables.items():
            columns = ("cause", "detail", "name") if table == "skipped" else SceneEntry._fields
            db.execute(f"create table {table} ({', '.join(columns)})")
            db.executemany(f"insert into {table} values ({', '.join('?' * len(columns))})", rows)
        output.write(db.serialize())


def _exclude_clips(tables: Tables, names: list[str]) -> list[str]:
    """Skip the clips with these names, in any case, or of these videos. Returns the names that match nothing."""
    keys = {name.casefold() for name in names}
    matched = {name.casefold() for _, _, name in tables["skipped"]}
    for table in ("train", "held_out"):
        rows, tables[table] = tables[table], []
        for entry in map(SceneEntry._make, rows):
            if listed := keys & {entry.name.casefold(), entry.video.casefold()}:
                matched |= listed
                tables["skipped"].append(("listed in --exclude", entry.name, entry.name))
            else:
                tables[table].append(entry)
    unmatched = [name for name in names if name.casefold() not in matched]
    tables["skipped"] += [("named in --exclude, but not found", name, "") for name in unmatched]
    return unmatched


class FoundClip(NamedTuple):
    sort_key: str  # pseudo-random, and the same wherever the data lies
    location: str  # clips of one location must not be in two splits
    split: str
    entry: SceneEntry


def _get_mtime(path: Path | str) -> int:
    return os.stat(path).st_mtime_ns if os.path.exists(path) else 0


def _load_tables(roots: Sequence[Path], frames_root: Path | None) -> Tables:
    """From the cache, unless one of the directories has changed."""
    file = get_cache_directory() / "index" / f"{compute_digest(INDEX_VERSION, roots, frames_root)}.pt"
    tables, mtimes = json.loads(load_cached(file) or "[null, {}]")  # torch's safe loader is slow for long lists
    if not tables or any(_get_mtime(path) != mtime for path, mtime in mtimes.items()):
        skipped: list[Any] = []
        watched: set[Path] = set()
        clips = {clip.entry[:3]: clip for root in roots for clip in _find_clips(root, frames_root, skipped, watched)}
        tables = _assign_splits(list(clips.values()), skipped)
        save_cached(file, json.dumps([tables, {str(path): _get_mtime(path) for path in watched}]))
    return tables


def _find_clips(root: Path, frames_root: Path | None, skipped: list[Any], watched: set[Path]) -> Iterator[FoundClip]:
    """Read every camera file once; photos are only looked for. `watched` collects the paths that decide the result."""
    media = find_media_directories([root, *([frames_root] if frames_root else [])])
    watched.update(media)
    for entry in tqdm(find_scenes(root, media, visited := set[Path]()), f"indexing {root}", delay=2, disable=None):
        path = Path(entry.path)
        try:
            scene = entry.read()
            cause, detail = {0: "no photos", 1: "only one photo"}.get(len(scene.present)), scene.name
        except (Refusal, OSError) as error:
            cause, detail = "unreadable" if os.path.exists(path) else "file missing", str(error)
        if cause:
            skipped.append((cause, detail, entry.name))
            watched.update([path, *path.parent.glob("images*"), Path(entry.argument or root)])
            continue
        # A RealEstate10K clip's name means the same anywhere. Other scenes may share a name by chance.
        is_clip = entry.format == "pixelSplat" or is_clip_name(entry.name)
        location = entry.video or (entry.name if is_clip else os.path.realpath(path))
        identity = entry.path.removeprefix(str(root)) if path.match("transforms*") else entry.name
        split = _infer_split(path.relative_to(root).parts[: None if entry.format == "7-Scenes" else -1])
        yield FoundClip(compute_digest(entry.video or identity), location, split, entry)
    watched |= visited


def _infer_split(directories: Sequence[str]) -> str:
    """By the directories that a scene lies in, such as test/, Validation/ or test_set/."""
    for split, names in SPLIT_DIRECTORIES.items():
        if any(re.fullmatch(f"({names})([-_ ]?(set|split|scenes|data))?s?", name.lower()) for name in directories):
            return split
    return "train"


def _assign_splits(clips: list[FoundClip], skipped: list[Any]) -> Tables:
    """Hold out the val directories, or else the test directories, or else a pseudo-random tenth of the locations."""
    splits = {clip.split for clip in clips}
    if splits == {"train"}:
        locations = list(dict.fromkeys(location for _, location in sorted(clip[:2] for clip in clips)))
        chosen = locations[: min(MAX_HELD_OUT_LOCATIONS, len(locations) - 1, -(-len(locations) // 10))]
        clips = [clip._replace(split="val") if clip.location in chosen else clip for clip in clips]
    held_out_split = "test" if "test" in splits and "val" not in splits else "val"
    unseen = sorted((clip for clip in clips if clip.split != "train"), key=lambda clip: clip.sort_key)
    unseen_keys = {key for clip in unseen for key in (clip.location, clip.entry.name)}
    train = []
    for _, location, split, entry in clips:
        if split not in ("train", held_out_split):
            skipped.append(("in a test directory", entry.path, entry.name))
        elif split == "train" and (location in unseen_keys or (is_clip_name(entry.name) and entry.name in unseen_keys)):
            skipped.append(("a location that is held out", entry.path, entry.name))
        elif split == "train":
            train.append(entry)
    return {"train": train, "held_out": [c.entry for c in unseen if c.split == held_out_split], "skipped": skipped}

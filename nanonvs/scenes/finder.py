"""Resolving the paths in a camera file, after the files were moved, renamed in case or extension, or downscaled.

It uses strings: a data set has millions of names, and pathlib would take most of the time.
"""

import unicodedata
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, product
from pathlib import Path

from nanonvs.scenes.photos import DOWNSCALE_SUFFIXES, IMAGE_SUFFIXES, list_images

MAX_SUFFIX_PARTS = 4  # trailing directories that are tried of a path from another machine
MAX_CLOCK_ERROR = 4000  # microseconds: an eighth of a frame at 30 a second
ResolvedPaths = list[str | None]  # each file's path from the scene's directory, with forward slashes


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class _DirectoryListing:
    """A directory's photos, by any case, encoding of accents, or extension."""

    def __init__(self, directory: Path, suffixes: tuple[str, ...]) -> None:
        names = list_images(directory, suffixes)
        normalized = {_normalize_name(name): name for name in names}
        by_stem = {name.rpartition(".")[0]: file for name, file in normalized.items()}
        self.files = by_stem | normalized | {name: name for name in names}

    def find(self, name: str) -> str | None:
        if name not in self.files:
            name = _normalize_name(name)
        if name not in self.files and name.endswith(IMAGE_SUFFIXES):
            name = name.rpartition(".")[0]
        return self.files.get(name)


def _iterate_path_suffixes(directories: set[str], is_depth: bool) -> Iterator[dict[str, str]]:
    """Candidates for each directory, if it was written on another machine: ever shorter suffixes of its path."""
    parts = {path: [part for part in path.split("/") if part not in ("", ".", "..")] for path in directories}
    for length in range(MAX_SUFFIX_PARTS, 0, -1):
        yield {directory: "/".join(parts[directory][-length:]) or "." for directory in directories}
    for fallback in () if is_depth else ("images", "."):  # for a depth map, these would give its photo
        yield dict.fromkeys(directories, fallback)


def _get_downscaled_directory(directory: str, suffix: str, level: int) -> str:
    """With level 1, a/b is a/b_4. With level 2 it is a_4/b."""
    parts = directory.split("/")
    parts[-min(level, len(parts))] += suffix
    return "/".join(parts)


def find_files(root: Path, names: Sequence[str | None], is_depth: bool = False) -> ResolvedPaths:
    """The files under `root`, or under the smaller copy of their directory that has most of them."""
    paths = {name: name.replace("\\", "/").rpartition("/") for name in names if name}
    suffixes = (*IMAGE_SUFFIXES, ".npy") if is_depth else IMAGE_SUFFIXES
    list_directory = cache(lambda directory: _DirectoryListing(root / directory, suffixes))
    best: dict[str, str] = {}
    directories = {directory + slash for directory, slash, _ in paths.values()}
    as_written = {directory: Path(directory).as_posix() for directory in directories}
    for tails in chain([as_written], _iterate_path_suffixes(directories, is_depth)):
        for suffix, level in [("", 1), *product(DOWNSCALE_SUFFIXES[1:], range(1, MAX_SUFFIX_PARTS))]:
            candidates = {path: _get_downscaled_directory(tail, suffix, level) for path, tail in tails.items()}
            if len(best) == len(paths) or not any(list_directory(candidate).files for candidate in candidates.values()):
                continue
            found = {}
            written = set()
            for name, (directory, slash, file) in paths.items():
                if match := list_directory(candidate := candidates[directory + slash]).find(file):
                    found[name] = f"{candidate}/{match}".removeprefix("./")
                    written.add((as_written[directory + slash], match))
            # With too short a suffix, left/0.jpg and right/0.jpg would be one file.
            if len(found) > len(best) and len(set(found.values())) == len(written):
                best = found
        if best:
            break
    return [best.get(name or "") for name in names]


def find_files_by_timestamp(directory: Path, times: Sequence[int]) -> ResolvedPaths:
    """Frames that are named after their times in microseconds, which tools round in different ways."""
    files = {int(stem): name for name in list_images(directory) if (stem := name.rpartition(".")[0]).isdecimal()}
    found = {time: files[time] for time in times if time in files}
    sorted_times = sorted(times)
    candidates = []
    for time in files.keys() - found.keys():
        i = bisect_left(sorted_times, time)
        neighbours = sorted_times[max(i - 1, 0) : i + 1]
        candidates.append(min((abs(other - time), other, files[time]) for other in neighbours))
    for error, nearest_time, name in sorted(candidates):
        if error <= MAX_CLOCK_ERROR:
            found.setdefault(nearest_time, name)
    return [found.get(time) for time in times]

"""An evaluation's table, JSON file and contact sheet. Only an earlier report is ever overwritten."""

import itertools
import os
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from nanonvs.animation import create_png_signature, has_signature
from nanonvs.cli import format_count
from nanonvs.errors import Refusal
from nanonvs.evaluation.evaluate import MISSING_SCENE_REASON, TRAINING_CLIP_REASON, SheetRow
from nanonvs.files import open_atomic, read_json, write_json
from nanonvs.results import check_can_write
from nanonvs.scenes.scene import to_image

METRIC_FORMATS = {"psnr": ".2f", "ssim": ".3f", "lpips": ".3f", "tsed": ".3f", "dmd": ".2f"}
CHARACTER_WIDTH, LINE_HEIGHT = 6, 14  # of Pillow's default font, in pixels


def check_output_path(path: Path) -> None:
    if path.suffix != ".json":
        raise Refusal(f"--out {path}: expected a .json file")
    check_can_write(path)
    if os.path.lexists(path) and not _is_report(path):
        raise Refusal(f"{path}: it is not a report of this command, and will not be replaced; choose another --out")


def _is_report(path: Path) -> bool:
    with suppress(Refusal, OSError):
        return isinstance(content := read_json(path), dict) and {"mean", "baselines", "settings"} <= set(content)
    return False


def draw_contact_sheet(rows: list[SheetRow]) -> Image.Image:
    _, height, width = rows[0][0][1].shape
    labels = [textwrap.wrap(label, width // CHARACTER_WIDTH) for label, _ in rows[0]]
    header_height = LINE_HEIGHT * max(map(len, labels))
    sheet = Image.new("RGB", (width * len(labels), header_height + height * len(rows)), "white")
    for column, lines in enumerate(labels):
        ImageDraw.Draw(sheet).text((column * width + 1, 0), "\n".join(lines), "black")
        for row_index, row in enumerate(rows):
            sheet.paste(to_image(row[column][1]), (column * width, header_height + row_index * height))
    return sheet


def save_report(report: dict[str, Any], rows: list[SheetRow], path: Path) -> None:
    """The contact sheet goes beside the report, under the first name that is unused or holds an earlier sheet."""
    check_output_path(path)
    if rows:
        names = (path.with_name(f"{path.stem}{f'-{n}' * (n > 1)}.png") for n in itertools.count(1))
        sheet_path = next(name for name in names if not os.path.lexists(name) or has_signature(name))
        with open_atomic(sheet_path) as file:
            draw_contact_sheet(rows).save(file, "png", pnginfo=create_png_signature())
        report["sheet"] = sheet_path.name
    write_json(path, report)


def format_summary(report: dict[str, Any]) -> str:
    settings, names = report["settings"], list(report["mean"])
    lines = ["| | " + " | ".join(name.upper() for name in names) + " |", "| --- " * (len(names) + 1) + "|"]
    run_means = [(name, run["mean"]) for name, run in report["runs"].items()]
    for method, scores in [*run_means, *report["baselines"].items()]:
        cells = ["-" if value is None else format(value, METRIC_FORMATS[name]) for name, value in scores.items()]
        lines.append(f"| {method} | " + " | ".join(cells) + " |")
    width, height = settings["score_size"]
    lines.append(f"{format_count(len(report['scenes']), 'scene')} at {width}x{height}; protocol: {report['protocol']}")
    if {"tsed", "dmd"} & set(names):
        lines.append(f"matchers: {settings['sparse_matcher']} for TSED, {settings['dense_matcher']} for DMD")
    skipped = report["skipped"]
    for reason in (MISSING_SCENE_REASON, TRAINING_CLIP_REASON):
        if clips := [name for name in skipped if skipped[name] == reason]:
            lines.append(f"skipped {format_count(len(clips), 'clip')}, such as {clips[0]}: {reason}")
    if errors := [error for error in skipped.values() if error not in (MISSING_SCENE_REASON, TRAINING_CLIP_REASON)]:
        lines.append(f"skipped {len(errors)}, such as {errors[0]}")
    lines += [f"no {name}: {reason}" for name, reason in report["unavailable"].items()]
    if "sheet" in report:
        lines.append(f"contact sheet: {report['sheet']}, beside the report")
    return "\n".join(lines)

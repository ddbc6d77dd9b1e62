"""A run's reports: the contact sheet, the curves, and the printed lines."""

import math
import os
import shlex
from argparse import Namespace
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from nanonvs.files import open_atomic
from nanonvs.scenes.scene import to_image
from nanonvs.training.run_directory import LogRecord, RunDirectory
from nanonvs.training.validation import ValidationCase

LOSS_SERIES = {"loss": ("training", "#a9bfd6"), "val_loss": ("validation", "#1f5fa8")}
PSNR_SERIES = {"copy_psnr": ("copying the nearest input", "#999999"), "val_psnr": ("the model", "#d1495b")}
PANEL_SIZE = 520, 340  # pixels
PAIR_GAP, ROW_GAP, HEADER_HEIGHT = 8, 2, 18  # of the contact sheet, in pixels


def draw_contact_sheet(cases: list[ValidationCase]) -> Image.Image:
    """One row per case: its input images, then each ground-truth view beside the predicted one."""
    h, w = cases[0].ground_truth.shape[2:]
    inputs_width = w * max(len(case.inputs) for case in cases)
    pair_width = PAIR_GAP + 2 * w
    width = inputs_width + pair_width * max(len(case.ground_truth) for case in cases)
    sheet = Image.new("RGB", (width, HEADER_HEIGHT + len(cases) * (h + ROW_GAP)), "white")
    draw = ImageDraw.Draw(sheet)
    for row, case in enumerate(cases):
        tiles = [(i * w, "input", image) for i, image in enumerate(case.inputs)]
        for i, (expected, predicted) in enumerate(zip(case.ground_truth, case.predicted, strict=True)):
            x = inputs_width + i * pair_width + PAIR_GAP
            tiles += [(x, "true", expected), (x + w, "model", predicted)]
        for x, label, tile in tiles:
            sheet.paste(to_image(tile), (x, HEADER_HEIGHT + row * (h + ROW_GAP)))
            draw.text((x + 1, 3), label, "black")
    return sheet


def _draw_panel(
    records: list[LogRecord], title: str, series: dict[str, tuple[str, str]], logarithmic: bool
) -> Image.Image:
    """Drawn at twice the size and downsampled, for antialiasing."""
    image = Image.new("RGB", (2 * PANEL_SIZE[0], 2 * PANEL_SIZE[1]), "white")
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(24)
    left, top, right, bottom = 110, 70, image.width - 50, image.height - 80
    scale = math.log if logarithmic else float
    curves = {key: [(x["step"], scale(x[key])) for x in records if (x.get(key) or 0) > 0] for key in series}
    values = [value for curve in curves.values() for _, value in curve] or [0.0]
    margin = 0.05 * (max(values) - min(values)) + 0.01
    low, high = min(values) - margin, max(values) + margin
    last_step = max(records[-1]["step"], 1)

    def to_pixel(step: float, value: float) -> tuple[float, float]:
        return left + (right - left) * step / last_step, bottom - (bottom - top) * (value - low) / (high - low)

    for i in range(5):
        step = round(last_step * i / 4)
        value = low + (high - low) * i / 4
        x, y = to_pixel(step, value)
        draw.line([(left, y), (right, y)], "#e4e4e4", 2)
        draw.text((left - 12, y), f"{math.exp(value):.3g}" if logarithmic else f"{value:.2f}", "black", font, "rm")
        draw.text((x, bottom + 12), f"{step:,}", "black", font, "mt")
    draw.text(((left + right) / 2, bottom + 44), "step", "black", font, "mt")
    draw.text((left, 20), title, "black", font)
    x = right
    for key, (label, colour) in series.items():
        if points := [to_pixel(*pair) for pair in curves[key]]:
            draw.line(points, colour, 4)
            for centre in points if len(points) < 50 else ():
                draw.circle(centre, 6, colour)
            draw.text((x, 20), label, colour, font, "ra")
            x -= draw.textlength(label, font) + 30
    return image.reduce(2)


def draw_curves(records: list[LogRecord]) -> Image.Image:
    panels = [_draw_panel(records, "Loss", LOSS_SERIES, logarithmic=True)]
    if any(record.get("val_psnr") for record in records):
        panels.append(_draw_panel(records, "Validation PSNR, dB", PSNR_SERIES, logarithmic=False))
    image = Image.new("RGB", (len(panels) * PANEL_SIZE[0], PANEL_SIZE[1]))
    for i, panel in enumerate(panels):
        image.paste(panel, (i * PANEL_SIZE[0], 0))
    return image


def record_validation(run: RunDirectory, step: int, scores: dict[str, float], cases: list[ValidationCase]) -> None:
    """Add `scores` to the log's last record, and write the contact sheet and the curves."""
    run.truncate_log(step, **scores)
    run.write_tensorboard(step, **scores)
    images = {run.samples / f"{step:07d}.png": draw_contact_sheet(cases)} if cases else {}
    for path, image in (images | {run.curves: draw_curves(run.read_log())}).items():
        with open_atomic(path) as file:
            image.save(file, "png")


def format_scores(step: int, scores: dict[str, float], records: list[LogRecord]) -> str:
    text = f"step {step}: validation loss {scores['val_loss']:.4g}"
    if "val_psnr" in scores:
        text += f", PSNR {scores['val_psnr']:.2f} dB"
        first = next((record for record in records if record.get("val_psnr")), None)
        if first and first["step"] < step:
            text += f" ({scores['val_psnr'] - first['val_psnr']:+.2f} since step {first['step']})"
    return text + (f"; copying the nearest input scores {scores['copy_psnr']:.2f}" if "copy_psnr" in scores else "")


def format_next_command(args: Namespace, checkpoint: Path, script: Path, is_installed: bool) -> str:
    """The command that uses a run's weights. `script` is train.py."""
    name, *flags = {
        "causnvs": ["sample", "--checkpoint"],
        "metaview": ["sample", "--model", "metaview", "--checkpoint"],
        "vae": ["train", "--preset", args.preset, "--vae"],
        "depth": ["train", "--preset", args.preset, "--model", "metaview", "--init"],
        "backbone": ["train", "--preset", args.preset, "--model", "metaview", "--init"],
    }[args.model]
    program = [f"nanonvs-{name}"] if is_installed else ["python", os.path.relpath(script.with_name(f"{name}.py"))]
    return shlex.join([*program, *flags, str(checkpoint)])

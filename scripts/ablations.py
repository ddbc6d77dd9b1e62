"""Test the papers' claims at small scale. Each study prints a table, and most write a figure (docs/ablations.md).

    python -m scripts.ablations layers | turn | window | drift
    python -m scripts.ablations causal --checkpoints CAUSAL.pt NON_CAUSAL.pt

They use the bundled weights and held-out procedural rooms, unless an option names others.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

import metrics
import nanonvs
from camera import Camera, axis_angle_to_matrix, build_pose
from diffusion import TIMESTEPS
from nanonvs import checkpoint
from nanonvs.cli import Parser, parse_positive_int
from nanonvs.device import configure_allocator
from nanonvs.errors import Refusal, handle_command_errors, import_optional
from nanonvs.evaluation.evaluate import load_ground_truth
from nanonvs.scenes.layouts import list_scenes
from nanonvs.scenes.scene import Scene, to_image, to_tensor
from nanonvs.scenes.splits import read_split
from nanonvs.synthetic.rooms import FIRST_HELD_OUT_SEED, write_room
from nanonvs.synthetic.walks import Walk

Curves = dict[str, dict[Any, float]]  # label -> x -> y
PAPER_WEIGHTS = checkpoint.get_bundled_path("causnvs", "cape")
SWEEP_WEIGHTS = checkpoint.get_bundled_path("causnvs")
SIDE = 128
FIRST_SEED = FIRST_HELD_OUT_SEED + 100  # validation uses the seeds below it


def create_rooms(args: argparse.Namespace, view_count: int) -> list[Walk]:
    return [Walk(FIRST_SEED + i, view_count) for i in range(args.rooms)]


def get_scenes_directory(args: argparse.Namespace, view_count: int) -> Path:
    """--scenes, or else rooms that are written on first use."""
    directory = args.scenes or args.runs / f"walks-{args.rooms}x{view_count}"
    if not args.scenes and not directory.exists():
        partial_directory = directory.with_suffix(".partial")
        for room in create_rooms(args, view_count):
            write_room(room, partial_directory / f"room-{room.seed}", SIDE)
        partial_directory.rename(directory)
    return directory


def plot_curves(args: argparse.Namespace, x_label: str, curves: Curves, is_logarithmic: bool = False) -> None:
    figure, axes = import_optional("matplotlib.pyplot", "plots").subplots(figsize=(3.6, 3))
    for label, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), marker="o" if len(curve) < 10 else None, label=label)
    axes.set(title="PSNR", xlabel=x_label)
    if is_logarithmic:
        axes.set_xscale("log", base=2)
    axes.legend(fontsize=8)
    figure.savefig(args.figure, bbox_inches="tight", dpi=80)


def print_table(header: list[Any], rows: list[list[Any]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(f"{x:.2f}" if isinstance(x, float) else str(x) for x in row) + " |")


def measure_psnr(*flags: object) -> float:
    """The mean PSNR that metrics.py reports for these flags."""
    args = metrics.parse_args([*map(str, flags), "--metrics", "psnr", "--no-baselines", "--trust-poses"])
    return metrics.run_evaluation(args)["mean"]["psnr"]


def format_difference(scores: Tensor, reference: Tensor) -> str:
    """The mean of per-scene scores, and its difference from the reference's with the standard error."""
    difference = scores - reference
    return f"{scores.mean():.2f} ({difference.mean():+.2f} ± {difference.std() / len(scores) ** 0.5:.2f})"


def generate_views(model: Any, scene: Scene, inputs: list[int], cameras: list[Camera], seed: int = 0) -> Tensor:
    model.reset(depth_hint=scene.depth_hint, seed=seed)
    views = load_ground_truth(scene, inputs, model.size)  # resized as metrics.py does
    for frame, image in zip(inputs, views.images, strict=True):
        model.observe(to_image(image), scene.camera(frame).cropped(model.size), scene.depth(frame))
    return torch.stack([to_tensor(model.generate(camera)) for camera in cameras])


def compute_scene_psnrs(model: Any, scenes: list[Scene]) -> Tensor:
    scores = []
    for scene in scenes:
        inputs, targets = read_split(scene, "2")
        predicted = generate_views(model, scene, inputs, [scene.camera(i) for i in targets])
        scores.append(metrics.psnr(predicted, load_ground_truth(scene, targets, model.size).images).mean())
    return torch.stack(scores)


def study_layers(args: argparse.Namespace) -> None:
    """How much the paper's UNet depends on frame attention and on the cameras. Scenes need equal frame counts."""
    scenes = [entry.read() for entry in list_scenes(get_scenes_directory(args, 9), None)]
    swapped = [replace(a, c2w=b.c2w, K=b.K) for a, b in zip(scenes, scenes[1:] + scenes[:1], strict=True)]
    stream = nanonvs.load(PAPER_WEIGHTS, size=SIDE)
    reference = compute_scene_psnrs(stream, scenes)
    with_wrong_cameras = compute_scene_psnrs(stream, swapped)
    for layer, _ in stream.rollout.unet.frame_layers:
        layer.out.weight.data.zero_()
    without_attention = compute_scene_psnrs(stream, scenes)
    differences = [format_difference(scores, reference) for scores in (without_attention, with_wrong_cameras)]
    print_table(
        ["PSNR", "Frame attention zeroed", "Another scene's cameras"], [[float(reference.mean()), *differences]]
    )


def study_turn(args: argparse.Namespace) -> None:
    """Turn 70 degrees from two inputs, back, and away again (CausNVS's Fig. 5). The sheet has a row for each room:

    an input, the turn at 35 and 70 degrees, the second visit, that with only inputs cached, and two other seeds.
    """
    outward = [17.5, 35, 52.5, 70]
    yaw = torch.tensor([[0, angle, 0] for angle in [*outward, *outward[-2::-1], 0, *outward]]).double().deg2rad()
    stream = nanonvs.load(PAPER_WEIGHTS, size=SIDE, steps=args.steps)
    memoryless = nanonvs.load(PAPER_WEIGHTS, size=SIDE, steps=args.steps, context_level=TIMESTEPS)
    sheet, scores = [], []
    for room in create_rooms(args, 9):
        scene = room.to_scene(SIDE)
        start = scene.camera(4)
        cameras = [
            Camera(start.c2w @ pose, start.K, start.size) for pose in build_pose(axis_angle_to_matrix(yaw), 0 * yaw)
        ]
        views = generate_views(stream, scene, [3, 5], cameras)
        uncached = generate_views(memoryless, scene, [3, 5], cameras[3:4] * 2)  # other views would not affect these
        reseeded = torch.stack([generate_views(stream, scene, [3, 5], cameras[:4], seed)[-1] for seed in (1, 2)])
        first_visits = torch.stack([views[3], uncached[0], views[3]])
        scores.append(metrics.psnr(first_visits, torch.stack([views[-1], uncached[1], reseeded[0]])))
        sheet.append(torch.cat([scene.views([3], (SIDE, SIDE)).images, views[[1, 3, -1]], uncached[1:], reseeded]))
    header = ["Second visit against the first", "The same with only inputs cached", "One seed against another"]
    print_table(header, [torch.stack(scores).mean(0).tolist()])
    to_image(rearrange(sheet, "room n c h w -> c (room h) (n w)")).save(args.figure)


def study_window(args: argparse.Namespace) -> None:
    """CausNVS's Fig. 6c, with 4 inputs."""
    flags = "--scenes", get_scenes_directory(args, 9), "--split", 4, "--size", SIDE
    sizes = 1, 2, 3, 4, 8
    curves: Curves = {
        name: {size: measure_psnr(*flags, "--checkpoint", weights, "--window", size) for size in sizes}
        for name, weights in (("CausNVS", PAPER_WEIGHTS), ("Our sweep", SWEEP_WEIGHTS))
    }
    print_table(["PSNR", *(f"Window {n}" for n in sizes)], [[name, *curve.values()] for name, curve in curves.items()])
    plot_curves(args, "window", curves, is_logarithmic=True)


def study_drift(args: argparse.Namespace) -> None:
    """Eight views between two inputs and the same eight in reverse, for several levels of noise augmentation."""
    frames = [*range(1, 9), *range(8, 0, -1)]
    scenes = [room.to_scene(SIDE) for room in create_rooms(args, 10)]
    ground_truth = [scene.views(frames[:8], (SIDE, SIDE)).images for scene in scenes]
    rows, curves = [], {}
    for level in (0, 15, 100, TIMESTEPS):
        stream = nanonvs.load(PAPER_WEIGHTS, context_level=level, size=SIDE)
        view_scores, return_scores = [], []
        for scene, expected in zip(scenes, ground_truth, strict=True):
            views = generate_views(stream, scene, [0, 9], [scene.camera(i) for i in frames])
            view_scores.append(metrics.psnr(views, torch.cat([expected, expected.flip(0)])))
            return_scores.append(metrics.psnr(views[:8], views[8:].flip(0)))
        by_view = torch.stack(view_scores).mean(0)
        rows.append([level, *(float(t.mean()) for t in (by_view[:8], by_view[8:], torch.stack(return_scores)))])
        curves[f"context level {level}"] = dict(enumerate(by_view.tolist(), 1))
    print_table(["Context level", "PSNR outward", "PSNR on return", "Return against outward"], rows)
    plot_curves(args, "view", curves)


def study_causal(args: argparse.Namespace) -> None:
    """CausNVS's Table 2: networks trained with and without the causal mask, on 2 inputs among F frames."""
    if not args.checkpoints:
        raise Refusal("the causal study needs --checkpoints: one from train.py, and one from train.py --no-causal")
    frame_counts = 4, 6, 12
    flags = "--scenes", get_scenes_directory(args, max(frame_counts)), "--steps", args.steps, "--window", 5
    arms = zip(("causal", "non-causal"), args.checkpoints, strict=True)
    curves: Curves = {
        f"{arm}, {mode}": {
            count: measure_psnr(*flags, "--checkpoint", weights, "--together", together, "--views", 2, count)
            for count in frame_counts
        }
        for (arm, weights), (mode, together) in product(arms, [("streamed", 1), ("parallel", max(frame_counts))])
    }
    rows = [[label, *curve.values()] for label, curve in curves.items()]
    print_table(["PSNR", *(f"F = {count}" for count in frame_counts)], rows)


STUDIES: dict[str, Callable[[argparse.Namespace], None]] = {
    "layers": study_layers,
    "turn": study_turn,
    "window": study_window,
    "drift": study_drift,
    "causal": study_causal,
}


@handle_command_errors
def main(argv: list[str] | None) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("study", choices=list(STUDIES))
    add("--scenes", type=Path, help="for layers, window and causal: scenes in place of rooms")
    add("--rooms", type=parse_positive_int, default=4)
    add("--steps", type=parse_positive_int, default=6, help="DDIM steps, for turn and causal")
    add("--checkpoints", type=Path, nargs=2, help="for causal: trained with and without the causal mask")
    add("--runs", type=Path, default=Path("runs/ablations"), help="the directory for rendered rooms")
    add("--out", type=Path, default=Path("out/ablations"), help="the directory for the figure")
    args = parser.parse_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    args.figure = args.out / f"{args.study}.png"
    configure_allocator()
    STUDIES[args.study](args)


if __name__ == "__main__":
    main()

"""Five metrics as plain functions, and the command that scores checkpoints with them.

    python metrics.py --scenes DIR --split 2 [--model M] [--checkpoint FILE ...] [--out FILE.json]

Images are uint8 [N, 3, H, W], or [3, H, W] where a metric takes one at a time.
"""

import argparse
import math
import os
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from camera import Size, compute_relative_pose, to_pixel_intrinsics
from nanonvs import cli
from nanonvs.device import configure_allocator, pick_device
from nanonvs.errors import Refusal, handle_command_errors
from nanonvs.evaluation import report
from nanonvs.evaluation.baselines import find_nearest_input
from nanonvs.evaluation.evaluate import DEFAULT_SCORE_SIZE, Evaluation, Scorer, compute_mean
from nanonvs.evaluation.matchers import opencv_dis, opencv_sift
from nanonvs.evaluation.protocols import OVERLAP_RANGES, SCORINGS
from nanonvs.evaluation.runs import load_runs
from nanonvs.inference import describe_model
from nanonvs.pretrained import vgg
from nanonvs.scenes.dataset import read_entries
from nanonvs.scenes.layouts import SceneEntry, list_scenes
from nanonvs.scenes.posecheck import check_scene_sample
from nanonvs.scenes.scene import MAX_FRAMES, Views, to_image
from nanonvs.training.run_directory import RunDirectory

Matcher = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
MATCH_HEIGHT = 256  # TSED's threshold is in pixels of an image this high, so matching runs at that size
MIN_MATCH_COUNT, MAX_MEDIAN_DISTANCE = 10, 2  # TSED's thresholds
MIN_GENERATED_COVISIBILITY, MIN_SOURCE_COVISIBILITY = 0.2, 0.3  # DMD's
TYPICAL_TARGET_COUNT = 8  # per scene, to decide whether compiling pays


def psnr(a: Tensor, b: Tensor) -> Tensor:
    """[N], in dB. Equal images score 100, not infinity, so that means stay finite."""
    return -10 * ((a.double() - b.double()) / 255).square().mean((1, 2, 3)).clamp(min=1e-10).log10()


def ssim(a: Tensor, b: Tensor, gaussian: bool = False) -> Tensor:
    """[N], as scikit-image: sample variances, no border, and a uniform 7x7 or a Gaussian 11x11 window (σ = 1.5)."""
    window = (-((torch.arange(-5, 6).double() / 1.5) ** 2) / 2).exp() if gaussian else torch.ones(7).double()
    window = (window / window.sum()).to(a.device)
    width = len(window)
    a, b = a.double() / 255, b.double() / 255
    mean_a, mean_b, aa, bb, ab = (
        (t.unfold(2, width, 1) @ window).unfold(3, width, 1) @ window for t in (a, b, a * a, b * b, a * b)
    )
    correction = width**2 / (width**2 - 1)
    variances = correction * (aa - mean_a**2 + bb - mean_b**2)
    covariance = correction * (ab - mean_a * mean_b)
    luminance = (2 * mean_a * mean_b + 0.01**2) / (mean_a**2 + mean_b**2 + 0.01**2)
    return (luminance * (2 * covariance + 0.03**2) / (variances + 0.03**2)).mean((1, 2, 3))


def lpips(a: Tensor, b: Tensor) -> Tensor:
    """[N]: LPIPS-VGG (Zhang et al., 2018), the weighted distance between unit-length VGG-16 features."""
    weights = vgg.load_lpips_weights(a.device)
    total = torch.zeros(len(a), device=a.device)
    for stage, x in enumerate(vgg.extract_features(torch.cat([a, b]) / 127.5 - 1, weights)):
        features_a, features_b = (x / (x.square().sum(1, keepdim=True).sqrt() + 1e-10)).chunk(2)
        total += ((features_a - features_b).square() * weights[f"lin{stage}.model.1.weight"]).sum(1).mean((1, 2))
    return total


def compute_epipolar_distance(xy_a: Tensor, xy_b: Tensor, c2w: Tensor, K: Tensor) -> Tensor:
    """SED [M]: each match's mean distance to its two epipolar lines. c2w [2, 4, 4]; K [2, 3, 3] and xy in pixels."""
    pose = compute_relative_pose(c2w[1], c2w[0])
    essential = torch.linalg.cross(pose[:3, 3:].expand(3, 3), pose[:3, :3], dim=0)  # [t]x R
    fundamental = K[1].inverse().T @ essential @ K[0].inverse()
    a, b = (F.pad(xy.double(), (0, 1), value=1) for xy in (xy_a, xy_b))
    line_in_b, line_in_a = a @ fundamental.T, b @ fundamental
    return (line_in_b * b).sum(1).abs() * (1 / line_in_b[:, :2].norm(dim=1) + 1 / line_in_a[:, :2].norm(dim=1)) / 2


def is_consistent(distances: Tensor) -> bool:
    """From a pair's SEDs [M]. Cameras with a zero baseline have no epipolar lines, and fail."""
    return len(distances) >= MIN_MATCH_COUNT and bool(distances.quantile(0.5) < MAX_MEDIAN_DISTANCE)


def tsed(images: Sequence[Tensor] | Tensor, c2w: Tensor, K: Tensor, matcher: Matcher = opencv_sift) -> float:
    """The fraction of consecutive pairs that are consistent (Yu et al., 2023), or NaN for one image. K is in pixels."""
    pairs = range(len(images) - 1)
    distances = (
        compute_epipolar_distance(*matcher(images[i], images[i + 1]), c2w[i : i + 2], K[i : i + 2]) for i in pairs
    )
    return sum(map(is_consistent, distances)) / len(pairs) if pairs else math.nan


def compute_dmd_from_flow(flow: Tensor, covisible_in_generated: Tensor, covisible_in_source: Tensor) -> float:
    """MetaView's dense matching distance, 0 to 100, or NaN if the source shows nothing of the truth.

    All maps are on the ground truth: the flow to the generated image [2, H, W] in pixels, and covisibilities [H, W].
    """
    _, h, w = flow.shape
    distance = torch.hypot(flow[0] / w, flow[1] / h)
    cost = torch.where(covisible_in_generated > MIN_GENERATED_COVISIBILITY, distance, math.sqrt(2))
    return float(100 * cost[covisible_in_source > MIN_SOURCE_COVISIBILITY].mean() / math.sqrt(2))


def dmd(generated: Tensor, truth: Tensor, source: Tensor, matcher: Matcher = opencv_dis) -> float:
    """The mean displacement from the ground truth to the generated image, over the pixels that the source shows."""
    return compute_dmd_from_flow(*matcher(truth, generated), matcher(truth, source)[1])


def _score_per_image(metric: Callable, device: torch.device, images: Tensor, _: Views, truth: Views) -> float | None:
    pairs = zip(images.to(device), truth.images.to(device), strict=True)
    return compute_mean([float(metric(a[None], b[None])) for a, b in pairs])


def _resize_for_matching(*images: Tensor) -> tuple[list[Tensor], Size]:
    _, height, width = images[0].shape
    size = round(MATCH_HEIGHT * width / height), MATCH_HEIGHT
    return [SCORINGS["box"].resize_centre(to_image(image), size) for image in images], size


def _compute_rollout_tsed(matcher: Matcher, images: Tensor, _: Views, truth: Views) -> float:
    """Pairs generated views only, as CausNVS's Table 2 does: it has no TSED for one view."""
    resized, size = _resize_for_matching(*images)
    return tsed(resized, truth.c2w, to_pixel_intrinsics(truth.K, size), matcher)


def _compute_rollout_dmd(matcher: Matcher, images: Tensor, inputs: Views, truth: Views) -> float | None:
    sources = (inputs.images[find_nearest_input(inputs, c2w)] for c2w in truth.c2w)
    triples = (_resize_for_matching(*triple)[0] for triple in zip(images, truth.images, sources, strict=True))
    return compute_mean([dmd(generated, real, source, matcher) for generated, real, source in triples])


def _resolve_matcher(name: str) -> Matcher:
    try:
        matcher = pkgutil.resolve_name(name)
    except (AttributeError, ImportError, ValueError) as error:
        raise Refusal(f"{name}: no such matcher ({error})") from None
    if not callable(matcher):
        raise Refusal(f"{name}: expected a matcher as MODULE:FUNCTION")
    return matcher


def create_scorers(args: argparse.Namespace) -> tuple[dict[str, Scorer], dict[str, str]]:
    """The requested metrics that run on a blank pair of images, and the error of each that lacks a package."""
    cpu, device = torch.device("cpu"), pick_device(args.device)
    scorers: dict[str, Scorer] = {
        "psnr": partial(_score_per_image, psnr, cpu),
        "ssim": partial(_score_per_image, partial(ssim, gaussian=SCORINGS[args.scoring].gaussian_ssim), cpu),
        "lpips": partial(_score_per_image, lpips, device if device.type == "cuda" else cpu),
        "tsed": partial(_compute_rollout_tsed, _resolve_matcher(args.sparse_matcher)),
        "dmd": partial(_compute_rollout_dmd, _resolve_matcher(args.dense_matcher)),
    }
    blank = Views(torch.zeros(2, 3, 32, 32).byte(), *(torch.eye(n).double().repeat(2, 1, 1) for n in (4, 3)))
    unavailable = {}
    for name in args.metrics:
        try:
            scorers[name](blank.images, blank, blank)
        except (ImportError, Refusal) as error:  # Refusal: the hub is unreachable
            unavailable[name] = str(error)
    return {name: scorers[name] for name in args.metrics if name not in unavailable}, unavailable


def read_training_clips(checkpoints: list[str], log: Callable[[str], object]) -> dict[str, list[SceneEntry]]:
    """The clips that the checkpoints' runs trained on, by name."""
    clips = defaultdict(list)
    for checkpoint in checkpoints:
        if not os.path.isfile(index := RunDirectory(Path(checkpoint).parent).index):
            log(f"{checkpoint}: no {index.name} beside it, so no scene is skipped as its training clip")
            continue
        for entry in read_entries(index, "train"):
            clips[entry.name].append(entry)
    return clips


def run_evaluation(args: argparse.Namespace, log: Callable[[str], object] = lambda line: None) -> dict[str, Any]:
    """The command's report."""
    entries = list_scenes(args.scenes, args.frames_root)
    if args.frames_root and all(entry.format != "RealEstate10K" for entry in entries):
        raise Refusal(f"--frames-root has no effect: {args.scenes} has no RealEstate10K camera file")
    runs = load_runs(args, view_count=TYPICAL_TARGET_COUNT * len(entries))
    for run in runs.values():
        if run.model:
            log(describe_model(run.model, run.args))
    for warning in [] if args.trust_poses else check_scene_sample(len(entries), lambda i: entries[i].read()):
        log(warning)
    training_clips = read_training_clips([] if args.include_training_clips else args.checkpoint or [], log)
    scorers, unavailable = create_scorers(args)
    result, sheet = Evaluation(args, runs, scorers).evaluate_scenes(entries, training_clips)
    result["unavailable"] = unavailable
    if args.out:
        report.save_report(result, sheet, args.out)
    return result


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = cli.Parser("Score checkpoints, or another method's saved frames, on a directory of scenes.")
    add, add_protocol = parser.add_argument, parser.add_mutually_exclusive_group(required=True).add_argument
    parse_count = cli.create_int_parser(1, MAX_FRAMES)
    switch: dict[str, Any] = {"action": argparse.BooleanOptionalAction, "default": True}
    add("--scenes", type=Path, required=True, help="a scene, or a directory of them, in any format of docs/data.md")
    add("--frames-root", type=Path, help="where RealEstate10K's frames or videos are, if elsewhere")
    add_protocol("--split", help="SEVA's: each scene's train_test_split_<SPLIT>.json")
    add_protocol("--index", type=Path, help="pixelSplat's: an evaluation index")
    add_protocol("--views", type=parse_count, nargs=2, metavar=("N", "F"), help="N inputs among F evenly spaced frames")
    add_protocol("--pairs", choices=list(OVERLAP_RANGES), help="MetaView's: pairs by their overlap")
    add("--scoring", choices=list(SCORINGS), help="the resize and SSIM (default: pixelsplat with --index, else box)")
    add("--predictions", type=Path, help="score DIR/<scene>/[images/]*, in the targets' order, instead of a model")
    add("--score-size", **cli.SIZE_ARGUMENT, help="a side, or width and height (default: the model's; --index: 256)")
    add("--metrics", nargs="+", choices=list(report.METRIC_FORMATS), default=list(report.METRIC_FORMATS))
    add("--baselines", **switch)
    add("--input-depth", **switch, help="give the model the inputs' depth maps")
    add("--include-training-clips", action="store_true", help="also score the clips that --checkpoint was trained on")
    add("--trust-poses", action="store_true", help="skip the check that the poses fit the images")
    add("--sparse-matcher", default=f"{opencv_sift.__module__}:opencv_sift", metavar="MODULE:FUNCTION", help="for TSED")
    add("--dense-matcher", default=f"{opencv_dis.__module__}:opencv_dis", metavar="MODULE:FUNCTION", help="for DMD")
    add("--out", type=Path, help="a JSON file; a contact sheet goes beside it")
    parser.conflict_handler = "resolve"  # to redefine --checkpoint
    cli.add_model_options(parser)
    add_weights = parser.add_argument_group("the weights").add_argument
    add_weights("--checkpoint", nargs="+", action="extend", help="train.py's files to compare, or MetaView's adapter")
    args = parser.parse_args(argv)
    refuse_unused_flags(args, parser)
    args.scoring = args.scoring or ("pixelsplat" if args.index else "box")
    if isinstance(args.score_size, int):
        args.score_size = args.score_size, args.score_size
    if args.index:
        args.score_size = args.score_size or DEFAULT_SCORE_SIZE
    if args.views and args.views[0] >= args.views[1]:
        raise Refusal("--views {} {}: expected fewer inputs N than frames F".format(*args.views))
    if args.predictions and not args.predictions.is_dir():
        raise Refusal(f"--predictions {args.predictions}: not a directory")
    if args.out:
        report.check_output_path(args.out)
    return args


def refuse_unused_flags(args: argparse.Namespace, parser: cli.Parser) -> None:
    cli.add_model_options(model_parser := cli.Parser(None))
    model_options = [name for name in vars(model_parser.parse_args([])) if name != "device"]  # LPIPS uses the device
    if args.predictions:
        parser.refuse_options(args, [*model_options, "input_depth"], "with --predictions")
    if not args.checkpoint:
        parser.refuse_options(args, ["include_training_clips"], "without --checkpoint")
    for metric, matcher in (("tsed", "sparse_matcher"), ("dmd", "dense_matcher")):
        if metric not in args.metrics:
            parser.refuse_options(args, [matcher], f"without {metric} in --metrics")


@handle_command_errors
def main(argv: list[str] | None) -> None:
    args = parse_args(argv)
    configure_allocator()
    print(report.format_summary(run_evaluation(args, print)))


if __name__ == "__main__":
    main()

"""Score checkpoints, or another method's saved frames, on a list of scenes. metrics.py has the metrics and the command.

A metric is averaged over a scene's targets, then over scenes. A model sees the input images and the
cameras, nothing else, so nothing can be tuned on a target. An interrupted evaluation resumes.
"""

import argparse
import math
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from camera import Camera, Size, compute_centre_crop, get_focal_lengths
from nanonvs.checkpoint import get_bundled_path, load_networks
from nanonvs.errors import Refusal
from nanonvs.evaluation import protocols
from nanonvs.evaluation.baselines import BASELINES
from nanonvs.evaluation.pairs import PairEvaluator
from nanonvs.evaluation.protocols import SCORINGS, EvaluationCase
from nanonvs.evaluation.runs import Run, is_same_clip
from nanonvs.files import compute_digest, get_cache_directory, load_cached, read_json, save_cached
from nanonvs.inference import Model, generate_views
from nanonvs.models.conditioning import crop_depth
from nanonvs.scenes.layouts import SceneEntry
from nanonvs.scenes.photos import fingerprint_files, list_images, open_image
from nanonvs.scenes.scene import Scene, Views, to_image
from nanonvs.scenes.splits import read_split
from vae import to_float, to_uint8

MAX_SHEET_SCENES = 12
DEFAULT_SCORE_SIZE = (256, 256)  # of saved frames, and of pixelSplat's protocol
MISSING_SCENE_REASON = "the index names it, but it is not on the disk"
TRAINING_CLIP_REASON = "a training clip of the checkpoint; --include-training-clips scores it"
Scores = dict[str, float | None]
Scorer = Callable[[Tensor, Views, Views], float | None]  # of the predicted images, the inputs and the ground truth
SheetRow = list[tuple[str, Tensor]]  # a label and a uint8 [3, H, W] image for each column


def compute_mean(values: list[Any]) -> float | None:
    """The mean of the values that are neither None nor NaN."""
    numbers = [value for value in values if value is not None and not math.isnan(value)]
    return sum(numbers) / len(numbers) if numbers else None


def average_scores(rows: list[Scores]) -> Scores:
    return {name: compute_mean([row[name] for row in rows]) for name in rows[0]}


def load_ground_truth(scene: Scene, frames: list[int], size: Size) -> Views:
    return SCORINGS["box"].load_views(scene, frames, size)[0]


class Evaluation:
    def __init__(self, args: argparse.Namespace, runs: dict[str, Run], scorers: dict[str, Scorer]) -> None:
        self.index = read_json(args.index) if args.index else {}
        if not isinstance(self.index, dict):
            raise Refusal(f"{args.index}: expected an object that maps each clip's name to its context and target")
        self.args, self.runs, self.scorers = args, runs, scorers
        self.scoring = SCORINGS[args.scoring]
        self.models = [run.model for run in runs.values() if run.model]
        model_sizes = [model.size for model in self.models]
        self.size: Size = args.score_size or min(model_sizes, key=math.prod, default=DEFAULT_SCORE_SIZE)
        self.estimator = load_networks(get_bundled_path("metaview"), "vae", "depth", others=False) if args.pairs else {}

    def select_cases(self, name: str, scene: Scene) -> tuple[list[EvaluationCase], str]:
        """The scene's rollouts, and the name of their protocol."""
        args = self.args
        if args.pairs:
            evaluator = PairEvaluator(scene, self.size, self.estimator)
            return protocols.select_by_overlap(evaluator, args.pairs), f"MetaView's {args.pairs} pairs"
        if args.index:
            return [protocols.select_by_index(scene, self.index.get(name))], f"pixelSplat's index {args.index.name}"
        if args.split:
            return [EvaluationCase(*read_split(scene, args.split))], f"SEVA's split {args.split}"
        return [protocols.select_by_count(scene, *args.views)], "CausNVS's N-to-M, N = {}, F = {}".format(*args.views)

    def list_saved_frames(self, name: str) -> list[Path]:
        if not self.args.predictions:
            return []
        directory = self.args.predictions / name
        directory = directory / "images" if (directory / "images").is_dir() else directory
        return [directory / file for file in sorted(list_images(directory), key=lambda file: (len(file), file))]

    def generate_targets(self, model: Model, scene: Scene, case: EvaluationCase, K: Tensor) -> Iterator[Tensor]:
        """The model's view of each target, at the score size. K [N, 3, 3] holds the cameras to generate for."""
        target_K = K[case.targets]
        shown = get_focal_lengths(compute_centre_crop(compute_centre_crop(target_K, model.size)[0], self.size)[0])
        if not shown.allclose(get_focal_lengths(compute_centre_crop(target_K, self.size)[0]), rtol=0.01):
            sizes = [f"{width}x{height}" for width, height in (model.size, self.size)]
            raise Refusal(f"{scene.name}: {sizes[0]} views do not cover a {sizes[1]} crop; give --size that shape")
        inputs, boxes = self.scoring.load_views(scene, case.inputs, model.size)
        model.reset(self.args.scale, scene.depth_hint, self.args.seed)
        for frame, image, input_K, box in zip(case.inputs, inputs.images, inputs.K, boxes, strict=True):
            depth = scene.depth(frame) if self.args.input_depth else None
            depth = None if depth is None else crop_depth(depth, box, model.size)
            model.observe(to_image(image), Camera(scene.camera(frame).c2w, input_K, (1, 1)), depth)
        cameras = [Camera(scene.camera(frame).c2w, K[frame], (1, 1)) for frame in case.targets]
        return (self.scoring.resize_centre(image, self.size) for image in generate_views(model, cameras, self.args))

    @torch.no_grad()
    def autoencode_targets(self, model: Model, scene: Scene, frames: list[int], offsets: Tensor) -> Iterator[Tensor]:
        """The ground truth, encoded and decoded: an upper bound for a latent model."""
        boxes = compute_centre_crop(scene.K[frames], model.size)[1] + offsets.repeat(1, 2)
        for image, box in zip(scene.photos(frames, None), boxes, strict=True):
            pixels = to_float(self.scoring.resample(image, box, model.canvas.network_size)[None]).to(model.device)
            decoded = model.canvas.postprocess_image(to_uint8(model.vae.decode(model.vae.encode(pixels)))[0])
            yield self.scoring.resize_centre(decoded, self.size)

    def predict_case(
        self, scene: Scene, case: EvaluationCase, saved_frames: Iterator[Tensor]
    ) -> tuple[dict[str, Tensor], Views, Views]:
        """Each method's images [T, 3, H, W] of the targets that have ground truth, the inputs, and that truth."""
        scored = [frame for frame in case.targets if frame in scene.present]
        if not scored:
            raise Refusal(f"{scene.name}: none of its targets {case.targets} has an image")
        inputs, _ = self.scoring.load_views(scene, case.inputs, self.size)
        truth, boxes = self.scoring.load_views(scene, scored, self.size)
        # A crop at whole pixels can be off centre, and models generate central crops: shift the principal point.
        offsets = (boxes[:, :2] + boxes[:, 2:]) / 2 - 0.5
        K = scene.K.clone()
        K[scored, :2, 2] -= offsets

        predicted = {}
        for name, (_, model) in self.runs.items():
            images = self.generate_targets(model, scene, case, K) if model else saved_frames
            pairs = zip(case.targets, islice(images, len(case.targets)), strict=True)
            predicted[name] = torch.stack([image for frame, image in pairs if frame in scored])
        if self.args.baselines:
            predicted |= {name: baseline(inputs, truth.c2w, truth.K) for name, baseline in BASELINES.items()}
        if self.args.baselines and len(self.models) == 1:
            predicted["autoencoder"] = torch.stack([*self.autoencode_targets(self.models[0], scene, scored, offsets)])
        return predicted, inputs, truth

    def score_scene(self, name: str, scene: Scene, cases: list[EvaluationCase]) -> tuple[dict[str, Scores], SheetRow]:
        """Each method's scores, and the last case's row of the contact sheet."""
        files = self.list_saved_frames(name)
        target_count = sum(len(case.targets) for case in cases)
        if self.args.predictions and len(files) != target_count:
            raise Refusal(f"{self.args.predictions / name}: {len(files)} images for {target_count} targets")
        saved_frames = (self.scoring.resize(open_image(file, file), self.size)[0] for file in files)
        scores = defaultdict(list)
        for case in cases:
            predicted, inputs, truth = self.predict_case(scene, case, saved_frames)
            for method, images in predicted.items():
                scores[method].append({key: score(images, inputs, truth) for key, score in self.scorers.items()})
        row = [("first input", inputs.images[0]), ("last input", inputs.images[-1])]
        for target in (len(truth.images) // 4, len(truth.images) // 2):
            row.append(("ground truth", truth.images[target]))
            row += [(run_name, predicted[run_name][target]) for run_name in self.runs]
        return {method: average_scores(rows) for method, rows in scores.items()}, row

    def evaluate_scenes(
        self, entries: list[SceneEntry], training_clips: dict[str, list[SceneEntry]]
    ) -> tuple[dict[str, Any], list[SheetRow]]:
        """The report, and the rows of the contact sheet. `training_clips` is keyed by the clips' names."""
        settings = {name: run.get_settings() | {"score_size": self.size} for name, run in self.runs.items()}
        sources = [self.args.index, *(run.args.checkpoint for run in self.runs.values())]
        fingerprint = fingerprint_files(Path(source) for source in sources if source and os.path.exists(source))
        # Holds the scores, and no image, of the scenes that are finished.
        resume_directory = get_cache_directory() / "evaluations" / compute_digest(settings, *self.scorers, fingerprint)
        scores, cases, skipped = {}, {}, {}
        sheet: list[SheetRow] = []
        names = get_unique_names(entries, self.args.scenes)
        for name, entry in zip(tqdm(names, unit="scene", delay=2), entries, strict=True):
            try:
                scene = entry.read()
                if any(is_same_clip(clip, scene) for clip in training_clips.get(entry.name, [])):
                    raise Refusal(TRAINING_CLIP_REASON)
                cases[name], protocol = self.select_cases(entry.name, scene)
                fingerprints = scene.get_fingerprint(), fingerprint_files(self.list_saved_frames(name))
                file = resume_directory / compute_digest(name, scene.c2w, scene.K, fingerprints, cases[name])
                if not (scene_scores := load_cached(file)):
                    scene_scores, row = self.score_scene(name, scene, cases[name])
                    save_cached(file, scene_scores)
                    sheet = [*sheet, row][:MAX_SHEET_SCENES]
                scores[name] = scene_scores
            except (Refusal, FileNotFoundError) as error:
                skipped[name] = str(error)
        if not scores:
            raise Refusal("no scene could be scored, such as {}: {}".format(*next(iter(skipped.items()))))
        shutil.rmtree(resume_directory, ignore_errors=True)
        found = {entry.name for entry in entries}
        skipped |= {name: MISSING_SCENE_REASON for name, case in self.index.items() if case and name not in found}

        methods = next(iter(scores.values()))
        means = {method: average_scores([row[method] for row in scores.values()]) for method in methods}
        case_records = {name: [case._asdict() for case in cases[name]] for name in scores}
        runs = {}
        for run in self.runs:
            scenes = {name: row[run] | {"cases": case_records[name]} for name, row in scores.items()}
            runs[run] = {"mean": means.pop(run), "scenes": scenes, "settings": settings[run]}
        report = {"protocol": f"{protocol}; {self.scoring.description}", **next(iter(runs.values()))}
        return report | {"baselines": means, "skipped": skipped, "runs": runs}, sheet


def get_unique_names(entries: list[SceneEntry], root: Path) -> list[str]:
    """The scenes' names. A name that several share is prefixed with the parent directories below `root`."""
    counts = Counter(entry.name for entry in entries)

    def qualify_name(entry: SceneEntry) -> str:
        parents = Path(os.path.relpath(entry.path, root)).parts[:-1]
        return "/".join([*takewhile(entry.name.__ne__, parents), entry.name])

    return [entry.name if counts[entry.name] == 1 else qualify_name(entry) for entry in entries]

"""The checkpoints that an evaluation compares: their names, and the clips that they were trained on."""

import argparse
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nanonvs.errors import Refusal
from nanonvs.evaluation.baselines import BASELINES
from nanonvs.inference import Model, load_model
from nanonvs.metaview import MetaView
from nanonvs.scenes.layouts import SceneEntry
from nanonvs.scenes.scene import Scene

GLOBAL_NAME_PATTERN = re.compile("[0-9a-f]{16}|[0-9a-f]{64}")  # RealEstate10K's and DL3DV's, the same in every copy


class Run(NamedTuple):
    args: argparse.Namespace  # with one checkpoint
    model: Model | None  # None with --predictions

    def get_settings(self) -> dict[str, Any]:
        """The options as JSON values, with the model's defaults filled in."""
        settings = {name: value for name, value in vars(self.args).items() if name != "out"}
        if model := self.model:
            settings |= {"steps": model.steps, "guidance": model.guidance, "size": model.size, "device": model.device}
            settings |= {"precision": model.dtype, "encoding": getattr(model.config, "encoding", None)}
            if not isinstance(model, MetaView):
                settings |= {"window": model.window, "capacity": model.rollout.cache.capacity}
                settings |= {"fade": model.rollout.fade, "context_level": model.rollout.context_timestep}
        return {k: str(v) if isinstance(v, Path | torch.device | torch.dtype) else v for k, v in settings.items()}


def load_runs(args: argparse.Namespace, view_count: int) -> dict[str, Run]:
    """The runs by name: a checkpoint.pt's directory, another file's stem, or the absolute path if names collide."""
    runs = {}
    for checkpoint in args.checkpoint or [None]:
        run_args = argparse.Namespace(**vars(args) | {"checkpoint": checkpoint})
        model = None if args.predictions else load_model(run_args, view_count, args.score_size if args.index else None)
        runs[Path(os.path.abspath(args.predictions or run_args.checkpoint))] = Run(run_args, model)
    names = {path: path.parent.name if path.name == "checkpoint.pt" else path.name.removesuffix(".pt") for path in runs}
    all_names = [*names.values(), *BASELINES, "autoencoder"]
    return {name if all_names.count(name) == 1 else str(path): runs[path] for path, name in names.items()}


def is_same_clip(entry: SceneEntry, scene: Scene) -> bool:
    """Whether `scene` is the clip `entry` of the same name. Unrelated scenes may share a name such as "room"."""
    try:
        is_global_name = GLOBAL_NAME_PATTERN.fullmatch(entry.name) is not None
        return is_global_name or entry.read().c2w.nan_to_num().equal(scene.c2w.nan_to_num())
    except (Refusal, OSError):  # the training data has moved, probably to where `scene` is
        return True

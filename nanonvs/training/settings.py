"""A run's settings: all that decides what a step computes. They are saved with it, and hold when it resumes."""

from argparse import Namespace
from dataclasses import asdict, replace
from typing import Any

from nanonvs.errors import Refusal
from nanonvs.files import compute_digest
from nanonvs.scenes.dataset import read_clip_names
from nanonvs.training.recipes import MUTABLE_ON_RESUME, Recipe

_FLAGS = ["model", "preset", "arch", "encoding", "causal", "dataset", "seed", "init", "vae"]
_FLAGS += ["geometry", "geometry_tokens", "z"]


def _get_immutable_fields(recipe: Recipe) -> dict[str, Any]:
    return {name: value for name, value in asdict(recipe).items() if name not in MUTABLE_ON_RESUME}


def collect_run_settings(args: Namespace, recipe: Recipe) -> dict[str, Any]:
    settings = {name: getattr(args, name) for name in _FLAGS}
    settings["exclude"] = (
        args.exclude and f"(names with the digest {compute_digest(read_clip_names(args.exclude))[:8]})"
    )
    settings["data_root"] = [str(root.resolve()) for root in args.data_root]
    return settings | _get_immutable_fields(recipe) | {"cooldown": [args.cooldown] if args.cooldown else []}


def restore_settings(args: Namespace, preset: Recipe, saved: dict[str, Any]) -> tuple[Recipe, dict[str, Any]]:
    """The recipe and settings of a saved run, whatever the preset's are now. No flag may contradict them."""
    if "resume" not in saved:
        raise Refusal(f"{args.out}: its checkpoint has no optimizer state. Pass it as --init, with another --out")
    step = saved["run"]["step"]
    stored = _get_immutable_fields(Recipe()) | saved["run"]["settings"]
    recipe = replace(preset, **{name: stored[name] for name in _get_immutable_fields(preset)} | args.overrides)
    args.encoding = args.encoding or stored["encoding"]
    settings = collect_run_settings(args, recipe) | {"init": args.init_flag or stored["init"]}
    for name, value in settings.items():
        if name != "cooldown" and stored.get(name, value) != value:
            flag = f"--{name.replace('_', '-')} {stored[name]}"
            raise Refusal(f"{args.out} was trained with {flag}, not {value}. Repeat that, or choose another --out")

    settings["cooldown"] = stored["cooldown"]
    if args.cooldown and args.cooldown not in stored["cooldown"]:  # it replaces any cooldown that has not started
        started = [span for span in stored["cooldown"] if span[0] < step]
        if args.cooldown[0] < (earliest := max([step, *(last for _, last in started)])):
            raise Refusal(f"{args.out} is at step {step}, so a new --cooldown starts at {earliest} or later")
        settings["cooldown"] = [*started, args.cooldown]
    return recipe, settings

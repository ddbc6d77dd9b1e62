"""The options that sample.py, viewer.py and metrics.py share, and their ranges."""

import argparse
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from nanonvs.architectures import ARCH_NAMES, ASSETS, select_architecture
from nanonvs.canvas import check_size
from nanonvs.errors import Refusal
from nanonvs.generator import MAX_GUIDANCE, MAX_SCALE, MAX_SEED, MIN_SCALE, MIN_SEED, PRECISIONS
from nanonvs.metaview import is_released_adapter
from nanonvs.pretrained import released
from nanonvs.scenes.photos import IMAGE_SUFFIXES

BUNDLED_SCENE = ASSETS / "room"
CAUSNVS_OPTIONS = ("window", "fade", "capacity", "context_level")
ADAPTER_OPTIONS = ("backbone", "geometry")


class Parser(argparse.ArgumentParser):
    """Refuses in one line, without the usage text. `checks` validate the parsed options together."""

    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
        self.checks: list[Callable[[Parser, argparse.Namespace], None]] = []

    def error(self, message: str) -> NoReturn:
        raise Refusal(message)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed = super().parse_args(args, namespace)
        for check in self.checks:
            check(self, parsed)
        return parsed

    def refuse_options(self, args: argparse.Namespace, names: Iterable[str], context: str) -> None:
        """Refuse any of the options `names` that differs from its default."""
        for name in names:
            if getattr(args, name, None) != self.get_default(name):
                raise Refusal(f"--{name.replace('_', '-')} has no effect {context}; leave it out")


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _create_range_parser(number_type: type, noun: str, low: float, high: float) -> Callable[[str], Any]:
    def parse_value(text: str) -> Any:
        with suppress(ValueError):
            if low <= (value := number_type(text)) <= high:  # false for nan
                return value
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is not {noun} from {low:,} to {high:,}")

    return parse_value


create_int_parser = partial(_create_range_parser, int, "an integer")
create_float_parser = partial(_create_range_parser, float, "a number")
parse_positive_int = create_int_parser(1, 10**9)


class _SizeAction(argparse.Action):
    """One number stays a side. Two become (width, height)."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        if len(values) > 2:
            raise Refusal(f"{option}: one side, or a width and a height")
        check_size((values[0], values[-1]))
        setattr(namespace, self.dest, values[0] if len(values) == 1 else tuple(values))


SIZE_ARGUMENT: dict[str, Any] = {
    "type": create_int_parser(16, 4096),
    "nargs": "+",
    "action": _SizeAction,
    "metavar": "PIXELS",
}


def is_single_image(scene: Path) -> bool:
    return scene.suffix.lower() in IMAGE_SUFFIXES and scene.is_file()


def add_scene_options(parser: Parser) -> None:
    add = parser.add_argument_group("the scene").add_argument
    add("--scene", type=Path, default=BUNDLED_SCENE, help="a scene (docs/data.md), bare photos, a video or one photo")
    add("--clip", help="which scene, if --scene holds several")
    add("--frames-root", type=Path, help="where a RealEstate10K clip's frames or video are, if elsewhere")
    add("--inputs", type=int, nargs="+", help="indices of the input frames, from 0 (default: all, up to 64)")
    add("--fov", type=create_float_parser(1, 170), help="of a single photo's longer side (default: by EXIF, or 60)")
    add("--depth", type=Path, help="a single photo's depth map: a 16-bit PNG in millimetres or an .npy in metres")
    add("--trust-poses", action="store_true", help="continue even if the poses do not fit the photos")
    parser.checks.append(_check_scene_options)


def _check_scene_options(parser: Parser, args: argparse.Namespace) -> None:
    if is_single_image(args.scene):
        parser.refuse_options(args, ["clip", "frames_root", "trust_poses"], "with a single photo")
    elif args.scene.exists():
        parser.refuse_options(args, ["fov", "depth"], "unless --scene is a single photo")


def add_model_options(parser: Parser, streaming_only: bool = False) -> None:
    """`streaming_only` leaves out --together, which needs a path that is known in advance."""
    add = parser.add_argument_group("the model (a default that is not given here is the checkpoint's)").add_argument
    add("--model", choices=["causnvs", "metaview"], default="causnvs")
    add("--arch", choices=ARCH_NAMES, help="of the bundled weights (default: sweep, our own; paper for MetaView)")
    add("--encoding", metavar="cape", help="the same as --arch paper: CausNVS's UNet with CaPE")
    add("--checkpoint", help="a file from train.py, or MetaView's released adapter (default: the bundled weights)")
    add("--backbone", default=released.BACKBONE_SOURCE, help="for that adapter: a directory or hub repository")
    add("--geometry", default=released.GEOMETRY_SOURCE, help="that adapter's depth network, likewise")
    add("--size", **SIZE_ARGUMENT, help="the shorter side, or width and height; up to 1024x1024 pixels in all")
    add("--steps", type=create_int_parser(1, 1000), help="denoising steps a view")
    add("--window", type=create_int_parser(1, 64), help="earlier views that a view attends to")
    add("--fade", type=create_float_parser(0, 1), help="how gradually inputs enter and leave the window; 0 is at once")
    add("--capacity", type=create_int_parser(1, 1024), help="cached views (default: 64, or 144 with generated ones)")
    add("--context-level", type=create_int_parser(0, 1000), help="timestep of cached generated views; 1000 caches none")
    add("--guidance", type=create_float_parser(-MAX_GUIDANCE, MAX_GUIDANCE), help="classifier-free guidance; 1 is none")
    if not streaming_only:
        add("--together", type=create_int_parser(1, 256), help="views of a path at once (default: 1; the sweep: auto)")
    add("--scale", type=create_float_parser(MIN_SCALE, MAX_SCALE), help="the scene's typical depth, in the poses' unit")
    add("--seed", type=create_int_parser(MIN_SEED, MAX_SEED), default=0)
    add("--device", help="cpu, cuda, mps or xla (default: the fastest available)")
    add("--precision", choices=PRECISIONS, help="default: bf16 where the hardware has it")
    add("--compile", action=argparse.BooleanOptionalAction, help="default: on a GPU, when the run is long enough")
    parser.checks.append(_check_model_options)


def _check_model_options(parser: Parser, args: argparse.Namespace) -> None:
    if args.checkpoint:
        parser.refuse_options(args, ["arch", "encoding"], "with --checkpoint, which determines the network")
    else:
        select_architecture(args.model, args.arch, args.encoding)
    if args.model == "metaview":
        parser.refuse_options(args, [*CAUSNVS_OPTIONS, "together"], "with --model metaview")
    checkpoints = args.checkpoint if isinstance(args.checkpoint, list) else [args.checkpoint]
    if args.model != "metaview" or not any(path and is_released_adapter(Path(path)) for path in checkpoints):
        parser.refuse_options(args, ADAPTER_OPTIONS, "unless --checkpoint is MetaView's released adapter")

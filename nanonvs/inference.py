"""`nanonvs.load`, and the steps that sample.py, viewer.py and metrics.py share. `args` holds cli.py's options."""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, overload

from PIL import Image

from camera import Camera, Size
from nanonvs import causnvs, metaview
from nanonvs.architectures import ASSETS, describe_network, select_architecture
from nanonvs.cli import ADAPTER_OPTIONS, CAUSNVS_OPTIONS, format_count, is_single_image
from nanonvs.errors import Refusal
from nanonvs.scenes.formats import read_single_image
from nanonvs.scenes.layouts import NoCameras, select_scene
from nanonvs.scenes.scale import measure_depth_factor
from nanonvs.scenes.scene import Scene
from nanonvs.scenes.sfm import RegisteredImages, open_or_register
from nanonvs.scenes.splits import check_frames
from nanonvs.trajectories import sample_farthest_poses

RELEASED_INPUT_COUNT = 4  # the default for the released MetaView, which reloads its encoders for each photo

Model = causnvs.Stream | metaview.MetaView
SHARED_OPTIONS = ("size", "steps", "guidance", "scale", "device", "precision", "compile")
LOADERS: dict[str, tuple[Callable[..., Model], tuple[str, ...]]] = {  # each with the options that only it takes
    "causnvs": (causnvs.load, (*CAUSNVS_OPTIONS, "input_count")),
    "metaview": (metaview.load, ADAPTER_OPTIONS),
}


@overload
def load(
    checkpoint: str | Path | None = None, *, model: Literal["causnvs"] = ..., **options: Any
) -> causnvs.Stream: ...
@overload
def load(checkpoint: str | Path | None = None, *, model: str, **options: Any) -> Model: ...
def load(
    checkpoint: str | Path | None = None,
    *,
    model: str = "causnvs",
    arch: str | None = None,
    encoding: str | None = None,
    **options: Any,
) -> Model:
    """A model on a checkpoint's weights, or on the bundled ones that `arch` or `encoding` select, as in sample.py.

    `options` are those of `Stream`, or with model="metaview" those of `metaview.load`.
    """
    if model not in LOADERS:
        raise Refusal(f"model must be causnvs or metaview, not {model!r}")
    if not isinstance(checkpoint, str | Path | None):
        raise Refusal(f"checkpoint must be a path, not {type(checkpoint).__name__}")
    if checkpoint and (arch or encoding):
        raise Refusal("arch and encoding select bundled weights, and have no effect with a checkpoint")
    load_checkpoint, model_options = LOADERS[model]
    if unknown := options.keys() - {*SHARED_OPTIONS, *model_options, "depth_hint", "photo_size", "seed", "views"}:
        raise Refusal(f"{model} has no option {min(unknown)}")
    return load_checkpoint(checkpoint or select_architecture(model, arch, encoding).bundled_path, **options)


def open_input_scene(args: argparse.Namespace) -> tuple[Scene, RegisteredImages | None]:
    """The scene, and its registered photos if their cameras had to be estimated."""
    if is_single_image(args.scene):
        scene, registered = read_single_image(args.scene, args.fov, args.depth), None
    else:
        _check_camera_file_options(args)
        scene, registered = open_or_register(args.scene, args.clip, args.frames_root)
    for line in scene.list_warnings():
        print(line)
    return scene, registered


def _check_camera_file_options(args: argparse.Namespace) -> None:
    """Refuse them where they do not apply, before COLMAP spends minutes on bare photos."""
    options = {"--clip": args.clip, "--frames-root": args.frames_root, "--trust-poses": args.trust_poses}
    if not (flag := next(filter(options.get, options), None)):
        return
    try:
        entry = select_scene(args.scene, args.clip, args.frames_root)
    except NoCameras:
        raise Refusal(f"{flag} has no effect, since {args.scene} has no cameras; leave it out") from None
    if args.frames_root and entry.format != "RealEstate10K":
        raise Refusal("--frames-root has no effect unless --scene is a RealEstate10K clip; leave it out")


def choose_inputs(args: argparse.Namespace, scene: Scene) -> list[int]:
    """--inputs, or every photo. Of more than the cache holds, those that cover the scene best."""
    if args.inputs:
        return check_frames(args.inputs, len(scene.files), "--inputs")
    if not (frames := scene.present):
        raise Refusal(f"{scene.name}: none of its photos is there, such as {scene.files[0]}")
    is_released = args.model == "metaview" and args.checkpoint and metaview.is_released_adapter(Path(args.checkpoint))
    count = RELEASED_INPUT_COUNT if is_released else args.capacity or causnvs.DEFAULT_INPUT_COUNT
    return [frames[i] for i in sample_farthest_poses(scene.c2w[frames], count)]


def get_input_image_size(scene: Scene, frame: int) -> Size:
    """A frame's (width, height) with square pixels, which differs from its file's if that was stretched."""
    width, height = scene.get_image_size(frame)
    stretch = float(scene.K[frame, 0, 0] * width / (scene.K[frame, 1, 1] * height))
    return (width, height) if abs(stretch - 1) < 0.02 else (max(1, round(width / stretch)), height)


def load_model(args: argparse.Namespace, views: int, photo_size: Size | None = None, input_count: int = 0) -> Model:
    """Also sets `args.checkpoint`, if the weights are bundled ones."""
    args.checkpoint = args.checkpoint or select_architecture(args.model, args.arch, args.encoding).bundled_path
    names = SHARED_OPTIONS + LOADERS[args.model][1]
    values = vars(args) | {"input_count": input_count}
    options = {name: values[name] for name in names if values[name] is not None}
    return load(args.checkpoint, model=args.model, views=views, photo_size=photo_size, **options)


def describe_model(model: Model, args: argparse.Namespace) -> str:
    """Two lines: the weights with their network and its source files, and the settings."""
    path = Path(args.checkpoint)
    weights = f"{path.name} (bundled)" if path.parent == ASSETS else path
    precision = str(model.dtype).removeprefix("torch.")
    settings = (
        f"{model.size[0]}x{model.size[1]}, {format_count(model.steps, 'step')} a view, {precision} on {model.device}"
    )
    return f"{weights}: {describe_network(model.network)}\n{settings}"


def observe_inputs(
    model: Model, scene: Scene, inputs: list[int], args: argparse.Namespace, targets: list[Camera] | None = None
) -> None:
    """Reset the model for a scene, and pass it the only photos that it will see.

    If the `targets` are given, the scene's photos from other poses may check the unit of the inputs' depth maps.
    """
    model.reset(args.scale, scene.depth_hint, args.seed)
    if targets is not None and not args.scale:
        model.scene_scale.depth_factor = measure_depth_factor(scene, inputs, [camera.c2w for camera in targets])
    for frame, photo in zip(inputs, scene.photos(inputs, max(model.size)), strict=True):
        model.observe(photo, scene.camera(frame), scene.depth(frame))


def generate_views(model: Model, cameras: list[Camera], args: argparse.Namespace) -> Iterator[Image.Image]:
    return model.generate_path(cameras, args.together)

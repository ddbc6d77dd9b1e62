"""Measure flicker: the change between consecutive frames of a slow path, where the window's inputs switch.

    python -m scripts.flicker DIR --size 128 [--fade 0]

It is relative to the change two frames before and after, so 1 means no flicker.
"""

from pathlib import Path

import torch
from torch import Tensor

from camera import Camera
from nanonvs import Stream, cli, inference
from nanonvs.causnvs import DEFAULT_INPUT_COUNT
from nanonvs.errors import Refusal, handle_command_errors
from nanonvs.scenes.layouts import list_scenes
from nanonvs.trajectories import build_named_path


def measure_flicker(stream: Stream, cameras: list[Camera]) -> Tensor:
    """At each switch, the mean absolute pixel change divided by its mean two frames before and after."""
    images = []
    attended_inputs = []
    for camera in cameras:
        images.append(stream.generate(camera, as_tensor=True))
        window = stream.rollout.last_window
        entries = window.views[window.valid > 0].tolist()
        attended_inputs.append({entry for entry in entries if stream.rollout.cache.is_input[entry]})
    change = torch.stack(images).diff(dim=0).abs().mean((1, 2, 3))
    switches = [i for i in range(4, len(change) - 2) if attended_inputs[i] != attended_inputs[i + 1]]
    return change.new_tensor([2 * change[i] / (change[i - 2] + change[i + 2]) for i in switches])


@handle_command_errors
def main(argv: list[str] | None) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("scenes", type=Path, nargs="+", help="scenes, or directories of them")
    parser.add_argument(
        "--frames", type=cli.create_int_parser(8, 10_000), default=160, help="from the first input to the last"
    )
    cli.add_model_options(parser, streaming_only=True)
    args = parser.parse_args(argv)
    stream = inference.load_model(args, 0)
    if not isinstance(stream, Stream):
        raise Refusal(f"--model {args.model} has no window; expected causnvs")
    scene_ratios = []
    for scene in (entry.read() for path in args.scenes for entry in list_scenes(path)):
        inputs = scene.present[: args.capacity or DEFAULT_INPUT_COUNT]
        inference.observe_inputs(stream, scene, inputs, args)
        poses = build_named_path("through", scene.c2w[inputs], stream.compute_pivot_depth(), args.frames)
        scene_ratios.append(measure_flicker(stream, [Camera(c2w, scene.K[inputs[0]], (1, 1)) for c2w in poses]))
    if not len(ratios := torch.cat(scene_ratios)):
        raise Refusal(f"the window's inputs never switched: a scene needs more inputs than --window {stream.window}")
    print(f"{len(ratios)} switches: {ratios.mean():.2f} times the change nearby on average, {ratios.max():.2f} at most")


if __name__ == "__main__":
    main()

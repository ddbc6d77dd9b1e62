"""Walk through a scene in the browser while the model generates each view.

    python viewer.py --scene PATH                        # a scene, a directory of photos, or a video
    python viewer.py --scene photo.jpg --model metaview

Drag or use the arrow keys to turn. Scroll or W S to walk. Right-drag or A D Q E to slide. Click a photo to go there.
"""

import argparse
from copy import copy
from functools import partial
from pathlib import Path
from typing import cast

from nanonvs import cli, inference
from nanonvs.causnvs import Stream
from nanonvs.device import configure_allocator
from nanonvs.errors import Refusal, handle_command_errors, import_optional
from nanonvs.results import Destination
from nanonvs.scenes.posecheck import refuse_wrong_poses
from nanonvs.scenes.scene import Scene
from nanonvs.viewing.server import Viewer, check_address, create_private_server
from nanonvs.viewing.session import CausNVSSession, MetaViewSession, Session
from nanonvs.viewing.tab import SaveFunction

RECORDING_FPS = 12.0
DRAFT_SIDE = 160


@handle_command_errors
def main(argv: list[str] | None) -> None:
    args = parse_args(argv)
    import_optional("viser", "viewer")
    check_address(args.host)
    configure_allocator()
    run_server(*open_session(args), args.host, args.port)


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    parser.add_argument("--host", default="127.0.0.1", help="anyone who can reach it sees the photos")
    parser.add_argument("--port", type=cli.create_int_parser(0, 65535), default=8080, help="or the next that is free")
    parser.add_argument("--out", type=Path, default=Path("out"), help="walks are saved as OUT/1, OUT/2, ...")
    cli.add_scene_options(parser)
    cli.add_model_options(parser, streaming_only=True)
    return parser.parse_args(argv)


def open_session(args: argparse.Namespace) -> tuple[Session, SaveFunction]:
    """The model after it has observed the inputs, and the function that saves a walk."""
    destination = Destination(args.out, numbered=True)
    destination.check()
    scene, registered = inference.open_input_scene(args)
    inputs = list(dict.fromkeys(inference.choose_inputs(args, scene)))
    if not (args.trust_poses or registered):
        refuse_wrong_poses(scene)
    draft_args = copy(args)
    model = inference.load_model(args, 0, inference.get_input_image_size(scene, inputs[0]))
    if isinstance(model, Stream) and (capacity := model.rollout.cache.capacity) < len(inputs):
        raise Refusal(f"--capacity: expected at least the number of inputs, {len(inputs)}, got {capacity}")
    print(inference.describe_model(model, args), flush=True)
    inference.observe_inputs(model, scene, inputs, args, targets=[])
    scene_depth = model.compute_pivot_depth()
    session: Session
    if isinstance(model, Stream):
        session = CausNVSSession(model, scene, inputs, scene_depth, load_draft_model(model, scene, inputs, draft_args))
    else:
        session = MetaViewSession(model, scene, inputs, scene_depth)
    notes = {"checkpoint": Path(args.checkpoint).name, "inputs": inputs}
    return session, partial(destination.write, notes=notes, fps=RECORDING_FPS, registered=registered)


def load_draft_model(model: Stream, scene: Scene, inputs: list[int], args: argparse.Namespace) -> Stream | None:
    """The same weights at DRAFT_SIDE, if they work at any size and `model` is too slow to follow the camera."""
    is_slow = model.device.type == "cpu" and min(*model.size, model.config.largest_side) > 1.5 * DRAFT_SIDE
    if not is_slow or model.rollout.keeps_generated:  # the cache would need generated views at both sizes
        return None
    args.size = DRAFT_SIDE
    draft_model = cast(Stream, inference.load_model(args, 0, model.size))
    inference.observe_inputs(draft_model, scene, inputs, args, targets=[])
    return draft_model


def run_server(session: Session, save: SaveFunction, host: str, port: int) -> None:
    server = create_private_server(host, port)
    viewer = Viewer(session, server, save)
    print(f"open http://{host}:{server.get_port()}; Ctrl-C stops", flush=True)
    while True:
        viewer.serve_once()


if __name__ == "__main__":
    main()

"""Generate new views of a scene.

    python sample.py                                                    # the bundled scene and weights
    python sample.py --scene my_photos/ --out fly.mp4                   # or a video: cameras are estimated
    python sample.py --scene PATH --inputs 0 8 --path orbit --frames 80 --out DIR
    python sample.py --scene PATH --split 2 --out DIR
    python sample.py --model metaview --scene photo.jpg --yaw -2 --pitch 1

DIR becomes a scene itself, in the input's world frame and unit: images/, transforms.json and an animation.
"""

import argparse
import time
from pathlib import Path

from tqdm import tqdm

from camera import Camera, compute_centre_crop, look_at
from nanonvs import animation, cli, inference
from nanonvs.cli import create_float_parser, create_int_parser, format_count
from nanonvs.device import configure_allocator
from nanonvs.errors import Refusal, handle_command_errors
from nanonvs.generator import ViewGenerator
from nanonvs.results import FPS, Destination, read_result_scale
from nanonvs.roll import align_rolls
from nanonvs.scenes.layouts import read_camera_path
from nanonvs.scenes.posecheck import refuse_wrong_poses
from nanonvs.scenes.scene import MAX_FRAMES, Scene
from nanonvs.scenes.splits import read_split
from nanonvs.trajectories import (
    MIN_PATH_FRAMES,
    PATH_NAMES,
    RADIUS_PATHS,
    build_named_path,
    compute_orbit_pose,
    interpolate_keyframes,
    select_path,
)

PATH_ADJUSTMENTS = ("radius", "look_at", "zoom")


@handle_command_errors
def main(argv: list[str] | None) -> None:
    args = parse_args(argv)
    out = Destination(args.out or Path("out"), args.overwrite, numbered=not args.out)
    out.check(args.scene)
    if args.save_depth and out.is_file:
        raise Refusal(f"--save-depth has no effect when --out is one file, {args.out}; give a directory")
    configure_allocator()

    # 1. The scene: its cameras, the input frames, and the target cameras if a file gives them.
    scene, registered = inference.open_input_scene(args)
    inputs, held_out = read_split(scene, args.split) if args.split else (inference.choose_inputs(args, scene), [])
    targets = [scene.camera(frame) for frame in held_out]
    if args.path_file:
        targets = read_camera_path(args.path_file, scene, inputs[0])
        scene.depth_hint = scene.depth_hint or read_result_scale(args.path_file)
        if args.frames and len(targets) < 2:
            raise Refusal(f"--frames interpolates between cameras, and {args.path_file} has only one; leave it out")
    if not (args.trust_poses or registered):
        refuse_wrong_poses(scene, excluded_frames=held_out)

    # 2. The model observes the inputs.
    view_count = args.frames or len(targets) or MIN_PATH_FRAMES
    model = inference.load_model(args, view_count, inference.get_input_image_size(scene, inputs[0]), len(inputs))
    if args.save_depth:
        model.check_has_depth("--save-depth")
    print(inference.describe_model(model, args))
    inference.observe_inputs(model, scene, inputs, args, targets=targets)

    # 3. The camera path. It is laid out in the scene's depth, which the inputs have now given.
    model.plan_path(targets)
    if not targets:
        targets = build_camera_path(args, scene, inputs, model)
    elif args.frames:
        targets = interpolate_keyframes(targets, model.compute_pivot_depth(), args.frames)

    # 4. One image for each camera, written as it is generated.
    start = time.perf_counter()
    images = tqdm(model.generate_path(targets, args.together), total=len(targets), unit="view", disable=None)
    depth_maps = map(model.estimate_depth, targets) if args.save_depth else None
    cameras = [camera.cropped(model.size) for camera in targets]
    notes = {"checkpoint": Path(args.checkpoint).name, "inputs": inputs, "steps": model.steps, "seed": args.seed}
    result = out.write(cameras, images, notes | {"scene_depth": model.scale}, args.fps, registered, depth_maps)

    fraction = compute_centre_crop(scene.K[inputs[0]], model.size)[1].view(2, 2).diff(dim=0)[0]
    if fraction.min() < 0.99:
        print(f"images show the central {fraction.min():.0%} of the photos' {['width', 'height'][fraction.argmin()]}")
    if model.scale:
        print(f"scene depth {model.scale:.4g}, from {model.scale_source}; --scale overrides it")
    if args.save_depth and len(inputs) == 1:
        print("depth from one photo is a guess, so points.ply is empty")
    if len(targets) > 1 and not animation.can_write_mp4():
        print('for an MP4, run in the nanonvs folder: pip install ".[video]"')
    print(f"{format_count(len(targets), 'view')} from {format_count(len(inputs), 'photo')}", end=" ")
    print(f"in {time.perf_counter() - start:.1f} s: {result}")


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    cli.add_scene_options(parser)
    group = parser.add_argument_group("the views")
    add = group.add_argument
    add_exclusive = group.add_mutually_exclusive_group().add_argument
    add_exclusive("--path", default="auto", help=f"auto (the default), {', '.join(PATH_NAMES)}, or a file of cameras")
    add_exclusive("--split", help="take inputs and targets from train_test_split_<SPLIT>.json")
    add("--yaw", type=create_float_parser(-360, 360), help="one view: degrees to the right, around the photo's centre")
    add("--pitch", type=create_float_parser(-360, 360), help="... and degrees up")
    add("--frames", type=create_int_parser(1, MAX_FRAMES), help="of a path (default: 48 to 240, or the file's cameras)")
    add("--radius", type=create_float_parser(0.01, 100), default=1, help=f"a factor on {', '.join(RADIUS_PATHS)}")
    add("--zoom", type=create_float_parser(0.1, 10), default=1, help="a factor on a named path's focal length")
    add("--look-at", type=create_float_parser(0, 1e5), nargs=2, metavar=("X", "Y"), help="a pixel of the first input")
    add("--fps", type=create_float_parser(0.1, 240), default=FPS, help=f"of the animation (default: {FPS:g})")
    add("--out", type=Path, help="a folder, or an .mp4, .gif or .png (default: the first free of out/1, out/2, ...)")
    add("--save-depth", action="store_true", help="also write depth maps and a point cloud (the sweep only)")
    add("--overwrite", action="store_true", help="replace an earlier result in --out")
    cli.add_model_options(parser)
    args = parser.parse_args(argv)
    args.is_single_view = args.yaw is not None or args.pitch is not None
    args.path_file = None if args.path in ("auto", *PATH_NAMES) else Path(args.path)
    if args.is_single_view:
        unused = ["split", "path", "frames", "radius", "look_at", "fps", "together"]
        parser.refuse_options(args, unused, "with --yaw or --pitch, which give one view")
    if args.split:
        parser.refuse_options(args, ["inputs", "frames", *PATH_ADJUSTMENTS], "with --split, which lists the views")
    if args.path_file:
        if not args.path_file.exists():
            raise Refusal(f"--path {args.path}: neither a file of cameras nor one of {', '.join(PATH_NAMES)}")
        parser.refuse_options(args, PATH_ADJUSTMENTS, "on a file of cameras")
    if args.path == "pan" and args.look_at:
        raise Refusal("--look-at would hold --path pan still; choose another path")
    if not args.out:
        parser.refuse_options(args, ["overwrite"], "without --out")
    return args


def build_camera_path(args: argparse.Namespace, scene: Scene, inputs: list[int], model: ViewGenerator) -> list[Camera]:
    """The cameras of a named --path, or of --yaw and --pitch, with the first input's intrinsics."""
    depth = model.compute_pivot_depth()
    K = scene.K[inputs[0]]
    if args.is_single_view:
        poses = compute_orbit_pose(scene.c2w[inputs[0]], depth, args.yaw or 0, args.pitch or 0)[None]
    else:
        outliers = [] if args.inputs else scene.find_outliers()
        c2w = align_rolls(scene.c2w[[frame for frame in inputs if frame not in outliers] or inputs])
        name, order = select_path(c2w, depth) if args.path == "auto" else (args.path, slice(None))
        if args.radius != 1 and name not in RADIUS_PATHS:
            raise Refusal(f"--radius has no effect on the path {name}; choose a --path of {', '.join(RADIUS_PATHS)}")
        poses = build_named_path(name, c2w[order], depth, args.frames, args.radius)
        print(f"path: {name}, {format_count(len(poses), 'frame')}", flush=True)
    if args.look_at:
        (x, y), (width, height) = args.look_at, scene.get_image_size(inputs[0])
        if x > width or y > height:
            raise Refusal(f"--look-at {x:g} {y:g}: outside the first input, which is {width}x{height}")
        point = model.locate_point(K.inverse() @ K.new_tensor([x / width, y / height, 1]))
        poses = look_at(poses[:, :3, 3], point, poses[:, :3, 1])
    return [Camera(pose, K * K.new_tensor([args.zoom, args.zoom, 1]), (1, 1)) for pose in poses]


if __name__ == "__main__":
    main()

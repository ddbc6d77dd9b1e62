"""Draw both methods on one page, from their own code and the bundled weights of the papers' networks.

python -m scripts.tour [--out tour.png] [--checkpoint FILE]
"""

import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import cape
import nanonvs
from attention import Window, build_clip_window
from camera import axis_angle_to_matrix, build_pose
from diffusion import TIMESTEPS, build_training_mask
from nanonvs import cli, metaview
from nanonvs.errors import Refusal, handle_command_errors, import_optional
from nanonvs.inspection import record_attention
from nanonvs.scenes.scene import Scene
from nanonvs.synthetic.rooms import FIRST_HELD_OUT_SEED
from nanonvs.synthetic.walks import Walk
from rope3d import build_xyz_encoding, encode_xyz_key, encode_xyz_query
from vae import to_float

IMAGE_SIDE = 128
QUERY_PIXELS = {"red": (36, 44), "cyan": (60, 92), "yellow": (100, 108)}  # x and y, by plot colour
ROPE_GRID_SIDE = 64
INPUT_FRAMES = [2, 6]
TARGET_FRAME = 4


def plot_causal_mask(ax: Any) -> None:
    ax.imshow((build_training_mask(8) | torch.eye(8, dtype=torch.bool)).numpy(), cmap="Blues", vmax=1.4)
    ax.set(title="1. The causal mask", xlabel="attends to frame", ylabel="frame")


def plot_cape_score(rotation_ax: Any, translation_ax: Any) -> None:
    """CausNVS's Fig. 3. The dots are the same cameras in another world frame."""
    q = torch.randn(1, 1, 32, dtype=torch.float64).expand(100, -1, -1)
    s = torch.linspace(-1, 1, 100, dtype=torch.float64)[:, None]
    x, y, _ = torch.eye(3, dtype=torch.float64)
    world = build_pose(axis_angle_to_matrix(x + 2 * y), 50 * x - 20 * y)
    rotations = build_pose(axis_angle_to_matrix(2 * torch.pi * s * y), 0 * s * x)
    translations = build_pose(axis_angle_to_matrix(0 * s * y), 2 * s * x)
    for ax, label, amount, pose in (
        (rotation_ax, "rotation, in degrees", 360 * s, rotations),
        (translation_ax, "translation, in scene depths", 2 * s, translations),
    ):
        scores, transformed_scores = (
            (cape.encode_query(q, frame) * cape.encode_key(q, frame @ pose)).sum((1, 2))
            for frame in (torch.eye(4, dtype=torch.float64), world)
        )
        ax.plot(amount.numpy(), scores.numpy(), label="q · k")
        ax.plot(amount[::5].numpy(), transformed_scores[::5].numpy(), ".", label="in another world frame")
        ax.set(title="2. CaPE's score", xlabel=f"key camera's {label}")
    translation_ax.legend()


def plot_image(ax: Any, image: Any, title: str) -> None:
    ax.imshow(image, extent=(0, IMAGE_SIDE, IMAGE_SIDE, 0))
    ax.set(title=title, xticks=[], yticks=[])


def plot_queries(ax: Any, image: Any, title: str) -> None:
    plot_image(ax, image, title)
    for colour, (x, y) in QUERY_PIXELS.items():
        ax.scatter(x, y, 120, "none", edgecolors=colour, linewidths=2)


def plot_keys(ax: Any, image: Any, title: str, weights: Tensor) -> None:
    """A dot for each key token, with an area in proportion to its entry in `weights` [pixels, h, w]."""
    plot_image(ax, image, title)
    for colour, weight in zip(QUERY_PIXELS, weights, strict=True):
        rows, columns = (weight > 0.01).nonzero().T
        x, y = ((index.numpy() + 0.5) * IMAGE_SIDE / len(weight) for index in (columns, rows))
        ax.scatter(x, y, 400 * weight[rows, columns].numpy(), colour, edgecolors="black", linewidths=0.4)


def generate_with_attention(model: Any, scene: Scene) -> tuple[Any, Tensor]:
    """The target view, and the last layer's attention [pixels, views, h, w], averaged over its heads."""
    with record_attention(model, list(QUERY_PIXELS.values())) as layers:
        image = model.generate(scene.camera(TARGET_FRAME))
    return image, list(layers.values())[-1].mean(1)


def plot_frame_attention(axes: Any, stream: nanonvs.Stream, scene: Scene) -> None:
    *images, ground_truth = scene.photos([*INPUT_FRAMES, TARGET_FRAME], IMAGE_SIDE)
    stream.observe(images, [scene.camera(frame) for frame in INPUT_FRAMES])
    generated, weights = generate_with_attention(stream, scene)
    plot_queries(axes[0], generated, "4. Three pixels of a generated view ...")
    for slot, entry in enumerate(stream.rollout.last_window.views[0, 0, :2].tolist()):
        plot_keys(axes[1 + entry], images[entry], f"... attend here in input {entry + 1}", weights[:, 1 + slot])
    plot_queries(axes[3], ground_truth, "Ground truth")


def plot_cache_timing(ax: Any, stream: nanonvs.Stream, scene: Scene) -> None:
    """One step for the target: from the cache, and by a pass over all three views under the causal mask."""
    rollout = stream.rollout
    views = scene.views([*INPUT_FRAMES, TARGET_FRAME], stream.size)
    z = stream.vae.encode(to_float(views.images))[None]
    z[:, 2] = torch.randn_like(z[:, 2])
    t = torch.tensor([[0, 0, TIMESTEPS // 2]])
    stream.reset(stream.scale)
    for i in range(2):
        rollout.observe(z[0, i], views.c2w[i], views.K[i])
    window, context = rollout.read_window(views.c2w[2:], views.K[2:])
    clip_window = build_clip_window(views.c2w, views.K, build_training_mask(3), 3, rollout.scene_scale)
    seconds = {}
    predictions = []
    for name, inputs in (
        ("uncached", (z, t, Window(*(part[None] for part in clip_window)))),
        ("cached", (z[:, 2:], t[:, 2:], window, context)),
    ):
        start = time.perf_counter()
        predictions.append(rollout.unet(*inputs).prediction[0, -1])
        seconds[name] = time.perf_counter() - start
    ax.bar(list(seconds), list(seconds.values()))
    difference = (predictions[0] - predictions[1]).abs().max()
    ax.set(title="3. Seconds per step", xlabel=f"the latents differ by {difference:.1g} at most")


def plot_parallel_attention(axes: Any, model: metaview.MetaView, scene: Scene) -> None:
    frame = INPUT_FRAMES[0]
    [source] = scene.photos([frame], IMAGE_SIDE)
    model.observe(source, scene.camera(frame), scene.depth(frame))
    generated, weights = generate_with_attention(model, scene)
    plot_queries(axes[0], generated, "5. MetaView's pixels ...")
    plot_keys(axes[1], source, "... attend here in its source", weights[:, 1:].sum(1))


def plot_xyz_rope(axes: Any, depth: Tensor) -> None:
    """The attention of one token that position alone gives, among the tokens of a view with `depth` [1, H, W]."""
    depth = F.interpolate(depth[None], (ROPE_GRID_SIDE, ROPE_GRID_SIDE))
    column, row = (coordinate * ROPE_GRID_SIDE // IMAGE_SIDE for coordinate in QUERY_PIXELS["cyan"])
    for ax, title, split in (
        (axes[0], "6. RoPE on row and column ...", (4, 16, 16)),
        (axes[1], "... and on z", (4, 16, 16, 16)),
    ):
        D = build_xyz_encoding(torch.eye(4)[None, None], torch.eye(3)[None, None], depth, split, base=100)
        tokens = F.pad(torch.ones(1, 1, ROPE_GRID_SIDE**2, sum(split) - 4), (4, 0))  # all with the same content
        scores = encode_xyz_key(tokens, D)[0, 0] @ encode_xyz_query(tokens, D)[0, 0, ROPE_GRID_SIDE * row + column]
        ax.imshow((scores / 16).softmax(0).view(ROPE_GRID_SIDE, ROPE_GRID_SIDE).numpy(), cmap="magma")
        ax.set(title=title, xticks=[], yticks=[])


@handle_command_errors
@torch.no_grad()
def main(argv: list[str] | None) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/tour.png"), help="a new image file")
    parser.add_argument("--checkpoint", help="CausNVS weights from train.py (default: the bundled ones)")
    args = parser.parse_args(argv)
    if args.out.exists():
        raise Refusal(f"{args.out}: it exists already; choose another --out")
    pyplot = import_optional("matplotlib.pyplot", "plots")
    options: dict[str, Any] = {"size": (IMAGE_SIDE, IMAGE_SIDE), "device": "cpu", "precision": "fp32"}
    stream = nanonvs.load(
        args.checkpoint, arch=None if args.checkpoint else "paper", window=len(INPUT_FRAMES), **options
    )
    model = metaview.load(**options)
    torch.manual_seed(0)
    scene = Walk(FIRST_HELD_OUT_SEED + 1361, views=9).to_scene(IMAGE_SIDE)

    figure, axes = pyplot.subplots(3, 4, figsize=(12.4, 9.6), layout="constrained")
    plot_causal_mask(axes[0, 0])
    plot_cape_score(axes[0, 1], axes[0, 2])
    plot_frame_attention(axes[1], stream, scene)
    plot_cache_timing(axes[0, 3], stream, scene)
    plot_parallel_attention(axes[2, :2], model, scene)
    plot_xyz_rope(axes[2, 2:], model.sources[0].depth)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out, dpi=80)
    print(args.out)


if __name__ == "__main__":
    main()

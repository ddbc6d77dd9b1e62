"""Time each interface, and its baselines in the same run. docs/speed.md holds the figures.

    python benchmark.py [small] [sizes] [data] [paper] [training] [metaview] [--device D] [--compile]
    python benchmark.py stereo --stereo PROGRAM --scenes DIR
    python benchmark.py report [--out FILE]     # on a GPU: tests, sampling, training and timings, in one file

Paper sizes have random weights. On one thread (OMP_NUM_THREADS=1) the figures are CPU time.
"""

import argparse
import gc
import io
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import closing, redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import metrics
import nanonvs
import train
from attention import Window, build_clip_window
from camera import Camera
from mmdit import Condition, MMDiT, MMDiTConfig
from model import UNet, UNetConfig
from nanonvs import device as devices
from nanonvs import metaview
from nanonvs.architectures import find_architecture
from nanonvs.errors import Refusal, handle_command_errors
from nanonvs.evaluation import peers
from nanonvs.evaluation.device_report import DeviceReport
from nanonvs.scenes.dataset import IndexedScenes, write_index
from nanonvs.scenes.scene import to_image
from nanonvs.scenes.splits import read_split
from nanonvs.synthetic.rooms import FIRST_HELD_OUT_SEED, Room
from nanonvs.training import startup
from nanonvs.training.batches import ExampleDataset, collate_examples, compute_latents_key, load_examples
from nanonvs.training.engine import Engine
from nanonvs.training.tasks import draw_frames
from nanonvs.trajectories import build_named_path
from vae import Autoencoder, VAEConfig

ROOT = Path(__file__).resolve().parent
MIN_TRAINING_MEMORY_BYTES = 40 * 2**30  # with less memory, the training step is timed on a narrower UNet
SCENE_DEPTH = 3.0  # of the procedural room, in the unit of its poses
PATH_LENGTH = 997  # a prime, so that any stride visits every camera
PATH_STRIDE = 37
MAX_REPEATS = 30


class Benchmark:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.quick, self.compile = args.quick, args.compile
        self.device = devices.pick_device(args.device)
        self.dtype = devices.pick_dtype(self.device, args.precision)
        self.is_cuda = self.device.type == "cuda"
        self.options = {"device": args.device, "precision": args.precision, "compile": args.compile}
        self.scene = Room(FIRST_HELD_OUT_SEED).to_scene(128)
        self.image = next(iter(self.scene.photos([0], None)))
        poses = build_named_path("spiral", self.scene.c2w[:1], SCENE_DEPTH, PATH_LENGTH)
        self.cameras = (Camera(poses[i % PATH_LENGTH], self.scene.K[0], (1, 1)) for i in count(0, PATH_STRIDE))

    def measure_time(
        self, name: str, function: Callable, reference: float = 0, item_count: int = 1, in_process: bool = True
    ) -> float:
        """Print and return the median seconds of `function` for each item. `reference` is our time for it.

        Unless `in_process`, the time is wall time and the peak memory is not reported.
        """
        is_single_threaded = in_process and self.device.type == "cpu" and torch.get_num_threads() == 1
        clock = time.process_time if is_single_threaded else time.perf_counter

        def run_to_completion() -> None:
            function()
            devices.synchronize(self.device)

        timer = timeit.Timer(run_to_completion, timer=clock)
        gc.collect()
        if self.is_cuda:
            torch.cuda.reset_peak_memory_stats()
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
        # The first call warms up, and the second records a CUDA graph.
        times = timer.repeat(3 if self.is_cuda and in_process and not self.quick else 1, 1)
        if not self.quick:
            budget_seconds = 0.3 if self.is_cuda else 2
            times = timer.repeat(max(1, min(MAX_REPEATS, int(budget_seconds / min(times)))), 1)
        return print_row(name, statistics.median(times) / item_count, reference, in_process * self.get_peak_mib())

    def get_peak_mib(self) -> float:
        """Since the measurement began: a GPU's tensors, or on Linux the whole process. 0 if unknown."""
        if self.device.type == "cpu" and sys.platform == "linux":
            return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
        return torch.cuda.max_memory_allocated() / 2**20 if self.is_cuda else 0

    def create_random_network(self, create: Callable, config: Any) -> Any:
        """A network on the device, with no layer left at zero: some hardware is faster on zeros."""
        gc.collect()
        with self.device:
            network = create(config).to(self.device)
        for parameter in network.parameters():
            if parameter.ndim > 1 and not parameter[0].any():
                parameter.normal_(std=0.1 * parameter[0].numel() ** -0.5)
        return network

    def iterate_peer_variants(self, is_sampling_step: bool = False) -> Iterator[tuple[str, Callable]]:
        """Labels and wrappers for a baseline: eager, and then with the acceleration that ours has."""
        accelerate = partial(devices.accelerate_step, device=self.device, compile=self.compile)
        yield "", lambda function: function
        if self.compile:
            yield ", compiled", accelerate if is_sampling_step else devices.compile_function
        elif is_sampling_step and self.is_cuda and self.compile is None:
            yield ", as a CUDA graph", accelerate

    def prepare_generation(self, model: Any, input_count: int = 2) -> Callable:
        """Observe `input_count` images. Returns a function that generates the next view."""
        model.reset(scale=SCENE_DEPTH)
        for camera in islice(self.cameras, input_count):
            model.observe(self.image, camera)
        return lambda: model.generate(next(self.cameras))

    def time_denoising_step(self, name: str, rollout: Any) -> float:
        window, context = rollout.read_window(self.scene.c2w[:1], self.scene.K[:1])
        step = partial(rollout.step, rollout.draw_noise(1), *rollout.timesteps[:2], window, context)
        return self.measure_time(name, step)

    def compare_cached_and_uncached(self, stream: nanonvs.Stream) -> None:
        """A step's cost does not depend on the cache's contents, since the window has a fixed shape."""
        stream.configure(stream.steps, 8)
        rollout = stream.rollout
        ours = self.time_denoising_step("one step with a window of 8 from the cache", rollout)
        window = build_clip_window(self.scene.c2w[:9], self.scene.K[:9], torch.ones(9, 9).tril(-1).bool(), 8)
        clip = Window(*(t[None].to(self.device) for t in window))
        forward = devices.accelerate_step(rollout.unet, self.device, self.compile)
        uncached = partial(forward, rollout.draw_noise(9), rollout.timesteps[0], clip)
        self.measure_time("the same without the cache", uncached, ours)

    def time_training_step(self, name: str, *options: object, reference: float = 0) -> float:
        with tempfile.TemporaryDirectory() as directory, torch.enable_grad():
            flags = ["--out", directory, "--workers", 0, "--rooms", 2, "--compile" if self.compile else "--no-compile"]
            engine = Engine(self.device.type, self.args.precision)
            with redirect_stdout(io.StringIO()):
                trainer = train.Trainer(train.parse_args([str(x) for x in (*flags, *options)]), engine)
            return self.measure_time(name, trainer.take_step, reference)


def print_row(name: str, seconds: float, reference: float = 0, peak_mib: float = 0) -> float:
    ratio = f"{seconds / reference:.2f}x" if reference else ""
    print(f"| {name} | {1000 * seconds:,.1f} | {ratio} | {round(peak_mib) or ''} |", flush=True)
    return seconds


def benchmark_bundled(bench: Benchmark) -> None:
    """The bundled weights, at their defaults."""
    with tempfile.TemporaryDirectory() as directory:
        flags = "--out", directory, "--overwrite", "--frames", "1", "--device", bench.device.type
        run_command = partial(subprocess.check_output, [sys.executable, str(ROOT / "sample.py"), *flags])
        bench.measure_time("`sample.py --frames 1`, from start to exit", run_command, in_process=False)
    stream = nanonvs.load(**bench.options)
    bench.measure_time(f"a streamed view, {stream.size[0]}x{stream.size[1]}", bench.prepare_generation(stream))
    path = list(islice(bench.cameras, 2 if bench.quick else 24))
    bench.measure_time("a view of a known path", partial(stream.generate, path), item_count=len(path))
    bench.compare_cached_and_uncached(stream)
    view = bench.prepare_generation(nanonvs.load(steps=1, capacity=16, context_level=200, size=64, **bench.options))
    previous = 0.0
    for view_count in (20, 30) if bench.quick else (20, 300):
        for _ in range(view_count):
            view()
        previous = bench.measure_time(f"after {view_count} views, with a full cache of 16, 64x64", view, previous)
    bench.measure_time("a CausNVS view", bench.prepare_generation(nanonvs.load(arch="paper", **bench.options)))
    bench.measure_time("a MetaView view", bench.prepare_generation(metaview.load(**bench.options), input_count=1))
    for model in ("--model causnvs", "--model metaview", "--arch sweep")[: 1 if bench.quick else None]:
        preset = "tiny" if bench.quick else "small"
        bench.time_training_step(f"a step of `train.py {model}`", *model.split(), "--preset", preset)
    views = bench.scene.views([3, 4], (256, 256))
    a, b = views.images.split(1)
    K = views.K * torch.tensor([256, 256, 1])[:, None]
    bench.measure_time("PSNR and SSIM of a 256x256 pair", lambda: (metrics.psnr(a, b), metrics.ssim(a, b)))
    bench.measure_time("TSED", lambda: metrics.tsed(views.images, views.c2w, K))
    bench.measure_time("DMD", lambda: metrics.dmd(a[0], b[0], a[0]))
    if not (bench.quick or os.environ.get("HF_HUB_OFFLINE")):  # it downloads a network
        bench.measure_time("LPIPS", lambda: metrics.lpips(a.to(bench.device), b.to(bench.device)))


def benchmark_sizes(bench: Benchmark) -> None:
    """A streamed view of the default weights, for several input counts, windows and sizes."""
    cases = [(2, 4, 64), (2, 4, 128), (2, 4, 256), (4, 4, 256), (32, 4, 256), (32, 16, 256), (4, 4, 384)]
    for input_count, window, side in cases[: 1 if bench.quick else None]:
        view = bench.prepare_generation(nanonvs.load(window=window, size=side, **bench.options), input_count)
        bench.measure_time(f"{input_count} inputs, a window of {window}, {side}x{side}", view)


def benchmark_stereo(bench: Benchmark) -> None:
    """A view of the default weights at 256x256, on one thread. Each scene's set-up is amortized over its targets."""
    directories = sorted(file.parent for file in bench.args.scenes.glob("*/train_test_split_2.json"))
    if not directories:
        raise Refusal(f"--scenes {bench.args.scenes}: no directory in it has a train_test_split_2.json")
    stream = nanonvs.load(size=(256, 256), **bench.options | {"device": "cpu"})

    def time_scene(directory: Path, split: str) -> float:
        scene = nanonvs.open_scene(directory)
        inputs, targets = read_split(scene, split)
        images = [image.copy() for image in scene.photos(inputs, None)]  # neither side counts reading files
        start = time.process_time()
        stream.reset()
        stream.observe(images, [scene.camera(frame) for frame in inputs])
        stream.generate([scene.camera(frame) for frame in targets])
        return (time.process_time() - start) / len(targets)

    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    for split in ("2", "4"):
        ours = print_row(f"ours, {split} inputs", statistics.mean(time_scene(path, split) for path in directories))
        stereo = peers.time_stereo_program(bench.args.stereo, bench.args.scenes, split)
        print_row(f"stereo, {split} inputs", stereo, ours)
    torch.set_num_threads(thread_count)


def _draw_eight_frames(scene: Any, generator: torch.Generator) -> dict[str, torch.Tensor]:
    return {"frames": draw_frames(scene, 8, generator)[0]}


def benchmark_data_loading(bench: Benchmark) -> None:
    """Clips of 120 JPEG frames of 640x360, to batches of 4 clips x 8 frames at 256x256, with one worker."""
    clean = bench.scene.views([0], (640, 360)).images[0]
    image = to_image((clean + 6 * torch.randn(clean.shape)).clamp(0, 255).byte())
    frame_count, batch_count = (10, 1) if bench.quick else (120, 10)
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        for clip in (root / f"{i:016x}" for i in range(3)):
            rows = [f"{t} 0.495 0.88 0.5 0.5 0 0 1 0 0 {t / 100} 0 1 0 0 0 0 1 0" for t in range(frame_count)]
            clip.with_suffix(".txt").write_text("\n".join([f"https://youtu.be/{clip.name}", *rows]))
            clip.mkdir()
            for t in range(frame_count):
                image.save(clip / f"{t}.jpg", quality=90)
        write_index(root / "clips.sqlite", ["re10k"], [root])
        scenes = IndexedScenes(root / "clips.sqlite", "train")
        vae = Autoencoder(find_architecture("vae").presets["tiny"])
        indices: Any = [range(n, n + 4) for n in range(0, 4000, 4)]

        def time_batches(name: str, loader: Any, collate: Callable, reference: float = 0) -> float:
            def load_batches() -> list:
                return [collate(batch) for batch in islice(loader, batch_count)]

            with closing(loader):
                return bench.measure_time(name, load_batches, reference, batch_count, in_process=False)

        examples = ExampleDataset(scenes, _draw_eight_frames, (256, 256), 0)
        ours = time_batches("images", load_examples(examples, indices, 1), partial(collate_examples, vae=None))
        baseline = torch.utils.data.DataLoader(peers.ReferenceDataset(root), batch_sampler=indices, num_workers=1)
        time_batches("a plain Pillow loader", (batch for batch in baseline), list, ours)
        cached = replace(examples, latents=compute_latents_key(vae, (256, 256), torch.float32))
        collate_examples([cached[i] for i in range(len(scenes))], vae)
        time_batches("cached latents", load_examples(cached, indices, 1), partial(collate_examples, vae=vae), ours)


def _get_paper_configs(bench: Benchmark, width: int = 320) -> tuple[UNetConfig, VAEConfig]:
    if bench.quick:
        return UNetConfig((128, 128), widths=(32,) * 4, heads=(2,) * 4, blocks=1), VAEConfig(widths=(32,) * 4, blocks=1)
    widths = tuple(width * n for n in (1, 2, 4, 4))
    return UNetConfig(widths=widths, heads=tuple(n // 64 for n in widths)), VAEConfig()


def benchmark_paper_model(bench: Benchmark) -> None:
    """CausNVS at the paper's size: 256x256, a window of 4. Our view includes the pass that fills the cache."""
    steps = 50 if bench.is_cuda and not bench.quick else 4
    c, vae_config = _get_paper_configs(bench)
    unet, vae = bench.create_random_network(UNet, c), bench.create_random_network(Autoencoder, vae_config)
    stream = nanonvs.Stream(unet, vae, steps=steps, capacity=8, **bench.options)
    generate_view = bench.prepare_generation(stream, input_count=1)
    step = bench.time_denoising_step("one denoising step", stream.rollout)
    view = bench.measure_time(f"a new camera to its pixels, {steps} steps", generate_view)
    if not bench.compile:  # it would compile two more graphs
        bench.compare_cached_and_uncached(stream)
    del unet, vae, stream, generate_view
    unet = bench.create_random_network(peers.create_unet, c).to(bench.dtype)
    vae = bench.create_random_network(peers.create_vae, vae_config).to(bench.dtype)
    shapes = (1, 4, c.image_size[1] // 8, c.image_size[0] // 8), (1, *c.text)
    z, text = (torch.randn(shape).to(bench.device, bench.dtype) for shape in shapes)
    t = torch.tensor([500]).to(bench.device)

    def generate_with_diffusers(denoise: Callable, decode: Callable) -> None:
        for _ in range(steps):
            denoise(z, t, text, return_dict=False)
        decode(z, return_dict=False)

    for label, wrap in bench.iterate_peer_variants(is_sampling_step=True):
        denoise, decode = wrap(unet), wrap(vae.decode)
        bench.measure_time(f"diffusers' UNet, one step{label}", partial(denoise, z, t, text, return_dict=False), step)
        generate_view = partial(generate_with_diffusers, denoise, decode)
        bench.measure_time(f"diffusers' UNet for {steps} steps and its VAE{label}", generate_view, view)


def benchmark_training(bench: Benchmark) -> None:
    """A step of the paper's recipe on cached latents: clips of 8 frames, Adam and the EMA."""
    if bench.is_cuda:
        memory = torch.cuda.get_device_properties(bench.device).total_memory
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 0
    c, vae_config = _get_paper_configs(bench, 320 if memory > MIN_TRAINING_MEMORY_BYTES else 128)
    clips = 8 if bench.is_cuda else 1
    vae_config = replace(vae_config, widths=(32,) * 4, blocks=1)  # it only fills the cache
    flags = ["--preset", "paper", "--init", "random", "--size", c.image_size[0], "--batch", clips, "--micro-batch", 8]
    with mock.patch.object(startup, "_load_initial_networks") as load_networks:
        load_networks.side_effect = lambda *_: {"unet": UNet(c), "vae": Autoencoder(vae_config)}
        ours = bench.time_training_step(f"ours, {8 * clips} frames, widths {c.widths[0]} to {c.widths[-1]}", *flags)
        with mock.patch.object(UNet, "create_frame_attention", return_value=None):
            bench.time_training_step("ours without frame attention, as diffusers' UNet", *flags, reference=ours)
    side = c.image_size[0] // 8
    x, text = (torch.randn(8 * clips, *shape).to(bench.device) for shape in ((4, side, side), c.text))
    for label, wrap in bench.iterate_peer_variants():
        step = peers.create_training_step(bench.create_random_network(peers.create_unet, c), x, text, bench.dtype, wrap)
        bench.measure_time(f"a diffusers loop{label}", step, ours)
        del step


def benchmark_metaview_block(bench: Benchmark) -> None:
    """One of the released MetaView's 60 blocks: 960x528, 660 text tokens. diffusers' block has no adapter."""
    c = MMDiTConfig(blocks=1, width=128, heads=1) if bench.quick else MMDiTConfig(blocks=1)
    h, w, text_length = (3, 4, 5) if bench.quick else (33, 60, 660)
    mmdit = devices.prepare_for_inference(bench.create_random_network(MMDiT, c), bench.device, bench.dtype)
    with bench.device:
        z = torch.randn(1, 16, 2 * h, 2 * w)
        text = torch.randn(1, text_length, c.text_width)
        e = torch.randn(1, c.width).to(bench.dtype)
        w2c, K = (torch.eye(n).expand(1, 2, n, n) for n in (4, 3))
        condition = Condition(z, text, torch.randn(1, h, w, c.geometry_width), w2c, K, torch.ones(1, 2, h, w))
    X, C, G = mmdit.embed(z, z.new_ones(1), condition)
    block = mmdit.transformer_blocks[0]
    inputs: Any = X, C, G, e, *mmdit.compute_position_encodings(condition)
    wrap = devices.compile_function if bench.compile else lambda function: function
    ours = bench.measure_time("ours", partial(wrap(block), *inputs))
    bench.measure_time("the equations, one operation each", partial(peers.run_reference_block, block, *inputs), ours)
    block.prope_attn = None
    ours = bench.measure_time("ours without the adapter", partial(wrap(block), *inputs))
    del mmdit, block
    qwen = bench.create_random_network(peers.create_qwen_image, c).to(bench.dtype)
    positions = qwen.pos_embed([[(1, h, w)] * 2], max_txt_seq_len=text_length, device=bench.device)
    for label, wrap in bench.iterate_peer_variants():
        baseline = partial(wrap(qwen.transformer_blocks[0]), X, C, None, e, positions)
        bench.measure_time(f"diffusers' Qwen-Image block{label}", baseline, ours)


BENCHMARKS = {
    "small": benchmark_bundled,
    "sizes": benchmark_sizes,
    "stereo": benchmark_stereo,
    "data": benchmark_data_loading,
    "paper": benchmark_paper_model,
    "training": benchmark_training,
    "metaview": benchmark_metaview_block,
}


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("parts", nargs="*", help=f"of {', '.join(BENCHMARKS)} (default: all), or report")
    add("--device", help="cpu, cuda, mps or xla (default: the best here)")
    add("--precision", choices=["bf16", "fp32"], help="default: bf16 where the hardware has it")
    add("--compile", action=argparse.BooleanOptionalAction, help="ours and the baselines (default: CUDA graphs alone)")
    add("--stereo", type=Path, metavar="PROGRAM", help="the stereo baseline; docs/speed.md gives its interface")
    add("--scenes", type=Path, metavar="DIR", help="for --stereo: a directory of scenes with splits of 2 and 4 inputs")
    add("--quick", action="store_true", help="toy sizes and one run each, as a smoke test")
    add("--out", type=Path, default=Path("device_report.md"), help="for report (default: %(default)s)")
    add("--time-limit", type=float, default=560, metavar="SECONDS", help="for report (default: %(default)s)")
    args = parser.parse_args(argv)
    if args.parts != ["report"] and (unknown := set(args.parts) - set(BENCHMARKS)):
        raise Refusal(f"unknown part {min(unknown)!r}; choose from {', '.join(BENCHMARKS)}")
    args.parts = args.parts or [name for name in BENCHMARKS if name != "stereo" or args.stereo or args.scenes]
    if "stereo" in args.parts and not (args.stereo and args.stereo.is_file() and args.scenes):
        raise Refusal("stereo needs --stereo PROGRAM, a Python file, and --scenes DIR")
    return args


@handle_command_errors
@torch.no_grad()
def main(argv: list[str] | None) -> None:
    bench = Benchmark(parse_args(argv))
    devices.configure_allocator()
    hardware = torch.cuda.get_device_name() if bench.is_cuda else f"{bench.device.type}, {platform.machine()}"
    versions = f"Python {platform.python_version()}; torch {torch.__version__}"
    print(header := f"{hardware}; threads: {torch.get_num_threads()}; {versions}; {bench.dtype}")
    if bench.quick:
        print("--quick: these are toy sizes, and the figures mean nothing")
    if bench.args.parts == ["report"]:
        report = DeviceReport(ROOT, bench.device.type, bench.args.time_limit, bench.quick)
        if failed := report.write(bench.args.out, header):
            raise Refusal(f"{bench.args.out} has the output of these failed stages: {'; '.join(failed)}")
        return print(f"all stages passed: {bench.args.out}")
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, NANONVS_CACHE=cache):
        for name in bench.args.parts:
            print(f"\n{BENCHMARKS[name].__doc__}\n\n| | ms | Relative to ours | Peak MiB |\n| --- | --- | --- | --- |")
            try:
                BENCHMARKS[name](bench)
            except ImportError as error:
                print(f"the remaining rows were not run: {error}")


if __name__ == "__main__":
    main()

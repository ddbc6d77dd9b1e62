"""CausNVS from Python: photos and cameras in, images out, in any order and with bounded memory.

    stream = nanonvs.load()
    stream.observe(photo, nanonvs.Camera(c2w, K, photo.size))
    image = stream.generate(nanonvs.Camera(another_c2w, K, photo.size))

This file adds the autoencoder and the cache's upkeep to `ViewGenerator`. The method is `diffusion.Rollout`.
"""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from camera import Camera, Size
from diffusion import TIMESTEPS, Rollout
from model import UNet
from nanonvs.architectures import create_schedule, get_architecture
from nanonvs.arguments import check_float, check_int
from nanonvs.canvas import MAX_OUTPUT_PIXELS, Canvas, resolve_output_size
from nanonvs.checkpoint import load_networks
from nanonvs.device import accelerate_step, prepare_for_inference
from nanonvs.errors import Refusal
from nanonvs.generator import InputView, ViewGenerator
from nanonvs.models.planes import plane_to_inverse_depth
from nanonvs.models.sweep.network import StereoNet
from nanonvs.point_cloud import DepthMap, find_confident_pixels
from nanonvs.scenes.scale import subsample_depth_map
from vae import Autoencoder, to_float, to_uint8

MIN_STEPS_TO_COMPILE = 20_000  # on a GPU: a minute or two of compiling, against a few milliseconds saved a step
MAX_CACHED_PIXELS = 64 * MAX_OUTPUT_PIXELS  # these two bound the memory
MAX_ATTENDED_PIXELS = 16 * MAX_OUTPUT_PIXELS
BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**21, "mps": 2**19}  # of the sweep's views that are generated at once
DEFAULT_INPUT_COUNT = 64  # inputs that the default cache holds
PAPER_ROLLOUT_LENGTH = 80  # generated views that it also holds, if they are cached


def load(checkpoint: str | Path, **options: Any) -> "Stream":
    networks = load_networks(checkpoint, "unet", "vae")
    return Stream(networks["unet"], networks["vae"], **options)


class Stream(ViewGenerator):
    """The first four options take their defaults from the weights.

    steps: DDIM steps a view.
    window: earlier views that a new view attends to.
    fade: from 0 to 1, how gradually inputs enter and leave the window.
    context_level: the timestep (0 to 1000) at which generated views are cached. At 1000 they are not.
    capacity: views that the cache holds. Default: 64, and 80 more if generated views are cached.
    guidance: classifier-free guidance; 1 is none.
    scale: the scene's typical depth, in the unit of its poses. Default: estimated (see scenes/scale.py).
    depth_hint: a prior for that depth, used when it cannot be measured.
    size: the output's (width, height), or its shorter side. Default: the size of training, or by `photo_size`.
    photo_size: the photos' (width, height). The output gets their aspect ratio, and their size if the weights allow.
    input_count: how many photos will be observed, if known. The default cache then has no unused entries.
    views: how many views will be generated, if known. On a GPU a long run is compiled.
    compile: force compiling on or off.
    """

    def __init__(
        self,
        unet: UNet,
        vae: Autoencoder,
        *,
        steps: int | None = None,
        window: int | None = None,
        fade: float | None = None,
        context_level: int | None = None,
        capacity: int | None = None,
        guidance: float = 1.0,
        scale: float | None = None,
        depth_hint: float | None = None,
        size: Size | int | None = None,
        photo_size: Size | None = None,
        seed: int = 0,
        device: str | torch.device | None = None,
        precision: str | None = None,
        input_count: int | None = None,
        views: int = 0,
        compile: bool | None = None,
    ) -> None:
        self.config = config = unet.config
        canvas = Canvas(resolve_output_size(config, size, photo_size), vae.stride * config.stride)
        super().__init__(canvas, guidance, device, precision)
        self.architecture = get_architecture(unet)
        if self.guidance != 1 and not self.architecture.supports_guidance:
            raise Refusal(f"--guidance must be 1 with the {self.architecture.name} network; --arch paper supports it")
        steps = check_int("steps", config.steps if steps is None else steps, 1, TIMESTEPS)
        fade = check_float("fade", config.fade if fade is None else fade, 0, 1)
        if fade and not all(getattr(layer, "supports_fade", True) for layer in unet.modules()):
            raise Refusal(f"fade must be 0, not {fade}: attention with ray terms is too sharp for a view to fade")
        context_level = config.context_timestep if context_level is None else context_level
        context_level = check_int("context_level", context_level, 0, TIMESTEPS)
        max_capacity = MAX_CACHED_PIXELS // math.prod(self.size)
        if capacity is None:
            capacity = min(DEFAULT_INPUT_COUNT + PAPER_ROLLOUT_LENGTH * (context_level < TIMESTEPS), max_capacity)
            if input_count and context_level == TIMESTEPS:
                capacity = min(capacity, max(input_count, window or config.window))
        capacity = check_int(f"at {self.size[0]}x{self.size[1]}, capacity", capacity, 1, max_capacity)
        self.max_attended_views = MAX_ATTENDED_PIXELS // math.prod(self.size)
        self.max_window = min(capacity, self.max_attended_views)

        unet, vae = (prepare_for_inference(network, self.device, self.dtype) for network in (unet, vae))
        amortizes_compile = views * steps >= MIN_STEPS_TO_COMPILE
        wrap = partial(accelerate_step, device=self.device, compile=compile, amortizes_compile=amortizes_compile)
        self.network = unet
        self.vae = vae
        self._decode = wrap(lambda z: to_uint8(vae.decode(z[None]))[0])
        grid = canvas.network_size[1] // vae.stride, canvas.network_size[0] // vae.stride
        self.rollout = Rollout(
            unet,
            create_schedule(config),
            grid,
            capacity=capacity,
            fade=fade,
            context_timestep=context_level,
            guidance=self.guidance,
            wrap=wrap,
        )
        # The sweep projects each pixel into the cached views, so only their roll matters to it.
        self.rotates_targets = self.rollout.keeps_generated or self.architecture.name != "sweep"
        self.has_depth = isinstance(unet, StereoNet)
        is_batched = not (self.rotates_targets or compile)  # a shorter last batch would be compiled again
        self._max_batch_size = is_batched * BATCH_PIXELS.get(self.device.type, 0) // math.prod(self.size)
        self._pending_inputs: list[InputView] = []  # not yet cached, since later ones may change the scale
        self._cached_inputs: dict[int, InputView] = {}  # by cache entry
        self.configure(steps, min(config.window, capacity) if window is None else window)
        self.reset(scale, depth_hint, seed)

    def configure(self, steps: int, window: int) -> None:
        """Change the steps and the window. The cache stays."""
        steps = check_int("steps", steps, 1, TIMESTEPS)
        self.window = check_int("at this capacity and size, the window", window, 1, self.max_window)
        self.steps = steps
        self.batch_size = max(1, min(self._max_batch_size, self.max_attended_views // self.window))
        self.rollout.configure(self.steps, self.window)

    def generate_together(self, cameras: Sequence[Camera]) -> list[Image.Image]:
        """Views of a known path, denoised at once. Faster on a GPU, but each attends to the others' noisy latents."""
        return list(self.generate_path(cameras, len(cameras)))

    @torch.no_grad()
    def flush_pending_inputs(self, camera: Camera | None = None) -> None:
        """Write the pending inputs to the cache. If nothing else gives the scale, the move to `camera` does.

        Cached keys and values depend on the scale. If it has been revised, the inputs are encoded again, and the
        generated views are discarded.
        """
        if camera:
            self._update_scale([camera], self._list_input_poses())
        scale = self.scale or math.inf  # without a scale, any translation so far is rounding
        if self.rollout.scene_scale not in (scale, math.inf):
            self._pending_inputs = self._list_inputs()
            self._cached_inputs.clear()
            self.rollout.cache.occupied.clear()
        self.rollout.scene_scale = scale
        for pending in self._pending_inputs:
            images, c2w, K = pending.view
            self.rollout.observe(self.vae.encode(to_float(images.to(self.device)))[0], c2w[0], K[0])
            self._cached_inputs[self.rollout.cache.occupied[-1]] = pending
        self._pending_inputs.clear()

    def _clear_views(self, seed: int) -> None:
        self._pending_inputs.clear()
        self._cached_inputs.clear()
        self.rollout.cache.occupied.clear()
        self.rollout.generator.manual_seed(seed)

    def _add_input(self, image: Image.Image, camera: Camera, depth: Tensor | None) -> None:
        view, _ = self.canvas.preprocess_image(image, camera)
        # The crop of a portrait among landscapes shows far less than theirs. The sweep reads a stretched photo as well.
        earlier = self._list_inputs()
        if not self.rotates_targets and earlier and view.K[0].det() > 1.25 * earlier[0].view.K[0].det():
            view = self.canvas.stretch_image(image, camera)
        self._pending_inputs.append(InputView(view, subsample_depth_map(depth)))
        if self.scene_scale.is_final or len(self._pending_inputs) == self.rollout.cache.capacity:
            self.flush_pending_inputs(camera)

    def _list_inputs(self) -> list[InputView]:
        entries = (entry for entry in self.rollout.cache.occupied if entry in self._cached_inputs)
        return [*map(self._cached_inputs.__getitem__, entries), *self._pending_inputs]

    def _generate_pixels(self, cameras: list[Camera]) -> list[Tensor]:
        check_int("at this window and size, views together", len(cameras), 1, self.max_attended_views // self.window)
        if len(cameras) > 1 and self.rollout.keeps_generated and not self.architecture.supports_joint_denoising:
            raise Refusal(
                f"--together: the {self.architecture.name} network cannot attend to noisy views; "
                f"use --arch paper, or --context-level {TIMESTEPS}"
            )
        self.flush_pending_inputs()
        c2w = torch.stack([camera.c2w for camera in cameras])
        K = torch.stack([self.canvas.crop_intrinsics(camera) for camera in cameras])
        return [self._decode(z).cpu() for z in self.rollout.generate_together(c2w, K)]

    @torch.no_grad()
    def _estimate_depth(self, camera: Camera) -> DepthMap:
        """One more pass of the network, whose last extra is each pixel's plane. It does not depend on the latents."""
        self.flush_pending_inputs()
        if not self._cached_inputs:
            raise Refusal("estimate_depth needs a photo: call observe first")
        rollout = self.rollout
        window_size = min(self.window, len(rollout.cache.occupied))
        window, context = rollout.read_window(camera.c2w[None], camera.normalized_K[None], window_size)
        z = torch.zeros(1, 1, self.config.channels, *rollout.grid, device=self.device)
        plane = self.network(z, rollout.timesteps[0], window, context).extras[-1].float().cpu()
        plane = F.interpolate(plane, self.size[::-1], mode="bilinear")[0, 0].clamp(min=0)
        depth = (self.scale or 1.0) / plane_to_inverse_depth(plane)
        entries = [entry for entry in window.views[window.valid > 0].tolist() if rollout.cache.is_input[entry]]
        inputs = [self._cached_inputs[entry].view for entry in entries]
        return DepthMap(depth, find_confident_pixels(depth, camera, inputs))

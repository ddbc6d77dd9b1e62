"""MetaView from Python: one photo in, a distant view out. It is used as `nanonvs.Stream` is.

    model = nanonvs.load(model="metaview")
    model.observe(photo, camera, depth)      # depth is optional
    image = model.generate(another_camera)

MetaView is metric: depth and translations are in metres. Poses in another unit are converted by the scene's scale.
"""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from PIL import Image
from torch import Tensor

from camera import Camera, Size, compute_pose_distance, compute_relative_pose
from diffusion import TIMESTEPS, get_sampling_sigmas, sample_euler
from nanonvs.architectures import Networks, select_architecture
from nanonvs.arguments import check_int
from nanonvs.canvas import Canvas, resolve_output_size
from nanonvs.checkpoint import load_networks
from nanonvs.device import accelerate_step, compile_blocks, pick_device, pick_dtype, prepare_for_inference
from nanonvs.errors import Refusal
from nanonvs.generator import InputView, ViewGenerator
from nanonvs.models.conditioning import (
    build_condition,
    crop_depth,
    extract_source_geometry,
    fill_depth_holes,
    is_valid_depth,
)
from nanonvs.pretrained import released
from nanonvs.scenes.scale import DEPTH_MAPS, METRES, compute_centre_depth, subsample_depth_map
from vae import to_float, to_uint8

MIN_STEPS_TO_COMPILE = 400  # on a GPU, where a step of the released model takes over half a second
MAX_BLOCKS_PER_GRAPH = 16
MAX_METRIC_ERROR = 4  # a depth map that differs from the monocular estimate by a larger factor is not in metres


def load(
    checkpoint: str | Path | None = None,
    backbone: str = released.BACKBONE_SOURCE,
    geometry: str = released.GEOMETRY_SOURCE,
    **options: Any,
) -> "MetaView":
    """One of our checkpoints (default: the bundled one), or a released adapter over `backbone` and `geometry`."""
    path = Path(checkpoint or select_architecture("metaview", None, None).bundled_path)
    if not is_released_adapter(path):
        return MetaView(load_networks(path, "mmdit", "vae", "depth"), **options)
    device = pick_device(str(options["device"]) if options.get("device") else None)
    prior = released.load_prior(geometry)
    if "depth" not in prior:
        raise Refusal(f"{geometry}: it gives no depth; the released adapter needs Depth Anything 3")
    dtype = pick_dtype(device, options.get("precision"))
    networks = released.load_backbone(backbone, device, dtype, adapter=str(checkpoint)) | prior
    return MetaView(cast(Networks, networks), **options)


def is_released_adapter(path: Path) -> bool:
    """Whether this names the released adapter's directory, file or hub repository, and not a nanonvs checkpoint."""
    return path.suffix != ".pt" and (path.suffix == ".safetensors" or not path.is_file())


class EncodedSource(NamedTuple):
    """The frozen networks' outputs for one photo. They serve every step of every view."""

    input: InputView
    latents: Tensor
    texts: list[Tensor]  # the prompt's features, then the empty prompt's
    features: Tensor
    depth: Tensor  # [1, H, W] in metres
    metres_per_unit: float  # of the user's depth map; 1 without one


def create_empty_prompt(width: int, like: Tensor) -> Tensor:
    """The text features of a model that was trained without text: one zero token."""
    return like.new_zeros(len(like), 1, width)


class MetaView(ViewGenerator):
    """The options are those of `nanonvs.Stream`. Of several photos, each view is generated from the nearest."""

    def __init__(
        self,
        networks: Networks,
        *,
        steps: int | None = None,
        guidance: float | None = None,
        scale: float | None = None,
        depth_hint: float | None = None,
        size: Size | int | None = None,
        photo_size: Size | None = None,
        seed: int = 0,
        device: str | torch.device | None = None,
        precision: str | None = None,
        views: int = 0,
        compile: bool | None = None,
    ) -> None:
        mmdit = networks["mmdit"]
        self.config = config = mmdit.config
        if size is None and "text" in networks:
            photo_size = None  # the released model keeps the aspect ratio that it was trained at
        canvas = Canvas(resolve_output_size(config, size, photo_size), 2 * networks["vae"].stride)
        super().__init__(canvas, config.guidance if guidance is None else guidance, device, precision)
        self.steps = check_int("steps", config.steps if steps is None else steps, 1, TIMESTEPS)
        if self.guidance != 1 and "text" not in networks:
            raise Refusal("guidance compares two prompts, and these weights read no prompt; leave it at 1")
        prepared = {name: prepare_for_inference(network, self.device, self.dtype) for name, network in networks.items()}
        self.networks = cast(Networks, prepared)
        self.network = mmdit
        self.vae = self.networks["vae"]
        amortizes_compile = views * self.steps >= MIN_STEPS_TO_COMPILE
        # A deep model's kernels are long, so launch overhead is negligible: compile each block, and record no graph.
        if config.blocks > MAX_BLOCKS_PER_GRAPH and self.device.type != "xla":
            if compile or (compile is None and amortizes_compile and self.device.type == "cuda"):
                compile_blocks(list(mmdit.transformer_blocks), automatic=not compile)
            compile = False
        self.step = accelerate_step(mmdit.predict_velocity, self.device, compile, amortizes_compile)
        self.reset(scale, depth_hint, seed)

    def measure_scale(self) -> float | None:
        if not self.sources:
            raise Refusal("MetaView needs a photo: call observe first")
        super().measure_scale()
        self.scene_scale.assume_metres(self.sources[0].depth[0].cpu())
        return self.scale

    def compute_pivot_depth(self) -> float:
        """The depth at the centre of the first photo, in the poses' unit. The scale is final afterwards."""
        super().compute_pivot_depth()
        source = self.sources[0]
        return compute_centre_depth(source.depth[0].cpu()) / self._compute_metres_per_unit(source)

    def find_nearest_source(self, c2w: Tensor) -> int:
        distances = compute_pose_distance(torch.stack(self._list_input_poses()), c2w, self.scale or 1.0)
        return int(distances.round(decimals=4).argmin())

    def _compute_metres_per_unit(self, source: EncodedSource) -> float:
        """The length of the poses' unit, consistent with this source's depth."""
        if self.scale_source == (METRES if source.input.depth is None else DEPTH_MAPS):
            return source.metres_per_unit
        return float(source.depth.cpu().log().mean().exp()) / (self.scale or 1.0)

    def _clear_views(self, seed: int) -> None:
        self.sources: list[EncodedSource] = []
        self.generator = torch.Generator().manual_seed(seed)

    def _list_inputs(self) -> list[InputView]:
        return [source.input for source in self.sources]

    @torch.no_grad()
    def _add_input(self, image: Image.Image, camera: Camera, depth: Tensor | None) -> None:
        view, box = self.canvas.preprocess_image(image, camera)
        given = crop_depth(depth, box, self.canvas.network_size)[None]
        images = to_float(view.images.to(self.device))
        latents = self.vae.encode(images)
        self._unload_external_models()
        features, estimate = extract_source_geometry(self.networks, images, latents, torch.zeros_like(images[:, 0]))
        self._unload_external_models()
        if "text" in self.networks:
            texts = [self.networks["text"](images, prompt) for prompt in (released.PROMPT, "")]
        else:
            texts = [create_empty_prompt(self.config.text_width, latents)]
        self._unload_external_models()
        # The user's depth takes precedence, and the estimate fills its holes. If it cannot be metres, it is rescaled.
        filled, ratio = fill_depth_holes(given, estimate.cpu())
        metres_per_unit = 1.0 if 1 / MAX_METRIC_ERROR < ratio < MAX_METRIC_ERROR else 1 / float(ratio)
        metres = (filled * metres_per_unit).to(self.device)
        observed = InputView(view, subsample_depth_map(depth) if is_valid_depth(given).any() else None)
        self.sources.append(EncodedSource(observed, latents, texts, features, metres, metres_per_unit))

    def _unload_external_models(self) -> None:
        """Large external networks are loaded one at a time beside the transformer, to fit one 80 GB GPU."""
        for network in self.networks.values() if "text" in self.networks else ():
            if isinstance(network, released.ExternalModel):
                network.unload_model()

    @torch.no_grad()
    def _generate_pixels(self, cameras: list[Camera]) -> list[Tensor]:
        check_int("for MetaView, together", len(cameras), 1, 1)
        [camera] = cameras
        source = self.sources[self.find_nearest_source(camera.c2w)]
        view = source.input.view
        pose = compute_relative_pose(view.c2w, camera.c2w, 1 / self._compute_metres_per_unit(source))
        K = torch.stack([self.canvas.crop_intrinsics(camera), view.K[0]])[None]
        geometry = [t.float().to(self.device) for t in (source.depth, pose, K, torch.zeros(1))]  # scale 0: in metres
        prompted, *unprompted = (
            partial(self.step, condition=build_condition(source.latents, text, source.features, *geometry))
            for text in source.texts
        )
        noise = torch.randn(source.latents.shape, generator=self.generator).to(self.device)
        sigmas = get_sampling_sigmas(self.steps, noise[0, 0].numel() // 4)
        z = sample_euler(prompted, noise, sigmas, next(iter(unprompted), None), self.guidance)
        return [to_uint8(self.vae.decode(z))[0]]

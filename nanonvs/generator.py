"""The Python interface that both models share: `observe` and `generate`, in the user's units, sizes and roll."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from camera import Camera, transform_points
from nanonvs.arguments import ImageLike, check_camera, check_float, check_int, convert_depth, convert_image
from nanonvs.canvas import Canvas
from nanonvs.device import pick_device, pick_dtype
from nanonvs.errors import Refusal
from nanonvs.point_cloud import DepthMap
from nanonvs.roll import build_upright_camera, find_roll, rotate_image, rotate_upright
from nanonvs.scenes.scale import ScaleEstimate, SceneScale, estimate_pixel_depth
from nanonvs.scenes.scene import MAX_FRAMES, Views, to_tensor

MIN_SCALE, MAX_SCALE = 1e-12, 1e12
MIN_SEED, MAX_SEED = -(2**63), 2**63 - 1
MAX_GUIDANCE = 100
PRECISIONS = ("bf16", "fp32")


class InputView(NamedTuple):
    view: Views  # one view, as the networks see it
    depth: Tensor | None  # the user's depth map, subsampled: evidence for the scale


class ViewGenerator(ABC):
    rotates_targets = True  # whether a rolled target is generated upright (see roll.py)
    batch_size = 1  # views of a known path that are generated at once by default
    has_depth = False

    def __init__(
        self, canvas: Canvas, guidance: float, device: str | torch.device | None, precision: str | None
    ) -> None:
        self.canvas = canvas
        self.size = canvas.size
        self.guidance = check_float("guidance", guidance, -MAX_GUIDANCE, MAX_GUIDANCE)
        self.device = pick_device(None if device is None else str(device))
        if precision not in (None, *PRECISIONS):
            raise Refusal(f"precision must be {' or '.join(PRECISIONS)}, not {precision!r}")
        self.dtype = pick_dtype(self.device, precision)

    @abstractmethod
    def _clear_views(self, seed: int) -> None: ...

    @abstractmethod
    def _add_input(self, image: Image.Image, camera: Camera, depth: Tensor | None) -> None: ...

    @abstractmethod
    def _list_inputs(self) -> list[InputView]:
        """Oldest first."""

    @abstractmethod
    def _generate_pixels(self, cameras: list[Camera]) -> list[Tensor]:
        """uint8 [3, H, W] for each camera, at the canvas's network size."""

    def reset(self, scale: float | None = None, depth_hint: float | None = None, seed: int = 0) -> None:
        """Discard all views, to start on another scene."""
        scale, depth_hint = (
            None if value is None else check_float(name, value, MIN_SCALE, MAX_SCALE)
            for name, value in (("scale", scale), ("depth_hint", depth_hint))
        )
        self._clear_views(check_int("seed", seed, MIN_SEED, MAX_SEED))
        self.scene_scale = SceneScale(scale, depth_hint)
        self._has_new_inputs = False
        self._previous_target: list[Tensor] = []

    @property
    def scale(self) -> float | None:
        """The scene's typical depth in the poses' unit, as estimated so far. Setting it overrides the estimate."""
        return self.scene_scale.estimate.depth if self.scene_scale.estimate else None

    @scale.setter
    def scale(self, depth: float) -> None:
        depth = check_float("scale", depth, MIN_SCALE, MAX_SCALE)
        self.scene_scale.estimate = ScaleEstimate(depth, "the given scale", is_final=True)

    @property
    def scale_source(self) -> str | None:
        return self.scene_scale.estimate.source if self.scene_scale.estimate else None

    def measure_scale(self) -> float | None:
        """Update the scale from the inputs now, rather than at the next `generate`."""
        if self._has_new_inputs and not self.scene_scale.is_final:
            self.scene_scale.update_from_inputs(self._stack_inputs(), [each.depth for each in self._list_inputs()])
        self._has_new_inputs = False
        return self.scale

    def compute_pivot_depth(self) -> float:
        """The depth that a named path turns around, in the poses' unit. The scale is final afterwards."""
        self.measure_scale()
        return self.scene_scale.finalize(torch.stack(self._list_input_poses()))

    def locate_point(self, direction: Tensor) -> Tensor:
        """The world point [3] that the first input sees along `direction` [3], in its frame and at depth 1."""
        views = self._stack_inputs()
        depth = estimate_pixel_depth(views, (views.K[0] @ direction)[:2]) or self.compute_pivot_depth()
        return transform_points(views.c2w[0], depth * direction[None])[0]

    def observe(
        self, image: ImageLike | Sequence[ImageLike], camera: Camera | Sequence[Camera], depth: Any = None
    ) -> None:
        """Add a photo with its camera, or a list of each.

        image: a PIL image, or an array or tensor [H, W, 3] or [3, H, W], uint8 or float from 0 to 1.
        depth: [H, W], [1, H, W] or [H, W, 1], in the poses' unit. 0 and NaN are holes.
        """
        rows: list[Any] = (
            [(image, camera, depth)] if not isinstance(camera, list | tuple) else _zip_inputs(image, camera, depth)
        )
        checked = [(convert_image(x, check_camera(c)), c, convert_depth(d)) for x, c, d in rows]
        for image, camera, depth in checked:
            self._has_new_inputs = True
            angle = find_roll(camera.c2w, self._list_input_poses())
            self._add_input(*rotate_upright(image, camera, depth, angle, self.size))

    def plan_path(self, cameras: Sequence[Camera]) -> None:
        """Announce the cameras to be generated. If the inputs do not give the scale, it is guessed from all of them."""
        if not isinstance(cameras, Sequence):
            raise Refusal(f"cameras must be a list, not {type(cameras).__name__}")
        targets = [check_camera(camera).c2w for camera in cameras]
        self.measure_scale()
        if poses := self._list_input_poses() or targets[:1]:
            self.scene_scale.update_from_path(torch.stack(poses), torch.stack(targets or poses))

    def generate(self, camera: Camera | Sequence[Camera], as_tensor: bool = False) -> Any:
        """The view from `camera.cropped(self.size)`: a PIL image, or with `as_tensor` float [3, H, W] from 0 to 1.

        A list of cameras is a known path, and gives a list of images or a tensor [N, 3, H, W].
        """
        if isinstance(camera, list | tuple) and camera:
            images = list(self.generate_path(camera))
            return torch.stack(list(map(to_tensor, images))) / 255 if as_tensor else images
        [image] = self._generate_images([check_camera(camera)])
        return to_tensor(image) / 255 if as_tensor else image

    def generate_path(self, cameras: Sequence[Camera], together: int | None = None) -> Iterator[Image.Image]:
        """The views of a known path (see `plan_path`), generated `together` at a time as the iterator advances."""
        batch_size = self.batch_size if together is None else check_int("together", together, 1, MAX_FRAMES)
        self.plan_path(cameras)
        for batch in batched(cameras, batch_size):  # noqa: B911
            yield from self._generate_images(batch)

    def estimate_depth(self, camera: Camera) -> DepthMap:
        """The depth of the view that `generate(camera)` gives, and the pixels at which two inputs confirm it."""
        self.check_has_depth("estimate_depth")
        self._update_scale([check_camera(camera)], self._list_input_poses())
        return self._estimate_depth(camera.cropped(self.size))

    def check_has_depth(self, feature: str) -> None:
        if not self.has_depth:
            raise Refusal(f"{feature}: these weights estimate no depth of a new view; the default sweep network does")

    def _estimate_depth(self, camera: Camera) -> DepthMap:
        raise NotImplementedError

    def _generate_images(self, cameras: Sequence[Camera]) -> Iterator[Image.Image]:
        input_poses = self._list_input_poses()
        self._update_scale(cameras, input_poses)
        sources = [
            build_upright_camera(camera.cropped(self.size), angle, self.size, cover=True)
            if self.rotates_targets and (angle := find_roll(camera.c2w, input_poses))
            else camera
            for camera in cameras
        ]
        for pixels, source, target in zip(self._generate_pixels(sources), sources, cameras, strict=True):
            image = self.canvas.postprocess_image(pixels)
            if source is not target:
                image = rotate_image(image, source, target.cropped(self.size), Image.Resampling.BICUBIC)
            yield image

    def _update_scale(self, targets: Sequence[Camera], input_poses: list[Tensor]) -> None:
        self.measure_scale()
        for target in targets:
            if earlier := input_poses + self._previous_target:
                self.scene_scale.update_from_move(torch.stack(earlier), target.c2w)
            self._previous_target = [target.c2w]

    def _stack_inputs(self) -> Views:
        return Views(*map(torch.cat, zip(*(each.view for each in self._list_inputs()), strict=True)))

    def _list_input_poses(self) -> list[Tensor]:
        return [each.view.c2w[0] for each in self._list_inputs()]


def _zip_inputs(images: Any, cameras: Sequence[Any], depths: Any) -> list[tuple[Any, Any, Any]]:
    depths = [None] * len(cameras) if depths is None else depths
    lists = [list(each) if np.iterable(each) else [each] for each in (images, depths)]
    for name, each in zip(("image", "depth"), lists, strict=True):
        if len(each) != len(cameras):
            raise Refusal(f"{name} must have one entry for each of the {len(cameras)} cameras, not {len(each)}")
    return list(zip(lists[0], cameras, lists[1], strict=True))

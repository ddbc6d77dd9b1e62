"""What all tabs share: a model that has observed the inputs, and a map of its views. Independent of the browser."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from camera import Camera, compute_relative_pose
from nanonvs.causnvs import Stream
from nanonvs.inference import Model
from nanonvs.metaview import MetaView
from nanonvs.roll import align_rolls
from nanonvs.scenes.scene import Scene, to_image

THUMBNAIL_SIZE = (64, 64)
MAP_WIDTH, MAP_HEIGHT = 320, 160
MAP_CELL_SIZE = 32  # of a generated view's thumbnail below the map
INPUT_COLOUR = "#1c7ed6"
GENERATED_COLOUR = "#adb5bd"
WINDOW_COLOUR = "#f76707"


class Settings(NamedTuple):
    steps: int
    window: int


class Cancelled(Exception):
    """Raised before a denoising step. The cache is unchanged."""


class Session:
    """Views have indices: input i has index i, and a generated view has that of its cache entry."""

    defaults: Settings
    max_window = 1
    draft_model: Stream | None = None  # the same weights at a smaller size, used while the camera moves

    def __init__(self, model: Model, scene: Scene, inputs: list[int], scene_depth: float) -> None:
        self.size = model.size
        self.inputs = inputs
        self.scene_depth = scene_depth
        self.poses = align_rolls(scene.c2w[inputs])
        self.K = scene.K[inputs[0]]
        self.thumbnails = dict(enumerate(map(to_image, scene.views(inputs, THUMBNAIL_SIZE).images)))  # by index
        self._is_cancelled: Callable[[], bool] = lambda: False

    def build_camera(self, c2w: Tensor) -> Camera:
        return Camera(c2w, self.K, (1, 1)).cropped(self.size)

    def render_view(
        self, c2w: Tensor, settings: Settings, is_draft: bool = False, is_cancelled: Callable[[], bool] = lambda: False
    ) -> tuple[Image.Image, list[int]]:
        """The image, and the indices of the views that it attended to. Raises `Cancelled` once `is_cancelled()`."""
        self._is_cancelled = is_cancelled
        return self._generate_view(self.build_camera(c2w), settings, is_draft)

    def _generate_view(self, camera: Camera, settings: Settings, is_draft: bool) -> tuple[Image.Image, list[int]]:
        raise NotImplementedError

    def _make_cancellable(self, step: Callable) -> Callable:
        def run_step(*args: Any, **kwargs: Any) -> Any:
            if self._is_cancelled():
                raise Cancelled
            return step(*args, **kwargs)

        return run_step

    def get_generated_poses(self) -> dict[int, Tensor]:
        """The c2w of each cached generated view by index, oldest first."""
        return {}

    def evict_generated_views(self) -> None:
        pass

    def draw_map(self, c2w: Tensor, window: list[int]) -> Image.Image:
        """The cameras from above, and below them the thumbnails of the generated views."""
        generated = self.get_generated_poses()
        column_count = MAP_WIDTH // MAP_CELL_SIZE
        row_count = math.ceil(len(generated) / column_count)
        canvas = Image.new("RGB", (MAP_WIDTH, MAP_HEIGHT + MAP_CELL_SIZE * row_count), "white")
        draw = ImageDraw.Draw(canvas)

        views = dict(enumerate(self.poses)) | generated | {None: c2w}
        poses = compute_relative_pose(self.poses[0], torch.stack(list(views.values())), self.scene_depth)
        flip = torch.tensor([1, -1])  # x to the right, z up
        size = torch.tensor([MAP_WIDTH, MAP_HEIGHT])
        centres = poses[:, [0, 2], 3] * flip
        low, high = centres.amin(0), centres.amax(0)
        centres = (centres - (low + high) / 2) * ((size - 40) / (high - low).clamp(min=0.1)).min() + size / 2
        tips = centres + 14 * poses[:, [0, 2], 2] * flip
        for index, centre, tip in zip(views, centres.tolist(), tips.tolist(), strict=True):
            colour = "black" if index is None else GENERATED_COLOUR if index in generated else INPUT_COLOUR
            draw.line([*centre, *tip], colour, 2)
            draw.circle(centre, 3, colour)
            if index in window:
                draw.circle(centre, 7, outline=WINDOW_COLOUR, width=2)

        for i, index in enumerate(generated):
            thumbnail = self.thumbnails[index].resize((MAP_CELL_SIZE - 4, MAP_CELL_SIZE - 4))
            framed = ImageOps.expand(thumbnail, 2, WINDOW_COLOUR if index in window else "white")
            canvas.paste(framed, (i % column_count * MAP_CELL_SIZE, MAP_HEIGHT + i // column_count * MAP_CELL_SIZE))
        return canvas


class CausNVSSession(Session):
    """The inputs must fit the cache, so that input i has cache entry i."""

    def __init__(
        self, model: Stream, scene: Scene, inputs: list[int], scene_depth: float, draft_model: Stream | None
    ) -> None:
        super().__init__(model, scene, inputs, scene_depth)
        self.model = model
        self.draft_model = draft_model
        self.defaults = Settings(model.steps, model.window)
        self.max_window = model.max_window
        for stream in filter(None, (model, draft_model)):
            stream.scale = scene_depth
            stream.flush_pending_inputs()
            stream.rollout.step = self._make_cancellable(stream.rollout.step)
        self.cache = model.rollout.cache

    def _generate_view(self, camera: Camera, settings: Settings, is_draft: bool) -> tuple[Image.Image, list[int]]:
        stream = self.draft_model if is_draft and self.draft_model else self.model
        stream.configure(*settings)
        image = stream.generate(camera)
        if not self.cache.is_input[newest := self.cache.occupied[-1]]:
            self.thumbnails[newest] = ImageOps.fit(image, THUMBNAIL_SIZE)
        window = stream.rollout.last_window
        return image, window.views[window.valid > 0].tolist()

    def get_generated_poses(self) -> dict[int, Tensor]:
        return {entry: self.cache.c2w[entry] for entry in self.cache.occupied if not self.cache.is_input[entry]}

    def evict_generated_views(self) -> None:
        self.cache.occupied[:] = [entry for entry in self.cache.occupied if self.cache.is_input[entry]]


class MetaViewSession(Session):
    """MetaView has no cache. It generates each view from the nearest input."""

    def __init__(self, model: MetaView, scene: Scene, inputs: list[int], scene_depth: float) -> None:
        super().__init__(model, scene, inputs, scene_depth)
        self.model = model
        self.defaults = Settings(model.steps, 1)
        model.step = self._make_cancellable(model.step)

    def _generate_view(self, camera: Camera, settings: Settings, is_draft: bool) -> tuple[Image.Image, list[int]]:
        self.model.steps = settings.steps
        return self.model.generate(camera), [self.model.find_nearest_source(camera.c2w)]

"""The one scene type that every reader returns, and its photos as network inputs."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from camera import Camera, Size, check_cameras, compute_centre_crop
from nanonvs.errors import Refusal
from nanonvs.scenes.photos import resize_bicubic

MAX_FRAMES = 50_000
OUTLIER_DISTANCE_RATIO = 8  # times as far from the medoid as all the other cameras
MAX_COORDINATE = 1e15
FOCAL_RANGE = (1e-3, 1e3)  # normalized
NO_FILE = "(no file)"  # in `Scene.files`, for a camera that names no photo
# A c2w times this, column by column, converts between OpenGL and OpenCV axes.
OPENGL_AXIS_SIGNS = torch.tensor([1.0, -1.0, -1.0, 1.0], dtype=torch.float64)


class Views(NamedTuple):
    images: Tensor  # [V, 3, H, W] uint8
    c2w: Tensor  # [V, 4, 4] float64
    K: Tensor  # [V, 3, 3] normalized K of the crop, float64


@dataclass(eq=False)
class Scene:
    """Cameras, and the means to read their photos. Frames keep the order and the unit of their source."""

    name: str
    files: list[str]  # each frame's photo, as messages name it
    c2w: Tensor  # [N, 4, 4] float64, OpenCV axes. All NaN where the pose was lost
    K: Tensor  # [N, 3, 3] normalized K, float64
    present: list[int]  # the frames that have a photo and a pose, in capture order
    # Opens these frames' photos. Given a side in pixels, it may return smaller copies, down to that.
    photos: Callable[[Sequence[int], int | None], Iterable[Image.Image]]
    depth: Callable[[int], Tensor | None] = lambda frame: None  # z [H, W] in the poses' unit, 0 in holes
    depth_hint: float | None = None  # the typical depth, by the format's own bounds or points
    sizes: Sequence[Size] = ()  # of each photo, where the camera file declares them
    read_stored_size: Callable[[int], Size] | None = None  # if it is known without decoding the photo
    find_8_bit_depth_maps: Callable[[], list[int]] = list  # the frames whose map `depth` ignores
    get_fingerprint: Callable[[], bytes] = bytes  # changes when the photos or depth maps do
    directory: Path | None = None  # where its splits are, if not beside the camera file
    notes: list[str] = field(default_factory=list)  # the reader's decisions, for `list_warnings`

    def __post_init__(self) -> None:
        lost = self.c2w.isnan().flatten(1).all(1)
        self.lost = set(lost.nonzero()[:, 0].tolist())
        self.posed = (~lost).nonzero()[:, 0].tolist()
        if not self.posed:
            raise Refusal(f"{self.name}: every pose is marked as lost")
        c2w, K = self.c2w, self.K
        if self.lost:  # lost frames keep their indices, which splits refer to
            self.present = [i for i in self.present if i not in self.lost]
            c2w, K = (torch.where(lost[:, None, None], torch.eye(m.shape[1]), m) for m in (c2w, K))
        check_cameras(c2w, K, self.name)
        if (coordinate := np.abs(c2w.numpy()).max()) > MAX_COORDINATE:
            raise Refusal(f"{self.name}: a camera's coordinate is {coordinate:.3g}, above {MAX_COORDINATE:g}")
        focals = K.numpy()[:, [0, 1], [0, 1]]
        for focal in focals[(focals <= FOCAL_RANGE[0]) | (focals >= FOCAL_RANGE[1])]:
            raise Refusal(f"{self.name}: normalized focal length {focal:.3g} is outside {FOCAL_RANGE} (wrong unit?)")

    def check_posed(self, frame: int) -> None:
        if frame in self.lost:
            raise Refusal(f"{self.name}: the pose of frame {frame} ({self.files[frame]}) is marked as lost")

    def camera(self, frame: int) -> Camera:
        """A frame's camera, for a 1 x 1 image: its photo is not opened."""
        self.check_posed(frame)
        return Camera(self.c2w[frame], self.K[frame], (1, 1))

    def get_image_size(self, frame: int) -> Size:
        """Of a frame's photo, as `photos` gives it in full."""
        return self.read_stored_size(frame) if self.read_stored_size else next(iter(self.photos([frame], None))).size

    def find_outliers(self) -> list[int]:
        """The frames that lie far from all the others."""
        return [self.posed[i] for i in find_outliers(self.c2w[self.posed])]

    def list_warnings(self) -> list[str]:
        """The notes and the defects of this scene, one line each."""
        lines = list(self.notes)
        for frames, defect in (
            (sorted(set(self.posed) - set(self.present)), "missing photos"),
            (sorted(self.lost), "left out, since their poses are marked as lost"),
            (self.find_outliers(), "far from the other cameras, and perhaps misplaced"),
            (self.find_8_bit_depth_maps(), "depth maps ignored, since 8 bits do not hold a depth"),
        ):
            if frames:
                first = f"frame {frames[0]} ({self.files[frames[0]]})"
                lines.append(f"{defect}: {len(frames)} of {len(self.files)}, {'such as ' * (len(frames) > 1)}{first}")
        return lines

    def views(self, frames: Sequence[int], size: Size) -> Views:
        """Photos and intrinsics, cropped together."""
        if len(frames) == 0:
            raise Refusal(f"{self.name}: no photo to load")
        for frame in frames:
            self.check_posed(frame)
        K, boxes = compute_centre_crop(self.K[list(frames)], size)
        photos = self.photos(frames, max(size))
        images = [crop_and_resize(photo, box, size) for photo, box in zip(photos, boxes, strict=True)]
        return Views(torch.stack(images), self.c2w[list(frames)], K)

    def load_readable_views(self, frames: Sequence[int], size: Size) -> tuple[list[int], Views]:
        """`views` of those frames whose photos decode. It fails only if none does."""
        try:
            return list(frames), self.views(frames, size)
        except Refusal:
            readable = {}
            for frame in frames:
                with suppress(Refusal):
                    readable[frame] = self.views([frame], size)
            if not readable:
                raise
            return list(readable), Views(*map(torch.cat, zip(*readable.values(), strict=True)))


def find_outliers(c2w: Tensor) -> list[int]:
    """The indices of the poses [N, 4, 4] that lie far from the rest: at most a third of them."""
    positions = c2w[:, :3, 3]
    n = len(c2w)
    if n < 3:
        return []
    subset = positions[:: -(-n // 200)]
    medoid = subset[(subset[:, None] - subset).norm(dim=2).sum(1).argmin()]
    distances, order = (positions - medoid).norm(dim=1).sort()
    for i in range(n - n // 3, n):
        # The second comparison excludes a stationary camera, relative to which every other is far.
        if distances[i] > OUTLIER_DISTANCE_RATIO * distances[i - 1] > 1e-4 * distances[i]:
            return sorted(order[i:].tolist())
    return []


def crop_and_resize(
    photo: Image.Image, box: Tensor, size: Size, filter: Image.Resampling = Image.Resampling.BICUBIC
) -> Tensor:
    """The `box` of a photo (see `camera.compute_centre_crop`), resized to uint8 [3, H, W]."""
    pixels: Any = tuple(min(max(x, 0), 1) * n for x, n in zip(box.tolist(), photo.size * 2, strict=True))
    if filter == Image.Resampling.BICUBIC and all(abs(x - round(x)) < 0.02 for x in pixels):
        return resize_bicubic(photo.crop(pixels), size).permute(2, 0, 1)[:3]  # faster, but only for whole pixels
    return to_tensor(photo.resize(size, filter, pixels))


def to_tensor(image: Image.Image) -> Tensor:
    """An RGB image to uint8 [3, H, W]."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def to_image(image: Tensor) -> Image.Image:
    """uint8 [3, H, W] to an image."""
    return Image.fromarray(image.permute(1, 2, 0).cpu().numpy())

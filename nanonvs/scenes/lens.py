"""Lens distortion, and undistorting a photo to its pinhole K."""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
from PIL import Image

UNDISTORT_ADVICE = "undistort the photos first, as with `colmap image_undistorter`"
NEGLIGIBLE_PIXELS = 0.5  # resampling would blur a photo by more than a smaller shift misplaces it


class Distortion(NamedTuple):
    """OpenCV's rational model, and the division model. Each format's own models are special cases."""

    numerator: tuple[float, ...] = ()  # factors of r², r⁴, ... in the radial scale
    denominator: tuple[float, ...] = ()
    tangential: tuple[float, float] = (0.0, 0.0)
    division: float = 0.0

    def __bool__(self) -> bool:
        return any((*self.numerator, *self.denominator, *self.tangential, self.division))

    def apply(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The distorted coordinates of the rays (x, y, 1)."""
        r2 = x * x + y * y
        p1, p2 = self.tangential
        scale = np.polyval([*self.numerator[::-1], 1], r2) / np.polyval([*self.denominator[::-1], 1], r2)
        scale = scale * 2 / (1 + np.sqrt((1 - 4 * self.division * r2).clip(0)))
        return x * scale + 2 * p1 * x * y + p2 * (r2 + 2 * x * x), y * scale + 2 * p2 * x * y + p1 * (r2 + 2 * y * y)


def _distort_points(points: np.ndarray, K: np.ndarray, distortion: Distortion) -> np.ndarray:
    """Undistorted to distorted points [..., 2], in normalized image coordinates."""
    focal, centre = K.diagonal()[:2], K[:2, 2]
    with np.errstate(all="ignore"):
        return np.stack(distortion.apply(*np.moveaxis((points - centre) / focal, -1, 0)), -1) * focal + centre


def compute_max_displacement(K: np.ndarray, distortion: Distortion) -> float:
    """How far the lens moves a point, as a fraction of the image's side. K is normalized."""
    grid = np.mgrid[:5, :5].T / 4
    return float(np.abs(_distort_points(grid, K, distortion) - grid).max())


def undistort_image(image: Image.Image, K: np.ndarray, distortion: Distortion, side: int | None = None) -> Image.Image:
    """What the pinhole with normalized K would see. Where that is past the photo's edge, the edge is repeated.

    With `side`, the image will be reduced to that shorter side, where a small shift no longer shows.
    """
    shift = compute_max_displacement(K, distortion) * max(image.size)
    if shift * min(1, (side or math.inf) / min(image.size)) < NEGLIGIBLE_PIXELS:
        return image
    # Pillow maps each cell of a mesh bilinearly. That errs by about 3 shift / cells², which is held to 0.1 pixel.
    cells = min(math.ceil(math.sqrt(30 * shift)) + 4, *image.size)
    xs, ys = (np.linspace(0, n, cells + 1).round().astype(int).tolist() for n in image.size)
    size = np.array(image.size)
    grid = np.stack(np.meshgrid(xs, ys), -1) / size
    source = (_distort_points(grid, K, distortion) * size).clip(0, size - 1e-3).tolist()
    mesh = []
    for i, j in product(range(cells), repeat=2):
        corners = *source[i][j], *source[i + 1][j], *source[i + 1][j + 1], *source[i][j + 1]
        mesh.append(((xs[j], ys[i], xs[j + 1], ys[i + 1]), corners))
    is_depth = image.mode == "F"  # blending depths would invent surfaces between near and far
    resample = Image.Resampling.NEAREST if is_depth else Image.Resampling.BICUBIC
    return image.transform(image.size, Image.Transform.MESH, mesh, resample)

"""Depth maps: 16-bit images, float TIFFs and .npy arrays, converted to the poses' unit."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanonvs.errors import Refusal
from nanonvs.scenes.photos import open_array, open_image_file

MILLIMETRES_PER_METRE = 1000
INVALID_16_BIT_VALUE = 65535
# A float map is in millimetres if its median exceeds both limits. In the poses' own unit, a scene is about 1 to 300
# camera steps deep, and so 1,000 or more in millimetres.
MAX_DEPTH_IN_POSE_UNITS = 50
MAX_DEPTH_IN_CAMERA_STEPS = 300


class DepthFiles(NamedTuple):
    """Each frame's depth map, and the stored values per unit of the poses."""

    paths: Sequence[str | None] = ()
    integer_scale: float = MILLIMETRES_PER_METRE
    float_scale: float | None = None  # None: `integer_scale` as in nerfstudio, or 1, as the values suggest

    def read_map(self, path: Path, c2w: Tensor) -> Tensor:
        """z [H, W] in the unit of the scene's poses `c2w` [N, 4, 4], 0 in holes."""
        if has_8_bits(path):
            raise Refusal(f"{path}: it has 8 bits per channel; expected a 16-bit PNG, a float TIFF or an .npy array")
        if path.suffix.lower() == ".npy":
            values = open_array(path).squeeze()
        else:
            with open_image_file(path, path) as image:
                values = np.array(image)
        if values.ndim != 2:
            raise Refusal(f"{path}: expected a depth map of shape [H, W], got {list(values.shape)}")
        depth = torch.from_numpy(np.array(values, np.float32)).nan_to_num_(0, 0, 0).clamp_(min=0)
        if values.dtype.kind != "f":
            return torch.where(depth == INVALID_16_BIT_VALUE, 0, depth / self.integer_scale)
        camera_step = float(c2w[:, :3, 3].diff(dim=0).norm(dim=1).nanmedian().nan_to_num())
        limit = max(MAX_DEPTH_IN_POSE_UNITS, MAX_DEPTH_IN_CAMERA_STEPS * camera_step)
        is_large = 2 * (depth > limit).sum() > depth.count_nonzero()  # the median's comparison, without a sort
        return depth / (self.float_scale or (self.integer_scale if is_large else 1))


def has_8_bits(path: Path) -> bool:
    """Whether a depth map was saved as an ordinary image, which loses its unit. A damaged file gives False."""
    with suppress(Refusal):
        if path.suffix.lower() == ".npy":
            return open_array(path).itemsize == 1
        with open_image_file(path, path) as image:
            return not image.mode.startswith(("I", "F"))
    return False

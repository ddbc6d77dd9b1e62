"""The default matchers of TSED and DMD, from OpenCV. Scores from different matchers do not compare.

Both take two images as uint8 [3, H, W].
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from camera import get_pixel_centres
from nanonvs.errors import import_optional

CYCLE_ERROR_SCALE = 0.01  # of the image's size


def _to_greyscale(image: Tensor) -> np.ndarray:
    cv2 = import_optional("cv2", "metrics")
    return cv2.cvtColor(image.permute(1, 2, 0).contiguous().numpy(), cv2.COLOR_RGB2GRAY)


def opencv_sift(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Matching points [M, 2] in pixels. They are not verified by geometry, since TSED measures that."""
    cv2 = import_optional("cv2", "metrics")
    # COLMAP's contrast threshold and ratio test, and the edge threshold of TSED's authors.
    sift = cv2.SIFT_create(contrastThreshold=0.02, edgeThreshold=30, enable_precise_upscale=True)
    points_a, descriptors_a = sift.detectAndCompute(_to_greyscale(a), None)
    points_b, descriptors_b = sift.detectAndCompute(_to_greyscale(b), None)
    if min(len(points_a), len(points_b)) < 2:
        return torch.zeros(0, 2), torch.zeros(0, 2)
    distance = torch.cdist(torch.from_numpy(descriptors_a), torch.from_numpy(descriptors_b))
    (best, second), (nearest, _) = (t.T for t in distance.topk(2, largest=False))
    is_match = (best < 0.8 * second) & (distance.argmin(0)[nearest] == torch.arange(len(nearest)))
    xy_a, xy_b = (torch.tensor([p.pt for p in points]) + 0.5 for points in (points_a, points_b))  # centres at halves
    return xy_a[is_match], xy_b[nearest[is_match]]


def opencv_dis(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The flow [2, H, W] from a to b in pixels, and the covisibility [H, W] in [0, 1] of each pixel of a in b.

    DIS does not estimate covisibility, so it comes from the forward-backward error of the flow.
    """
    cv2 = import_optional("cv2", "metrics")
    dis = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    grey_a, grey_b = _to_greyscale(a), _to_greyscale(b)
    forward, backward = (torch.from_numpy(dis.calc(x, y, None)) for x, y in ((grey_a, grey_b), (grey_b, grey_a)))
    h, w, _ = forward.shape
    size = torch.tensor([w, h])
    grid = 2 * (get_pixel_centres(h, w, forward).view(h, w, 2) + forward / size) - 1
    backward = F.grid_sample(backward.permute(2, 0, 1)[None], grid[None], padding_mode="border", align_corners=False)
    cycle_error = ((forward + backward[0].permute(1, 2, 0)) / size).norm(dim=-1)
    return forward.permute(2, 0, 1), torch.exp(-cycle_error / CYCLE_ERROR_SCALE) * (grid.abs().amax(-1) <= 1)

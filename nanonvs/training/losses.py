"""Losses that the small networks add to the papers' squared error on latents, which alone leaves them blurry."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nanonvs.models.layers import gaussian_blur
from nanonvs.pretrained import vgg

PERCEPTUAL_CROP_SIDE = 80  # VGG-16 costs more than the trained network, so it sees a random crop
PERCEPTUAL_STAGES = 3


def pseudo_huber(squared_error: Tensor, delta: float) -> Tensor:
    """An error that grows linearly above `delta`, so that regions which no view shows do not dominate. 0 is off."""
    return (squared_error + delta**2).sqrt() - delta if delta else squared_error


def compute_texture_weights(images: Tensor) -> Tensor:
    """Weights [N, H/2, W/2] for a depth loss, with mean 1. A wrong depth is invisible on an untextured surface."""
    small = F.avg_pool2d(images, 2)
    contrast = gaussian_blur((small - gaussian_blur(small, 1.5)).abs().mean(1), 2) + 0.01
    return contrast / contrast.mean((1, 2), keepdim=True)


def compute_pixel_loss(predicted: Tensor, expected: Tensor) -> Tensor:
    """[N] for images [N, 3, H, W] in [-1, 1]: a smoothed L1 error plus the RMS error."""
    squared_error = (predicted - expected).square().flatten(1)
    return (squared_error + 1e-4).sqrt().mean(1) + (squared_error.mean(1) + 1e-4).sqrt()


def compute_view_loss(predicted: Tensor, expected: Tensor, predicted_latents: Tensor, latents: Tensor) -> Tensor:
    return compute_pixel_loss(predicted, expected).mean() + 0.1 * F.smooth_l1_loss(predicted_latents, latents, beta=0.2)


class PerceptualLoss:
    """`weight` times the distance between normalized VGG-16 features, which penalizes blur. 0 loads nothing."""

    def __init__(self, weight: float, source: str, device: torch.device) -> None:
        self.weight = weight
        self.vgg_weights = vgg.load_weights(device, source) if weight else {}

    def __call__(self, predicted: Tensor, expected: Tensor) -> Tensor:
        """[N] for images [N, 3, H, W] in [-1, 1]."""
        if not self.weight:
            return predicted.new_zeros(len(predicted))
        for axis in (2, 3):  # by index, since a slice's bounds would be constants of an XLA graph
            side = min(PERCEPTUAL_CROP_SIDE, predicted.shape[axis])
            index = torch.arange(side, device=predicted.device)
            index = index + torch.randint(predicted.shape[axis] - side + 1, (), device=predicted.device)
            predicted, expected = predicted.index_select(axis, index), expected.index_select(axis, index)
        pairs = zip(self._extract_features(predicted), self._extract_features(expected), strict=True)
        return self.weight * torch.stack([(a - b).square().sum(1).mean((1, 2)) for a, b in pairs]).mean(0)

    def _extract_features(self, images: Tensor) -> list[Tensor]:
        features = vgg.extract_features(images, self.vgg_weights, PERCEPTUAL_STAGES)
        return [x * (x.float().square().sum(1, keepdim=True) + 1e-2).rsqrt() for x in features]

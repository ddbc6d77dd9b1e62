"""VGG-16's features, by which LPIPS and the perceptual loss compare images, and LPIPS's linear layers."""

import hashlib
import importlib.util
import io
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from nanonvs.errors import Refusal
from nanonvs.pretrained.hub import fetch_file, read_weights

SOURCE = "timm/vgg16.tv_in1k"
STAGES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))  # the indices of their convolutions
LPIPS_SHA256 = "a78928a0af1e5f0fcb1f3b9e8f8c3a2a5a3de244d830ad5c1feddc79b8432868"  # weights/v0.1/vgg.pth


def load_weights(device: torch.device, source: str = SOURCE) -> dict[str, Tensor]:
    weights = read_weights(fetch_file(source, "model.safetensors"))
    return {name: t.to(device, torch.float32) for name, t in weights.items() if name.startswith("features")}


@cache
def load_lpips_weights(device: torch.device) -> dict[str, Tensor]:
    """The linear layers have torch's old format, which `weights_only` refuses: only the published bytes are loaded."""
    package = importlib.util.find_spec("lpips")  # importing it would need torchvision
    if not (package and package.origin):
        command = 'pip install ".[metrics]" && pip install --no-deps lpips'
        raise ImportError(f"no LPIPS weights. In the nanonvs directory, run: {command}")
    path = Path(package.origin).parent / "weights/v0.1/vgg.pth"
    if hashlib.sha256(content := path.read_bytes()).hexdigest() != LPIPS_SHA256:
        raise Refusal(f"{path}: not the file that LPIPS published. Run: pip install --force-reinstall --no-deps lpips")
    linear = torch.load(io.BytesIO(content), "cpu", weights_only=False)
    return {name: t.to(device) for name, t in linear.items()} | load_weights(device)


def extract_features(x: Tensor, weights: dict[str, Tensor], stages: int = len(STAGES)) -> list[Tensor]:
    """Images [N, 3, H, W] in [-1, 1] to the output of each of the first `stages`."""
    statistics = torch.tensor([[-0.030, -0.088, -0.188], [0.458, 0.448, 0.450]], dtype=x.dtype)
    shift, scale = statistics.to(x.device, non_blocking=True)[..., None, None]  # a blocking copy stalls the host
    x = ((x - shift) / scale).contiguous(memory_format=torch.channels_last)
    features: list[Tensor] = []
    for layers in STAGES[:stages]:
        x = F.max_pool2d(x, 2) if features else x
        for i in layers:
            x = F.conv2d(x, weights[f"features.{i}.weight"], weights[f"features.{i}.bias"], padding=1).relu_()
        features.append(x)
    return features

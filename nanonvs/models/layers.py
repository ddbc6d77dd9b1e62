"""Layers and filters that the small networks share. None of them depends on a camera."""

from collections.abc import Callable
from functools import lru_cache, wraps

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from diffusion import TIMESTEPS

TIME_WIDTH = 32
HEAD_WIDTH = 32
NORM_EPSILON = 0.3  # large, so that features of small magnitude are not amplified


def cache_on_cpu[T](function: Callable[..., T]) -> Callable[..., T]:
    """Memoize `function(device, *args)`, which builds constant tensors. Callers must not modify them.

    Only eager CPU calls use the cache. Compiled, CUDA and XLA graphs record the computation instead.
    """
    cached = lru_cache(64)(torch.inference_mode(False)(function))

    @wraps(function)
    def get_constants(device: torch.device, *args: object) -> T:
        return (function if torch.compiler.is_compiling() or device.type != "cpu" else cached)(device, *args)

    return get_constants


def normalize_channels(x: Tensor) -> Tensor:
    """An RMS norm over the channels of [N, C, h, w]."""
    if x.is_cpu:  # where `rms_norm` is not fused, and stores the squares
        norm = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32)
        mean_square = torch.full_like(norm, NORM_EPSILON).addcmul_(norm, norm, value=1 / x.shape[1])
        return (x * mean_square.rsqrt_()).to(x.dtype)
    return F.rms_norm(x.permute(0, 2, 3, 1), x.shape[1:2], eps=NORM_EPSILON).permute(0, 3, 1, 2).to(x.dtype)


class PointwiseConv(nn.Linear):
    """A 1x1 convolution on inputs [N, any, h, w], concatenated along their channels.

    `gain` scales the initial weights. Inputs may have either memory layout. The output has channels last, as
    convolutions need, unless `channels_first`: operations between layouts are not vectorized on a CPU.
    """

    def __init__(self, c_in: int, c_out: int, gain: float = 1.0, channels_first: bool = False) -> None:
        super().__init__(c_in, c_out)
        self.channels_first = channels_first
        nn.init.uniform_(self.weight, -gain * c_in**-0.5, gain * c_in**-0.5)
        nn.init.zeros_(self.bias)

    def forward(self, *inputs: Tensor) -> Tensor:
        weight = self.weight
        parts = [x.to(weight.dtype) for x in inputs]
        x = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        N, _, h, w = x.shape
        if self.channels_first:
            return torch.baddbmm(self.bias[:, None], weight.expand(N, -1, -1), x.flatten(2)).view(N, -1, h, w)
        return F.linear(x.flatten(2).mT, weight, self.bias).view(N, h, w, -1).permute(0, 3, 1, 2)


class SubpixelConv(PointwiseConv):
    """Tokens [N, C, h, w] to a finer grid [N, width, cells h, cells w].

    A token's cells are initialized nearly equal, so that a channel has one meaning in all of them.
    """

    def __init__(self, c_in: int, width: int, cells: int) -> None:
        super().__init__(c_in, width * cells**2, gain=0.3)
        self.cells = cells
        if not self.weight.is_meta:  # checkpoints load on the meta device, whose arithmetic is slow to import
            self.weight.data.view(width, -1, c_in).add_(torch.randn(width, 1, c_in) * c_in**-0.5)

    def forward(self, *inputs: Tensor) -> Tensor:
        return F.pixel_shuffle(super().forward(*inputs), self.cells)


class TimeEmbedding(nn.Sequential):
    """Timesteps [N] to features [N, TIME_WIDTH]."""

    def __init__(self) -> None:
        super().__init__(nn.Linear(8, TIME_WIDTH), nn.SiLU())

    def forward(self, t: Tensor) -> Tensor:
        angle = (t.float()[:, None] / TIMESTEPS).sqrt() * torch.arange(1, 9, device=t.device) * 1.5
        return super().forward(angle.cos().to(next(self.parameters()).dtype))


class ResidualBlock(nn.Module):
    """Two convolutions. The skip path has no norm, so it keeps the brightness and contrast that views must share."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.time = nn.Linear(TIME_WIDTH, width)
        nn.init.zeros_(self.time.weight)
        nn.init.ones_(self.time.bias)
        nn.init.normal_(self.conv2.weight, std=0.03 * width**-0.5)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        hidden = self.conv1(normalize_channels(x).mul_(self.time(time)[..., None, None]))
        return x + self.conv2(F.silu(hidden, inplace=True))


class SelfAttention(nn.Module):
    """Attention within one view, which makes distant regions consistent."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = PointwiseConv(width, 3 * width)
        self.out = PointwiseConv(width, width, gain=0.1)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        qkv = self.qkv(normalize_channels(x))
        q, k, v = rearrange(qkv, "n (s a d) h w -> s n a (h w) d", s=3, d=HEAD_WIDTH).contiguous()
        q, k = (F.rms_norm(t, (HEAD_WIDTH,), eps=1e-3).to(v.dtype) for t in (q, k))
        out = F.scaled_dot_product_attention(q, k, v, scale=0.35)
        return x + self.out(rearrange(out, "n a (h w) d -> n (a d) h w", h=x.shape[2]))


class UNetLevel(nn.Module):
    """Blocks at half the resolution of their input, to which their result is added.

    `normed` normalizes before resampling. Otherwise each level would multiply the features' magnitude.
    """

    def __init__(self, outer: int, width: int, blocks: list[nn.Module], normed: bool = False) -> None:
        super().__init__()
        self.normed = normed
        self.down = nn.Conv2d(outer, width, 2, stride=2)
        self.blocks = nn.ModuleList(blocks)
        self.up = PointwiseConv(width, 4 * outer, gain=0.3)

    def forward(self, x: Tensor, time: Tensor, shallow: bool = False) -> Tensor:
        """`shallow` skips the levels below this one."""
        h, w = x.shape[2:]
        hidden = normalize_channels(x) if self.normed else x
        hidden = self.down(F.pad(hidden, (0, w % 2, 0, h % 2)) if h % 2 or w % 2 else hidden)
        for block in self.blocks:
            if not (shallow and isinstance(block, UNetLevel)):
                hidden = block(hidden, time)
        hidden = self.up(normalize_channels(hidden) if self.normed else hidden)
        return x + F.pixel_shuffle(hidden, 2)[:, :, :h, :w]


@cache_on_cpu
def _build_filter_matrix(device: torch.device, n_out: int, n_in: int, kernel: str, width: float) -> Tensor:
    """[n_out, n_in], with rows that sum to 1. Distances and `width` are in cells of the coarser grid."""
    centres = (torch.arange(n_out, device=device)[:, None] + 0.5) * (n_in / n_out) - 0.5
    distance = (centres - torch.arange(n_in, device=device)).abs() * min(1, n_out / n_in) / width
    if kernel == "gaussian":
        weights = (-0.5 * distance.square()).clamp(min=-30).exp()
    elif kernel == "bilinear":
        weights = (1 - distance).clamp(min=0)
    else:  # "area": the overlap of two cells
        ratio = min(n_out, n_in) / max(n_out, n_in)
        weights = ((1 + ratio) / 2 - distance).clamp(0, ratio)
    return weights / weights.sum(1, keepdim=True)


def _apply_separable_filter(x: Tensor, h: int, w: int, kernel: str, width: float = 1) -> Tensor:
    """[..., any, any] to [..., h, w] in float32, by matrix products. `interpolate`'s gradient leaves an XLA graph."""
    rows = _build_filter_matrix(x.device, h, x.shape[-2], kernel, width)
    columns = _build_filter_matrix(x.device, w, x.shape[-1], kernel, width)
    with torch.autocast(x.device.type, enabled=False):  # x may be a depth, which needs float32
        return rows @ (x.float() @ columns.T)


def gaussian_blur(x: Tensor, sigma: float) -> Tensor:
    """Over the last two axes, in float32."""
    return _apply_separable_filter(x, x.shape[-2], x.shape[-1], "gaussian", sigma)


def resize_bilinear(x: Tensor, h: int, w: int) -> Tensor:
    """Resize [N, C, any, any] with antialiasing, in float32."""
    if x.shape[2:] == (h, w):
        return x.float()
    if x.is_cpu:  # up to ten times as fast
        return F.interpolate(x.float(), (h, w), mode="bilinear", antialias=h < x.shape[2] or w < x.shape[3])
    return _apply_separable_filter(x, h, w, "bilinear")


def resize_area(x: Tensor, h: int, w: int) -> Tensor:
    """Each output cell is the mean of x over its area: for integer factors, average pooling or repetition."""
    return _apply_separable_filter(x, h, w, "area")


def upsample_bilinear(x: Tensor, factor: int) -> Tensor:
    return resize_bilinear(x, factor * x.shape[-2], factor * x.shape[-1])

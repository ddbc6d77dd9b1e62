"""The attention weights of the papers' layers, which their fused kernels never materialize."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attention import FrameAttention, Grid, ParallelAttention
from nanonvs.causnvs import Stream
from nanonvs.errors import Refusal
from nanonvs.metaview import MetaView


class _AttentionRecorder(TorchFunctionMode):
    """Recomputes some rows of the softmax in the first `scaled_dot_product_attention` after `start_layer`."""

    def __init__(self, points: list[tuple[float, float]], model: Stream | MetaView) -> None:
        self.points = points  # normalized image coordinates
        self.model = model
        self.weights: dict[str, Tensor] = {}
        self.current: tuple[str, Grid] | None = None

    def start_layer(self, name: str, layer: nn.Module, args: tuple[Any, ...]) -> None:
        width, height = (side // (2 * self.model.vae.stride) for side in self.model.canvas.network_size)
        self.current = name, args[2] if isinstance(layer, FrameAttention) else (height, width)

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention and self.current:
            name, (h, w) = self.current
            self.current = None
            q, k = (tensor[0].float() for tensor in args[:2])
            scores = q[:, [int(y * h) * w + int(x * w) for x, y in self.points]] @ k.mT * q.shape[-1] ** -0.5
            if (mask := kwargs.get("attn_mask")) is not None:
                scores = scores + mask[0]
            self.weights[name] = scores.softmax(-1).transpose(0, 1).unflatten(-1, (-1, h, w)).cpu()
        return function(*args, **kwargs)


@contextmanager
def record_attention(model: Stream | MetaView, pixels: Sequence[tuple[float, float]]) -> Iterator[dict[str, Tensor]]:
    """Record where `pixels`, each an (x, y) in the generated image, attend. On a GPU, load with `compile=False`.

    The dict maps each attention layer's name to the weights [pixels, heads, views, h, w] of its latest pass. View 0
    is the generated view. For CausNVS the window's slots follow, whose cache entries are `rollout.last_window.views`.
    For MetaView the source's image tokens follow, and then its geometry tokens.
    """
    network = model.network
    layers = [item for item in network.named_modules() if isinstance(item[1], FrameAttention | ParallelAttention)]
    if not layers:
        raise Refusal(f"model: {type(network).__name__} has no FrameAttention; load the paper's with arch='paper'")
    width, height = model.size
    if not all(0 <= x < width and 0 <= y < height for x, y in pixels):
        raise Refusal(f"pixels: expected (x, y) within {width}x{height}, got {list(pixels)}")
    recorder = _AttentionRecorder([(x / width, y / height) for x, y in pixels], model)
    with recorder, ExitStack() as hooks:
        for name, layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(partial(recorder.start_layer, name)))
        yield recorder.weights

"""The latent UNet of CausNVS: Stable Diffusion's, with frame attention in its deeper transformers.

Everything but frame attention treats each view alone, so views lie along the batch axis.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor, nn

from attention import Clip, FrameAttention, Window


@dataclass(frozen=True)
class UNetConfig:
    """The defaults are Stable Diffusion 2.1's, and Appendix A's."""

    image_size: tuple[int, ...] = (256, 256)  # width and height in training
    channels: int = 4  # of the latents
    widths: tuple[int, ...] = (320, 640, 1280, 1280)  # one per level; each level halves the resolution
    heads: tuple[int, ...] = (5, 10, 20, 20)
    blocks: int = 2  # per level on the way down; one more on the way up
    groups: int = 32  # of the group norms; 0 for none
    transformer_levels: tuple[int, ...] = (0, 1, 2)
    frame_levels: tuple[int, ...] = (1, 2)  # 16x16 and 8x8. The middle block always has frame attention
    text: tuple[int, ...] = (77, 1024)  # shape of the fixed prompt. () drops self- and cross-attention
    attention: type[FrameAttention] = FrameAttention  # which also says how cameras are encoded
    causal: bool = True  # False is the paper's ablation
    prediction: str = "epsilon"  # or "v"
    betas: tuple[float, ...] = (0.00085, 0.012)  # the noise schedule's first and last β
    # Sampling defaults:
    steps: int = 50
    window: int = 4
    fade: float = 0.0  # see `compute_fade_weights`
    context_timestep: int = 200  # at which a generated view enters the cache. At t = T, none does
    largest_side: int = 0  # the largest shorter side at which the weights work, if not only at `image_size`

    @property
    def encoding(self) -> str:
        return self.attention.encoding

    @property
    def stride(self) -> int:
        """The latents' sides are multiples of this."""
        return 2 ** (len(self.widths) - 1)


class Conv(nn.Conv2d):
    """A 3x3 convolution that keeps the size, or divides it by `stride`."""

    def __init__(self, c_in: int, c_out: int, stride: int = 1) -> None:
        super().__init__(c_in, c_out, 3, stride, padding=1)


def create_group_norm(groups: int, width: int, eps: float) -> nn.Module:
    return nn.GroupNorm(groups, width, eps) if groups else nn.Identity()


def embed_timesteps(t: Tensor, width: int) -> Tensor:
    """Timesteps [N] to features [N, width], in float32."""
    frequency = torch.exp(-math.log(10000) * torch.arange(width // 2, device=t.device) / (width // 2))
    angle = t.float()[:, None] * frequency
    return torch.cat([angle.cos(), angle.sin()], -1)


class ResBlock(nn.Module):
    def __init__(self, c_in: int, c_out: int, groups: int, time: int = 0, eps: float = 1e-5) -> None:
        super().__init__()
        self.norm1, self.conv1 = create_group_norm(groups, c_in, eps), Conv(c_in, c_out)
        self.time = nn.Linear(time, c_out) if time else None
        self.norm2, self.conv2 = create_group_norm(groups, c_out, eps), Conv(c_out, c_out)
        self.shortcut = nn.Conv2d(c_in, c_out, 1) if c_in != c_out else nn.Identity()
        nn.init.zeros_(self.conv2.weight)

    def forward(self, x: Tensor, time: Tensor | None = None) -> Tensor:
        h = self.conv1(F.silu(self.norm1(x)))
        if self.time is not None:
            h = h + self.time(time)[:, :, None, None]
        return self.shortcut(x) + self.conv2(F.silu(self.norm2(h)))


class Upsample(Conv):
    def __init__(self, width: int) -> None:
        super().__init__(width, width)

    def forward(self, x: Tensor) -> Tensor:
        # Nearest-neighbour, channels last. The gradient of `interpolate` can leave an XLA graph.
        return super().forward(repeat(x, "n c h w -> n (h 2) (w 2) c").permute(0, 3, 1, 2))


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    """Plain multi-head attention on tokens [N, L, C]."""
    q, k, v = (rearrange(t, "n l (h d) -> n h l d", h=heads) for t in (q, k, v))
    return rearrange(F.scaled_dot_product_attention(q, k, v), "n h l d -> n l (h d)")


class ImageAttention(nn.Module):
    """Stable Diffusion's two attentions: within the view, then to the prompt."""

    def __init__(self, width: int, heads: int, text_width: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out1 = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.q, self.out2 = nn.Linear(width, width, bias=False), nn.Linear(width, width)
        self.kv = nn.Linear(text_width, 2 * width, bias=False)

    def forward(self, x: Tensor, text: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).chunk(3, -1)
        x = x + self.out1(attend(q, k, v, self.heads))
        k, v = self.kv(text).expand(len(x), -1, -1).chunk(2, -1)
        return x + self.out2(attend(self.q(self.norm2(x)), k, v, self.heads))


class Transformer(nn.Module):
    def __init__(self, config: UNetConfig, level: int, frame: FrameAttention | None) -> None:
        super().__init__()
        width = config.widths[level]
        self.norm, self.proj_in = create_group_norm(config.groups, width, 1e-6), nn.Linear(width, width)
        self.image = ImageAttention(width, config.heads[level], config.text[1]) if config.text else None
        self.frame = frame
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in, self.mlp_out = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)
        self.proj_out = nn.Linear(width, width)

    def forward(
        self, x: Tensor, text: Tensor, t: Tensor, cameras: Clip | Window, context: Tensor | None
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """The updated features [B F, C, h, w], and the frame attention's keys and values and extras, if any."""
        kv, extras = [], []
        grid = x.shape[2], x.shape[3]
        h = self.proj_in(rearrange(self.norm(x), "n c h w -> n (h w) c"))
        if self.image is not None:
            h = self.image(h, text)
        if self.frame is not None:
            update, own_kv, extras = self.frame(h, cameras, grid, context, t)
            h = h + update
            kv = [own_kv]
        value, gate = self.mlp_in(self.mlp_norm(h)).chunk(2, -1)
        h = h + self.mlp_out(value * F.gelu(gate))
        return x + rearrange(self.proj_out(h), "n (h w) c -> n c h w", h=grid[0]), kv, extras


class UNetOutput(NamedTuple):
    prediction: Tensor  # [B, F, C, h, w] in float32
    kv: list[Tensor]  # [B, F, *cache_shape] for each frame attention: all that the cache keeps
    extras: list[Tensor]  # the inputs of a subclass's auxiliary loss


@dataclass
class ForwardState:
    """What one forward pass carries from stage to stage."""

    t: Tensor  # [B, F] timesteps
    time: Tensor  # [B F, C] their embedding
    cameras: Clip | Window
    context: list[Tensor] | None
    kv: list[Tensor] = field(default_factory=list)
    extras: list[Tensor] = field(default_factory=list)

    def get_next_context(self) -> Tensor | None:
        """The cached keys and values for the frame attention that runs next."""
        return self.context[len(self.kv)] if self.context and len(self.kv) < len(self.context) else None


class UNet(nn.Module):
    text: Tensor

    def __init__(self, config: UNetConfig) -> None:
        super().__init__()
        self.config = c = config
        self.frame_layers: list[tuple[Any, int]] = []  # each layer that has a cache, and its level, in running order
        time = 4 * c.widths[0]  # the width of the timestep embedding
        last = len(c.widths) - 1

        def create_transformer(level: int, middle: bool = False) -> list[nn.Module]:
            frame = None
            if middle or level in c.frame_levels:
                frame = self.create_frame_attention(level, len(self.frame_layers))
                self.frame_layers.append((frame, level))
            return [Transformer(c, level, frame)] if middle or level in c.transformer_levels else []

        def create_res_block(c_in: int, level: int) -> ResBlock:
            return ResBlock(c_in, c.widths[level], c.groups, time)

        self.register_buffer("text", torch.zeros(c.text or (0,)))
        self.time = nn.Sequential(nn.Linear(c.widths[0], time), nn.SiLU(), nn.Linear(time, time), nn.SiLU())
        self.conv_in = Conv(c.channels, c.widths[0])
        # Each stage of `down` leaves one skip connection, and each stage of `up` takes one.
        self.down, self.up = nn.ModuleList(), nn.ModuleList()
        skips = [c.widths[0]]
        for level, width in enumerate(c.widths):
            for _ in range(c.blocks):
                self.down.append(nn.ModuleList([create_res_block(skips[-1], level), *create_transformer(level)]))
                skips.append(width)
            if level < last:
                self.down.append(nn.ModuleList([Conv(width, width, stride=2)]))
                skips.append(width)
        width = c.widths[last]
        self.middle = nn.ModuleList(
            [create_res_block(width, last), *create_transformer(last, middle=True), create_res_block(width, last)]
        )
        for level in range(last, -1, -1):
            for block in range(c.blocks + 1):
                stage = [create_res_block(width + skips.pop(), level), *create_transformer(level)]
                width = c.widths[level]
                self.up.append(nn.ModuleList(stage + [Upsample(width)] if level and block == c.blocks else stage))
        self.norm_out = create_group_norm(c.groups, width, 1e-5)
        self.conv_out = Conv(width, c.channels)
        nn.init.zeros_(self.conv_out.weight)

    def create_frame_attention(self, level: int, layer: int) -> FrameAttention:
        return self.config.attention(self.config.widths[level], self.config.heads[level], layer)

    def forward(
        self, z: Tensor, t: Tensor, cameras: Clip | Window, context: list[Tensor] | None = None, predict: bool = True
    ) -> UNetOutput:
        """ε_θ of eq. (1), for noisy latents [B, F, C, h, w] at timesteps [B, F or 1].

        `context` is `read_cache`'s result. Without it the views attend to each other.
        A pass that only fills the cache sets `predict` to False, and stops after the last frame attention.
        """
        state = self.create_state(t.expand(z.shape[:2]), cameras, context)
        skips = [self.embed(z, state)]
        for stage in self.down:
            skips.append(self.run_stage(stage, skips[-1], state))
        x = self.run_stage(self.middle, skips[-1], state)
        for stage in self.up:
            x = self.run_stage(stage, torch.cat([x, skips.pop()], 1), state)
            if not predict and len(state.kv) == len(self.frame_layers):
                return UNetOutput(z, state.kv, state.extras)
        prediction = self.conv_out(F.silu(self.norm_out(x)))
        return UNetOutput(prediction.float().unflatten(0, z.shape[:2]), state.kv, state.extras)

    def create_state(self, t: Tensor, cameras: Clip | Window, context: list[Tensor] | None) -> ForwardState:
        # Timestep 0 is a clean view here, so Stable Diffusion's timestep is t - 1.
        time = self.time(embed_timesteps(t.flatten() - 1, self.config.widths[0]).to(self.conv_in.weight.dtype))
        return ForwardState(t, time, cameras, context)

    def embed(self, z: Tensor, state: ForwardState) -> Tensor:
        return self.conv_in(z.flatten(0, 1).to(self.conv_in.weight.dtype))

    def run_stage(self, stage: nn.Module, x: Tensor, state: ForwardState) -> Tensor:
        for block in stage.children():
            if isinstance(block, Transformer):
                x, kv, extras = block(x, self.text, state.t, state.cameras, state.get_next_context())
                state.kv += kv
                state.extras += extras
            else:
                x = block(x, state.time) if isinstance(block, ResBlock) else block(x)
        return x

    def allocate_cache(self, capacity: int, h: int, w: int) -> list[Tensor]:
        """Zeroed storage for the keys and values of `capacity` views with h x w latents."""
        zeros = self.conv_in.weight.new_zeros
        return [zeros(capacity, *layer.get_cache_shape(h >> i, w >> i)) for layer, i in self.frame_layers]

    def read_cache(self, cache: list[Tensor], window: Window, h: int, w: int) -> list[Tensor]:
        """Gather a window and encode its poses: once per view, however many denoising steps follow."""
        return [
            layer.encode_context(
                kv.index_select(0, window.views.flatten()).unflatten(0, window.views.shape), window, (h >> i, w >> i)
            )
            for (layer, i), kv in zip(self.frame_layers, cache, strict=True)
        ]

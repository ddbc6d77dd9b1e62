"""The MM-DiT of MetaView: a frozen image editor (Qwen-Image-Edit), with a geometry adapter beside its attention.

Three streams of tokens run through it, with L = h w tokens per view and views ordered (target, source):

    X [B, 2L, D]  the noisy target and the clean source
    C [B, S, D]   text
    G [B, L, D]   geometry: a frozen depth network's features of the source

Layer names are those of the released weights, so that they load as they are.
"""

from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from attention import HeadNorm, ParallelAttention, project_heads
from model import embed_timesteps
from rope3d import XYZEncoding, build_xyz_encoding, grid_positions, rope, rope_angles

MAX_DEPTH = 1000  # metres


@dataclass(frozen=True)
class MMDiTConfig:
    """The defaults are the released model's."""

    image_size: tuple[int, ...] = (960, 528)  # width and height in training
    channels: int = 16  # of the latents, which it cuts into 2x2 patches
    width: int = 3072
    heads: int = 24
    blocks: int = 60
    text_width: int = 3584
    rope_axes: tuple[int, ...] = (16, 56, 56)  # the backbone's channels for view, row, column
    adapter: bool = True  # False is the backbone alone, which sees no camera
    geometry_width: int = 6144  # 0 is the ablation without geometry tokens
    split: tuple[int, ...] = (64, 20, 20, 24)  # the adapter's for camera, row, column, z; three for no z
    rope_base: float = 10000
    shift: float = 0.8  # μ of the training schedule
    steps: int = 40  # sampling defaults
    guidance: float = 4.0
    largest_side: int = 0  # as the UNet's


class Condition(NamedTuple):
    """The model's inputs besides the noisy target. They do not change between denoising steps."""

    source: Tensor  # [B, C, 2h, 2w] latents
    text: Tensor  # [B, S, text_width]
    geometry: Tensor  # [B, h, w, geometry_width]
    w2c: Tensor  # [B, 2, 4, 4] in metres. Relative to the source, so that translations stay small for bfloat16
    K: Tensor  # [B, 2, 3, 3] normalized intrinsics, with ½ subtracted from cx and cy
    depth: Tensor  # [B, 2, H, W] in metres, all zeros for the target


def layer_norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6)


def modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift, layer_norm(x), 1 + scale)  # LN(x) (1 + scale) + shift


class QuickGELU(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj = nn.Linear(width, 4 * width)

    def forward(self, x: Tensor) -> Tensor:
        u = self.proj(x)
        return u * (1.702 * u).sigmoid_()  # as the authors' code has it; diffusers uses the tanh GELU


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = nn.Sequential(QuickGELU(width), nn.Identity(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)


class JointAttention(nn.Module):
    """The backbone's attention: one softmax over text and image tokens, each with its own layers."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.to_q, self.to_k, self.to_v = (nn.Linear(width, width) for _ in range(3))
        self.add_q_proj, self.add_k_proj, self.add_v_proj = (nn.Linear(width, width) for _ in range(3))
        self.norm_q, self.norm_k, self.norm_added_q, self.norm_added_k = (HeadNorm(width // heads) for _ in range(4))
        self.to_out, self.to_add_out = nn.Sequential(nn.Linear(width, width)), nn.Linear(width, width)

    def forward(self, x: Tensor, c: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
        image = project_heads(x, (self.to_q, self.to_k, self.to_v), self.norm_q, self.norm_k)
        text = project_heads(
            c, (self.add_q_proj, self.add_k_proj, self.add_v_proj), self.norm_added_q, self.norm_added_k
        )
        q, k, v = (torch.cat(pair, 2) for pair in zip(text, image, strict=True))
        out = rearrange(F.scaled_dot_product_attention(rope(q, angle), rope(k, angle), v), "b h l d -> b l (h d)")
        return self.to_out(out[:, c.shape[1] :]), self.to_add_out(out[:, : c.shape[1]])


class Block(nn.Module):
    def __init__(self, config: MMDiTConfig) -> None:
        super().__init__()
        D, heads = config.width, config.heads
        self.img_mod, self.txt_mod = (nn.Sequential(nn.SiLU(), nn.Linear(D, 6 * D)) for _ in range(2))
        self.img_mlp, self.txt_mlp = MLP(D), MLP(D)
        self.attn = JointAttention(D, heads)
        self.prope_attn = self.create_adapter(config) if config.adapter else None

    def create_adapter(self, config: MMDiTConfig) -> ParallelAttention:
        return ParallelAttention(config.width, config.heads, config.geometry_width > 0)

    def forward(
        self, X: Tensor, C: Tensor, G: Tensor | None, e: Tensor, angle: Tensor, cameras: XYZEncoding
    ) -> tuple[Tensor, Tensor, Tensor | None, list[Tensor]]:
        """The three streams, updated, and the adapter's extras. `e` [B, D] is the embedding of σ."""
        extras: list[Tensor] = []
        shift1, scale1, gate1, shift2, scale2, gate2 = self.img_mod(e)[:, None].chunk(6, -1)
        c_shift1, c_scale1, c_gate1, c_shift2, c_scale2, c_gate2 = self.txt_mod(e)[:, None].chunk(6, -1)
        x = modulate(X, scale1, shift1)
        A_X, A_C = self.attn(x, modulate(C, c_scale1, c_shift1), angle)
        if self.prope_attn is not None:
            U, extras = self.prope_attn(x, None if G is None else layer_norm(G), cameras)
            A_X = A_X + U[:, : X.shape[1]]
            if G is not None:  # geometry tokens share the frozen image MLP, with no gate and no modulation
                G = G + U[:, X.shape[1] :]
                G = G + self.img_mlp(layer_norm(G))
        X, C = X.addcmul(gate1, A_X), C.addcmul(c_gate1, A_C)
        X = X.addcmul(gate2, self.img_mlp(modulate(X, scale2, shift2)))
        C = C.addcmul(c_gate2, self.txt_mlp(modulate(C, c_scale2, c_shift2)))
        return X, C, G, extras


class MMDiT(nn.Module):
    def __init__(self, config: MMDiTConfig) -> None:
        super().__init__()
        self.config = config
        D = config.width
        self.img_in = nn.Linear(4 * config.channels, D)
        self.txt_norm, self.txt_in = HeadNorm(config.text_width), nn.Linear(config.text_width, D)
        self._3D_in = nn.Linear(config.geometry_width, D) if config.adapter and config.geometry_width else None
        time = nn.Sequential(OrderedDict(linear_1=nn.Linear(256, D), silu=nn.SiLU(), linear_2=nn.Linear(D, D)))
        self.time_text_embed = nn.Sequential(OrderedDict(timestep_embedder=time))
        self.transformer_blocks = nn.ModuleList(self.create_block(i) for i in range(config.blocks))
        self.norm_out = nn.Sequential(OrderedDict(silu=nn.SiLU(), linear=nn.Linear(D, 2 * D)))
        self.proj_out = nn.Linear(D, 4 * config.channels)

    def create_block(self, index: int) -> Block:
        return Block(self.config)

    def compute_position_encodings(self, condition: Condition) -> tuple[Tensor, XYZEncoding]:
        """The backbone's RoPE angles [S + 2L, d/2], which depend on no camera, and the adapter's xyz-RoPE."""
        c = self.config
        device = condition.source.device
        h, w = (n // 2 for n in condition.source.shape[2:])
        row, column = grid_positions(h, w, device)
        word = max(h // 2, w // 2) + torch.arange(condition.text.shape[1], device=device).float()
        view = torch.arange(2, device=device).float()[:, None]
        text, image = (rope_angles(p, c.rope_axes, c.rope_base) for p in ([word] * 3, [view, row, column]))

        depth = condition.depth.float().nan_to_num(0, MAX_DEPTH, MAX_DEPTH).clamp(max=MAX_DEPTH)
        w2c, K, depth = condition.w2c, condition.K, F.interpolate(depth, (h, w), mode="bilinear")
        if self._3D_in is not None:  # a geometry token has the position of the source token in its cell
            w2c, K, depth = (torch.cat([t, t[:, 1:]], 1) for t in (w2c, K, depth))
        return torch.cat([text, image.flatten(0, 1)]), build_xyz_encoding(w2c, K, depth, c.split, c.rope_base)

    def embed(self, z: Tensor, sigma: Tensor, condition: Condition) -> tuple[Tensor, Tensor, Tensor | None]:
        """The streams X, C and G as they enter the first block."""
        dtype = self.img_in.weight.dtype
        views = torch.stack([z.to(dtype), condition.source.to(dtype)], 1)
        X = self.img_in(rearrange(views, "b v c (h y) (w x) -> b (v h w) (c y x)", y=2, x=2))
        C = self.txt_in(self.txt_norm(condition.text.to(dtype)))
        G = None if self._3D_in is None else self._3D_in(condition.geometry.flatten(1, 2).to(dtype))
        return X, C, G

    def predict_output(self, X: Tensor, e: Tensor, h: int) -> Tensor:
        """The target's half of X, h tokens high, to the shape of its latents."""
        scale, shift = self.norm_out(e)[:, None].chunk(2, -1)  # the opposite order to a block's
        out = self.proj_out(modulate(X[:, : X.shape[1] // 2], scale, shift))
        return rearrange(out.float(), "b (h w) (c y x) -> b c (h y) (w x)", h=h, y=2, x=2)

    def forward(self, z: Tensor, sigma: Tensor, condition: Condition) -> tuple[Tensor, list[Tensor]]:
        """The target's noisy latents [B, C, 2h, 2w] at σ [B] to the velocity ε - x in float32, and any extras."""
        X, C, G = self.embed(z, sigma, condition)
        e = self.time_text_embed(embed_timesteps(1000 * sigma, 256).to(self.img_in.weight.dtype))
        angle, cameras = self.compute_position_encodings(condition)
        extras = []
        for block in self.transformer_blocks:
            X, C, G, block_extras = block(X, C, G, e, angle, cameras)
            extras += block_extras
        return self.predict_output(X, e, z.shape[2] // 2), extras

    def predict_velocity(self, z: Tensor, sigma: Tensor, condition: Condition) -> Tensor:
        return self(z, sigma, condition)[0]


def replace_adapter(mmdit: MMDiT, config: MMDiTConfig) -> MMDiT:
    """The same backbone, not copied, under a new and untrained adapter, or under none."""
    with torch.device("meta"):
        new = type(mmdit)(config)
    for block in new.modules() if config.adapter else ():
        if isinstance(block, Block):
            block.prope_attn = block.create_adapter(config)
    if new._3D_in is not None:
        new._3D_in = nn.Linear(config.geometry_width, config.width)
    backbone = {name: t for name, t in mmdit.state_dict().items() if not is_adapter_parameter(name)}
    new.load_state_dict(backbone, strict=False, assign=True)
    return new


def is_adapter_parameter(name: str) -> bool:
    """Whether MetaView trains the parameter of this name. All others are the frozen backbone's."""
    return "prope_attn" in name or name.startswith("_3D_in")

"""MetaView's xyz-RoPE, a rotary position encoding of cameras and 3D positions.

It splits a head's channels four ways: the camera, as a projective matrix (PRoPE), and RoPE on the token's row,
column and metric depth. That gives each token a block-diagonal matrix D, and attention becomes

    D · attention(Dᵀ q, D⁻¹ k, D⁻¹ v)
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from camera import build_pose, invert_pose
from cape import apply_blocks


def rotate_pairs(a: Tensor, b: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    """RoPE's rotation of the channel pairs (a, b), in the angle's precision. It needs no complex dtype."""
    cos, sin = angle.cos(), angle.sin()
    return (a * cos - b * sin).to(a.dtype), (a * sin + b * cos).to(a.dtype)


def rope(x: Tensor, angle: Tensor) -> Tensor:
    """Rotate tokens [..., d] by angles [..., d/2]. Adjacent channels pair up, as in the released weights."""
    if torch.compiler.is_compiling() or not (x.is_cpu or x.is_cuda):
        return torch.stack(rotate_pairs(x[..., ::2], x[..., 1::2], angle), -1).flatten(-2)
    pairs = torch.view_as_complex(x.to(angle.dtype).unflatten(-1, (-1, 2)))  # (a + i b) e^(iθ): one kernel, not six
    return torch.view_as_real(pairs * torch.complex(angle.cos(), angle.sin())).flatten(-2).to(x.dtype)


def rope_angles(positions: Sequence[Tensor], channels: Sequence[int], base: float) -> Tensor:
    """θ = position · base^(-2i/n) for each axis with its n channels: positions [...] to angles [..., Σn/2]."""
    angles = [
        position[..., None] * base ** (-torch.arange(0, n, 2, device=position.device) / n)
        for position, n in zip(torch.broadcast_tensors(*positions), channels, strict=True)
    ]
    return torch.cat(angles, -1)


def grid_positions(h: int, w: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Row and column [h w] of each token, relative to the grid's centre."""
    rows, columns = (torch.arange(n, device=device).float() - (n + 1) // 2 for n in (h, w))
    return rows[:, None].expand(h, w).flatten(), columns.expand(h, w).flatten()


class XYZEncoding(NamedTuple):
    """The matrices D for V views of L tokens. They are the same for every head, block and denoising step."""

    P: Tensor  # [B, V, 4, 4] world to image
    P_inverse: Tensor
    angle: Tensor  # [B, V, L, pairs] for the channels after the projective ones


def build_xyz_encoding(w2c: Tensor, K: Tensor, depth: Tensor, split: Sequence[int], base: float = 10000) -> XYZEncoding:
    """w2c [B, V, 4, 4] and depth [B, V, h, w] in metres; K [B, V, 3, 3] is normalized, with cx and cy reduced by ½.

    `split` assigns a head's channels to (camera, row, column, z). Without a fourth entry there is no z.
    """
    fx, fy, cx, cy = K[..., 0, 0], K[..., 1, 1], K[..., 0, 2], K[..., 1, 2]
    zero = torch.zeros_like(fx)
    K_inverse = torch.stack([1 / fx, zero, -cx / fx, zero, 1 / fy, -cy / fy, zero, zero, zero + 1], -1).view_as(K)
    translation = torch.zeros_like(K[..., 0])
    with torch.autocast(K.device.type, enabled=False):  # poses stay in float32
        P = build_pose(K, translation) @ w2c
        P_inverse = invert_pose(w2c) @ build_pose(K_inverse, translation)
    row, column = grid_positions(depth.shape[2], depth.shape[3], depth.device)
    z = depth.flatten(2).float()
    return XYZEncoding(P, P_inverse, rope_angles([row.expand_as(z), column, z][: len(split) - 1], split[1:], base))


def _apply_encoding(x: Tensor, matrix: Tensor, angle: Tensor) -> Tensor:
    """Tokens [B, H, V L, d]: a view's matrix on each block of 4 projective channels, and RoPE on the others."""
    x = x.unflatten(2, angle.shape[1:3])
    n = x.shape[-1] - 2 * angle.shape[-1]
    return torch.cat([apply_blocks(x[..., :n], matrix[:, None]), rope(x[..., n:], angle[:, None])], -1).flatten(2, 3)


def encode_xyz_query(q: Tensor, D: XYZEncoding) -> Tensor:
    return _apply_encoding(q, D.P.mT, D.angle)  # with the key's P⁻¹, a score depends only on P_query P_key⁻¹


def encode_xyz_key(k: Tensor, D: XYZEncoding) -> Tensor:
    """Encodes both keys and values."""
    return _apply_encoding(k, D.P_inverse, D.angle)


def decode_xyz_output(out: Tensor, D: XYZEncoding) -> Tensor:
    return _apply_encoding(out, D.P, -D.angle)  # transforms the attention output into the query's frame

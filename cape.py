"""CaPE, the camera pose encoding of CausNVS eq. (2), which comes from EscherNet.

    π(v, P) = (I ⊗ Ψ) v,    Ψ = P for a key,    Ψ = P⁻ᵀ for a query

P is camera-to-world. Each block of 4 channels is one vector, and adds qᵀ P_q⁻¹ P_k k to the attention score.
The score depends only on the relative pose P_q⁻¹ P_k, so it is invariant to the choice of world frame.

That frame is therefore chosen to keep translations small, which bfloat16 needs: the query's own camera when sampling
(P_q = I, so the query needs no encoding), and the centre of the clip in training.
CaPE ignores intrinsics, and it depends on the unit of length (see nanonvs/scenes/scale.py).

The paper does not say which pose its P is, and EscherNet's code uses the other convention: row vectors times
world-to-camera poses. A block then adds (P_k⁻¹ P_q q)ᵀ k, so q acts as a point transformed into the key's camera.
"""

import torch
from einops import rearrange
from torch import Tensor

from camera import invert_pose


def apply_blocks(x: Tensor, matrix: Tensor) -> Tensor:
    """(I ⊗ matrix) x, for tokens x [..., L, d] and one matrix [..., 4, 4] for all L of them."""
    if torch.compiler.is_compiling():  # elementwise, so that it fuses with its neighbours
        blocks = x.unflatten(-1, (-1, 1, 4)) * matrix[..., None, None, :, :]
        return blocks.sum(-1).flatten(-2).to(x.dtype)
    identity = torch.eye(x.shape[-1] // 4, dtype=matrix.dtype, device=x.device)
    kronecker = rearrange(identity[:, None, :, None] * matrix[..., None, :, None, :], "... a i b j -> ... (a i) (b j)")
    with torch.autocast(x.device.type, enabled=False):  # poses stay in float32
        return (x.to(matrix.dtype) @ kronecker.mT).to(x.dtype)


def encode_key(k: Tensor, c2w: Tensor) -> Tensor:
    return apply_blocks(k, c2w)  # eq. (2), Ψ = P


def encode_query(q: Tensor, c2w: Tensor) -> Tensor:
    return apply_blocks(q, invert_pose(c2w).mT)  # eq. (2), Ψ = P⁻ᵀ


# EscherNet's convention uses the same two matrices, with query and key swapped.
encode_eschernet_key, encode_eschernet_query = encode_query, encode_key

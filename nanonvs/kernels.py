"""Faster implementations of the networks' layers, which `device.move_to_device` installs. State dicts do not change.

On a CPU a convolution already runs at the processor's peak, so only less arithmetic can speed it up. Winograd's
F(m x m, 3 x 3) (Lavin and Gray, arXiv 1509.09308) makes a tile of m x m outputs from (m + 2)² products, not 9 m²:

    y = Aᵀ [(G w Gᵀ) ⊙ (Bᵀ x B)] A

Summed over channels, each of those products is one matrix product. With a row of channels for each pixel, A and B
are sparse matrices, one for each axis, which also pad and tile the image. The result differs by about 1e-5 in float32.
"""

import math
from collections.abc import Iterator
from functools import cache, lru_cache, partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from attention import attend_block_causally
from model import Conv, Upsample

# For each m, besides infinity. These have the least rounding error.
INTERPOLATION_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
TILES_PER_CHUNK = 256  # so that the intermediate results stay in the processor's cache
MIN_WINOGRAD_CHANNELS = 48  # with fewer, the transforms cost more than they save
MAX_MEMOIZED_WEIGHTS = 2**18  # elements of a layer on a large image
MAX_CACHED_SHAPES = 256  # the sparse matrices of one chunk shape take up to 1 MB

type SparseMatrix = tuple[Tensor, Tensor, Tensor]  # CSR: column indices, row offsets, values


@cache
def get_transform_matrices(m: int) -> tuple[Tensor, Tensor, Tensor]:
    """Aᵀ [m, m + 2], G ⊗ G [(m + 2)², 9] and Bᵀ [m + 2, m + 2]: polynomial evaluation and interpolation."""

    def build_vandermonde(terms: int) -> Tensor:
        rows = [[point**k for k in range(terms)] for point in INTERPOLATION_POINTS[m]] + [[0] * (terms - 1) + [1]]
        return torch.tensor(rows, dtype=torch.float64)

    G = torch.kron(build_vandermonde(3), build_vandermonde(3))
    return build_vandermonde(m).T.float(), G.float(), build_vandermonde(m + 2).inverse().T.float()


def transform_weight(weight: Tensor, m: int, backwards: bool = False) -> Tensor:
    """G w Gᵀ, from [O, C, 3, 3] to [(m + 2)², C, O]. `backwards` mirrors the kernel and goes from O to C."""
    G, kernels = get_transform_matrices(m)[1], weight.permute(0, 2, 3, 1).flatten(1, 2)  # no copy, with channels last
    transformed = torch.bmm((G.flip(1) if backwards else G).expand(len(weight), -1, -1), kernels)
    return transformed.transpose(0, 1) if backwards else transformed.permute(1, 2, 0)


def build_sparse_matrix(columns: Tensor, values: Tensor) -> SparseMatrix:
    """From each row's `columns` and `values`, which broadcast to [..., entries]. Column -1 is zero padding."""
    columns, values = torch.broadcast_tensors(columns, values)
    nonzero = (columns >= 0) & (values.abs() > 1e-9)
    counts = nonzero.sum(-1).flatten()
    return columns[nonzero].int(), (counts.cumsum(0) - counts).int(), values[nonzero]


def apply_sparse_matrices(rows: Tensor, matrices: list[SparseMatrix]) -> Tensor:
    """Multiply `rows` [any, C] by each matrix in turn. `embedding_bag` is a fast sparse product."""
    for columns, offsets, values in matrices:
        rows = torch.embedding_bag(rows, columns, offsets, per_sample_weights=values)[0]
    return rows


def _enumerate_rows(*shape: int) -> Tensor:
    return torch.arange(math.prod(shape)).view(shape)


@lru_cache(MAX_CACHED_SHAPES)
def build_tile_transform(N: int, H: int, W: int, top: int, bottom: int, m: int, border: int) -> list[SparseMatrix]:
    """Rows [N, H, W], padded by `top` and `bottom`, to [m + 2, m + 2, tiles].

    This is Bᵀ x B if tiles have a `border` of 1, and A dy Aᵀ if of 0.
    """
    A, _, B = get_transform_matrices(m)
    matrix = B if border else A.T

    def split_into_tiles(rows: Tensor, *padding: int) -> Tensor:
        return F.pad(rows, (0, 0, *padding), value=-1).unfold(1, m + 2 * border, m)

    vertical = rearrange(split_into_tiles(_enumerate_rows(N, H, W), top, bottom), "n y x k -> (n y) x 1 k")
    horizontal = split_into_tiles(_enumerate_rows(len(vertical), W, m + 2), border, border + -W % m)
    horizontal = rearrange(horizontal, "y x i k -> i 1 y x k")
    return [build_sparse_matrix(vertical, matrix), build_sparse_matrix(horizontal, matrix[:, None, None])]


@lru_cache(MAX_CACHED_SHAPES)
def build_output_transform(N: int, H: int, W: int, m: int) -> list[SparseMatrix]:
    """Aᵀ p A, from rows [m + 2, m + 2, tiles] to [N, H, W]."""
    A, tile_rows, tile_columns = get_transform_matrices(m)[0], N * -(-H // m), -(-W // m)
    horizontal = rearrange(_enumerate_rows(m + 2, m + 2, tile_rows, tile_columns), "i j y x -> y i x 1 j")
    vertical = rearrange(_enumerate_rows(tile_rows, m + 2, m * tile_columns), "(n y) i x -> n y x i", n=N)
    y = torch.arange(H)
    return [build_sparse_matrix(horizontal, A), build_sparse_matrix(vertical[:, y // m, :W], A[y % m, None])]


def iterate_transformed_chunks(x: Tensor, m: int, border: int) -> Iterator[tuple[tuple[int, int, int], Tensor]]:
    """Split x [N, C, H, W] into batches of images, or strips of one image.

    Yields each chunk's N, H and W, and its transformed tiles [(m + 2)², tiles, C].
    """
    N, C, H, W = x.shape
    rows = x.permute(0, 2, 3, 1).reshape(-1, C)
    height = m * max(1, TILES_PER_CHUNK // -(-W // m))
    batch_size = max(1, height // H)
    for n, top in product(range(0, N, batch_size), range(0, H, height)):
        count, bottom = min(batch_size, N - n), min(top + height, H)
        first, last = max(0, top - border), min(bottom + border, H)
        padding = first - top + border, bottom + -bottom % m + border - last
        chunk = rows[(n * H + first) * W : ((n + count - 1) * H + last) * W]
        tiles = apply_sparse_matrices(chunk, build_tile_transform(count, last - first, W, *padding, m, border))
        yield (count, bottom - top, W), tiles.view((m + 2) ** 2, -1, C)


def winograd_conv2d(x: Tensor, transformed: Tensor, bias: Tensor | None, m: int) -> Tensor:
    """The convolution of x [N, C, H, W] with `transform_weight`'s result."""
    N, _, H, W = x.shape
    chunks = [
        apply_sparse_matrices(torch.bmm(tiles, transformed).flatten(0, 1), build_output_transform(*shape, m))
        for shape, tiles in iterate_transformed_chunks(x, m, border=1)
    ]
    y = torch.cat(chunks) if len(chunks) > 1 else chunks[0]
    return (y if bias is None else y.add_(bias)).view(N, H, W, -1).permute(0, 3, 1, 2)


class Winograd(torch.autograd.Function):
    """Both gradients use the algorithm too: the input's is a convolution, and the weight's is its transpose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, m: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.m = m
        # Autograd forbids in-place changes to a view that a Function returns, unless it is detached.
        return winograd_conv2d(x.detach(), transform_weight(weight, m), bias, m).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        m = ctx.m
        dx = dw = None
        G = get_transform_matrices(m)[1]
        if ctx.needs_input_grad[0]:
            dx = winograd_conv2d(dy, transform_weight(weight, m, backwards=True), None, m)
        if ctx.needs_input_grad[1]:
            total = x.new_empty(len(G), *weight.shape[:2])
            pairs = zip(iterate_transformed_chunks(dy, m, 0), iterate_transformed_chunks(x.detach(), m, 1), strict=True)
            for i, ((_, dy_tiles), (_, x_tiles)) in enumerate(pairs):
                total.baddbmm_(dy_tiles.mT, x_tiles, beta=min(i, 1))
            dw = torch.bmm(G.T.expand(len(weight), -1, -1), total.transpose(0, 1)).mT.unflatten(2, (3, 3))
        return dx, dw, dy.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None, None


class FastConv(Conv):
    memoized: tuple[Any, ...] = (None,)  # of a frozen layer: a key, the transformed weight, and the weight

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        pixel_count = x.numel() // x.shape[1]
        if not (m := self.select_tile_size(x, pixel_count)):
            return super().forward(x)
        if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
            return Winograd.apply(x, weight, bias, m)
        # Transformed weights are up to 4 times as large. Over many pixels, recomputing them costs little.
        if weight.requires_grad or (pixel_count >= 4096 and weight.numel() > MAX_MEMOIZED_WEIGHTS):
            return winograd_conv2d(x, transform_weight(weight, m), bias, m)
        key = m, weight.data_ptr(), weight.is_inference() or weight._version
        if self.memoized[0] != key:  # holding the weight prevents the reuse of its address
            self.memoized = key, transform_weight(weight, m).contiguous(), weight.detach()
        return winograd_conv2d(x, self.memoized[1], bias, m)

    def select_tile_size(self, x: Tensor, pixel_count: int) -> int:
        """The fastest m, or 0 for a direct convolution. bfloat16 has too little precision for the transforms."""
        if (
            not x.is_cpu
            or x.dtype != torch.float32
            or torch.is_autocast_enabled("cpu")
            or torch.compiler.is_compiling()
        ):
            return 0
        # With few tiles, reading the transformed weights dominates the time, or in training computing them.
        min_tile_count = max(48 if self.weight.requires_grad else 16, self.out_channels // 16)
        return 4 if pixel_count >= 16 * min_tile_count else 2 if pixel_count >= 4 * min_tile_count else 0


class FastUpsample(Upsample, FastConv):
    pass


def split_bfloat16(x: Tensor) -> tuple[Tensor, Tensor]:
    """Float32 x as the sum of two bfloat16 tensors. The gradient passes through the first."""
    # Rounded with integers, since a compiler would remove a cast to bfloat16 and back.
    high = ((x.detach().view(torch.int32) + 2**15) & -(2**16)).view(torch.float32)
    return (high + (x - x.detach())).bfloat16(), (x.detach() - high).bfloat16()


def attend_in_split_bfloat16(channels: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """`attend_block_causally` for float32 inputs whose first `channels` need 16 bits, with a GPU's flash kernels.

    Those kernels take only half precision, so such a channel enters three times: (a + δa)(b + δb) ≈ a b + a δb + δa b.
    """
    d = q.shape[-1]
    (q_high, q_low), (k_high, k_low) = split_bfloat16(q[..., :channels]), split_bfloat16(k[..., :channels])
    q = torch.cat([q_high, q_high, q_low, q[..., channels:].bfloat16()], -1)
    k = torch.cat([k_high, k_low, k_high, k[..., channels:].bfloat16()], -1)
    return attend_block_causally(q, k, F.pad(v.bfloat16(), (0, 2 * channels)), scale=d**-0.5)[..., :d]


def use_flash_attention(network: nn.Module) -> None:
    """For training in bfloat16 on a GPU. It applies to frame attention that has float32 `ray_channels`."""
    layer: Any
    for layer in network.modules():
        if channels := getattr(layer, "ray_channels", 0):
            layer.attend_causally = partial(attend_in_split_bfloat16, channels)


def use_fast_layers(network: nn.Module) -> None:
    fast_classes = {nn.Conv2d: FastConv, Conv: FastConv, Upsample: FastUpsample}
    conv: Any
    for conv in (layer for layer in network.modules() if type(layer) in fast_classes):
        shape = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode
        is_wide = min(conv.in_channels, conv.out_channels) >= MIN_WINOGRAD_CHANNELS
        if is_wide and shape == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros"):
            conv.__class__ = fast_classes[type(conv)]

"""Causal frame attention (CausNVS section 3) with its KV cache, and MetaView's parallel geometry attention.

In frame attention a view attends to itself and to its context views. The context is given in one of two forms:

    Clip    all earlier frames of a training clip. Each frame's keys are encoded once.
    Window  any set of views, with poses relative to the query's view. Sampling fills it from the KV cache.

Shapes: B clips, F views in this pass, W views per window, H heads, L = h w tokens per view, d channels per head.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

import cape
from camera import build_pose, compute_pose_distance, compute_relative_pose
from rope3d import XYZEncoding, decode_xyz_output, encode_xyz_key, encode_xyz_query

Grid = tuple[int, int]  # h, w
TIE_TOLERANCE = 1e-4  # pose distances that differ by less are equal


class Clip(NamedTuple):
    """The cameras of training clips under the causal mask: frame i attends to frames 0 to i."""

    K: Tensor  # [B, F, 3, 3] normalized intrinsics
    c2w: Tensor  # [B, F, 4, 4] relative to the clip's centre, in units of scene depth


class Window(NamedTuple):
    """Each view's context. It holds relative poses only."""

    K: Tensor  # [B, F, 3, 3] the view's own normalized intrinsics
    views: Tensor  # [B, F, W] indices of its context views: frames of the same clip, or entries of the cache
    valid: Tensor  # [B, F, W] attention weight in [0, 1]: below 1 as a view fades out, 0 for padding
    context_K: Tensor  # [B, F, W, 3, 3]
    pose: Tensor  # [B, F, W, 4, 4] from the context's camera to the view's, in units of scene depth

    def select_slots(self, slots: slice) -> "Window":
        return Window(self.K, *(t[:, :, slots] for t in self[1:]))


def centre_poses(c2w: Tensor, scene_scale: float = 1.0) -> Tensor:
    """Poses [..., F, 4, 4] in a frame with the first camera's axes and its origin at the mean camera position."""
    centre = build_pose(c2w[..., :1, :3, :3], c2w[..., :3, 3].mean(-2, keepdim=True))
    return compute_relative_pose(centre, c2w, scene_scale).float()


def mask_to_slots(mask: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """A boolean attention mask [..., F, F] to `Window.views` and `Window.valid`, each [..., F, size]."""
    views = mask.int().argsort(dim=-1, descending=True, stable=True)[..., :size]
    return views, mask.gather(-1, views).float()


def build_clip_window(c2w: Tensor, K: Tensor, mask: Tensor, size: int, scene_scale: float = 1.0) -> Window:
    """The window (without B) of a clip whose frame i attends to frame j where `mask[i, j]`.

    c2w [F, 4, 4] in float64, normalized K [F, 3, 3]. A strictly lower triangular mask is the causal one.
    """
    views, valid = mask_to_slots(mask, size)
    pose = compute_relative_pose(c2w[:, None], c2w[views], scene_scale)
    return Window(K.float(), views, valid, K[views].float(), pose.float())


def attend_block_causally(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    """Frame i attends to frames 0 to i, for [B, F, H, L, d] each. It needs no mask, so flash attention applies."""
    L = q.shape[3]
    k, v = (rearrange(t, "b f h l d -> b h (f l) d") for t in (k, v))
    outputs = [
        F.scaled_dot_product_attention(q[:, i], k[:, :, : (i + 1) * L], v[:, :, : (i + 1) * L], scale=scale)
        for i in range(q.shape[1])
    ]
    return torch.stack(outputs, 1)


def gather_context(layer: Any, kv: Tensor, window: Window, grid: Grid, cached: Tensor | None) -> list[Tensor]:
    """A window's encoded keys and values, as a list of parts [B, F, some of W, ...].

    The window starts with the `cached` views. Its other slots index the views of this pass, whose keys and values
    are `kv` [B, F, ...]: every slot in training, and none when streaming.
    """
    parts = [] if cached is None else [cached]
    cached_count = 0 if cached is None else cached.shape[2]
    if cached_count < window.views.shape[2]:
        # kv[b, index] as a product with a one-hot matrix, whose gradient is fast and deterministic.
        peers = window.select_slots(slice(cached_count, None))
        one_hot = peers.views[..., None] == torch.arange(kv.shape[1], device=kv.device)
        parts.append(layer.encode_context(torch.einsum("bfwg,bg...->bfw...", one_hot.to(kv.dtype), kv), peers, grid))
    return parts


class FrameAttention(nn.Module):
    """With CaPE as in eq. (2). Another encoding overrides `encode_context`, and maybe `encode_own` and `output`."""

    encoding = "cape"
    encode_query: Callable = staticmethod(cape.encode_query)
    encode_key: Callable = staticmethod(cape.encode_key)
    attend_causally: Callable = staticmethod(attend_block_causally)

    def __init__(self, width: int, heads: int, layer: int = 0) -> None:
        super().__init__()
        self.heads = heads
        self.layer = layer  # its index among the network's frame attentions
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        # Not in the paper: RMS-normalized queries and keys, which keep high learning rates stable.
        self.gain = nn.Parameter(torch.ones(2, heads, 1, width // heads))
        self.out = nn.Linear(width, width)
        nn.init.zeros_(self.out.weight)  # so the new layer leaves a pretrained UNet's output unchanged (Appendix A)
        nn.init.zeros_(self.out.bias)

    def get_cache_shape(self, h: int, w: int) -> tuple[int, ...]:
        return 2, self.heads, h * w, self.out.in_features // self.heads

    def project(
        self, x: Tensor, cameras: Clip | Window, grid: Grid, t: Tensor | None = None
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Tokens [B F, L, C] to queries [B, F, H, L, d], and keys and values [B, F, 2, H, L, d], all without pose.

        A subclass may also use the views' timesteps t [B, F], and return inputs of an auxiliary loss in the list.
        """
        qkv = rearrange(self.qkv(self.norm(x)), "(b f) l (n h d) -> b f n h l d", b=len(cameras.K), n=3, h=self.heads)
        qk = (F.rms_norm(qkv[:, :, :2], qkv.shape[-1:], eps=1e-6) * self.gain).to(qkv.dtype)
        return qk[:, :, 0], torch.stack([qk[:, :, 1], qkv[:, :, 2]], 2), []

    def encode_own(self, q: Tensor, kv: Tensor, window: Window, grid: Grid) -> tuple[Tensor, Tensor]:
        """A view's pose relative to itself is the identity, so CaPE leaves its queries and its own keys unchanged."""
        return q, kv

    def encode_context(self, kv: Tensor, window: Window, grid: Grid) -> Tensor:
        """Encode pose-free keys and values [B, F, W, 2, H, L, d] with their poses relative to each view."""
        k, v = kv.unbind(3)
        return torch.stack([self.encode_key(k, window.pose[:, :, :, None]), v], 3)

    def output(self, mixed: Tensor, window: Any, grid: Grid) -> Tensor:
        """The attention output [B F, H, L, d] to the tokens' residual update [B F, L, C]."""
        return self.out(rearrange(mixed, "n h l d -> n l (h d)"))

    def attend_clip(self, q: Tensor, kv: Tensor, clip: Clip) -> Tensor:
        """CaPE factorizes into one matrix per query and one per key, so each frame is encoded once."""
        (k, v), c2w = kv.unbind(2), clip.c2w[:, :, None]
        return self.attend_causally(self.encode_query(q, c2w), self.encode_key(k, c2w), v).flatten(0, 1)

    def attend_window(self, q: Tensor, kv: Tensor, window: Window, grid: Grid, context: Tensor | None) -> Tensor:
        q, own_kv = self.encode_own(q, kv, window, grid)
        parts = [own_kv[:, :, None], *gather_context(self, kv, window, grid, context)]
        k, v = torch.cat([rearrange(p, "b f w n h l d -> n (b f) h w l d") for p in parts], 3).flatten(3, 4)
        mask = F.pad(window.valid.log(), (1, 0)).to(q.dtype)[..., None].expand(-1, -1, -1, q.shape[3])
        mask = rearrange(mask, "b f w l -> (b f) 1 1 (w l)")
        return F.scaled_dot_product_attention(q.flatten(0, 1), k, v, attn_mask=mask)

    def forward(
        self, x: Tensor, cameras: Clip | Window, grid: Grid, context: Tensor | None = None, t: Tensor | None = None
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """softmax(q′ k′ᵀ / √d) v for tokens [B F, L, C]. `context` is `encode_context` of a window's cached views.

        Returns the tokens' update, the keys and values for the cache, and `project`'s list.
        """
        q, kv, extras = self.project(x, cameras, grid, t)
        with torch.autocast(x.device.type, enabled=False):  # attention keeps the dtype that `project` chose
            if isinstance(cameras, Clip):
                mixed = self.attend_clip(q, kv, cameras)
            else:
                mixed = self.attend_window(q, kv, cameras, grid, context)
        return self.output(mixed.to(x.dtype), cameras, grid), kv, extras


class EscherNetAttention(FrameAttention):
    """With CaPE in EscherNet's convention (see cape.py)."""

    encode_query = staticmethod(cape.encode_eschernet_query)
    encode_key = staticmethod(cape.encode_eschernet_key)


class KVCache:
    """Keys and values of up to `capacity` past views, one tensor [capacity, *cache_shape] per layer.

    They are stored without pose. Cameras stay on the host in float64, and are applied to the keys only as
    relative poses. (Keys encoded in a world frame would lose CaPE's invariance in bfloat16.)
    """

    def __init__(self, layers: list[Tensor]) -> None:
        self.layers = layers
        self.capacity = len(layers[0])
        self.c2w = torch.eye(4, dtype=torch.float64).repeat(self.capacity, 1, 1)
        self.K = torch.eye(3, dtype=torch.float64).repeat(self.capacity, 1, 1)
        self.is_input = [False] * self.capacity
        self.occupied: list[int] = []  # the entries in use, oldest first

    def build_window(
        self, c2w: Tensor, K: Tensor, size: int, scene_scale: float, causal: bool = True, fade: float = 0
    ) -> Window:
        """The windows (B = 1) of new views c2w [F, 4, 4], K [F, 3, 3], with `size` slots for cached views.

        Views that are denoised together get extra slots for each other. Each attends to at most `size` views in all.
        """
        view_count = len(c2w)
        inputs = {entry for entry in self.occupied if self.is_input[entry]}
        peer_slots = min(view_count - 1, size - min(len(inputs), (size + 1) // 2))
        all_c2w, all_K = torch.cat([self.c2w, c2w]), torch.cat([self.K, K])  # new views follow the cache's entries
        rows, weights = [], []
        for i in range(view_count):
            peers = [self.capacity + j for j in range(i if causal else view_count) if j != i]
            distance = compute_pose_distance(all_c2w, c2w[i], scene_scale)
            selected = select_nearest_views(self.occupied + peers, inputs, distance, size)
            cached = [view for view in selected if view < self.capacity]
            new = [view for view in selected if view >= self.capacity]
            rows.append(cached + [-1] * (size - len(cached)) + new + [-1] * (peer_slots - len(new)))
            weights.append(compute_fade_weights(selected, inputs, distance, fade)[rows[-1]])
        views = torch.where(torch.tensor(rows) >= 0, torch.tensor(rows), self.capacity)  # padding gets a nearby pose
        index = torch.where(views < self.capacity, views, views - self.capacity)
        pose = compute_relative_pose(c2w[:, None], all_c2w[views], scene_scale)
        return Window(*(t[None] for t in (K.float(), index, torch.stack(weights), all_K[views].float(), pose.float())))

    def write(self, kv: list[Tensor], c2w: Tensor, K: Tensor, is_input: bool, scene_scale: float) -> None:
        """Store one view's keys and values, [1, *cache_shape] per layer."""
        entry = len(self.occupied)
        if entry == self.capacity:
            # Evict the view whose pose is nearest to another's. An input is evicted only to store another input.
            candidates = [i for i in self.occupied if not self.is_input[i]] or (self.occupied if is_input else [])
            if not candidates:
                return
            distance = compute_pose_distance(self.c2w[candidates, None], torch.cat([self.c2w, c2w[None]]), scene_scale)
            distance[range(len(candidates)), candidates] = torch.inf
            entry = _sort_by_distance(candidates[::-1], distance.amin(1).flip(0))[0]  # a tie evicts the newer
            self.occupied.remove(entry)
        self.occupied.append(entry)
        self.c2w[entry], self.K[entry], self.is_input[entry] = c2w, K, is_input
        index = torch.tensor([entry]).to(kv[0].device)  # a tensor, so that one XLA graph serves every entry
        for layer, new in zip(self.layers, kv, strict=True):
            layer.index_copy_(0, index, new)


def select_nearest_views(views: list[int], inputs: set[int], distance: Tensor, size: int) -> list[int]:
    """Select `size` of `views` (oldest first): half, rounded up, are the nearest inputs, the rest the nearest of all.

    The paper takes only the nearest views. Generated views would then soon displace the input images.
    """
    ranked = _sort_by_distance(views, distance[views])
    reserved = [view for view in ranked if view in inputs][: (size + 1) // 2]
    return (reserved + [view for view in ranked if view not in reserved])[:size]


def compute_fade_weights(selected: list[int], inputs: set[int], distance: Tensor, fade: float) -> Tensor:
    """Every view's attention weight, and a last 0 for padding. Not in the paper, whose views jump at a switch.

    An input's margin is how much nearer it is than the nearest input outside the window. Its weight falls from 1 to 0
    as that margin falls from `fade` times the largest margin to 0.
    """
    weight = F.pad(torch.ones(len(distance)), (0, 1))
    if fade and (excluded := list(inputs - set(selected))):
        margin = distance[excluded].min() - distance[list(inputs)] + 2 * TIE_TOLERANCE  # a near-tie keeps some weight
        weight[list(inputs)] = (margin / (fade * margin.max())).clamp(0, 1).float()
    return weight


def _sort_by_distance(views: list[int], distance: Tensor) -> list[int]:
    """Near-ties keep their order in `views`, so that rounding errors cannot swap them."""
    values, order = distance.sort()
    rank = torch.empty_like(order)
    rank[order] = (values.diff(prepend=values[:1]) > TIE_TOLERANCE).cumsum(0)
    return [views[i] for i in rank.argsort(stable=True)]


class HeadNorm(nn.RMSNorm):
    """RMS norm over a head's channels. It keeps its input's precision under autocast."""

    def __init__(self, d: int) -> None:
        super().__init__(d, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


def project_heads(x: Tensor, layers: tuple[nn.Linear, ...], norm_q: HeadNorm, norm_k: HeadNorm) -> list[Tensor]:
    """Tokens [B, L, C] through the q, k and v layers, to [B, H, L, d] each."""
    q, k, v = (rearrange(layer(x), "b l (h d) -> b h l d", d=len(norm_q.weight)) for layer in layers)
    return [norm_q(q), norm_k(k), v]


class ParallelAttention(nn.Module):
    """MetaView's adapter: one softmax over image and geometry tokens, and the only place where cameras enter.

    Layer names are those of the released weights.
    """

    def __init__(self, width: int, heads: int, geometry: bool) -> None:
        super().__init__()
        self.to_q, self.to_k, self.to_v = (nn.Linear(width, width) for _ in range(3))
        self.norm_q, self.norm_k = HeadNorm(width // heads), HeadNorm(width // heads)
        if geometry:
            self.to_q_3D, self.to_k_3D, self.to_v_3D = (nn.Linear(width, width) for _ in range(3))
            self.norm_added_q, self.norm_added_k = HeadNorm(width // heads), HeadNorm(width // heads)
        self.to_out = nn.Sequential(nn.Linear(width, width))  # one for both kinds of token
        for parameter in self.to_out.parameters():
            nn.init.zeros_(parameter)  # so the untrained model is exactly the backbone

    def project(self, x: Tensor, g: Tensor | None, D: XYZEncoding) -> list[Tensor]:
        """Image tokens [B, 2L, C] and geometry tokens [B, L, C] to Dᵀq, D⁻¹k and D⁻¹v, joined as [B, H, 3L, d] each."""
        qkv = project_heads(x, (self.to_q, self.to_k, self.to_v), self.norm_q, self.norm_k)
        if g is not None:
            layers = self.to_q_3D, self.to_k_3D, self.to_v_3D
            geometry_qkv = project_heads(g, layers, self.norm_added_q, self.norm_added_k)
            qkv = [torch.cat(pair, 2) for pair in zip(qkv, geometry_qkv, strict=True)]
        q, k, v = qkv
        return [encode_xyz_query(q, D), encode_xyz_key(k, D), encode_xyz_key(v, D)]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, D: XYZEncoding) -> Tensor:
        mixed = F.scaled_dot_product_attention(q, k, v)
        return self.to_out(rearrange(decode_xyz_output(mixed, D), "b h l d -> b l (h d)"))

    def forward(self, x: Tensor, g: Tensor | None, D: XYZEncoding) -> tuple[Tensor, list[Tensor]]:
        """The tokens' updates [B, 3L, C], and a list for the inputs of a subclass's auxiliary loss."""
        q, k, v = self.project(x, g, D)
        return self.attend(q, k, v, D), []

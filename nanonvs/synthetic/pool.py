"""Procedural rooms, rendered once and kept on the device, and augmented views sampled from them.

Sampling is batched tensor work with no read from the device, so a GPU never waits for data.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from camera import Size, build_pose
from nanonvs.device import exit_with_parent
from nanonvs.files import compute_digest, get_cache_directory, load_cached, save_cached
from nanonvs.synthetic.dataset import create_furnished_room

VIEWS_PER_ROOM = 9
ROOMS_PER_SHARD = 10  # a multiple of PANNING_PERIOD


class RoomViews(NamedTuple):
    """V views each of B rooms."""

    images: Tensor  # [B, V, 3, H, W]: uint8 in the pool, and in [-1, 1] once sampled
    depth: Tensor  # [B, V, H/2, W/2] in metres
    c2w: Tensor  # [B, V, 4, 4] in metres
    K: Tensor  # [B, V, 3, 3] normalized intrinsics


def render_rooms(seeds: range, side: int, device: torch.device) -> RoomViews:
    batches = torch.arange(VIEWS_PER_ROOM).split(1 if device.type == "cpu" else 3)  # one view fits a CPU's cache
    rows = []
    for seed in seeds:
        room = create_furnished_room(seed, VIEWS_PER_ROOM, device)
        images = torch.cat([room.capture_images(views, side) for views in batches])
        depth = room.trace_rays(room.c2w, room.K, (side // 2, side // 2))[0].unflatten(1, (side // 2, -1))
        rows.append((images, depth.half(), room.c2w.float(), room.K.float()))
    return RoomViews(*(torch.stack(column).cpu() for column in zip(*rows, strict=True)))


def get_shard_path(directory: Path, index: int) -> Path:
    return directory / f"{index:06d}.pt"


def cache_shard(directory: Path, index: int, side: int, device: torch.device) -> None:
    """Render one shard of rooms on `device` into the cache, unless it is there."""
    if not get_shard_path(directory, index).exists():
        load_shard(directory, index, side, device)


def load_shard(directory: Path, index: int, side: int, device: torch.device) -> list[Tensor]:
    """The fields of `RoomViews` for one shard of rooms: from the cache, or else rendered on `device` and cached."""
    if (shard := load_cached(path := get_shard_path(directory, index))) is None:
        shard = list(render_rooms(range(index * ROOMS_PER_SHARD, (index + 1) * ROOMS_PER_SHARD), side, device))
        save_cached(path, shard)
    return shard


def _init_worker() -> None:
    """A worker uses one thread, and exits when its parent does."""
    torch.set_num_threads(1)
    exit_with_parent()


class RoomPool:
    """Up to `capacity` rooms, with the seeds from 0. `workers` processes render ahead into the cache."""

    def __init__(self, capacity: int, side: int, device: torch.device, workers: int = 0) -> None:
        self.side = side
        self.device = device
        self.capacity = capacity + -capacity % ROOMS_PER_SHARD
        self.room_count = 0
        sample = render_rooms(range(2), 8, torch.device("cpu"))  # it changes when the renderer does
        self.directory = get_cache_directory() / "rooms" / compute_digest(side, *sample)
        shapes = (3, side, side), (side // 2, side // 2), (4, 4), (3, 3)
        self.rooms = RoomViews(
            *(
                torch.empty(self.capacity, VIEWS_PER_ROOM, *shape, dtype=t.dtype, device=device)
                for t, shape in zip(sample, shapes, strict=True)
            )
        )
        self.executor = ProcessPoolExecutor(max(workers, 1), multiprocessing.get_context("spawn"), _init_worker)
        self.pending = {
            index: self.executor.submit(cache_shard, self.directory, index, side, device)
            for index in range(self.capacity // ROOMS_PER_SHARD if workers else 0)
        }

    def grow(self, room_count: int) -> None:
        """Load shards until the pool holds at least `room_count` rooms, or is full."""
        while self.room_count < min(room_count, self.capacity):
            index = self.room_count // ROOMS_PER_SHARD
            if index in self.pending:
                self.pending.pop(index).result()
            shard = load_shard(self.directory, index, self.side, self.device)
            for column, rows in zip(self.rooms, shard, strict=True):
                column[self.room_count : self.room_count + ROOMS_PER_SHARD] = rows
            self.room_count += ROOMS_PER_SHARD

    def close(self) -> None:
        self.executor.shutdown(cancel_futures=True)

    def sample_rooms(self, count: int) -> Tensor:
        """Room indices [count, 1], which are also the rooms' seeds."""
        return torch.randint(self.room_count, (count, 1), device=self.device)

    def sample_views(self, rooms: Tensor, views: Tensor, size: Size) -> RoomViews:
        """The `views` [B, V] of `rooms` [B, 1] at `size`, with a random crop, mirroring and colour jitter.

        The crop and the mirroring are drawn on the host, once per batch.
        """
        (width, height), cells = size, self.side // 2  # a cell is a pixel of the depth maps
        zoom_draw, left_draw, top_draw, mirror_draw = torch.rand(4).tolist()
        max_zoom = max(1, self.side / max(size))
        crop_width, crop_height = (round(cells / max_zoom**zoom_draw**2 * n / max(size)) for n in size)
        left = round(left_draw * (cells - crop_width))
        top = round((0.5 + (top_draw - 0.5) * (height / width) ** 2) * (cells - crop_height))  # wide crops stay central
        images = self.rooms.images[..., 2 * top : 2 * (top + crop_height), 2 * left : 2 * (left + crop_width)]
        images = F.interpolate(
            images[rooms, views].flatten(0, 1) / 255, (height, width), mode="bicubic", antialias=True
        )
        depth = self.rooms.depth[..., top : top + crop_height, left : left + crop_width][rooms, views].float()
        depth = F.interpolate(depth, (height // 2, width // 2), mode="nearest-exact")
        c2w, K = self.rooms.c2w[rooms, views], self.rooms.K[rooms, views]
        for axis, (start, extent) in enumerate([(left, crop_width), (top, crop_height)]):
            K[..., axis, 2] -= start / cells
            K[..., axis, :] *= cells / extent
        if mirror_draw < 0.5:
            images, depth = images.flip(-1), depth.flip(-1)
            c2w[..., 0, :] *= -1
            c2w[..., :, 0] *= -1
            K[..., 0, 2] = 1 - K[..., 0, 2]
        return RoomViews(2 * jitter_colours(images.unflatten(0, views.shape).clamp(0, 1)) - 1, depth, c2w, K)


def blur_views(images: Tensor, amount: Tensor) -> Tensor:
    """Images [B, V, 3, H, W], blended with their 3x3 box blur by `amount` [B, V or 1] in [0, 1]."""
    blurred = F.avg_pool2d(images.flatten(0, 1), 3, stride=1, padding=1, count_include_pad=False)
    return images.lerp(blurred.unflatten(0, images.shape[:2]), amount[..., None, None, None])


def jitter_colours(images: Tensor) -> Tensor:
    """Images [B, V, 3, H, W] in [0, 1], with a random tone curve, saturation, blur and noise for each room."""
    B, device = len(images), images.device
    gamma, saturation, contrast = (0.25 * torch.randn(3, B, 1, 1, 1, 1, device=device)).exp()
    blur, noise, permute_draw = torch.rand(3, B, 1, device=device)
    channel_order = torch.rand(B, 1, 3, 1, 1, device=device).argsort(2).expand_as(images)
    images = torch.where(permute_draw[..., None, None, None] < 0.5, images.gather(2, channel_order), images) ** gamma
    images = images.mean(2, keepdim=True).lerp(images, 0.8 * saturation**2)
    images = images.mean((1, 2, 3, 4), keepdim=True).lerp(blur_views(images, blur**4), contrast)
    return (images + 0.012 * noise[..., None, None, None] ** 3 * torch.randn_like(images)).clamp(0, 1)


def degrade_views(views: RoomViews, amount: Tensor) -> RoomViews:
    """Imitate the errors of generated views, by `amount` [B, V] in [0, 1]: blur, and a slightly wrong rotation.

    All poses also get a far smaller error, as estimated poses have.
    """
    angle = 0.008 * amount + 0.0014 * torch.rand_like(amount[:, :1]) ** 3
    R = views.c2w[..., :3, :3]
    noise = torch.randn_like(R) * angle[..., None, None]
    skew = noise - noise.mT
    c2w = build_pose(R + R @ (skew + skew @ skew / 2), views.c2w[..., :3, 3])  # R exp(skew), to second order
    return views._replace(images=blur_views(views.images, amount), c2w=c2w)


def sample_scene_scale(depth: Tensor, jitter: float) -> Tensor:
    """[B]: the geometric mean of depth maps [B, H, W], with a log-normal error as a measurement would have."""
    return (depth.log().mean((1, 2)) + jitter * torch.randn(len(depth), device=depth.device)).exp()

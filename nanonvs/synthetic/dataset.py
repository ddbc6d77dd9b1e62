"""The synthetic data set: which kind of procedural scene each seed gives."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from camera import axis_angle_to_matrix, build_intrinsics, build_pose
from nanonvs.scenes.scene import Scene
from nanonvs.synthetic.rooms import PANNING_PERIOD, Room, is_panning_seed
from nanonvs.synthetic.walks import Walk

WIDE_LENS_PROBABILITY = 0.25  # a 16:9 image has a wider field of view than a square one


def create_furnished_room(seed: int, view_count: int = 10, device: str | torch.device = "cpu") -> Room:
    """Mostly walks through furnished rooms. The rest are rough rooms, which have more kinds of shape and of path.

    In the last of every PANNING_PERIOD seeds, the camera pans through a large angle.
    """
    rng, kind = np.random.default_rng([seed, 7]), seed % PANNING_PERIOD
    is_rough = kind == 0 or (kind % 2 == 0 and rng.uniform() < 0.3)
    room = Room(seed, view_count, device, rough=True) if is_rough else Walk(seed, view_count, device)
    if is_panning_seed(seed) and not is_rough:  # a rough room of this seed already pans
        middle = room.c2w[view_count // 2]
        yaw = np.linspace(-0.5, 0.5, view_count)[:, None] * [0, rng.choice([-1, 1]) * rng.uniform(1, 2.4), 0]
        positions = middle[:3, 3].lerp(room.c2w[:, :3, 3], rng.uniform(0, 0.3))
        room.c2w = build_pose(axis_angle_to_matrix(torch.from_numpy(yaw)) @ middle[:3, :3], positions)
    if rng.uniform() < WIDE_LENS_PROBABILITY:
        focal_length = math.exp(rng.uniform(math.log(0.48), math.log(0.75)))
        room.K = build_intrinsics(focal_length, focal_length, 0.5, 0.5).expand(view_count, 3, 3)
    return room


@dataclass
class RoomDataset:
    """The rooms with these seeds, as scenes that render each image on demand."""

    seeds: range
    side: int
    device: str | torch.device = "cpu"
    rough: bool = False
    furnished: bool = False

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, i: int) -> Scene:
        create_room = create_furnished_room if self.furnished else partial(Room, rough=self.rough)
        return create_room(self.seeds[i], device=self.device).to_scene(self.side)

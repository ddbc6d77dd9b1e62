"""Procedural walks through a furnished room, like real-estate videos. They are the default weights' training data.

They add what rooms.py lacks: level floors, textureless walls that extend beyond the inputs' overlap, and furniture
close to the camera. World y points down, and the floor is at y = 0.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from camera import axis_angle_to_matrix, build_intrinsics, build_pose
from nanonvs.synthetic.rooms import PERFORATED_BOXES, Room
from nanonvs.synthetic.wall_sections import WOOD_COLOUR, Material, WallBox, sample_material, sample_wall_section

Shape = tuple[np.ndarray, np.ndarray, Material]  # its centre and half its extent, in metres
MAX_BOXES = 56
MAX_SOLID_BOXES = MAX_BOXES - 3  # all but the room and the two perforated boxes
MAX_ROUND_SHAPES = 6


def sample_walk_poses(rng: np.random.Generator, views: int) -> Tensor:
    """Poses [V, 4, 4] at eye level. The camera moves mostly forward while it turns."""
    s = np.linspace(-0.5, 0.5, views)
    s = s + rng.normal(0, 0.25) * s**2  # acceleration
    mean_yaw = rng.uniform(-np.pi, np.pi)
    heading_offset = rng.normal(0, 1.0)
    travel = rng.uniform(0.25, 2.4)
    turn = rng.normal(0, 0.3) - rng.uniform(0, 0.3) * travel * np.sin(heading_offset)  # biased to fixate
    heading = mean_yaw + heading_offset + rng.normal(0, 0.4) * s
    eye = travel * s[:, None] * np.stack([np.sin(heading), rng.normal(0, 0.06) + 0 * s, np.cos(heading)], 1)
    eye += rng.normal(0, 0.012, (views, 3)) - [0, rng.uniform(1.1, 1.7), 0]
    yaw = (mean_yaw + turn * s)[:, None] * [0, 1, 0]
    tilt = rng.normal([-0.09, 0, 0], [0.09, 0, 0.015]) + rng.normal(0, [0.06, 0, 0.02]) * s[:, None]
    tilt += rng.normal(0, 0.004, (views, 3))
    R = axis_angle_to_matrix(torch.from_numpy(yaw)) @ axis_angle_to_matrix(torch.from_numpy(tilt))
    return build_pose(R, torch.from_numpy(eye))


def sample_kitchen_section(rng: np.random.Generator, start: float, end: float, wood: np.ndarray) -> Iterator[WallBox]:
    """As `sample_wall_section`: cupboards below and above a counter."""
    colour = wood if rng.uniform() < 0.6 else rng.normal(1.2, 0.6)
    yield (start, end), (0.87, 0.92), 0.65, sample_material(rng, rng.normal(-0.5, 1.2), 2.0, (1.0, 1.0))
    for heights, depth in ((0.1, 0.87), 0.6), ((1.4, 2.2), 0.35):
        yield (start, end), heights, depth, sample_material(rng, colour, rng.uniform(0.3, 2), (0.4, 0.02))


def sample_furniture(
    rng: np.random.Generator, position: np.ndarray, wood: np.ndarray, wall: Material
) -> Iterator[Shape]:
    """The boxes of one free-standing object whose base is at `position`."""
    kind = rng.choice(["table", "chair", "block", "wall"], p=[0.25, 0.2, 0.3, 0.25])
    wood_material = sample_material(rng, wood + rng.normal(-0.5, 0.8), 0.8, (0.5, 0.03))
    cloth = sample_material(rng, rng.normal(-0.2, 0.9) + rng.normal(0, 0.35, 3), rng.uniform(0.2, 3), (0.5, 0.5))

    def create_box(
        x: float, z: float, low: float, high: float, half_x: float, half_z: float, material: Material
    ) -> Shape:
        return position + np.array([x, -(low + high) / 2, z]), np.array([half_x, (high - low) / 2, half_z]), material

    half_x, half_z = (0.22, 0.22) if kind == "chair" else rng.uniform(0.3, 0.9, 2)
    if kind == "wall":  # a partition with a door frame
        half_x, half_z = rng.permutation([half_x + 0.3, 0.07])
        yield create_box(0, 0, 0, 3.5, half_x, half_z, wall)
        half_x, half_z = (half_x + 0.02, 0.04) if half_x > half_z else (0.04, half_z + 0.02)
        yield create_box(0, 0, 0, 2.1, half_x, half_z, wood_material)
    elif kind == "block":  # a bed, a sofa or a counter
        top = rng.uniform(0.4, 0.9)
        yield create_box(0, 0, 0, top, half_x, half_z, wood_material if top > 0.7 else cloth)
        yield create_box(0, 0, top, top + 0.06, half_x + 0.04, half_z + 0.04, cloth)
    else:
        top = 0.45 if kind == "chair" else rng.uniform(0.45, 0.9)
        yield create_box(0, 0, top - 0.05, top, half_x, half_z, wood_material)
        for x, z in (-1, -1), (-1, 1), (1, -1), (1, 1):
            yield create_box(x * (half_x - 0.04), z * (half_z - 0.04), 0, top, 0.025, 0.025, wood_material)
        if kind == "chair":
            yield create_box(0, rng.choice([-0.2, 0.2]), 0.6, 1.0, half_x, 0.025, cloth)


class Walk(Room):
    """Walk number `seed`, with `views` cameras. It has a rough room's camera model and perforated boxes (plants)."""

    def __init__(self, seed: int, views: int, device: str | torch.device = "cpu") -> None:
        super().__init__(seed, views, device, rough=True)
        rng = np.random.default_rng([seed, 2])
        self.c2w = sample_walk_poses(rng, views)
        f = rng.uniform(0.7, 1.25)
        self.K = build_intrinsics(f, f, 0.5, 0.5).expand(views, 3, 3)
        eyes = self.c2w[:, :3, 3].numpy()
        forward = self.c2w[views // 2, :3, 2].numpy() * [1, 0, 1]
        forward_margin = forward * rng.uniform(1, 5)
        low = eyes.min(0) - rng.uniform(0.7, 2.2, 3) + forward_margin.clip(max=0)
        high = eyes.max(0) + rng.uniform(0.7, 2.2, 3) + forward_margin.clip(min=0)
        low[1], high[1] = -rng.uniform(2.4, 3.2), 0

        wood = WOOD_COLOUR + rng.normal(-0.4, 0.5)
        paint = rng.normal(0.4, 0.7) + rng.normal(0, 0.2, 3)
        trim = sample_material(rng, 2.0 if rng.uniform() < 0.7 else wood, 0.2)
        wall_contrast = 1.8 * rng.uniform() ** 5 + 0.08
        room_materials = [sample_material(rng, paint + rng.normal(0, 0.2), wall_contrast) for _ in range(6)]
        floor_colour = wood + rng.normal(0, 0.7)
        floor_contrast = rng.uniform(0.2, 1.5)
        zoom_u, zoom_v = rng.choice([0.02, 0.3, 0.8], 2)
        floor = sample_material(rng, floor_colour, floor_contrast, (zoom_u, zoom_v))
        room_materials[2:4] = sample_material(rng, paint / 3 + 1, 0.1), floor

        def sample_visible_point(height: float = 0) -> np.ndarray:
            """A random point in the field of view, `height` metres above the floor."""
            lateral = rng.uniform(-0.9, 0.9) * np.array([forward[2], 0, -forward[0]])
            return ((forward + lateral) * rng.uniform(0.5, 5) - [0, height, 0]).clip(low + 0.2, high - [0.2, 0, 0.2])

        def is_clear_of_cameras(shape: Shape) -> bool:
            return bool(np.linalg.norm((abs(eyes - shape[0]) - shape[1]).clip(min=0), axis=1).min() > 0.4)

        def compute_view_angle(shape: Shape) -> float:
            """The angle between the optical axis and the nearest edge of `shape`."""
            offset = shape[0] - eyes.mean(0)
            distance = np.linalg.norm(offset)
            return np.arccos(offset @ forward / distance) - np.arctan(shape[1].max() / distance)

        boxes = list(sample_wall_boxes(rng, low, high, trim, wood))
        for _ in range(rng.integers(1, 7)):
            furniture = list(sample_furniture(rng, sample_visible_point(), wood, room_materials[0]))
            boxes += furniture * all(map(is_clear_of_cameras, furniture))

        def sample_ornament(extent: np.ndarray) -> Shape:
            colour = rng.normal(-0.4, 1.3) + rng.normal(0, 0.5, 3)
            material = sample_material(rng, colour, rng.uniform(0, 4), (1.0, 1.0))
            shape = sample_visible_point(rng.uniform(0.4, 2.4)), extent, material
            return shape if is_clear_of_cameras(shape) and rng.uniform() < 0.7 else (low - 1, extent / 100, material)

        boxes = sorted(filter(is_clear_of_cameras, boxes), key=compute_view_angle)[:MAX_SOLID_BOXES]
        boxes += [sample_ornament(rng.uniform(0.02, 0.2, 3)) for _ in range(MAX_SOLID_BOXES - len(boxes))]
        plants = [sample_ornament(rng.uniform([0.15, 0.15, 0.004], [0.5, 0.5, 0.004])) for _ in range(2)]
        shapes = [((low + high) / 2, (high - low) / 2, room_materials[0]), *boxes]
        shapes[PERFORATED_BOXES.start : PERFORATED_BOXES.start] = plants
        shapes += [sample_ornament(np.exp(rng.uniform(-3.5, -1.1, 3))) for _ in range(MAX_ROUND_SHAPES)]

        centre, half_extent, materials = (torch.tensor(np.array(column)) for column in zip(*shapes, strict=True))
        materials = materials[:, None].repeat(1, 6, 1)
        materials[0] = torch.tensor(room_materials)
        self.box_count = MAX_BOXES
        self.centre = self._to_device(centre)
        self.half_extent = self._to_device(half_extent)
        self.to_unit = torch.diag_embed(1 / self.half_extent)
        self.material = self._to_device(materials.flatten(0, 1))
        self.specular = self._to_device(torch.from_numpy(rng.normal(0, 0.2, (len(shapes), 1)).clip(min=0)))
        self.light_position = self._to_device(torch.from_numpy(sample_visible_point(rng.uniform(1.2, 2.2))))


def sample_wall_boxes(
    rng: np.random.Generator, low: np.ndarray, high: np.ndarray, trim: Material, wood: np.ndarray
) -> Iterator[Shape]:
    """The boxes along the four walls of a room between the corners `low` and `high`."""
    for axis, wall, inwards in (0, low, 1), (0, high, -1), (2, low, 1), (2, high, -1):
        wall_start, wall_end = low[2 - axis], high[2 - axis]
        is_kitchen = rng.uniform() < 0.2
        parts: list[WallBox] = [((wall_start, wall_end), (0, 0.12), 0.02, trim)]  # the skirting board
        start = wall_start + rng.uniform(0, 1)
        while (end := start + rng.uniform(1.0, 1.7)) < wall_end:
            if is_kitchen:
                parts += sample_kitchen_section(rng, start, end, wood)
            else:
                parts += sample_wall_section(rng, start, end, trim, wood)
            start = end + (0.02 if is_kitchen else 0.15 + rng.exponential(0.6))
        for along, (bottom, top), depth, material in parts:
            spans = [(wall[axis], wall[axis] + inwards * depth), (-top, -bottom), along]
            corners = np.array(spans[:: 1 - axis])
            yield corners.mean(1), abs(corners[:, 1] - corners[:, 0]) / 2, material

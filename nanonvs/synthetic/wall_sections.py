"""Materials, and what stands along a wall in walks.py: windows, doors, shelves, sofas and chests, all made of boxes."""

from collections.abc import Iterator

import numpy as np

Material = list[float]  # a row of `Room.material`
Span = tuple[float, float]
WallBox = tuple[Span, Span, float, Material]  # in metres: along a wall, up from the floor, and out from the wall

WOOD_COLOUR = np.array([0.45, -0.15, -0.75])  # RGB logits
SKY_COLOUR = np.array([0.3, 1.1, 2.6])


def sample_material(
    rng: np.random.Generator, colour: np.ndarray | float, contrast: float, zoom: Span = (0.3, 0.3)
) -> Material:
    return [*(colour + rng.normal(0, 0.06, 3)), contrast, *zoom, *rng.uniform(-1, 1, 2)]


def sample_wall_section(
    rng: np.random.Generator, start: float, end: float, trim: Material, wood: np.ndarray
) -> Iterator[WallBox]:
    """The boxes of one fixture or piece of furniture, from `start` to `end` metres along a wall."""
    kind = rng.choice(["window", "door", "shelves", "sofa", "chest"], p=[0.3, 0.2, 0.1, 0.2, 0.2])
    middle = (start + end) / 2
    wood_material = sample_material(rng, wood + rng.normal(-0.6, 0.4), 0.6, (0.5, 0.02))
    if kind == "window":
        low, high = rng.uniform(0.7, 1.0), rng.uniform(2.0, 2.3)
        yield (start, end), (low, high), 0.03, trim
        for pane in (start + 0.09, middle - 0.04), (middle + 0.04, end - 0.09):
            yield pane, (low + 0.09, high - 0.09), 0.035, sample_material(rng, SKY_COLOUR, 0.6)
    elif kind == "door":
        yield (middle - 0.55, middle + 0.55), (0, 2.15), 0.03, trim
        yield (middle - 0.45, middle + 0.45), (0, 2.05), 0.035, wood_material
    elif kind == "shelves":
        yield (start, end), (0, 1.9), 0.3, wood_material
        for level in (0.15, 0.75, 1.35):
            yield (start + 0.08, end - 0.08), (level, level + 0.45), 0.305, sample_material(rng, -0.3, 3.0, (0.3, 0.01))
    else:  # a sofa or a chest, under a painting
        half_width = rng.uniform(0.25, 0.4) * (end - start)
        low, high = rng.uniform(1.15, 1.35), rng.uniform(1.85, 2.1)
        yield (middle - half_width, middle + half_width), (low, high), 0.03, sample_material(rng, -2.2, 0)
        canvas = sample_material(rng, rng.normal(0.3, 0.6, 3), 2.5, (0.15, 0.15))
        yield (middle - half_width + 0.07, middle + half_width - 0.07), (low + 0.07, high - 0.07), 0.035, canvas
        if kind == "sofa":
            cloth = rng.normal(-0.7, 0.6) + rng.normal(0, 0.5, 3)
            yield (start, end), (0, 0.45), 0.85, sample_material(rng, cloth, 0.4)
            yield (start, end), (0.45, 0.9), 0.25, sample_material(rng, cloth - 0.4, 0.4)
        else:
            yield (start, end), (0, rng.uniform(0.6, 0.9)), 0.45, wood_material

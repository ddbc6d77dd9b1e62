"""Procedural rooms, ray-traced in torch, with exact cameras and depth in metres.

Every shape is a unit cube, cylinder or ball under an affine map. Shape 0 is the room, seen from inside.
World y points down. All surfaces of a room sample their textures from one random image.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from camera import Size, axis_angle_to_matrix, build_intrinsics, compute_rays, look_at
from nanonvs.files import write_json
from nanonvs.scenes.scene import Scene, to_image
from nanonvs.scenes.transforms import write_transforms

SHAPE_COUNTS = {False: (11, 4), True: (22, 6)}  # boxes and round shapes, in a plain and a rough room. The room is a box
PERFORATED_BOXES = slice(5, 7)  # of a rough room's boxes: sheets with holes
WALL_PANELS = slice(7, 13)  # of a rough room's boxes: paintings, doors and windows
MOTIONS = ("sideways", "forward", "orbit", "turning")
PANNING_PERIOD = 5  # in one of this many rough rooms, the camera pans through a large angle
FIRST_HELD_OUT_SEED = 1_000_000_000  # training uses smaller seeds


def is_panning_seed(seed: Any) -> Any:
    """For an integer, or elementwise for a tensor."""
    return seed % PANNING_PERIOD == PANNING_PERIOD - 1


def _sample_uniform(rng: np.random.Generator, low: object, high: object, *shape: int) -> Tensor:
    return torch.as_tensor(rng.uniform(low, high, shape or None), dtype=torch.float64)  # type: ignore[call-overload]


def _sample_normal(rng: np.random.Generator, *shape: int) -> Tensor:
    return torch.from_numpy(rng.normal(size=shape))


def sample_camera_path(rng: np.random.Generator, motion: str, s: Tensor, motion_scale: float) -> Tensor:
    """Poses [V, 4, 4] at times s [V] in [-1/2, 1/2], near the origin and facing about +z."""
    x, down, z = torch.eye(3, dtype=torch.float64)
    side = rng.choice([-1, 1]) * x
    heading = F.normalize((z if motion == "forward" else side) + _sample_normal(rng, 3) * (0.35 - 0.17 * down), dim=0)
    travel = motion_scale * rng.uniform(0.2, 1) * {"sideways": 1.3, "forward": 2.2, "orbit": 2.2}.get(motion, 0.7)
    s = s[:, None]
    eye = travel * (s * heading + 0.25 * s**2 * _sample_normal(rng, 3) + 0.015 * _sample_normal(rng, len(s), 3))
    forward = z + rng.normal(0.1, 0.12) * down
    if motion == "orbit":
        target = forward * rng.uniform(2, 4.5)
    else:
        yaw = s * motion_scale * rng.normal() * (0.45 if motion == "turning" else 0.17)
        yaw = s * float(rng.choice([-1, 1])) * rng.uniform(1, 2.4) if motion == "panning" else yaw
        target = eye + forward * yaw.cos() + x * yaw.sin()
    c2w = look_at(eye, target, down)
    jitter = 0.03 * _sample_normal(rng, 3) + 0.06 * s * _sample_normal(rng, 3) + 0.008 * _sample_normal(rng, len(s), 3)
    c2w[:, :3, :3] = c2w[:, :3, :3] @ axis_angle_to_matrix(jitter)
    return c2w


def generate_texture(rng: np.random.Generator, side: int = 384) -> Tensor:
    """A texture [3, side, side] around zero: overlapping shapes of all sizes, as in natural images, plus 1/f noise."""
    canvas = Image.new("RGB", (side, side), (128, 128, 128))
    draw = ImageDraw.Draw(canvas)
    n = 900  # shapes
    radius = np.sort(2.0 * rng.uniform(0.001, 1, n) ** -0.62)[::-1, None] * np.exp(rng.normal(0, 0.6, (n, 2)))
    centre = rng.uniform(0, side, (n, 2))
    colours = (128 + rng.normal(0, 50, (n, 1)) + rng.normal(0, 17, (n, 3))).clip(0, 255).astype(int)
    kinds = rng.choice(3, n, p=rng.dirichlet([4, 2, 1]))
    for box, colour, kind in zip(np.hstack([centre - radius, centre + radius]).tolist(), colours.tolist(), kinds):  # noqa: B905
        (draw.rectangle, draw.ellipse, draw.line)[kind](box, fill=tuple(colour))
    noise = torch.zeros(1, 3, 3, 3)
    for octave in range(1, 8):
        size = side >> 7 - octave
        detail = rng.standard_normal((1, 1, size, size), dtype=np.float32)
        noise = F.interpolate(noise, (size, size), mode="bilinear") + torch.from_numpy(detail) * 0.85**octave
    return torch.from_numpy(np.array(canvas)).permute(2, 0, 1) / 128 - 1 + rng.uniform(0.03, 0.25) * noise[0]


class Room:
    """Room number `seed`, with `views` cameras along one path.

    A `rough` room is harder to match: it has untextured, striped and specular surfaces, thin objects, wider baselines,
    and a phone's camera model, with sharpening, clipping and a changing exposure. Objects surround its cameras.
    """

    def __init__(self, seed: int, views: int = 10, device: str | torch.device = "cpu", rough: bool = False) -> None:
        self.seed = seed
        self.device = device
        self.rough = rough
        self.box_count = SHAPE_COUNTS[rough][0]
        n = sum(SHAPE_COUNTS[rough])
        rng = np.random.default_rng([seed, 0])
        uniform, normal = partial(_sample_uniform, rng), partial(_sample_normal, rng)
        is_panning = rough and is_panning_seed(seed)
        self.motion = "panning" if is_panning else MOTIONS[seed % len(MOTIONS)]
        motion_scale = 1.4 if rough else 1.0
        times = torch.linspace(-0.5, 0.5, views, dtype=torch.float64)
        self.c2w = sample_camera_path(rng, self.motion, times, motion_scale)
        if rough and rng.uniform() < 0.25:  # separate images, not a video
            self.c2w[:, :3, 3] += rng.uniform(0, 0.15) * normal(views, 3)
        f = math.exp(rng.uniform(math.log(0.7), math.log(1.7)))
        self.K = build_intrinsics(f, f, *rng.normal(0.5, 0.01, 2)).expand(views, 3, 3)

        # Lay the room out along its own axes, with walls that keep clear of the cameras.
        axes = axis_angle_to_matrix(uniform([0, -0.8, 0], [0, 0.8, 0]))
        eyes = self.c2w[:, :3, 3] @ axes
        low = eyes.amin(0) - uniform([1.0, 0.8, 1.0], [4.0, 2.0, 2.0])
        high = eyes.amax(0) + uniform([1.0, 0.8, 1.8], [4.0, 1.6, 6.0])
        half_extent = uniform(math.log(0.08), math.log(0.9), n, 3).exp()
        if rough:  # three poles and a shelf
            half_extent[1:4] = uniform([0.015, 0.4, 0.015], [0.06, 1.2, 0.06], 3, 3)
            half_extent[4, 1] = 0.03
        bearing = torch.cat([uniform(-0.7, 0.7, n, 1), uniform(-0.3, 0.4, n, 1), torch.ones(n, 1)], 1)
        if rough:
            half_extent[PERFORATED_BOXES] = uniform([0.15, 0.15, 0.004], [0.8, 0.8, 0.004], 2, 3)
            max_yaw = 1.5 if is_panning else rng.uniform(0.1, 1.2)
            rotation = axis_angle_to_matrix(uniform([0, -max_yaw, 0], [0, max_yaw, 0], n, 3))
            bearing = (rotation @ bearing[..., None])[..., 0]
        centre = ((bearing * uniform(1.6, 6.5, n, 1)) @ axes).clamp(low, high)  # some are clamped to a wall
        is_on_floor = uniform(0, 1, n) < 0.5
        centre[is_on_floor, 1] = high[1] - half_extent[is_on_floor, 1]
        clearance = torch.cdist(centre, eyes).amin(1) - 0.7
        half_extent *= (clearance / half_extent.norm(dim=1)).clamp(1e-3, 1)[:, None]  # shrink shapes near a camera
        tilt = normal(n, 3) * (uniform(0, 1, n, 1) < 0.4)
        tilt[is_on_floor, ::2] = 0
        if rough:  # each wall panel moves along its ray, to the first wall that the ray hits
            ray = (bearing[WALL_PANELS] * torch.tensor([1, 0.6, 1])) @ axes
            distance, wall_axis = (torch.where(ray > 0, high, low) / ray).min(1)
            centre[WALL_PANELS] = distance[:, None] * ray
            tilt[WALL_PANELS] = 0
            half_extent[WALL_PANELS] = uniform(0.2, 0.9, *ray.shape).scatter(1, wall_axis[:, None], 0.04)
            is_removed = uniform(0, 1, n - 1, 1) < rng.uniform(0, 0.5)
            half_extent[1:] *= torch.where(is_removed, 1e-3, 1)
        centre[0], half_extent[0] = (low + high) / 2, (high - low) / 2
        tilt[0] = 0

        self.centre = self._to_device(centre @ axes.T)
        self.half_extent = self._to_device(half_extent)
        to_unit = (axes @ axis_angle_to_matrix(tilt)).mT / half_extent[:, :, None]  # world offsets to the unit shape
        self.to_unit = self._to_device(to_unit)
        self.is_ball = self._to_device(uniform(0, 1, n - self.box_count, 1) < 0.6)
        self.light_position = self._to_device(axes @ (low + (high - low) * uniform(0.1, [0.9, 0.4, 0.9])))

        # Each of a shape's six sides has a colour, a contrast and a region of the texture.
        colour = rng.normal(-0.2, 0.4) + 0.17 * normal(3) + 1.15 * normal(n, 1, 1) + 0.55 * normal(n, 6, 1)
        colour = colour + rng.uniform(0.05, 0.6) * normal(n, 1, 3) + 0.12 * normal(n, 6, 3)
        contrast = rng.uniform(1.5, 4.5) * uniform(0.05, 1, n, 6, 1)
        if rough:
            contrast *= torch.where(uniform(0, 1, n, 6, 1) < rng.uniform(0, 0.7), 0.12, 1.2)
            colour = colour + rng.uniform(0, 0.5) * normal(3)
        zoom = (0.5 * normal(n, 1, 2) + rng.normal(-1.2, 0.3)).exp().expand(n, 6, 2)
        if rough:  # a texture stretched along one axis gives planks and blinds
            zoom = zoom * torch.where(uniform(0, 1, n, 6, 2) < 0.12, 0.03, 1)
        shift = uniform(-1, 1, n, 6, 2)
        self.material = self._to_device(torch.cat([colour, contrast, zoom, shift], -1).flatten(0, 1))

        # The camera model: a gain for each view and channel, and an unsharp mask.
        s = torch.linspace(-0.5, 0.5, views)[:, None]
        drift = s * rng.uniform() * (rng.normal(0, 0.3) + 0.05 * normal(3))
        self.exposure = self._to_device(rng.normal(0.05, 0.2) + drift).exp()[..., None, None]
        self.sharpening = rng.uniform(0, 1.2)
        self.specular = self._to_device(rough * (0.25 * normal(n, 1)).clamp(min=0))

    def _to_device(self, t: Tensor) -> Tensor:
        return t.float().to(self.device)

    @cached_property
    def texture(self) -> Tensor:
        return self._to_device(generate_texture(np.random.default_rng([self.seed, 1])))

    def trace_rays(self, c2w: Tensor, K: Tensor, size: Size) -> tuple[Tensor, Tensor, Tensor]:
        """For V cameras and R pixels: the depth [V, R], the shape hit [V, R] and the world point [V, R, 3]."""
        c2w = self._to_device(c2w)
        eye = c2w[:, :3, 3]
        direction = c2w[:, :3, :3] @ compute_rays(self._to_device(K), size[1], size[0]).mT  # z = 1, so t is depth
        o = self.to_unit @ (eye[:, None] - self.centre)[..., None]  # [V, shapes, 3, 1]
        d = (self.to_unit.flatten(0, 1) @ direction).unflatten(1, (-1, 3))  # [V, shapes, 3, R]
        # A ray is inside the cube while it is between all three pairs of planes ...
        inverse = (d + 1e-12).reciprocal()
        middle, width = -o * inverse, inverse.abs_()
        enter, leave = (middle - width).amax(2), middle.add_(width).amin(2)
        # ... and inside a ball (or, without y, a cylinder) between the roots of |o + t d|² = 1.
        (ox, oy, oz), (dx, dy, dz) = o[:, self.box_count :].unbind(2), d[:, self.box_count :].unbind(2)
        oy, dy = oy * self.is_ball, dy * self.is_ball
        a, b, c = dx * dx + dy * dy + dz * dz, ox * dx + oy * dy + oz * dz, ox * ox + oy * oy + oz * oz - 1
        root = (b * b - a * c).clamp_(min=0).sqrt_()  # 0 for a miss, which empties the interval
        enter[:, self.box_count :].clamp_(min=(-b - root) / a)
        leave[:, self.box_count :].clamp_(max=(root - b) / a)
        if self.rough:  # a ray passes through a perforated box where the texture is dark
            hit = o[:, PERFORATED_BOXES, :2] + enter[:, PERFORATED_BOXES, None] * d[:, PERFORATED_BOXES, :2]
            uv = hit.mT.flatten(0, 1).clamp(-1, 1)
            opacity = F.grid_sample(self.texture[None, :1], uv[None] * 0.3, align_corners=False)[0, 0]
            leave[:, PERFORATED_BOXES] *= (opacity > 0).unflatten(0, (len(eye), -1))
        t = torch.where((enter < leave) & (enter > 0), enter, torch.inf)
        t[:, 0] = leave[:, 0]
        depth, shape = t.min(1)
        return depth, shape, eye[:, None] + depth[..., None] * direction.mT

    def render(self, c2w: Tensor, K: Tensor, size: Size, supersample: float = 1.5) -> Tensor:
        """Images [V, 3, H, W] in [0, 1] from cameras c2w [V, 4, 4] with normalized intrinsics K [V, 3, 3]."""
        w, h = (round(supersample * n) for n in size)
        _, shape, point = self.trace_rays(c2w, K, (w, h))
        to_unit = F.embedding(shape, self.to_unit.flatten(1)).unflatten(-1, (3, 3))
        local = (to_unit * (point - F.embedding(shape, self.centre))[..., None, :]).sum(-1)
        axis = local.abs().max(-1, keepdim=True).indices
        side = 2 * axis + (local.gather(-1, axis) > 0)
        side = torch.where(shape < self.box_count, side[..., 0], 0)
        colour, contrast, zoom, shift = F.embedding(6 * shape + side, self.material).split([3, 1, 2, 2], -1)
        x, y, z = (local * F.embedding(shape, self.half_extent)).split(1, -1)
        uv = torch.cat([torch.where(axis == 0, z, x), torch.where(axis == 1, z, y)], -1) * zoom + shift
        texture = F.grid_sample(self.texture[None], uv[None], padding_mode="reflection", align_corners=False)
        albedo = (colour + contrast * texture[0].permute(1, 2, 0)).sigmoid()
        # Diffuse shading, plus a Blinn-Phong highlight. Boxes get slightly rounded edges.
        normal = torch.where(shape[..., None] < self.box_count, F.softshrink(local, 0.93), local)
        normal = F.normalize((to_unit * normal[..., None]).sum(-2), dim=-1)
        to_light = F.normalize(self.light_position - point, dim=-1)
        to_eye = F.normalize(self._to_device(c2w[:, None, :3, 3]) - point, dim=-1)
        diffuse = 0.65 + 0.55 * (normal * to_light).sum(-1, keepdim=True).abs()
        highlight = (normal * F.normalize(to_light + to_eye, dim=-1)).sum(-1, keepdim=True).abs() ** 40
        radiance = albedo * diffuse + F.embedding(shape, self.specular) * highlight
        image = radiance.clamp(0, 1).unflatten(1, (h, w)).permute(0, 3, 1, 2)
        return F.interpolate(image, (size[1], size[0]), mode="bilinear", antialias=True)

    def capture_images(self, views: Tensor, side: int) -> Tensor:
        """Images [V, 3, side, side] in uint8, from the room's cameras with the indices `views`."""
        images = self.render(self.c2w[views], self.K[views], (side, side))
        if self.rough:
            blurred = F.avg_pool2d(images, 3, stride=1, padding=1, count_include_pad=False)
            images = (self.exposure[views] * (images + self.sharpening * (images - blurred))).clamp(0, 1)
        return (255 * images).round().byte()

    def to_scene(self, side: int) -> Scene:
        """This room as square images, and depth maps of half their side. Both are rendered on demand."""

        def render_images(frames: Sequence[int], _: int | None) -> Iterator[Image.Image]:
            # A CPU is fastest when a batch fits its cache, any other device when it is large.
            rays_per_batch = 2**15 if self.texture.is_cpu else 2**21
            for batch in torch.tensor(frames).split(max(1, rays_per_batch // side**2)):
                yield from map(to_image, self.capture_images(batch, side))

        def render_depth(i: int) -> Tensor:
            size = side // 2, side // 2
            return self.trace_rays(self.c2w[i, None], self.K[i, None], size)[0].view(size).cpu()

        frames = list(range(len(self.c2w)))
        files = [f"{i:03d}.png" for i in frames]
        name = f"room-{self.seed}"
        fingerprint = partial(_fingerprint_renderer, self.rough)
        return Scene(name, files, self.c2w, self.K, frames, render_images, render_depth, get_fingerprint=fingerprint)


@cache
def _fingerprint_renderer(rough: bool) -> bytes:
    """A small rendered image, so that a change to the renderer invalidates the rooms' cached latents."""
    return next(iter(Room(0, rough=rough).to_scene(32).photos([0], None))).tobytes()


def write_room(room: Room, directory: Path, side: int, with_depth: bool = True) -> None:
    """Save a room as a scene directory, with splits of 1, 2 and 4 inputs."""
    scene = room.to_scene(side)
    last = len(room.c2w) - 1
    frames = [{"file_path": f"images/{file}"} for file in scene.files]
    (directory / "images").mkdir(parents=True)
    for i, image in enumerate(scene.photos(scene.present, None)):
        image.save(directory / frames[i]["file_path"])
        if with_depth:
            frames[i]["depth_file_path"] = f"depth/{scene.files[i]}"
            millimetres = 1000 * room.trace_rays(room.c2w[i, None], room.K[i, None], (side, side))[0].view(side, side)
            (directory / "depth").mkdir(exist_ok=True)
            depth_image = Image.fromarray(millimetres.round().cpu().numpy().astype(np.uint16))
            depth_image.save(directory / "depth" / scene.files[i])
    write_transforms(directory / "transforms.json", frames, room.c2w, room.K, [(side, side)] * len(frames))
    for inputs in ([0], [0, last], [0, last, round(0.35 * last), round(0.65 * last)]):
        split = {"train_ids": inputs, "test_ids": [i for i in range(last) if i not in inputs]}
        write_json(directory / f"train_test_split_{len(inputs)}.json", split)

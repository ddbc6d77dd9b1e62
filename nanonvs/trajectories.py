"""Camera paths that stay within what the photos cover. Lengths follow the scene's depth, so a path suits any unit.

Paths are laid out in the first input's frame, with the scene's depth as 1. `inputs` are poses [N, 4, 4] in that frame.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from camera import Camera, axis_angle_to_matrix, build_pose, compute_pose_distance, compute_relative_pose, look_at

PATH_NAMES = ("through", "there-and-back", "orbit", "spiral", "dolly", "pan")
DEFAULT_SPEED = 0.012  # scene depths a frame, when the frame count is not given
MIN_PATH_FRAMES, MAX_PATH_FRAMES = 48, 240
SMOOTHING_LENGTH = 0.03  # `build_spline_path` removes camera shake of about this wavelength and less
KEYFRAME_SMOOTHING_LENGTH = 0.002  # small enough to interpolate
LENGTH_PER_RADIAN = 0.3  # the length that a turn of one radian counts as
SUBJECT_OFFSET = 0.1  # of an orbit's look-at point towards the inputs, as a fraction of their distance
MAX_GAP = 0.25  # the pose distance from the nearest input beyond which much of a view is unobserved
MIN_PATH_LENGTH = 1e-4
CURVE_SAMPLE_COUNT = 512  # of a curve, before it is resampled into frames
X, Y, Z = torch.eye(3, dtype=torch.float64)


def build_named_path(name: str, c2w: Tensor, depth: float, frames: int | None = None, radius: float = 1.0) -> Tensor:
    """Poses [frames, 4, 4] for the inputs' poses c2w [N, 4, 4]. All paths but "through" are loops.

    `radius` is a factor on the size of those in RADIUS_PATHS.
    """
    inputs = compute_relative_pose(c2w[0], c2w, depth)

    def sample_poses(count: int) -> Tensor:
        s = torch.linspace(0, 1, count, dtype=torch.float64)
        if name in ("through", "there-and-back"):
            return build_spline_path(inputs, s if name == "through" else 1 - (2 * s - 1).abs())
        s = s * (count - 1) / count  # a loop does not repeat its first frame
        return RADIUS_PATHS[name](inputs, s, radius) if name in RADIUS_PATHS else build_pan_path(inputs, s)

    if frames is None:
        length = float(_compute_arc_lengths(sample_poses(MAX_PATH_FRAMES))[-1])
        frames = min(max(round(length / DEFAULT_SPEED), MIN_PATH_FRAMES), MAX_PATH_FRAMES)
    return _to_world_poses(sample_poses(frames), c2w[0], depth)


def interpolate_keyframes(keyframes: list[Camera], depth: float, frames: int) -> list[Camera]:
    """`frames` cameras on a cubic spline through the keyframes, at constant speed. Intrinsics change linearly."""
    c2w = torch.stack([camera.c2w for camera in keyframes])
    poses = compute_relative_pose(c2w[0], c2w, depth)
    s = torch.linspace(0, 1, frames, dtype=torch.float64)
    lengths = _compute_arc_lengths(poses)
    if lengths[-1] < MIN_PATH_LENGTH:  # at most a zoom
        path, lengths = poses[:1].expand(frames, 4, 4), torch.arange(len(poses)).double()
    else:
        path = build_spline_path(poses, s, KEYFRAME_SMOOTHING_LENGTH)
    entries = torch.stack([camera.normalized_K for camera in keyframes]).flatten(1).T
    K = np.stack([np.interp((s * lengths[-1]).numpy(), lengths.numpy(), entry.numpy()) for entry in entries], 1)
    return [
        Camera(*pair, (1, 1)) for pair in zip(_to_world_poses(path, c2w[0], depth), K.reshape(-1, 3, 3), strict=True)
    ]


def select_path(c2w: Tensor, depth: float) -> tuple[str, list[int]]:
    """The path for a capture (around an object, along a walk, or forward-facing), and its poses' indices in order.

    A walk that jumps across a region that no photo covers is reduced to its longest continuous part.
    """
    name, order = _classify_capture(c2w, depth)
    if name != "through":
        return name, order
    walk = c2w[order]
    midpoints = interpolate_poses(walk, (torch.arange(len(walk) - 1) + 0.5).double() / (len(walk) - 1))
    gaps = compute_pose_distance(midpoints[:, None], c2w, depth).amin(1)
    cuts = (gaps > max(MAX_GAP, 10 * float(gaps.median()))).nonzero()[:, 0] + 1
    part = max(torch.tensor(order).tensor_split(cuts), key=len)
    name, order = _classify_capture(c2w[part], depth) if len(cuts) else (name, list(range(len(part))))
    return name, part[order].tolist()


def _classify_capture(c2w: Tensor, depth: float) -> tuple[str, list[int]]:
    distance = compute_pose_distance(c2w[:, None], c2w, depth)
    diameter = distance.max()
    given_order = list(range(len(c2w)))
    if diameter < 0.05:
        return "spiral", given_order
    if _find_object_centre(compute_relative_pose(c2w[0], c2w, depth)) is not None:
        return "orbit", given_order
    waypoints = [0]  # far enough apart that camera shake does not add to the length
    for i in given_order:
        waypoints += [i] if distance[waypoints[-1], i] > 0.2 * diameter else []
    if distance[waypoints[:-1], waypoints[1:]].sum() < 1.8 * diameter:
        return "through", given_order
    if diameter < 1.2:  # back and forth over a small area
        return "spiral", given_order
    order = [int(distance.sum(1).argmax())]  # a nearest-neighbour tour from the outermost pose
    while len(order) < len(c2w):
        order.append(int(distance[order[-1]].index_fill(0, torch.tensor(order), math.inf).round(decimals=6).argmin()))
    is_shuffled = distance.diagonal(1).sum() > 2 * distance[order[:-1], order[1:]].sum()
    return "through", order if is_shuffled else given_order


def build_spline_path(inputs: Tensor, s: Tensor, smoothing_length: float = SMOOTHING_LENGTH) -> Tensor:
    """Poses at fractions s [M] of the arc length of a smoothing spline through the inputs."""
    if _compute_arc_lengths(inputs)[-1] < MIN_PATH_LENGTH:  # a single viewpoint, so move to the right
        inputs = torch.stack([inputs[0], inputs[0] @ build_pose(torch.eye(3).double(), 0.15 * X)])
    # Rotations are fitted entry by entry, which needs knots less than 90 degrees apart.
    angles = _compute_relative_rotations(inputs[:-1], inputs[1:]).norm(dim=1)
    counts = (angles / 0.9).ceil().clamp(min=1).int().tolist()
    indices = [i + j / count for i, count in enumerate(counts) for j in range(count)] + [len(counts)]
    knots = interpolate_poses(inputs, s.new_tensor(indices) / len(counts))

    # The curve x minimises Σ w |x(u) - knot|² + smoothing_length⁴ ∫ |x''|², where w is the arc length around a knot.
    u = _compute_arc_lengths(knots)
    step = u[-1] / (CURVE_SAMPLE_COUNT - 1)
    basis = (1 - (u[:, None] / step - torch.arange(CURVE_SAMPLE_COUNT)).abs()).clamp(min=0)  # linear interpolation
    weight = torch.gradient(u)[0] + 1e-6 * u[-1]
    weight[[0, -1]] *= 1e6  # pins the endpoints
    curvature = torch.eye(CURVE_SAMPLE_COUNT, dtype=torch.float64).diff(n=2, dim=0)
    stiffness = min(smoothing_length, 0.05 * float(u[-1])) ** 4 / step**3

    def fit_spline(values: Tensor, w: Tensor) -> Tensor:
        return torch.linalg.solve(basis.T * w @ basis + stiffness * curvature.T @ curvature, basis.T * w @ values)

    is_input = s.new_tensor(indices).frac() == 0  # the added knots would hold the positions to straight lines
    rotations = fit_spline(knots[:, :3, :3].flatten(1), weight).unflatten(1, (3, 3))
    curve = _orthonormalize_poses(build_pose(rotations, fit_spline(knots[:, :3, 3], weight * is_input)))

    lengths = _compute_arc_lengths(curve)
    lengths = lengths / lengths[-1]
    i = (torch.searchsorted(lengths, s) - 1).clamp(0, CURVE_SAMPLE_COUNT - 2)
    return interpolate_poses(curve, (i + (s - lengths[i]) / (lengths[i + 1] - lengths[i])) / (CURVE_SAMPLE_COUNT - 1))


def build_orbit_path(inputs: Tensor, s: Tensor, radius: float) -> Tensor:
    """Around the point that the inputs face, over the azimuths that they cover: a full circle, or back and forth."""
    swing = (2 * math.pi * s).sin()
    if (centre := _find_object_centre(inputs)) is None:
        central_pose, extent = _compute_central_pose(inputs)
        return central_pose @ _scale_about(Z, radius, _rotate_about(Z, extent[0] * swing[:, None] * -Y))
    # The axis is perpendicular to the cameras' x axes, whatever their pitch. Their mean y axis breaks ties.
    right = inputs[:, :3, 0]
    down = F.normalize(inputs[:, :3, 1].mean(0), dim=0)
    axis = torch.linalg.eigh(right.T @ right / len(right) - 0.05 * down.outer(down)).eigenvectors[:, 0]
    axis = axis * (axis @ down).sign()
    offsets = inputs[:, :3, 3] - centre
    radial = offsets - (offsets @ axis)[:, None] * axis
    azimuth = torch.atan2(torch.linalg.cross(radial, radial[:1]) @ axis, radial @ radial[0])
    ordered = azimuth.sort().values
    gaps = ordered.diff(append=ordered[:1] + 2 * math.pi)
    if gaps.max() < math.radians(100):
        angle = 2 * math.pi * s
    else:
        half_range = math.pi - gaps.max() / 2
        angle = ordered[gaps.argmax()] - half_range + 0.8 * half_range * swing
    # Rotate every input to the frame's azimuth, and average those that were nearest to it.
    bandwidth = max(0.3, float(gaps.median()) / 2)
    weights = ((angle[:, None] - azimuth).cos() / bandwidth**2).softmax(1)
    at_zero_azimuth = _rotate_about(centre, azimuth[:, None] * axis) @ inputs
    mean = _orthonormalize_poses(torch.einsum("mn,nij->mij", weights, at_zero_azimuth))
    # Close-ups crop the subject, so keep the distance of the wide shots.
    distance = (mean[:, :3, 3] - centre).norm(dim=1, keepdim=True)
    factor = radius * (offsets.norm(dim=1).quantile(0.9) / distance).clamp(min=1)
    path = _rotate_about(centre, -angle[:, None] * axis) @ _scale_about(centre, factor, mean)
    # A subject that is photographed from one side extends towards that side from where the optical axes meet.
    return look_at(path[:, :3, 3], centre + SUBJECT_OFFSET * radial.mean(0), path[:, :3, 1])


def build_spiral_path(inputs: Tensor, s: Tensor, radius: float) -> Tensor:
    central_pose, extent = _compute_central_pose(inputs)
    phase = 2 * math.pi * s[:, None]
    eye = radius * extent * (phase.sin() * X + phase.cos() * Y + (phase / 2).sin() ** 2 * Z)
    return central_pose @ look_at(eye, Z, Y)


def build_dolly_path(inputs: Tensor, s: Tensor, radius: float) -> Tensor:
    eye = 0.25 * radius * (math.pi * s[:, None]).sin() ** 2 * Z
    return _compute_central_pose(inputs)[0] @ look_at(eye, eye + Z, Y)


def build_pan_path(inputs: Tensor, s: Tensor) -> Tensor:
    return _compute_central_pose(inputs)[0] @ _rotate_about(0 * Z, 0.2 * (2 * math.pi * s[:, None]).sin() * Y)


RADIUS_PATHS = {"orbit": build_orbit_path, "spiral": build_spiral_path, "dolly": build_dolly_path}


def compute_orbit_pose(c2w: Tensor, depth: float, yaw: float, pitch: float) -> Tensor:
    """Rotate a camera around the point `depth` ahead of it: to the right by `yaw` and up by `pitch`, in degrees."""
    return c2w @ _rotate_about(depth * Z, -math.radians(yaw) * Y) @ _rotate_about(depth * Z, -math.radians(pitch) * X)


def interpolate_poses(c2w: Tensor, s: Tensor) -> Tensor:
    """Poses [M, 4, 4] at positions s [M] in [0, 1] along the chain of poses c2w [N, 4, 4], piecewise linearly."""
    c2w = torch.cat([c2w, c2w[-1:]])
    index = s * (len(c2w) - 2)
    a, b = c2w[index.long()], c2w[index.long() + 1]
    fraction = index.frac()[:, None]
    R = a[:, :3, :3] @ axis_angle_to_matrix(_compute_relative_rotations(a, b) * fraction)
    return build_pose(R, a[:, :3, 3].lerp(b[:, :3, 3], fraction))


def sample_farthest_poses(c2w: Tensor, count: int) -> list[int]:
    """The indices of `count` of the poses c2w [N, 4, 4], by farthest-point sampling from the first and the last."""
    if len(c2w) <= count:
        return list(range(len(c2w)))
    extent = float((c2w[:, :3, 3] - c2w[0, :3, 3]).norm(dim=1).max()) or 1.0
    chosen = [0]
    distance = torch.full((len(c2w),), math.inf, dtype=torch.float64)
    while len(chosen) < count:
        distance = distance.minimum(compute_pose_distance(c2w, c2w[chosen[-1]], extent / 2).round(decimals=6))
        distance[chosen[-1]] = -1
        chosen.append(int(distance.argmax()) if len(chosen) > 1 else len(c2w) - 1)
    return sorted(chosen)


def _find_object_centre(inputs: Tensor) -> Tensor | None:
    """The point that all cameras face, if they do so from clearly different sides."""
    eyes, forward = inputs[:, :3, 3], inputs[:, :3, 2]
    if (forward @ forward.T).min() > math.cos(math.radians(40)):
        return None
    rejection = torch.eye(3) - forward[:, :, None] * forward[:, None]  # a point's offset from an optical axis
    centre = torch.linalg.pinv(rejection.sum(0)) @ torch.einsum("nij,nj->i", rejection, eyes)
    distance = (centre - eyes).norm(dim=1)
    is_faced = F.cosine_similarity(centre - eyes, forward).quantile(0.1) > math.cos(math.radians(20))
    directions = F.normalize(eyes - centre)
    is_surrounded = (directions @ directions.T).min() < math.cos(math.radians(40))
    return centre if is_faced and is_surrounded and distance.quantile(0.9) < 2 * distance.quantile(0.1) else None


def _compute_central_pose(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The mean pose of the inputs around their medoid, and how far [3] a path may go from it along its axes."""
    distance = compute_pose_distance(inputs[:, None], inputs)
    neighbours = inputs[distance[distance.sum(1).round(decimals=6).argmin()] < 0.8]
    pose = _orthonormalize_poses(neighbours.mean(0))
    spread = compute_relative_pose(pose, neighbours)[:, :3, 3].abs().amax(0)
    return pose, (0.7 * spread).clamp(spread.new_tensor([0.06, 0.02, 0.04]), spread.new_tensor([0.25, 0.1, 0.12]))


def _to_world_poses(poses: Tensor, origin: Tensor, depth: float) -> Tensor:
    return origin @ _scale_about(0 * Z, depth, poses)


def _scale_about(pivot: Tensor, factor: Tensor | float, poses: Tensor) -> Tensor:
    """Poses [M, 4, 4] at `factor` ([M, 1] or a number) times their distance from a point."""
    return build_pose(poses[:, :3, :3], pivot + factor * (poses[:, :3, 3] - pivot))


def _rotate_about(pivot: Tensor, axis_angle: Tensor) -> Tensor:
    """Transforms [..., 4, 4] that rotate about a point."""
    R = axis_angle_to_matrix(axis_angle)
    return build_pose(R, pivot - R @ pivot)


def _compute_relative_rotations(a: Tensor, b: Tensor) -> Tensor:
    """From poses a to poses b [M, 4, 4], as axis times angle [M, 3] in a's frame."""
    R = a[:, :3, :3].mT @ b[:, :3, :3]
    sine = (R - R.mT)[:, [2, 0, 1], [1, 2, 0]] / 2
    angle = torch.atan2(sine.norm(dim=1), (R.diagonal(dim1=1, dim2=2).sum(1) - 1) / 2)
    # Near 180 degrees the sine vanishes. There the axis is the null vector of R - I.
    axis = torch.linalg.svd(R - torch.eye(3)).Vh[:, 2]
    axis = torch.where((axis * sine).sum(1, keepdim=True) < 0, -axis, axis)
    return torch.where(angle[:, None] > 3, axis, F.normalize(sine)) * angle[:, None]


def _compute_arc_lengths(poses: Tensor) -> Tensor:
    """The length [M] of a chain of poses, up to each of them."""
    rotations = LENGTH_PER_RADIAN * _compute_relative_rotations(poses[:-1], poses[1:])
    steps = torch.cat([poses[:, :3, 3].diff(dim=0), rotations], 1).norm(dim=1)
    return F.pad(steps.cumsum(0), (1, 0))


def _orthonormalize_poses(matrices: Tensor) -> Tensor:
    """Weighted means of poses [..., 4, 4], made rigid again."""
    U, _, Vh = torch.linalg.svd(matrices[..., :3, :3])
    U[..., 2] *= torch.linalg.det(U @ Vh)[..., None]
    return build_pose(U @ Vh, matrices[..., :3, 3])

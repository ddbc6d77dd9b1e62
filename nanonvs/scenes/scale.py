"""The scene scale: its typical depth in the unit of its poses, which both models divide translations by.

Relative poses do not depend on the world frame, but they do depend on its unit, and files come in any unit.
Training and sampling take the depth from the first of these that exists:

1. the inputs' depth maps, unless the photos contradict them, or else the hint or the camera path grossly does;
2. a plane sweep between the widest pair of inputs that overlap well;
3. the format's hint (bounds, points);
4. for MetaView, its monocular depth in metres, if the camera path is plausible in metres;
5. a guess from the cameras.

All but 4 are proportional to the translations, so scaling a scene changes no image. None reads a target's photo.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import islice, pairwise
from statistics import median, median_low
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import camera
from camera import compute_rays, compute_relative_pose
from nanonvs.errors import Refusal
from nanonvs.scenes.scene import Scene, Views, find_outliers

TYPICAL_BASELINE = 0.04  # between consecutive views, as a fraction of the scene depth
TYPICAL_PATH_EXTENT, MAX_PATH_EXTENT = 0.2, 1.0  # from an input to the farthest target, likewise
SWEEP_SIDE = 48  # pixels
SWEEP_DEPTHS = torch.logspace(-0.3, 2.3, 96)  # in baselines
MIN_CORRELATION, CONFIDENT_CORRELATION = 0.2, 0.6  # of two photos, through a plane
MIN_DEPTH_MAP_CORRELATION = 0.4  # through a depth map, which rarely matches by chance
MIN_OVERRULING_CORRELATION = 0.7  # to correct a depth map by a factor below MAX_DEPTH_MAP_ERROR
PARTNER_RANKS = (0, 1, 3, 9, 27, 81, 243)  # by distance. The nearest frames of a video have too little parallax
PATCH_RADIUS = 0.08  # of `estimate_pixel_depth`, as a fraction of the image
MAX_DEPTH_MAP_SIDE = 256  # larger maps are subsampled
MAX_CHECKED_DEPTH_MAPS = 4
MAX_DEPTH_MAP_ERROR = 4  # the factor by which unconfirmed maps may differ from the hint, or from a path's pivot
DEPTH_MAPS, METRES = "the depth maps", "the estimated depth, taking the poses as metres"
# A depth from these sources may be in another unit than the poses. It stays if the path's extent lies in this range,
# as a fraction of it, and if the point that the path orbits is at the expected depth to within the last factor.
PLAUSIBLE_PATHS = {METRES: (0.01, MAX_PATH_EXTENT, 1.5), DEPTH_MAPS: (5e-4, 20.0, MAX_DEPTH_MAP_ERROR)}


class ScaleEstimate(NamedTuple):
    depth: float
    source: str
    is_final: bool = False  # given by the user, or measured with confidence in the photos
    is_guess: bool = False  # rules 4 and 5


class SceneScale:
    """One scene's estimate, revised as inputs and target cameras arrive. Poses are [N, 4, 4]."""

    def __init__(self, depth: float | None = None, hint: float | None = None) -> None:
        self.estimate = ScaleEstimate(depth, "the given scale", is_final=True) if depth else None
        self.hint = hint
        self.depth_factor: float | None = None  # from `measure_depth_factor`, if the scene has further photos
        self._centre_depth_ratio = 1.0  # of the depth at the first input's centre to the estimate
        self._has_path = False

    @property
    def is_final(self) -> bool:
        return self.estimate is not None and self.estimate.is_final

    def update_from_inputs(self, views: Views, depth_maps: Sequence[Tensor | None]) -> None:
        """Rules 1 to 3, on all inputs so far."""
        if found := estimate_scene_depth(views, depth_maps, self.hint, self.depth_factor):
            if self.estimate and _is_within_factor(found.depth, self.estimate.depth, 1.1):
                found = found._replace(depth=self.estimate.depth)  # not worth rebuilding the cache
            self.estimate = found

    def assume_metres(self, monocular_depth: Tensor) -> None:
        """Rule 4, with the first input's estimated depth [H, W]. The cameras may still overrule it."""
        if self.estimate is None:
            self.estimate = ScaleEstimate(float(monocular_depth.log().mean().exp()), METRES, is_guess=True)
            self._centre_depth_ratio = compute_centre_depth(monocular_depth) / self.estimate.depth

    def update_from_path(self, inputs: Tensor, targets: Tensor) -> None:
        """Rules 4 and 5, when all target cameras are known in advance. Only the first path that moves counts."""
        current, poses = self.estimate, torch.cat([inputs, targets])
        is_settled = self._has_path or self.is_final or (current and current.source not in PLAUSIBLE_PATHS)
        if is_settled or not (extent := compute_path_extent(poses)):
            return
        self._has_path = True
        if current is None:
            return self._set_guess(estimate_depth_from_path(poses), "the camera path")
        min_extent, max_extent, max_pivot_error = PLAUSIBLE_PATHS[current.source]
        remark = ", which contradicts the depth maps" * (current.source == DEPTH_MAPS)
        if len(targets) >= 3 and (pivot := find_pivot_depth(poses)):
            if not _is_within_factor(depth := pivot / self._centre_depth_ratio, current.depth, max_pivot_error):
                self._set_guess(depth, f"the point that the cameras face{remark}")
        elif not min_extent < extent / current.depth < max_extent:
            self._set_guess(estimate_depth_from_path(poses), f"the camera path{remark}")

    def update_from_move(self, earlier: Tensor, c2w: Tensor) -> None:
        """Rule 5, for one target c2w [4, 4] at a time. A guess is replaced if the move is implausible under it."""
        if self.estimate is None:
            self._set_guess(estimate_depth_from_motion(earlier, c2w), "the first camera move")
        elif self.estimate.is_guess and not (self._has_path or self.is_final):
            distance, nearest = (earlier[:, :3, 3] - c2w[:3, 3]).norm(dim=1).min(0)
            if distance > MAX_PATH_EXTENT * self.estimate.depth:
                self._set_guess(estimate_depth_from_path(torch.stack([earlier[nearest], c2w])), "the largest move")

    def finalize(self, inputs: Tensor) -> float:
        """Fix the depth, so that a path can be laid out in it. Even a guess is then consistent with that path."""
        if self.estimate is None:
            self._set_guess(estimate_depth_from_path(inputs), "the input cameras")
        estimate = self.estimate or ScaleEstimate(1.0, "a guess, since the inputs do not tell it")
        self.estimate = estimate._replace(is_final=True)
        return estimate.depth

    def _set_guess(self, depth: float | None, source: str) -> None:
        if depth:
            self.estimate = ScaleEstimate(depth, f"{source} (a guess)", is_guess=True)


def estimate_scene_depth(
    views: Views, depth_maps: Sequence[Tensor | None], hint: float | None, factor: float | None = None
) -> ScaleEstimate | None:
    """Rules 1 to 3, or None if only the cameras can tell.

    `depth_maps` has one [H, W] or None for each view. `factor` is that of `measure_depth_factor`, if it is known.
    """
    views, maps = _reduce_views(views), _subsample_depth_maps(enumerate(depth_maps))
    if not maps:
        return estimate_depth_by_sweep(views) or (ScaleEstimate(hint, "the scene's bounds or points") if hint else None)
    claimed = float(torch.cat([depth[depth > 0] for depth in maps.values()]).median())
    frames = _list_inliers(views.c2w)
    factor = factor or _vote_on_factor(maps, views.c2w, frames, lambda pair: Views(*(x[pair] for x in views)))
    remark = f"which disagree with the depth maps (median {claimed:.4g}; another unit than the poses?)"
    if factor not in (None, 1):
        return ScaleEstimate(claimed * factor, f"the photos, {remark}", is_final=True)
    if not factor and hint and not _is_within_factor(hint, claimed, MAX_DEPTH_MAP_ERROR):
        return ScaleEstimate(hint, f"the scene's bounds or points, {remark}")
    return ScaleEstimate(claimed, DEPTH_MAPS, is_final=factor == 1)


def measure_depth_factor(scene: Scene, inputs: Sequence[int], targets: Iterable[Tensor] = ()) -> float | None:
    """The factor on the inputs' depth maps at which the scene's photos match best: 1 if they agree.

    None if they do not tell. No other photo that was taken at one of the poses `targets` [4, 4] is opened.
    """
    maps = _subsample_depth_maps(((i, scene.depth(i)) for i in inputs), MAX_CHECKED_DEPTH_MAPS)
    unused = set(scene.find_outliers())
    for c2w in targets if maps else ():
        is_at_target = torch.isclose(scene.c2w, c2w, 1e-4, 1e-6).flatten(1).all(1)
        unused |= set(is_at_target.nonzero()[:, 0].tolist()) - set(inputs)
    frames = [frame for frame in scene.present if frame not in unused]
    return _vote_on_factor(maps, scene.c2w, frames, lambda pair: _reduce_views(scene.views(pair, (96, 96))))


def _subsample_depth_maps(maps: Iterable[tuple[int, Tensor | None]], limit: int | None = None) -> dict[int, Tensor]:
    subsampled = ((i, subsample_depth_map(depth)) for i, depth in maps)
    return dict(islice(((i, depth) for i, depth in subsampled if depth is not None), limit))


def subsample_depth_map(depth: Tensor | None) -> Tensor | None:
    """A copy of at most MAX_DEPTH_MAP_SIDE a side, with 0 in its holes. None if it has no valid reading."""
    if depth is None:
        return None
    stride = math.ceil(max(depth.shape) / MAX_DEPTH_MAP_SIDE)
    depth = depth[::stride, ::stride].nan_to_num(0, 0, 0).clamp(min=0)
    return depth if depth.any() else None


def compute_centre_depth(depth: Tensor) -> float:
    """The median of the central eighth of each side of a depth map [H, W] without holes."""
    h, w = depth.shape
    return float(depth[7 * h // 16 : -7 * h // 16, 7 * w // 16 : -7 * w // 16].median())


def _is_within_factor(a: float, b: float, factor: float) -> bool:
    return 1 / factor < a / b < factor


def warp_image(image: Tensor, K_image: Tensor, K: Tensor, pose: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
    """`image` [C, h, w] as seen by a camera with normalized intrinsics K, whose pixels lie at `depth` [D, h w or 1].

    `pose` goes from that camera to the image's. Returns D images [D, C, h, w] and their visibility [D, 1, h, w].
    """
    _, h, w = image.shape
    points = camera.transform_points(pose.float(), depth.float()[..., None] * compute_rays(K.float(), h, w))
    grid = 2 * camera.project_points(K_image.float(), points) - 1
    visible = (grid.abs().amax(-1) <= 1) & (points[..., 2] > 0)
    warped = F.grid_sample(image[None], grid[None].clamp(-1, 1), padding_mode="border", align_corners=False)
    return warped[0].transpose(0, 1).unflatten(2, (h, w)), visible.view(-1, 1, h, w)


def compute_baseline(a: Tensor, b: Tensor) -> float:
    """The distance between two poses [4, 4], or 0 if it is only float64 rounding."""
    distance = float((a[:3, 3] - b[:3, 3]).norm())
    return distance if distance > 1e-9 * float(a[:3, 3].norm()) + 1e-12 else 0.0


def _correlate_pair(views: Views, i: int, j: int, relative_depth: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The correlation [D] of view i with view j warped onto it, and the D depths of the surface that was assumed.

    The surface is a fronto-parallel plane, or has the shape `relative_depth` [h w] (median 1, and 0 in holes).
    """
    images, K = views.images, views.K[j]
    baseline = compute_baseline(views.c2w[i], views.c2w[j])
    pose = compute_relative_pose(views.c2w[j], views.c2w[i], baseline)
    projection = torch.cat([2 * K[:2] - K[2:], K[2:]]) @ pose[:3]  # from view i's frame to grid_sample's coordinates
    directions = (projection[:, :3] @ compute_rays(views.K[i], *images.shape[2:]).T).float()
    shape = torch.ones(1) if relative_depth is None else relative_depth
    points = ((directions * shape)[:, None] * SWEEP_DEPTHS[:, None]).add_(projection[:, 3, None, None].float())
    xy = points[:2].div_(points[2].clamp(min=1e-9))  # [2, D, h w]
    visible = xy.abs().amax(0).le_(1).mul_(points[2].gt_(0)).mul_(shape > 0)
    grid = xy.clamp_(-1, 1).permute(1, 2, 0)
    a = images[i].flatten(1) - 128  # [3, h w]. Centring limits cancellation in the sums below
    b = F.grid_sample(images[j, None] - 128, grid[None], padding_mode="border", align_corners=False)[0].mul_(visible)
    # Correlation over the visible pixels, from sums [3, D], so that no centred copy is made for each depth.
    count = visible.sum(1)
    n = count.clamp(min=1)
    sum_a, sum_b = a @ visible.T, b.sum(2)
    ab = (b @ a[..., None])[..., 0] - sum_a * sum_b / n
    aa = a.square() @ visible.T - sum_a.square() / n
    bb = b.norm(dim=2).square() - sum_b.square() / n
    correlation = ab.sum(0) / (aa.sum(0).maximum(n) * bb.sum(0).maximum(n)).sqrt()  # variance below 1 level is noise
    overlap = count / a.shape[1] / (shape > 0).float().mean()
    correlation *= (overlap / 0.5).clamp(max=1)  # small overlaps match by chance
    return correlation, SWEEP_DEPTHS.double() * baseline


def _find_peak(scores: Tensor, depths: Tensor) -> tuple[float, float]:
    """The best (score, depth). At either end of the range there is no parallax to measure, and the score is 0."""
    best = int(scores.argmax())
    return float(scores[best]) * (0 < best < len(depths) - 1), float(depths[best])


def _reduce_views(views: Views) -> Views:
    images = [F.interpolate(image[None].float(), (SWEEP_SIDE, SWEEP_SIDE), mode="area") for image in views.images]
    return views._replace(images=torch.cat(images))


def _list_inliers(c2w: Tensor) -> list[int]:
    """A misplaced camera would be in the widest pair, and its photo still matches."""
    return sorted(set(range(len(c2w))) - set(find_outliers(c2w)))


def _list_partners(c2w: Tensor, i: int, frames: list[int]) -> list[int]:
    """Some of `frames` to compare frame i with: the nearest, and ever farther ones. c2w is [N, 4, 4]."""
    extent = float((c2w[frames, :3, 3] - c2w[i, :3, 3]).norm(dim=1).max()) or 1.0
    order = camera.compute_pose_distance(c2w[frames], c2w[i], extent).round(decimals=6).argsort(stable=True).tolist()
    moved = (frames[k] for k in order if compute_baseline(c2w[i], c2w[frames[k]]))
    return [j for rank, j in enumerate(islice(moved, PARTNER_RANKS[-1] + 1)) if rank in PARTNER_RANKS]


def estimate_depth_by_sweep(views: Views) -> ScaleEstimate | None:
    """Rule 2, on reduced views. It tries all pairs of up to 8 evenly spaced ones, and each with its successor."""
    inliers = _list_inliers(views.c2w)
    spaced = [inliers[i] for i in torch.linspace(0, len(inliers) - 1, min(len(inliers), 8)).round().int()]
    pairs = {(i, j) for i in spaced for j in spaced if i < j} | {(i, j) for i, j in pairwise(inliers) if i in spaced}
    baselines = {(i, j): width for i, j in sorted(pairs) if (width := compute_baseline(views.c2w[i], views.c2w[j]))}
    widest = max(baselines.values(), default=0)
    best_score, best_depth = 0.0, 0.0
    for i, j in sorted(baselines, key=lambda pair: -round(baselines[pair] / widest, 4)):
        peaks = (_find_peak(*_correlate_pair(views, *pair)) for pair in ((i, j), (j, i)))
        best_score, best_depth = max((best_score, best_depth), *peaks)
        if best_score > CONFIDENT_CORRELATION:
            break
    if best_score <= MIN_CORRELATION:
        return None
    # A wide pair may match by chance, or on a distant view through a window. Neighbouring pairs then outvote it.
    neighbours = ((i, j) for i in spaced for j in _list_partners(views.c2w, i, spaced)[:1])
    peaks = (_find_peak(*_correlate_pair(views, *pair)) for pair in neighbours)
    votes = [depth for score, depth in peaks if score > CONFIDENT_CORRELATION] if len(spaced) > 3 else []
    if len(votes) >= 3 and not _is_within_factor(best_depth, median(votes), 2):
        best_depth = median(votes)
    return ScaleEstimate(best_depth, "a plane sweep", is_final=best_score > CONFIDENT_CORRELATION)


def estimate_pixel_depth(views: Views, xy: Tensor) -> float | None:
    """The depth at normalized coordinates xy [2] of the first view, by a plane sweep of the patch around them."""
    views, partners = _reduce_views(views), _list_partners(views.c2w, 0, _list_inliers(views.c2w))
    patch = ((camera.get_pixel_centres(SWEEP_SIDE, SWEEP_SIDE, xy) - xy).abs().amax(1) < PATCH_RADIUS).float()
    peaks = [_find_peak(*_correlate_pair(views, 0, j, patch)) for j in partners if patch.any()]
    votes = [depth for score, depth in peaks if score > CONFIDENT_CORRELATION]
    return median_low(votes) if votes else None


def _vote_on_factor(
    maps: dict[int, Tensor], c2w: Tensor, frames: list[int], load_pair: Callable[[list[int]], Views]
) -> float | None:
    """Each of a few `maps` gives up to three votes, from the nearest of `frames` that can tell its factor."""
    votes: list[float] = []
    for i in list(maps)[:: len(maps) // (MAX_CHECKED_DEPTH_MAPS + 1) + 1]:
        with suppress(Refusal):  # a photo does not decode
            partners = _list_partners(c2w, i, frames) if i in frames else []
            votes += islice(filter(None, (_measure_pair_factor(load_pair([i, j]), maps[i]) for j in partners)), 3)
    if not votes:
        return None
    return 1.0 if 2 * votes.count(1) >= len(votes) else median_low([vote for vote in votes if vote != 1])


def _measure_pair_factor(pair: Views, depth_map: Tensor) -> float | None:
    """The factor on the first view's `depth_map` [H, W], which covers its photo before the centre crop."""
    fraction = 1 / (pair.K[0].diagonal()[:2] * torch.tensor(depth_map.shape[::-1]))  # of x and y, up to a factor
    grid = (2 * camera.get_pixel_centres(SWEEP_SIDE, SWEEP_SIDE, fraction) - 1) * fraction / fraction.max()
    depth = F.grid_sample(depth_map[None, None].float(), grid[None, None].float(), "nearest", align_corners=False)
    if (depth > 0).float().mean() < 0.05:
        return None
    claimed = float(depth[depth > 0].median())
    scores, depths = _correlate_pair(pair, 0, 1, depth.flatten() / claimed)
    score, measured = _find_peak(scores, depths)
    plane_score, plane_depth = _find_peak(*_correlate_pair(pair, 0, 1))
    if plane_score > max(score, 0.8) and not _is_within_factor(plane_depth, measured, 2):
        score, measured = plane_score, plane_depth  # the map's shape is wrong too, as that of inverse depth is
    is_worse = 1 - scores > 1.3 * (1 - score) + 0.005
    if score < MIN_DEPTH_MAP_CORRELATION or not is_worse[-1]:  # too little overlap, or too little parallax
        return None
    if not is_worse[(depths / claimed).log().abs() < 0.2].all():
        return 1.0
    # A repeated pattern, such as stairs, can match weakly at a wrong depth.
    is_credible = score > MIN_OVERRULING_CORRELATION or not _is_within_factor(measured, claimed, MAX_DEPTH_MAP_ERROR)
    return measured / claimed if is_credible else None


def estimate_rounding_error(c2w: Tensor) -> float:
    """An upper bound on the position error of a pose [4, 4] from the limited precision that it was stored with."""
    R, position = c2w[:3, :3], c2w[:3, 3]
    magnitude = 1 + float(position.norm())
    decimals = [Decimal(repr(x)) for x in position.tolist() if x]
    if all(len(x.as_tuple().digits) < 13 for x in decimals):  # parsed from text, so its last digit is known
        return min(max((10.0 ** int(x.as_tuple().exponent) for x in decimals), default=0), 1e-4 * magnitude)
    # Computed, as from a world-to-camera matrix. The rotation's orthogonality error shows that matrix's precision.
    orthogonality_error = min(float((R.T @ R - torch.eye(3)).abs().max()), 1e-5)
    is_float32 = position.float().double().equal(position)
    return (10 * orthogonality_error + 5e-7 * is_float32) * magnitude


def _list_moves(poses: Iterable[Tensor], c2w: Tensor) -> list[float]:
    """The distances from c2w [4, 4] to those poses that differ from it by more than rounding."""
    error = estimate_rounding_error(c2w)
    return [move for pose in poses if (move := compute_baseline(pose, c2w)) > error + estimate_rounding_error(pose)]


def estimate_depth_from_motion(earlier: Iterable[Tensor], c2w: Tensor) -> float | None:
    """Rule 5, from the nearest other pose. None while the camera has not moved: no unit matters until then."""
    return min(_list_moves(earlier, c2w), default=0) / TYPICAL_BASELINE or None


def compute_path_extent(poses: Tensor) -> float:
    """The largest distance from the first of the poses [N, 4, 4], or 0 if it is only rounding."""
    return max(_list_moves(poses[1:], poses[0]), default=0)


def estimate_depth_from_path(poses: Tensor) -> float | None:
    """Rule 5, from poses [N, 4, 4] of which the first is an input's. The order of the others does not matter."""
    extent = compute_path_extent(poses)
    return find_pivot_depth(poses) or extent / TYPICAL_PATH_EXTENT if extent else None


def find_pivot_depth(poses: Tensor) -> float | None:
    """The depth of the point on the first camera's optical axis that the other poses orbit, if they do."""
    relative = compute_relative_pose(poses[0], poses[1:])
    positions, forward = relative[:, :3, 3], relative[:, :3, 2]
    if forward[:, 2].min() > math.cos(math.radians(3)):
        return None
    # Least squares on the point's offset from each optical axis, which is depth * slope - offset.
    rejection = torch.eye(3) - forward[:, :, None] * forward[:, None]
    slope, offset = rejection[:, :, 2], (rejection @ positions[..., None])[..., 0]
    depth = float((slope * offset).sum() / slope.square().sum())
    distances = depth * forward[:, 2] - (positions * forward).sum(1)  # of the point, along each optical axis
    is_faced = (depth * slope - offset).norm() < 0.4 * offset.norm()
    return depth if is_faced and 0 < 0.7 * depth < distances.min() and distances.max() < 1.4 * depth else None

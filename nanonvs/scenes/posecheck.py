"""The pose check: do a scene's cameras fit its photos?

Corners are matched between photos, without the cameras. The matches' reprojection errors under the cameras as read are
then compared with those under each usual mistake. Photos with nothing in common give no matches, and so no verdict.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from camera import build_intrinsics, compute_relative_pose, get_focal_lengths, invert_pose, project_points
from nanonvs.errors import Refusal
from nanonvs.scenes.scene import OPENGL_AXIS_SIGNS, Scene

IMAGE_SIDE, PATCH_SIZE, CELL_SIZE = 128, 9, 10  # pixels. A cell gives one corner
MIN_PHOTO_SIDE = 48  # a smaller photo, once enlarged, matches another's pixel grid
MIN_CORNER_STRENGTH = 2  # squared grey levels per pixel
MIN_CORRELATION = 0.75
MAX_DISTANCE_RATIO = 0.6  # of the best match to the second best (Lowe's ratio test)
MAX_INLIER_ERROR = 1.5  # pixels
MIN_MATCH_COUNT = 15  # for a median error
MIN_OVERLAP_MATCH_COUNT = 30  # of one pair. Unrelated photos of stairs or shelves match up to 16 times by chance
MIN_INLIER_FRACTION = 0.15
FOCAL_FACTORS = torch.logspace(-3, 3, 37, base=2, dtype=torch.float64)
MAX_FOCAL_ERROR = 1.6  # as a factor
MAX_ASPECT_ERROR = 0.05  # rounding a side to a network's multiple of 14 or 16 pixels stays below this
MAX_PLAUSIBLE_FOV = 150  # degrees
MAX_SAMPLED_SCENES = 8
OVERRIDE_ADVICE = "Fix the camera file, or go on with --trust-poses"
CONVENTION_ERRORS = {
    "inverted (world-to-camera given for camera-to-world, or the reverse)": invert_pose,
    "flipped (OpenGL axes given for OpenCV axes, or the reverse)": lambda c2w: c2w * OPENGL_AXIS_SIGNS,
    "inverted and flipped": lambda c2w: invert_pose(c2w) * OPENGL_AXIS_SIGNS,
    "flipped and inverted": lambda c2w: invert_pose(c2w * OPENGL_AXIS_SIGNS),
    "inverted (w2c in OpenGL axes)": lambda c2w: invert_pose(c2w * OPENGL_AXIS_SIGNS) * OPENGL_AXIS_SIGNS,
}


class MatchedPair(NamedTuple):
    """Two photos' cameras, and the matches between their square centre crops."""

    points: Tensor  # [2, M, 2] in each crop's normalized coordinates
    to_crop: Tensor  # [2, 3, 3] from each photo's normalized coordinates
    c2w: Tensor  # [..., 2, 4, 4]. Leading dimensions hold alternative cameras
    K: Tensor  # [..., 2, 3, 3] normalized

    def compute_errors(self) -> Tensor:
        """Each match's distance in pixels [..., M] from being one 3D point in front of both cameras."""
        pose, K = compute_relative_pose(self.c2w[..., 1, :, :], self.c2w[..., 0, :, :]), self.to_crop @ self.K
        a, b = F.pad((self.points - K[..., None, :2, 2]) / get_focal_lengths(K), (0, 1), value=1.0).unbind(-3)
        # The second camera sees the point along R a + t / depth. Solve for the depth that brings this nearest to b.
        a, b, t = torch.broadcast_tensors(a @ pose[..., :3, :3].mT, b, F.normalize(pose[..., None, :3, 3], dim=-1))
        residual, slope = torch.linalg.cross(b, a), torch.linalg.cross(b, t)
        inverse_depth = (-(residual * slope).sum(-1) / slope.square().sum(-1).clamp(min=1e-18)).clamp(min=0)
        projected = project_points(K[..., 1, :, :], a + inverse_depth[..., None] * t)
        return IMAGE_SIDE * (projected - self.points[1]).norm(dim=-1)


def _extract_patches(grey: Tensor) -> Tensor:
    """[H, W] to each patch, row by row, with mean 0 and norm 1: [P, PATCH_SIZE²]."""
    patches = grey.unfold(0, PATCH_SIZE, 1).unfold(1, PATCH_SIZE, 1).reshape(-1, PATCH_SIZE**2)
    return F.normalize(patches - patches.mean(1, keepdim=True), eps=1.0)


def _detect_corners(grey: Tensor) -> Tensor:
    """The indices of the patches that vary in every direction (Shi and Tomasi, 1994), one per cell."""
    dy, dx = torch.gradient(grey)
    xx, yy, xy = F.avg_pool2d(torch.stack([dx * dx, dy * dy, dx * dy]), PATCH_SIZE, stride=1)
    min_eigenvalue = (xx + yy) / 2 - torch.hypot((xx - yy) / 2, xy)
    strength, indices = F.max_pool2d(min_eigenvalue[None], CELL_SIZE, return_indices=True)
    return indices[strength > MIN_CORNER_STRENGTH]


def _match_corners(a: Tensor, b: Tensor) -> Tensor:
    """Corners of the square grey image `a` that `b` shows exactly once: normalized coordinates [2, M, 2] in both."""
    corners, n = _detect_corners(a), IMAGE_SIDE - PATCH_SIZE + 1  # patches in a row
    correlation = _extract_patches(a)[corners] @ _extract_patches(b).T
    best, matched = correlation.max(1)
    window = (matched[:, None] + (torch.arange(-3, 4)[:, None] * n + torch.arange(-3, 4)).flatten()).clamp(0, n * n - 1)
    around = correlation.gather(1, window).view(-1, 7, 7)
    second_best = correlation.scatter_(1, window, -1.0).amax(1)
    indices = torch.stack([corners, matched])
    points = torch.stack([indices % n, indices // n], 2).double() + PATCH_SIZE / 2
    before, after = around[:, [3, 2], [2, 3]], around[:, [3, 4], [4, 3]]  # the neighbours in x and in y
    points[1] += (after - before) / 2 / (2 * best[:, None] - before - after).clamp(min=1e-6)  # a parabola's vertex
    return points[:, (best > MIN_CORRELATION) & (1 - best < MAX_DISTANCE_RATIO * (1 - second_best))] / IMAGE_SIDE


def _match_frames(scene: Scene, frames: Sequence[int]) -> list[MatchedPair]:
    """From three frames: to a neighbour, which overlaps, and to farther frames, which tell mistakes apart."""
    if (n := len(frames)) < 2:
        return []
    starts, gaps = {0, (n - 1) // 3, 2 * (n - 1) // 3}, {1, min(max(2, n // 12), 6), min(max(3, n // 4), 24)}
    pairs = [(frames[i], frames[i + gap]) for i in sorted(starts) for gap in sorted(gaps) if i + gap < n]
    loaded, (images, c2w, crop_K) = scene.load_readable_views(sorted(set().union(*pairs)), (IMAGE_SIDE, IMAGE_SIDE))
    grey, K = images.float().mean(1), scene.K[loaded]
    rows = ([loaded.index(a), loaded.index(b)] for a, b in pairs if a in loaded and b in loaded)
    return [MatchedPair(_match_corners(*grey[i]), crop_K[i] @ K[i].inverse(), c2w[i], K[i]) for i in rows]


def _find_inliers(pairs: list[MatchedPair]) -> Tensor:
    return torch.cat([pair.compute_errors() for pair in pairs] or [torch.empty(0)]) < MAX_INLIER_ERROR


def count_inliers(scene: Scene) -> int:
    return int(_find_inliers(_match_frames(scene, scene.present)).sum())


def _has_more_inliers(a: Tensor, b: Tensor) -> bool:
    """Whether the inliers `a` [M] are most matches, and clearly more than `b`. Shared inliers favour neither."""
    return bool(a.sum() > 0.5 * len(a) and (a & ~b).sum() > 3 * (b & ~a).sum() + max(8, 0.05 * len(a)))


def _find_better_alternative(as_read: Tensor, alternatives: Tensor, min_ratio: float) -> int | None:
    """Of the errors [A, M], the row whose median is under a pixel, and `min_ratio` times below that of `as_read`."""
    error, index = alternatives.median(1).values.min(0)
    return int(index) if error < 1 and as_read.median() > min_ratio * error + 0.05 else None


def _measure_focal_factor(pairs: list[MatchedPair]) -> float:
    """The factor on the focal length that the matches clearly favour, or 1."""
    zoom = build_intrinsics(FOCAL_FACTORS, FOCAL_FACTORS, 0, 0)[:, None]
    errors = torch.cat([pair._replace(K=pair.K @ zoom).compute_errors() for pair in pairs], 1)
    index = _find_better_alternative(errors[len(errors) // 2], errors, 2.5)
    return 1.0 if index is None else float(FOCAL_FACTORS[index])


def _is_misassigned(pair: MatchedPair, c2w: Tensor) -> bool:
    """Whether a pair misses its own poses by over a pixel, and fits two others of c2w [N, 4, 4]."""
    if (errors := pair.compute_errors()).median() < 1:
        return False
    sample = torch.arange(0, len(c2w), math.ceil(len(c2w) / 16))
    alternatives = pair._replace(c2w=c2w[torch.cartesian_prod(sample, sample)]).compute_errors()
    return _find_better_alternative(errors, alternatives, 8) is not None  # noisy poses reach lower ratios by chance


def _judge_poses(pairs: list[MatchedPair], c2w: Tensor) -> str:
    as_read = _find_inliers(pairs)
    by_convention = {
        name: _find_inliers([pair._replace(c2w=convert(pair.c2w)) for pair in pairs])
        for name, convert in CONVENTION_ERRORS.items()
    }
    name, best = max(by_convention.items(), key=lambda item: item[1].sum())
    counts = f"{as_read.sum()} of {len(as_read)} matches fit, against {best.sum()} under the best other convention"
    if _has_more_inliers(best, as_read):
        return f"WRONG: the poses look {name}. {counts}"
    if len(as_read) >= MIN_MATCH_COUNT and (factor := _measure_focal_factor(pairs)) != 1:
        verdict = "unsure: the cameras are wrong;" if 1 / MAX_FOCAL_ERROR < factor < MAX_FOCAL_ERROR else "WRONG:"
        return f"{verdict} the matches fit a focal length of {factor:.2g} times the cameras'. {counts}"
    is_misassigned = [_is_misassigned(pair, c2w) for pair in pairs if pair.points.shape[1] >= MIN_MATCH_COUNT]
    if 4 * sum(is_misassigned) >= len(is_misassigned) > 0:
        return f"WRONG: the poses seem to be in another order than the photos, which fit other frames' poses. {counts}"
    if _has_more_inliers(as_read, best):
        return f"ok: the poses fit the photos. {counts}"
    if len(as_read) >= MIN_MATCH_COUNT and as_read.float().mean() > 0.5:
        return f"unsure: the camera barely moves or turns. {counts}"
    overlapping = _find_inliers([pair for pair in pairs if pair.points.shape[1] >= MIN_OVERLAP_MATCH_COUNT]).float()
    if not len(overlapping) or overlapping.mean() > 0.5:
        return f"unsure: the photos have too little in common. {counts}"
    if overlapping.mean() < MIN_INLIER_FRACTION:
        causes = "the poses belong to other photos or are in other axes, or the focal length is wrong"
        return f"WRONG: almost no match fits the cameras. Probably {causes}. {counts}"
    return f"unsure: the cameras are wrong, or the scene moves. {counts}"


def _scale_about(x: float, y: float, origin: tuple[float, float]) -> Tensor:
    return build_intrinsics(x, y, origin[0] * (1 - x), origin[1] * (1 - y))


def _list_intrinsics_errors(scene: Scene, frame: int) -> Iterator[tuple[str, Tensor, bool]]:
    """The mistakes that a camera's own values suggest.

    Each is a description, the matrix [3, 3] that corrects K from the left, and whether it holds unless refuted.
    """
    (fx, _, cx), (_, fy, cy), _ = scene.K[frame].tolist()
    stored_width, stored_height = scene.get_image_size(frame)
    width, height = scene.sizes[frame] if scene.sizes else (stored_width, stored_height)
    offsets = sorted([cx - 0.5, cy - 0.5], key=abs)
    if min(cx, cy) > 0 and abs(offsets[0]) > 0.05 and offsets[0] * offsets[1] > 0:
        is_normalized = max(cx * width, cy * height) < 1
        fact = f"the principal point ({cx * width:.4g}, {cy * height:.4g}) is off the centre of {width}x{height}"
        cause = "normalized, not in pixels" if is_normalized else "meant for another image size"
        is_presumed = is_normalized or (abs(offsets[0]) > 0.15 and abs(cx / cy - 1) < MAX_ASPECT_ERROR)
        yield f"{fact}: the intrinsics look {cause}", _scale_about(0.5 / cx, 0.5 / cy, (0, 0)), is_presumed
    elif (fov := math.degrees(2 * math.atan(0.5 / min(fx, fy)))) > MAX_PLAUSIBLE_FOV:
        fact = f"the focal length {fx * width:.4g} gives {width}x{height} a field of view of {fov:.0f} degrees"
        correction = _scale_about(1 / min(fx, fy), 1 / min(fx, fy), (cx, cy))
        yield f"{fact}: it looks normalized or in millimetres, not in pixels", correction, True
    if abs(math.log(stretch := stored_width / stored_height * height / width)) > MAX_ASPECT_ERROR:
        fact = f"the camera is for {width}x{height}, but {scene.files[frame]} is {stored_width}x{stored_height}"
        for x, y in (1 / stretch, 1), (1, stretch):  # the two share their height, or their width
            yield f"{fact}: one may be a crop of the other", _scale_about(x, y, (0.5, 0.5)), width == height


def check_poses(scene: Scene, excluded_frames: Collection[int] = ()) -> str:
    """A verdict that starts with ok, WRONG, unsure or not checked. The photos of `excluded_frames` are not opened."""
    unused = {*excluded_frames, *scene.find_outliers()}
    frames = [frame for frame in scene.present if frame not in unused]
    pairs = _match_frames(scene, frames)
    with suppress(Refusal, IndexError):  # the first photo does not decode, or there is none
        pairs = pairs if min(scene.get_image_size(frames[0])) >= MIN_PHOTO_SIDE else []
    verdict = _judge_poses(pairs, scene.c2w[scene.posed]) if len(frames) > 1 else "not checked: that takes two photos"
    errors = []
    with suppress(Refusal, IndexError):
        errors = [] if "the poses look" in verdict else list(_list_intrinsics_errors(scene, frames[0]))
    as_read, remark = _find_inliers(pairs), ""
    for description, correction, is_presumed in errors:
        corrected = _find_inliers([pair._replace(K=correction @ pair.K) for pair in pairs])
        if _has_more_inliers(as_read, corrected):
            continue
        if is_presumed or _has_more_inliers(corrected, as_read) or verdict.startswith("WRONG"):
            counts = f". {as_read.sum()} of {len(as_read)} matches fit, and {corrected.sum()} if that is corrected"
            return f"WRONG: {description}{counts if len(as_read) else ''}"
        remark = f"; but {description}"
    return verdict + remark


def refuse_wrong_poses(scene: Scene, excluded_frames: Collection[int] = ()) -> None:
    """Raise a Refusal if the verdict is WRONG, and print one that casts doubt on the cameras."""
    verdict = check_poses(scene, excluded_frames)
    if verdict.startswith("WRONG"):
        raise Refusal(f"{scene.name}: pose check: {verdict}.\n{OVERRIDE_ADVICE}")
    if "; but " in verdict or "are wrong" in verdict:
        print(f"pose check: {verdict}")


def check_scene_sample(scene_count: int, read_scene: Callable[[int], Scene]) -> list[str]:
    """Check a few evenly spaced scenes. A quarter or more of them WRONG is a Refusal; fewer give a warning each."""
    verdicts = []
    for i in range(0, scene_count, math.ceil(scene_count / MAX_SAMPLED_SCENES) or 1):
        with suppress(Refusal, OSError):  # the caller counts unreadable scenes
            scene = read_scene(i)
            verdicts.append((scene.name, check_poses(scene)))
    warnings = [f"{name}: pose check: {verdict}" for name, verdict in verdicts if verdict.startswith("WRONG")]
    if warnings and 4 * len(warnings) >= len(verdicts):
        raise Refusal(f"{warnings[0]}.\n{len(warnings)} of {len(verdicts)} sampled scenes fail. {OVERRIDE_ADVICE}")
    return warnings

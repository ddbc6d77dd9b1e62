"""transforms.json, as nerfstudio, instant-ngp, DL3DV, SEVA and Blender have it, and as we write it.

Poses are OpenGL camera-to-world. Intrinsics are in pixels, at the top level or in each frame.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from camera import Size, to_pixel_intrinsics
from nanonvs.errors import Refusal
from nanonvs.files import read_json, write_json
from nanonvs.scenes import reading
from nanonvs.scenes.depth_maps import DepthFiles
from nanonvs.scenes.finder import ResolvedPaths, find_files
from nanonvs.scenes.lens import UNDISTORT_ADVICE, Distortion
from nanonvs.scenes.photos import DOWNSCALE_SUFFIXES, open_array
from nanonvs.scenes.scene import OPENGL_AXIS_SIGNS, Scene

CAMERA_MODELS = ("OPENCV", "FULL_OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "RADIAL", "SIMPLE_RADIAL", "PERSPECTIVE")
NON_PINHOLE_KEYS = ("is_fisheye", "latlong", "equirectangular", "orthographic", *(f"ftheta_p{i}" for i in range(5)))
FOCAL_KEYS = {"fl_x", "fl_y", "camera_angle_x", "camera_angle_y"}
DISTORTION_KEYS = ("k1", "k2", "k3", "k4", "k5", "k6", "p1", "p2")
INTRINSICS_KEYS = {*FOCAL_KEYS, *DISTORTION_KEYS, "cx", "cy", "w", "h"}
Fields = dict[str, Any]


def _drop_null_fields(fields: Fields) -> Fields:
    return {key: value for key, value in fields.items() if value is not None}


def _parse_intrinsics(frame: Fields, top: Fields) -> tuple[list[float], list[float]]:
    """fx fy cx cy in pixels of the size, and that size. A frame overrides the top level; each has its own pixels."""
    size, top_size = ([float(fields[key]) for key in "wh"] for fields in (top | frame, frame | top))
    if not all(side >= 1 for side in size + top_size):
        raise ValueError(f"its size is {min(size, top_size)}")
    resize = [side / top_side for side, top_side in zip(size, top_size, strict=True)]
    level, sides = (frame, size) if FOCAL_KEYS & frame.keys() else (top, top_size)
    focals = []  # one serves both axes
    for axis, side in zip("xy", sides, strict=True):
        if f"fl_{axis}" in level:
            focals.append(float(level[f"fl_{axis}"]))
        elif f"camera_angle_{axis}" in level:
            if not 0 < (angle := float(level[f"camera_angle_{axis}"])) < math.pi:
                raise ValueError(f"camera_angle_{axis} is {angle:g}, and must be 0 to π radians")
            focals.append(side / 2 / math.tan(angle / 2))
    if not focals:
        raise KeyError("fl_x")
    fx, fy = (focals[-i] * (resize[i] if level is top else 1) for i in (0, 1))
    cx, cy = (frame.get(key, float(top.get(key, top_size[i] / 2)) * resize[i]) for i, key in enumerate(("cx", "cy")))
    return [fx, fy, float(cx), float(cy)], size


def _parse_distortion(fields: Fields, where: str) -> Distortion:
    model = str(fields.get("camera_model", "OPENCV")).upper()
    if model not in CAMERA_MODELS:
        raise Refusal(f"{where}: camera_model {model[:40]} is a fisheye, a panorama or unknown; {UNDISTORT_ADVICE}")
    if key := next(filter(fields.get, NON_PINHOLE_KEYS), None):
        raise Refusal(f"{where}: {key} is set, but only perspective cameras are supported; {UNDISTORT_ADVICE}")
    if "distortion_params" in fields:  # nerfstudio's other spelling
        fields = fields | dict(zip(("k1", "k2", "k3", "k4", "p1", "p2"), fields["distortion_params"], strict=True))
    k1, k2, k3, k4, k5, k6, p1, p2 = (float(fields.get(key, 0)) for key in DISTORTION_KEYS)
    if model == "FULL_OPENCV" or k5 or k6:
        return Distortion((k1, k2, k3), (k4, k5, k6), (p1, p2))
    return Distortion((k1, k2, k3, k4), (), (p1, p2))  # for nerfstudio, k4 is the factor of r⁸


def _add_stored_sizes(path: Path, frames: list[Fields], top: Fields, found: ResolvedPaths) -> None:
    """Give each frame that declares no size its photo's."""
    if "w" in top or all("w" in frame for frame in frames):
        return
    aspects = []
    for frame, file in zip(frames, found, strict=True):
        fields = top | frame
        aspects.append(float(fields["cx"]) / float(fields["cy"]) if fields.get("cx") and fields.get("cy") else 1.0)
        is_copy = file and any(f"{c}/" in file and c not in frame["file_path"] for c in DOWNSCALE_SUFFIXES[1:])
        if is_copy and "w" not in fields and fields.keys() & {"fl_x", "fl_y", "cx", "cy"}:
            raise Refusal(f"{path}: its intrinsics are in pixels, and {file} is a smaller copy; add w and h")
    for frame, size in zip(frames, reading.read_image_sizes(path.parent, found, aspects), strict=True):
        if size and not (top | frame).keys() & {"w", "h"}:
            frame["w"], frame["h"] = size


def _find_depth_maps(path: Path, frames: list[Fields], top: Fields, notes: list[str]) -> DepthFiles:
    """nerfstudio's depth_file_path is in millimetres by default. instant-ngp's depth_path needs its own scale."""
    ngp_step, step = (float(top.get(key, 0)) for key in ("integer_depth_scale", "depth_unit_scale_factor"))
    if not (0 <= ngp_step < math.inf and 0 <= step < math.inf):
        raise ValueError(f"integer_depth_scale is {ngp_step}, and depth_unit_scale_factor is {step}")
    names = [frame.get("depth_file_path") or (frame.get("depth_path") if ngp_step else None) for frame in frames]
    if not any(names) and any("depth_path" in frame for frame in frames):
        notes.append("depth_path is not used: without integer_depth_scale its unit is unknown")
    found = find_files(path.parent, names, is_depth=True)
    if missing := [name for name, file in zip(names, found, strict=True) if name and not file]:
        notes.append(f"missing or in another format: {len(missing)} depth maps, such as {missing[0]}")
    return DepthFiles(found, 1 / step, 1 / step) if step else DepthFiles(found, 1 / (ngp_step or 0.001))


def read_transforms(path: Path, defaults: Fields | None = None) -> Scene:
    """`defaults` (see `describe_intrinsics`) complete a file that has neither a size nor photos."""
    notes: list[str] = []
    with reading.report_malformed(path):
        top = _drop_null_fields(read_json(path))
        reading.check_frame_count(path, len(listed := top.pop("frames")))
        frames = [_drop_null_fields(frame) for frame in listed]
        keys = set(top).union(*frames)
        names = [frame.get("file_path") for frame in frames]
        found = find_files(path.parent, names)
        if defaults and not keys & {"w", "h"} and not (any(found) and keys & FOCAL_KEYS):
            top = ({"w": defaults["w"], "h": defaults["h"]} if keys & FOCAL_KEYS else defaults) | top
        fields: Fields = {"found": found, "notes": notes, "depths": _find_depth_maps(path, frames, top, notes)}
        _add_stored_sizes(path, frames, top, found)
    if "mask_path" in keys:
        notes.append("mask_path is ignored: every pixel of the photos is used")
    shared_keys = sorted(INTRINSICS_KEYS & top.keys())
    if differing := ", ".join(key for key in shared_keys if any(f.get(key, top[key]) != top[key] for f in frames)):
        notes.append(f"frames and the top level disagree on {differing}: the frames' are used, unlike in nerfstudio")
    rows = []
    for i, frame in enumerate(frames):
        with reading.report_malformed(path, f"frame {i}"):
            pose = reading.parse_pose_matrix(listed[i]["transform_matrix"])
            rows.append((pose, _parse_distortion(top | frame, f"{path}: frame {i}"), *_parse_intrinsics(frame, top)))
    c2w, fields["distortions"], intrinsics, sizes = zip(*rows, strict=True)
    if (bounds := path.with_name("bounds.npy")).exists():
        fields["depth_hint"] = reading.compute_depth_from_bounds(bounds, open_array(bounds))
    if path.parent.name == "nerfstudio":
        fields["directory"] = path.parent.parent
    return reading.build_scene(path, names, c2w, "OpenGL c2w", intrinsics, sizes, **fields)


def describe_intrinsics(K: Tensor, size: Size) -> Fields:
    """A normalized K [3, 3] as this format's fields."""
    (fx, _, cx), (_, fy, cy), _ = to_pixel_intrinsics(K, size).tolist()
    return {"w": size[0], "h": size[1], "fl_x": fx, "fl_y": fy, "cx": cx, "cy": cy}


def write_transforms(
    path: Path, frames: list[dict[str, str]], c2w: Tensor, K: Tensor, sizes: Sequence[Size], **top_fields: Any
) -> None:
    """The inverse of `read_transforms`. Each of `frames` names its files."""
    rows = [
        frame | describe_intrinsics(frame_K, size) | {"transform_matrix": pose}
        for frame, pose, frame_K, size in zip(frames, (c2w * OPENGL_AXIS_SIGNS).tolist(), K, sizes, strict=True)
    ]
    write_json(path, {"camera_model": "OPENCV", **top_fields, "frames": rows})


def is_result(path: Path) -> bool:
    """Whether this file describes views that we generated, or the inputs that were kept with them."""
    try:
        with path.open("rb") as file:
            is_ours = b'"nanonvs"' in file.read(2**16)  # we write it first
        return is_ours and ("checkpoint" in read_json(path)["nanonvs"] or path.parent.name == "inputs")
    except (OSError, ValueError, KeyError, TypeError):
        return False

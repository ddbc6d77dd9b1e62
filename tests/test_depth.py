"""Depth maps and the point cloud: `estimate_depth` and `sample.py --save-depth`."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import edit_json, get_refusal_message, run_command, write_room_directory

import nanonvs
import sample
from camera import compute_rays, compute_relative_pose, invert_pose, project_points, transform_points
from nanonvs import point_cloud
from nanonvs.scenes.scale import warp_image
from nanonvs.scenes.splits import read_split
from nanonvs.synthetic.rooms import FIRST_HELD_OUT_SEED, Room
from nanonvs.synthetic.walks import Walk
from nanonvs.trajectories import compute_orbit_pose

PLY_TYPES = {"double": "<f8", "float": "<f4", "uchar": "u1"}


def read_ply(path):
    header, body = path.read_bytes().split(b"end_header\n", 1)
    magic, encoding, element, *properties = (line.split() for line in header.decode().splitlines())
    assert (magic, encoding) == (["ply"], ["format", "binary_little_endian", "1.0"])
    vertices = np.frombuffer(body, [(name, PLY_TYPES[kind]) for _, kind, name in properties])
    assert element == ["element", "vertex", str(len(vertices))]
    return vertices


def measure_depth_errors(scene, inputs, targets, side):
    """The relative errors of the pixels that two inputs see by the true depth maps, and of the confident pixels."""

    def get_true_depth(frame):
        return F.interpolate(scene.depth(frame)[None, None], (side, side), mode="nearest-exact")[0]

    stream = nanonvs.load(size=side)
    stream.observe(list(scene.photos(inputs, None)), list(map(scene.camera, inputs)))
    seen, confident = [], []
    for target in targets:
        expected, K = get_true_depth(target)[0], scene.K[target]
        view_count = 0
        for frame in inputs:
            pose = compute_relative_pose(scene.c2w[frame], scene.c2w[target])
            z = transform_points(pose, expected.view(-1, 1) * compute_rays(K, side, side))[:, 2].view(side, side)
            surface, in_image = warp_image(get_true_depth(frame), scene.K[frame], K, pose, expected.view(1, -1))
            view_count += (in_image & ((surface / z - 1).abs() < 0.05))[0, 0].int()
        depth, is_confident = stream.estimate_depth(scene.camera(target))
        error = (depth / expected - 1).abs()
        seen.append(error[(expected > 0) & (view_count >= 2)])
        confident.append(error[(expected > 0) & is_confident])
    return torch.cat(seen), torch.cat(confident)


@pytest.mark.parametrize("room_class", [Room, Walk])
def test_depth_is_within_ten_percent_in_unseen_rooms(room_class):
    scene = room_class(FIRST_HELD_OUT_SEED + 100, 9).to_scene(96)
    seen, confident = measure_depth_errors(scene, [0, 8, 3, 5], [4], 96)
    assert seen.median() < 0.1 and confident.median() < 0.1 and len(confident) > 96**2 / 2


@pytest.mark.skipif("NANONVS_REFERENCE" not in os.environ, reason="NANONVS_REFERENCE is not set")
def test_depth_is_within_ten_percent_of_a_sensors():
    directories = sorted(Path(os.environ["NANONVS_REFERENCE"]).glob("bench/*/depth"))
    if not directories:
        pytest.skip("no benchmark scene has depth maps")
    for scene in (nanonvs.open_scene(directory.parent) for directory in directories):
        seen, confident = measure_depth_errors(scene, *read_split(scene, "4"), 128)
        assert seen.median() < 0.1 and confident.quantile(0.9) < 0.1


def test_no_pixel_is_confident_without_two_matching_photos_from_different_positions():
    scene, stream = Room(FIRST_HELD_OUT_SEED + 100, 9).to_scene(64), nanonvs.load(size=64)
    first, second = scene.photos([3, 5], None)
    away = nanonvs.Camera(compute_orbit_pose(scene.c2w[4], 0, yaw=180, pitch=0), scene.K[4], (1, 1))

    def compute_confident_fraction(photos, frames, camera=None):
        stream.reset(scale=2.5)
        stream.observe(photos, list(map(scene.camera, frames)))
        return stream.estimate_depth(camera or scene.camera(4)).is_confident.float().mean()

    assert compute_confident_fraction([first, second], [3, 5]) > 0.5
    assert compute_confident_fraction([first, second], [3, 5], away) == 0
    assert compute_confident_fraction([first], [3]) == compute_confident_fraction([first, first], [3, 3]) == 0
    assert compute_confident_fraction([first, 255 - np.array(second)], [3, 5]) < 0.1


def test_a_result_has_depth_and_points_in_the_scenes_unit_and_frame(tmp_path, monkeypatch):
    def convert_unit(content):
        for frame in content["frames"]:
            del frame["depth_file_path"]
            for row in frame["transform_matrix"][:3]:
                row[3] = 1e6 + 100 * row[3]

    monkeypatch.setattr(point_cloud, "MAX_POINT_COUNT", 3000)
    directory = write_room_directory(tmp_path / "scene", FIRST_HELD_OUT_SEED + 100, views=9, side=64, depth=True)
    expected = 100 * nanonvs.open_scene(directory).depth(1)[8:-8]
    edit_json(directory / "transforms.json", convert_unit)
    args = ["--scene", directory, "--split", 4, "--size", 66, 50, "--out", out := tmp_path / "out"]
    run_command(sample, *args, "--save-depth")

    result, content = nanonvs.open_scene(out), json.loads((out / "transforms.json").read_text())
    depth = result.depth(0)
    assert (depth / F.interpolate(expected[None, None], (50, 66))[0, 0] - 1).abs().median() < 0.1
    as_nerfstudio = np.load(out / content["frames"][0]["depth_file_path"]) * 1e-3
    np.testing.assert_allclose(as_nerfstudio, depth, rtol=1e-5)

    vertices = read_ply(out / content["ply_file_path"])
    assert len(vertices) == 3000 and {"nx", "ny", "nz"} < set(vertices.dtype.names)
    position, colour = (np.stack([vertices[n][:600] for n in names], 1) for names in ("xyz", ("red", "green", "blue")))
    points = transform_points(invert_pose(result.c2w[0]), torch.from_numpy(position))
    x, y = (project_points(result.K[0], points) * torch.tensor([66, 50])).long().T
    np.testing.assert_allclose(points[:, 2], depth[y, x], rtol=1e-4)
    assert (colour == np.array(next(iter(result.photos([0], None))))[y, x]).all()

    run_command(sample, *args, "--overwrite")
    assert not (out / "depth").exists() and not (out / "points.ply").exists()


@pytest.mark.parametrize("flags", [["--encoding", "cape"], ["--model", "metaview"]])
def test_weights_with_no_depth_refuse(flags, tmp_path):
    scene = write_room_directory(tmp_path / "scene", views=2, side=16)
    message = get_refusal_message(sample, "--scene", scene, *flags, "--save-depth", "--out", tmp_path / "out")
    assert "--save-depth: these weights estimate no depth" in message and not (tmp_path / "out").exists()


def test_depth_needs_a_photo():
    with pytest.raises(nanonvs.Refusal, match="call observe first"):
        nanonvs.load(size=32).estimate_depth(Room(0).to_scene(32).camera(0))

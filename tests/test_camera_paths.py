"""Camera files as a path: each gives the scene's own cameras, in the scene's world frame and in playing order."""

import json

import layouts_on_disk as disk
import numpy as np
import pytest
from helpers import assert_close, edit_json, run_command, sample_poses
from layouts_on_disk import H, W

import data
from nanonvs.errors import Refusal
from nanonvs.scenes.layouts import open_scene, read_camera_path

TO_OPENGL = np.diag([1, -1, -1, 1])


@pytest.fixture
def scene(tmp_path):
    return open_scene(disk.write_nerfstudio(tmp_path / "scene"))


def assert_gives_scene_cameras(path, scene):
    for camera, c2w, K in zip(read_camera_path(path, scene, 0), scene.c2w, scene.K, strict=True):
        assert_close(camera.c2w, c2w, 1e-6)
        assert_close(camera.normalized_K, K, 1e-6)


@pytest.mark.parametrize("fields", [{"camera_angle_x": 2 * np.arctan(W / 160)}, {"fl_x": 80}, {}])
def test_a_missing_size_or_focal_length_is_the_scenes(tmp_path, scene, fields):
    frames = [{"transform_matrix": pose} for pose in (scene.c2w.numpy() @ TO_OPENGL).tolist()]
    (tmp_path / "path.json").write_text(json.dumps(fields | {"frames": frames}))
    assert_gives_scene_cameras(tmp_path / "path.json", scene)


def test_names_sorted_as_text_play_numerically_and_others_as_listed(tmp_path, scene):
    disk.write_colmap_model(tmp_path / "model", [f"{i}.png" for i in range(8, 13)])
    assert_gives_scene_cameras(tmp_path / "model", scene)
    assert_gives_scene_cameras(disk.write_nerfstudio(tmp_path / "listed", numbers=[3, 1, 10, 2, 0]), scene)


def test_3dgs_cameras(tmp_path, scene):
    intrinsics = {"width": W, "height": H, "fx": 80, "fy": 80}
    cameras = [
        {"id": i, "img_name": str(i), "position": c2w[:3, 3].tolist(), "rotation": c2w[:3, :3].tolist()} | intrinsics
        for i, c2w in enumerate(scene.c2w)
    ]
    (path := tmp_path / "scene/cameras.json").write_text(json.dumps(cameras))
    assert_gives_scene_cameras(path, scene)
    disk.assert_reads_ground_truth(path)


def test_the_output_of_data_py(tmp_path, scene, capsys):
    run_command(data, scene.name, "--json")
    (tmp_path / "cameras.json").write_text(capsys.readouterr().out)
    assert_gives_scene_cameras(tmp_path / "cameras.json", scene)


def test_a_nerfstudio_path_is_moved_into_the_scenes_frame(tmp_path, scene):
    orientation, applied = sample_poses(2, turn=1, spread=3).numpy()
    poses = orientation @ scene.c2w.numpy() @ TO_OPENGL
    poses[:, :3, 3] *= 0.3
    fov = np.degrees(2 * np.arctan(H / 160))
    cameras = [{"camera_to_world": pose.flatten().tolist(), "fov": fov} for pose in poses]
    path = tmp_path / "camera_path.json"
    path.write_text(json.dumps({"render_width": W, "render_height": H, "camera_path": cameras}))
    with pytest.raises(Refusal, match="copy dataparser_transforms.json"):
        read_camera_path(path, scene, 0)
    dataparser = {"transform": (orientation @ applied)[:3].tolist(), "scale": 0.3}
    (tmp_path / "dataparser_transforms.json").write_text(json.dumps(dataparser))
    edit_json(tmp_path / "scene/transforms.json", lambda c: c.update(applied_transform=applied[:3].tolist()))
    assert_gives_scene_cameras(path, scene)
    edit_json(path, lambda content: content.update(camera_type="equirectangular"))
    with pytest.raises(Refusal, match="camera_type is equirectangular"):
        read_camera_path(path, scene, 0)

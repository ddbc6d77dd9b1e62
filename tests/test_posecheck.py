"""Wrong poses are named, right ones pass, and neither an outlier camera nor rounding sets the scale."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import TINY_FLAGS, get_refusal_message, sample_poses, sample_world_transform

import train
from camera import axis_angle_to_matrix, build_intrinsics, build_pose, invert_pose
from nanonvs.errors import Refusal
from nanonvs.files import read_json, write_json
from nanonvs.scenes import posecheck
from nanonvs.scenes.layouts import list_scenes
from nanonvs.scenes.scale import TYPICAL_BASELINE, estimate_depth_from_motion, estimate_scene_depth
from nanonvs.scenes.scene import Views
from nanonvs.synthetic.rooms import FIRST_HELD_OUT_SEED, Room, write_room

FLIP = torch.tensor([1, -1, -1, 1])


@pytest.fixture(scope="module")
def scene():
    return replace(Room(2, views=3).to_scene(128), sizes=[(128, 128)] * 3)


def test_wrong_poses_are_refused_with_the_convention_and_the_override(scene, capsys):
    assert posecheck.check_poses(scene).startswith("ok")
    posecheck.refuse_wrong_poses(scene)
    assert not capsys.readouterr().out
    for c2w, word in ((invert_pose(scene.c2w), "inverted"), (scene.c2w * FLIP, "flipped")):
        verdict = posecheck.check_poses(wrong := replace(scene, c2w=c2w))
        assert verdict.startswith(f"WRONG: the poses look {word}")
        with pytest.raises(Refusal, match="--trust-poses") as stop:
            posecheck.refuse_wrong_poses(wrong)
        assert verdict in str(stop.value)


@pytest.mark.parametrize(
    ("focal_scale", "centre_scale", "cause"),
    [
        (1 / 128, 1 / 128, "principal point .* normalized, not in pixels"),
        (0.27, 0.27, "principal point .* another image size"),
        (2, 2, "principal point .* another image size"),
        (0.03, 1, "focal length .* in millimetres"),
    ],
)
@pytest.mark.parametrize("excluded_frames", [[], [1, 2]])
def test_intrinsics_in_another_unit_are_refused(scene, focal_scale, centre_scale, cause, excluded_frames):
    focal = scene.K[:, 0, 0] * focal_scale
    wrong = replace(scene, K=build_intrinsics(focal, focal, 0.5 * centre_scale, 0.5 * centre_scale))
    with pytest.raises(Refusal, match=cause):
        posecheck.refuse_wrong_poses(wrong, excluded_frames)


def test_photos_cropped_off_centre_with_their_intrinsics_pass(scene):
    def load_crops(frames, side):
        return [photo.crop((0, 0, 96, 96)) for photo in scene.photos(frames, None)]

    K = build_intrinsics(128 / 96, 128 / 96, 0, 0) @ scene.K
    assert not posecheck.check_poses(replace(scene, photos=load_crops, K=K, sizes=[(96, 96)] * 3)).startswith("WRONG")


def test_cameras_that_explain_almost_no_match_are_refused(scene):
    z_up = build_pose(axis_angle_to_matrix(torch.tensor([torch.pi / 2, 0, 0]).double()), torch.zeros(3).double())
    with pytest.raises(Refusal, match="almost no match fits .* other axes"):
        posecheck.refuse_wrong_poses(replace(scene, c2w=scene.c2w @ z_up))


def create_walk(seed):
    """Five frames that barely turn, so that wrong cameras keep most matches near their epipolar lines."""
    room = Room(seed, views=5)
    steps = torch.arange(5.0).double()[:, None]
    rotations = axis_angle_to_matrix(0.01 * steps * torch.tensor([0.3, 1, 0]))
    room.c2w = room.c2w[0] @ build_pose(rotations, 0.06 * steps * torch.tensor([1, 0, 0.5]))
    return room.to_scene(128)


@pytest.mark.parametrize("seed", [0, 3])
def test_a_wrong_focal_length_and_shuffled_poses_are_named(seed):
    scene = create_walk(seed)
    assert posecheck.check_poses(scene).startswith("ok")
    for factor in (3, 1 / 3):
        verdict = posecheck.check_poses(replace(scene, K=scene.K @ build_intrinsics(factor, factor, 0, 0)))
        assert float(re.match(r"WRONG: .* focal length of (\S+)", verdict)[1]) == pytest.approx(1 / factor, rel=0.3)
    verdict = posecheck.check_poses(replace(scene, c2w=scene.c2w[[1, 0, 3, 2, 4]]))
    assert verdict.startswith("WRONG: the poses seem to be in another order")


def test_a_square_camera_for_cropped_photos_is_refused_and_stretched_photos_pass(scene):
    def edit_photos(edit):
        return replace(scene, photos=lambda i, side: map(edit, scene.photos(i, None)), read_stored_size=None)

    with pytest.raises(Refusal, match=r"the camera is for 128x128, but .* is 128x64"):
        posecheck.refuse_wrong_poses(edit_photos(lambda photo: photo.crop((0, 32, 128, 96))))
    posecheck.refuse_wrong_poses(edit_photos(lambda photo: photo.resize((256, 128))))


def test_a_sample_of_a_data_set_is_refused_if_a_quarter_is_wrong(scene, monkeypatch):
    flipped = replace(scene, c2w=scene.c2w * FLIP)
    with pytest.raises(Refusal, match=r"(?s)flipped.*1 of 2 sampled scenes fail.*--trust-poses"):
        posecheck.check_scene_sample(2, [scene, flipped].__getitem__)

    def read_scene(i):
        if i == 250:
            raise Refusal("unreadable")
        return scene if i else flipped

    checked = []
    monkeypatch.setattr(posecheck, "check_poses", lambda s: checked.append(s) or ("ok" if s is scene else "WRONG"))
    assert len(posecheck.check_scene_sample(1000, read_scene)) == 1 and len(checked) == 7


def test_training_refuses_flipped_poses(tmp_path):
    room = Room(2, views=3)
    write_room(room, tmp_path / "data", 128, False)
    content = read_json(path := tmp_path / "data/transforms.json")
    for frame, c2w in zip(content["frames"], room.c2w, strict=True):
        frame["transform_matrix"] = c2w.tolist()  # OpenCV axes, where the format has OpenGL's
    write_json(path, content)
    args = "--dataset", "scenes", "--data-root", tmp_path / "data", "--steps", 1, "--out", tmp_path / "run"
    assert "the poses look flipped" in get_refusal_message(train, *TINY_FLAGS, "--workers", 0, *args)


def test_thumbnails_get_no_verdict():
    assert posecheck.check_poses(Room(18, 3).to_scene(16), [1]).startswith("unsure")


def test_the_check_opens_no_excluded_photo():
    scene = Room(2, views=5).to_scene(64)
    opened = []
    posecheck.check_poses(replace(scene, photos=lambda i, side: opened.extend(i) or scene.photos(i, side)), [1, 3])
    assert set(opened) == {0, 2, 4}


@pytest.mark.parametrize("seed", range(6))
def test_right_poses_of_photos_that_barely_overlap_are_not_refused(seed):
    room = Room(seed, views=4)
    rotations = torch.arange(4.0).double()[:, None] * torch.tensor([0, 0.7 + 0.2 * seed, 0])
    room.c2w = room.c2w @ build_pose(axis_angle_to_matrix(rotations), torch.zeros_like(rotations))
    assert not posecheck.check_poses(room.to_scene(96)).startswith("WRONG")


@pytest.mark.slow
def test_the_check_on_real_photos(reference):
    """It may be unsure, but it never refuses right poses or passes wrong ones."""
    verdicts = []
    for scene in (entry.read() for name in ("bench", "data") for entry in list_scenes(reference / name)):
        shuffled = scene.c2w.clone()
        shuffled[scene.present] = scene.c2w[scene.present][torch.randperm(len(scene.present))]
        changes = [{"c2w": c2w} for c2w in (scene.c2w, invert_pose(scene.c2w), scene.c2w * FLIP, shuffled)]
        changes.append({"K": scene.K @ build_intrinsics(3, 3, 0, 0)})
        verdicts.append([posecheck.check_poses(replace(scene, **change)).partition(":")[0] for change in changes])
    right, *mistakes = zip(*verdicts, strict=True)
    assert "WRONG" not in right
    assert all("ok" not in wrong and wrong.count("WRONG") > 0.75 * len(verdicts) for wrong in mistakes)


@pytest.mark.parametrize("distance", [30, 1000])
def test_one_camera_far_away_is_named_and_does_not_set_the_scale(distance):
    scene = Room(0, views=5).to_scene(96)
    c2w = scene.c2w.clone()
    c2w[4, :3, 3] = c2w[0, :3, 3] + distance * (c2w[4, :3, 3] - c2w[0, :3, 3])
    misplaced = replace(scene, c2w=c2w)
    right, found = (estimate_scene_depth(s.views(range(5), (96, 96)), [], None)[0] for s in (scene, misplaced))
    assert 0.7 < found / right < 1.4
    assert not scene.list_warnings() and "frame 4" in misplaced.list_warnings()[0]


@pytest.mark.parametrize("frames", [[0, 2, 4, 6], [0, 6, 2, 4]])
def test_neighbours_outvote_a_wide_pair_in_any_order_of_the_inputs(frames):
    scene = Room(FIRST_HELD_OUT_SEED + 100, 7).to_scene(64)  # its widest pairs match best far behind the walls
    estimate = estimate_scene_depth(scene.views(frames, (64, 64)), [None] * 4, None)
    assert estimate.depth == pytest.approx(float(scene.depth(0).median()), rel=0.3)


def test_a_wide_pair_that_matches_by_chance_is_outvoted():
    texture = F.interpolate(255 * torch.rand(1, 3, 8, 24), (48, 144), mode="bicubic").clamp(0, 255).byte()[0]
    shifts = [0, 8, 16, 24, 32, 4]  # a wall at depth 6, and a last photo that is much like the first
    images = torch.stack([texture[..., x : x + 48] for x in shifts])
    c2w = build_pose(torch.eye(3).expand(6, 3, 3), torch.arange(6.0)[:, None] * torch.eye(3)[0]).double()
    views = Views(images, c2w, build_intrinsics(1, 1, 0.5, 0.5).expand(6, 3, 3))
    assert estimate_scene_depth(views, [], None)[0] == pytest.approx(6, rel=0.1)
    for grey in (90, 255):  # blank photos tell nothing
        assert estimate_scene_depth(views._replace(images=torch.full_like(images, grey)), [], None) is None


def round_trip_through_text(pose, form):
    return torch.tensor([[float(format(x, form)) for x in row] for row in pose.tolist()], dtype=torch.float64)


@pytest.mark.parametrize("form", [".5f", ".5g", ".6f", ".4e"])
@pytest.mark.parametrize("spread", [0.01, 1, 30])
def test_rounding_is_not_the_first_move(form, spread):
    unrotated = build_pose(torch.eye(3).double(), spread * torch.randn(3).double())
    for pose in [unrotated, *sample_poses(20, turn=1, spread=spread)]:
        copies = [round_trip_through_text(pose, form), pose.float().double()]
        copies += [] if pose is unrotated else [round_trip_through_text(pose.inverse(), form).inverse()]
        moved = pose.clone()
        moved[0, 3] += (step := 0.05 * max(spread, 0.1))
        for copy in copies:
            assert estimate_depth_from_motion([pose], copy) is None and estimate_depth_from_motion([copy], pose) is None
            assert estimate_depth_from_motion([copy], moved) == pytest.approx(step / TYPICAL_BASELINE, rel=0.02)


def test_a_true_move_counts_in_any_unit_and_far_from_the_origin():
    a, b = sample_poses(2)
    depth = estimate_depth_from_motion([a], b)
    tiny = torch.tensor([[1, 1, 1, 1e-7]] * 3 + [[1] * 4], dtype=torch.float64)
    assert estimate_depth_from_motion([a * tiny], b * tiny) == pytest.approx(1e-7 * depth)
    surveyed = [round_trip_through_text(sample_world_transform(5e5) @ pose, ".5f") for pose in (a, b)]
    assert estimate_depth_from_motion(surveyed[:1], surveyed[1]) == pytest.approx(depth, rel=1e-3)

"""The five metrics, the baselines, and the evaluation command."""

import importlib.util
import json
import math
import re
import shutil
import sys
from collections import defaultdict
from pathlib import Path

import layouts_on_disk as disk
import numpy as np
import pytest
import torch
from helpers import (
    assert_close,
    edit_json,
    get_refusal_message,
    run_command,
    sample_intrinsics,
    sample_poses,
    train_tiny,
    write_room_directory,
)
from hub_models import require_hub_model
from PIL import Image

import metrics
import sample
from camera import invert_pose, project_points, to_pixel_intrinsics, transform_points
from nanonvs import Refusal, causnvs, checkpoint
from nanonvs.evaluation import baselines, evaluate
from nanonvs.evaluation.pairs import PairEvaluator
from nanonvs.pretrained import vgg
from nanonvs.scenes.layouts import list_scenes, open_scene
from nanonvs.scenes.scene import Views, to_image, to_tensor
from nanonvs.scenes.splits import read_split
from nanonvs.synthetic.rooms import Room
from nanonvs.trajectories import compute_orbit_pose


def test_psnr_and_ssim_equal_scikit_images():
    skimage = pytest.importorskip("skimage.metrics")
    a, b = Room(1).to_scene(48).views([3, 4], (48, 32)).images[:, None]
    arrays = a[0].numpy(), b[0].numpy()
    gaussian = {"win_size": 11, "gaussian_weights": True}  # as pixelSplat and LVSM call it
    for actual, expected in (
        (metrics.psnr(a, b), skimage.peak_signal_noise_ratio(*arrays)),
        (metrics.ssim(a, b), skimage.structural_similarity(*arrays, channel_axis=0)),
        (metrics.ssim(a, b, gaussian=True), skimage.structural_similarity(*arrays, channel_axis=0, **gaussian)),
    ):
        assert float(actual) == pytest.approx(expected, abs=1e-9)


def test_psnr_and_ssim_of_flat_images():
    a, b = torch.full((2, 1, 3, 9, 9), 51).byte()
    b += 51
    assert_close(metrics.psnr(a, b), torch.tensor([-10 * math.log10(0.04)]))
    assert_close(metrics.ssim(a, b), torch.tensor([(2 * 0.2 * 0.4 + 1e-4) / (0.2**2 + 0.4**2 + 1e-4)]))


@pytest.mark.golden
@pytest.mark.slow
def test_lpips_matches_the_golden_values(golden):
    if not importlib.util.find_spec("lpips"):
        pytest.skip("needs pip install --no-deps lpips")
    require_hub_model(vgg.SOURCE)
    g = golden("lpips")
    assert_close(metrics.lpips(g["a"], g["b"]), g["lpips"], 1e-5)


def test_an_lpips_file_with_other_bytes_is_refused_and_never_unpickled(tmp_path, monkeypatch):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / "lpips/weights/v0.1").mkdir(parents=True)
    (tmp_path / "lpips/__init__.py").touch()
    torch.save(Payload(), tmp_path / "lpips/weights/v0.1/vgg.pth", _use_new_zipfile_serialization=False)
    monkeypatch.syspath_prepend(tmp_path)
    vgg.load_lpips_weights.cache_clear()
    with pytest.raises(Refusal, match="not the file that LPIPS published"):
        vgg.load_lpips_weights(torch.device("cpu"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.golden
def test_tsed_matches_the_golden_vectors(golden):
    g = golden("tsed")
    c2w, K = g["w2c"].inverse(), g["K"].expand(len(g["w2c"]), 3, 3)

    def match_stub(a, b):
        return g["xy1"][g["pair"] == a], g["xy2"][g["pair"] == a]

    for i, consistent in enumerate(g["consistent"]):
        distances = metrics.compute_epipolar_distance(*match_stub(i, i + 1), c2w[i : i + 2], K[:2])
        torch.testing.assert_close(distances, g["sed"][g["pair"] == i], atol=1e-6, rtol=0, equal_nan=True)
        assert metrics.is_consistent(distances) == consistent
    assert metrics.tsed(range(len(c2w)), c2w, K, match_stub) == pytest.approx(float(g["tsed"]), abs=1e-6)


@pytest.mark.golden
def test_dmd_matches_the_golden_vectors(golden):
    g = golden("dmd")
    scores = [
        metrics.compute_dmd_from_flow(*case)
        for case in zip(g["flow"], g["covis_generated"], g["covis_source"], strict=True)
    ]
    assert scores == pytest.approx(g["dmd"].tolist(), abs=1e-4, nan_ok=True)
    assert evaluate.compute_mean(scores) == pytest.approx(float(g["mean_dmd"]), abs=1e-4)


def test_projections_of_one_point_lie_on_each_others_epipolar_lines():
    c2w, K = sample_poses(2), sample_intrinsics(2)
    points = torch.randn(12, 3).double() + torch.tensor([0, 0, 6])
    a, b = project_points(K, transform_points(invert_pose(c2w), points)) * 256
    distances = metrics.compute_epipolar_distance(a, b, c2w, to_pixel_intrinsics(K, (256, 256)))
    assert distances.max() < 1e-9 and metrics.is_consistent(distances) and not metrics.is_consistent(distances[:9])
    assert not metrics.is_consistent(
        metrics.compute_epipolar_distance(a, b, invert_pose(c2w), to_pixel_intrinsics(K, (256, 256)))
    )


def test_dmd_rises_with_the_viewpoints_error():
    pytest.importorskip("cv2")
    room = Room(2)
    c2w = torch.stack([room.c2w[3], *(compute_orbit_pose(room.c2w[5], 2.0, yaw, 0) for yaw in (0, 2, 5, 15))])
    source, *views = (255 * room.render(c2w, room.K[:5], (128, 128))).byte()
    scores = [metrics.dmd(view, views[0], source) for view in views]
    assert scores[0] < 0.01 and scores == sorted(set(scores))


@pytest.mark.slow
def test_on_real_clips_true_frames_score_best_and_wrong_poses_fail(reference):
    pytest.importorskip("cv2")
    true_tsed, random_tsed, by_error = [], [], []
    for entry in list_scenes(reference / "bench"):
        views = entry.read().views(range(9), (256, 256))
        K = to_pixel_intrinsics(views.K, (256, 256))
        true_tsed.append(metrics.tsed(views.images, views.c2w, K))
        random_tsed.append(metrics.tsed(views.images, views.c2w[0] @ sample_poses(9), K))
        by_error.append(
            [metrics.dmd(views.images[1 + error], views.images[1], views.images[0]) for error in (0, 1, 2, 4, 7)]
        )
    dmd = torch.tensor(by_error).nanmean(0)
    print(
        f"TSED {evaluate.compute_mean(true_tsed):.3f} with true poses, "
        f"{evaluate.compute_mean(random_tsed):.3f} with wrong ones; DMD {dmd}"
    )
    assert evaluate.compute_mean(true_tsed) > 0.9 and evaluate.compute_mean(random_tsed) < 0.1
    assert dmd[0] < 0.01 and (dmd.diff() > 0).all()


@pytest.mark.slow
def test_the_baselines_reproduce_the_benchmarks_table(reference):
    rows = re.findall(r"\| (\d+) \| ([\d. /]+) \| ([\d. /]+) \|", (reference / "bench/README.md").read_text())
    assert rows
    for side, *columns in rows:
        scores = defaultdict(list)
        for entry in list_scenes(reference / "bench"):
            scene = entry.read()
            views = evaluate.load_ground_truth(scene, range(len(scene.files)), (int(side),) * 2)
            for n in (1, 2, 4):
                inputs, truth = (Views(*(t[frames] for t in views)) for frames in read_split(scene, str(n)))
                for name, baseline in baselines.BASELINES.items():
                    predicted = baseline(inputs, truth.c2w, truth.K)
                    scores[name, n].append(float(metrics.psnr(predicted, truth.images).mean()))
        for name, column in zip(("copy", "plane"), columns, strict=True):
            means = [evaluate.compute_mean(scores[name, n]) for n in (1, 2, 4)]
            assert means == pytest.approx(list(map(float, column.split("/"))), abs=0.05), (side, name)


FAST_FLAGS = ["--size", 32, 32, "--steps", 1, "--precision", "fp32"]


@pytest.fixture(scope="module")
def rooms(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rooms")
    for seed in (2, 6):
        write_room_directory(directory / f"room{seed}", seed, views=5, side=32, depth=True)
    return directory


def run_metrics(output_directory, *args):
    flags = ["--metrics", "psnr", "ssim", "--trust-poses", *([] if "--predictions" in args else FAST_FLAGS)]
    run_command(metrics, *flags, *args, "--out", output_directory / "result.json")
    return json.loads((output_directory / "result.json").read_text())


def test_the_command_scores_a_model_as_it_scores_that_models_saved_frames(rooms, tmp_path, capsys):
    result = run_metrics(tmp_path, "--scenes", rooms, "--split", 2)
    output = capsys.readouterr().out
    assert list(result["baselines"]) == ["copy", "plane", "autoencoder"] and "| plane |" in output
    assert result["protocol"] == "SEVA's split 2; central crop, box filter, uniform 7x7 SSIM"
    assert result["protocol"] in output and Path(result["settings"]["checkpoint"]).name in output.partition("|")[0]
    assert result["mean"]["psnr"] == pytest.approx(sum(scene["psnr"] for scene in result["scenes"].values()) / 2)
    run_command(sample, *FAST_FLAGS, "--scene", rooms / "room2", "--split", 2, "--out", tmp_path / "frames/room2")
    saved = run_metrics(
        tmp_path, "--scenes", rooms, "--split", 2, "--predictions", tmp_path / "frames", "--score-size", 32
    )
    assert saved["scenes"] == {"room2": result["scenes"]["room2"]}
    assert "0 images for 3 targets" in saved["skipped"]["room6"]


@pytest.fixture(scope="module")
def wide_clip(tmp_path_factory):
    """A directory with the scene "clip", of two 640x360 noise images, and an index; and those images."""
    directory = tmp_path_factory.mktemp("wide")
    images = [Image.fromarray(x) for x in np.random.default_rng(0).integers(256, size=(2, 360, 640, 3), dtype=np.uint8)]
    disk.save_images(images, [directory / f"clip/{i}.png" for i in range(2)])
    poses = sample_poses(2).tolist()
    frames = [{"file_path": f"{i}.png", "transform_matrix": poses[i]} for i in range(2)]
    intrinsics = {"fl_x": 400, "fl_y": 401, "cx": 320, "cy": 180, "w": 640, "h": 360}
    (directory / "clip/transforms.json").write_text(json.dumps(intrinsics | {"frames": frames}))
    (directory / "index.json").write_text(json.dumps({"clip": {"context": [0], "target": [1]}}))
    return directory, images


def crop_like_pixelsplat(image, scaled_width=455):
    left = (scaled_width - 256) // 2
    return image.resize((scaled_width, 256), Image.Resampling.LANCZOS).crop((left, 0, left + 256, 256))


@pytest.mark.parametrize(("flags", "scaled_width"), [([], 455), (["--scoring", "lvsm"], 456)])
def test_an_index_is_scored_with_pixelsplats_or_lvsms_crop_and_ssim(wide_clip, tmp_path, flags, scaled_width):
    directory, images = wide_clip
    source, target = (crop_like_pixelsplat(image, scaled_width) for image in images)
    args = ["--scenes", directory, "--index", directory / "index.json", "--predictions", tmp_path, *flags]
    for prediction in (target, images[1]):
        disk.save_images([prediction], [tmp_path / "clip/0.png"])
        result = run_metrics(tmp_path, *args)
        assert result["mean"] == pytest.approx({"psnr": 100, "ssim": 1})
    expected_ssim = metrics.ssim(to_tensor(source)[None], to_tensor(target)[None], gaussian=True)
    assert result["baselines"]["copy"]["ssim"] == pytest.approx(float(expected_ssim), abs=1e-9)
    assert "pixelSplat's index index.json" in result["protocol"] and "Lanczos" in result["protocol"]


@pytest.mark.parametrize("scoring", ["box", "pixelsplat"])
def test_a_model_gets_the_ground_truths_resize_and_camera(wide_clip, tmp_path, monkeypatch, scoring):
    """A model that returns its input must score as the copy baseline does."""
    directory, images = wide_clip
    calls = []
    monkeypatch.setattr(causnvs.Stream, "observe", lambda _, image, camera, depth: calls.append((image, camera)))

    def copy_input(model, cameras, args):
        image, camera = calls[0]
        assert_close(cameras[0].cropped((256, 256)).K[:2, 2], camera.cropped((256, 256)).K[:2, 2], 0.01)
        return [to_image(model.canvas.preprocess_image(image, camera)[0].images[0])]

    monkeypatch.setattr(evaluate, "generate_views", copy_input)
    args = ["--scenes", directory, "--index", directory / "index.json", "--scoring", scoring, "--size", 256]
    result = run_metrics(tmp_path, *args)
    expected = images[0].resize((256, 256), Image.Resampling.BOX, (140.449, 0, 499.551, 360))
    expected = crop_like_pixelsplat(images[0]) if scoring == "pixelsplat" else expected
    assert metrics.psnr(to_tensor(calls[0][0])[None], to_tensor(expected)[None]) == 100
    assert result["mean"]["psnr"] == pytest.approx(result["baselines"]["copy"]["psnr"], abs=0.3)


def test_a_score_size_that_the_models_views_do_not_cover_is_refused(wide_clip):
    args = ["--scenes", wide_clip[0], "--views", 1, 2, "--metrics", "psnr", "--score-size", 64, 36, "--trust-poses"]
    assert "32x32 views do not cover a 64x36 crop" in get_refusal_message(metrics, *FAST_FLAGS, *args)


def match_nothing(a, b):
    match_nothing.call_count += 1
    return torch.zeros(2, 0, 2)


@pytest.mark.parametrize(("frame_count", "expected"), [(2, None), (4, 0)])
def test_tsed_pairs_only_generated_views(rooms, tmp_path, frame_count, expected):
    match_nothing.call_count = -1  # the command first tries the matcher on blank images
    args = ["--scenes", rooms / "room2", "--views", 1, frame_count, "--no-baselines", "--metrics", "tsed"]
    result = run_metrics(tmp_path, *args, "--sparse-matcher", f"{__name__}:match_nothing")
    assert result["mean"] == {"tsed": expected} and match_nothing.call_count == frame_count - 2


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    """A directory with data/, which holds a clip and three scenes, and runs/first/, which trained on most of them."""
    directory = tmp_path_factory.mktemp("trained")
    disk.write_chunk(directory / "data")
    for seed, name in enumerate(["train/a", "train/b", "test/c"]):
        write_room_directory(directory / "data" / name, seed, views=3, side=32)
    flags = ["--dataset", "scenes", "--data-root", directory / "data", "--batch", 1, "--frames", 2, "--steps", 1]
    train_tiny(directory / "runs/first", *flags)
    return directory


def test_a_runs_training_clips_are_skipped_and_counted(trained_run, tmp_path, capsys):
    scenes = shutil.copytree(trained_run / "data", tmp_path / "copy")
    shutil.rmtree(scenes / "train/b")
    write_room_directory(scenes / "train/b", seed=9, views=3, side=32)  # another scene under a training scene's name
    args = ["--scenes", scenes, "--views", 1, 2, "--no-baselines"]
    args += ["--checkpoint", trained_run / "runs/first/checkpoint.pt"]
    result = run_metrics(tmp_path, *args)
    assert set(result["scenes"]) == {"b", "c"} and set(result["skipped"]) == {"a", disk.get_clip_name(0)}
    assert re.search("skipped 2 clips, .* a training clip", capsys.readouterr().out)
    assert len(run_metrics(tmp_path, *args, "--include-training-clips")["scenes"]) == 4


def test_several_checkpoints_share_one_table_and_one_contact_sheet(trained_run, tmp_path, capsys):
    paths = checkpoint.get_bundled_path("causnvs"), trained_run / "runs/first/checkpoint.pt"
    args = ["--scenes", trained_run / "data", "--views", 1, 2]
    result = run_metrics(tmp_path, *args, "--checkpoint", *paths)
    assert re.findall(r"^\| (\S+) \| \d", capsys.readouterr().out, re.M) == [paths[0].stem, "first", "copy", "plane"]
    assert [list(run["scenes"]) for run in result["runs"].values()] == [["c"], ["c"]]  # neither trained on it
    sheet = np.array(Image.open(tmp_path / "result.png"))
    second = run_metrics(tmp_path, *args, "--checkpoint", paths[1])
    assert result["runs"]["first"]["mean"] == second["mean"] != result["mean"]
    second_sheet = np.array(Image.open(tmp_path / "result.png"))
    assert (sheet.shape[1], second_sheet.shape[1]) == (8 * 32, 6 * 32)
    assert (sheet[-32:, -32:] == second_sheet[-32:, -32:]).all()


def test_flipped_poses_are_refused(tmp_path):
    def flip_poses(content):
        for frame in content["frames"]:
            frame["transform_matrix"] = (np.array(frame["transform_matrix"]) * [1, -1, -1, 1]).tolist()

    scene = shutil.copytree(checkpoint.ASSETS / "room", tmp_path / "room")
    edit_json(scene / "transforms.json", flip_poses)
    message = get_refusal_message(metrics, *FAST_FLAGS, "--scenes", scene, "--views", 1, 2, "--metrics", "psnr")
    assert "flipped" in message and "--trust-poses" in message


@pytest.mark.parametrize(
    "flags",
    [
        "--steps 2 --predictions .",
        "--checkpoint a.pt --predictions .",
        "--no-input-depth --predictions .",
        "--include-training-clips",
        "--sparse-matcher math:sin --metrics dmd",
        "--dense-matcher math:sin --metrics tsed",
        "--frames-root .",
    ],
)
def test_a_flag_with_no_effect_is_refused(rooms, flags):
    message = get_refusal_message(metrics, "--scenes", rooms, "--split", 2, *flags.split())
    assert f"{flags.split()[0].removeprefix('--no-')} has no effect" in message


def test_the_protocols_select_their_frames(rooms, tmp_path):
    result = run_metrics(tmp_path, "--scenes", rooms, "--views", 1, 3, "--no-baselines")
    assert result["scenes"]["room2"]["cases"] == [{"inputs": [0], "targets": [2, 4]}]
    for difficulty, low, high in (("easy", 0.8, 1), ("medium", 0.5, 0.8)):
        result = run_metrics(tmp_path, "--scenes", rooms, "--pairs", difficulty, "--model", "metaview")
        for name, scene in result["scenes"].items():
            evaluator = PairEvaluator(open_scene(rooms / name), (32, 32), {})
            for case in scene["cases"]:
                assert low < evaluator.compute_overlap(*case["targets"], *case["inputs"]) <= high
    message = get_refusal_message(metrics, *FAST_FLAGS, "--metrics", "psnr", "--scenes", rooms, "--split", 7)
    assert "no scene could be scored" in message


def test_clips_that_are_missing_or_have_no_valid_index_entry_are_counted(tmp_path, capsys):
    for seed in range(3):
        disk.write_chunk(tmp_path / "chunks", seed)
    valid = {"context": [0, 4], "target": [2]}
    entries = [valid, None, {"context": [0, 90], "target": [2]}, valid, valid]
    index = {disk.get_clip_name(seed): entry for seed, entry in enumerate(entries)}
    (tmp_path / "index.json").write_text(json.dumps(index))
    args = ["--scenes", tmp_path / "chunks", "--index", tmp_path / "index.json", "--score-size", 32]
    result = run_metrics(tmp_path, *args)
    assert list(result["scenes"]) == list(index)[:1] and list(result["skipped"]) == list(index)[1:]
    assert "skipped 2 clips" in capsys.readouterr().out


def test_an_interrupted_evaluation_resumes(rooms, tmp_path, monkeypatch):
    args = ["--scenes", rooms, "--views", 1, 2]
    score_scene = evaluate.Evaluation.score_scene
    uninterrupted = run_metrics(tmp_path, *args)
    scored = []

    def interrupt_once(self, name, *rest):
        scored.append(name)
        if len(scored) == 2:
            raise KeyboardInterrupt
        return score_scene(self, name, *rest)

    monkeypatch.setattr(evaluate.Evaluation, "score_scene", interrupt_once)
    with pytest.raises(SystemExit):
        run_metrics(tmp_path, *args)
    assert run_metrics(tmp_path, *args) == uninterrupted and scored == ["room2", "room6", "room6"]


def test_a_report_replaces_only_an_earlier_report(rooms, tmp_path):
    scene = shutil.copytree(rooms / "room2", tmp_path / "scene")
    Image.new("RGB", (4, 4)).save(tmp_path / "result.png")
    before = {file: file.read_bytes() for file in (tmp_path / "result.png", scene / "transforms.json")}
    args = ["--scenes", scene, "--views", 1, 2, "--no-baselines"]
    assert [run_metrics(tmp_path, *args)["sheet"] for _ in range(2)] == ["result-2.png"] * 2
    assert "not a report" in get_refusal_message(metrics, *FAST_FLAGS, *args, "--out", scene / "transforms.json")
    assert all(file.read_bytes() == content for file, content in before.items())


def test_a_colmap_scenes_split_is_found_beside_its_images(tmp_path):
    disk.write_colmap(tmp_path / "scenes")
    split = next(tmp_path.rglob("sparse")).with_name("train_test_split_2.json")
    split.write_text(json.dumps({"train_ids": [4, 0], "test_ids": [2]}))
    (scene,) = run_metrics(tmp_path, "--scenes", tmp_path / "scenes", "--split", 2)["scenes"].values()
    assert scene["cases"] == [{"inputs": [4, 0], "targets": [2]}]


def test_scenes_that_share_a_name_are_all_scored(rooms, tmp_path):
    for parent, room in (("a", "room2"), ("b", "room6")):
        shutil.copytree(rooms / room, tmp_path / "scenes" / parent / "room")
    result = run_metrics(tmp_path, "--scenes", tmp_path / "scenes", "--views", 1, 2)
    assert list(result["scenes"]) == ["a/room", "b/room"]


def test_metrics_whose_extra_is_missing_are_reported_as_unavailable(rooms, tmp_path, monkeypatch, capsys):
    for package in ("cv2", "huggingface_hub"):
        monkeypatch.setitem(sys.modules, package, None)
    vgg.load_lpips_weights.cache_clear()
    names = ["psnr", "ssim", "lpips", "tsed", "dmd"]
    result = run_metrics(tmp_path, "--scenes", rooms / "room2", "--views", 1, 2, "--metrics", *names)
    assert list(result["mean"]) == names[:2] and list(result["unavailable"]) == names[2:]
    assert capsys.readouterr().out.count("pip install") >= 3

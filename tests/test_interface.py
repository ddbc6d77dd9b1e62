"""The Python interface: the argument types that it takes, what it refuses, and rolled cameras."""

import json
import math

import numpy as np
import pytest
import torch
from helpers import assert_close, read_output_images, run_command
from PIL import ExifTags, Image

import nanonvs
import sample
from camera import Camera, build_intrinsics
from metrics import psnr
from nanonvs import Refusal, metaview
from nanonvs.roll import align_rolls, build_upright_camera, remove_roll, rotate_image
from nanonvs.scenes.scene import to_tensor
from nanonvs.synthetic.rooms import FIRST_HELD_OUT_SEED, Room
from nanonvs.trajectories import X, Y, Z, look_at

POSE = torch.eye(4)
K = build_intrinsics(60, 60, 32, 24)
CAMERA = Camera(POSE, K, (64, 48))
PIXELS = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
DEPTH = torch.full((12, 16), 2.0)


@pytest.fixture(scope="module", params=[nanonvs.load, metaview.load], ids=["causnvs", "metaview"])
def model(request):
    options = {"size": (np.int64(32), np.int32(32)), "steps": np.int64(1), "seed": np.int64(1), "precision": "fp32"}
    return request.param(device=torch.device("cpu"), **options)


def observe_only(model, *args):
    """The pixels that the networks get."""
    model.reset()
    model.observe(*args)
    return torch.cat([each.view.images for each in model._list_inputs()])


def test_every_form_of_an_image_and_a_depth_map_is_the_same_input(model):
    expected = observe_only(model, Image.fromarray(PIXELS), CAMERA)
    floats = (torch.from_numpy(PIXELS) / 255).requires_grad_()
    images = [PIXELS, PIXELS.transpose(2, 0, 1), PIXELS / 255, floats, floats.permute(2, 0, 1)]
    depths = [DEPTH, DEPTH[None], DEPTH[..., None], DEPTH.numpy().astype(np.uint16), DEPTH.numpy()[::-1]]
    for image, depth in zip(images, depths, strict=True):
        assert observe_only(model, image, CAMERA, depth).equal(expected) and model.measure_scale() == 2
    for batch in (images[:2], torch.stack([images[4]] * 2)):
        assert observe_only(model, batch, [CAMERA] * 2, [None, DEPTH]).equal(expected.expand(2, -1, -1, -1))


def test_generate_takes_lists_and_returns_tensors(model):
    results = []
    for as_tensor in (False, True):
        observe_only(model, PIXELS, CAMERA)
        results.append(model.generate([CAMERA] * 2, as_tensor=as_tensor))
    assert results[1].shape == (2, 3, 32, 32)
    assert_close(results[1], torch.stack([to_tensor(image) / 255 for image in results[0]]))


def test_an_invalid_argument_is_refused_by_name_and_adds_nothing(model):
    normalized = Camera(POSE, CAMERA.normalized_K, (1, 1))
    model.reset()
    for args, cause in [
        (("photo.jpg", CAMERA), "image must be"),
        ((PIXELS[..., 0], CAMERA), r"image must be .* \[48, 64\]"),
        ((PIXELS.astype(float), CAMERA), "image: float values must be 0 to 1"),
        ((PIXELS / 127.5 - 1, CAMERA), "image: float values must be 0 to 1"),
        ((PIXELS, POSE), "camera must be"),
        ((PIXELS, CAMERA, PIXELS), "depth must be"),
        (([PIXELS], [CAMERA] * 2), "image must have one entry for each of the 2 cameras"),
        (([PIXELS, PIXELS[:20]], [CAMERA] * 2), "image is 64x20 .* for 64x48"),
        ((PIXELS, Camera(POSE, K, (48, 64))), r"size must be \(width, height\)"),
        ((PIXELS.transpose(1, 0, 2), normalized), "turned by 90 degrees"),
        ((PIXELS, Camera(POSE, normalized.K, (64, 48))), "K must be in pixels"),
    ]:
        with pytest.raises(Refusal, match=cause):
            model.observe(*args)
    assert not model._list_inputs()
    with pytest.raises(Refusal, match="camera must be"):
        model.generate(POSE)
    for name in ("scale", "depth_hint"):
        for value in (math.nan, math.inf, 0, -1, "2"):
            with pytest.raises(Refusal, match=f"{name} must be"):
                model.reset(**{name: value})


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ((POSE, K.T, (64, 48)), "K's last row .*transposed"),
        ((POSE, [[1, 0], [0]], (64, 48)), "K must be a 3x3"),
        ((None, K, (64, 48)), "c2w must be a 4x4"),
        ((POSE, K, 64), "size must be"),
        ((POSE, K, PIXELS.shape), "size must be"),
    ],
)
def test_an_invalid_camera_is_refused_by_name(args, cause):
    with pytest.raises(Refusal, match=cause):
        Camera(*args)


def test_exif_orientation_is_applied_if_the_camera_is_for_the_upright_photo(model, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(PIXELS).transpose(Image.Transpose.ROTATE_90).save(tmp_path / "photo.png", exif=exif)
    assert observe_only(model, Image.open(tmp_path / "photo.png"), CAMERA).equal(observe_only(model, PIXELS, CAMERA))


def roll_view(image, camera, degrees):
    """The same view from a camera with a centred principal point that is rolled by a multiple of 90 degrees."""
    rolled = Camera(remove_roll(camera.c2w, math.radians(degrees)), camera.K, camera.size)
    return image.rotate(-degrees), rolled


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_rolled_inputs_and_targets_give_the_upright_image(model, degrees):
    scene = Room(FIRST_HELD_OUT_SEED + 1).to_scene(64)
    scene.K[:, :2, 2] = 0.5
    first, second = zip(scene.photos([0, 6], None), map(scene.camera, [0, 6]), strict=True)
    images = []
    for angle in (0, degrees):
        model.reset(scale=3)
        model.observe(*first)
        model.observe(*roll_view(*second, angle))
        target = roll_view(first[0], scene.camera(4), angle * model.rotates_targets)[1]
        images.append(to_tensor(model.generate(target).rotate(angle * model.rotates_targets))[None])
    assert psnr(*images) > 45


@pytest.mark.parametrize("degrees", [0, 90])
def test_the_sweep_keeps_the_whole_of_a_portrait_among_landscapes(degrees):
    """Without rotation it is stored as a portrait. At 90 degrees it is stored as a landscape, with a rolled camera."""
    scene = Room(FIRST_HELD_OUT_SEED + 1).to_scene(64)
    first, second = scene.photos([0, 6], None)
    focal = 64 * float(scene.K[0, 0, 0])
    portrait = second.crop((14, 0, 50, 64))
    stored = portrait.rotate(-degrees, expand=True)
    stored_K = build_intrinsics(focal, focal, stored.width / 2, stored.height / 2)
    stream = nanonvs.load(size=(64, 36))
    stream.observe(first.crop((0, 14, 64, 50)), Camera(scene.c2w[0], build_intrinsics(focal, focal, 32, 18), (64, 36)))
    stream.observe(stored, Camera(remove_roll(scene.c2w[6], math.radians(degrees)), stored_K, stored.size))
    images, c2w, K = stream._list_inputs()[1].view
    assert psnr(images, to_tensor(portrait.resize(images.shape[:1:-1]))[None]) > 45
    assert_close(c2w[0], scene.c2w[6])
    assert_close(K[0], build_intrinsics(focal / 36, focal / 64, 0.5, 0.5))


@pytest.mark.parametrize("degrees", [40, -90, 135])
def test_an_upright_camera_lies_inside_the_rolled_one_or_covers_it(degrees):
    white = Image.new("L", (64, 48), 255)
    camera = Camera(POSE, build_intrinsics(60, 60, 25, 30), white.size)
    inside, covering = (build_upright_camera(camera, math.radians(degrees), white.size, cover) for cover in (0, 1))
    for source, target in ((camera, inside), (covering, camera)):
        assert rotate_image(white, source, target, Image.Resampling.NEAREST).getextrema() == (255, 255)
        wider = Camera(target.c2w, target.K * torch.tensor([0.9, 0.9, 1]), target.size)
        assert rotate_image(white, source, wider, Image.Resampling.NEAREST).getextrema() == (0, 255)


@pytest.mark.parametrize("count", [3, 4, 6, 24])
def test_level_cameras_that_look_down_at_an_object_are_not_rolled(count):
    angle = 2 * math.pi * torch.arange(count).double()[:, None] / count
    ring = look_at(angle.sin() * X - angle.cos() * Z - 1.2 * Y, 0 * Z, Y)
    assert_close(align_rolls(ring), ring, 1e-12)


def test_the_case_of_a_rolled_input_camera(reference, tmp_path):
    case = reference / "cases/rolled_input_camera"
    run_command(sample, "--scene", case, "--split", 2, "--out", tmp_path / "out")
    error = read_output_images(tmp_path / "out")[0] - np.array(Image.open(case / "images/DSC_0004.jpg"))
    score = -10 * math.log10(np.square(error / 255).mean())
    assert score > json.loads((case / "expected.json").read_text())["least_psnr"]

"""Pixels in any colour space or orientation are decoded to upright sRGB, without their tags."""

import struct
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps

from nanonvs.errors import Refusal
from nanonvs.scenes import photos
from nanonvs.scenes.photos import open_image
from nanonvs.scenes.video import read_video_frames

COLOURS = np.array([[200, 60, 50], [70, 170, 90], [60, 90, 190], [128, 128, 128]])  # sRGB
SRGB = [[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]]  # linear light to XYZ
P3 = [[0.4866, 0.2657, 0.1982], [0.2290, 0.6917, 0.0793], [0.0, 0.0451, 1.0439]]
BT2020 = [[0.6370, 0.1446, 0.1689], [0.2627, 0.6780, 0.0593], [0.0, 0.0281, 1.0610]]
BT601_LUMA = (0.299, 0.587, 0.114)
BT709_LUMA = (0.2126, 0.7152, 0.0722)


def to_linear_light(primaries):
    """COLOURS as linear light of other primaries."""
    return np.linalg.solve(primaries, SRGB @ (((COLOURS / 255 + 0.055) / 1.055) ** 2.4).T).T


def create_stripes(colours):
    return np.tile(np.repeat(colours, 16, 0), (32, 1, 1))


def assert_shows_the_colours(image, tolerance):
    assert np.abs(np.array(image)[16, 8::16] - COLOURS).max() <= tolerance


def create_display_p3():
    """COLOURS in Display P3, and a minimal ICC profile of it with a gamma of 2.2."""

    def encode_xyz(*values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(65536 * v) for v in values))

    tags = {b"rXYZ": encode_xyz(0.5151, 0.2412, -0.0011), b"gXYZ": encode_xyz(0.2920, 0.6922, 0.0419)}
    tags |= {b"bXYZ": encode_xyz(0.1571, 0.0666, 0.7841), b"wtpt": encode_xyz(0.9642, 1, 0.8249)}
    tags |= dict.fromkeys([b"rTRC", b"gTRC", b"bTRC"], b"curv" + struct.pack(">4xIH6x", 1, round(2.2 * 256)))
    start = 132 + 12 * len(tags)
    table = b"".join(name + struct.pack(">II", start + 20 * i, 20) for i, name in enumerate(tags))
    header = struct.pack(
        ">I4xI12s12x4s28x12s48xI", start + 140, 2 << 24, b"mntrRGB XYZ ", b"acsp", tags[b"wtpt"][8:], 7
    )
    pixels = (255 * create_stripes(to_linear_light(P3) ** (1 / 2.2))).round().astype(np.uint8)
    return Image.fromarray(pixels), header + table + b"".join(tags.values())


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp", "heic"])
def test_a_colour_profile_is_applied(tmp_path, suffix):
    if suffix == "heic":
        pytest.importorskip("pillow_heif").register_heif_opener()
    image, profile = create_display_p3()
    image.save(path := tmp_path / f"a.{suffix}", icc_profile=profile, **{"quality": 98} if suffix != "tiff" else {})
    assert_shows_the_colours(open_image(path, path), 4)


@pytest.mark.parametrize("white", [1, 255])
def test_a_float_tiff(tmp_path, white):
    Image.fromarray(np.array([[0, 0.2, 0.6, 1]], np.float32) * white).save(path := tmp_path / "a.tiff")
    assert np.array(open_image(path, path))[0, :, 1].tolist() == [0, 51, 153, 255]
    Image.fromarray(np.array([[0, 900]], np.float32)).save(path)
    with pytest.raises(Refusal, match=r"a\.tiff: .* which is white is unknown"):
        open_image(path, path)


def test_a_photo_keeps_none_of_its_tags(tmp_path):
    Image.new("RGB", (8, 8)).save(path := tmp_path / "a.jpg", comment=b"secret", xmp=b"secret")
    open_image(path, path).save(tmp_path / "b.jpg")
    assert b"secret" in path.read_bytes() and b"secret" not in (tmp_path / "b.jpg").read_bytes()


def test_heic_photos_count_and_name_their_extra(tmp_path, monkeypatch):
    for name in ("a.HEIC", "b.JPG", "c.heic", "c.jpg"):  # c was exported
        (tmp_path / name).touch()
    assert photos.list_images(tmp_path) == ["a.HEIC", "b.JPG", "c.jpg"]
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImportError, match=r"a\.HEIC .*\[heic\]"):
        open_image(tmp_path / "a.HEIC", "a.HEIC")


def encode_hlg(nits):
    scene = (nits / 1000) ** (1 / 1.2)
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), 0.17883277 * np.log(abs(12 * scene - 0.28466892)) + 0.55991073)


def encode_pq(nits):
    power = (nits / 10000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


@pytest.mark.parametrize(("transfer", "curve"), [(18, encode_hlg), (16, encode_pq)])
def test_hdr_video_becomes_srgb(tmp_path, transfer, curve):
    av = pytest.importorskip("av")
    r, g, b = np.moveaxis(create_stripes(curve(203 * to_linear_light(BT2020))), -1, 0)
    luma = 0.2627 * r + 0.6780 * g + 0.0593 * b
    planes = 64 + 876 * luma, 512 + 896 * (b - luma) / 1.8814, 512 + 896 * (r - luma) / 1.4746
    frame = av.VideoFrame(64, 32, "yuv444p10le")
    for plane, values in zip(frame.planes, planes, strict=True):
        plane.update(values.round().astype("<u2").tobytes())
    with av.open(str(tmp_path / "a.mkv"), "w") as file:
        stream = file.add_stream("ffv1", rate=10)
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = 64, 32, "yuv444p10le"
        for part in (codec, frame):
            part.color_trc, part.color_primaries, part.colorspace, part.color_range = transfer, 9, 9, 1
        file.mux(stream.encode(frame) + stream.encode(None))
    assert_shows_the_colours(read_video_frames(tmp_path / "a.mkv", [0], by_time=False)[0], 3)


@pytest.mark.parametrize(
    ("size", "tag", "weights"),
    [((1280, 32), 2, BT709_LUMA), ((64, 720), 2, BT709_LUMA), ((720, 576), 2, BT601_LUMA), ((1280, 32), 6, BT601_LUMA)],
)
def test_untagged_video_is_bt709_in_hd_and_bt601_in_sd(tmp_path, size, tag, weights):
    av = pytest.importorskip("av")
    rgb = np.array(Image.fromarray(create_stripes(COLOURS).astype(np.uint8)).crop((0, 0, *size))) / 255
    luma = rgb @ weights
    blue, red = ((rgb[..., i] - luma) / (2 - 2 * weights[i]) for i in (2, 0))
    planes = np.stack([16 + 219 * luma, 128 + 224 * blue, 128 + 224 * red]).round().astype(np.uint8)
    frame = av.VideoFrame.from_ndarray(planes, "yuv444p")
    with av.open(str(tmp_path / "a.mkv"), "w") as file:
        stream = file.add_stream("ffv1", rate=10, width=size[0], height=size[1], pix_fmt="yuv444p")
        stream.codec_context.colorspace = frame.colorspace = tag
        file.mux(stream.encode(frame) + stream.encode(None))
    assert_shows_the_colours(read_video_frames(tmp_path / "a.mkv", [0], by_time=False)[0].crop((0, 0, 64, 32)), 2)


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_a_videos_display_matrix_is_applied(tmp_path, degrees, is_mirrored):
    av = pytest.importorskip("av")
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(8, 16, 3), dtype=np.uint8))
    with av.open(str(tmp_path / "a.mov"), "w") as file:
        stream = file.add_stream("png", rate=10, width=16, height=8, pix_fmt="rgb24")
        stream.set_display_rotation(degrees, hflip=is_mirrored)
        file.mux(stream.encode(av.VideoFrame.from_image(image)) + stream.encode(None))
    expected = image.rotate(degrees, expand=True)
    actual = read_video_frames(tmp_path / "a.mov", [0], by_time=False)[0]
    assert np.array_equal(actual, ImageOps.mirror(expected) if is_mirrored else expected)

"""Writers of each format, from the formats' own definitions, so that the readers are tested with no download."""

import importlib.util
import io
import json
import struct
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image

import data
from nanonvs.scenes.layouts import open_scene
from nanonvs.scenes.scene import to_image
from nanonvs.synthetic.rooms import Room

W, H = 96, 54
VIEW_COUNT = 5
TIMESTAMPS = [999_000 + 200_000 * i for i in range(VIEW_COUNT)]  # of unequal length, so a string sort misorders them
URL = "https://www.youtube.com/watch?v="


@cache
def render_ground_truth(seed=0):
    """Photos, OpenCV c2w [V, 4, 4], and one pixel K."""
    room = Room(seed, VIEW_COUNT)
    K = np.array([[80.0, 0, W / 2], [0, 80, H / 2], [0, 0, 1]])
    images = room.render(room.c2w, torch.from_numpy(K / [[W], [H], [1]]).expand(VIEW_COUNT, 3, 3), (W, H))
    return [to_image((255 * image).byte()) for image in images], room.c2w.numpy(), K


def assert_reads_ground_truth(path, views=range(VIEW_COUNT)):
    scene = open_scene(path)
    images, c2w, K = render_ground_truth()
    frames = data.describe_frames(scene)
    assert [tuple(frame["size_wh"]) for frame in frames] == [(W, H)] * len(views)
    np.testing.assert_allclose([frame["c2w"] for frame in frames], c2w[list(views)], atol=1e-6)
    np.testing.assert_allclose([frame["K"] for frame in frames], [K] * len(views), atol=1e-4)
    for read, view in zip(scene.photos(scene.present[::-1], None), views[::-1], strict=True):
        errors = [np.abs(np.array(read, float) - np.array(other)).mean() for other in images]
        assert np.argmin(errors) == view and min(errors) < 5  # JPEG and video lose a little
    return scene


def save_images(photos, paths):
    for photo, path in zip(photos, paths, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        photo.save(path, quality=97)


def get_clip_name(seed):
    return f"{seed + 10:016x}"


def build_re10k_rows(seed):
    _, c2w, K = render_ground_truth(seed)
    return [[K[0, 0] / W, K[1, 1] / H, 0.5, 0.5, 0, 0, *np.linalg.inv(pose)[:3].flatten()] for pose in c2w]


def write_re10k_cameras(directory, seed):
    directory.mkdir(parents=True, exist_ok=True)
    lines = [
        " ".join([str(t), *(f"{x:.9f}" for x in row)])
        for t, row in zip(TIMESTAMPS, build_re10k_rows(seed), strict=True)
    ]
    (directory / f"{get_clip_name(seed)}.txt").write_text("\n".join([f"{URL}video{seed}", *lines]) + "\n")
    return directory / f"{get_clip_name(seed)}.txt"


def write_re10k(root, seed=0):
    save_images(render_ground_truth(seed)[0], [root / get_clip_name(seed) / f"{t}.jpg" for t in TIMESTAMPS])
    return write_re10k_cameras(root, seed)


def write_re10k_separate_frames(root, seed=0, split="train"):
    save_images(
        render_ground_truth(seed)[0],
        [root / "frames" / split / get_clip_name(seed) / "images" / f"{t}.png" for t in TIMESTAMPS],
    )
    return write_re10k_cameras(root / "RealEstate10K" / split, seed)


def write_video(path, frames):
    av = pytest.importorskip("av")
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as file:
        stream = file.add_stream("mpeg4", rate=10)
        codec = stream.codec_context
        codec.width, codec.height, codec.bit_rate, codec.gop_size = W, H, 4_000_000, 4
        for frame in [*map(av.VideoFrame.from_image, frames), None]:
            file.mux(stream.encode(frame))


def write_re10k_cut_video(root, seed=0):
    write_video(root / f"video{seed}" / f"{get_clip_name(seed)}.mp4", render_ground_truth(seed)[0])
    return write_re10k_cameras(root, seed)


def write_re10k_whole_video(root, seed=0):
    by_index = dict(zip((round(t / 100_000) for t in TIMESTAMPS), render_ground_truth(seed)[0], strict=True))
    write_video(root / "videos" / f"video{seed}.mp4", [by_index.get(i, Image.new("RGB", (W, H))) for i in range(22)])
    return write_re10k_cameras(root, seed)


def write_chunk(root, seed=0):
    def encode_jpeg(photo):
        photo.save(file := io.BytesIO(), "jpeg", quality=97)
        return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)

    clip = {"key": get_clip_name(seed), "url": f"{URL}video{seed}", "timestamps": torch.tensor(TIMESTAMPS)}
    clip |= {
        "cameras": torch.tensor(build_re10k_rows(seed)).float(),
        "images": [encode_jpeg(p) for p in render_ground_truth(seed)[0]],
    }
    (root / "train").mkdir(parents=True, exist_ok=True)
    torch.save([clip], root / "train" / f"{seed:06d}.torch")
    return root / "train" / f"{seed:06d}.torch"


def write_lvsm(root, seed=0):
    photos, c2w, K = render_ground_truth(seed)
    key = get_clip_name(seed)
    save_images(photos, [root / "test/images" / key / f"{i:05d}.png" for i in range(VIEW_COUNT)])
    frames = [
        {"image_path": f"/moved/{key}/{i:05d}.png", "fxfycxcy": K[[0, 1, 0, 1], [0, 1, 2, 2]].tolist(), "w2c": w2c}
        for i, w2c in enumerate(np.linalg.inv(c2w).tolist())
    ]
    (root / "test/metadata").mkdir(exist_ok=True)
    (root / f"test/metadata/{key}.json").write_text(json.dumps({"scene_name": key, "frames": frames}))
    return root / f"test/metadata/{key}.json"


def write_dl3dv(root, seed=0):
    """Declared at four times the stored size, and listed backwards."""
    photos, c2w, K = render_ground_truth(seed)
    directory = root / "1K" / f"hash{seed}"
    save_images(photos, [directory / f"nerfstudio/images_4/frame_{i:05d}.png" for i in range(VIEW_COUNT)])
    opengl = (c2w @ np.diag([1, -1, -1, 1])).tolist()
    frames = [{"file_path": f"images/frame_{i:05d}.png", "transform_matrix": m} for i, m in enumerate(opengl)]
    intrinsics = {"w": 4.0 * W, "h": 4 * H, "fl_x": 4 * K[0, 0], "fl_y": 4 * K[1, 1], "cx": 2 * W, "cy": 2 * H}
    (directory / "nerfstudio/transforms.json").write_text(json.dumps(intrinsics | {"frames": frames[::-1]}))
    return directory


def write_blender(root, seed=0):
    photos, c2w, K = render_ground_truth(seed)
    save_images([photo.convert("RGBA") for photo in photos], [root / f"train/r_{i}.png" for i in range(VIEW_COUNT)])
    opengl = (c2w @ np.diag([1, -1, -1, 1])).tolist()
    frames = [{"file_path": f"./train/r_{i}", "transform_matrix": m} for i, m in enumerate(opengl)]
    angle = 2 * np.arctan(W / 2 / K[0, 0])
    (root / "transforms_train.json").write_text(json.dumps({"camera_angle_x": angle, "frames": frames}))
    return root


def write_llff(root, seed=0):
    photos, c2w, K = render_ground_truth(seed)
    save_images(photos, [root / f"images_8/IMG_{i}.JPG" for i in range(VIEW_COUNT)])
    intrinsics = 8 * np.array([H, W, K[0, 0]])
    rows = [[*np.stack([m[:3, 1], m[:3, 0], -m[:3, 2], m[:3, 3], intrinsics], 1).flatten(), 2, 6] for m in c2w]
    np.save(root / "poses_bounds.npy", np.array(rows))
    return root


def matrix_to_quaternion(R):
    """w x y z, for a rotation of less than 180 degrees."""
    w = np.sqrt(1 + np.trace(R)) / 2
    return [w, *(np.array([R[2, 1] - R[1, 2], R[0, 2] - R[2, 0], R[1, 0] - R[0, 1]]) / (4 * w))]


def write_colmap_model(directory, names, seed=0, binary=False, camera=None):
    """Of the first views, declared at twice the stored size. `camera` is a model's number, name and parameters."""
    _, c2w, K = render_ground_truth(seed)
    size = 2 * W, 2 * H
    number, model, parameters = camera or (2, "SIMPLE_RADIAL", [2 * K[0, 0], W, H, 0.001])
    poses = [[*matrix_to_quaternion(w2c[:3, :3]), *w2c[:3, 3]] for w2c in np.linalg.inv(c2w)]
    images = [(40 - 3 * i, *poses[i], 3, name) for i, name in enumerate(names)]
    point = (c2w[0] @ [0, 0, 4, 1])[:3]
    directory.mkdir(parents=True)
    if binary:
        camera = struct.pack(f"<QIiQQ{len(parameters)}d", 1, 3, number, *size, *parameters)
        keypoints = struct.pack("<Q2dq", 1, 5.5, 6.5, 7)
        records = [struct.pack("<I7dI", *image[:-1]) + image[-1].encode() + b"\0" + keypoints for image in images]
        (directory / "cameras.bin").write_bytes(camera)
        (directory / "images.bin").write_bytes(struct.pack("<Q", len(images)) + b"".join(records))
        (directory / "points3D.bin").write_bytes(struct.pack("<QQ3d3BdQII", 1, 7, *point, 9, 9, 9, 0.5, 1, 40, 0))
        return
    (directory / "cameras.txt").write_text("# cameras\n" + " ".join(map(str, [3, model, *size, *parameters])) + "\n")
    lines = [" ".join(map(str, image)) + ("\n\n" if i else "\n5.5 6.5 7\n") for i, image in enumerate(images)]
    (directory / "images.txt").write_text("".join(lines))
    (directory / "points3D.txt").write_text(" ".join(map(str, [7, *point, 9, 9, 9, 0.5, 40, 0])) + "\n")


def write_colmap(root, seed=0, model="sparse/0", name="{}.png", **options):
    names = [name.format(i) for i in range(VIEW_COUNT)]
    save_images(render_ground_truth(seed)[0], [root / "images" / name for name in names])
    write_colmap_model(root / model, names, seed, **options)
    return root


def write_colmap_binary(root, seed=0):
    return write_colmap(root, seed, binary=True)


def write_nerfstudio(root, seed=0, name="images/{}.png", numbers=range(VIEW_COUNT)):
    photos, c2w, K = render_ground_truth(seed)
    names = [name.format(i) for i in numbers]
    save_images(photos, [root / name for name in names])
    opengl = (c2w @ np.diag([1, -1, -1, 1])).tolist()
    frames = [{"file_path": name, "transform_matrix": m} for name, m in zip(names, opengl, strict=True)]
    intrinsics = {"w": W, "h": H, "fl_x": K[0, 0], "fl_y": K[1, 1], "cx": W / 2, "cy": H / 2}
    (root / "transforms.json").write_text(json.dumps(intrinsics | {"frames": frames}))
    return root / "transforms.json"


def write_seven_scenes(root, seed=0):
    photos, c2w, K = render_ground_truth(seed)
    save_images(photos, [root / f"seq-01/frame-{i:06d}.color.png" for i in range(VIEW_COUNT)])
    np.savetxt(root / "camera-intrinsics.txt", K)
    for i, pose in enumerate(c2w):
        np.savetxt(root / f"seq-01/frame-{i:06d}.pose.txt", pose, delimiter="\t")
        Image.fromarray(np.array([[1500, 0, 65535]], np.uint16)).save(root / f"seq-01/frame-{i:06d}.depth.png")
    return root


def write_polycam(root, seed=0, prefix=""):
    photos, c2w, K = render_ground_truth(seed)
    save_images(photos, [root / f"keyframes/{prefix}images/{t}.jpg" for t in TIMESTAMPS])
    save_images([Image.new("I;16", (4, 3), 1500)] * VIEW_COUNT, [root / f"keyframes/depth/{t}.png" for t in TIMESTAMPS])
    (root / f"keyframes/{prefix}cameras").mkdir()
    for t, opengl in zip(TIMESTAMPS, c2w @ np.diag([1, -1, -1, 1]), strict=True):
        fields = {f"t_{i}{j}": opengl[i, j] for i in range(3) for j in range(4)}
        fields |= {"fx": K[0, 0], "fy": K[1, 1], "cx": W / 2, "cy": H / 2, "width": W, "height": H}
        (root / f"keyframes/{prefix}cameras/{t}.json").write_text(json.dumps(fields))
    return root


WRITERS = [
    write_re10k,
    write_re10k_separate_frames,
    write_re10k_cut_video,
    write_re10k_whole_video,
    write_chunk,
    write_lvsm,
    write_dl3dv,
    write_blender,
    write_llff,
    write_colmap,
    write_colmap_binary,
    write_seven_scenes,
    write_polycam,
]


def require_pycolmap():
    """Without importing it: beside torch, that aborts on macOS."""
    if not importlib.util.find_spec("pycolmap"):
        pytest.skip("pycolmap is not installed")


def run_pycolmap(code, request):
    """Run `code` in a process of its own, with JSON in and out."""
    require_pycolmap()
    return json.loads(subprocess.check_output([sys.executable, "-c", code], input=json.dumps(request), text=True))

"""COLMAP's structure from motion, as a separate program: `python -P reconstruct.py WORKSPACE [large] [video]`.

pycolmap and torch each bring an OpenMP runtime, and on macOS a process that loads both aborts. So this file
imports nothing of the project's, and the project does not import it.

It reads WORKSPACE/copies/<camera>/*.jpg and writes WORKSPACE/result.json. COLMAP's log, on stderr, shows the progress.
"""

import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

MAX_EXHAUSTIVE_IMAGES = 60  # up to this many photos, every pair can be compared
MIN_REGISTERED_FRACTION = 0.9  # of the photos, to accept the quick attempt
MATCHING_BLOCK_SIZE = 5  # images. COLMAP logs its progress by blocks


def run_sfm(workspace: Path, image_count: int, upsample: bool, exhaustive: bool) -> dict[str, Any]:
    """The photos that match any other, and the largest model: each photo's c2w and focal length, and point depths."""
    import pycolmap

    copies = workspace / "copies"
    database = workspace / f"features-{upsample}-{exhaustive}.db"
    pycolmap.logging.logtostderr = True  # and not to files
    sift = {"max_num_features": 2048, "first_octave": -1 if upsample else 0}
    pycolmap.extract_features(
        database,
        copies,
        camera_mode=pycolmap.CameraMode.PER_FOLDER,
        reader_options=pycolmap.ImageReaderOptions(camera_model="SIMPLE_PINHOLE"),
        extraction_options=pycolmap.FeatureExtractionOptions(sift=sift),
    )
    if exhaustive:
        pairing = pycolmap.ExhaustivePairingOptions(block_size=MATCHING_BLOCK_SIZE)
        pycolmap.match_exhaustive(database, pairing_options=pairing)
    else:
        pycolmap.match_sequential(database)
    options = {"min_model_size": 2, "random_seed": 0, "triangulation": {"ignore_two_view_tracks": image_count > 5}}
    models = pycolmap.incremental_mapping(database, copies, workspace, pycolmap.IncrementalPipelineOptions(options))
    with closing(sqlite3.connect(database)) as db:  # a pair's id is its two images' ids, in base 2³¹ - 1
        pairs = "SELECT pair_id FROM two_view_geometries WHERE rows > 0"
        ids = {i for (pair,) in db.execute(pairs) for i in divmod(pair, 2**31 - 1)}
        matched = [name for i, name in db.execute("SELECT image_id, name FROM images") if i in ids]
    model = max(models.values(), key=lambda model: model.num_reg_images(), default=pycolmap.Reconstruction())
    w2c = {i: model.images[i].cam_from_world() for i in model.reg_image_ids()}
    return {
        "matched": matched,
        "c2w": {model.images[i].name: pose.inverse().matrix().tolist() for i, pose in w2c.items()},
        "focals": {model.images[i].name: model.cameras[model.images[i].camera_id].focal_length for i in w2c},
        "depths": [(w2c[point.track.elements[0].image_id] * point.xyz)[2] for point in model.points3D.values()],
    }


def reconstruct_scene(workspace: Path, is_large: bool, is_video: bool) -> None:
    """First without upsampling large photos for SIFT, or comparing a video's distant frames: both are slow."""
    image_count = len(list(workspace.glob("copies/*/*.jpg")))
    quick = not is_large, image_count <= MAX_EXHAUSTIVE_IMAGES and not is_video
    thorough = True, image_count <= MAX_EXHAUSTIVE_IMAGES
    best = run_sfm(workspace, image_count, *quick)
    if len(best["c2w"]) < MIN_REGISTERED_FRACTION * image_count and quick != thorough:
        best = max(run_sfm(workspace, image_count, *thorough), best, key=lambda result: len(result["c2w"]))
    (workspace / "result.json").write_text(json.dumps(best))


if __name__ == "__main__":
    reconstruct_scene(Path(sys.argv[1]), "large" in sys.argv[2:], "video" in sys.argv[2:])

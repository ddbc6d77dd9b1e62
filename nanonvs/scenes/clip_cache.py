"""Values that are slow to compute from a clip, cached on disk."""

from pathlib import Path

from nanonvs.files import compute_digest, get_cache_directory, load_cached, save_cached
from nanonvs.scenes.scale import SWEEP_SIDE, estimate_depth_from_motion, estimate_scene_depth
from nanonvs.scenes.scene import Scene


def get_cache_path(kind: str, scene: Scene) -> Path:
    """Named after the clip's cameras and images, so a clip that changes is computed again."""
    key = compute_digest(scene.files, scene.c2w, scene.K, scene.get_fingerprint())
    return get_cache_directory() / kind / key[:2] / f"{key}.pt"


def get_clip_depth(scene: Scene) -> float:
    """The scale rule of scale.py, on a few frames spread over the clip. It runs once per clip."""
    path = get_cache_path("depths", scene)
    if (depth := load_cached(path)) is None:
        frames = scene.present[:: -(-len(scene.present) // 6)]
        frames, views = scene.load_readable_views(frames, (2 * SWEEP_SIDE, 2 * SWEEP_SIDE))
        found = estimate_scene_depth(views, [scene.depth(frame) for frame in frames], scene.depth_hint)
        depth = found.depth if found else estimate_depth_from_motion(scene.c2w, scene.c2w[frames[0]]) or 1.0
        save_cached(path, depth)
    return depth

"""Camera encodings, on attention scores. A test that takes `attention` runs on each in architectures.ATTENTIONS."""

import pytest
import torch
from helpers import assert_close, assert_differs, perturb_pose, sample_intrinsics, sample_poses, sample_world_transform

import cape
from attention import EscherNetAttention, FrameAttention, Window, build_clip_window
from camera import (
    axis_angle_to_matrix,
    build_pose,
    compute_rays,
    compute_relative_pose,
    get_pixel_centres,
    invert_pose,
    transform_points,
)
from nanonvs.architectures import get_attention_class
from nanonvs.errors import Refusal
from nanonvs.models.urope import project_key_positions

GRID = (3, 5)


def compute_cape_scores(q, k, c2w_q, c2w_k):
    return cape.encode_query(q, c2w_q) @ cape.encode_key(k, c2w_k).mT


def encode_tokens(attention, q, k, c2w, K):
    """Tokens [L, 16] as a layer encodes them for view 0: its queries, then k as its own keys and as view 1's."""
    mask = torch.tensor([[False, True], [False, False]])
    window = Window(*(t[None, :1] for t in build_clip_window(c2w, K, mask, 1)))
    layer = attention(16, 1)
    kv = k.float().expand(1, 1, 2, 1, -1, -1)
    q, own_kv = layer.encode_own(q.float()[None, None, None], kv, window, GRID)
    return q[0, 0, 0], own_kv[0, 0, :, 0], layer.encode_context(kv[:, :, None], window, GRID)[0, 0, 0, :, 0]


def compute_scores(attention, q, k, c2w, K):
    q, _, (k, _) = encode_tokens(attention, q, k, c2w, K)
    return q @ k.T


def test_cape_is_equation_2():
    q, k = torch.randn(2, 7, 12).double()
    P_q, P_k = sample_poses(2, turn=2, spread=3)
    phi_q, phi_k = (torch.kron(torch.eye(3), psi.contiguous()) for psi in (P_q.inverse().T, P_k))
    assert_close(compute_cape_scores(q, k, P_q, P_k), (phi_q @ q.T).T @ (phi_k @ k.T), 1e-10)


def test_the_layer_gives_capes_scores_though_it_encodes_no_query():
    q, k = torch.randn(2, 15, 16).double()
    c2w = sample_poses(2, turn=2, spread=3)
    assert_close(compute_scores(FrameAttention, q, k, c2w, sample_intrinsics(2)), compute_cape_scores(q, k, *c2w))
    eschernet = cape.encode_eschernet_query(q, c2w[0]) @ cape.encode_eschernet_key(k, c2w[1]).T
    assert_close(compute_scores(EscherNetAttention, q, k, c2w, sample_intrinsics(2)), eschernet)


def test_cape_is_invariant_under_global_transforms():
    q, k = torch.randn(2, 15, 16).double()
    c2w = sample_poses(2)
    world = sample_world_transform(5)
    expected = compute_cape_scores(q, k, *c2w)
    assert_close(compute_cape_scores(q, k, *world @ c2w), expected, 1e-9)
    for perturbed in perturb_pose(c2w, 1):
        assert_differs(compute_cape_scores(q, k, *perturbed), expected, by=0.1)
    # World-to-camera poses, a common mistake, are not invariant.
    w2c_scores = compute_cape_scores(q, k, *invert_pose(c2w))
    assert_differs(compute_cape_scores(q, k, *invert_pose(world @ c2w)), w2c_scores, by=1)


def test_scores_ignore_the_world_frame_and_follow_the_relative_pose(attention):
    q, k = torch.randn(2, 15, 16)
    c2w, K = sample_poses(2), sample_intrinsics(2)
    expected = compute_scores(attention, q, k, c2w, K)
    assert_close(compute_scores(attention, q, k, sample_world_transform(1000) @ c2w, K), expected)
    for perturbed in perturb_pose(c2w, 1):
        assert_differs(compute_scores(attention, q, k, perturbed, K), expected, by=0.1)


def test_a_view_from_the_same_camera_is_encoded_as_the_views_own_tokens(attention):
    c2w, K = sample_poses().expand(2, 4, 4), sample_intrinsics().expand(2, 3, 3)
    _, own_kv, context_kv = encode_tokens(attention, *torch.randn(2, 15, 16), c2w, K)
    assert_close(context_kv, own_kv)


def test_an_unknown_encoding_is_refused():
    with pytest.raises(Refusal, match="one of cape, urope.*, not 'plucker'"):
        get_attention_class("plucker")


@pytest.mark.golden
def test_cape_matches_the_golden_vectors(golden):
    g = golden("cape")
    q, k = (g[x].unflatten(1, (g[f"c2w_{x}"].shape[1], -1)) for x in "qk")
    for world in (g["world_change"][:, None], torch.eye(4)):
        encoded_q = cape.encode_query(q, world @ g["c2w_q"]).flatten(1, 2)
        encoded_k = cape.encode_key(k, world @ g["c2w_k"]).flatten(1, 2)
        assert_close(encoded_q @ encoded_k.mT, g["eq2_scores"])
    assert_close(encoded_q, g["eq2_q"])
    assert_close(encoded_k, g["eq2_k"])
    assert_close(cape.encode_eschernet_query(q, g["c2w_q"]).flatten(1, 2), g["eschernet_q"])
    assert_close(cape.encode_eschernet_key(k, g["c2w_k"]).flatten(1, 2), g["eschernet_k"])


def test_figure_3_scores_are_periodic_in_rotation(attention):
    q, k = torch.randn(2, 15, 16)
    start, K = sample_poses(2), sample_intrinsics(2)
    axis = torch.tensor([3, 4, 0]).double() / 5

    def compute_rotated_scores(turns):
        rotated = start[1] @ build_pose(axis_angle_to_matrix(2 * torch.pi * turns * axis), 0 * axis)
        return compute_scores(attention, q, k, torch.stack([start[0], rotated]), K)

    assert_close(compute_rotated_scores(1.03), compute_rotated_scores(0.03))
    assert_differs(compute_rotated_scores(0.53), compute_rotated_scores(0.03), by=1)
    if attention.encoding == "cape":  # and a pure sinusoid
        assert_close(
            compute_rotated_scores(0.1) + compute_rotated_scores(0.6),
            compute_rotated_scores(0.3) + compute_rotated_scores(0.8),
        )


def test_figure_3_translation_acts_linearly():
    """On CaPE's scores. In URoPE, a sideways move acts linearly on the key's position, not on the score."""
    q, k = torch.randn(2, 15, 16).double()
    origin, K = sample_poses(), sample_intrinsics()
    translations = [build_pose(torch.eye(3).double(), torch.tensor([0.06, 0.03, 0]).double() * n) for n in (0, 1, 4)]
    cape_scores = [compute_cape_scores(q, k, origin, origin @ translation) for translation in translations]
    urope_positions = [
        project_key_positions(K, K, translation, torch.tensor([1.0, 2.0]).double(), GRID)
        for translation in translations
    ]
    for zero, one, four in (cape_scores, urope_positions):
        assert_close(four - zero, 4 * (one - zero), 1e-9)
        assert_differs(one, zero)


def test_urope_puts_a_point_at_a_heads_depth_where_the_query_sees_it():
    c2w, K = sample_poses(4, turn=0.05, spread=0.05), sample_intrinsics(4)
    depth = torch.tensor([0.7, 2.0]).double()
    pose = compute_relative_pose(c2w[0], c2w)
    positions = project_key_positions(K[0], K, pose, depth, GRID)  # [view, head, token, 2]
    for view in range(4):
        for head in range(2):
            world = transform_points(c2w[view], depth[head] * compute_rays(K[view], *GRID))
            pixel = transform_points(c2w[0].inverse(), world) @ K[0].T
            assert_close(positions[view, head], pixel[:, :2] / pixel[:, 2:], 1e-9)
    assert_close(positions[0, 1], get_pixel_centres(*GRID, K), 1e-9)

"""MetaView: the official code's vectors, and the method's properties."""

import math
from dataclasses import fields, replace

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    assert_close,
    assert_differs,
    perturb_pose,
    randomize_weights,
    sample_intrinsics,
    sample_poses,
    sample_world_transform,
)

import diffusion
import rope3d
from camera import compute_relative_pose, invert_pose
from mmdit import Block, Condition, MMDiT, MMDiTConfig, is_adapter_parameter, replace_adapter
from nanonvs.architectures import create_network
from nanonvs.evaluation.pairs import PairEvaluator, draw_pairs
from nanonvs.models.conditioning import compute_overlap, extract_source_geometry
from nanonvs.models.depth import DEPTH_CONFIGS, DepthNet
from nanonvs.models.scratch_mmdit import ScratchMMDiTConfig
from nanonvs.synthetic.rooms import Room

TINY = ScratchMMDiTConfig(width=64, heads=2, blocks=2, geometry_width=96)
TINY_PAPER = MMDiTConfig(**{field.name: getattr(TINY, field.name) for field in fields(MMDiTConfig)})


@pytest.mark.golden
@pytest.mark.parametrize("name", ["release", "small", "noz"])
def test_xyz_rope_matches_the_golden_vectors(golden, name):
    g = golden(f"prope_{name}")
    depth = g.get("depth", torch.zeros(*g["Ks"].shape[:2], *g["grid_hw"].tolist()))
    encoding = rope3d.build_xyz_encoding(g["viewmats"], g["Ks"], depth, g["split"].tolist())
    encoded = (
        rope3d.encode_xyz_query(g["q"], encoding),
        rope3d.encode_xyz_key(g["k"], encoding),
        rope3d.encode_xyz_key(g["v"], encoding),
    )
    for actual, expected in zip(encoded, ("q_enc", "k_enc", "v_enc"), strict=True):
        assert_close(actual, g[expected], 2e-5)
    assert_close(rope3d.decode_xyz_output(F.scaled_dot_product_attention(*encoded), encoding), g["out"], 2e-5)


def get_golden_weights(g):
    return {name[2:]: t for name, t in g.items() if name.startswith("w/")}


def build_golden_config(g, width, **overrides):
    axes, split = tuple(g["rope_axes"].tolist()), tuple(g["split"].tolist())
    return MMDiTConfig(width=width, heads=int(g["heads"]), rope_axes=axes, split=split, **overrides)


@pytest.mark.golden
def test_the_block_matches_the_golden_vectors(golden):
    g = golden("metaview_block")
    config, (h, w) = build_golden_config(g, g["image"].shape[-1], blocks=0), g["grid_hw"].tolist()
    block = Block(config)
    block.load_state_dict(get_golden_weights(g))
    condition = Condition(torch.zeros(1, 1, 2 * h, 2 * w), g["text"], None, g["viewmats"], g["Ks"], g["depth"])
    angle, encoding = MMDiT(config).compute_position_encodings(condition)
    assert_close(torch.stack([angle.cos(), angle.sin()], -1), torch.cat([g["rope_text"], g["rope_image"]]), 5e-5)
    outputs = block(g["image"], g["text"], g["geometry"], g["temb"], angle, encoding)[:3]
    for actual, expected in zip(outputs, ("out_image", "out_text", "out_geometry"), strict=True):
        assert_close(actual, g[expected], 5e-5)


@pytest.mark.golden
@torch.no_grad()
def test_the_model_and_its_sampler_match_the_golden_vectors(golden):
    g = golden("metaview_model")
    state = get_golden_weights(g)
    blocks = len({name.split(".")[1] for name in state if name.startswith("transformer_blocks")})
    sizes = {"text_width": g["text"].shape[-1], "geometry_width": g["geometry"].shape[-1], "blocks": blocks}
    mmdit = MMDiT(build_golden_config(g, len(state["img_in.bias"]), channels=g["latents"].shape[1], **sizes))
    mmdit.load_state_dict(state)
    condition = Condition(g["source_latents"], g["text"], g["geometry"], g["viewmats"], g["Ks"], g["depth"])
    assert_close(mmdit.predict_velocity(g["latents"], g["timestep"] / 1000, condition), g["out"], 2e-4)
    assert_close(
        replace_adapter(mmdit, mmdit.config).predict_velocity(g["latents"], g["timestep"] / 1000, condition),
        g["out_backbone"],
        2e-4,
    )

    positive, negative = (
        lambda z, sigma, text=text: mmdit.predict_velocity(z, sigma, condition._replace(text=text))
        for text in (g["text"], g["text_negative"])
    )
    sigmas = F.pad(g["sample_sigmas"][g["sample_sigmas"] > 0].float(), (0, 1))
    assert_close(
        diffusion.sample_euler(positive, g["latents"], sigmas, negative, float(g["sample_guidance"])),
        g["sample_out"],
        1e-3,
    )


@pytest.mark.golden
def test_the_flow_schedule_matches_the_golden_vectors(golden):
    g = golden("flow_schedule")
    sampling = [name for name in g if name.startswith("sigmas_")]
    assert sampling
    for name in sampling:
        _, steps, _, tokens, _ = name.split("_")
        assert_close(diffusion.get_sampling_sigmas(int(steps), int(tokens))[:-1], g[name], 1e-5)
    sigma, weight = diffusion.get_training_sigmas(MMDiTConfig().shift)
    assert_close(sigma, g["train_sigmas"], 1e-5)
    assert_close(weight, g["train_weights"], 1e-5)


def test_the_flow_schedule_is_shifted_towards_noise():
    shifted = torch.tensor([3 * u / (1 + 2 * u) for u in (1, 0.75, 0.5, 0.25)])  # e^μ = 3
    sigma = diffusion.get_sigmas(4, math.log(3))
    assert_close(sigma[[0, -1]], torch.tensor([1, 0.02]))
    assert_close((1 - sigma) / (1 - sigma[-1]), (1 - shifted) / (1 - shifted[-1]))
    assert diffusion.get_sampling_sigmas(4, 4096)[1] > diffusion.get_sampling_sigmas(4, 64)[1]


def create_paper_model():
    with torch.device("meta"):
        return MMDiT(MMDiTConfig()).state_dict()


@pytest.mark.golden
def test_the_paper_preset_has_the_released_names_and_shapes(golden):
    g = golden("metaview_keys")
    rows = zip(g["names"], g["shapes"].tolist(), g["trained"].tolist(), strict=True)
    expected = {name: ([n for n in shape if n], trained) for name, shape, trained in rows}
    assert {name: (list(t.shape), is_adapter_parameter(name)) for name, t in create_paper_model().items()} == expected


def test_the_paper_preset_has_the_released_parameter_counts():
    state = create_paper_model()
    counts = [sum(t.numel() for name, t in state.items() if is_adapter_parameter(name) == a) for a in (True, False)]
    assert counts == [3_983_815_680, 20_430_401_088]


def test_xyz_rope_equals_attention_with_explicit_matrices():
    h, w, split = 2, 3, (8, 2, 4, 2)
    w2c, K, depth = sample_poses(1, 2).float(), sample_intrinsics(1, 2).float(), 1 + 4 * torch.rand(1, 2, h, w)

    def build_rotations(position, n):
        angles = [position * torch.tensor(10000 ** (-i / n)) for i in range(0, n, 2)]
        return [torch.tensor([[a.cos(), -a.sin()], [a.sin(), a.cos()]]) for a in angles]

    def to_world(view, row, column):
        P = torch.block_diag(K[0, view], torch.eye(1)) @ w2c[0, view]
        rotary = [
            *build_rotations(row, 2),
            *build_rotations(column, 4),
            *build_rotations(depth[0, view, row, column], 2),
        ]
        return torch.block_diag(P.inverse(), P.inverse(), *rotary)

    D = [to_world(view, row, column) for view in range(2) for row in range(h) for column in range(w)]
    relative = torch.stack([torch.stack([a.inverse() @ b for b in D]) for a in D])
    q, k, v = torch.randn(3, 12, 16)
    attention = (torch.einsum("ia,ijab,jb->ij", q, relative, k) / 4).softmax(1)
    encoding = rope3d.build_xyz_encoding(w2c, K, depth, split)
    q, k, v2 = (t[None, None] for t in (q, k, v))
    actual = F.scaled_dot_product_attention(
        rope3d.encode_xyz_query(q, encoding), rope3d.encode_xyz_key(k, encoding), rope3d.encode_xyz_key(v2, encoding)
    )
    assert_close(
        rope3d.decode_xyz_output(actual, encoding)[0, 0], torch.einsum("ij,ijab,jb->ia", attention, relative, v)
    )


@pytest.fixture
def condition():
    depth = torch.stack([torch.zeros(1, 32, 48), 1 + 4 * torch.rand(1, 32, 48)], 1)
    cameras = sample_poses(1, 2).float(), sample_intrinsics(1, 2).float()
    return Condition(torch.randn(1, 16, 4, 6), torch.randn(1, 3, 8), torch.randn(1, 2, 3, 96), *cameras, depth)


def create_model(**changes):
    """A tiny model, as a function of its condition. ScratchMMDiT's initial attention is only local."""
    mmdit, z = randomize_weights(MMDiT(replace(TINY_PAPER, **changes))), torch.randn(1, 16, 4, 6)
    return lambda condition: mmdit.predict_velocity(z, torch.tensor([0.7]), condition)


def test_metaview_ignores_the_world_frame_and_follows_the_relative_pose(condition):
    predict, world = create_model(), sample_world_transform(3).float()
    assert_close(predict(condition._replace(w2c=condition.w2c @ invert_pose(world))), predict(condition))
    for other in perturb_pose(invert_pose(condition.w2c[0]), 0):
        assert_differs(predict(condition._replace(w2c=invert_pose(other)[None])), predict(condition), by=1e-3)


def perturb_condition(condition):
    zoomed = condition.K * torch.tensor([1.5, 1.5, 1])
    return {
        "depth": 2 * condition.depth,
        "K": zoomed,
        "geometry": condition.geometry.flip(2),
        "w2c": condition.w2c.flip(1),
    }


@pytest.mark.parametrize(
    ("config", "ignored"),
    [
        ({}, []),
        ({"geometry_width": 0}, ["geometry"]),
        ({"split": (16, 8, 8)}, ["depth"]),
        ({"adapter": False}, ["depth", "K", "geometry", "w2c"]),
    ],
)
def test_each_input_changes_the_output_unless_it_is_switched_off(condition, config, ignored):
    predict = create_model(**config)
    for name, value in perturb_condition(condition).items():
        change = (predict(condition._replace(**{name: value})) - predict(condition)).abs().max()
        assert change == 0 if name in ignored else change > 1e-3, name


def test_the_block_adds_its_adapter_inside_the_gate_and_shares_the_image_mlp_with_geometry(condition):
    config = TINY_PAPER
    block, (angle, cameras) = randomize_weights(Block(config)), MMDiT(config).compute_position_encodings(condition)
    (X, C, G), e = torch.randn(1, 21, 64).split([12, 3, 6], 1), torch.randn(1, 64)
    actual = block(X, C, G, e, angle, cameras)

    def normalize(x, shift=0, scale=0):
        return F.layer_norm(x, (64,), eps=1e-6) * (1 + scale) + shift

    m, n = block.img_mod(e).chunk(6, -1), block.txt_mod(e).chunk(6, -1)  # shift, scale and gate, twice
    A_X, A_C = block.attn(normalize(X, *m[:2]), normalize(C, *n[:2]), angle)
    U_X, U_G = block.prope_attn(normalize(X, *m[:2]), normalize(G), cameras)[0].split([12, 6], 1)
    X, C, G = X + m[2] * (A_X + U_X), C + n[2] * A_C, G + U_G
    assert_close(actual[0], X + m[5] * block.img_mlp(normalize(X, *m[3:5])))
    assert_close(actual[1], C + n[5] * block.txt_mlp(normalize(C, *n[3:5])))
    assert_close(actual[2], G + block.img_mlp(normalize(G)))


def test_the_untrained_adapter_leaves_the_backbone_exact(condition):
    backbone = create_network(replace(TINY, adapter=False))
    args = torch.randn(1, 16, 4, 6), torch.rand(1), condition
    assert replace_adapter(backbone, TINY).predict_velocity(*args).equal(backbone.predict_velocity(*args))


@pytest.mark.parametrize("steps", [1, 5])
def test_euler_recovers_the_data_under_the_velocity_that_minimises_the_loss(steps):
    x, noise = torch.randn(2, 3, 16, 4, 6)

    def predict_exactly(z, sigma):
        return (z - x) / sigma[:, None, None, None]

    def compute_loss(error):
        sigma, weight = torch.tensor([0.1, 0.5, 1]), torch.tensor([1.0, 2, 6])
        return diffusion.compute_flow_loss(lambda *args: (predict_exactly(*args) + error, []), x, noise, sigma, weight)[
            0
        ]

    assert compute_loss(0) < 1e-10 and compute_loss(2) == pytest.approx(3 * 2**2, rel=1e-4)
    assert_close(diffusion.sample_euler(predict_exactly, noise, diffusion.get_sampling_sigmas(steps, 6)), x)


def test_euler_guides_away_from_the_empty_prompt():
    z, v, negative = torch.randn(3, 1, 16, 4, 6)
    guided = diffusion.sample_euler(
        lambda *_: v, z, diffusion.get_sampling_sigmas(3, 6), lambda *_: negative, guidance=4
    )
    assert_close(guided, z - (negative + 4 * (v - negative)))


def test_the_users_depth_is_kept_and_the_estimate_fills_its_holes():
    networks, latents = {"depth": randomize_weights(DepthNet(DEPTH_CONFIGS["tiny"]))}, torch.randn(1, 16, 4, 6)
    _, estimate = extract_source_geometry(networks, None, latents, torch.zeros(1, 32, 48))
    sparse = 3 * estimate
    sparse[0, :4], sparse[0, 5], sparse[0, 6] = 0, torch.nan, torch.inf
    assert_close(extract_source_geometry(networks, None, latents, sparse)[1], 3 * estimate, 1e-3)
    dense = 1 + torch.rand(1, 32, 48)
    assert extract_source_geometry(networks, None, latents, dense)[1].equal(dense)


def test_overlap_counts_what_is_inside_in_front_and_at_the_right_depth():
    K = torch.tensor([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]]).expand(2, 3, 3)
    wall = torch.full((20, 20), 2.0)
    pose = torch.eye(4)
    assert compute_overlap(wall, wall * 1.09, K, pose) == 1
    assert compute_overlap(wall, wall * 1.12, K, pose) == 0
    assert compute_overlap(wall, wall * 1.5, K, pose, align=True) == 1
    assert compute_overlap(wall, wall, K, torch.diag(torch.tensor([-1.0, 1, -1, 1]))) == 0
    pose[0, 3] = 0.5  # a quarter of the view to the side
    assert compute_overlap(wall, wall, K, pose) == 0.75


def test_pairs_are_far_apart_and_overlap():
    room, generator = Room(2, views=120), torch.Generator().manual_seed(0)
    evaluator = PairEvaluator(room.to_scene(64), (64, 64), {})
    pairs = draw_pairs(evaluator, 12, generator)
    assert all(20 <= abs(a - b) < 40 and evaluator.compute_overlap(a, b) >= 0.3 for a, b in pairs)
    assert_close(evaluator.compute_pose(*pairs[0]), compute_relative_pose(room.c2w[pairs[0][1]], room.c2w[pairs[0][0]]))


@pytest.mark.parametrize(
    ("depth", "step", "cause"),
    [
        (torch.nan, 0, "NaN"),
        (torch.inf, 0, "NaN"),
        (51, 0, "50 m"),
        (2, 1.6, "overlap"),
        (None, 101, "100 m"),
        (None, 99, None),
    ],
)
def test_the_papers_filters(depth, step, cause):
    """Two cameras `step` apart face a wall. With no `depth` it is 900 m away, behind one near pixel."""
    wall = torch.full((32, 32), float(depth or 900))
    wall[0, 0] = depth or 1
    c2w = torch.eye(4).double().repeat(2, 1, 1)
    c2w[1, 0, 3] = step
    K = torch.tensor([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]]).double().expand(2, 3, 3)
    evaluator = PairEvaluator(replace(Room(0, views=2).to_scene(32), c2w=c2w, K=K, depth=lambda _: wall), (32, 32), {})
    if cause:
        with pytest.raises(ValueError, match=cause):
            draw_pairs(evaluator, 1, torch.Generator())
    else:
        assert sorted(draw_pairs(evaluator, 1, torch.Generator())[0]) == [0, 1]

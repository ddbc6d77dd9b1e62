"""benchmark.py's baselines: diffusers, a Pillow loader, an unoptimized MetaView block, and classical stereo."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from PIL import Image
from torch import Tensor

from mmdit import MMDiTConfig, layer_norm
from model import UNetConfig
from nanonvs.errors import Refusal, import_optional
from rope3d import XYZEncoding
from vae import VAEConfig


def _import_diffusers() -> Any:
    (diffusers := import_optional("diffusers", "hub")).logging.set_verbosity_error()
    return diffusers


def create_unet(c: UNetConfig) -> Any:
    """Stable Diffusion 2.1's layout. It has no frame attention."""
    layout = {"cross_attention_dim": c.text[1], "attention_head_dim": c.heads, "use_linear_projection": True}
    return _import_diffusers().UNet2DConditionModel(block_out_channels=c.widths, layers_per_block=c.blocks, **layout)


def create_vae(c: VAEConfig) -> Any:
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return _import_diffusers().AutoencoderKL(block_out_channels=c.widths, layers_per_block=c.blocks, **blocks)


def create_training_step(network: Any, x: Tensor, text: Tensor, dtype: torch.dtype, wrap: Callable) -> Callable:
    """diffusers' text-to-image loop on latents x, with its fastest options: fused Adam and a foreach EMA."""
    scheduler = _import_diffusers().DDPMScheduler()
    forward = wrap(network)
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    ema = _import_diffusers().EMAModel(network.parameters(), foreach=True)

    @torch.enable_grad()
    def run_step() -> None:
        noise = torch.randn_like(x)
        t = torch.randint(1000, (len(x),), device=x.device)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            loss = F.mse_loss(forward(scheduler.add_noise(x, noise, t), t, text).sample.float(), noise)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        ema.step(network.parameters())

    return run_step


def create_qwen_image(c: MMDiTConfig) -> Any:
    return _import_diffusers().QwenImageTransformer2DModel(
        num_layers=c.blocks, num_attention_heads=c.heads, joint_attention_dim=c.text_width
    )


def run_reference_block(
    block: Any, X: Tensor, C: Tensor, G: Tensor, e: Tensor, angle: Tensor, D: XYZEncoding
) -> tuple[Tensor, ...]:
    """`mmdit.Block` on the same weights, one operation for each of its equations. It is not the authors' code."""

    def project_heads(x: Tensor, layer: Any, rms: Any = None) -> Tensor:
        x = rearrange(layer(x), "b l (h d) -> b h l d", d=2 * angle.shape[1])
        return x if rms is None else (x * (x.float().square().mean(-1, True) + 1e-6).rsqrt()).to(x.dtype) * rms.weight

    def apply_rope(x: Tensor) -> Tensor:
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * torch.polar(torch.ones_like(angle), angle)).flatten(3).to(x.dtype)

    def apply_xyz_rope(x: Tensor, matrix: Tensor, sign: int = 1) -> Tensor:
        theta = sign * D.angle.flatten(1, 2)[:, None]
        cos, sin = theta.cos().to(x.dtype), theta.sin().to(x.dtype)
        n = x.shape[3] - 2 * theta.shape[3]  # channels that the cameras transform
        groups = rearrange(x[..., :n], "b h (v l) (r j) -> b h v l r j", v=3, j=4)
        projected = torch.einsum("bvij,bhvlrj->bhvlri", matrix.to(x.dtype), groups).reshape(*x.shape[:3], n)
        a, b = x[..., n::2], x[..., n + 1 :: 2]
        return torch.cat([projected, torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(3)], -1)

    def apply_mlp(layers: Any, x: Tensor) -> Tensor:
        u = layers.net[0].proj(x)
        return layers.net[2](u * torch.sigmoid(1.702 * u))

    m, t = (modulation(e)[:, None].chunk(6, -1) for modulation in (block.img_mod, block.txt_mod))
    x = layer_norm(X) * (1 + m[1]) + m[0]
    c = layer_norm(C) * (1 + t[1]) + t[0]
    g = layer_norm(G)
    a, p = block.attn, block.prope_attn
    q = torch.cat([project_heads(c, a.add_q_proj, a.norm_added_q), project_heads(x, a.to_q, a.norm_q)], 2)
    k = torch.cat([project_heads(c, a.add_k_proj, a.norm_added_k), project_heads(x, a.to_k, a.norm_k)], 2)
    v = torch.cat([project_heads(c, a.add_v_proj), project_heads(x, a.to_v)], 2)
    A = F.scaled_dot_product_attention(apply_rope(q), apply_rope(k), v).transpose(1, 2).flatten(2)
    q = torch.cat([project_heads(x, p.to_q, p.norm_q), project_heads(g, p.to_q_3D, p.norm_added_q)], 2)
    k = torch.cat([project_heads(x, p.to_k, p.norm_k), project_heads(g, p.to_k_3D, p.norm_added_k)], 2)
    v = torch.cat([project_heads(x, p.to_v), project_heads(g, p.to_v_3D)], 2)
    q, k, v = apply_xyz_rope(q, D.P.mT), apply_xyz_rope(k, D.P_inverse), apply_xyz_rope(v, D.P_inverse)
    U = p.to_out(apply_xyz_rope(F.scaled_dot_product_attention(q, k, v), D.P, -1).transpose(1, 2).flatten(2))
    X = X + m[2] * (a.to_out(A[:, C.shape[1] :]) + U[:, : X.shape[1]])
    C = C + t[2] * a.to_add_out(A[:, : C.shape[1]])
    G = G + U[:, X.shape[1] :]
    X = X + m[5] * apply_mlp(block.img_mlp, layer_norm(X) * (1 + m[4]) + m[3])
    C = C + t[5] * apply_mlp(block.txt_mlp, layer_norm(C) * (1 + t[4]) + t[3])
    return X, C, G + apply_mlp(block.img_mlp, layer_norm(G))


class ReferenceDataset(torch.utils.data.Dataset):
    """A typical RealEstate10K loader: parse the cameras, then open, resize and crop 8 frames."""

    def __init__(self, root: Path) -> None:
        self.clips = sorted(root.glob("*.txt"))

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        clip = self.clips[index % len(self.clips)]
        rows = np.random.default_rng(index).permutation(np.loadtxt(clip, skiprows=1))[:8]
        images = [Image.open(clip.with_suffix("") / f"{int(row[0])}.jpg").convert("RGB") for row in rows]
        return rows, np.array([image.resize((455, 256)).crop((99, 0, 355, 256)) for image in images])


def time_stereo_program(program: Path, scenes: Path, split: str) -> float:
    """Run `python PROGRAM SCENES OUT --split N`, which prints its CPU time as "0.123 s a view"."""
    with tempfile.TemporaryDirectory() as output_directory:
        command = [sys.executable, str(program), str(scenes), output_directory, "--split", split]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        result = subprocess.run(command, capture_output=True, text=True, env=environment)
    if result.returncode or not (match := re.search(r"(\d*\.?\d+) s a view", result.stdout)):
        cause = (result.stderr.strip() or 'its output has no "... s a view"').splitlines()[-1]
        raise Refusal(f"--stereo {program}: {cause}")
    return float(match[1])

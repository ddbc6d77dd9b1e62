"""The memory of MetaView's activations in training, against depth and width, with and without --recompute.

    python -m scripts.memory [--widths 128 256] [--depths 2 4] [--device D] [--precision P]

Each row is the allocator's peak in a forward and backward pass on one pair at 960x528, beyond the weights and their
gradients. The last row extrapolates the widest rows to the released size: linearly in depth, in proportion to width.
"""

from dataclasses import replace

import numpy as np
import torch

from mmdit import Block, Condition, MMDiT, MMDiTConfig, is_adapter_parameter
from nanonvs.cli import Parser, create_int_parser
from nanonvs.errors import Refusal, handle_command_errors
from nanonvs.training.engine import Engine

RELEASED_CONFIG = MMDiTConfig()
TEXT_TOKENS = 660
HEAD_WIDTH = RELEASED_CONFIG.width // RELEASED_CONFIG.heads


def measure_peak_bytes(config: MMDiTConfig, recompute: bool, engine: Engine) -> int:
    w, h = (side // 16 for side in config.image_size)
    with engine.device:
        mmdit = MMDiT(config)
        z = torch.randn(1, config.channels, 2 * h, 2 * w)
        text = torch.randn(1, TEXT_TOKENS, config.text_width)
        geometry = torch.randn(1, h, w, config.geometry_width)
        w2c, K = (torch.eye(n).expand(1, 2, n, n) for n in (4, 3))
        condition = Condition(z, text, geometry, w2c, K, torch.ones(1, 2, h, w))
        sigma = torch.tensor([0.5])
    for name, p in mmdit.named_parameters():
        if is_adapter_parameter(name):
            p.grad = torch.zeros_like(p)
        else:
            p.requires_grad_(False).data = p.data.to(engine.dtype)
    blocks: list[torch.nn.Module] = [module for module in mmdit.modules() if isinstance(module, Block)]
    forward = engine.prepare_network(mmdit, blocks, shard=False, recompute=recompute, compile=False)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        with engine.autocast():
            loss = forward(z, sigma, condition)[0].square().mean()
        loss.backward()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    events = [e for e in events if e.name() == "[memory]" and e.device_type().name.lower() == engine.device.type]
    return int(np.cumsum([event.nbytes() for event in events]).max())


@handle_command_errors
def main(argv: list[str] | None) -> None:
    parser = Parser(__doc__)
    parse_width = create_int_parser(HEAD_WIDTH, RELEASED_CONFIG.width)
    parser.add_argument("--widths", nargs="+", type=parse_width, default=[128, 256])
    parser.add_argument("--depths", nargs="+", type=create_int_parser(2, RELEASED_CONFIG.blocks), default=[2, 4])
    parser.add_argument("--device", choices=["cpu", "cuda"])
    parser.add_argument("--precision", choices=["bf16", "fp32"])
    args = parser.parse_args(argv)
    if len(set(args.depths)) < 2:
        raise Refusal(f"--depths needs at least two different values, not {args.depths}")
    if any(width % HEAD_WIDTH for width in args.widths):
        raise Refusal(f"--widths must be multiples of {HEAD_WIDTH}, not {args.widths}")
    engine = Engine(args.device, args.precision)
    print(f"{engine.device}, {engine.dtype}\n| Width | Blocks | GB | With `--recompute` |\n| --- | --- | --- | --- |")
    for width in sorted(args.widths):
        rows = []
        for depth in args.depths:
            config = replace(RELEASED_CONFIG, width=width, heads=width // HEAD_WIDTH, blocks=depth)
            rows.append([measure_peak_bytes(config, recompute, engine) / 1e9 for recompute in (False, True)])
            print(f"| {width} | {depth} | {rows[-1][0]:.3f} | {rows[-1][1]:.3f} |", flush=True)
    slope, intercept = np.polyfit(args.depths, rows, 1)
    baseline, recomputed = (slope * RELEASED_CONFIG.blocks + intercept) * RELEASED_CONFIG.width / width
    print(f"| {RELEASED_CONFIG.width}, extrapolated | {RELEASED_CONFIG.blocks} | {baseline:.0f} | {recomputed:.1f} |")


if __name__ == "__main__":
    main()

"""Write held-out procedural rooms as scene directories.

python -m scripts.rooms DIR --rooms 20
python -m scripts.rooms DIR --furnished --first 1223 --rooms 1 --travel 0.5 --size 384 --no-depth  # the bundled scene
"""

import argparse
from pathlib import Path

import torch
from tqdm import tqdm

from nanonvs.cli import Parser, create_float_parser, parse_positive_int
from nanonvs.errors import handle_command_errors
from nanonvs.synthetic.rooms import FIRST_HELD_OUT_SEED, Room, write_room
from nanonvs.synthetic.walks import Walk
from nanonvs.trajectories import interpolate_poses


@handle_command_errors
def main(argv: list[str] | None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--furnished", action="store_true", help="walks through furnished rooms, not rooms of boxes")
    parser.add_argument("--rooms", type=parse_positive_int, default=24)
    parser.add_argument("--first", type=int, default=100, help="the first room's number; validation uses 0 to 15")
    parser.add_argument("--views", type=parse_positive_int, default=9)
    parser.add_argument("--travel", type=create_float_parser(0, 1), default=1, help="the fraction of the path to keep")
    parser.add_argument("--size", type=parse_positive_int, default=256)
    parser.add_argument("--depth", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args(argv)
    for room_index in tqdm(range(args.first, args.first + args.rooms), unit="room", disable=None):
        room = (Walk if args.furnished else Room)(FIRST_HELD_OUT_SEED + room_index, args.views)
        if args.travel < 1:
            room.c2w = interpolate_poses(room.c2w, torch.linspace(0, args.travel, args.views).double())
        write_room(room, args.out / f"room-{room_index}", args.size, args.depth)


if __name__ == "__main__":
    main()

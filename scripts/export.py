"""Keep only what sampling needs of a checkpoint, in half precision.

python -m scripts.export runs/x/checkpoint.pt small.pt
"""

import argparse
import sys
from pathlib import Path

from nanonvs.checkpoint import read_checkpoint, save_checkpoint
from nanonvs.errors import Refusal, handle_command_errors

PATH_SETTINGS = ("init", "vae", "data_root")


@handle_command_errors
def main(argv: list[str] | None) -> None:
    parser = argparse.ArgumentParser(description="Keep only what sampling needs of a checkpoint, in half precision.")
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    args = parser.parse_args(argv)
    if args.target.exists():
        raise Refusal(f"{args.target}: the file exists already. Choose another name")
    content = read_checkpoint(args.source)
    for name, entry in content["networks"].items():
        entry["weights"] = {key: t.half() for key, t in entry["weights"].items()}
        source = entry["config"].get("source")  # a published network is stored as a hub name or a directory
        if source and (Path(source).is_absolute() or Path(source).exists()):
            print(f"{args.target} keeps the local path {source}, from which its {name} network loads", file=sys.stderr)
    settings = {name: value for name, value in content["run"]["settings"].items() if name not in PATH_SETTINGS}
    save_checkpoint(args.target, content["model"], content["networks"], run=content["run"] | {"settings": settings})


if __name__ == "__main__":
    main()

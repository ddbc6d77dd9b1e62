"""Errors that the commands report in one line: invalid input, I/O failures and missing optional packages."""

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from camera import Refusal as Refusal

MAX_PYTHON_VERSIONS = {"colmap": (3, 14), "tpu": (3, 13)}  # by extra


def handle_command_errors(main: Callable[[list[str] | None], None]) -> Callable[..., None]:
    """Refusal, OSError and ImportError exit with their message. Any other error keeps its traceback."""

    def run_main(argv: list[str] | None = None) -> None:
        try:
            main(argv)
        except (Refusal, OSError, ImportError) as error:
            sys.exit(f"error: {error}")
        except KeyboardInterrupt:
            sys.exit(130)

    return run_main


def find_mismatches(expected: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> dict[str, str]:
    """The cause for each tensor name that is not in both with the same shape."""
    mismatches = {name: "missing from the file" for name in expected if name not in stored}
    for name, t in stored.items():
        if name not in expected:
            mismatches[name] = "unexpected or duplicate tensor"
        elif t.shape != expected[name].shape:
            mismatches[name] = f"expected shape {list(expected[name].shape)}, got {list(t.shape)}"
    return mismatches


def check_tensors(expected: Mapping[str, Tensor], stored: Mapping[str, Tensor], prefix: str) -> None:
    if lines := [f"{prefix}{name}: {cause}" for name, cause in find_mismatches(expected, stored).items()]:
        raise Refusal(lines[0] + f" (and {len(lines) - 1} more tensors do not fit)" * (len(lines) > 1))


def create_import_error(cause: object, extra: str) -> ImportError:
    major, minor = newest = MAX_PYTHON_VERSIONS.get(extra, sys.version_info[:2])
    condition = f"under Python {major}.{minor} (the newest that it supports), " if sys.version_info[:2] > newest else ""
    return ImportError(f'{cause}. In the nanonvs directory, {condition}run: pip install ".[{extra}]"')


def import_optional(module: str, extra: str, cause: str = "") -> Any:
    """Import `module`, or raise an ImportError that says how to install `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise create_import_error(f"{cause} ({error})" if cause else error, extra) from None

"""`python benchmark.py report`: check and time the project on one device, with no network, and write one file.

Each stage is a subprocess, so a crash or a timeout is recorded and the other stages still run.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from nanonvs.errors import Refusal

MODELS: list[list[str]] = [[], ["--arch", "paper"], ["--model", "metaview"]]  # sample.py's flags
TRAINED_MODELS: list[list[str]] = [[], ["--arch", "sweep"], ["--model", "metaview"]]
BENCHMARK_PARTS = "paper", "training", "metaview", "sizes", "small"
COMPILED_PARTS = "metaview", "paper", "training"  # last, since compiling may use up the time limit
MIN_PSNR = 30  # of the device's images against the CPU's, in dB. It allows for bfloat16
STAGE_TIMEOUT_FRACTION = 0.4  # of the time limit


class DeviceReport:
    def __init__(self, root: Path, device: str, time_limit: float, quick: bool) -> None:
        """`root` holds the commands. `quick` selects toy sizes."""
        self.root, self.device, self.quick = root, device, quick
        self.deadline = time.monotonic() + time_limit
        self.stage_timeout = STAGE_TIMEOUT_FRACTION * time_limit

    def run_python(self, *args: object, **environment: str) -> str:
        """The command's output. If it fails, times out or falls back to eager code, a `Refusal` holds the output."""
        timeout = min(self.stage_timeout, self.deadline - time.monotonic())
        if timeout <= 0:
            raise Refusal("not started: --time-limit has passed")
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"} | environment
        with tempfile.TemporaryFile("w+", errors="replace") as log:  # a pipe would wait for the command's workers too
            command = [sys.executable, *map(str, args)]
            process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.root, env=environment, process_group=0)
            try:
                error = f"exit status {status}" if (status := process.wait(timeout)) else ""
            except subprocess.TimeoutExpired:
                error = f"timeout after {timeout:.0f} s"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
            log.seek(0)
            output = log.read()[-6000:].strip()
        if error or "runs more slowly" in output:  # see `device.with_fallback`
            raise Refusal(f"{output}\n{error}")
        return output

    def compare_images(self, flags: list[str]) -> str:
        images = []
        for options in (["--device", self.device], ["--device", "cpu", "--precision", "fp32"]):
            with tempfile.TemporaryDirectory() as directory:
                views = ["--frames", 1, "--inputs", 0] if self.quick else ["--frames", 4]
                self.run_python("sample.py", *flags, *options, *views, "--out", directory, OMP_NUM_THREADS="2")
                images.append(np.array([Image.open(file) for file in sorted(Path(directory).glob("images/*"))], float))
        psnr = -10 * np.log10(np.square((images[0] - images[1]) / 255).mean((1, 2, 3)).max() + 1e-10)
        result = f"{len(images[0])} views; lowest PSNR against the CPU's: {psnr:.1f} dB (at least {MIN_PSNR} expected)"
        if psnr < MIN_PSNR:
            raise Refusal(result)
        return result

    def check_training(self, flags: list[str]) -> str:
        size = ["--preset", "tiny", "--steps", 10] if self.quick else ["--rooms", 64, "--steps", 100]
        with tempfile.TemporaryDirectory() as directory:
            options = [*flags, *size, "--device", self.device, "--out", directory]
            output = self.run_python("train.py", *options, OMP_NUM_THREADS="2", NANONVS_CACHE=f"{directory}/cache")
            records = [json.loads(line) for line in Path(directory, "log.jsonl").read_text().splitlines()]
        output += f"\n{records[0]}\n{records[-1]}"
        if any(record["skipped"] for record in records) or not records[-1]["val_loss"] < records[0]["val_loss"]:
            raise Refusal(f"{output}\nexpected no skipped step, and a lower val_loss at the end")
        return output

    def write(self, path: Path, header: str) -> list[str]:
        """Run the checks in parallel, then the timings one by one. Returns the names of the stages that failed."""
        tests = "-m", "pytest", "-q", "--tb=short", "-m", "not slow", "tests/test_device.py"
        checks: dict[str, Callable[[], str]] = {"device tests": partial(self.run_python, *tests, OMP_NUM_THREADS="2")}
        checks |= {" ".join(["sample.py", *flags]): partial(self.compare_images, flags) for flags in MODELS}
        checks |= {" ".join(["train.py", *flags]): partial(self.check_training, flags) for flags in TRAINED_MODELS}
        commands = [f"benchmark.py {part}" for part in BENCHMARK_PARTS]
        commands += [f"benchmark.py {part} --compile" for part in COMPILED_PARTS]
        options = ["--device", self.device, *["--quick"] * self.quick]
        timings = {command: partial(self.run_python, *command.split(), *options) for command in commands}

        failed = []
        with path.open("w", buffering=1) as file:
            file.write(f"# nanonvs device report\n\n{header}\n")
            for stages, worker_count in ((checks, max(1, torch.get_num_threads() // 2)), (timings, 1)):
                with ThreadPoolExecutor(worker_count) as pool:
                    results = pool.map(_run_stage, stages.values())
                    for name, (has_passed, seconds, output) in zip(stages, results, strict=True):
                        print(title := f"{name}: {'passed' if has_passed else 'FAILED'}, {seconds:.0f} s", flush=True)
                        file.write(f"\n## {title}\n\n```\n{output}\n```\n")
                        failed += [name] * (not has_passed)
        return failed


def _run_stage(stage: Callable[[], str]) -> tuple[bool, float, str]:
    start = time.monotonic()
    try:
        has_passed, output = True, stage()
    except Exception as error:  # whatever the cause, the other stages must run
        has_passed, output = False, str(error) if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"
    return has_passed, time.monotonic() - start, output

"""Device-specific code: selecting a device, its precision and memory layout, and running a step as one graph."""

import ctypes
import gc
import multiprocessing
import os
import platform
import re
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from nanonvs.errors import Refusal, import_optional
from nanonvs.kernels import use_fast_layers

MAX_GRAPHS = 256  # per compiled function: one for each window size and image size. torch's default limit is 8
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # parameters of glibc's mallopt
_reported_failures: set[str] = set()


@cache
def _get_xla_device() -> torch.device:
    # A TPU otherwise multiplies float32 matrices in bfloat16, which would round the poses.
    import_optional("torch_xla.backends", "tpu").set_mat_mul_precision("highest")
    return import_optional("torch_xla", "tpu").device()


def pick_device(name: str | None) -> torch.device:
    """The named device, or the first available of CUDA, MPS and the CPU."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    name = name or next(kind for kind, is_available in available.items() if is_available)
    if name == "xla":
        return _get_xla_device()
    if not available.get(re.sub(r":(0|[1-9][0-9]?)$", "", name)):
        raise Refusal(f"device {name!r} is not available here; choose from cpu, cuda, mps, xla")
    return torch.device(name)


def pick_dtype(device: torch.device, precision: str | None) -> torch.dtype:
    """The named precision, or bfloat16 where the hardware supports it natively."""
    if precision:
        return {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]
    if device.type == "cpu":
        has_bfloat16 = torch.cpu._is_avx512_bf16_supported()
    elif device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = device.type == "xla" and import_optional("torch_xla.runtime", "tpu").device_type() == "TPU"
    return torch.bfloat16 if has_bfloat16 else torch.float32


def move_to_device(network: Any, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """Move a network, in place. Convolutions are fastest with channels last, whose gradients MPS can get wrong."""
    if device.type != "xla":
        use_fast_layers(network)
    layout = torch.channels_last if device.type in ("cpu", "cuda") else torch.preserve_format
    return network.to(device, dtype, memory_format=layout)


def prepare_for_inference(network: Any, device: torch.device, dtype: torch.dtype) -> Any:
    return move_to_device(network.requires_grad_(False), device, dtype)


def configure_allocator() -> None:
    """Ask glibc to reuse large blocks. It otherwise returns each activation to the system and faults it in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, 2**30)
        mallopt(M_MMAP_THRESHOLD, 2**25)  # the maximum that older releases accept
        mallopt(M_MMAP_THRESHOLD, 2**28)


def sync_xla_graph(device: torch.device) -> None:
    """Run the operations that XLA has recorded. It has no effect on other devices."""
    if device.type == "xla":
        import_optional("torch_xla", "tpu").sync()


def synchronize(device: torch.device) -> None:
    """Block until all operations queued on the device have finished."""
    if device.type == "xla":
        import_optional("torch_xla", "tpu").sync(wait=True)
    elif device.type != "cpu":
        torch.get_device_module(device).synchronize()


def accelerate_step(
    function: Callable, device: torch.device, compile: bool | None, amortizes_compile: bool = False
) -> Callable:
    """A sampling step as one graph. On XLA it always is. Elsewhere `compile` forces compiling on or off.

    None is automatic. A GPU then compiles if the run is long enough (`amortizes_compile`), or records a CUDA graph.
    """
    if device.type == "xla":
        return partial(_run_as_xla_graph, function, device)
    if device.type != "cuda" or compile is False:
        return compile_function(function, fullgraph=True) if compile else torch.inference_mode()(function)
    recorded = with_fallback(CUDAGraphFunction(function), function, "recording a CUDA graph")
    if not (compile or amortizes_compile):
        return recorded
    compiled = partial(_call_and_clone, compile_function(function, fullgraph=True, mode="reduce-overhead"))
    return compiled if compile else with_fallback(compiled, recorded, "compiling")


def compile_blocks(blocks: Sequence[Any], automatic: bool) -> None:
    """Compile blocks one by one, in place. Blocks of one class and shape share a graph, which saves compile time.

    With `automatic`, a block runs eagerly if compiling fails.
    """
    for block_class in {type(block) for block in blocks}:
        forward = compile_function(block_class.forward, fullgraph=True)
        forward = with_fallback(forward, block_class.forward, "compiling") if automatic else forward
        for block in blocks:
            if type(block) is block_class:
                block.forward = partial(forward, block)


def compile_function(function: Callable, **options: Any) -> Callable:
    graph = torch.compile(function, dynamic=False, **options)

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS):
            return graph(*args, **kwargs)

    return call


def with_fallback(optimized: Callable, function: Callable, operation: str) -> Callable:
    """Call `optimized` until it fails where `function` does not, as on a machine with no Triton or C compiler."""

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal optimized
        try:
            return optimized(*args, **kwargs)
        except Exception as error:  # compilers' errors share no base class
            if optimized is function:
                raise
            cause = f"{type(error).__name__}: {error}".splitlines()[0][:120]
        result = function(*args, **kwargs)
        optimized = function
        if operation not in _reported_failures:  # one line, however many functions share the cause
            _reported_failures.add(operation)
            print(f"{operation} failed, so this runs more slowly ({cause})", file=sys.stderr)
        return result

    return call


class CUDAGraphFunction:
    """A function of tensors as CUDA graphs, one for each shape of its arguments. It needs no compiler.

    A step on one view launches some two thousand small kernels, and launching takes far longer than running them.
    """

    def __init__(self, function: Callable) -> None:
        self.function = function
        self.pool: Any = None  # the graphs share their memory, since each result is copied
        self.graphs: dict[Any, Any] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, tree = tree_flatten((args, kwargs))
        key = str(tree), *((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves)
        if key not in self.graphs:  # an eager warm-up call, in which libraries initialize
            self.graphs[key] = None
            return self.function(*args, **kwargs)
        if self.graphs[key] is None:
            inputs = tree_map_only(Tensor, Tensor.clone, leaves)
            graph = torch.cuda.CUDAGraph()
            args, kwargs = tree_unflatten(inputs, tree)
            gc.collect()  # freeing an older graph during the capture would invalidate it
            with torch.cuda.graph(graph, pool=self.pool, capture_error_mode="thread_local"):
                output = self.function(*args, **kwargs)
            self.graphs[key] = graph, inputs, output
            self.pool = graph.pool()
        graph, inputs, output = self.graphs[key]
        for static_input, argument in zip(inputs, leaves, strict=True):
            if isinstance(argument, Tensor):
                static_input.copy_(argument)
        graph.replay()
        return tree_map_only(Tensor, Tensor.clone, output)


def _call_and_clone(function: Callable, *args: Any, **kwargs: Any) -> Any:
    """A CUDA graph reuses its output's memory."""
    return tree_map_only(Tensor, Tensor.clone, function(*args, **kwargs))


def _run_as_xla_graph(function: Callable, device: torch.device, *args: Any, **kwargs: Any) -> Any:
    sync_xla_graph(device)
    result = function(*args, **kwargs)
    sync_xla_graph(device)
    return result


def exit_with_parent() -> None:
    """Make this worker process exit when its parent does, even if the parent is killed."""
    parent: Any = multiprocessing.parent_process()
    threading.Thread(target=lambda: (parent.join(), os._exit(0)), daemon=True).start()

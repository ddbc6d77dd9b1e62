"""Device placement for training: one device, or DDP or FSDP under torchrun. XLAEngine is in train.py.

`rank` and `world_size` count processes, which split the batch between them.
"""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

from mmdit import MMDiT
from nanonvs.device import compile_blocks, move_to_device, pick_device, pick_dtype
from nanonvs.kernels import use_flash_attention

PROCESS_GROUP_TIMEOUT = timedelta(hours=3)  # the other ranks wait while rank 0 indexes a large data set
STATE_BYTES_PER_PARAMETER = 20  # a trained parameter in float32: weight, gradient, two moments, EMA


def recompute_activations(blocks: Iterable[nn.Module]) -> None:
    """Activation checkpointing: each block keeps only its input, and runs again in the backward pass."""
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)


class Engine:
    def __init__(self, device: str | None, precision: str | None) -> None:
        self.sharded = False  # by FSDP
        self.ddp: DistributedDataParallel | None = None
        self.device = pick_device(device)
        if self.device.type != "xla" and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            if self.device.type == "cuda":
                self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
                torch.cuda.set_device(self.device)
            backend = "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo"
            dist.init_process_group(backend, timeout=PROCESS_GROUP_TIMEOUT)
        self.rank, self.world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.device_count = self.world_size
        self.dtype = pick_dtype(self.device, precision)

    def autocast(self) -> AbstractContextManager:
        return torch.autocast(self.device.type, torch.bfloat16) if self.dtype == torch.bfloat16 else nullcontext()

    def prepare_network(
        self, network: nn.Module, blocks: list[nn.Module], shard: bool, recompute: bool, compile: bool | None
    ) -> Callable:
        """Move the trained network to the devices, and return its forward. `compile=None` falls back to eager mode."""
        self.sharded = self.world_size > 1 and (shard or not self._fits_in_memory(network))
        if self.device.type == "cuda" and self.dtype == torch.bfloat16:
            use_flash_attention(network)
        if compile is not False and not self.sharded:
            compile_blocks(blocks, automatic=compile is None)
        if recompute:
            recompute_activations(blocks)
        if self.sharded:
            return self.move_network(self.shard_network(network, blocks))
        move_to_device(self.move_network(network), self.device)
        if self.world_size > 1:  # the last block of an MM-DiT updates text tokens that nothing reads
            self.ddp = DistributedDataParallel(network, find_unused_parameters=isinstance(network, MMDiT))
        return self.ddp or network

    def move_network(self, network: nn.Module) -> nn.Module:
        """A network whose weights are still in a checkpoint's shards only gets uninitialized storage."""
        return network.to_empty(device=self.device) if next(network.parameters()).is_meta else network.to(self.device)

    def shard_network(self, network: nn.Module, blocks: list[nn.Module]) -> nn.Module:
        """FSDP: a process holds its part of every weight, and gathers one of `blocks` at a time."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        network.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]  # FSDP requires it
        mesh = init_device_mesh(self.device.type, (self.world_size,))
        for module in [*blocks, network]:
            fully_shard(module, mesh=mesh)
        return network

    def _fits_in_memory(self, network: nn.Module) -> bool:
        """Whether the training state leaves half of a GPU to activations."""
        if self.device.type != "cuda":
            return True
        parameters = network.parameters()
        sizes = (p.numel() * (STATE_BYTES_PER_PARAMETER if p.requires_grad else p.element_size()) for p in parameters)
        return sum(sizes) < torch.cuda.get_device_properties(self.device).total_memory / 2

    def shard_state(self, tensors: Iterable[Tensor]) -> None:
        """Shard the training state over this process's devices. Only XLA has several."""

    def move_batch(self, t: Tensor) -> Tensor:
        """This process's part of a batch, on its devices."""
        return t.to(self.device, non_blocking=self.device.type == "cuda")

    def sync(self) -> None:
        """Run the operations recorded so far. Only XLA defers them."""

    def accumulate_gradients(self, skip_sync: bool) -> AbstractContextManager:
        return self.ddp.no_sync() if self.ddp and skip_sync else nullcontext()

    def allow_mixed_tensors(self) -> AbstractContextManager:
        """Lets the optimizer mix plain tensors with FSDP's sharded tensors."""
        if not self.sharded:
            return nullcontext()
        from torch.distributed.tensor.experimental import implicit_replication

        return implicit_replication()

    def gather_to_host(self, t: Tensor) -> Tensor:
        """A tensor, gathered on the host. Every process must call it."""
        return (t.full_tensor() if hasattr(t, "full_tensor") else t).detach().cpu()

    @torch.no_grad()
    def copy_from_host(self, t: Tensor, host_tensor: Tensor) -> None:
        """The inverse of `gather_to_host`."""
        if hasattr(t, "device_mesh"):
            from torch.distributed.tensor import distribute_tensor

            mesh, placements = t.device_mesh, t.placements  # type: ignore[attr-defined]
            host_tensor = distribute_tensor(host_tensor.to(self.device), mesh, placements)
        t.copy_(host_tensor)

    def all_reduce_mean(self, value: float) -> float:
        """A host number, averaged over processes."""
        total = torch.tensor(value, dtype=torch.float64)
        if self.world_size > 1:
            dist.all_reduce(total)
        return float(total) / self.world_size

    def run_on_rank_zero(self, function: Callable[[], object]) -> None:
        """Rank 0 calls `function` while the others wait. If it raises they exit, and rank 0 reports the error."""
        failed = True
        try:
            if self.rank == 0:
                function()
            failed = False
        finally:
            if self.all_reduce_mean(failed) and not failed:
                sys.exit(1)

    def print_on_rank_zero(self, line: str) -> None:
        if self.rank == 0:
            tqdm.write(line)
            sys.stdout.flush()

    def close(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()

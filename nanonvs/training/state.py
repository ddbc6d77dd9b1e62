"""Saving and restoring a run's weights and optimizer state, and building its EMA network for validation."""

from typing import Any

import torch
from torch import Tensor

from mmdit import MMDiT
from nanonvs import checkpoint, shards
from nanonvs.architectures import get_architecture
from nanonvs.device import prepare_for_inference
from nanonvs.training.engine import Engine
from nanonvs.training.optim import Optimizer
from nanonvs.training.run_directory import RunDirectory
from nanonvs.training.tasks import Task


class RunState:
    def __init__(
        self, task: Task, optimizer: Optimizer, engine: Engine, directory: RunDirectory, frozen: dict[str, Any]
    ) -> None:
        """`frozen` holds the other networks' checkpoint entries, taken before any cast to half precision."""
        self.task = task
        self.network: Any = task.networks[task.trained_name]
        self.frozen = frozen
        self.ema = optimizer.ema
        self.engine = engine
        self.directory = directory
        weights: dict[str, Tensor] = dict(optimizer.weights)
        self.parts: shards.ShardedState = {
            "weights": weights,
            "mean": optimizer.exp_avg,
            "square": optimizer.exp_avg_sq,
        }

    def list_tensors(self) -> list[Tensor]:
        """The optimizer's state, and the network's frozen weights."""
        frozen_weights = [p for p in self.network.parameters() if not p.requires_grad]
        return frozen_weights + [t for part in (self.ema, *self.parts.values()) for t in part.values()]

    def _get_ema_weights(self) -> dict[str, Tensor]:
        return {name: self.ema.get(name, t) for name, t in self.network.state_dict().items()}

    def _gather_to_host(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: self.engine.gather_to_host(t) for name, t in tensors.items()}

    def save(self, model: str, run: dict[str, Any]) -> None:
        """Under FSDP nothing is gathered: each process writes its shards, and checkpoint.pt then names them."""
        engine = self.engine
        weights = self._get_ema_weights()
        extra_entries: dict[str, Any] = {"resume": {}}
        if engine.sharded:
            shard_directory = self.directory.get_shard_directory(run["step"])
            checksums = shards.save_shards(shard_directory, {"network": weights, **self.parts})
            extra_entries["shards"] = {
                "folder": shard_directory.name,
                "network": self.task.trained_name,
                "sha256": checksums,
            }
            weights = {name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in weights.items()}
        elif engine.rank == 0 or engine.device.type == "xla":  # XLA's hosts gather together
            weights = self._gather_to_host(weights)
            extra_entries["resume"] = {name: self._gather_to_host(part) for name, part in self.parts.items()}

        def write_checkpoint() -> None:
            networks = self.frozen | {self.task.trained_name: checkpoint.serialize_network(self.network, weights)}
            checkpoint.save_checkpoint(self.directory.checkpoint, model, networks, run=run, **extra_entries)
            self.directory.remove_stale_files(run["step"])

        engine.run_on_rank_zero(write_checkpoint)

    def restore(self, saved: dict[str, Any]) -> None:
        """The network was built from the saved EMA, so the optimizer's copy needs loading only from shards."""
        engine = self.engine
        if "shards" in saved:
            shard_directory = shards.verify_shards(self.directory.path, saved["shards"], engine.rank, engine.world_size)
            engine.all_reduce_mean(0)  # a barrier: every file is verified before any rank reads it
            shards.load_shards(shard_directory, {"network": self._get_ema_weights(), **self.parts})
        for part, tensors in saved["resume"].items():
            for name, t in tensors.items():
                engine.copy_from_host(self.parts[part][name], t)

    def build_ema_network(self) -> Any:
        """A network with the averaged weights, ready to sample. The paper's MM-DiT is too large to gather."""
        engine = self.engine
        weights = self._get_ema_weights()
        if engine.sharded and get_architecture(self.network).network_class is MMDiT:
            with torch.device("meta"):
                network = MMDiT(self.network.config).requires_grad_(False)
            blocks = [module for module in network.modules() if isinstance(module, self.task.blocks)]
            engine.shard_network(network, blocks)
            network.load_state_dict({name: t.to(engine.dtype) for name, t in weights.items()}, assign=True)
            return network
        entry = checkpoint.serialize_network(self.network, self._gather_to_host(weights))
        return prepare_for_inference(checkpoint.build_network(entry), engine.device, engine.dtype)

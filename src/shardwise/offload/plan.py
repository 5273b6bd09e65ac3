"""The stores and the pipeline that a config asks for."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from shardwise.config.schema import Offload, Zero
from shardwise.distributed.streams import Streams
from shardwise.errors import ConfigError, OffloadError
from shardwise.offload.cores import using_own_cores
from shardwise.offload.disk import DiskStore
from shardwise.offload.pipeline import OffloadPipeline
from shardwise.offload.stores import Store

_DEFAULT_CHUNK = 1 << 22


class OffloadPlan:
    def __init__(self, zero: Zero, streams: Streams) -> None:
        self._failures: list[str] = []
        self.on_device = Store(streams.device)
        self.state = self._store(zero.offload_optimizer, "offload_optimizer")
        # Below stage 3 the model computes with the weights that are kept, so they cannot leave.
        self.weights = self._store(zero.offload_param, "offload_param") if zero.stage == 3 else self.on_device
        if zero.offload_optimizer.device == "none" and self.weights != self.on_device:
            self.state = Store(torch.device("cpu"), self.weights.pinned)  # the update must be able to write to them
        self.ratio = zero.offload_optimizer.ratio
        block = zero.offload_param if zero.offload_optimizer.device == "none" else zero.offload_optimizer
        in_place = self.state == self.weights == self.on_device
        self.pipeline = OffloadPipeline(
            None if in_place else block.buffer_size or _DEFAULT_CHUNK, block.buffer_count, self._failures, streams
        )

    def on_host_cores(self) -> AbstractContextManager[None]:
        """Around an update."""
        return contextlib.nullcontext() if self.state.device == self.on_device.device else using_own_cores()

    def try_out(self, share: Callable[[Any], list[Any]]) -> None:
        """Find an unusable folder before the model has been touched."""
        for store in (self.state, self.weights):
            store.zeros(1 << 16, torch.uint8)
        self.check(share)

    def check(self, share: Callable[[Any], list[Any]]) -> None:
        """Raise on every rank if the disk has failed any. All ranks call it."""
        if isinstance(self.state, DiskStore) or isinstance(self.weights, DiskStore):
            reports = share(self._failures[:1])
            self._failures.clear()
            for rank, problems in enumerate(reports):
                if problems:
                    raise OffloadError(f"rank {rank} {problems[0]}")

    def _store(self, block: Offload, name: str) -> Store:
        host = torch.device("cpu")
        if block.device == "nvme":
            if not block.nvme_path:
                raise ConfigError(f'zero_optimization.{name}.device is "nvme", so it needs an nvme_path')
            return DiskStore(host, folder=Path(block.nvme_path), failures=self._failures)
        if block.device == "cpu":
            return Store(host, pinned=block.pin_memory and self.on_device.device.type == "cuda")
        return self.on_device

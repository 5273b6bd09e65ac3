"""DeepSpeed's small functions that scripts import beside the engine."""

import gc
import operator
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import nn

from shardwise.engine.engine import Engine
from shardwise.integrations.alias.accelerator import get_accelerator

T = TypeVar("T")


class RepeatingLoader(Generic[T]):
    """Starts `loader` again whenever it ends. It ends itself only if a new pass is empty."""

    def __init__(self, loader: Iterable[T]) -> None:
        self.loader = loader
        self.data_iter = iter(loader)

    def __iter__(self) -> "RepeatingLoader[T]":
        return self

    def __next__(self) -> T:
        for batch in self.data_iter:
            return batch
        self.data_iter = iter(self.loader)
        return next(self.data_iter)


def recursive_getattr(model: nn.Module, module_name: str) -> Any:
    return operator.attrgetter(module_name)(model)


def recursive_setattr(model: nn.Module, module_name: str, module: Any) -> None:
    parent, _, name = module_name.rpartition(".")
    setattr(recursive_getattr(model, parent) if parent else model, name, module)


def get_state_devices(model: Engine, state: str) -> set[torch.device]:
    """Where one of the states that `offload_states` moves is now."""
    return model._states.devices(state)


def see_memory_usage(message: str, force: bool = False) -> None:
    """With `force`, print rank 0's memory under DeepSpeed's abbreviations, and start a GPU's peaks anew."""
    if not force or (dist.is_initialized() and dist.get_rank() != 0):
        return
    gc.collect()
    device, host = get_accelerator(), psutil.virtual_memory()
    figures = {
        "MA": device.memory_allocated(),
        "Max_MA": device.max_memory_allocated(),
        "CA": device.memory_reserved(),
        "Max_CA": device.max_memory_reserved(),
    }
    print(message)
    print("  ".join(f"{name} {size / 2**30:.2f} GB" for name, size in figures.items()))
    print(f"host memory in use: {(host.total - host.available) / 2**30:.2f} GB ({host.percent}%)", flush=True)
    device.reset_peak_memory_stats()

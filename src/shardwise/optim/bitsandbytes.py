"""bitsandbytes' per-parameter overrides. It finds them by identity and by position, and masters change both."""

import copy
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch


def library_of(optimizer: Any) -> Any:
    """None for any other optimizer."""
    library = sys.modules.get("bitsandbytes.optim.optimizer")  # if the user has not imported it, this is not one
    return library if library and isinstance(optimizer, library.Optimizer8bit) else None


def overrides_of(optimizer: Any) -> dict[torch.Tensor, dict[str, Any]]:
    manager = optimizer.mng
    by_module = {id(getattr(module, name)): config for module, name, config in manager.module_weight_config_triple}
    by_id = manager.pid2config | by_module
    return {
        tensor: config
        for position, tensor in _positions(optimizer)
        if (config := manager.index2config.get(position, {}) | by_id.get(id(tensor), {}))
    }


def carry_overrides(optimizer: Any, masters: Mapping[torch.Tensor, torch.Tensor]) -> None:
    if library_of(optimizer):
        overrides = overrides_of(optimizer).items()
        carried = {id(each): config for tensor, config in overrides for each in (tensor, masters.get(tensor, tensor))}
        optimizer.mng = manager = copy.copy(optimizer.mng)  # the original serves every optimizer in the process
        manager.pid2config, manager.index2config = manager.pid2config | carried, {}


@contextmanager
def overrides_by_position(optimizer: Any) -> Iterator[None]:
    """For the groups as they stand now. Older releases look nowhere else."""
    by_position = optimizer.mng.index2config if library_of(optimizer) else {}
    if library_of(optimizer):
        by_id = optimizer.mng.pid2config
        by_position.update({place: by_id[id(tensor)] for place, tensor in _positions(optimizer) if id(tensor) in by_id})
    try:
        yield
    finally:
        by_position.clear()


def _positions(optimizer: Any) -> Iterator[tuple[tuple[int, int], torch.Tensor]]:
    for number, group in enumerate(optimizer.param_groups):
        yield from (((number, place), tensor) for place, tensor in enumerate(group["params"]))

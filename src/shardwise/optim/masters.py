"""Put masters in the place of an optimizer's parameters, with what it knows of each."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from shardwise.optim import bitsandbytes
from shardwise.sharding.tensors.parameters import HANDLE

State = dict[str, Any]


def held_by(optimizer: Optimizer) -> Iterator[tuple[str, Any]]:
    """Its attributes, or their members if they are containers."""
    for name, value in vars(optimizer).items():
        members = [*value, *value.values()] if isinstance(value, dict) else value
        yield from ((name, member) for member in (members if isinstance(members, list | tuple | set) else [value]))


def optimizers_in(optimizer: Optimizer) -> list[Optimizer]:
    """Itself, and those that it wraps."""
    found = [optimizer]
    for each in found:
        found.extend(held for _, held in held_by(each) if isinstance(held, Optimizer) and held not in found)
    return found


def introduce(optimizer: Optimizer, masters: Mapping[torch.Tensor, torch.Tensor]) -> None:
    """Give each master its parameter's attributes and overrides."""
    for each in optimizers_in(optimizer):
        bitsandbytes.carry_overrides(each, masters)
    for weight, master in masters.items():
        vars(master).update({name: value for name, value in vars(weight).items() if name != HANDLE})


def substitute(
    optimizers: list[Optimizer], changes: Iterable[tuple[torch.Tensor, torch.Tensor, Callable[[State], State]]]
) -> None:
    """Replace tensors in the groups of the first and in the state of all: (old, new, how its state changes)."""
    tables = list({id(each.state): each.state for each in optimizers}.values())
    replacements = {}
    for old, new, convert in changes:
        replacements[id(old)] = new
        for table in tables:
            if (state := table.pop(old, None)) and (converted := convert(state)):
                state.clear()  # the same dict, which the script may hold
                state.update(converted)
                table[new] = state
    for group in optimizers[0].param_groups:  # in place, because inner optimizers share the lists
        group["params"][:] = [replacements.get(id(tensor), tensor) for tensor in group["params"]]


def in_master_dtype(state: State, weight: torch.dtype, master: torch.dtype) -> State:
    """State that was made for a parameter of another dtype than its master."""
    return {
        key: value.to(master) if key != "step" and getattr(value, "dtype", None) == weight else value
        for key, value in state.items()
    }

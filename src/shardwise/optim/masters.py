"""Put masters in the place of an optimizer's parameters, with what it knows of each."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from shardwise.optim import bitsandbytes
from shardwise.platforms.pytorch.resting import LINK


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


def put_in_place(optimizer: Optimizer, masters: Mapping[torch.Tensor, torch.Tensor]) -> None:
    """Their state is left to the caller."""
    for each in optimizers_in(optimizer):
        bitsandbytes.carry_overrides(each, masters)
    for weight, master in masters.items():
        vars(master).update({name: value for name, value in vars(weight).items() if name != LINK})
    for group in optimizer.param_groups:
        group["params"][:] = [masters.get(weight, weight) for weight in group["params"]]

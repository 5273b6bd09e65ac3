"""State dicts with whole tensors."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwise.errors import UsageError
from shardwise.platforms.choice import as_module
from shardwise.platforms.pytorch.parameter import link_of


def full_state_dict(
    model: Any, *, masters: bool = True, rank0_only: bool = False, exclude_frozen_parameters: bool = False
) -> dict[str, Any]:
    """A copy on the CPU that the plain model can load. Tied names share one tensor. All ranks call it.

    With `masters`, trained weights have the precision that the optimizer keeps; without, that of the forward pass.
    With `rank0_only`, the other ranks hold one parameter at a time and return an empty dict.
    """
    state = as_module(model).state_dict(keep_vars=True)
    links = {key: link for key, value in state.items() if isinstance(value, torch.Tensor) and (link := link_of(value))}
    for owner in dict.fromkeys(link.owner for link in links.values()):
        if masters or any(unit.reshards for unit in owner.units):
            owner.barrier("full_state_dict")
            owner.adopt_edits(allow_displaced=True)
    keep = not rank0_only or dist.get_rank() == 0
    copies: dict[int, torch.Tensor | None] = {}
    whole = {}
    for key, value in state.items():
        if exclude_frozen_parameters and isinstance(value, nn.Parameter) and not value.requires_grad:
            continue
        if isinstance(value, torch.Tensor) and id(value) not in copies:
            tensor = _whole(links[key], masters) if key in links else value.detach().clone()
            copies[id(value)] = tensor.cpu() if keep else None
        whole[key] = copies.get(id(value), value)
    return whole if keep else {}


def load_full_state_dict(model: Any, state: Mapping[str, Any], *, strict: bool = True) -> None:
    """The reverse of `full_state_dict`. Masters get the values unrounded. Every rank passes the same `state`."""
    model = as_module(model)
    current = model.state_dict(keep_vars=True)
    links = {key: link for key, value in current.items() if torch.is_tensor(value) and (link := link_of(value))}
    given = {id(current[key]) for key in current.keys() & state.keys()}  # one name of a tied weight is enough
    missing = [key for key, value in current.items() if id(value) not in given]
    unexpected = [key for key in state if key not in current]
    if strict and (missing or unexpected):
        raise UsageError(f"the state dict does not fit the model: missing {missing}, unexpected {unexpected}")
    for key in filter(state.__contains__, current):
        shape = links[key].shape if key in links else getattr(current[key], "shape", None)
        if shape is not None and state[key].shape != shape:
            raise UsageError(f"{key} has shape {list(shape)}, but {list(state[key].shape)} in the state dict")
    for key in filter(state.__contains__, links):
        links[key].owner.write(links[key].owner.slots[links[key]], state[key].detach())
    model.load_state_dict({key: value for key, value in state.items() if key not in links}, strict=False)


def _whole(link: Any, masters: bool) -> torch.Tensor:
    slot = link.owner.slots[link]
    if not masters and not slot.buffer.placement.reshards:
        return torch.clone(link.tensor.detach())
    whole: torch.Tensor = link.owner.full_master(slot)
    return whole if masters else whole.to(slot.buffer.storage.compute)

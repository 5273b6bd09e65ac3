"""An optimizer's parameter groups, in terms that do not depend on the order in which a rank has listed them."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from shardwise.sharding.parameter import sharded_parameter

_CHOOSE_ONLY_THE_CODE = frozenset({"params", "param_names", "foreach", "fused"})


def group_order(optimizer: Optimizer) -> list[int]:
    """The places of its groups, sorted by their first parameters in the model."""

    def first(place: int) -> float:
        members = map(sharded_parameter, optimizer.param_groups[place]["params"])
        return min((parameter.number for parameter in members if parameter), default=math.inf)

    return sorted(range(len(optimizer.param_groups)), key=first)


def membership(optimizer: Optimizer, order: list[int]) -> dict[str, str]:
    """The group of each sharded parameter, by name."""
    members = (
        (parameter.name, f"in group {number}")
        for number, place in enumerate(order)
        for parameter in map(sharded_parameter, optimizer.param_groups[place]["params"])
        if parameter
    )
    return dict(sorted(members))


def options(optimizer: Optimizer, order: list[int]) -> dict[str, str]:
    """Each group's values for the arguments of the optimizer's constructor."""
    return {
        f"{key} of group {number}": text
        for number, place in enumerate(order)
        for key, value in sorted(_arguments(optimizer.param_groups[place], optimizer.defaults).items())
        if (text := _as_text(value)) is not None
    }


def _arguments(group: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key in defaults and key not in _CHOOSE_ONLY_THE_CODE}


def _as_text(value: Any) -> str | None:
    if isinstance(value, torch.Tensor):  # reading one on a GPU would make the host wait
        return _as_text(value.item()) if value.is_cpu and value.numel() == 1 else None
    if isinstance(value, list | tuple):
        return f"({', '.join(str(_as_text(item)) for item in value)})"
    if isinstance(value, int | float):
        return f"{value:.9g}"
    return str(value) if value is None or isinstance(value, str) else None

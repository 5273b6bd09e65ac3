"""The attributes that DeepSpeed puts on parameters at stage 3. Scripts choose by them what to gather."""

import enum
import math
from collections.abc import Callable
from typing import Any


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


def _status(link: Any) -> ZeroParamStatus:
    unit = link.owner.units[link.owner.slots[link].unit]
    return ZeroParamStatus.NOT_AVAILABLE if unit.reshards and not unit.bound else ZeroParamStatus.AVAILABLE


_ATTRIBUTES: dict[str, Callable[[Any], Any]] = {
    "ds_active_sub_modules": lambda link: set(),  # scripts look at it, or clear it, before they gather
    "ds_id": lambda link: list(link.owner.slots).index(link),
    "ds_numel": lambda link: link.tensor.numel(),
    "ds_shape": lambda link: link.tensor.shape,
    "ds_status": _status,
    "partition_numel": lambda link: lambda: math.ceil(link.tensor.numel() / link.owner.coordinator.size),
}
_INSTEAD = {
    "ds_tensor": "a shard is cut from many parameters together; use the parameter itself, which fetches its values",
    "all_gather": "use zero.GatheredParameters",
    "partition": "use zero.GatheredParameters",
}


def add_attributes(parameter_class: type) -> None:
    for name in (*_ATTRIBUTES, *_INSTEAD):
        setattr(parameter_class, name, _AtStage3(name))


class _AtStage3:
    """Unlike a property, it gives way to a value that the script sets on a parameter."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, parameter: Any, _: type | None = None) -> Any:
        if parameter is None:
            return self
        from shardwise.platforms.pytorch.parameter import link_of  # torch is half imported when this is defined

        link = link_of(parameter)
        if link is None or not any(unit.reshards for unit in link.owner.units):
            raise AttributeError(f"only a parameter that is sharded at stage 3 has {self._name}")
        if self._name in _INSTEAD:
            raise AttributeError(f"Shardwise does not offer a parameter's {self._name}: {_INSTEAD[self._name]}")
        return _ATTRIBUTES[self._name](link)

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
    return ZeroParamStatus.NOT_AVAILABLE if unit.transient and not unit.bound else ZeroParamStatus.AVAILABLE


_ATTRIBUTES: dict[str, Callable[[Any], Any]] = {
    "ds_id": lambda link: list(link.owner.slots).index(link),
    "ds_numel": lambda link: link.tensor.numel(),
    "ds_shape": lambda link: link.tensor.shape,
    "ds_status": _status,
    "partition_numel": lambda link: lambda: math.ceil(link.tensor.numel() / link.owner.agreement.size),
}


def add_attributes(parameter_class: type) -> None:
    for name, value_of in _ATTRIBUTES.items():
        setattr(parameter_class, name, _at_stage_3(name, value_of))


def _at_stage_3(name: str, value_of: Callable[[Any], Any]) -> property:
    def read(parameter: Any) -> Any:
        from shardwise.platforms.pytorch.parameter import link_of  # torch is half imported when this is defined

        link = link_of(parameter)
        if link is None or not any(unit.transient for unit in link.owner.units):
            raise AttributeError(f"only a parameter that is sharded at stage 3 has {name}")
        return value_of(link)

    return property(read)

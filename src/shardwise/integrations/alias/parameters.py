"""The attributes that DeepSpeed puts on parameters at stage 3. Scripts choose by them what to gather."""

import enum
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardwise.sharding.parameter import ShardedParameter


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


_ATTRIBUTES: dict[str, Callable[["ShardedParameter"], Any]] = {
    "ds_active_sub_modules": lambda sharded: set(),  # scripts look at it, or clear it, before they gather
    "ds_id": lambda sharded: sharded.number,
    "ds_numel": lambda sharded: sharded.tensor.numel(),
    "ds_shape": lambda sharded: sharded.tensor.shape,
    "ds_status": lambda sharded: ZeroParamStatus.AVAILABLE if sharded.is_bound else ZeroParamStatus.NOT_AVAILABLE,
    "ds_tensor": lambda sharded: pkgutil.resolve_name(f"{__package__}.ds_tensor:Partition.of")(sharded),
    "partition_numel": lambda sharded: lambda: sharded.tensor.ds_tensor.numel(),  # type: ignore[attr-defined]
}
_INSTEAD = {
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
        from shardwise.sharding.parameter import sharded_parameter  # torch is half imported when this is defined

        sharded = sharded_parameter(parameter)
        if sharded is None or not any(unit.reshards for unit in sharded.model.units):
            raise AttributeError(f"only a parameter that is sharded at stage 3 has {self._name}")
        if self._name in _INSTEAD:
            raise AttributeError(f"Shardwise does not offer a parameter's {self._name}: {_INSTEAD[self._name]}")
        return _ATTRIBUTES[self._name](sharded)

"""Make parameters whole for the length of a block."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from shardwise.errors import UsageError
from shardwise.sharding.model import ShardedModel
from shardwise.sharding.parameter import ShardedParameter, sharded_parameter


class GatheredParameters:
    """A block inside which parameters are plain, whole tensors that can be read and edited.

    One rank may enter it alone to read. To edit, or with `modifier_rank`, all ranks do.

    Args:
        params: A parameter, or several in any order. None, and those that are not sharded, are passed over.
        modifier_rank: The rank of the job whose edits reach all ranks. Without one, every rank must make the same.
        fwd_module: Accepted for DeepSpeed's sake. Weights that another module reads are found by themselves.
        enabled: If False, the block does nothing.
    """

    def __init__(
        self,
        params: torch.Tensor | Iterable[torch.Tensor | None] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        tensors: list[Any] = [params] if params is None or hasattr(params, "shape") else list(params)
        found = {parameter for parameter in map(sharded_parameter, tensors if enabled else ()) if parameter}
        self._modifier_rank = modifier_rank
        self._parameters: dict[ShardedModel, list[ShardedParameter]] = {}
        # The caller's order may differ by rank: transformers passes the members of a set.
        for parameter in sorted(found, key=lambda p: (p.model.coordinator.number, p.number)):
            self._parameters.setdefault(parameter.model, []).append(parameter)
        for model in self._parameters:
            if modifier_rank is not None and modifier_rank not in model.groups.ranks:
                raise UsageError(
                    f"modifier_rank is {modifier_rank}, but the model lies on {model.coordinator.size} rank(s)"
                )

    def __enter__(self) -> None:
        for model, parameters in self._parameters.items():
            if units := _units(parameters):
                model.scheduler.pin(units)
                model.scheduler.serve_after_fetch(in_backward=model.platform.in_backward())
                for unit in units:
                    model.units[unit].watch_contents()

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for model, parameters in self._parameters.items():
            with model.edits.changing():
                may_wait = False
                try:
                    if self._modifier_rank is not None and error_type is None:
                        model.barrier(f"the end of GatheredParameters({len(parameters)} from {parameters[0].name})")
                        for parameter in parameters:
                            parameter.reclaim()
                            model.groups.broadcast(parameter.view(), self._modifier_rank)
                    elif may_wait := error_type is None:
                        for parameter in (p for p in parameters if p.unit.reshards and p.was_written()):
                            model.edits.note_write(parameter, parameter.view())
                finally:
                    for parameter in parameters:
                        parameter.expects_edits = parameter.unit.reshards
                    with model.edits.changing(after_barrier=not may_wait):
                        model.scheduler.unpin(_units(parameters))


def _units(parameters: list[ShardedParameter]) -> list[int]:
    return list(dict.fromkeys(parameter.unit.number for parameter in parameters if parameter.unit.reshards))

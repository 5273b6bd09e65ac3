"""Make parameters whole for the length of a block."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from shardwise.errors import UsageError
from shardwise.sharding.kin import broadcast_to_kin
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
                    model.units[unit].escaped_views.are_snapshots = not model.is_computing
            for parameter in (p for p in parameters if p.spec.boxes):
                parameter.hold_whole()

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for model, parameters in self._parameters.items():
            with model.edits.changing():
                may_wait, wholes = False, dict[ShardedParameter, torch.Tensor | None]()
                try:
                    if self._modifier_rank is not None and error_type is None:
                        model.barrier(f"the end of GatheredParameters({len(parameters)} from {parameters[0].name})")
                        wholes = {p: _from_modifier(p, self._modifier_rank) for p in parameters}
                    elif may_wait := error_type is None:
                        wholes = {p: _note_writes(p) for p in parameters}
                finally:
                    for parameter in parameters:
                        parameter.expects_edits = parameter.unit.reshards and not parameter.spec.boxes
                    with model.edits.changing(after_barrier=not may_wait):
                        model.scheduler.unpin(_units(parameters))
                        for parameter in (p for p in parameters if p.held_whole):
                            parameter.stop_holding_whole(wholes.get(parameter))


def _from_modifier(parameter: ShardedParameter, rank: int) -> torch.Tensor | None:
    """Returns the values of one that is held whole."""
    if parameter.held_whole:
        edited = parameter.edited_whole()
        return parameter.model.groups.broadcast(parameter.tensor.detach() if edited is None else edited, rank)
    parameter.reclaim()
    broadcast_to_kin(parameter.model.groups, parameter.spec.kin, parameter.view(), rank)
    return None


def _note_writes(parameter: ShardedParameter) -> torch.Tensor | None:
    """Returns the values of one that is held whole, if they have changed."""
    if (whole := parameter.edited_whole()) is not None:
        parameter.model.edits.note_write(parameter, whole)
    elif parameter.unit.reshards and parameter.was_written():
        parameter.model.edits.note_write(parameter, parameter.view())
    return whole


def _units(parameters: list[ShardedParameter]) -> list[int]:
    return list(dict.fromkeys(parameter.unit.number for parameter in parameters if parameter.is_spread))

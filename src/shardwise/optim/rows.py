"""What an update works on of a sharded parameter."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from shardwise.offload.disk import evict
from shardwise.optim.masters import substitute
from shardwise.optim.rules import Row
from shardwise.optim.state import StateLayout
from shardwise.sharding.parameter import ShardedParameter


@dataclass(frozen=True, eq=False)
class ShardRow(Row):
    """If its state has an owner, `master` stands for the whole parameter there, and is empty on the other ranks."""

    parameter: ShardedParameter
    layout: StateLayout

    @classmethod
    def of(cls, layout: StateLayout, group: int, master: torch.Tensor | None = None) -> "ShardRow":
        parameter, owner = layout.parameter, layout.owner
        if master is None:
            master = torch.nn.Parameter(parameter.master().data if owner is None else stand_in(parameter, owner))
        return cls(master, group, parameter.low_precision(), parameter.spec.storage.state_store, parameter, layout)

    @property
    def key(self) -> torch.Tensor:
        return self.parameter.tensor

    def write_weights(self, master: torch.Tensor) -> None:
        if self.low_precision is not None:
            evict(self.parameter.model.groups.streams.copy(self.low_precision.view(-1), master.view(-1)))

    def stored(self, name: str, value: torch.Tensor) -> torch.Tensor:
        return self.layout.part(name, value)

    def visible(self, name: str, stored: torch.Tensor) -> torch.Tensor:
        visible: torch.Tensor = self.layout.visible(name, stored)
        return visible


def stand_in(parameter: ShardedParameter, owner: int) -> torch.Tensor:
    """What the optimizer holds between updates. It takes no memory."""
    return parameter.master().new_zeros(()).expand(parameter.shape if owner == dist.get_rank() else (0,))


@contextlib.contextmanager
def masters_in_place(optimizers: list[Optimizer], rows: Sequence[ShardRow]) -> Iterator[None]:
    """Inside, masters stand in the groups of the first optimizer, and the state of all is this rank's."""
    elsewhere = [
        (each, row.key, state)
        for row in rows
        for each in (optimizers if row.layout.is_elsewhere else ())
        if (state := each.state.get(row.key))
    ]
    substitute(optimizers, ((row.key, row.master, row.layout.to_local) for row in rows))
    try:
        yield
    finally:
        substitute(optimizers, ((row.master, row.key, row.layout.to_visible) for row in rows))
        for each, tensor, state in elsewhere:
            each.state[tensor] = state

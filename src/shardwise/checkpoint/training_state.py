"""A sharded model and its optimizer, by the names that a checkpoint uses."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise.checkpoint.stored import Member
from shardwise.errors import CheckpointError
from shardwise.offload.stores import Store
from shardwise.optim.whole import ShardRow
from shardwise.platforms.pytorch.parameter import link_of
from shardwise.sharding.model import ShardedModel, Slot


def plain_name(key: str) -> str:
    """Compiling a module must not change what its tensors are called."""
    return key.replace("_orig_mod.", "")


def first_element(slot: Slot) -> int:
    """Where in the parameter this rank's part begins."""
    layout = slot.buffer.layout
    return int(layout.state.within(layout.slots[slot.index]).start)


@dataclass(frozen=True)
class Held:
    """The part of a parameter that this rank keeps optimizer state for: a run of it, all of it, or nothing."""

    master: torch.Tensor
    """As it stands in the optimizer. Only its shape and dtype count."""
    start: int
    store: Store


class TrainingState:
    def __init__(
        self,
        module: nn.Module,
        sharded: ShardedModel,
        optimizer: Optimizer | None,
        scheduler: Any,
        rows: Iterable[ShardRow] = (),
        moments: torch.dtype | None = None,
    ) -> None:
        """`rows` are an engine's. `moments` is set if their state has a dtype other than that of the masters."""
        self.module = module
        self.sharded = sharded
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.moments = moments
        self._rows = {id(row.master): row for row in rows}
        self.slots: dict[str, Slot] = {}
        """Under every name, tied ones included."""
        self.buffers: dict[str, torch.Tensor] = {}
        """With the parameters that `fully_shard` was told to ignore. Each rank has its own."""
        self.extras: dict[str, Any] = {}
        """What else the model's state dict holds, under its own keys."""
        own_buffers = set(map(id, module.buffers()))
        for key, value in module.state_dict(keep_vars=True).items():
            if slot := self._slot(value):
                self.slots[plain_name(key)] = slot
            elif id(value) in own_buffers or isinstance(value, nn.Parameter):
                self.buffers[plain_name(key)] = value
            else:
                self.extras[key] = value
        self.names: dict[Slot, str] = {}
        for name, slot in self.slots.items():
            self.names.setdefault(slot, name)
        for slot in sharded.slots.values():
            if slot not in self.names:  # a state dict hook has dropped or replaced it
                self.names[slot] = name = plain_name(slot.parameter.name)
                self.slots[name] = slot
                self.extras.pop(slot.parameter.name, None)
        self.groups: list[list[Member]] = []
        self.held: dict[Slot, Held] = {}
        """Of the parameters that the optimizer trains."""
        self.ignored: dict[str, Held] = {}
        """What it trains that is not sharded."""
        for group in optimizer.param_groups if optimizer else ():
            self.groups.append([self._enrol(tensor) for tensor in group["params"]])

    def optimizer_classes(self) -> list[str]:
        return [kind.__name__ for kind in type(self.optimizer).__mro__ if kind not in (Optimizer, object)]

    def read_state(self, held: Held) -> Mapping[str, Any]:
        """This rank's optimizer state for one parameter. Checkpoints read it nowhere else."""
        assert self.optimizer
        state: Mapping[str, Any] = self.optimizer.state.get(held.master, {})
        return state

    def write_state(self, held: Held, state: Mapping[str, Any]) -> None:
        """Replace it. Checkpoints write it nowhere else."""
        assert self.optimizer
        self.optimizer.state.pop(held.master, None)
        if state:
            self.optimizer.state[held.master] = dict(state)

    def read_extras(self) -> dict[str, Any] | None:
        """What the optimizer keeps for itself as a whole, such as MADGRAD's count of steps."""
        optimizer = self.optimizer
        if optimizer is None:
            return None
        for value in vars(optimizer).values():
            held = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
            if any(isinstance(inner, Optimizer) and inner.state is not optimizer.state for inner in held):
                raise CheckpointError(f"{type(optimizer).__name__} holds another optimizer, whose state would be lost")
        state = {key: value for key, value in optimizer.state.items() if not isinstance(key, torch.Tensor)}
        entries = {key: value for key, value in optimizer.state_dict().items() if key not in ("state", "param_groups")}
        return {"state": state, "entries": entries} if state or entries else None

    def write_extras(self, extras: Mapping[str, Any]) -> None:
        """This may replace the optimizer's group dicts."""
        assert self.optimizer
        kept = dict(self.optimizer.state)
        if extras["entries"]:  # with no state, which torch would copy
            self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": {}, **extras["entries"]})
        for key, value in extras["state"].items():
            both_tensors = isinstance(value, torch.Tensor) and isinstance(kept.get(key), torch.Tensor)
            kept[key] = value.to(kept[key].device) if both_tensors else value
        self.optimizer.state.update(kept)

    def _slot(self, value: Any) -> Slot | None:
        link = link_of(value) if isinstance(value, torch.Tensor) else None
        if link and link.owner is not self.sharded:
            raise CheckpointError(f"{link.name} is sharded apart from the rest; shard the whole model as one")
        return self.sharded.slots[link] if link else None

    def _enrol(self, tensor: torch.Tensor) -> Member:
        row = self._rows.get(id(tensor))
        if slot := row.slot if row else self._slot(tensor):
            if slot.parameter.trainable:
                start = first_element(slot) if row is None or row.owner is None else 0
                self.held[slot] = Held(tensor, start, row.store if row else Store(tensor.device))
            return Member(self.names[slot], slot.parameter.shape, slot.parameter.trainable)
        name = next((name for name, known in self.buffers.items() if known is tensor), None)
        if name is None:
            raise CheckpointError(
                f"the optimizer holds a tensor of shape {list(tensor.shape)} that is not a parameter of this model"
            )
        self.ignored[name] = Held(tensor, 0, Store(tensor.device))
        return Member(name, tuple(tensor.shape), tensor.requires_grad)

"""A sharded model and its optimizer, by the names that a checkpoint uses."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise.checkpoint.regions import Box, Region
from shardwise.checkpoint.stored import Checkpoint, Member
from shardwise.distributed.coordinator import digest
from shardwise.errors import CheckpointError
from shardwise.offload.stores import Store
from shardwise.optim.shards import OptimizerShards
from shardwise.optim.state import StateLayout, share_outlines, state_dict_as_stored
from shardwise.sharding.boxes import Boxes
from shardwise.sharding.cut import BoxedCut
from shardwise.sharding.model import ShardedModel
from shardwise.sharding.parameter import ShardedParameter, sharded_parameter
from shardwise.torch_internals import COMPILED_PREFIX


def plain_name(key: str) -> str:
    """Compiling a module must not change what its tensors are called."""
    return key.replace(COMPILED_PREFIX, "")


def region_of(parameter: ShardedParameter) -> Region:
    """Where this rank's masters lie in the tensor that a checkpoint holds."""
    cut, whole = parameter.state_cut(), _script_region(parameter)
    if isinstance(cut, BoxedCut):
        return Region(whole.shape, cut.own_in_box.start, cut.own_in_box.stop, _own_box(cut.boxes))
    return Region(whole.shape, cut.own.start, cut.own.stop, whole.box)


def _script_region(parameter: ShardedParameter) -> Region:
    """Where all of the script's tensor lies in it."""
    division = parameter.spec.division
    if division.boxes and division.script_holds_box and not division.stored_as:
        return Region.whole(division.boxes.shape, _own_box(division.boxes))
    return Region.whole(parameter.shape)


def _own_box(boxes: Boxes) -> Box:
    return Box(boxes.dim, tuple(part for part in boxes.ranges[boxes.own] if part))


@dataclass(frozen=True)
class Held:
    """The part of a parameter that this rank keeps optimizer state for: a run of it, all of it, or nothing."""

    tensor: torch.Tensor
    """As it stands in the optimizer."""
    shape: tuple[int, ...]
    dtype: torch.dtype
    store: Store
    layout: StateLayout | None = None
    """None if it is not sharded."""

    @property
    def region(self) -> Region:
        """Of the state that has one value for each element, if it holds any."""
        if self.layout is None:
            return Region.whole(self.shape)
        return (region_of if self.layout.owner is None else _script_region)(self.layout.parameter)

    @property
    def count(self) -> int:
        return torch.Size(self.shape).numel()


class TrainingState:
    def __init__(
        self,
        module: nn.Module,
        sharded: ShardedModel,
        optimizer: Optimizer | None,
        scheduler: Any,
        shards: OptimizerShards | None = None,
        moments: torch.dtype | None = None,
        first_names: Mapping[str, str] | None = None,
    ) -> None:
        """`shards` are an engine's. `moments` is set if its state has a dtype other than that of the masters.

        `first_names` gives the name in an earlier pipeline stage of a parameter that this one shares with it.
        """
        self.module = module
        self.sharded = sharded
        self.job = sharded.job
        """Of all ranks. The model's own coordinator joins only those of one pipeline stage."""
        self.stages = self.job.size // sharded.coordinator.size
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.moments = moments
        self._shards = shards
        self.parameters: dict[str, ShardedParameter] = {}
        """Under every name, tied ones included."""
        self.buffers: dict[str, torch.Tensor] = {}
        """With the parameters that `fully_shard` was told to ignore. Each rank has its own."""
        self.extras: dict[str, Any] = {}
        """What else the model's state dict holds, under its own keys."""
        own_buffers = set(map(id, module.buffers()))
        for key, value in module.state_dict(keep_vars=True).items():
            if parameter := self._parameter(value):
                name = parameter.spec.division.stored_as or plain_name(key)
                self.parameters[(first_names or {}).get(name, name)] = self.parameters[name] = parameter
            elif (id(value) in own_buffers or isinstance(value, nn.Parameter)) and value.layout == torch.strided:
                self.buffers[plain_name(key)] = value
            else:
                self.extras[key] = value
        self.names: dict[ShardedParameter, str] = {}
        for name, parameter in self.parameters.items():
            self.names.setdefault(parameter, name)
        for parameter in sharded.parameters:
            if parameter not in self.names:  # a state dict hook has dropped or replaced it
                self.names[parameter] = name = parameter.spec.division.stored_as or plain_name(parameter.name)
                if name in self.buffers:
                    raise CheckpointError(f"{name} was replaced after the model was sharded; call initialize again")
                self.parameters[name] = parameter
                self.extras.pop(parameter.name, None)
        self.buffer_writers: dict[str, int] = {}
        """The rank that saves a buffer, where that is not the stage's first."""
        self._rename_buffers_like_their_experts()
        self.groups: list[list[Member]] = []
        self.held: dict[ShardedParameter, Held] = {}
        """Of the parameters that the optimizer trains."""
        self.frozen: list[ShardedParameter] = []
        """The others that it holds."""
        self.ignored: dict[str, Held] = {}
        """What it trains that is not sharded."""
        for group in optimizer.param_groups if optimizer else ():
            self.groups.append([self._enrol(tensor) for tensor in group["params"]])

    def hold(self, parameter: ShardedParameter) -> None:
        """Make room for a parameter's masters and optimizer state, even if it is frozen."""
        self.sharded.gradients.start_keeping(parameter)
        layout = self._shards.layout_of(parameter) if self._shards else StateLayout(parameter)
        store = parameter.spec.storage.state_store
        self.held[parameter] = Held(parameter.tensor, layout.shape, parameter.master().dtype, store, layout)

    def is_arranged_like(self, checkpoint: Checkpoint) -> bool:
        """Each rank can go on from the records that the rank of its number saved."""
        return (checkpoint.ranks, len(checkpoint.stage_leaders)) == (self.job.size, self.stages)

    def own_part(self) -> dict[str, Any] | None:
        """Which part of a model that splits itself this is, and the records that may belong to that part alone."""
        divisions = [each.spec.division for each in self.sharded.parameters if each.spec.division.script_holds_box]
        part = digest([each.stored_as or repr(each.boxes and _own_box(each.boxes)) for each in divisions])
        if any(not each.stored_as for each in divisions):
            return {"part": part, "records": ["buffers", "extra_state"]}
        # An expert's buffers are stored under its own name.
        return {"part": part, "records": ["extra_state"]} if divisions and self.extras else None

    def group_order(self) -> list[str]:
        """A name from each group, as the model has it, which is the same on all ranks of a stage."""
        own = {name: parameter.name for parameter, name in self.names.items()}
        return [min((own.get(m.name, m.name) for m in group), default="") for group in self.groups]

    def optimizer_classes(self) -> list[str]:
        return [kind.__name__ for kind in type(self.optimizer).__mro__ if kind not in (Optimizer, object)]

    def read_state(self, held: Held) -> Mapping[str, Any]:
        """This rank's optimizer state for one parameter. Checkpoints read it nowhere else."""
        assert self.optimizer
        state: Mapping[str, Any] = self.optimizer.state.get(held.tensor, {})
        return held.layout.to_local(state) if held.layout else state

    def write_state(self, held: Held, state: Mapping[str, Any]) -> None:
        """Replace it. Checkpoints write it nowhere else."""
        assert self.optimizer
        self.optimizer.state.pop(held.tensor, None)
        if state:
            self.optimizer.state[held.tensor] = held.layout.to_visible(state) if held.layout else dict(state)

    def finish_loading(self) -> None:
        """All ranks must be here."""
        self.sharded.publish()
        if self.optimizer:
            share_outlines(self.optimizer, [held.layout for held in self.held.values() if held.layout])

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
        entries = {
            key: value for key, value in state_dict_as_stored(optimizer).items() if key not in ("state", "param_groups")
        }
        return {"state": state, "entries": entries} if state or entries else None

    def write_extras(self, extras: Mapping[str, Any]) -> None:
        """This may replace the optimizer's group dicts."""
        assert self.optimizer
        kept = dict(self.optimizer.state)
        if extras["entries"]:  # with no state, which torch would copy
            type(self.optimizer).load_state_dict(
                self.optimizer, {**state_dict_as_stored(self.optimizer), "state": {}, **extras["entries"]}
            )
        for key, value in extras["state"].items():
            both_tensors = isinstance(value, torch.Tensor) and isinstance(kept.get(key), torch.Tensor)
            kept[key] = value.to(kept[key].device) if both_tensors else value
        self.optimizer.state.update(kept)

    def _rename_buffers_like_their_experts(self) -> None:
        renamed: dict[str, tuple[str, int]] = {}
        for parameter in self.sharded.parameters:
            own, division = plain_name(parameter.name).split("."), parameter.spec.division
            if division.boxes and division.stored_as and (stored := division.stored_as.split(".")) != own:
                while own[-1] == stored[-1]:
                    own, stored = own[:-1], stored[:-1]
                renamed[".".join(own)] = ".".join(stored), division.boxes.holders[division.boxes.own][0]
        buffers, self.buffers = self.buffers, {}
        for name, buffer in buffers.items():
            if module := next((module for module in renamed if name.startswith(f"{module}.")), None):
                name = renamed[module][0] + name.removeprefix(module)
                self.buffer_writers[name] = renamed[module][1]
            self.buffers[name] = buffer

    def _parameter(self, value: Any) -> ShardedParameter | None:
        parameter = sharded_parameter(value) if isinstance(value, torch.Tensor) else None
        if parameter and parameter.model is not self.sharded:
            raise CheckpointError(f"{parameter.name} is sharded apart from the rest; shard the whole model as one")
        return parameter

    def _enrol(self, tensor: torch.Tensor) -> Member:
        if parameter := self._parameter(tensor):
            self.hold(parameter) if parameter.trainable else self.frozen.append(parameter)
            return Member(self.names[parameter], parameter.shape, parameter.trainable)
        name = next((name for name, known in self.buffers.items() if known is tensor), None)
        if name is None:
            raise CheckpointError(
                f"the optimizer holds a tensor of shape {list(tensor.shape)} that is not a parameter of this model"
            )
        self.ignored[name] = Held(tensor, tuple(tensor.shape), tensor.dtype, Store(tensor.device))
        return Member(name, tuple(tensor.shape), tensor.requires_grad)

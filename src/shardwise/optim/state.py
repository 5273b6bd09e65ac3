"""An optimizer's state for sharded parameters, as the script sees it and as this rank stores it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from shardwise.errors import UsageError
from shardwise.sharding.parameter import ShardedParameter
from shardwise.sharding.tensors.gathered import WholeCopy
from shardwise.sharding.tensors.operands import flatten, replace
from shardwise.sharding.tensors.sharded import ShardedTensor, as_plain
from shardwise.sharding.tensors.shards import Shard

# torch's optimizers keep one of each for a whole parameter. For a scalar parameter their shape does not show that.
SCALAR_STATE = frozenset({"step", "mu_product", "eta", "mu"})
_AS_STORED = "_shardwise_as_stored"


@dataclass(eq=False)
class StateLayout:
    """Where one parameter's optimizer state lies: cut like its masters, or else all on the rank that is its `owner`."""

    parameter: ShardedParameter
    owner: int | None = None

    def __post_init__(self) -> None:
        self.cut = self.parameter.state_cut()
        self.is_elsewhere = self.owner not in (None, dist.get_rank())
        owned = (0,) if self.is_elsewhere else self.parameter.shape
        self.shape = tuple(self.parameter.master().shape) if self.owner is None else owned
        """Of this rank's part of a tensor that has one value for each element."""

    def to_local(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """What this rank stores of state that is whole, sharded in any way, or already this rank's."""
        if self.owner is not None:
            local = {key: replace(value, torch.Tensor, self._owners) for key, value in state.items()}
            return {} if self.is_elsewhere else local
        return {
            key: self.part(key, value) if isinstance(value, torch.Tensor) else value for key, value in state.items()
        }

    def to_visible(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """The reverse: what the script finds in `optimizer.state`."""
        return {key: self.visible(key, value) for key, value in state.items()}

    def outline(self, state: Mapping[str, Any]) -> Any:
        """Local state without the values of its arrays, for JSON."""
        return _outline(dict(state))

    def from_outline(self, outline: Any) -> dict[str, Any]:
        """The visible state of a rank that stores none of it."""

        def array(key: str, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
            cut = self.cut if self.owner is None else self.cut.owned_by(self.owner, tuple(shape))
            return ShardedTensor.of(Shard(self._name(key), cut, self.parameter.master().new_empty(0, dtype=dtype)))

        return {key: _from_outline(value, key, array) for key, value in outline["dict"].items()}

    def _name(self, key: str) -> str:
        return f"{key} of {self.parameter.name}"

    def visible(self, key: str, value: Any) -> Any:
        """One entry of `to_visible`."""
        if self.cut.is_whole:
            return value
        if self.owner is not None:
            return replace(value, torch.Tensor, lambda tensor: self._owned(key, tensor))
        if isinstance(value, torch.Tensor) and value.shape == self.shape and key not in SCALAR_STATE:
            return ShardedTensor.of(Shard(self._name(key), self.cut, value.contiguous()))
        return value

    def _owned(self, key: str, tensor: torch.Tensor) -> torch.Tensor:
        assert self.owner is not None
        if not tensor.dim():
            return tensor
        cut = self.cut.owned_by(self.owner, tuple(tensor.shape))
        return ShardedTensor.of(Shard(self._name(key), cut, tensor.contiguous()))

    def _owners(self, tensor: torch.Tensor) -> torch.Tensor:
        assert self.owner is not None
        if _is_plain_shard(tensor) and tensor.shard.cut == self.cut.owned_by(self.owner, tuple(tensor.shape)):
            local: torch.Tensor = tensor.shard.local
            return local if self.is_elsewhere or local.shape == tensor.shape else local.view(tensor.shape)
        return as_plain(tensor) if hasattr(tensor, "full_tensor") else tensor

    def part(self, key: str, value: torch.Tensor) -> torch.Tensor:
        """One entry of `to_local`, where there is no owner."""
        if _is_plain_shard(value) and (value.shard.cut is self.cut or value.shard.cut == self.cut):
            local: torch.Tensor = value.shard.local
            return local if local.shape == self.shape else local.view(self.shape)
        if key in SCALAR_STATE:
            return value
        if hasattr(value, "full_tensor"):
            value = as_plain(value)
        if value.shape != self.cut.shape or self.cut.is_whole:
            return value
        return self.cut.part_of(value).to(self.parameter.master().device, copy=True).view(self.shape)

    def require_fit(self, state: Mapping[str, Any]) -> None:
        """Raise unless each array is whole, or has the shape of this rank's part."""
        shapes = {tuple(value.shape) for value in state.values() if isinstance(value, torch.Tensor) and value.dim()}
        if self.owner is None and not self.cut.is_whole and shapes - {self.shape, self.cut.shape}:
            raise UsageError("this optimizer state was saved by another rank, or with another stage or rank count")


def _is_plain_shard(tensor: Any) -> TypeGuard[ShardedTensor]:
    return isinstance(tensor, ShardedTensor) and tensor.geometry is None and type(tensor.shard) is Shard


def share_outlines(optimizer: Optimizer, layouts: Iterable[StateLayout]) -> None:
    """Show each parameter's state on the ranks that store none of it too. All ranks must be here."""
    sources = {
        layout: layout.cut.first_holder() if layout.owner is None else layout.owner
        for layout in layouts
        if not layout.cut.is_whole
    }
    if not sources:
        return
    model = next(iter(sources)).cut.model
    own = {
        layout.parameter.number: layout.outline(state)
        for layout, source in sources.items()
        if source == dist.get_rank() and (state := optimizer.state.get(layout.parameter.tensor))
    }
    everyone = model.coordinator.share_json(own)
    for layout, source in sources.items():
        if source != dist.get_rank() and 0 in layout.shape:
            optimizer.state.pop(layout.parameter.tensor, None)
            if outline := everyone[model.groups.ranks.index(source)].get(str(layout.parameter.number)):
                optimizer.state[layout.parameter.tensor] = layout.from_outline(outline)


def _outline(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        is_array = isinstance(value, ShardedTensor) or value.dim()
        return {"array": [list(value.shape), dtype]} if is_array else {"number": [value.real.item(), dtype]}
    if isinstance(value, dict):
        return {"dict": {str(key): _outline(item) for key, item in value.items()}}
    if isinstance(value, list | tuple):
        return [_outline(item) for item in value]
    return value if isinstance(value, int | float | str) else None


def _from_outline(outline: Any, key: str, array: Callable[[str, list[int], torch.dtype], torch.Tensor]) -> Any:
    if isinstance(outline, list):
        return [_from_outline(item, key, array) for item in outline]
    if not isinstance(outline, dict):
        return outline
    if "dict" in outline:
        return {name: _from_outline(item, key, array) for name, item in outline["dict"].items()}
    ((kind, (value, dtype)),) = outline.items()
    if kind == "array":
        return array(key, value, getattr(torch, dtype))
    return torch.tensor(value, dtype=getattr(torch, dtype), device="cpu")


def whole_on_cpu(tensor: ShardedTensor) -> torch.Tensor:
    return WholeCopy.gather(tensor.shard, torch.device("cpu")).view()


def gather_in_state_dicts(optimizer: Optimizer, gather: Callable[[ShardedTensor], torch.Tensor] = whole_on_cpu) -> None:
    """From now on its `state_dict` holds whole tensors, which any one rank can save. All ranks must then call that."""

    def join(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        if vars(optimizer)[_AS_STORED] or "state" not in state_dict:
            return
        tensors = sorted(flatten(state_dict["state"], ShardedTensor), key=lambda tensor: tensor.shard.name)
        wholes = {id(t): gather(t) if t.geometry is None else t.full_tensor().cpu() for t in tensors}
        state_dict["state"] = replace(state_dict["state"], ShardedTensor, lambda tensor: wholes[id(tensor)])

    if _AS_STORED not in vars(optimizer):
        vars(optimizer)[_AS_STORED] = False
        optimizer.register_state_dict_post_hook(join, prepend=True)


def state_dict_as_stored(optimizer: Optimizer) -> dict[str, Any]:
    """Its `state_dict`, with nothing gathered."""
    if _AS_STORED not in vars(optimizer):
        return optimizer.state_dict()
    vars(optimizer)[_AS_STORED] = True
    try:
        return optimizer.state_dict()
    finally:
        vars(optimizer)[_AS_STORED] = False

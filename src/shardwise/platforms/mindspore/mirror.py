"""A torch module with a Cell's names, shapes and memory, which is all that optimizers and checkpoints see of it."""

import functools
from typing import Any

import mindspore as ms
import torch
from torch import nn

from shardwise.errors import ConfigError
from shardwise.platforms.mindspore import runtime
from shardwise.precision.policy import KEEPS_STATISTICS
from shardwise.sharding.parameter import sharded_parameter
from shardwise.torch_internals import buffers_of, children_of, parameters_of, unsaved_buffers_of

BF16_REFUSAL = "MindSpore cannot multiply bfloat16 matrices on a CPU; use fp16 or fp32"

# MindSpore keeps these as frozen Parameters. Each rank has values of its own, so they cannot be sharded.
_STATISTICS = {"moving_mean", "moving_variance", "running_mean", "running_var", "num_batches_tracked"}


class Mirror(nn.Module):
    cell: Any

    def train(self, mode: bool = True) -> "Mirror":
        self.cell.set_train(mode)
        return self


class Mirroring:
    """Holds no values of its own, so it can be made again at any time."""

    def __init__(self, cell: Any) -> None:
        runtime.wait()
        self.originals: dict[torch.Tensor, Any] = {}
        self._made: dict[int, Any] = {}
        self.module = self._module(cell)

    def counterpart(self, original: Any) -> Any:
        """None for what is not part of the Cell."""
        return self._made.get(id(original))

    def share_buffers(self) -> None:
        """Point the Cell's buffers at the mirror's memory, where that is not theirs already."""
        for buffer in self.module.buffers():
            if buffer.numel() and buffer.data_ptr() != runtime.address(self.originals[buffer]):
                self.originals[buffer].data = runtime.viewed_by_mindspore(buffer)

    def _module(self, cell: Any) -> Mirror:
        if (module := self.counterpart(cell)) is not None:
            return module  # type: ignore[no-any-return]
        kind: type = type(cell)
        module = self._made[id(cell)] = _mirror_class(kind)()
        # The tables are filled directly, since a Cell allows names that torch does not.
        vars(module).update(cell=cell, config=vars(cell).get("config"))
        for name, weight in cell._params.items():
            if weight is not None and name in _STATISTICS and not weight.requires_grad:
                buffers_of(module)[name] = self._tensor(name, weight, is_buffer=True)
                vars(module)[KEEPS_STATISTICS] = True
            elif weight is not None:
                parameters_of(module)[name] = self._tensor(name, weight, is_buffer=False)
        for name, buffer in cell._buffers.items():
            if buffer is not None:
                buffers_of(module)[name] = self._tensor(name, buffer, is_buffer=True)
        unsaved_buffers_of(module).update(cell._non_persistent_buffers_set)
        children_of(module).update(
            {name: self._module(child) for name, child in cell._cells.items() if child is not None}
        )
        return module

    def _tensor(self, name: str, original: Any, *, is_buffer: bool) -> Any:
        if (tensor := self.counterpart(original)) is not None:
            return tensor
        if original.dtype == ms.bfloat16:
            raise ConfigError(f"{name} is bfloat16, and {BF16_REFUSAL}")
        if original.is_meta:
            raise ConfigError(f"{name} is on the meta device; a Cell must have its values before initialize")
        if parameter := sharded_parameter(original):
            tensor = parameter.tensor
        else:
            if original.has_init:
                original.init_data()
            tensor = runtime.viewed_by_torch(original)
            tensor = tensor if is_buffer else nn.Parameter(tensor, requires_grad=False)
        if not is_buffer:
            tensor.requires_grad = original.requires_grad and tensor.is_floating_point()
        self._made[id(original)], self.originals[tensor] = tensor, original
        return tensor


@functools.cache
def _mirror_class(kind: Any) -> type[Mirror]:
    """Units are chosen from a module's class: whether it is a container, and whether it has a forward."""
    is_container = issubclass(kind, ms.nn.CellList | ms.nn.CellDict | ms.nn.SequentialCell)
    methods = {"generate": "generate", "get_extra_state": "get_extra_state", "set_extra_state": "set_extra_state"}
    if not issubclass(kind, ms.nn.CellList | ms.nn.CellDict):
        methods["forward"] = "construct"
    namespace = {
        ours: _delegate(kind, theirs)
        for ours, theirs in methods.items()
        if getattr(kind, theirs, None) is not getattr(ms.nn.Cell, theirs, None)
    }
    if is_container:
        namespace.setdefault("forward", nn.Module.forward)
    return type(kind.__name__, (Mirror, nn.Sequential) if is_container else (Mirror,), namespace)


def _delegate(kind: Any, name: str) -> Any:
    @functools.wraps(getattr(kind, name))
    def method(self: Mirror, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.cell, name)(*args, **kwargs)

    return method

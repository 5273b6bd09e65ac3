"""A MindSpore parameter in a sharded model. It and its mirror always view the same memory."""

import weakref
from typing import TYPE_CHECKING, Any

import mindspore as ms
import torch
from torch import nn

from shardwise.errors import UsageError
from shardwise.platforms.mindspore import runtime
from shardwise.platforms.mindspore.resharded import sharded_class
from shardwise.sharding.flat_buffer import FlatBuffer
from shardwise.sharding.parameter import ShardedParameter, require_same_kind
from shardwise.sharding.spec import ParameterSpec
from shardwise.sharding.tensors.parameters import HANDLE
from shardwise.sharding.unit import Unit

if TYPE_CHECKING:
    from shardwise.platforms.mindspore.platform import CellPlatform


class CellParameter(ShardedParameter):
    def __init__(
        self,
        name: str,
        tensor: nn.Parameter,
        spec: ParameterSpec,
        weight: Any,
        platform: "CellPlatform",
        *,
        trainable: bool,
    ) -> None:
        super().__init__(name, tensor, spec, trainable=trainable)
        self.weight = weight
        self._platform = platform
        self._plain_weight_class: type = getattr(type(weight), "plain_class", type(weight))
        self._nothing: Any = None
        self._weight_hook: Any = None

    def place(self, unit: Unit, buffer: FlatBuffer, index: int) -> None:
        super().place(unit, buffer, index)
        setattr(self.weight, HANDLE, self)
        if self.trainable:
            self._hook_weight()

    def hook_last(self) -> None:
        """A hook that the user has added after ours would see no gradient, and its result would be lost."""
        if self._weight_hook is None:  # it has been unfrozen
            self._hook_weight()
        elif len(self.weight.hooks()) > 1:
            self._weight_hook.remove()
            self._hook_weight()

    def let_go(self) -> None:
        super().let_go()
        if self._weight_hook:
            self._weight_hook.remove()

    def bind(self, view: torch.Tensor) -> None:
        super().bind(view)
        self.expects_edits = self.unit.reshards  # MindSpore's in-place operations leave no trace
        self._point_weight_at(self.lend(view))

    def lend(self, view: torch.Tensor) -> Any:
        self._platform.lent[view.data_ptr()] = self
        return runtime.viewed_by_mindspore(view)

    def fetch(self, *, writable: bool) -> Any:
        """The full weights, outside autograd."""
        if self.is_bound:
            return self.lend(self.view())
        runtime.wait()
        return self.lend(self.model.borrow([self], writable=writable)[0])

    def displaced(self) -> torch.Tensor | None:
        bound = self._bound_to
        if bound is None or not bound.numel() or runtime.address(self.weight) == bound.data_ptr():
            return super().displaced()
        value = runtime.viewed_by_torch(self.weight)
        require_same_kind(self.name, bound, value)
        return value

    def reclaim(self) -> None:
        if self.displaced() is not None and self._bound_to is not None:
            super().reclaim()
            self._point_weight_at(self.lend(self._bound_to))

    def unbind(self) -> None:
        super().unbind()
        dtype = self.spec.storage.dtypes.compute
        if self._nothing is None:
            fill = torch.full((1,) * len(self.shape), float("nan") if dtype.is_floating_point else 0, dtype=dtype)
            self._nothing = runtime.viewed_by_mindspore(fill)
            self._nothing = self._nothing.broadcast_to(self.shape) if self.shape else self._nothing
        self._point_weight_at(self._nothing)
        self.weight.__class__ = sharded_class(self._plain_weight_class)

    def _hook_weight(self) -> None:
        take = weakref.WeakMethod(self._take_weight_gradient)
        self._weight_hook = self.weight.register_hook(lambda gradient: (method := take()) and method(gradient))

    def _point_weight_at(self, memory: Any) -> None:
        runtime.wait()
        self.weight.__class__ = self._plain_weight_class
        self.weight.data = memory

    def _take_weight_gradient(self, gradient: Any) -> Any:
        platform = self._platform
        if not platform.in_backward():
            if platform.differentiating:  # a derivative that is part of the loss
                return None
            raise UsageError(
                f"the gradient of {self.name} would not be reduced over the ranks; "
                "call engine.forward_backward in place of value_and_grad"
            )
        value = runtime.viewed_by_torch(gradient)
        if self not in platform.unreached or value.any():  # MindSpore makes up zeros, which would decay the weight
            # Not ours to give away: a custom backward or a hook may return memory that it writes to again.
            # NumPy makes the copy, because torch's aligned blocks would fragment the heap.
            self.receive_gradient(torch.from_numpy(value.numpy().copy()))
        return ms.Tensor(0, gradient.dtype)  # what MindSpore keeps until backward ends

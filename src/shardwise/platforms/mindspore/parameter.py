"""A MindSpore parameter behind the seam. It and its mirror always view the same memory."""

import weakref
from collections.abc import Callable
from typing import Any

import mindspore as ms
import torch
from torch import nn

from shardwise.errors import UsageError
from shardwise.platforms.mindspore import runtime
from shardwise.platforms.mindspore.resting import resting_class
from shardwise.platforms.pytorch.parameter import TorchParameter
from shardwise.platforms.pytorch.resting import LINK, require_same_kind


class CellParameter(TorchParameter):
    def __init__(self, name: str, tensor: nn.Parameter, weight: Any, *, trainable: bool) -> None:
        super().__init__(name, tensor, trainable=trainable)
        self.weight = weight
        self._awake_weight_class: type = getattr(type(weight), "awake_class", type(weight))
        self._nothing: Any = None
        self._weight_hook: Any = None

    def attach(self, owner: Any, on_gradient: Callable[[torch.Tensor], None]) -> None:
        super().attach(owner, on_gradient)
        setattr(self.weight, LINK, self)
        if self.trainable:
            self._hook_weight()

    def hook_last(self) -> None:
        """A hook that the user has added after ours would see no gradient, and its result would be lost."""
        if len(self.weight.hooks()) > 1:
            self._weight_hook.remove()
            self._hook_weight()

    def detach(self) -> None:
        super().detach()
        if self._weight_hook:
            self._weight_hook.remove()

    def bind(self, view: torch.Tensor) -> None:
        super().bind(view)
        self._point_at(self.lend(view))

    def lend(self, view: torch.Tensor) -> Any:
        if self.owner:
            self.owner.platform.lent[view.data_ptr()] = self
        return runtime.viewed_by_mindspore(view)

    def fetch(self, *, writable: bool) -> Any:
        """The full weights, outside autograd."""
        slot = self.owner.slots[self]
        if self.owner.units[slot.unit].bound:
            return self.lend(slot.buffer.view(slot.index))
        runtime.wait()
        return self.lend(self.owner.borrow([slot], in_backward=self.owner.platform.in_backward(), writable=writable)[0])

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
            self._point_at(self.lend(self._bound_to))

    def rest(self, dtype: torch.dtype, device: torch.device) -> bool:
        super().rest(dtype, device)
        if self._nothing is None:
            fill = torch.full((1,) * len(self.shape), float("nan") if dtype.is_floating_point else 0, dtype=dtype)
            self._nothing = runtime.viewed_by_mindspore(fill)
            self._nothing = self._nothing.broadcast_to(self.shape) if self.shape else self._nothing
        self._point_at(self._nothing)
        self.weight.__class__ = resting_class(self._awake_weight_class)
        return True  # MindSpore's in-place operations leave no trace

    def _hook_weight(self) -> None:
        take = weakref.WeakMethod(self._take_weight_gradient)
        self._weight_hook = self.weight.register_hook(lambda gradient: (method := take()) and method(gradient))

    def _point_at(self, memory: Any) -> None:
        runtime.wait()
        self.weight.__class__ = self._awake_weight_class
        self.weight.data = memory

    def _take_weight_gradient(self, gradient: Any) -> Any:
        platform = self.owner.platform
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
            self._on_gradient(torch.from_numpy(value.numpy().copy()))
        return ms.Tensor(0, gradient.dtype)  # what MindSpore keeps until backward ends

"""A torch parameter behind the seam."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from shardwise.platforms.pytorch import graph
from shardwise.platforms.pytorch.resting import LINK, require_same_kind, resting_class


class TorchParameter:
    def __init__(self, name: str, tensor: nn.Parameter, *, trainable: bool) -> None:
        self.name = name
        self.tensor = tensor
        self.shape = tuple(tensor.shape)
        self.dtype = tensor.dtype
        self.trainable = trainable
        self.owner: Any = None
        self._awake_class = getattr(type(tensor), "awake_class", type(tensor))
        self._placeholder: torch.Tensor | None = None
        self._bound_to: torch.Tensor | None = None
        self._bound_at_version = 0
        self._gradient_hook: RemovableHandle | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a pickled parameter must not drag the engine along

    def attach(self, owner: Any, on_gradient: Callable[[torch.Tensor], None]) -> None:
        self._on_gradient = on_gradient
        # Weak, because the garbage collector cannot see a cycle that passes through autograd's hooks.
        take = weakref.WeakMethod(self._take_gradient)
        if previous := link_of(self.tensor):
            previous.detach()
        self.owner = owner
        setattr(self.tensor, LINK, self)
        if self.tensor.is_floating_point() or self.tensor.is_complex():
            # Frozen ones too, so that unfreezing one later does not go unnoticed.
            required, self.tensor.requires_grad = self.tensor.requires_grad, True
            self._gradient_hook = self.tensor.register_post_accumulate_grad_hook(
                lambda _: (method := take()) and method()
            )
            self.tensor.requires_grad = required

    def detach(self) -> None:
        if self._gradient_hook:
            self._gradient_hook.remove()

    def bind(self, view: torch.Tensor) -> None:
        self._view(view)
        self._bound_to, self._bound_at_version = view, self.tensor._version

    def displaced(self) -> torch.Tensor | None:
        if self._bound_to is None or self.tensor.data_ptr() == self._bound_to.data_ptr():
            return None
        require_same_kind(self.name, self._bound_to, self.tensor)
        return self.tensor.data

    def reclaim(self) -> None:
        if (value := self.displaced()) is not None and self._bound_to is not None:
            self.tensor.data = self._bound_to.copy_(value)

    def rest(self, dtype: torch.dtype, device: torch.device) -> bool:
        if self._placeholder is None:
            # NaN, so that code which slips past the guard fails aloud.
            fill = float("nan") if dtype.is_floating_point else 0
            self._placeholder = torch.full((), fill, dtype=dtype, device=device).expand(self.shape)
        written = self._bound_to is not None and self._bound_at_version != self.tensor._version
        self._bound_to = None
        self._view(self._placeholder)
        self.tensor.__class__ = resting_class(self._awake_class)
        return written

    def borrow(self, links: Sequence["TorchParameter"], *, writable: bool = True) -> list[torch.Tensor]:
        """The full weights of parameters that have the same owner as this one."""
        with graph.unobserved():
            if graph.in_backward():
                self.owner.platform.backward_is_running()
            slots = [self.owner.slots[link] for link in links]
            views: list[torch.Tensor] = self.owner.borrow(slots, in_backward=graph.in_backward(), writable=writable)
        return views

    def _take_gradient(self) -> None:
        gradient, self.tensor.grad = self.tensor.grad, None
        if gradient is not None:
            with graph.unobserved():
                self.owner.platform.backward_is_running()
                self._on_gradient(gradient.detach().to_dense())

    def _view(self, memory: torch.Tensor) -> None:
        self.tensor.__class__ = self._awake_class
        self.tensor.data = memory


def link_of(tensor: torch.Tensor) -> TorchParameter | None:
    """The handle of a parameter that Shardwise manages."""
    link: TorchParameter | None = getattr(tensor, LINK, None)
    return link

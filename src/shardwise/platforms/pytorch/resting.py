"""What a parameter is while its weights are spread over the ranks.

It keeps its true shape and dtype, over a single NaN. Any operation that needs its values fetches them first, so a
parent that reads a child's weight, a method other than `forward` and a moving average all see the real numbers.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from shardwise.errors import UsageError
from shardwise.platforms.pytorch import graph

LINK = "_shardwise"
"""The attribute that leads from a parameter to its `TorchParameter`."""

_PROPERTIES_WITH_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_NEED_NO_VALUES = {
    *("size", "numel", "nelement", "dim", "ndimension", "__len__", "element_size", "__dir__", "__hash__"),
    *("is_floating_point", "is_complex", "is_inference", "get_device", "_is_view", "_has_compatible_shallow_copy_type"),
    *("requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "grad", "backward"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
}


class Resting(nn.Parameter):
    awake_class: type[nn.Parameter]

    @classmethod
    @graph.never_compiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__", "__delete__"):
            needs_values = getattr(func.__self__, "__name__", "") in _PROPERTIES_WITH_VALUES  # type: ignore[attr-defined]
        else:
            needs_values = name not in _NEED_NO_VALUES
        if not needs_values:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name == "__set__":
            return _assign(*args)
        args, kwargs = _with_values((args, kwargs))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter of shape {tuple(self.shape)} and {self.dtype}, sharded across ranks"

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        copy, link = self._plain_copy(), getattr(self, LINK)
        link.owner.parameter_was_copied(link.name, copy)
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain_copy().__reduce_ex__(protocol)

    def _plain_copy(self) -> nn.Parameter:
        return nn.Parameter(self.detach().clone(), self.requires_grad)


@functools.cache
def resting_class(awake_class: type[nn.Parameter]) -> type[nn.Parameter]:
    return type(f"Resting{awake_class.__name__}", (Resting, awake_class), {"awake_class": awake_class})


def require_same_kind(name: str, kept: torch.Tensor, new: torch.Tensor) -> None:
    if (new.shape, new.dtype, new.device) != (kept.shape, kept.dtype, kept.device):
        raise UsageError(
            f"{name} is sharded as {list(kept.shape)}, {kept.dtype}, on {kept.device}, and cannot become "
            f"{list(new.shape)}, {new.dtype}, on {new.device}; resize, cast or move the model before it is sharded"
        )


def _assign(parameter: Resting, value: torch.Tensor) -> None:
    require_same_kind(getattr(parameter, LINK).name, parameter, value)
    getattr(parameter, LINK).owner.scheduler.release_idle()  # so that an earlier `data` keeps the old values
    with torch.no_grad():
        parameter.copy_(value)


def _with_values(arguments: Any) -> Any:
    by_owner: dict[Any, dict[int, Resting]] = {}
    for leaf in tree_leaves(arguments):
        if isinstance(leaf, Resting):
            by_owner.setdefault(getattr(leaf, LINK).owner, {})[id(leaf)] = leaf
    if not by_owner:
        raise UsageError("a sharded parameter was passed to torch inside a container other than a list, tuple or dict")
    values = {}
    for parameters in by_owner.values():
        links = [getattr(parameter, LINK) for parameter in parameters.values()]
        for (key, parameter), link, view in zip(parameters.items(), links, links[0].borrow(links), strict=True):
            values[key] = _StandIn.apply(parameter, [view])  # type: ignore[no-untyped-call]
            setattr(values[key], LINK, link)
    return tree_map_only(Resting, lambda parameter: values[id(parameter)], arguments)


class _StandIn(torch.autograd.Function):
    """The full weights, whose gradient flows to the parameter."""

    @staticmethod
    def forward(ctx: Any, parameter: nn.Parameter, view: list[torch.Tensor]) -> torch.Tensor:
        # `data` has a version counter of its own. The buffer's would move with every parameter in it.
        return view[0].data

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None

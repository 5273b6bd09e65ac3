"""Wrap a method of one module, leaving its class and every other instance alone."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class WrappedMethod:
    """Unlike a forward hook, this sees direct calls of `forward` and can clean up after any exception."""

    def __init__(self, module: nn.Module, name: str, around: Around) -> None:
        self._inner = getattr(module, name)
        functools.update_wrapper(self, self._inner, updated=())
        self._attributes = vars(module)
        self._name = name
        self._around: Around | None = around
        self._was_overridden = name in self._attributes
        self._attributes[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._inner, args, kwargs) if self._around else self._inner(*args, **kwargs)

    def remove(self) -> None:
        self._around = None  # someone may have wrapped this in turn
        if self._attributes.get(self._name) is self:
            del self._attributes[self._name]
            if self._was_overridden:
                self._attributes[self._name] = self._inner

    # A copy of the module, or a pickled one, is a plain module again.
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._inner, memo)

    def __reduce__(self) -> Any:
        return self._inner.__reduce__()


def replace_innermost(module: nn.Module, name: str, change: Callable[[Any], Any]) -> None:
    """Change the method itself, inside all our wrappers."""
    holder, key = module, name
    while isinstance(getattr(holder, key), WrappedMethod):
        holder, key = getattr(holder, key), "_inner"
    setattr(holder, key, change(getattr(holder, key)))

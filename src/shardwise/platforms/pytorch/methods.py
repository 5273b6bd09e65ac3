"""Wrap a method of one module, leaving its class and every other instance alone."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardwise.sharding.platform import Around


class WrappedMethod:
    """Unlike a forward hook, this sees direct calls of `forward` and can clean up after any exception."""

    yields_to_compiler = False
    """Set if `around` also wraps the compiled call, so that it can be left out of the graph."""

    def __init__(self, module: object, name: str, around: Around) -> None:
        self._inner = getattr(module, name)
        functools.update_wrapper(self, self._inner, updated=())
        self._attributes = vars(module)
        self._name = name
        self._around: Around | None = around
        self.replaced = self._attributes.get(name)
        """What the instance itself had under that name."""
        self._attributes[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._around is None or (self.yields_to_compiler and torch.compiler.is_compiling()):
            return self._inner(*args, **kwargs)
        return self._around(self._inner, args, kwargs)

    def remove(self) -> None:
        self._around = None  # someone may have wrapped this in turn
        if self._attributes.get(self._name) is self:
            del self._attributes[self._name]
            if self.replaced is not None:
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

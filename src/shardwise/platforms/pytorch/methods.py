"""Wrap a method of one module, leaving its class and every other instance alone."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardwise import torch_internals as internals
from shardwise.sharding.platform import Around


class WrappedMethod:
    """Unlike a forward hook, this sees direct calls of `forward` and can clean up after any exception."""

    def __init__(self, module: object, name: str, around: Around) -> None:
        self._inner = getattr(module, name)
        while isinstance(self._inner, WrappedMethod) and self._inner._around is None:  # or they would pile up
            self._inner = self._inner._inner
        functools.update_wrapper(self, self._inner, updated=())
        self._attributes = vars(module)
        self._name = name
        self._around: Around | None = around
        self.replaced = self._attributes.get(name)
        """What the instance itself had under that name."""
        self._attributes[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """If `torch.compile` starts here, it compiles the method and leaves `around` alone."""
        if self._around is None:
            return self._inner(*args, **kwargs)
        if torch.compiler.is_compiling():
            return self._around(self._inner, args, kwargs)
        compiler = internals.set_compiler(None)
        try:
            inner = self._inner if compiler is None else functools.partial(_with_compiler, compiler, self._inner)
            return self._around(inner, args, kwargs)
        finally:
            internals.set_compiler(compiler)

    def retire(self) -> Around:
        """Leave it without effect, for whoever still holds it. Returns what it ran."""
        around, self._around = self._around, None
        assert around
        return around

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


def _with_compiler(compiler: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # The compiler passes over torch's own modules unless other code calls them.
    is_torchs = inspect.ismethod(method) and method.__module__.startswith("torch.nn.")
    before = internals.set_compiler(compiler)
    try:
        return _call(method, *args, **kwargs) if is_torchs else method(*args, **kwargs)
    finally:
        internals.set_compiler(before)


def _call(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs)


internals.leave_uncompiled(WrappedMethod.__call__, with_callees=False)


class Wrappers:
    """All the wrappers of one model."""

    def __init__(self) -> None:
        self._chains: dict[tuple[Any, str], list[WrappedMethod]] = {}
        self._forwards: dict[nn.Module, list[WrappedMethod]] = {}

    def add(self, module: nn.Module, method: str, around: Around, kind: type[WrappedMethod] = WrappedMethod) -> None:
        """Outside those that it has already."""
        chain = self._chains.setdefault((id(module), method), [])
        chain.append(kind(module, method, around))
        if method == "forward" and isinstance(module, nn.Module):
            self._forwards[module] = chain
            internals.compile_from_forward(module)

    def mend(self) -> None:
        """Wrap any `forward` again that has been assigned since."""
        for module, chain in self._forwards.items():
            if module.forward is not chain[-1] and not _leads_to(module.forward, chain[-1]):
                arounds = [wrapper.retire() for wrapper in chain]
                chain[:] = [WrappedMethod(module, "forward", around) for around in arounds]

    def remove(self) -> None:
        self._forwards.clear()
        while self._chains:
            for wrapper in reversed(self._chains.popitem()[1]):
                wrapper.remove()


def _leads_to(method: Any, wrapper: WrappedMethod) -> bool:
    while isinstance(method, WrappedMethod) and method is not wrapper:
        method = method.__wrapped__  # type: ignore[attr-defined]
    return method is wrapper


def replace_innermost(module: nn.Module, name: str, change: Callable[[Any], Any]) -> None:
    """Change the method itself, inside all our wrappers."""
    holder, key = module, name
    while isinstance(getattr(holder, key), WrappedMethod):
        holder, key = getattr(holder, key), "_inner"
    setattr(holder, key, change(getattr(holder, key)))

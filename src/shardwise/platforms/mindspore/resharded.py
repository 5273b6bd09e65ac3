"""A parameter whose weights are spread over the ranks, and the ways in which MindSpore's operations reach them."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import mindspore as ms

from shardwise.platforms.mindspore import runtime
from shardwise.precision.casting import map_leaves
from shardwise.sharding.tensors.parameters import HANDLE

_BYPASS_FALLBACK = ("__getitem__", "__setitem__", "asnumpy", "get_bytes", "_item", "_tolist")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")


class _Resharded:
    """It has its true shape over one NaN, as its mirror has."""

    def __fallback__(self, operation: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None) -> Any:
        """MindSpore hands over most operations that have such an argument."""
        args, kwargs = map_leaves((args, kwargs or {}), _with_values)
        with runtime.NoFallbackGuard():
            output = operation(*args, **kwargs)
        runtime.wait()
        return output

    @property
    def data(self) -> Any:
        return getattr(self, HANDLE).fetch(writable=True)

    @data.setter
    def data(self, value: Any) -> None:
        getattr(self, HANDLE).tensor.data = runtime.viewed_by_torch(value)

    def assign_value(self, value: Any) -> Any:
        self.data = value
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        weight: Any = self
        return ms.Parameter(ms.Tensor(weight.asnumpy()), weight.name, weight.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


def _with_values(value: Any) -> Any:
    if not isinstance(value, _Resharded):
        return value
    values = value.data
    if not runtime.is_recording():
        return values
    with runtime.NoFallbackGuard():
        return runtime.StandIn.apply(value, lambda: values)


def _on_values(name: str) -> Callable[..., Any]:
    def method(self: _Resharded, *args: Any, **kwargs: Any) -> Any:
        output = getattr(_with_values(self), name)(*args, **kwargs)
        runtime.wait()
        return output

    return method


def _on_the_right(name: str) -> Callable[..., Any]:
    """Python asks a subclass first, which spares another parameter on the left from needing a `__fallback__`."""
    operation = getattr(operator, name)
    return lambda self, other: _run_on_values(operation, other, self)


def _run_on_values(operation: Callable[..., Any], *args: Any) -> Any:
    fetched = map_leaves(args, _with_values)
    output = operation(*fetched)
    if fetched is not args:
        runtime.wait()
    return output


class _FallbackOfPlainTensors:
    """`x.mul(weight)` looks for it on `x`. A subclass that had it would send all its operations through Python."""

    def __get__(self, tensor: Any, kind: type) -> Any:
        if type(tensor) is not ms.Tensor:
            raise AttributeError("__fallback__")
        return functools.partial(_Resharded.__fallback__, tensor)


@functools.cache
def _catch_other_operations() -> None:
    """For the whole process, but only calls with a sharded argument change."""
    ms.Tensor.__fallback__ = _FallbackOfPlainTensors()
    assign = ms.Tensor.__setitem__
    ms.Tensor.__setitem__ = lambda self, index, value: _run_on_values(assign, self, index, value)
    runtime.surround_older_operators(_run_on_values)


@functools.cache
def sharded_class(plain_class: type) -> type:
    _catch_other_operations()
    namespace = {
        "plain_class": plain_class,
        **{name: _on_values(name) for name in _BYPASS_FALLBACK},
        **{f"__r{name}__": _on_the_right(name) for name in _ARITHMETIC},
    }
    return type(f"Sharded{plain_class.__name__}", (_Resharded, plain_class), namespace)

"""Find and replace the tensors among a call's arguments."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

T = TypeVar("T")


def flatten(value: Any, kind: type[T] | tuple[type, ...]) -> list[T]:
    """Its members of this class, however deep in lists, tuples and dicts."""
    if isinstance(value, kind):
        return [cast(T, value)]
    if isinstance(value, list | tuple | dict):
        return [
            found for item in (value.values() if isinstance(value, dict) else value) for found in flatten(item, kind)
        ]
    return []


def replace(value: Any, kind: type[T], convert: Callable[[T], Any]) -> Any:
    """The same with those members converted. A container in which nothing changes is returned as it is."""
    if isinstance(value, kind):
        return convert(value)
    if isinstance(value, dict):
        return {key: replace(item, kind, convert) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [replace(item, kind, convert) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(type(value), "_make", type(value))(items)
    return value


def function_name(func: Any) -> str:
    """That of a function or method, or of the property that it reads or writes."""
    name: str = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__", "__delete__") else name


PROPERTIES_WITH_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag"}
SHAPE_CALLS = {"size", "numel", "nelement", "dim", "ndimension", "__len__", "__dir__", "__hash__"}
KIND_CALLS = {"is_floating_point", "is_complex", "is_inference", "get_device", "element_size"}


def reads_no_values(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        return function_name(func) not in PROPERTIES_WITH_VALUES
    return name in SHAPE_CALLS or name in KIND_CALLS

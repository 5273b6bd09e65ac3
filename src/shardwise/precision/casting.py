"""Cast the floating tensors in a model's inputs, and nothing else."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardwise.errors import ConfigError

Convert = Callable[[Any], Any]


def cast_floating(value: Any, dtype: torch.dtype) -> Any:
    return map_leaves(value, lambda leaf: _cast_leaf(leaf, dtype))


def map_leaves(value: Any, convert: Convert) -> Any:
    """Containers are copied if anything in them changes, and are otherwise returned as they are."""
    if isinstance(value, list | tuple):
        return _map_sequence(value, convert)
    if isinstance(value, Mapping):
        return _map_mapping(value, convert)
    if isinstance(value, type | nn.Module):
        return value
    if not isinstance(value, torch.Tensor) and dataclasses.is_dataclass(value):
        changes = _changes({f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}, convert)
        duplicate = copy.copy(value) if changes else value
        for name, item in changes.items():
            object.__setattr__(duplicate, name, item)  # frozen ones too, and without running __post_init__ again
        return duplicate
    return convert(value)


def _cast_leaf(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    if callable(getattr(value, "to", None)):
        with _IntegersKeepTheirDtype():
            duplicate = _copy_with_own_containers(value)
            converted = duplicate.to(dtype)
        return duplicate if converted is None else converted
    return value


def _changes(items: Mapping[Any, Any], convert: Convert) -> dict[Any, Any]:
    return {key: new for key, item in items.items() if (new := map_leaves(item, convert)) is not item}


def _map_sequence(value: list[Any] | tuple[Any, ...], convert: Convert) -> Any:
    changes = _changes(dict(enumerate(value)), convert)
    if not changes:
        return value
    items = [changes.get(place, item) for place, item in enumerate(value)]
    if isinstance(value, list):
        duplicate = copy.copy(value)
        duplicate[:] = items
        return duplicate
    return getattr(type(value), "_make", type(value))(items)


def _map_mapping(value: Mapping[Any, Any], convert: Convert) -> Any:
    changes = _changes(value, convert)
    if not changes:
        return value
    if not isinstance(value, MutableMapping):
        return type(value)({**value, **changes})  # type: ignore[call-arg]
    duplicate = _copy_with_own_containers(value)
    for key, item in changes.items():
        duplicate[key] = item
    return duplicate


def _copy_with_own_containers(value: Any) -> Any:
    """A shallow copy of a wrapper still shares the dict or list that it keeps its items in."""
    duplicate = copy.copy(value)
    attributes = getattr(duplicate, "__dict__", {})
    attributes.update({name: copy.copy(item) for name, item in attributes.items() if isinstance(item, dict | list)})
    return duplicate


class _IntegersKeepTheirDtype(TorchFunctionMode):
    """Many a `to` method passes the dtype on to every tensor that it holds, token ids included."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.Tensor.to and not args[0].is_floating_point():
            return args[0]
        return func(*args, **(kwargs or {}))


class ChosenInputs:
    """The arguments named in `inputs_to_half`, whether a call passes them by position or by keyword."""

    def __init__(self, chosen: Sequence[int | str], forward: Callable[..., Any]) -> None:
        parameters = inspect.signature(forward).parameters
        kinds = [parameter.kind for parameter in parameters.values()]
        positional = [name for name, p in parameters.items() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        for key in chosen:
            if isinstance(key, str):
                exists = key in parameters or inspect.Parameter.VAR_KEYWORD in kinds
            else:
                exists = key >= 0 and (key < len(positional) or inspect.Parameter.VAR_POSITIONAL in kinds)
            if not exists:
                raise ConfigError(f"inputs_to_half names {key!r}, but forward takes ({', '.join(parameters)})")
        self._keys = {*chosen, *(key for pair in enumerate(positional) if set(pair) & set(chosen) for key in pair)}

    def cast(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        dtype: torch.dtype,
        cast: Callable[..., Any] = cast_floating,
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (
            tuple(cast(value, dtype) if key in self._keys else value for key, value in enumerate(args)),
            {key: cast(value, dtype) if key in self._keys else value for key, value in kwargs.items()},
        )

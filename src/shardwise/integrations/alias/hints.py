"""Calls that help DeepSpeed's stage 3 through cases which Shardwise handles unasked."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """A weight is fetched wherever it is read."""


def unregister_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """As `register_external_parameter` kept nothing, there is nothing to undo."""


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Returns the modules that match. Ranks may take different paths through them, as through any other."""

    def matches(module: nn.Module, kind: type | str) -> bool:
        names = {
            name for base in type(module).__mro__ for name in (base.__name__, f"{base.__module__}.{base.__name__}")
        }
        return kind in names if isinstance(kind, str) else isinstance(module, kind)

    found = [module for module in model.modules() if any(matches(module, kind) for kind in leaf_module_classes)]
    if raise_if_not_found and not found:
        raise ValueError(f"the model has no module of the classes {list(leaf_module_classes)}")
    return found


def zero_wrapper_for_fp_tensor_constructor(constructor: Callable[..., Any], *_: Any, **__: Any) -> Callable[..., Any]:
    """transformers swaps this out to protect the dtype of buffers, which our `zero.Init` never changes."""
    return constructor

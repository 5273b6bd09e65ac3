"""Calls that help DeepSpeed's stage 3 through cases which Shardwise handles unasked."""

from collections.abc import Callable
from typing import Any

from torch import nn


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """A weight is fetched wherever it is read."""


def unregister_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """As `register_external_parameter` kept nothing, there is nothing to undo."""


def get_default_autocast_lower_precision_modules() -> list[str]:
    """For `torch_autocast.lower_precision_safe_modules`, which chooses how DeepSpeed sends gradients."""
    return [f"{kind.__module__}.{kind.__name__}" for kind in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)]


def zero_wrapper_for_fp_tensor_constructor(constructor: Callable[..., Any], *_: Any, **__: Any) -> Callable[..., Any]:
    """transformers swaps this out to protect the dtype of buffers, which our `zero.Init` never changes."""
    return constructor

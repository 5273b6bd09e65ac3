"""A module's forward under `torch.compile`."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from shardwise.torch_internals import dispatch_modes


class Compiled:
    def __init__(self, forward: Callable[..., Any], options: dict[str, Any]) -> None:
        self._compiled = torch.compile(forward, **options)

    def __call__(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Under our dispatch mode torch would skip the model, and compile the mode itself once for each operation.
        if any(type(mode).__module__.startswith("shardwise.") for mode in dispatch_modes()):
            message = "the model runs uncompiled, because shardwise.cpu_fp32_matmul is in effect"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return forward(*args, **kwargs)
        return self._compiled(*args, **kwargs)

"""The `grad` of a shard under `fully_shard`."""

from collections.abc import Callable
from typing import Any

import torch

from shardwise.errors import UsageError

_NORMS = {"norm", "linalg_norm", "linalg_vector_norm", "linalg_matrix_norm", "_foreach_norm"}


class ShardGradient(torch.Tensor):
    """Refuses what would take one rank's part for the whole gradient, and differ from rank to rank in silence."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _NORMS:
            raise UsageError(
                "this gradient is one rank's shard, so its norm would be wrong: use shardwise.clip_grad_norm_, which "
                "also returns the norm, and give an optimizer that takes norms to shardwise.initialize"
            )
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            raise UsageError(
                "GradScaler would see one rank's overflows only: use bf16, or fp16 in shardwise.initialize"
            )
        if name == "clone":  # such as a first momentum, which is optimizer state and must be a plain tensor
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]

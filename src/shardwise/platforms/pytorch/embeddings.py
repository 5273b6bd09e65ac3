"""Have a large embedding's backward give only the rows that were looked up."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardwise import torch_internals as internals
from shardwise.sharding.parameter import sharded_parameter


def is_plain_embedding(module: nn.Module) -> bool:
    """Its backward needs no weights, and its gradient is a sum of rows."""
    return isinstance(module, nn.Embedding) and type(module).forward is nn.Embedding.forward


def look_up_rows(
    module: nn.Embedding, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if torch.compiler.is_compiling() or internals.in_func_transform() or kwargs:
        return forward(*args, **kwargs)
    parameter, is_torchs = sharded_parameter(module.weight), getattr(forward, "__func__", None) is nn.Embedding.forward
    has_options = module.max_norm or module.scale_grad_by_freq or module.sparse
    if is_torchs and not has_options and parameter and parameter.is_bound and parameter.tensor is module.weight:
        return _Lookup.apply(module, module.weight, *args)  # type: ignore[no-untyped-call]
    return forward(*args)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, module: nn.Embedding, weight: nn.Parameter, numbers: torch.Tensor) -> torch.Tensor:
        ctx.count, ctx.padding = len(weight), -1 if module.padding_idx is None else module.padding_idx
        ctx.save_for_backward(numbers)
        return nn.functional.embedding(numbers, weight)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor, None]:
        (numbers,), accumulator = ctx.saved_tensors, ctx.next_functions[0][0]
        is_ours = not (torch.is_grad_enabled() or internals.gradient_is_returned(accumulator))
        return None, torch.ops.aten.embedding_backward(gradient, numbers, ctx.count, ctx.padding, False, is_ours), None

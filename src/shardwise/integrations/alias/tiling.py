"""DeepSpeed's tiled computations. Gradients are made in backward, so they follow whatever is done to the result."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from shardwise.parallel.tiles import map_tiles, weights_of

Function = Callable[..., torch.Tensor]
Weights = Iterable[torch.Tensor] | None


def _in_shards(
    function: Function, inputs: Sequence[torch.Tensor], shards: int, dim: int, weights: Iterable[torch.Tensor]
) -> list[torch.Tensor]:
    return map_tiles(function, inputs, max(1, math.ceil(inputs[0].shape[dim] / shards)), dim, weights)


def _reduced(output: torch.Tensor, reduction: str | None) -> torch.Tensor:
    if reduction not in (None, "mean", "sum"):
        raise ValueError(f'output_reduction must be "mean", "sum" or None, not {reduction!r}')
    return output if reduction is None else output.mean() if reduction == "mean" else output.sum()


class TiledMLP:
    @staticmethod
    def apply(fn: Function, module: Any, x: torch.Tensor, shards: int, compute_params: Weights) -> torch.Tensor:
        """`fn(module, x)`, in `shards` tiles along the dimension before the last."""
        weights = [*(compute_params or ()), *weights_of(module)]
        return torch.cat(_in_shards(functools.partial(fn, module), [x], shards, -2, weights), -2)


class TiledFusedLogitsLoss:
    @staticmethod
    def apply(
        fn: Function,
        module: Any,
        x: torch.Tensor,
        y: torch.Tensor,
        mask: torch.Tensor | None,
        shards: int,
        compute_params: Weights,
        output_reduction: str,
    ) -> torch.Tensor:
        """The "sum" or "mean" over tiles of `fn(module, x, y[, mask])`, with batch and sequence flattened."""
        inputs = [tensor for tensor in (x, y, mask) if tensor is not None]
        if output_reduction is None or any(t.ndim < 2 or t.shape[:2] != x.shape[:2] for t in inputs):
            raise ValueError(
                'x, y and mask must all begin with [batch, sequence], and the reduction be "mean" or "sum"'
            )
        weights = [*(compute_params or ()), *weights_of(module)]
        losses = _in_shards(functools.partial(fn, module), [t.flatten(0, 1) for t in inputs], shards, 0, weights)
        return _reduced(torch.stack(losses), output_reduction)


def sequence_tiled_compute(
    fn: Function,
    seqlen: int,
    shards: int,
    kwargs_to_shard: Mapping[str, torch.Tensor],
    kwargs_to_pass: Mapping[str, Any],
    grad_requiring_tensor_key: str,
    compute_params: Weights = None,
    output_unshard_dimension: int = 1,
    output_reduction: str | None = "mean",
) -> torch.Tensor:
    """Call `fn` by keyword on tiles along dimension 1, and join the results. Dimension 0 stacks them."""
    names = sorted(kwargs_to_shard, key=lambda name: name != grad_requiring_tensor_key)

    def of_tile(*tile: torch.Tensor) -> torch.Tensor:
        return fn(**dict(zip(names, tile, strict=True)), **kwargs_to_pass)

    inputs = [kwargs_to_shard[name][:, :seqlen] for name in names]
    parts = _in_shards(of_tile, inputs, shards, 1, [*(compute_params or ()), *weights_of(fn)])
    joined = torch.cat(parts, output_unshard_dimension) if output_unshard_dimension else torch.stack(parts)
    return _reduced(joined, output_reduction)


class SequenceTiledCompute:
    @staticmethod
    def apply(
        fn: Function, seqlen: int, shards: int, keys_to_shard: list[str], keys_to_pass: list[str], *rest: Any
    ) -> torch.Tensor:
        """`sequence_tiled_compute`, with its last four arguments next, and then the values for all the keys."""
        values = iter(rest[4:])
        to_shard, to_pass = ({key: next(values) for key in keys} for keys in (keys_to_shard, keys_to_pass))
        return sequence_tiled_compute(fn, seqlen, shards, to_shard, to_pass, *rest[:4])

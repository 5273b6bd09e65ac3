"""Cut a list of layers into chunks of consecutive ones."""

import bisect
import contextlib
import itertools
import re
from collections.abc import Sequence

import torch
from torch import nn

from shardwise.errors import ConfigError
from shardwise.parallel.peers import even_sizes
from shardwise.parallel.pipeline.layers import Layer, LayerSpec


def partition(layers: Sequence[Layer], chunks: int, method: str) -> list[int]:
    """The first layer of each chunk, and then the number of layers."""
    if len(layers) < chunks:
        raise ConfigError(f"{len(layers)} layer(s) cannot be cut into {chunks} parts")
    kind, _, pattern = method.partition(":")
    if method.lower() == "uniform":
        return [0, *itertools.accumulate(even_sizes(len(layers), chunks))]
    if method.lower() == "parameters":
        return balanced([_parameter_count(layer) for layer in layers], chunks)
    if kind.lower() != "type":
        raise ConfigError(f'partition_method must be "parameters", "uniform" or "type:<regex>", not {method!r}')
    matches = [int(bool(re.search(pattern, _name_of(layer), re.IGNORECASE))) for layer in layers]
    if not any(matches):
        raise ConfigError(f"partition_method {method!r} matches none of {sorted(set(map(_name_of, layers)))}")
    return balanced(matches, chunks)


def balanced(weights: Sequence[int], chunks: int) -> list[int]:
    """The cut whose chunks' weights have the least sum of squares. No chunk is empty."""
    totals = [0, *itertools.accumulate(weights)]
    best = {0: (0, [0])}
    for _ in range(chunks):
        starts = sorted(best)
        best = {
            stop: min(
                (best[start][0] + (totals[stop] - totals[start]) ** 2, [*best[start][1], stop])
                for start in starts[: bisect.bisect_left(starts, stop)]
            )
            for stop in range(starts[0] + 1, len(totals))
        }
    return best[len(weights)][1]


def _name_of(layer: Layer) -> str:
    return layer.typename.__name__ if isinstance(layer, LayerSpec) else getattr(layer, "__name__", type(layer).__name__)


def _parameter_count(layer: Layer) -> int:
    module = _outline(layer) if isinstance(layer, LayerSpec) else layer
    return sum(tensor.numel() for tensor in module.parameters()) if isinstance(module, nn.Module) else 0


def _outline(spec: LayerSpec) -> nn.Module:
    """The layer without memory, unless its constructor reads values."""
    with torch.random.fork_rng(devices=[]):
        with contextlib.suppress(RuntimeError, TypeError), torch.device("meta"):
            return spec.build()
        return spec.build()

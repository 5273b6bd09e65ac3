"""Compute a function of single tokens a tile of tokens at a time, in forward and again in backward."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardwise.errors import UsageError
from shardwise.sharding.parameter import sharded_parameter
from shardwise.torch_internals import never_compiled

T = TypeVar("T")


def tiled(function: Callable[..., torch.Tensor], *inputs: torch.Tensor, tile_size: int, dim: int = -2) -> torch.Tensor:
    """Return `function(*inputs)`, while holding the activations of only one tile of tokens at a time.

    Args:
        function: Such as an MLP. Its result for a token must not depend on other tokens. Backward runs it again.
        inputs: The tensors to cut into tiles.
        tile_size: Tokens in a tile. Ranks may have different numbers of tiles.
        dim: The dimension of the tokens, in the inputs and in the result.
    """
    return torch.cat(map_tiles(function, inputs, tile_size, dim, weights_of(function)), dim)


@never_compiled
def map_tiles(
    function: Callable[..., T], inputs: Sequence[torch.Tensor], size: int, dim: int, weights: Iterable[object] = ()
) -> list[T]:
    """The result for each tile. Inputs with no tokens are one tile. `weights` are some of those that it uses."""
    if size < 1:
        raise UsageError(f"a tile needs at least one token, not {size}")
    if len({tensor.shape[dim] for tensor in inputs}) != 1:
        shapes = [list(tensor.shape) for tensor in inputs]
        raise UsageError(f"the tensors to tile must have one length in dimension {dim}, but have the shapes {shapes}")
    return as_one_pass(functools.partial(_map_tiles, function, inputs, size, dim), weights)


def weights_of(function: object) -> Iterable[torch.Tensor]:
    """Those of a module, or of the module whose method this is."""
    owner = getattr(function, "__self__", function)
    return owner.parameters() if isinstance(owner, nn.Module) else ()


def as_one_pass(work: Callable[[], T], weights: Iterable[object]) -> T:
    """Run it as a method of the sharded model that has these weights: a rank that ends early then serves the rest."""
    for parameter in filter(None, map(sharded_parameter, weights)):
        if parameter.unit.reshards:
            result: T = parameter.model.platform.visit(None, work, (), {})
            return result
    return work()


def saving_plainly() -> AbstractContextManager[None]:
    """Hides what autograd saves from recomputation and offload."""
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


def _map_tiles(function: Callable[..., T], inputs: Sequence[torch.Tensor], size: int, dim: int) -> list[T]:
    first, *others = inputs
    if not (torch.is_grad_enabled() and first.requires_grad):
        run = functools.partial(checkpoint, use_reentrant=False) if torch.is_grad_enabled() else _call
        return [run(function, *tile) for tile in zip(*(tensor.split(size, dim) for tensor in inputs), strict=True)]
    # The input is saved once, and before any tile runs. The recomputation of a block that ends in this function then
    # stops here, and the tiles run twice in all, not three times.
    first = _SaveInput.apply(first)  # type: ignore[no-untyped-call]
    saver = first.grad_fn
    in_forward = dict(enumerate(first.split(size, dim)))

    def run_tile(number: int, _device: torch.Tensor, *rest: torch.Tensor) -> T:
        if (tile := in_forward.pop(number, None)) is None:
            tile = _SaveInput.read(saver).split(size, dim)[number].requires_grad_()
        return function(tile, *rest)

    device = torch.empty(0, device=first.device)  # tells `checkpoint` whose random state to keep
    tiles = list(zip(list(in_forward), *(tensor.split(size, dim) for tensor in others), strict=True))
    with saving_plainly():
        return [checkpoint(run_tile, number, device, *rest, use_reentrant=False) for number, *rest in tiles]


def _call(function: Callable[..., T], *args: Any) -> T:
    return function(*args)


class _SaveInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(tensor)
        ctx.unpacked = None
        return tensor.view_as(tensor)

    @staticmethod
    def read(ctx: Any) -> torch.Tensor:
        if ctx.unpacked is None:  # under recomputation, a saved tensor can be unpacked only once
            ctx.unpacked = ctx.saved_tensors[0].detach()
        unpacked: torch.Tensor = ctx.unpacked
        return unpacked

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        ctx.unpacked = None
        return gradient

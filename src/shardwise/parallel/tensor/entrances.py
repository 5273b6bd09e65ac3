"""What the members of a tensor group settle as a forward begins."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from shardwise import torch_internals as internals
from shardwise.parallel.tensor.blocks import ancestors
from shardwise.parallel.tensor.exchanges import Exchanges
from shardwise.parallel.tensor.generators import follow_first_member
from shardwise.platforms.pytorch.graph import tensors_in
from shardwise.platforms.pytorch.platform import has_forward
from shardwise.precision.casting import map_leaves
from shardwise.sharding.parameter import sharded_parameter
from shardwise.sharding.platform import Platform


class Entrances:
    """A script may call the model, or any part of it. The outermost call that leads to a split layer counts."""

    def __init__(self, exchanges: Exchanges, device: torch.device) -> None:
        self._exchanges = exchanges
        self._gpu = device if device.type == "cuda" else None
        self._is_inside = False
        self._entered: set[str] = set()

    def install(self, model: nn.Module, layers: Iterable[str], platform: Platform) -> None:
        """Outside the layers' own wrappers."""
        for name in dict.fromkeys(["", *(name for layer in layers for name in (layer, *ancestors(layer)))]):
            if has_forward(module := model.get_submodule(name)):
                platform.wrap(module, "forward", functools.partial(self._forward, name or "forward"))

    @internals.never_compiled
    def _forward(self, name: str, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Recomputation must repeat what forward did, which at a block that was not outermost is nothing.
        if self._is_inside:
            self._entered.discard(name)
        if self._is_inside or (internals.in_backward() and name not in self._entered):
            return forward(*args, **kwargs)
        self._entered.add(name)
        exchanges, group = self._exchanges, self._exchanges.group
        given = [t for t in tensors_in((args, dict(sorted(kwargs.items())))) if not sharded_parameter(t)]
        group.require_same(name, given)
        follow_first_member(group, self._gpu)
        if torch.is_grad_enabled():
            tracked = {id(t): t for t in given if t.requires_grad}
            entering = {key: exchanges.with_mean_gradient(f"the input of {name}", t) for key, t in tracked.items()}
            if entering:
                args, kwargs = map_leaves((args, kwargs), lambda leaf: entering.get(id(leaf), leaf))
        self._is_inside = True
        try:
            return forward(*args, **kwargs)
        finally:
            self._is_inside = False
            exchanges.end_forward()

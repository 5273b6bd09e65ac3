"""The tiled MLP in a transformers model."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from shardwise.parallel.tiles import map_tiles
from shardwise.torch_internals import NormBase

_MIXES_TOKENS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.GroupNorm, nn.RNNBase, NormBase)
_ROUTES = re.compile("router|experts|gate")


def mlp_tile_size(device_type: str) -> int:
    return 1024 if device_type == "cpu" else 4096


def mlps_in(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost that are named so, and that treat each token apart. A router's choices are recorded by call."""
    routes = any(_ROUTES.fullmatch(name) for name, _ in module.named_children())
    if type(module).__name__.upper().endswith("MLP") and not routes:
        if not any(isinstance(inner, _MIXES_TOKENS) for inner in module.modules()):
            yield module
    else:
        for child in module.children():
            yield from mlps_in(child)


def tiled_mlp_forward(
    size: int | None, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if len(args) != 1 or kwargs or not isinstance(hidden := args[0], torch.Tensor):
        return forward(*args, **kwargs)  # further arguments may or may not be by token
    size = size or mlp_tile_size(hidden.device.type)
    if hidden.ndim not in (2, 3) or hidden.shape[:-1].numel() <= size:
        return forward(hidden)
    tokens = hidden.reshape(1, -1, hidden.shape[-1]) if hidden.ndim == 3 else hidden
    return torch.cat(map_tiles(forward, [tokens], size, -2), -2).view(*hidden.shape[:-1], -1)

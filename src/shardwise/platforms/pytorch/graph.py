"""Find the places at which backward enters a computation."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.autograd.graph import Node

from shardwise.torch_internals import base_of, node_number


def nodes_behind(output: Any, first_number: int) -> list[Node]:
    """The nodes behind `output`, of a computation that began when `next_node_number` was `first_number`."""
    # An in-place change of a view bypasses the view's own node, but not that of its base.
    nodes = [part.grad_fn for tensor in tensors_in(output) for part in (tensor, base_of(tensor)) if part is not None]
    return [node for node in dict.fromkeys(nodes) if node is not None and node_number(node) >= first_number]


def tensors_in(value: Any, kind: type = torch.Tensor) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, kind)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from tensors_in(getattr(value, field.name, None), kind)

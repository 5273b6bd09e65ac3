"""What we read from autograd. Most of torch's private names are used only here."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.autograd.graph import Node

_ANNOUNCEMENT = "shardwise"

never_compiled = _disable_dynamo
"""For what leads to the scheduler, which cannot be traced. The public decorator would import the compiler at once."""


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def call_when_backward_ends(callback: Callable[[], None]) -> None:
    """Not called if backward raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@contextlib.contextmanager
def announcing(value: object) -> Iterator[None]:
    """Make `value` known to the hooks of a backward that starts inside, on whichever thread autograd runs them."""
    before = announcement()
    torch._C._stash_obj_in_tls(_ANNOUNCEMENT, value)
    try:
        yield
    finally:
        torch._C._stash_obj_in_tls(_ANNOUNCEMENT, before)


def announcement() -> Any:
    return torch._C._get_obj_in_tls(_ANNOUNCEMENT) if torch._C._is_key_in_tls(_ANNOUNCEMENT) else None


def saved_tensor_hooks_allowed() -> bool:
    """Such hooks do not nest. Ours must not hide those of activation checkpointing, or the user's."""
    autograd: Any = torch._C._autograd
    return bool(autograd._saved_tensors_hooks_is_enabled() and autograd._top_saved_tensors_default_hooks(True) is None)


def unobserved() -> AbstractContextManager[None]:
    """Hide our own bookkeeping from dispatch modes, which would slow it down or record it."""
    return torch._C._DisableTorchDispatch()


def is_profiled() -> bool:
    return torch._C._autograd._profiler_enabled()


def next_node_number() -> int:
    return int(torch._C._autograd._get_sequence_nr())


def nodes_behind(output: Any, first_number: int) -> list[Node]:
    """The nodes at which backward enters a computation, which began when `next_node_number` was `first_number`."""
    # An in-place change of a view bypasses the view's own node, but not that of its base.
    nodes = [part.grad_fn for tensor in tensors_in(output) for part in (tensor, tensor._base) if part is not None]
    return [node for node in dict.fromkeys(nodes) if node is not None and node._sequence_nr() >= first_number]


def tensors_in(value: Any, kind: type = torch.Tensor) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, kind)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from tensors_in(getattr(value, field.name, None), kind)

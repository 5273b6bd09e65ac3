"""What sharding needs from a model's framework. Buffers, collectives and optimizers are torch's in any case."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from torch import nn

if TYPE_CHECKING:
    from shardwise.sharding.model import ShardedModel
    from shardwise.sharding.parameter import ShardedParameter

Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Runs in a method's place, and is given the method and its arguments."""


@dataclass(frozen=True, eq=False)
class ModuleNode:
    name: str
    module: nn.Module
    parameters: Sequence["ShardedParameter"]
    """Those registered on the module itself."""
    children: Sequence["ModuleNode"]
    is_container: bool
    has_forward: bool

    def walk(self) -> Iterator["ModuleNode"]:
        yield self
        for child in self.children:
            yield from child.walk()


class Platform(Protocol):
    module: nn.Module
    """The model as optimizers and checkpoints see it: a torch model itself, and any other through a mirror."""
    holds_views: bool
    """Its runtime keeps views of weights that it has used, which cannot be told from the script's."""

    def report_to(self, model: "ShardedModel") -> None:
        """Name the model whose scheduler hears of forwards and backwards."""

    def finish_building(self) -> None:
        """Called when parameters and buffers are in place, and before any module is wrapped."""

    def profiler_range(self, label: str) -> AbstractContextManager[object]: ...

    def visit(self, unit: int | None, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a unit's forward, or with no unit any method of the model, under the scheduler's eye."""

    def in_backward(self) -> bool: ...

    def backward_is_running(self) -> None:
        """Called from inside autograd, which is how we learn of a bare `loss.backward()`."""

    def recover(self) -> None:
        """Clean up after a backward that the user started and that raised, or a `forward` that was assigned."""

    def wrap(self, module: nn.Module, method: str, around: Around) -> None: ...

    def unhook(self) -> None:
        """Undo every `wrap`."""

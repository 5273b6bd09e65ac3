"""What Shardwise needs from a model. Buffers, collectives and optimizers are torch's, whatever the framework."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn

from shardwise.config.schema import Config

Generator = tuple[Callable[[], Any], Callable[[Any], object]]
"""How to get and set the state of a source of random numbers."""


class Parameter(Protocol):
    """One of the model's parameters. A tied one appears once."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    trainable: bool

    def attach(self, owner: Any, on_gradient: Callable[[torch.Tensor], None]) -> None:
        """Give each gradient away to `on_gradient`, which may keep it. The parameter is bound, or at rest."""

    def bind(self, view: torch.Tensor) -> None:
        """Make the model compute with this memory."""

    def displaced(self) -> torch.Tensor | None:
        """The memory that the user has pointed a bound parameter at instead, if any."""

    def reclaim(self) -> None:
        """Copy that into the bound view, and bind it again. The user's own views of the old values change too."""

    def rest(self, dtype: torch.dtype, device: torch.device) -> bool:
        """Let go of the memory. Returns whether the model wrote to it."""


@dataclass(frozen=True, eq=False)
class ModuleNode:
    name: str
    module: Any
    parameters: Sequence[Parameter]
    """Those registered on the module itself."""
    children: Sequence["ModuleNode"]
    is_container: bool
    has_forward: bool

    def walk(self) -> Iterator["ModuleNode"]:
        yield self
        for child in self.children:
            yield from child.walk()


class Platform(Protocol):
    """What sharding asks."""

    def report_to(self, owner: Any) -> None:
        """Name the `ShardedModel` whose scheduler hears of forwards and backwards."""

    def profiler_range(self, label: str) -> AbstractContextManager[object]: ...

    def visit(self, unit: int | None, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a unit's forward, or with no unit any method of the model, under the scheduler's eye."""

    def backward(self) -> AbstractContextManager[None]:
        """Around a backward that the engine starts."""

    def recover(self) -> None:
        """Clean up after a backward that the user started and that raised."""

    def wrap(self, module: Any, method: str, around: Callable[..., Any]) -> None: ...

    def compile(self, options: dict[str, Any]) -> None: ...

    def unhook(self) -> None: ...


class Framework(Platform, Protocol):
    """What the engine asks besides."""

    module: nn.Module
    """The model as optimizers and checkpoints see it: a torch model itself, and any other through a mirror."""

    def admit(self, config: Config, device: torch.device) -> Config:
        """Refuse what cannot work, and return the config that takes effect."""

    def describe(self, is_trained: Callable[[nn.Parameter], bool]) -> tuple[ModuleNode, Sequence[Any]]:
        """The tree of `module`, and its parameters."""

    def to_torch(self, value: Any) -> Any:
        """A loss, or an argument of `initialize`, in terms of `module`."""

    def collate(self, samples: list[Any]) -> Any: ...

    def cast(self, value: Any, dtype: torch.dtype) -> Any:
        """The floating tensors in it, however nested."""

    def differentiate(self, loss_of: Callable[[], Any], *, retain_graph: bool) -> None:
        """Call it, and run backward from the loss that it returns, unless that is None."""


@runtime_checkable
class HasGenerators(Protocol):
    """A platform with random state besides that of Python, NumPy and torch."""

    def generators(self) -> dict[str, Generator]:
        """By the name of their record in a checkpoint."""

"""What the engine needs from a model's framework, besides what sharding does."""

from collections.abc import Callable, Mapping, Set
from contextlib import AbstractContextManager
from typing import Any, Protocol, runtime_checkable

import torch

from shardwise.config.schema import Config
from shardwise.sharding.platform import ModuleNode, Platform
from shardwise.sharding.spec import ParameterSpec

Generator = tuple[Callable[[], Any], Callable[[Any], object]]
"""How to get and set the state of a source of random numbers."""


class Framework(Platform, Protocol):
    def admit(self, config: Config, device: torch.device) -> Config:
        """Refuse what cannot work, and return the config that takes effect."""

    def describe(self, specs: Mapping[torch.Tensor, ParameterSpec], trained: Set[torch.Tensor]) -> ModuleNode:
        """The tree of `module`, with a `ShardedParameter` for each of its parameters."""

    def to_torch(self, value: Any) -> Any:
        """A loss, or an argument of `initialize`, in terms of `module`."""

    def collate(self, samples: list[Any]) -> Any: ...

    def cast(self, value: Any, dtype: torch.dtype) -> Any:
        """The floating tensors in it, however nested."""

    def backward(self) -> AbstractContextManager[None]:
        """Around a backward that the engine starts."""

    def differentiate(self, loss_of: Callable[[], Any], *, retain_graph: bool) -> None:
        """Call it, and run backward from the loss that it returns, unless that is None."""

    def compile(self, options: dict[str, Any]) -> None: ...


@runtime_checkable
class HasGenerators(Protocol):
    """A platform with random state besides that of Python, NumPy and torch."""

    def generators(self) -> dict[str, Generator]:
        """By the name of their record in a checkpoint."""

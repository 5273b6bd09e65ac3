"""Parameters that enter a model after it has been sharded."""

import itertools

from torch import nn

from shardwise.errors import UsageError
from shardwise.sharding.parameter import sharded_parameter
from shardwise.torch_internals import children_of, parameters_of


class Strangers:
    """Nothing averages their gradients, so training them would give each rank another model."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._known: dict[int, nn.Parameter] = {}
        self._found: list[tuple[str, nn.Parameter]] = []
        self._tables: list[dict[str, object]] = []
        self._members: list[int] = []

    def accept_present(self) -> None:
        """Those that are there now were left unsharded on purpose."""
        self._known = {id(tensor): tensor for tensor in self._root.parameters() if not sharded_parameter(tensor)}
        self._look()

    def refuse_gradients(self) -> None:
        if self._members != self._current_members():
            self._look()
        for name, tensor in self._found:
            if not sharded_parameter(tensor) and tensor.grad is not None:
                raise UsageError(
                    f"{name} joined the model after it was sharded, so its gradient is not averaged over the ranks; "
                    "make the change before sharding, call initialize again, or freeze it"
                )

    def _look(self) -> None:
        modules = list(self._root.modules())
        self._tables = [table for module in modules for table in (children_of(module), parameters_of(module))]
        self._tables = [table for table in self._tables if isinstance(table, dict)]  # TorchScript's cannot change
        self._members = self._current_members()
        named = self._root.named_parameters()
        self._found = [(name, p) for name, p in named if id(p) not in self._known and not sharded_parameter(p)]

    def _current_members(self) -> list[int]:
        """Far quicker than walking the model at each step."""
        return list(map(id, itertools.chain.from_iterable(map(dict.values, self._tables))))

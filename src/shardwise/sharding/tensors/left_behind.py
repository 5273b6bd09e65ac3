"""A module's attribute that was a view of a parameter, until sharding moved that."""

from collections.abc import Callable
from typing import Any

import torch

from shardwise import torch_internals as internals
from shardwise.errors import UsageError
from shardwise.sharding.tensors.operands import flatten, reads_no_values, replace


class LeftBehindView(torch.Tensor):
    """It raises when it is written to, or is used after the parameter has changed. Until then its values are right.

    It cannot be refused at once: `spectral_norm`, for one, leaves such a view for the first forward to replace.
    """

    label: str
    plain: torch.Tensor
    parameter: torch.Tensor
    versions: list[int]

    @classmethod
    def of(cls, view: torch.Tensor, name: str, parameter: torch.Tensor) -> "LeftBehindView":
        guarded = view.detach().as_subclass(cls)
        guarded.label, guarded.plain, guarded.parameter = name, view, parameter
        guarded.versions = guarded._current_versions()
        return guarded

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.plain.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain.detach().__reduce_ex__(protocol)

    def _current_versions(self) -> list[int]:
        return [internals.version_of(self.plain), internals.version_of(self.parameter)]

    def _refuse_changes(self) -> None:
        if self._current_versions() != self.versions:
            raise UsageError(
                f"{self.label} was a view of a parameter, which sharding has moved, and one of the two has changed "
                "since; take the view in forward, or clone() it if a copy was meant"
            )

    @classmethod
    @internals.never_compiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        views = [] if reads_no_values(func) else flatten((args, kwargs), cls)
        result = func(*replace(args, cls, _plain), **replace(kwargs or {}, cls, _plain))
        for view in views:
            view._refuse_changes()
        return result


def _plain(view: LeftBehindView) -> torch.Tensor:
    return view.plain

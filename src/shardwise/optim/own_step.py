"""Run the user's optimizer as itself on the masters, and its step hooks whichever way it runs."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

from shardwise.offload.disk import evict
from shardwise.optim.bitsandbytes import overrides_by_position
from shardwise.optim.hooks import has_step_hooks
from shardwise.optim.masters import optimizers_in
from shardwise.optim.rules import Fused, Row, keep_state_in_store
from shardwise.precision.rounding import adopt_edits

T = TypeVar("T")
Batch = Sequence[tuple[Any, torch.Tensor]]


class OwnStep:
    """With a `batch_size`, in elements, the optimizer is called on a few parameters at a time, to bound memory."""

    def __init__(self, optimizer: Optimizer, batch_size: int | None = None) -> None:
        self._optimizer = optimizer
        self._optimizers = optimizers_in(optimizer)
        self._batch_size = batch_size

    def apply(self, rows: Batch, gradient_factor: float) -> None:
        # A hook must fire once, and see every parameter.
        batches = [rows] if has_step_hooks(self._optimizers) else list(self._batches(rows))
        for batch in batches:
            for row, _ in batch:
                if row.shows_edits:
                    adopt_edits(self._own_part(row), row.low_precision)
            self._step_batch(batch, gradient_factor, counts=batch is batches[-1])
            for row, gradient in batch:
                row.write_weights(self._own_part(row))
                for optimizer in self._optimizers:
                    keep_state_in_store(optimizer, row)
                evict(self._own_part(row), gradient)

    def _own_part(self, row: Any) -> torch.Tensor:
        part: torch.Tensor = row.master.detach()
        return part

    def _size(self, row: Any) -> int:
        return int(row.master.numel())

    def _batches(self, rows: Sequence[tuple[T, torch.Tensor]]) -> Iterator[Sequence[tuple[T, torch.Tensor]]]:
        batch: list[tuple[T, torch.Tensor]] = []
        size = 0
        for row, gradient in rows:
            if self._batch_size is not None and size >= self._batch_size:
                yield batch
                batch, size = [], 0
            batch.append((row, gradient))
            size += self._size(row)
        yield batch

    def _step_batch(self, batch: Batch, factor: float, *, counts: bool) -> None:
        """What the optimizer counts outside its per-parameter state moves on only in the call that `counts`."""
        memory = [row.master.detach() for row, _ in batch]
        for row, gradient in batch:
            row.master.grad = gradient.to(row.master.dtype).mul_(factor)
        with ExitStack() as stack:
            # Some optimizers treat a missing gradient as zero, so they must not see the other parameters at all.
            masters = {row.master for row, _ in batch}
            for group in self._optimizer.param_groups:
                stack.enter_context(only(masters, group))
            for optimizer in self._optimizers:
                stack.enter_context(overrides_by_position(optimizer))
                if not counts:
                    for table in (vars(optimizer), *optimizer.param_groups):
                        stack.enter_context(_counters_rewound(table))
                    # Here a larger tensor may be one parameter's state, under its name.
                    stack.enter_context(_counters_rewound(optimizer.state, largest=1))
            self._step(batch)
        for (row, _), kept in zip(batch, memory, strict=True):
            row.master.grad = None
            if row.master.data_ptr() != kept.data_ptr():  # some optimizers assign to `data`
                row.master.data = kept.copy_(row.master)

    def _step(self, batch: Batch) -> None:
        self._optimizer.step()


class FusedStep(OwnStep):
    """The kernels alone, until there is a step hook. That is given true gradients, and may edit them or the masters."""

    def __init__(self, optimizer: Optimizer, fused: Fused) -> None:
        super().__init__(optimizer)
        self._fused = fused

    def apply(self, rows: Batch, gradient_factor: float) -> None:
        (super().apply if has_step_hooks(self._optimizers) else self._fused.apply)(rows, gradient_factor)

    def _step(self, batch: Batch) -> None:
        def step(_: Optimizer) -> None:
            rows = [Row(row.master, row.group, None, row.store) for row, _ in batch]
            self._fused.apply([(row, g.contiguous()) for row in rows if (g := row.master.grad) is not None], 1.0)

        Optimizer.profile_hook_step(step)(self._optimizer)


@contextmanager
def only(masters: set[torch.Tensor], group: dict[str, Any]) -> Iterator[None]:
    """Leave only these in the group. In place, because inner optimizers share the lists."""
    places = [place for place, master in enumerate(group["params"]) if master in masters]
    lists = [(group[key], list(group[key])) for key in ("params", "param_names") if key in group]
    for shown, whole in lists:
        shown[:] = [whole[place] for place in places]
    try:
        yield
    finally:
        for shown, whole in lists:
            shown[:] = whole


@contextmanager
def _counters_rewound(table: dict[Any, Any], largest: float = math.inf) -> Iterator[None]:
    def counters() -> set[str]:
        return {key for key, value in table.items() if isinstance(key, str) and _may_count(value, largest)}

    before = dict(table)
    snapshot = {key: copy.deepcopy(table[key]) for key in counters() if isinstance(table[key], torch.Tensor)}
    try:
        yield
    finally:
        for key in counters():
            if key in before:
                table[key] = snapshot.get(key, before[key])
            else:
                del table[key]


def _may_count(value: Any, largest: float) -> bool:
    return value.numel() <= largest if isinstance(value, torch.Tensor) else isinstance(value, int | float | tuple)

"""Two ways to apply the user's optimizer to masters: fused, or as itself."""

import copy
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch.optim import Optimizer

from shardwise.offload.conveyor import Conveyor, Operands
from shardwise.offload.disk import put_away
from shardwise.offload.stores import Store
from shardwise.optim.algorithms import Algorithm, Scalars
from shardwise.optim.kernels import cpu, foreach, formats
from shardwise.optim.mapping import algorithm_of
from shardwise.precision.rounding import adopt_edits

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Row:
    """What is updated of one parameter, which may be nothing."""

    master: torch.Tensor
    """As it stands in the optimizer's groups."""
    group: int
    rounded: torch.Tensor | None
    """The weights that the model computes with, if they are not the masters themselves."""
    store: Store
    """Where its optimizer state belongs."""


class Rule(Protocol):
    def apply(self, rows: Sequence[tuple[Any, torch.Tensor]], gradient_factor: float) -> None:
        """Update these rows with their gradients, which may be used up."""


def choose_algorithm(
    optimizer: Optimizer, devices: set[torch.device], dtypes: set[torch.dtype], *, wanted: bool = True
) -> Algorithm | None:
    """None if the optimizer is to run as itself. One log line says which, and why."""
    found = algorithm_of(optimizer) if wanted else "shardwise.fused_step is off"
    if isinstance(found, Algorithm):
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
            found = "it has step hooks"
        elif not dtypes <= {torch.float32, torch.float16, torch.bfloat16}:
            found = "the kernels take only fp32, fp16 and bf16"
        elif found.name != "Adam" and not all(_has_cpu_kernels(device, dtypes) for device in devices):
            found = "only Adam has a kernel for this device"
    if isinstance(found, str):
        logger.info("%s runs as itself: %s", type(optimizer).__name__, found)
        return None
    logger.info("%s runs as the fused %s, which is the same algorithm", type(optimizer).__name__, found.name)
    return found


def _has_cpu_kernels(device: torch.device, dtypes: set[torch.dtype]) -> bool:
    return device.type == "cpu" and all(map(formats.supports, dtypes))


def _by_kernels(jobs: Sequence[tuple[T, Operands]]) -> dict[tuple[Any, torch.device], list[tuple[T, Operands]]]:
    sorted_jobs: dict[tuple[Any, torch.device], list[tuple[T, Operands]]] = {}
    for job in jobs:
        present = [operand for operand in job[1] if operand is not None]
        kernels = cpu if _has_cpu_kernels(present[0].device, {operand.dtype for operand in present}) else foreach
        sorted_jobs.setdefault((kernels, present[0].device), []).append(job)
    return sorted_jobs


def sum_of_squares(gradients: Sequence[torch.Tensor], device: torch.device, conveyor: Conveyor) -> torch.Tensor:
    """The first pass: a float64 scalar on `device`, which is not finite if any element is not."""
    total = torch.zeros((), dtype=torch.float64, device=device)
    for chunk in conveyor.carry([(None, [gradient.reshape(-1)]) for gradient in gradients], [False]):
        for (kernels, _), jobs in _by_kernels(chunk).items():
            total += kernels.sum_of_squares([operands[0] for _, operands in jobs]).to(device)
    return total


def keep_state_in_store(optimizer: Optimizer, row: Row) -> None:
    state = optimizer.state.get(row.master, {})
    for key, value in state.items():
        if isinstance(value, torch.Tensor) and value.dim():
            state[key] = row.store.take_in(value)
            put_away(state[key])


class Fused:
    def __init__(self, optimizer: Optimizer, algorithm: Algorithm, moments: torch.dtype, conveyor: Conveyor) -> None:
        self._optimizer = optimizer
        self._algorithm = algorithm
        self._moments = moments
        self._conveyor = conveyor

    def apply(self, rows: Sequence[tuple[Row, torch.Tensor]], gradient_factor: float) -> None:
        jobs = [self._job(row, gradient, gradient_factor) for row, gradient in rows if gradient.numel()]
        for chunk in self._conveyor.carry(jobs, changed=[True, True, False, True, True]):
            for (kernels, _), alike in _by_kernels(chunk).items():
                kernels.update(alike)

    def _job(self, row: Row, gradient: torch.Tensor, factor: float) -> tuple[Scalars, Operands]:
        group, state = self._optimizer.param_groups[row.group], self._optimizer.state[row.master]
        names = self._algorithm.moments_of(group)
        # Without a counter, it only matters whether this is the first update.
        step = int(state.get("step", any(state.get(name) is not None for name in names))) + 1
        if self._algorithm.step_kept_as:
            state["step"] = step if self._algorithm.step_kept_as == "int" else torch.tensor(float(step), device="cpu")
        for name in names:
            if state.get(name) is None:
                state[name] = row.store.zeros(row.master.numel(), self._moments).view(row.master.shape)
                if start := group.get("initial_accumulator_value"):
                    put_away(state[name].fill_(start))
            else:
                state[name] = row.store.take_in(state[name].contiguous())
        moments = [state[name] for name in names] + [None] * (2 - len(names))
        operands = [row.master.detach(), row.rounded, gradient, *moments]
        return self._algorithm.scalars(group, step, factor), [None if t is None else t.view(-1) for t in operands]


class OwnStep:
    """With a `batch_size`, in elements, the optimizer is called on a few parameters at a time, to bound memory."""

    def __init__(self, optimizer: Optimizer, batch_size: int | None = None) -> None:
        self._optimizer = optimizer
        self._batch_size = batch_size

    def apply(self, rows: Sequence[tuple[Any, torch.Tensor]], gradient_factor: float) -> None:
        batches = list(self._batches(rows))
        for batch in batches:
            for row, _ in batch:
                if row.rounded is not None:
                    adopt_edits(self._own_part(row), row.rounded)
            self._step_batch(batch, gradient_factor, counts=batch is batches[-1])
            for row, gradient in batch:
                if row.rounded is not None:
                    put_away(row.rounded.copy_(self._own_part(row)))
                keep_state_in_store(self._optimizer, row)
                put_away(self._own_part(row), gradient)

    def _own_part(self, row: Any) -> torch.Tensor:
        part: torch.Tensor = row.master.detach()
        return part

    def _size(self, row: Any) -> int:
        return int(row.master.numel())

    def _batches(self, rows: Sequence[tuple[T, torch.Tensor]]) -> Iterator[list[tuple[T, torch.Tensor]]]:
        batch: list[tuple[T, torch.Tensor]] = []
        size = 0
        for row, gradient in rows:
            if self._batch_size is not None and size >= self._batch_size:
                yield batch
                batch, size = [], 0
            batch.append((row, gradient))
            size += self._size(row)
        yield batch

    def _step_batch(self, batch: Sequence[tuple[Any, torch.Tensor]], factor: float, *, counts: bool) -> None:
        """What the optimizer counts outside its per-parameter state moves on only in the call that `counts`."""
        optimizer = self._optimizer
        batch = [(row, gradient) for row, gradient in batch if gradient.numel()]
        memory = [row.master.detach() for row, _ in batch]
        groups = [
            {key: value if key == "params" else _snapshot(value) for key, value in group.items()}
            for group in optimizer.param_groups
        ]
        counters = {
            name: _snapshot(value)
            for name, value in vars(optimizer).items()
            if isinstance(value, int | float | torch.Tensor)
        }
        # Some optimizers treat a missing gradient as zero, so they must not see the other parameters at all.
        for number, group in enumerate(optimizer.param_groups):
            group["params"] = [row.master for row, _ in batch if row.group == number]
        for row, gradient in batch:
            row.master.grad = gradient.to(row.master.dtype).mul_(factor)
        try:
            optimizer.step()
        finally:
            for group, before in zip(optimizer.param_groups, groups, strict=True):
                if not counts:
                    group.clear()
                group.update({"params": before["params"]} if counts else before)
            vars(optimizer).update({} if counts else counters)
        for (row, _), kept in zip(batch, memory, strict=True):
            row.master.grad = None
            if row.master.data_ptr() != kept.data_ptr():  # some optimizers assign to `data`
                row.master.data = kept.copy_(row.master)


def _snapshot(value: Any) -> Any:
    return copy.deepcopy(value) if isinstance(value, torch.Tensor) else value

"""What an update works on, whether it can be fused, and the two passes of the fused one."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch.optim import Optimizer

from shardwise.offload.disk import evict
from shardwise.offload.pipeline import OffloadPipeline, Operands
from shardwise.offload.stores import Store
from shardwise.optim.algorithms import Algorithm, Scalars
from shardwise.optim.kernels import foreach
from shardwise.optim.kernels.choice import kernels_for
from shardwise.optim.mapping import algorithm_of
from shardwise.sharding.tensors.sharded import ShardedTensor

logger = logging.getLogger(__name__)

T = TypeVar("T")
_HOST = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class Row:
    """What is updated of one parameter, which may be nothing."""

    master: torch.Tensor
    """As it stands in the optimizer's groups."""
    group: int
    low_precision: torch.Tensor | None
    """The weights that the model computes with, if they are not the masters themselves."""
    store: Store
    """Where its optimizer state belongs."""

    @property
    def key(self) -> torch.Tensor:
        """What its state stands under between updates."""
        return self.master

    @property
    def shows_edits(self) -> bool:
        """Whether the update must look in `low_precision` for what the script has written there."""
        return self.low_precision is not None and self.low_precision.device == self.master.device

    def write_weights(self, master: torch.Tensor) -> None:
        if self.low_precision is not None:
            evict(self.low_precision.copy_(master))

    def stored(self, name: str, value: torch.Tensor) -> torch.Tensor:
        """This rank's part of an entry of that state."""
        return value

    def visible(self, name: str, stored: torch.Tensor) -> torch.Tensor:
        """The reverse."""
        return stored


class Rule(Protocol):
    def apply(self, rows: Sequence[tuple[Any, torch.Tensor]], gradient_factor: float) -> None:
        """Update these rows with their gradients, which may be used up."""


def choose_algorithm(
    optimizer: Optimizer, devices: set[torch.device], dtypes: set[torch.dtype], *, wanted: bool = True
) -> Algorithm | None:
    """None if the optimizer is to run as itself. One log line says which, and why."""
    found = algorithm_of(optimizer) if wanted else "shardwise.fused_step is off"
    if isinstance(found, Algorithm):
        if not dtypes <= {torch.float32, torch.float16, torch.bfloat16}:
            found = "the kernels take only fp32, fp16 and bf16"
        elif found.name != "Adam" and any(kernels_for(device, frozenset(dtypes)) is foreach for device in devices):
            found = "only Adam has a kernel for this device"
    if isinstance(found, str):
        logger.info("%s runs as itself: %s", type(optimizer).__name__, found)
        return None
    logger.info("%s runs as the fused %s, which is the same algorithm", type(optimizer).__name__, found.name)
    return found


def by_kernels(jobs: Sequence[tuple[T, Operands]]) -> dict[tuple[Any, torch.device], list[tuple[T, Operands]]]:
    sorted_jobs: dict[tuple[Any, torch.device], list[tuple[T, Operands]]] = {}
    for job in jobs:
        present = [operand for operand in job[1] if operand is not None]
        kernels = kernels_for(present[0].device, frozenset([operand.dtype for operand in present]))
        sorted_jobs.setdefault((kernels, present[0].device), []).append(job)
    return sorted_jobs


def keep_state_in_store(optimizer: Optimizer, row: Row) -> None:
    state = optimizer.state.get(row.master, {})
    for key, value in state.items():
        if isinstance(value, torch.Tensor) and value.dim() and not getattr(value, "is_paged", False):
            state[key] = row.store.take_in(value)
            evict(state[key])


class Fused:
    def __init__(
        self, optimizer: Optimizer, algorithm: Algorithm, moments: torch.dtype, pipeline: OffloadPipeline
    ) -> None:
        self._optimizer = optimizer
        self._algorithm = algorithm
        self._moments = moments
        self._pipeline = pipeline

    def apply(self, rows: Sequence[tuple[Row, torch.Tensor]], gradient_factor: float) -> None:
        # Rows of which this rank has no element still count their steps.
        jobs: dict[bool, list[tuple[Scalars, Operands]]] = {}
        known: dict[tuple[int, int], Scalars] = {}
        for row, gradient in rows:
            if (job := self._job(row, gradient, gradient_factor, known)) and gradient.numel():
                jobs.setdefault(row.shows_edits, []).append(job)
        for adopts_edits, members in jobs.items():
            for chunk in self._pipeline.carry(members, changed=[True, True, False, True, True]):
                for (kernels, _), alike in by_kernels(chunk).items():
                    kernels.update(alike, adopts_edits=adopts_edits)

    def _job(
        self, row: Row, gradient: torch.Tensor, factor: float, known: dict[tuple[int, int], Scalars]
    ) -> tuple[Scalars, Operands]:
        """`known` holds the scalars so far, by group and step."""
        group, state = self._optimizer.param_groups[row.group], self._optimizer.state[row.key]
        names = self._algorithm.moments_of(group)
        # Without a counter, it only matters whether this is the first update.
        counter = state["step"] if "step" in state else any(state.get(name) is not None for name in names)
        step = int(counter) + 1
        if self._algorithm.step_kept_as:
            as_int = self._algorithm.step_kept_as == "int"
            state["step"] = step if as_int else torch.scalar_tensor(step, dtype=torch.get_default_dtype(), device=_HOST)
        moments = [self._moment(row, state, name, group) for name in names] + [None] * (2 - len(names))
        if (row.group, step) not in known:
            known[row.group, step] = self._algorithm.scalars(group, step, factor)
        return known[row.group, step], [row.master.detach(), row.low_precision, gradient, *moments]

    def _moment(self, row: Row, state: dict[str, Any], name: str, group: dict[str, Any]) -> torch.Tensor:
        if (value := state.get(name)) is None:
            moment = row.store.zeros(row.master.numel(), self._moments).view(row.master.shape)
            if start := group.get("initial_accumulator_value"):
                evict(moment.fill_(start))
        else:
            moment = row.store.take_in(row.stored(name, value).contiguous())
        if value is None or (value.shard.local if isinstance(value, ShardedTensor) else value) is not moment:
            state[name] = row.visible(name, moment)
        return moment

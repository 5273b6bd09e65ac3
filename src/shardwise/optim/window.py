"""The micro-batches between two updates, and what all ranks' windows add up to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardwise.distributed.coordinator import Coordinator, describe_by_rank, digest
from shardwise.errors import RankMismatchError, UsageError


@dataclass
class Window:
    position: int = 0
    """Calls of `engine.step` so far."""
    share: float = 0.0
    """The sum of the factors that losses were multiplied by. A full window of plain losses gives 1."""
    weighted: int = 0
    unweighted: int = 0
    loss_sum: torch.Tensor | None = None
    unscaled: bool = False
    """Holds gradients that came without the loss scale."""
    awaiting_step: bool = False
    """A backward has run since the last `engine.step`."""
    from_other_engine: bool = False
    """Holds gradients from another engine's backward."""
    discards: int = 0
    request: int = 0
    """What this rank wants done after the update, in a number of the engine's choice."""

    def add_loss(self, loss: torch.Tensor, share: float) -> None:
        loss = loss.detach().float().reshape(()) * share
        self.loss_sum = loss if self.loss_sum is None else self.loss_sum + loss


@dataclass(frozen=True)
class StepStatistics:
    """The same, to the bit, on every rank."""

    sum_of_squares: float
    divisor: float
    """What the mean over ranks must be divided by to be a mean over micro-batches, or over their weights."""
    mean_share: float
    """Of one weighted micro-batch."""
    micro_batches: int
    loss: float | None
    """The mean that the update follows. None if it came by a bare `loss.backward()`."""
    ranks_with_bad_loss: list[int]
    rates: list[float]
    """Those of a rank that still has data."""
    ranks_agree: bool
    """On their optimizers' groups and options, and on which parameters have gradients."""
    request: int
    """The highest of any rank."""


def own_numbers(
    window: Window, *, sum_of_squares: torch.Tensor, options: int, membership: int, rates: Sequence[float], joined: bool
) -> list[float]:
    """This rank's row of the table. `options` and `membership` are digests, for the ranks to compare."""
    loss_sum = torch.zeros_like(sum_of_squares) if window.loss_sum is None else window.loss_sum.to(sum_of_squares)
    measured = torch.stack([sum_of_squares, loss_sum]).tolist()  # a step's only wait for the device
    counts = [window.share, window.weighted, window.unweighted, window.unscaled, window.discards, joined]
    return [*measured, *counts, window.loss_sum is not None, window.request, options, membership, digest(rates)]


@np.errstate(all="ignore")
def add_up(coordinator: Coordinator, table: Any, rates: Sequence[float], *, short: bool) -> StepStatistics:
    """`table` is an array of every rank's `own_numbers`."""
    squares, losses, shares, weighted, unweighted, unscaled, discards, have_joined, has_loss, requests = table.T[:-3]
    option_prints, membership_prints, rate_prints = table.T[-3:]
    if _differ(discards):
        dropped = describe_by_rank([f"{count:g} time(s)" for count in discards], "dropped them")
        raise RankMismatchError(
            f"gradients were dropped on some ranks only, by zero_grad or a backward that raised ({dropped})"
        )
    if unscaled.any():
        raise UsageError("fp16 gradients need the loss scale: call engine.backward(loss), not loss.backward()")
    if weighted.any() and unweighted.any():
        raise UsageError("pass `weight` to every backward between two updates, on every rank, or to none")
    if not weighted.any():
        shares = shares.clip(max=1.0) if short or have_joined.any() else np.ones_like(shares)
    active, counts = have_joined == 0, weighted + unweighted
    agree = not (_differ(option_prints[active]) or _differ(membership_prints))
    if _differ(rate_prints):
        all_rates = coordinator.share_json(rates)
        compared = [theirs for theirs, is_active in zip(all_rates, active, strict=True) if is_active]
        if agree and not all(_are_close(theirs, compared[0]) for theirs in compared):
            raise RankMismatchError(
                "ranks would update with different learning rates "
                f"({describe_by_rank(list(map(str, all_rates)), 'has')}); "
                "pass the scheduler to initialize, or step it alike on all ranks"
            )
        rates = all_rates[np.where(active | ~active.any(), counts, -1).argmax()]
    divisor = float(shares.mean()) or 1.0
    return StepStatistics(
        sum_of_squares=float(squares.sum()),
        divisor=divisor,
        mean_share=float(shares.sum() / weighted.sum()) if weighted.any() else 0.0,
        micro_batches=round(float(counts.sum())),
        loss=float(losses.mean()) / divisor if has_loss.any() else None,
        ranks_with_bad_loss=np.flatnonzero(~np.isfinite(losses)).tolist(),
        rates=list(rates),
        ranks_agree=agree,
        request=int(requests.max()),
    )


def _differ(column: Any) -> bool:
    return bool((column != column[:1]).any())


def _are_close(rates: Sequence[float], others: Sequence[float]) -> bool:
    return all(math.isclose(a, b) or (math.isnan(a) and math.isnan(b)) for a, b in zip(rates, others, strict=True))

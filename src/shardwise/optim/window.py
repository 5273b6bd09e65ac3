"""The micro-batches between two updates, and what all ranks' windows add up to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from shardwise.distributed.coordinator import Coordinator, describe_by_rank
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
    used: list[bool]


def gather_statistics(
    coordinator: Coordinator,
    window: Window,
    *,
    sum_of_squares: torch.Tensor,
    used: Sequence[bool],
    rates: Sequence[float],
    short: bool,
    joined: bool,
) -> StepStatistics:
    loss_sum = torch.zeros_like(sum_of_squares) if window.loss_sum is None else window.loss_sum.to(sum_of_squares)
    measured = torch.stack([sum_of_squares, loss_sum]).tolist()  # a step's only wait for the device
    counts = [window.share, window.weighted, window.unweighted, window.unscaled, window.discards, joined]
    counts.append(window.loss_sum is not None)
    table = coordinator.share(torch.tensor([*measured, *counts, *rates, *used], dtype=torch.float64, device="cpu"))
    figures, all_rates, all_used = table.split([len(measured) + len(counts), len(rates), len(used)], dim=1)
    squares, losses, shares, weighted, unweighted, unscaled, discards, have_joined, has_loss = figures.T.tolist()
    if len(set(discards)) > 1:
        dropped = describe_by_rank([f"{count:g} time(s)" for count in discards], "dropped them")
        raise RankMismatchError(
            f"gradients were dropped on some ranks only, by zero_grad or a backward that raised ({dropped})"
        )
    if any(unscaled):
        raise UsageError("fp16 gradients need the loss scale: call engine.backward(loss), not loss.backward()")
    if any(weighted) and any(unweighted):
        raise UsageError("pass `weight` to every backward between two updates, on every rank, or to none")
    if not any(weighted):
        shares = [min(share, 1.0) if short or any(have_joined) else 1.0 for share in shares]
    active = [rank for rank, has_joined in enumerate(have_joined) if not has_joined]
    if len(active) > 1 and not all_rates[active].isclose(all_rates[active[0]], rtol=1e-9, atol=0, equal_nan=True).all():
        theirs = describe_by_rank(list(map(str, all_rates.tolist())), "has")
        raise RankMismatchError(
            f"ranks would update with different learning rates ({theirs}); "
            "pass the scheduler to initialize, or step it alike on all ranks"
        )
    leader = max(active or range(len(shares)), key=lambda rank: weighted[rank] + unweighted[rank])
    divisor = sum(shares) / len(shares) or 1.0
    return StepStatistics(
        sum_of_squares=sum(squares),
        divisor=divisor,
        mean_share=sum(shares) / sum(weighted) if any(weighted) else 0.0,
        micro_batches=round(sum(weighted) + sum(unweighted)),
        loss=sum(losses) / len(losses) / divisor if any(has_loss) else None,
        ranks_with_bad_loss=[rank for rank, loss in enumerate(losses) if not math.isfinite(loss)],
        rates=all_rates[leader].tolist(),
        used=all_used.any(dim=0).tolist(),
    )

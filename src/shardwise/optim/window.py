"""The micro-batches between two updates, and what all ranks' windows add up to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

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


def gather_statistics(
    coordinator: Coordinator,
    window: Window,
    *,
    sum_of_squares: torch.Tensor,
    options: int,
    membership: int,
    rates: Sequence[float],
    short: bool,
    joined: bool,
) -> StepStatistics:
    """Add up all ranks' windows, in one exchange. `options` and `membership` are digests, for the ranks to compare."""
    loss_sum = torch.zeros_like(sum_of_squares) if window.loss_sum is None else window.loss_sum.to(sum_of_squares)
    measured = torch.stack([sum_of_squares, loss_sum]).tolist()  # a step's only wait for the device
    counts = [window.share, window.weighted, window.unweighted, window.unscaled, window.discards, joined]
    counts += [window.loss_sum is not None, window.request, options, membership, digest(rates)]
    table = coordinator.share(torch.tensor([*measured, *counts], dtype=torch.float64, device="cpu")).T.tolist()
    squares, losses, shares, weighted, unweighted, unscaled, discards, have_joined, has_loss, requests = table[:-3]
    option_prints, membership_prints, rate_prints = table[-3:]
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
    agree = len({option_prints[rank] for rank in active}) <= 1 and len(set(membership_prints)) == 1
    all_rates = coordinator.share_json(rates) if len(set(rate_prints)) > 1 else [list(rates)] * len(shares)
    if agree and not all(_are_close(all_rates[rank], all_rates[active[0]]) for rank in active[1:]):
        raise RankMismatchError(
            f"ranks would update with different learning rates ({describe_by_rank(list(map(str, all_rates)), 'has')}); "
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
        rates=all_rates[leader],
        ranks_agree=agree,
        request=int(max(requests)),
    )


def _are_close(rates: Sequence[float], others: Sequence[float]) -> bool:
    return all(math.isclose(a, b) or (math.isnan(a) and math.isnan(b)) for a, b in zip(rates, others, strict=True))

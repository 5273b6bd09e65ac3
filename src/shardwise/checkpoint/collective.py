"""Steps that fail on all ranks or on none."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardwise.distributed.coordinator import Coordinator
from shardwise.errors import CheckpointError, RankLostError, RankMismatchError, ShardwiseError


def share_bytes(coordinator: Coordinator, data: bytes) -> Iterator[bytes]:
    """Every rank's, each copied out only when it is asked for. All ranks must be known to be here."""
    lengths = coordinator.share(torch.tensor([len(data)], device="cpu")).view(-1).tolist()
    table = coordinator.share(torch.frombuffer(bytearray(data.ljust(max(*lengths, 1))), dtype=torch.uint8)).numpy()
    return (row[:length].tobytes() for row, length in zip(table, lengths, strict=True))


def on_all_ranks(
    coordinator: Coordinator, failure: str, step: Callable[[], Any], then_barrier: Callable[[], None] | None = None
) -> list[Any]:
    """Run `step` and return what it gave on each rank, which JSON must hold. All ranks must be known to be here.

    A step that runs the user's code may fetch sharded weights, and needs `then_barrier` to have that served.
    """
    result, problem, cause = None, None, None
    try:
        result = step()
    except (RankLostError, RankMismatchError):
        raise
    except Exception as error:
        problem = str(error) if isinstance(error, ShardwiseError | OSError) else f"{type(error).__name__}: {error}"
        cause = error
    if then_barrier:
        then_barrier()
    results, problems = zip(*coordinator.share_json([result, problem]), strict=True)
    ranks_of: dict[str, list[str]] = {}
    for rank, text in enumerate(problems):
        if text is not None:
            ranks_of.setdefault(text, []).append(str(rank))
    if ranks_of:
        reports = [
            text if len(ranks) == coordinator.size else f"{text} (on rank{'s' * (len(ranks) > 1)} {', '.join(ranks)})"
            for text, ranks in ranks_of.items()
        ]
        raise CheckpointError(f"{failure}: {'; '.join(reports[:3])}") from cause
    return list(results)

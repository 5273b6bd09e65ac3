"""`deepspeed.utils.logging`."""

import logging
from collections.abc import Collection

import torch.distributed as dist

logger = logging.getLogger("shardwise")


def log_dist(message: str, ranks: Collection[int] | None = None, level: int = logging.INFO) -> None:
    """Log on these ranks, where -1 means all, or anywhere before the ranks have met."""
    if not dist.is_initialized():
        logger.log(level, "%s", message)
    elif not {-1, dist.get_rank()}.isdisjoint(ranks or ()):
        logger.log(level, "[Rank %d] %s", dist.get_rank(), message)

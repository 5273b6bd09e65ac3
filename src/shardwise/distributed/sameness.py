"""Check at start-up that all ranks were given the same thing."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from shardwise.distributed.coordinator import describe_by_rank
from shardwise.errors import RankMismatchError


def _share(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def require_same(what: str, facts: Mapping[str, str]) -> None:
    """Raise on every rank, naming the first fact that differs. Their order counts."""
    digest = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
    if len(set(_share(digest))) == 1:
        return
    everyone = _share(facts)
    for name in dict.fromkeys(name for theirs in everyone for name in theirs):
        values = [theirs.get(name, "absent") for theirs in everyone]
        if len(set(values)) > 1:
            raise RankMismatchError(f"ranks differ in their {what}, at {name} ({describe_by_rank(values, 'is')})")
    raise RankMismatchError(f"ranks have the parts of their {what} in different orders")

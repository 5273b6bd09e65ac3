"""Check at start-up that all ranks were given the same thing."""

import hashlib
import json
from collections.abc import Mapping

from shardwise.comm.agreement import Agreement, describe_by_rank
from shardwise.errors import RankMismatchError


def require_same(agreement: Agreement, what: str, facts: Mapping[str, str]) -> None:
    """Raise on every rank, naming the first fact that differs. Their order counts."""
    digest = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
    if len(set(agreement.share_json(digest))) == 1:
        return
    everyone = agreement.share_json(facts)
    for name in dict.fromkeys(name for theirs in everyone for name in theirs):
        values = [theirs.get(name, "absent") for theirs in everyone]
        if len(set(values)) > 1:
            raise RankMismatchError(f"ranks differ in their {what}, at {name} ({describe_by_rank(values, 'is')})")
    raise RankMismatchError(f"ranks have the parts of their {what} in different orders")

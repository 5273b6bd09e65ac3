"""Ranks that have the same tensor, where a model that splits itself has different ones under one name."""

import torch
import torch.distributed as dist

from shardwise.distributed.groups import ProcessGroups
from shardwise.distributed.streams import finish

Kin = tuple[tuple[int, ...], ...]


def broadcast_to_kin(
    groups: ProcessGroups, kin: Kin | None, tensor: torch.Tensor, source: int | None = None
) -> torch.Tensor:
    """Like `groups.broadcast`, within each set. Its source is at the place that `source` has in its own set."""
    if kin is None:
        return groups.broadcast(tensor, source)
    tensor = tensor.to(groups.device).contiguous()
    place = next((ranks.index(source) for ranks in kin if source is not None and source in ranks), 0)
    own = next(ranks for ranks in kin if dist.get_rank() in ranks)
    if (transport := groups.transport("gather", kin)) and tensor.numel():
        finish(transport.gather_parts(tensor.view(-1), {own[place]: slice(0, tensor.numel())}))
    return tensor

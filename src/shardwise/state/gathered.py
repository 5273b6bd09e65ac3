"""Make parameters whole for the length of a block."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwise.errors import UsageError
from shardwise.platforms.pytorch.parameter import TorchParameter, link_of


class GatheredParameters:
    """Inside, `params` hold their full values and can be edited. All ranks enter it.

    With `modifier_rank`, that rank's edits reach all ranks. Without, every rank must make the same edits.
    `fwd_module` is accepted for DeepSpeed's sake: weights read by another module are found by themselves.
    """

    def __init__(
        self,
        params: torch.Tensor | Iterable[torch.Tensor | None] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        tensors: list[Any] = [params] if params is None or hasattr(params, "shape") else list(params)
        pairs = [(link_of(tensor), tensor) for tensor in tensors if enabled and tensor is not None]
        if any(link and torch.is_tensor(tensor) and link.tensor is not tensor for link, tensor in pairs):
            raise UsageError("under fully_shard, call unshard on the module, or use full_state_dict")
        self._modifier_rank = modifier_rank
        self._links: dict[Any, list[TorchParameter]] = {}
        # The caller's order may differ by rank: transformers passes the members of a set.
        for link in sorted({link for link, _ in pairs if link}, key=_place):
            self._links.setdefault(link.owner, []).append(link)
        if self._links and modifier_rank is not None and not 0 <= modifier_rank < dist.get_world_size():
            raise UsageError(f"modifier_rank is {modifier_rank}, but the job has {dist.get_world_size()} rank(s)")

    def __enter__(self) -> None:
        for owner, links in self._links.items():
            units = self._transient_units(owner, links)
            owner.scheduler.pin(units)
            if units and not owner.scheduler.in_forward and not owner.platform.in_backward():
                owner.executor.serve_others("forward")

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for owner, links in self._links.items():
            units = self._transient_units(owner, links)
            try:
                if self._modifier_rank is not None and error_type is None:
                    owner.barrier(f"the end of GatheredParameters({len(links)} from {links[0].name})")
                    for link in links:
                        if not owner.slots[link].buffer.placement.reshards:
                            link.reclaim()
                        link.tensor.data = link.tensor.data.contiguous()
                        dist.broadcast(link.tensor.data.view(-1).view(torch.uint8), self._modifier_rank)
            finally:
                for unit in units:
                    owner.units[unit].expect_edits()
                owner.scheduler.unpin(units)

    @staticmethod
    def _transient_units(owner: Any, links: list[TorchParameter]) -> list[int]:
        return [unit for unit in dict.fromkeys(owner.slots[link].unit for link in links) if owner.units[unit].reshards]


def _place(link: TorchParameter) -> tuple[int, int, int, int]:
    """The same on all ranks."""
    slot = link.owner.slots[link]
    return link.owner.coordinator.party, slot.unit, link.owner.units[slot.unit].buffers.index(slot.buffer), slot.index

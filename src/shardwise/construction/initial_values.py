"""The value that each parameter starts from."""

import logging
import os
from collections.abc import Set

import torch
import torch.distributed as dist
from torch import nn

from shardwise.construction import meta
from shardwise.construction.init import InitContext
from shardwise.construction.weight_files import WeightFiles
from shardwise.errors import ConfigError
from shardwise.platforms.pytorch.parameter import link_of

logger = logging.getLogger(__name__)


class InitialValues:
    """Hands out one full parameter at a time, the same on all ranks: from files, from shards, or from rank 0."""

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        weights: str | os.PathLike[str] | None = None,
        *,
        ignored: Set[torch.Tensor] = frozenset(),
    ) -> None:
        self._model = model
        self._device = device
        links = {link for tensor in model.parameters() if (link := link_of(tensor)) and link.tensor is tensor}
        for owner in {link.owner for link in links}:
            if not isinstance(owner, InitContext) and not links >= owner.slots.keys():
                raise ConfigError("this model shares parameters with another that is sharded; put both in one module")
            owner.adopt_edits(allow_displaced=True)
        self._files = None if weights is None else WeightFiles(weights, model)
        if self._files and self._files.missing and dist.get_rank() == 0:
            logger.warning("not in %s, and so newly initialised: %s", weights, ", ".join(self._files.missing))
        tensors = (*model.named_parameters(), *model.named_buffers())
        if blank := {
            name: tensor
            for name, tensor in tensors
            if tensor.is_meta and not (self._is_stored(tensor) or tensor in ignored)
        }:
            meta.initialise(model, blank, self._device)

    def of(self, tensor: nn.Parameter) -> torch.Tensor:
        tensor.grad = None
        previous = link_of(tensor)
        sharded: torch.Tensor | None = previous.owner.hand_over(previous) if previous else None
        if self._files and tensor in self._files:
            if tensor.is_meta:
                meta.replace_meta(tensor, torch.empty(0, dtype=tensor.dtype))
            return self._files.read(tensor)
        return from_first_rank(tensor.detach(), self._device) if sharded is None else sharded

    def place_buffers(self, dtype: torch.dtype | None) -> None:
        for buffer in self._model.buffers():
            if self._files and buffer in self._files:
                value = self._files.read(buffer).to(self._device, buffer.dtype, copy=True)
            else:
                value = from_first_rank(buffer, self._device)
            if buffer.is_meta:
                meta.replace_meta(buffer, torch.empty(0, dtype=buffer.dtype))
            buffer.data = value.to(dtype) if dtype and value.is_floating_point() else value

    def _is_stored(self, tensor: torch.Tensor) -> bool:
        return self._files is not None and tensor in self._files


def from_first_rank(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Ranks that were seeded differently must still start from one model."""
    tensor = tensor.to(device).contiguous()
    if dist.get_world_size() > 1 and tensor.numel():
        dist.broadcast(tensor.view(-1).view(torch.uint8), 0)
    return tensor

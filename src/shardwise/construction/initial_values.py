"""The value that each parameter starts from."""

import logging
import os
from collections.abc import Set

import torch
from torch import nn

from shardwise.construction import meta
from shardwise.construction.init import InitContext
from shardwise.construction.weight_files import WeightFiles
from shardwise.distributed.groups import ProcessGroups
from shardwise.errors import ConfigError
from shardwise.offload.stores import Store
from shardwise.sharding.kin import Kin, broadcast_to_kin
from shardwise.sharding.parameter import ShardedParameter, sharded_parameter

logger = logging.getLogger(__name__)


class InitialValues:
    """Hands out one full parameter at a time, the same on all ranks: from files, from shards, or from the first rank.

    Args:
        model: Its meta tensors are initialised now.
        groups: The ranks that must agree.
        weights: Safetensors files to read from.
        ignored: Parameters to leave alone.
        boxes: Parameters that are only this rank's box of a larger tensor.
        may_follow: This is one of several calls of `fully_shard`, after which the script may yet load weights.
        store: Where meta tensors' shards lie meanwhile. Without one they are initialised on the host, and so draw the
            numbers of plain construction.
    """

    def __init__(
        self,
        model: nn.Module,
        groups: ProcessGroups,
        weights: str | os.PathLike[str] | None = None,
        *,
        ignored: Set[torch.Tensor] = frozenset(),
        boxes: Set[torch.Tensor] = frozenset(),
        may_follow: bool = False,
        store: Store | None = None,
    ) -> None:
        self._model = model
        self._groups = groups
        self._kin: Kin | None = None
        """If the model has split itself, its buffers may differ as its parameters do."""
        parameters = {parameter for parameter in map(sharded_parameter, model.parameters()) if parameter}
        for owner in sorted({parameter.model for parameter in parameters}, key=lambda each: each.coordinator.number):
            if owner.masters_are_visible and not may_follow:
                raise ConfigError("this model has been through fully_shard; train it with a loop of your own")
            if not (isinstance(owner, InitContext) or owner.masters_are_visible or parameters >= set(owner.parameters)):
                raise ConfigError("this model shares parameters with another that is sharded; put both in one module")
            if not owner.masters_are_visible:
                for parameter in owner.parameters:
                    parameter.fetch_copies()
                owner.barrier("the hand-over of sharded parameters")
            owner.adopt_edits(allow_displaced=True)
            if isinstance(owner, InitContext) and owner.edits_in_parts and owner.groups.ranks == groups.ranks:
                owner.edits.compare()
        self._files = None if weights is None else WeightFiles(weights, model)
        if self._files and self._files.missing and torch.distributed.get_rank() == groups.ranks[0]:
            logger.warning("not in %s, and so newly initialised: %s", weights, ", ".join(self._files.missing))
        tensors = (*model.named_parameters(), *model.named_buffers())
        blank = {name: t for name, t in tensors if t.is_meta and not (self._is_stored(t) or t in ignored)}
        self.initialisation = meta.Initialisation(model, groups.device)
        if blank:
            host = torch.device("cpu")
            place = (groups, store) if store else (groups.on(host), Store(host))
            self.initialisation = meta.initialise(model, blank, *place, boxes)
        if not may_follow:
            self.initialisation.refuse_unset()

    def of(self, parameter: ShardedParameter) -> torch.Tensor:
        tensor, kin = parameter.tensor, parameter.spec.kin
        if kin and parameter.spec.division.stored_as is None:
            self._kin = kin
        if previous := sharded_parameter(tensor):
            if kin and previous.spec.kin != kin and not (self._files and tensor in self._files):
                raise ConfigError(
                    f"{parameter.name} differs from rank to rank, but has been given one value for all of them; "
                    "build this model outside zero.Init, and not on the meta device"
                )
            sharded = previous.model.hand_over(previous)
        else:
            tensor.grad = None
        if self._files and tensor in self._files:
            if tensor.is_meta:
                meta.replace_meta(tensor, torch.empty(0, dtype=tensor.dtype))
            return self._files.read(tensor)
        return sharded if previous else broadcast_to_kin(self._groups, kin, tensor.detach())

    def place_buffers(self, dtype: torch.dtype | None) -> None:
        for buffer in self._model.buffers():
            if self._files and buffer in self._files:
                value = self._files.read(buffer).to(self._groups.device, buffer.dtype, copy=True)
            else:
                value = self._from_first_rank(buffer)
            if buffer.is_meta:
                meta.replace_meta(buffer, torch.empty(0, dtype=buffer.dtype))
            value = value.to(dtype) if dtype and value.is_floating_point() else value
            if buffer.layout == torch.strided:
                buffer.data = value
            elif value is not buffer:
                torch.utils.swap_tensors(buffer, value)

    def _from_first_rank(self, buffer: torch.Tensor) -> torch.Tensor:
        """Ranks that were seeded differently must still start from one model."""
        if hasattr(buffer, "device_mesh"):
            return buffer
        if buffer.layout == torch.strided:
            return broadcast_to_kin(self._groups, self._kin, buffer)
        if buffer.layout not in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
            raise ConfigError(f"the model has a buffer of layout {buffer.layout}; use a dense, COO, CSR or CSC tensor")
        own = buffer.to_sparse_coo().coalesce()
        count = int(self._groups.broadcast(torch.tensor(len(own.values()))))
        indices, values = own.indices(), own.values()
        if count != len(values):
            indices, values = indices.new_empty(len(indices), count), values.new_empty(count, *values.shape[1:])
        parts = self._groups.broadcast(indices.clone()), self._groups.broadcast(values.clone())
        with torch.sparse.check_sparse_tensor_invariants(False):  # given only the argument, torch 2.11 warns
            shared = torch.sparse_coo_tensor(*parts, own.shape, is_coalesced=True)
        return shared.to_sparse(layout=buffer.layout)

    def _is_stored(self, tensor: torch.Tensor) -> bool:
        return self._files is not None and tensor in self._files

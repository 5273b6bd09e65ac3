"""What the state dicts of a model under `fully_shard`, and of its optimizer, hold."""

import torch
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.distributed.tensor import Shard as ByRows

from shardwise.composable.registration import registration_of
from shardwise.sharding.tensors.gathered import WholeCopy
from shardwise.sharding.tensors.shards import Shard
from shardwise.torch_internals import called_from


def entry_for(shard: Shard) -> torch.Tensor:
    """A whole tensor on the CPU, which any one rank can save, and whose edits reach the shards.

    `torch.distributed.checkpoint` gets a DTensor instead, cut as FSDP2 cuts, so that no rank holds the whole model.
    """
    cut = shard.cut
    if not cut.shape or not called_from("torch.distributed.checkpoint"):
        return WholeCopy.of(shard, torch.device("cpu")).view()
    if cut.split:
        shard.barrier("a read")
        return cut.split.distributed(cut.gather_box(shard.read()))
    mesh = registration_of(cut.model.units[-1].modules[0]).mesh
    placements = [Replicate(), ByRows(0)][-mesh.ndim :]
    rows = distribute_tensor(shard.gather(), mesh, placements, src_data_rank=None)
    own = rows.to_local().clone()  # a view would keep the whole alive
    return DTensor.from_local(own, mesh, placements, shape=rows.shape, stride=rows.stride())

"""Decide each parameter's spec from a config."""

from collections.abc import Mapping, Set

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardwise.config.schema import Zero
from shardwise.distributed.mesh import Placement
from shardwise.offload.plan import OffloadPlan
from shardwise.precision.policy import KeptInFp32, Precision
from shardwise.sharding.boxes import Division
from shardwise.sharding.spec import ParameterSpec, Storage


def specs_for(
    model: nn.Module,
    trained: Set[torch.Tensor],
    mesh: DeviceMesh,
    zero: Zero,
    precision: Precision,
    kept: KeptInFp32,
    offload: OffloadPlan,
    divisions: Mapping[torch.Tensor, Division] | None = None,
) -> dict[torch.Tensor, ParameterSpec]:
    """Offload's `ratio` is met by whole parameters, from the model's start, which backward reaches last."""
    placement = Placement.on(mesh, reshards=zero.stage == 3)
    resident = placement.resident()
    # TorchScript reads its weights where nothing can fetch them first.
    scripted = {
        p for module in model.modules() if isinstance(module, torch.jit.ScriptModule) for p in module.parameters()
    }
    remaining = offload.ratio * sum(tensor.numel() for tensor in trained)
    specs: dict[torch.Tensor, ParameterSpec] = {}
    storages: dict[Storage, Storage] = {}
    for tensor in model.parameters():
        reshards = (
            placement.reshards and tensor.numel() > zero.stage3_param_persistence_threshold and tensor not in scripted
        )
        stores = offload.on_device, offload.on_device
        if tensor not in trained or remaining > 0:
            stores = offload.weights if reshards else offload.on_device, offload.state
            remaining -= tensor.numel() * (tensor in trained)
        dtypes = precision.dtypes_for(tensor.dtype, in_fp32=id(tensor) in kept.parameters)
        own, division = placement if reshards else resident, (divisions or {}).get(tensor, Division())
        storage = Storage(own.boxed(division.boxes.holders) if division.boxes else own, dtypes, *stores)
        specs[tensor] = ParameterSpec(tuple(tensor.shape), storages.setdefault(storage, storage), division=division)
    return specs

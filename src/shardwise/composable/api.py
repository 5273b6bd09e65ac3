"""`fully_shard`, and clipping."""

from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy
from torch.distributed.tensor import DTensor, Shard

from shardwise.composable.module import become_sharded
from shardwise.composable.optimizers import follow_optimizers
from shardwise.composable.registration import REGISTRATION, Registration, registration_of, registrations_in
from shardwise.construction.builder import build_units, check_model
from shardwise.construction.initial_values import InitialValues
from shardwise.distributed.groups import ProcessGroups
from shardwise.distributed.mesh import Placement, data_mesh, ranks_of
from shardwise.distributed.startup import compute_device, init_distributed
from shardwise.errors import ConfigError
from shardwise.offload.stores import Store
from shardwise.platforms.pytorch.platform import TorchPlatform, has_forward
from shardwise.precision.policy import Precision
from shardwise.sharding.model import ShardedModel
from shardwise.sharding.parameter import ShardedParameter, sharded_parameter
from shardwise.sharding.partition import UnitPlan
from shardwise.sharding.spec import ParameterSpec, Split, Storage
from shardwise.torch_internals import parameters_of

__all__ = [
    "CPUOffloadPolicy",
    "FSDPModule",
    "MixedPrecisionPolicy",
    "OffloadPolicy",
    "clip_grad_norm_",
    "fully_shard",
    "register_fsdp_forward_method",
]

Modules = TypeVar("Modules", bound=nn.Module | Sequence[nn.Module])


def fully_shard(
    module: Modules,
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[nn.Parameter], Any] | None = None,
    mp_policy: MixedPrecisionPolicy | None = None,
    offload_policy: OffloadPolicy | None = None,
    ignored_params: Iterable[nn.Parameter] | None = None,
    replicate_params: Iterable[nn.Parameter] | None = None,
) -> Modules:
    """Shard a module's parameters, gradients and optimizer state among ranks, for a training loop of your own.

    The parameters that no earlier call took become one unit, which is gathered for the module's forward and backward
    and whose gradients are averaged during backward. So call it on each block, and last on the whole model. Every
    rank of the mesh makes the same calls. Afterwards each parameter and its `grad` still mean the whole tensor, for
    any optimizer, and the module is an `FSDPModule`.

    Args:
        module: A module that has a forward, or a list of them, which then share one unit.
        mesh: (shard) or (replicate, shard). It may be part of a larger mesh, along whose other axes
            `parallelize_module` has split the parameters. The default shards over the whole job.
        reshard_after_forward: Whether to free the unit until backward. The default frees all but those that
            backward needs first. A number of ranks, as FSDP2 takes, counts as True.
        shard_placement_fn: FSDP2's choice of the dimension to cut. Shards here are flat, so no choice changes anything.
        mp_policy: The dtypes of the computation, the reduction and the output. Parameters keep their own outside it.
        offload_policy: With `CPUOffloadPolicy`, the shards and their gradients lie in host memory.
        ignored_params: These are neither sharded nor averaged.
        replicate_params: These stay whole on each rank, and their gradients are averaged.

    Returns:
        `module` itself.
    """
    modules = list(module) if isinstance(module, Iterable) and not isinstance(module, nn.Module) else [module]
    _require_shardable(modules)
    if not isinstance(reshard_after_forward, int | None):
        raise ConfigError("reshard_after_forward must be True, False, None or a number of ranks")
    root = modules[0] if len(modules) == 1 else nn.ModuleList(modules)
    policy, ignored = mp_policy or MixedPrecisionPolicy(), set(ignored_params or ())
    init_distributed()
    device = compute_device(root.parameters(), on_cuda=mesh is not None and mesh.device_type == "cuda")
    placement = Placement.on(_as_data_mesh(mesh), reshards=True)
    home = Store(device)
    if isinstance(offload_policy, CPUOffloadPolicy):
        home = Store(torch.device("cpu"), pinned=offload_policy.pin_memory and device.type == "cuda")
    precision = Precision(policy.param_dtype, accumulate=policy.reduce_dtype, masters_are_visible=True)
    replicated = set(replicate_params or ())
    parameters = []
    for name, tensor in _own_parameters(root, ignored):
        if shard_placement_fn and not isinstance(shard_placement_fn(tensor), Shard | None):
            raise ConfigError(
                f"shard_placement_fn gives {name} a mesh of its own; call fully_shard on its module instead"
            )
        where = (
            (Placement(placement.ranks, reshards=True), Store(device)) if tensor in replicated else (placement, home)
        )
        storage = Storage(where[0], precision.dtypes_for(tensor.dtype), where[1], where[1])
        spec = ParameterSpec(tuple(tensor.shape), storage, _split_of(name, tensor, placement))
        parameters.append(ShardedParameter(name, tensor, spec, trainable=tensor.requires_grad))
    plan = UnitPlan(type(modules[0]).__name__, True, parameters, modules)

    groups = ProcessGroups(placement.ranks, device)
    coordinator = groups.coordinator()
    check_model("fully_shard", coordinator, root, [plan], {"mp_policy": repr(policy), "mesh": repr(placement)})
    # Nothing above has changed the model, so after an error there it is as the caller made it.
    boxes = {_put_box_in_place(root, parameter) for parameter in parameters if parameter.spec.split}
    values = InitialValues(root, groups, ignored=ignored, boxes=boxes, may_follow=True, store=Store(home.device))
    platform = TorchPlatform(root)
    model = ShardedModel(platform, groups, coordinator, masters_are_visible=True)
    _take_over_inner_units(model, root)
    for each in modules:
        become_sharded(each)
    (unit,) = build_units(model, [plan], values)
    unit.policy.reshard_after_forward = None if reshard_after_forward is None else bool(reshard_after_forward)
    Registration(unit, mesh, policy, values.initialisation, platform.wrappers)
    follow_optimizers()
    return module


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Treat a method other than `forward` and `generate` as part of the computation, as FSDP2's function does.

    Args:
        module: Nothing happens unless it has been through `fully_shard`.
        method_name: The method, which then computes in the dtype of `mp_policy`.
    """
    if REGISTRATION in vars(module):
        registration_of(module).watch(module, method_name)


def clip_grad_norm_(
    parameters: nn.Module | torch.Tensor | Iterable[torch.Tensor], max_norm: float, norm_type: float = 2.0
) -> torch.Tensor:
    """torch's function of this name, which is right on sharded gradients as it is. All ranks call it.

    Args:
        parameters: As for torch's, or a module for all of its parameters.
        max_norm: The gradients are scaled down if their norm exceeds it.
        norm_type: The order of the norm, which may be infinite.

    Returns:
        The norm of the whole gradient, before clipping.
    """
    tensors = parameters.parameters() if isinstance(parameters, nn.Module) else parameters
    return nn.utils.clip_grad_norm_(tensors, max_norm, norm_type)


def _require_shardable(modules: Sequence[Any]) -> None:
    for other in (each for each in modules if not isinstance(each, nn.Module)):
        raise ConfigError(f"fully_shard takes torch modules, not {type(other).__name__}; give a Cell to initialize")
    if any(isinstance(each, torch.jit.ScriptModule) for each in modules):
        raise ConfigError("fully_shard cannot hook a TorchScript module; shard a plain module that calls it")
    if not modules or not all(map(has_forward, modules)):
        raise ConfigError("fully_shard needs a module with a forward, or a list of them; shard a container's members")
    if any(REGISTRATION in vars(each) for each in modules):
        raise ConfigError(f"fully_shard has already been called on this {type(modules[0]).__name__}")
    handles = (sharded_parameter(tensor) for each in modules for tensor in each.parameters())
    for unit in {parameter.unit for parameter in handles if parameter and parameter.shows_masters}:
        if any(inner is modules[0] for outer in unit.modules for inner in outer.modules()):
            raise ConfigError("a module around this one is already sharded; call fully_shard from the inside out")


def _own_parameters(root: nn.Module, ignored: Set[torch.Tensor]) -> list[tuple[str, nn.Parameter]]:
    named = ((name, tensor, sharded_parameter(tensor)) for name, tensor in root.named_parameters())
    return [
        (name, tensor) for name, tensor, taken in named if tensor not in ignored and not (taken and taken.shows_masters)
    ]


def _as_data_mesh(mesh: DeviceMesh | None) -> DeviceMesh:
    if mesh is None:
        return data_mesh(range(dist.get_world_size()), shard=dist.get_world_size())
    if mesh.ndim > 2 or dist.get_rank() not in ranks_of(mesh):
        raise ConfigError("mesh must be (shard) or (replicate, shard), and hold this rank; slice a larger one by name")
    if not all(torch.equal(mesh.mesh, mesh.mesh.sort(dim=axis).values) for axis in range(mesh.ndim)):
        raise ConfigError("the ranks of mesh must ascend along each dimension")
    return data_mesh(ranks_of(mesh), shard=mesh.shape[-1])


def _split_of(name: str, tensor: nn.Parameter, placement: Placement) -> Split | None:
    if not isinstance(tensor, DTensor):
        return None
    if set(ranks_of(tensor.device_mesh)) & set(placement.ranks) != {dist.get_rank()}:
        raise ConfigError(f"{name} is already split among ranks of this mesh; pass mesh= with only the data axes")
    return Split.of(tensor)


def _put_box_in_place(root: nn.Module, parameter: ShardedParameter) -> nn.Parameter:
    """A DTensor cannot change its class, so a plain parameter takes its place, as under FSDP2."""
    split = parameter.tensor
    assert isinstance(split, DTensor)
    parameter.tensor = nn.Parameter(split.to_local().detach(), split.requires_grad)
    for table in map(parameters_of, root.modules()):
        table.update({name: parameter.tensor for name, tensor in table.items() if tensor is split})
    return parameter.tensor


def _take_over_inner_units(model: ShardedModel, root: nn.Module) -> None:
    """One scheduler then runs them all. Those on other ranks remain a model of their own."""
    paths = {id(module): path for path, module in root.named_modules() if path}
    for inner in dict.fromkeys(registration.model for registration in registrations_in([root])):
        if inner.groups.ranks == model.groups.ranks:
            inner.scheduler.release_idle()
            inner.gradients.forget_grads()
            for unit in inner.units:
                registration_of(unit.modules[0]).let_go()
                unit.name = paths.get(id(unit.modules[0]), unit.name)
                model.add(unit)
    for name, tensor in root.named_parameters():
        if (parameter := sharded_parameter(tensor)) and parameter.model is model:
            parameter.name = name

"""`fully_shard`, the methods that it gives a module, and clipping."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy

from shardwise.composable.registration import REGISTRATION, Registration, registrations_in
from shardwise.composable.runtime import TwinParameter
from shardwise.composable.state_dicts import use_whole_tensors
from shardwise.distributed.startup import compute_device, init_distributed
from shardwise.errors import ConfigError, UsageError
from shardwise.offload.stores import Store
from shardwise.platforms.pytorch.parameter import link_of
from shardwise.sharding.layout import Placement

Modules = TypeVar("Modules", bound=nn.Module | Sequence[nn.Module])


def fully_shard(
    module: Modules,
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | None = None,
    mp_policy: MixedPrecisionPolicy | None = None,
    offload_policy: OffloadPolicy | None = None,
    ignored_params: Iterable[nn.Parameter] | None = None,
    replicate_params: Iterable[nn.Parameter] | None = None,
) -> Modules:
    """Make a unit of the parameters that no earlier call took. Call it on the blocks first, and last on the model.

    Afterwards `module.parameters()` are this rank's flat shards, for any elementwise optimizer.
    A 2-D `mesh` is (replicate, shard). `ignored_params` are left alone; `replicate_params` stay whole and are averaged.
    """
    modules = list(module) if isinstance(module, Iterable) and not isinstance(module, nn.Module) else [module]
    for other in (each for each in modules if not isinstance(each, nn.Module)):
        raise ConfigError(f"fully_shard takes torch modules, not {type(other).__name__}; give a Cell to initialize")
    if not modules or any(type(each).forward is nn.Module.forward for each in modules):
        raise ConfigError("fully_shard needs a module with a forward, or a list of them; shard a container's members")
    if any(REGISTRATION in vars(each) for each in modules):
        raise ConfigError(f"fully_shard has already been called on this {type(modules[0]).__name__}")
    if not isinstance(reshard_after_forward, bool | None):
        raise ConfigError(
            "reshard_after_forward must be True, False or None; to shard among fewer ranks, use a 2-D mesh"
        )
    tensors = {tensor for each in modules for tensor in each.parameters()}
    if any(_taken_by_enclosing_call(tensor, modules[0]) for tensor in tensors):
        raise ConfigError("a module around this one is already sharded; call fully_shard from the inside out")
    init_distributed()
    device = compute_device(tensors, on_cuda=mesh is not None and mesh.device_type == "cuda")
    registration = Registration(
        modules, _placement(mesh), mp_policy or MixedPrecisionPolicy(), reshard_after_forward, device
    )
    home = Store(device)
    if isinstance(offload_policy, CPUOffloadPolicy):
        home = Store(torch.device("cpu"), pinned=offload_policy.pin_memory and device.type == "cuda")
    registration.shard(set(ignored_params or ()), set(replicate_params or ()), home)
    for each in modules:
        each.__class__ = _sharded_class(type(each))  # type: ignore[arg-type]
        use_whole_tensors(each)
    registration.wrap_methods()  # those of the new class: transformers checkpoints only in its class's own forward
    return module


def _taken_by_enclosing_call(tensor: nn.Parameter, module: nn.Module) -> bool:
    link = link_of(tensor)
    return isinstance(link, TwinParameter) and any(inner is module for inner in link.taken_from.modules())


def _placement(mesh: DeviceMesh | None) -> Placement:
    grid = torch.arange(dist.get_world_size(), device="cpu") if mesh is None else mesh.mesh
    ranks = grid.flatten().tolist()
    if grid.dim() > 2 or len(ranks) != dist.get_world_size():
        raise ConfigError(f"mesh must be (shard) or (replicate, shard) over all {dist.get_world_size()} rank(s)")
    if not all(torch.equal(grid, grid.sort(dim=axis).values) for axis in range(grid.dim())):
        raise ConfigError("the ranks of mesh must ascend along each dimension")
    return Placement(tuple(ranks), weight_shards=grid.shape[-1], reshards=True)


@functools.cache
def _sharded_class(plain: type[nn.Module]) -> type[nn.Module]:
    return type(plain.__name__, (ShardedModule, plain), {"__module__": plain.__module__})


class UnshardHandle:
    def __init__(self, registration: Registration) -> None:
        self._registration = registration

    def wait(self) -> None:
        self._registration.hold(wait=True)


class ShardedModule(nn.Module):
    """What a module gains from `fully_shard`."""

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """Make this unit's parameters whole, until `reshard` or the end of its next forward."""
        _registration(self).hold(wait=not async_op)
        return UnshardHandle(_registration(self)) if async_op else None

    def reshard(self) -> None:
        _registration(self).let_go()

    def set_modules_to_forward_prefetch(self, modules: Sequence[nn.Module]) -> None:
        """Start gathering these, in this order, when this module's forward starts. It replaces the automatic choice."""
        _registration(self).configure(forward_prefetch=list(map(_registration, modules)))

    def set_modules_to_backward_prefetch(self, modules: Sequence[nn.Module]) -> None:
        _registration(self).configure(backward_prefetch=list(map(_registration, modules)))

    def set_requires_gradient_sync(self, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
        """While False, whole gradients add up on each rank, with no communication."""
        _configure(self, recurse, gradient_sync=requires_gradient_sync)

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """While False, gradients are reduced to shards but not averaged over replicas."""
        _configure(self, recurse, all_reduce=requires_all_reduce)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for tensor in self.parameters():
            shard = getattr(link_of(tensor), "shard", tensor)  # after `unshard` the module holds twins
            shard.grad = None if set_to_none or shard.grad is None else shard.grad.zero_()

    def to_empty(self, **_: object) -> NoReturn:
        raise UsageError(
            "fully_shard has already given meta parameters their initial values, and initialising shards would repeat "
            "the same values on every rank; leave this out, or follow fully_shard with load_state_dict"
        )

    def register_forward_method(self, name: str) -> None:
        """Let a method other than `forward` and `generate` compute with whole parameters."""
        _registration(self).watch(self, name)


def _registration(module: nn.Module) -> Registration:
    registration: Registration | None = vars(module).get(REGISTRATION)
    if registration is None:
        raise ConfigError(f"fully_shard has not been called on this {type(module).__name__}")
    return registration


def _configure(module: nn.Module, recurse: bool, **changes: bool) -> None:
    for registration in registrations_in([module]) if recurse else [_registration(module)]:
        registration.configure(**changes)


@torch.no_grad()
def clip_grad_norm_(
    parameters: nn.Module | torch.Tensor | Iterable[torch.Tensor], max_norm: float, norm_type: float = 2.0
) -> torch.Tensor:
    """torch's function for a model under `fully_shard`: the norm is that of the whole gradient. All ranks call it.

    Parameters that are not sharded are taken to have the same gradient on every rank.
    """
    if isinstance(parameters, nn.Module):
        parameters = parameters.parameters()
    tensors = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    links = [link_of(tensor) for tensor in tensors]
    if any(link and not isinstance(link, TwinParameter) for link in links):
        raise UsageError("an engine clips in its own step: set gradient_clipping in its config")
    runtime = next((link.owner for link in links if link), None)
    if runtime is None:
        return nn.utils.clip_grad_norm_(tensors, max_norm, norm_type)
    runtime.barrier("clip_grad_norm_")
    infinite = math.isinf(norm_type)
    terms = [torch.zeros((), dtype=torch.float64, device=runtime.groups.device)]
    gradients = []
    for tensor, link in zip(tensors, links, strict=True):
        if tensor.grad is not None and tensor.numel():
            gradients.append(tensor.grad.as_subclass(torch.Tensor))
            copies = link.owner.slots[link].buffer.placement.replicas if link else runtime.coordinator.size
            norm = torch.linalg.vector_norm(gradients[-1], norm_type, dtype=torch.float64).to(terms[0])
            terms.append(norm if infinite else norm**norm_type / copies)
    mine = torch.stack(terms).max() if infinite else torch.stack(terms).sum()
    everyone = runtime.coordinator.share(mine.cpu().view(1))
    total: torch.Tensor = everyone.max() if infinite else everyone.sum() ** (1 / norm_type)
    if gradients:
        torch._foreach_mul_(gradients, float((max_norm / (total + 1e-6)).clamp(max=1.0)))
    return total.float()

"""The methods that `fully_shard` gives a module, which are FSDP2's."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, cast

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from shardwise import torch_internals as internals
from shardwise.composable.registration import REGISTRATION, Registration, registration_of, registrations_in
from shardwise.composable.state_dicts import entry_for
from shardwise.construction.meta import rewind_generators
from shardwise.errors import ConfigError, UsageError
from shardwise.sharding.parameter import sharded_parameter
from shardwise.sharding.scheduler import UnitPolicy


class UnshardHandle:
    def __init__(self, registration: Registration) -> None:
        self._registration = registration

    def wait(self) -> None:
        """Until the parameters are whole."""
        self._registration.hold(wait=True)


class ShardedModule(internals.ModuleWithOwnApply, FSDPModule, nn.Module):
    """Where a method takes `recurse`, it also applies to the sharded modules inside this one."""

    plain_class: type[nn.Module]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.plain_class(*args, **kwargs)  # as when a Sequential is sliced

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (self.plain_class,), *super().__reduce_ex__(protocol)[2:]

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "forward" and vars(self).get(REGISTRATION):
            registration_of(self).wrappers.mend()

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:  # type: ignore[override]
        """Gather this unit, until `reshard` or the end of its next forward. With `async_op`, do not wait."""
        registration_of(self).hold(wait=not async_op)
        return UnshardHandle(registration_of(self)) if async_op else None

    def reshard(self) -> None:
        """Free what `unshard`, or the settings below, have kept gathered."""
        registration_of(self).let_go()
        registration_of(self).model.scheduler.release([registration_of(self).unit.number])

    def reset_iter_state(self) -> None:
        """Drop the gradients of a backward that raised. The next forward would do so too."""
        registration_of(self).model.platform.recover()

    def register_forward_method(self, name: str) -> None:
        """Treat the method of this name as part of the computation, like `forward` and `generate`."""
        registration_of(self).watch(self, name)

    def set_modules_to_forward_prefetch(self, modules: Sequence[nn.Module]) -> None:  # type: ignore[override]
        """Start gathering these, in this order, when this module's forward starts. It replaces the automatic choice."""
        registration_of(self).unit.policy.forward_prefetch = _policies(modules)

    def set_modules_to_backward_prefetch(self, modules: Sequence[nn.Module]) -> None:  # type: ignore[override]
        """Likewise for the start of this module's backward."""
        registration_of(self).unit.policy.backward_prefetch = _policies(modules)

    def set_requires_gradient_sync(self, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
        """While False, whole gradients add up on each rank, with no communication until they are used."""
        for registration in self._registrations(recurse):
            registration.set_sync(gradient_sync=requires_gradient_sync)

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """While False, gradients are reduced to shards, and averaged over replicas only when they are used."""
        for registration in self._registrations(recurse):
            registration.set_sync(all_reduce=requires_all_reduce)

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        """Change the argument of that name of `fully_shard`."""
        for registration in self._registrations(recurse):
            registration.unit.policy.reshard_after_forward = reshard_after_forward

    def set_reshard_after_backward(self, reshard_after_backward: bool, *, recurse: bool = True) -> None:
        """While False, weights stay gathered for the next micro-batch, until they are changed."""
        for registration in self._registrations(recurse):
            registration.unit.policy.reshard_after_backward = reshard_after_backward

    def set_unshard_in_backward(self, unshard_in_backward: bool) -> None:
        """While False, backward gathers this unit only if it turns out to need the weights."""
        registration_of(self).unit.policy.unshard_in_backward = unshard_in_backward

    def set_gradient_divide_factor(self, factor: float) -> None:
        """Divide the sum of this unit's gradients over the ranks by `factor`, not by their number."""
        if not factor > 0:
            raise ConfigError(f"the gradient divide factor must be positive, not {factor}")
        registration_of(self).unit.gradient_factor = registration_of(self).model.coordinator.size / factor

    set_reduce_scatter_divide_factor = set_gradient_divide_factor

    def to_empty(self, *, device: Any, recurse: bool = True) -> Any:
        """Sharded parameters have their memory already, so only what was ignored and is still meta gets any."""
        for module in self.modules() if recurse else [self]:
            table = internals.parameters_of(module)
            for name, tensor in table.items():
                if tensor is not None and tensor.is_meta:
                    table[name] = nn.Parameter(torch.empty_like(tensor, device=device), tensor.requires_grad)
        rewind_generators([registration.initialisation for registration in self._registrations(recurse)])
        return self

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        """Whole tensors on the CPU, and DTensors for `torch.distributed.checkpoint`."""
        state = super().state_dict(prefix=prefix, keep_vars=True, destination=destination)
        if not keep_vars:
            for registration in self._registrations(recurse=True):
                registration.let_go()
            for key in [key for key, value in state.items() if key.startswith(prefix) and torch.is_tensor(value)]:
                parameter = sharded_parameter(state[key])
                state[key] = entry_for(parameter.weight_shard()) if parameter else state[key].detach()
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Values are copied into the shards even with `assign`, which would replace the sharded parameters."""
        for registration in self._registrations(recurse=True):
            registration.let_go()
        return super().load_state_dict(state_dict, strict)

    def _registrations(self, recurse: bool) -> list[Registration]:
        return registrations_in([self]) if recurse else [registration_of(self)]


def _blank(kind: type[nn.Module]) -> nn.Module:
    return kind.__new__(kind)


def _policies(modules: Sequence[nn.Module]) -> list[UnitPolicy]:
    return [registration_of(module).unit.policy for module in modules]


def _already_so(name: str, reason: str) -> None:
    def method(self: ShardedModule, *args: Any, **kwargs: Any) -> None:
        pass

    method.__doc__ = f"There is nothing to set: {reason}."
    setattr(ShardedModule, name, method)


def _without_effect(name: str) -> None:
    def method(self: ShardedModule, *args: Any, **kwargs: Any) -> None:
        warnings.warn(f"{name} tunes FSDP2's communication, and has no effect on Shardwise's", stacklevel=2)

    setattr(ShardedModule, name, method)


def _refused(name: str, advice: str) -> None:
    def method(self: ShardedModule, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(f"Shardwise's fully_shard does not offer {name}; {advice}")

    setattr(ShardedModule, name, method)


_already_so("set_is_last_backward", "every backward finishes its own reductions")
_already_so("set_post_optim_event", "gathers follow the optimizer's step on its own stream")
_already_so("set_force_sum_reduction_for_comms", "reductions are sums")
_already_so("set_reduce_scatter_unused_params", "ranks may always use different parameters")
_already_so("set_separate_reduce_scatter_group", "reductions have a process group of their own")
_without_effect("set_reduce_scatter_max_input_buffers")
_without_effect("set_allocate_memory_from_process_group_for_comm")
_without_effect("set_symm_mem_for_comm")
_refused("set_all_reduce_hook", "use register_hook on the parameters, which sees their whole mean gradients")
_refused("set_custom_all_gather", "it has transports of its own")
_refused("set_custom_reduce_scatter", "it has transports of its own")
_refused(internals.FSDP_STATE, "this call needs FSDP2's insides. Import register_fsdp_forward_method from shardwise")


@functools.cache
def _sharded_class(plain: type) -> type[nn.Module]:
    return type(plain.__name__, (ShardedModule, plain), {"__module__": plain.__module__, "plain_class": plain})


def become_sharded(module: nn.Module) -> None:
    object.__setattr__(module, "__class__", _sharded_class(cast(type, type(module))))

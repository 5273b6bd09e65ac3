"""One call of `fully_shard`: its parameters, sharded at once, and its place among the other calls."""

import dataclasses
import functools
from collections.abc import Callable, Sequence, Set
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from shardwise.composable.runtime import Runtime, TwinParameter
from shardwise.construction.initial_values import InitialValues
from shardwise.distributed.sameness import require_same
from shardwise.errors import ConfigError
from shardwise.offload.stores import Store
from shardwise.platforms.pytorch import graph
from shardwise.platforms.pytorch.methods import WrappedMethod
from shardwise.platforms.pytorch.parameter import link_of
from shardwise.precision.casting import cast_floating
from shardwise.sharding.executor import Sync
from shardwise.sharding.layout import Placement
from shardwise.sharding.partition import UnitPlan
from shardwise.sharding.storage import Storage
from shardwise.sharding.unit import Unit

REGISTRATION = "_shardwise_registration"


def registrations_in(modules: Sequence[nn.Module]) -> list["Registration"]:
    found = (vars(inner).get(REGISTRATION) for module in modules for inner in module.modules())
    return list(dict.fromkeys(filter(None, found)))


@dataclasses.dataclass(frozen=True)
class _Settings:
    reshard_after_forward: bool | None
    forward_prefetch: Sequence["Registration"] | None = None
    backward_prefetch: Sequence["Registration"] | None = None
    gradient_sync: bool = True
    all_reduce: bool = True


class Registration:
    """Calls come from the inside out, so which is the outermost is known only when the model is first used."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        placement: Placement,
        policy: MixedPrecisionPolicy,
        reshard_after_forward: bool | None,
        device: torch.device,
    ) -> None:
        self.modules = modules
        self.units: list[Unit] = []
        """The sharded parameters, then the replicated ones."""
        self.numbers: list[int] = []
        self._root = modules[0] if len(modules) == 1 else nn.ModuleList(modules)
        self._placement = placement
        self._policy = policy
        self._settings = _Settings(reshard_after_forward)
        self._device = device
        self._outermost = self
        self._runtime: Runtime | None = None
        self._held = False
        self._inner = registrations_in(modules)
        if any(inner._outermost._runtime for inner in self._inner):
            raise ConfigError("make every call of fully_shard before the model, or any part of it, is used")

    def __deepcopy__(self, _memo: object) -> "Registration":
        raise ConfigError("a model cannot be copied after fully_shard; copy it before, or use full_state_dict")

    def shard(self, ignored: Set[torch.Tensor], replicated: Set[torch.Tensor], home: Store) -> None:
        facts = {name: f"{list(tensor.shape)}, {tensor.dtype}" for name, tensor in self._own_parameters(ignored)}
        require_same("model", {**facts, "mp_policy": repr(self._policy), "mesh": repr(self._placement)})
        values = InitialValues(self._root, self._device, ignored=ignored)
        links = [
            TwinParameter(name, tensor, self._root, self.runtime) for name, tensor in self._own_parameters(ignored)
        ]
        name = type(self.modules[0]).__name__
        plans = [
            UnitPlan(name, self._placement, [link for link in links if link.shard not in replicated]),
            UnitPlan(name, Placement(self._placement.ranks), [link for link in links if link.shard in replicated]),
        ]
        for plan, place in zip(plans, (home, Store(self._device)), strict=True):
            storage = {link: self._storage(link, place) for link in links}
            self.units.append(Unit(plan, storage, lambda link: values.of(link.shard), self._device))
        for buffer in (buffer for unit in self.units for buffer in unit.buffers):
            for index, link in enumerate(buffer.parameters):
                assert isinstance(link, TwinParameter)
                link.become_shard(buffer.owned(index, buffer.weights.master))
        values.place_buffers(None)
        for inner in self._inner:
            inner._outermost = self

    def wrap_methods(self) -> None:
        for module in self.modules:
            setattr(module, REGISTRATION, self)
            WrappedMethod(module, "forward", functools.partial(self._forward, module is self.modules[-1]))
            if callable(getattr(module, "generate", None)):
                self.watch(module, "generate")

    def runtime(self) -> Runtime:
        top = self._outermost
        if top._runtime is None:
            top._runtime = Runtime(top._root, top._device)
            top._start(top._runtime)
        return top._runtime

    def configure(self, **changes: Any) -> None:
        self._settings = dataclasses.replace(self._settings, **changes)
        if self._outermost._runtime:
            self._apply_settings(self._outermost._runtime)

    def watch(self, module: nn.Module, method: str) -> None:
        WrappedMethod(module, method, functools.partial(self._visit, None))

    def hold(self, *, wait: bool) -> None:
        """Keep the weights whole until `let_go`."""
        runtime = self.runtime()
        if not self._held:
            runtime.show_twins()
            runtime.scheduler.pin(self.numbers[:1], wait=False)
            self._held = True
        if wait:
            runtime.executor.unshard(self.numbers[0], "pinned")

    def let_go(self) -> None:
        if self._held:
            self._held = False
            self.runtime().scheduler.unpin(self.numbers[:1])
            self.runtime().show_shards()

    def _own_parameters(self, ignored: Set[torch.Tensor]) -> list[tuple[str, nn.Parameter]]:
        named = self._root.named_parameters()
        return [(name, p) for name, p in named if p not in ignored and not isinstance(link_of(p), TwinParameter)]

    def _start(self, runtime: Runtime) -> None:
        family = [*self._inner, self]
        paths = {id(module): path for path, module in self._root.named_modules() if path}
        for name, tensor in self._root.named_parameters():
            if link := link_of(tensor):
                link.name = name
        for place, member in enumerate(family):
            member.numbers = [2 * place, 2 * place + 1]
            for unit in member.units:
                unit.name = paths.get(id(member.modules[0]), unit.name)
                runtime.add(unit)
        for member in family:
            member._apply_settings(runtime)

    def _apply_settings(self, runtime: Runtime) -> None:
        def numbers(others: Sequence[Registration] | None) -> list[int] | None:
            if any(other._outermost is not self._outermost for other in others or ()):
                raise ConfigError("only modules of the same sharded model can be prefetched")
            return None if others is None else [other.numbers[0] for other in others]

        policy = runtime.scheduler.policies[self.numbers[0]]
        policy.reshard_after_forward = self._settings.reshard_after_forward
        policy.forward_prefetch = numbers(self._settings.forward_prefetch)
        policy.backward_prefetch = numbers(self._settings.backward_prefetch)
        reach = Sync.REPLICAS if self._settings.all_reduce else Sync.SHARDS
        for number in self.numbers:
            runtime.executor.sync[number] = reach if self._settings.gradient_sync else Sync.NONE

    def _storage(self, link: TwinParameter, home: Store) -> Storage:
        floating = link.dtype.is_floating_point and link.dtype.itemsize > 1
        compute = self._policy.param_dtype or link.dtype if floating else link.dtype
        reduce = self._policy.reduce_dtype or compute
        return Storage(link.trainable, compute, link.dtype, reduce, reduce, home, home)

    @graph.never_compiled
    def _forward(
        self, is_last: bool, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        policy, runtime = self._policy, self.runtime()
        if policy.cast_forward_inputs and policy.param_dtype:
            args, kwargs = cast_floating(args, policy.param_dtype), cast_floating(kwargs, policy.param_dtype)
        outermost = not runtime.scheduler.in_forward
        if not is_last and not outermost and not graph.in_backward():  # one gather serves a whole list of modules
            forward = functools.partial(self._holding, forward)
        try:
            output = self._visit(self.numbers[0], forward, args, kwargs)
        finally:
            finished = [*self._outermost._inner, self._outermost] if outermost and not graph.in_backward() else []
            for member in [self, *finished] if is_last else finished:
                member.let_go()
        return cast_floating(output, policy.output_dtype) if policy.output_dtype else output

    def _holding(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.hold(wait=False)
        return forward(*args, **kwargs)

    def _visit(
        self, unit: int | None, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        runtime = self.runtime()
        with runtime.computing():
            return runtime.platform.visit(unit, method, args, kwargs)

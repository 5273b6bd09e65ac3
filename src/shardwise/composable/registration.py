"""One call of `fully_shard`: its unit, its casts, and its place among the other calls."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy

from shardwise import torch_internals as internals
from shardwise.construction.meta import Initialisation
from shardwise.errors import ConfigError
from shardwise.platforms.pytorch.methods import WrappedMethod, Wrappers
from shardwise.precision.casting import cast_floating
from shardwise.sharding.model import ShardedModel
from shardwise.sharding.unit import Sync, Unit

REGISTRATION = "_shardwise_registration"


def registrations_in(modules: Sequence[nn.Module]) -> list["Registration"]:
    found = (vars(inner).get(REGISTRATION) for module in modules for inner in module.modules())
    return list(dict.fromkeys(filter(None, found)))


def registration_of(module: nn.Module) -> "Registration":
    registration: Registration | None = vars(module).get(REGISTRATION)
    if registration is None:
        raise ConfigError(f"fully_shard has not been called on this {type(module).__name__}")
    return registration


class Registration:
    def __init__(
        self,
        unit: Unit,
        mesh: DeviceMesh | None,
        policy: MixedPrecisionPolicy,
        initialisation: Initialisation,
        wrappers: Wrappers,
    ) -> None:
        self.unit = unit
        self.initialisation = initialisation
        self.wrappers = wrappers
        self._mesh = mesh
        self._policy = policy
        self._gradient_sync = self._all_reduce = True
        self._held = False
        for module in unit.modules:
            vars(module)[REGISTRATION] = self
            self.wrappers.add(module, "forward", functools.partial(self._forward, module))
            if callable(getattr(module, "generate", None)):
                self.watch(module, "generate")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the model is a plain one

    @property
    def model(self) -> ShardedModel:
        """That of the outermost call so far."""
        return self.unit.model

    @functools.cached_property
    def mesh(self) -> DeviceMesh:
        """With process groups, as DTensors need."""
        return self._mesh or DeviceMesh(self.model.groups.device.type, list(self.model.groups.ranks))

    def set_sync(self, *, gradient_sync: bool | None = None, all_reduce: bool | None = None) -> None:
        self._gradient_sync = self._gradient_sync if gradient_sync is None else gradient_sync
        self._all_reduce = self._all_reduce if all_reduce is None else all_reduce
        self.unit.sync = (Sync.REPLICAS if self._all_reduce else Sync.SHARDS) if self._gradient_sync else Sync.NONE

    def watch(self, module: nn.Module, method: str) -> None:
        WrappedMethod(module, method, self._visit_method)

    def hold(self, *, wait: bool) -> None:
        """Keep the weights whole until `let_go`."""
        if not self._held:
            self.model.scheduler.pin([self.unit.number], wait=False)
            self._held = True
        if wait:
            self.model.executor.unshard(self.unit.number, "pinned")

    def let_go(self) -> None:
        if self._held:
            self._held = False
            self.model.scheduler.unpin([self.unit.number])

    @internals.never_compiled
    def _visit_method(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.model.platform.visit(None, method, args, kwargs)

    @internals.never_compiled
    def _forward(
        self, module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        policy, model = self._policy, self.model
        self.initialisation.require_complete()
        if policy.cast_forward_inputs and policy.param_dtype:
            args, kwargs = cast_floating(args, policy.param_dtype), cast_floating(kwargs, policy.param_dtype)
        outermost = not model.scheduler.in_forward and not internals.in_backward()
        try:
            output = forward(*args, **kwargs)
        finally:
            if module is self.unit.modules[-1]:
                self.let_go()
            if outermost:
                let_go_of_all(model)
        return cast_floating(output, policy.output_dtype) if policy.output_dtype else output


def let_go_of_all(model: ShardedModel) -> None:
    """End every `unshard` of this model."""
    for unit in model.units if model.scheduler.has_pins else ():
        registration_of(unit.modules[0]).let_go()

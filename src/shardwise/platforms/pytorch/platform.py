"""Describes a torch model to the scheduler, and tells it what the model is doing."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils.data import default_collate

from shardwise import torch_internals as internals
from shardwise.config.schema import Config
from shardwise.errors import RankLostError, RankMismatchError, UsageError
from shardwise.platforms.pytorch import embeddings, graph, saved
from shardwise.platforms.pytorch.compiled import Compiled
from shardwise.platforms.pytorch.methods import Wrappers, replace_innermost
from shardwise.precision.casting import cast_floating
from shardwise.sharding.model import ShardedModel
from shardwise.sharding.parameter import ShardedParameter
from shardwise.sharding.platform import Around, ModuleNode
from shardwise.sharding.scheduler import Visit
from shardwise.sharding.spec import ParameterSpec
from shardwise.sharding.unit import UnitState

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_NO_FUNC_TRANSFORMS = (
    "torch.func's transforms cannot run {where}, since weights are gathered and freed as it goes; "
    "use torch.autograd.grad, or ZeRO stage 2"
)


def has_forward(module: nn.Module) -> bool:
    """Whether it has one that can be hooked."""
    if isinstance(module, torch.jit.ScriptModule):
        return False
    return "forward" in vars(module) or type(module).forward is not nn.Module.forward


class TorchPlatform:
    holds_views = False

    def __init__(self, model: nn.Module) -> None:
        self.module = model
        self._model: ShardedModel
        self.wrappers = Wrappers()
        self._backward_open = False
        self._ending: weakref.ref[Any] | None = None

    def admit(self, config: Config, device: torch.device) -> Config:
        return config

    def describe(self, specs: Mapping[torch.Tensor, ParameterSpec], trained: Set[torch.Tensor]) -> ModuleNode:
        parameters = {
            tensor: self._parameter(name, tensor, specs[tensor], trainable=tensor in trained)
            for name, tensor in self.module.named_parameters()
        }

        holders = [(embeddings.is_plain_embedding(m), m.parameters(recurse=False)) for m in self.module.modules()]
        others = {tensor for is_embedding, tensors in holders if not is_embedding for tensor in tensors}
        for tensor, parameter in parameters.items():
            parameter.is_table = tensor not in others and tensor.dim() == 2

        def node(module: nn.Module, path: str) -> ModuleNode:
            return ModuleNode(
                name=path or type(module).__name__,
                module=module,
                parameters=[parameters[tensor] for tensor in module.parameters(recurse=False)],
                children=[node(child, f"{path}.{name}".lstrip(".")) for name, child in module.named_children()],
                is_container=isinstance(module, _CONTAINERS),
                has_forward=has_forward(module),
            )

        return node(self.module, "")

    def to_torch(self, value: Any) -> Any:
        return value

    @staticmethod
    def collate(samples: list[Any]) -> Any:
        return default_collate(samples)

    def cast(self, value: Any, dtype: torch.dtype) -> Any:
        return cast_floating(value, dtype)

    def differentiate(self, loss_of: Callable[[], Any], *, retain_graph: bool) -> None:
        if (loss := loss_of()) is not None:
            loss.backward(retain_graph=retain_graph)

    def in_backward(self) -> bool:
        return internals.in_backward()

    def profiler_range(self, label: str) -> AbstractContextManager[object]:
        return torch.profiler.record_function(label) if internals.is_profiled() else contextlib.nullcontext()

    def report_to(self, model: ShardedModel) -> None:
        self._model = model

    def finish_building(self) -> None:
        tables = {buffer.parameters[0].tensor for buffer in self._model.buffers if buffer.gradients.rows is not None}
        for module in self.module.modules() if tables else ():
            if isinstance(module, nn.Embedding) and not tables.isdisjoint(module.parameters(recurse=False)):
                self.wrap(module, "forward", functools.partial(embeddings.look_up_rows, module))

    def watch_generation(self) -> None:
        """A rank that stops generating early has to go on serving the others until they stop too."""
        for module in self.module.modules():
            if callable(getattr(type(module), "generate", None)):
                self.wrap(module, "generate", functools.partial(self.visit, None))

    def wrap(self, module: nn.Module, method: str, around: Around) -> None:
        self.wrappers.add(module, method, around)

    def compile(self, options: dict[str, Any]) -> None:
        """The scheduler cannot be traced, so only modules with no unit inside them are compiled."""

        def compiled(forward: Callable[..., Any]) -> Any:
            # Wrapped like the rest, or a copy of the module would go on running the original's weights.
            holder: Any = SimpleNamespace(forward=forward)
            self.wrap(holder, "forward", Compiled(forward, options))
            return holder.forward

        hooked = {module for unit in self._model.units for module in unit.modules}
        for module in hooked or {self.module}:
            if hooked.isdisjoint(inner for inner in module.modules() if inner is not module):
                replace_innermost(module, "forward", compiled)

    def unhook(self) -> None:
        self.wrappers.remove()

    @internals.never_compiled
    def visit(self, unit: int | None, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        scheduler, lock = self._model.scheduler, self._model.coordinator.lock
        if internals.in_func_transform():
            visited = None if unit is None else self._model.units[unit]
            if visited and visited.buffers and visited.state is not UnitState.UNSHARDED:
                raise UsageError(_NO_FUNC_TRANSFORMS.format(where="on a sharded model outside GatheredParameters"))
            return method(*args, **kwargs)
        recomputing = self.in_backward()
        if recomputing:
            self.backward_is_running()
        elif not scheduler.in_forward:
            self.recover()
        with lock, internals.without_dispatch_modes():
            visit = scheduler.before_forward(unit, recomputing=recomputing)
        try:
            with lock, internals.without_dispatch_modes():
                scheduler.unshard_for_forward(visit)
                if visit.parent is None and not recomputing:
                    self._model.refresh_escaped_views()
            output, entries = self._record(unit, method, args, kwargs)
        except BaseException as error:
            with lock, internals.without_dispatch_modes(), contextlib.suppress(RankLostError):
                scheduler.after_forward(visit, backward_follows=False, serve_others=_others_can_go_on(error))
            if isinstance(error, RuntimeError) and "don't yet support saved tensor hooks" in str(error):
                raise UsageError(_NO_FUNC_TRANSFORMS.format(where="inside a sharded model's forward")) from error
            raise
        for node in entries:
            node.register_prehook(functools.partial(self._before_backward, visit))
        with lock, internals.without_dispatch_modes():
            scheduler.after_forward(visit, backward_follows=bool(entries))
        return output

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        self.recover()
        self._begin_backward()
        try:
            yield
        except BaseException as error:
            if _others_can_go_on(error):
                with contextlib.suppress(RankLostError):
                    self._end_backward(failed=True)
            raise
        self._end_backward()

    def backward_is_running(self) -> None:
        if self._backward_open and self._ending is not None and self._ending() is None:
            self.recover()  # autograd has dropped the callback of an earlier backward without calling it
        if not self._backward_open:
            self._begin_backward()
            callback = functools.partial(self._end_backward)
            self._ending = weakref.ref(callback)
            internals.call_when_backward_ends(callback)

    def recover(self) -> None:
        if self._backward_open:
            self._end_backward(failed=True)
        if not self._model.scheduler.in_forward:
            self.wrappers.mend()

    def _parameter(self, name: str, tensor: nn.Parameter, spec: ParameterSpec, *, trainable: bool) -> ShardedParameter:
        return ShardedParameter(name, tensor, spec, trainable=trainable)

    def _begin_backward(self) -> None:
        self._backward_open, self._ending = True, None
        self._model.begin_backward()

    def _end_backward(self, *, failed: bool = False) -> None:
        self._backward_open = False
        self._model.end_backward(failed=failed)

    def _before_backward(self, visit: Visit, _gradients: object) -> None:
        with self._model.coordinator.lock, internals.without_dispatch_modes():
            self.backward_is_running()
            self._model.scheduler.before_backward(visit)

    def _record(
        self, unit: int | None, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, list[Any]]:
        """Its output, and the nodes at which backward will enter it."""
        first_number = internals.next_node_number()
        with saved.by_reference(None if unit is None else self._model.units[unit]):
            output = method(*args, **kwargs)
        return output, graph.nodes_behind(output, first_number)


def _others_can_go_on(error: BaseException) -> bool:
    """After an ordinary error this rank still serves the others, so that all are in step if it is caught."""
    return isinstance(error, Exception) and not isinstance(error, RankLostError | RankMismatchError)

"""Describes a torch model to the scheduler, and tells it what the model is doing."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils.data import default_collate

from shardwise.config.schema import Config
from shardwise.errors import RankLostError, RankMismatchError
from shardwise.platforms.interface import ModuleNode
from shardwise.platforms.pytorch import graph, saved
from shardwise.platforms.pytorch.compiled import Compiled
from shardwise.platforms.pytorch.methods import Around, WrappedMethod, replace_innermost
from shardwise.platforms.pytorch.parameter import TorchParameter
from shardwise.precision.casting import cast_floating

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def describe(
    model: nn.Module, is_trained: Callable[[nn.Parameter], bool], link: Callable[..., TorchParameter] = TorchParameter
) -> tuple[ModuleNode, list[TorchParameter]]:
    links = {id(tensor): link(name, tensor, trainable=is_trained(tensor)) for name, tensor in model.named_parameters()}

    def node(module: nn.Module, path: str) -> ModuleNode:
        return ModuleNode(
            name=path or type(module).__name__,
            module=module,
            parameters=[links[id(tensor)] for tensor in module.parameters(recurse=False)],
            children=[node(child, f"{path}.{name}".lstrip(".")) for name, child in module.named_children()],
            is_container=isinstance(module, _CONTAINERS),
            has_forward=type(module).forward is not nn.Module.forward,
        )

    return node(model, ""), list(links.values())


def model_facts(model: nn.Module, parameters: Sequence[TorchParameter]) -> dict[str, str]:
    """What must be the same on all ranks."""
    return {
        **{p.name: f"{list(p.shape)}, {p.dtype}, {'trained' if p.trainable else 'not trained'}" for p in parameters},
        **{name: f"{list(buffer.shape)}, {buffer.dtype}" for name, buffer in model.named_buffers()},
    }


class TorchPlatform:
    def __init__(self, model: nn.Module) -> None:
        self.module = model
        self._owner: Any = None
        self._wrapped: list[WrappedMethod] = []
        self._backward_open = False
        self._ending: weakref.ref[Any] | None = None

    def admit(self, config: Config, device: torch.device) -> Config:
        return config

    def describe(self, is_trained: Callable[[nn.Parameter], bool]) -> tuple[ModuleNode, list[TorchParameter]]:
        return describe(self.module, is_trained)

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
        return graph.in_backward()

    def profiler_range(self, label: str) -> AbstractContextManager[object]:
        return torch.profiler.record_function(label) if graph.is_profiled() else contextlib.nullcontext()

    def report_to(self, owner: Any) -> None:
        self._owner = owner

    def watch_generation(self) -> None:
        """A rank that stops generating early has to go on serving the others until they stop too."""
        for module in self.module.modules():
            if callable(getattr(type(module), "generate", None)):
                self.wrap(module, "generate", functools.partial(self.visit, None))

    def wrap(self, module: nn.Module, method: str, around: Around) -> None:
        self._wrapped.append(WrappedMethod(module, method, around))

    def compile(self, options: dict[str, Any]) -> None:
        """The scheduler cannot be traced, so only modules with no unit inside them are compiled."""

        def compiled(forward: Callable[..., Any]) -> Any:
            # Wrapped like the rest, or a copy of the module would go on running the original's weights.
            holder: Any = SimpleNamespace(forward=forward)
            self.wrap(holder, "forward", Compiled(forward, options))
            return holder.forward

        hooked = {module for unit in self._owner.units for module in unit.modules}
        for module in hooked or {self.module}:
            if hooked.isdisjoint(inner for inner in module.modules() if inner is not module):
                replace_innermost(module, "forward", compiled)

    def unhook(self) -> None:
        while self._wrapped:
            self._wrapped.pop().remove()

    @graph.never_compiled
    def visit(self, unit: int | None, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        scheduler = self._owner.scheduler
        recomputing = self.in_backward()
        if recomputing:
            self.backward_is_running()
        else:
            self.recover()
        with graph.unobserved():
            visit = scheduler.before_forward(unit, recomputing=recomputing)
        try:
            with graph.unobserved():
                scheduler.unshard_for_forward(visit)
            output, entries = self._record(method, args, kwargs)
        except BaseException as error:
            with graph.unobserved(), contextlib.suppress(RankLostError):
                scheduler.after_forward(visit, backward_follows=False, serve_others=_others_can_go_on(error))
            raise
        for node in entries:
            node.register_prehook(functools.partial(self._before_backward, visit))
        with graph.unobserved():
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
        """Called from inside autograd, which is how we learn of a bare `loss.backward()`."""
        if self._backward_open and self._ending is not None and self._ending() is None:
            self.recover()  # autograd has dropped the callback of an earlier backward without calling it
        if not self._backward_open:
            self._begin_backward()
            callback = functools.partial(self._end_backward)
            self._ending = weakref.ref(callback)
            graph.call_when_backward_ends(callback)

    def recover(self) -> None:
        if self._backward_open:
            self._end_backward(failed=True)

    def _begin_backward(self) -> None:
        self._backward_open, self._ending = True, None
        if self._owner.driver:
            self._owner.driver.backward_started()

    def _end_backward(self, *, failed: bool = False) -> None:
        self._backward_open = False
        with graph.unobserved():
            self._owner.scheduler.after_backward()
            if self._owner.driver:
                self._owner.driver.backward_ended(failed=failed)

    def _before_backward(self, visit: Any, _gradients: object) -> None:
        with graph.unobserved():
            self.backward_is_running()
            self._owner.scheduler.before_backward(visit)

    def _record(
        self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, list[Any]]:
        """Its output, and the nodes at which backward will enter it."""
        first_number = graph.next_node_number()
        with self._saving_weights_by_reference():
            output = method(*args, **kwargs)
        return output, graph.nodes_behind(output, first_number)

    @staticmethod
    def _saving_weights_by_reference() -> AbstractContextManager[None]:
        if torch.is_grad_enabled() and graph.saved_tensor_hooks_allowed():
            return torch.autograd.graph.saved_tensors_hooks(saved.pack, saved.unpack)
        return contextlib.nullcontext()


def _others_can_go_on(error: BaseException) -> bool:
    """After an ordinary error this rank still serves the others, so that all are in step if it is caught."""
    return isinstance(error, Exception) and not isinstance(error, RankLostError | RankMismatchError)

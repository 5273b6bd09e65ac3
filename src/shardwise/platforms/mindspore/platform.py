"""A Cell as a torch model whose autograd is MindSpore's. The scheduler hears of it through `TorchPlatform.visit`."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import mindspore as ms
import torch
from torch import nn
from torch.utils.data import default_collate

from shardwise.config.schema import Config
from shardwise.errors import ConfigError, UsageError
from shardwise.platforms.interface import Generator
from shardwise.platforms.mindspore import runtime
from shardwise.platforms.mindspore.limits import NO_GRAPH_MODE, require_pynative, require_supported
from shardwise.platforms.mindspore.mirror import Mirroring
from shardwise.platforms.mindspore.parameter import CellParameter
from shardwise.platforms.pytorch.graph import tensors_in
from shardwise.platforms.pytorch.methods import WrappedMethod
from shardwise.platforms.pytorch.platform import TorchPlatform
from shardwise.precision.casting import map_leaves
from shardwise.sharding.platform import Around
from shardwise.sharding.spec import ParameterSpec


class CellPlatform(TorchPlatform):
    holds_views = True

    def __init__(self, cell: Any) -> None:
        self._cell = cell
        self._mirroring = Mirroring(cell)
        self._mirroring.share_buffers()
        super().__init__(self._mirroring.module)
        self.differentiating = False
        self.unreached: set[CellParameter] = set()
        """By the backward that is running."""
        self.lent: dict[int, CellParameter] = {}
        """The last parameter that was seen at each address."""

    def admit(self, config: Config, device: torch.device) -> Config:
        require_supported(self._cell, config, device)
        runtime.limit_threads(torch.get_num_threads())
        return config.model_copy(update={"shardwise": config.shardwise.model_copy(update={"cpu_fp32_matmul": False})})

    def to_torch(self, value: Any) -> Any:
        if isinstance(value, ms.nn.Cell) or type(value).__module__.startswith("mindspore.experimental.optim"):
            raise ConfigError(
                f"{type(value).__name__} is MindSpore's, and cannot update shards; name the optimizer and the schedule "
                "in the config, or pass functions that make torch's"
            )
        if isinstance(value, dict) and (foreign := value.keys() & {"order_params", "grad_centralization"}):
            raise ConfigError(f"a parameter group has {foreign.pop()!r}, which only MindSpore's optimizers read")
        if isinstance(value, dict):
            return {key: self.to_torch(item) for key, item in value.items()}
        if isinstance(value, list | tuple | Iterator):
            # `get_parameters` also lists running statistics, which are buffers here.
            items = [(self.to_torch(item), isinstance(item, ms.Parameter)) for item in value]
            kept = [item for item, listed in items if not (listed and self._is_statistic(item))]
            return tuple(kept) if isinstance(value, tuple) else kept
        if isinstance(value, ms.Tensor):
            known = self._mirroring.counterpart(value)
            return runtime.viewed_by_torch(value) if known is None else known
        return value

    @staticmethod
    def collate(samples: list[Any]) -> Any:
        arrays = map_leaves(samples, lambda leaf: leaf.asnumpy() if isinstance(leaf, ms.Tensor) else leaf)
        batch = default_collate(arrays)
        return map_leaves(batch, lambda leaf: runtime.viewed_by_mindspore(leaf) if torch.is_tensor(leaf) else leaf)

    def cast(self, value: Any, dtype: torch.dtype) -> Any:
        wanted = runtime.dtype_for(dtype)

        def cast_leaf(leaf: Any) -> Any:
            if isinstance(leaf, ms.Tensor):
                return leaf.astype(wanted) if leaf.is_floating_point() and leaf.dtype != wanted else leaf
            if callable(getattr(leaf, "to", None)) and not isinstance(leaf, ms.nn.Cell | torch.Tensor):
                leaf = copy.copy(leaf)  # its own `to` might cast token ids as well
                attributes = getattr(leaf, "__dict__", {})
                attributes.update(map_leaves(attributes, cast_leaf))
            return leaf

        return map_leaves(value, cast_leaf)

    def differentiate(self, loss_of: Callable[[], Any], *, retain_graph: bool) -> None:
        require_pynative(UsageError)
        if runtime.is_recording():
            raise UsageError("forward_backward cannot run inside another, or inside MindSpore's grad")
        parameters = [parameter for parameter in self._model.parameters if isinstance(parameter, CellParameter)]
        for parameter in parameters:
            parameter.tensor.requires_grad = parameter.weight.requires_grad and parameter.came_in.is_floating_point
        parameters = [p for p in parameters if p.tensor.requires_grad and (p.trainable or self._model.driver.trains(p))]
        weights = [parameter.weight for parameter in parameters]

        def forward() -> Any:
            loss = loss_of()
            if loss is not None and not isinstance(loss, ms.Tensor):
                raise UsageError("the loss of a Cell must be a MindSpore tensor, not a torch one")
            loss = ms.Tensor(0.0) if loss is None else loss
            self.unreached = {parameters[place] for place in runtime.unused(loss, weights)}
            for parameter in parameters:
                parameter.hook_last()
            return loss

        self.differentiating = True
        try:
            runtime.differentiate(forward, weights)
        except TypeError as error:
            if runtime.failed_to_compile_a_hook(error):
                raise UsageError(f"mindspore.jit was given a trained weight, but {NO_GRAPH_MODE}") from error
            raise
        finally:
            self.differentiating = False

    def generators(self) -> dict[str, Generator]:
        return {"random_mindspore": (runtime.random_state, runtime.set_random_state)}

    def in_backward(self) -> bool:
        return self._backward_open

    @contextlib.contextmanager
    def profiler_range(self, label: str) -> Iterator[None]:
        with runtime.RecordFunction(label), super().profiler_range(label):
            yield

    def finish_building(self) -> None:
        self._mirroring.share_buffers()
        self.wrap(self.module, "forward", _to_completion)

    def wrap(self, module: nn.Module, method: str, around: Around) -> None:
        cell, name = vars(module)["cell"], "construct" if method == "forward" else method
        if hasattr(cell, name):
            self.wrappers.add(cell, name, around, _WrappedConstruct)

    def compile(self, options: dict[str, Any]) -> None:
        raise UsageError(f"a Cell cannot be compiled: {NO_GRAPH_MODE}")

    def backward_is_running(self) -> None:
        """Only the engine starts one."""

    def recover(self) -> None:
        runtime.wait()

    def _parameter(self, name: str, tensor: nn.Parameter, spec: ParameterSpec, *, trainable: bool) -> CellParameter:
        return CellParameter(name, tensor, spec, self._mirroring.originals[tensor], self, trainable=trainable)

    def _before_backward(self, visit: Any, _gradients: object) -> None:
        if self._backward_open:  # any other backward fetches weights as it needs them
            runtime.wait()
            super()._before_backward(visit, _gradients)

    def _record(
        self, unit: int | None, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, list[Any]]:
        by_reference = runtime.saved_tensor_hooks_allowed()
        with ms.saved_tensors_hooks(self._pack, _unpack) if by_reference else contextlib.nullcontext():
            output = _to_completion(method, args, kwargs)
        if not runtime.is_recording():
            return output, []
        given = set(map(id, tensors_in((args, kwargs), ms.Tensor)))
        nodes = [runtime.node_behind(tensor) for tensor in tensors_in(output, ms.Tensor) if id(tensor) not in given]
        return output, [node for node in nodes if node is not None]

    def _pack(self, tensor: Any) -> Any:
        """Weights are saved by reference, so that their memory can be freed after forward."""
        parameter = self.lent.get(address := runtime.address(tensor))
        if parameter and parameter.unit.reshards and parameter.unit.present:
            view = parameter.view()
            alike = (view.data_ptr(), view.shape, view.itemsize) == (address, tensor.shape, tensor.itemsize)
            if alike and tensor.is_contiguous():
                return parameter
        return tensor.data  # an output itself would be tied to its own node in a cycle that is never collected

    def _is_statistic(self, tensor: torch.Tensor) -> bool:
        return tensor in self._mirroring.originals and not isinstance(tensor, nn.Parameter)


def _unpack(saved: Any) -> Any:
    return saved.fetch(writable=False) if isinstance(saved, CellParameter) else saved


def _to_completion(method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    output = method(*args, **kwargs)
    runtime.wait()
    return output


class _WrappedConstruct(WrappedMethod):
    def __getattr__(self, name: str) -> Any:
        """MindSpore reads `__defaults__` and the like from `construct`."""
        return getattr(vars(self)["_inner"], name)

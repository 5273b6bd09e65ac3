"""A model as a list of layers, of which each rank has only those of its stage."""

import functools
import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import nn

from shardwise.distributed.dims import ParallelDims
from shardwise.distributed.startup import init_distributed
from shardwise.errors import ConfigError, UsageError
from shardwise.parallel.pipeline.grid import Grid
from shardwise.parallel.pipeline.layers import Layer, LayerSpec, TiedLayerSpec
from shardwise.parallel.pipeline.partition import partition


class PipelineModule(nn.Module):
    """Layers that run one after another, cut into stages. Pass it to `initialize`, and call `engine.train_batch`.

    Layer `n` is named `n`, and a tied one `tied_modules.<key>`, however the model is cut.

    Args:
        layers: `LayerSpec`s, modules or functions. Each takes one value: what the one before it has returned.
        num_stages: It must divide the number of ranks.
        topology: DeepSpeed's other way to give the number of stages.
        loss_fn: Called as `loss_fn(outputs, labels)`. Without it, the last layer returns the loss.
        seed_layers: Seed each layer by its number, when it is built and when it runs. First values and dropout then do
            not depend on the cut.
        seed_fn: Takes each of those seeds. The default seeds torch, numpy and Python.
        base_seed: What those seeds start from.
        partition_method: What to balance: "parameters", layers ("uniform"), or layers of a class ("type:<regex>").
        activation_checkpoint_interval: Recompute runs of so many layers in backward. 0 recomputes nothing.
        activation_checkpoint_func: Called as `func(run, *inputs)`. The default is `checkpointing.checkpoint`.
        checkpointable_layers: The names of the classes that may be recomputed. The default is any with parameters.
        dynamic_shape: Accepted for DeepSpeed's sake. Shapes may always change.
        chunks_per_stage: Give each stage so many separate runs of layers, as the interleaved schedules need.
        v_shape: Give each stage two, down the stages and up again, as the V schedules need.

    Attributes:
        stage_id: This rank's stage.
        grid: Its place among the ranks, for a sampler. Other axes count from `initialize` on.
        parts: The first layer of each chunk, and then the number of layers.
        stage_of_chunk: The stage that holds each chunk.
    """

    def __init__(
        self,
        layers: Iterable[Layer],
        num_stages: int | None = None,
        topology: Any = None,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        seed_layers: bool = False,
        seed_fn: Callable[[int], object] | None = None,
        base_seed: int = 1234,
        partition_method: str = "parameters",
        activation_checkpoint_interval: int = 0,
        activation_checkpoint_func: Callable[..., Any] | None = None,
        checkpointable_layers: Sequence[str] | None = None,
        dynamic_shape: bool = False,
        *,
        chunks_per_stage: int = 1,
        v_shape: bool = False,
    ) -> None:
        super().__init__()
        init_distributed()
        self.global_rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.num_stages = _count_stages(num_stages, topology, self.world_size)
        self.grid = Grid(ParallelDims(self.world_size, self.num_stages), self.global_rank)
        self.stage_id = self.grid.get_stage_id()
        if chunks_per_stage < 1 or (v_shape and chunks_per_stage > 2):
            raise ConfigError(f"chunks_per_stage cannot be {chunks_per_stage}" + " with v_shape" * v_shape)
        stages = list(range(self.num_stages))
        self.stage_of_chunk = stages + stages[::-1] if v_shape else stages * chunks_per_stage
        self.v_shape = v_shape
        self.seed_layers, self.seed_fn, self.base_seed = seed_layers, seed_fn, base_seed
        self.activation_checkpoint_interval = activation_checkpoint_interval
        self.activation_checkpoint_func = activation_checkpoint_func
        self.checkpointable_layers = checkpointable_layers
        layers = list(layers)
        for number, layer in enumerate(layers):
            if isinstance(layer, PipelineModule) or not (isinstance(layer, LayerSpec) or callable(layer)):
                raise ConfigError(f"layer {number} is a {type(layer).__name__}; use a LayerSpec, module or function")
        self.parts = partition(layers, len(self.stage_of_chunk), partition_method)
        self.chunks = [chunk for chunk, stage in enumerate(self.stage_of_chunk) if stage == self.stage_id]
        self.tied_modules = nn.ModuleDict()
        self._forward_counts = dict.fromkeys(self.chunks, 0)
        self._layers = {n: self._build(n, layers) for chunk in self.chunks for n in self._numbers(chunk)}
        self.first_names = _first_names(layers, self._layers)
        """For a parameter of a ready-made layer that an earlier layer has too, its name there."""
        self.loss_fn = loss_fn

    def forward(self, inputs: Any, chunk: int | None = None) -> Any:
        """Run one chunk of this rank's layers on `inputs`. `chunk` may be left out if they all follow each other."""
        if chunk is None and self.chunks[-1] - self.chunks[0] >= len(self.chunks):
            raise UsageError("this rank's layers do not follow each other; use engine.train_batch or eval_batch")
        for each in self.chunks if chunk is None else [chunk]:
            self._forward_counts[each] += 1
            numbers, interval = self._numbers(each), self.activation_checkpoint_interval
            size = interval or len(numbers)
            for run in (numbers[start : start + size] for start in range(0, len(numbers), size)):
                spread = type(inputs) is tuple
                call = functools.partial(self._run, run, self._forward_counts[each], spread)
                if interval and torch.is_grad_enabled() and self._may_recompute(run):
                    call = functools.partial(self.activation_checkpoint_func or _checkpoint, call)
                inputs = call(*inputs) if spread else call(inputs)
        return inputs

    def mpu(self) -> Grid:
        """The same as `grid`."""
        return self.grid

    def _numbers(self, chunk: int) -> range:
        return range(self.parts[chunk], self.parts[chunk + 1])

    def _build(self, number: int, layers: Sequence[Layer]) -> "_Step":
        layer = layers[number]
        if isinstance(layer, TiedLayerSpec):
            # From the key's first place, so that every stage builds what one process would.
            first, spec = next(
                (n, s) for n, s in enumerate(layers) if isinstance(s, TiedLayerSpec) and s.key == layer.key
            )
            if layer.key not in self.tied_modules:
                self._seed(self.base_seed + first)
                self.tied_modules[layer.key] = spec.build()
            return f"tied_modules.{layer.key}", layer.forward_fn
        self._seed(self.base_seed + number)
        built = layer.build() if isinstance(layer, LayerSpec) else layer
        if not isinstance(built, nn.Module):
            return None, built
        self.add_module(str(number), built)
        return str(number), None

    def _run(self, numbers: range, count: int, spread: bool, *inputs: Any) -> Any:
        value = inputs if spread else inputs[0]
        for number in numbers:
            self._seed(self.base_seed * (count + 1) + number)
            name, function = self._layers[number]
            if name is None:
                assert function
                value = function(value)
            else:  # by name, since an axis or the script may have replaced the module
                module = self.get_submodule(name)
                value = function(module, value) if function else module(value)
        return value

    def _seed(self, seed: int) -> None:
        if self.seed_layers:
            (self.seed_fn or _seed_everything)(seed)

    def _may_recompute(self, numbers: range) -> bool:
        names = [self._layers[number][0] for number in numbers]
        modules = [self.get_submodule(name) for name in names if name]
        if any(getattr(inner, "track_running_stats", False) for module in modules for inner in module.modules()):
            return False  # a second run would update them twice
        if (allowed := self.checkpointable_layers) is not None:
            return all(names) and all(type(module).__name__ in allowed for module in modules)
        return any(True for module in modules for _ in module.parameters())


_Step = tuple[str | None, Callable[..., Any] | None]
"""The name of a layer's module, and the function that is called in its place or with it."""


def _count_stages(num_stages: int | None, topology: Any, ranks: int) -> int:
    if topology is not None:
        axes = [axis for axis in topology.get_axis_names() if topology.get_dim(axis) > 1]
        if axes not in ([], ["pipe"], ["data"], ["pipe", "data"]) or topology.world_size() != ranks:
            raise ConfigError(
                f"a topology must arrange all {ranks} rank(s) along pipe and then data; "
                "to split layers too, pass num_stages, and use the config's tensor_parallel section"
            )
        num_stages = max(1, topology.get_dim("pipe"))
    if num_stages is None:
        raise ConfigError("PipelineModule needs num_stages or topology")
    if num_stages < 1 or ranks % num_stages:
        raise ConfigError(f"num_stages {num_stages} does not divide the {ranks} rank(s) of this job")
    return num_stages


def _first_names(layers: Sequence[Layer], own: Iterable[int]) -> dict[str, str]:
    first: dict[torch.Tensor, str] = {}
    names, kept = {}, set(own)
    for number, layer in enumerate(layers):
        for name, tensor in layer.named_parameters(str(number)) if isinstance(layer, nn.Module) else ():
            if first.setdefault(tensor, name) != name and number in kept:
                names[name] = first[tensor]
    return names


def _checkpoint(run: Callable[..., Any], *inputs: Any) -> Any:
    return torch.utils.checkpoint.checkpoint(run, *inputs, use_reentrant=False)


def _seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)

"""What tensor, expert and pipeline parallelism leave of a model on one rank."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import nn

from shardwise.config.schema import Config
from shardwise.distributed.dims import Dim, ParallelDims
from shardwise.errors import ConfigError
from shardwise.parallel.experts.pretrained import StackedExperts, stacked_experts
from shardwise.parallel.peers import even_sizes, ranges_of
from shardwise.parallel.tensor.blocks import Ranges, plan_blocks
from shardwise.parallel.tensor.rules import rules_for
from shardwise.planning.activations import tiles_loss
from shardwise.planning.models import Outline
from shardwise.sharding.boxes import Boxes, Division

_Cuts = Iterator[tuple[torch.Tensor, tuple[int, Ranges]]]


def divisions_of(outline: Outline, config: Config, dims: ParallelDims) -> dict[torch.Tensor, Division]:
    """As rank 0 has them, whose boxes are the largest. Raises what `initialize` would."""
    divisions = {}
    for dim, cuts in ((Dim.TENSOR, _tensor_cuts), (Dim.EXPERT, _expert_cuts)):
        if dims.size(dim) > 1:
            holders = dims.holders(dim, dims.stage(0))
            for tensor, cut in cuts(outline, config):
                divisions[tensor] = Division(Boxes(tuple(tensor.shape), *cut, holders, 0))
    return divisions


def end_stages(outline: Outline, stages: int) -> list[Outline]:
    """The first stage of a pipeline and the last, one of which needs the most memory. Layers are dealt out evenly."""
    if stages == 1:
        return [outline]
    layers = _layers(outline.model)
    if len(layers) < stages:
        raise ConfigError(f"pipeline.stages is {stages}, but {outline.name} has {len(layers)} layer(s)")
    inside = {tensor for layer in layers for tensor in layer.parameters()}
    tensors = [tensor for _, tensor in outline.model.named_parameters(remove_duplicate=False)]
    start, count = next(n for n, tensor in enumerate(tensors) if tensor in inside), math.ceil(len(layers) / stages)
    before, after = (nn.ParameterList(t for t in end if t not in inside) for end in (tensors[:start], tensors[start:]))
    return [
        replace(outline, model=nn.Sequential(before, *layers[:count]), layers=count, vocabulary=0),
        replace(outline, model=nn.Sequential(after, *layers[-count:]), layers=count),
    ]


def _tensor_cuts(outline: Outline, config: Config) -> _Cuts:
    model, size = outline.model, config.tensor_parallel.size
    if outline.method == "QLoRA":
        raise ConfigError("tensor_parallel cannot split 4-bit weights")
    if not isinstance(model, nn.Sequential):
        blocks = plan_blocks(model, rules_for(model, config), size, 0, may_be_none=False)
        return (cut for block in blocks for layer in block.layers for cut in layer.cuts())
    # It stands for a usual transformers decoder.
    parts = list(model)[1:-1] if tiles_loss(config) else list(model)
    return _evenly((m.weight for part in parts for m in part.modules() if isinstance(m, nn.Linear)), size)


def _expert_cuts(outline: Outline, config: Config) -> _Cuts:
    found, settings = stacked_experts(outline.model), config.expert_parallel
    if not found:
        raise ConfigError(f"expert_parallel finds no experts in {outline.name}")
    stacks = [StackedExperts(name, module, settings) for name, module in found.items()]
    return _evenly((tensor for stack in stacks for tensor in stack.parameters), settings.size)


def _evenly(tensors: Iterable[torch.Tensor], size: int) -> _Cuts:
    return ((t, (0, tuple((part,) for part in ranges_of(even_sizes(t.shape[0], size))))) for t in tensors)


def _layers(model: nn.Module) -> list[nn.Module]:
    if isinstance(model, nn.Sequential):
        return list(model)[1:-1]
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list(max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=()))

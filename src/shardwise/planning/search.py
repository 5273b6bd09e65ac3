"""Every layout on every parallel mesh, with every way to save activations, the fastest first."""

import contextlib
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from shardwise.config.auto import ACCUMULATION
from shardwise.config.batch import solve_batch_sizes
from shardwise.config.schema import Config
from shardwise.engine.activations import Recomputation
from shardwise.engine.long_context import LongContext
from shardwise.errors import ConfigError, ShardwiseError
from shardwise.parallel.experts.pretrained import stacked_experts
from shardwise.parallel.pretrained_mlp import mlp_tile_size
from shardwise.planning.activations import tiles_loss
from shardwise.planning.choices import Choice, configured_layouts
from shardwise.planning.estimate import Estimator, Job
from shardwise.planning.timing import Speeds, step_seconds

SAVINGS = ("recompute_activations", "tiled_loss", "tiled_mlp", "offload_activations")
_SPLIT = "sequence_parallel_size"
_SPLIT_SIZES = (2, 4, 8, 16, 32, 64)
_SHORTEST_SLICE = 1024
_AXES = {
    "tensor": ("tensor_parallel", "autotp_size"),
    "expert": ("expert_parallel", "autoep_size"),
    "pipeline": ("pipeline", "stages"),
}
_AS_FAST = 1.01  # padding differs between layouts


def search(
    job: Job, base: Mapping[str, Any], nvme_path: str | None, speeds: Speeds, axes: Collection[str] = ()
) -> list[Choice]:
    """All choices take the same samples in a step. A saving or a split that `base` names stays as it is there.

    `axes` are those of "tensor", "expert" and "pipeline" that the script can use.
    """
    choices = list(_choices(job, base, nvme_path, speeds, every_layout=True))
    for arranged in _arrangements(job, base, axes):
        with contextlib.suppress(ConfigError):  # the model cannot be split so
            choices += list(_choices(job, arranged, nvme_path, speeds, every_layout=False))
    return ranked(choices)


def _choices(
    job: Job, base: Mapping[str, Any], nvme_path: str | None, speeds: Speeds, *, every_layout: bool
) -> Iterator[Choice]:
    variations = None
    for stage, mesh, offload, raw, config in configured_layouts(job, base, nvme_path):
        if not every_layout and offload[0] != "none":
            return
        if not every_layout and mesh:
            continue
        variations, estimators = variations or list(_variations(job, base, config)), dict[bool, Estimator]()
        sizes = {axis: size for axis, (key, _) in _AXES.items() if (size := getattr(config, key).size) > 1}
        for own, top in variations:
            varied = _varied(config, own, top)
            if (has_whole_head := "tensor" in sizes and tiles_loss(varied)) not in estimators:
                estimators[has_whole_head] = Estimator(job, varied)
            written = {**raw, **top, **({"shardwise": {**(raw.get("shardwise") or {}), **own}} if own else {})}
            savings = tuple(key for key in SAVINGS if getattr(varied.shardwise, key))
            estimate = estimators[has_whole_head].estimate(varied)
            how = savings, varied.sequence_parallel_size, job.outline.method
            seconds = step_seconds(job, varied, estimate, speeds)
            yield Choice(stage, mesh, offload, estimate, written, *how, seconds, sizes)


def _arrangements(job: Job, base: Mapping[str, Any], axes: Collection[str]) -> Iterator[dict[str, Any]]:
    """`base` with each mesh of these axes that its ranks allow. Tensor groups stay inside a node."""
    config = next(configured_layouts(job, base, None))[-1]
    accumulation = solve_batch_sizes(config, job.ranks).accumulation
    limits = {"tensor": job.ranks_per_node, "expert": job.ranks, "pipeline": job.outline.layers}
    free = [axis for axis in axes if _AXES[axis][0] not in base and "data_parallel_size" not in base]
    free = [axis for axis in free if axis != "expert" or stacked_experts(job.outline.model)]
    for each in itertools.product(*([n for n in (1, *_SPLIT_SIZES) if n <= limits[axis]] for axis in free)):
        sizes = {axis: size for axis, size in zip(free, each, strict=True) if size > 1}
        sharing = math.prod(size for axis, size in sizes.items() if axis != "expert")
        batches, rest = divmod(job.ranks, sharing * config.ranks_sharing_batch)
        experts = sizes.get("expert", config.expert_parallel.size)
        if sizes and not rest and not batches * config.sequence_parallel_size % experts:
            sections = {_AXES[axis][0]: {_AXES[axis][1]: size} for axis, size in sizes.items()}
            yield {**base, **sections, ACCUMULATION: sharing * accumulation}


def ranked(choices: Iterable[Choice]) -> list[Choice]:
    """Of those that are as fast as each other, the simplest comes first, and then the smallest."""
    keyed, leader = [], 0.0
    for choice in sorted(choices, key=lambda choice: choice.seconds):
        leader = leader if choice.seconds <= _AS_FAST * leader else choice.seconds
        extras = len(choice.savings) + (choice.sequence_parallel_size > 1) + (choice.offload[0] != "none")
        extras += len(choice.axes)
        keyed.append(((leader, extras, choice.estimate.device, choice.stage), choice))
    return [choice for _, choice in sorted(keyed, key=lambda pair: pair[0])]


def _variations(job: Job, base: Mapping[str, Any], config: Config) -> Iterator[tuple[dict[str, bool], dict[str, int]]]:
    """What to add to the config, under `shardwise` and at the top."""
    given, batch = base.get("shardwise") or {}, solve_batch_sizes(config, job.ranks)
    free = [key for key in SAVINGS if key not in given and _can_run(job, _varied(config, {key: True}, {}))]
    splits: list[dict[str, int]] = [{}]
    if config.pipeline.size > 1:  # the others need a transformers model
        free = [key for key in free if key == "recompute_activations"]
    elif _SPLIT not in base and "data_parallel_size" not in base and _can_run(job, _varied(config, {}, {_SPLIT: 2})):
        ranks = job.ranks // config.tensor_parallel.size
        sizes = [n for n in _SPLIT_SIZES if ranks % n == 0 and job.sequence_length >= n * _SHORTEST_SLICE]
        splits += [{_SPLIT: size, ACCUMULATION: size * batch.accumulation} for size in sizes]
    for top in splits:
        tokens = batch.micro * job.sequence_length // top.get(_SPLIT, config.sequence_parallel_size)
        is_one_tile = tokens <= (config.shardwise.tile_size or mlp_tile_size(job.device_type))
        idle = {"tiled_mlp": is_one_tile, "tiled_loss": bool(top), "offload_activations": job.device_type == "cpu"}
        useful = [key for key in free if not idle.get(key)]
        for count in range(len(useful) + 1):
            yield from ((dict.fromkeys(keys, True), top) for keys in itertools.combinations(useful, count))


def _varied(config: Config, own: Mapping[str, bool], top: Mapping[str, int]) -> Config:
    return config.model_copy(update={**top, "shardwise": config.shardwise.model_copy(update=own)})


def _can_run(job: Job, config: Config) -> bool:
    model = job.outline.model
    if isinstance(model, nn.Sequential):  # it stands for a usual transformers decoder
        return True
    try:
        Recomputation(model, config)
        LongContext(model, config, None)
    except ShardwiseError:
        return False
    return bool(job.outline.layers)

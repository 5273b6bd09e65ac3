"""Every layout with every way to save activations, the fastest first."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from shardwise.config.auto import ACCUMULATION
from shardwise.config.batch import solve_batch_sizes
from shardwise.config.schema import Config
from shardwise.engine.activations import Recomputation
from shardwise.engine.long_context import LongContext
from shardwise.errors import ShardwiseError
from shardwise.parallel.pretrained_mlp import mlp_tile_size
from shardwise.planning.choices import Choice, configured_layouts
from shardwise.planning.estimate import Estimator, Job
from shardwise.planning.timing import Speeds, step_seconds

SAVINGS = ("recompute_activations", "tiled_loss", "tiled_mlp", "offload_activations")
_SPLIT = "sequence_parallel_size"
_SPLIT_SIZES = (2, 4, 8, 16, 32, 64)
_SHORTEST_SLICE = 1024
_AS_FAST = 1.01  # padding differs between layouts


def search(job: Job, base: Mapping[str, Any], nvme_path: str | None, speeds: Speeds) -> list[Choice]:
    """All choices take the same samples in a step. A saving or a split that `base` names stays as it is there."""
    choices, variations = [], None
    for stage, mesh, offload, raw, config in configured_layouts(job, base, nvme_path):
        estimator = Estimator(job, config)
        variations = variations or list(_variations(job, base, config))
        for own, top in variations:
            varied = _varied(config, own, top)
            written = {**raw, **top, **({"shardwise": {**(raw.get("shardwise") or {}), **own}} if own else {})}
            savings = tuple(key for key in SAVINGS if getattr(varied.shardwise, key))
            estimate = estimator.estimate(varied)
            how = savings, varied.sequence_parallel_size, job.outline.method
            seconds = step_seconds(job, varied, estimate, speeds)
            choices.append(Choice(stage, mesh, offload, estimate, written, *how, seconds))
    return ranked(choices)


def ranked(choices: Iterable[Choice]) -> list[Choice]:
    """Of those that are as fast as each other, the simplest comes first, and then the smallest."""
    keyed, leader = [], 0.0
    for choice in sorted(choices, key=lambda choice: choice.seconds):
        leader = leader if choice.seconds <= _AS_FAST * leader else choice.seconds
        extras = len(choice.savings) + (choice.sequence_parallel_size > 1) + (choice.offload[0] != "none")
        keyed.append(((leader, extras, choice.estimate.device, choice.stage), choice))
    return [choice for _, choice in sorted(keyed, key=lambda pair: pair[0])]


def _variations(job: Job, base: Mapping[str, Any], config: Config) -> Iterator[tuple[dict[str, bool], dict[str, int]]]:
    """What to add to the config, under `shardwise` and at the top."""
    given, batch = base.get("shardwise") or {}, solve_batch_sizes(config, job.ranks)
    free = [key for key in SAVINGS if key not in given and _can_run(job, _varied(config, {key: True}, {}))]
    splits: list[dict[str, int]] = [{}]
    if _SPLIT not in base and "data_parallel_size" not in base and _can_run(job, _varied(config, {}, {_SPLIT: 2})):
        sizes = [n for n in _SPLIT_SIZES if job.ranks % n == 0 and job.sequence_length >= n * _SHORTEST_SLICE]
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

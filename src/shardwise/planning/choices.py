"""The stages, meshes and offloads that a job could use, and the cheapest that fits."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from shardwise.config.auto import BATCH_KEYS, MICRO, TOTAL, Caller, auto_keys, fill_auto
from shardwise.config.foreign import current_name
from shardwise.config.reading import without_lines
from shardwise.config.schema import Config
from shardwise.config.tensor_parallel import counting_groups_once
from shardwise.config.validation import Review, review_config
from shardwise.planning.estimate import Estimate, Job, estimate_for

USABLE_SHARE = 0.9
"""Of a device's memory. The driver and fragmentation take the rest."""

# Where the optimizer's state and the weights rest, from the fastest to the slowest.
_OFFLOADS = (("none", "none"), ("cpu", "none"), ("cpu", "cpu"), ("nvme", "none"), ("nvme", "nvme"))
_MESH_KEYS = ("mics_shard_size", "zero_hpz_partition_size")
_OFFLOAD_KEYS = ("offload_optimizer", "offload_param")


@dataclass(frozen=True)
class Choice:
    stage: int
    mesh: dict[str, int]
    """Empty if all ranks share one copy."""
    offload: tuple[str, str]
    estimate: Estimate
    config: dict[str, Any]
    """As it would be written."""
    savings: tuple[str, ...] = ()
    """The keys under `shardwise` that it sets to save activations."""
    sequence_parallel_size: int = 1
    method: str = "full"
    seconds: float = field(default=math.nan, compare=False)
    """Of a step, once it has been searched for."""
    axes: dict[str, int] = field(default_factory=dict)
    """The sizes of "tensor", "expert" and "pipeline" parallelism that are above 1."""

    def fits(self, memory: int, host_memory: float) -> bool:
        return self.estimate.device <= USABLE_SHARE * memory and self.estimate.host <= host_memory


def starting_config(raw: Mapping[str, Any] | None, job: Job) -> tuple[dict[str, Any], Review]:
    """The user's config, less what the plan chooses, and with what the plan has to assume."""
    base: dict[str, Any] = {"bf16": {"enabled": True}} if raw is None else dict(raw)
    written = base.get("zero_optimization")
    zero = dict(written) if isinstance(written, Mapping) else {}
    for key in [key for key in zero if key in ("stage", *_MESH_KEYS) or key.startswith("cpu_offload")]:
        del zero[key]
    zero.update({key: {**zero[key], "device": "none"} for key in _OFFLOAD_KEYS if isinstance(zero.get(key), Mapping)})
    base["zero_optimization"] = zero
    if all(base.get(key) in (None, "auto") for key in (TOTAL, MICRO)):
        base[MICRO] = 1
    base = counting_groups_once(base, review_config(base).config.tensor_parallel.size, job.ranks)
    review = review_config(base, _caller(job, base))
    review.awaited.clear()  # a learning rate and the like change no size
    review.accept(quiet=True)
    assumed = {name: value for name, value in review.resolved.items() if name in BATCH_KEYS or "enabled" in name}
    return without_lines(fill_auto(base, assumed)), review


def choices_for(job: Job, base: Mapping[str, Any], nvme_path: str | None) -> list[Choice]:
    """One for each layout, with the config's own batch and activations."""
    return [
        Choice(stage, mesh, offload, estimate_for(job, config), raw)
        for stage, mesh, offload, raw, config in configured_layouts(job, base, nvme_path)
    ]


def configured_layouts(
    job: Job, base: Mapping[str, Any], nvme_path: str | None
) -> Iterator[tuple[int, dict[str, int], tuple[str, str], dict[str, Any], Config]]:
    """Each stage, mesh and offload, with its config as written and as read."""
    stages = review_config(base, _caller(job, base)).config.pipeline.size
    for stage, mesh, offload in _layouts(replace(job, ranks=job.ranks // stages)):
        zero = {"stage": stage, **mesh, **base["zero_optimization"]}
        for key, device in zip(_OFFLOAD_KEYS, offload, strict=True):
            block = zero.pop(key, None) or {}
            if device != "none":
                zero[key] = {**block, "device": device}
            if device == "nvme":
                zero[key]["nvme_path"] = nvme_path or block.get("nvme_path") or "offload"
        raw = {**base, "zero_optimization": zero}
        yield stage, mesh, offload, raw, review_config(raw, _caller(job, raw)).config


def cheapest(choices: list[Choice], memory: int, host_memory: float) -> Choice | None:
    """The least offload, then the least traffic between nodes, then the least traffic, then the least memory."""
    fitting = [choice for choice in choices if choice.fits(memory, host_memory)]
    if not fitting:
        return None
    least_offload = min(_OFFLOADS.index(choice.offload) for choice in fitting)
    fitting = [choice for choice in fitting if choice.offload == _OFFLOADS[least_offload]]
    for cost in ("traffic_between_nodes", "traffic"):
        least = min(getattr(choice.estimate, cost) for choice in fitting)
        fitting = [choice for choice in fitting if getattr(choice.estimate, cost) <= 1.01 * least]  # padding differs
    return min(fitting, key=lambda choice: choice.estimate.device)


def _caller(job: Job, config: Mapping[str, Any]) -> Caller:
    dtype = "bfloat16" if "bf16.enabled" in map(current_name, auto_keys(config)) else "float16"
    return Caller(world_size=job.ranks, hidden_size=job.outline.hidden or None, dtype=dtype)


def _layouts(job: Job) -> Iterator[tuple[int, dict[str, int], tuple[str, str]]]:
    node = job.ranks_per_node if job.ranks > job.ranks_per_node else 1
    groups = [size for size in range(max(node, 2), job.ranks, node) if job.ranks % size == 0]
    meshes = [{}, *({"mics_shard_size": size} for size in groups)]
    for offload in _OFFLOADS:
        offloaded = offload != _OFFLOADS[0]
        for stage in (0, 1, 2, 3) if not offloaded else (1, 2, 3) if offload[1] == "none" else (3,):
            # Offload is for when sharding over all ranks is not enough, so it gets only the smallest group besides.
            yield from ((stage, mesh, offload) for mesh in meshes[: 1 if stage == 0 else 2 if offloaded else None])
            if stage == 3 and groups:
                yield stage, {"zero_hpz_partition_size": groups[0]}, offload

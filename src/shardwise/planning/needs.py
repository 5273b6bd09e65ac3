"""The bytes that one rank holds and sends under one config."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from shardwise.config.batch import BatchSizes, solve_batch_sizes
from shardwise.config.schema import Config, NamedWithParams, Zero
from shardwise.engine.shard import storage_for
from shardwise.planning.models import Outline
from shardwise.platforms.pytorch.platform import describe
from shardwise.precision.policy import Precision, kept_in_fp32
from shardwise.sharding.layout import Axis, FlatLayout, Placement, lay_out, placement_for
from shardwise.sharding.partition import plan_units
from shardwise.sharding.unit import Storage
from shardwise.sharding.weights import FlatWeights

_META = torch.device("meta")
_HOMES = {"none": "device", "cpu": "host", "nvme": "disk"}


@dataclass(frozen=True)
class Job:
    outline: Outline
    ranks: int
    ranks_per_node: int
    sequence_length: int


@dataclass(frozen=True)
class Needs:
    """Bytes a rank. Traffic is what it sends in one update."""

    device_state: int
    """Weights, masters, gradients and optimizer state."""
    buffers: int
    """Units that are whole for a moment, and their gradients."""
    activations: int
    host: int
    disk: int
    traffic: int
    traffic_between_nodes: int
    offload_traffic: int
    """Between the device, the host and the disk, both ways."""

    @property
    def device(self) -> int:
        return self.device_state + self.buffers + self.activations


@dataclass(frozen=True)
class _Buffer:
    storage: Storage
    placement: Placement
    layout: FlatLayout


def needs_of(job: Job, config: Config) -> Needs:
    batch = solve_batch_sizes(config, job.ranks)
    precision = Precision.from_config(config, torch.device("cuda"))
    units = list(_units(job, config, precision))
    totals = Counter[str]()
    for buffer in (buffer for unit in units for buffer in unit):
        totals.update(_state(buffer, config, precision, batch))
        totals.update(_traffic(buffer, job, config.zero_optimization, batch))
    return Needs(
        device_state=totals["device"],
        buffers=_in_passing(units, config.zero_optimization),
        activations=_activations(job, config, precision, batch),
        host=totals["host"],
        disk=totals["disk"],
        traffic=totals["traffic"],
        traffic_between_nodes=totals["between nodes"],
        offload_traffic=totals["offload"],
    )


def states_per_weight(optimizer: NamedWithParams | None) -> int:
    """An upper bound for Muon, which keeps one for a matrix and two for the rest."""
    kind, params = (optimizer.type, optimizer.params) if optimizer else ("AdamW", {})
    momentum = bool(params.get("momentum"))
    counts = {"SGD": momentum, "RMSprop": 1 + momentum + bool(params.get("centered")), "Adafactor": 0}
    return int(counts.get(kind, 1 if kind in ("Lion", "Adagrad", "ASGD") else 2 + bool(params.get("amsgrad"))))


def _units(job: Job, config: Config, precision: Precision) -> Iterator[list[_Buffer]]:
    model, zero = job.outline.model, config.zero_optimization
    root, parameters = describe(model, lambda tensor: tensor.requires_grad)
    kept = kept_in_fp32(model, config, precision.half)
    storage_of: dict[object, Storage] = {p: storage_for(p, precision, kept, _META) for p in parameters}
    for plan in plan_units(root, placement_for(zero, job.ranks), zero):
        shapes: dict[Storage, list[tuple[int, ...]]] = {}
        for parameter in plan.parameters:
            shapes.setdefault(storage_of[parameter], []).append(parameter.shape)
        placements = {True: plan.placement, False: plan.placement.without_state()}
        yield [
            _Buffer(storage, placements[storage.trainable], lay_out(members, placements[storage.trainable], 0))
            for storage, members in shapes.items()
        ]


def _state(buffer: _Buffer, config: Config, precision: Precision, batch: BatchSizes) -> Counter[str]:
    storage, layout, zero = buffer.storage, buffer.layout, config.zero_optimization
    weights_home = _HOMES[zero.offload_param.device] if buffer.placement.transient else "device"
    state_home = _HOMES[zero.offload_optimizer.device]
    weights = FlatWeights(layout, buffer.placement, storage.compute, storage.master, _META)
    shard, masters = weights.shard.nbytes, 0 if weights.rounded is None else weights.master.nbytes
    if state_home != weights_home and storage.trainable:  # kept apart, they cannot share memory
        shard, masters = len(layout.weights) * storage.compute.itemsize, weights.master.nbytes
    held = Counter({weights_home: shard})
    if weights_home != "device":
        held["offload"] += 2 * batch.accumulation * shard
    if not storage.trainable:
        return held
    # Below stage 2, gradients are whole until the last micro-batch.
    accumulates_whole = zero.stage < 2 and batch.accumulation > 1
    held["device"] += len(layout.whole if accumulates_whole else layout.state) * storage.gradient.itemsize
    moments = len(layout.state) * (precision.moments or storage.master).itemsize * states_per_weight(config.optimizer)
    away = round((masters + moments) * zero.offload_optimizer.ratio) if state_home != "device" else 0
    held[state_home] += away
    held["device"] += masters + moments - away
    if away:
        held["offload"] += len(layout.state) * (storage.gradient.itemsize + storage.compute.itemsize)
        held["offload"] += 2 * away if state_home == "disk" else 0
    return held


def _traffic(buffer: _Buffer, job: Job, zero: Zero, batch: BatchSizes) -> Counter[str]:
    storage, layout, placement = buffer.storage, buffer.layout, buffer.placement
    reductions = (batch.accumulation if zero.stage >= 2 else 1) * storage.trainable
    gathers = 2 * batch.accumulation * placement.transient  # one for forward, one for backward
    compute, wire = storage.compute.itemsize, storage.wire.itemsize
    exchanged: dict[Axis, int] = {
        "weight_shards": len(layout.whole) * (gathers * compute + reductions * wire),
        "spread": len(layout.weights) * (reductions * wire + compute),
        "replicas": len(layout.state) * 2 * wire * storage.trainable,
    }
    sent = Counter[str]()
    stride = 1
    for axis, size in exchanged.items():
        team = getattr(placement, axis)
        on_this_node = min(team, math.ceil(job.ranks_per_node / stride))
        sent["traffic"] += size * (team - 1) // team
        sent["between nodes"] += size * (team - on_this_node) // team
        stride *= team
    return sent


def _in_passing(units: list[list[_Buffer]], zero: Zero) -> int:
    """At the worst moment of backward."""
    trained = [[b for b in unit if b.storage.trainable] for unit in units]
    # One unit's gradients are being made while the last one's are on their way.
    gradients = sorted(sum(len(b.layout.whole) * b.storage.gradient.itemsize for b in unit) for unit in trained)[-2:]
    transient = [unit for unit in units if all(b.placement.transient for b in unit)]
    sizes = [sum(len(b.layout.whole) * b.storage.compute.itemsize for b in unit) for unit in transient]
    if not any(sizes):
        return sum(gradients)
    itemsize = sum(sizes) / sum(len(b.layout.whole) for unit in transient for b in unit)
    root, others = sizes[0], sorted(sizes[1:])
    ahead = zero.stage3_prefetch_bucket_size + zero.stage3_max_reuse_distance // 2
    gathered = root + sum(others[-2:]) + round(min(ahead, zero.stage3_max_live_parameters) * itemsize)
    return sum(gradients) + min(gathered, sum(sizes))


def _activations(job: Job, config: Config, precision: Precision, batch: BatchSizes) -> int:
    outline, itemsize = job.outline, (precision.autocast or precision.half or torch.float32).itemsize
    layer = 13 * outline.hidden + 4 * outline.inner
    kept = outline.layers * outline.hidden + layer if config.shardwise.recompute_activations else outline.layers * layer
    return batch.micro * job.sequence_length * (kept * itemsize + outline.vocabulary * 12)


def activation_assumptions(job: Job, config: Config) -> str:
    outline, batch = job.outline, solve_batch_sizes(config, job.ranks)
    if not (outline.hidden and outline.layers):
        return "Activations are left out: the model's config gives no hidden size or number of layers."
    kept = "one layer at a time, and each layer's input" if config.shardwise.recompute_activations else "every layer"
    logits = f", and 12 bytes for each of {outline.vocabulary:,} logits" if outline.vocabulary else ""
    return (
        f"Activations are a rough estimate for a micro-batch of {batch.micro} x {job.sequence_length:,} tokens through "
        f"{outline.layers} layers: for each token, 13 x {outline.hidden:,} + 4 x {outline.inner:,} values in {kept}"
        f"{logits}. Attention is assumed to keep no score matrix."
    )

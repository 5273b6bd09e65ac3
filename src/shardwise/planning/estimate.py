"""The bytes that one rank holds and sends under one config."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from shardwise.config.batch import BatchSizes, solve_batch_sizes
from shardwise.config.schema import Config, NamedWithParams, Offload, Zero
from shardwise.construction.specs import specs_for
from shardwise.distributed.mesh import Axis, Placement, mesh_for_stage
from shardwise.distributed.streams import Streams
from shardwise.offload.plan import OffloadPlan
from shardwise.offload.stores import Store
from shardwise.planning.activations import activation_bytes
from shardwise.planning.models import Outline
from shardwise.platforms.pytorch.platform import TorchPlatform
from shardwise.precision.policy import Precision, kept_in_fp32
from shardwise.sharding.flat_weights import FlatWeights
from shardwise.sharding.layout import FlatLayout, lay_out
from shardwise.sharding.parameter import ShardedParameter
from shardwise.sharding.partition import plan_buffers, plan_units
from shardwise.sharding.spec import Storage

_DEVICE = torch.device("meta")


@dataclass(frozen=True)
class Job:
    outline: Outline
    ranks: int
    ranks_per_node: int
    sequence_length: int


@dataclass(frozen=True)
class Estimate:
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
    trainable: bool

    @classmethod
    def of(cls, members: list[ShardedParameter]) -> "_Buffer":
        storage, trainable = members[0].spec.storage, members[0].trainable
        storage = storage if trainable else storage.frozen()
        return cls(storage, storage.placement, lay_out([p.shape for p in members], storage.placement, 0), trainable)


@dataclass(frozen=True)
class _Hollow(Store):
    """Its tensors have their true sizes, and no memory."""

    home: str = "disk"

    @classmethod
    def like(cls, store: Store) -> "_Hollow":
        if isinstance(store, cls):
            return store
        return cls(store.device, store.pinned, "device" if store.device == _DEVICE else "host")

    def zeros(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros((), dtype=dtype, device=self.device).expand(numel)


class _OffloadWithoutDisk(OffloadPlan):
    """A real disk store needs Linux, and people plan on their laptops."""

    def _store(self, block: Offload, name: str) -> Store:
        return _Hollow(torch.device("cpu")) if block.device == "nvme" else super()._store(block, name)


def estimate_for(job: Job, config: Config) -> Estimate:
    batch = solve_batch_sizes(config, job.ranks)
    precision = Precision.from_config(config, torch.device("cuda"))
    offload = _OffloadWithoutDisk(config.zero_optimization, Streams(_DEVICE))
    units = list(_units(job, config, precision, offload))
    totals = Counter[str]()
    for unit, gathers in zip(units, _gathers(units, config.zero_optimization), strict=True):
        for buffer in unit:
            totals.update(_state(buffer, config, precision, batch, gathers))
            totals.update(_traffic(buffer, job, config.zero_optimization, batch, gathers))
    totals.update(activation_bytes(job.outline, job.sequence_length, job.ranks_per_node, config, precision, batch))
    in_transit = (offload.pipeline.chunk_size or 0) * offload.pipeline.buffer_count
    carried = min(1.0, in_transit / (totals["elements on disk"] or 1))
    return Estimate(
        device_state=totals["device"],
        buffers=_in_passing(units, config.zero_optimization),
        activations=totals["activations"],
        host=totals["host"] + round(carried * totals["disk"]),
        disk=totals["disk"],
        traffic=totals["traffic"],
        traffic_between_nodes=totals["between nodes"],
        offload_traffic=totals["offload"],
    )


def _states_per_weight(optimizer: NamedWithParams | None) -> int:
    """An upper bound for Muon, which keeps one for a matrix and two for the rest."""
    kind, params = (optimizer.type, optimizer.params) if optimizer else ("AdamW", {})
    momentum = bool(params.get("momentum"))
    counts = {"SGD": momentum, "RMSprop": 1 + momentum + bool(params.get("centered")), "Adafactor": 0}
    return int(counts.get(kind, 1 if kind in ("Lion", "Adagrad", "ASGD") else 2 + bool(params.get("amsgrad"))))


def _units(job: Job, config: Config, precision: Precision, offload: OffloadPlan) -> Iterator[list[_Buffer]]:
    model, zero = job.outline.model, config.zero_optimization
    trained: set[torch.Tensor] = {tensor for tensor in model.parameters() if tensor.requires_grad}
    kept = kept_in_fp32(model, config, precision.compute)
    specs = specs_for(model, trained, mesh_for_stage(zero, range(job.ranks)), zero, precision, kept, offload)
    for plan in plan_units(TorchPlatform(model).describe(specs, trained), zero):
        yield [_Buffer.of(members) for members in plan_buffers(plan)]


def _gathers(units: list[list[_Buffer]], zero: Zero) -> list[int]:
    """For one micro-batch. The root and the units that run last stay for backward, if they run in the order given."""
    counts, later = [], 0
    for number, unit in reversed(list(enumerate(units))):
        size = sum(len(buffer.layout.whole) for buffer in unit if buffer.placement.reshards)
        is_soon = number == 0 or 2 * later <= zero.stage3_max_reuse_distance
        is_kept = is_soon and size + later * (number > 0) <= zero.stage3_max_live_parameters
        counts.append(0 if not size else 1 if is_kept else 2)
        later += size
    return counts[::-1]


def _state(buffer: _Buffer, config: Config, precision: Precision, batch: BatchSizes, gathers: int) -> Counter[str]:
    storage, layout = buffer.storage, buffer.layout
    weight_store, state_store = _Hollow.like(storage.weight_store), _Hollow.like(storage.state_store)
    weights = FlatWeights(layout, replace(storage, weight_store=weight_store, state_store=state_store))
    held = Counter({weight_store.home: weights.shard.nbytes})
    if weight_store.home != "device":
        held["offload"] += gathers * batch.accumulation * weights.shard.nbytes
    if not buffer.trainable:
        return held
    masters = 0 if weights.low_precision is None else weights.master.nbytes
    moments = (
        len(layout.state) * (precision.moments or storage.dtypes.master).itemsize * _states_per_weight(config.optimizer)
    )
    gradients = len(layout.state) * storage.dtypes.gradient.itemsize
    held[state_store.home] += masters + moments + gradients
    if config.zero_optimization.stage < 2 and batch.accumulation > 1:  # they stay whole until the last micro-batch
        held["device"] += len(layout.whole) * storage.dtypes.gradient.itemsize - gradients * (
            state_store.home == "device"
        )
    if state_store.home != "device":
        held["offload"] += gradients * (batch.accumulation if config.zero_optimization.stage >= 2 else 1)
        held["offload"] += len(layout.state) * storage.dtypes.compute.itemsize * (weight_store.home == "device")
    if state_store.home == "disk":
        held["offload"] += 2 * (weights.master.nbytes + moments + gradients)
        held["elements on disk"] += len(layout.state)
    return held


def _traffic(buffer: _Buffer, job: Job, zero: Zero, batch: BatchSizes, gathers: int) -> Counter[str]:
    storage, layout, placement = buffer.storage, buffer.layout, buffer.placement
    reductions = (batch.accumulation if zero.stage >= 2 else 1) * buffer.trainable
    compute, reduce = storage.dtypes.compute.itemsize, storage.dtypes.reduce.itemsize
    exchanged: dict[Axis, int] = {
        Axis.SHARD: len(layout.whole) * (gathers * batch.accumulation * compute + reductions * reduce),
        Axis.OPTIMIZER_SHARD: len(layout.weights) * (reductions * reduce + compute),
        Axis.REPLICATE: len(layout.state) * 2 * reduce * buffer.trainable,
    }
    sent = Counter[str]()
    stride = 1
    for axis, size in exchanged.items():
        members = placement.size(axis)
        on_this_node = min(members, math.ceil(job.ranks_per_node / stride))
        sent["traffic"] += size * (members - 1) // members
        sent["between nodes"] += size * (members - on_this_node) // members
        stride *= members
    return sent


def _in_passing(units: list[list[_Buffer]], zero: Zero) -> int:
    """At the worst moment of backward."""
    trained = [[b for b in unit if b.trainable] for unit in units]
    # One unit's gradients are being made while the last one's are on their way.
    gradients = sorted(sum(len(b.layout.whole) * b.storage.dtypes.gradient.itemsize for b in unit) for unit in trained)[
        -2:
    ]
    reshards = [unit for unit in units if all(b.placement.reshards for b in unit)]
    sizes = [sum(len(b.layout.whole) * b.storage.dtypes.compute.itemsize for b in unit) for unit in reshards]
    if not any(sizes):
        return sum(gradients)
    itemsize = sum(sizes) / sum(len(b.layout.whole) for unit in reshards for b in unit)
    root, others = sizes[0], sorted(sizes[1:])
    ahead = zero.stage3_prefetch_bucket_size + zero.stage3_max_reuse_distance // 2
    gathered = root + sum(others[-2:]) + round(min(ahead, zero.stage3_max_live_parameters) * itemsize)
    return sum(gradients) + min(gathered, sum(sizes))

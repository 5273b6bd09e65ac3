"""The bytes that one rank holds and sends under one config."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from shardwise.config.batch import BatchSizes, solve_batch_sizes
from shardwise.config.schema import Config, NamedWithParams, Offload, Zero
from shardwise.construction.specs import specs_for
from shardwise.distributed.dims import ParallelDims
from shardwise.distributed.mesh import Axis, Placement, mesh_for_stage
from shardwise.distributed.streams import Streams
from shardwise.offload.plan import OffloadPlan
from shardwise.offload.stores import Store
from shardwise.planning.activations import activation_bytes
from shardwise.planning.axes import divisions_of, end_stages
from shardwise.planning.models import Outline
from shardwise.platforms.pytorch.platform import TorchPlatform
from shardwise.precision.policy import Precision, kept_in_fp32
from shardwise.sharding.boxes import Division
from shardwise.sharding.flat_weights import FlatWeights
from shardwise.sharding.layout import FlatLayout, lay_out
from shardwise.sharding.parameter import ShardedParameter
from shardwise.sharding.partition import plan_buffers, plan_units
from shardwise.sharding.spec import Storage

_DEVICE = torch.device("meta")
_REDUCED_OVER = (Axis.SHARD, Axis.OPTIMIZER_SHARD, Axis.REPLICATE)
_RANKS_THAT_SWAP_HALVES = 8  # more than these widen a gradient before they reduce it


@dataclass(frozen=True)
class Job:
    outline: Outline
    ranks: int
    ranks_per_node: int
    sequence_length: int
    device_type: str = "cuda"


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
    disk_traffic: int = 0
    """The part of that which reaches the disk."""
    updated_on_device: int = 0
    updated_on_host: int = 0
    """The state that an update reads and writes there."""
    never_together: int = 0
    """What the peak is spared, since activations go while gradients come."""

    @property
    def device(self) -> int:
        """The peak."""
        return self.device_state + self.buffers + self.activations - self.never_together


@dataclass(frozen=True)
class _Buffer:
    storage: Storage
    placement: Placement
    layout: FlatLayout
    trainable: bool
    largest: int
    """The elements of its largest parameter."""
    has_only_tables: bool

    @classmethod
    def of(cls, members: list[ShardedParameter]) -> "_Buffer":
        storage, trainable = members[0].spec.storage, members[0].trainable
        storage = storage if trainable else storage.frozen()
        shapes = [p.spec.local_shape for p in members]
        layout = lay_out(shapes, storage.placement, 0)
        largest, has_only_tables = max(map(math.prod, shapes)), all(p.is_table for p in members)
        return cls(storage, storage.placement, layout, trainable, largest, has_only_tables)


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


class Estimator:
    """Lays the model out once, for configs that differ only in their batch and in what becomes of activations."""

    def __init__(self, job: Job, config: Config) -> None:
        divisions = divisions_of(job.outline, config, ParallelDims.of(config, job.ranks))
        stages = end_stages(job.outline, config.pipeline.size)
        self._stages = [_Stage(replace(job, outline=outline), config, divisions) for outline in stages]

    def estimate(self, config: Config) -> Estimate:
        """Of a pipeline, for the stage that needs the most memory."""
        return max((stage.estimate(config) for stage in self._stages), key=lambda estimate: estimate.device)


class _Stage:
    def __init__(self, job: Job, config: Config, divisions: Mapping[torch.Tensor, Division]) -> None:
        self._job, self._config = job, config
        self._precision = Precision.from_config(config, torch.device(job.device_type))
        offload = _OffloadWithoutDisk(config.zero_optimization, Streams(_DEVICE))
        self._in_transit = (offload.pipeline.chunk_size or 0) * offload.pipeline.buffer_count
        self._units = list(_units(job, config, self._precision, offload, divisions))
        self._by_accumulation: dict[int, Counter[str]] = {}

    def estimate(self, config: Config) -> Estimate:
        job, batch = self._job, solve_batch_sizes(config, self._job.ranks)
        if batch.accumulation not in self._by_accumulation:
            self._by_accumulation[batch.accumulation] = self._of_weights(batch)
        totals = self._by_accumulation[batch.accumulation] + activation_bytes(
            job.outline, job.sequence_length, job.ranks_per_node, config, self._precision, batch, job.ranks
        )
        carried = min(1.0, self._in_transit / (totals["elements on disk"] or 1))
        # The peak comes in the head, in the layer that backward reaches first, or at backward's end.
        early = totals["kept"] - totals["made in backward"]
        peak = max(
            early + totals["head"],
            early + totals["running"] + totals["passing first"],
            totals["running"] + totals["passing last"],
            totals["passing at the end"],
        )
        passing = max(totals["passing first"], totals["passing last"], totals["passing at the end"])
        return Estimate(
            device_state=totals["device"],
            buffers=totals["gathered"] + passing,
            activations=totals["activations"],
            host=totals["host"] + round(carried * totals["disk"]),
            disk=totals["disk"],
            traffic=totals["traffic"],
            traffic_between_nodes=totals["between nodes"],
            offload_traffic=totals["offload"],
            disk_traffic=totals["disk traffic"],
            updated_on_device=totals["updated on device"],
            updated_on_host=totals["updated on host"] + totals["updated on disk"],
            never_together=passing + totals["activations"] - peak,
        )

    def _of_weights(self, batch: BatchSizes) -> Counter[str]:
        config, zero = self._config, self._config.zero_optimization
        uses = Counter(tensor for _, tensor in self._job.outline.model.named_parameters(remove_duplicate=False))
        is_tied = any(count > 1 and tensor.requires_grad for tensor, count in uses.items())
        totals = _gradients_in_passing(self._units, zero, batch, is_tied)
        totals["gathered"] = _gathered(self._units, zero)
        alike: dict[object, Counter[str]] = {}
        for unit, gathers in zip(self._units, _gathers(self._units, zero), strict=True):
            for buffer in unit:
                if (key := (buffer.storage, len(buffer.layout.whole), buffer.trainable, gathers)) not in alike:
                    state = _state(buffer, config, self._precision, batch, gathers, self._job.device_type != "cpu")
                    alike[key] = state + _traffic(buffer, self._job, zero, batch, gathers)
                totals.update(alike[key])
        return totals


def estimate_for(job: Job, config: Config) -> Estimate:
    return Estimator(job, config).estimate(config)


def _states_per_weight(optimizer: NamedWithParams | None) -> int:
    """An upper bound for Muon, which keeps one for a matrix and two for the rest."""
    kind, params = (optimizer.type, optimizer.params) if optimizer else ("AdamW", {})
    momentum = bool(params.get("momentum"))
    counts = {"SGD": momentum, "RMSprop": 1 + momentum + bool(params.get("centered")), "Adafactor": 0}
    return int(counts.get(kind, 1 if kind in ("Lion", "Adagrad", "ASGD") else 2 + bool(params.get("amsgrad"))))


def _units(
    job: Job, config: Config, precision: Precision, offload: OffloadPlan, divisions: Mapping[torch.Tensor, Division]
) -> Iterator[list[_Buffer]]:
    model, zero = job.outline.model, config.zero_optimization
    trained: set[torch.Tensor] = {tensor for tensor in model.parameters() if tensor.requires_grad}
    kept = kept_in_fp32(model, config, precision.compute)
    mesh = mesh_for_stage(zero, range(job.ranks // config.pipeline.size))
    specs = specs_for(model, trained, mesh, zero, precision, kept, offload, divisions)
    for plan in plan_units(TorchPlatform(model).describe(specs, trained), zero):
        yield [_Buffer.of(members) for members in plan_buffers(plan)]


def _gathers(units: list[list[_Buffer]], zero: Zero) -> list[int]:
    """For one micro-batch. The root and the units that run last stay for backward, if they run in the order given."""
    counts, later = [], 0
    for number, unit in reversed(list(enumerate(units))):
        size = sum(len(buffer.layout.whole) for buffer in unit if buffer.placement.reshards)
        is_soon = number == 0 or 2 * later <= zero.stage3_max_reuse_distance
        is_kept = is_soon and size + later * (number > 0) <= zero.stage3_max_live_parameters
        counts.append(0 if not size else 1 if is_kept or all(buffer.has_only_tables for buffer in unit) else 2)
        later += size
    return counts[::-1]


def _state(
    buffer: _Buffer, config: Config, precision: Precision, batch: BatchSizes, gathers: int, on_gpu: bool
) -> Counter[str]:
    storage, layout = buffer.storage, buffer.layout
    weight_store, state_store = _Hollow.like(storage.weight_store), _Hollow.like(storage.state_store)
    hollow = replace(storage, weight_store=weight_store, state_store=state_store)
    weights = FlatWeights(layout, hollow, streams=Streams(_DEVICE if on_gpu else weight_store.device))
    held = Counter({weight_store.home: weights.shard.nbytes})
    if weight_store.home != "device":
        held["offload"] += gathers * batch.accumulation * weights.shard.nbytes
        held["disk traffic"] += held["offload"] * (weight_store.home == "disk")
    if not buffer.trainable:
        return held
    masters = 0 if weights.low_precision is None else weights.master.nbytes
    moments = (
        len(layout.state) * (precision.moments or storage.dtypes.master).itemsize * _states_per_weight(config.optimizer)
    )
    gradients = len(layout.state) * storage.dtypes.gradient.itemsize
    held[state_store.home] += masters + moments + gradients
    held[f"updated on {state_store.home}"] = 2 * (weights.master.nbytes + moments) + 2 * gradients
    held["made in backward"] = gradients * (state_store.home == "device" and batch.accumulation == 1)
    if config.zero_optimization.stage < 2 and batch.accumulation > 1:  # they stay whole until the last micro-batch
        held["device"] += len(layout.whole) * storage.dtypes.gradient.itemsize - gradients * (
            state_store.home == "device"
        )
    if state_store.home != "device":
        held["offload"] += gradients * (batch.accumulation if config.zero_optimization.stage >= 2 else 1)
        held["offload"] += len(layout.state) * storage.dtypes.compute.itemsize * (weight_store.home == "device")
    if state_store.home == "disk":
        held["offload"] += 2 * (weights.master.nbytes + moments + gradients)
        held["disk traffic"] += 2 * (weights.master.nbytes + moments + gradients)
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
        on_this_node = bisect.bisect_left(placement.ranks[: members * stride : stride], job.ranks_per_node)
        sent["traffic"] += size * (members - 1) // members
        sent["between nodes"] += size * (members - on_this_node) // members
        stride *= members
    return sent


def _gradients_in_passing(units: list[list[_Buffer]], zero: Zero, batch: BatchSizes, is_tied: bool) -> Counter[str]:
    """Beyond the state: in the half that backward reaches first, in the other, and at the embeddings."""
    trained = [buffers for unit in units if (buffers := [buffer for buffer in unit if buffer.trainable])]
    sizes = [sum(len(b.layout.whole) * b.storage.dtypes.accumulate.itemsize for b in unit) for unit in trained]
    sending = [sum(map(_to_reduce, unit)) for unit in trained]
    fresh = [max(b.largest * b.storage.dtypes.compute.itemsize for b in unit) for unit in trained]
    # Gradients may be made in the very buffer that the state counts.
    is_counted = batch.accumulation > 1 and zero.stage < 2
    stays = batch.accumulation == 1 and not any(sending) and zero.offload_optimizer.device == "none"
    passing = []
    for number, (size, earlier) in enumerate(itertools.pairwise([*sizes, 0])):
        if is_counted or stays:
            passing.append(max(fresh[number], sending[number]) + size * (stays and 2 * number >= len(sizes)))
        else:  # one unit's are being made while the last one's are on their way
            passing.append(size + max(earlier + fresh[number], sending[number]))
        if is_tied and number and not is_counted and not (stays and 2 * number < len(sizes)):
            passing[-1] += sizes[0]  # the head's wait for the embeddings'
    middle = len(passing) // 2
    parts = {
        "passing first": passing[middle:],
        "passing last": passing[1 : middle + 1],
        "passing at the end": passing[:1],
    }
    return Counter({name: max(part, default=0) for name, part in parts.items()})


def _to_reduce(buffer: _Buffer) -> int:
    """The temporaries of a reduction. Half values are summed in fp32."""
    whole, itemsize = len(buffer.layout.whole), buffer.storage.dtypes.reduce.itemsize
    ranks = next((size for size in map(buffer.placement.size, _REDUCED_OVER) if size > 1), 0)
    if not ranks:
        return 0
    widened = whole * (itemsize if ranks <= _RANKS_THAT_SWAP_HALVES else 4) + 4 * whole // ranks
    return whole * itemsize // ranks + widened * (itemsize < 4)


def _gathered(units: list[list[_Buffer]], zero: Zero) -> int:
    """The weights that are whole at once."""
    reshards = [[b for b in unit if b.placement.reshards] for unit in units]
    sizes = [sum(len(b.layout.whole) * b.storage.dtypes.compute.itemsize for b in unit) for unit in reshards]
    if not any(sizes):
        return 0
    itemsize = sum(sizes) / sum(len(b.layout.whole) for unit in reshards for b in unit)
    root, others = sizes[0], sorted(sizes[1:])
    ahead = zero.stage3_prefetch_bucket_size + zero.stage3_max_reuse_distance // 2
    gathered = root + sum(others[-2:]) + round(min(ahead, zero.stage3_max_live_parameters) * itemsize)
    return min(gathered, sum(sizes))

"""Decide what this rank writes."""

import json
import logging
import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from shardwise.checkpoint.encoding import Encoder, bytes_as_tensor
from shardwise.checkpoint.manifest import PER_ELEMENT, WeightKind, gradient_key, record_key, state_key, weight_key
from shardwise.checkpoint.random_state import generators
from shardwise.checkpoint.regions import Region
from shardwise.checkpoint.tensor_files import Pending
from shardwise.checkpoint.training_state import Held, TrainingState, region_of
from shardwise.distributed.mesh import Axis, Placement
from shardwise.errors import CheckpointError
from shardwise.offload.disk import evict
from shardwise.optim.state import SCALAR_STATE
from shardwise.sharding.parameter import ShardedParameter

logger = logging.getLogger(__name__)

_Burden = dict[tuple[int, ...], Counter[int]]
"""For each set of replicas, the elements that each writes."""


@dataclass(frozen=True)
class Share:
    pending: Pending
    """Flat."""
    region: Region


class Snapshot:
    """Refers to the training state, which must not change until it is written or `copy` has been called."""

    def __init__(self, training: TrainingState, neighbours: Collection[int]) -> None:
        """`neighbours` are the ranks that write to the same disk as this one."""
        self._training_state = training
        self._rank = training.job.rank
        self._neighbours = neighbours
        self._records: dict[str, tuple[bytes, list[torch.Tensor]]] = {}
        self._replicas: dict[Placement, tuple[int, ...]] = {}
        self.shares: list[Share] = []
        self.weights: dict[str, WeightKind] = {}
        self.ties: dict[str, str] = {}
        self.excluded: list[str] = []
        self.state: dict[str, dict[str, Any]] = {}

    def add_parameters(self, *, exclude_frozen: bool, with_gradients: Collection[str]) -> None:
        training, burden = self._training_state, _Burden()
        for name, parameter in training.parameters.items():
            if exclude_frozen and not parameter.trainable and not parameter.tensor.requires_grad:
                self.excluded.append(name)
            elif training.names[parameter] != name:
                self.ties[name] = training.names[parameter]
            else:
                self.weights[name] = "trained" if parameter.trainable else "frozen"
                if self._is_writer(parameter, burden):
                    self._add_part(weight_key(name), parameter, parameter.master())
                    if name in with_gradients:
                        self._add_part(gradient_key(name), parameter, parameter.gradient())
                    if (held := training.held.get(parameter)) and held.count:
                        self._add_optimizer_state(name, held)

    def add_buffers(self) -> None:
        first_names: dict[int, str] = {}
        first_rank = self._rank - self._training_state.sharded.coordinator.rank
        for name, buffer in self._training_state.buffers.items():
            if first_names.setdefault(id(buffer), name) != name:
                self.ties[name] = first_names[id(buffer)]
                continue
            self.weights[name] = "buffer"
            if self._rank == self._training_state.buffer_writers.get(name, first_rank):
                self._add_whole(weight_key(name), buffer)

    def outline(self) -> dict[str, Any]:
        """The names that this rank knows. They differ by pipeline stage, and where each rank has its own experts."""
        groups = [[member.name for member in group] for group in self._training_state.groups]
        return {"weights": self.weights, "ties": self.ties, "excluded": self.excluded, "groups": groups}

    def encode_records(self, records: Mapping[str, Any]) -> dict[str, str]:
        """Returns a digest of each, from which ranks learn whose values are the same."""
        training = self._training_state
        records = {
            **records,
            **{name: get() for name, (get, _) in generators(training.sharded).items()},
            "buffers": training.buffers or None,
            "extra_state": training.extras or None,
            "own_part": training.own_part(),
            "optimizer_options": list(map(_options, training.optimizer.param_groups)) if training.optimizer else None,
            "optimizer_extras": training.read_extras(),
            "unsharded_state": {name: dict(training.read_state(held)) for name, held in training.ignored.items()}
            or None,
            "scheduler": _scheduler_state(training.scheduler),
        }
        digests = {}
        for name, value in records.items():
            encoder = Encoder()
            text = json.dumps(encoder.encode(value), separators=(",", ":")).encode()
            if encoder.pickled and self._rank == 0:
                logger.warning("%s holds a %s, so loading it will need allow_pickle=True", name, encoder.pickled[0])
            self._records[name] = text, encoder.tensors
            digests[name] = "" if value is None else encoder.digest(text)
        return digests

    def add_records(self, digests: list[dict[str, str]]) -> dict[str, list[int]]:
        """Of equal values, one is written to each disk. Returns the manifest's table of records."""
        table = {}
        for name in dict.fromkeys(name for theirs in digests for name, digest in theirs.items() if digest):
            values = [theirs.get(name, "") for theirs in digests]
            one_disk = len(self._neighbours) == len(digests)
            if name == "buffers" and len(set(values)) == 1 and one_disk:
                continue  # rank 0's are among the weights
            if name == "client_state" and one_disk:  # scripts often give it on rank 0 alone, and expect it on all
                values = [value or values[0] for value in values]
            firsts: dict[str, int] = {}
            table[name] = [firsts.setdefault(value, rank) for rank, value in enumerate(values)]
            if self._rank == min(rank for rank in self._neighbours if values[rank] == values[self._rank]):
                key = record_key(name, table[name][self._rank])
                text, tensors = self._records.get(name, (b"null", []))
                self._add_whole(key, bytes_as_tensor(text))
                for place, tensor in enumerate(tensors):
                    self._add_whole(f"{key}/{place}", tensor)
        return table

    def copy(self) -> None:
        """Take everything to memory of its own on the CPU, so that training can go on."""
        self._records.clear()
        for number, share in enumerate(self.shares):
            kept = (source := share.pending.fetch()).to("cpu", copy=True)
            evict(source)
            self.shares[number] = replace(share, pending=replace(share.pending, fetch=kept.detach))

    def _is_writer(self, parameter: ShardedParameter, burden: _Burden) -> bool:
        """Replicas hold the same, and take turns by size. Each comes to the same answer."""
        if (placement := parameter.buffer.placement) not in self._replicas:
            self._replicas[placement] = next(ranks for ranks in placement.groups(Axis.REPLICATE) if self._rank in ranks)
        load = burden.setdefault(replicas := self._replicas[placement], Counter())
        writer = min((rank for rank in replicas if rank in self._neighbours), key=load.__getitem__)
        load[writer] += parameter.master().numel()
        return writer == self._rank

    def _add_optimizer_state(self, name: str, held: Held) -> None:
        count, shape, entries = held.count, held.region.shape, {}
        for key, value in self._training_state.read_state(held).items():
            if isinstance(value, torch.Tensor) and value.shape == held.shape and key not in SCALAR_STATE:
                entries[key] = PER_ELEMENT
                self.shares.append(Share(_flat(state_key(name, key), value), held.region))
                continue
            encoder = Encoder()
            entries[key] = encoder.encode(value)
            if encoder.tensors and count < math.prod(shape) and not self._training_state.sharded.masters_are_visible:
                raise CheckpointError(
                    f"the optimizer's {key!r} of {name} is neither a number nor one value per element, "
                    "so the ranks' parts of it cannot be joined"
                )
            for place, tensor in enumerate(encoder.tensors):
                self._add_whole(f"{state_key(name, key)}/{place}", tensor)
        if entries:
            self.state[name] = entries

    def _add_part(self, key: str, parameter: ShardedParameter, part: torch.Tensor | None) -> None:
        assert part is not None
        if not math.prod((region := region_of(parameter)).shape):
            self._add_whole(key, part.view(region.shape))
        elif part.numel():
            self.shares.append(Share(_flat(key, part), region))

    def _add_whole(self, key: str, tensor: torch.Tensor) -> None:
        self.shares.append(Share(_flat(key, tensor), Region.whole(tuple(tensor.shape))))


def _flat(key: str, tensor: torch.Tensor) -> Pending:
    return Pending(key, (tensor.numel(),), tensor.dtype, tensor.detach)


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    """Functions and objects in a group come from the script, which will give them again."""

    def is_plain(value: Any) -> bool:
        encoder = Encoder()
        try:
            encoder.encode(value)
        except CheckpointError:
            return False
        return not encoder.pickled

    return {key: value for key, value in group.items() if key not in ("params", "param_names") and is_plain(value)}


def _scheduler_state(scheduler: Any) -> dict[str, Any] | None:
    if not hasattr(scheduler, "state_dict"):
        return None
    return {"class": type(scheduler).__name__, "state": scheduler.state_dict()}

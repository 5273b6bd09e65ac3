"""Parameters of one kind, laid end to end."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist

from shardwise.distributed.groups import ProcessGroups
from shardwise.distributed.mesh import Axis
from shardwise.sharding.flat_gradients import FlatGradients
from shardwise.sharding.flat_weights import FlatWeights
from shardwise.sharding.layout import lay_out
from shardwise.sharding.parameter import ShardedParameter
from shardwise.sharding.row_gradients import SMALLEST_TABLE, RowGradients


class FlatBuffer:
    """Their weights and gradients, and the transports that these travel by. Making one is collective."""

    number: int
    """Its place among the model's buffers."""

    def __init__(self, parameters: Sequence[ShardedParameter], groups: ProcessGroups) -> None:
        self.parameters = parameters
        self.trainable = parameters[0].trainable
        self._groups = groups
        self.weights: FlatWeights
        self._allocate(None)
        self.full: torch.Tensor | None = None if self.placement.reshards else self.weights.shard
        """All the weights, in the compute dtype. While it is sharded, a buffer that reshards has none."""
        self._places = [
            (p.spec.local_shape, torch.empty(p.spec.local_shape, device="meta").stride(), slot.start)
            for p, slot in zip(parameters, self.layout.slots, strict=True)
        ]
        # Also those that it needs only once it is trained, since ranks may learn of that one by one.
        placement = parameters[0].spec.storage.placement
        groups.transport("gather", placement.state_groups())
        for axis in (None, Axis.SHARD) if placement.boxes > 1 else ():
            groups.transport("gather", placement.box_groups(axis))
        for axis in Axis:
            groups.transport("reduce", placement.groups(axis))

    def start_training(self) -> None:
        """Give a frozen buffer masters and gradients. It needs no other rank, and moves no weight in use."""
        if not self.trainable:
            self.trainable = True
            self._allocate(self.weights.shard)

    def view(self, index: int) -> torch.Tensor:
        """One parameter's full weights."""
        assert self.full is not None
        return self.full.as_strided(*self._places[index])

    def separate_view(self, index: int) -> torch.Tensor:
        """The same, with a storage object of its own: tools that save tensors take a shared one for a tie."""
        view = self.view(index)
        start = view.storage_offset() * view.itemsize
        storage = view.untyped_storage()[start : start + view.nbytes]
        separate: torch.Tensor = view.new_empty(0).set_(storage, 0, view.shape, view.stride())
        return separate

    def owned(self, index: int, state: torch.Tensor) -> torch.Tensor:
        """One parameter's part of this rank's masters or gradients: flat, unless state is not cut at all."""
        if self._is_cut:
            return state[self._owned[index]]
        shape, strides, start = self._places[index]
        return state.as_strided(shape, strides, int(state.storage_offset()) + start)

    def flat_gradient(self, index: int) -> torch.Tensor:
        """This rank's part of one parameter's reduced gradient."""
        assert self.gradients.reduced is not None
        return self.gradients.reduced[self._owned[index]]

    def gradient_runs(self, indices: Iterable[int]) -> list[torch.Tensor]:
        """The same of several, with neighbours joined where no padding lies between them."""
        if (reduced := self.gradients.reduced) is None:
            return []
        runs: list[slice] = []
        for place in map(self._owned.__getitem__, sorted(indices)):
            start = runs.pop().start if runs and runs[-1].stop == place.start else place.start
            runs.append(slice(start, place.stop))
        return [reduced[run] for run in runs]

    def _rows(self) -> RowGradients | None:
        first, groups = self.parameters[0], self._groups
        is_table = len(self.parameters) == 1 and first.is_table and first.spec.local_numel > SMALLEST_TABLE
        if not is_table or groups.device.type != "cpu" or first.spec.division.boxes:
            return None
        return RowGradients(first.shape, groups.transport("reduce", [self.placement.ranks]))

    def _allocate(self, shard: torch.Tensor | None) -> None:
        storage, groups = self.parameters[0].spec.storage, self._groups
        self.storage = storage if self.trainable else storage.frozen()
        self.placement = self.storage.placement
        self.layout = lay_out([p.spec.local_shape for p in self.parameters], self.placement, dist.get_rank())
        self._owned = [slot.within(self.layout.state) for slot in self.layout.slots]
        self._is_cut = self.placement.state_shards > 1 or any(p.spec.boxes for p in self.parameters)
        self.weights = FlatWeights(self.layout, self.storage, shard, groups.streams)
        self.gradients = FlatGradients(self.layout, self.storage, groups, self._rows(), trainable=self.trainable)
        self.gather_over = groups.transport("gather", self.placement.groups(Axis.SHARD))
        self.publish_over = groups.transport("gather", self.placement.groups(Axis.OPTIMIZER_SHARD))

"""Views of a unit's gathered weights that the script still holds when the unit is freed."""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from shardwise.distributed.pool import BufferPool
from shardwise.errors import UsageError
from shardwise.sharding.flat_buffer import FlatBuffer
from shardwise.torch_internals import has_views

if TYPE_CHECKING:
    from shardwise.sharding.parameter import ShardedParameter
    from shardwise.sharding.unit import Unit

_Memory = weakref.ref[torch.UntypedStorage]


class EscapedViews:
    """Their memory becomes the unit's again at its next gather, which follows each change of the weights.

    Those from `GatheredParameters` keep their values instead, as in DeepSpeed. A write to either kind raises.
    """

    def __init__(self, unit: "Unit") -> None:
        self._unit = unit
        self._following: dict[FlatBuffer, _Memory] = {}
        self._copied: list[tuple[FlatBuffer, _Memory, set[int]]] = []
        """Memory in which only the parameters at these places still follow."""
        self._snapshots: list[_Memory] = []
        self._wholes: list[tuple[ShardedParameter, _Memory]] = []
        self._edit_count = 0
        self._were_followed = False
        self.are_snapshots = False
        """Of the weights that are gathered now."""

    def note(self) -> None:
        """Call when the parameters have let go of the gathered weights, and the buffers are about to."""
        for buffer in self._unit.buffers:
            if buffer.full is not None and has_views(buffer.full):
                memory, self._edit_count = weakref.ref(buffer.full.untyped_storage()), self._count_edits()
                if self.are_snapshots and not self._were_followed:
                    self._snapshots.append(memory)
                else:
                    self._following[buffer] = memory
        self.are_snapshots = self._were_followed = False

    def note_whole(self, parameter: "ShardedParameter", whole: torch.Tensor) -> None:
        """The same for one that is cut into boxes, and has let go of the memory in which it was held whole."""
        if has_views(whole):
            self._wholes.append((parameter, weakref.ref(whole.untyped_storage())))

    def part_from(self, parameter: "ShardedParameter") -> None:
        """Its `data` is being assigned, so its views keep the old values."""
        if memory := self._following.pop(buffer := parameter.buffer, None):
            self._copied.append((buffer, memory, set(range(len(buffer.parameters)))))
            self._snapshots.append(memory)
        for each, _, places in self._copied:
            if each is buffer:
                places.discard(parameter.index)

    @property
    def are_stale(self) -> bool:
        if not (self._following or self._copied) or self._edit_count == self._count_edits():
            return False
        memories = [*self._following.values(), *(memory for _, memory, places in self._copied if places)]
        return any(memory() is not None for memory in memories)

    def follow(self, pool: BufferPool) -> None:
        """Move weights that have just arrived into the memory of the views."""
        if self._copied:
            self._copy()
        if not self._following:
            return
        self.refuse_writes()
        while self._following:
            buffer, memory = self._following.popitem()
            if (storage := memory()) is not None and buffer.full is not None:
                with torch.inference_mode(False):
                    viewed = buffer.full.new_empty(0).set_(storage).copy_(buffer.full)
                arrived, buffer.full, self._were_followed = buffer.full, viewed, True
                pool.exchange(arrived, viewed)

    def refuse_writes(self) -> None:
        """Call while the unit is sharded, when a write through a view has reached no shard."""
        if not (self._following or self._snapshots):
            return
        self._snapshots = [memory for memory in self._snapshots if memory() is not None]
        _refuse_writes(self._unit.parameters)

    def refuse_writes_to_wholes(self) -> None:
        if wholes := self._wholes:
            self._wholes = [(parameter, memory) for parameter, memory in wholes if memory() is not None]
            _refuse_writes([parameter for parameter, _ in wholes if not parameter.held_whole])

    def _copy(self) -> None:
        self._copied = [
            (buffer, memory, places) for buffer, memory, places in self._copied if places and memory() is not None
        ]
        self._edit_count = self._count_edits()
        for buffer, memory, places in self._copied:
            if (storage := memory()) is not None and buffer.full is not None:
                with torch.inference_mode(False):
                    viewed = buffer.full.new_empty(0).set_(storage)
                    for slot in (buffer.layout.slots[place] for place in places):
                        viewed[slot.start : slot.stop] = buffer.full[slot.start : slot.stop]

    def _count_edits(self) -> int:
        return sum(parameter.edit_count for parameter in self._unit.parameters)


def _refuse_writes(parameters: Sequence["ShardedParameter"]) -> None:
    if written := [parameter for parameter in parameters if parameter.was_written_through_a_view()]:
        for parameter in written:
            parameter.forget_writes()
        raise UsageError(
            f"a view of {written[0].name} that was taken inside forward, GatheredParameters or unshard has been "
            "written to since, which changed no weight; write to the parameter itself, or clone() the view if a "
            "copy was meant"
        )

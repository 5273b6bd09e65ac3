"""How one tensor's elements lie among the ranks."""

import functools
import itertools
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from shardwise.distributed.streams import finish
from shardwise.distributed.transports import Transport
from shardwise.offload.disk import evict
from shardwise.sharding.boxes import Boxes
from shardwise.sharding.layout import Span
from shardwise.sharding.spec import Split

if TYPE_CHECKING:
    from shardwise.sharding.model import ShardedModel


@dataclass(frozen=True)
class Cut:
    """The tensor lies flat from `start` on, in a buffer of which each of `holders` has `size` elements in turn.

    Elementwise operations between tensors whose cuts are equal need no communication.
    """

    local_shape: tuple[int, ...]
    split: Split | None
    holders: tuple[int, ...]
    """Ranks of the job, this one among them. Other replicas have holders of their own."""
    size: int
    start: int
    model: "ShardedModel" = field(compare=False)
    transport: Transport | None = field(compare=False)
    kin: tuple[tuple[int, ...], ...] | None = field(default=None, kw_only=True)
    """As in `ParameterSpec`."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.split.shape if self.split else self.local_shape

    @property
    def is_whole(self) -> bool:
        """This rank holds every element."""
        return len(self.holders) == 1 and self.split is None

    @functools.cached_property
    def own(self) -> slice:
        """This rank's elements."""
        return self._part(self.holders.index(dist.get_rank()))

    def parts(self) -> dict[int, slice]:
        """The elements of each rank that holds any."""
        parts = {rank: self._part(place) for place, rank in enumerate(self.holders)}
        return {rank: part for rank, part in parts.items() if part.stop > part.start}

    def first_holder(self) -> int:
        """The rank that has the first element, or this one if there is none."""
        if self.size and math.prod(self.local_shape):
            return self.holders[self.start // self.size]
        return next(iter(self.parts()), dist.get_rank())

    def owned_by(self, rank: int, shape: tuple[int, ...]) -> "Cut":
        """For a tensor of this shape that one of the holders has to itself."""
        size = math.prod(shape)
        start = size * self.holders.index(rank)
        return Cut(shape, self.split, self.holders, size, start, self.model, self.transport, kin=self.kin)

    def part_of(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's elements of a tensor that has the true shape, flat."""
        return (self.split.box_of(whole) if self.split else whole).reshape(-1)[self.own]

    def gather_box(self, local: torch.Tensor) -> torch.Tensor:
        """Join the holders' parts in a new tensor on the device. Collective: every holder must be here."""
        groups = self.model.groups
        with torch.inference_mode(False):  # or it could never be written to outside that mode
            box = torch.empty(self.local_shape, dtype=local.dtype, device=groups.device)
        box.view(-1)[self.own].copy_(local.reshape(-1))
        evict(local)
        if self.transport:
            finish(self.transport.gather_parts(box.view(-1), self.parts()))
        return self.arranged(box)

    def arranged(self, joined: torch.Tensor) -> torch.Tensor:
        """The tensor, from the holders' parts in the places that `parts` gives them."""
        return joined

    def in_parts_order(self, whole: torch.Tensor) -> torch.Tensor:
        """The reverse, flat."""
        return whole.reshape(-1)

    def whole_from(self, box: torch.Tensor) -> torch.Tensor:
        """Collective over the ranks of a split, if there is one."""
        return self.split.distributed(box).full_tensor() if self.split else box

    def gather(self, local: torch.Tensor) -> torch.Tensor:
        return self.whole_from(self.gather_box(local))

    def _part(self, place: int) -> slice:
        held = Span(place * self.size, (place + 1) * self.size)
        return held.within(Span(self.start, self.start + math.prod(self.local_shape)))


@dataclass(frozen=True)
class BoxedCut(Cut):
    """`own` and `parts` count through one box after another, and not in the tensor's own order.

    The holders of each box follow each other too, and cut a buffer of their own.
    """

    boxes: Boxes
    places: tuple[tuple[int, int], ...]
    """For each box, the `size` and `start` of that buffer."""

    def part_of(self, whole: torch.Tensor) -> torch.Tensor:
        return self.boxes.box_of(whole).reshape(-1)[self.own_in_box]

    @functools.cached_property
    def own_in_box(self) -> slice:
        return self._in_box(self.holders.index(dist.get_rank()))[1]

    def arranged(self, joined: torch.Tensor) -> torch.Tensor:
        with torch.inference_mode(False):
            return self.boxes.join(joined.view(-1).split(self.boxes.sizes))

    def in_parts_order(self, whole: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.boxes.box_of(whole, box).reshape(-1) for box in range(len(self.places))])

    def _part(self, place: int) -> slice:
        box, part = self._in_box(place)
        first = [0, *itertools.accumulate(self.boxes.sizes)][box]
        return slice(first + part.start, first + part.stop)

    def _in_box(self, place: int) -> tuple[int, slice]:
        box, place = divmod(place, len(self.holders) // len(self.places))
        size, start = self.places[box]
        return box, Span(place * size, (place + 1) * size).within(Span(start, start + self.boxes.sizes[box]))

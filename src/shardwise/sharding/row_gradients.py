"""The gradient of a large embedding, kept and sent as the rows that were looked up."""

import math

import torch

from shardwise.distributed.streams import finish
from shardwise.distributed.transports import Transport
from shardwise.sharding.layout import Span

SMALLEST_TABLE = 1 << 22
_FIRST_CAPACITY = 64


class RowGradients:
    def __init__(self, shape: tuple[int, ...], transport: Transport | None) -> None:
        """`transport` joins all the ranks that the gradient is averaged over."""
        self._count, self._width = shape
        self._transport = transport
        self._ranks = transport.size if transport else 1
        self._parts: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._capacity = _FIRST_CAPACITY

    def __bool__(self) -> bool:
        return bool(self._parts)

    @property
    def capacity(self) -> int:
        """A power of two that holds the rows. It never falls, so that batches of all lengths make the same request."""
        held = sum(len(numbers) for numbers, _ in self._parts)
        return max(self._capacity, 1 << math.ceil(math.log2(held or 1)))

    @property
    def are_few(self) -> bool:
        """Those of all ranks together are less than the whole gradient."""
        return 2 * self.capacity * self._ranks <= self._count

    def add(self, gradient: torch.Tensor, factor: float) -> None:
        """`gradient` is sparse."""
        gradient = gradient.to(torch.promote_types(gradient.dtype, torch.float32)).coalesce()
        # A single index is not copied by `coalesce`, and the script may reuse its tensor for the next batch.
        self._parts.append((gradient.indices()[0].clone(), gradient.values() * factor))

    def move_into(self, dense: torch.Tensor) -> None:
        while self._parts:
            numbers, rows = self._parts.pop(0)
            dense.view(self._count, self._width).index_add_(0, numbers, rows.to(dense.dtype))

    def clear(self) -> None:
        self._parts.clear()

    def average_into(self, own: torch.Tensor, span: Span, capacity: int, dtype: torch.dtype) -> None:
        """Add the mean to `own`, which is `span` of the flat gradient. Collective. Rows that do not fit stay here."""
        self._capacity, index = max(self._capacity, capacity), self._transport.index if self._transport else 0
        numbers = torch.full((self._ranks, capacity), -1, device="cpu")
        rows, filled = torch.zeros(self._ranks, capacity, self._width, dtype=dtype, device="cpu"), 0
        while self._parts and (end := filled + len(self._parts[0][0])) <= capacity:
            (numbers[index, filled:end], rows[index, filled:end]), filled = self._parts.pop(0), end
        for table in (numbers, rows) if self._transport else ():
            assert self._transport
            finish(self._transport.gather(table.view(-1)))
        is_mine = (numbers >= span.start // self._width) & (numbers * self._width < span.stop)
        distinct, places = numbers[is_mine].unique(return_inverse=True)
        terms = rows[is_mine].to(torch.promote_types(dtype, torch.float32))
        means = terms.new_zeros(len(distinct), self._width).index_add_(0, places, terms).div_(self._ranks)
        _add_rows(own, span, distinct, means.to(own.dtype))


def _add_rows(own: torch.Tensor, span: Span, numbers: torch.Tensor, rows: torch.Tensor) -> None:
    """The first and the last may lie partly on other ranks."""
    width = rows.shape[1]
    first, stop = -(-span.start // width), span.stop // width
    is_whole = (numbers >= first) & (numbers < stop)
    whole_rows = own[Span(first * width, max(first, stop) * width).within(span)].view(-1, width)
    whole_rows.index_add_(0, numbers[is_whole] - first, rows[is_whole])
    for number, row in zip(numbers[~is_whole].tolist(), rows[~is_whole], strict=True):
        place = Span(number * width, (number + 1) * width)
        own[place.within(span)] += row[span.within(place)]

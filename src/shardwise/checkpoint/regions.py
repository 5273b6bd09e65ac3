"""Which elements of a whole tensor a rank holds, and where they lie in a box of another layout. Plain arithmetic."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

Shape = tuple[int, ...]
_Block = tuple[range, ...]
"""For each dimension, its indices."""


@dataclass(frozen=True)
class Box:
    """The tensor that these indices along `dim` make when they are joined."""

    dim: int
    ranges: tuple[range, ...]

    def shape_in(self, whole: Shape) -> Shape:
        return (*whole[: self.dim], sum(map(len, self.ranges)), *whole[self.dim + 1 :])


@dataclass(frozen=True)
class Overlap:
    """A block of elements, and the place of its first in each of two flat runs."""

    shape: Shape
    in_region: int
    region_strides: Shape
    in_box: int
    box_strides: Shape


@dataclass(frozen=True)
class Region:
    """The elements from `start` up to `stop` of a box, in row-major order. Without a box, of the whole tensor."""

    shape: Shape
    """Of the whole tensor."""
    start: int
    stop: int
    box: Box | None = None

    @classmethod
    def whole(cls, shape: Shape, box: Box | None = None) -> "Region":
        return cls(shape, 0, math.prod(shape_of(box, shape)), box)

    def overlaps(self, other: Box | None) -> Iterator[Overlap]:
        """The elements that lie in that box too."""
        own_shape = shape_of(self.box, self.shape)
        own_strides, other_strides = _strides(own_shape), _strides(shape_of(other, self.shape))
        for run in _blocks(own_shape, self.start, self.stop):
            for own_block, own_shift in _parts(self.box, self.shape):
                held = _common(_moved(run, own_shift, 1), own_block)
                for other_block, other_shift in _parts(other, self.shape) if all(held) else ():
                    if all(both := _common(held, other_block)):
                        here = _offset(_moved(both, own_shift, -1), own_strides) - self.start
                        there = _offset(_moved(both, other_shift, -1), other_strides)
                        yield Overlap(tuple(map(len, both)), here, own_strides, there, other_strides)


def shape_of(box: Box | None, whole: Shape) -> Shape:
    return box.shape_in(whole) if box else whole


def span(shape: Shape, strides: Shape) -> int:
    """The number of elements from the first of a block to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _blocks(shape: Shape, start: int, stop: int) -> Iterator[_Block]:
    """A flat run is the end of a row, whole rows, and the beginning of a row."""
    if not shape and start < stop:
        yield ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if rows := 0 if within else (stop - start) // row:
            yield (range(index, index + rows), *map(range, shape[1:]))
            start += rows * row
        else:
            end = min(stop - index * row, row)
            yield from ((range(index, index + 1), *inner) for inner in _blocks(shape[1:], within, end))
            start = index * row + end


def _parts(box: Box | None, whole: Shape) -> Iterator[tuple[_Block, Shape]]:
    """Each block of the whole tensor that a box joins, and what to add to its indices in the box to get those."""
    if box is None:
        yield tuple(map(range, whole)), (0,) * len(whole)
        return
    before = 0
    for part in box.ranges:
        block = tuple(part if dim == box.dim else range(size) for dim, size in enumerate(whole))
        yield block, tuple((part.start - before) * (dim == box.dim) for dim in range(len(whole)))
        before += len(part)


def _moved(block: _Block, shift: Shape, sign: int) -> _Block:
    return tuple(range(part.start + sign * by, part.stop + sign * by) for part, by in zip(block, shift, strict=True))


def _common(first: _Block, second: _Block) -> _Block:
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))


def _offset(block: _Block, strides: Shape) -> int:
    return sum(part.start * stride for part, stride in zip(block, strides, strict=True))

"""A parameter that tensor or expert parallelism cuts into boxes, each of which ZeRO then shards by itself."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Boxes:
    """Each index along `dim` is in exactly one box. Boxes may differ in size, and be empty."""

    shape: tuple[int, ...]
    """Of the whole tensor."""
    dim: int
    ranges: tuple[tuple[range, ...], ...]
    """For each box, the indices that it joins. A fused weight gives each box several ranges."""
    holders: tuple[tuple[int, ...], ...]
    """For each box, the ranks that hold it, in rising order. All have as many."""
    own: int
    """This rank's box."""

    def shape_of(self, box: int) -> tuple[int, ...]:
        return (*self.shape[: self.dim], sum(map(len, self.ranges[box])), *self.shape[self.dim + 1 :])

    @functools.cached_property
    def sizes(self) -> list[int]:
        return [math.prod(self.shape_of(box)) for box in range(len(self.ranges))]

    def box_of(self, whole: torch.Tensor, box: int | None = None) -> torch.Tensor:
        """By default this rank's box. It may be a view."""
        ranges = self.ranges[self.own if box is None else box]
        parts = [whole.narrow(self.dim, part.start, len(part)) for part in ranges or [range(0)]]
        return parts[0] if len(parts) == 1 else torch.cat(parts, self.dim)

    def join(self, boxes: Sequence[torch.Tensor]) -> torch.Tensor:
        """The whole tensor, from every box's elements."""
        parts = [
            (part.start, values)
            for number, (box, ranges) in enumerate(zip(boxes, self.ranges, strict=True))
            if ranges
            for part, values in zip(
                ranges, box.view(self.shape_of(number)).split(list(map(len, ranges)), self.dim), strict=True
            )
        ]
        return torch.cat([values for _, values in sorted(parts, key=lambda part: part[0])], self.dim)

    def among_zeros(self, box: torch.Tensor) -> torch.Tensor:
        """A whole tensor that has this rank's box, and is zero elsewhere."""
        return self.join([box if n == self.own else box.new_zeros(size) for n, size in enumerate(self.sizes)])


@dataclass(frozen=True)
class Division:
    """What a parallel axis decides about one parameter."""

    boxes: Boxes | None = None
    gradient_factor: float = 1.0
    """What the mean of the holders' gradients is multiplied by. A box that hears from its whole group has 1/size."""
    script_holds_box: bool = False
    """The model has split itself, and its parameter is only this rank's box."""
    stored_as: str | None = None
    """Its name in checkpoints, where ranks have different tensors under one name of the model."""

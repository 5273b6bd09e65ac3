"""Where DeepSpeed puts each parameter in its flat tensors, which hold masters and optimizer state alike."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from shardwise.checkpoint.stored import ListedPieces, StoredTensor
from shardwise.errors import CheckpointError

Shapes = Mapping[str, Sequence[int]]


@dataclass
class _Slice:
    start: int
    stop: int
    values: torch.Tensor

    def absence(self) -> None: ...

    def check(self) -> None:
        """Done for the whole file."""

    def read_into(self, target: torch.Tensor, first: int) -> None:
        target.copy_(self.values[first : first + target.numel()])


def joined(name: str, shape: Sequence[int], parts: Sequence[torch.Tensor]) -> StoredTensor:
    """The parts end to end. What lies beyond the shape is padding."""
    pieces, start = ListedPieces(), 0
    for part in parts:
        pieces.append(_Slice(start, start + part.numel(), part.detach().reshape(-1)))
        start += part.numel()
    if start < math.prod(shape):
        raise CheckpointError(f"the files hold only {start} of the {math.prod(shape)} elements of {name}")
    return StoredTensor(name, tuple(shape), parts[0].dtype, {None: pieces})


@dataclass(frozen=True)
class Place:
    """A parameter lies in flat tensor number `flat`, in one range of it on each rank."""

    flat: int
    shape: tuple[int, ...]
    ranges: Sequence[slice]

    def within(self, name: str, flats: Sequence[torch.Tensor]) -> StoredTensor:
        return joined(name, self.shape, [flat.reshape(-1)[part] for flat, part in zip(flats, self.ranges, strict=True)])


def end_to_end(flat: int, shapes: Shapes, lengths: Sequence[int], gaps: Sequence[int] | None) -> dict[str, Place]:
    """Stages 0-2: parameters follow one another, and the whole run is cut among the ranks."""
    places, start = {}, 0
    for (name, shape), gap in zip(shapes.items(), gaps or [0] * len(shapes), strict=True):
        stop, ranges, before = start + math.prod(shape), [], 0
        for length in lengths:
            ranges.append(slice(min(max(start - before, 0), length), min(max(stop - before, 0), length)))
            before += length
        places[name] = Place(flat, tuple(shape), ranges)
        start = stop + gap
    # The run is padded to twice the number of ranks. Anything more is a layout that we do not know.
    if sum(lengths) - start >= 2 * len(lengths):
        raise CheckpointError(f"group {flat} has {sum(lengths)} masters for {start} elements of parameters")
    return places


def each_cut(flat: int, shapes: Shapes, lengths: Sequence[int]) -> dict[str, Place]:
    """Stage 3: each parameter is padded and cut on its own."""
    places, start = {}, 0
    for name, shape in shapes.items():
        stop = start + -(-math.prod(shape) // len(lengths))
        places[name] = Place(flat, tuple(shape), [slice(start, stop)] * len(lengths))
        start = stop
    if set(lengths) != {start}:
        raise CheckpointError(f"group {flat} has {list(lengths)} masters on its ranks, where {start} are expected")
    return places


def recognised(masters: Sequence[torch.Tensor], weights: Mapping[str, torch.Tensor]) -> list[Shapes]:
    """Stage 0 does not name its masters, but each rounds to the half weight that it stands for."""
    left, found = [name for name, weight in weights.items() if weight.numel()], list[Shapes]()
    for master in masters:
        rest, shapes = master.detach().reshape(-1), {}
        while rest.numel():
            place = next((place for place, name in enumerate(left) if _begins_with(rest, weights[name])), None)
            if place is None:
                raise CheckpointError("its master weights match none of the model's weights")
            name, left = left[place], left[place + 1 :] + left[:place]  # of equal weights, take the next in order
            shapes[name] = weights[name].shape
            rest = rest[weights[name].numel() :]
        found.append(shapes)
    return found


def stale_ranks(masters: StoredTensor, weight: torch.Tensor) -> dict[int, bool]:
    """For each rank that has masters of this weight, whether a sample of them fails to round to it."""
    verdicts, limits = {}, torch.finfo(weight.dtype)
    for rank, piece in enumerate(masters.boxes[None]):
        if count := min(piece.stop - piece.start, 1024):
            sample = torch.empty(count, dtype=masters.dtype, device="cpu")
            piece.read_into(sample, 0)
            low_precision = weight.detach().reshape(-1)[piece.start : piece.start + count].to(sample.dtype)
            verdicts[rank] = not torch.allclose(
                low_precision, sample, limits.eps, limits.smallest_normal, equal_nan=True
            )
    return verdicts


def _begins_with(masters: torch.Tensor, weight: torch.Tensor) -> bool:
    flat = weight.reshape(-1)
    counts = (min(16, len(flat)), len(flat))
    return all(torch.equal(masters[:count].to(flat.dtype), flat[:count]) for count in counts)

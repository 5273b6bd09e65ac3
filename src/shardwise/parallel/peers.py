"""Ranks that exchange activations, and the one exchange that everything between them is made of."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardwise import torch_internals as internals
from shardwise.distributed.coordinator import BLOCKED, Call, Coordinator, Level, describe_by_rank, digest
from shardwise.distributed.dims import Dim, ParallelDims
from shardwise.distributed.groups import ProcessGroups
from shardwise.distributed.streams import finish
from shardwise.distributed.transports import Message, Transport
from shardwise.distributed.watchdog import Patience
from shardwise.errors import RankMismatchError

_EXCHANGE = " exchange for "
_TENSOR = f"the {Dim.TENSOR.value}{_EXCHANGE}"
_EXPERT = f"the {Dim.EXPERT.value}{_EXCHANGE}"
_SHARED = {Dim.SEQUENCE: "sequences", Dim.TENSOR: "layers", Dim.EXPERT: "experts"}
_PLACES = {Level.BACKWARD: "the end of backward", Level.EXITED: "its exit"}
_LONGEST_LABEL = 150
_WITH_BLOCKED_RANKS = Patience(1.0, only_if_blocked=True)


class Trade(NamedTuple):
    """Member `n` is sent `cuts[n]` along `cut_dim`, and sends `sizes[n]` along `join_dim`. Cuts may overlap."""

    cut_dim: int
    cuts: Sequence[range]
    join_dim: int
    sizes: Sequence[int]


def even_sizes(count: int, parts: int) -> list[int]:
    return [count // parts + (part < count % parts) for part in range(parts)]


def ranges_of(sizes: Sequence[int]) -> list[range]:
    return [range(end - size, end) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]


def narrowed(tensor: torch.Tensor, dim: int, part: range) -> torch.Tensor:
    return tensor.narrow(dim, part.start, len(part))


def _connect(groups: ProcessGroups, members: Sequence[Sequence[int]]) -> tuple[Transport | None, Transport | None]:
    """The transports for a few numbers on the host, and for activations."""
    return groups.transport("agree", members), groups.transport("exchange", members)


class PeerGroup:
    """The ranks that differ from this one along one axis.

    Attributes:
        size: The number of members. It is 1 where the axis is not used.
        rank: This rank's place among them.
        data_size: The number of different batches in a step.
        data_rank: The place of this rank's among them. A sampler of your own takes these two.
    """

    def __init__(
        self, groups: ProcessGroups, dims: ParallelDims, dim: Dim, coordinator: Coordinator | None, *, gathers: bool
    ) -> None:
        """`coordinator` is None if ranks do not agree. With `gathers`, forward needs the other ranks for weights."""
        rank = dist.get_rank()
        self.size, self.rank = dims.size(dim), dims.coordinate(dim, rank)
        self.data_size, self.data_rank = dims.data, dims.coordinate(Dim.DATA, rank)
        self._members = dims.group(dim, rank)
        self._places = [groups.ranks.index(member) for member in self._members]
        self._numbers, self._tensors = _connect(groups, dims.groups(dim, dims.stage(rank)))
        self._coordinator = coordinator
        if coordinator and self.size > 1:
            coordinator.never_replay()
        self._stalls = groups.stalls
        self.device = groups.device
        # Ranks that share experts have batches of their own, so one may have gone on to a round while another is here.
        # Their rounds need every rank, so the other axes must then serve them too.
        self._rounds_in_forward = gathers or self.size == len(groups.ranks) or dims.expert > 1
        self.node_after_exchanges = 0
        self._exchange = f"the {dim.value}{_EXCHANGE}"
        self._sharing = f"ranks {list(self._members)} share {_SHARED[dim]}"

    def require_same(self, label: str, tensors: Sequence[torch.Tensor]) -> None:
        if self.size > 1 and len({row[0] for row in self.share(label, [digest(list(map(_checksum, tensors)))])}) > 1:
            raise RankMismatchError(
                f"{self._sharing}, but were given different batches for {label}; use the "
                "loader from initialize, or deal out data by engine.sequence_group.data_rank and data_size"
            )

    @internals.never_compiled
    def share(self, label: str, numbers: Sequence[float]) -> list[list[float]]:
        """Every member's numbers, of which each has as many."""
        with self._together(label):
            return self._share(numbers)

    @internals.never_compiled
    def exchange(self, label: str, tensors: Sequence[torch.Tensor], trades: Sequence[Trade]) -> list[torch.Tensor]:
        """An all-to-all of each tensor, whose backward is the opposite one. Members must give the same `label`."""
        results = list(_Exchange.apply(self, label, trades, *tensors))  # type: ignore[no-untyped-call]
        self._note_exchange()
        return results

    @internals.never_compiled
    def all_to_all(
        self, label: str, rows: torch.Tensor, sent: Sequence[int], received: Sequence[int], *, have_met: bool = False
    ) -> torch.Tensor:
        """Send member `n` the next `sent[n]` rows, and get `received[n]` from it. Backward goes the other way.

        With `have_met`, all members come straight from a `share`, and need not wait for each other again.
        """
        result: torch.Tensor = _AllToAll.apply(self, label, rows, sent, received, have_met)  # type: ignore[no-untyped-call]
        self._note_exchange()
        return result

    def swap(
        self, label: str, outgoing: Sequence[Sequence[torch.Tensor]], shapes: Sequence[Sequence[Sequence[int]]]
    ) -> list[list[torch.Tensor]]:
        """For each tensor, send its pieces, one to each member, and return theirs, which have these shapes."""
        assert self._tensors
        incoming, messages = [list(pieces) for pieces in outgoing], []
        with self._together(label):
            for pieces, theirs in zip(incoming, shapes, strict=True):
                for place, (member, piece) in enumerate(zip(self._members, pieces, strict=True)):
                    if place != self.rank:
                        pieces[place] = piece.new_empty(theirs[place])
                        ends = ((pieces[place], False), (piece.contiguous(), True))
                        messages += [Message(member, _as_bytes(end), way) for end, way in ends if end.numel()]
            finish(self._tensors.exchange(messages))
        return incoming

    @contextlib.contextmanager
    def silencing(self, loss: torch.Tensor) -> Iterator[None]:
        """Make a loss that may be NaN send zeros back. Its backward must still run, for the other members' sake."""
        waiting, seen = [loss.grad_fn], set()
        with contextlib.ExitStack() as hooks:
            while waiting:
                node = waiting.pop()
                # Nothing that came after the last exchange can get a gradient from another rank.
                if node and node not in seen and internals.node_number(node) >= self.node_after_exchanges:
                    seen.add(node)
                    waiting += [earlier for earlier, _ in node.next_functions if earlier and earlier.next_functions]
                    hooks.enter_context(node.register_hook(_zeros))
            yield

    def _note_exchange(self) -> None:
        if not internals.in_backward():
            self.node_after_exchanges = internals.next_node_number()

    def _deal(
        self, label: str | None, rows: torch.Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> torch.Tensor:
        """Rows arrive in their places, so only this rank's own are copied."""
        assert self._tensors
        result, messages = rows.new_empty(sum(received), *rows.shape[1:]), []
        pieces = zip(self._members, result.split(list(received)), rows.contiguous().split(list(sent)), strict=True)
        for place, (member, incoming, outgoing) in enumerate(pieces):
            if place == self.rank:
                incoming.copy_(outgoing)
            else:
                ends = ((incoming, False), (outgoing, True))
                messages += [Message(member, _as_bytes(end), way) for end, way in ends if end.numel()]
        with self._together(label):
            finish(self._tensors.exchange(messages))
        return result

    @contextlib.contextmanager
    def _together(self, label: str | None) -> Iterator[None]:
        """Entered when all members are here, so that none of them is waiting for this rank somewhere else.

        Without a label, they are known to be.
        """
        # Where forward has no rounds the lock stays free, so that the watchdog can stand in for this rank while a
        # member reads weights alone.
        coordinator = self._coordinator if self._rounds_in_forward or internals.in_backward() else None
        with coordinator.lock if coordinator else contextlib.nullcontext(), internals.without_dispatch_modes():
            if label is not None:
                self._meet(self._exchange + label.encode("ascii", "replace").decode()[-_LONGEST_LABEL:])
            yield

    def _meet(self, name: str) -> None:
        # Where forward has no rounds, the other groups do not expect to serve any.
        if self._coordinator and (self._rounds_in_forward or internals.in_backward()):
            with self._coordinator.counted_on():
                self._serve_until_together(self._coordinator, name)
        elif len({row[0] for row in self._share([digest(name)])}) > 1:
            raise RankMismatchError(f"{self._sharing}, but not all are in {name}")

    def _serve_until_together(self, coordinator: Coordinator, name: str) -> None:
        """A member may first need a gather or a reduction, and those need every rank of every group."""
        level, patience = Level.RUNNING, None if internals.in_backward() else _WITH_BLOCKED_RANKS
        unblocked_at = time.monotonic()
        while True:
            calls = coordinator.serve_once(Call(level, name), self._places, patience)
            if not (elsewhere := [call for call in calls if call.name != name]):
                return
            # A member in the script's own collective is probably waiting for this rank, but may be for another.
            unblocked_at = unblocked_at if BLOCKED in elsewhere else time.monotonic()
            is_stuck = BLOCKED in elsewhere and time.monotonic() - unblocked_at >= self._stalls.report_after / 4
            # A member that waits at the end of a pass may yet come, but goes on only if this rank waits like it.
            level = max((call.level for call in elsewhere if call.level != Level.ABSENT), default=Level.RUNNING)
            if is_stuck or level >= Level.BACKWARD or any(map(self._rules_out_coming, elsewhere)):
                places = [_PLACES.get(call.level) or call.name or "the model" for call in calls]
                raise RankMismatchError(
                    f"{self._sharing}, and must all run the same layers forward "
                    f"and backward, but counting within the group, {describe_by_rank(places)}"
                )

    def _rules_out_coming(self, call: Call) -> bool:
        """Members of other axes may have more tiles, and so more tensor exchanges. Those of a tensor group may not."""
        if self._exchange == _TENSOR:  # a member's experts may hold it back, while those of this rank have finished
            return _EXCHANGE in call.name and not call.name.startswith(_EXPERT)
        return _EXCHANGE in call.name and not call.name.startswith(_TENSOR)

    def _share(self, numbers: Sequence[float]) -> list[list[float]]:
        table = torch.tensor([numbers] * self.size, dtype=torch.float64, device="cpu")
        if self._numbers:
            finish(self._numbers.gather(table.view(-1)))
        return table.tolist()


def _zeros(gradients: Sequence[torch.Tensor | None], _: object) -> tuple[torch.Tensor | None, ...]:
    return tuple(None if gradient is None else torch.zeros_like(gradient) for gradient in gradients)


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def _checksum(tensor: torch.Tensor) -> tuple[list[int], str]:
    """Of its shape and values, in their order."""
    values = tensor.detach()
    if values.ndim > 2:  # weighted, since rows of one-hot or normalised features all have the same sum
        values = (values * torch.arange(1, values.shape[-1] + 1, device=values.device).float().sqrt()).sum(-1)
    values = values.flatten().double()
    weights = torch.arange(1, len(values) + 1, dtype=torch.float64, device=values.device).sqrt()
    return list(tensor.shape), f"{float((values.nan_to_num(0, 0, 0) * weights).sum()):.12g}"


def _resized(shape: Sequence[int], dim: int, size: int) -> list[int]:
    resized = list(shape)
    resized[dim] = size
    return resized


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, group: PeerGroup, label: str, trades: Sequence[Trade], *tensors: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.group, ctx.label, ctx.trades, ctx.shapes = group, label, trades, [tensor.shape for tensor in tensors]
        # Recomputation goes only as far as something was saved, and has to include this on every member or on none.
        ctx.save_for_backward(tensors[0].new_empty(0))
        outgoing, shapes = [], []
        for tensor, trade in zip(tensors, trades, strict=True):
            outgoing.append(pieces := [narrowed(tensor, trade.cut_dim, cut) for cut in trade.cuts])
            shapes.append([_resized(pieces[group.rank].shape, trade.join_dim, size) for size in trade.sizes])
        incoming = group.swap(label, outgoing, shapes)
        return tuple(torch.cat(incoming.pop(0), trade.join_dim) for trade in trades)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ctx.saved_tensors  # noqa: B018 (starts the recomputation)
        outgoing, shapes, totals = [], [], []
        for gradient, shape, trade in zip(gradients, ctx.shapes, ctx.trades, strict=True):
            outgoing.append(gradient.split(list(trade.sizes), trade.join_dim))
            shapes.append([_resized(shape, trade.cut_dim, len(cut)) for cut in trade.cuts])
        incoming = ctx.group.swap(f"{ctx.label}, in backward", outgoing, shapes)
        for gradient, shape, trade in zip(gradients, ctx.shapes, ctx.trades, strict=True):
            totals.append(total := gradient.new_zeros(shape))
            for cut, piece in zip(trade.cuts, incoming.pop(0), strict=True):
                narrowed(total, trade.cut_dim, cut).add_(piece)
        return None, None, None, *totals


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        group: PeerGroup,
        label: str,
        rows: torch.Tensor,
        sent: Sequence[int],
        received: Sequence[int],
        have_met: bool,
    ) -> torch.Tensor:
        ctx.group, ctx.label, ctx.sizes = group, label, (received, sent)
        ctx.save_for_backward(rows.new_empty(0))  # as in `_Exchange`
        return group._deal(None if have_met else label, rows, sent, received)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ctx.saved_tensors  # noqa: B018 (starts the recomputation)
        return None, None, ctx.group._deal(f"{ctx.label}, in backward", gradient, *ctx.sizes), None, None, None

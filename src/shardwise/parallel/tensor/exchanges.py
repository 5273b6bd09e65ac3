"""How the members of a tensor group join their results.

Each backward here is the exact transpose of its forward. So the true gradient of anything that all members compute is
the *mean* of theirs, which is what ZeRO takes of whole parameters anyway. That is right wherever such a parameter
lies, as for a norm of single heads or LoRA's whole factor, and a block needs only the one exchange of its sum.
"""

from collections.abc import Sequence
from typing import Any

import torch

from shardwise import torch_internals as internals
from shardwise.parallel.peers import PeerGroup, even_sizes

# Below this many elements a second exchange costs more than the bytes that it saves.
_WORTH_TWO_EXCHANGES = 1 << 14


class Exchanges:
    """Differentiable. Members must give the same labels in the same order."""

    def __init__(self, group: PeerGroup) -> None:
        self.group = group
        self._latest_join: Any = None
        self._nothing_follows: list[bool] = []
        """Shared with the last forward's last join, and emptied if its result may have been fed back in."""

    def summed(self, label: str, tensor: torch.Tensor) -> torch.Tensor:
        """The sum over the members, the same to the bit on each."""
        return self._run(_Sum, label, tensor)

    def with_mean_gradient(self, label: str, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor, which all members have. Each gets its true gradient."""
        return self._run(_MeanGradient, label, tensor)

    def joined(self, label: str, tensor: torch.Tensor, ranges: Sequence[Sequence[range]]) -> torch.Tensor:
        """All the features, of which each member has its `ranges`."""
        whole = self._run(_Join, label, ranges, tensor)
        self._latest_join = None if internals.in_backward() else whole.grad_fn
        return whole

    def end_forward(self) -> None:
        """All members have the same gradient for what nothing split has followed, such as logits."""
        if self._latest_join:
            self._latest_join.is_last = self._nothing_follows = [True]
            self._latest_join = None

    def _run(self, function: Any, *args: Any) -> torch.Tensor:
        self._latest_join = None
        if not internals.in_backward():
            self._nothing_follows.clear()
        result: torch.Tensor = function.apply(self.group, *args)
        if not internals.in_backward():
            self.group.node_after_exchanges = internals.next_node_number()
        return result


def features_of(tensor: torch.Tensor, ranges: Sequence[range]) -> torch.Tensor:
    parts = [tensor.narrow(-1, part.start, len(part)) for part in ranges]
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _all_reduce(group: PeerGroup, label: str, tensor: torch.Tensor) -> torch.Tensor:
    label, size, tensor = f"{label} of {list(tensor.shape)}", group.size, tensor.contiguous()
    if size == 2 or tensor.numel() < _WORTH_TWO_EXCHANGES:
        return _total(group.swap(label, [[tensor] * size], [[tensor.shape] * size])[0])
    sizes = even_sizes(tensor.numel(), size)
    own = _total(group.swap(label, [tensor.view(-1).split(sizes)], [[[sizes[group.rank]]] * size])[0])
    total = torch.empty_like(tensor)
    torch.cat(group.swap(label, [[own] * size], [[[count] for count in sizes]])[0], out=total.view(-1))
    return total


def _total(terms: Sequence[torch.Tensor]) -> torch.Tensor:
    """In one order on all members, and rounded once."""
    if len(terms) == 2:
        return terms[0] + terms[1]
    total = terms[0].to(torch.promote_types(terms[0].dtype, torch.float32), copy=True)
    for term in terms[1:]:
        total += term
    return total.to(terms[0].dtype)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: PeerGroup, label: str, tensor: torch.Tensor) -> torch.Tensor:
        ctx.group, ctx.label = group, label
        return _all_reduce(group, label, tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None, torch.Tensor]:
        return None, None, _Sum.apply(ctx.group, f"{ctx.label}, in backward", gradient)  # type: ignore[no-untyped-call]


class _MeanGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: PeerGroup, label: str, tensor: torch.Tensor) -> torch.Tensor:
        ctx.group, ctx.label = group, label
        return tensor.clone()  # the model may change it in place

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None, torch.Tensor]:
        return None, None, _Sum.apply(ctx.group, f"{ctx.label}, in backward", gradient / ctx.group.size)  # type: ignore[no-untyped-call]


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, group: PeerGroup, label: str, ranges: Sequence[Sequence[range]], tensor: torch.Tensor
    ) -> torch.Tensor:
        ctx.group, ctx.label, ctx.ranges, ctx.is_last = group, label, ranges, False
        shapes = [[*tensor.shape[:-1], sum(map(len, theirs))] for theirs in ranges]
        pieces = group.swap(f"{label} of {shapes[0]}", [[tensor.contiguous()] * group.size], [shapes])[0]
        parts = {
            part.start: values
            for piece, theirs in zip(pieces, ranges, strict=True)
            for part, values in zip(theirs, piece.split(list(map(len, theirs)), -1), strict=True)
        }
        return torch.cat([parts[start] for start in sorted(parts)], -1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        group = ctx.group
        if ctx.is_last:
            return None, None, None, features_of(gradient, ctx.ranges[group.rank]) * group.size
        pieces = [features_of(gradient, theirs) for theirs in ctx.ranges]
        terms = group.swap(f"{ctx.label}, in backward", [pieces], [[pieces[group.rank].shape] * group.size])[0]
        return None, None, None, _total(terms)

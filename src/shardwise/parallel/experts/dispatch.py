"""Take each token to the ranks that have its experts, and bring the results back."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shardwise.distributed.coordinator import describe_by_rank
from shardwise.errors import RankMismatchError
from shardwise.parallel.peers import PeerGroup, even_sizes, ranges_of
from shardwise.torch_internals import never_compiled

Compute = Callable[[torch.Tensor, list[int]], torch.Tensor]
"""Runs this rank's experts on rows that are in the experts' order, given how many each has."""

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_IDLE = -1


def experts_of(count: int, ranks: int) -> list[range]:
    """Each member's."""
    return ranges_of(even_sizes(count, ranks))


@never_compiled
def mix(
    hidden: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor, count: int, compute: Compute
) -> torch.Tensor:
    """For each token, the weighted sum of what its experts make of it.

    Args:
        hidden: [tokens, width].
        choices: [tokens, k]. A choice of `count` or more is of no expert.
        weights: [tokens, k].
        count: The number of experts.
        compute: Runs all of them.
    """
    experts, order = choices.flatten().sort(stable=True)
    edges = torch.searchsorted(experts, torch.arange(count + 1, device=experts.device))
    loads: list[int] = edges.diff().tolist()
    order = order[: sum(loads)]
    rows = compute(_Spread.apply(hidden, order, choices.shape), loads)  # type: ignore[no-untyped-call]
    return (_by_token(rows, order, choices.shape) * weights.unsqueeze(-1)).sum(1).to(rows.dtype)


def _by_token(rows: torch.Tensor, order: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """[tokens, k, width]. Summing that gives the same bits each time, which `index_add` on a GPU does not."""
    make = rows.new_empty if len(order) == shape.numel() else rows.new_zeros
    return make(shape.numel(), rows.shape[1]).index_put_((order,), rows).view(*shape, rows.shape[1])


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, order: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        ctx.save_for_backward(order)
        ctx.shape = shape
        return hidden.index_select(0, order // shape[1])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _by_token(gradient, ctx.saved_tensors[0], ctx.shape).sum(1), None, None


@dataclass(frozen=True)
class _Layer:
    name: str
    experts: list[range]
    compute: Compute


class _Header(NamedTuple):
    """What members must agree on, or their messages would not match, now or in backward."""

    layer: int
    width: int = 0
    dtype: int = 0
    autocast: int = 0
    records: int = 0
    requires_grad: int = 0


class Dispatcher:
    """The layers of one model whose experts are dealt out to a group."""

    def __init__(self, group: PeerGroup) -> None:
        self.group = group
        self._layers: list[_Layer] = []
        self._most_experts = 0
        self._generating = False

    def add(self, name: str, count: int, compute: Compute) -> Compute:
        """From what runs this rank's experts, make what runs all `count`. Every member must call that together."""
        self._layers.append(_Layer(name, experts_of(count, self.group.size), compute))
        self._most_experts = max(self._most_experts, count)
        return functools.partial(self._run, len(self._layers) - 1)

    def around_generate(self, generate: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A member whose sequences have ended goes on running its experts for the others."""
        if self._generating:
            return generate(*args, **kwargs)
        self.group.share("generate", [0])
        self._generating = True
        try:
            output = generate(*args, **kwargs)
        finally:
            self._generating = False
        with torch.no_grad():
            while (plan := self._agree(_Header(_IDLE), []))[0].layer != _IDLE:
                header, loads = plan
                rows = torch.empty(0, header.width, dtype=_DTYPES[header.dtype], device=self.group.device)
                self._serve(self._layers[header.layer], rows, loads)
        return output

    def _run(self, number: int, rows: torch.Tensor, own_loads: list[int]) -> torch.Tensor:
        modes = torch.is_autocast_enabled(rows.device.type), torch.is_grad_enabled(), rows.requires_grad
        _, loads = self._agree(_Header(number, rows.shape[1], _DTYPES.index(rows.dtype), *modes), own_loads)
        return self._serve(self._layers[number], rows, loads)

    def _agree(self, own: _Header, loads: Sequence[int]) -> tuple[_Header, list[list[int]]]:
        """The header of the members that have work, and how many rows each member has for each expert."""
        shared = self.group.share("the routing", [*own, *loads, *[0] * (self._most_experts - len(loads))])
        table = [list(map(int, row)) for row in shared]
        headers = [_Header(*row[: len(own)]) for row in table]
        busy = {header for header in headers if header.layer != _IDLE}
        if len(busy) > 1 or (_Header(_IDLE) in headers and any(header.records for header in busy)):
            raise RankMismatchError(
                "ranks that share experts must all run the same layers in the same way, but counting within the "
                f"group, {describe_by_rank([self._describe(header) for header in headers])}"
            )
        return busy.pop() if busy else own, [row[len(own) :] for row in table]

    def _describe(self, header: _Header) -> str:
        if header.layer == _IDLE:
            return "the end of generate"
        facts = [f"width {header.width}", str(_DTYPES[header.dtype]), *["autocast"] * header.autocast]
        gradients = "no_grad" if not header.records else "with gradients" if header.requires_grad else "constant input"
        return f"{self._layers[header.layer].name} ({', '.join(facts)}, {gradients})"

    def _serve(self, layer: _Layer, rows: torch.Tensor, loads: list[list[int]]) -> torch.Tensor:
        group, own = self.group, layer.experts[self.group.rank]
        arriving = [theirs[own.start : own.stop] for theirs in loads]
        sent = [sum(loads[group.rank][experts.start : experts.stop]) for experts in layer.experts]
        received = [sum(theirs) for theirs in arriving]
        rows = group.all_to_all(f"the tokens of {layer.name}", rows, sent, received, have_met=True)
        own_loads = [sum(by_member) for by_member in zip(*arriving, strict=True)]
        if len(own) == 1:
            rows = layer.compute(rows, own_loads)
        else:
            by_expert, by_member = _regrouping(arriving, rows.device)
            rows = _Permute.apply(rows, by_expert, by_member)  # type: ignore[no-untyped-call]
            rows = _Permute.apply(layer.compute(rows, own_loads), by_member, by_expert)  # type: ignore[no-untyped-call]
        return group.all_to_all(f"the results of {layer.name}", rows, received, sent)


def _regrouping(arriving: list[list[int]], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows arrive member by member. These indices put them in the order of the experts, and back."""
    loads = torch.tensor(arriving, device="cpu")
    experts = torch.arange(loads.shape[1], device="cpu").repeat(len(loads)).repeat_interleave(loads.flatten())
    by_expert = experts.to(device).argsort(stable=True)
    return by_expert, by_expert.argsort()


class _Permute(torch.autograd.Function):
    """Its backward is a gather too, where that of `index_select` would fill with zeros and add."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, order: torch.Tensor, inverse: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(inverse)
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return gradient.index_select(0, ctx.saved_tensors[0]), None, None

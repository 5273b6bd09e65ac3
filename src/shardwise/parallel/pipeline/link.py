"""Messages among the ranks of one pipeline, which has one rank on each stage."""

import json
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from shardwise.distributed.dims import Dim, ParallelDims
from shardwise.distributed.groups import ProcessGroups
from shardwise.distributed.streams import Transfer, finish
from shardwise.distributed.transports import Message
from shardwise.errors import UsageError
from shardwise.sharding.tensors.sharded import as_plain

_OUTLINE_BYTES = 4096
_UNFINISHED_SENDS = 4


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """The same nest of tuples, lists and dicts, with `function` applied to each tensor in turn."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map_tensors(function, item) for item in value)
    return value


def tensors_of(value: Any) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    map_tensors(tensors.append, value)
    return tensors


class Link:
    """All ranks of the pipeline make the same calls, with or without messages of their own."""

    def __init__(self, job: ProcessGroups, dims: ParallelDims) -> None:
        """Collective over the job."""
        pipelines = dims.groups(Dim.PIPELINE, range(dims.world_size))
        self.device = job.device
        self._ranks = dims.group(Dim.PIPELINE, dist.get_rank())
        self._stage = self._ranks.index(dist.get_rank())
        self._on_host, self._on_device = job.transport("agree", pipelines), job.transport("exchange", pipelines)
        self._unfinished: deque[Transfer] = deque()
        if self._on_device:  # NCCL needs every rank in a communicator's first operation
            finish(self._on_device.gather(torch.zeros(len(self._ranks), device=self.device)))

    def trade(self, outgoing: Sequence[tuple[int, Any]], senders: Sequence[int]) -> list[Any]:
        """Send values to stages, and return one from each of `senders`.

        An outline of each goes first, between the hosts, so shapes may change without a wait for the device. A rank
        that only sends goes on at once, and must leave those tensors unchanged until `flush`.
        """
        if not self._on_host or not self._on_device:
            return []
        outlines = [(stage, torch.empty(_OUTLINE_BYTES, dtype=torch.uint8, device="cpu")) for stage in senders]
        sent = [(stage, _encoded(value)) for stage, value in outgoing]
        self._run(self._on_host.exchange(self._messages(sent, outlines)), wait=bool(senders))
        values = [_blank(json.loads(outline.numpy().tobytes()), self.device) for _, outline in outlines]
        sent = [
            (stage, as_plain(tensor.detach()).to(self.device).contiguous())
            for stage, value in outgoing
            for tensor in tensors_of(value)
        ]
        received = [
            (stage, t.detach()) for stage, value in zip(senders, values, strict=True) for t in tensors_of(value)
        ]
        self._run(self._on_device.exchange(self._messages(sent, received)), wait=bool(senders))
        return values

    def broadcast(self, value: Any, source: int, targets: Sequence[int]) -> Any:
        """On the `targets`, the value of stage `source`. Every other stage gets its own back."""
        outgoing = [(stage, value) for stage in targets] if self._stage == source else []
        received = self.trade(outgoing, [source] * (self._stage in targets))
        self.flush()
        return received[0] if received else value

    def swap(self, sent: Sequence[tuple[int, torch.Tensor]], received: Sequence[tuple[int, torch.Tensor]]) -> None:
        """Send and fill contiguous tensors on the device, whose sizes both ends know."""
        if self._on_device:
            self._run(self._on_device.exchange(self._messages(sent, received)), wait=True)

    def share(self, numbers: Sequence[float]) -> list[list[float]]:
        """Every stage's numbers, of which each has as many."""
        table = torch.tensor([numbers] * len(self._ranks), dtype=torch.float64, device="cpu")
        if self._on_host:
            finish(self._on_host.gather(table.view(-1)))
        return table.tolist()

    def flush(self, leave: int = 0) -> None:
        while len(self._unfinished) > leave:
            finish(self._unfinished.popleft())

    def _run(self, transfer: Transfer, *, wait: bool) -> None:
        next(transfer)
        self._unfinished.append(transfer)
        self.flush(0 if wait else _UNFINISHED_SENDS)

    def _messages(
        self, sent: Sequence[tuple[int, torch.Tensor]], received: Sequence[tuple[int, torch.Tensor]]
    ) -> list[Message]:
        return [
            Message(self._ranks[stage], tensor.as_strided([tensor.numel()], [1]).view(torch.uint8), is_outgoing)
            for is_outgoing, ends in ((False, received), (True, sent))
            for stage, tensor in ends
            if tensor.numel()
        ]


def _encoded(value: Any) -> torch.Tensor:
    text = json.dumps(_outline(value), separators=(",", ":")).encode()
    if len(text) > _OUTLINE_BYTES:
        raise UsageError("a layer passes too many values to the next pipeline stage; stack them into fewer tensors")
    return torch.frombuffer(bytearray(text.ljust(_OUTLINE_BYTES)), dtype=torch.uint8)


def _outline(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return ["tensor", list(value.shape), str(value.dtype).removeprefix("torch."), value.requires_grad]
    if type(value) in (tuple, list, dict):
        return [type(value).__name__, *map(_outline, value.items() if isinstance(value, dict) else value)]
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise UsageError(
        f"a {type(value).__name__} cannot pass between pipeline stages; "
        "return dense tensors, numbers, strings or None, in plain tuples, lists or dicts"
    )


def _blank(outline: Any, device: torch.device) -> Any:
    if not isinstance(outline, list):
        return outline
    kind, *parts = outline
    if kind == "tensor":
        shape, dtype, requires_grad = parts
        return torch.empty(shape, dtype=getattr(torch, dtype), device=device, requires_grad=requires_grad)
    return {"tuple": tuple, "list": list, "dict": dict}[kind](_blank(part, device) for part in parts)

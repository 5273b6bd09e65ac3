"""Messages that a thread of each rank answers, whatever that rank's script is doing."""

import contextlib
import itertools
import json
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardwise.distributed.transports import hang_up
from shardwise.errors import RankLostError

Handler = Callable[..., Any]
"""Is given a message's fields. It may not wait for another rank, and returns a CPU tensor or what JSON can hold."""

_MESSAGE_BYTES = 4096
_FOR_EVER = timedelta(days=3650)
_FIRST_TAG, _TAGS = 1, 1 << 28


class Question(NamedTuple):
    peer: int
    """Its place in the group."""
    fields: dict[str, Any]
    sent: torch.Tensor | None = None
    """The handler gets its bytes as `payload`."""
    received: torch.Tensor | None = None
    """Is filled from the tensor that the handler returns."""


class SideChannel:
    def __init__(self, group: dist.ProcessGroup) -> None:
        """`group` is a gloo group that nothing else uses."""
        self.handlers: dict[str, Handler] = {}
        self.ranks = dist.get_process_group_ranks(group)
        self.index = group.rank()
        self._group = group
        self._tags = itertools.count()
        self._told: dict[tuple[int, str], list[dist.Work]] = {}
        self._answering = threading.Lock()
        self._thread = threading.Thread(target=self._listen, name="shardwise-listener", daemon=True)
        self._thread.start()

    @property
    def peers(self) -> list[int]:
        return [peer for peer in range(len(self.ranks)) if peer != self.index]

    def tell(self, peer: int, kind: str, *, has_heard: bool = False, **fields: Any) -> None:
        """Send a message without waiting. `has_heard` says that the peer has been seen alive since the last."""
        told = self._told.setdefault((peer, kind), [])
        with contextlib.suppress(RuntimeError):  # whoever waits for that rank learns that it is gone
            while has_heard and told:
                told.pop().wait()
            told.append(self._group.send([_encode({"kind": kind, "fields": fields})], peer, 0))

    def ask(self, kind: str, questions: Sequence[Question], timeout: timedelta) -> list[Any]:
        """Have the peers' handlers run, all at once, and return what each gave."""
        posted = []
        try:
            for peer, fields, sent, received in questions:
                tag, header = _FIRST_TAG + 3 * (next(self._tags) % _TAGS), _encode(None)
                before = [self._group.recv([header], peer, tag)]
                after = [] if received is None else [self._group.recv([_bytes(received)], peer, tag + 1)]
                before += [] if sent is None else [self._group.send([_bytes(sent)], peer, tag + 2)]
                size = None if sent is None else sent.nbytes
                message = {"kind": kind, "fields": fields, "from": self.index, "tag": tag, "size": size}
                posted.append((peer, header, [self._group.send([_encode(message)], peer, 0), *before], after))
            answers = []
            for peer, header, before, after in posted:  # noqa: B007 (the error names it)
                for work in before:
                    work.wait(timeout)
                answers.append(_decode(header))
                for work in () if "error" in answers[-1] else after:
                    work.wait(timeout)
        except RuntimeError as error:
            cause = "does not answer" if "timed out" in str(error).lower() else "has failed or exited"
            raise RankLostError(f"rank {self.ranks[self.index]} needs rank {self.ranks[peer]}, which {cause}") from None
        for (peer, *_), answer in zip(questions, answers, strict=True):
            if "error" in answer:
                raise RankLostError(f"rank {self.ranks[peer]} cannot serve this one: {answer['error']}")
        return [answer["value"] for answer in answers]

    def close(self) -> None:
        """Afterwards the thread never wakes again. If it did while Python shuts down, the process would abort."""
        self._answering.acquire(timeout=5)
        hang_up(self._group)
        self._thread.join(0.001)

    def _listen(self) -> None:
        torch.set_grad_enabled(False)
        while True:
            try:
                self._group.recv_anysource([message := _encode(None)], 0).wait(_FOR_EVER)
            except RuntimeError:
                return
            with self._answering, contextlib.suppress(RuntimeError):  # the rank that asked may be gone
                self._handle(_decode(message))

    def _handle(self, message: dict[str, Any]) -> None:
        handler, fields = self.handlers.get(message["kind"]), message["fields"]
        if "tag" not in message:
            if handler:
                handler(**fields)
            return
        peer, tag = message["from"], message["tag"]
        if message["size"] is not None:
            fields["payload"] = torch.empty(message["size"], dtype=torch.uint8, device="cpu")
            self._group.recv([fields["payload"]], peer, tag + 2).wait()
        try:
            result = self.handlers[message["kind"]](**fields)
            answer = {"value": None if isinstance(result, torch.Tensor) else result}
        except Exception as error:
            result, answer = None, {"error": f"{type(error).__name__}: {error}"[:500]}
        self._group.send([_encode(answer)], peer, tag).wait()
        if isinstance(result, torch.Tensor):
            self._group.send([_bytes(result)], peer, tag + 1).wait()


def _encode(value: Any) -> torch.Tensor:
    text = json.dumps(value).encode()
    assert len(text) <= _MESSAGE_BYTES
    return torch.frombuffer(bytearray(text.ljust(_MESSAGE_BYTES)), dtype=torch.uint8)


def _decode(message: torch.Tensor) -> Any:
    return json.loads(message.numpy().tobytes())


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)

"""What torchrun's agent needs in order to start ranks again: a new store for each attempt, and a word on the last."""

import copy
import logging
import os
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
    rendezvous_handler_registry,
)
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint
from torch.distributed.launcher.api import LaunchConfig

from shardwise.launch.endings import first_cause, started
from shardwise.launch.loopback import listen_on_loopback
from shardwise.launch.supervisor import Supervisor

_BACKEND = "shardwise"


def prepare_restarts(config: LaunchConfig, endings: Path, supervisor: Supervisor) -> None:
    """Puts `_Rounds` between the agent and the rendezvous that `config` names."""
    # Shared, the store would keep the last attempt's keys, and a machine that joins later would not be told of it.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    failures = _Failures()

    def between_attempts() -> None:
        if failures.unreported:
            (pid, local_rank, status), failures.unreported = failures.unreported, None
            ranks = started(endings)
            failed = {ranks.get(pid, local_rank): (pid, status)}
            failed |= {rank: (other, -signal.SIGTERM) for other, rank in ranks.items() if rank not in failed}
            rank, ending = first_cause(failed, endings, supervisor.killed)
            print(f"{ending.describe(rank)}\nrestart {failures.count} of {config.max_restarts}", file=sys.stderr)
        supervisor.forget_ranks()

    backend, config.rdzv_backend = config.rdzv_backend, _BACKEND
    rendezvous_handler_registry.register(_BACKEND, lambda parameters: _Rounds(parameters, backend, between_attempts))


class _Failures(logging.Handler):
    """The agent keeps a failure to itself if it restarts. Only its log has the exit status."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0
        self.unreported: tuple[int, int, int] | None = None
        logger = logging.getLogger("torch.distributed.elastic.multiprocessing.api")
        logger.setLevel(logging.ERROR)
        logger.handlers, logger.propagate = [self], False

    def emit(self, record: logging.LogRecord) -> None:
        if found := re.match(r"failed \(exitcode: (-?\d+)\) local_rank: (\d+) \(pid: (\d+)\)", record.getMessage()):
            self.count += 1
            self.unreported = int(found[3]), int(found[2]), int(found[1])


class _Rounds(RendezvousHandler):
    """Machines with fixed numbers meet through c10d too, since the static rendezvous knows only one round."""

    def __init__(self, parameters: RendezvousParameters, backend: str, between_attempts: Callable[[], None]) -> None:
        parameters = copy.deepcopy(parameters)
        self._between_attempts = between_attempts
        self._is_alone = parameters.max_nodes == 1
        self._number = parameters.get_as_int("rank") if backend == "static" else None
        self._first_address, _ = parse_rendezvous_endpoint(parameters.endpoint, 0)
        self._rounds = 0
        self._store: TCPStore | None = None
        if self._number is not None and not self._is_alone:
            backend, parameters.config["is_host"] = "c10d", self._number == 0
            parameters.min_nodes = parameters.max_nodes  # fixed numbers leave no room for a gap
            parameters.config.setdefault("read_timeout", 600)  # as long as the static one waits for machine 0
        parameters.backend = backend
        self._inner = get_rendezvous_handler(parameters)

    @property
    def use_agent_store(self) -> bool:
        return self._is_alone

    def next_rendezvous(self) -> RendezvousInfo:
        self._between_attempts()
        self._rounds += 1
        met = self._inner.next_rendezvous()
        if self._is_alone and self._rounds > 1:
            self._store = listen_on_loopback(0)
            return RendezvousInfo(met.store, 0, 1, RendezvousStoreInfo(self._first_address, self._store.port))
        if self._is_alone or self._number is None:
            return met
        store = PrefixStore(_BACKEND, met.store)
        address = RendezvousStoreInfo.build(self._number, store, self._first_address)
        return RendezvousInfo(store, self._number, met.world_size, address)

    def get_backend(self) -> str:
        return _BACKEND

    def get_run_id(self) -> str:
        return self._inner.get_run_id()

    def num_nodes_waiting(self) -> int:
        return self._inner.num_nodes_waiting()

    def is_closed(self) -> bool:
        return self._inner.is_closed()

    def set_closed(self) -> None:
        self._inner.set_closed()

    def shutdown(self) -> bool:
        return self._inner.shutdown()

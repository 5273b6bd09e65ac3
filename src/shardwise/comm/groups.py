"""The process groups of one sharded model."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Literal

import torch
import torch.distributed as dist

from shardwise.comm.agreement import Agreement
from shardwise.comm.pool import BufferPool
from shardwise.comm.transport import CollectiveTransport, PeerTransport, Transport

Purpose = Literal["agree", "gather", "reduce"]


class Groups:
    """Each purpose has connections of its own, so that a small or urgent message never queues behind a large one."""

    def __init__(self, device: torch.device, timeout: timedelta = timedelta(minutes=30)) -> None:
        self.device = device
        self.pool = BufferPool()
        self._timeout = timeout
        self._transports: dict[tuple[Purpose, tuple[tuple[int, ...], ...]], Transport] = {}

    def agreement(self, *, enabled: bool = True) -> Agreement:
        return Agreement(self.transport("agree", [list(range(dist.get_world_size()))]), enabled=enabled)

    def transport(self, purpose: Purpose, teams: Sequence[Sequence[int]]) -> Transport | None:
        """The transport of this rank's team, or None if it is alone. Collective over the job on first use."""
        if len(teams[0]) == 1:
            return None
        key = (purpose, tuple(map(tuple, teams)))
        if key not in self._transports:
            on_cpu = purpose == "agree" or self.device.type == "cpu"
            # Connecting must not be cut short by a timeout that was chosen to catch stalls.
            timeout = max(self._timeout, timedelta(minutes=2)) if on_cpu else self._timeout
            group, _ = dist.new_subgroups_by_enumeration(teams, timeout, "gloo" if on_cpu else None)
            self._transports[key] = (
                PeerTransport(group, self.pool, self._timeout) if on_cpu else CollectiveTransport(group)
            )
        return self._transports[key]

    def close(self) -> None:
        if dist.is_initialized():
            for transport in self._transports.values():
                transport.close()
        self._transports.clear()
        self.pool.clear()

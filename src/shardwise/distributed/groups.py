"""The process groups that sharded models communicate over."""

import itertools
import weakref
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist

from shardwise.distributed.coordinator import Coordinator, Parties
from shardwise.distributed.pool import BufferPool
from shardwise.distributed.threads import patient_network_threads
from shardwise.distributed.transports import CollectiveTransport, PeerTransport, Transport

Purpose = Literal["agree", "gather", "reduce"]


class Connections:
    """Each purpose has a group of its own, so that a small or urgent message never queues behind a large one."""

    def __init__(self) -> None:
        self.groups: dict[object, tuple[dist.ProcessGroup, Iterator[int]]] = {}
        """With the tags for their messages."""
        self.parties = Parties()


# Two models that agreed apart could each wait for ever in a round of its own. So, like the default group itself,
# one set of connections serves the whole job.
_OF_JOB: "weakref.WeakKeyDictionary[Any, Connections]" = weakref.WeakKeyDictionary()


class Groups:
    """One model's use of the job's connections. Another thread needs `private` ones."""

    def __init__(self, device: torch.device, timeout: timedelta | None = None, *, private: bool = False) -> None:
        """Without a `timeout`, that of the default process group applies."""
        world: Any = dist.group.WORLD
        self.device = device
        self.pool = BufferPool()
        self._timeout = timeout or world._get_backend(world._device_types[0]).options._timeout
        self._connections = Connections() if private else _OF_JOB.setdefault(world, Connections())

    def coordinator(self, *, enabled: bool = True) -> Coordinator:
        everyone = self.transport("agree", [list(range(dist.get_world_size()))])
        return Coordinator(everyone, self._connections.parties, enabled=enabled)

    def transport(self, purpose: Purpose, teams: Sequence[Sequence[int]]) -> Transport | None:
        """The transport of this rank's team, or None if it is alone. Collective over the job on first use."""
        if len(teams[0]) == 1:
            return None
        on_cpu = purpose == "agree" or self.device.type == "cpu"
        key = (purpose, on_cpu, tuple(map(tuple, teams)))
        if key not in self._connections.groups:
            # Connecting must not be cut short by a timeout that was chosen to catch stalls.
            timeout = max(self._timeout, timedelta(minutes=2)) if on_cpu else self._timeout
            with patient_network_threads():
                group, _ = dist.new_subgroups_by_enumeration(teams, timeout, "gloo" if on_cpu else None)
            self._connections.groups[key] = group, itertools.count()
        group, tags = self._connections.groups[key]
        return PeerTransport(group, tags, self.pool, self._timeout) if on_cpu else CollectiveTransport(group)

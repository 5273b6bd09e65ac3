"""The factory of transports and coordinators, and the process groups behind them."""

import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist

from shardwise.distributed.connections import STAY_SECONDS, Connections
from shardwise.distributed.coordinator import Coordinator
from shardwise.distributed.pool import BufferPool
from shardwise.distributed.shared_memory import SharedMemoryTransport
from shardwise.distributed.side_channel import Question
from shardwise.distributed.stalls import Stalls
from shardwise.distributed.startup import has_nccl
from shardwise.distributed.streams import Streams, finish
from shardwise.distributed.threads import patient_network_threads
from shardwise.distributed.transports import CollectiveTransport, DoublingTransport, PeerTransport, Transport, own_range
from shardwise.errors import RankLostError
from shardwise.torch_internals import all_process_groups, collectives_so_far, default_timeout

Purpose = Literal["agree", "gather", "reduce", "exchange", "side channel"]


class _Shared:
    """What all the models of a job share, like the default group itself."""

    def __init__(self) -> None:
        self.connections: dict[tuple[int, ...], Connections] = {}
        """By their ranks. Two models that agreed apart could each wait for ever in a round of its own."""
        self.streams: dict[torch.device, Streams] = {}
        """Two models with streams of their own could run collectives at once."""
        self.own_groups: set[dist.ProcessGroup] = set()

    def count_collectives(self) -> int:
        """Those of the script, and of its other libraries."""
        return sum(collectives_so_far(group) for group in all_process_groups() if group not in self.own_groups)


_OF_JOB: "weakref.WeakKeyDictionary[Any, _Shared]" = weakref.WeakKeyDictionary()


class ProcessGroups:
    """One model's means of reaching the other ranks of its mesh.

    Args:
        ranks: All the ranks of the mesh. No other rank of the job takes part in anything here.
        device: Where the tensors that travel lie.
        timeout: For each wait. The default is that of the default process group.
        private: Connect apart from the other models, as another thread must.
    """

    def __init__(
        self, ranks: Sequence[int], device: torch.device, timeout: timedelta | None = None, *, private: bool = False
    ) -> None:
        self.ranks = tuple(sorted(ranks))
        self.device = device
        self.spans_job = len(self.ranks) == dist.get_world_size()
        self._timeout = timeout or default_timeout()
        self._job = _OF_JOB.setdefault(dist.group.WORLD, _Shared())
        shared = _Shared() if private else self._job
        self._connections = shared.connections.setdefault(self.ranks, Connections(shared.count_collectives))
        self.streams = shared.streams.setdefault(device, Streams(device))
        self.pool = BufferPool(self.streams)
        self.stalls = self._connections.stalls
        self.shares_memory = True
        """With the CPU ranks of this host. It applies to the transports that are asked for from then on."""
        self._private = private
        self._transports: dict[object, Transport] = {}

    def coordinator(self, *, enabled: bool = True) -> Coordinator:
        """Collective over the mesh on first use."""
        connections, transport = self._connections, self.transport("agree", [self.ranks])
        if transport and connections.channel is None and not self._private:
            group, tags = self._connect("agree", [self.ranks], on_cpu=True)
            absent, at_exit = (
                Coordinator(
                    DoublingTransport(group, tags, BufferPool(self.streams), timeout, Stalls()), connections.registry
                )
                for timeout in (self._timeout, timedelta(seconds=STAY_SECONDS))
            )
            connections.listen(self._connect("side channel", [self.ranks], on_cpu=True)[0], absent, at_exit)
        return Coordinator(transport, connections.registry, enabled=enabled)

    def on(self, device: torch.device) -> "ProcessGroups":
        """The same for tensors on another device."""
        return self if device == self.device else ProcessGroups(self.ranks, device, self._timeout)

    def ask(
        self,
        model: int,
        action: str,
        questions: Mapping[int, tuple[Mapping[str, Any], torch.Tensor | None, torch.Tensor | None]],
    ) -> list[Any]:
        """Have a model's `answer` run on other ranks of the job. Each has its fields, a tensor to send, one to fill."""
        if not questions:
            return []
        assert self._connections.channel
        asked = [
            Question(self.ranks.index(rank), {"model": model, "action": action, **fields}, sent, received)
            for rank, (fields, sent, received) in questions.items()
        ]
        with self.stalls:
            return self._connections.channel.ask("model", asked, self._timeout)

    def transport(self, purpose: Purpose, groups: Sequence[Sequence[int]]) -> Transport | None:
        """The transport of this rank's group, or None if it is alone. Collective over the mesh on first use."""
        if len(groups[0]) == 1:
            return None
        if (key := (purpose, *map(tuple, groups))) not in self._transports:
            self._transports[key] = self._new_transport(purpose, groups)
        return self._transports[key]

    def _new_transport(self, purpose: Purpose, groups: Sequence[Sequence[int]]) -> Transport:
        on_cpu = purpose == "agree" or self.device.type == "cpu"
        group, tags = self._connect(purpose, groups, on_cpu=on_cpu)
        if not on_cpu:
            return CollectiveTransport(group, self.streams)
        arguments = group, tags, self.pool, self._timeout, self.stalls
        if purpose == "agree":
            return DoublingTransport(*arguments)
        if self.shares_memory:
            return SharedMemoryTransport(
                *arguments, slots=self._connections.slots[group], is_only_group=len(groups) == 1
            )
        return PeerTransport(*arguments)

    def default_transport(self) -> Transport | None:
        """The script's own NCCL communicator, if that joins exactly these ranks."""
        usable = self.streams.on_gpu and self.spans_job and has_nccl() and dist.group.WORLD
        return CollectiveTransport(usable, self.streams) if usable else None

    def broadcast(self, tensor: torch.Tensor, source: int | None = None) -> torch.Tensor:
        """A dense tensor as rank `source` has it, by default the first. In place if it is contiguous on the device."""
        tensor = tensor.to(self.device).contiguous()
        if len(self.ranks) > 1 and tensor.numel():
            on_cpu = self.device.type == "cpu"
            group = self._connect("gather", [self.ranks], on_cpu=on_cpu)[0]
            source = self.ranks[0] if source is None else source
            self.streams.before_collective()
            work = dist.broadcast(tensor.view(-1).view(torch.uint8), source, group, async_op=True)
            try:
                with self.stalls:  # a timeout would make the host wait for a GPU
                    work.wait(self._timeout) if on_cpu else work.wait()
            except RuntimeError as error:
                raise RankLostError(
                    f"a broadcast from rank {source} failed on rank {dist.get_rank()}: {error}"
                ) from None
        return tensor

    def mean(self, tensor: torch.Tensor) -> torch.Tensor:
        """Its mean over all ranks, the same to the bit on each. Collective."""
        if (transport := self.transport("reduce", [self.ranks])) is None:
            return tensor
        padded = torch.nn.functional.pad(tensor.flatten(), (0, -tensor.numel() % transport.size))
        mean = torch.empty_like(padded)
        finish(transport.reduce_scatter(padded, own_range(mean, transport)))
        finish(transport.gather(mean))
        return mean[: tensor.numel()].view(tensor.shape)

    def _connect(
        self, purpose: Purpose, groups: Sequence[Sequence[int]], *, on_cpu: bool
    ) -> tuple[dist.ProcessGroup, Iterator[int]]:
        members = [sorted(ranks) for ranks in groups]
        key = (purpose if on_cpu else None, tuple(map(tuple, members)))
        if key not in self._connections.groups:
            # Connecting must not be cut short by a timeout that was chosen to catch stalls.
            timeout = max(self._timeout, timedelta(minutes=2)) if on_cpu else self._timeout
            backend = "gloo" if on_cpu else None
            with patient_network_threads():
                if self.spans_job:
                    group, _ = dist.new_subgroups_by_enumeration(members, timeout, backend)
                else:
                    own = next(ranks for ranks in members if dist.get_rank() in ranks)
                    group = dist.new_group(own, timeout, backend, use_local_synchronization=True)
            self._job.own_groups.add(group)
            self._connections.groups[key] = group, itertools.count()
            self._connections.on_gloo += [group] * (on_cpu and purpose != "side channel")
        return self._connections.groups[key]

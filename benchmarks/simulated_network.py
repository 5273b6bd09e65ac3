"""Rank 0 of a job of any size, on the meta device. Every other rank says what this one does, and nothing takes time."""

import functools
import threading
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from shardwise.construction.initial_values import InitialValues
from shardwise.engine import initialize
from shardwise.sharding.flat_buffer import FlatBuffer

_META = torch.device("meta")


class Network:
    def __init__(self) -> None:
        self.groups: list[Group] = []
        self.reset()

    def reset(self) -> None:
        self.messages = self.message_bytes = self.collectives = 0

    def counts(self) -> dict[str, float]:
        """Those of a step. gloo connects each pair of a group's ranks, whether or not they ever exchange a message."""
        on_gloo = [group for group in self.groups if group.is_gloo]
        return {
            "messages": self.messages,
            "their kB": self.message_bytes / 1e3,
            "gathers and reductions": self.collectives,
            "gloo connections": sum(group.size() - 1 for group in on_gloo),
            "of them used": sum(len(group.used) for group in on_gloo),
        }


class Done(dist.Work):
    def wait(self, timeout: Any = None) -> bool:
        return True


class Group(dist.ProcessGroup):
    _device_types = (_META,)
    group_name = property(lambda self: self._name)

    def __init__(self, network: Network, _store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self.is_gloo, self.used = False, set[int]()
        self._network, self._receiving = network, list[torch.Tensor]()
        self._backend = SimpleNamespace(options=SimpleNamespace(_timeout=timeout), supports_splitting=False)
        network.groups.append(self)

    def _get_backend(self, _: Any) -> Any:
        return self._backend

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, _: str) -> None:
        pass

    def recv(self, tensors: list[torch.Tensor], peer: int, _: int) -> Done:
        self._receiving += tensors
        self.used.add(peer)
        return Done()

    def send(self, tensors: list[torch.Tensor], peer: int, _: int) -> Done:
        if self._receiving:
            self._receiving.pop().copy_(tensors[0])
        self.used.add(peer)
        self._network.messages += 1
        self._network.message_bytes += tensors[0].nbytes
        return Done()

    def recv_anysource(self, *_: Any) -> None:
        threading.Event().wait()

    def _collective(self, *_: Any, **__: Any) -> Done:
        self._network.collectives += 1
        return Done()

    all_gather_single = reduce_scatter_single = alltoall_base = all_to_all_single = broadcast = _collective


def connect(ranks: int) -> Network:
    network = Network()
    dist.Backend.register_backend("simulated", functools.partial(Group, network), devices=["cpu", "meta"])
    dist.init_process_group("simulated", store=dist.HashStore(), rank=0, world_size=ranks)
    subgroups, tolist = dist.new_subgroups_by_enumeration, torch.Tensor.tolist

    def simulated_subgroups(members: Any, timeout: timedelta, backend: str | None) -> Any:
        own, _ = subgroups(members[:1], timeout)
        own.is_gloo = backend == "gloo"
        return own, None

    dist.new_subgroups_by_enumeration = simulated_subgroups
    initialize.compute_device = lambda _: _META
    InitialValues.__init__ = InitialValues.place_buffers = lambda *_: None
    FlatBuffer.separate_view = FlatBuffer.view  # a meta storage cannot be cut
    InitialValues.of = lambda _, parameter: parameter.tensor.detach()
    torch.Tensor.tolist = lambda tensor: tolist(torch.ones(tensor.shape) if tensor.is_meta else tensor)
    return network

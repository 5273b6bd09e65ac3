"""`offload_states`: lend the device's memory to something else between updates, such as an inference engine.

Tensors move as they do in `Module.to`: each is pointed at a copy, and its old memory goes once nothing views it. So
whatever reads one meanwhile finds its values, on the host.
"""

import enum
import gc
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from shardwise.errors import UsageError
from shardwise.offload.stores import Store
from shardwise.optim.shards import OptimizerShards
from shardwise.platforms.pytorch.methods import WrappedMethod
from shardwise.sharding.flat_buffer import FlatBuffer
from shardwise.sharding.model import ShardedModel
from shardwise.sharding.tensors.operands import flatten
from shardwise.sharding.tensors.sharded import ShardedTensor
from shardwise.torch_internals import base_of

logger = logging.getLogger(__name__)

_HOST = torch.device("cpu")
_NEED_THE_DEVICE = ("barrier", "begin_backward", "adopt_edits", "discard")
"""Methods of the sharded model."""


class OffloadDeviceEnum(str, enum.Enum):
    none = "none"
    cpu = "cpu"
    nvme = "nvme"


class OffloadStateTypeEnum(str, enum.Enum):
    optim_states = "optim_states"
    hp_params = "hp_params"
    lp_params = "lp_params"
    lp_grads = "lp_grads"
    contiguous_grad_buffer = "contiguous_grad_buffer"


Kind = OffloadStateTypeEnum


class StateOffload:
    """What one model has moved to the host. Anything that needs it on the device brings it back first."""

    def __init__(self, model: ShardedModel) -> None:
        self.shards: OptimizerShards | None = None
        """Those of its optimizer, if it has one."""
        self._model = model
        self._on_host: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._guards: list[WrappedMethod] = []

    @classmethod
    def of(cls, model: ShardedModel) -> "StateOffload":
        made: StateOffload = vars(model).setdefault("state_offload", cls(model))
        return made

    def offload(self, include: Iterable[str] | None = None, device: str = "cpu", pin_memory: bool = True) -> None:
        """It needs no other rank. On a CPU, and for what the config has offloaded, there is nothing to move."""
        model, kinds = self._model, _kinds(include)
        if device not in (OffloadDeviceEnum.cpu, OffloadDeviceEnum.none):
            raise UsageError(f'offload_states moves states to "cpu" only, not to {getattr(device, "value", device)!r}')
        model.check_open()
        if model.scheduler.in_forward or model.scheduler.has_pins or model.platform.in_backward():
            raise UsageError("offload_states cannot run inside forward, backward or GatheredParameters")
        if device == OffloadDeviceEnum.none:
            return
        with model.coordinator.lock:
            model.platform.recover()
            model.scheduler.release_idle()
            if model.groups.device != _HOST:
                self._move_to_host(kinds, pin_memory)
        self.empty_cache()

    def reload(self) -> None:
        model = self._model
        with model.coordinator.lock:
            while self._guards:
                self._guards.pop().remove()
            if not self._on_host:
                return
            wanted = {storage.data_ptr() for storage in self._on_host}
            try:
                for tensors, buffer in self._by_memory(self._tensors(set(Kind)), _HOST):
                    if tensors[0].untyped_storage().data_ptr() in wanted:
                        _point(tensors, _copy(tensors[0], Store(model.groups.device)), buffer)
            except BaseException:  # as when the device is still full. The next call takes up the rest
                self._guard()
                raise
            self._on_host.clear()

    def empty_cache(self) -> None:
        """Free the gathered weights that nothing is using, and the buffers that are kept for reuse."""
        with self._model.coordinator.lock:
            self._model.scheduler.release_idle()
            self._model.groups.pool.clear()
        if self._model.groups.device != _HOST:
            torch.cuda.empty_cache()

    def devices(self, kind: str) -> set[torch.device]:
        """Where the tensors of one kind are now."""
        return {t.device for t in self._tensors(_kinds([kind]), with_shared_masters=True) if t.numel()}

    def _move_to_host(self, kinds: set[Kind], pin_memory: bool) -> None:
        device = self._model.groups.device
        self._model.publication.finish()
        viewed = 0
        try:
            for tensors, buffer in self._by_memory(self._tensors(kinds), device):
                before = weakref.ref(tensors[0].untyped_storage())
                copy = _copy(tensors[0], Store(_HOST, pin_memory))
                _point(tensors, copy, buffer)
                if before() is not None and not viewed:
                    gc.collect()  # it is slow, but what still views the memory may be garbage
                if (memory := before()) is None:
                    self._on_host.add(copy.untyped_storage())
                else:  # moving would free nothing, and would cut that view off from later updates
                    _point(tensors, torch.empty(0, dtype=torch.uint8, device=device).set_(memory), buffer)
                    viewed += memory.nbytes()
        finally:
            self._guard()
        if viewed:
            logger.warning(
                "offload_states leaves %d bytes on the device, because other tensors view them, such as those of a "
                "state_dict() or of a graph that awaits its backward",
                viewed,
            )

    def _guard(self) -> None:
        """Wrapped only while something is away, so that other steps pay nothing."""
        model = self._model
        while self._guards:
            self._guards.pop().remove()
        calls = [(model.gradients, "send"), *((model, name) for name in _NEED_THE_DEVICE)]
        self._guards = [WrappedMethod(owner, name, self._after_reload) for owner, name in calls]
        # A shard is gathered from wherever it is, but resident weights are what the model computes with.
        if any(buffer.full is not None and buffer.full.device != model.groups.device for buffer in model.buffers):
            owners = [module for module in model.platform.module.modules() if any(True for _ in module.parameters())]
            self._guards += [WrappedMethod(module, "forward", self._after_reload) for module in owners]
            if hasattr(model.platform.module, "generate"):  # which looks at the weights' device before any forward
                self._guards.append(WrappedMethod(model.platform.module, "generate", self._after_reload))

    def _after_reload(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.reload()
        return method(*args, **kwargs)

    def _tensors(self, kinds: set[Kind], *, with_shared_masters: bool = False) -> Iterator[torch.Tensor]:
        for buffer in self._model.buffers:
            weights = buffer.weights
            if Kind.lp_params in kinds:
                yield weights.shard
            # Masters that are the weights themselves go only with those.
            if Kind.hp_params in kinds and (weights.low_precision is not None or with_shared_masters):
                yield weights.master
            if Kind.lp_grads in kinds:
                yield from _held_by(buffer.gradients)
        for optimizer in self.shards.optimizers if self.shards and Kind.optim_states in kinds else ():
            for value in flatten(dict(optimizer.state), torch.Tensor):
                if (local := value.shard.local if isinstance(value, ShardedTensor) else value).dim():
                    yield local

    def _by_memory(
        self, chosen: Iterable[torch.Tensor], device: torch.device
    ) -> list[tuple[list[torch.Tensor], FlatBuffer | None]]:
        """For each block of memory behind `chosen`: all our tensors on it, and the buffer whose parameters view it."""
        groups: dict[int, dict[int, torch.Tensor]] = {}
        chosen = [tensor for tensor in chosen if tensor.device == device and _address(tensor)]
        for tensor in chosen:
            groups[_address(tensor)] = {}
        owners = [*(o for b in self._model.buffers for o in (b, b.weights)), *(self.shards.rows if self.shards else ())]
        for tensor in (*chosen, *(tensor for owner in owners for tensor in _held_by(owner))):
            for each in (tensor, base_of(tensor)):
                if each is not None and each.device == device and _address(each) in groups:
                    groups[_address(each)][id(each)] = each
        resident = {_address(buffer.full): buffer for buffer in self._model.buffers if buffer.full is not None}
        return [(list(tensors.values()), resident.get(address)) for address, tensors in groups.items()]


def _kinds(include: Iterable[str] | None) -> set[Kind]:
    try:
        return set(map(Kind, Kind if include is None else include))
    except ValueError as error:
        raise UsageError(f"{error}; the states are {', '.join(kind.value for kind in Kind)}") from None


def _held_by(owner: object) -> list[torch.Tensor]:
    return [value for value in vars(owner).values() if isinstance(value, torch.Tensor)]


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _copy(tensor: torch.Tensor, store: Store) -> torch.Tensor:
    """All the bytes behind it. The host waits, since the source is freed next."""
    with torch.inference_mode(False):
        memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
        return store.zeros_for_copies(len(memory), torch.uint8).copy_(memory)


def _point(tensors: list[torch.Tensor], memory: torch.Tensor, resident: FlatBuffer | None) -> None:
    with torch.inference_mode(False):
        for tensor in tensors:
            place = (tensor.storage_offset(), tensor.shape, tensor.stride())
            tensor.data = memory.new_empty(0, dtype=tensor.dtype).set_(memory.untyped_storage(), *place)
        for parameter in resident.parameters if resident else ():
            was_written, assigned = parameter.was_written(), parameter.displaced()
            parameter.bind(parameter.buffer.separate_view(parameter.index))
            if assigned is not None:  # the script has swapped another tensor in, and may swap it out again
                parameter.tensor.data = assigned.to(memory.device)
            if was_written:  # the ranks have yet to compare that edit
                torch.autograd.graph.increment_version(parameter.tensor)

"""Where the elements behind a sharded tensor live: in a tensor of their own, or in a parameter's flat buffers."""

import functools
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from shardwise.errors import UsageError
from shardwise.offload.disk import evict
from shardwise.sharding.cut import Cut
from shardwise.sharding.tensors.checksums import Checksum, checksum_of_operands
from shardwise.torch_internals import version_of

if TYPE_CHECKING:
    from shardwise.sharding.parameter import ShardedParameter

_DERIVED = "a tensor made from "


class Shard:
    """This rank's elements of a tensor, such as optimizer state or the result of an operation."""

    def __init__(self, name: str, cut: Cut, local: torch.Tensor) -> None:
        self.name = name
        self.cut = cut
        self.dtype, self.device = local.dtype, local.device
        self.local = local
        self.history: Checksum = 0
        """Of the plain operands that went into it. Shards that differ in this are not parts of one tensor."""
        self._writes = 0

    @functools.cached_property
    def copies(self) -> "weakref.WeakValueDictionary[torch.device, Any]":
        """The whole copies of it that the script holds."""
        return weakref.WeakValueDictionary()

    @property
    def is_lazy(self) -> bool:
        """A whole copy can be put off until it is used, since one rank can then gather it alone."""
        return False

    def note_operands(self, operands: Any) -> None:
        """Have the ranks compare these, which are being written into it."""
        model = self.cut.model
        if model.coordinator.size > 1 and not model.in_optimizer_step:
            own = checksum_of_operands(operands)
            model.edits.note_operands(self.name, own, self.cut.kin)
            if type(self) is Shard:
                self.history = self.history + own

    def derive(self, local: torch.Tensor, operands: Any) -> "Shard":
        """The shard of an elementwise result."""
        made = Shard(self.name if self.name.startswith(_DERIVED) else _DERIVED + self.name, self.cut, local)
        if not self.cut.model.in_optimizer_step:
            made.history = checksum_of_operands(operands)
        return made

    def read(self) -> torch.Tensor:
        """The elements, flat."""
        return self.local.view(-1)

    def open(self) -> torch.Tensor:
        """The elements, to be changed in place and then given to `commit`."""
        return self.read()

    def commit(self, local: torch.Tensor) -> None:
        self._writes += 1

    def stamp(self) -> object:
        """Changes whenever the elements do."""
        return self._writes, self.cut.model.update_count

    def barrier(self, action: str, history: Sequence["Shard"] = ()) -> None:
        """Before ranks combine their elements."""
        if not self.cut.is_whole:
            self.cut.model.barrier(f"{action} of {self.name}{_made_with(history or [self])} (compute it on all ranks)")

    def gather(self) -> torch.Tensor:
        """The whole tensor, which may share this one's memory. All ranks call it."""
        local = self.read()
        if self.cut.is_whole:
            return local.view(self.cut.shape)
        self.barrier("a read")
        return self.cut.gather(local).to(self.device)

    def write(self, whole: torch.Tensor) -> None:
        local = self.open()
        self.commit(local.copy_(self.cut.part_of(whole)))


def _made_with(shards: Sequence[Shard]) -> str:
    total = sum(int(shard.history) for shard in shards if not shard.cut.kin) % (1 << 32)
    return f", with operands {total:x} that must not depend on the rank" if total else ""


class _ParameterShard(Shard):
    """It follows its parameter until it is released, and then keeps the last values."""

    def __init__(self, name: str, cut: Cut, like: torch.Tensor, parameter: "ShardedParameter") -> None:
        super().__init__(name, cut, like)
        self.parameter: ShardedParameter | None = parameter

    def release(self) -> None:
        self.local, self.parameter = self.read().clone(), None

    def stamp(self) -> object:
        return self._writes if self.parameter is None else super().stamp()


class WeightShard(_ParameterShard):
    """A parameter's weights, in the dtype that the script sees. A rank may read them whole without the others."""

    def __init__(self, parameter: "ShardedParameter") -> None:
        super().__init__(parameter.name, parameter.weight_cut(), parameter.placeholder(computing=False), parameter)

    @property
    def is_lazy(self) -> bool:
        return self.parameter is not None and self.cut.split is None

    def read(self, *, serving: bool = False) -> torch.Tensor:
        if self.parameter is None:
            return super().read()
        if not (serving and self.parameter.model.scheduler.is_pinned(self.parameter.unit.number)):
            self.parameter.unit.adopt_edits()
        return self.parameter.buffer.weights.own(self.parameter.index).to(self.device, self.dtype)

    def open(self) -> torch.Tensor:
        if self.parameter:
            self.parameter.model.edits.begin_on_weights()
            self.parameter.model.scheduler.release_idle()
        return self.read()

    def commit(self, local: torch.Tensor) -> None:
        super().commit(local)
        if self.parameter:
            self.parameter.buffer.weights.adopt(self.parameter.index, local)
            self.parameter.edit_count += 1

    def stamp(self) -> object:
        if self.parameter is None:
            return super().stamp()
        self.parameter.unit.adopt_edits()
        return self.parameter.edit_count, version_of(self.parameter.tensor)

    def gather(self) -> torch.Tensor:
        if self.parameter is None:
            return super().gather()
        return self.cut.whole_from(self.parameter.model.read(self.parameter)).to(self.device)

    def write(self, whole: torch.Tensor) -> None:
        if self.parameter:
            self.parameter.model.write_whole(self.parameter, whole)
        else:
            super().write(whole)

    def release(self) -> None:
        copies = [copy for copy in self.copies.values() if copy.is_fresh()]
        super().release()
        for copy in copies:
            copy.mark_fresh()


class GradientShard(_ParameterShard):
    """A parameter's mean gradient, unscaled, in the dtype of its masters."""

    def __init__(self, parameter: "ShardedParameter") -> None:
        like = torch.empty(0, dtype=parameter.spec.storage.dtypes.master, device=parameter.buffer.weights.master.device)
        super().__init__(f"{parameter.name}.grad", parameter.state_cut(), like, parameter)
        self._problem = None
        if not parameter.trainable:
            self._problem = (
                f"{self.name} was not kept, because the engine's optimizer does not hold that parameter; "
                "give it to that optimizer, with add_param_group if need be, or freeze it"
            )

    def read(self) -> torch.Tensor:
        if self._problem:
            raise UsageError(self._problem)
        if self.parameter is None:
            return super().read()
        if self.parameter.model.gradients.lack_their_graph and torch.is_grad_enabled():
            raise UsageError(
                f"{self.name} is averaged over the ranks, and keeps no graph from backward(create_graph=True); "
                "use torch.autograd.grad to differentiate a gradient, or read this one under no_grad"
            )
        factor, stored = self.parameter.model.gradients.settle(), self._stored()
        stored = stored if stored.dtype is self.dtype else stored.to(self.dtype)
        return stored if factor == 1 else stored * factor

    def open(self) -> torch.Tensor:
        local = self.read()
        if self.parameter:
            self.parameter.model.edits.begin()
        return local

    def commit(self, local: torch.Tensor) -> None:
        super().commit(local)
        if self.parameter:
            self.parameter.model.gradients.store(stored := self._stored(), local)
            evict(stored)

    def release(self) -> None:
        if self.parameter and not self._problem and not self.parameter.model.gradients.is_settled:
            self._problem = f"{self.name} was dropped before the ranks had averaged it; clone it first"
        if self._problem:
            self.parameter = None
        else:
            with torch.no_grad():
                super().release()

    def _stored(self) -> torch.Tensor:
        assert self.parameter
        self.parameter.buffer.gradients.wait_for_host_buffer()
        return self.parameter.buffer.flat_gradient(self.parameter.index)

"""One parameter of a sharded model: where it is kept, and what the script's tensor currently is."""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

from shardwise import torch_internals as internals
from shardwise.distributed.mesh import Axis
from shardwise.errors import UsageError
from shardwise.offload.disk import evict
from shardwise.precision.rounding import adopt_edits
from shardwise.sharding.cut import BoxedCut, Cut
from shardwise.sharding.layout import lay_out
from shardwise.sharding.spec import ParameterSpec
from shardwise.sharding.tensors.checksums import checksum
from shardwise.sharding.tensors.parameters import HANDLE, arriving_class, plain_class, sharded_class, unsharded_class
from shardwise.sharding.tensors.shards import GradientShard, WeightShard

if TYPE_CHECKING:
    from shardwise.sharding.flat_buffer import FlatBuffer
    from shardwise.sharding.model import ShardedModel
    from shardwise.sharding.unit import Unit

_WATCHED_ALIASES = 16


@dataclass
class HeldWhole:
    """While a parameter that is cut into boxes is a plain, whole tensor."""

    contents: torch.Tensor
    """The checksum of what the shards hold."""
    depth: int = 0


class ShardedParameter:
    """The same under both front ends and at every stage. A tied weight is one. `tensor` keeps its identity."""

    unit: "Unit"
    buffer: "FlatBuffer"
    index: int
    """Its place in the buffer."""
    number: int
    """Its place in the model, which is the same on all ranks."""
    is_table = False
    """Only embeddings hold it, so backward needs none of its weights."""

    def __init__(self, name: str, tensor: nn.Parameter, spec: ParameterSpec, *, trainable: bool) -> None:
        self.name = name
        self.tensor = tensor
        self.spec = spec
        self.shape = spec.shape
        self.trainable = trainable
        """Its gradients are kept. A frozen parameter becomes so with its first."""
        self.hooks: OrderedDict[int, Callable[..., Any]] = OrderedDict()
        self.post_hooks: OrderedDict[int, Callable[..., Any]] = OrderedDict()
        """The script's `register_hook` and `register_post_accumulate_grad_hook`, which we run on the mean gradient."""
        self.edit_count = 0
        self.expects_edits = False
        """Its gathered weights are lent to code whose writes leave no trace."""
        self.came_in = tensor.dtype
        self.held_whole: HeldWhole | None = None
        self._placeholders: dict[tuple[torch.dtype, torch.device], torch.Tensor] = {}
        self._bound_to: torch.Tensor | None = None
        self._arriving: torch.Tensor | None = None
        self._known_version = 0
        self._aliases: list[tuple[torch.Tensor, int, weakref.ref[torch.Tensor]]] = []
        self._alias_was_written = False
        self._weights: Callable[[], WeightShard | None] = _nothing
        self._gradient: Callable[[], GradientShard | None] = _nothing
        self._cuts: dict[object, Cut] = {}
        self._own_hooks: list[RemovableHandle] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a pickled parameter must not drag the engine along

    @property
    def model(self) -> "ShardedModel":
        return self.unit.model

    @property
    def is_bound(self) -> bool:
        return self._bound_to is not None

    @property
    def is_spread(self) -> bool:
        """No rank keeps all of the script's tensor."""
        return self.unit.reshards or self.spec.boxes is not None

    def place(self, unit: "Unit", buffer: "FlatBuffer", index: int) -> None:
        """Take the tensor over, now that the buffer has its values."""
        self.unit, self.buffer, self.index = unit, buffer, index
        if previous := sharded_parameter(self.tensor):
            previous.let_go()
            self.hooks, self.post_hooks = previous.hooks, previous.post_hooks
        self._plain_class = plain_class(type(self.tensor))
        setattr(self.tensor, HANDLE, self)
        self.unbind() if self.is_spread else self.bind(buffer.separate_view(index))
        self._take_over_gradients()

    def let_go(self) -> None:
        """Stop taking gradients, for the sake of the tensor's next owner."""
        while self._own_hooks:
            self._own_hooks.pop().remove()

    # The script's tensor

    def bind(self, view: torch.Tensor) -> None:
        """Make the model compute with this memory."""
        # A split one stays as it is. It becomes a DTensor for each operation, or its module asks for its box.
        if self.spec.split is None and self.spec.boxes is None:
            self._point_at(view, unsharded_class)
            self._bound_to = view

    def unbind(self) -> None:
        """Let go of the memory."""
        if self.held_whole is None:
            self._bound_to = None
            self._point_at(self._blank, sharded_class)

    def hold_whole(self) -> None:
        """Make one that is cut into boxes a plain, whole tensor, until as many calls of `stop_holding_whole`."""
        if self.held_whole is None:
            whole = self.weight_shard().gather()
            self.held_whole = HeldWhole(checksum(whole))
            self._point_at(whole, unsharded_class)
        self.held_whole.depth += 1

    def edited_whole(self) -> torch.Tensor | None:
        """While it is held whole: its values, if they are no longer those of the shards."""
        if self.held_whole is None:
            return None
        require_same_kind(self.name, self.placeholder(computing=False), self.tensor)
        whole = self.tensor.detach().contiguous()
        return None if torch.equal(checksum(whole), self.held_whole.contents) else whole

    def stop_holding_whole(self, written: torch.Tensor | None) -> None:
        """All ranks pass the same values for the shards, or None."""
        assert self.held_whole
        self.held_whole.depth -= 1
        if not self.held_whole.depth:
            whole, self.held_whole = self.tensor.detach(), None
            self.unbind()
            self.forget_writes()
            self.unit.escaped_views.note_whole(self, whole)
        if written is not None:
            self.model.write_whole(self, written)
            self._show_whole(written)

    def _show_whole(self, whole: torch.Tensor) -> None:
        if self.held_whole:
            self.held_whole.contents = checksum(self.tensor.data.copy_(whole))

    def await_arrival(self) -> None:
        """Its memory is being written on another stream. The first use waits for that."""
        self._alias_was_written = self.was_written()
        self._arriving, self._bound_to = self._bound_to, None
        self._point_at(self._blank, arriving_class)

    def has_arrived(self) -> None:
        view, self._arriving = self._arriving, None
        if view is not None:
            self.bind(view)

    def has_aliases(self) -> bool:
        """Whether the script holds another tensor over a resident parameter's memory."""
        return self._bound_to is None or internals.has_views(self._bound_to, besides=1)

    @functools.cached_property
    def _blank(self) -> torch.Tensor:
        return self.placeholder(computing=True)

    def show(self, *, as_visible: bool) -> None:
        """Set the dtype and device that a sharded parameter has below Python.

        They are normally those of the computation, since any change cuts the tensor off from autograd's graph.
        """
        if not self.is_bound and self.placeholder(computing=True) is not self.placeholder(computing=False):
            self._point_at(self.placeholder(computing=not as_visible), sharded_class)

    def placeholder(self, *, computing: bool) -> torch.Tensor:
        """The true shape over a single NaN, so that code which slips past the guard fails aloud."""
        storage = self.spec.storage
        dtype = storage.dtypes.compute if computing else storage.dtypes.visible
        device = storage.weight_store.device if not computing and self.shows_masters else self.unit.device
        if (dtype, device) not in self._placeholders:
            with torch.inference_mode(False):
                fill = torch.full((), float("nan") if dtype.is_floating_point else 0, dtype=dtype, device=device)
                self._placeholders[dtype, device] = fill.expand(self.shape)
        return self._placeholders[dtype, device]

    @property
    def shows_masters(self) -> bool:
        return self.model.masters_are_visible

    def displaced(self) -> torch.Tensor | None:
        """The memory that the script has pointed a bound parameter at instead, if any."""
        if self._bound_to is None or self.tensor.data_ptr() == self._bound_to.data_ptr():
            return None
        require_same_kind(self.name, self._bound_to, self.tensor)
        return self.tensor.detach()

    def reclaim(self) -> None:
        """Copy that into the bound view, and bind it again. What the script took from `data` keeps the old values."""
        if (value := self.displaced()) is not None and self._bound_to is not None:
            self.model.refuse_tie(self, value)
            for alias in (alias for _, _, held in self._aliases if (alias := held()) is not None):
                if alias.data_ptr() == self._bound_to.data_ptr():
                    alias.data = alias.clone()
            self._point_at(self._bound_to.copy_(value), unsharded_class)
            self._alias_was_written = True

    def watch(self, alias: torch.Tensor) -> torch.Tensor:
        """Notice writes through a tensor that shares the weights' memory but not their version counter."""
        if len(self._aliases) >= _WATCHED_ALIASES:
            self._alias_was_written, self._aliases = self.was_written(), self._aliases[_WATCHED_ALIASES // 2 :]
        if not alias.is_inference():
            probe = alias.detach()
            probe.data = alias.new_empty(0)  # it keeps the counter, and none of the memory
            self._aliases.append((probe, internals.version_of(probe), weakref.ref(alias)))
        return alias

    def was_written(self) -> bool:
        """In place, to the full weights, since `forget_writes`. One that is held whole has `edited_whole` instead."""
        if self.is_bound and internals.version_of(self.tensor) != self._known_version:
            return True
        return self._an_alias_was_written() and self.spec.boxes is None

    def _an_alias_was_written(self) -> bool:
        if self._alias_was_written or not self._aliases:
            return self._alias_was_written
        return any(internals.version_of(probe) != at for probe, at, _ in self._aliases)

    def was_written_through_a_view(self) -> bool:
        """The same while it is sharded, when the slices and `detach()` of its last gather still share its counter."""
        return self._an_alias_was_written() or internals.version_of(self.tensor) != self._known_version

    def forget_writes(self) -> None:
        self._known_version, self._alias_was_written = internals.version_of(self.tensor), False
        self._aliases = [(probe, internals.version_of(probe), held) for probe, _, held in self._aliases]

    def count_write(self) -> None:
        """As any in-place operation would, for one that has been made on a stand-in."""
        torch.autograd.graph.increment_version(self.tensor)
        self._known_version += not self.is_bound

    def _count_update(self) -> None:
        self._known_version += 1
        self.edit_count += 1

    def may_be_edited(self) -> bool:
        return self.expects_edits or self.was_written() or self.displaced() is not None

    def adopt_edits(self, *, final: bool) -> None:
        """Carry what was written to the gathered weights into this rank's shard."""
        written, assigned = self.was_written(), self.displaced()
        value = self.view() if assigned is None else assigned
        if written and not self.model.scheduler.is_pinned(self.unit.number):
            self.model.edits.note_write(self, value)
        self.buffer.weights.adopt(self.index, self.buffer.weights.part_of(self.index, value))
        if final and assigned is not None:
            self.view().copy_(assigned)
        self.edit_count += written or assigned is not None or self.model.scheduler.has_pins or not self.is_bound
        self.forget_writes()
        self.expects_edits &= not final

    # Its values

    def view(self) -> torch.Tensor:
        """The full weights, while its unit has them."""
        return self.buffer.view(self.index)

    def master(self) -> torch.Tensor:
        """This rank's part of the masters."""
        return self.buffer.owned(self.index, self.buffer.weights.master)

    def low_precision(self) -> torch.Tensor | None:
        """The weights that mirror `master`, if there are any."""
        mirror = self.buffer.weights.low_precision
        return None if mirror is None else self.buffer.owned(self.index, mirror)

    def gradient(self) -> torch.Tensor | None:
        """This rank's part of the reduced gradient, as it is stored."""
        reduced = self.buffer.gradients.reduced
        return None if reduced is None else self.buffer.owned(self.index, reduced)

    @property
    def has_gradient(self) -> bool:
        return self.index in self.buffer.gradients.used

    def weight_cut(self) -> Cut:
        return self._cut(Axis.SHARD)

    def state_cut(self) -> Cut:
        """That of its masters, gradient and optimizer state."""
        return self._cut(None)

    def full_master(self) -> torch.Tensor:
        """Gather its masters into a new tensor. Collective: all ranks must be here, and have adopted edits."""
        whole, displaced = self.state_cut().gather(self.master()), self.displaced()
        if (edited := self.edited_whole()) is not None:
            adopt_edits(whole, edited)
        return whole if displaced is None else whole.copy_(displaced)

    def write(self, whole: torch.Tensor) -> None:
        """Set its weights, and its masters without rounding. Every rank passes the same value."""
        box = self.spec.box_of(whole)
        with self.model.edits.changing():
            if self.is_spread:
                self.model.edits.begin_on_weights()
            self.model.scheduler.release_idle()
            self.model.publication.finish(self.unit)
            self.reclaim()
            self.buffer.weights.write(self.index, box)
            self.refresh_gathered(box)
            self._show_whole(whole)

    def refresh_gathered(self, box: torch.Tensor) -> None:
        """After a write to the shard, which a unit that is in use would not see."""
        self.edit_count += 1
        if self.unit.reshards and self.unit.present:
            self.unit.finish_gather()
            self.view().copy_(box)

    def copy_master_to_weights(self) -> None:
        if (mirror := self.low_precision()) is not None:
            evict(mirror.copy_(self.master()))
        evict(self.master())
        note_update([self])

    # What the script may hold of it

    def weight_shard(self) -> WeightShard:
        if (shard := self._weights()) is None:
            self._weights = weakref.ref(shard := WeightShard(self))
        return shard

    def gradient_shard(self) -> GradientShard:
        if (shard := self._gradient()) is None:
            self._gradient = weakref.ref(shard := GradientShard(self))
            self.model.gradients.shown.add(self)
        return shard

    def fetch_copies(self) -> None:
        """Fill the views of it that the script holds, before `release_weights` makes that collective."""
        shard = self._weights()
        for copy in list(shard.copies.values()) if shard else ():
            copy.refresh()

    def release_weights(self) -> None:
        """Its weights are about to be replaced. Tensors that the script took from them keep the old values."""
        if shard := self._weights():
            shard.release()
            self._weights = _nothing

    def release_gradient(self) -> None:
        """Likewise for its gradient."""
        if shard := self._gradient():
            shard.release()
            self._gradient = _nothing

    def receive_gradient(self, gradient: torch.Tensor, *, of_all_boxes: bool = False) -> None:
        """From autograd: this rank's own, which we may keep."""
        model = self.model
        with model.coordinator.lock, internals.without_dispatch_modes():
            model.platform.backward_is_running()
            model.gradients.receive(self, gradient, of_all_boxes=of_all_boxes)

    def _cut(self, axis: Axis | None) -> Cut:
        buffer = self.buffer
        if (key := (axis, buffer.trainable, self.model)) not in self._cuts and (boxes := self.spec.boxes):
            groups = buffer.placement.box_groups(axis)
            holders = next(ranks for ranks in groups if dist.get_rank() in ranks)
            members = [member.spec.division.boxes for member in buffer.parameters]
            layouts = [
                lay_out([each.shape_of(box) for each in members if each], buffer.placement, dist.get_rank())
                for box in range(len(boxes.ranges))
            ]
            shards = len(holders) // len(layouts)
            places = tuple((len(layout.whole) // shards, layout.slots[self.index].start) for layout in layouts)
            transport = self.model.groups.transport("gather", groups)
            self._cuts[key] = BoxedCut(self.shape, None, holders, 0, 0, self.model, transport, boxes, places)
        elif key not in self._cuts:
            groups = buffer.placement.groups(axis) if axis else buffer.placement.state_groups()
            holders = next(ranks for ranks in groups if dist.get_rank() in ranks)
            size, start = len(buffer.layout.whole) // len(holders), buffer.layout.slots[self.index].start
            if len(holders) == 1:
                size, start = self.spec.local_numel, 0
            transport = self.model.groups.transport("gather", groups)
            spec = self.spec
            self._cuts[key] = Cut(
                spec.local_shape, spec.split, holders, size, start, self.model, transport, kin=spec.kin
            )
        return self._cuts[key]

    def _point_at(self, memory: torch.Tensor, class_for: Callable[[type], type]) -> None:
        tensor = self.tensor
        tensor.__class__ = self._plain_class
        tensor.data = memory
        self._known_version = internals.version_of(tensor)
        tensor.__class__ = class_for(self._plain_class)

    def _take_over_gradients(self) -> None:
        tensor = self.tensor
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return
        hooks, post_hooks = internals.take_gradient_hooks(tensor)
        self.hooks, self.post_hooks = hooks or self.hooks, post_hooks or self.post_hooks
        # Weak, because the garbage collector cannot see a cycle that passes through autograd's hooks.
        take = weakref.WeakMethod(self._take_gradient)
        # Frozen ones too, since they may be unfrozen.
        required, tensor.requires_grad = tensor.requires_grad, True
        register: Any = self._plain_class.register_post_accumulate_grad_hook
        self._own_hooks.append(register(tensor, lambda _: (method := take()) and method()))
        if self.hooks:
            self.hook_returned_gradients()
        tensor.requires_grad = required

    def hook_returned_gradients(self) -> None:
        """The script's hooks also apply to what `torch.autograd.grad` returns, which never reaches us."""
        if len(self._own_hooks) == 1:
            run = weakref.WeakMethod(self._run_hooks_if_returned)
            register: Any = self._plain_class.register_hook
            hook = register(self.tensor, lambda grad: (method := run()) and method(grad))
            self._own_hooks.append(hook)

    def run_hooks(self, gradient: torch.Tensor) -> torch.Tensor:
        for hook in list(self.hooks.values()):
            gradient = gradient if (changed := hook(gradient)) is None else changed
        return gradient

    def _run_hooks_if_returned(self, gradient: torch.Tensor) -> torch.Tensor | None:
        return self.run_hooks(gradient) if internals.gradient_is_returned(self.tensor) else None

    def _take_gradient(self) -> None:
        with internals.without_subclass_functions():
            gradient = _AUTOGRAD_GRAD.__get__(self.tensor)
            _AUTOGRAD_GRAD.__set__(self.tensor, None)
        if gradient is None:
            return
        if gradient.shape != self.shape:
            self.displaced()  # which names the resize
        if has_graph := gradient.requires_grad:
            gradient = gradient.detach()
        if gradient.layout is not torch.strided and (
            self.buffer.gradients.rows is None or self.hooks or self.post_hooks
        ):
            gradient = gradient.to_dense()
        self.receive_gradient(gradient, of_all_boxes=self.spec.boxes is not None)
        if has_graph:
            self.model.gradients.lack_their_graph = True


_AUTOGRAD_GRAD: Any = torch.Tensor.grad


def note_update(parameters: Sequence[ShardedParameter]) -> None:
    """As after any in-place update, a graph from before it must refuse to run backward."""
    torch.autograd.graph.increment_version([parameter.tensor for parameter in parameters])
    for parameter in parameters:
        parameter._count_update()
    for streams in {parameter.unit.model.groups.streams for parameter in parameters}:
        streams.note_weights_changed()


def _nothing() -> None:
    return None


def sharded_parameter(tensor: object) -> ShardedParameter | None:
    """The handle of a parameter that Shardwise manages."""
    parameter: ShardedParameter | None = getattr(tensor, HANDLE, None)
    return parameter


def require_same_kind(name: str, kept: torch.Tensor, new: torch.Tensor) -> None:
    if (new.shape, new.dtype, new.device) != (kept.shape, kept.dtype, kept.device):
        raise UsageError(
            f"{name} is sharded as {list(kept.shape)}, {kept.dtype}, on {kept.device}, and cannot become "
            f"{list(new.shape)}, {new.dtype}, on {new.device}; resize, cast or move the model before it is sharded"
        )

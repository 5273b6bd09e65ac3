"""A whole copy of a sharded tensor that behaves as a view of it, such as `param.data` or an entry of a state dict.

It has real memory, so that any one rank can save it or hand it to other code. Writes to it reach the shards, and it
is gathered again when it is used after the shards have changed.
"""

import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardwise import torch_internals as internals
from shardwise.sharding.tensors.operands import flatten, function_name, reads_no_values, replace
from shardwise.sharding.tensors.shards import Shard

TIED_TO = "_shardwise_tied_to"
"""The `Tie` of a parameter that was made from the memory of a sharded one."""


class Tie:
    """Names the parameter whose memory another would share in a plain process."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = weakref.ref(tensor)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class WholeCopy:
    """The memory that all the script's views of one shard share on one device."""

    def __init__(self, shard: Shard, memory: torch.Tensor) -> None:
        self.shard = shard
        self.memory = memory
        self.mark_fresh()

    @classmethod
    def of(cls, shard: Shard, device: torch.device | None = None) -> "WholeCopy":
        """Put off the gather until its values are used, but only for code that uses them through torch's functions.

        Nothing would tell us of `other.data = view` or `torch.tensor(view)`, which would then find no memory.
        """
        if not (shard.is_lazy and (shard.cut.model.puts_off_gathers or _is_saving())):
            return cls.gather(shard, device)
        if (copy := shard.copies.get(device := device or shard.device)) is None:
            with torch.inference_mode(False):
                memory = torch.empty(shard.cut.shape, dtype=shard.dtype, device=device)
            memory.untyped_storage().resize_(0)  # code that slips past the guard must not find stray values
            copy = shard.copies[device] = cls(shard, memory)
            copy._stamp = None
        assert isinstance(copy, WholeCopy)
        return copy

    @classmethod
    def gather(cls, shard: Shard, device: torch.device | None = None) -> "WholeCopy":
        """It always communicates: whether a copy is still alive may differ by rank."""
        device = device or shard.device
        with torch.inference_mode(False):
            whole = shard.gather()
        if (copy := shard.copies.get(device)) is None:
            copy = shard.copies[device] = cls(shard, whole.to(device))
        elif not copy.is_fresh():
            if copy._stamp is None:
                copy.memory.untyped_storage().resize_(copy.memory.nbytes)
            copy.memory.data.copy_(whole)
            copy.mark_fresh()
        assert isinstance(copy, WholeCopy)
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # what copies a tensor's attributes gets a snapshot

    def is_fresh(self) -> bool:
        return self._stamp == self.shard.stamp()

    def mark_fresh(self) -> None:
        self._stamp: object = self.shard.stamp()

    def refresh(self) -> None:
        if not self.is_fresh():
            WholeCopy.gather(self.shard, self.memory.device)

    def write_back(self) -> None:
        with torch.no_grad():
            self.shard.write(self.memory)
        self.mark_fresh()

    def view(self, tensor: torch.Tensor | None = None) -> "GatheredTensor":
        """Wrap a tensor that shares this memory, by default all of it."""
        view = (self.memory.detach() if tensor is None else tensor).as_subclass(GatheredTensor)
        view.copy_of = self
        return view


def _is_saving() -> bool:
    """PEFT takes the whole model's state dict there, to pick an adapter out of it."""
    return any(frame.f_code.co_name == "save_pretrained" for frame, _ in traceback.walk_stack(None))


class GatheredTensor(torch.Tensor):
    copy_of: WholeCopy | None = None
    """None for a number computed from sharded tensors, which is of this class only for the sake of `full_tensor`."""

    def full_tensor(self) -> torch.Tensor:
        """Its values in a plain tensor."""
        return self.clone().as_subclass(torch.Tensor)

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Clipping moves each parameter's norm to where it is already, which need not cost a call of the guard."""
        if self.copy_of is None and len(args) == 1 and not kwargs and type(args[0]) is torch.device:
            with internals.without_subclass_functions():
                if self.device == args[0]:
                    return self
        return super().to(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.full_tensor().detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __format__(self, spec: str) -> str:
        return format(self._plain(), spec)

    def _plain(self) -> torch.Tensor:
        if self.copy_of:
            self.copy_of.refresh()
        return self.detach().as_subclass(torch.Tensor)

    @classmethod
    @internals.never_compiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(issubclass(kind, nn.Parameter) for kind in types):
            return NotImplemented  # a sharded parameter goes first
        kwargs = kwargs or {}
        with internals.without_subclass_functions():
            if reads_no_values(func):
                return func(*args, **kwargs)
            tensors = flatten((args, kwargs), torch.Tensor)
            views = [(view, view.copy_of) for view in tensors if isinstance(view, GatheredTensor) and view.copy_of]
            copies = dict.fromkeys(copy for _, copy in views)
            if function_name(func) in ("detach", "data") and not args[1:] and views and not views[0][0].requires_grad:
                return views[0][1].view(func(*args))
            for copy in copies:
                copy.refresh()
            versions = [internals.version_of(view) for view, _ in views]
            result = func(*args, **kwargs)
            communicates = getattr(func, "__module__", None) == "torch.distributed.distributed_c10d"
            if communicates and hasattr(result, "wait"):
                result.wait()
            moved = [copy for (view, copy), at in zip(views, versions, strict=True) if internals.version_of(view) != at]
            for copy in copies if communicates else dict.fromkeys(moved):
                copy.write_back()
                copy.shard.note_operands([] if communicates else (args, kwargs))
                copy.shard.cut.model.refresh_escaped_views()
            if views and function_name(func) in ("data_ptr", "untyped_storage"):
                # The address must stay valid, and libraries compare two of them to find ties.
                views[0][1].shard.cut.model.addressed.append(views[0][1])
            if views and function_name(func) in ("numpy", "__array__"):
                result.flags.writeable = False  # a write would reach no shard
            only_numbers = not views and all(isinstance(tensor, GatheredTensor) for tensor in tensors)

            def wrap(tensor: torch.Tensor) -> torch.Tensor:
                if type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
                    return tensor
                for copy in copies:
                    if tensor.untyped_storage() is copy.memory.untyped_storage():
                        return copy.view(tensor)
                return tensor.as_subclass(GatheredTensor) if only_numbers else tensor

            return replace(result, torch.Tensor, wrap)


def whole_result(tensor: torch.Tensor, source: Shard) -> torch.Tensor:
    """FSDP2's scripts call `full_tensor` on a norm or a sum, so under `fully_shard` a number has that method."""
    if type(tensor) is torch.Tensor and not tensor.dim() and source.cut.model.masters_are_visible:
        return tensor.as_subclass(GatheredTensor)
    return tensor


def _become_parameter(tensor: GatheredTensor, _: bool) -> None:
    """`nn.Parameter(tensor)` gives a plain parameter with these values, and with this memory to itself."""
    if copy := vars(tensor).pop("copy_of", None):
        copy.refresh()
    tensor.__class__ = nn.Parameter  # type: ignore[assignment]
    if copy:
        tensor.data = tensor.data.clone()
        if source := getattr(copy.shard, "parameter", None):
            setattr(tensor, TIED_TO, Tie(source.tensor))


setattr(GatheredTensor, internals.PARAMETER_MARK, property(lambda _: False, _become_parameter))

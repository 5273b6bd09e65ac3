"""The classes that a script's parameter takes on, beside its own, once it is sharded."""

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from shardwise import torch_internals as internals
from shardwise.errors import UsageError
from shardwise.sharding.tensors.gathered import GatheredTensor, WholeCopy, whole_result
from shardwise.sharding.tensors.operands import KIND_CALLS, flatten, function_name, reads_no_values, replace
from shardwise.sharding.tensors.sharded import STATE_MAKERS, ShardedTensor, as_plain

if TYPE_CHECKING:
    from shardwise.sharding.parameter import ShardedParameter

HANDLE = "_shardwise"
"""The attribute that leads from a parameter to its `ShardedParameter`."""
LENT_BY = "_shardwise_lent_by"
"""On the storage behind a DTensor that stands in for a parameter: a weak reference to the same."""

_AUTOGRAD_CALLS = {"requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "grad", "backward"}
_MODULES = nn.Module.__module__
_FILLED_ALIKE = {"empty_like", "zeros_like", "ones_like", "full_like"}
_NEED_ONLY_THE_KIND = {
    *("dtype", "device", "is_cuda", "is_cpu", "itemsize", "nbytes", *KIND_CALLS),
    *("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "rand_like", "randn_like", *_FILLED_ALIKE),
}
_IN_PLACE_OPERATORS = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow", "mod", "floordiv")}


def _handle(tensor: torch.Tensor) -> "ShardedParameter":
    parameter: ShardedParameter = getattr(tensor, HANDLE)
    return parameter


class ManagedParameter(nn.Parameter):
    """Its `grad` and its hooks mean the mean gradient over all ranks. Its values are plain memory."""

    plain: type[nn.Parameter]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.plain.__new__(cls.plain, *args, **kwargs)  # libraries make copies by calling `type(parameter)`

    @property
    def grad(self) -> torch.Tensor | None:
        if torch.compiler.is_compiling():
            return None
        return _handle(self).model.gradients.get(_handle(self))

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        _handle(self).model.gradients.set(_handle(self), value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def data(self) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return super().detach()
        alias, parameter = super().data, _handle(self)
        return parameter.watch(alias) if parameter.is_bound or parameter.held_whole else alias

    @data.setter
    @internals.never_compiled
    def data(self, value: torch.Tensor) -> None:
        _DATA.__set__(self, value.full_tensor() if isinstance(value, ShardedTensor) else value)

    def detach(self) -> torch.Tensor:
        detached = super().detach()
        if torch.compiler.is_compiling() or not internals.called_from("torch.nn.parameter", skipping=("shardwise.",)):
            return detached
        # `nn.Parameter(self)` insists on an instance of this very class, and then marks it.
        copy: torch.Tensor = nn.Parameter(detached, requires_grad=False)
        copy.__class__ = type(self)
        return copy

    def full_tensor(self) -> torch.Tensor:
        """Its values in a plain tensor, as a DTensor's method of this name gives them."""
        return self.clone().as_subclass(torch.Tensor)

    def register_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        handle = self._add_hook(_handle(self).hooks, hook)
        _handle(self).hook_returned_gradients()
        return handle

    def register_post_accumulate_grad_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return self._add_hook(_handle(self).post_hooks, hook)

    def _add_hook(self, hooks: dict[int, Any], hook: Callable[..., Any]) -> RemovableHandle:
        if not self.requires_grad:
            raise RuntimeError("cannot register a hook on a tensor that doesn't require gradient")
        handle = RemovableHandle(hooks)
        hooks[handle.id] = hook
        return handle


def _unmark(tensor: ManagedParameter, _: bool) -> None:
    tensor.__class__ = nn.Parameter  # type: ignore[assignment]


_DATA: Any = torch.Tensor.data
setattr(ManagedParameter, internals.PARAMETER_MARK, property(lambda _: True, _unmark))


class ReshardedParameter(ManagedParameter):
    """Its weights are spread over the ranks, and it has its true shape over a single NaN.

    An operation on it is given other operands in its place, by what the model is doing:

    - In forward and backward, its unit's gathered weights, in the compute dtype.
    - In an optimizer's step, in place, or beside a sharded tensor, its shard as a `ShardedTensor`.
    - Otherwise a `GatheredTensor`, through which gradients flow back and writes reach the shards.
    """

    @classmethod
    @internals.never_compiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, function_name(func)
        if name not in _NEED_ONLY_THE_KIND and (
            reads_no_values(func) or name in _AUTOGRAD_CALLS or name in internals.PRIVATE_METADATA_CALLS
        ):
            with internals.without_subclass_functions():
                return func(*args, **kwargs)
        tensors = flatten((args, kwargs), ReshardedParameter)
        if not tensors:
            raise UsageError(
                "a sharded parameter was passed to torch inside a container other than a list, tuple or dict"
            )
        with _handle(tensors[0]).model.coordinator.lock:
            if args and args[0] is tensors[0] and (getattr(func, "__name__", "") == "__set__" or name == "set_"):
                return _assign(args[0], args[1], in_place=name == "set_")
            if name == "copy_" and len(args) > 1 and args[0] is tensors[0] and _is_view_of_all(args[0], args[1]):
                return args[0]  # as when a model loads its own state dict
            stand_ins = _stand_ins(func, name, tensors, args, kwargs)
        result = func(
            *replace(args, ReshardedParameter, lambda t: stand_ins[id(t)]),
            **replace(kwargs, ReshardedParameter, lambda t: stand_ins[id(t)]),
        )
        if targets := _targets(name, args, kwargs):
            for target in targets:
                _handle(target).count_write()
            for model in dict.fromkeys(_handle(target).model for target in targets):
                model.refresh_escaped_views()
            return targets[0] if result is stand_ins[id(targets[0])] else result
        if (
            isinstance(result, torch.Tensor)
            and isinstance(first := stand_ins[id(tensors[0])], GatheredTensor)
            and first.copy_of
        ):
            return whole_result(result, first.copy_of.shard)
        return result

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter of shape {tuple(self.shape)} and {self.dtype}, sharded across ranks"

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        copy, parameter = self._plain_copy(), _handle(self)
        parameter.model.parameter_was_copied(parameter.name, copy)
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain_copy().__reduce_ex__(protocol)

    def _plain_copy(self) -> nn.Parameter:
        return nn.Parameter(as_plain(self), self.requires_grad)


class ArrivingParameter(ManagedParameter):
    """Its new weights are on their way from other ranks, and it has its true shape over a single NaN until used."""

    @classmethod
    @internals.never_compiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not (reads_no_values(func) or function_name(func) in _AUTOGRAD_CALLS):
            arriving = flatten((args, kwargs), ArrivingParameter)
            for parameter in map(_handle, arriving):
                parameter.model.publication.finish(parameter.unit)
            if arriving:
                return func(*args, **kwargs or {})
        with internals.without_subclass_functions():
            return func(*args, **kwargs or {})


def plain_class(kind: type[nn.Parameter]) -> type[nn.Parameter]:
    """The class that a parameter had before it was sharded."""
    return kind.plain if issubclass(kind, ManagedParameter) else kind


def _class_beside(ours: type, plain: type) -> type:
    # Libraries know each other's parameters by the name of the class.
    kind = type(plain.__name__, (ours, plain), {"plain": plain})
    if plain is nn.Parameter:
        internals.allow_in_foreach(kind)
    return kind


unsharded_class = functools.cache(functools.partial(_class_beside, ManagedParameter))
sharded_class = functools.cache(functools.partial(_class_beside, ReshardedParameter))
arriving_class = functools.cache(functools.partial(_class_beside, ArrivingParameter))


def _targets(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[ReshardedParameter]:
    """The sharded parameters that the call changes in place."""
    in_place = name in _IN_PLACE_OPERATORS or name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    first = (args[0] if args else kwargs.get("tensor")) if in_place else None  # torch.nn.init passes a keyword
    return flatten((first, kwargs.get("out")), ReshardedParameter)


def _stand_ins(
    func: Any, name: str, tensors: list[ReshardedParameter], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[int, torch.Tensor]:
    parameters = {id(tensor): _handle(tensor) for tensor in tensors}
    computing = {key: p for key, p in parameters.items() if p.model.is_computing_with(p)}
    if name not in _NEED_ONLY_THE_KIND:  # a gathered unit has only this rank's box
        computing = {key: p for key, p in computing.items() if p.spec.boxes is None}
    stepping = any(parameter.model.in_optimizer_step for parameter in parameters.values())
    if name in _NEED_ONLY_THE_KIND:
        # Optimizer state is sharded from the start. Any other such tensor may be filled differently on each rank.
        for_state = name in _FILLED_ALIKE and not computing and _handle(tensors[0]).shows_masters
        if not (for_state and (stepping or internals.called_from(*STATE_MAKERS))):
            return {key: p.placeholder(computing=key in computing) for key, p in parameters.items()}
        stepping = True
    targets = _targets(name, args, kwargs)
    tracked = torch.is_grad_enabled() and name not in ("data", "detach", *_FILLED_ALIKE)
    tracked &= getattr(func, "__module__", None) != "torch.nn.init"
    if tracked and any(target.requires_grad for target in targets):
        raise RuntimeError("a leaf Variable that requires grad is being used in an in-place operation.")
    tracked &= any(tensor.requires_grad for tensor in tensors)
    on_shards = not tracked and (stepping or bool(targets) or bool(flatten((args, kwargs), ShardedTensor)))
    stand_ins = _borrow(computing, tracked=tracked)
    for key, parameter in parameters.items():
        if key in computing:
            continue
        if on_shards:
            stand_ins[key] = ShardedTensor.of(parameter.weight_shard())
            continue
        # A state dict is the whole model, which may not fit on one GPU.
        for_saving = name == "detach" and parameter.unit.device.type != "cpu" and internals.called_from(_MODULES)
        gather = WholeCopy.gather if tracked else WholeCopy.of
        copy = gather(parameter.weight_shard(), torch.device("cpu") if for_saving else None)
        whole = _stand_in(parameter.tensor, [copy.memory]) if tracked else copy.memory.data
        stand_ins[key] = copy.view(whole)
    return stand_ins


def _borrow(parameters: dict[int, "ShardedParameter"], *, tracked: bool) -> dict[int, torch.Tensor]:
    stand_ins = {}
    for model in dict.fromkeys(parameter.model for parameter in parameters.values()):
        own = {key: parameter for key, parameter in parameters.items() if parameter.model is model}
        for (key, parameter), view in zip(own.items(), model.borrow(list(own.values()), writable=True), strict=True):
            box = parameter.watch(_stand_in(parameter.tensor, [view]) if tracked else view.data)
            setattr(box, HANDLE, parameter)
            if parameter.spec.split:
                setattr(box.untyped_storage(), LENT_BY, weakref.ref(parameter))
            stand_ins[key] = parameter.spec.split.distributed(box) if parameter.spec.split else box
    return stand_ins


def _assign(tensor: ReshardedParameter, value: torch.Tensor, *, in_place: bool) -> torch.Tensor | None:
    parameter = _handle(tensor)
    if not _is_all_of(parameter, value):
        parameter.model.assign(parameter, value)
    return tensor if in_place else None


def _is_view_of_all(tensor: ReshardedParameter, value: object) -> bool:
    return isinstance(value, GatheredTensor) and not torch.is_grad_enabled() and _is_all_of(_handle(tensor), value)


def _is_all_of(parameter: "ShardedParameter", value: torch.Tensor) -> bool:
    """As in `weight.data *= mask`, which assigns what it has just changed."""
    if isinstance(value, ShardedTensor):
        return value.shard is parameter.weight_shard() and value.geometry is None
    if isinstance(value, GatheredTensor) and value.copy_of and value.copy_of.shard is parameter.weight_shard():
        memory = value.copy_of.memory
    elif parameter.unit.present and type(value) is torch.Tensor:
        memory = parameter.view()
    else:
        return value is parameter.tensor
    with internals.without_subclass_functions():
        # `is_set_to` says no for a copy that has yet to be given memory.
        places = [(each.shape, each.stride(), each.storage_offset(), each.dtype) for each in (value, memory)]
        return value.untyped_storage() is memory.untyped_storage() and places[0] == places[1]


def _stand_in(tensor: nn.Parameter, weights: list[torch.Tensor]) -> torch.Tensor:
    return _StandIn.apply(tensor, weights)  # type: ignore[no-any-return, no-untyped-call]


class _StandIn(torch.autograd.Function):
    """The full weights, whose gradient flows to the parameter."""

    @staticmethod
    def forward(ctx: Any, tensor: nn.Parameter, weights: list[torch.Tensor]) -> torch.Tensor:
        ctx.split = _handle(tensor) if _handle(tensor).spec.split else None
        # `data` has a version counter of its own. The buffer's would move with every parameter in it.
        return weights[0].data

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, None]:
        if isinstance(gradient, ShardedTensor):
            gradient = gradient.full_tensor()
        if (parameter := ctx.split) is None:
            return gradient, None
        # Autograd would insist on the true shape, and this rank has only its box.
        is_box = gradient.shape == parameter.spec.local_shape
        parameter.receive_gradient(gradient if is_box else parameter.spec.box_of(gradient))
        return None, None

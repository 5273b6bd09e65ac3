"""A tensor whose elements lie on several ranks.

Elementwise operations between tensors that are cut alike run on each rank's shard. Reductions combine the ranks'
partial results. Views move nothing. Any other operation gathers its operands, and writes back those that it changes.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from shardwise import torch_internals as internals
from shardwise.errors import UsageError
from shardwise.sharding.kin import broadcast_to_kin
from shardwise.sharding.tensors.gathered import whole_result
from shardwise.sharding.tensors.operands import flatten, replace
from shardwise.sharding.tensors.operators import FILLED_ALIKE, is_elementwise, written_by
from shardwise.sharding.tensors.shards import GradientShard, Shard

_aten = torch.ops.aten
_NORM = _aten.linalg_vector_norm.default
# Each gives the right result when it is applied again to the partial results.
_REDUCTIONS = {op.default for op in (_aten.sum, _aten.max, _aten.min, _aten.any, _aten.all)} | {_NORM}
STATE_MAKERS = ("torch.optim", "torch.distributed.checkpoint")
"""They make optimizer state and gradients outside any step."""


class ShardedTensor(torch.Tensor):
    shard: Shard
    geometry: torch.Tensor | None
    """If this is a view: that view of the whole tensor, on the meta device."""

    __torch_function__ = internals.NO_TORCH_FUNCTION

    @staticmethod
    def of(shard: Shard, geometry: torch.Tensor | None = None) -> "ShardedTensor":
        if geometry is None:
            tensor = internals.make_wrapper_subclass(
                ShardedTensor, shard.cut.shape, dtype=shard.dtype, device=shard.device
            )
        else:
            layout = (geometry.shape, geometry.stride(), geometry.storage_offset())
            tensor = internals.make_wrapper_subclass(ShardedTensor, *layout, dtype=geometry.dtype, device=shard.device)
        assert isinstance(tensor, ShardedTensor)
        tensor.shard, tensor.geometry = shard, geometry
        return tensor

    def full_tensor(self) -> torch.Tensor:
        """Gather it into a plain tensor. All ranks call it."""
        return self.viewing(self.shard.gather().clone() if self.shard.cut.is_whole else self.shard.gather())

    def viewing(self, whole: torch.Tensor) -> torch.Tensor:
        """What this is, given the whole tensor behind it."""
        if (view := self.geometry) is None:
            return whole
        start = int(view.storage_offset()) + int(whole.storage_offset()) * whole.itemsize // view.itemsize
        plain = whole.new_empty(0, dtype=view.dtype).set_(whole.untyped_storage(), start, view.shape, view.stride())
        return plain.conj() if view.is_conj() else plain

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            raise UsageError(f"{self.shard.name} is sharded, so its shape and dtype cannot change")
        if isinstance(value, ShardedTensor) and value.shard is self.shard and value.geometry is self.geometry is None:
            return  # as after `data *= 2`
        if self.geometry is not None:
            raise UsageError(f"the data of a view of {self.shard.name} cannot be assigned; use copy_")
        # Other views keep the old values.
        if isinstance(self.shard, GradientShard) and (parameter := self.shard.parameter):
            parameter.tensor.grad = value
            self.shard = parameter.gradient_shard()
        else:
            self.shard = Shard(self.shard.name, self.shard.cut, torch.empty_like(self.shard.read()))
            self.detach().copy_(value.detach())

    def data_ptr(self) -> int:
        raise UsageError(f"{self.shard.name} is sharded, and has no address; call full_tensor() on it, on all ranks")

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.full_tensor().numpy(force=force)
        array.flags.writeable = False  # a write would reach no shard
        return array

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self.shard.name} of shape {tuple(self.shape)} and {self.dtype}, sharded across ranks"

    def __format__(self, spec: str) -> str:
        return format(self.full_tensor(), spec) if spec else repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full_tensor().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled() and (parts := func.decompose(*args, **kwargs)) is not NotImplemented:
            return parts  # in that mode, calls such as `reshape` and `to` arrive before they have chosen what to do
        result = _rule_for(func)(func, args, kwargs)
        return _on_whole_tensors(func, args, kwargs) if result is NotImplemented else result


internals.allow_in_foreach(ShardedTensor)


def as_plain(value: torch.Tensor) -> torch.Tensor:
    """The values of a tensor that may be one of ours, or a DTensor. All ranks call it if it is."""
    whole: torch.Tensor = value.full_tensor() if hasattr(value, "full_tensor") else value
    return whole.detach()


@functools.cache
def _rule_for(func: Any) -> Callable[[Any, Sequence[Any], dict[str, Any]], Any]:
    if func.is_view:
        return _view
    if func in FILLED_ALIKE:
        return _filled_alike
    if func in _REDUCTIONS or func is internals.FOREACH_NORM:
        return _reduce
    if is_elementwise(func) or internals.is_elementwise_on_lists(func):
        return _elementwise
    return _refuse if torch.Tag.inplace_view in func.tags else _on_whole_tensors


def _refuse(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    raise UsageError(f"{func} would change the shape or memory of a sharded tensor in place; use its out-of-place form")


def _filled_alike(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Optimizer state is sharded from the start. A script may fill such a tensor differently on each rank."""
    like = args[0]
    if like.shard.cut.model.in_optimizer_step or internals.called_from(*STATE_MAKERS):
        return _elementwise(func, args, kwargs)
    return func(torch.empty((), dtype=like.dtype, device=like.device).expand(like.shape), *args[1:], **kwargs)


def _view(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not isinstance(base := args[0], ShardedTensor):
        return NotImplemented
    shard = base.shard
    if func is _aten.detach.default:
        views = base.geometry
    else:
        whole = torch.empty(shard.cut.shape, dtype=shard.dtype, device="meta")
        views = func(
            whole if base.geometry is None else base.geometry, *replace(args[1:], ShardedTensor, as_plain), **kwargs
        )

    def wrap(view: torch.Tensor | None) -> ShardedTensor:
        same = view is None or (
            (view.shape, view.dtype, view.storage_offset()) == (shard.cut.shape, shard.dtype, 0)
            and view.is_contiguous()
            and not view.is_conj()
        )
        with torch.inference_mode(base.is_inference()):
            return ShardedTensor.of(shard, None if same else view)

    return [wrap(view) for view in views] if isinstance(views, list | tuple) else wrap(views)


def _elementwise(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    values, written = [*args, *kwargs.values()], written_by(func, args, kwargs)
    on_lists = isinstance(args[0], list | tuple)
    columns = [place for place, value in enumerate(values) if not on_lists or _is_tensor_list(value)]
    rows = list(zip(*(values[place] for place in columns), strict=True)) if on_lists else [tuple(values)]
    changed = [place in written for place in columns]
    leads = [_lead(row, changed) for row in rows]
    if any(lead is NotImplemented for lead in leads):
        return NotImplemented
    models = {lead.cut.model for lead in leads if lead and written}
    with contextlib.ExitStack() as stack:
        for model in models:
            stack.enter_context(model.edits.changing())
        opened: list[tuple[Shard, torch.Tensor]] = []
        local_rows = [
            row
            if lead is None
            else [_local(value, lead, is_changed, opened) for value, is_changed in zip(row, changed, strict=True)]
            for row, lead in zip(rows, leads, strict=True)
        ]
        for place, column in zip(columns, zip(*local_rows, strict=True), strict=True):
            values[place] = list(column) if on_lists else column[0]
        result = func(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
        for shard, local in opened:
            shard.commit(local)
    shared = [value for place, value in enumerate(values) if place not in columns and place not in written]
    for row, lead in zip(rows, leads, strict=True) if opened else ():
        if lead and not lead.cut.model.in_optimizer_step:
            lead.note_operands(
                [shared, [value for value, is_changed in zip(row, changed, strict=True) if not is_changed]]
            )
    if func is internals.UNSCALE_GRADIENTS:
        _share_overflow(next(filter(None, leads)), args[1])
    if written:
        return None if result is None else [*args, *kwargs.values()][written[0]]
    parts = zip(leads, rows, result if on_lists else [result], strict=True)
    results = [
        part if lead is None else ShardedTensor.of(lead.derive(part, [shared, row])) for lead, row, part in parts
    ]
    return results if on_lists else results[0]


def _is_tensor_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], torch.Tensor)


def _lead(row: Sequence[Any], changed: Sequence[bool]) -> Any:
    """The shard whose cut an elementwise operation can run on. None if it has no sharded operand."""
    sharded = [value for value in row if isinstance(value, ShardedTensor)]
    if not sharded:
        return None
    targets = [value for value, is_changed in zip(row, changed, strict=True) if is_changed]
    lead = next((value for value in targets if isinstance(value, ShardedTensor)), sharded[0])
    cut = lead.shard.cut
    if targets and not cut.model.edits_in_parts:
        return NotImplemented
    # Any other operand of a new tensor may differ by rank, and so may the result, which must then be whole.
    for value in targets or (value for value in row if isinstance(value, torch.Tensor) and value.dim()):
        if isinstance(value, ShardedTensor):
            fits = value.geometry is None and (value.shard.cut is cut or value.shard.cut == cut)
        else:
            fits = cut.is_whole and value.shape == cut.shape and value.is_contiguous()
        if not fits:
            return NotImplemented
    return lead.shard if targets or (cut.shape and not cut.is_whole) else NotImplemented


def _local(value: Any, lead: Shard, is_changed: bool, opened: list[tuple[Shard, torch.Tensor]]) -> Any:
    if isinstance(value, ShardedTensor):
        shard = value.shard
        if is_changed:
            opened.append((shard, shard.open()))
            return opened[-1][1]
        if value.geometry is None and (shard.cut is lead.cut or shard.cut == lead.cut):
            return shard.read()
        value = value.viewing(shard.gather())
    elif hasattr(value, "device_mesh"):
        value = value.full_tensor()
    if isinstance(value, torch.Tensor) and (value.dim() or is_changed):
        return lead.cut.part_of(value if value.shape == lead.cut.shape else value.expand(lead.cut.shape))
    return value


def _share_overflow(lead: Shard, found: torch.Tensor) -> None:
    lead.barrier("GradScaler's check")
    if not lead.cut.is_whole:
        found.copy_(lead.cut.model.coordinator.share(found.cpu().view(1)).max())
    if lead.cut.split:
        for group in lead.cut.split.mesh.get_all_groups():
            dist.all_reduce(found, dist.ReduceOp.MAX, group)


def _reduce(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if func is internals.FOREACH_NORM:
        order, dtype = args[1] if len(args) > 1 else 2, args[2] if len(args) > 2 else kwargs.get("dtype")
        return _combine(_NORM, args[0], (order,), {"dtype": dtype})
    if len(args) > 2 or args[1:] == (0,) or kwargs.keys() - {"dtype"}:
        return NotImplemented
    return _combine(func, args[:1], args[1:], kwargs)[0]


def _combine(func: Any, tensors: Sequence[torch.Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Reduce each tensor to one number, with one exchange for all those of a model."""
    results: list[Any] = [None] * len(tensors)
    by_model: dict[object, list[tuple[int, Shard]]] = {}
    for place, tensor in enumerate(tensors):
        if not isinstance(tensor, ShardedTensor):
            results[place] = func(tensor, *args, **kwargs)
        elif _has_partial_results(tensor) and args != (0,):
            by_model.setdefault(tensor.shard.cut.model, []).append((place, tensor.shard))
        else:
            results[place] = whole_result(func(tensor.viewing(tensor.shard.gather()), *args, **kwargs), tensor.shard)
    for members in by_model.values():
        members.sort(key=lambda member: member[1].name)  # each rank may have listed them in its own order
        partial = [
            func(part if len(part := shard.read()) else part.new_ones(1), *args, **kwargs) for _, shard in members
        ]
        first, model = members[0][1], members[0][1].cut.model
        action = f"{func.overloadpacket.__name__}{tuple(args) or ''}"
        first.barrier(
            action + f" of {len(members)} tensors, first" * (len(members) > 1), [shard for _, shard in members]
        )
        table = model.coordinator.share(torch.stack([value.double().cpu() for value in partial]))
        for column, (place, shard) in enumerate(members):
            rows = [model.groups.ranks.index(rank) for rank in shard.cut.parts()]
            results[place] = whole_result(func(table[rows, column], *args).to(partial[column]), shard)
    return results


def _has_partial_results(tensor: ShardedTensor) -> bool:
    cut = tensor.shard.cut
    exact = tensor.dtype in (torch.float32, torch.float64, torch.bool)
    return exact and tensor.geometry is None and cut.split is None and not cut.is_whole and math.prod(cut.shape) > 0


def _on_whole_tensors(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    values = [*args, *kwargs.values()]
    wholes: dict[Shard, torch.Tensor] = {}
    plain: dict[int, torch.Tensor] = {}

    def gathered(tensor: ShardedTensor) -> torch.Tensor:
        if tensor.shard not in wholes:
            wholes[tensor.shard] = tensor.shard.gather()
        return plain.setdefault(id(tensor), tensor.viewing(wholes[tensor.shard]))

    communicates = func.namespace == "c10d"  # these write without saying so, and only later
    changed = flatten(
        values if communicates else [values[place] for place in written_by(func, args, kwargs)], ShardedTensor
    )
    result = func(*replace(args, ShardedTensor, gathered), **replace(kwargs, ShardedTensor, gathered))
    for work in flatten([result], torch.ScriptObject) if communicates else ():
        dist.Work.unbox(work).wait()
    for shard in dict.fromkeys(tensor.shard for tensor in changed):
        whole, model = wholes[shard], shard.cut.model
        if torch.Tag.nondeterministic_seeded in func.tags and len(shard.cut.holders) < model.coordinator.size:
            model.barrier(f"{func} on {shard.name}")  # replicas that were seeded differently must not drift apart
            whole = broadcast_to_kin(model.groups, shard.cut.kin, whole)
        shard.write(whole)
        shard.note_operands([] if communicates else values)
    originals = {id(plain[id(tensor)]): tensor for tensor in changed}
    first = next(iter(wholes))
    return replace(result, torch.Tensor, lambda t: originals[id(t)] if id(t) in originals else whole_result(t, first))

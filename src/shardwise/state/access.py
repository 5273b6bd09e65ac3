"""DeepSpeed's `safe_get_full_*` and `safe_set_full_*`. All ranks make each call, with the same parameter and value."""

from typing import Any

import torch

from shardwise.errors import UsageError
from shardwise.platforms.pytorch.parameter import link_of
from shardwise.sharding.model import ShardedModel, Slot


def safe_get_full_fp32_param(param: torch.Tensor) -> torch.Tensor:
    """A copy of the master weights."""
    model, slot = _barrier(param, "safe_get_full_fp32_param")
    model.adopt_edits([slot.buffer], allow_displaced=True)
    return _widened(model.full_master(slot))


def safe_set_full_fp32_param(param: torch.Tensor, value: torch.Tensor) -> None:
    model, slot = _barrier(param, "safe_set_full_fp32_param", value)
    model.write(slot, value.detach())


def safe_get_full_grad(param: torch.Tensor) -> torch.Tensor | None:
    """Between backward and the update: the mean over ranks, unscaled and not yet clipped. None if there is none."""
    model, slot = _barrier(param, "safe_get_full_grad", gradients=True)
    factor, gradient = _unscaling(model), slot.gradient()
    used = model.coordinator.share(torch.tensor([slot.index in slot.buffer.gradients.used], device="cpu")).any()
    return _widened(model.assemble(slot, gradient)) * factor if used and gradient is not None else None


def safe_set_full_grad(param: torch.Tensor, value: torch.Tensor) -> None:
    """Replace what `safe_get_full_grad` would return."""
    model, slot = _barrier(param, "safe_set_full_grad", value, gradients=True)
    if not slot.parameter.trainable:
        raise UsageError(f"{slot.parameter.name} is not trained, so it has no gradient")
    slot.buffer.gradients.mark_used(slot.index)
    gradient = slot.gradient()
    assert gradient is not None
    gradient.copy_(_widened(slot.part_of(value.detach())) / _unscaling(model))


def safe_get_full_optimizer_state(param: torch.Tensor, optim_state_key: str) -> torch.Tensor | None:
    """Such as "exp_avg" or "step". None before the parameter's first update."""
    model, slot = _barrier(param, "safe_get_full_optimizer_state")
    value, kinds = _state(model, slot, optim_state_key)
    if not kinds:
        return None
    if isinstance(kinds[0], str):
        part = torch.empty(0, dtype=getattr(torch, kinds[0])) if value is None else value
        return _widened(model.assemble(slot, part))
    return torch.tensor(kinds[0])


def safe_set_full_optimizer_state(param: torch.Tensor, value: torch.Tensor, optim_state_key: str) -> None:
    model, slot = _barrier(param, "safe_set_full_optimizer_state", value)
    kept, kinds = _state(model, slot, optim_state_key)
    if not kinds or not isinstance(kinds[0], str):
        raise UsageError(f"the optimizer has no {optim_state_key!r} of the shape of {slot.parameter.name} yet")
    if kept is not None:
        kept.copy_(value.detach() if kept.shape == value.shape else slot.part_of(value.detach()))


def _barrier(
    param: torch.Tensor, call: str, value: torch.Tensor | None = None, *, gradients: bool = False
) -> tuple[ShardedModel, Slot]:
    link = link_of(param)
    if link is None:
        raise UsageError(f"{call} needs a parameter of a model that has been through initialize")
    if value is not None and value.shape != link.shape:
        raise UsageError(f"{link.name} has shape {list(link.shape)}, but the value has shape {list(value.shape)}")
    if gradients:
        link.owner.send_gradients()
    link.owner.barrier(f"{call}({link.name})")
    return link.owner, link.owner.slots[link]


def _optimizer(model: ShardedModel) -> Any:
    if model.optimizer is None:
        raise UsageError("gradients and optimizer state are kept by an engine with an optimizer, and this has none")
    return model.optimizer


def _unscaling(model: ShardedModel) -> float:
    optimizer = _optimizer(model)
    return float(optimizer.unscaling(optimizer.measure(norm=False)))


def _state(model: ShardedModel, slot: Slot, key: str) -> tuple[Any, list[Any]]:
    """This rank's entry, and from each rank that has one: its dtype if it has one value per element, or its value."""
    optimizer = _optimizer(model)
    master = next((row.master for row in optimizer.rows if row.slot is slot), None)
    value = optimizer.state.get(master, {}).get(key)
    kind: Any
    if value is None or master is None or not master.numel():
        value = kind = None
    elif key != "step" and isinstance(value, torch.Tensor) and value.shape == master.shape:
        kind = str(value.dtype).removeprefix("torch.")
    else:
        kind = torch.as_tensor(value).tolist()
    return value, [kind for kind in model.coordinator.share_json(kind) if kind is not None]


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)) if tensor.is_floating_point() else tensor

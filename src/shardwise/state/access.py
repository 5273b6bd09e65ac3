"""DeepSpeed's `safe_get_full_*` and `safe_set_full_*`. All ranks make each call, with the same parameter and value."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from shardwise.errors import UsageError
from shardwise.sharding.parameter import ShardedParameter, sharded_parameter
from shardwise.sharding.tensors.sharded import as_plain


def safe_get_full_fp32_param(param: torch.Tensor) -> torch.Tensor:
    """Gather the master weights of `param`, a parameter of a sharded model, into a new tensor."""
    parameter = _enter(param, "safe_get_full_fp32_param")
    parameter.model.adopt_edits([parameter.buffer], allow_displaced=True)
    return _widened(parameter.full_master())


def safe_set_full_fp32_param(param: torch.Tensor, value: torch.Tensor) -> None:
    """Set the weights of `param` to `value`, which has its whole shape. The masters get it without rounding."""
    parameter = _enter(param, "safe_set_full_fp32_param", value)
    parameter.write(as_plain(value))
    parameter.model.refresh_escaped_views()


def safe_get_full_grad(param: torch.Tensor) -> torch.Tensor | None:
    """Gather `param.grad` into a new tensor: the mean over ranks, unscaled and not yet clipped. None if it has none."""
    parameter = _enter(param, "safe_get_full_grad", gradients=True)
    gradient = parameter.tensor.grad if parameter.trainable else None
    return None if gradient is None else _widened(as_plain(gradient)).to(parameter.model.groups.device)


def safe_set_full_grad(param: torch.Tensor, value: torch.Tensor) -> None:
    """Replace what `safe_get_full_grad(param)` would return by `value`."""
    parameter = _enter(param, "safe_set_full_grad", value, gradients=True)
    if not parameter.trainable:
        raise UsageError(f"{parameter.name} is not trained, so it has no gradient")
    if parameter.tensor.grad is None:
        parameter.buffer.gradients.add_reduced(parameter.index, parameter.master().new_zeros(()))
    parameter.gradient_shard().write(as_plain(value))


def safe_update_full_grad_vectorized(
    param_list: Iterable[torch.Tensor], update_func: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
) -> None:
    """Replace the gradient of each of `param_list` that has one by `update_func(whole gradient, parameter)`."""
    for param in param_list:
        if (gradient := safe_get_full_grad(param)) is not None:
            safe_set_full_grad(param, update_func(gradient, param))


def safe_get_full_optimizer_state(param: torch.Tensor, optim_state_key: str) -> torch.Tensor | None:
    """Gather the state of `param` under `optim_state_key`, such as "exp_avg". None before its first update."""
    parameter = _enter(param, "safe_get_full_optimizer_state")
    if (value := _state(parameter).get(optim_state_key)) is None:
        return None
    if isinstance(value, torch.Tensor) and value.shape == parameter.shape and optim_state_key != "step":
        return _widened(as_plain(value)).to(parameter.model.groups.device, copy=True)
    return torch.tensor(torch.as_tensor(value).tolist())


def safe_set_full_optimizer_state(param: torch.Tensor, value: torch.Tensor, optim_state_key: str) -> None:
    """Overwrite the state of `param` under `optim_state_key` with `value`, which has the parameter's whole shape."""
    parameter = _enter(param, "safe_set_full_optimizer_state", value)
    kept = _state(parameter).get(optim_state_key)
    if not isinstance(kept, torch.Tensor) or kept.shape != parameter.shape or optim_state_key == "step":
        raise UsageError(f"the optimizer has no {optim_state_key!r} of the shape of {parameter.name} yet")
    kept.copy_(as_plain(value))


def _enter(
    param: torch.Tensor, call: str, value: torch.Tensor | None = None, *, gradients: bool = False
) -> ShardedParameter:
    parameter = sharded_parameter(param)
    if parameter is None:
        raise UsageError(f"{call} needs a parameter of a model that has been through initialize")
    if value is not None and value.shape != parameter.shape:
        raise UsageError(
            f"{parameter.name} has shape {list(parameter.shape)}, but the value has shape {list(value.shape)}"
        )
    if gradients:
        parameter.model.gradients.send()
    parameter.model.barrier(f"{call}({parameter.name})")
    if gradients:
        parameter.model.gradients.settle(all_are_here=True)
    return parameter


def _state(parameter: ShardedParameter) -> dict[str, Any]:
    if (optimizer := parameter.model.optimizer) is None:
        raise UsageError("only an engine with an optimizer knows a parameter's optimizer state; read optimizer.state")
    state: dict[str, Any] = optimizer.state.get(parameter.tensor, {})
    return state


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)) if tensor.is_floating_point() else tensor

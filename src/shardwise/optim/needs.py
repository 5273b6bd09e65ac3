"""How much of the model an optimizer must see at once."""

import copy
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import optim
from torch.utils._python_dispatch import TorchDispatchMode

from shardwise.errors import ConfigError
from shardwise.optim.mapping import algorithm_of
from shardwise.optim.plain import Lamb, Lion, Muon

_ELEMENTWISE = {
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD, Lion),
}
_PER_PARAMETER = {optim.Adafactor, optim.Muon, Lamb, Muon}


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    """Known to be right on flat slices. Every other optimizer is given whole tensors."""
    return type(optimizer) in _ELEMENTWISE or not isinstance(algorithm_of(optimizer), str)


def require_usable(optimizer: optim.Optimizer, device: torch.device, *, in_parts: bool) -> None:
    """`in_parts`: one call of its `step` will see only some of the parameters."""
    kind = type(optimizer).__name__
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ConfigError(f"{kind} cannot be used: it runs the model again from a closure, within one step")
    if isinstance(optimizer, optim.SparseAdam):
        raise ConfigError(f"{kind} cannot be used: gradients are reduced as dense tensors; use Adam")
    if not in_parts or is_elementwise(optimizer) or type(optimizer) in _PER_PARAMETER:
        return
    for group in optimizer.param_groups:
        if group["params"] and (reason := _what_ties_parameters(optimizer, group, device)):
            raise ConfigError(f"{kind} would be wrong on shards, because {reason}; use ZeRO stage 0 without offload")


class _CommunicatesError(Exception):
    pass


class _NoCommunication(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise _CommunicatesError
        return func(*args, **(kwargs or {}))


def _what_ties_parameters(optimizer: optim.Optimizer, group: dict[str, Any], device: torch.device) -> str | None:
    """Try a copy on two matrices of our own, and see whether the first one's update depends on the second."""
    try:
        with _NoCommunication():  # type: ignore[no-untyped-call]
            calm, disturbed = (_trial(optimizer, group, device, loudness) for loudness in (1e-3, 1e3))
    except _CommunicatesError:
        return "it communicates between ranks itself"
    except Exception:  # it cannot be tried apart from its model, so there is nothing to hold against it
        return None
    if (calm - disturbed).norm() > 1e-4 * calm.norm():
        return "one parameter's update depends on the others"
    return None


def _trial(optimizer: optim.Optimizer, group: dict[str, Any], device: torch.device, loudness: float) -> torch.Tensor:
    def matrices() -> list[torch.Tensor]:
        return [torch.randn(8, 8, device=device) * scale for scale in (1e-2, loudness)]

    trial = object.__new__(type(optimizer))
    vars(trial).update({name: _copied(value) for name, value in vars(optimizer).items() if name != "step"})
    trial._optimizer_step_pre_hooks.clear()
    trial._optimizer_step_post_hooks.clear()
    step: Callable[[], Any] = trial.step
    with torch.random.fork_rng([device] if device.type == "cuda" else []), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        if device.type == "cuda":
            torch.cuda.manual_seed(0)
        parameters = [torch.nn.Parameter(matrix) for matrix in matrices()]
        start = parameters[0].detach().clone()
        rate = {"lr": 1e-2} if group.get("lr") == 0 else {}  # a warm-up has not begun
        trial.param_groups = [{**copy.deepcopy({**group, "params": None}), **rate, "params": parameters}]
        trial.state = defaultdict(dict)
        drift = matrices()
        for _ in range(5):
            for parameter, steady, noise in zip(parameters, drift, matrices(), strict=True):
                parameter.grad = steady + noise
            step()
    return parameters[0].detach() - start


def _copied(value: Any) -> Any:
    return (
        value.clone()
        if isinstance(value, torch.Tensor)
        else copy.copy(value)
        if isinstance(value, dict | list)
        else value
    )

"""How much of the model an optimizer must see at once."""

import copy
import inspect
import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import optim

from shardwise.errors import ConfigError
from shardwise.optim.mapping import algorithm_of
from shardwise.optim.masters import held_by, optimizers_in
from shardwise.optim.plain import Lamb, Lion, Muon
from shardwise.platforms.pytorch.methods import WrappedMethod
from shardwise.torch_internals import POST_HOOKS, PRE_HOOKS, TorchDispatchMode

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
    for each in optimizers_in(optimizer):
        if reason := _what_rules_out(each, optimizer):
            inner = "" if each is optimizer else f", for the {type(each).__name__} within it"
            raise ConfigError(f"{kind} cannot be used{inner}: {reason}")
    if not in_parts or is_elementwise(optimizer) or type(optimizer) in _PER_PARAMETER:
        return
    for group in optimizer.param_groups:
        if group["params"] and (reason := _what_ties_parameters(optimizer, group, device)):
            raise ConfigError(f"{kind} would be wrong on shards, because {reason}; use ZeRO stage 0 without offload")


def _what_rules_out(optimizer: optim.Optimizer, outermost: optim.Optimizer) -> str | None:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        return "it runs the model again from a closure, within one step"
    if isinstance(optimizer, optim.SparseAdam):
        return "gradients are reduced as dense tensors; use Adam"
    # Masters replace the parameters in the outermost groups. Anywhere else, the parameters would get no gradients.
    lists = [group["params"] for group in outermost.param_groups]
    if not {id(group["params"]) for group in optimizer.param_groups} <= set(map(id, lists)):
        return "it has parameter groups of its own; make the outer `param_groups` a list of the inner ones' groups"
    if isinstance(algorithm_of(optimizer), str):
        weights = {id(weight) for members in lists for weight in members}
        allowed = {*map(id, lists), *(id(each.state) for each in optimizers_in(outermost))}
        for name, held in held_by(optimizer):
            if id(held) in weights and id(vars(optimizer)[name]) not in allowed:
                return f"it keeps parameters in `{name}`; keep them in `param_groups`, and the rest in `state`"
    return None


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

    with torch.random.fork_rng([device] if device.type == "cuda" else []), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        if device.type == "cuda":
            torch.cuda.manual_seed(0)
        parameters = [torch.nn.Parameter(matrix) for matrix in matrices()]
        start = parameters[0].detach().clone()
        rate = {"lr": 1e-2} if group.get("lr") == 0 else {}  # a warm-up has not begun
        tried = {**copy.deepcopy({**group, "params": None}), **rate, "params": parameters}
        if "param_names" in group:
            tried["param_names"] = (group["param_names"] * 2)[:2]
        trial = _copy_with(optimizer, group, tried)
        drift = matrices()
        for _ in range(5):
            for parameter, steady, noise in zip(parameters, drift, matrices(), strict=True):
                parameter.grad = steady + noise
            trial.step()
    return parameters[0].detach() - start


def _copy_with(optimizer: optim.Optimizer, group: dict[str, Any], tried: dict[str, Any]) -> Any:
    """A copy of it and its inner optimizers, with no state or hooks, and no group but `tried` where `group` was."""
    optimizers = optimizers_in(optimizer)
    swaps: dict[int, Any] = {id(each): object.__new__(type(each)) for each in optimizers}
    for attributes in map(vars, optimizers):
        is_here = any(own["params"] is group["params"] for own in attributes.get("param_groups", ()))
        fresh = {"param_groups": [tried] if is_here else [], "state": defaultdict(dict), PRE_HOOKS: {}, POST_HOOKS: {}}
        swaps |= {id(attributes[name]): value for name, value in fresh.items() if name in attributes}

    def copied(value: Any) -> Any:
        if id(value) in swaps:
            return swaps[id(value)]
        if isinstance(value, dict):
            duplicate = copy.copy(value)
            duplicate.update({key: swaps.get(id(member), member) for key, member in value.items()})
            return duplicate
        if type(value) in (list, tuple, set):
            return type(value)(swaps.get(id(member), member) for member in value)
        return value.clone() if isinstance(value, torch.Tensor) else value

    for each in optimizers:
        vars(swaps[id(each)]).update(
            {
                name: copied(value)
                for name, value in vars(each).items()
                if not isinstance(value, WrappedMethod) and name != "step"
            }
        )
    return swaps[id(optimizer)]

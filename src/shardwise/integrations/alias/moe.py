"""`deepspeed.moe.utils`. Shardwise trains experts in any parameter group, but scripts go by the groups made here."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from shardwise.parallel.experts.layer import MoE

Group = dict[str, Any]


def has_moe_layers(m: nn.Module) -> tuple[bool, int]:
    """Whether it has one, and how many experts the first has."""
    return next(((True, module.num_experts) for module in m.modules() if isinstance(module, MoE)), (False, 0))


def is_moe_param(param: torch.Tensor) -> bool:
    return not getattr(param, "allreduce", True)


def is_moe_param_group(param_group: Mapping[str, Any]) -> bool:
    return bool(param_group.get("moe"))


def split_params_into_shared_and_expert_params(
    params: Iterable[nn.Parameter],
) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    listed = list(params)
    return [p for p in listed if not is_moe_param(p)], [p for p in listed if is_moe_param(p)]


def split_params_grads_into_shared_and_expert_params(
    group: Iterable[nn.Parameter],
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    shared, experts = (
        [p.grad.to(p.dtype) for p in kind if p.grad is not None]
        for kind in split_params_into_shared_and_expert_params(group)
    )
    return shared, experts


def split_params_into_different_moe_groups_for_optimizer(
    param_groups: Group | Sequence[Group], max_group_size: float | None = 178956971
) -> list[Group]:
    """Move the experts' parameters to groups of their own, of at most so many elements, which follow the others."""
    if not isinstance(param_groups, dict | list | tuple):
        raise ValueError(f"param_groups must be a dict, or a list or tuple of them, not {type(param_groups).__name__}")
    if isinstance(param_groups, list):
        groups = param_groups  # which is changed in place, as on DeepSpeed
    else:
        groups = [param_groups] if isinstance(param_groups, dict) else list(param_groups)
    for group in list(groups):
        group["params"], experts = split_params_into_shared_and_expert_params(group["params"])
        for name in dict.fromkeys(vars(p)["group_name"] for p in experts):
            named = [p for p in experts if vars(p)["group_name"] == name]
            groups += [{**group, "name": name, "moe": True, "params": run} for run in _runs(named, max_group_size)]
    return groups


def configure_moe_param_groups(model_parameters: list[Any]) -> list[Group]:
    """From parameters or groups. Groups that have been split already are returned as they are."""
    if not all(isinstance(item, dict) for item in model_parameters):
        model_parameters = [{"params": model_parameters, "name": "dense-params"}]
    if any("moe" in group for group in model_parameters):
        return model_parameters
    return split_params_into_different_moe_groups_for_optimizer(model_parameters)


def _runs(parameters: list[nn.Parameter], limit: float | None) -> Iterator[list[nn.Parameter]]:
    run, size = list[nn.Parameter](), 0
    for parameter in parameters:
        if run and limit is not None and size + parameter.numel() > limit:
            yield run
            run, size = [], 0
        run.append(parameter)
        size += parameter.numel()
    yield run

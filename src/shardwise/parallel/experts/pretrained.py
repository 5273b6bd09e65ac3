"""The experts of a transformers model: one module for each layer, whose weights are stacked.

The router and the rest of the layer run as they are.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardwise.config.expert_parallel import ExpertParallel
from shardwise.errors import ConfigError, UsageError
from shardwise.parallel.experts.dispatch import Compute, Dispatcher, experts_of, mix
from shardwise.parallel.experts.grouped import grouped_linear
from shardwise.parallel.pretrained_layers import by_name
from shardwise.sharding.platform import Platform
from shardwise.sharding.tensors.box import own_box

_INTERFACE = ("has_gate", "has_bias", "is_transposed", "_apply_gate")
"""What transformers' `use_experts_implementation` gives a module."""
_SCORES = {
    **dict.fromkeys(["mixtral", "qwen3_moe", "qwen3_5_moe_text", "deepseek_v2"], "softmax"),
    "deepseek_v3": "sigmoid",
}


def stacked_experts(model: nn.Module) -> dict[str, nn.Module]:
    return {name: m for name, m in model.named_modules() if all(hasattr(m, mark) for mark in _INTERFACE)}


class StackedExperts:
    """Building it changes nothing, and refuses a module that cannot be split."""

    def __init__(self, name: str, module: Any, settings: ExpertParallel) -> None:
        self._name, self._module, self._may_group = name, module, settings.use_grouped_mm
        self._projections = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
        names = [*self._projections, *(f"{each}_bias" for each in self._projections if module.has_bias)]
        own = dict(module.named_parameters(recurse=False))
        refusal = f"expert parallelism cannot split {name} ({type(module).__name__})"
        if name.endswith(".base_layer") or not own.keys() >= set(names):
            raise ConfigError(f"{refusal}, whose weights are adapted or parametrized; put LoRA on other layers")
        self.parameters = [own[each] for each in names]
        if getattr(module, "_is_expert_parallel", False) or any(hasattr(p, "device_mesh") for p in self.parameters):
            raise ConfigError(f"{refusal}, which transformers has split already; load it without distributed_config")
        if any(p.dtype.itemsize == 1 or not p.is_floating_point() for p in self.parameters):
            raise ConfigError(f"{refusal}, whose weights are quantised")
        self.count = self.parameters[0].shape[0]
        if self.count < settings.size:
            raise ConfigError(f"{refusal}: autoep_size {settings.size} is more than its {self.count} experts")
        _require_own_routing(settings, module.config)

    def install(self, dispatcher: Dispatcher, platform: Platform) -> None:
        own = experts_of(self.count, dispatcher.group.size)[dispatcher.group.rank]
        everywhere = dispatcher.add(self._name, self.count, functools.partial(self._compute, own))
        platform.wrap(self._module, "forward", functools.partial(self._forward, everywhere))

    def _forward(self, compute: Compute, _: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = by_name(self._module, args, kwargs)
        hidden, choices, weights = (given[name] for name in by_name(self._module, [None] * 3, {}))
        rows, k = hidden.reshape(-1, hidden.shape[-1]), choices.shape[-1]
        mixed = mix(rows, choices.reshape(-1, k), weights.reshape(-1, k), self.count, compute)
        return mixed.to(hidden.dtype).view(*hidden.shape[:-1], mixed.shape[-1])

    def _compute(self, own: range, rows: torch.Tensor, loads: list[int]) -> torch.Tensor:
        module = self._module

        def experts() -> torch.Tensor:
            """Of each row, counted on this rank."""
            return torch.repeat_interleave(torch.tensor(loads, device="cpu")).to(rows.device)

        def project(name: str, inputs: torch.Tensor) -> torch.Tensor:
            outputs = grouped_linear(
                inputs, self._box(name), loads, transposed=module.is_transposed, may_group=self._may_group
            )
            return outputs + self._box(f"{name}_bias")[experts()].to(outputs.dtype) if module.has_bias else outputs

        first, second = self._projections
        rows = project(second, (module._apply_gate if module.has_gate else module.act_fn)(project(first, rows)))
        if getattr(module, "has_post_expert_norm", False):
            rows = module._apply_post_expert_norm(rows, experts() + own.start)
        return rows

    def _box(self, name: str) -> torch.Tensor:
        if (box := own_box(whole := getattr(self._module, name))) is whole:
            raise UsageError(f"{self._name}.{name} has been replaced since its experts were dealt out to the ranks")
        return box


def _require_own_routing(settings: ExpertParallel, config: Any) -> None:
    """DeepSpeed builds a router from these keys. Ignoring one that differs would train another model than there."""
    kind, scale = getattr(config, "model_type", ""), getattr(config, "routed_scaling_factor", 1.0)
    actual = {
        "top_k": getattr(config, "num_experts_per_tok", None),
        "score_func": _SCORES.get(kind, getattr(config, "scoring_func", None)),
        "score_apply": "post",
        "route_norm": getattr(config, "norm_topk_prob", True if kind == "mixtral" else None),
        "route_scale": scale,
        "routed_scaling_factor": scale,
        "num_expert_groups": getattr(config, "n_group", None),
        "num_limited_groups": getattr(config, "topk_group", None),
    }
    for key, value in actual.items():
        if (asked := getattr(settings, key)) not in (value, ExpertParallel.model_fields[key].default):
            has = "does not state it" if value is None else f"has {value!r}"
            raise ConfigError(
                f"expert_parallel.{key} is {asked!r}, but the model routes by its own config, which {has}; "
                "leave the key out, and choose the routing there"
            )

"""DeepSpeed's `MoE` layer. Each rank builds only its own experts, and numbers them from 0."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from shardwise.errors import ConfigError, UsageError
from shardwise.parallel.experts.dispatch import Compute, Dispatcher, mix
from shardwise.parallel.experts.gating import TopKGate
from shardwise.sharding.platform import Platform
from shardwise.torch_internals import COMPILED_PREFIX

_LIST = "deepspeed_moe.experts.deepspeed_experts"


class _Experts(nn.Module):
    def __init__(self, expert: nn.Module, count: int, group_name: str) -> None:
        super().__init__()
        self.deepspeed_experts = nn.ModuleList(copy.deepcopy(expert) for _ in range(count))
        for parameter in self.parameters():
            vars(parameter).update(allreduce=False, group_name=group_name)

    def forward(self, rows: torch.Tensor, loads: list[int]) -> torch.Tensor:
        if len(loads) != len(self.deepspeed_experts):
            raise UsageError(
                f"this MoE layer has {len(self.deepspeed_experts)} of its {len(loads)} experts, and reaches the others "
                "only in a model that has been passed to initialize"
            )
        results = []
        for expert, part in zip(self.deepspeed_experts, rows.split(loads), strict=True):
            # An expert without tokens still gets a gradient, of zero. Not every module can take an empty input.
            given = part if len(part) else nn.functional.pad(part, (0, 0, 0, 1))
            output = expert(given[None, None].clone())  # it may work in place
            results.append((output[0] if isinstance(output, tuple) else output).flatten(0, -2)[: len(part)])
        return torch.cat(results)


class _Mixture(nn.Module):
    l_aux: torch.Tensor
    exp_counts: torch.Tensor

    def __init__(self, gate: TopKGate, experts: _Experts) -> None:
        super().__init__()
        self.gate, self.experts = gate, experts

    def forward(
        self, hidden: torch.Tensor, used_token: torch.Tensor | None, compute: Compute | None = None
    ) -> torch.Tensor:
        rows = hidden.reshape(-1, hidden.shape[-1])
        choices, weights, self.l_aux, self.exp_counts = self.gate(rows, used_token)
        return mix(rows, choices, weights, len(self.exp_counts), compute or self.experts).view(hidden.shape)


class MoE(nn.Module):
    """A mixture of experts with limited capacity. `forward` returns the output, the balancing loss and the counts.

    Args:
        hidden_size: The width of the input and of the output.
        expert: A module that treats each token apart. Each expert starts as a copy of it.
        num_experts: Their number on all ranks of a group together.
        ep_size: The number of ranks among which they are dealt out.
        k: Experts for each token.
        capacity_factor: An expert takes `k` x this x a rank's tokens / `num_experts` from that rank, rounded up.
        eval_capacity_factor: The same in evaluation mode.
        min_capacity: It takes at least so many.
        use_residual: Mix the result with that of `expert` itself, which sees every token.
        noisy_gate_policy: In training, "Jitter" perturbs the router's input, and "RSample" its logits if `k` is 1.
        drop_tokens: If false, capacity has no limit.
        use_rts: If `k` is 1, choose at random which tokens an expert drops.
        use_tutel: Has no effect.
        enable_expert_tensor_parallelism: Must be false.
        top2_2nd_expert_sampling: If `k` is 2, draw the second expert by its score.
    """

    def __init__(
        self,
        hidden_size: int,
        expert: nn.Module,
        num_experts: int = 1,
        ep_size: int = 1,
        k: int = 1,
        capacity_factor: float = 1.0,
        eval_capacity_factor: float = 1.0,
        min_capacity: int = 4,
        use_residual: bool = False,
        noisy_gate_policy: str | None = None,
        drop_tokens: bool = True,
        use_rts: bool = True,
        use_tutel: bool = False,
        enable_expert_tensor_parallelism: bool = False,
        top2_2nd_expert_sampling: bool = True,
    ) -> None:
        super().__init__()
        if ep_size < 1 or num_experts % ep_size:
            raise ConfigError(f"MoE's ep_size {ep_size} does not divide its {num_experts} experts")
        if not 1 <= k <= num_experts:
            raise ConfigError(f"MoE cannot choose k={k} of {num_experts} experts")
        if noisy_gate_policy not in (None, "None", "Jitter", "RSample"):
            raise ConfigError(f"MoE's noisy_gate_policy is 'Jitter', 'RSample' or None, not {noisy_gate_policy!r}")
        if enable_expert_tensor_parallelism:
            raise ConfigError("MoE's enable_expert_tensor_parallelism is not supported; an expert is not split")
        self.num_experts, self.ep_size, self.num_local_experts = num_experts, ep_size, num_experts // ep_size
        self.expert_group_name, self.use_residual = f"ep_size_{ep_size}", use_residual
        gate = TopKGate(
            hidden_size,
            num_experts,
            k,
            (capacity_factor, eval_capacity_factor),
            min_capacity,
            noisy_gate_policy,
            drop_tokens=drop_tokens,
            use_rts=use_rts,
            top2_2nd_expert_sampling=top2_2nd_expert_sampling,
        )
        self.deepspeed_moe = _Mixture(gate, _Experts(expert, self.num_local_experts, self.expert_group_name))
        if use_residual:
            self.mlp, self.coefficient = expert, nn.Linear(hidden_size, 2)

    def set_deepspeed_parallelism(self, use_data_before_expert_parallel_: bool = False) -> None:
        """`initialize` makes the groups."""

    def forward(
        self, hidden_states: torch.Tensor, used_token: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """If `k` is 1, tokens for which `used_token` is 0 go to no expert."""
        output = self.deepspeed_moe(hidden_states, used_token)
        if self.use_residual:
            dense = self.mlp(hidden_states)
            of_experts, of_dense = self.coefficient(hidden_states).softmax(-1).chunk(2, -1)
            output = output * of_experts + (dense[0] if isinstance(dense, tuple) else dense) * of_dense
        return output, self.deepspeed_moe.l_aux, self.deepspeed_moe.exp_counts


def split_layers(model: nn.Module) -> dict[str, MoE]:
    return {name: module for name, module in model.named_modules() if isinstance(module, MoE) and module.ep_size > 1}


def own_parameters(name: str, layer: MoE, place: int) -> Iterator[tuple[str, nn.Parameter]]:
    """Those of the experts of a group's member, under the names that they have with an `ep_size` of 1."""
    for number, expert in enumerate(layer.deepspeed_moe.experts.deepspeed_experts, place * layer.num_local_experts):
        yield from expert.named_parameters(f"{name}.{_LIST}.{number}".replace(COMPILED_PREFIX, "").lstrip("."))


def install(name: str, layer: MoE, dispatcher: Dispatcher, platform: Platform) -> None:
    everywhere = dispatcher.add(name or "MoE", layer.num_experts, layer.deepspeed_moe.experts)
    platform.wrap(layer.deepspeed_moe, "forward", functools.partial(_forward, everywhere))


def _forward(compute: Compute, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs, compute=compute)

"""The router of DeepSpeed's `MoE` layer, after GShard: each expert takes only so many of a rank's tokens."""

from typing import NamedTuple

import torch
from torch import nn

_JITTER = 0.01


class Routing(NamedTuple):
    choices: torch.Tensor
    """[tokens, k]. One that was dropped is the number of experts."""
    weights: torch.Tensor
    balance_loss: torch.Tensor
    demand: torch.Tensor
    """How many tokens chose each expert, before any was dropped."""


class TopKGate(nn.Module):
    """It draws the same random numbers as DeepSpeed's, in the same order. `MoE` describes the arguments."""

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        k: int,
        capacity_factors: tuple[float, float],
        min_capacity: int,
        noisy_gate_policy: str | None,
        *,
        drop_tokens: bool,
        use_rts: bool,
        top2_2nd_expert_sampling: bool,
    ) -> None:
        super().__init__()
        self.wg = nn.Linear(hidden_size, num_experts, bias=False)
        self.k, self.min_capacity, self.noisy_gate_policy = k, min_capacity, noisy_gate_policy
        self.capacity_factor, self.eval_capacity_factor = capacity_factors
        self.drop_tokens, self.use_rts, self.top2_2nd_expert_sampling = drop_tokens, use_rts, top2_2nd_expert_sampling

    def forward(self, hidden: torch.Tensor, used_token: torch.Tensor | None = None) -> Routing:
        hidden = hidden.float()
        if self.training and self.noisy_gate_policy == "Jitter":
            hidden = hidden * (1 - _JITTER + 2 * _JITTER * torch.rand_like(hidden))
        logits = nn.functional.linear(hidden, self.wg.weight.float())
        scores, count = logits.softmax(1), logits.shape[1]
        choices = self._choose(logits.detach(), scores.detach())
        chosen = nn.functional.one_hot(choices, count)
        if self.k == 1 and used_token is not None:
            chosen = chosen * used_token.reshape(-1, 1, 1)
        wanted = chosen.sum(1)
        shares = (chosen[:, 0] if self.k == 2 else wanted / self.k).float().mean(0)
        is_kept = self._admit(choices, chosen, scores.detach())
        weights = scores.gather(1, choices) * is_kept
        if self.k > 1:
            weights = weights / weights.sum(1, keepdim=True).clamp(min=torch.finfo(weights.dtype).eps)
        balance_loss = (scores.mean(0) * shares).sum() * count
        return Routing(choices.masked_fill(~is_kept, count), weights, balance_loss, wanted.sum(0))

    def _choose(self, logits: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self.k > 2:
            return scores.topk(self.k, 1).indices
        is_noisy = self.k == 1 and self.training and self.noisy_gate_policy == "RSample"
        best = (_with_gumbel_noise(logits) if is_noisy else scores).argmax(1, keepdim=True)
        if self.k == 1:
            return best
        others = _with_gumbel_noise(logits) if self.top2_2nd_expert_sampling else logits
        return torch.cat([best, others.scatter(1, best, -torch.inf).argmax(1, keepdim=True)], 1)

    def _admit(self, choices: torch.Tensor, chosen: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Which choices the experts have room for. `chosen` is [tokens, k, experts]."""
        tokens, count = scores.shape
        factor = self.capacity_factor if self.training else self.eval_capacity_factor
        # In fp32, since rounding decides whether a product such as 10 x 1.1 is more than 11.
        capacity = max(int((tokens / count * torch.tensor(factor * self.k, device="cpu")).ceil()), self.min_capacity)
        capacity = capacity if self.drop_tokens else tokens
        if self.k == 2:  # all first choices come before any second one
            places = chosen.transpose(0, 1).flatten(0, 1).cumsum(0).view(2, tokens, count).transpose(0, 1)
            return (places * chosen).sum(2) <= capacity
        priority = wanted = chosen.sum(1)
        if self.k > 2:
            priority = wanted * scores
        elif self.use_rts:
            priority = wanted * torch.rand(wanted.shape, device=wanted.device)
        admitted = priority.topk(min(capacity, tokens), 0, sorted=self.k == 1).indices
        return (torch.zeros_like(wanted).scatter_(0, admitted, 1) * wanted).gather(1, choices) > 0


def _with_gumbel_noise(logits: torch.Tensor) -> torch.Tensor:
    zero = torch.zeros((), device=logits.device)
    noise: torch.Tensor = torch.distributions.Gumbel(zero, zero + 1, validate_args=False).rsample(logits.shape)
    return logits + noise

"""The algorithms that DeepSpeed configs may name and torch lacks, in plain torch, with DeepSpeed's defaults."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer

Group = dict[str, Any]


class _PerParameter(Optimizer):
    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group)
        return loss

    def _update(self, weight: torch.Tensor, gradient: torch.Tensor, group: Group) -> None:
        raise NotImplementedError

    def _moment(self, weight: torch.Tensor, name: str) -> torch.Tensor:
        if name not in self.state[weight]:
            self.state[weight][name] = torch.zeros_like(weight)
        moment: torch.Tensor = self.state[weight][name]
        return moment

    def _adam_moments(
        self, weight: torch.Tensor, gradient: torch.Tensor, group: Group
    ) -> tuple[torch.Tensor, torch.Tensor, float, float]:
        """Both moments, advanced, and their bias corrections."""
        beta1, beta2 = group["betas"]
        step = self.state[weight]["step"] = int(self.state[weight].get("step", 0)) + 1
        first = self._moment(weight, "exp_avg").lerp_(gradient, 1 - beta1)
        second = self._moment(weight, "exp_avg_sq").lerp_(gradient.square(), 1 - beta2)
        return first, second, 1 - beta1**step, 1 - beta2**step


class Lion(_PerParameter):
    """Chen et al., 2023."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def _update(self, weight: torch.Tensor, gradient: torch.Tensor, group: Group) -> None:
        (beta1, beta2), average = group["betas"], self._moment(weight, "exp_avg")
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(average.mul(beta1).add_(gradient, alpha=1 - beta1).sign_(), alpha=group["lr"])
        average.mul_(beta2).add_(gradient, alpha=1 - beta2)


class Lamb(_PerParameter):
    """You et al., 2020. As on DeepSpeed, the trust ratio is limited, and bias is corrected outside it."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0,
        max_coeff: float = 10,
        min_coeff: float = 0.01,
    ) -> None:
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "weight_decay": weight_decay}
        limits = {"eps": eps, "eps_inside_sqrt": eps_inside_sqrt, "max_coeff": max_coeff, "min_coeff": min_coeff}
        super().__init__(params, defaults | limits)

    def _update(self, weight: torch.Tensor, gradient: torch.Tensor, group: Group) -> None:
        first, second, correction1, correction2 = self._adam_moments(weight, gradient, group)
        spread = (second + group["eps"]).sqrt_() if group["eps_inside_sqrt"] else second.sqrt().add_(group["eps"])
        direction = (first / spread).add_(weight, alpha=group["weight_decay"])
        size, length = weight.norm(), direction.norm()
        trust = torch.where((size > 0) & (length > 0), (size / length).clamp(group["min_coeff"], group["max_coeff"]), 1)
        rate = group["lr"] * (math.sqrt(correction2) / correction1 if group["bias_correction"] else 1)
        weight.sub_(direction.mul_(trust), alpha=rate)


class Muon(_PerParameter):
    """Jordan et al., 2024, for groups with `use_muon`; AdamW for the others."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.02,
        momentum: float = 0.95,
        weight_decay: float = 0,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-10,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"use_muon": True})

    def _update(self, weight: torch.Tensor, gradient: torch.Tensor, group: Group) -> None:
        if group["use_muon"]:
            velocity = self._moment(weight, "momentum_buffer").lerp_(gradient, 1 - group["momentum"])
            ahead = gradient.lerp(velocity, group["momentum"])
            direction = _orthogonalised(ahead.flatten(1) if ahead.dim() == 4 else ahead).reshape(weight.shape)
        else:
            first, second, correction1, correction2 = self._adam_moments(weight, gradient, group)
            direction = first / correction1 / (second / correction2).sqrt_().add_(group["eps"])
        weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])


def _orthogonalised(matrices: torch.Tensor) -> torch.Tensor:
    """Five Newton-Schulz steps, which push every singular value toward 1; then a scale for tall matrices."""
    rows, columns = matrices.shape[-2:]
    x: torch.Tensor = matrices.mT if rows > columns else matrices
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-7)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.7750 * gram) @ x
    return (x.mT if rows > columns else x).to(matrices.dtype) * math.sqrt(max(1, rows / columns))

"""Two ways to apply the user's optimizer to this rank's masters: fused, or as itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch.optim import Optimizer

from shardwise.config.schema import Config
from shardwise.errors import ConfigError
from shardwise.optim.kernels import AdamRow, AdamSettings, Kernels, cpu, foreach, formats
from shardwise.precision.policy import Precision
from shardwise.precision.rounding import adopt_edits
from shardwise.sharding.model import Slot


@dataclass(frozen=True, eq=False)
class Row:
    """One trained parameter, and the part of it that this rank updates, which may be empty."""

    slot: Slot
    group: int
    master: torch.Tensor
    rounded: torch.Tensor | None


class Rule(Protocol):
    def apply(self, rows: Sequence[tuple[Row, torch.Tensor]], gradient_factor: float) -> None:
        """Update these rows with their gradients, which are used up."""


def kernels_for(device: torch.device, dtypes: set[torch.dtype]) -> Kernels:
    return cpu if device.type == "cpu" and all(map(formats.supports, dtypes)) else foreach


def is_fusable(optimizer: Optimizer, dtypes: set[torch.dtype], config: Config, precision: Precision) -> bool:
    groups = optimizer.param_groups
    fusable = (
        config.shardwise.fused_step
        and type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        and not any(group[option] for group in groups for option in ("amsgrad", "maximize", "differentiable"))
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and dtypes <= {torch.float32, torch.float16, torch.bfloat16}
    )
    if not fusable and precision.half_masters:
        raise ConfigError("half-precision master weights need the fused step, which covers plain Adam and AdamW")
    if not fusable and isinstance(optimizer, torch.optim.Adam) and not groups[0].get("bias_correction", True):
        raise ConfigError("bias_correction false needs the fused step, which covers plain Adam and AdamW")
    return fusable


class FusedAdam:
    """Keeps its state in the optimizer, in torch's own format."""

    def __init__(self, optimizer: Optimizer, kernels: Kernels, moments: torch.dtype) -> None:
        self._optimizer = optimizer
        self._kernels = kernels
        self._moments = moments

    def apply(self, rows: Sequence[tuple[Row, torch.Tensor]], gradient_factor: float) -> None:
        by_group: dict[int, list[AdamRow]] = {}
        for row, gradient in rows:
            by_group.setdefault(row.group, []).append(self._advance(row, gradient))
        for number, members in by_group.items():
            group = self._optimizer.param_groups[number]
            settings = AdamSettings(
                lr=float(group["lr"]),
                beta1=float(group["betas"][0]),
                beta2=float(group["betas"][1]),
                eps=group["eps"],
                weight_decay=group["weight_decay"],
                decoupled=group["decoupled_weight_decay"],
                bias_correction=group.get("bias_correction", True),
            )
            self._kernels.adam(members, settings, gradient_factor)

    def _advance(self, row: Row, gradient: torch.Tensor) -> AdamRow:
        state = self._optimizer.state[row.master]
        for moment in ("exp_avg", "exp_avg_sq"):
            if moment not in state:
                state[moment] = torch.zeros_like(row.master, dtype=self._moments)
        step = int(state.get("step", 0)) + 1
        state["step"] = torch.tensor(float(step), device="cpu")
        return AdamRow(row.master.detach(), row.rounded, gradient, state["exp_avg"], state["exp_avg_sq"], step)


class OwnStep:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def apply(self, rows: Sequence[tuple[Row, torch.Tensor]], gradient_factor: float) -> None:
        for row, gradient in rows:
            if row.rounded is not None:
                adopt_edits(row.master, row.rounded)
            row.master.grad = gradient.to(row.master.dtype).mul_(gradient_factor)
        memory = [row.master.detach() for row, _ in rows]
        self._optimizer.step()
        for (row, _), kept in zip(rows, memory, strict=True):
            row.master.grad = None
            if row.master.data_ptr() != kept.data_ptr():  # some optimizers assign to `data`
                row.master.data = kept.copy_(row.master)
            if row.rounded is not None:
                row.rounded.copy_(row.master)

"""Masters, loss scaling and the fused step for a plain PyTorch or DDP loop, with the calls of Apex and Megatron-LM."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise.config.schema import Fp16
from shardwise.errors import ConfigError, NonFiniteGradientsError, UsageError
from shardwise.offload.pipeline import OffloadPipeline
from shardwise.offload.stores import Store
from shardwise.optim.clipping import clip_coefficient, sum_of_squares
from shardwise.optim.masters import in_master_dtype, introduce, optimizers_in, substitute
from shardwise.optim.own_step import FusedStep, OwnStep
from shardwise.optim.requirements import require_usable
from shardwise.optim.rules import Fused, Row, choose_algorithm
from shardwise.optim.wrapper import OptimizerWrapper
from shardwise.precision.loss_scaler import LossScaler
from shardwise.sharding.parameter import sharded_parameter

_SCALER_KEYS = {
    "scale_window": "loss_scale_window",
    "min_scale": "min_loss_scale",
    "delayed_shift": "hysteresis",
    "consecutive_hysteresis": "consecutive_hysteresis",
}


class FP16Optimizer(OptimizerWrapper):
    """Wraps an optimizer of half-precision parameters, and updates fp32 masters in their place.

    Gradients stay on the model, in its dtype and scaled. They are unscaled and clipped within the update.

    Args:
        optimizer: For a plain or DDP model. Masters replace the parameters in its groups.
        static_loss_scale: What the loss is multiplied by, unless the scale is dynamic.
        dynamic_loss_scale: Lower the scale after an overflow, and raise it after a run of clean steps.
        dynamic_loss_args: Any of init_scale, scale_window, min_scale, delayed_shift and consecutive_hysteresis.
        verbose: Accepted for Apex's sake.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: Mapping[str, Any] | None = None,
        verbose: bool = False,
    ) -> None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if any(map(sharded_parameter, weights)):
            raise ConfigError("a sharded model has masters already; FP16Optimizer is for plain and DDP models")
        if not 0 < static_loss_scale < math.inf:
            raise ConfigError(f"static_loss_scale must be positive, not {static_loss_scale}")
        require_usable(optimizer, weights[0].device, in_parts=False)
        super().__init__(optimizer)
        self.dynamic_loss_scale = dynamic_loss_scale
        self.overflow = False
        self._scaler = _dynamic_scaler(dynamic_loss_args or {}) if dynamic_loss_scale else LossScaler(static_loss_scale)
        self._rows: dict[torch.Tensor, Row] = {}
        self._norm: float | None = None
        self._clipping = 1.0
        self._overflow_is_counted = False
        for number in range(len(self.param_groups)):
            self._put_masters_in_place(number)
        dense = all(weight.is_contiguous() for weight in self._rows)
        devices, dtypes = {weight.device for weight in self._rows}, {weight.dtype for weight in self._rows}
        algorithm = choose_algorithm(optimizer, devices, dtypes) if dense else None
        fused = Fused(optimizer, algorithm, torch.float32, OffloadPipeline()) if algorithm else None
        self._rule = FusedStep(optimizer, fused) if fused else OwnStep(optimizer)

    @property
    def loss_scale(self) -> float:
        return self._scaler.scale

    @loss_scale.setter
    def loss_scale(self, scale: float) -> None:
        self._scaler.scale = float(scale)

    cur_scale = loss_scale

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
        self._put_masters_in_place(len(self.param_groups) - 1)

    def zero_grad(self, set_to_none: bool = True, set_grads_to_None: bool = True) -> None:
        for weight in self._rows:
            weight.grad = None
        self._norm, self._clipping, self._overflow_is_counted = None, 1.0, False

    def backward(self, loss: torch.Tensor, update_master_grads: bool = True, retain_graph: bool = False) -> None:
        if self._overflow_is_counted and math.isfinite(self._scaled_norm()):  # the script cleared them on the model
            self._overflow_is_counted = False
        (loss.float() * self.loss_scale).backward(retain_graph=retain_graph)
        self._norm, self._clipping = None, 1.0
        if update_master_grads:
            self.update_master_grads()

    def update_master_grads(self) -> None:
        """Measure the gradients, and set `overflow`. Call it after any all-reduce of your own."""
        self._norm, self._clipping = self._scaled_norm() / self.loss_scale, 1.0
        self.overflow = not math.isfinite(self._norm)
        # Now, not in `step`, which some scripts leave out. Once a window: under `no_sync`, one rank sees it sooner.
        if self.overflow and not self._overflow_is_counted:
            if self._scaler.exhausted:
                raise NonFiniteGradientsError(f"gradients overflow even at the minimum loss scale, {self.loss_scale:g}")
            self._scaler.update(overflow=True)
            self._overflow_is_counted = True

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> float:
        """Returns the unscaled norm before clipping, or -1 after an overflow."""
        if self._norm is None:
            self.update_master_grads()
        if self.overflow or self._norm is None:
            return -1.0
        norm = self._norm
        if norm_type != 2:
            norms = [torch.linalg.vector_norm(g, norm_type, dtype=torch.float64) for _, g in self._with_gradients()]
            norm = float(nn.utils.get_total_norm(norms, norm_type)) / self.loss_scale
        norm *= self._clipping
        self._clipping *= clip_coefficient(norm, max_norm)
        return norm

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Skipped after an overflow. The gradients are used up either way."""
        loss = closure() if closure else None
        if self._norm is None:
            self.update_master_grads()
        if not self.overflow:
            with torch.no_grad():
                self._rule.apply(self._with_gradients(), self._clipping / self.loss_scale)
            torch.autograd.graph.increment_version(list(self._rows))
            self._scaler.update(overflow=False)
        self._note_step()
        self.zero_grad()
        return loss

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer_state_dict": self.optimizer.state_dict(),
            "masters": [row.master.detach() for row in self._rows.values() if row.low_precision is not None],
            "loss_scaler": {key: getattr(self._scaler, key) for key in ("scale", "credit", "clean_steps")},
            "overflow": self.overflow,
        }

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        halves = {weight: row.master for weight, row in self._rows.items() if row.low_precision is not None}
        if [master.shape for master in state_dict.get("masters", [])] != [weight.shape for weight in halves]:
            raise UsageError(
                "this state dict was not saved by an FP16Optimizer with the same half-precision parameters"
            )
        self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        for (weight, master), saved in zip(halves.items(), state_dict["masters"], strict=True):
            weight.copy_(master.copy_(saved))
        vars(self._scaler).update(state_dict["loss_scaler"])
        self.overflow = state_dict["overflow"]

    def _scaled_norm(self) -> float:
        gradients = [gradient for _, gradient in self._with_gradients()]
        return math.sqrt(sum_of_squares(gradients, gradients[0].device, OffloadPipeline())) if gradients else 0.0

    def _with_gradients(self) -> list[tuple[Row, torch.Tensor]]:
        rows = []
        for weight, row in self._rows.items():
            if weight.grad is not None:
                low_precision = (
                    None if row.low_precision is None else weight.detach()
                )  # its `data` may have been replaced
                rows.append((Row(row.master, row.group, low_precision, row.store), weight.grad.to_dense().contiguous()))
        return rows

    def _put_masters_in_place(self, number: int) -> None:
        masters = {}
        for weight in self.param_groups[number]["params"]:
            is_half = weight.dtype in (torch.float16, torch.bfloat16)
            masters[weight] = master = nn.Parameter(weight.detach().float()) if is_half else weight
            self._rows[weight] = Row(master, number, weight.detach() if is_half else None, Store(weight.device))
        introduce(self.optimizer, masters)
        changes = [
            (w, m, functools.partial(in_master_dtype, weight=w.dtype, master=m.dtype)) for w, m in masters.items()
        ]
        substitute(optimizers_in(self.optimizer), changes)


def _dynamic_scaler(options: Mapping[str, Any]) -> LossScaler:
    rest = dict(options)
    start = float(rest.pop("init_scale", 2**16))
    if rest.pop("scale_factor", 2) != 2 or not rest.keys() <= _SCALER_KEYS.keys():
        raise ConfigError(f"dynamic_loss_args takes init_scale, {', '.join(_SCALER_KEYS)}, and a scale_factor of 2")
    settings = Fp16.model_validate({"hysteresis": 1, **{_SCALER_KEYS[key]: value for key, value in rest.items()}})
    return LossScaler(start, settings, settings.hysteresis)

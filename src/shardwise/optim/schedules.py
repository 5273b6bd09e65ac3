"""DeepSpeed's learning-rate schedules, each a function of the number of updates applied so far."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from shardwise.errors import ConfigError

logger = logging.getLogger(__name__)

PerGroup = float | Sequence[float]
_USUAL_WARMUP = 1000


class Schedule:
    """Subclasses set their own attributes first, since the constructor writes the first rate."""

    def __init__(self, optimizer: Optimizer, last_batch_iteration: int) -> None:
        self.optimizer = optimizer
        _separate_rate_tensors(optimizer)
        self.step(last_batch_iteration)

    def rates(self, updates: int) -> list[float]:
        raise NotImplementedError

    def step(self, last_batch_iteration: int | None = None) -> None:
        if last_batch_iteration is None:
            last_batch_iteration = self.last_batch_iteration + 1
        self.last_batch_iteration: int = last_batch_iteration
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            set_rate(group, rate)

    def get_lr(self) -> list[float]:
        return self.rates(self.last_batch_iteration + 1)

    def get_last_lr(self) -> list[float]:
        return self.get_lr()

    def state_dict(self) -> dict[str, Any]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step(state["last_batch_iteration"])


def set_rate(group: dict[str, Any], rate: float) -> None:
    if isinstance(group["lr"], torch.Tensor):
        group["lr"].fill_(rate)  # a compiled or captured step holds on to this tensor
    else:
        group["lr"] = rate


def _separate_rate_tensors(optimizer: Optimizer) -> None:
    """Groups that took the optimizer's default share one tensor, and would all get the last group's rate."""
    seen: set[int] = set()
    for group in optimizer.param_groups:
        if isinstance(group["lr"], torch.Tensor) and id(group["lr"]) in seen:
            group["lr"] = group["lr"].clone()
        seen.add(id(group["lr"]))


def _per_group(optimizer: Optimizer, name: str, value: PerGroup) -> list[float]:
    count = len(optimizer.param_groups)
    if not isinstance(value, list | tuple):
        return [float(value)] * count  # type: ignore[arg-type]
    if len(value) != count:
        raise ConfigError(f"{name} has {len(value)} values, but the optimizer has {count} parameter group(s)")
    return [float(item) for item in value]


def _own_rates(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


def _replacing_own_rates(optimizer: Optimizer, name: str, value: PerGroup) -> list[float]:
    rates, own = _per_group(optimizer, name, value), _own_rates(optimizer)
    if len(set(rates)) == 1 < len(set(own)):
        logger.warning("%s gives every parameter group the rate %g in place of their own, %s", name, rates[0], own)
    return rates


class _Ramp:
    def __init__(self, steps: int | None, kind: str) -> None:
        steps = _USUAL_WARMUP if steps is None else steps
        if isinstance(steps, str) or steps < 0 or steps % 1 != 0:
            raise ConfigError(f"warmup_num_steps must be a whole number of steps, not {steps!r}")
        if kind not in ("log", "linear"):
            logger.warning('warmup_type %r is neither "log" nor "linear"; using "log"', kind)
        self.steps = max(2, int(steps))
        self._linear = kind == "linear"

    def at(self, updates: int) -> float:
        """From 0 to 1. As on DeepSpeed it lags by one, so the first two updates both get 0."""
        lagged = min(max(updates - 1, 0), self.steps)
        return lagged / self.steps if self._linear else min(1.0, math.log(lagged + 1) / math.log(self.steps))


class WarmupLR(Schedule):
    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = None,
        warmup_num_steps: int | None = _USUAL_WARMUP,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self._lows = _per_group(optimizer, "warmup_min_lr", warmup_min_lr)
        peaks = _own_rates(optimizer) if warmup_max_lr is None else warmup_max_lr
        self._highs = _replacing_own_rates(optimizer, "warmup_max_lr", peaks)
        self._ramp = _Ramp(warmup_num_steps, warmup_type)
        super().__init__(optimizer, last_batch_iteration)

    def rates(self, updates: int) -> list[float]:
        return [low + (high - low) * self._height(updates) for low, high in zip(self._lows, self._highs, strict=True)]

    def _height(self, updates: int) -> float:
        return self._ramp.at(updates)


class WarmupDecayLR(WarmupLR):
    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = None,
        warmup_num_steps: int | None = _USUAL_WARMUP,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        if warmup_max_lr is None:
            warmup_max_lr = 1e-3
            if set(_own_rates(optimizer)) != {warmup_max_lr}:
                logger.warning("WarmupDecayLR peaks at 0.001, not at the optimizer's rate; set warmup_max_lr")
        self._total = float(total_num_steps)
        super().__init__(optimizer, warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type, last_batch_iteration)

    def _height(self, updates: int) -> float:
        if updates <= self._ramp.steps:
            return self._ramp.at(updates)
        return max(0.0, (self._total - updates + 1) / max(1, self._total - self._ramp.steps))


class WarmupCosineLR(Schedule):
    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int | None = _USUAL_WARMUP,
        cos_min_ratio: float = 1e-4,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self._peaks = _own_rates(optimizer)
        self._total = float(total_num_steps)
        self._start, self._end = float(warmup_min_ratio), float(cos_min_ratio)
        self._ramp = _Ramp(warmup_num_steps, warmup_type)
        super().__init__(optimizer, last_batch_iteration)

    def rates(self, updates: int) -> list[float]:
        if updates <= self._ramp.steps:
            ratio = self._start + (1 - self._start) * self._ramp.at(updates) if updates else 0.0
        else:
            progress = min(1.0, (updates - self._ramp.steps) / max(1, self._total - self._ramp.steps))
            ratio = self._end + (1 - self._end) * (1 + math.cos(math.pi * progress)) / 2
        return [peak * ratio for peak in self._peaks]


class OneCycle(Schedule):
    def __init__(
        self,
        optimizer: Optimizer,
        cycle_min_lr: PerGroup,
        cycle_max_lr: PerGroup,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: PerGroup = 0.8,
        cycle_max_mom: PerGroup = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        self._lows = _per_group(optimizer, "cycle_min_lr", cycle_min_lr)
        self._highs = _replacing_own_rates(optimizer, "cycle_max_lr", cycle_max_lr)
        self._up = cycle_first_step_size
        self._down = cycle_first_step_size if cycle_second_step_size is None else cycle_second_step_size
        if self._up <= 0 or self._down < 0:
            raise ConfigError("cycle_first_step_size must be positive, and cycle_second_step_size not negative")
        self._stairs_up = cycle_first_stair_count
        self._stairs_down = cycle_first_stair_count if cycle_second_stair_count is None else cycle_second_stair_count
        self._decay_steps, self._lr_decay, self._momentum_decay = decay_step_size, decay_lr_rate, decay_mom_rate
        self._cycles_momentum = cycle_momentum and "betas" in optimizer.defaults
        self._low_momenta = _per_group(optimizer, "cycle_min_mom", cycle_min_mom)
        self._high_momenta = _per_group(optimizer, "cycle_max_mom", cycle_max_mom)
        super().__init__(optimizer, last_batch_iteration)

    def rates(self, updates: int) -> list[float]:
        height, decay = self._height(updates), 1 + self._lr_decay * self._periods_past_cycle(updates)
        return [(low + (high - low) * height) / decay for low, high in zip(self._lows, self._highs, strict=True)]

    def step(self, last_batch_iteration: int | None = None) -> None:
        super().step(last_batch_iteration)
        if not self._cycles_momentum:
            return
        updates = self.last_batch_iteration + 1
        height = self._height(updates) if updates else 1.0
        growth = 1 + self._momentum_decay * self._periods_past_cycle(updates)
        for group, low, high in zip(self.optimizer.param_groups, self._low_momenta, self._high_momenta, strict=True):
            group["betas"] = ((high - (high - low) * height) * growth, 0.99)

    def _height(self, updates: int) -> float:
        if updates <= self._up:
            done, length, stairs = updates, self._up, self._stairs_up
        else:
            done, length, stairs = max(0, self._up + self._down - updates), max(1, self._down), self._stairs_down
        return (done * stairs // length) / stairs if stairs > 0 else done / length

    def _periods_past_cycle(self, updates: int) -> float:
        return max(0, updates - self._up - self._down) / self._decay_steps if self._decay_steps else 0.0


class LRRangeTest(Schedule):
    def __init__(
        self,
        optimizer: Optimizer,
        lr_range_test_min_lr: PerGroup = 1e-3,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        if lr_range_test_step_size <= 0:
            raise ConfigError("lr_range_test_step_size must be positive")
        self._lows = _replacing_own_rates(optimizer, "lr_range_test_min_lr", lr_range_test_min_lr)
        self._period, self._rate = lr_range_test_step_size, lr_range_test_step_rate
        self._staircase = lr_range_test_staircase
        super().__init__(optimizer, last_batch_iteration)

    def rates(self, updates: int) -> list[float]:
        periods = updates // self._period if self._staircase else updates / self._period
        return [low * (1 + self._rate * periods) for low in self._lows]


SCHEDULES = (WarmupLR, WarmupDecayLR, WarmupCosineLR, OneCycle, LRRangeTest)

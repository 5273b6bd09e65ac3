"""The algorithms that have fused kernels: the state that each keeps, and the scalars of one update."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Group = Mapping[str, Any]


class AdamScalars(NamedTuple):
    gradient_factor: float
    l2: float
    decay: float
    gain1: float
    beta2: float
    gain2: float
    step_size: float
    root_correction2: float
    eps: float


class AdagradScalars(NamedTuple):
    gradient_factor: float
    l2: float
    rate: float
    eps: float


class SgdScalars(NamedTuple):
    gradient_factor: float
    l2: float
    rate: float
    momentum: float
    gain: float
    nesterov: float


class LionScalars(NamedTuple):
    gradient_factor: float
    decay: float
    rate: float
    beta1: float
    gain1: float
    beta2: float
    gain2: float


Scalars = AdamScalars | AdagradScalars | SgdScalars | LionScalars


def _adam(group: Group, step: int, factor: float) -> AdamScalars:
    rate, (beta1, beta2) = float(group["lr"]), map(float, group["betas"])
    correction1, correction2 = (1 - beta**step if group.get("bias_correction", True) else 1 for beta in (beta1, beta2))
    decoupled = group.get("decoupled_weight_decay", True)  # bitsandbytes has no such option, and always decouples
    l2, decay = (0, 1 - rate * group["weight_decay"]) if decoupled else (group["weight_decay"], 1)
    return AdamScalars(
        factor, l2, decay, 1 - beta1, beta2, 1 - beta2, rate / correction1, math.sqrt(correction2), group["eps"]
    )


def _adagrad(group: Group, step: int, factor: float) -> AdagradScalars:
    rate = float(group["lr"]) / (1 + (step - 1) * group.get("lr_decay", 0))
    return AdagradScalars(factor, group["weight_decay"], rate, group["eps"])


def _sgd(group: Group, step: int, factor: float) -> SgdScalars:
    gain = 1 if step == 1 else 1 - group["dampening"]
    return SgdScalars(
        factor, float(group["weight_decay"]), float(group["lr"]), group["momentum"], gain, group["nesterov"]
    )


def _lion(group: Group, _step: int, factor: float) -> LionScalars:
    rate, (beta1, beta2) = float(group["lr"]), group["betas"]
    return LionScalars(factor, 1 - rate * group["weight_decay"], rate, beta1, 1 - beta1, beta2, 1 - beta2)


@dataclass(frozen=True)
class Algorithm:
    """State is kept under the names that the user's optimizer gives it, so either can go on from the other."""

    name: str
    scalars: Callable[[Group, int, float], Scalars]
    moments: tuple[str, ...]
    step_kept_as: Literal["tensor", "int"] | None

    def moments_of(self, group: Group) -> tuple[str, ...]:
        return () if self.name == "SGD" and group["momentum"] == 0 else self.moments


ADAM = Algorithm("Adam", _adam, ("exp_avg", "exp_avg_sq"), "tensor")
ADAGRAD = Algorithm("Adagrad", _adagrad, ("sum",), "tensor")
SGD = Algorithm("SGD", _sgd, ("momentum_buffer",), None)
LION = Algorithm("Lion", _lion, ("exp_avg",), None)

"""The optimizers and schedulers that a config may name, and their arguments, known without importing torch."""

import difflib
import functools
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from shardwise.config.findings import Findings, shown
from shardwise.config.value_types import (
    ANY_CASE,
    AS_NUMBER,
    Amount,
    Count,
    Flag,
    Number,
    PositiveAmount,
    PositiveCount,
    Whole,
)

_TORCH = "maximize foreach differentiable"
_ADAM = f"lr betas eps weight_decay amsgrad adam_w_mode torch_adam bias_correction {_TORCH} capturable fused"
_WARMUP = "warmup_num_steps warmup_type last_batch_iteration"
_MOMENTUM = "cycle_momentum base_momentum max_momentum"

# A star marks an argument that has no default.
_SIGNATURES = {
    "optimizer": {
        "Adam": _ADAM,
        "AdamW": _ADAM,
        "Lion": "lr betas weight_decay",
        "Lamb": "lr betas eps weight_decay bias_correction eps_inside_sqrt max_coeff min_coeff",
        "Muon": "lr muon_lr adam_lr momentum weight_decay ns_method betas eps",
        "SGD": f"lr momentum dampening weight_decay nesterov {_TORCH} fused",
        "Adagrad": f"lr lr_decay weight_decay initial_accumulator_value eps {_TORCH} fused",
        "Adafactor": "lr beta2_decay eps d weight_decay foreach maximize",
        "Adadelta": f"lr rho eps weight_decay {_TORCH} capturable",
        "Adamax": f"lr betas eps weight_decay {_TORCH} capturable",
        "ASGD": f"lr lambd alpha t0 weight_decay {_TORCH} capturable",
        "NAdam": f"lr betas eps weight_decay momentum_decay decoupled_weight_decay {_TORCH} capturable",
        "RAdam": f"lr betas eps weight_decay decoupled_weight_decay {_TORCH} capturable",
        "RMSprop": f"lr alpha eps weight_decay momentum centered {_TORCH} capturable",
        "Rprop": f"lr etas step_sizes {_TORCH} capturable",
    },
    "scheduler": {
        "WarmupLR": f"warmup_min_lr warmup_max_lr {_WARMUP}",
        "WarmupDecayLR": f"total_num_steps* warmup_min_lr warmup_max_lr {_WARMUP}",
        "WarmupCosineLR": f"total_num_steps* warmup_min_ratio cos_min_ratio {_WARMUP}",
        "OneCycle": "cycle_min_lr* cycle_max_lr* decay_lr_rate cycle_first_step_size cycle_second_step_size "
        "cycle_first_stair_count cycle_second_stair_count decay_step_size cycle_momentum cycle_min_mom cycle_max_mom "
        "decay_mom_rate last_batch_iteration",
        "LRRangeTest": "lr_range_test_min_lr lr_range_test_step_size lr_range_test_step_rate lr_range_test_staircase "
        "last_batch_iteration",
        "ConstantLR": "factor total_iters last_epoch",
        "LinearLR": "start_factor end_factor total_iters last_epoch",
        "StepLR": "step_size* gamma last_epoch",
        "MultiStepLR": "milestones* gamma last_epoch",
        "ExponentialLR": "gamma* last_epoch",
        "PolynomialLR": "total_iters power last_epoch",
        "CosineAnnealingLR": "T_max* eta_min last_epoch",
        "CosineAnnealingWarmRestarts": "T_0* T_mult eta_min last_epoch",
        "CyclicLR": f"base_lr* max_lr* step_size_up step_size_down mode gamma scale_mode {_MOMENTUM} last_epoch",
        "OneCycleLR": f"max_lr* total_steps epochs steps_per_epoch pct_start anneal_strategy {_MOMENTUM} div_factor "
        "final_div_factor three_phase last_epoch",
        "ReduceLROnPlateau": "mode factor patience threshold threshold_mode cooldown min_lr eps",
    },
}
ARGUMENTS = {
    block: {kind: {name.rstrip("*"): name.endswith("*") for name in names.split()} for kind, names in kinds.items()}
    for block, kinds in _SIGNATURES.items()
}
"""Block, type, argument: whether it is required."""

REFUSED_OPTIMIZERS = {
    **dict.fromkeys(["OneBitAdam", "ZeroOneAdam"], "use Adam, which communicates exactly"),
    "OneBitLamb": "use Lamb, which communicates exactly",
    **dict.fromkeys(["MuAdam", "MuAdamW", "MuSGD"], "build it with mup, and pass it to initialize"),
    "LBFGS": "the engine offers no closures; use Adam or SGD",
    "SparseAdam": "gradients are dense here; use Adam",
}

_Beta = Annotated[float, Field(ge=0, lt=1), AS_NUMBER]
_Fraction = Annotated[float, Field(ge=0, le=1), AS_NUMBER]
# Whatever is not listed is a number that is not negative.
_TYPES: dict[str, Any] = {
    f"{_TORCH} capturable fused amsgrad adam_w_mode torch_adam bias_correction eps_inside_sqrt nesterov centered "
    "decoupled_weight_decay cycle_momentum lr_range_test_staircase three_phase": Flag,
    "warmup_num_steps cycle_second_step_size cycle_first_stair_count cycle_second_stair_count decay_step_size "
    "total_iters step_size_down patience cooldown": Count,
    "cycle_first_step_size lr_range_test_step_size step_size T_max T_0 T_mult step_size_up total_steps epochs "
    "steps_per_epoch": PositiveCount,
    "last_batch_iteration last_epoch": Whole,
    "lr_range_test_step_rate": Number,
    "beta2_decay": Annotated[Number, Field(le=0)],
    "d": Annotated[Number, Field(ge=1)],
    "rho factor end_factor pct_start": _Fraction,
    "start_factor": Annotated[_Fraction, Field(gt=0)],
    "ReduceLROnPlateau.factor": _Beta,
    "div_factor final_div_factor": PositiveAmount,
    "warmup_min_lr warmup_max_lr cycle_min_lr cycle_max_lr cycle_min_mom cycle_max_mom lr_range_test_min_lr base_lr "
    "max_lr min_lr base_momentum max_momentum": Amount | list[Amount],
    "betas": tuple[_Beta, _Beta],
    "etas": tuple[Annotated[_Beta, Field(gt=0)], Annotated[Number, Field(gt=1)]],
    "step_sizes": tuple[Amount, Amount],
    "Adafactor.eps": tuple[Amount | None, Amount],
    "milestones": list[Count],
    "ns_method": Annotated[Literal["gram", "standard"], ANY_CASE],
    "CyclicLR.mode": Annotated[Literal["triangular", "triangular2", "exp_range"], ANY_CASE],
    "ReduceLROnPlateau.mode": Annotated[Literal["min", "max"], ANY_CASE],
    "anneal_strategy": Annotated[Literal["cos", "linear"], ANY_CASE],
    "threshold_mode": Annotated[Literal["rel", "abs"], ANY_CASE],
    "warmup_type scale_mode": Annotated[str, ANY_CASE],
}


@functools.cache
def argument_type(kind: str, name: str) -> TypeAdapter[Any]:
    by_name = {name: value for names, value in _TYPES.items() for name in names.split()}
    return TypeAdapter(by_name.get(f"{kind}.{name}", by_name.get(name, Amount)))


def closest(word: str, choices: Iterable[str], cutoff: float = 0.8) -> str | None:
    by_lower = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word[:100].strip().lower().replace("-", "_"), by_lower, 1, cutoff)
    return by_lower[matches[0]] if matches else None


def typed_arguments(block: str, spec: Mapping[str, Any], awaited: Iterable[str], findings: Findings) -> dict[str, Any]:
    """An optimizer or a scheduler block with its type spelt as here, and each argument of the right type."""
    kind = _kind(block, spec["type"], findings)
    if kind is None:
        return {"type": spec["type"]}
    known, typed = ARGUMENTS[block][kind], {}
    for name, value in spec["params"].items():
        key = f"{block}.params.{name}"
        if name not in known:
            guess = {"learning_rate": "lr", "epsilon": "eps"}.get(name) or closest(name, known, 0.7)
            advice = f"did you mean {guess}?" if guess in known else f"it takes {', '.join(known)}"
            findings.add("error", key, f"is not an argument of {kind}; {advice}")
        elif value is not None:
            try:
                typed[name] = argument_type(kind, name).validate_python(value)
            except ValidationError as error:
                findings.add("error", key, f"{wording(error.errors()[0])} (got {shown(value)})")
    for name, required in known.items():
        if required and spec["params"].get(name) is None and f"{block}.params.{name}" not in awaited:
            findings.add("error", f"{block}.params", f"{kind} needs {name}")
    return {"type": kind, "params": typed}


def wording(problem: Mapping[str, Any]) -> str:
    """One of pydantic's complaints, in the form of ours."""
    if problem["type"] == "missing":
        return "is missing" if isinstance(problem["loc"][-1], str) else "has too few values"
    message: str = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return message.replace("valid tuple", "list").replace("a valid dictionary", "an object")


def _kind(block: str, written: str, findings: Findings) -> str | None:
    key, kinds = f"{block}.type", ARGUMENTS[block]
    refused = REFUSED_OPTIMIZERS if block == "optimizer" else {}
    kind = next((kind for kind in (*kinds, *refused) if kind.lower() == written.strip().lower()), None)
    if kind in kinds:
        return kind
    if kind:
        findings.add("error", key, f"{kind} is not supported; {refused[kind]}")
    else:
        guess = closest(written, kinds, 0.7)
        advice = f"did you mean {guess}?" if guess else f"use one of {', '.join(kinds)}, or pass one to initialize"
        findings.add("error", key, f"{shown(written)} is not supported; {advice}")
    return None

"""Values that a config leaves to its caller by writing "auto"."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardwise.config.findings import Findings, shown
from shardwise.config.foreign import current_name
from shardwise.config.named import closest
from shardwise.config.schema import FIELDS

TOTAL, MICRO, ACCUMULATION = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
BATCH_KEYS = (TOTAL, MICRO, ACCUMULATION)
_LR, _PEAK_LR = "optimizer.params.lr", "scheduler.params.warmup_max_lr"
_HALVES = {"fp16.enabled": "float16", "bf16.enabled": "bfloat16"}
_ZERO = "zero_optimization."

# Here "auto" is a setting of its own: ask the model, or the CPU.
_AUTO_IS_A_VALUE = {
    "data_types.keep_in_fp32_modules",
    "shardwise.cpu_fp32_matmul",
    *(f"expert_parallel.{key}" for key in ("top_k", "score_func", "score_apply", "routed_scaling_factor")),
}

# Trainer's formulas: factor x hidden size ** power.
_FROM_HIDDEN_SIZE = {
    f"{_ZERO}reduce_bucket_size": (1, 2),
    f"{_ZERO}stage3_prefetch_bucket_size": (0.9, 2),
    f"{_ZERO}stage3_param_persistence_threshold": (10, 1),
}
# What Trainer gives when its own arguments are left alone, and our defaults for what only tunes.
_DEFAULTS: dict[str, Any] = {
    "optimizer.params.betas": [0.9, 0.999],
    "optimizer.params.eps": 1e-8,
    "optimizer.params.weight_decay": 0.0,
    "pipeline.stages": 0,
    "scheduler.params.warmup_min_lr": 0.0,
    "scheduler.params.warmup_min_ratio": 0.0,
    **{
        name: FIELDS[name].default
        for name in FIELDS
        if name.startswith(f"{_ZERO}stage3_")
        or name.endswith(("bucket_size", "buffer_size", "buffer_count", "pin_memory"))
        or name in ("gradient_clipping", "steps_per_print", "shardwise.tile_size")
    },
}
SOURCES = {
    TOTAL: "the other two batch keys and the number of ranks",
    MICRO: f"{TOTAL} and the number of ranks",
    ACCUMULATION: "the other two batch keys, else 1",
    **{name: f"whether the model's weights are in {dtype}" for name, dtype in _HALVES.items()},
    _LR: "the optimizer passed to initialize, else warmup_max_lr",
    _PEAK_LR: "the optimizer's lr",
    **{name: f"the default, {value}" for name, value in _DEFAULTS.items() if value is not None},
    **{name: "the default" for name, value in _DEFAULTS.items() if value is None},
    **{
        name: f"{factor} x the model's hidden size{' squared' if power == 2 else ''}, else the default"
        for name, (factor, power) in _FROM_HIDDEN_SIZE.items()
    },
}
"""Where a value comes from if the caller supplies none, in words."""


@dataclass(frozen=True)
class Caller:
    """What the script knows that the config does not."""

    supplied: Mapping[str, Any] = field(default_factory=dict)
    """By dotted name or its last part. "fp16", "bf16" and "hidden_size" are understood too."""
    world_size: int | None = None
    hidden_size: int | None = None
    dtype: str | None = None
    optimizer_groups: list[dict[str, Any]] | None = None
    """The settings of an optimizer that replaces the config's."""
    has_scheduler: bool = False


def auto_keys(config: Mapping[str, Any]) -> Iterator[str]:
    """The dotted names of the keys that still await a value."""
    return (name for name, value in flattened(config) if _is_auto(name, value))


def fill_auto(config: Mapping[str, Any], values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A copy of the config in which each "auto" that `values` has a dotted name for is replaced."""
    filled = {}
    for key, value in config.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            filled[key] = fill_auto(value, values, f"{name}.")
        elif _is_auto("", value):
            filled[key] = values.get(name, values.get(current_name(name), value))
        else:
            filled[key] = value
    return filled


def flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def resolve_auto(config: Mapping[str, Any], caller: Caller, findings: Findings) -> dict[str, Any]:
    """Values for as many as possible of the keys that are "auto", and for batch keys that only the caller has.

    Batch keys that follow from the others are left to `solve_batch_sizes`.
    """
    written = dict(flattened(config))
    wanted = [name for name, value in written.items() if _is_auto(name, value)]
    supplied = _supplied_values(caller.supplied, written, wanted, findings)
    known = {name: value for name, value in written.items() if name not in wanted} | supplied
    inferred = _DEFAULTS | _from_model(caller, known, findings) | _from_optimizer(caller, known)
    return {name: inferred[name] for name in wanted if name in inferred} | supplied


def short_name(name: str) -> str:
    return name.removesuffix(".enabled").rpartition(".")[2]


def _is_auto(name: str, value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto" and name not in _AUTO_IS_A_VALUE


def _supplied_values(
    supplied: Mapping[str, Any], written: Mapping[str, Any], wanted: list[str], findings: Findings
) -> dict[str, Any]:
    open_names = [*wanted, *(name for name in BATCH_KEYS if name not in written)]
    values = {}
    for given, value in supplied.items():
        if given == "hidden_size" or value is None:
            continue
        names = [name for name in open_names if given in (name, short_name(name))]
        values.update(dict.fromkeys(names, value))
        fixed = [item for name, item in written.items() if given in (name, short_name(name))]
        if not names and given == "lr" and _PEAK_LR in wanted and not fixed:
            values.setdefault(_PEAK_LR, value)
        elif not names and shown(value) not in map(shown, fixed):
            guess = closest(str(given), map(short_name, open_names))
            cause = f"the config says {shown(fixed[0])}" if fixed else 'the config has no "auto" of that name'
            advice = f"; did you mean {guess}?" if guess and not fixed else ""
            findings.add("warning", f"auto[{shown(given)}]", f"{shown(value)} is not used: {cause}{advice}")
    return values


def _from_model(caller: Caller, known: Mapping[str, Any], findings: Findings) -> dict[str, Any]:
    chosen = any(shown(known.get(name)).strip("'").lower() in ("true", "1") for name in (*_HALVES, "amp.enabled"))
    values: dict[str, Any] = {name: not chosen and caller.dtype == dtype for name, dtype in _HALVES.items()}
    hidden = caller.supplied.get("hidden_size", caller.hidden_size)
    if isinstance(hidden, int) and hidden > 0:
        values |= {name: round(factor * hidden**power) for name, (factor, power) in _FROM_HIDDEN_SIZE.items()}
    elif hidden is not None:
        findings.add("error", "auto['hidden_size']", f"must be a positive whole number (got {shown(hidden)})")
    return values


def _from_optimizer(caller: Caller, known: Mapping[str, Any]) -> dict[str, Any]:
    if caller.optimizer_groups is None:
        rate = known.get(_LR, known.get(_PEAK_LR))
        return {} if rate is None else {_LR: rate, _PEAK_LR: rate}
    first = caller.optimizer_groups[0] if caller.optimizer_groups else {}
    values = {f"optimizer.params.{name}": value for name, value in first.items()}
    rates = [group.get("lr") for group in caller.optimizer_groups]
    if rates and None not in rates:
        values[_PEAK_LR] = rates[0] if len(set(rates)) == 1 else rates
    return values

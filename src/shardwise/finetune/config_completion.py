"""Complete a DeepSpeed config from the flags and the model."""

import copy
import logging
import math
from collections.abc import Mapping
from typing import Any

import torch

from shardwise.config.auto import ACCUMULATION, BATCH_KEYS, MICRO, TOTAL, Caller, fill_auto
from shardwise.config.batch import data_parallel_size, solve_batch_sizes
from shardwise.config.schema import Config, NamedWithParams
from shardwise.config.shards import shard_sizes
from shardwise.config.validation import review_config
from shardwise.errors import ConfigError
from shardwise.finetune.job import Options, Plan
from shardwise.optim.from_config import build_optimizer, build_scheduler

logger = logging.getLogger(__name__)

_RATE, _PEAK, _WARMUP = "optimizer.params.lr", "scheduler.params.warmup_max_lr", "scheduler.params.warmup_num_steps"
_KEEP = "shardwise.keep_last_checkpoints"
# The last step of an epoch can leave a rank idle, and the loop leaves the counting of micro-batches to the engine.
_ALWAYS_ON = ("shardwise.rank_agreement", "managed_gradient_accumulation")
_SCHEDULE_LENGTHS = ("total_num_steps", "total_steps", "T_max")
_USUAL_WARMUP = 1000  # DeepSpeed's, for a warm-up scheduler that names none
_CHECKPOINTS_KEPT = 2
_USUAL_MICRO_BATCH = 8
_USUAL_RATE = 5e-5
_USUAL_LORA_RATE = 2e-4


def settle(
    given: Mapping[str, Any],
    options: Options,
    *,
    nproc: int,
    examples: int,
    hidden_size: int,
    stored_dtype: str,
    examples_per_step: int | None = None,
) -> tuple[dict[str, Any], Plan]:
    """A resumed run gives `examples_per_step`, which then holds on any number of ranks."""
    config = copy.deepcopy(dict(given))
    groups = _sequence_groups(config, nproc)
    _apply_batch_flags(config, options, groups)
    _apply_precision(config, options.precision)
    _apply_rate_flags(config, options)
    for key in _ALWAYS_ON:
        if _get(config, key) is not None:
            _override(config, key, True, "finetune")
    if _get(config, _KEEP) is None:
        _override(config, _KEEP, _CHECKPOINTS_KEPT, "finetune")
    plan = _plan(options, examples, _settle_batch(config, groups, examples_per_step))
    ours = {_WARMUP: 0, **{f"scheduler.params.{name}": plan.steps for name in _SCHEDULE_LENGTHS}}
    rate = _USUAL_LORA_RATE if options.lora else _USUAL_RATE
    config = fill_auto(config, ours if _is_set(_get(config, _PEAK)) else {**ours, _RATE: rate})
    review = review_config(config, Caller(world_size=nproc, hidden_size=hidden_size, dtype=stored_dtype))
    if review.awaited and not review.errors:
        raise ConfigError(f'finetune has no value for "auto" at {", ".join(review.awaited)}; write one in the config')
    settings = review.accept(quiet=True)
    _try_out(settings, nproc)
    if settings.scheduler:
        _check_schedule(settings.scheduler, plan.steps)
    return fill_auto(config, review.resolved), plan


def _sequence_groups(config: dict[str, Any], nproc: int) -> int:
    """How many different batches the ranks work on at once."""
    sizes: dict[str, Any] = {
        key: config[key] for key in ("sequence_parallel_size", "data_parallel_size") if key in config
    }
    config.pop("data_parallel_size", None)  # with it, the engine would leave cutting the sequences to us
    return data_parallel_size(review_config(sizes).accept(quiet=True), nproc)


def _apply_batch_flags(config: dict[str, Any], options: Options, nproc: int) -> None:
    """One flag leaves the config's total as it is. Both together set it."""
    flags = {MICRO: ("--batch-size", options.batch_size), ACCUMULATION: ("--accumulation", options.accumulation)}
    if options.batch_size and options.accumulation:
        _override(config, TOTAL, options.batch_size * options.accumulation * nproc, "--batch-size with --accumulation")
    for (key, (flag, value)), other in zip(flags.items(), reversed(flags), strict=True):
        if not value:
            continue
        is_fixed = all(_is_set(config.get(name)) for name in (BATCH_KEYS if key == MICRO else (TOTAL, MICRO)))
        if is_fixed and config.get(key) != value and not flags[other][1]:
            logger.warning("%s changes %s, so that %s stays %s", flag, other, TOTAL, config[TOTAL])
            del config[other]
        _override(config, key, value, flag)


def _apply_precision(config: dict[str, Any], precision: str | None) -> None:
    if precision is None:
        return
    if _get(config, "torch_autocast.enabled"):
        _override(config, "torch_autocast.enabled", False, "--precision")
    _override(config, "fp16.enabled", precision == "fp16", "--precision")
    _override(config, f"{'bfloat16' if 'bfloat16' in config else 'bf16'}.enabled", precision == "bf16", "--precision")


def _apply_rate_flags(config: dict[str, Any], options: Options) -> None:
    if not config.get("optimizer"):
        config["optimizer"] = {"type": "AdamW", "params": {"lr": "auto"}}
    if options.warmup_steps and not config.get("scheduler"):
        config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_type": "linear"}}
    if _get(config, _RATE) is None:
        _override(config, _RATE, "auto", "finetune")
    kind = _get(config, "scheduler.type")
    spelt = str(kind).strip().lower()
    if spelt == "warmupdecaylr" and _get(config, _PEAK) is None and not _is_set(_get(config, _RATE)):
        _override(config, _PEAK, "auto", "finetune")  # left out, it would be 0.001
    if options.lr is not None:
        if any(_is_set(_get(config, f"optimizer.params.{name}")) for name in ("muon_lr", "adam_lr")):
            raise ConfigError("--lr would not set the rate, as the config's optimizer has muon_lr or adam_lr")
        if spelt in ("onecycle", "lrrangetest", "onecyclelr", "cycliclr"):
            raise ConfigError(f"--lr would have no effect, as the config's {kind} scheduler sets its own rates")
        _override(config, _RATE, options.lr, "--lr")
        if spelt in ("warmuplr", "warmupdecaylr"):
            _override(config, _PEAK, options.lr, "--lr")
    if options.warmup_steps is not None and kind:
        if not spelt.startswith("warmup"):
            raise ConfigError(f"--warmup-steps would have no effect on the config's {kind} scheduler")
        _override(config, _WARMUP, options.warmup_steps, "--warmup-steps")


def _settle_batch(config: dict[str, Any], nproc: int, examples_per_step: int | None) -> int:
    for key in BATCH_KEYS:
        if not _is_set(config.get(key)):
            config.pop(key, None)
    sizes = review_config({key: value for key, value in config.items() if key in BATCH_KEYS}).accept(quiet=True)
    total, micro = sizes.train_batch_size, sizes.train_micro_batch_size_per_gpu
    if examples_per_step:
        share = math.ceil(examples_per_step / nproc)
        config[MICRO] = micro = min(share, micro or _USUAL_MICRO_BATCH)
        config[ACCUMULATION] = math.ceil(share / micro)
        config.pop(TOTAL, None)
        return examples_per_step
    if not micro and not (total and sizes.gradient_accumulation_steps):
        share = total // nproc if total else 0
        micro = max(size for size in range(1, _USUAL_MICRO_BATCH + 1) if share % size == 0)
    batch = solve_batch_sizes(sizes.model_copy(update={MICRO: micro}), nproc)
    config.update({TOTAL: batch.total, MICRO: batch.micro, ACCUMULATION: batch.accumulation})
    return batch.total


def _plan(options: Options, examples: int, examples_per_step: int) -> Plan:
    per_epoch = math.ceil(examples / examples_per_step)
    steps = (options.epochs or 1) * per_epoch
    if options.max_steps and (options.max_steps < steps or not options.epochs):
        return Plan(examples_per_step, per_epoch, options.max_steps, cut_short=True)
    return Plan(examples_per_step, per_epoch, steps, cut_short=False)


def _try_out(settings: Config, nproc: int) -> None:
    """Raise now what `initialize` would raise on every rank."""
    shard_sizes(settings.zero_optimization, nproc)
    assert settings.optimizer
    stand_in = torch.nn.Linear(2, 2, bias=False)
    optimizer = build_optimizer(settings.optimizer, list(stand_in.parameters()), stand_in)
    if settings.scheduler:
        build_scheduler(settings.scheduler, optimizer)


def _check_schedule(spec: NamedWithParams, steps: int) -> None:
    """A schedule is often written for another run's length."""
    kind, params = spec.type, spec.params
    if kind == "ReduceLROnPlateau":
        raise ConfigError(f"finetune has no metric to give {kind} at each step; use WarmupDecayLR or WarmupCosineLR")
    length = next((params[name] for name in _SCHEDULE_LENGTHS if name in params), None)
    if kind == "OneCycleLR":
        length = length or params["epochs"] * params["steps_per_epoch"]
        if length < steps:  # torch would raise there, and the run would be lost
            raise ConfigError(f'{kind} ends after {length} steps, but the run has {steps}; set total_steps to "auto"')
    if length is not None and length < steps:
        logger.warning('the rate decays fully by step %d of %d; "auto" fits the schedule to the run', length, steps)
    if kind.startswith("Warmup") and (warmup := params.get("warmup_num_steps", _USUAL_WARMUP)) > steps:
        logger.warning("the run ends after %d of its %d warm-up steps; see --warmup-steps", steps, warmup)


def _is_set(value: Any) -> bool:
    return value is not None and str(value).strip().lower() != "auto"


def _get(config: Any, key: str) -> Any:
    for part in key.split("."):
        config = config.get(part) if isinstance(config, Mapping) else None
    return config


def _override(config: dict[str, Any], key: str, value: Any, source: str) -> None:
    *path, last = key.split(".")
    for part in path:
        if config.get(part) is None:
            config[part] = {}
        config = config[part]
        if not isinstance(config, dict):
            raise ConfigError(f"{part} in the config must be an object, not {config!r}")
    if _is_set(config.get(last)) and config[last] != value:
        logger.warning("%s sets %s to %s, in place of the config's %s", source, key, value, config[last])
    config[last] = value

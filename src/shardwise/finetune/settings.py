"""Complete a DeepSpeed config from the flags and the model."""

import copy
import logging
import math
from collections.abc import Mapping
from typing import Any

from shardwise.config.auto import fill_auto
from shardwise.config.batch import solve_batch_sizes
from shardwise.config.validation import validate_config
from shardwise.errors import ConfigError
from shardwise.finetune.job import Options, Plan

logger = logging.getLogger(__name__)

_TOTAL, _MICRO, _ACCUMULATION = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
_RATE, _PEAK, _WARMUP = "optimizer.params.lr", "scheduler.params.warmup_max_lr", "scheduler.params.warmup_num_steps"
_USUAL_MICRO_BATCH = 8
_USUAL_RATE = 5e-5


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
    if options.batch_size:
        _override(config, _MICRO, options.batch_size, "--batch-size")
    _apply_rate_flags(config, options)
    if _get(config, "shardwise.rank_agreement") is False:  # the last step of an epoch can leave a rank idle
        _override(config, "shardwise.rank_agreement", True, "finetune")
    config = {
        key: value for key, value in config.items() if key not in (_TOTAL, _MICRO, _ACCUMULATION) or _is_set(value)
    }
    examples_per_step = _settle_batch(config, nproc, examples_per_step)
    plan = _plan(options, examples, examples_per_step)
    return fill_auto(config, _auto_values(config, plan, hidden_size, stored_dtype)), plan


def _apply_rate_flags(config: dict[str, Any], options: Options) -> None:
    if not config.get("optimizer"):
        config["optimizer"] = {"type": "AdamW", "params": {"lr": "auto"}}
    if options.warmup_steps and not config.get("scheduler"):
        config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_type": "linear"}}
    if _get(config, _RATE) is None:
        _override(config, _RATE, "auto", "finetune")
    kind = _get(config, "scheduler.type")
    if options.lr is not None:
        if str(kind).lower() in ("onecycle", "lrrangetest", "onecyclelr", "cycliclr"):
            raise ConfigError(f"--lr would have no effect, as the config's {kind} scheduler sets its own rates")
        _override(config, _RATE, options.lr, "--lr")
        if str(kind).lower() in ("warmuplr", "warmupdecaylr"):
            _override(config, _PEAK, options.lr, "--lr")
    if options.warmup_steps is not None and kind:
        if not str(kind).lower().startswith("warmup"):
            raise ConfigError(f"--warmup-steps would have no effect on the config's {kind} scheduler")
        _override(config, _WARMUP, options.warmup_steps, "--warmup-steps")


def _settle_batch(config: dict[str, Any], nproc: int, examples_per_step: int | None) -> int:
    sizes = validate_config({key: config[key] for key in (_TOTAL, _MICRO, _ACCUMULATION) if key in config}, quiet=True)
    total, micro = sizes.train_batch_size, sizes.train_micro_batch_size_per_gpu
    if examples_per_step:
        share = math.ceil(examples_per_step / nproc)
        config[_MICRO] = micro = min(share, micro or _USUAL_MICRO_BATCH)
        config[_ACCUMULATION] = math.ceil(share / micro)
        config.pop(_TOTAL, None)
        return examples_per_step
    if not micro and not (total and sizes.gradient_accumulation_steps):
        share = total // nproc if total else 0
        micro = max(size for size in range(1, _USUAL_MICRO_BATCH + 1) if share % size == 0)
    batch = solve_batch_sizes(sizes.model_copy(update={_MICRO: micro}), nproc)
    config.update({_TOTAL: batch.total, _MICRO: batch.micro, _ACCUMULATION: batch.accumulation})
    return batch.total


def _plan(options: Options, examples: int, examples_per_step: int) -> Plan:
    per_epoch = math.ceil(examples / examples_per_step)
    epochs = options.epochs or math.ceil((options.max_steps or 1) / per_epoch)
    steps = min(epochs * per_epoch, options.max_steps or epochs * per_epoch)
    return Plan(examples_per_step, per_epoch, steps, cut_short=steps < epochs * per_epoch)


def _auto_values(config: Mapping[str, Any], plan: Plan, hidden_size: int, stored_dtype: str) -> dict[str, Any]:
    rate = next((value for key in (_RATE, _PEAK) if _is_set(value := _get(config, key))), _USUAL_RATE)
    switches = ("fp16.enabled", "bf16.enabled", "bfloat16.enabled", "torch_autocast.enabled", "amp.enabled")
    half = None if any(str(_get(config, key)).lower() == "true" for key in switches) else stored_dtype
    return {
        **dict.fromkeys(switches, False),
        "fp16.enabled": half == "float16",
        "bf16.enabled": half == "bfloat16",
        "bfloat16.enabled": half == "bfloat16",
        "gradient_clipping": 1.0,
        _RATE: rate,
        "optimizer.params.betas": [0.9, 0.999],
        "optimizer.params.eps": 1e-8,
        "optimizer.params.weight_decay": 0.0,
        _PEAK: rate,
        _WARMUP: 0,
        "scheduler.params.warmup_min_lr": 0.0,
        "scheduler.params.warmup_min_ratio": 0.0,
        "scheduler.params.total_num_steps": plan.steps,
        "zero_optimization.reduce_bucket_size": hidden_size**2,
        "zero_optimization.stage3_prefetch_bucket_size": int(0.9 * hidden_size**2),
        "zero_optimization.stage3_param_persistence_threshold": 10 * hidden_size,
    }


def _is_set(value: Any) -> bool:
    return value is not None and value != "auto"


def _get(config: Any, key: str) -> Any:
    for part in key.split("."):
        config = config.get(part) if isinstance(config, Mapping) else None
    return config


def _override(config: dict[str, Any], key: str, value: Any, source: str) -> None:
    *path, last = key.split(".")
    for part in path:
        config = config.setdefault(part, {})
        if not isinstance(config, dict):
            raise ConfigError(f"{part} in the config must be an object, not {config!r}")
    if _is_set(config.get(last)) and config[last] != value:
        logger.warning("%s sets %s to %s, in place of the config's %s", source, key, value, config[last])
    config[last] = value

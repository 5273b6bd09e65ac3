"""The engine's config for one run of Lightning's Trainer."""

from collections.abc import Mapping
from typing import Any

from shardwise.config.reading import read_config
from shardwise.errors import ConfigError
from shardwise.integrations.strategies.framework_config import block_of, is_open, require, without_training

_HALVES = {"16-mixed": "fp16", "16-true": "fp16", "bf16-mixed": "bf16", "bf16-true": "bf16"}
_PLAIN_PLUGINS = {"Precision", "HalfPrecision", "MixedPrecision", "DeepSpeedPrecision", "ShardwisePrecision"}
_HOOKS_OF_THE_ENGINE = {
    "backward": "the engine runs backward itself, with the loss scale",
    "configure_gradient_clipping": "gradients are clipped inside the update; use Trainer(gradient_clip_val=...)",
}


def config_for(trainer: Any, given: Mapping[str, Any], fp16_defaults: Mapping[str, Any]) -> dict[str, Any]:
    config = read_config(given)
    _add_precision(config, trainer.precision_plugin, fp16_defaults)
    if trainer.state.fn != "fit":
        return without_training(config)
    count, limit = trainer.accumulate_grad_batches, trainer.gradient_clip_val
    require(config, "gradient_accumulation_steps", count, f"the Trainer's accumulate_grad_batches is {count}")
    if is_open(config, "train_micro_batch_size_per_gpu") and is_open(config, "train_batch_size"):
        config["train_micro_batch_size_per_gpu"] = 1  # it only counts samples, and Lightning makes the batches
    if trainer.gradient_clip_algorithm == "value":
        raise ConfigError('gradients can be clipped by norm only; remove gradient_clip_algorithm="value"')
    if limit is not None or is_open(config, "gradient_clipping"):
        require(config, "gradient_clipping", limit or 0, f"the Trainer's gradient_clip_val is {limit}")
    return config


def refuse_overridden_hooks(module: Any, base: type) -> None:
    """They would look for gradients on the parameters, find none, and do nothing."""
    for name, reason in _HOOKS_OF_THE_ENGINE.items():
        if getattr(type(module), name) is not getattr(base, name):
            raise ConfigError(f"{type(module).__name__} overrides {name}, but {reason}")


def _add_precision(config: dict[str, Any], plugin: Any, fp16_defaults: Mapping[str, Any]) -> None:
    if type(plugin).__name__ not in _PLAIN_PLUGINS:
        raise ConfigError(
            f"the engine handles precision itself, and cannot work through {type(plugin).__name__}; "
            f"set the Trainer's precision to one of 32-true, {', '.join(_HALVES)}"
        )
    half = _HALVES.get(plugin.precision)
    if "bfloat16" in config:
        config.setdefault("bf16", config.pop("bfloat16"))
    if half == "fp16":
        config.setdefault("fp16", dict(fp16_defaults))
    for name in ("fp16", "bf16"):
        # 32-true is also what a Trainer says when it was told nothing, so it overrules no config.
        if half or is_open(block_of(config, name), "enabled"):
            require(config, f"{name}.enabled", name == half, f"the Trainer's precision is {plugin.precision}")

"""Write into a config what a framework's own settings say."""

from typing import Any

from pydantic import TypeAdapter, ValidationError

from shardwise.config.value_types import AmountOrInfinity, Flag
from shardwise.errors import ConfigError


def is_open(block: dict[str, Any], key: str) -> bool:
    return block.get(key) is None or str(block[key]).strip().lower() == "auto"


def require(config: dict[str, Any], name: str, value: float, source: str) -> None:
    """Set the key of this dotted name. If the config gives another value, neither may win unnoticed."""
    *parents, key = name.split(".")
    block = config
    for parent in parents:
        block = block_of(block, parent)
    if not is_open(block, key) and not _means(block[key], value):
        raise ConfigError(f"the config sets {name} to {block[key]!r}, but {source}; remove one of the two")
    block[key] = value


def block_of(config: dict[str, Any], key: str) -> dict[str, Any]:
    if config.get(key) is None:
        config[key] = {}
    block = config[key]
    if not isinstance(block, dict):
        raise ConfigError(f"{key} must be a dict, not {block!r}")
    return block


def without_training(config: dict[str, Any]) -> dict[str, Any]:
    """For an engine that only evaluates, and should hold no masters."""
    dropped = ("optimizer", "scheduler", "train_batch_size", "gradient_accumulation_steps")
    return {key: value for key, value in config.items() if key not in dropped} | {"train_micro_batch_size_per_gpu": 1}


def _means(written: object, value: float) -> bool:
    try:
        return bool(
            TypeAdapter(Flag if isinstance(value, bool) else AmountOrInfinity).validate_python(written) == value
        )
    except ValidationError:
        return False

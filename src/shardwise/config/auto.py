"""Values that a config leaves to its caller by writing "auto"."""

from collections.abc import Iterator, Mapping
from typing import Any

# Here "auto" is a setting of its own: ask the model, or the CPU.
_AUTO_IS_A_VALUE = {"data_types.keep_in_fp32_modules", "shardwise.cpu_fp32_matmul"}


def auto_keys(config: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """The dotted names of the keys that still await a value."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from auto_keys(value, f"{prefix}{key}.")
        elif isinstance(value, str) and value == "auto" and f"{prefix}{key}" not in _AUTO_IS_A_VALUE:
            yield f"{prefix}{key}"


def fill_auto(config: Mapping[str, Any], values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A copy of the config in which each "auto" that `values` has a dotted name for is replaced."""
    filled = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            filled[key] = fill_auto(value, values, f"{prefix}{key}.")
        elif isinstance(value, str) and value == "auto":
            filled[key] = values.get(f"{prefix}{key}", value)
        else:
            filled[key] = value
    return filled

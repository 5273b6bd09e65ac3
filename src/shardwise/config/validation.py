"""Check a raw config against the schema, and account for every key that the schema lacks."""

import difflib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import ValidationError

from shardwise.config.auto import auto_keys
from shardwise.config.schema import Block, Config
from shardwise.errors import ConfigError

logger = logging.getLogger(__name__)

# Switched on, these change the mathematics or what must fit in memory, so a warning is not enough.
_UNSUPPORTED = {
    "amp": "use fp16, bf16 or torch_autocast",
    "compression_training": "remove it",
    "curriculum_learning": "order the data in your own loader",
    "data_efficiency": "order the data in your own loader",
    "eigenvalue": "remove it",
    "pipeline": "use ZeRO stage 3",
    "progressive_layer_drop": "skip layers in the model itself",
    "quantize_training": "remove it",
    "sparse_attention": "choose the attention in the model itself",
    "tensor_parallel": "use ZeRO stage 3",
    "zero_optimization.zenflow": "remove it",
}


def validate_config(raw: Mapping[str, Any], *, quiet: bool = False) -> Config:
    """Return the typed config, or raise one error that lists every problem."""
    awaited = list(auto_keys(raw))
    if awaited:
        raise ConfigError(f'these keys are "auto", and nothing supplies a value: {", ".join(awaited)}')
    try:
        config = Config.model_validate(raw)
    except ValidationError as error:
        raise ConfigError("; ".join(_describe(problem) for problem in error.errors())) from None
    refusals = _not_built_yet(config)
    for name, value, known in _keys_outside_schema(config, ""):
        if name in _UNSUPPORTED:
            if _switched_on(value):
                refusals.append(f"{name} is not supported: {_UNSUPPORTED[name]}")
        elif not quiet:
            guesses = difflib.get_close_matches(name.rpartition(".")[2], known, n=1, cutoff=0.8)
            logger.warning("config key %s has no effect%s", name, f"; did you mean {guesses[0]}?" if guesses else "")
    if refusals:
        raise ConfigError("; ".join(refusals))
    return config


def _not_built_yet(config: Config) -> list[str]:
    return [
        f'zero_optimization.{name} is not supported: set its device to "none"'
        for name in ("offload_optimizer", "offload_param")
        if getattr(config.zero_optimization, name).device != "none"
    ]


def _describe(problem: Mapping[str, Any]) -> str:
    place = ".".join(str(part) for part in problem["loc"]) or "config"
    given = "" if isinstance(problem["input"], Mapping) else f" (got {problem['input']!r})"
    return f"{place}: {problem['msg'].removeprefix('Value error, ')}{given}"


def _keys_outside_schema(block: Block, prefix: str) -> Iterator[tuple[str, Any, list[str]]]:
    fields = list(type(block).model_fields)
    for key, value in (block.model_extra or {}).items():
        if key not in block.hints and not key.startswith(("_", "comment")):
            yield prefix + key, value, fields
    for key in fields:
        if isinstance(child := getattr(block, key), Block):
            yield from _keys_outside_schema(child, f"{prefix}{key}.")


def _switched_on(value: Any) -> bool:
    if isinstance(value, Mapping):
        for switch in ("enabled", "device", "autotp_size"):
            if switch in value:
                return _switched_on(value[switch])
    return bool(value) and str(value).lower() not in ("false", "none")

"""How Trainer and Accelerate read a config, and when Trainer makes an engine."""

import copy
import functools
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
_KEYS_OF_TEXT = ("path", "file", "name", "project", "group", "team", "modules", "inputs_to_half")


def reading_as_we_do(init: Callable[..., None]) -> Callable[..., None]:
    """Both compute with a config's values before the engine sees it, and fail on "8" or take "false" for true."""

    @functools.wraps(init)
    def read(holder: Any, config_file_or_dict: Any) -> None:
        from shardwise.config.reading import read_config, without_lines

        try:
            init(holder, config_file_or_dict)
        except ValueError:  # it is not strict JSON in UTF-8
            if not (isinstance(config_file_or_dict, str | os.PathLike) and os.path.exists(config_file_or_dict)):
                raise
            init(holder, without_lines(read_config(config_file_or_dict)))
        holder.config = _typed(holder.config)
        holder.set_stage_and_offload()

    return read


def _typed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: item if str(key).endswith(_KEYS_OF_TEXT) else _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if _NUMBER.fullmatch(text):
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    return {"true": True, "false": False}.get(text, value)


def loading_whole(convert: Callable[..., Iterator[Any]], config_now: Callable[[], Any]) -> Callable[..., Iterator[Any]]:
    """transformers will not load at stage 3 beside DeepSpeed's tensor parallelism. Ours splits only afterwards."""

    @functools.wraps(convert)
    def converted(*args: Any, **kwargs: Any) -> Iterator[Any]:
        config = config_now() or {}
        hidden = {key: config.pop(key) for key in ["tensor_parallel"] if key in config}
        try:
            yield from convert(*args, **kwargs)
        finally:
            config.update(hidden)

    return converted


def starting_afresh(deepspeed_init: Callable[..., Any]) -> Callable[..., Any]:
    """Give each `Trainer.train` an engine of its own.

    Trainer would keep the engine of an earlier call. That of `evaluate` cannot train, and that of `train` ignores the
    new optimizer and schedule, and goes on at its last rate, which is usually zero.
    """

    @functools.wraps(deepspeed_init)
    def init(trainer: Any, num_training_steps: int, inference: bool = False) -> Any:
        _restore_config(trainer.accelerator.state.deepspeed_plugin.hf_ds_config, inference=inference)
        if not inference and trainer.deepspeed is not None:
            _forget_engine(trainer)
        return deepspeed_init(trainer, num_training_steps, inference)

    return init


def _restore_config(holder: Any, *, inference: bool) -> None:
    """An earlier call has filled in its own number of steps, or deleted the optimizer."""
    given = {key: holder.config.pop(key) for key in ("optimizer", "scheduler") if key in holder.config}
    given = vars(holder).setdefault("_blocks_as_given", given)
    if not inference:
        holder.config.update(copy.deepcopy(given))


def _forget_engine(trainer: Any) -> None:
    accelerator = trainer.accelerator
    accelerator._models[:] = [model for model in accelerator._models if model is not trainer.deepspeed]
    accelerator._optimizers.clear()
    accelerator._schedulers.clear()
    trainer.deepspeed = accelerator.deepspeed_engine_wrapped = None
    trainer.model_wrapped = trainer.model

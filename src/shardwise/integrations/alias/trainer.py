"""Give each `Trainer.train` an engine of its own.

Trainer would keep the engine of an earlier call. That of `evaluate` cannot train, and that of `train` ignores the new
optimizer and schedule, and goes on at its last rate, which is usually zero.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any


def starting_afresh(deepspeed_init: Callable[..., Any]) -> Callable[..., Any]:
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

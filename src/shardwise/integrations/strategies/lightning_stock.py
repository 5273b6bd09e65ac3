"""Lightning's `DeepSpeedStrategy` in an aliased job: its arguments, with our strategy behind them.

Its own code insists on CUDA, and ends each run by moving the model to the CPU, which a sharded one cannot do.
"""

import functools
import importlib
from typing import Any

from shardwise.integrations.strategies.lightning_strategy import EngineStrategy

_SCALING = ("loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis", "min_loss_scale")


def replace_strategy(module: Any) -> None:
    """`module` defines the class, and has just run. Lightning has not yet taken the class from it."""
    stock = module.DeepSpeedStrategy

    class DeepSpeedStrategy(EngineStrategy, module.DDPStrategy):
        __module__, __qualname__, __doc__ = stock.__module__, stock.__qualname__, stock.__doc__
        _lightning = importlib.import_module(module.__name__.removesuffix(".strategies.deepspeed"))
        strategy_name, DEEPSPEED_ENV_VAR = stock.strategy_name, stock.DEEPSPEED_ENV_VAR
        zero_stage_3, deepspeed_engine = stock.zero_stage_3, stock.deepspeed_engine
        register_strategies = vars(stock)["register_strategies"]

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self.__dict__.update(vars(stock(*args, **kwargs)))
            self._fp16_defaults = {name: getattr(self, name) for name in _SCALING}

    functools.update_wrapper(DeepSpeedStrategy.__init__, stock.__init__)  # LightningCLI reads the signature
    module.DeepSpeedStrategy = DeepSpeedStrategy
    # LightningCLI looks a short name up among all subclasses, and must find only one.
    stock.__name__ = stock.__qualname__ = "_StockStrategy"
    module._StockStrategy = stock

"""Lightning Fabric's `DeepSpeedStrategy` in an aliased job. Its own code drives the engine, with a few changes."""

import functools
from collections.abc import Callable
from typing import Any

from shardwise.engine.engine import Engine
from shardwise.integrations.strategies.saving import opting_in_by


def adjust_strategy(module: Any) -> None:
    strategy, check_devices = module.DeepSpeedStrategy, module._validate_device_index_selection
    strategy.load_checkpoint = _loading_as_plain_fabric(strategy.load_checkpoint)
    # It insists on CUDA, and on device numbers, which CPUs lack.
    strategy.setup_environment = module.DDPStrategy.setup_environment
    module._validate_device_index_selection = lambda devices: check_devices([d for d in devices if d.type != "cpu"])


def leave_casting_to_the_engine(module: Any) -> None:
    """A cast beforehand would round the masters, and fail on a model that was built in shards."""
    module.DeepSpeedPrecision.convert_module = lambda self, model: model


def pass_zero_grad_on(wrappers: Any) -> None:
    """The proxy would run it with itself as `self`, and keep the new window from the real optimizer."""
    wrappers._FabricOptimizer.zero_grad = lambda self, *args, **kwargs: self.optimizer.zero_grad(*args, **kwargs)


def _loading_as_plain_fabric(load: Callable[..., Any]) -> Callable[..., Any]:
    """Fabric restores the scheduler itself, so the current rates must come with the optimizer's state."""

    @functools.wraps(load)
    def load_checkpoint(
        self: Any, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> Any:
        values = state.values() if isinstance(state, dict) else ()
        engine = next((value for value in values if isinstance(value, Engine)), None)
        if engine is None:
            return load(self, path, state, strict, weights_only)
        scheduler, engine.lr_scheduler = engine.lr_scheduler, None
        vars(engine)["load_checkpoint"] = functools.partial(engine.load_checkpoint, allow_pickle=weights_only is False)
        try:
            with opting_in_by("weights_only=False to fabric.load"):
                return load(self, path, state, strict, weights_only)
        finally:
            engine.lr_scheduler = scheduler
            del vars(engine)["load_checkpoint"]

    return load_checkpoint

"""MMEngine's optimizer wrapper, on the engine."""

from typing import Any

import torch
from mmengine.optim import BaseOptimWrapper, OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS

from shardwise.engine.engine import Engine
from shardwise.errors import ConfigError, UsageError
from shardwise.integrations.strategies.framework_config import require


class ShardwiseOptimWrapper(OptimWrapper):
    """Counts iterations and divides the loss as `OptimWrapper` does. The engine scales, clips and updates."""

    _engine: Engine | None = None

    def backward(self, loss: torch.Tensor, retain_graph: bool = False) -> None:
        engine = self._attached()
        engine.set_gradient_accumulation_boundary(self.should_sync())
        engine.backward(loss, retain_graph, scale_wrt_gas=False)
        self._inner_count += 1

    def step(self) -> None:
        engine = self._attached()
        engine.set_gradient_accumulation_boundary(True)
        engine.step()
        if self.clip_grad_kwargs and (norm := engine.get_global_grad_norm()) is not None:
            self.message_hub.update_scalar("train/grad_norm", float(norm))

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's own state is in the engine's checkpoint."""
        return {} if self.base_param_settings is None else {"base_param_settings": self.base_param_settings}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.base_param_settings is not None:
            self.base_param_settings.update(state_dict.get("base_param_settings", {}))

    def add_settings_to(self, config: dict[str, Any]) -> None:
        if (count := self._accumulative_counts) != 1:
            require(config, "gradient_accumulation_steps", count, f"the optim_wrapper's accumulative_counts is {count}")
        if clipping := self.clip_grad_kwargs:
            if "max_norm" not in clipping or float(clipping.get("norm_type", 2)) != 2:
                raise ConfigError(f"gradients can be clipped by their L2 norm only, but clip_grad is {dict(clipping)}")
            limit = clipping["max_norm"]
            require(config, "gradient_clipping", limit, f"the optim_wrapper's max_norm is {limit}")

    def attach(self, engine: Engine, max_iters: int | None) -> None:
        self._engine, self.optimizer = engine, engine.optimizer
        self._accumulative_counts = engine.gradient_accumulation_steps()
        if max_iters is not None:
            self.initialize_count_status(engine.module, 0, max_iters)

    def _attached(self) -> Engine:
        if self._engine is None:
            raise UsageError("ShardwiseOptimWrapper works only with strategy=dict(type='ShardwiseStrategy')")
        return self._engine


OPTIM_WRAPPERS.register_module(module=ShardwiseOptimWrapper)


def on_the_engine(wrapper: BaseOptimWrapper) -> ShardwiseOptimWrapper:
    """Ours, with the settings of a wrapper that adds no behaviour of its own."""
    if isinstance(wrapper, ShardwiseOptimWrapper):
        return wrapper
    if type(wrapper) not in (OptimWrapper, OPTIM_WRAPPERS.get("DeepSpeedOptimWrapper")):
        raise ConfigError(
            f"the engine cannot train through {type(wrapper).__name__}: give it one optimizer, in an optim_wrapper of "
            "the type ShardwiseOptimWrapper, and ask for mixed precision with the strategy's fp16 or bf16"
        )
    ours = ShardwiseOptimWrapper(wrapper.optimizer)
    # Schedulers that were built beforehand go on writing to `base_param_settings`.
    for name in ("_accumulative_counts", "clip_grad_kwargs", "base_param_settings"):
        setattr(ours, name, getattr(wrapper, name, getattr(ours, name)))
    return ours

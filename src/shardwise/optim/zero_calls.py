"""What scripts call on DeepSpeed's ZeRO optimizers, beyond torch's interface."""

import logging
import math
from abc import abstractmethod
from collections.abc import Iterable
from types import SimpleNamespace

from shardwise.optim.state_offload import StateOffload
from shardwise.optim.window import StepStatistics
from shardwise.optim.wrapper import OptimizerWrapper
from shardwise.precision.loss_scaler import LossScaler
from shardwise.sharding.model import ShardedModel

logger = logging.getLogger(__name__)


class ZeroCalls(OptimizerWrapper):
    scaler: LossScaler
    overflow: bool
    _model: ShardedModel

    @abstractmethod
    def barrier(self, call: str) -> None: ...

    @abstractmethod
    def measure(self) -> StepStatistics: ...

    @property
    def loss_scaler(self) -> LossScaler:
        """Its `cur_scale` can be read, and set on all ranks between updates."""
        return self.scaler

    @property
    def dynamic_loss_scale(self) -> bool:
        """Whether the loss scale follows overflows."""
        return self.scaler.dynamic is not None

    def check_overflow(self, partition_gradients: bool = True) -> bool:
        """Set `overflow` to whether any rank's gradients so far are not finite, and return it. All ranks call it.

        Args:
            partition_gradients: Accepted for DeepSpeed's sake. All gradients are looked at.
        """
        self.barrier("check_overflow")
        self.overflow = not math.isfinite(self.measure().sum_of_squares)
        return self.overflow

    def offload_states(
        self,
        include: Iterable[str] | None = None,
        device: str = "cpu",
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """The same as the engine's method of this name."""
        StateOffload.of(self._model).offload(include, device, pin_memory)

    def reload_states(self, non_blocking: bool = False) -> None:
        """The same as the engine's method of this name."""
        StateOffload.of(self._model).reload()

    def empty_partition_cache(self) -> None:
        """The same as the engine's method of this name."""
        StateOffload.of(self._model).empty_cache()

    def quantize_nontrainable_params(self) -> None:
        """Say that frozen weights keep their precision, as `zero_quantized_nontrainable_weights` does in a config."""
        if self._model.coordinator.rank == 0:
            logger.warning("quantize_nontrainable_params is left out; frozen weights keep their precision and size")

    @property
    def parameter_offload(self) -> SimpleNamespace:
        """For scripts that take DeepSpeed's hooks off a model while it generates. There are none to take off."""
        module = self._model.platform.module
        vars(module).setdefault("ds_external_parameters", tuple)
        put_back = dict.fromkeys(["_register_deepspeed_module", "_register_hooks_recursively"], lambda module: None)
        return SimpleNamespace(
            module=module,
            forward_hooks=[],
            backward_hooks=[],
            empty_partition_cache=self.empty_partition_cache,
            **put_back,
        )

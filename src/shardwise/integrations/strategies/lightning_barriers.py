"""At stage 3 a rank must not wait in one of Lightning's collectives while another still needs its weights."""

from types import ModuleType
from typing import TYPE_CHECKING, Any

from shardwise.engine.engine import Engine

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy as _Base
else:
    _Base = object

_EPOCH_ENDS = ("on_validation_epoch_end", "on_test_epoch_end", "on_predict_epoch_end")


class Barriers(_Base):
    """The ranks first pass a barrier of the engine, where those that are early serve the others."""

    engine: Engine | None = None
    _lightning: ModuleType
    """`lightning.pytorch` or `pytorch_lightning`."""
    _has_loop_barriers = False

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._barrier()
        super().barrier(*args, **kwargs)

    def broadcast(self, *args: Any, **kwargs: Any) -> Any:
        self._barrier()
        return super().broadcast(*args, **kwargs)

    def reduce(self, *args: Any, **kwargs: Any) -> Any:
        self._barrier()
        return super().reduce(*args, **kwargs)

    def all_gather(self, *args: Any, **kwargs: Any) -> Any:
        self._barrier()
        return super().all_gather(*args, **kwargs)

    def _barrier(self, *_: object) -> None:
        if self.engine is not None and self.engine.zero_optimization_stage() == 3:
            self.engine._sharded.barrier("a collective of Lightning")

    # The strategy's hooks run after those of the callbacks and the model.
    on_train_end = on_validation_end = on_test_end = on_predict_end = _barrier

    def _join_the_loops(self, trainer: Any) -> None:
        if self._has_loop_barriers:
            return
        self._has_loop_barriers = True
        # `predict` deals out batches unevenly, and metrics are then gathered without the strategy.
        first = type("ShardwiseBarriers", (self._lightning.Callback,), dict.fromkeys(_EPOCH_ENDS, self._barrier))
        trainer.callbacks.insert(0, first())
        # Before each batch the loop broadcasts, also without the strategy, whether it has been told to stop.
        loop = trainer.fit_loop.epoch_loop
        if broadcast := getattr(loop, "_broadcast_sigterm_tensor", None):

            def barrier_and_broadcast() -> None:
                self._barrier()
                broadcast()

            loop._broadcast_sigterm_tensor = barrier_and_broadcast

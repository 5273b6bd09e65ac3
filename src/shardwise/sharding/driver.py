"""What a front end decides about gradients."""

from typing import TYPE_CHECKING

from shardwise.errors import UsageError
from shardwise.sharding.parameter import ShardedParameter

if TYPE_CHECKING:
    from shardwise.sharding.model import ShardedModel


class Driver:
    """These answers suit a plain loop, as under `fully_shard`. The engine overrides them."""

    def __init__(self, model: "ShardedModel") -> None:
        self._model = model

    def trains(self, parameter: ShardedParameter) -> bool:
        """Whether to keep the gradient of a parameter that has not been trained so far."""
        return True

    def gradient_factor(self) -> float:
        """What to multiply an arriving gradient by."""
        return 1.0

    @property
    def unscaling_is_collective(self) -> bool:
        return False

    def unscaling(self) -> float:
        """The factor from gradients as they are stored to those that the script sees."""
        return 1.0

    def may_drop_gradients(self) -> bool:
        """Whether setting `grad` to None takes effect now."""
        return True

    def gradient_assigned(self) -> None:
        pass

    def backward_started(self) -> None:
        pass

    def backward_ended(self, *, failed: bool) -> None:
        if failed:
            self._model.gradients.clear()


class Untrained(Driver):
    """For a model that nothing trains."""

    def trains(self, parameter: ShardedParameter) -> bool:
        return False

    def gradient_factor(self) -> float:
        raise UsageError("a sharded parameter received a gradient, but no engine is training its model")

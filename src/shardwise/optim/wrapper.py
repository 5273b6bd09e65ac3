"""An optimizer that stands in front of the user's."""

from torch.optim import Optimizer


class OptimizerWrapper(Optimizer):
    """Shares its groups and state with the user's optimizer, in which masters replace the parameters."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        Optimizer.__setstate__(self, {})  # torch's hook tables, without the groups that its constructor would make

    # Looked up each time, because `load_state_dict` replaces them.
    param_groups = property(lambda self: self.optimizer.param_groups)
    state = property(lambda self: self.optimizer.state)
    defaults = property(lambda self: self.optimizer.defaults)

    def _note_step(self) -> None:
        """torch's schedulers warn unless they see that their optimizer has stepped."""
        self._opt_called = self.optimizer._opt_called = True  # type: ignore[attr-defined]

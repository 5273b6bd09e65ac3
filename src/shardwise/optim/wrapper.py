"""An optimizer that stands in front of the user's."""

from torch.optim import Optimizer

from shardwise.optim.hooks import share_step_hooks
from shardwise.torch_internals import OptimizerWithoutHookedStep, note_step


class OptimizerWrapper(OptimizerWithoutHookedStep):
    """Shares its groups, state and step hooks with the user's optimizer. The hooks fire within the update."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        Optimizer.__setstate__(self, {})  # torch's hook tables, without the groups that its constructor would make
        share_step_hooks(optimizer, self)

    # Looked up each time, because `load_state_dict` replaces them.
    param_groups = property(lambda self: self.optimizer.param_groups)
    state = property(lambda self: self.optimizer.state, lambda self, state: setattr(self.optimizer, "state", state))
    defaults = property(lambda self: self.optimizer.defaults)

    def _note_step(self) -> None:
        note_step(self)
        note_step(self.optimizer)

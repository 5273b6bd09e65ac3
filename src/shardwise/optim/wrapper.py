"""An optimizer that stands in front of the user's."""

from torch.optim import Optimizer

PRE_HOOKS, POST_HOOKS = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"


def share_step_hooks(optimizer: Optimizer, other: Optimizer) -> None:
    """A hook that is registered on either is then on both."""
    for name in (PRE_HOOKS, POST_HOOKS):
        vars(other)[name] = vars(optimizer).setdefault(name, vars(other)[name])


class OptimizerWrapper(Optimizer):
    """Shares its groups, state and step hooks with the user's optimizer, in which masters replace the parameters."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        Optimizer.__setstate__(self, {})  # torch's hook tables, without the groups that its constructor would make
        share_step_hooks(optimizer, self)

    # Looked up each time, because `load_state_dict` replaces them.
    param_groups = property(lambda self: self.optimizer.param_groups)
    state = property(lambda self: self.optimizer.state)
    defaults = property(lambda self: self.optimizer.defaults)

    def _patch_step_function(self) -> None:
        """The hooks fire within the update. torch would fire them around our `step` as well."""

    def _note_step(self) -> None:
        """torch's schedulers warn unless they see that their optimizer has stepped."""
        self._opt_called = self.optimizer._opt_called = True  # type: ignore[attr-defined]

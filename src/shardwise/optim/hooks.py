"""An optimizer's step hooks, for updates that do not run as one call of its `step`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from torch.optim import Optimizer

from shardwise.torch_internals import GLOBAL_POST_HOOKS, GLOBAL_PRE_HOOKS, POST_HOOKS, PRE_HOOKS

Hook = TypeVar("Hook", bound=Callable[..., Any])


def own_hook(hook: Hook) -> Hook:
    """Mark a hook as one of Shardwise's, which our updates ignore."""
    hook.is_shardwise_hook = True  # type: ignore[attr-defined]
    return hook


def share_step_hooks(optimizer: Optimizer, other: Optimizer) -> None:
    """A hook that is registered on either is then on both."""
    for name in (PRE_HOOKS, POST_HOOKS):
        vars(other)[name] = vars(optimizer).setdefault(name, vars(other)[name])


def has_step_hooks(optimizers: Sequence[Optimizer]) -> bool:
    return any(_scripts(table) for table in _tables(optimizers))


def run_pre_hooks(optimizers: Sequence[Optimizer]) -> None:
    """`optimizers` are the script's, and then those that it wraps."""
    for each in optimizers:
        for hook in _scripts(GLOBAL_PRE_HOOKS) + _scripts(vars(each).get(PRE_HOOKS, {})):
            hook(each, (each,), {})


def run_post_hooks(optimizers: Sequence[Optimizer]) -> None:
    for each in reversed(optimizers):
        for hook in _scripts(vars(each).get(POST_HOOKS, {})) + _scripts(GLOBAL_POST_HOOKS):
            hook(each, (each,), {})


@contextlib.contextmanager
def hooks_silenced(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    kept = [(table, dict(table)) for table in _tables(optimizers) if _scripts(table)]
    for table, _ in kept:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in kept:
            table.update(hooks)


def _tables(optimizers: Sequence[Optimizer]) -> list[dict[int, Any]]:
    own = [vars(each).get(name, {}) for each in optimizers for name in (PRE_HOOKS, POST_HOOKS)]
    return [GLOBAL_PRE_HOOKS, GLOBAL_POST_HOOKS, *own]


def _scripts(table: dict[int, Any]) -> list[Any]:
    return [hook for hook in table.values() if not hasattr(hook, "is_shardwise_hook")]

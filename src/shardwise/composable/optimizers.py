"""Any optimizer runs as itself on parameters under `fully_shard`. These hooks keep its state sharded meanwhile."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardwise.composable.registration import let_go_of_all
from shardwise.composable.state_dicts import entry_for
from shardwise.distributed.coordinator import digest
from shardwise.offload.cores import using_own_cores
from shardwise.optim import groups
from shardwise.optim.hooks import has_step_hooks, own_hook
from shardwise.optim.own_step import only
from shardwise.optim.requirements import is_elementwise
from shardwise.optim.rows import ShardRow, masters_in_place
from shardwise.optim.state import SCALAR_STATE, StateLayout, gather_in_state_dicts
from shardwise.platforms.pytorch.methods import WrappedMethod
from shardwise.sharding.parameter import ShardedParameter, note_update, sharded_parameter
from shardwise.sharding.tensors.sharded import ShardedTensor
from shardwise.torch_internals import TRACKED_BY_SCHEDULER, note_step

_ROWS = "_shardwise_rows"
_LISTED_ORDER = "_shardwise_listed_order"


@functools.cache
def follow_optimizers() -> None:
    """The script never shows us its optimizer, so the hooks are global. They ignore all other optimizers."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def adopt(optimizer: Optimizer) -> None:
    """Make its state dicts whole from now on, and an elementwise one's later steps run straight on the shards."""
    gather_in_state_dicts(optimizer, lambda tensor: entry_for(tensor.shard))
    if _ROWS not in vars(optimizer):
        vars(optimizer)[_ROWS] = {}
        step = vars(optimizer).get("step")  # one that the script has put there may look at whole tensors
        if is_elementwise(optimizer) and (step is None or hasattr(step, TRACKED_BY_SCHEDULER)):
            WrappedMethod(optimizer, "step", functools.partial(_step_on_shards, optimizer))
            setattr(optimizer.step, TRACKED_BY_SCHEDULER, True)


def _step_on_shards(
    optimizer: Optimizer, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """The same result as on sharded tensors, without a call into Python for each operation."""
    note_step(optimizer)
    parameters = _parameters(optimizer)
    if any(map(callable, (*args, *kwargs.values()))) or has_step_hooks([optimizer]) or not parameters:
        return step(*args, **kwargs)  # a closure or a hook must see the whole parameters
    models = dict.fromkeys(parameter.model for parameter in parameters)
    with contextlib.ExitStack() as stack:
        for model in models:
            stack.enter_context(model.edits.changing())
        _agree_to_step(optimizer, parameters)
        result = _run_on_masters(optimizer, parameters, functools.partial(step, *args, **kwargs))
    for model in models:
        model.refresh_escaped_views()
    return result


def _run_on_masters(optimizer: Optimizer, parameters: list[ShardedParameter], step: Callable[[], Any]) -> Any:
    known: dict[ShardedParameter, ShardRow] = vars(optimizer)[_ROWS]
    for parameter in parameters:
        if parameter.trainable and parameter not in known:
            known[parameter] = ShardRow.of(StateLayout(parameter), 0)
    rows = [known[parameter] for parameter in parameters if parameter.has_gradient]
    try:
        for row in rows:
            row.master.grad = row.parameter.gradient()
        with masters_in_place([optimizer], rows), contextlib.ExitStack() as stack:
            for group in optimizer.param_groups:  # the other sharded parameters have no gradients
                stack.enter_context(only({t for t in group["params"] if not sharded_parameter(t)}, group))
            if any(row.parameter.buffer.weights.is_offloaded for row in rows):
                stack.enter_context(using_own_cores())
            return step()
    finally:
        for row in rows:
            row.master.grad = None
        note_update([row.parameter for row in rows])
        for model in {row.parameter.model for row in rows}:
            model.update_count += 1


def _parameters(optimizer: Optimizer) -> list[ShardedParameter]:
    handles = (sharded_parameter(tensor) for group in optimizer.param_groups for tensor in group["params"])
    return [parameter for parameter in handles if parameter and parameter.shows_masters]


def _agree_to_step(optimizer: Optimizer, parameters: list[ShardedParameter]) -> None:
    """Afterwards the gradients are averaged, the state is sharded, and no rank still reads the old weights."""
    parameters, order = sorted(parameters, key=_place), groups.group_order(optimizer)
    with_gradients = [parameter.number for parameter in parameters if parameter.model.gradients.has(parameter)]
    models = dict.fromkeys(parameter.model for parameter in parameters)
    edited = any(model.edits.have_been_made() for model in models)
    settings = digest([groups.membership(optimizer, order), groups.options(optimizer, order), with_gradients, edited])
    for model in models:
        let_go_of_all(model)
        model.scheduler.release_idle()
        model.barrier(f"optimizer.step, with groups, options and gradients that are {settings:x}")
        model.gradients.settle()
        if edited:
            model.edits.compare()
    _shard_state(optimizer, parameters)
    for model in models:
        model.edits.begin(after_barrier=True)


@own_hook
def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if not (parameters := sorted(_parameters(optimizer), key=_place)):
        return
    adopt(optimizer)
    with parameters[0].model.edits.changing():
        _agree_to_step(optimizer, parameters)
        for parameter in parameters:
            parameter.model.in_optimizer_step = True
    order = groups.group_order(optimizer)
    for parameter in parameters:  # torch's multi-tensor steps compare dtypes and devices below Python
        parameter.show(as_visible=True)
    # An optimizer that gathers must meet the parameters in the same order on all ranks.
    lists = [optimizer.param_groups[place]["params"] for place in order]
    if [parameter for members in lists for parameter in map(sharded_parameter, members) if parameter] != parameters:
        vars(optimizer).setdefault(_LISTED_ORDER, [(members, list(members)) for members in lists])
        for group in (group for group in optimizer.param_groups if "param_names" not in group):
            group["params"].sort(key=lambda tensor: _place(sharded_parameter(tensor)))


@own_hook
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    for members, listed in vars(optimizer).pop(_LISTED_ORDER, ()):
        members[:] = listed
    for parameter in (parameters := _parameters(optimizer)):
        parameter.model.in_optimizer_step = False
        parameter.show(as_visible=False)
    for model in dict.fromkeys(parameter.model for parameter in parameters):
        model.refresh_escaped_views()


def _place(parameter: ShardedParameter | None) -> tuple[float, int]:
    return (parameter.model.coordinator.number, parameter.number) if parameter else (math.inf, 0)


def _shard_state(optimizer: Optimizer, parameters: list[ShardedParameter]) -> None:
    """Cut state that a constructor or `load_state_dict` has left whole, and take in that of a single rank's dict."""
    for parameter in parameters:
        state = optimizer.state.get(parameter.tensor, {})
        arrays = {key: value for key, value in state.items() if torch.is_tensor(value) and key not in SCALAR_STATE}
        if parameter.state_cut().is_whole or all(isinstance(value, ShardedTensor) for value in arrays.values()):
            continue
        layout = StateLayout(parameter)
        # Such a dict has flat parts, with the parameter's number of dimensions.
        part = (math.prod(layout.shape), *[1] * (len(parameter.shape) - 1))
        if all(value.shape == part != parameter.shape for value in arrays.values()):
            state.update({key: value.view(layout.shape) for key, value in arrays.items()})
        state.update(layout.to_visible(layout.to_local(state)))

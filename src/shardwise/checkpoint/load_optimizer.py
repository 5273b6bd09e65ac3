"""Plan the return of optimizer state, group options and the schedule, matching by parameter name."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from shardwise.checkpoint.load_model import Change, stored_names, warn_once
from shardwise.checkpoint.stored import Checkpoint, StoredOptimizer, StoredTensor
from shardwise.checkpoint.training_state import Held, TrainingState
from shardwise.errors import CheckpointError
from shardwise.offload.disk import evict
from shardwise.optim.algorithms import Algorithm
from shardwise.optim.mapping import algorithm_of
from shardwise.optim.state import SCALAR_STATE

# These stay as the script has set them. The first choose only the code that runs, and the others the algorithm.
_HINTS = frozenset({"capturable", "differentiable", "foreach", "fused"})
_VARIANTS = ("amsgrad", "bias_correction", "centered", "decoupled_weight_decay", "maximize", "nesterov")
_RATES = frozenset({"lr", "initial_lr", "max_lr", "min_lr"})
_FRESH = "to start with fresh state, pass load_optimizer_states=False"
_TELLING_OPTIONS = frozenset({"alpha", "betas", "eps", "momentum", "rho"})


def plan_optimizer(
    training: TrainingState, checkpoint: Checkpoint, rank: int, *, state: bool, scheduler: bool
) -> Iterator[Change]:
    if training.optimizer is None or not (state or scheduler):
        return
    stored = checkpoint.optimizer(training.groups, rank)
    schedule = checkpoint.record("scheduler", rank) if scheduler and training.scheduler is not None else None
    if stored is None:
        warn_once(f"{checkpoint.path.parent} holds no optimizer state, so the optimizer goes on from what it has")
        return
    sources = _match_groups(training, checkpoint, stored)
    if state:
        _require_same_optimizer(training, stored)
        if extras := checkpoint.record("optimizer_extras", rank):
            if not training.is_arranged_like(checkpoint) and not checkpoint.is_uniform("optimizer_extras"):
                raise CheckpointError(f"the optimizer keeps state of its own that differs by rank; {_FRESH}")
            yield functools.partial(training.write_extras, extras)
        yield from _plan_state(training, checkpoint, stored, rank)
    # The current rate belongs to the schedule, if there is one.
    with_rates = state if training.scheduler is None else schedule is not None
    for place, source in enumerate(sources):
        saved = {} if source is None else stored.options[source]
        if state:
            _require_same_variant(training.optimizer.param_groups[place], saved)
        wanted = [key for key in saved if (with_rates if key in _RATES else state) and key not in {*_HINTS, *_VARIANTS}]
        yield functools.partial(_set_options, training.optimizer, place, {key: saved[key] for key in wanted})
    if schedule is not None:
        if stored.joins_unlike_stages and ("base_lrs" in schedule["state"] or not checkpoint.is_uniform("scheduler")):
            raise CheckpointError(
                "its pipeline stages had different parameter groups, so their schedules fit only those stages; "
                "to start the schedule anew, pass load_lr_scheduler_states=False"
            )
        _require_same_schedule(training, schedule, sources)
        yield functools.partial(training.scheduler.load_state_dict, schedule["state"])
    elif scheduler and hasattr(training.scheduler, "state_dict"):
        warn_once(f"{checkpoint.path.parent} holds no scheduler state, so the schedule goes on from where it is")


def _require_same_optimizer(training: TrainingState, stored: StoredOptimizer) -> None:
    assert training.optimizer
    if stored.classes:
        saved, classes = stored.classes[0], training.optimizer_classes()
        same = saved in classes or classes[0] in stored.classes or ("Adam" in classes and "Adam" in stored.classes)
    else:
        options = _TELLING_OPTIONS.intersection(stored.options[0])
        same = not options or options == _TELLING_OPTIONS.intersection(training.optimizer.defaults)
        saved = f"an optimizer with the options {', '.join(sorted(options))}"
    if not same:
        raise CheckpointError(f"it holds the state of {saved}, not of {type(training.optimizer).__name__}; {_FRESH}")


def _require_same_variant(group: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    here = {"bias_correction": True, **group}
    there = {"bias_correction": True, **saved} if saved else {}
    for key in (key for key in _VARIANTS if key in here and key in there and bool(here[key]) != bool(there[key])):
        if key != "decoupled_weight_decay" or saved.get("weight_decay"):
            raise CheckpointError(f"its optimizer had {key}={there[key]}, and this one has {here[key]}; {_FRESH}")


def _set_options(optimizer: torch.optim.Optimizer, place: int, options: Mapping[str, Any]) -> None:
    optimizer.param_groups[place].update(options)


def _require_same_schedule(training: TrainingState, schedule: Mapping[str, Any], sources: list[int | None]) -> None:
    kind, state, hint = type(training.scheduler).__name__, schedule["state"], "pass load_lr_scheduler_states=False"
    counts_alike = ("last_batch_iteration" in state) == hasattr(training.scheduler, "last_batch_iteration")
    if schedule["class"] not in (None, kind) or not counts_alike:
        raise CheckpointError(
            f"it holds the state of {schedule['class'] or 'another scheduler'}, not of {kind}; to start anew, {hint}"
        )
    matched = [source for source in sources if source is not None]
    if "base_lrs" in state and (len(state["base_lrs"]) != len(sources) or matched != sorted(matched)):
        raise CheckpointError(
            f"{kind} keeps values for each parameter group, and the groups have changed in number or order; "
            f"keep them as they were, empty if need be, or {hint}"
        )


def _match_groups(training: TrainingState, checkpoint: Checkpoint, stored: StoredOptimizer) -> list[int | None]:
    """For each group, the stored one that it continues: that of its parameters, or else that in its place."""
    home = {name: number for number, group in enumerate(stored.groups) for name in group}
    origins = [
        {home[n] for m in group if (n := checkpoint.ties.get(m.name, m.name)) in home} for group in training.groups
    ]
    claimed = [number for numbers in origins for number in numbers]
    sources: list[int | None] = []
    for place, numbers in enumerate(origins):
        if len(numbers) == 1 and claimed.count(min(numbers)) == 1:
            sources.append(min(numbers))
        elif not numbers and len(origins) == len(stored.groups) and place not in claimed:
            sources.append(place)
        else:
            sources.append(None)
            if numbers:
                warn_once(f"parameter group {place} is not one of the checkpoint's, so it keeps its own options")
    return sources


def _plan_state(
    training: TrainingState, checkpoint: Checkpoint, stored: StoredOptimizer, rank: int
) -> Iterator[Change]:
    assert training.optimizer
    names, unsharded = stored_names(training, checkpoint), checkpoint.record("unsharded_state", rank) or {}
    group_of = {id(tensor): group for group in training.optimizer.param_groups for tensor in group["params"]}
    algorithm = algorithm_of(training.optimizer)
    replicates = training.sharded.masters_are_visible  # the script's own optimizer keeps other arrays on every rank
    for parameter in training.frozen:  # it may be unfrozen again, and must then go on from its state
        if parameter in names and stored.state_of(names[parameter]):
            training.hold(parameter)
    for name, held in [
        *((names.get(parameter, ""), held) for parameter, held in training.held.items()),
        *training.ignored.items(),
    ]:
        weight, count, group = checkpoint.weights.get(name), held.count, group_of[id(held.tensor)]
        state = {}
        if weight and count:
            state = _cut(unsharded[name], weight.shape, held) if name in unsharded else stored.state_of(name)
            for key, value in state.items():
                if isinstance(value, StoredTensor):
                    value.check(held.region)
                elif _is_array(value) and name not in unsharded and count < weight.numel and not replicates:
                    raise CheckpointError(f"the optimizer's {key!r} of {name} cannot be cut into shards; {_FRESH}")
        # The fused step would take moments that are absent for zeros, and quantised ones at face value.
        for key in algorithm.moments_of(group) if state and isinstance(algorithm, Algorithm) else ():
            dtype = getattr(state.get(key), "dtype", torch.float32)
            if key not in state or not (dtype.is_floating_point or dtype.is_complex):
                raise CheckpointError(
                    f"the state of {name} has no {key!r} that {type(training.optimizer).__name__} can use; {_FRESH}"
                )
        on_device = bool(group.get("fused") or group.get("capturable"))
        yield functools.partial(_restore, training, held, state, weight.dtype if weight else None, on_device)


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0


def _cut(state: Mapping[str, Any], shape: tuple[int, ...], held: Held) -> dict[str, Any]:
    """For a parameter that was not sharded when it was saved, and may be now."""
    return {
        key: value.flatten()[held.region.start : held.region.stop].view(held.shape).clone()
        if isinstance(value, torch.Tensor) and value.shape == shape and key not in SCALAR_STATE
        else value
        for key, value in state.items()
    }


def _restore(
    training: TrainingState, held: Held, saved: dict[str, Any], saved_master: torch.dtype | None, on_device: bool
) -> None:
    if not saved and training.read_state(held).get("step") == 0:
        return  # fresh already, and made by a constructor, as Adagrad's is
    training.write_state(held, {})  # first, so that the state never exists twice
    state = {}
    for key, value in saved.items():
        if isinstance(value, StoredTensor):
            dtype = training.moments or (held.dtype if value.dtype == saved_master else value.dtype)
            state[key] = held.store.zeros(held.count, dtype).view(held.shape)
            value.read_into(state[key], held.region)
            evict(state[key])
        elif isinstance(value, torch.Tensor) and (value.dim() or on_device or key not in SCALAR_STATE):
            state[key] = held.store.take_in(value)
        else:
            state[key] = value
    training.write_state(held, state)

"""Plan the return of optimizer state, group options and the schedule, matching by parameter name."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from shardwise.checkpoint.live import Live, first_element
from shardwise.checkpoint.load_model import Change, stored_names, warn_once
from shardwise.checkpoint.snapshot import SCALAR_STATE
from shardwise.checkpoint.stored import Checkpoint, StoredOptimizer, StoredTensor
from shardwise.errors import CheckpointError

# These choose the code that runs, and stay as the script has set them.
_SWITCHES = frozenset(
    {"amsgrad", "bias_correction", "capturable", "centered", "decoupled_weight_decay", "differentiable"}
    | {"foreach", "fused", "maximize", "nesterov"}
)
_RATES = frozenset({"lr", "initial_lr", "max_lr", "min_lr"})
_TELLING_OPTIONS = frozenset({"alpha", "betas", "eps", "momentum", "rho"})


def plan_optimizer(live: Live, checkpoint: Checkpoint, rank: int, *, state: bool, scheduler: bool) -> Iterator[Change]:
    if live.optimizer is None or not (state or scheduler):
        return
    stored = checkpoint.optimizer(live.groups, rank)
    schedule = checkpoint.record("scheduler", rank) if scheduler and live.scheduler is not None else None
    if stored is None:
        warn_once(f"{checkpoint.path.parent} holds no optimizer state, so the optimizer goes on from what it has")
        return
    sources = _match_groups(live, checkpoint, stored)
    if state:
        _require_same_optimizer(live, stored)
        yield from _plan_state(live, checkpoint, stored, rank)
    # The current rate belongs to the schedule, if there is one.
    with_rates = state if live.scheduler is None else schedule is not None
    for group, source in zip(live.optimizer.param_groups, sources, strict=True):
        for key, value in stored.options[source].items() if source is not None else ():
            if (with_rates if key in _RATES else state) and key not in _SWITCHES:
                yield functools.partial(group.__setitem__, key, value)
    if schedule is not None:
        _require_same_schedule(live, schedule, sources)
        yield functools.partial(live.scheduler.load_state_dict, schedule["state"])
    elif scheduler and hasattr(live.scheduler, "state_dict"):
        warn_once(f"{checkpoint.path.parent} holds no scheduler state, so the schedule goes on from where it is")


def _require_same_optimizer(live: Live, stored: StoredOptimizer) -> None:
    assert live.optimizer
    if stored.classes:
        same, saved = not set(stored.classes).isdisjoint(live.optimizer_classes()), stored.classes[0]
    else:
        options = _TELLING_OPTIONS.intersection(stored.options[0])
        same = not options or options == _TELLING_OPTIONS.intersection(live.optimizer.defaults)
        saved = f"an optimizer with the options {', '.join(sorted(options))}"
    if not same:
        raise CheckpointError(
            f"it holds the state of {saved}, not of {type(live.optimizer).__name__}; "
            "to start with fresh state, pass load_optimizer_states=False"
        )


def _require_same_schedule(live: Live, schedule: Mapping[str, Any], sources: list[int | None]) -> None:
    kind, state, hint = type(live.scheduler).__name__, schedule["state"], "pass load_lr_scheduler_states=False"
    counts_alike = ("last_batch_iteration" in state) == hasattr(live.scheduler, "last_batch_iteration")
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


def _match_groups(live: Live, checkpoint: Checkpoint, stored: StoredOptimizer) -> list[int | None]:
    """For each group, the stored one that it continues: that of its parameters, or else that in its place."""
    home = {name: number for number, group in enumerate(stored.groups) for name in group}
    origins = [{home[n] for m in group if (n := checkpoint.ties.get(m.name, m.name)) in home} for group in live.groups]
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


def _plan_state(live: Live, checkpoint: Checkpoint, stored: StoredOptimizer, rank: int) -> Iterator[Change]:
    assert live.optimizer
    names, unsharded = stored_names(live, checkpoint), checkpoint.record("unsharded_state", rank) or {}
    groups = live.optimizer.param_groups
    on_device = {id(t) for group in groups if group.get("fused") or group.get("capturable") for t in group["params"]}
    targets = [(names.get(slot), master, first_element(slot)) for slot, master in live.masters.items()]
    targets += [(name if name in checkpoint.weights else None, tensor, 0) for name, tensor in live.ignored.items()]
    for name, master, start in targets:
        if name is None or not master.numel():
            state = {}
        elif name in unsharded:
            state = _cut(unsharded[name], checkpoint.weights[name].shape, master, start)
        else:
            state = stored.state_of(name)
        for key, value in state.items():
            assert name is not None
            if isinstance(value, StoredTensor):
                value.check(start, master.numel())
            elif _is_whole(value) and name not in unsharded and master.numel() < checkpoint.weights[name].numel:
                raise CheckpointError(f"the optimizer's {key!r} of {name} cannot be cut into shards")
        saved_master = checkpoint.weights[name].dtype if name else master.dtype
        yield functools.partial(_restore, live, master, start, state, saved_master, id(master) in on_device)


def _is_whole(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0


def _cut(state: Mapping[str, Any], shape: tuple[int, ...], master: torch.Tensor, start: int) -> dict[str, Any]:
    """For a parameter that was not sharded when it was saved, and may be now."""
    return {
        key: value.flatten()[start : start + master.numel()].view(master.shape).clone()
        if isinstance(value, torch.Tensor) and value.shape == shape and key not in SCALAR_STATE
        else value
        for key, value in state.items()
    }


def _restore(
    live: Live, master: torch.Tensor, start: int, saved: dict[str, Any], saved_master: torch.dtype, on_device: bool
) -> None:
    if not saved and live.read_state(master).get("step") == 0:
        return  # fresh already, and made by a constructor, as Adagrad's is
    live.write_state(master, {})  # first, so that the state never exists twice
    state = {}
    for key, value in saved.items():
        if isinstance(value, StoredTensor):
            dtype = live.moments or (master.dtype if value.dtype == saved_master else value.dtype)
            state[key] = torch.empty(master.shape, dtype=dtype, device=master.device)
            value.read_into(state[key], start)
        elif isinstance(value, torch.Tensor) and (value.dim() or on_device or key not in SCALAR_STATE):
            state[key] = value.to(master.device)
        else:
            state[key] = value
    live.write_state(master, state)

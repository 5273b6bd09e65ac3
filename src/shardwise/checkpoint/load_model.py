"""Match a checkpoint's weights to the model, and plan reading this rank's part of them."""

import functools
import logging
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwise.checkpoint.collective import on_all_ranks
from shardwise.checkpoint.stored import Checkpoint, StoredTensor, extra_state_of, some_of
from shardwise.checkpoint.training_state import TrainingState, plain_name, region_of
from shardwise.errors import CheckpointError
from shardwise.offload.disk import evict
from shardwise.precision.rounding import adopt_edits
from shardwise.sharding.parameter import ShardedParameter
from shardwise.sharding.tensors.gathered import GatheredTensor
from shardwise.state.gathered import GatheredParameters
from shardwise.torch_internals import has_load_hooks, loads_its_own_way

logger = logging.getLogger(__name__)

Change = Callable[[], object]
"""Made when everything has been checked."""


def warn_once(message: str) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        logger.warning(message)


def stored_names(training: TrainingState, checkpoint: Checkpoint) -> dict[ShardedParameter, str]:
    """For each parameter that the checkpoint has under any of its names, the name in `checkpoint.weights`."""
    found: dict[ShardedParameter, str] = {}
    for name, parameter in training.parameters.items():
        if (stored := checkpoint.ties.get(name, name)) in checkpoint.weights:
            found.setdefault(parameter, stored)
    return found


def plan_model(
    training: TrainingState, checkpoint: Checkpoint, rank: int, in_job: Collection[str], *, strict: bool, custom: bool
) -> Iterator[Change]:
    """`in_job` are the names that the model has on any rank."""
    names = stored_names(training, checkpoint)
    if custom:
        for stored in checkpoint.weights.values():
            stored.check()
        for parameter, name in names.items():
            if checkpoint.weights[name].shape == region_of(parameter).shape and parameter.trainable:
                yield functools.partial(_restore_precision, parameter, checkpoint.weights[name])
        return
    rank = rank if training.is_arranged_like(checkpoint) else _rank_with_the_same_box(checkpoint, names)
    _require_own_records(training, checkpoint, rank, strict=strict)
    own_buffers, extras = checkpoint.record("buffers", rank) or {}, checkpoint.record("extra_state", rank) or {}
    if len(checkpoint.stage_leaders) > 1 and not extras.keys() >= training.extras.keys():
        extras = extra_state_of(checkpoint) | extras
    # To DeepSpeed's files, extra state that is a tensor looks like a weight.
    extras |= {key: checkpoint.weights[key].read() for key in training.extras if key in checkpoint.weights}
    resized = _resized_buffers(training, checkpoint, own_buffers)
    _require_same_model(training, checkpoint, names, extras, resized, in_job, strict=strict)
    for parameter, name in names.items():
        checkpoint.weights[name].check(region_of(parameter))
        yield functools.partial(_read_parameter, parameter, checkpoint.weights[name])
    for name, buffer in training.buffers.items():
        if name in own_buffers:
            value = own_buffers[name]
        elif saved := checkpoint.weights.get(checkpoint.ties.get(name, name)):
            value = saved.read()
        else:
            continue
        if name in resized:
            yield functools.partial(resized[name].load_state_dict, {name.rpartition(".")[2]: value}, strict=False)
        else:
            yield functools.partial(buffer.copy_, value)
    if extras := {key: value for key, value in extras.items() if key in training.extras}:
        yield functools.partial(training.module.load_state_dict, extras, strict=False)


def _rank_with_the_same_box(checkpoint: Checkpoint, names: dict[ShardedParameter, str]) -> int:
    """In a model that splits itself, buffers may belong to a rank's part too."""
    for parameter, name in names.items():
        division = parameter.spec.division
        is_own_box = division.script_holds_box and not division.stored_as
        if division.boxes and is_own_box and region_of(parameter).box in checkpoint.weights[name].boxes:
            return division.boxes.holders[division.boxes.own][0]
    return 0


def _require_own_records(training: TrainingState, checkpoint: Checkpoint, rank: int, *, strict: bool) -> None:
    saved = checkpoint.record("own_part", rank)
    for name in saved["records"] if saved and saved != training.own_part() else ():
        if checkpoint.record(name, rank) and not checkpoint.is_uniform(name):
            what = name.replace("_", " ")
            problem = f"the model split itself, its ranks saved different {what}, and it is now split otherwise"
            if strict:
                raise CheckpointError(f"{problem}; pass load_module_strict=False to take those of one rank")
            logger.warning("%s, so those of rank %d are taken", problem, rank)


def _resized_buffers(
    training: TrainingState, checkpoint: Checkpoint, own: dict[str, torch.Tensor]
) -> dict[str, nn.Module]:
    """Those that were saved in another shape, each with a module that can load it, such as a quantiser's observer."""
    modules = {plain_name(f"{path}.").rstrip("."): module for path, module in training.module.named_modules()}
    resized = {}
    for name, buffer in training.buffers.items():
        stored, module = own.get(name, checkpoint.weights.get(name)), modules.get(name.rpartition(".")[0])
        if stored is not None and stored.shape != buffer.shape and module is not None and loads_its_own_way(module):
            resized[name] = module
    return resized


def run_load_hooks(training: TrainingState) -> None:
    """If a module has its own loading code, let the model load its own state dict. That code sees it gathered."""
    module, sharded = training.module, training.sharded
    has_hooks = any(map(has_load_hooks, module.modules()))
    if has_hooks if training.stages == 1 else any(training.job.share_json(has_hooks)):

        def load() -> None:
            if not has_hooks:
                return
            sharded.puts_off_gathers = True
            try:
                state = module.state_dict()
            finally:
                sharded.puts_off_gathers = False
            seen = tuple(f"{path}.".lstrip(".") for path, each in module.named_modules() if loads_its_own_way(each))
            for name, value in state.items():
                if name.startswith(seen) and isinstance(value, GatheredTensor) and value.copy_of:
                    value.copy_of.refresh()
            module.load_state_dict(state, strict=False)

        barrier = functools.partial(sharded.barrier, "the model's load hooks")
        on_all_ranks(training.job, "the checkpoint is loaded, but a module's own loading failed", load, barrier)


def call_custom_loader(training: TrainingState, checkpoint: Checkpoint, loader: Callable[..., Any]) -> None:
    """As on DeepSpeed, it is given the whole state dict and a model whose parameters are whole."""

    def call() -> None:
        source = {name: stored.read() for name, stored in checkpoint.weights.items()}
        source |= {name: source[target] for name, target in checkpoint.ties.items()}
        source |= extra_state_of(checkpoint)
        with GatheredParameters(training.module.parameters()), torch.no_grad():
            loader(src=source, dst=training.module)
        training.sharded.adopt_edits()

    on_all_ranks(training.job, "custom_load_fn failed", call, lambda: training.sharded.barrier("custom_load_fn"))


def _require_same_model(
    training: TrainingState,
    checkpoint: Checkpoint,
    names: dict[ShardedParameter, str],
    extras: dict[str, Any],
    resized: Collection[str],
    in_job: Collection[str],
    *,
    strict: bool,
) -> None:
    here = {name: (region_of(each).shape, each.master().dtype) for name, each in training.parameters.items()}
    here |= {name: (tuple(buffer.shape), buffer.dtype) for name, buffer in training.buffers.items()}
    stored = checkpoint.weights | {name: checkpoint.weights[target] for name, target in checkpoint.ties.items()}
    misfits = [
        f"{name} is {list(stored[name].shape)}, {stored[name].dtype} there and {list(shape)}, {dtype} here"
        for name, (shape, dtype) in here.items()
        if name in stored
        and ((stored[name].shape != shape and name not in resized) or _kind(stored[name].dtype) != _kind(dtype))
    ]
    if misfits:
        raise CheckpointError(f"it is of another model: {some_of(misfits, 3)}")
    excluded = set(checkpoint.excluded)
    present = {
        *stored,
        *excluded,
        *extras,
        *(name for name, parameter in training.parameters.items() if parameter in names),
    }
    untied = [
        name
        for name, parameter in training.parameters.items()
        if name in stored and checkpoint.ties.get(name, name) != names[parameter]
    ]
    differences = {
        "it lacks": [name for name in (*here, *training.extras) if name not in present],
        "the model lacks": [name for name in (*stored, *extras) if name not in in_job],
        "the model ties, and it does not,": untied,
    }
    report = "; ".join(f"{what} {some_of(which)}" for what, which in differences.items() if which)
    if report and strict:
        raise CheckpointError(f"it is of another model: {report}. To load what matches, pass load_module_strict=False")
    if report:
        warn_once(f"{checkpoint.path.parent} is loaded in part: {report}")


def _kind(dtype: torch.dtype) -> object:
    """Precision may change. Floats may not become packed integers."""
    return "float" if dtype.is_floating_point and dtype.itemsize > 1 else dtype


def _read_parameter(parameter: ShardedParameter, stored: StoredTensor) -> None:
    stored.read_into(parameter.master(), region_of(parameter))
    parameter.copy_master_to_weights()


def _restore_precision(parameter: ShardedParameter, stored: StoredTensor) -> None:
    """Where a custom loader has copied a master into a half weight, the master need not stay rounded."""
    master, compute = parameter.master(), parameter.spec.storage.dtypes.compute
    if master.dtype != compute:
        saved = torch.empty_like(master)
        stored.read_into(saved, region_of(parameter))
        adopt_edits(saved, master.to(compute))
        evict(master.copy_(saved))

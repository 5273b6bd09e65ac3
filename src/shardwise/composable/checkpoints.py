"""Checkpoints of a model under `fully_shard`, in the engine's format."""

import os
import weakref
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shardwise.checkpoint.load import LoadOptions, load
from shardwise.checkpoint.save import SaveOptions, Saver
from shardwise.checkpoint.training_state import TrainingState
from shardwise.composable.optimizers import adopt
from shardwise.errors import ConfigError, UsageError
from shardwise.sharding.model import ShardedModel
from shardwise.sharding.parameter import sharded_parameter

_SAVERS: weakref.WeakKeyDictionary[ShardedModel, Saver] = weakref.WeakKeyDictionary()


def save_checkpoint(
    save_dir: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    lr_scheduler: Any = None,
    *,
    tag: str | int,
    client_state: Mapping[str, Any] | None = None,
    save_latest: bool = True,
    exclude_frozen_parameters: bool = False,
    node_local_storage: bool = False,
    background: bool = False,
    keep_last: int | None = None,
) -> None:
    """Write what `engine.save_checkpoint` does, for a model under `fully_shard`. All ranks call it.

    Args:
        save_dir: The folder that holds the tags.
        model: The whole model.
        optimizer: Its optimizer, whose state is saved too.
        lr_scheduler: That optimizer's scheduler.
        tag: The name of this checkpoint's folder.
        client_state: Values of your own, which `load_checkpoint` returns.
        save_latest: Make this the checkpoint that is loaded by default.
        exclude_frozen_parameters: Leave out those that are not trained.
        node_local_storage: Each machine has a disk of its own.
        background: Return when the state has been copied, and write it meanwhile.
        keep_last: Remove all but this many of the tags that differ from this one only in their numbers.
    """
    if keep_last is not None and keep_last < 1:
        raise ConfigError(f"keep_last must be at least 1, not {keep_last}")
    training = _barrier("save_checkpoint", model, optimizer, lr_scheduler)
    options = SaveOptions(save_latest, exclude_frozen_parameters, node_local_storage, background, keep_last)
    _saver(model).save(training, save_dir, str(tag), options, client_state, {})


def load_checkpoint(
    load_dir: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    lr_scheduler: Any = None,
    *,
    tag: str | int | None = None,
    load_module_strict: bool = True,
    allow_pickle: bool = False,
) -> tuple[str, dict[str, Any]] | tuple[None, None]:
    """Load a checkpoint of either front end, from any layout, into a model under `fully_shard`. All ranks call it.

    Args:
        load_dir: The folder that holds the tags.
        model: The whole model.
        optimizer: Its optimizer. Without one, only the weights are loaded.
        lr_scheduler: That optimizer's scheduler.
        tag: The checkpoint to load. The default is the latest.
        load_module_strict: Raise if the checkpoint and the model do not have the same tensors.
        allow_pickle: Load values that were pickled, which can run any code.

    Returns:
        The path and the client state, or two Nones if nothing has been saved there.
    """
    training = _barrier("load_checkpoint", model, optimizer, lr_scheduler)
    wait_for_checkpoint(model)
    options = LoadOptions(strict=load_module_strict, progress=optimizer is not None, allow_pickle=allow_pickle)
    return load(training, load_dir, None if tag is None else str(tag), options)


def wait_for_checkpoint(model: nn.Module) -> None:
    """Until a background save of this model is on the disk. Raises if it failed."""
    _saver(model).wait()


def _sharded(model: nn.Module) -> ShardedModel:
    parameters = map(sharded_parameter, model.parameters()) if isinstance(model, nn.Module) else ()
    sharded = next((parameter.model for parameter in parameters if parameter and parameter.shows_masters), None)
    if sharded is None:
        raise UsageError("this needs a model that has been through fully_shard; an engine has methods of its own")
    return sharded


def _saver(model: nn.Module) -> Saver:
    return _SAVERS.setdefault(_sharded(model), Saver(_sharded(model).groups.ranks))


def _barrier(call: str, model: nn.Module, optimizer: Optimizer | None, scheduler: Any) -> TrainingState:
    if scheduler is not None and optimizer is None:
        raise UsageError(f"{call} needs the optimizer that lr_scheduler belongs to")
    sharded = _sharded(model)
    if not sharded.groups.spans_job:
        raise UsageError(f"{call} needs a mesh of all the job's ranks; for a sub-mesh use torch.distributed.checkpoint")
    sharded.barrier(call)
    if optimizer is not None:
        adopt(optimizer)
    return TrainingState(model, sharded, optimizer, scheduler)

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
from shardwise.composable.runtime import Runtime, TwinParameter
from shardwise.errors import ConfigError, UsageError
from shardwise.platforms.pytorch.parameter import link_of

_SAVERS: weakref.WeakKeyDictionary[Runtime, Saver] = weakref.WeakKeyDictionary()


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
    """What `engine.save_checkpoint` does, for a model under `fully_shard`. All ranks call it."""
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
    """Returns the path and the client state, or two Nones if nothing has been saved there. All ranks call it."""
    training = _barrier("load_checkpoint", model, optimizer, lr_scheduler)
    wait_for_checkpoint(model)
    options = LoadOptions(strict=load_module_strict, progress=optimizer is not None, allow_pickle=allow_pickle)
    return load(training, load_dir, None if tag is None else str(tag), options)


def wait_for_checkpoint(model: nn.Module) -> None:
    """Until a background save of this model is on the disk. Raises if it failed."""
    _saver(model).wait()


def _runtime(model: nn.Module) -> Runtime:
    links = map(link_of, model.parameters()) if isinstance(model, nn.Module) else ()
    runtime: Runtime | None = next((link.owner for link in links if isinstance(link, TwinParameter)), None)
    if runtime is None:
        raise UsageError("this needs a model that has been through fully_shard; an engine has methods of its own")
    return runtime


def _saver(model: nn.Module) -> Saver:
    return _SAVERS.setdefault(_runtime(model), Saver())


def _barrier(call: str, model: nn.Module, optimizer: Optimizer | None, scheduler: Any) -> TrainingState:
    if scheduler is not None and optimizer is None:
        raise UsageError(f"{call} needs the optimizer that lr_scheduler belongs to")
    runtime = _runtime(model)
    runtime.barrier(call)
    return TrainingState(model, runtime, optimizer, scheduler)

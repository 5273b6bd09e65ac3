"""Checkpoints whose dict the framework's hooks may read and edit, as folders of the engine or as single files."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwise.checkpoint.collective import on_all_ranks
from shardwise.checkpoint.finding import find_tag, open_folder
from shardwise.engine.engine import Engine
from shardwise.errors import CheckpointError
from shardwise.state.dicts import full_state_dict
from shardwise.torch_internals import tree_map_only

WEIGHTS = "state_dict"


def live_weights(model: nn.Module) -> dict[str, Any]:
    """The parameters themselves, so that nothing is gathered unless a hook reads it."""
    return model.state_dict(keep_vars=True)


def local_path(path: str | os.PathLike[str]) -> Path:
    if "://" in (text := os.fspath(path).removeprefix("file://")):
        raise CheckpointError(f"{text} is not a local path; sharded checkpoints need a mounted file system")
    return Path(text).expanduser()


def save_folder(engine: Engine, root: Path, tag: str, checkpoint: Mapping[str, Any], **options: bool) -> None:
    """The engine saves the weights. Those that a hook has put in their place, such as averages, go beside them."""
    live = live_weights(engine.module)
    replaced = {name: value for name, value in checkpoint.get(WEIGHTS, {}).items() if value is not live.get(name)}
    engine.save_checkpoint(root, tag, {**checkpoint, WEIGHTS: replaced}, **options)
    engine.wait_for_checkpoint()  # the framework goes on to link to it, and to delete the one before


def with_live_weights(client_state: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """The dict as the hooks left it when it was saved."""
    return {**client_state, WEIGHTS: {**live_weights(model), **client_state.get(WEIGHTS, {})}}


def read_client_state(root: Path, *, allow_pickle: bool) -> dict[str, Any]:
    """Before there is an engine to load the rest."""
    tag = find_tag(root, None)
    if tag is None:
        raise CheckpointError(f"there is no checkpoint at {root}")
    stored = open_folder(root / tag, allow_pickle=allow_pickle)
    return dict(stored.record("client_state", dist.get_rank() if stored.ranks == dist.get_world_size() else 0) or {})


def save_file(
    engine: Engine, path: Path, checkpoint: dict[str, Any], write: Callable[[Any], object], *, exclude_frozen: bool
) -> None:
    """Rank 0 calls `write` with whole masters wherever the checkpoint holds a live parameter."""
    live = live_weights(engine.module)
    whole = full_state_dict(engine.module, rank0_only=True, exclude_frozen_parameters=exclude_frozen)

    def on_first_rank() -> None:
        if engine.global_rank == 0:
            left_out = {id(live[name]) for name in live.keys() - whole.keys()}
            weights = {name: value for name, value in checkpoint[WEIGHTS].items() if id(value) not in left_out}
            copies = {id(live[name]): value for name, value in whole.items()}
            write(tree_map_only(torch.Tensor, lambda t: copies.get(id(t), t), {**checkpoint, WEIGHTS: weights}))

    on_all_ranks(
        engine._sharded.coordinator, f"{path} was not written", on_first_rank, lambda: engine._sharded.barrier("save")
    )


@contextlib.contextmanager
def opting_in_by(argument: str) -> Iterator[None]:
    """A refusal to unpickle must name an argument that the framework's user can reach."""
    try:
        yield
    except CheckpointError as error:
        error.args = (str(error).replace("allow_pickle=True to load_checkpoint", argument),)
        raise

"""One rank fails at each allocation, message and file operation of a step and a save, in turn."""

import builtins
import contextlib
import errno
import functools
import io
import os
import shutil
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from torch import nn
from twin import adamw, config_for, engine_for, plain_loss, seeded, train_step

import shardwise

ALLOCATORS = ("empty", "empty_like", "zeros", "zeros_like", "cat", "stack", "tensor")
FILE_CALLS = ("fsync", "mkdir", "open", "rename", "replace", "rmdir", "scandir", "unlink")
SITES = {
    "allocation": (MemoryError, [(torch, name) for name in ALLOCATORS]),
    "message": (RuntimeError, [(dist.ProcessGroup, "send"), (dist.ProcessGroup, "recv")]),
    "file operation": (
        functools.partial(OSError, errno.EIO),
        [(builtins, "open"), (io, "open"), *((os, name) for name in FILE_CALLS)],
    ),
}
CAUSE = "the injected fault"


def _engine():
    model = seeded(lambda: nn.Sequential(nn.Linear(5, 7, bias=False), nn.Linear(7, 1, bias=False)))
    return engine_for(model, config_for(3), adamw)


def _place():
    """The lines of Shardwise that led here. Calls with the same lines fail alike."""
    frame, lines = sys._getframe(), []
    while frame := frame.f_back:
        lines += [(frame.f_code.co_name, frame.f_lineno)] * frame.f_globals["__name__"].startswith("shardwise.")
    return tuple(lines)


@contextlib.contextmanager
def _injecting(kind, target):
    error, calls = SITES[kind]
    places = {}

    def failing(original):
        def call(*args, **kwargs):
            if (place := _place()) and place not in places and place[-1][0] != "_run":  # not the watchdog's
                places[place] = None
                if len(places) - 1 == target:
                    raise error(CAUSE)
            return original(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for owner, name in calls:
            stack.enter_context(mock.patch.object(owner, name, failing(getattr(owner, name))))
        yield places


def _step_and_save(folder, kind, victim, target):
    """What this rank ended with, and how many places it passed."""
    engine = _engine()
    engine.load_checkpoint(folder)
    with _injecting(kind, target) if dist.get_rank() == victim else contextlib.nullcontext(()) as places:
        try:
            train_step(engine, plain_loss, 1)
            engine.save_checkpoint(folder)
        except Exception as error:
            sys.last_value = error  # the rank now ends as if it were uncaught
            return (type(error), f"{error} {error.__cause__}"), len(places)
    return None, len(places)


def _prepare(folder):
    engine, states = _engine(), []
    for step in range(2):
        train_step(engine, plain_loss, step)
        states.append(shardwise.full_state_dict(engine.module))
        if not step:
            engine.save_checkpoint(folder)
    return states


def _load_each(folders, states):
    engine = _engine()
    for folder in folders:
        engine.load_checkpoint(folder)
        torch.testing.assert_close(shardwise.full_state_dict(engine.module), states[engine.global_steps - 1])


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("kind", "victim"), [("allocation", 1), ("message", 1), ("file operation", 0), ("file operation", 1)]
)
def test_every_run_ends_soon_with_its_cause_and_the_last_checkpoint_loads(tmp_path, kind, victim):
    states, folders, failures = run_ranks(2, _prepare, tmp_path / "start")[0], [], 0
    while True:
        target, folder = len(folders), shutil.copytree(tmp_path / "start", tmp_path / str(len(folders)))
        folders.append(folder)
        results = run_ranks(2, _step_and_save, folder, kind, victim, target, timeout=30)
        (own, count), (other, _) = results[victim], results[1 - victim]
        if count <= target:
            assert own is other is None
            break
        # A fault in tidying up, after the checkpoint is whole, is no failure.
        assert own or (kind == "file operation" and (folder / "latest").read_text().strip() == "global_step2"), target
        assert own is None or CAUSE in own[1], (target, own)
        assert other is None or CAUSE in other[1] or f"rank {victim}" in other[1], (target, other)
        failures += bool(own)
    print(f"{kind} on rank {victim}: {len(folders) - 1} places, {failures} failures")
    assert failures >= 3
    run_ranks(1, _load_each, folders, states)

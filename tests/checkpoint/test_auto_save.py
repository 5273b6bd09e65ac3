"""`shardwise.auto_save`: by steps, by time and on signals."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from twin import Mlp, adamw, config_for, engine_for, plain_loss, seeded, train_step

import shardwise


def _engine(folder, **options):
    return engine_for(seeded(Mlp), config_for(3, 2, shardwise={"auto_save": {"path": str(folder), **options}}), adamw)


def _steps_saved(folder):
    return sorted(int(path.name.removeprefix("global_step")) for path in folder.glob("global_step*"))


def _by_steps_and_time(folder):
    engine = _engine(folder, every_steps=3, every_minutes=60)
    for batch in range(14):
        if batch == 7 and dist.get_rank() == 1:
            engine._auto_saver._saved_at -= 3600
        train_step(engine, plain_loss, batch)
    assert _steps_saved(folder) == [3, 4, 6]
    resumed = _engine(folder / "other")
    resumed.load_checkpoint(folder)
    assert (resumed.global_steps, resumed.micro_steps) == (6, 12)
    for batch in (12, 13):
        train_step(resumed, plain_loss, batch)
    torch.testing.assert_close(*(shardwise.full_state_dict(each.module) for each in (engine, resumed)), rtol=0, atol=0)
    with engine.join():
        for batch in range(4 * dist.get_rank()):
            train_step(engine, plain_loss, batch)
    assert _steps_saved(folder) == [3, 4, 6, 9]


def test_it_saves_by_steps_and_when_any_rank_s_clock_says_so(tmp_path):
    run_ranks(2, _by_steps_and_time, tmp_path)


def _signalled(folder):
    engine = _engine(folder)
    signals = {(2, 0): signal.SIGUSR1, (7, 1): signal.SIGTERM}
    with pytest.raises(SystemExit) as ending:
        for batch in range(20):
            if number := signals.get((batch, dist.get_rank())):
                os.kill(os.getpid(), number)
            train_step(engine, plain_loss, batch)
    engine.destroy()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    return ending.value.code, _steps_saved(folder)


def test_a_signal_to_one_rank_saves_on_all_and_sigterm_then_exits(tmp_path):
    assert run_ranks(2, _signalled, tmp_path) == [(143, [2, 4])] * 2

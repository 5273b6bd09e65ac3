"""What the engine prints and logs, read back through the real libraries."""

import csv
import json
import shutil
import sys

import pytest
import torch.distributed as dist
from ranks import run_ranks
from twin import Mlp, Twin, config_for, engine_for, plain_loss, seeded, train_step

import shardwise

RATES = {"type": "StepLR", "params": {"step_size": 1, "gamma": 0.5}}


def _train(settings, steps=3):
    """The mean loss of each step, from plain PyTorch."""
    model = seeded(Mlp)
    twin, losses = Twin(model), []
    engine = engine_for(model, config_for(2, 2, scheduler=RATES, **settings))
    for step in range(steps):
        batches, ranks = (2 * step, 2 * step + 1), range(dist.get_world_size())
        each = [plain_loss(twin.model, rank, batch).item() for rank in ranks for batch in batches]
        losses.append(sum(each) / len(each))
        twin.step(plain_loss, batches)
        twin.optimizer.param_groups[0]["lr"] /= 2
        for batch in batches:
            train_step(engine, plain_loss, batch)
    return losses, engine


def _log_to_files(folder):
    block = {"enabled": True, "output_path": folder, "job_name": "=run"}
    return _train({"tensorboard": block, "csv_monitor": block})[0]


def test_tensorboard_and_csv_hold_the_mean_loss_and_the_rate(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    losses = run_ranks(2, _log_to_files, tmp_path)[0]
    assert len(list(tmp_path.glob("=run/events*"))) == 1
    events = EventAccumulator(str(tmp_path / "=run")).Reload()
    for name, expected in (("train_loss", losses), ("lr", [0.05, 0.025, 0.0125])):
        header, *rows = csv.reader((tmp_path / "=run" / f"Train_Samples_{name}.csv").read_text().splitlines())
        assert header == ["step", name]
        for logged in (rows, [(event.step, event.value) for event in events.Scalars(f"Train/Samples/{name}")]):
            assert [int(step) for step, _ in logged] == [16, 32, 48]
            assert [float(value) for _, value in logged] == pytest.approx(expected, rel=1e-5)


def _log_to_wandb(folder):
    import os

    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true", WANDB_CONSOLE="off")
    os.environ.update({f"WANDB_{name}DIR": str(folder) for name in ("", "CONFIG_", "CACHE_", "DATA_")})
    import wandb

    wandb.setup(wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True))
    losses, engine = _train({"wandb": {"enabled": True, "project": "tiny", "group": "g", "team": "t"}})
    run = wandb.run
    assert run.offline and (run.project, run.group, run.entity) == ("tiny", "g", "t")
    summary = dict(run.summary)
    engine.destroy()
    assert wandb.run is None
    wandb.teardown()
    return losses, summary


def test_wandb_offline(tmp_path):
    losses, summary = run_ranks(1, _log_to_wandb, tmp_path)[0]
    assert summary["Train/Samples/train_loss"] == pytest.approx(losses[-1], rel=1e-5)
    assert (summary["Train/Samples/lr"], summary["Train/samples"]) == (0.0125, 24)
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert json.dumps(0.025).encode() in record.read_bytes()


def _monitors_that_cannot_write(folder):
    (folder / "file").touch()
    sys.modules["wandb"] = None
    for settings, message in (
        ({"csv_monitor": {"enabled": True, "output_path": folder / "file"}}, "csv_monitor.output_path: cannot create"),
        ({"wandb": {"enabled": True}}, r"pip install 'shardwise\[wandb\]'"),
    ):
        with pytest.raises(shardwise.ConfigError, match=message):
            _train(settings)
    engine = _train({"csv_monitor": {"enabled": True, "output_path": folder / "logs"}}, steps=1)[1]
    shutil.rmtree(folder / "logs")
    for batch in range(2):
        train_step(engine, plain_loss, batch)
    assert engine.global_steps == 2


def test_a_monitor_fails_at_the_start_or_not_at_all(tmp_path):
    run_ranks(1, _monitors_that_cannot_write, tmp_path)


def _print_to(folder):
    with (folder / f"rank{dist.get_rank()}").open("w") as sys.stdout:
        _train({"steps_per_print": "2"}, steps=5)
        _train({"steps_per_print": float("inf")}, steps=1)
        _train({}, steps=1)
    sys.stdout = sys.__stdout__


def test_steps_per_print_prints_on_rank_0_only(tmp_path):
    run_ranks(2, _print_to, tmp_path)
    assert [line.partition(";")[0] for line in (tmp_path / "rank0").read_text().splitlines()] == [
        "step 2: lr 0.025, loss scale 1, 0 skipped",
        "step 4: lr 0.00625, loss scale 1, 0 skipped",
    ]
    assert (tmp_path / "rank1").read_text() == ""

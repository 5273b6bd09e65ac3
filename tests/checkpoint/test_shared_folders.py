"""Several jobs in one folder, on a local disk and on simulated cluster file systems."""

import contextlib
import itertools
import os
import shutil
import sys
import time
from unittest import mock

import mounts
import pytest
import torch
import torch.distributed as dist
from checkpointed import assert_same, engine_of, everything, settings, train
from ranks import run_ranks

import shardwise
from shardwise import CheckpointError
from shardwise.checkpoint.finding import open_checkpoint
from shardwise.checkpoint.folder import staging
from shardwise.checkpoint.tensor_files import TensorFile


@contextlib.contextmanager
def _before_call(number, action, names=("replace", "mkdir", "listdir")):
    """Runs `action` just before that call on the disk, and yields a list that then holds its result."""
    calls, results = itertools.count(-number), []

    def watch(_frame, event, function):
        if event == "c_call" and function.__name__ in names and function.__module__ == "posix" and not next(calls):
            results.append(action())

    sys.setprofile(watch)
    try:
        yield results
    finally:
        sys.setprofile(None)


def _job(value, **config):
    """Its checkpoints can be told by their weights."""
    model = torch.nn.Linear(2, 2, bias=False)
    torch.nn.init.constant_(model.weight, value)
    config |= {"train_micro_batch_size_per_gpu": 1}
    return shardwise.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=config)[0]


def _whose(root):
    """Reads all of the checkpoint that `latest` names."""
    checkpoint = open_checkpoint(root)
    for path in checkpoint.files():
        checkpoint.check_file(path)
    return checkpoint.weights["weight"].read().unique().item()


def _elsewhere(action):
    with mock.patch("socket.gethostname", return_value="another-host"):
        return action()


def _one_save_inside_another(root, mount):
    first, second = (_job(value, shardwise={"keep_last_checkpoints": 1}) for value in (1, 2))
    winners = set()
    with mount().mounted():
        for case, (existing, theirs) in enumerate([(None, "t1"), ("t1", "t1"), ("t0", "t2")]):
            for number in itertools.count():
                folder = root / f"{case}-{number}"
                if existing:
                    _job(0).save_checkpoint(folder, existing)
                rival = lambda: _elsewhere(lambda: second.save_checkpoint(folder, theirs))  # noqa: B023, E731
                with _before_call(number, rival) as happened:
                    first.save_checkpoint(folder, "t1")
                if not happened:
                    break
                winners.add((case, _whose(folder)))
                first.save_checkpoint(folder, "t1")
                assert sorted(path.name for path in folder.iterdir()) == ["latest", "t1"]
                assert len(list((folder / "t1").iterdir())) == 3
    assert winners == set(itertools.product(range(3), (1, 2)))


@pytest.mark.parametrize("mount", [mounts.Local, mounts.BucketThatRenamesFiles, mounts.BucketThatRenamesPiecemeal])
def test_another_job_saving_at_any_step_of_a_save_leaves_one_whole_checkpoint(tmp_path, mount):
    run_ranks(1, _one_save_inside_another, tmp_path, mount)


def _taken_for_abandoned(root):
    first, second, refusals = _job(1), _job(2), 0
    with mounts.BucketThatRenamesFiles().mounted():  # no lock holds, and both jobs claim the same host name
        for number in itertools.count():
            with _before_call(number, lambda: second.save_checkpoint(root, "t")) as happened:
                try:
                    first.save_checkpoint(root, "t")
                except CheckpointError:
                    refusals += 1
            if not happened:
                break
            assert _whose(root) in (1, 2)
    assert refusals > 3


def test_a_save_that_is_wrongly_taken_for_abandoned_fails_and_loses_nothing(tmp_path):
    run_ranks(1, _taken_for_abandoned, tmp_path)


def _racing(root):
    rank, world = dist.get_rank(), dist.group.WORLD
    dist.destroy_process_group()
    shardwise.init_distributed(rank=0, world_size=1)
    job = _job(rank + 1)
    for _ in range(20):
        world.barrier().wait()
        job.save_checkpoint(root, "last")
        world.barrier().wait()
        assert _whose(root) in (1, 2)


def test_two_processes_that_save_one_tag_at_once_both_succeed(tmp_path):
    run_ranks(2, _racing, tmp_path)


def _rivals_on_own_disks(root):
    os.environ["LOCAL_RANK"] = "0"
    disk, job = root / str(dist.get_rank()), _job(1, checkpoint={"use_node_local_storage": True})
    job.save_checkpoint(disk, "t")
    with contextlib.ExitStack() as stack:
        if dist.get_rank():  # another job has got as far as this on one disk only
            stack.enter_context(staging(disk, "0" * 12))
            (disk / "t" / f"{'0' * 12}-manifest.json").touch()
        with pytest.raises(CheckpointError, match="another job is saving the same tag"):
            _job(2, checkpoint={"use_node_local_storage": True}).save_checkpoint(disk, "t")
    reader = _job(0)
    reader.load_checkpoint(disk)
    assert reader.module.weight.eq(1).all()


def test_node_local_storage_refuses_a_second_job_on_a_tag(tmp_path):
    run_ranks(2, _rivals_on_own_disks, tmp_path)


def _replaced_while_loading(root):
    old, new = train(engine_of(settings(1)), [0]), train(engine_of(settings(1)), [1, 2])
    old.save_checkpoint(root / "old", "t")
    new.save_checkpoint(root / "new", "t")
    states, reader, rank = {1: everything(old), 2: everything(new)}, engine_of(settings(3), seed=1), dist.get_rank()
    loaded = []
    for method, number in [("__init__", 0), ("check", 3), ("read_into", 0), ("read_into", 12), ("read_into", 10**6)]:
        folder, calls, original = root / f"{method}{number}", itertools.count(-number), getattr(TensorFile, method)
        if rank == 0:
            shutil.copytree(root / "old", folder)

        def replace_first(*arguments, folder=folder, calls=calls, original=original):
            if rank == 1 and not next(calls):
                shutil.copytree(root / "new", folder, dirs_exist_ok=True)
                for path in (root / "old" / "t").glob("*.safetensors"):
                    (folder / "t" / path.name).unlink()
            return original(*arguments)

        with mock.patch.object(TensorFile, method, replace_first):
            reader.load_checkpoint(folder)
        assert_same(everything(reader), states[reader.global_steps])
        loaded.append(reader.global_steps)
    assert loaded == [2, 2, 2, 2, 1], loaded


def test_a_load_during_a_replacement_gets_the_old_or_the_new(tmp_path):
    run_ranks(2, _replaced_while_loading, tmp_path)


def _replaced_for_ever(root):
    saver, check = _job(1), TensorFile.check
    saver.save_checkpoint(root, "t")
    with (
        mock.patch.object(TensorFile, "check", lambda *args: (saver.save_checkpoint(root, "t"), check(*args))),
        pytest.raises(CheckpointError, match="replaced the checkpoint during 9 earlier"),
    ):
        _job(2).load_checkpoint(root)


def test_a_load_that_is_always_overtaken_says_so(tmp_path):
    run_ranks(1, _replaced_for_ever, tmp_path)


def _resume_on_each(root):
    engine, reader = engine_of(settings(3, shardwise={"keep_last_checkpoints": 1})), engine_of(settings(1), seed=1)
    for mount in [
        mounts.Nfs,
        mounts.NfsThatResends,
        mounts.LustreWithoutLocks,
        mounts.BucketThatRenamesFiles,
        mounts.BucketThatRenamesPiecemeal,
    ]:
        with mount().mounted():
            for tag in ("t1", "t1", "t2"):
                train(engine, [0]).save_checkpoint(root / mount.__name__, tag)
                reader.load_checkpoint(root / mount.__name__)
                assert_same(everything(reader), everything(engine))
        assert sorted(os.listdir(root / mount.__name__)) == ["latest", "t2"], mount
    before = sorted(root.rglob("*"))
    with mounts.BucketWithoutRenaming().mounted(), pytest.raises(CheckpointError, match="cannot rename one file"):
        engine.save_checkpoint(root / "Nfs", "t2")
    dist.barrier()
    assert dist.get_rank() or sorted(root.rglob("*")) == before


def test_two_ranks_save_and_resume_on_each_file_system_or_are_refused(tmp_path):
    run_ranks(2, _resume_on_each, tmp_path)


def _cut_short(root, mount):
    old, new = _job(0), _job(1, shardwise={"keep_last_checkpoints": 1})
    for tag in ("t1", "t2"):
        outcomes = []
        for number in itertools.count():
            live, left = root / f"{tag}-{number}", root / f"{tag}-{number}-left"
            old.save_checkpoint(live, "t1")
            copy = lambda: shutil.copytree(live, left)  # noqa: B023, E731
            with mount().mounted():
                with _before_call(number, copy, ("replace", "unlink")) as happened:
                    _elsewhere(lambda: new.save_checkpoint(live, tag))  # noqa: B023
                if not happened:
                    break
                outcomes.append(_whose(left))
                hidden = set(left.glob(".*"))
                new.save_checkpoint(left, tag)
                assert set(left.glob(".*")) == hidden  # for all that this machine knows, that job still runs
                with mock.patch("time.time", return_value=time.time() + 3601):
                    new.save_checkpoint(left, tag)
            assert _whose(left) == 1 and not list(left.glob(".*")) and len(list((left / tag).iterdir())) == 3
        assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


@pytest.mark.parametrize("mount", [mounts.BucketThatRenamesFiles, mounts.BucketThatRenamesPiecemeal])
def test_a_save_cut_short_on_a_bucket_loses_nothing_and_is_cleared_after_an_hour(tmp_path, mount):
    run_ranks(1, _cut_short, tmp_path, mount)


def _locks_on_nfs(root):
    with mounts.Nfs().mounted(), staging(root, "0" * 12):
        with mock.patch("time.time", return_value=time.time() + 3601):
            _job(1).save_checkpoint(root)
        assert (root / f".{'0' * 12}.partial").is_dir()


def test_a_running_save_holds_its_lock_on_nfs(tmp_path):
    run_ranks(1, _locks_on_nfs, tmp_path)

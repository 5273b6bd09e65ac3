"""Kills, full disks, damage and misuse: the last complete checkpoint loads, or all ranks say what is wrong."""

import contextlib
import errno
import fcntl
import itertools
import json
import os
import resource
import shutil
import signal
import sys
import threading
import zlib
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checkpointed import assert_same, engine_of, everything, settings, tied, train
from pickles import Marker
from ranks import run_ranks

import shardwise
from shardwise import CheckpointError
from shardwise.checkpoint.finding import open_checkpoint

_DISK_CALLS = {"open", "write", "flush", "fsync", "replace", "rename", "unlink", "mkdir", "rmdir"}


@contextlib.contextmanager
def _before_each_disk_call(action):
    def watch(_frame, event, function):
        if event == "c_call" and function.__name__ in _DISK_CALLS:
            action(function.__name__)

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


def _listing(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*"))


def _kill_at_each_step(root, tag):
    config = settings(2, shardwise={"keep_last_checkpoints": 1})
    engine, reader = train(engine_of(config), [0]), engine_of(config, seed=1)
    engine.save_checkpoint(root / "before", tag)
    states = {1: everything(engine), 2: everything(train(engine, [1]))}
    outcomes = []
    for fatal in itertools.count():
        folder = shutil.copytree(root / "before", root / str(fatal))
        if not (child := os.fork()):  # a job of one rank has no connections, so its copy is a job too
            calls = itertools.count(-fatal)
            with _before_each_disk_call(lambda _, calls=calls: next(calls) or os.kill(os.getpid(), signal.SIGKILL)):
                try:
                    engine.save_checkpoint(folder, tag)
                    os._exit(0)
                finally:
                    os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        reader.load_checkpoint(folder)
        assert_same(everything(reader), states[reader.global_steps])
        outcomes.append(reader.global_steps)
        for visible in folder.glob("global_step*"):  # Trainer takes any of these for a checkpoint
            opened = open_checkpoint(visible)
            for path in opened.files():
                opened.check_file(path)
        engine.save_checkpoint(folder, tag)
        assert len(_listing(folder)) == len(_listing(root / "before")), _listing(folder)
        if status == 0:
            break
    return outcomes


@pytest.mark.parametrize("tag", [None, "overwritten"])
def test_a_kill_at_every_step_of_a_save_loses_nothing(tmp_path, tag):
    (outcomes,) = run_ranks(1, _kill_at_each_step, tmp_path, tag)
    assert outcomes == sorted(outcomes) and outcomes.count(1) > 30 and outcomes.count(2) > 3


def _moments_of_two_machines(root, tag):
    """What both disks hold before each call on either: all that a power cut could leave."""
    rank = dist.get_rank()
    os.environ["LOCAL_RANK"] = "0"
    config = settings(1, checkpoint={"use_node_local_storage": True}, shardwise={"keep_last_checkpoints": 1})
    engine, reader = train(engine_of(config), [0]), engine_of(config, seed=1)
    engine.save_checkpoint(root / "disks" / str(rank), tag)
    states = {1: everything(engine), 2: everything(train(engine, [1]))}
    lock = os.open(root, os.O_RDONLY)

    def watch(_frame, event, function):
        if event.startswith("c_") and function.__name__ in {"replace", "rename", "unlink", "mkdir", "rmdir"}:
            fcntl.flock(lock, fcntl.LOCK_EX if event == "c_call" else fcntl.LOCK_UN)
            if event == "c_call" and function.__module__ == "posix":
                shutil.copytree(root / "disks", root / f"moment{len(list(root.iterdir())):03}")

    sys.setprofile(watch)
    engine.save_checkpoint(root / "disks" / str(rank), tag, client_state={"rank": rank})
    sys.setprofile(None)
    outcomes = []
    for moment in [*sorted(root.glob("moment*")), root / "disks"]:
        _, client_state = reader.load_checkpoint(moment / str(rank))
        assert_same(everything(reader), states[reader.global_steps])
        outcomes.append(reader.global_steps)
    assert outcomes == sorted(outcomes) and set(outcomes) == {1, 2} and client_state == {"rank": rank}
    return states[2]


def _from_one_machine(root, expected):
    engine = engine_of(settings(3), seed=1)
    with pytest.raises(CheckpointError, match=r"rank00001-\w+.safetensors is missing; if each machine"):
        engine.load_checkpoint(root / "0")
    shutil.copytree(root / "1", root / "0", dirs_exist_ok=True)
    engine.load_checkpoint(root / "0")
    assert_same(everything(engine), expected)


@pytest.mark.parametrize("tag", [None, "overwritten"])
def test_machines_with_their_own_disks_agree_at_every_moment(tmp_path, tag):
    expected = run_ranks(2, _moments_of_two_machines, tmp_path, tag)[0]
    run_ranks(1, _from_one_machine, tmp_path / "disks", expected)


def _order_of_syncs(root):
    engine, events = engine_of(settings(1)), []
    engine.save_checkpoint(root, "a")
    fsync, replace = os.fsync, os.replace

    def note_sync(descriptor):
        events.append(("sync", os.fstat(descriptor).st_ino))
        fsync(descriptor)

    def note_replace(source, target):
        events.append(("name", Path(target)))
        replace(source, target)

    with mock.patch("os.fsync", note_sync), mock.patch("os.replace", note_replace):
        for tag in ("a", "b"):
            events.clear()
            engine.save_checkpoint(root, tag)
            published = events.index(("name", root / "a" / "manifest.json" if tag == "a" else root / "b"))
            latest = events.index(("name", root / "latest"))
            for path in [root / tag, *(root / tag).iterdir()]:
                assert ("sync", path.stat().st_ino) in events[:published], path
            assert ("sync", (root / "a" if tag == "a" else root).stat().st_ino) in events[published:latest]
            assert ("sync", (root / "latest").stat().st_ino) in events[:latest]
            assert ("sync", root.stat().st_ino) in events[latest:]


def test_nothing_is_named_before_it_is_on_the_disk(tmp_path):
    run_ranks(1, _order_of_syncs, tmp_path)


def _full_disk(root):
    engine, reader = train(engine_of(settings(3)), [0]), engine_of(settings(1), seed=1)
    engine.save_checkpoint(root, "a")
    before, saved = _listing(root), everything(engine)
    train(engine, [1])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for tag in ("a", "b"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000 if dist.get_rank() else limits[0], limits[1]))
        with pytest.raises(CheckpointError, match=r"rank00001-training.safetensors cannot be written.*\(on rank 1\)"):
            engine.save_checkpoint(root, tag)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        dist.barrier()
        assert _listing(root) == before
        dist.barrier()
    fsync, failures = os.fsync, 0
    for fatal in itertools.count():  # where a full disk shows only when the data is flushed, to a file or a folder
        calls = itertools.count(-fatal)

        def failing(descriptor, calls=calls):
            if dist.get_rank() == 0 and not next(calls):
                raise OSError(errno.ENOSPC, "No space left on device")
            fsync(descriptor)

        try:
            with mock.patch("os.fsync", failing):
                engine.save_checkpoint(root, "a")
            break
        except CheckpointError as error:
            failures += 1
            assert "No space left" in str(error)
            reader.load_checkpoint(root)
            assert_same(everything(reader), saved if reader.global_steps == 1 else everything(engine))
            assert reader.global_steps == 1 or "was not saved" not in str(error)
    assert failures >= 8


def test_a_full_disk_is_an_error_on_all_ranks_and_loses_nothing(tmp_path):
    run_ranks(2, _full_disk, tmp_path)


def _rank_1_dies(root):
    engine = train(engine_of(settings(2)), [0])
    engine.save_checkpoint(root)
    train(engine, [1])
    if dist.get_rank() == 1:
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(shardwise.RankLostError, match="rank 1"):
        engine.save_checkpoint(root)


def test_a_rank_that_dies_while_saving_leaves_the_last_checkpoint(tmp_path):
    run_ranks(2, _rank_1_dies, tmp_path, may_die=[1])
    assert sorted(os.listdir(tmp_path)) == ["global_step1", "latest"]
    assert open_checkpoint(tmp_path).step == 1


def _unlike_calls(root):
    rank = dist.get_rank()
    for stage in (2, 3):
        engine = engine_of(settings(stage))
        with pytest.raises(shardwise.RankMismatchError, match="rank 0: in save_checkpoint; rank 1: in step"):
            train(engine, [0]) if rank else engine.save_checkpoint(root)
    engine = engine_of(settings(1))
    with pytest.raises(shardwise.RankMismatchError, match="rank 0: saving t0; rank 1: saving t1"):
        engine.save_checkpoint(root, f"t{rank}")
    with pytest.raises(shardwise.RankMismatchError, match="must load alike"):
        engine.load_checkpoint(root, load_module_only=bool(rank))
    with pytest.raises(CheckpointError, match=r"lock cannot be saved.*on rank 1"):
        engine.save_checkpoint(root, client_state={"lock": threading.Lock() if rank else None})
    for tag in ("../out", "a/b", "latest", ""):
        with pytest.raises(CheckpointError, match="a tag must name one folder"):
            engine.save_checkpoint(root, tag)
    with pytest.raises(CheckpointError, match="folder is empty"):
        engine.save_checkpoint("")
    assert _listing(root) == []
    with pytest.raises(CheckpointError, match=r"rank 1 did not arrive.*use_node_local_storage"):
        engine.save_checkpoint(root / str(rank))
    assert _listing(root / str(rank)) == []


def test_ranks_that_do_not_save_alike_get_an_error_and_publish_nothing(tmp_path):
    run_ranks(2, _unlike_calls, tmp_path)


def _flip(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


def _edit_manifest(folder, edit):
    """With a checksum that fits, worked out as the format's description says."""
    content = json.loads((folder / "manifest.json").read_text())
    del content["crc32"]
    content = edit(content)
    checksum = zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())
    (folder / "manifest.json").write_text(json.dumps({**content, "crc32": checksum}, indent=1))


def _damages(good):
    """Pairs of a harm to the tag's folder and what the error has to say."""
    for name in sorted(path.name for path in good.glob("*.safetensors")):
        yield (lambda f, name=name: _flip(f / name, -1)), f"{name} is damaged: .* checksum"
    yield (lambda f: _flip(f / name, 20)), f"{name} is damaged: its header"
    yield (lambda f: os.truncate(f / name, 100)), f"{name} is damaged: it has 100 bytes"
    yield (lambda f: (f / name).unlink()), f"{name} is missing"
    yield (lambda f: ((f / name).unlink(), (f / name).symlink_to(good / name))), f"{name} leads out of"
    yield (lambda f: (f / "manifest.json").unlink()), "manifest.json is missing"
    yield (lambda f: os.truncate(f / "manifest.json", 500)), "manifest.json is damaged: it is not JSON"
    yield (lambda f: _flip(f / "manifest.json", -4)), "manifest.json is damaged: it does not match"
    yield (lambda f: _edit_manifest(f, lambda m: {**m, "version": 3})), "format version 3.*upgrade"
    yield (lambda f: _edit_manifest(f, lambda m: {**m, "id": f"../../good/a/{m['id']}"})), "manifest.json is not valid"
    yield (lambda f: _edit_manifest(f, lambda m: {**m, "layouts": m["layouts"][:1]})), "not make up the whole tensor"
    yield (lambda f: (f.parent / "latest").write_text("../good/a")), "latest is '../good/a'"
    yield (lambda f: (f.parent / "latest").write_text("b")), "names b, which is missing; the tags there are a"


def _damaged(root):
    train(engine_of(settings(3)), [0, 1]).save_checkpoint(root / "good", "a", {"epoch": dist.get_rank()})
    engine = train(engine_of(settings(3), seed=1), [5])
    before, random_state = everything(engine), torch.get_rng_state()
    for number, (harm, message) in enumerate(_damages(root / "good" / "a")):
        if dist.get_rank() == 0:
            harm(shutil.copytree(root / "good", root / str(number)) / "a")
        with pytest.raises(CheckpointError, match=message):
            engine.load_checkpoint(root / str(number))
    assert_same((everything(engine), torch.get_rng_state()), (before, random_state))


def test_damage_is_reported_by_name_on_all_ranks_before_anything_changes(tmp_path):
    run_ranks(2, _damaged, tmp_path)


def test_a_manifest_of_version_1_names_no_file_outside_its_folder(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "data" / "version1" / "fp16", tmp_path / "copy")
    name = min(path.name for path in folder.glob("*.safetensors"))
    _edit_manifest(folder, lambda m: json.loads(json.dumps(m).replace(name, f"../copy/{name}")))
    with pytest.raises(CheckpointError, match=r"manifest\.json is not valid"):
        open_checkpoint(folder)


@pytest.mark.parametrize("saved", ["version1/fp16", "version2/global_step1"])
def test_verification_notices_a_flip_of_any_byte(tmp_path, saved):
    folder = shutil.copytree(Path(__file__).parents[1] / "data" / saved, tmp_path / "copy")
    for path in folder.iterdir():
        size = path.stat().st_size
        for place in range(0, size - 1, 1 + size // 150):
            _flip(path, place)
            with pytest.raises(CheckpointError, match=path.name):
                open_checkpoint(folder).check_file(path)
            _flip(path, place)


def _wrong_model(root):
    train(engine_of(settings(1)), [0]).save_checkpoint(root)
    renamed, sgd = tied(), settings(1, optimizer={"type": "SGD", "params": {"lr": 0.1}})
    renamed.extra = renamed._modules.pop("frozen")
    coupled = settings(1, optimizer={"type": "Adam", "params": {"adam_w_mode": False}})
    retied = tied()
    retied.hidden.weight = retied.frozen.weight
    cases = [
        (engine_of(settings(1), tied(width=5)), r"embed.weight is \[11, 7\], torch.float32 there and \[11, 5\]"),
        (engine_of(settings(1), renamed), "it lacks extra.weight, extra.bias; the model lacks frozen.weight"),
        (engine_of(settings(1), retied), "the model ties, and it does not, hidden.weight"),
        (engine_of(coupled), "had decoupled_weight_decay=True, and this one has False"),
        (engine_of(sgd), "state of AdamW, not of SGD.*load_optimizer_states=False"),
        (engine_of(settings(1, scheduler={"type": "WarmupLR"})), "WarmupDecayLR, not of WarmupLR"),
    ]
    for engine, message in cases:
        before = everything(engine)
        with pytest.raises(CheckpointError, match=message):
            engine.load_checkpoint(root)
        assert_same(everything(engine), before)


def test_another_model_or_optimizer_is_refused_by_name(tmp_path):
    run_ranks(1, _wrong_model, tmp_path)


def _pickled(root):
    engine = engine_of(settings(0))
    engine.save_checkpoint(root / "saves", client_state={"marker": Marker(str(root / "ran"))})
    with pytest.raises(CheckpointError, match=r"client_state holds a pickled .*Marker.*allow_pickle=True"):
        engine.load_checkpoint(root / "saves")
    assert not (root / "ran").exists()
    engine.load_checkpoint(root / "saves", allow_pickle=True)
    assert (root / "ran").exists()


def test_pickles_load_only_when_asked_for(tmp_path):
    run_ranks(1, _pickled, tmp_path)

"""`shardwise run`, with real processes. Most scripts here import no torch, and so start at once."""

import ipaddress
import json
import os
import signal
import socket
import textwrap
import time
from pathlib import Path

import psutil
import pytest
from commands import Command, assert_all_end, shardwise
from ports import reserved_port

PRELUDE = """
import gc, os, signal, subprocess, sys, time
rank = int(os.environ["RANK"])
def say(text):
    os.write(1, f"{text}\\n".encode())
"""


def script(folder, body):
    (folder / "train.py").write_text(PRELUDE + textwrap.dedent(body))
    return "train.py"


def test_the_script_runs_as_under_python_with_its_share_of_threads(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "beside.py").write_text("VALUE = 7")
    body = """
        import beside, json
        say(json.dumps([rank, __name__, beside.VALUE, sys.argv[1:], os.environ["OMP_NUM_THREADS"]]))
    """
    path = f"code/{script(tmp_path / 'code', body)}"
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False))
    arguments = ["--nproc", "9", "--help", "a b", "--", "-m", "$$ $local_rank"]
    for nproc, env, threads in [(1, {}, cores), (2, {}, max(1, cores // 2)), (2, {"OMP_NUM_THREADS": "5"}, 5)]:
        status, output = shardwise(tmp_path, "run", "--nproc", nproc, path, *arguments, env=env)
        assert status == 0, output
        assert sorted(map(json.loads, output.splitlines())) == [
            [rank, "__main__", 7, arguments, str(threads)] for rank in range(nproc)
        ]


def test_one_machine_listens_on_loopback_only_and_shows_the_first_error(tmp_path):
    body = """
        import torch, shardwise
        config = {"train_batch_size": 2, "optimizer": {"type": "SGD"}, "zero_optimization": {"stage": 3}}
        engine, *_ = shardwise.initialize(model=torch.nn.Linear(2, 2), config=config)
        say("ready")
        if rank == 1:
            while not os.path.exists("go"):
                time.sleep(0.02)
            try:
                raise KeyError("the real cause")
            finally:  # the other rank fails of this, and exits, before the cause is known
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                del engine
                torch.distributed.destroy_process_group()
                gc.collect()  # closes the connections
                time.sleep(1)
        engine.backward(engine(torch.ones(1, 2)).sum())
        engine.step()
    """
    with Command(tmp_path, "run", "--nproc", 2, script(tmp_path, body)) as job:
        job.wait_for("ready", 2)
        for process in [job.process, *job.process.children()]:
            listening = [c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
            assert listening and all(ipaddress.ip_address(address).is_loopback for address in listening)
        (tmp_path / "go").touch()
        assert job.wait() == 1
    assert "rank 1 failed" in job.output and job.output.endswith("KeyError: 'the real cause'\n")
    assert job.output.count("Traceback") == 1
    assert not any(noise in job.output for noise in ("RankLost", "elastic", "runpy"))


@pytest.mark.parametrize(
    ("failure", "status", "message"),
    [
        ("sys.exit(3)", 3, "rank 1 exited with status 3\n"),
        ("os._exit(4)", 4, "rank 1 exited with status 4\n"),
        ("sys.exit('no data')", 1, "rank 1 failed:\nno data\n"),
        ("os.kill(os.getpid(), signal.SIGTERM)", 143, "rank 1 was killed by signal 15 (Terminated)\n"),
    ],
)
def test_a_rank_that_ends_without_an_exception_is_named(tmp_path, failure, status, message):
    path = script(tmp_path, f"if rank == 1: {failure}\ntime.sleep(100)")
    assert shardwise(tmp_path, "run", "--nproc", 3, path) == (status, message)


def test_a_killed_rank_ends_the_job_though_the_other_ignores_sigterm(tmp_path):
    body = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.Popen(["sleep", "100"])
        say("ready")
        time.sleep(100)
    """
    with Command(tmp_path, "run", "--nproc", 2, script(tmp_path, body)) as job:
        job.wait_for("ready", 2)
        family = job.process.children(recursive=True)
        next(child for child in job.process.children() if child.environ()["RANK"] == "1").kill()
        assert job.wait(timeout=28) == 137
    assert "rank 1 was killed by signal 9" in job.output
    assert_all_end(family)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_handlers_finish_and_leaves_no_process(tmp_path, number):
    body = f"""
        def save(*_):
            time.sleep(1)
            say("saved")
            sys.exit(0)
        if rank == 0:  # the other rank dies at once, which must not cut this one short
            signal.signal({int(number)}, save)
        subprocess.Popen(["sh", "-c", "trap '' INT TERM; echo ready; exec sleep 100"])
        time.sleep(100)
    """
    with Command(tmp_path, "run", "--nproc", 2, script(tmp_path, body)) as job:
        job.wait_for("ready", 2)
        family = job.process.children(recursive=True)
        job.process.send_signal(number)
        assert job.wait() == 128 + number
    assert "saved" in job.output and "Traceback" not in job.output
    assert len(family) == 4
    assert_all_end(family)


@pytest.mark.parametrize(
    ("grace", "signals"), [(0.2, [signal.SIGTERM]), (100, [signal.SIGINT] * 2), (100, [signal.SIGKILL])]
)
def test_ranks_that_ignore_signals_still_end(tmp_path, grace, signals):
    body = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        say("ready")
        time.sleep(100)
    """
    with Command(tmp_path, "run", "--nproc", 2, "--grace", grace, script(tmp_path, body)) as job:
        job.wait_for("ready", 2)
        ranks = job.process.children()
        job.process.send_signal(signals[0])
        for number in signals[1:]:
            job.wait_for("Ctrl-C again")
            time.sleep(1.1)
            job.process.send_signal(number)
        assert_all_end(ranks)
        assert job.wait() != 0


def test_two_launchers_make_one_job(tmp_path):
    port = reserved_port()
    path = script(tmp_path, "say(f'{rank} of {os.environ[\"WORLD_SIZE\"]}')")
    flags = ["--nproc", 2, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master_port", port]
    with (
        Command(tmp_path, "run", *flags, "--node-rank", 0, path) as first,
        Command(tmp_path, "run", *flags, "--node-rank", 1, "-m", Path(path).stem) as second,
    ):
        assert (first.wait(), second.wait()) == (0, 0)
    assert {"0 of 4", "1 of 4"} <= set(first.output.splitlines())
    assert {"2 of 4", "3 of 4"} <= set(second.output.splitlines())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.py"], "no script missing.py"),
        (["--nnodes", "two", "train.py"], "--nnodes"),
        (["--nnodes", "2", "train.py"], "--master-addr"),
        (["--node-rank", "1", "train.py"], "--node-rank is 1"),
        (["--master-port", "taken", "train.py"], "already in use"),
    ],
)
def test_bad_arguments_give_one_line(tmp_path, arguments, cause):
    script(tmp_path, "say('started')")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = [taken.getsockname()[1] if argument == "taken" else argument for argument in arguments]
        status, output = shardwise(tmp_path, "run", *arguments)
    assert status == 1 and cause in output and len(output.splitlines()) == 1


@pytest.mark.parametrize(
    ("flags", "passed", "visible"),
    [
        (["--num_gpus=2", "--num_nodes", "1"], True, None),
        (["--include", "localhost:3,1"], True, "3,1"),
        (["--num_gpus", "2", "--no_local_rank"], False, None),
        (["--nproc", "2", "--as-deepspeed"], False, None),
    ],
)
def test_deepspeed_s_flags(tmp_path, flags, passed, visible):
    script(tmp_path, "import json; say(json.dumps([rank, sys.argv[1:], os.environ.get('CUDA_VISIBLE_DEVICES')]))")
    env = {"CUDA_VISIBLE_DEVICES": "0,1,2,3"} if visible else {}  # an empty one would ask for the CPU
    status, output = shardwise(tmp_path, "run", *flags, "--module", "train", "--own", env=env)
    assert status == 0, output
    assert sorted(map(json.loads, output.splitlines())) == [
        [rank, [f"--local_rank={rank}"] * passed + ["--own"], visible or os.environ.get("CUDA_VISIBLE_DEVICES")]
        for rank in range(2)
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--hostfile", "hosts"], "cannot read hosts"),
        (["--include", "localhost:0@worker-1:0"], "give a --hostfile"),
        (["--num_nodes", "2", "--master_addr", "127.0.0.1"], "--num_nodes needs --node_rank"),
        (["--exclude", "localhost:2"], "not among those here: [0, 1]"),
        (["--exclude", "localhost:0,1"], "leaves no slot"),
        (["--launcher", "openmpi"], "srun or mpirun"),
        (["--include", "localhost:0,0"], "each GPU once"),
        (["--include", "localhost:0,5"], "allows only 0,1"),
        (["--include", "localhost:0", "--num_gpus", "1"], "give one"),
    ],
)
def test_deepspeed_s_flags_that_cannot_be_followed(tmp_path, flags, message):
    status, output = shardwise(tmp_path, "run", *flags, script(tmp_path, ""), env={"CUDA_VISIBLE_DEVICES": "0,1"})
    assert status == 1 and message in output, output


def test_a_script_may_end_right_after_a_collective(tmp_path):
    body = """
        import shardwise, torch
        shardwise.init_distributed("gloo")
        # Make gloo's workers lose the race with Python's shutdown, as they do now and then on a busy machine.
        sys.setswitchinterval(10)
        core = {min(os.sched_getaffinity(0))}
        for thread in map(int, os.listdir("/proc/self/task")):
            os.sched_setaffinity(thread, core)
            if "runloop" in open(f"/proc/self/task/{thread}/comm").read().lower():
                os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
        torch.distributed.all_reduce(torch.ones(4))
    """
    status, output = shardwise(tmp_path, "run", "--nproc", 2, script(tmp_path, body))
    assert status == 0, output

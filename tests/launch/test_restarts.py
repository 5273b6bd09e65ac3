"""`--max-restarts`, and ranks that reconnect through a store that has outlived their forerunners."""

import os
import textwrap
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from commands import Command, assert_all_end, shardwise
from ports import reserved_port
from ranks import run_ranks

from shardwise import RankLostError, init_distributed
from shardwise.launch.loopback import listen_on_loopback

PRELUDE = """
import os, signal, subprocess, sys, time
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())
"""


def write_script(folder, body):
    (folder / "train.py").write_text(PRELUDE + textwrap.dedent(body))


def test_each_failure_is_reported_and_the_last_ends_the_job(tmp_path):
    body = """
        if rank == 1:
            if attempt == 0:
                say(subprocess.Popen(["sleep", "100"]).pid)
                os.kill(os.getpid(), signal.SIGKILL)
            sys.exit("no data" if attempt == 1 else 3)
        time.sleep(100)
    """
    write_script(tmp_path, body)
    status, output = shardwise(tmp_path, "run", "--nproc", 2, "--max-restarts", 2, "train.py")
    offspring, *lines = output.splitlines()
    assert status == 3 and lines == [
        "rank 1 was killed by signal 9 (Killed), as happens when memory runs out",
        "restart 1 of 2",
        "rank 1 failed:",
        "no data",
        "restart 2 of 2",
        "rank 1 exited with status 3",
    ]
    assert_all_end([process for process in psutil.process_iter() if process.pid == int(offspring)])


def test_a_script_that_starts_torch_distributed_itself_finds_a_new_store_on_loopback(tmp_path):
    body = """
        import psutil, torch.distributed as dist
        store, _, _ = next(dist.rendezvous("env://"))
        listening = {c.laddr.ip for c in psutil.Process().parent().net_connections() if c.status == "LISTEN"}
        say("visit", store.add("visits", 1), *listening)
        sys.exit(attempt == 0)
    """
    write_script(tmp_path, body)
    status, output = shardwise(tmp_path, "run", "--max-restarts", 1, "train.py")
    assert status == 0 and output.splitlines().count("visit 1 127.0.0.1") == 2, output


def test_machines_restart_together_keep_their_numbers_and_get_a_new_port(tmp_path):
    body = """
        say("rank", rank, "port", os.environ["MASTER_PORT"])
        again = os.path.exists(f"ran{rank}")
        open(f"ran{rank}", "w").close()
        while not again and not (rank == 1 and os.path.exists("ran0")):  # rank 0 never notices the failure
            time.sleep(0.05)
        sys.exit(0 if again else 5)
    """
    write_script(tmp_path, body)
    port = reserved_port()
    flags = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port, "--max-restarts", 1]
    with (  # c10d itself would number the machines by address
        Command(tmp_path, "run", *flags, "--node-rank", 0, "--local-addr", "127.0.0.2", "train.py") as first,
        Command(tmp_path, "run", *flags, "--node-rank", 1, "--local-addr", "127.0.0.1", "train.py") as second,
    ):
        assert (first.wait(60), second.wait(60)) == (0, 0), first.output + second.output
    ports = [
        [line.split()[-1] for line in job.output.splitlines() if line.startswith(f"rank {rank} port")]
        for rank, job in enumerate((first, second))
    ]
    assert ports[0] == ports[1] and len(set(ports[0])) == 2
    assert "rank 1 exited with status 5\nrestart 1 of 1" in second.output


def _attempt(port, late):
    rank = dist.get_rank()
    dist.destroy_process_group()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank * late)  # machines count differently
    time.sleep(0.2 * (rank == late))  # so that the other would read its forerunner's address
    init_distributed("gloo", timeout=timedelta(seconds=20))
    time.sleep(0.2 * (rank == late))
    total = torch.ones(1)
    for group in (None, dist.new_group([0, 1], use_local_synchronization=True), dist.new_group()):
        dist.all_reduce(total, group=group)
    return total.item()


@pytest.fixture
def agent_store(monkeypatch):
    """As plain torchrun keeps it for all attempts."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    return listen_on_loopback(0)


def test_every_group_reconnects_through_torchrun_s_own_store(agent_store):
    for late in (0, 1, 0):
        assert run_ranks(2, _attempt, agent_store.port, late) == [8, 8]


def _alone(port):
    dist.destroy_process_group()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    for rank, message in [(1, "rank 0 did not answer"), (0, r"rank\(s\) 1, 2 did not start")]:
        with pytest.raises(RankLostError, match=message):
            init_distributed("gloo", rank=rank, world_size=3, timeout=timedelta(seconds=0.3))


def test_ranks_that_never_start_are_named(agent_store):
    run_ranks(1, _alone, agent_store.port)

"""What becomes of a job when one of its ranks ends first."""

import signal

import pytest
from commands import Command, shardwise

SCRIPT = """
import sys, torch, torch.distributed as dist, shardwise

def main():
    model = torch.nn.Linear(9, 9)
    torch.nn.init.constant_(model.weight, 2)
    shardwise.fully_shard(model)
    if dist.get_rank() == 0:
        {first}
    else:
        {other}

main()
"""
LATE_READ = "__import__('time').sleep(1.5); print('sum', model.weight.sum().item())"


@pytest.mark.parametrize(
    ("first", "other", "status", "text"),
    [
        (LATE_READ, "pass", 0, "sum 162.0"),
        (LATE_READ, "dist.destroy_process_group()", 0, "sum 162.0"),
        ("model(torch.ones(9)).sum().backward()", "pass", 1, "needs rank 1, which has exited"),
        ("dist.barrier()", "pass", 1, "Error"),
        ("__import__('time').sleep(100)", "sys.exit(3)", 3, "rank 1"),
    ],
    ids=["read", "read after destroy", "backward", "barrier", "failure"],
)
def test_a_rank_that_ends_stays_for_reads_and_for_nothing_else(tmp_path, first, other, status, text):
    (tmp_path / "train.py").write_text(SCRIPT.format(first=first, other=other))
    found, output = shardwise(tmp_path, "run", "--nproc", 2, "train.py")
    assert found == status and text in output, output


def test_the_launcher_passes_sigusr1_on_to_its_ranks(tmp_path):
    script = "import os, signal, time\nsignal.signal(signal.SIGUSR1, lambda *_: os._exit(0))\nos.write(1, b'ready')\n"
    (tmp_path / "train.py").write_text(script + "time.sleep(100)\nos._exit(1)\n")
    with Command(tmp_path, "run", "train.py") as job:
        job.wait_for("ready")
        job.process.send_signal(signal.SIGUSR1)
        assert job.wait(60) == 0, job.output

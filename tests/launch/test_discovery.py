"""Ranks from the variables of Slurm and MPI. scripts/slurm.sh runs the real launchers."""

import os
import subprocess
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks

from shardwise import ConfigError, init_distributed
from shardwise.distributed.discovery import (
    adopt_launcher_variables,
    first_host,
    port_of_slurm_step,
    prepare_for_another_library,
)
from shardwise.launch.loopback import listen_on_loopback

OURS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR")
BATCH = "SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_JOB_NODELIST=gpu[03-06]"
SRUN = f"{BATCH} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_STEP_NODELIST=gpu[05-06]"
MPICH = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2"


@pytest.fixture
def started_with(monkeypatch):
    def use(variables):
        monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))

    return use


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SRUN, "5 8 1 gpu05"),
        (f"{SRUN} SLURM_STEP_NODELIST=gpu05", "5 8 1 127.0.0.1"),
        (f"{SRUN} PMI_RANK=5 PMI_SIZE=8", "5 8 1 gpu05"),
        (f"{SRUN} WORLD_SIZE=8 MASTER_ADDR=mine", "5 8 1 mine"),
        (f"{SRUN} RANK=40 WORLD_SIZE=64 LOCAL_RANK=0", "40 64 0 -"),
        (f"{SRUN} WORLD_SIZE=1", "- 1 - -"),
        (BATCH, "- - - -"),
        (MPICH, "3 4 1 -"),
        (f"{MPICH} MPI_LOCALNRANKS=4", "3 4 1 127.0.0.1"),
        (f"{SRUN} {MPICH}", "3 4 1 gpu03"),
        (f"{SRUN} OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_LOCAL_RANK=0", "2 6 0 gpu03"),
    ],
)
def test_the_innermost_launcher_gives_the_ranks_and_the_first_host(started_with, variables, expected):
    started_with(variables)
    adopt_launcher_variables()
    assert [os.environ.get(name, "-") for name in OURS] == expected.split()


def test_another_library_gets_a_port_too_and_nothing_if_it_is_alone(started_with):
    started_with(f"{SRUN} SLURM_STEP_NODELIST=gpu05")
    prepare_for_another_library()
    assert [os.environ[name] for name in (*OURS, "MASTER_PORT")] == f"5 8 1 127.0.0.1 {port_of_slurm_step()}".split()
    for alone in (BATCH, f"{SRUN} SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", f"{SRUN} WORLD_SIZE=1"):
        started_with(alone)
        prepare_for_another_library()
        assert not {"LOCAL_RANK", "MASTER_PORT"} & os.environ.keys()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (f"{SRUN} WORLD_SIZE=16", "WORLD_SIZE is 16, but SLURM_STEP_NUM_TASKS says that 8"),
        (f"{SRUN} SLURM_PROCID=0 SLURMD_NODENAME=gpu06", "set MASTER_ADDR=gpu06"),
        ("PMI_RANK=1 PMI_SIZE=2", "nor LOCAL_RANK is set"),
        (MPICH, "rank 3 of 4, but MASTER_ADDR is not set"),
    ],
)
def test_ranks_that_could_never_meet_get_an_error(started_with, variables, message):
    started_with(variables)
    with pytest.raises(ConfigError, match=message):
        init_distributed()


@pytest.mark.parametrize(
    ("task", "terminal", "size"),
    [
        (["sh", "-s"], "SLURM_PTY_PORT=1", None),
        (["sh", "-c", "read line"], "SLURM_PTY_PORT=1", "8"),
        (["sh", "-s", "/spool/job00009/slurm_script"], "", None),
        (["sh", "-s"], "", "8"),
    ],
)
def test_a_shell_or_batch_script_that_inherits_a_step_s_variables_is_one_rank(started_with, task, terminal, size):
    with subprocess.Popen(task, stdin=subprocess.PIPE) as shell:
        while not psutil.Process(shell.pid).cmdline():  # empty for a moment while the program is loaded
            time.sleep(0.01)
        started_with(f"{SRUN} {terminal} SLURM_TASK_PID={shell.pid}")
        adopt_launcher_variables()
    assert os.environ.get("WORLD_SIZE") == size


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a-1,b", "a-1"), ("n[009-011,20],m", "n009"), ("r[2,4]n[1-8]-ib", "r2n1-ib"), ("x,n[1,2]", "x")],
)
def test_the_first_host_of_a_node_list(nodes, first):
    assert first_host(nodes) == first


def test_each_slurm_step_has_its_own_port(started_with):
    ports = set()
    for step in ("SLURM_JOB_ID=7", "SLURM_JOB_ID=7 SLURM_PROCID=2", "SLURM_JOB_ID=8", "SLURM_STEP_ID=1"):
        started_with(f"{SRUN} {step}")
        ports.add(port_of_slurm_step())
    assert len(ports) == 3


def _as_under_srun(job_id):
    rank = dist.get_rank()
    dist.destroy_process_group()
    for name in OURS:
        os.environ.pop(name, None)
    os.environ.update(SLURM_JOB_ID=job_id, SLURM_STEP_NUM_TASKS="2", SLURM_STEP_NODELIST="only")
    os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank))
    store = listen_on_loopback(port_of_slurm_step()) if rank == 0 else None  # torch's would listen on every address
    init_distributed("gloo", timeout=timedelta(seconds=30))
    dist.all_reduce(total := torch.tensor([rank + 1]))
    del store
    return dist.get_rank(), total.item()


def test_the_tasks_of_a_step_become_one_job():
    assert run_ranks(2, _as_under_srun, str(os.getpid())) == [(0, 3), (1, 3)]

"""Set torch.distributed's variables from those of Slurm, Open MPI or MPICH."""

import os
import re
import zlib
from typing import NamedTuple

import psutil

from shardwise.distributed.interfaces import keep_gloo_off_loopback
from shardwise.errors import ConfigError


class _Names(NamedTuple):
    rank: str
    size: str
    local_rank: str
    local_size: str = ""


# Slurm comes after them: under mpirun, its variables describe mpirun's daemons.
_OPEN_MPI = _Names(*(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")))
_MPICH = _Names("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
# Not SLURM_NTASKS, which a batch script has too, though it is one process.
_SRUN = _Names("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")


def adopt_launcher_variables() -> None:
    """A variable that is set stays. Nothing changes if they say that another launcher, such as torchrun, is between."""
    names = _launcher()
    if names is None:
        return
    rank, size = os.environ[names.rank], os.environ[names.size]
    if (given := os.environ.get("WORLD_SIZE", size)) != size:
        if given == "1" or "RANK" in os.environ:
            return
        raise ConfigError(f"WORLD_SIZE is {given}, but {names.size} says that {size} process(es) were started")
    os.environ.setdefault("RANK", rank)
    os.environ.setdefault("WORLD_SIZE", size)
    if names.local_rank in os.environ:
        os.environ.setdefault("LOCAL_RANK", os.environ[names.local_rank])
    if size == "1":
        return
    if "LOCAL_RANK" not in os.environ:
        raise ConfigError(f"this is rank {rank} of {size}, but neither {names.local_rank} nor LOCAL_RANK is set")
    if "MASTER_ADDR" not in os.environ and (host := _host_of_rank_0(names)):
        os.environ["MASTER_ADDR"] = host


def prepare_for_another_library() -> None:
    """Set all that torchrun would have, for a library that may start torch.distributed without us."""
    names = _launcher()
    if names is not None and os.environ[names.size] != "1":  # one process needs no group, and has no address
        adopt_launcher_variables()
        if os.environ["WORLD_SIZE"] != "1":
            os.environ.setdefault("MASTER_PORT", str(port_of_slurm_step() or 29500))
    keep_gloo_off_loopback()


def port_of_slurm_step() -> int | None:
    """Jobs that share a machine must not meet on one port. It lies below those that Linux gives out."""
    if _launcher() is not _SRUN:
        return None
    step = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"
    return 15000 + zlib.crc32(step.encode()) % 14000


def first_host(node_list: str) -> str:
    """Of a list in Slurm's notation, such as `gpu[07-09,12],login1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def _launcher() -> _Names | None:
    present = [names for names in (_OPEN_MPI, _MPICH, _SRUN) if names.rank in os.environ and names.size in os.environ]
    # srun can set MPICH's rank and size too, but not its local rank.
    names = max(present, key=lambda names: names.local_rank in os.environ, default=None)
    return None if names is _SRUN and _only_inherits_a_step() else names


def _only_inherits_a_step() -> bool:
    """As does a command typed after `srun -n 8 --pty bash`, and a batch script that a step has submitted."""
    has_terminal = "SLURM_PTY_PORT" in os.environ
    try:
        task = psutil.Process(int(os.environ["SLURM_TASK_PID"])).cmdline()
    except (KeyError, psutil.Error):  # a container may hide it
        return has_terminal
    is_batch_script = any(word.endswith("/slurm_script") for word in task)  # the name of slurmd's copy
    return is_batch_script or (has_terminal and all(argument.startswith("-") for argument in task[1:]))


def _host_of_rank_0(names: _Names) -> str | None:
    if os.environ.get(names.local_size) == os.environ[names.size]:
        return "127.0.0.1"
    nodes = os.environ.get("SLURM_STEP_NODELIST" if names is _SRUN else "SLURM_JOB_NODELIST")
    if not nodes:
        return None
    host = first_host(nodes)
    if os.environ["RANK"] == "0" and (here := os.environ.get("SLURMD_NODENAME", host)) != host:
        raise ConfigError(f"rank 0 is on {here}, and the others will look for it on {host}; set MASTER_ADDR={here}")
    return "127.0.0.1" if host == nodes else host

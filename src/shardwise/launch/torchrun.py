"""Run torchrun in this process."""

import logging
import os
import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError
from torch.distributed.launcher.api import elastic_launch

from shardwise.errors import ConfigError, RankLostError
from shardwise.launch.endings import first_cause
from shardwise.launch.loopback import LOOPBACK, listen_on_loopback
from shardwise.launch.restarts import prepare_restarts
from shardwise.launch.supervisor import Supervisor


def rank_count(asked: int | None) -> int:
    """By default one rank for each GPU, or a single rank on the CPU."""
    gpus = torch.cuda.device_count()
    if asked and 0 < gpus < asked:
        raise ConfigError(f'--nproc is {asked}, but there are {gpus} GPU(s); for the CPU, set CUDA_VISIBLE_DEVICES=""')
    return asked or gpus or 1


def launch(
    command: Sequence[str],
    nproc: int,
    *,
    grace_seconds: float,
    max_restarts: int = 0,
    port: int | None = None,
    cluster: Mapping[str, object] | None = None,
) -> None:
    """Run `python COMMAND` on each rank, and exit with a message if one fails. `cluster` holds torchrun's flags."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, _cores() // nproc)))
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    for name, logger in logging.root.manager.loggerDict.items():  # torchrun gives each of its loggers a level
        if name.startswith("torch.distributed.elastic.") and isinstance(logger, logging.Logger):
            logger.setLevel(logging.CRITICAL)
    if cluster:
        flags = {**cluster, "master-port": port or 29500}
    else:
        store = listen_on_loopback(port or 0)
        flags = {"master-addr": LOOPBACK, "master-port": store.port, "local-addr": LOOPBACK}
    with tempfile.TemporaryDirectory(prefix="shardwise-") as folder:
        # The supervisor takes the usual signals, since it waits for the ranks for as long as the user asked.
        flags |= {"nproc-per-node": nproc, "log-dir": folder, "signals-to-handle": "SIGQUIT"}
        flags["max-restarts"] = max_restarts
        arguments = [f"--{name}={value}" for name, value in flags.items()]
        parsed = torchrun.parse_args([*arguments, "--module", "shardwise.launch.rank"])
        # torchrun reads each as a template, in which `$$` would become `$`.
        literal = [re.sub(r"\$(?!\{local_rank\})", "$$", argument) for argument in command]
        parsed.training_script_args = [folder, str(os.getpid()), *literal]
        supervisor = Supervisor(Path(folder), grace_seconds)
        try:
            config, python, python_arguments = torchrun.config_from_args(parsed)
            if max_restarts or config.min_nodes < config.max_nodes:  # a machine that joins restarts the others
                prepare_restarts(config, Path(folder), supervisor)
            with supervisor:
                elastic_launch(config, python)(*python_arguments)
        except ChildFailedError as error:
            failed = {rank: (failure.pid, failure.exitcode) for rank, failure in error.failures.items()}
            rank, ending = first_cause(failed, Path(folder), supervisor.killed)
            print(ending.describe(rank), file=sys.stderr)
            sys.exit(ending.status if ending.status > 0 else 128 - ending.status)
        except (dist.DistError, RendezvousError) as error:
            cause = next(iter(str(error).splitlines()), "another machine has given up")
            raise RankLostError(f"the machines could not meet: {cause}") from None
        except ValueError as error:
            raise ConfigError(f"torchrun: {error}") from None


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)

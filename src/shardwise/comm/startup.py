"""Start torch.distributed from whatever launched this process."""

import logging
import os
from datetime import timedelta

import torch
import torch.distributed as dist

from shardwise.errors import ConfigError

logger = logging.getLogger(__name__)

_OPEN_MPI_NAMES = {
    "RANK": "OMPI_COMM_WORLD_RANK",
    "WORLD_SIZE": "OMPI_COMM_WORLD_SIZE",
    "LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_RANK",
}


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta = timedelta(minutes=30),
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Start the default process group, unless there is one. Without a launcher this process is the only rank."""
    if dist.is_initialized():
        return
    if dist_init_required is False:
        raise ConfigError("dist_init_required is False, but torch.distributed has not been started")
    if auto_mpi_discovery:
        for ours, theirs in _OPEN_MPI_NAMES.items():
            if theirs in os.environ:
                os.environ.setdefault(ours, os.environ[theirs])
    rank = rank if rank >= 0 else int(os.environ.get("RANK", "0"))
    world_size = world_size if world_size > 0 else int(os.environ.get("WORLD_SIZE", "1"))
    backend = dist_backend or ("nccl" if torch.cuda.is_available() else "gloo")
    if "nccl" in backend:
        torch.cuda.set_device(local_rank())
    if world_size == 1 and init_method is None:
        # An in-memory store: two plain scripts on one machine must not fight over a port.
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=0, world_size=1, timeout=timeout)
        return
    if init_method is None:
        if "MASTER_ADDR" not in os.environ:
            raise ConfigError(f"this is rank {rank} of {world_size}, but MASTER_ADDR is not set; use `shardwise run`")
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
    dist.init_process_group(backend, init_method, timeout, world_size, rank)
    if verbose and rank == 0:
        logger.info("%d ranks connected over %s", world_size, backend)


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


def compute_device(model_is_on_cuda: bool) -> torch.device:
    """This rank's GPU under NCCL. Under gloo the CPU, unless the caller has put the model on a GPU."""
    if torch.cuda.is_available() and (model_is_on_cuda or "nccl" in str(dist.get_backend())):
        return torch.device("cuda", local_rank() % torch.cuda.device_count())
    return torch.device("cpu")

"""Start torch.distributed from whatever launched this process."""

import logging
import os
from collections.abc import Iterable
from datetime import timedelta

import torch
import torch.distributed as dist

from shardwise.distributed.attempts import store_of_this_attempt
from shardwise.distributed.discovery import adopt_launcher_variables, port_of_slurm_step
from shardwise.distributed.interfaces import keep_gloo_off_loopback
from shardwise.distributed.threads import let_workers_finish_at_exit
from shardwise.errors import ConfigError

logger = logging.getLogger(__name__)

_DEFAULT_PORT = 29500


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = _DEFAULT_PORT,
    verbose: bool = True,
    timeout: timedelta = timedelta(minutes=30),
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Start the default process group, unless there is one. Without a launcher this process is the only rank."""
    let_workers_finish_at_exit()
    if dist.is_initialized():
        keep_gloo_off_loopback()
        return
    if dist_init_required is False:
        raise ConfigError("dist_init_required is False, but torch.distributed has not been started")
    if auto_mpi_discovery and world_size != 1:
        adopt_launcher_variables()
    rank = rank if rank >= 0 else int(os.environ.get("RANK", "0"))
    world_size = world_size if world_size > 0 else int(os.environ.get("WORLD_SIZE", "1"))
    backend = dist_backend or ("nccl" if torch.cuda.is_available() else "gloo")
    if "nccl" in backend:  # the script's own collectives may then run beside ours
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    if "nccl" in backend and "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(local_rank() % torch.cuda.device_count())
    if world_size == 1 and init_method is None:
        # An in-memory store: two plain scripts on one machine must not fight over a port.
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=0, world_size=1, timeout=timeout)
        return
    keep_gloo_off_loopback()
    if init_method is None:
        if "MASTER_ADDR" not in os.environ:
            raise ConfigError(
                f"this is rank {rank} of {world_size}, but MASTER_ADDR is not set; "
                "set it to the host of rank 0, or use `shardwise run`"
            )
        own_port = port_of_slurm_step() if distributed_port == _DEFAULT_PORT else None
        os.environ.setdefault("MASTER_PORT", str(own_port or distributed_port))
    if init_method in (None, "env://") and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        attempt = store_of_this_attempt(rank, world_size, timeout)
        dist.init_process_group(backend, store=attempt, rank=rank, world_size=world_size, timeout=timeout)
    else:
        dist.init_process_group(backend, init_method, timeout, world_size, rank)
    if verbose and rank == 0:
        logger.info("%d ranks connected over %s", world_size, backend)


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


def compute_device(tensors: Iterable[torch.Tensor], *, on_cuda: bool = False) -> torch.device:
    """The GPU that the script chose; or this rank's, if the job has NCCL; or the CPU. A GPU becomes current."""
    device = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
    launched = "LOCAL_RANK" in os.environ
    # `model.cuda()` means GPU 0 on every rank, until something has set the device.
    is_default = device is not None and device.index == 0 and launched
    if is_default or (device is None and torch.cuda.is_available() and (on_cuda or has_nccl())):
        device = torch.device(
            "cuda", local_rank() % torch.cuda.device_count() if launched else torch.cuda.current_device()
        )
    if device is not None:
        torch.cuda.set_device(device)
    return device or torch.device("cpu")


def has_nccl() -> bool:
    return "nccl" in dist.get_backend_config()

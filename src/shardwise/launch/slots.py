"""DeepSpeed's ways of saying where ranks run."""

import os
import re
import socket

from shardwise.errors import ConfigError

NO_SSH = """Shardwise does not log in to other machines. Start this on each of them, with its own number:
  shardwise run --num_nodes 2 --node_rank 0 --master_addr FIRST_HOST train.py
torchrun takes the same script. Under Slurm, one line starts them all:
  srun --ntasks-per-node 1 shardwise run --nnodes $SLURM_NNODES --rdzv-backend c10d \\
    --rdzv-endpoint FIRST_HOST:29500 --rdzv-id $SLURM_JOB_ID train.py"""


def use_only(include: str) -> int | None:
    """Show ranks only the GPUs that `--include` lists, and return their number. Call it before CUDA starts."""
    host, colon, listed = include.partition(":")
    if "@" in include or host not in ("localhost", "127.0.0.1", socket.gethostname()):
        raise ConfigError(f"--include {include} is not about this machine alone, as localhost:0,1 is. {NO_SSH}")
    if not colon:
        return None
    slots = listed.split(",")
    if not re.fullmatch(r"\d+(,\d+)*", listed) or len(set(slots)) < len(slots):
        raise ConfigError(f"--include must list each GPU once, as localhost:0,1 does, not {include!r}")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible and not set(slots) <= set(visible.replace(" ", "").split(",")):
        raise ConfigError(f"--include asks for GPU(s) {listed}, but CUDA_VISIBLE_DEVICES allows only {visible}")
    if visible != "":  # which asks for the CPU
        os.environ["CUDA_VISIBLE_DEVICES"] = listed
    return len(slots)

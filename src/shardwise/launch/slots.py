"""Choose GPUs of this machine."""

import os
from collections.abc import Sequence

from shardwise.errors import ConfigError
from shardwise.launch.hosts import is_this_machine, read_selection


def local_gpus(include: str | None, exclude: str | None) -> tuple[int, ...] | None:
    """Those that the flag leaves, when there is no hostfile. None for all."""
    flag, text = ("--include", include) if include else ("--exclude", exclude or "")
    (name, listed), *others = read_selection(flag, text).items()
    if others or not is_this_machine(name):
        raise ConfigError(f"{flag} {text} is not about this machine alone, as localhost:0,1 is; give a --hostfile")
    if include:
        return listed
    present = _present_gpus()
    if listed and not set(listed) <= set(present):
        raise ConfigError(f"--exclude {text} names a GPU that is not among those here: {present}")
    if not (left := tuple(gpu for gpu in present if listed and gpu not in listed)):
        raise ConfigError(f"--exclude {text} leaves no slot")
    return left


def use_only(gpus: Sequence[int]) -> int:
    """Show ranks only these GPUs, and return their number. Call it before CUDA starts."""
    listed, visible = ",".join(map(str, gpus)), os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible and not set(map(str, gpus)) <= set(visible.replace(" ", "").split(",")):
        raise ConfigError(f"the job asks for GPU(s) {listed}, but CUDA_VISIBLE_DEVICES allows only {visible}")
    if visible != "":  # which asks for the CPU
        os.environ["CUDA_VISIBLE_DEVICES"] = listed
    return len(gpus)


def _present_gpus() -> list[int]:
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [int(gpu) for gpu in visible.split(",") if gpu.strip().isdecimal()]

    import torch

    return list(range(torch.cuda.device_count()))

"""Choose the kernels for a device."""

import functools
import logging
from types import ModuleType

import torch

from shardwise.optim.kernels import cpu, foreach, formats

logger = logging.getLogger(__name__)

_DTYPES = {torch.float32, torch.float16, torch.bfloat16}


@functools.cache
def kernels_for(device: torch.device, dtypes: frozenset[torch.dtype]) -> ModuleType:
    if device.type == "cpu" and all(map(formats.supports, dtypes)):
        return cpu
    return (device.type == "cuda" and dtypes <= _DTYPES and _triton_kernels(device)) or foreach


@functools.cache
def _triton_kernels(device: torch.device) -> ModuleType | None:
    """Triton may be absent, or lack the C compiler that its launcher needs. Only a launch shows that."""
    try:
        from shardwise.optim.kernels import gpu

        gpu.sum_of_squares([torch.zeros(8, device=device)])
    except Exception as error:
        logger.info("the update runs on torch's multi-tensor operations, since Triton does not work here: %r", error)
        return None
    return gpu

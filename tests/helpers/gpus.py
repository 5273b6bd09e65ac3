"""Run a function on ranks that each have a GPU, real or simulated, and talk over NCCL."""

import importlib.util
import sys

import pytest
import torch
from ranks import run_ranks

IS_SIMULATED = "simulated_cuda.kernels" in sys.modules
needs_counts = pytest.mark.skipif(not IS_SIMULATED, reason="only the simulated device counts what it does")
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def on_gpus(world_size, function, *args, interpret_triton=False):
    """Ranks share real GPUs if there are too few. Simulated ones do without Triton by default, since it is slow."""
    hides_triton = IS_SIMULATED and not interpret_triton
    return run_ranks(world_size, _to_the_end, function, args, hides_triton, backend="nccl", timeout=240)


def _to_the_end(function, args, hides_triton):
    if hides_triton:
        sys.modules["shardwise.optim.kernels.gpu"] = None
    result = function(*args)
    torch.cuda.synchronize()  # faults of work that is still queued show only now
    return result

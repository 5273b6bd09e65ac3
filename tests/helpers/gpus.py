"""Run a function on ranks that each have a GPU, real or simulated, and talk over NCCL."""

import importlib.util
import os
import sys
import threading
import traceback
import warnings

import pytest
import torch
from ranks import run_ranks

THREAD_FAILED = 77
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
    warnings.filterwarnings("ignore", "barrier..: using the device under current context")
    threading.excepthook = _fail_at_once
    result = function(*args)
    torch.cuda.synchronize()  # faults of work that is still queued show only now
    return result


def _fail_at_once(failure):
    """The rank that a thread was serving would otherwise wait until its timeout."""
    traceback.print_exception(failure.exc_value)
    os._exit(THREAD_FAILED)

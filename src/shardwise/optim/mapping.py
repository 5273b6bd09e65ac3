"""Recognise the optimizers whose algorithm a fused kernel reproduces. All others run as themselves."""

import dataclasses
import inspect
from typing import Any

import torch
from torch.optim import Optimizer

from shardwise.optim import bitsandbytes
from shardwise.optim.algorithms import ADAGRAD, ADAM, LION, SGD, Algorithm
from shardwise.optim.plain import Lion
from shardwise.platforms.pytorch.methods import WrappedMethod
from shardwise.torch_internals import STEP_METHODS, TRACKED_BY_SCHEDULER

_KNOWN = {torch.optim.Adam: ADAM, torch.optim.Adagrad: ADAGRAD, torch.optim.SGD: SGD, Lion: LION}
_OPTIONS_WITHOUT_KERNEL = ("amsgrad", "maximize", "differentiable", "capturable")


def algorithm_of(optimizer: Optimizer) -> Algorithm | str:
    """The algorithm, or the reason that there is none."""
    found = _of_bitsandbytes(optimizer)
    if found is None:
        found = next(((kind, algorithm) for kind, algorithm in _KNOWN.items() if isinstance(optimizer, kind)), None)
    if found is None or isinstance(found, str):
        return found or "no kernel implements it"
    base, algorithm = found
    if method := _own_method(optimizer, base):
        return f"it has its own {method}"
    for option in _OPTIONS_WITHOUT_KERNEL:
        if any(group.get(option) for group in optimizer.param_groups):
            return f"the kernel lacks {option}"
    return algorithm


def _of_bitsandbytes(optimizer: Any) -> tuple[type, Algorithm] | str | None:
    library = bitsandbytes.library_of(optimizer)
    if library is None:
        return None
    algorithm = {"adam": ADAM, "adagrad": ADAGRAD, "lion": LION}.get(optimizer.optimizer_name)
    if optimizer.args.optim_bits != 32:
        return "its state is quantised to 8 bits"
    if optimizer.is_paged:
        return "its state is paged"
    if optimizer.args.max_unorm or optimizer.args.skip_zeros or bitsandbytes.overrides_of(optimizer):
        return "the kernel lacks max_unorm, skip_zeros and per-parameter overrides"
    if algorithm is None:
        return None
    moments = ("state1", "state2")[: len(algorithm.moments)]
    base = library.Optimizer2State if algorithm is ADAM else library.Optimizer1State
    return base, dataclasses.replace(algorithm, moments=moments, step_kept_as="int")


def _own_method(optimizer: Optimizer, base: type) -> str | None:
    own = vars(optimizer).get("step")
    own = own.replaced if isinstance(own, WrappedMethod) else own
    if own is not None and not hasattr(own, TRACKED_BY_SCHEDULER):
        return "step"
    for name in (*STEP_METHODS, "init_state", "update_step", "get_config"):
        ours, theirs = (inspect.unwrap(getattr(kind, name, object)) for kind in (base, type(optimizer)))
        if ours is not theirs and not getattr(theirs, "is_fused_step", False):
            return name
    return None

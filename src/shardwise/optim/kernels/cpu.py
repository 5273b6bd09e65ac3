"""Vectorised numba kernels, compiled on first use and cached on disk."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch

from shardwise.offload.pipeline import Operands
from shardwise.optim.algorithms import AdagradScalars, AdamScalars, LionScalars, Scalars, SgdScalars
from shardwise.optim.kernels.formats import as_array, narrow, widen

# A sum is cut the same way for any number of threads, so that its result does not depend on that.
_SUM_PIECE = 1 << 18
_WORTH_A_THREAD = 1 << 16


def _compiled(function: Callable[..., Any], fastmath: set[str] | bool = False) -> Any:
    options = {"nogil": True, "error_model": "numpy", "fastmath": fastmath}
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # no folder for the cache is writable
        return numba.njit(function, **options)


def _sum_of_squares(values: Any) -> float:
    total = np.float64(0)
    for i in range(values.size):
        value = np.float64(widen(values[i]))
        total += value * value
    return total


def _load(master: Any, low_precision: Any, edits: Any, i: int) -> Any:
    weight = widen(master[i])
    if edits is not None:
        seen = low_precision[i]
        weight = weight if narrow(weight, low_precision) == seen else widen(seen)
    return weight


def _store(master: Any, low_precision: Any, i: int, weight: Any) -> None:
    master[i] = narrow(weight, master)
    if low_precision is not None:
        low_precision[i] = narrow(weight, low_precision)


def _with_l2(gradient: Any, weight: Any, l2: Any) -> Any:
    return gradient + l2 * weight if l2 != 0 else gradient  # 0 x infinity would be NaN


load, store, with_l2 = _compiled(_load), _compiled(_store), _compiled(_with_l2)


def _adam(
    master: Any, low_precision: Any, gradient: Any, exp_avg: Any, exp_avg_sq: Any, scalars: Any, edits: Any
) -> None:
    factor, l2, decay, gain1, beta2, gain2, step_size, root_correction2, eps = scalars
    for i in range(master.size):
        weight = load(master, low_precision, edits, i)
        grad = with_l2(widen(gradient[i]) * factor, weight, l2)
        first = widen(exp_avg[i])
        first += gain1 * (grad - first)
        second = beta2 * widen(exp_avg_sq[i]) + gain2 * grad * grad
        exp_avg[i] = narrow(first, exp_avg)
        exp_avg_sq[i] = narrow(second, exp_avg_sq)
        store(master, low_precision, i, weight * decay - step_size * first / (np.sqrt(second) / root_correction2 + eps))


def _adagrad(master: Any, low_precision: Any, gradient: Any, squares: Any, _: None, scalars: Any, edits: Any) -> None:
    factor, l2, rate, eps = scalars
    for i in range(master.size):
        weight = load(master, low_precision, edits, i)
        grad = with_l2(widen(gradient[i]) * factor, weight, l2)
        total = widen(squares[i]) + grad * grad
        squares[i] = narrow(total, squares)
        store(master, low_precision, i, weight - rate * grad / (np.sqrt(total) + eps))


def _sgd(master: Any, low_precision: Any, gradient: Any, velocity: Any, _: None, scalars: Any, edits: Any) -> None:
    factor, l2, rate, momentum, gain, nesterov = scalars
    for i in range(master.size):
        weight = load(master, low_precision, edits, i)
        grad = with_l2(widen(gradient[i]) * factor, weight, l2)
        if velocity is not None:
            speed = momentum * widen(velocity[i]) + gain * grad
            velocity[i] = narrow(speed, velocity)
            grad = grad + momentum * speed if nesterov != 0 else speed
        store(master, low_precision, i, weight - rate * grad)


def _lion(master: Any, low_precision: Any, gradient: Any, exp_avg: Any, _: None, scalars: Any, edits: Any) -> None:
    factor, decay, rate, beta1, gain1, beta2, gain2 = scalars
    for i in range(master.size):
        grad, average = widen(gradient[i]) * factor, widen(exp_avg[i])
        blend = beta1 * average + gain1 * grad
        exp_avg[i] = narrow(beta2 * average + gain2 * grad, exp_avg)
        sign = np.float32(blend > 0) - np.float32(blend < 0)
        store(master, low_precision, i, load(master, low_precision, edits, i) * decay - rate * sign)


# Reordering the sum lets it vectorise. No flag here may assume that values are finite.
_sum_of_squares_kernel = _compiled(_sum_of_squares, fastmath={"reassoc", "contract"})
_KERNELS = {
    AdamScalars: _compiled(_adam),
    AdagradScalars: _compiled(_adagrad),
    SgdScalars: _compiled(_sgd),
    LionScalars: _compiled(_lion),
}


def sum_of_squares(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    calls = [call for tensor in tensors for call in _pieces([tensor], _SUM_PIECE)]
    return torch.tensor(sum(_run(_sum_of_squares_kernel, calls)), dtype=torch.float64, device="cpu")


def update(jobs: Sequence[tuple[Scalars, Operands]], *, adopts_edits: bool) -> None:
    """All jobs are of one algorithm."""
    arrays = {scalars: np.array(scalars, dtype=np.float32) for scalars in {scalars for scalars, _ in jobs}}
    total = sum(operands[0].numel() for _, operands in jobs if operands[0] is not None)
    size = max(_WORTH_A_THREAD, total // (2 * torch.get_num_threads()))
    edits = adopts_edits or None  # numba compiles a test for None away
    calls = [(*piece, arrays[scalars], edits) for scalars, operands in jobs for piece in _pieces(operands, size)]
    _run(_KERNELS[type(jobs[0][0])], calls)


def _pieces(tensors: Operands, most: int) -> list[tuple[Any, ...]]:
    arrays = [None if tensor is None else as_array(tensor) for tensor in tensors]
    (size,) = {array.size for array in arrays if array is not None}  # the kernels check no bounds
    if size <= most:
        return [tuple(arrays)]
    return [
        tuple(None if array is None else array[start : start + most] for array in arrays)
        for start in range(0, size, most)
    ]


def _run(kernel: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> list[Any]:
    if torch.get_num_threads() == 1 or sum(call[0].size for call in calls) < 2 * _WORTH_A_THREAD:
        return [kernel(*call) for call in calls]
    return list(_threads(torch.get_num_threads(), os.getpid()).map(lambda call: kernel(*call), calls))


@functools.lru_cache(maxsize=1)
def _threads(count: int, _process: int) -> ThreadPoolExecutor:
    """Starting them takes longer than a chunk's update. A forked process has none of its parent's."""
    return ThreadPoolExecutor(count, "shardwise-update")

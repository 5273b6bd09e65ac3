"""Vectorised numba kernels, compiled on first use and cached on disk."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch

from shardwise.optim.kernels import AdamRow, AdamSettings
from shardwise.optim.kernels.formats import as_array, narrow, widen

# Work is cut the same way for any number of threads, so that results do not depend on it.
_PIECE = 1 << 20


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


def _adam(master: Any, rounded: Any, gradient: Any, exp_avg: Any, exp_avg_sq: Any, scalars: Any) -> None:
    factor, l2, decay, gain1, beta2, gain2, step_size, root_correction2, eps = scalars
    for i in range(master.size):
        weight = widen(master[i])
        if rounded is not None:
            seen = rounded[i]
            weight = weight if narrow(weight, rounded) == seen else widen(seen)
        grad = widen(gradient[i]) * factor + l2 * weight
        first = widen(exp_avg[i])
        first += gain1 * (grad - first)
        second = beta2 * widen(exp_avg_sq[i]) + gain2 * grad * grad
        weight = weight * decay - step_size * first / (np.sqrt(second) / root_correction2 + eps)
        exp_avg[i] = narrow(first, exp_avg)
        exp_avg_sq[i] = narrow(second, exp_avg_sq)
        master[i] = narrow(weight, master)
        if rounded is not None:
            rounded[i] = narrow(weight, rounded)


# Reordering the sum lets it vectorise. No flag here may assume that values are finite.
_sum_of_squares_kernel = _compiled(_sum_of_squares, fastmath={"reassoc", "contract"})
_adam_kernel = _compiled(_adam)


def sum_of_squares(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    calls = [call for tensor in tensors for call in _pieces([tensor])]
    return torch.tensor(sum(_run(_sum_of_squares_kernel, calls)), dtype=torch.float64, device="cpu")


def adam(rows: Sequence[AdamRow], settings: AdamSettings, gradient_factor: float) -> None:
    scalars = {step: _adam_scalars(settings, gradient_factor, step) for step in {row.step for row in rows}}
    calls = [
        (*piece, scalars[row.step])
        for row in rows
        for piece in _pieces([row.master, row.rounded, row.gradient, row.exp_avg, row.exp_avg_sq])
    ]
    _run(_adam_kernel, calls)


def _adam_scalars(settings: AdamSettings, gradient_factor: float, step: int) -> np.ndarray[Any, Any]:
    correction1, correction2 = (
        1 - b**step if settings.bias_correction else 1 for b in (settings.beta1, settings.beta2)
    )
    return np.array(
        [
            gradient_factor,
            0 if settings.decoupled else settings.weight_decay,
            1 - settings.lr * settings.weight_decay if settings.decoupled else 1,
            1 - settings.beta1,
            settings.beta2,
            1 - settings.beta2,
            settings.lr / correction1,
            math.sqrt(correction2),
            settings.eps,
        ],
        dtype=np.float32,
    )


def _pieces(tensors: Sequence[torch.Tensor | None]) -> list[tuple[Any, ...]]:
    arrays = [None if tensor is None else as_array(tensor) for tensor in tensors]
    (size,) = {array.size for array in arrays if array is not None}  # the kernels check no bounds
    return [
        tuple(None if array is None else array[start : start + _PIECE] for array in arrays)
        for start in range(0, size, _PIECE)
    ]


def _run(kernel: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> list[Any]:
    threads = min(torch.get_num_threads(), sum(call[0].size for call in calls) // _PIECE)
    if threads <= 1:
        return [kernel(*call) for call in calls]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda call: kernel(*call), calls))

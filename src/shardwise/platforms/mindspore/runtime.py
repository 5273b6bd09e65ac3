"""Memory shared between MindSpore and torch, and MindSpore's private names, which are used only here."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import mindspore as ms
import torch
from mindspore._c_expression import NoFallbackGuard, RuntimeConf, _find_unused_parameters
from mindspore.common._grad_function import _Function
from mindspore.graph.api import _pynative_executor
from mindspore.profiler.common.record_function import RecordFunction

__all__ = ["NoFallbackGuard", "RecordFunction"]

_seeds: Any = importlib.import_module("mindspore.common.seed")  # a function of the same name hides it


def wait() -> None:
    """Operations may run on a thread of their own. Wait before torch touches memory that they use."""
    _pynative_executor.sync()


def viewed_by_torch(tensor: Any) -> torch.Tensor:
    """The same memory, if it is contiguous."""
    array = tensor.asnumpy()
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def viewed_by_mindspore(tensor: torch.Tensor) -> Any:
    """The same memory, which the buffer pool does not reuse while the result lives."""
    return ms.Tensor.from_numpy(tensor.detach().numpy())


def dtype_for(dtype: torch.dtype) -> Any:
    return ms.bfloat16 if dtype == torch.bfloat16 else viewed_by_mindspore(torch.empty(1, dtype=dtype)).dtype


def address(tensor: Any) -> int:
    return int(tensor._data_ptr())


def node_behind(tensor: Any) -> Any:
    return None if tensor._is_leaf else tensor._grad_node


def unused(loss: Any, weights: Sequence[Any]) -> list[int]:
    """The places of those that backward will not reach."""
    wait()
    return list(_find_unused_parameters([loss], list(weights)) if node_behind(loss) else range(len(weights)))


def is_recording() -> bool:
    return bool(_pynative_executor.requires_grad())


def saved_tensor_hooks_allowed() -> bool:
    """Such hooks do not nest. Ours must not hide those of recomputation, or the user's."""
    return is_recording() and not _pynative_executor.is_saved_tensor_hook_active()


def differentiate(function: Callable[[], Any], weights: Sequence[Any]) -> None:
    try:
        ms.value_and_grad(function, None, list(weights))()
    except BaseException:
        # MindSpore would go on recording, and take the next call for a derivative of this one.
        _pynative_executor.clear_res()
        _pynative_executor.set_grad_flag(False)
        raise
    finally:
        wait()


def failed_to_compile_a_hook(error: TypeError) -> bool:
    """`mindspore.jit` compiles the hooks of the parameters that it meets, and its error quotes this line of its own."""
    return "hook_fn(dout)" in str(error)


def surround_older_operators(around: Callable[..., Any]) -> None:
    """Such as AddN and Conv2D, which know nothing of `__fallback__`."""
    _pynative_executor.run_op_async = functools.partial(around, _pynative_executor.run_op_async)


def random_state() -> dict[str, Any]:
    """Functions such as `ops.dropout` take a new seed from a table at each call."""
    generator = ms.get_rng_state().asnumpy().copy()
    return {"seed": _seeds._GLOBAL_SEED, "operators": dict(_seeds._KERNEL_SEED), "generator": generator}


def set_random_state(state: dict[str, Any]) -> None:
    _seeds._GLOBAL_SEED, _seeds._KERNEL_SEED = state["seed"], dict(state["operators"])
    ms.set_rng_state(ms.Tensor(state["generator"]))


def limit_threads(count: int) -> None:
    """By default every rank would take all cores. A count that the user has set is kept."""
    ms.runtime.launch_blocking()  # the threads that queue operations spin, and starve the other ranks
    if not RuntimeConf.get_instance().is_op_threads_num_configured():
        ms.device_context.cpu.op_tuning.threads_num(count)


class StandIn(_Function):  # type: ignore[misc]
    """The full weights, whose gradient flows to the parameter."""

    @staticmethod
    def forward(ctx: Any, parameter: Any, values: Callable[[], Any]) -> Any:
        return values()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, None]:
        return gradient, None

"""Half-precision matmul for CPUs that lack instructions for it: store half, multiply in fp32.

The swap happens below autograd, so only half tensors are saved for backward and the graph is the ordinary one.
"""

import contextlib
import platform
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.autograd.graph import Node

from shardwise import torch_internals as internals

_aten = torch.ops.aten
_SLOW_IN_HALF = {
    internals.CPU_ATTENTION,
    internals.CPU_ATTENTION_BACKWARD,
    *(op.default for op in (_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm, _aten.addbmm, _aten.mv, _aten.addmv)),
    *(op.default for op in (_aten.convolution, _aten.convolution_backward)),
    # Under inference_mode these arrive whole, before they are broken down into the operations above.
    *(op.default for op in (_aten.linear, _aten.matmul, _aten.conv1d, _aten.conv2d, _aten.conv3d)),
    _aten.scaled_dot_product_attention.default,
}


def cpu_is_slow_in(dtype: torch.dtype) -> bool:
    x86 = platform.machine().lower() in ("x86_64", "amd64")
    return not (torch.backends.mkldnn.is_available() and internals.cpu_has_instructions_for(dtype, x86=x86))


class _Fp32Matmul(internals.UntracedDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dtype = dtype

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _SLOW_IN_HALF or not (self._is_half(args[0]) and self._is_half(args[1])):
            return func(*args, **kwargs)
        result = func(*map(self._widened, args), **{name: self._widened(value) for name, value in kwargs.items()})
        if func is internals.CPU_ATTENTION:
            return result[0].to(self._dtype), result[1]  # the log-sum-exp is fp32 in any case
        if isinstance(result, tuple):
            return tuple(None if part is None else part.to(self._dtype) for part in result)
        return result.to(self._dtype)

    def _is_half(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.dtype == self._dtype and value.is_cpu

    def _widened(self, value: Any) -> Any:
        return value.float() if self._is_half(value) else value


def fp32_matmul(dtype: torch.dtype) -> AbstractContextManager[object]:
    """Applies to this thread, and to a backward that is started from it."""
    return contextlib.nullcontext() if _is_active() else _Fp32Matmul(dtype)


def cover_bare_backward(entry: Node, first_number: int, dtype: torch.dtype) -> None:
    """Should a plain `loss.backward()` reach `entry`, apply the swap there and behind it, to node `first_number`.

    Autograd resets the thread's modes for every node, so each has to enter the mode for itself.
    """
    modes = contextlib.ExitStack()

    def enter(_: object) -> None:
        modes.enter_context(fp32_matmul(dtype))

    def cover(node: Node) -> None:
        node.register_prehook(enter)
        node.register_hook(lambda *_: modes.close())

    def cover_the_rest(_: object) -> None:
        # Found anew, because a hook that held its own node would never be collected.
        waiting, seen = [] if _is_active() else [internals.current_node()], set()
        while waiting:
            for node, _ in waiting.pop().next_functions:
                if node and node not in seen and node.next_functions and internals.node_number(node) >= first_number:
                    seen.add(node)
                    waiting.append(node)
                    cover(node)

    entry.register_prehook(cover_the_rest)
    cover(entry)


def _is_active() -> bool:
    return any(isinstance(mode, _Fp32Matmul) for mode in internals.dispatch_modes())

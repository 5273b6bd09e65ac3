"""Half-precision loads and stores for numba, which has no half types on CPUs.

The array's type names the format: float32 is itself, uint16 holds fp16, and int16 holds bf16.
"""

import functools
from collections.abc import Callable
from typing import Any

import llvmlite.binding
import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_CARRIERS = {torch.float32: torch.float32, torch.float16: torch.uint16, torch.bfloat16: torch.int16}
_I16, _I32, _F32 = ir.IntType(16), ir.IntType(32), ir.FloatType()


@functools.cache  # asking the CPU takes longer than updating a small tensor
def supports(dtype: torch.dtype) -> bool:
    if dtype != torch.float16:
        return dtype in _CARRIERS
    # Without a conversion instruction LLVM calls a runtime function that numba does not link, and the process dies.
    features = numba.config.CPU_FEATURES
    if features is None:
        features = llvmlite.binding.get_host_cpu_features().flatten() if numba.config.ENABLE_AVX else ""
    return "+f16c" in features or llvmlite.binding.get_process_triple().startswith(("aarch64", "arm64"))


def as_array(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    carrier = tensor if tensor.dtype is torch.float32 else tensor.view(_CARRIERS[tensor.dtype])
    array = carrier.numpy()
    assert array.flags.c_contiguous  # or the kernels would write to a copy
    return array.reshape(-1)


def _widen(_context: Any, stored: Any) -> tuple[Any, Callable[..., Any]]:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        (bits,) = arguments
        if stored == types.uint16:
            return builder.fpext(builder.bitcast(bits, ir.HalfType()), _F32)
        if stored == types.int16:
            return builder.bitcast(builder.shl(builder.zext(bits, _I32), _I32(16)), _F32)
        return bits

    return types.float32(stored), generate


def _narrow(_context: Any, _value: Any, array: Any) -> tuple[Any, Callable[..., Any]]:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        value = arguments[0]
        if array.dtype == types.uint16:
            return builder.bitcast(builder.fptrunc(value, ir.HalfType()), _I16)
        if array.dtype == types.int16:
            bits = builder.bitcast(value, _I32)
            odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
            nearest_even = builder.lshr(builder.add(bits, builder.add(odd, _I32(0x7FFF))), _I32(16))
            is_nan = builder.fcmp_unordered("uno", value, value)
            return builder.select(is_nan, _I16(0x7FC0), builder.trunc(nearest_even, _I16))
        return value

    return array.dtype(types.float32, array), generate


widen = intrinsic(_widen)
"""widen(array[i]) is a float32."""
narrow = intrinsic(_narrow)
"""narrow(value, array) is the value as that array stores it."""

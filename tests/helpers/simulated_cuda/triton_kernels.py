"""Triton's interpreter as a simulated device's launcher. Its loads and stores are checked and counted."""

import torch
from triton.runtime import interpreter

from simulated_cuda import counts, ordering
from simulated_cuda.kernels import on_host


def _reporting(original, writes):
    def run(builder, pointers, *args, **kwargs):
        mask = args[writes]
        addresses = pointers.data[mask.data] if mask.data.shape == pointers.data.shape else pointers.data
        if addresses.size:
            size, first = pointers.get_element_ty().primitive_bitwidth // 8, int(addresses.min())
            block, stream = ordering.block_at(first), ordering.current_stream()
            start, stop = first - block.address, int(addresses.max()) + size - block.address
            if stop > block.size:
                raise ordering.Race("a Triton kernel goes past the end of its tensor")
            block.access(stream, start, stop, bool(writes), "a Triton kernel")
            counts.traffic["device", stream.name] += addresses.size * size
        return original(builder, pointers, *args, **kwargs)

    return run


def _launching(original):
    def run(executor, *args, **kwargs):
        with ordering.lock:
            ordering.current_stream().launch(f"Triton {executor.fn.__name__}")
            return original(executor, *args, **kwargs)

    return run


def _in_place(_executor, args, kwargs):
    def lower(value):
        return on_host(value) if isinstance(value, torch.Tensor) else value

    return list(map(lower, args)), {key: lower(value) for key, value in kwargs.items()}


def install():
    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    builder.create_masked_load = _reporting(builder.create_masked_load, writes=0)
    builder.create_masked_store = _reporting(builder.create_masked_store, writes=1)
    executor.__call__ = _launching(executor.__call__)
    executor._init_args_hst, executor._restore_args_dev = _in_place, lambda *_: None

"""The functions of `torch.cuda`."""

import contextlib
import ctypes
from types import SimpleNamespace

import torch
import torch.cuda.nccl

from simulated_cuda import counts, kernels, loading, ordering

_MEMORY = 80 << 30


def _set_device(device):
    index = ordering.index_of(device)
    if index >= loading.DEVICES:
        raise RuntimeError("CUDA error: invalid device ordinal")
    loading.shim.set_device(index)


def _exchange_device(index):
    before = loading.shim.get_device()
    if index >= 0:
        _set_device(index)
    return before


@contextlib.contextmanager
def _stream(stream):
    if stream is None:
        yield
        return
    with torch.cuda.device(stream.device), _kept(ordering.current_stream(stream.device)):
        ordering.set_stream(stream)
        yield


@contextlib.contextmanager
def _kept(stream):
    try:
        yield
    finally:
        ordering.set_stream(stream)


def _seed(seed, devices):
    for device in devices:
        kernels.generator(device).manual_seed(int(seed) ^ 0x5EED)


def _reset_peak(device=None):
    counts.peak[ordering.index_of(device)] = _allocated(device)


def _allocated(device=None):
    return counts.allocated[ordering.index_of(device)]


def _peak(device=None):
    return counts.peak[ordering.index_of(device)]


def _register(address, size, flags):
    torch.empty(1, device="cpu", pin_memory=True)  # until torch has started the device, is_pinned is False for all
    loading.shim.pin(ctypes.c_void_p(address), ctypes.c_size_t(size))
    return 0


def _unregister(address):
    loading.shim.unpin(ctypes.c_void_p(address))
    return 0


def _pinned_bytes():
    loading.shim.pinned_bytes.restype = ctypes.c_size_t
    return loading.shim.pinned_bytes()


def _properties(device=None):
    return SimpleNamespace(name="simulated GPU", major=9, minor=0, total_memory=_MEMORY, multi_processor_count=1)


def install():
    counts.pinned_bytes = _pinned_bytes
    replacements = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "_lazy_init": lambda: None,
        "device_count": lambda: loading.DEVICES,
        "current_device": lambda: loading.shim.get_device(),
        "set_device": _set_device,
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": lambda index: _exchange_device(index),
        "get_device_properties": _properties,
        "is_bf16_supported": lambda *_, **__: True,
        "is_current_stream_capturing": lambda: False,
        "Stream": ordering.Stream,
        "Event": ordering.Event,
        "stream": _stream,
        "set_stream": ordering.set_stream,
        "current_stream": ordering.current_stream,
        "default_stream": ordering.default_stream,
        "synchronize": ordering.synchronize,
        "set_sync_debug_mode": lambda mode: setattr(ordering, "warns_of_syncs", mode in (1, "warn")),
        "manual_seed": lambda seed: _seed(seed, [None]),
        "manual_seed_all": lambda seed: _seed(seed, range(loading.DEVICES)),
        "get_rng_state": lambda device=None: kernels.generator(device).get_state(),
        "set_rng_state": lambda state, device=None: kernels.generator(device).set_state(state),
        "memory_allocated": _allocated,
        "memory_reserved": _allocated,
        "max_memory_allocated": _peak,
        "max_memory_reserved": _peak,
        "reset_peak_memory_stats": _reset_peak,
        "mem_get_info": lambda device=None: (_MEMORY - _allocated(device), _MEMORY),
        "empty_cache": lambda: None,
        "cudart": lambda: SimpleNamespace(cudaHostRegister=_register, cudaHostUnregister=_unregister),
    }
    for name, value in replacements.items():
        if getattr(value, "__name__", "") == "<lambda>":
            value.__name__ = value.__qualname__ = name
        for module in (torch.cuda, torch.cuda.random, torch.cuda.memory):
            if module is torch.cuda or name in vars(module):
                setattr(module, name, value)
    # Other functions than those of torch.cuda, since the compiler has a handler for each.
    torch.accelerator.current_stream = lambda device=None: ordering.current_stream(device)
    torch.accelerator.synchronize = lambda device=None: ordering.synchronize(device)
    torch.cuda.nccl.version = lambda: (0, 0, 0)
    torch.Event = ordering.Event
    torch._C._cuda_getCurrentRawStream = lambda index: ordering.current_stream(index).cuda_stream

"""`get_accelerator()`: this job's kind of device, which is CUDA or the CPU. Arguments have DeepSpeed's names."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import psutil
import torch

from shardwise.engine.throughput import peak_memory
from shardwise.integrations.alias.names import not_offered

Index = int | str | None

_TENSOR_TYPES = {f"{kind}Tensor" for kind in ("BFloat16", "Byte", "Double", "Float", "Half", "Int", "Long")}


def _resident() -> int:
    return psutil.Process().memory_info().rss


def _peak_resident() -> int:
    return max(_resident(), peak_memory(torch.device("cpu")))


def _from_cuda(name: str, on_cpu: Callable[[], Any] = lambda: None) -> Callable[..., Any]:
    """A method that torch.cuda has too, where its argument is called `device`."""

    def method(self: "Accelerator", device_index: Index = None) -> Any:
        return getattr(torch.cuda, name)(device_index) if self._on_gpu else on_cpu()

    return method


class Accelerator:
    def __init__(self) -> None:
        self._on_gpu = torch.cuda.is_available()
        self._name = "cuda" if self._on_gpu else "cpu"
        self._module: Any = torch.get_device_module(self._name)
        self.Event, self.Stream = self._module.Event, self._module.Stream

    def __getattr__(self, name: str) -> Any:
        if name not in _TENSOR_TYPES:
            raise AttributeError(not_offered(f"get_accelerator().{name}"))
        return getattr(torch.cuda if self._on_gpu else torch, name)

    synchronize = _from_cuda("synchronize")
    current_stream = _from_cuda("current_stream", torch.cpu.current_stream)
    default_stream = _from_cuda("default_stream", torch.cpu.current_stream)
    memory_allocated = _from_cuda("memory_allocated", _resident)
    memory_reserved = memory_cached = _from_cuda("memory_reserved", _resident)
    max_memory_allocated = _from_cuda("max_memory_allocated", _peak_resident)
    max_memory_reserved = max_memory_cached = _from_cuda("max_memory_reserved", _peak_resident)
    memory_stats = _from_cuda("memory_stats", dict)
    reset_peak_memory_stats = _from_cuda("reset_peak_memory_stats")
    reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats

    def is_available(self) -> bool:
        return True

    is_fp16_supported = is_fp64_supported = is_available

    def is_bf16_supported(self) -> bool:
        return not self._on_gpu or torch.cuda.is_bf16_supported()

    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float16, *[torch.bfloat16] * self.is_bf16_supported()]

    def is_synchronized_device(self) -> bool:
        return not self._on_gpu

    def communication_backend_name(self) -> str:
        return "nccl" if self._on_gpu else "gloo"

    def visible_devices_envs(self) -> list[str]:
        return ["CUDA_VISIBLE_DEVICES"]

    def device_name(self, device_index: Index = None) -> str:
        return f"cuda:{device_index}" if self._on_gpu and device_index is not None else self._name

    def device(self, device_index: Index = None) -> torch.device:
        return torch.device(self.device_name(device_index))

    def device_count(self) -> int:
        return int(self._module.device_count())

    def set_device(self, device_index: Index) -> None:
        self._module.set_device(device_index)

    def current_device(self) -> int | str:
        """Something that `tensor.to` takes."""
        return torch.cuda.current_device() if self._on_gpu else "cpu"

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def stream(self, stream: Any) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = self._module.stream(stream)
        return context

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self._name

    def pin_memory(self, tensor: torch.Tensor, make_copy: bool = True, match_shape: bool = True) -> torch.Tensor:
        pinned = tensor.pin_memory() if self._on_gpu else tensor
        return pinned if match_shape else pinned.reshape(-1)

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return tensor.is_pinned()

    def empty_cache(self) -> None:
        if self._on_gpu:
            torch.cuda.empty_cache()

    def total_memory(self, device_index: Index = None) -> int:
        return torch.cuda.mem_get_info(device_index)[1] if self._on_gpu else psutil.virtual_memory().total

    def available_memory(self, device_index: Index = None) -> int:
        return torch.cuda.mem_get_info(device_index)[0] if self._on_gpu else psutil.virtual_memory().available

    def random(self) -> ModuleType:
        return torch.random

    def get_rng_state(self, device_index: Index = None) -> torch.Tensor:
        if self._on_gpu:
            return torch.cuda.get_rng_state("cuda" if device_index is None else device_index)
        return torch.get_rng_state()

    def set_rng_state(self, new_state: torch.Tensor, device_index: Index = None) -> None:
        if self._on_gpu:
            torch.cuda.set_rng_state(new_state, "cuda" if device_index is None else device_index)
        else:
            torch.set_rng_state(new_state)

    def initial_seed(self) -> int:
        return int((torch.cuda if self._on_gpu else torch).initial_seed())

    def manual_seed(self, seed: int) -> None:
        (torch.cuda if self._on_gpu else torch).manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        (torch.cuda.manual_seed_all if self._on_gpu else torch.manual_seed)(seed)

    def range_push(self, msg: str, domain: Any = None, category: Any = None) -> None:
        if self._on_gpu:
            torch.cuda.nvtx.range_push(msg)

    def range_pop(self, domain: Any = None) -> None:
        if self._on_gpu:
            torch.cuda.nvtx.range_pop()


@functools.cache
def get_accelerator() -> Accelerator:
    return Accelerator()

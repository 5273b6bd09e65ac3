"""`get_accelerator()`: this job's kind of device, which is CUDA or the CPU."""

import functools
from typing import Any

import psutil
import torch

from shardwise.integrations.alias.names import not_offered

# These are torch.cuda's, under the same names.
_MEMORY_FIGURES = {"memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"}
_ONLY_FOR_A_GPU = {"empty_cache", "reset_peak_memory_stats", "reset_max_memory_allocated"}
_IN_BOTH = {"Event", "Stream", "current_stream", "device_count", "set_device", "stream", "synchronize"}


class Accelerator:
    def __init__(self) -> None:
        self._on_gpu = torch.cuda.is_available()
        self._name = "cuda" if self._on_gpu else "cpu"

    def __getattr__(self, name: str) -> Any:
        if name not in _MEMORY_FIGURES | _ONLY_FOR_A_GPU | _IN_BOTH:
            raise AttributeError(not_offered(f"get_accelerator().{name}"))
        if self._on_gpu or name in _IN_BOTH:
            return getattr(torch.get_device_module(self._name), name)
        return lambda device_index=None: psutil.Process().memory_info().rss if name in _MEMORY_FIGURES else None

    def is_available(self) -> bool:
        return True

    is_fp16_supported = is_available

    def is_bf16_supported(self) -> bool:
        return not self._on_gpu or torch.cuda.is_bf16_supported()

    def communication_backend_name(self) -> str:
        return "nccl" if self._on_gpu else "gloo"

    def device_name(self, device_index: int | str | None = None) -> str:
        return f"cuda:{device_index}" if self._on_gpu and device_index is not None else self._name

    def device(self, device_index: int | None = None) -> torch.device:
        return torch.device(self.device_name(device_index))

    def current_device(self) -> int | str:
        """Something that `tensor.to` takes."""
        return torch.cuda.current_device() if self._on_gpu else "cpu"

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self._name

    def pin_memory(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory() if self._on_gpu else tensor

    def total_memory(self, device_index: int | None = None) -> int:
        return torch.cuda.mem_get_info(device_index)[1] if self._on_gpu else psutil.virtual_memory().total

    def available_memory(self, device_index: int | None = None) -> int:
        return torch.cuda.mem_get_info(device_index)[0] if self._on_gpu else psutil.virtual_memory().available

    def manual_seed(self, seed: int) -> None:
        (torch.cuda if self._on_gpu else torch).manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        (torch.cuda.manual_seed_all if self._on_gpu else torch.manual_seed)(seed)


@functools.cache
def get_accelerator() -> Accelerator:
    return Accelerator()

"""How the model computes: input casting, autocast, modules kept in fp32, and matmul on CPUs."""

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from shardwise.config.schema import Config
from shardwise.platforms.interface import Framework
from shardwise.platforms.pytorch import graph
from shardwise.precision import cpu_matmul
from shardwise.precision.casting import ChosenInputs
from shardwise.precision.policy import Precision, kept_in_fp32
from shardwise.torch_internals import next_node_number


class Compute:
    def __init__(
        self,
        platform: Framework,
        config: Config,
        precision: Precision,
        device: torch.device,
        inputs_to_half: Sequence[int | str],
    ) -> None:
        model = platform.module
        self._platform = platform
        self.kept_in_fp32 = kept_in_fp32(model, config, precision.compute)
        self._precision = precision
        self._device = device
        self._cast_all = config.fp16.auto_cast or config.bf16.auto_cast
        self._chosen = ChosenInputs(inputs_to_half, model.forward) if inputs_to_half else None
        dtypes = {tensor.dtype for tensor in model.parameters() if tensor.is_floating_point()}
        self._input_dtype = precision.compute or (next(iter(dtypes)) if len(dtypes) == 1 else None)
        halves = dtypes & {torch.float16, torch.bfloat16}
        half = precision.autocast or precision.compute or (halves.pop() if len(halves) == 1 else None)
        wanted = config.shardwise.cpu_fp32_matmul
        on = half and device.type == "cpu" and (cpu_matmul.cpu_is_slow_in(half) if wanted == "auto" else wanted)
        self._multiplied_in_fp32 = half if on else None

    def install(self) -> None:
        platform, model = self._platform, self._platform.module
        for module in self.kept_in_fp32.modules:
            platform.wrap(module, "forward", self._in_fp32)
        for method in ("forward", "generate"):
            if self._multiplied_in_fp32 and hasattr(model, method):
                platform.wrap(model, method, self._with_fp32_matmul)

    def cast_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        cast = self._platform.cast
        if self._input_dtype and self._cast_all:
            return cast(args, self._input_dtype), cast(kwargs, self._input_dtype)
        if self._input_dtype and self._chosen:
            return self._chosen.cast(args, kwargs, self._input_dtype, cast)
        return args, kwargs

    def autocast(self) -> AbstractContextManager[object]:
        dtype = self._precision.autocast
        return torch.autocast(self._device.type, dtype) if dtype else contextlib.nullcontext()

    def matmul(self) -> AbstractContextManager[object]:
        dtype = self._multiplied_in_fp32
        return cpu_matmul.fp32_matmul(dtype) if dtype else contextlib.nullcontext()

    def _in_fp32(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self._precision.compute
        cast = self._platform.cast
        return cast(forward(*cast(args, torch.float32), **cast(kwargs, torch.float32)), self._precision.compute)

    def _with_fp32_matmul(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self._multiplied_in_fp32
        first_number = next_node_number()
        with self.matmul():
            output = method(*args, **kwargs)
        for entry in graph.nodes_behind(output, first_number):
            cpu_matmul.cover_bare_backward(entry, first_number, self._multiplied_in_fp32)
        return output

"""Which dtype each tensor of the model is kept in."""

import re
from dataclasses import dataclass, replace

import torch
from torch import nn

from shardwise.config.schema import Config
from shardwise.errors import ConfigError
from shardwise.torch_internals import NormBase

KEEPS_STATISTICS = "_shardwise_keeps_statistics"
"""Marks the mirror of another framework's BatchNorm."""


def dtype_named(name: str | None) -> torch.dtype | None:
    dtype: torch.dtype | None = getattr(torch, name) if name else None
    return dtype


@dataclass(frozen=True)
class Dtypes:
    """The dtypes of one parameter."""

    compute: torch.dtype
    master: torch.dtype
    visible: torch.dtype
    """What the script sees outside forward and backward."""
    accumulate: torch.dtype
    """Of this rank's own gradient, until it is sent."""
    reduce: torch.dtype
    """Of gradients on their way between ranks."""
    gradient: torch.dtype
    """Of the shard of the mean gradient."""

    def frozen(self) -> "Dtypes":
        """A parameter that is not trained is kept in no more precision than the script can see."""
        return replace(self, master=self.visible)


@dataclass(frozen=True)
class Precision:
    """The dtype policy of either front end. None stands for "as the model has it"."""

    compute: torch.dtype | None = None
    autocast: torch.dtype | None = None
    half_masters: bool = False
    moments: torch.dtype | None = None
    accumulate: torch.dtype | None = None
    reduce: torch.dtype | None = None
    masters_are_visible: bool = False
    """The script's own optimizer updates the parameters, so outside forward they keep the dtype that they came in."""

    @classmethod
    def from_config(cls, config: Config, device: torch.device) -> "Precision":
        fp16, bf16, autocast = config.fp16, config.bf16, config.torch_autocast
        return cls(
            compute=torch.float16 if fp16.enabled else torch.bfloat16 if bf16.enabled else None,
            autocast=(dtype_named(autocast.dtype) or torch.get_autocast_dtype(device.type))
            if autocast.enabled
            else None,
            half_masters=(fp16.enabled and fp16.fp16_master_weights_and_grads)
            or (bf16.enabled and bf16.bf16_master_weights_and_grads),
            moments=torch.bfloat16 if bf16.enabled and bf16.bf16_optimizer_states else None,
            accumulate=dtype_named(config.data_types.grad_accum_dtype),
            reduce=dtype_named(config.communication_data_type),
        )

    @property
    def needs_loss_scaling(self) -> bool:
        return torch.float16 in (self.compute, self.autocast)

    def dtypes_for(self, dtype: torch.dtype, *, in_fp32: bool = False) -> Dtypes:
        """For training a parameter that comes in `dtype`. `in_fp32` exempts it from half precision."""
        compute = dtype
        if self.compute and dtype.is_floating_point and dtype.itemsize > 1:  # fp8 is a storage format
            compute = torch.float32 if in_fp32 else self.compute
        accumulate = compute if in_fp32 else self.accumulate or compute
        reduce = accumulate if in_fp32 else self.reduce or accumulate
        if self.masters_are_visible:
            return Dtypes(compute, dtype, dtype, accumulate, reduce, dtype)
        has_masters = compute.is_floating_point and compute.itemsize > 1 and not self.half_masters
        master = torch.promote_types(compute, torch.float32) if has_masters else compute
        return Dtypes(compute, master, compute, accumulate, reduce, accumulate)


@dataclass(frozen=True)
class KeptInFp32:
    parameters: set[int]
    """By `id`."""
    modules: list[nn.Module]
    """Those that the user named, which need their inputs widened and their outputs narrowed."""


def kept_in_fp32(model: nn.Module, config: Config, half: torch.dtype | None) -> KeptInFp32:
    kept = KeptInFp32(set(), [])
    if half is None:
        return kept
    for module in model.modules():
        # Running statistics stay fp32, and the kernels want weights to match them. They accept half inputs.
        if (isinstance(module, NormBase) and module.track_running_stats) or KEEPS_STATISTICS in vars(module):
            kept.parameters.update(map(id, module.parameters(recurse=False)))
    patterns = config.data_types.keep_in_fp32_modules
    if isinstance(patterns, str):
        # transformers models name such tensors themselves, and cast around them as they need.
        for module in model.modules():
            named = list(getattr(module, "_keep_in_fp32_modules_strict", None) or ())
            named += (getattr(module, "_keep_in_fp32_modules", None) or ()) if half == torch.float16 else ()
            kept.parameters.update(id(tensor) for pattern in named for tensor in _matching(module, pattern))
        return kept
    for pattern in patterns:
        matches = _matching(model, pattern)
        if not matches and not any(_matches(pattern, name) for name, _ in model.named_buffers()):
            raise ConfigError(f"data_types.keep_in_fp32_modules: {pattern!r} matches no parameter or buffer")
        kept.parameters.update(map(id, matches))
    _collect_modules(model, {id(tensor) for pattern in patterns for tensor in _matching(model, pattern)}, kept.modules)
    return kept


def _matches(pattern: str, name: str) -> bool:
    return re.search(".*".join(map(re.escape, pattern.split("*"))), name) is not None


def _matching(model: nn.Module, pattern: str) -> list[nn.Parameter]:
    return [tensor for name, tensor in model.named_parameters(remove_duplicate=False) if _matches(pattern, name)]


def _collect_modules(parent: nn.Module, named: set[int], found: list[nn.Module]) -> None:
    """The outermost modules all of whose parameters are named."""
    for module in parent.children():
        parameters = set(map(id, module.parameters()))
        if parameters and parameters <= named and getattr(module.forward, "__func__", None) is not nn.Module.forward:
            found.append(module)
        else:
            _collect_modules(module, named, found)

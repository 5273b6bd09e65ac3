"""Activation checkpointing, through torch's."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import nn

from shardwise.config.reading import ConfigSource, read_config
from shardwise.config.schema import Config
from shardwise.config.validation import review_config
from shardwise.distributed.streams import Streams
from shardwise.engine.activation_offload import ActivationOffload
from shardwise.errors import ConfigError
from shardwise.parallel.pipeline.module import PipelineModule
from shardwise.platforms.pytorch.graph import tensors_in
from shardwise.platforms.pytorch.platform import has_forward
from shardwise.sharding.platform import Platform
from shardwise.torch_internals import saved_tensor_hooks, saved_tensor_hooks_allowed

T = TypeVar("T")


@dataclass
class _Configured:
    """What `configure` has set: for good, as on DeepSpeed, and for all threads, since backward may have its own."""

    on_host: bool | None = None
    mpu: Any = None
    offloads: dict[torch.device, ActivationOffload] = field(default_factory=dict)


_CONFIGURED = _Configured()
# An engine sets it while its own model runs. It decides only what that engine's hooks do, so backward need not see it.
_OF_ENGINE = ContextVar[ActivationOffload | None]("activation_offload", default=None)


def checkpoint(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Return `function(*args, **kwargs)`, keeping only its inputs for backward, which runs it again."""
    devices = [tensor.device for tensor in tensors_in((args, kwargs)) if not tensor.is_cpu]
    with contextlib.ExitStack() as offloading:
        if _CONFIGURED.on_host and devices:
            offload = _CONFIGURED.offloads.setdefault(devices[0], ActivationOffload(Streams(devices[0])))
            offloading.enter_context(offload.hooks())
            offloading.enter_context(offload.taking())
        elif of_engine := _OF_ENGINE.get():
            offloading.enter_context(of_engine.taking())
        # The closure keeps the function's keywords apart from torch's own, such as `debug`.
        count, names = len(args), list(kwargs)
        output: T = torch.utils.checkpoint.checkpoint(
            lambda *values: function(*values[:count], **dict(zip(names, values[count:], strict=True))),
            *args,
            *kwargs.values(),
            use_reentrant=False,
        )
    return output


def configure(
    mpu_: Any = None,
    deepspeed_config: ConfigSource | None = None,
    partition_activations: bool | None = None,
    contiguous_checkpointing: bool | None = None,
    num_checkpoints: int | None = None,
    checkpoint_in_cpu: bool | None = None,
    synchronize: bool | None = None,
    profile: bool | None = None,
) -> None:
    """Optional. Of DeepSpeed's arguments, only `mpu_`, `checkpoint_in_cpu` and its config key have an effect."""
    if checkpoint_in_cpu is None and deepspeed_config is not None:
        block = {"activation_checkpointing": read_config(deepspeed_config).get("activation_checkpointing")}
        checkpoint_in_cpu = review_config(block).accept(quiet=True).activation_checkpointing.cpu_checkpointing
    _CONFIGURED.on_host, _CONFIGURED.mpu = bool(checkpoint_in_cpu), mpu_


def configured_mpu() -> Any:
    return _CONFIGURED.mpu


def is_configured() -> bool:
    return _CONFIGURED.on_host is not None or _OF_ENGINE.get() is not None


def reset() -> None:
    """DeepSpeed frees its checkpoint buffers here. There are none to free."""


class Recomputation:
    """What the config asks of one model. Building it changes nothing."""

    def __init__(self, model: nn.Module, config: Config) -> None:
        self._offloads_inputs = config.activation_checkpointing.cpu_checkpointing
        self._offloads_all = config.shardwise.offload_activations
        wanted = config.shardwise.recompute_activations and not isinstance(model, PipelineModule)  # it does its own
        # transformers' models know which of their blocks can run twice, and switch their caches off meanwhile.
        self._able = [m for m in _outermost(model, _checkpoints_itself) if wanted]
        self._blocks = list(_blocks(model)) if wanted and not self._able else []
        if wanted and not self._able and not self._blocks:
            raise ConfigError(
                "shardwise.recompute_activations finds no blocks: members of a ModuleList or Sequential that have "
                "modules inside and no running statistics; call shardwise.checkpointing.checkpoint in the model"
            )

    def install(self, model: nn.Module, platform: Platform, streams: Streams) -> None:
        for part in self._able:
            enable: Any = getattr(part, "activation_checkpointing_enable", None) or part.gradient_checkpointing_enable
            enable({"use_reentrant": False})
        for block in self._blocks:
            platform.wrap(block, "forward", _checkpointed)
        if self._offloads_inputs:
            for module in (inner for part in self._able for inner in part.modules()):
                if hasattr(module, "_gradient_checkpointing_func"):
                    vars(module)["_gradient_checkpointing_func"] = checkpoint
        if self._offloads_inputs or self._offloads_all:
            offload = ActivationOffload(streams)
            offload.takes_all = self._offloads_all
            platform.wrap(model, "forward", functools.partial(_offloading, offload))


def _offloading(
    offload: ActivationOffload,
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    # Hooks do not nest, and the script's own, such as TRL's offload, come first.
    applies = offload.device.type != "cpu" and saved_tensor_hooks_allowed() and saved_tensor_hooks() is None
    token = _OF_ENGINE.set(offload)
    try:
        with offload.hooks() if applies else contextlib.nullcontext():
            return forward(*args, **kwargs)
    finally:
        _OF_ENGINE.reset(token)


def _checkpointed(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return checkpoint(forward, *args, **kwargs) if torch.is_grad_enabled() else forward(*args, **kwargs)


def _checkpoints_itself(module: nn.Module) -> bool:
    return bool(getattr(type(module), "supports_gradient_checkpointing", False))


def _outermost(module: nn.Module, is_wanted: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    if is_wanted(module):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child, is_wanted)


def _blocks(model: nn.Module) -> dict[nn.Module, None]:
    members = {child for m in model.modules() if isinstance(m, nn.ModuleList | nn.Sequential) for child in m.children()}

    def is_block(module: nn.Module) -> bool:
        # A second run would update running statistics twice.
        keeps_statistics = any(getattr(inner, "track_running_stats", False) for inner in module.modules())
        return module in members and has_forward(module) and bool(list(module.children())) and not keeps_statistics

    return dict.fromkeys(_outermost(model, is_block))

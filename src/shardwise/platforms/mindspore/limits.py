"""What a Cell cannot be trained with, and why."""

from typing import Any

import mindspore as ms
import torch

from shardwise.config.schema import Config
from shardwise.errors import ConfigError, ShardwiseError
from shardwise.platforms.mindspore.mirror import BF16_REFUSAL

NO_GRAPH_MODE = "a compiled graph runs without the Python hooks that gather weights and reduce gradients"


def require_pynative(error: type[ShardwiseError]) -> None:
    if ms.get_context("mode") != ms.PYNATIVE_MODE:
        raise error(f"graph mode is not supported, because {NO_GRAPH_MODE}; use PyNative mode")


def require_supported(model: Any, config: Config, device: torch.device) -> None:
    require_pynative(ConfigError)
    if (target := ms.get_context("device_target")) != "CPU":
        raise ConfigError(
            f"MindSpore's device is {target}, but shards reach it through host memory, and that has only been run on "
            'CPUs; call mindspore.set_device("CPU")'
        )
    if device.type != "cpu":
        raise ConfigError('a Cell trains on CPU ranks; call shardwise.init_distributed("gloo") before initialize')
    refusals = {
        f"bf16: {BF16_REFUSAL}": config.bf16.enabled,
        f"data_types.buffer_dtype: {BF16_REFUSAL}": config.data_types.buffer_dtype == "bfloat16",
        "torch_autocast acts on torch's operations only; use fp16": config.torch_autocast.enabled,
        f"compile: {NO_GRAPH_MODE}": config.compile.options is not None,
        "shardwise.cpu_fp32_matmul acts on torch's operations only": config.shardwise.cpu_fp32_matmul is True,
        "shardwise.recompute_activations is for torch models; call recompute() on the Cell's blocks": (
            config.shardwise.recompute_activations
        ),
    }
    if reasons := [reason for reason, applies in refusals.items() if applies]:
        raise ConfigError(f"this config cannot train a Cell. {'. '.join(reasons)}")
    for name, cell in model.cells_and_names():
        where = name or type(cell).__name__
        if isinstance(cell, ms.nn.Optimizer):
            raise ConfigError(f"{where} is an optimizer; pass the network itself, not a Cell that trains it")
        members = [member for holder in (cell, *type(cell).__mro__) for member in vars(holder).values()]
        if isinstance(cell, ms.nn.GraphCell) or any(map(_is_compiled, members)):
            raise ConfigError(f"{where} is compiled, as by mindspore.jit, and {NO_GRAPH_MODE}")


def _is_compiled(member: object) -> bool:
    return callable(member) and not isinstance(member, ms.nn.Cell) and hasattr(member, "__jit_graph_name__")

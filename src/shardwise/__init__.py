"""Mixed-precision, sharded PyTorch training from a DeepSpeed config."""

import importlib
from typing import TYPE_CHECKING, Any

from shardwise.errors import (
    CheckpointError,
    ConfigError,
    NonFiniteGradientsError,
    OffloadError,
    RankLostError,
    RankMismatchError,
    ShardwiseError,
    UsageError,
)

if TYPE_CHECKING:
    from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy

    from shardwise import checkpointing, optim, zero
    from shardwise.composable.api import clip_grad_norm_, fully_shard, register_fsdp_forward_method
    from shardwise.composable.checkpoints import load_checkpoint, save_checkpoint, wait_for_checkpoint
    from shardwise.distributed.startup import init_distributed
    from shardwise.engine.engine import Engine
    from shardwise.engine.initialize import initialize
    from shardwise.integrations.alias import as_deepspeed
    from shardwise.launch.arguments import add_config_arguments
    from shardwise.optim.fp16 import FP16Optimizer
    from shardwise.parallel.attention import sequence_parallel
    from shardwise.parallel.cross_entropy import tiled_cross_entropy
    from shardwise.parallel.pipeline.layers import LayerSpec, TiedLayerSpec
    from shardwise.parallel.pipeline.module import PipelineModule
    from shardwise.parallel.tiles import tiled
    from shardwise.state.access import (
        safe_get_full_fp32_param,
        safe_get_full_grad,
        safe_get_full_optimizer_state,
        safe_set_full_fp32_param,
        safe_set_full_grad,
        safe_set_full_optimizer_state,
    )
    from shardwise.state.dicts import full_state_dict, load_full_state_dict

__all__ = [
    "CPUOffloadPolicy",
    "CheckpointError",
    "ConfigError",
    "Engine",
    "FP16Optimizer",
    "FSDPModule",
    "LayerSpec",
    "MixedPrecisionPolicy",
    "NonFiniteGradientsError",
    "OffloadError",
    "OffloadPolicy",
    "PipelineModule",
    "RankLostError",
    "RankMismatchError",
    "ShardwiseError",
    "TiedLayerSpec",
    "UsageError",
    "add_config_arguments",
    "as_deepspeed",
    "checkpointing",
    "clip_grad_norm_",
    "full_state_dict",
    "fully_shard",
    "init_distributed",
    "initialize",
    "load_checkpoint",
    "load_full_state_dict",
    "optim",
    "register_fsdp_forward_method",
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_get_full_optimizer_state",
    "safe_set_full_fp32_param",
    "safe_set_full_grad",
    "safe_set_full_optimizer_state",
    "save_checkpoint",
    "sequence_parallel",
    "tiled",
    "tiled_cross_entropy",
    "wait_for_checkpoint",
    "zero",
]

# Imported on first use, so that the command line answers without loading torch.
_HOMES = {
    "Engine": "engine.engine",
    "FP16Optimizer": "optim.fp16",
    **dict.fromkeys(["full_state_dict", "load_full_state_dict"], "state.dicts"),
    **dict.fromkeys(["CPUOffloadPolicy", "MixedPrecisionPolicy", "clip_grad_norm_", "fully_shard"], "composable.api"),
    **dict.fromkeys(["FSDPModule", "OffloadPolicy", "register_fsdp_forward_method"], "composable.api"),
    **dict.fromkeys(["load_checkpoint", "save_checkpoint", "wait_for_checkpoint"], "composable.checkpoints"),
    "PipelineModule": "parallel.pipeline.module",
    **dict.fromkeys(["LayerSpec", "TiedLayerSpec"], "parallel.pipeline.layers"),
    "add_config_arguments": "launch.arguments",
    "as_deepspeed": "integrations.alias",
    "init_distributed": "distributed.startup",
    "initialize": "engine.initialize",
    "sequence_parallel": "parallel.attention",
    "tiled": "parallel.tiles",
    "tiled_cross_entropy": "parallel.cross_entropy",
    **{name: "state.access" for name in __all__ if name.startswith("safe_")},
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("checkpointing", "optim", "zero"):
            return importlib.import_module(f"shardwise.{name}")
        if name in _HOMES:
            return getattr(importlib.import_module(f"shardwise.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'shardwise' has no attribute {name!r}")

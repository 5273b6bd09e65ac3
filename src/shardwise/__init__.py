"""Mixed-precision, sharded PyTorch training from a DeepSpeed config."""

import importlib
from typing import TYPE_CHECKING, Any

from shardwise.errors import (
    ConfigError,
    NonFiniteGradientsError,
    RankLostError,
    RankMismatchError,
    ShardwiseError,
    UsageError,
)

if TYPE_CHECKING:
    from shardwise import zero
    from shardwise.comm.startup import init_distributed
    from shardwise.engine.engine import Engine
    from shardwise.engine.initialize import initialize
    from shardwise.state.access import (
        safe_get_full_fp32_param,
        safe_get_full_grad,
        safe_get_full_optimizer_state,
        safe_set_full_fp32_param,
        safe_set_full_grad,
        safe_set_full_optimizer_state,
    )
    from shardwise.state.dicts import full_state_dict

__all__ = [
    "ConfigError",
    "Engine",
    "NonFiniteGradientsError",
    "RankLostError",
    "RankMismatchError",
    "ShardwiseError",
    "UsageError",
    "full_state_dict",
    "init_distributed",
    "initialize",
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_get_full_optimizer_state",
    "safe_set_full_fp32_param",
    "safe_set_full_grad",
    "safe_set_full_optimizer_state",
    "zero",
]

# Imported on first use, so that the command line answers without loading torch.
_HOMES = {
    "Engine": "engine.engine",
    "full_state_dict": "state.dicts",
    "init_distributed": "comm.startup",
    "initialize": "engine.initialize",
    **{name: "state.access" for name in __all__ if name.startswith("safe_")},
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "zero":
            return importlib.import_module("shardwise.zero")
        if name in _HOMES:
            return getattr(importlib.import_module(f"shardwise.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'shardwise' has no attribute {name!r}")

"""The names of `deepspeed.zero`."""

from shardwise.construction.init import Init
from shardwise.state.gathered import GatheredParameters

__all__ = ["GatheredParameters", "Init"]

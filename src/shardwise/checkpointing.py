"""The names of `deepspeed.checkpointing`, which is about activations, not about saving."""

from shardwise.engine.activations import checkpoint, configure, is_configured, reset

__all__ = ["checkpoint", "configure", "is_configured", "reset"]

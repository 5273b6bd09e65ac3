"""Which platform a model belongs to."""

import sys
from typing import Any

from torch import nn

from shardwise.errors import UsageError
from shardwise.platforms.pytorch.platform import TorchPlatform


def platform_for(model: object) -> TorchPlatform | None:
    """Making one does not change how the model behaves."""
    if isinstance(model, nn.Module):
        return TorchPlatform(model)
    # Whoever has a Cell has imported MindSpore. Nobody else should wait for that.
    if (mindspore := sys.modules.get("mindspore")) and isinstance(model, mindspore.nn.Cell):
        from shardwise.platforms.mindspore.platform import CellPlatform

        return CellPlatform(model)
    return None


def as_module(model: Any) -> nn.Module:
    if (platform := platform_for(model)) is None:
        raise UsageError(f"expected a torch.nn.Module or a MindSpore Cell, not {type(model).__name__}")
    return platform.module

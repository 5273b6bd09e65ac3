"""Make `import deepspeed` give Shardwise. Nothing is imported until it is asked for, not even torch."""

import os
import sys
from pathlib import Path

from shardwise.errors import UsageError
from shardwise.integrations.alias.adjustments import ADJUSTMENTS
from shardwise.integrations.alias.finder import AliasFinder

# Each of these settles whether there is a DeepSpeed, and which, while it is imported.
_DECIDE_ON_IMPORT = (
    "deepspeed",
    "transformers.integrations.deepspeed",
    "lightning.fabric.strategies.deepspeed",
    "lightning_fabric.strategies.deepspeed",
    "mmengine._strategy.deepspeed",
    "accelerate",
)


def as_deepspeed() -> None:
    """From now on `deepspeed` means Shardwise, in this process and in those that it starts."""
    if any(isinstance(finder, AliasFinder) for finder in sys.meta_path):
        return
    for name in filter(sys.modules.get, _DECIDE_ON_IMPORT):
        raise UsageError(
            f"as_deepspeed() comes too late: {name.partition('.')[0]} has been imported already. "
            "Call it above the script's other imports, or start the script with `shardwise run --as-deepspeed`"
        )
    sys.meta_path.insert(0, AliasFinder(ADJUSTMENTS))
    for name, adjust in ADJUSTMENTS.items():
        if module := sys.modules.get(name):
            adjust(module)
    alias_in_child_processes()


def alias_in_child_processes() -> None:
    """Ranks and spawned data loader workers are new interpreters, which import the script's modules again."""
    folder = str(Path(__file__).parent / "startup")
    others = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path not in ("", folder)]
    os.environ["PYTHONPATH"] = os.pathsep.join([folder, *others])

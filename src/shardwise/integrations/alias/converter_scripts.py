"""The `zero_to_fp32.py` and `zero_to_torch.py` that pipelines expect to find in a checkpoint's folder."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

# Checkpoints keep this text, so later releases must keep what it imports.
_SCRIPT = '''#!/usr/bin/env python
"""Turn this checkpoint into plain weights: python {name} . OUTPUT_DIR. It needs Shardwise."""

from shardwise.integrations.alias.zero_to_fp32 import (
    convert_zero_checkpoint_to_fp32_state_dict,
    convert_zero_checkpoint_to_state_dict,
    get_fp32_state_dict_from_zero_checkpoint,
    load_state_dict_from_zero_checkpoint,
    main,
)

if __name__ == "__main__":
    main()
'''


def leaving_converters(save_checkpoint: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(save_checkpoint)
    def save(engine: Any, save_dir: Any, *args: Any, **kwargs: Any) -> bool:
        saved = save_checkpoint(engine, save_dir, *args, **kwargs)
        if not (engine.local_rank if engine._settings.checkpoint.use_node_local_storage else engine.global_rank):
            _write_scripts(Path(save_dir))
        # As after the save itself, any rank may now copy or delete the folder.
        engine._sharded.barrier("the end of save_checkpoint")
        return saved

    return save


def _write_scripts(root: Path) -> None:
    from shardwise.checkpoint.folder import make_folder, replacing

    try:
        make_folder(root)  # a background save may not have begun
        for name in ("zero_to_fp32.py", "zero_to_torch.py"):
            text = _SCRIPT.format(name=name).encode()
            if not (root / name).is_file() or (root / name).read_bytes() != text:
                with replacing(root / name) as scratch:
                    scratch.write_bytes(text)
                    scratch.chmod(scratch.stat().st_mode | 0o100)
    except OSError as error:  # the checkpoint itself is whole, and the other ranks have no error
        logger.warning("%s has no zero_to_fp32.py (%s); use `shardwise export`", root, error)

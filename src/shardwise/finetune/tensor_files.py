"""Write safetensors files as transformers reads them, from tensors that are made one at a time."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file

from shardwise.engine.engine import Engine

_BYTES_IN_FILE = 2 * 2**30

Parts = Mapping[str, tuple[torch.Tensor, Callable[[], torch.Tensor]]]
"""For each name, a meta tensor of the shape and dtype to save, and what all ranks call to get its values."""


def write_tensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, {"format": "pt"})
    path.chmod(mode)  # safetensors makes it private, whatever the umask
    with path.open("rb") as written:
        os.fsync(written.fileno())


def write_in_parts(engine: Engine, parts: Parts, folder: Path) -> None:
    """Rank 0 holds one file at a time, which at stage 3 is no larger than its share."""
    outlines = {name: outline for name, (outline, _) in parts.items()}
    is_sharded = engine.zero_optimization_stage() == 3 and engine.world_size > 1
    share = sum(outline.nbytes for outline in outlines.values()) // engine.world_size if is_sharded else _BYTES_IN_FILE
    split = split_torch_state_dict_into_shards(outlines, max_shard_size=min(share, _BYTES_IN_FILE))
    for file, names in split.filename_to_tensors.items():
        made = ((name, parts[name][1]()) for name in names)
        kept = {name: t.to("cpu", outlines[name].dtype).contiguous() for name, t in made if engine.global_rank == 0}
        if kept:
            write_tensors(kept, folder / file)
    if split.is_sharded and engine.global_rank == 0:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

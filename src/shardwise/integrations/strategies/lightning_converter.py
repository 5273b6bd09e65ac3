"""Lightning's `convert_zero_checkpoint_to_fp32_state_dict` in an aliased job. Its own opens DeepSpeed's files."""

import os
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint.export import write_state_dict
from shardwise.checkpoint.finding import open_checkpoint, open_folder
from shardwise.integrations.alias.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from shardwise.integrations.strategies import saving
from shardwise.torch_internals import tree_map_only


def replace_converter(module: Any) -> None:
    module.convert_zero_checkpoint_to_fp32_state_dict = convert_zero_checkpoint_to_fp32_state_dict


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: str | os.PathLike[str],
    output_file: str | os.PathLike[str],
    tag: str | None = None,
    *,
    weights_only: bool = True,
) -> dict[str, Any]:
    """Write one file that `load_from_checkpoint` reads, and return its content.

    Args:
        checkpoint_dir: The folder that Lightning saved to.
        output_file: The file to write.
        tag: The default is the one that `latest` names.
        weights_only: If False, unpickle objects in Lightning's state, which can run any code in the checkpoint.
    """
    folder = open_checkpoint(checkpoint_dir, tag).path.parent
    with saving.opting_in_by("weights_only=False"):
        state = dict(open_folder(folder, allow_pickle=not weights_only).record("client_state", 0) or {})
    weights = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
    # What a hook put in the place of the weights, such as their averages.
    replaced = tree_map_only(torch.Tensor, _widened, dict(state.get(saving.WEIGHTS) or {}))
    state[saving.WEIGHTS] = {name.removeprefix("_forward_module."): value for name, value in weights.items()} | replaced
    write_state_dict(state, Path(output_file))
    return state


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor

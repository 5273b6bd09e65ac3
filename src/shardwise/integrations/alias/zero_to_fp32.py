"""DeepSpeed's helpers for weights on their way to and from files."""

import os
from typing import Any

import torch
from torch import nn

from shardwise.checkpoint.finding import open_checkpoint
from shardwise.torch_internals import tree_map_only


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """A parameter views a flat buffer, all of which `torch.save` would write."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(device, copy=True), item)


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: str | os.PathLike[str], tag: str | None = None, exclude_frozen_parameters: bool = False
) -> dict[str, torch.Tensor]:
    checkpoint = open_checkpoint(checkpoint_dir, tag)
    for path in () if checkpoint.checks_pieces else checkpoint.files():
        checkpoint.check_file(path)
    state = {}
    for name, stored in checkpoint.weights.items():
        if not (exclude_frozen_parameters and checkpoint.kinds[name] == "frozen"):
            stored.check()
            state[name] = stored.read().float() if stored.dtype.is_floating_point else stored.read()
    return state | {name: state[target] for name, target in checkpoint.ties.items() if target in state}


def load_state_dict_from_zero_checkpoint(
    model: nn.Module, checkpoint_dir: str | os.PathLike[str], tag: str | None = None
) -> nn.Module:
    model.cpu().load_state_dict(get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag), strict=False)
    return model

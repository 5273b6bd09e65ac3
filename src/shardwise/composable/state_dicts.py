"""`state_dict` and `load_state_dict` hold whole tensors. Other tools would take one rank's shards for the model."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shardwise.composable.runtime import TwinParameter
from shardwise.platforms.pytorch.parameter import link_of


def use_whole_tensors(module: nn.Module) -> None:
    module.register_state_dict_post_hook(_join)
    module.register_load_state_dict_pre_hook(_cut)


def _shards(module: nn.Module, prefix: str) -> Iterator[tuple[str, TwinParameter]]:
    for name, tensor in module.named_parameters(remove_duplicate=False):
        if isinstance(link := link_of(tensor), TwinParameter) and tensor is link.shard:
            yield prefix + name, link


def _join(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: object) -> None:
    for key, link in _shards(module, prefix):
        value = state.get(key)
        # With keep_vars the caller wants the parameter itself. An inner module may have joined it already.
        if type(value) is torch.Tensor and (value.data_ptr(), value.shape) == (link.shard.data_ptr(), link.shard.shape):
            slot = link.owner.slots[link]
            if slot.buffer.placement.state_shards > 1:
                link.owner.barrier(f"state_dict({link.name})")
                link.reclaim()
                state[key] = link.owner.full_master(slot).cpu()


def _cut(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for key, link in _shards(module, prefix):
        if key in state and state[key].shape == link.shape:
            state[key] = link.owner.slots[link].part_of(state[key]).view(link.shard.shape)

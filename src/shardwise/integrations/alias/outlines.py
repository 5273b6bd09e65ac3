"""State dicts with shapes but no values, for library code that counts on DeepSpeed's being empty at stage 3.

Ours fetch every weight. Where only the names are wanted, that would put the whole model on each rank, and on one rank
alone it would wait for the others in vain.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwise.sharding.tensors.parameters import ReshardedParameter
from shardwise.torch_internals import SAVE_TO_STATE_DICT, buffers_of, parameters_of


@contextlib.contextmanager
def outlines_only() -> Iterator[None]:
    """Sharded parameters appear as meta tensors, so code that does need their values raises."""
    plain = getattr(nn.Module, SAVE_TO_STATE_DICT)

    def save_outlines(module: nn.Module, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        plain(module, state, prefix, True)
        for name, tensor in () if keep_vars else (*parameters_of(module).items(), *buffers_of(module).items()):
            if isinstance(tensor, ReshardedParameter):
                state[prefix + name] = torch.empty_like(tensor, device="meta")
            elif tensor is not None and prefix + name in state:
                state[prefix + name] = tensor.detach()

    setattr(nn.Module, SAVE_TO_STATE_DICT, save_outlines)
    try:
        yield
    finally:
        setattr(nn.Module, SAVE_TO_STATE_DICT, plain)


def saving_what_is_given(save_pretrained: Callable[..., Any]) -> Callable[..., Any]:
    """The usual call passes the gathered `state_dict`, which is None on all ranks but the first."""

    @functools.wraps(save_pretrained)
    def save(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if "state_dict" not in kwargs or not any(
            isinstance(tensor, ReshardedParameter) for tensor in model.parameters()
        ):
            return save_pretrained(model, *args, **kwargs)
        if kwargs["state_dict"] is None and dist.get_rank() == 0:
            return save_pretrained(model, *args, **kwargs)
        if kwargs["state_dict"] is None and len(args) < 2:
            kwargs["is_main_process"] = False
        with outlines_only():
            return save_pretrained(model, *args, **kwargs)

    return save

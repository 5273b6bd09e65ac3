"""What `deepspeed.comm` has beyond torch.distributed, or with other names for the arguments."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist


def get_world_group() -> dist.ProcessGroup | None:
    return dist.group.WORLD


def _also_taking(collective: Callable[..., Any], **torch_names: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return collective(*args, **{torch_names.get(name, name): value for name, value in kwargs.items()})

    return call


all_gather_into_tensor = _also_taking(dist.all_gather_into_tensor, tensor="input_tensor")
all_to_all_single = _also_taking(dist.all_to_all_single, tensor="input")
reduce_scatter_tensor = _also_taking(dist.reduce_scatter_tensor, output_tensor="output", tensor="input")

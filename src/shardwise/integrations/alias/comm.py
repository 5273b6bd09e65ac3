"""What `deepspeed.comm` has beyond torch.distributed."""

import torch.distributed as dist


def get_world_group() -> dist.ProcessGroup | None:
    return dist.group.WORLD

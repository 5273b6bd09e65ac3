"""Models, configs and measurements for tests of offload."""

import re
from pathlib import Path

import torch
from torch import nn, optim

from shardwise.offload import disk
from shardwise.sharding.tensors.sharded import ShardedTensor


def wide():
    """Large enough that most of its state fills pages, since smaller tensors stay in memory."""
    return nn.Sequential(nn.Linear(5, 75), nn.Tanh(), nn.Linear(75, 75), nn.Tanh(), nn.Linear(75, 75), nn.Linear(75, 1))


def offloaded(device, folder, **options):
    block = {"device": device, "nvme_path": str(folder), "buffer_size": 1500, **options}
    return {"offload_optimizer": block, "offload_param": {key: value for key, value in block.items() if key != "ratio"}}


def stored(tensor):
    """What this rank keeps of optimizer state."""
    return tensor.shard.local if isinstance(tensor, ShardedTensor) else tensor


def on_disk(engine):
    """The shares, by elements, of masters and of optimizer state."""
    masters = [buffer.weights.master for buffer in engine._sharded.buffers]
    state = [
        stored(value) for state in engine.optimizer.state.values() for value in state.values() if torch.is_tensor(value)
    ]
    return [
        sum(t.numel() for t in part if disk.is_on_disk(t)) / sum(t.numel() for t in part) for part in (masters, state)
    ]


def rmsprop(parameters):
    return optim.RMSprop(parameters, lr=1e-3, eps=1e-3, momentum=0.5)


def resident_offloaded_bytes():
    mappings = re.split(r"\n(?=[0-9a-f]+-[0-9a-f]+ )", Path("/proc/self/smaps").read_text())
    ours = [mapping for mapping in mappings if "offloaded/#" in mapping.partition("\n")[0]]
    return 1024 * sum(int(re.search(r"Rss: +(\d+)", mapping)[1]) for mapping in ours)

"""MMEngine's FlexibleRunner in fp16 at ZeRO stage 3: shardwise run --nproc 2 examples/mmengine_train.py"""

import torch
from mmengine.model import BaseModel
from mmengine.runner._flexible_runner import FlexibleRunner
from torch import nn

import shardwise.integrations.mmengine  # noqa: F401  (it registers the two types below)


class Circle(BaseModel):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 2))

    def forward(self, points, labels, mode):
        return {"loss": nn.functional.cross_entropy(self.net(points).float(), labels)}


torch.manual_seed(0)
points = torch.randn(2048, 2)
data = torch.utils.data.TensorDataset(points, (points.norm(dim=1) > 1).long())  # is it outside the unit circle?

FlexibleRunner(
    model=Circle(),
    work_dir="circle",
    strategy={
        "type": "ShardwiseStrategy",
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
        "fp16": {"enabled": True, "initial_scale_power": 12},
        "inputs_to_half": [0],
    },
    optim_wrapper={"type": "ShardwiseOptimWrapper", "optimizer": {"type": "AdamW", "lr": 2e-2}},
    param_scheduler={"type": "CosineAnnealingLR"},
    train_dataloader={
        "dataset": data,
        "batch_size": 64,
        "sampler": {"type": "DefaultSampler"},
        "collate_fn": {"type": "default_collate"},
    },
    train_cfg={"by_epoch": True, "max_epochs": 3},
    randomness={"seed": 0},
    resume=True,  # from the last checkpoint in `work_dir`, if there is one
).train()

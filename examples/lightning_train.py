"""Lightning's Trainer in bf16 at ZeRO stage 3: shardwise run --nproc 2 examples/lightning_train.py"""

import os

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shardwise.integrations.lightning import ShardwiseStrategy


class Circle(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 2))

    def training_step(self, batch):
        points, labels = batch
        return nn.functional.cross_entropy(self.net(points).float(), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2e-2)


lightning.seed_everything(0)
points = torch.randn(2048, 2)
data = TensorDataset(points, (points.norm(dim=1) > 1).long())  # is it outside the unit circle?

trainer = lightning.Trainer(
    strategy=ShardwiseStrategy({"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}),
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    precision="bf16-true",
    max_epochs=3,
)
trainer.fit(Circle(), DataLoader(data, batch_size=64))
trainer.save_checkpoint("circle.ckpt", weights_only=True)  # one file, for Circle.load_from_checkpoint

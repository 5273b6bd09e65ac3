"""Fit a small network in fp16 at ZeRO stage 3: shardwise run --nproc 2 examples/train.py"""

import torch
from torch import nn

import shardwise

config = {  # or the path of a ds_config.json
    "train_micro_batch_size_per_gpu": 64,
    "optimizer": {"type": "AdamW", "params": {"lr": 2e-2}},
    "fp16": {"enabled": True, "auto_cast": True, "initial_scale_power": 12},
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}
torch.manual_seed(0)
points = torch.randn(2048, 2)
data = torch.utils.data.TensorDataset(points, (points.norm(dim=1) > 1).long())  # is it outside the unit circle?
model = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 2))

engine, optimizer, loader, _ = shardwise.initialize(model=model, training_data=data, config=config)
for epoch in range(3):
    for inputs, labels in loader:
        loss = nn.functional.cross_entropy(engine(inputs.to(engine.device)).float(), labels.to(engine.device))
        engine.backward(loss)
        engine.step()
    if engine.global_rank == 0:
        print(f"epoch {epoch}: loss {loss.item():.3f}, loss scale {optimizer.cur_scale:g}")

weights = shardwise.full_state_dict(model, rank0_only=True)  # every rank calls it
if engine.global_rank == 0:
    torch.save(weights, "circle.pt")

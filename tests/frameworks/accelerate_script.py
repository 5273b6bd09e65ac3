"""An Accelerate script that is configured by its launcher. It checks itself against plain PyTorch."""

import os

import torch
from accelerate import Accelerator
from regression import assert_same
from torch.utils.data import DataLoader
from twin import Mlp, seeded, sgd

import shardwise

points = torch.randn(24, 5, generator=torch.Generator().manual_seed(1))
accelerator = Accelerator()
model, plain = seeded(Mlp), seeded(Mlp)
model, optimizer, loader = accelerator.prepare(model, sgd(model.parameters()), DataLoader(points, 2))
assert isinstance(model, shardwise.Engine) and model.zero_optimization_stage() == 3
for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward((model(batch) - 1).square().mean())
        optimizer.step()
        optimizer.zero_grad()

optimizer = sgd(plain.parameters())
for batch in points.split(8):
    (plain(batch) - 1).square().mean().backward()
    assert torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5) > 0.5
    optimizer.step()
    optimizer.zero_grad()
assert_same(shardwise.full_state_dict(model.module), plain.state_dict())
os.write(1, b"all checks passed\n")

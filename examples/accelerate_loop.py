"""Accelerate, with SGD offloaded at stage 2: shardwise run --nproc 2 --as-deepspeed examples/accelerate_loop.py"""

import torch
from accelerate import Accelerator, DeepSpeedPlugin
from torch import nn

plugin = DeepSpeedPlugin(zero_stage=2, offload_optimizer_device="cpu", gradient_accumulation_steps=2)
accelerator = Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=2)
torch.manual_seed(0)
points = torch.randn(2048, 2)
data = torch.utils.data.TensorDataset(points, (points.norm(dim=1) > 1).long())  # is it outside the unit circle?
model = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(data, batch_size=32))
for epoch in range(4):
    for inputs, labels in loader:
        with accelerator.accumulate(model):
            loss = nn.functional.cross_entropy(model(inputs), labels)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.print(f"epoch {epoch}: loss {loss.item():.3f}")
accelerator.save_model(model, "circle")

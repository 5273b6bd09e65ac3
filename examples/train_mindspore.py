"""Fit a MindSpore Cell in fp16 at ZeRO stage 3: shardwise run --nproc 2 examples/train_mindspore.py"""

import mindspore as ms
import numpy as np
from mindspore import nn, ops

import shardwise

config = {  # or the path of a ds_config.json
    "train_micro_batch_size_per_gpu": 64,
    "optimizer": {"type": "AdamW", "params": {"lr": 2e-2}},
    "fp16": {"enabled": True, "auto_cast": True, "initial_scale_power": 12},
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}
ms.set_seed(0)
points = np.random.default_rng(0).normal(size=(2048, 2)).astype(np.float32)
data = [(point, np.int32(np.linalg.norm(point) > 1)) for point in points]  # is it outside the unit circle?
model = nn.SequentialCell(nn.Dense(2, 64), nn.GELU(), nn.Dense(64, 64), nn.GELU(), nn.Dense(64, 2))

engine, optimizer, loader, _ = shardwise.initialize(model=model, training_data=data, config=config)
engine.train()


def loss_of(inputs, labels):
    return ops.cross_entropy(engine(inputs).float(), labels)


for epoch in range(3):
    for inputs, labels in loader:
        loss = engine.forward_backward(loss_of, inputs, labels)
        engine.step()
    if engine.global_rank == 0:
        print(f"epoch {epoch}: loss {loss.item():.3f}, loss scale {optimizer.cur_scale:g}")

weights = shardwise.full_state_dict(model, rank0_only=True)  # every rank calls it
if engine.global_rank == 0:
    ms.save_checkpoint([{"name": name, "data": ms.Tensor(w.numpy())} for name, w in weights.items()], "circle.ckpt")

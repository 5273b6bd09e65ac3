"""A job that resumes from its last checkpoint: restart_job.py FOLDER STEPS. The other scripts here kill it."""

import hashlib
import os
import sys
import time
from pathlib import Path

import torch
from torch import nn

import shardwise

folder, steps = Path(sys.argv[1]), int(sys.argv[2])
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 65), nn.Dropout(0.1), nn.Tanh(), nn.Linear(65, 32))
config = {
    "train_batch_size": 4,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 1000}},
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    "shardwise": {"fused_step": False, "keep_last_checkpoints": 2, "timeout_seconds": 60},
}
engine = shardwise.initialize(model=model, config=config)[0]
torch.manual_seed(engine.global_rank)
engine.load_checkpoint(folder)
os.write(1, f"rank {engine.global_rank} of {engine.world_size} resumes at step {engine.global_steps}\n".encode())
while engine.global_steps < steps:
    batch = torch.randn(engine.train_micro_batch_size_per_gpu(), 32)
    engine.backward((engine(batch) - batch).square().mean())
    engine.step()
    engine.save_checkpoint(folder)
    time.sleep(0.01)  # so that a fast machine does not finish before it has been killed

tensors = list(shardwise.full_state_dict(model).values())
for parameter in model.parameters():
    tensors += [shardwise.safe_get_full_optimizer_state(parameter, key) for key in ("exp_avg", "exp_avg_sq")]
content = b"".join(tensor.numpy().tobytes() for tensor in [*tensors, torch.get_rng_state()])
os.write(1, f"rank {engine.global_rank} ends with {hashlib.sha256(content).hexdigest()}\n".encode())

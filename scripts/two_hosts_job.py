"""The job that two_hosts.sh runs: hybrid sharding beside one plain process."""

import copy
import sys

import torch
from torch import nn

import shardwise

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(9, 33), nn.Tanh(), nn.Linear(33, 33), nn.Tanh(), nn.Linear(33, 1))
plain = copy.deepcopy(model)
plain_optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
config = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 0,
    "optimizer": {"type": "SGD", "params": {"lr": 0.1}},
    "zero_optimization": {"stage": 3, "mics_shard_size": 2, "stage3_param_persistence_threshold": 0},
    "shardwise": {"timeout_seconds": 10},
}
engine = shardwise.initialize(model=model, config=config)[0]
for step in range(int(sys.argv[1])):
    batch = torch.randn(engine.world_size, 2, 9)
    engine.backward(engine(batch[engine.global_rank]).square().mean())
    engine.step()
    plain(batch).square().mean().backward()
    plain_optimizer.step()
    plain_optimizer.zero_grad()
    if step == 1:
        print("training", flush=True)
state = shardwise.full_state_dict(model)
difference = max((state[name] - value).abs().max().item() for name, value in plain.state_dict().items())
if engine.global_rank == 0:
    print(f"weights differ from one plain process's by at most {difference:.1e}")
sys.exit(difference > 1e-5)

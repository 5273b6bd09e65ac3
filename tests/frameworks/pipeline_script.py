"""A DeepSpeed pipeline with tied weights, clipping and recomputation. It saves what it saw under the name given."""

import sys

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipeDataParallelTopology
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 20), nn.GELU(), nn.Linear(20, 8))

    def forward(self, x):
        return x + self.mlp(x)


def loss_fn(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


deepspeed.init_distributed("gloo")
layers = [
    TiedLayerSpec("words", nn.Embedding, 23, 8),
    *(LayerSpec(Block) for _ in range(4)),
    torch.tanh,
    TiedLayerSpec("words", nn.Embedding, 23, 8, forward_fn=lambda embedding, x: x @ embedding.weight.T),
]
topology = PipeDataParallelTopology(num_pp=2, num_dp=dist.get_world_size() // 2)
seeding = {"seed_layers": True, "seed_fn": torch.manual_seed}  # DeepSpeed's own fails on the integers of its cuts
model = PipelineModule(layers, topology=topology, loss_fn=loss_fn, **seeding, partition_method="type:block")
config = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 3,
    "gradient_clipping": 0.5,
    "zero_optimization": {"stage": 1},
    "zero_allow_untested_optimizer": True,
    "pipeline": {"activation_checkpoint_interval": 2, "use_reentrant": False},
}
optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
generator = torch.Generator().manual_seed(engine.grid.get_data_parallel_rank())
batches = deepspeed.utils.RepeatingLoader([tuple(torch.randint(23, (2, 2, 5), generator=generator)) for _ in range(4)])
losses, norms = [], []
for _ in range(4):
    losses.append(float(engine.train_batch(batches)))
    norms.append(float(engine.get_global_grad_norm()))
losses.append(float(engine.eval_batch(batches)))
facts = [engine.stage_id, engine.is_first_stage(), engine.is_last_stage(), engine.train_batch_size(), *model.parts]
weights = {name: tensor.detach().clone() for name, tensor in model.named_parameters()}
seen = {"losses": losses, "norms": norms, "facts": list(map(int, facts)), "weights": weights}
torch.save(seen, f"{sys.argv[1]}{dist.get_rank()}.pt")

"""Train a small language model in two stages: shardwise run --nproc 2 examples/pipeline_parallel.py"""

import torch
from torch import nn

import shardwise
from shardwise import LayerSpec, PipelineModule, TiedLayerSpec

WORDS, WIDTH = 50, 32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128), nn.GELU(), nn.Linear(128, WIDTH))

    def forward(self, x):
        return x + self.mlp(x)


def to_logits(embedding, x):
    return x @ embedding.weight.T / WIDTH**0.5


def loss_fn(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


layers = [
    TiedLayerSpec("embedding", nn.Embedding, WORDS, WIDTH),
    *(LayerSpec(Block) for _ in range(4)),
    TiedLayerSpec("embedding", nn.Embedding, WORDS, WIDTH, forward_fn=to_logits),
]
config = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 4,  # the micro-batches that flow through the stages for one update
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-2}},
    "zero_optimization": {"stage": 2},  # with 4 ranks, each stage is sharded over two
}
rows = [(torch.arange(17) + start) % WORDS for start in range(WORDS)]  # each token is the last one plus one
pairs = [(row[:-1], row[1:]) for row in rows]

model = PipelineModule(layers, num_stages=2, loss_fn=loss_fn, seed_layers=True)
engine, *_ = shardwise.initialize(model=model, training_data=pairs, config=config)
for _ in range(20):
    loss = engine.train_batch()
    if engine.global_rank == 0:
        print(f"step {engine.global_steps}: loss {loss.item():.3f}")

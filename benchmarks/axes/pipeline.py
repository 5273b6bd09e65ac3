"""Two pipeline stages of a 51M-parameter transformer, on CPUs.

torchrun --nproc-per-node 2 benchmarks/axes/pipeline.py --engine shardwise
"""

import argparse
import importlib
import json
import os
import resource
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn

WARM_UP_STEPS = 2


class Embedding(nn.Embedding):
    def reset_parameters(self):
        nn.init.normal_(self.weight, std=0.02)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, 8, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def to_logits(embedding, x):
    return nn.functional.linear(x, embedding.weight)


def loss_fn(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["shardwise", "deepspeed"], required=True)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--micro-batches", type=int, default=4)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--tiny", action="store_true", help="a smoke run")
    options = parser.parse_args()
    words, width, depth = (64, 32, 2) if options.tiny else (13_000, 512, 14)

    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    library = importlib.import_module(options.engine)
    pipe = importlib.import_module("deepspeed.pipe") if options.engine == "deepspeed" else library
    library.init_distributed("gloo")
    layers = [
        pipe.TiedLayerSpec("embedding", Embedding, words, width),
        *(pipe.LayerSpec(Block, width) for _ in range(depth)),
        pipe.LayerSpec(nn.LayerNorm, width),
        pipe.TiedLayerSpec("embedding", Embedding, words, width, forward_fn=to_logits),
    ]
    # Both engines get the same cut and first values. Neither is made to seed its forwards.
    seeding = {"seed_layers": True, "seed_fn": torch.manual_seed}
    model = pipe.PipelineModule(layers, num_stages=2, loss_fn=loss_fn, **seeding, partition_method="uniform")
    model.seed_layers = False
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": options.micro_batches,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": 1},  # DeepSpeed's stage 0 clips a pipeline wrongly
    }
    engine = library.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters(), 1e-4), config=config)[0]

    generator, seconds = torch.Generator().manual_seed(0), []
    for _ in range(WARM_UP_STEPS + options.steps):
        rows = torch.randint(words, (options.micro_batches, 1, options.length + 1), generator=generator)
        batches = iter([(row[:, :-1].contiguous(), row[:, 1:].contiguous()) for row in rows])
        dist.barrier()
        start = time.perf_counter()
        loss = engine.train_batch(batches)
        dist.barrier()
        seconds.append(time.perf_counter() - start)
    peak = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        median = statistics.median(seconds[WARM_UP_STEPS:])
        print(json.dumps({"step_seconds": median, "peak_mib": float(peak), "loss": float(loss)}), flush=True)


if __name__ == "__main__":
    main()

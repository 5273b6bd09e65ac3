"""The model and data of the checkpoint tests, and of the checkpoints in tests/data. Changing them breaks those."""

import argparse
import collections
import math
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import shardwise

GLOBAL_BATCH = 6


class Tied(nn.Module):
    """Has a tie, a frozen layer, a buffer, a parameter of one element, and sizes that no rank count divides."""

    def __init__(self, width=7):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor([0.9]))
        self.embed = nn.Embedding(11, width)
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.hidden = nn.Linear(width, width)
        self.head = nn.Linear(width, 11)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.randn(width))

    def forward(self, tokens):
        x = self.embed(tokens)
        x = torch.tanh(self.hidden(self.frozen(x) + self.shift.to(x.dtype)))
        return self.head(x * self.gain)


def tied(seed=0, **options):
    torch.manual_seed(seed)
    return Tied(**options)


def two_groups(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    return [
        {"params": [p for p in trained if p.dim() == 2], "weight_decay": 0.1},
        {"params": [p for p in trained if p.dim() < 2], "weight_decay": 0.0},
    ]


def loss_on(model, batch, rank=0, ranks=1):
    """This rank's share of a batch that is the same at any rank count."""
    pairs = torch.randint(11, (GLOBAL_BATCH, 2), generator=torch.Generator().manual_seed(batch))
    tokens, labels = pairs[rank::ranks].T
    return nn.functional.cross_entropy(model(tokens).float(), labels)


def settings(stage, zero=None, **more):
    return {
        "train_batch_size": GLOBAL_BATCH * more.get("gradient_accumulation_steps", 1),
        "optimizer": {"type": "AdamW", "params": {"lr": 0.02, "eps": 1e-4, "torch_adam": True}},
        "scheduler": {
            "type": "WarmupDecayLR",
            "params": {"warmup_min_lr": 0.005, "warmup_max_lr": 0.02, "warmup_num_steps": 2, "total_num_steps": 12},
        },
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 8, **(zero or {})},
        **more,
    }


BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 2}}
_THEIR_ADAM = {"optimizer": {"type": "AdamW", "params": {"lr": 0.02, "eps": 1e-4}}}

# One for each way in which DeepSpeed lays out its files.
DEEPSPEED_RUNS = {
    "stage0": settings(0),
    "stage1": settings(1),
    "stage2": settings(2, {"round_robin_gradients": True}),
    "stage3": settings(3, {"sub_group_size": 20}),
    "stage0-bf16": settings(0, **BF16),
    "stage0-bf16-fused": settings(0, **BF16, **_THEIR_ADAM),
    "stage1-bf16-fp32-gradients": settings(1, **BF16, data_types={"grad_accum_dtype": "fp32"}),
    "stage1-elastic": settings(1, {"elastic_checkpoint": True}),
    "stage2-fp16": settings(2, **FP16),
    "stage3-bf16-offload": settings(3, {"offload_optimizer": {"device": "cpu"}}, **BF16, **_THEIR_ADAM),
}

# One of each kind of value that needs no pickle.
CLIENT_STATE = {
    "plain": [None, True, 2**70, 0.1, -math.inf, "\u00e9"],
    "containers": ((1, 2), {3}, frozenset({4}), torch.Size([5]), {6: "int key", (7,): "tuple key"}),
    "mappings": [collections.OrderedDict(b=1, a=2), collections.Counter("aab"), argparse.Namespace(lr=0.1)],
    "tensors": [
        torch.arange(6).view(2, 3).T,
        torch.tensor(0.1, dtype=torch.bfloat16),
        torch.ones(2, dtype=torch.cdouble),
    ],
    "numpy": [np.arange(6, dtype=np.int16).reshape(2, 3).T, np.float32(0.1), np.array([], dtype=bool)],
    "other": [b"\x00\xff", Path("data/train"), torch.float16, torch.device("cpu")],
}


def engine_of(config, model=None, seed=0):
    model = model or tied(seed)
    return shardwise.initialize(model=model, model_parameters=two_groups(model), config=config)[0]


def train(engine, batches):
    for batch in batches:
        engine.backward(loss_on(engine, batch, dist.get_rank(), dist.get_world_size()))
        engine.step()
    return engine


def everything(engine):
    """All that training depends on, read through the public accessors."""
    trained = {name: p for name, p in engine.module.named_parameters() if p.requires_grad}
    keys = ("step", "exp_avg", "exp_avg_sq")
    return {
        "weights": shardwise.full_state_dict(engine.module),
        "half weights": engine.module_state_dict(),
        "state": {
            name: [shardwise.safe_get_full_optimizer_state(p, key) for key in keys] for name, p in trained.items()
        },
        "counters": {n: getattr(engine, n) for n in ("global_steps", "global_samples", "micro_steps", "skipped_steps")},
        "rates": engine.get_lr(),
        "scale": engine.optimizer.cur_scale,
    }


def assert_same(actual, expected, where=""):
    """To the bit, and in type."""
    assert type(actual) is type(expected), where
    if isinstance(expected, dict | list | tuple):
        keys = list(expected) if isinstance(expected, dict) else range(len(expected))
        assert len(actual) == len(expected), where
        for key in keys:
            assert_same(actual[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, torch.Tensor | np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape) and (actual == expected).all(), where
    else:
        assert actual == expected, where

"""One contract for every fused rule: the result of its torch or textbook reference, whatever the values."""

import copy
import math

import torch
from torch import nn, optim

from shardwise.offload.pipeline import OffloadPipeline
from shardwise.offload.stores import Store
from shardwise.optim import rules
from shardwise.optim.mapping import algorithm_of
from shardwise.optim.plain import Lion

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
REFERENCES = {
    "adam": lambda p: optim.Adam(p, lr=0.01),
    "adam-l2": lambda p: optim.Adam(p, lr=0.01, betas=(0.8, 0.9), weight_decay=0.1),
    "adamw": lambda p: optim.AdamW(p, lr=0.01, weight_decay=0.1),
    "adagrad": lambda p: optim.Adagrad(p, lr=0.1, lr_decay=0.2, weight_decay=0.1, initial_accumulator_value=0.5),
    "sgd": lambda p: optim.SGD(p, lr=0.1),
    "sgd-damped": lambda p: optim.SGD(p, lr=0.1, momentum=0.9, dampening=0.3, weight_decay=0.1),
    "sgd-nesterov": lambda p: optim.SGD(p, lr=0.1, momentum=0.9, nesterov=True),
    "lion": lambda p: Lion(p, lr=0.01, betas=(0.9, 0.99), weight_decay=0.1),
}
ODD_VALUES = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40, 6e-8, 60000.0]


def hold_to_the_contract(reference, dtype, device="cpu", lengths=(0, 1, 7, 67, 1001)):
    generator = torch.Generator().manual_seed(0)

    def values(length, odd_at):
        tensor = torch.randn(length, generator=generator)
        if length > 40:
            tensor[odd_at : odd_at + len(ODD_VALUES)] = torch.tensor(ODD_VALUES)
        return tensor.to(device)

    theirs = [nn.Parameter(values(length, 20)) for length in lengths]
    ours = copy.deepcopy(theirs)
    plain, optimizer = REFERENCES[reference](theirs), REFERENCES[reference](ours)
    rule = rules.Fused(optimizer, algorithm_of(optimizer), torch.float32, OffloadPipeline())
    rows = [rules.Row(p, 0, None if dtype == torch.float32 else p.detach().to(dtype), Store(p.device)) for p in ours]
    for step in range(4):
        used = [(row, twin) for row, twin in zip(rows, theirs, strict=True) if (step, twin.numel()) != (0, 7)]
        gradients = [values(twin.numel(), step).to(dtype) for _, twin in used]
        for (_, twin), gradient in zip(used, gradients, strict=True):
            twin.grad = gradient.float() * 0.25
        plain.step()
        with torch.no_grad():
            rule.apply([(row, gradient) for (row, _), gradient in zip(used, gradients, strict=True)], 0.25)
    for row, twin in zip(rows[1:], theirs[1:], strict=True):
        torch.testing.assert_close(row.master, twin, equal_nan=True)
        torch.testing.assert_close(dict(optimizer.state[row.master]), dict(plain.state[twin]), equal_nan=True)
        if row.low_precision is not None:
            torch.testing.assert_close(row.low_precision, row.master.detach().to(dtype), rtol=0, atol=0, equal_nan=True)

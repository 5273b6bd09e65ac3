"""Time the whole half-precision AdamW update on one CPU thread, beside DeepSpeedCPUAdam and torch's fused AdamW.

    python benchmarks/update.py [--millions 64] [--rounds 9]

The work: from scaled half gradients, check for overflow, take the norm, unscale, clip, step fp32 masters and moments,
and write the half weights. The peers widen the gradients into a buffer that they keep, take one dot product for both
the norm and the overflow, and unscale and clip within their step. DeepSpeed writes bf16 weights there too, if its build
can. It is left out if it is not installed.
"TorchRecipe" is the same fused AdamW as most scripts call it, after GradScaler's unscaling and `clip_grad_norm_`.
"""

import argparse
import functools
import importlib.util
import math
import statistics
import time

import torch
from torch import nn

from shardwise.offload.pipeline import OffloadPipeline
from shardwise.offload.stores import Store
from shardwise.optim.clipping import sum_of_squares
from shardwise.optim.mapping import algorithm_of
from shardwise.optim.rules import Fused, Row

OPTIONS = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.1}
LOSS_SCALE, MAX_NORM = 1024.0, 1.0
CPU = torch.device("cpu")


class Update:
    def __init__(self, weights):
        self.halves = [weight.clone() for weight in weights]
        self.masters = [nn.Parameter(weight.float()) for weight in weights]

    @torch.no_grad()
    def __call__(self, gradients):
        norm = math.sqrt(self.squares(gradients)) / LOSS_SCALE
        if math.isfinite(norm):
            self.step(gradients, min(1.0, MAX_NORM / (norm + 1e-6)) / LOSS_SCALE)
        return norm


class Shardwise(Update):
    def __init__(self, weights):
        super().__init__(weights)
        self.optimizer = torch.optim.AdamW(self.masters, **OPTIONS)
        self.rule = Fused(self.optimizer, algorithm_of(self.optimizer), torch.float32, OffloadPipeline())
        self.rows = [Row(master, 0, half, Store(CPU)) for master, half in zip(self.masters, self.halves, strict=True)]

    def squares(self, gradients):
        return float(sum_of_squares(gradients, CPU, OffloadPipeline()))

    def step(self, gradients, factor):
        self.rule.apply(list(zip(self.rows, gradients, strict=True)), factor)


class Peer(Update):
    """Neither takes half gradients with fp32 masters."""

    def __init__(self, weights):
        super().__init__(weights)
        for master in self.masters:
            master.grad = torch.zeros_like(master)

    def squares(self, gradients):
        wide = (master.grad.copy_(gradient) for master, gradient in zip(self.masters, gradients, strict=True))
        return sum(float(gradient.dot(gradient)) for gradient in wide)  # each while it is still in the cache

    def cast(self):
        torch._foreach_copy_(self.halves, self.masters)


class Torch(Peer):
    def __init__(self, weights):
        super().__init__(weights)
        self.optimizer = torch.optim.AdamW(self.masters, fused=True, **OPTIONS)

    def step(self, gradients, factor):
        self.optimizer.grad_scale = torch.tensor(1 / factor)  # as GradScaler passes it
        self.optimizer.step()
        self.cast()


class TorchRecipe(Torch):
    @torch.no_grad()
    def __call__(self, gradients):
        wide, overflow = [master.grad for master in self.masters], torch.zeros(1)
        torch._foreach_copy_(wide, gradients)
        torch._amp_foreach_non_finite_check_and_unscale_(wide, overflow, torch.tensor(1 / LOSS_SCALE))
        norm = float(nn.utils.clip_grad_norm_(self.masters, MAX_NORM))
        if not overflow:
            self.optimizer.step()
            self.cast()
        return norm


class DeepSpeed(Peer):
    def __init__(self, weights):
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        super().__init__(weights)
        self.optimizer = DeepSpeedCPUAdam(self.masters, **OPTIONS)
        self.half_of = dict(zip(self.masters, self.halves, strict=True))

    def step(self, gradients, factor):
        if self.halves[0].dtype == torch.bfloat16 and self.optimizer.copy_supported():
            pieces = (self.halves[0].numel(), lambda p, start, count: self.half_of[p][start : start + count])
            self.optimizer.step(grad_scale=factor, bf16_copy=(*pieces, lambda *_: None))
        else:
            self.optimizer.step(grad_scale=factor)
            self.cast()


def require_agreement(ours, theirs):
    close = functools.partial(torch.testing.assert_close, rtol=0)
    close(theirs.masters, ours.masters, atol=OPTIONS["lr"] / 100)
    for our_master, master, half in zip(ours.masters, theirs.masters, theirs.halves, strict=True):
        close(half, master.to(half.dtype), atol=0)
        for key in ("exp_avg", "exp_avg_sq"):  # Adam's weights would hide a wrong unscaling
            expected = ours.optimizer.state[our_master][key]
            close(theirs.optimizer.state[master][key], expected, atol=1e-3 * float(expected.max()))


def compare(dtype, millions, rounds):
    weights = [(0.02 * torch.randn(1_000_000)).to(dtype) for _ in range(millions)]
    gradients = [(0.01 * LOSS_SCALE * torch.randn(1_000_000)).to(dtype) for _ in range(millions)]
    kinds = [Shardwise, Torch, TorchRecipe, *([DeepSpeed] if importlib.util.find_spec("deepspeed") else [])]
    updates = [kind(weights) for kind in kinds]
    seconds = {update: [] for update in updates}
    for _ in range(1 + rounds):  # the first compiles and allocates
        norms = []
        for update in updates:
            start = time.perf_counter()
            norms.append(update(gradients))
            seconds[update].append(time.perf_counter() - start)
        assert MAX_NORM < max(norms) < min(norms) * 1.001, norms
    medians = [statistics.median(seconds[update][1:]) for update in updates]
    for update, median in zip(updates, medians, strict=True):
        require_agreement(updates[0], update)
        print(f"{dtype!s:15} {type(update).__name__:12} {median * 1e3:7.1f} ms {median / medians[0]:5.2f} x Shardwise")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--millions", type=int, default=64, help="parameters, in tensors of a million")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for dtype in (torch.float16, torch.bfloat16):
        compare(dtype, arguments.millions, arguments.rounds)

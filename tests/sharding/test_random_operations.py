"""Operators drawn from torch's own list, applied to weights, gradients and state anywhere in a training loop."""

import functools
import math
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from loops import Loop, plain
from ranks import run_ranks
from twin import adamw, config_for, sgd

import shardwise

# Their results hold whatever the memory held, or depend on where it lies.
UNDEFINED = {
    "new_empty",
    "new_empty_strided",
    "is_set_to",
    "is_pinned",
    "data_ptr",
    "resize_as_",
    "resize_as",
    "hash_tensor",
}
# A gradient's rounding, which differs from the twin's, must not decide a result: see `_Program.prepare`.
ARGUMENTS = [(), ("other",), ("plain",), (2,), (0,), (0.5,), ("other", "plain"), ("other", 0.3), (0, 1), (-0.2, 0.3)]
VIEWS = [
    lambda t: t,
    lambda t: t,
    lambda t: t.data,
    lambda t: t.detach(),
    lambda t: t.T,
    lambda t: t[1:],
    lambda t: t.view(-1),
]


def _call(name, form, tensor, other, plain_other):
    operands = {"other": other, "plain": plain_other}
    return getattr(tensor, name)(*(operands.get(item, item) for item in form))


def _is_comparable(result):
    results = result if isinstance(result, tuple | list) else [result]
    dense = (r.layout == torch.strided and not r.is_quantized for r in results if torch.is_tensor(r))
    return all(isinstance(r, torch.Tensor | int | float) for r in results) and all(dense)


@functools.cache
def operations():
    """Each tensor method that is an ATen operator, with each form of arguments that a plain matrix accepts."""
    names = {
        name.split("::")[1].split(".")[0] for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")
    }
    found = []
    for name in sorted(names - UNDEFINED):
        if name.startswith("_") or not callable(getattr(torch.Tensor, name, None)):
            continue
        packet = getattr(torch.ops.aten, name)
        if any(torch.Tag.inplace_view in getattr(packet, overload).tags for overload in packet.overloads()):
            continue  # refused by name
        for form in ARGUMENTS:
            try:
                if _is_comparable(_call(name, form, *torch.rand(3, 13, 13))):
                    found.append((name, form))
            except (TypeError, RuntimeError, ValueError, IndexError, NotImplementedError, AttributeError):
                pass
    return [
        (name, form) for name, form in found if name not in ("requires_grad_", "detach_", "retain_grad", "backward")
    ]


class _Program:
    """The same draws for the twin and for the ranks."""

    def __init__(self, loop, seed):
        self.loop, self.choose, self.log = loop, random.Random(seed), []

    def pick(self, kinds):
        weight, kind = self.loop.model.blocks[self.choose.randrange(3)][0].weight, self.choose.choice(kinds)
        state = [value for value in self.loop.optimizer.state.get(weight, {}).values() if value.dim()]
        return kind, weight.grad if kind == "grad" else state[0] if kind == "state" and state else weight

    @staticmethod
    def prepare(tensor):
        """Round it, so that it is the same to the bit as the twin's, even for operators that jump."""
        tensor.nan_to_num_(0.25, 0.5, -0.5).clamp_(-1, 1).mul_(16).add_(0.123).round_().div_(16)

    @torch.no_grad()
    def operate(self, kinds, *, writes=True):
        for _ in range(self.choose.randrange(4)):
            name, form = self.choose.choice([op for op in operations() if writes or not op[0].endswith("_")])
            (kind, tensor), (_, other), view = self.pick(kinds), self.pick(kinds), self.choose.choice(VIEWS)
            plain_other = torch.rand(13, 13, generator=torch.Generator().manual_seed(len(self.log)))
            for operand in (tensor, other) if writes else ():
                self.prepare(operand)
            other = other.clone() if other is tensor else other  # overlapping writes are undefined
            torch.manual_seed(len(self.log))
            try:
                result = plain(_call(name, form, view(tensor), view(other), view(plain_other)))
            except (RuntimeError, ValueError, IndexError, TypeError) as error:
                assert not isinstance(error, shardwise.ShardwiseError), (name, form, kind)
                result = math.pi  # the operands do not suit the operator, for the twin either
                if writes:  # it may have stopped half way
                    tensor.copy_(plain_other)
            self.log.append((f"{kind}.{name}{form} on view {VIEWS.index(view)}", result))
            if writes:
                self.prepare(tensor)

    def run(self):
        loop = self.loop
        for batch in range(3):
            self.operate(["weight", "state"])
            for block in loop.model.blocks:
                self.prepare(block[0].weight.data)
            loss = loop.loss(batch)
            self.operate(["weight"], writes=False)
            loop.backward(loss=loss)
            self.operate(["grad", "grad", "weight", "state"])
            loop.step()
        return self.log, shardwise.full_state_dict(loop.model)


def _layout(choose):
    ranks = dist.get_world_size()
    hybrid = [config_for(3, zero={key: 2}) for key in ("mics_shard_size", "zero_hpz_partition_size")]
    return choose.choice([0, 1, 2, 3, 3, "fully_shard", "fully_shard", *([*hybrid, (2, 2)] * 2 if ranks == 4 else [])])


def _random_programs(seeds):
    warnings.simplefilter("ignore")
    for seed in seeds:
        choose = random.Random(seed)
        layout, make_optimizer = _layout(choose), choose.choice([sgd, adamw])
        (log, weights), (expected, twins) = (
            _Program(Loop(each, make_optimizer=make_optimizer), seed).run() for each in (layout, None)
        )
        for (what, result), (_, wanted) in zip(log, expected, strict=True):
            _assert_close(result, wanted, f"seed {seed}, {what}, under {layout}")
        _assert_close(weights, twins, f"seed {seed}, the weights at the end, under {layout}")


def _assert_close(result, wanted, what):
    torch.testing.assert_close(result, wanted, rtol=1e-4, atol=1e-4, equal_nan=True, msg=lambda text: f"{what}: {text}")


@pytest.mark.parametrize(("world_size", "seeds"), [(2, range(60)), (3, range(60, 80)), (4, range(80, 95))])
def test_random_operations_give_the_twins_results(world_size, seeds):
    run_ranks(world_size, _random_programs, seeds)

"""Short runs on GPUs, each against the twin on the CPU. Together they need every wait in the source."""

import tempfile

import torch
import torch.distributed as dist
from alone import be_impatient
from loops import Loop, plain
from twin import Mlp, adamw, config_for, inputs, seeded, sgd

import shardwise
from shardwise.distributed import streams
from shardwise.optim.plain import Lamb

PINNED = {"device": "cpu", "pin_memory": True, "buffer_size": 150}
PAGEABLE = {"device": "cpu", "pin_memory": False, "buffer_size": 150}


def both(block):
    return {"offload_optimizer": block, "offload_param": block}


def lamb(parameters):
    return Lamb(parameters, eps=1e-4)


def loss_on(device):
    """Ranks take different routes."""

    def loss_of(model, rank, batch):
        return (model(inputs(rank, batch).to(device), [0, 1][: 2 - rank % 2]).float() - 1).square().mean()

    return loss_of


def small():
    return Mlp(depth=2)


def pair(layout, make_optimizer=adamw, build=small, **options):
    """The twin, and the same on the GPUs."""
    twin = Loop(None, build, make_optimizer, loss_on("cpu"))
    return twin, Loop(layout, build, make_optimizer, loss_on("cuda"), device="cuda", **options)


def assert_same(found, expected, atol=1e-5):
    torch.testing.assert_close(found, expected, rtol=atol, atol=atol, check_device=False)


def like_twin(script, layout, make_optimizer=adamw, build=small, atol=1e-5, **options):
    loops = pair(layout, make_optimizer, build, **options)
    assert_same(*[(plain(script(loop)), shardwise.full_state_dict(loop.model)) for loop in loops[::-1]], atol=atol)


def train(loop):
    loop.train(range(2))


def accumulate(loop):
    """Two backwards before each step, with a look at the gradients between them, and one of them dropped."""
    seen = []
    for step in range(2):
        loop.backward(step)
        seen.append(plain(loop.model.first.weight.grad))
        loop.model.first.bias.grad = None
        loop.backward(step + 5)
        loop.backward(step + 6)
        loop.model.last.bias.grad = torch.ones_like(loop.model.last.bias.grad)
        loop.step()
    return seen


def _evaluate(loop):
    with torch.no_grad():
        return loop.loss_of(loop.model, 0, 9)


def edit_between_passes(loop):
    """Each edit follows a forward whose copies are still queued."""
    seen, weight = [], loop.model.last.weight
    loop.train([0])
    seen.append(_evaluate(loop))
    with torch.no_grad():
        weight.mul_(0.5)
    seen.append(_evaluate(loop))
    with shardwise.zero.GatheredParameters(weight):
        weight.data.add_(0.25)
    loop.train([1])
    shardwise.load_full_state_dict(loop.model, seeded(small, seed=3).state_dict())
    loop.train([2])
    weight.data.copy_(weight.data.flip(1))
    loop.train([3])
    return seen


class Masking(Mlp):
    def __init__(self):
        super().__init__(depth=2)
        self.last.forward = self._masked

    def _masked(self, x):
        self.last.weight.data[0, ::2] = 0
        return torch.nn.functional.linear(x, self.last.weight, self.last.bias)


def hold_weights(loop):
    """What the script holds of the weights is current after every step, as for a moving average."""
    held, seen = loop.model.state_dict(), []
    for batch in range(2):
        loop.train([batch])
        seen.append(plain(dict(held)))
    del held
    loop.train([2])
    seen.append(loop.model.last.weight * 1)
    loop.train([3])
    if not loop.is_twin:
        dist.all_reduce(torch.ones(1, device="cuda"))
    return seen


def unfreeze(loop):
    loop.model.first.requires_grad_(True)
    loop.train(range(2))


def with_frozen_start():
    model = small()
    model.first.requires_grad_(False)
    return model


def read_alone(loop):
    """While the other ranks sit in a barrier of NCCL's."""
    seen = []
    for change in (lambda: None, lambda: loop.train([0]), lambda: loop.model.last.weight.data.mul_(2)):
        change()
        if dist.get_rank() == 0:
            seen.append((_evaluate(loop), plain(dict(loop.model.state_dict()))))
        if not loop.is_twin:
            dist.barrier()
    return seen


def resume(layout, *, background=False):
    config = {**layout, "shardwise": {"background_save": background}}
    folder = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(folder)
    (twin, first), (_, second) = pair(config), pair(config)
    for loop in (twin, first):
        loop.train(range(2))
    first.engine.save_checkpoint(folder[0])
    first.engine.wait_for_checkpoint()
    second.train([7])
    second.engine.load_checkpoint(folder[0])
    for loop in (twin, first, second):
        loop.train([2, 3])
    states = [shardwise.full_state_dict(loop.model) for loop in (second, first, twin)]
    assert_same(*states[:2], atol=0)
    assert_same(*states[1:])


def staging_stays_bounded():
    streams._PIECE_BYTES, streams._STAGING_BYTES = 256, 1024
    like_twin(accumulate, config_for(3, zero=both(PAGEABLE)))


def alone():
    be_impatient()
    like_twin(read_alone, 3)


ON_HOST = {"offload_policy": shardwise.CPUOffloadPolicy()}
CASES = {
    "stage 3": lambda: like_twin(train, 3),
    "offloaded weights are edited": lambda: like_twin(edit_between_passes, config_for(3, zero=both(PINNED))),
    "offloaded gradients add up": lambda: like_twin(accumulate, config_for(2, zero={"offload_optimizer": PINNED})),
    "published weights are held": lambda: like_twin(hold_weights, 1),
    "published weights are edited": lambda: like_twin(edit_between_passes, 2),
    "memory is not pinned": staging_stays_bounded,
    "one rank reads alone": alone,
    "whole tensors on the host": lambda: like_twin(train, config_for(2, zero={"offload_optimizer": PINNED}), lamb),
    "fully_shard with offload": lambda: like_twin(edit_between_passes, "fully_shard", sgd, **ON_HOST),
    "forward writes to offloaded weights": lambda: like_twin(train, config_for(3, zero=both(PINNED)), build=Masking),
    "offloaded weights are unfrozen": lambda: like_twin(
        unfreeze, config_for(3, zero=both(PINNED)), build=with_frozen_start
    ),
    "resume": lambda: resume(config_for(1)),
}

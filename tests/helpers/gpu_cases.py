"""Short runs on GPUs, each against the twin on the CPU. Together they need every wait in the source."""

import collections
import tempfile
from unittest import mock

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
        x = inputs(rank, batch)
        x = x if device == "cpu" else x.pin_memory().to(device, non_blocking=True)  # a wait here would hide races
        return (model(x, [0, 1][: 2 - rank % 2]).float() - 1).square().mean()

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
    """Several backwards before a step, between which gradients are read, dropped and assigned."""
    loop.backward(0)
    norm = loop.model.first.weight.grad.norm()
    loop.backward(1)
    loop.model.first.bias.grad = None
    loop.backward(2)
    loop.backward(3)
    loop.model.last.bias.grad = torch.ones_like(loop.model.last.bias.grad)
    loop.step()
    loop.train([4])
    return norm


def hook_and_assign_gradients(loop):
    for parameter in loop.model.last.parameters():
        parameter.register_hook(lambda gradient: gradient * 2)
    loop.backward(0)
    kept = loop.model.first.weight.grad.clone()
    loop.step()
    loop.model.first.weight.grad = kept
    loop.step()


def lend_the_gpu(loop):
    for batch in range(2):
        loop.train([batch])
        if loop.engine:
            loop.engine.offload_states()
    seen = _evaluate(loop)
    loop.train([2])
    return seen


def read_after_a_step(loop):
    loop.train([0])
    return loop.model.last.weight * 1


def _evaluate(loop):
    with torch.no_grad():
        return loop.loss_of(loop.model, 0, 9)


def _load_on_device(loop):
    state = seeded(small, seed=3).to("cpu" if loop.is_twin else "cuda").state_dict()
    shardwise.load_full_state_dict(loop.model, state)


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
    _load_on_device(loop)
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


@torch.no_grad()
def _double(weight):
    weight.mul_(2)


def read_alone(loop):
    """While the other ranks sit in a barrier of NCCL's."""
    seen = []
    for change in (
        lambda: loop.train([0]),
        lambda: _load_on_device(loop),
        lambda: _double(loop.model.blocks[0][0].weight),
    ):
        change()
        if dist.get_rank() == 0:
            seen.append((_evaluate(loop), plain(dict(loop.model.state_dict()))))
        if not loop.is_twin:
            dist.barrier()
    return seen


def read_alone_after_unfreezing():
    be_impatient()
    config = config_for(3, bf16={"enabled": True, "auto_cast": True})
    twin, loop = pair(config, build=with_frozen_start)
    loop.model.first.requires_grad_(True)
    loop.backward(0)
    if dist.get_rank() == 0:
        assert_same(plain(loop.model.first.weight), twin.model.first.weight.bfloat16(), atol=0)
    dist.barrier()


def beside_another_engine():
    """One's weights are still arriving while the other is built, and while it is read."""
    _, first = pair(1)
    first.train([0])
    twin, second = pair(3)
    first.train([1])
    assert_same(plain(second.model.last.weight), twin.model.last.weight)


class PastPython(Mlp):
    """It uses its weights as an extension would, with no `__torch_function__` in between."""

    def forward(self, x, route):
        with torch._C.DisableTorchFunctionSubclass():
            return super().forward(x, route)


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
    keep = streams.Streams._keep_staged

    def keep_within_bounds(self, staged):
        keep(self, staged)
        assert self._staged_bytes < 2 * streams._STAGING_BYTES, "staging has outgrown its bound"

    with mock.patch.object(streams.Streams, "_keep_staged", keep_within_bounds):
        like_twin(accumulate, config_for(2, zero={"offload_optimizer": PAGEABLE}))
        with mock.patch.multiple(streams, _PIECE_BYTES=256, _STAGING_BYTES=1024):
            like_twin(train, config_for(3, zero=both(PAGEABLE)))


def alone():
    be_impatient()
    like_twin(read_alone, 3)


ON_HOST = {"offload_policy": shardwise.CPUOffloadPolicy()}
STATE_ON_HOST, ALL_ON_HOST = config_for(2, zero={"offload_optimizer": PINNED}), config_for(3, zero=both(PINNED))
RANKS = collections.defaultdict(lambda: 2, {"offloaded weights are published": 4})
CASES = {
    "stage 3": lambda: like_twin(train, 3),
    "all is offloaded": lambda: like_twin(train, ALL_ON_HOST),
    "offloaded gradients add up": lambda: like_twin(accumulate, STATE_ON_HOST),
    "offloaded gradients are hooked": lambda: like_twin(hook_and_assign_gradients, STATE_ON_HOST),
    "offloaded weights are edited": lambda: like_twin(edit_between_passes, ALL_ON_HOST),
    "offloaded weights are published": lambda: like_twin(
        read_after_a_step, config_for(3, zero={**both(PAGEABLE), "zero_hpz_partition_size": 2})
    ),
    "offloaded weights are unfrozen": lambda: like_twin(unfreeze, ALL_ON_HOST, build=with_frozen_start),
    "forward writes to offloaded weights": lambda: like_twin(train, ALL_ON_HOST, build=Masking),
    "weights beside offloaded masters are edited": lambda: like_twin(edit_between_passes, STATE_ON_HOST),
    "published weights are held": lambda: like_twin(hold_weights, 1),
    "published weights are edited": lambda: like_twin(edit_between_passes, 2),
    "published weights are used past Python": lambda: like_twin(train, 2, build=PastPython),
    "published weights are offloaded": lambda: like_twin(lend_the_gpu, 1),
    "shards are offloaded": lambda: like_twin(lend_the_gpu, 3),
    "beside another engine": beside_another_engine,
    "memory is not pinned": staging_stays_bounded,
    "one rank reads alone": alone,
    "one rank reads what was unfrozen": read_alone_after_unfreezing,
    "whole tensors on the host": lambda: like_twin(train, STATE_ON_HOST, lamb),
    "fully_shard with offload": lambda: like_twin(edit_between_passes, "fully_shard", sgd, **ON_HOST),
    "resume": lambda: resume(config_for(1)),
}

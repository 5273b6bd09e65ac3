"""`torch.compile`, saved-tensor hooks and reassigned forwards around units that are gathered and freed."""

import types

import pytest
import torch
from loops import Loop, assert_like_twin
from ranks import run_ranks
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from twin import Mlp, adamw

from shardwise.sharding.parameter import sharded_parameter

RESHARDING = (3, "fully_shard")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(13, 7), nn.Linear(7, 13)

    def forward(self, x):
        return self.down(self.up(x).tanh())


class Mixed(Mlp):
    """Two blocks of one class of the script's, and one of torch's."""

    def __init__(self):
        super().__init__()
        self.blocks[0], self.blocks[1] = Block(), Block()


def _counting_backend(products):
    """It traces as the real backends do, and notes how many matrix products each run of a graph holds."""

    def backend(graph, inputs):
        count = sum(node.target is nn.functional.linear for node in graph.graph.nodes)
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return lambda *args: (products.append(count), compiled(*args))[1]

    return backend


def _assert_frees_first_block(loop, run):
    """Nothing may view a block's gathered weights once its forward is over, or they could not be reused."""
    parameter, seen = sharded_parameter(next(loop.model.blocks[0].parameters())), []
    pool = parameter.model.groups.pool
    pool.give_back = lambda buffer: seen.append(StorageWeakRef(buffer.untyped_storage()))
    parameter.unit.policy.reshard_after_forward = True
    loss = run()
    del pool.give_back
    assert seen and all(storage.expired() for storage in seen)
    loop.backward(loss=loss)


def _compiled(how):
    for layout in RESHARDING:
        torch.compiler.reset()
        products = []
        options = {"backend": _counting_backend(products)}

        def build():
            model = Mixed()
            for number, block in enumerate(model.blocks if how.endswith("before") else ()):
                if how == "block.compile before":
                    block.compile(fullgraph=True, **options)  # noqa: B023
                else:
                    model.blocks[number] = torch.compile(block, fullgraph=True, **options)  # noqa: B023
            return model

        twin, loop = Loop(None, Mixed), Loop(layout, build)
        for number, block in enumerate(loop.model.blocks):
            if how == "block.compile":
                block.compile(fullgraph=True, **options)
            elif how == "torch.compile(block)":
                loop.model.blocks[number] = torch.compile(block, fullgraph=True, **options)
        if how == "model.compile":
            loop.model.compile(**options)
        elif how in ("torch.compile(model)", "torch.compile(engine)"):
            whole = torch.compile(loop.model if how.endswith("model)") else loop.engine or loop.model, **options)
            loop.loss_of = lambda _, *args, whole=whole, loss_of=loop.loss_of: loss_of(whole, *args)
        for each in (twin, loop):
            each.train()
        products.clear()
        _assert_frees_first_block(loop, lambda loop=loop: loop.loss(5))
        assert sum(products) >= 5, (layout, products)
        twin.backward(5)
        for ours, theirs in zip(loop.model.parameters(), twin.model.parameters(), strict=True):
            torch.testing.assert_close((ours.full_tensor(), ours.grad.full_tensor()), (theirs, theirs.grad))


def _each_way(ways):
    for how in ways:
        try:
            _compiled(how)
        except Exception as error:
            raise AssertionError(how) from error


@pytest.mark.parametrize(
    "ways",
    [
        ("block.compile", "torch.compile(block)", "block.compile before", "torch.compile(block) before"),
        ("model.compile", "torch.compile(model)", "torch.compile(engine)"),
    ],
    ids=["blocks", "whole"],
)
def test_compile_captures_each_block_and_its_weights_are_freed(ways):
    run_ranks(2, _each_way, ways, timeout=280)


def _under_hooks():
    for layout in RESHARDING:
        twin, loop, shapes = Loop(None, Mixed), Loop(layout, Mixed), []

        def pack(tensor, shapes=shapes):
            shapes.append(tuple(tensor.shape))
            return [tensor.detach()]

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[0]):
            _assert_frees_first_block(loop, lambda loop=loop: loop.loss(0))
        assert (4, 7) in shapes and (13, 7) not in shapes
        twin.backward(0)
        for ours, theirs in zip(loop.model.parameters(), twin.model.parameters(), strict=True):
            torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)


def test_the_script_s_saved_tensor_hooks_get_activations_and_keep_no_weights():
    run_ranks(2, _under_hooks)


def _reassigning(loop):
    def other_forward(self, x):
        assert "sharded" not in repr(self.up.weight)
        return self.down(self.up(x).sin())

    loop.train([0])
    block, original = loop.model.blocks[0], loop.model.blocks[0].forward
    block.forward = types.MethodType(other_forward, block)
    loop.train([1])
    block.forward = lambda x: 2 * original(x)
    loop.train([2])
    for _ in range(600):  # as frameworks redirect a forward for one call
        kept, block.forward = block.forward, print
        block.forward = kept
    block.forward = original
    loop.train([3])
    del block.forward
    loop.model.forward = types.MethodType(lambda self, x: Mlp.forward(self, x) / 2, loop.model)
    loop.train([4, 5])


def test_a_forward_that_is_assigned_later_keeps_its_unit():
    run_ranks(2, assert_like_twin, _reassigning, RESHARDING, build=Mixed, make_optimizer=adamw)

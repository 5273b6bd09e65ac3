"""A view of a weight that is kept beyond the place where it was taken follows the weight, or raises."""

import copy
import functools
import gc
import io
import weakref

import pytest
import torch
import torch.distributed as dist
from loops import LAYOUTS, Loop, assert_like_twin
from ranks import run_ranks
from torch import nn
from twin import Mlp, inputs

import shardwise

SHARDED = (3, "fully_shard")
VIEWS = {
    "data": lambda weight: weight.data,
    "detach": lambda weight: weight.detach(),
    "columns": lambda weight: weight.detach().T[1:],
}


class Keeper(nn.Linear):
    def __init__(self, take):
        super().__init__(13, 13)
        self.take, self.kept, self.decay = take, None, None

    def forward(self, x):
        self.kept = self.take(self.weight) if self.kept is None else self.kept
        if self.decay:
            self.kept.mul_(self.decay)
        return super().forward(x).tanh() + self.kept.sum(0)


class Keepers(Mlp):
    """It also uses a block's view before that block has been gathered."""

    def __init__(self, take=VIEWS["detach"]):
        super().__init__()
        self.blocks = nn.ModuleList(Keeper(take) for _ in range(3))

    def forward(self, x):
        kept = self.blocks[2].kept
        return super().forward(x if kept is None else x * kept.square().mean()) / 4


@torch.no_grad()
def _evaluate(loop, decay=None):
    loop.model.blocks[1].decay = decay
    output, loop.model.blocks[1].decay = loop.model(inputs(0, 0)), None
    return output


def _training_with_edits(loop):
    _evaluate(loop)
    loop.train(range(2))
    loop.model.blocks[2].weight.data.mul_(0.5)
    outputs = [_evaluate(loop), _evaluate(loop, decay=0.9)]
    loop.train(range(2, 4))
    return outputs


def _views_from_forward():
    for take in VIEWS.values():
        assert_like_twin(_training_with_edits, build=functools.partial(Keepers, take))
    for layout in SHARDED:
        loop = Loop(layout, Keepers)
        loop.train([0])
        memory = weakref.ref(loop.model.blocks[0].kept.untyped_storage())
        gc.collect()
        assert memory() is not None
        loop.model.blocks[0].kept = None
        assert memory() is None


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_view_that_forward_keeps_follows_the_weight(world_size):
    run_ranks(world_size, _views_from_forward)


def _reading_after_each_change(folder, loop):
    model, seen = loop.model, []
    weight, start = model.blocks[1].weight, shardwise.full_state_dict(model)
    changes = [
        lambda: loop.train([1]),
        lambda: weight.data.mul_(0.5),
        lambda: nn.init.constant_(weight, 0.1),
        lambda: model.load_state_dict(start),
        lambda: setattr(weight, "data", weight.data.copy_(weight.data + 1)),
        lambda: shardwise.load_full_state_dict(model, start),
        lambda: weight.data.fill_(2) if loop.is_twin else shardwise.safe_set_full_fp32_param(weight, twos),
    ]
    twos = torch.full(weight.shape, 2.0)
    _evaluate(loop)
    for change in changes:
        change()
        seen.append(model.blocks[1].kept.clone())
    if loop.engine:
        loop.engine.save_checkpoint(folder)
        weight.data.zero_()
        loop.engine.load_checkpoint(folder)
        assert torch.equal(model.blocks[1].kept, twos)
    return seen


def _swapping_an_average_in_and_out(loop):
    block, kept = loop.model.blocks[0][0], []
    with block.register_forward_hook(lambda *_: kept.extend([block.weight.data, block.bias.data])):
        loop.train([0])
    block.weight.data = torch.ones(13, 13)
    with torch.no_grad():
        output = loop.model(inputs(0, 0))
    block.weight.data = kept[0]
    loop.train([1])
    return output, kept[1]


def _kept_by_one_rank(loop):
    kept, seen = [], []
    if dist.get_rank() == 0:
        loop.model.blocks[0][0].register_forward_hook(lambda layer, *_: kept.append(layer.weight.detach()))
    loop.train(range(6), after_step=lambda _: seen.extend(view.clone() for view in kept[:1]))
    return seen


def _views_between_forwards(folder):
    script = functools.partial(_reading_after_each_change, folder)
    assert_like_twin(script, SHARDED, build=Keepers)
    assert_like_twin(script, ["fully_shard"], build=Keepers, make_optimizer=torch.optim.Adafactor)
    assert_like_twin(_swapping_an_average_in_and_out, SHARDED)
    assert_like_twin(_kept_by_one_rank, SHARDED, make_optimizer=functools.partial(torch.optim.SGD, lr=0.01))


def test_it_is_up_to_date_as_soon_as_the_weight_has_changed(tmp_path):
    run_ranks(2, _views_between_forwards, tmp_path)


def _from_block(loop, take):
    with shardwise.zero.GatheredParameters(weight := loop.model.blocks[0].weight):
        return take(weight)


def _from_forward(loop, take):
    loop.model.blocks[0].take = take
    loop.train([0])
    return loop.model.blocks[0].kept


def _lost_writes():
    uses = [lambda loop: loop.train([1]), lambda loop: shardwise.full_state_dict(loop.model)]
    for layout in SHARDED:
        for source in (_from_block, _from_forward):
            for take, use in zip(VIEWS.values(), [*uses, lambda loop: loop.model.state_dict()], strict=True):
                loop = Loop(layout, Keepers)
                source(loop, take).zero_()
                with pytest.raises(shardwise.UsageError, match=r"a view of blocks\.0\.weight .* changed no weight"):
                    use(loop)
        loop = Loop(layout, Keepers)
        before = (snapshot := _from_block(loop, VIEWS["detach"])).clone()
        loop.train(range(2))
        with torch.no_grad():
            loop.model.blocks[0].weight.mul_(2)
        loop.train([2])
        assert torch.equal(snapshot, before)


def test_a_write_through_a_view_whose_weights_have_been_freed_raises():
    run_ranks(2, _lost_writes)


class KeptFromTheStart(Keepers):
    def __init__(self, take):
        super().__init__()
        self.blocks[0].kept = take(self.blocks[0].weight)


class Spectral(Mlp):
    def __init__(self):
        super().__init__()
        nn.utils.spectral_norm(self.blocks[0][0])


def _copying_before_training(loop):
    layer, file = loop.model.blocks[0][0], io.BytesIO()
    torch.save(layer.weight, file)
    seen = [layer.weight.clone(), copy.deepcopy(layer).weight, torch.load(io.BytesIO(file.getvalue()))]
    loop.model.eval()  # or the twin would iterate once for each rank
    loop.train(range(2))
    return seen


def _views_from_construction():
    assert_like_twin(_copying_before_training, build=Spectral)
    moved = r"kept was a view of a parameter, which sharding has moved"
    for layout in LAYOUTS:
        for take in VIEWS.values():
            with pytest.raises(shardwise.UsageError, match=moved):
                Loop(layout, functools.partial(KeptFromTheStart, take)).train(range(2))
        with pytest.raises(shardwise.UsageError, match=moved):
            Loop(layout, functools.partial(KeptFromTheStart, VIEWS["data"])).model.blocks[0].kept.zero_()
    with shardwise.zero.Init():
        model = KeptFromTheStart(VIEWS["data"])
    with pytest.raises(shardwise.UsageError, match=moved):
        Loop(3, lambda: model).train(range(2))


def test_a_view_from_before_sharding_raises_once_it_is_out_of_date():
    run_ranks(2, _views_from_construction)

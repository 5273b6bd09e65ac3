"""A large embedding's gradient travels as rows, and means what the whole one does."""

import pytest
import torch
from loops import Loop, assert_like_twin, plain
from ranks import run_ranks
from torch import nn
from twin import config_for, engine_for, profiled_ranges

from shardwise.sharding import flat_buffer, partition
from shardwise.sharding.flat_gradients import FlatGradients

WORDS = 2003


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, 7, padding_idx=1)  # shards end inside rows
        self.blocks = nn.ModuleList([nn.Linear(7, 7), nn.Linear(7, 1)])

    def forward(self, ids, how="once"):
        x = torch.ones(3, 7) if how == "unused" else self.words(ids)
        x = x + self.words(ids.flip(0)) if how == "twice" else x
        x = (x @ self.words.weight.T)[:, :7] if how == "as a head" else x
        return self.blocks[1](self.blocks[0](x).tanh())


def _with_small_tables():
    flat_buffer.SMALLEST_TABLE = partition._LARGEST_BUCKET = 1000


def _loss(model, rank, batch):
    how = ["once", "twice", "unused", "as a head", "once", "once"][(batch - 4 + rank) % 6] if batch > 3 else "once"
    count = {5: 100, 7: WORDS}.get(batch + rank, 9)
    ids = torch.randint(WORDS, (count,), generator=torch.Generator().manual_seed(10 * batch + rank))
    edges = torch.tensor([0, 1, 1, 0, 500, 501, 667, 668, 1001, 1002, 1003, 1335, 1336, WORDS - 1])
    return model(torch.cat([ids, edges]), how).float().square().mean() / 10


def _train(layouts):
    _with_small_tables()

    def script(loop):
        gradients = []
        loop.train(range(10), after_backward=lambda model: gradients.append(plain(model.words.weight.grad)))
        returned = torch.autograd.grad(_loss(loop.model, 0, 0), loop.model.words.weight)
        loop.model.words.weight.register_hook(lambda gradient: gradient * 2)
        loop.train([0])
        return gradients, returned

    assert_like_twin(script, layouts, build=Reader, loss_of=_loss)


@pytest.mark.parametrize(
    ("world_size", "layouts"),
    [(1, [0]), (3, [0, 1, 2, 3]), (4, [config_for(3, zero={"mics_shard_size": 2})])],
    ids=["alone", "stages", "hsdp"],
)
def test_it_trains_like_the_twin_however_each_rank_uses_it(world_size, layouts):
    run_ranks(world_size, _train, layouts)


def _accumulate():
    _with_small_tables()
    twin = Loop(None, Reader, loss_of=_loss)
    for batch in range(4):
        twin.backward(loss=twin.loss(batch) / 4)
    for stage in (1, 3):
        loop = Loop(config_for(stage, accumulation=4), Reader, loss_of=_loss)
        loop.train(range(3))
        loop.backward(3)
        torch.testing.assert_close(plain(loop.model.words.weight.grad), twin.model.words.weight.grad)


def test_rows_add_up_over_a_window():
    run_ranks(2, _accumulate)


def _reused_index():
    _with_small_tables()
    ids, reader = torch.zeros(1, dtype=torch.long), Reader()
    reader.words.padding_idx = None
    engine = engine_for(reader, config_for(1, accumulation=3))
    for word in (5, 6, 7):
        engine.backward(engine(ids.fill_(word)).sum())
        if word != 7:
            engine.step()
    return plain(reader.words.weight.grad).any(1).nonzero().flatten().tolist()


def test_the_script_may_reuse_its_tensor_of_indices_within_a_window():
    assert run_ranks(2, _reused_index) == [[5, 6, 7]] * 2


def _traffic():
    _with_small_tables()
    loop, sizes, scatter = Loop(3, Reader, loss_of=_loss), [], FlatGradients.scatter
    FlatGradients.scatter = lambda self: sizes.append(len(self._layout.whole)) or scatter(self)
    loop.train([0])
    ranges = profiled_ranges(lambda: loop.train([1]))
    return max(sizes), [name for name in ranges if name.endswith(":words") and "reshard" not in name]


def test_it_is_gathered_once_and_its_gradient_is_never_whole():
    largest, ranges = run_ranks(2, _traffic)[0]
    assert largest < 100
    assert ranges == ["pre_forward prefetch:words", "pre_forward unshard:words", "reduce:words"]

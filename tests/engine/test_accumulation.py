"""Windows of micro-batches: splits, short windows, weights, no_sync, and dropping gradients."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from twin import (
    Mlp,
    Twin,
    at_every_stage,
    config_for,
    engine_for,
    inputs,
    plain_loss,
    profiled_ranges,
    seeded,
    train_step,
)

import shardwise


def _splits(stage):
    twin, rank = Twin(seeded(Mlp)), dist.get_rank()
    sum(plain_loss(twin.model, other, 0) / 2 for other in range(2)).backward()
    gradient, norm = twin.model.first.weight.grad.clone(), twin.update()
    for accumulation in (1, 2, 4):
        engine = engine_for(seeded(Mlp), config_for(stage, accumulation))
        for part in inputs(rank, 0).chunk(accumulation):
            loss = (engine(part) - 1).square().mean()
            assert engine.backward(loss) == loss / accumulation
            if engine.is_gradient_accumulation_boundary():
                torch.testing.assert_close(shardwise.safe_get_full_grad(engine.module.first.weight), gradient)
            engine.step()
        assert float(engine.get_global_grad_norm()) == pytest.approx(norm, rel=1e-5)
        assert (engine.global_steps, engine.micro_steps) == (1, accumulation)
        twin.assert_matches(engine)


def test_one_batch_split_any_way_gives_one_gradient():
    at_every_stage(_splits)


def _other_ways_to_accumulate(stage):
    twin, rank = Twin(seeded(Mlp)), dist.get_rank()
    twin.step(plain_loss, range(3))

    def extra_backwards(engine):
        for batch in range(3):
            engine.backward(plain_loss(engine, rank, batch) / 3)
        engine.step()

    def as_trainer_does(engine):
        for batch in range(3):
            engine.set_gradient_accumulation_boundary(batch == 2)
            engine.backward(plain_loss(engine, rank, batch) / 3, scale_wrt_gas=False)
        engine.step()

    def bare_backward(engine):
        for batch in range(3):
            plain_loss(engine, rank, batch).backward()
            engine.step()

    def zeroing_each_time(engine):
        for batch in range(3):
            engine.optimizer.zero_grad()
            train_step(engine, plain_loss, batch)

    def unmanaged(engine):
        for batch in range(3):
            engine.backward(plain_loss(engine, rank, batch))
        engine.step()

    def summed_over_ranks(engine):
        for batch in range(3):
            engine.backward(plain_loss(engine, rank, batch) / 2)
            engine.step()

    def after_a_dropped_batch(engine):
        engine.backward(plain_loss(engine, rank, 9))
        engine.module.zero_grad()
        zeroing_each_time(engine)

    for loop, config in (
        (extra_backwards, config_for(stage, 1)),
        (as_trainer_does, config_for(stage, 5)),
        (bare_backward, config_for(stage, 3)),
        (zeroing_each_time, config_for(stage, 3)),
        (unmanaged, config_for(stage, 3, managed_gradient_accumulation=False)),
        (summed_over_ranks, config_for(stage, 3, gradient_allreduce_op="sum")),
        (after_a_dropped_batch, config_for(stage, 3)),
    ):
        engine = engine_for(seeded(Mlp), config)
        loop(engine)
        assert engine.global_steps == 1, loop
        twin.assert_matches(engine)


def test_every_way_to_accumulate_adds_up():
    at_every_stage(_other_ways_to_accumulate)


def _tagger():
    return nn.Sequential(nn.Embedding(11, 7), nn.Tanh(), nn.Linear(7, 3))


def _tokens(rank, batch):
    generator = torch.Generator().manual_seed(100 * batch + rank)
    ids, labels = torch.randint(11, (9,), generator=generator), torch.randint(3, (9,), generator=generator)
    count = 0 if (rank, batch) == (1, 5) else 1 + (4 * batch + 5 * rank) % 9
    labels[count:] = -100
    return ids, labels, count


def _short_window(stage, weighted):
    def loss_of(model, rank, batch):
        ids, labels, _ = _tokens(rank, batch)
        return nn.functional.cross_entropy(model(ids), labels if weighted else labels.clamp(min=0))

    twin, engine = Twin(seeded(_tagger)), engine_for(seeded(_tagger), config_for(stage, 4))
    for _epoch in range(2):
        for batch in range(10):
            weight = _tokens(dist.get_rank(), batch)[2] if weighted else None
            engine.backward(loss_of(engine, dist.get_rank(), batch), weight=weight)
            engine.step()
        engine.flush()
        assert engine.was_step_applied()
        engine.flush()
        assert not engine.was_step_applied()
        for window in (range(4), range(4, 8), range(8, 10)):
            if weighted:
                ids, labels, _ = zip(*(_tokens(rank, batch) for batch in window for rank in range(2)), strict=True)
                nn.functional.cross_entropy(twin.model(torch.cat(ids)), torch.cat(labels)).backward()
                twin.update()
            else:
                twin.step(loss_of, window)
    assert (engine.global_steps, engine.global_samples) == (6, 2 * 10 * 2 * 4)
    twin.assert_matches(engine)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_short_last_window_is_flushed_with_the_right_divisor(weighted):
    at_every_stage(_short_window, weighted)


def _no_sync(stage):
    twin, engine = Twin(seeded(Mlp)), engine_for(seeded(Mlp), config_for(stage, 1))

    def backward(batch):
        with engine.no_sync() if batch < 3 else contextlib.nullcontext():
            engine.backward(plain_loss(engine, dist.get_rank(), batch) / 4)

    reduced = [any("reduce:" in name for name in profiled_ranges(lambda b=batch: backward(b))) for batch in range(4)]
    assert reduced == [stage >= 2] * 3 + [True]
    with engine.no_sync(), pytest.raises(shardwise.UsageError, match="inside no_sync"):
        engine.step()
    engine.step()
    twin.step(plain_loss, range(4))
    twin.assert_matches(engine)

    with engine.no_sync():
        engine.backward(plain_loss(engine, dist.get_rank(), 5))
    engine.step()
    twin.step(plain_loss, [5])
    twin.assert_matches(engine)


def test_no_sync_works_at_every_stage():
    at_every_stage(_no_sync)


def _irreconcilable_windows(stage):
    twin, engine, rank = Twin(seeded(Mlp)), engine_for(seeded(Mlp), config_for(stage)), dist.get_rank()
    engine.backward(plain_loss(engine, rank, 0))
    if rank == 1:
        engine.zero_grad()
    with pytest.raises(shardwise.RankMismatchError, match="dropped on some ranks only"):
        engine.step()
    engine.backward(plain_loss(engine, rank, 0), weight=3)
    engine.backward(plain_loss(engine, rank, 0))
    with pytest.raises(shardwise.UsageError, match="to every backward"):
        engine.step()
    train_step(engine, plain_loss, 1)
    twin.step(plain_loss, [1])
    twin.assert_matches(engine)


def test_a_window_that_cannot_be_right_is_refused_and_dropped():
    at_every_stage(_irreconcilable_windows)


def _two_backwards_a_micro_batch(stage):
    twin, engine = Twin(seeded(Mlp)), engine_for(seeded(Mlp), config_for(stage, 4))
    for batch in range(3):
        for _ in range(2):
            engine.backward(plain_loss(engine, dist.get_rank(), batch) / 2)
        engine.step()
        with engine.join(), torch.no_grad():  # an evaluation must leave the window alone
            for _ in range(1 + dist.get_rank()):
                engine(inputs(0, 0))
    engine.flush()
    twin.step(plain_loss, range(3))
    assert (engine.global_steps, engine.global_samples) == (1, 3 * 2 * 4)
    twin.assert_matches(engine)


def test_a_short_window_is_divided_by_micro_batches_not_by_backwards():
    at_every_stage(_two_backwards_a_micro_batch)

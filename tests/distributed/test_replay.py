"""Steps that repeat take few rounds, and one that does not is still right."""

import random
import time

import pytest
import torch
import torch.distributed as dist
from loops import Loop, assert_like_twin
from ranks import run_ranks
from surprises import Surprising, count_rounds, surprising_run
from twin import STAGES, Mlp, config_for, inputs

from shardwise.distributed import coordinator


def _rounds(config, depth=3, **options):
    loop = Loop(config, lambda: Mlp(depth), **options)
    count = config["gradient_accumulation_steps"]
    loop.train(range(3 * count))
    return count_rounds(lambda: loop.train(range(count)))


def _rounds_by_stage():
    return [[_rounds(config_for(stage), depth) for depth in (2, 12)] for stage in STAGES]


def test_a_step_that_repeats_takes_three_rounds_whatever_the_stage_and_depth():
    assert run_ranks(2, _rounds_by_stage) == [[[3, 3]] * 4] * 2


def _with_accumulation():
    return [_rounds(config_for(stage, accumulation=3)) for stage in (1, 3)]


def test_a_micro_batch_adds_at_most_two():
    assert run_ranks(2, _with_accumulation) == [[5, 7]] * 2


def _surprised(layouts):
    return [surprising_run(seed, layout) for seed, layout in enumerate(layouts)]


@pytest.mark.parametrize(
    ("world_size", "layouts"), [(2, [1, 2, 3, "fully_shard"]), (4, [[3, {"mics_shard_size": 2}]])], ids=["2", "hsdp"]
)
def test_ranks_that_leave_a_replay_get_the_twins_results(world_size, layouts):
    for rounds in run_ranks(world_size, _surprised, layouts)[0]:
        assert set(rounds) == {3}  # or the surprise did not come during a replay


def _late_for_own_collective(meet):
    coordinator._PATIENCE_WITH_COMPUTATION = 0.01

    def loss_of(model, rank, batch):
        is_twin = type(model) is Surprising
        if batch == 5 and rank == 0 and not is_twin:
            hook = model.module.last.register_forward_hook(lambda *_: time.sleep(0.6) or hook.remove())
        return model(inputs(rank, batch), meet=None if is_twin else meet).square().mean()

    assert_like_twin(lambda loop: loop.train(range(7)), [3], build=Surprising, loss_of=loss_of)


@pytest.mark.parametrize("meet", ["forward", "backward"])
def test_a_model_with_collectives_of_its_own_may_have_a_slow_rank(meet):
    run_ranks(2, _late_for_own_collective, meet, timeout=60)


def _edits_in_forward():
    def script(loop):
        def decay(*_):
            loop.model.blocks[1][0].weight.data.mul_(0.9)

        if not loop.is_twin:
            loop.model.blocks[1][0].register_forward_pre_hook(decay)
        for batch in range(6):
            for _ in range(loop.is_twin * (1 + (batch == 5))):
                decay()
            if batch == 5 and not loop.is_twin:
                loop.loss(batch)
                time.sleep(0.5 * dist.get_rank())  # the other rank's next edit must not reach this one's forward
            loop.train([batch])

    assert_like_twin(script, [3, "fully_shard"], atol=1e-4)


def test_a_model_that_edits_its_weights_in_forward_may_run_an_extra_one():
    run_ranks(2, _edits_in_forward)


def _changing_routes(few_ranks):
    coordinator._FEW_RANKS = few_ranks

    def loss_of(model, rank, batch):
        return model(inputs(rank, batch), random.Random(10 * batch + rank).sample(range(3), 2)).square().mean()

    assert_like_twin(lambda loop: loop.train(range(4)), [3], loss_of=loss_of)
    table = Loop(0).engine._sharded.coordinator.share(torch.tensor([dist.get_rank(), 7]))
    assert table.tolist() == [[rank, 7] for rank in range(dist.get_world_size())]


def test_many_ranks_agree_by_digests_in_few_messages():
    run_ranks(5, _changing_routes, 2)

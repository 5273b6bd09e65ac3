"""Every stage and layout against one plain process."""

import pytest
import torch
import torch.distributed as dist
from offloading import stored
from ranks import run_ranks
from torch import nn
from twin import (
    STAGES,
    Mlp,
    Twin,
    adamw,
    assert_trains_like_twin,
    config_for,
    engine_for,
    inputs,
    plain_loss,
    profiled_ranges,
    seeded,
    sgd,
    train_step,
)

SMALL_STAY_WHOLE = {"stage3_param_persistence_threshold": 20}


def _train(stage):
    for make_optimizer in (sgd, adamw):
        for accumulation, clip in ((1, 0), (3, 0.5)):
            config = config_for(stage, accumulation, gradient_clipping=clip)
            assert_trains_like_twin(seeded(Mlp), config, make_optimizer=make_optimizer, steps=4)


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("stage", STAGES)
def test_weights_match_plain_pytorch(stage, world_size):
    run_ranks(world_size, _train, stage)


def _hybrid(zero):
    for stage_config in (config_for(3, 2, zero, gradient_clipping=0.3), config_for(3, 1, {**zero, **SMALL_STAY_WHOLE})):
        engine, _ = assert_trains_like_twin(seeded(Mlp), stage_config)
    weight = next(parameter.buffer for parameter in engine._sharded.parameters if parameter.name == "first.weight")
    return len(weight.layout.whole) // weight.weights.shard.numel(), len(
        weight.layout.whole
    ) // weight.weights.master.numel()


@pytest.mark.parametrize(
    ("world_size", "zero", "weight_and_state_shards"),
    [
        (2, {"mics_shard_size": 1}, (1, 1)),
        (2, {"mics_shard_size": 2, "zero_hpz_partition_size": 1}, (2, 2)),
        (4, {"mics_shard_size": 2}, (2, 2)),
        (4, {"zero_hpz_partition_size": 2}, (2, 4)),
    ],
    ids=str,
)
def test_hybrid_layouts_give_the_same_norm_and_weights(world_size, zero, weight_and_state_shards):
    assert run_ranks(world_size, _hybrid, zero) == [weight_and_state_shards] * world_size


def _variations(stage):
    for settings in ({"shardwise": {"rank_agreement": False}}, {"shardwise": {"fused_step": False}}):
        assert_trains_like_twin(seeded(Mlp), config_for(stage, 2, **settings), make_optimizer=adamw)
    assert_trains_like_twin(seeded(Mlp), config_for(stage, zero={"reduce_bucket_size": 5e8, **SMALL_STAY_WHOLE}))
    assert_trains_like_twin(
        seeded(Mlp).double(), config_for(stage), lambda m, r, b: m(inputs(r, b).double()).square().mean(), adamw
    )
    twin = Twin(seeded(Mlp))
    twin.assert_matches(engine_for(seeded(Mlp, seed=dist.get_rank()), config_for(stage)), atol=0)


@pytest.mark.parametrize("stage", STAGES)
def test_switches_float64_and_ranks_seeded_differently(stage):
    run_ranks(2, _variations, stage)


def _stored_elements(stage):
    """Per parameter, after a backward in the middle of a window: weights, gradients and optimizer state."""
    model = nn.Sequential(*(nn.Linear(48, 48, bias=False) for _ in range(4)))
    engine = engine_for(model, config_for(stage, 2), adamw)
    for _ in range(3):
        engine.backward(engine(torch.ones(48)).sum())
        engine.step()
    buffers, total = engine._sharded.buffers, 4 * 48 * 48
    gradients = [part for b in buffers for part in (b.gradients._local, b.gradients.reduced) if part is not None]
    gradients += [part for buffer in buffers for part in buffer.gradients._borrowed.values()]
    return (
        sum(buffer.weights.shard.numel() for buffer in buffers) / total,
        sum(part.numel() for part in gradients) / total,
        sum(stored(state["exp_avg"]).numel() for state in engine.optimizer.state.values()) / total,
    )


@pytest.mark.parametrize(
    ("stage", "shares"), [(0, (1, 1, 1)), (1, (1, 1, 0.5)), (2, (1, 0.5, 0.5)), (3, (0.5, 0.5, 0.5))]
)
def test_each_stage_shards_what_it_promises(stage, shares):
    assert run_ranks(2, _stored_elements, stage) == [shares] * 2


def _reductions_before_backward_ends(stage):
    model = seeded(Mlp)
    engine = engine_for(model, config_for(stage))

    def mark(_):
        with torch.profiler.record_function("first layer"):
            pass

    model.first.weight.register_hook(mark)
    ranges = profiled_ranges(lambda: train_step(engine, plain_loss, 0))
    return {name for name in ranges[: ranges.index("first layer")] if name.startswith("reduce:blocks")}


@pytest.mark.parametrize("stage", STAGES)
def test_reduction_overlaps_backward(stage):
    assert run_ranks(2, _reductions_before_backward_ends, stage)[0] == {f"reduce:blocks.{n}" for n in range(3)}

"""A sharded Cell against one plain MindSpore process."""

import functools

import mindspore as ms
import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from twin import STAGES, at_every_stage, gathered_units

from cells.plain import Transformer, assert_same, engine_for, seeded, token_loss, train, train_plainly, weights_of


@functools.cache
def _expected(optimizer="SGD", **options):
    return train_plainly(seeded(Transformer), optimizer=optimizer, **options)


def _train(stage, optimizer="SGD", settings=None):
    # Only rank 0 has the oracle's weights, and all must start from them.
    engine = engine_for(seeded(Transformer, seed=dist.get_rank()), stage, optimizer, **settings or {})
    result = train(engine)
    assert gathered_units(engine) == []
    assert engine.module.head.weight is engine.module.embed.embedding_table
    np.testing.assert_equal(weights_of(engine.module), result[0])  # the Cell computes with what is saved
    return result


@pytest.mark.parametrize(("optimizer", "ranks"), [("SGD", 2), ("AdamW", 2), ("SGD", 1), ("SGD", 3)])
def test_every_stage_matches_one_process(optimizer, ranks):
    expected = _expected(optimizer, ranks=ranks)
    for rank, results in enumerate(at_every_stage(_train, optimizer, world_size=ranks)):
        gaps = [max(np.abs(found[name] - expected[0][name]).max() for name in found) for found, _ in results]
        print(f"{optimizer}, rank {rank} of {ranks}: largest difference by stage", *(f"{gap:.1e}" for gap in gaps))
        for result in results:
            assert_same(result, expected)


def test_accumulation_and_clipping():
    expected = _expected(accumulation=3, clip=0.2)
    assert min(expected[1]) > 0.2
    for result in at_every_stage(_train, "SGD", {"accumulation": 3, "gradient_clipping": 0.2})[1]:
        assert_same(result, expected)


def _train_each(layouts):
    return [_train(stage, "SGD", {"zero": zero, "accumulation": 2}) for stage, zero in layouts]


def test_hybrid_sharding_on_four_ranks():
    layouts = [(3, {"mics_shard_size": 2}), (2, {"mics_shard_size": 2}), (3, {"zero_hpz_partition_size": 2})]
    for results in run_ranks(4, _train_each, layouts):
        for result in results:
            assert_same(result, _expected(ranks=4, accumulation=2))


def test_offload_and_the_stage_3_sizes(tmp_path):
    disk = {"device": "nvme", "nvme_path": str(tmp_path)}
    layouts = [
        (3, {"offload_optimizer": disk, "offload_param": disk}),
        (2, {"offload_optimizer": {"device": "cpu"}}),
        (3, {"stage3_param_persistence_threshold": 50, "stage3_max_reuse_distance": 10**9}),
        (3, {"stage3_prefetch_bucket_size": 0}),
    ]
    for result in run_ranks(2, _train_each, layouts)[1]:
        assert_same(result, _expected(ranks=2, accumulation=2))


def _train_in_fp16(stage):
    engine = engine_for(seeded(Transformer), stage, fp16={"enabled": True, "initial_scale_power": 10, "hysteresis": 1})
    before = weights_of(engine.module)
    assert {values.dtype for values in before.values()} == {np.dtype("float16")}
    engine.forward_backward(lambda: token_loss(engine, 0, 0) * (1e6 if dist.get_rank() == 1 else 1))
    engine.step()
    assert (engine.was_step_applied(), engine.skipped_steps, engine.optimizer.cur_scale) == (False, 1, 512)
    np.testing.assert_equal(weights_of(engine.module), before)
    result = train(engine)
    assert engine.skipped_steps == 1
    assert result[0]["head.weight"].dtype == np.float32
    return result


def test_fp16_skips_on_all_ranks_when_one_overflows_and_then_follows_fp32():
    start, expected = weights_of(seeded(Transformer)), _expected()
    assert np.abs(expected[0]["blocks.2.out.bias"] - start["blocks.2.out.bias"]).max() > 0.01
    for results in at_every_stage(_train_in_fp16):
        for result in results:
            assert_same(result, expected, atol=1e-3, norm_rtol=5e-3)  # fp16 has 11 bits


def _routed_loss(model, rank, batch):
    return token_loss(model, rank, batch, route=[[0, 1, 2, 1], [2, 0]][(rank + batch) % 2])


def _train_on_routes(stage):
    return train(engine_for(seeded(Transformer), stage), _routed_loss)


def test_ranks_that_take_different_routes():
    expected = train_plainly(seeded(Transformer), _routed_loss)
    for result in at_every_stage(_train_on_routes)[1]:
        assert_same(result, expected)


def _skip_a_block(stage):
    engine = engine_for(seeded(Transformer), stage, "AdamW")
    before = weights_of(engine.module)
    after, _ = train(engine, functools.partial(token_loss, route=[0, 1]))
    return {name for name in before if np.array_equal(before[name], after[name])}


def test_frozen_and_unused_parameters_do_not_decay():
    unused = {name for name in weights_of(Transformer()) if name.startswith("blocks.2.")}
    for unchanged in at_every_stage(_skip_a_block)[0]:
        assert unchanged == {*unused, "blocks.1.out.weight", "blocks.0.norm2.gamma"}


def _train_groups():
    cell = seeded(Transformer)
    groups = [{"params": cell.blocks[0].trainable_params(), "lr": 0.0}, {"params": cell.blocks[2].get_parameters()}]
    options = {"model_parameters": groups, "optimizer": lambda groups: torch.optim.SGD(groups, lr=0.1)}
    before = weights_of(cell)
    engine = engine_for(cell, 3, options=options)
    after, _ = train(engine)
    return engine.get_lr(), {name for name in before if not np.array_equal(before[name], after[name])}


def test_groups_of_mindspore_parameters_reach_a_torch_optimizer():
    rates, changed = run_ranks(2, _train_groups)[0]
    assert rates == [0.0, 0.1]
    assert changed == {name for name in weights_of(Transformer()) if name.startswith("blocks.2.")}


def _train_and_save(folder):
    for stage in STAGES:
        engine = engine_for(seeded(Transformer), stage, "AdamW", accumulation=3)
        train(engine, _loss_of_six, range(2))
        engine.save_checkpoint(folder / str(stage), client_state={"stage": stage})


def _loss_of_six(model, rank, batch, ranks=None):
    """Six micro-batches a step, however they are spread."""
    return token_loss(model, 0, batch * (ranks or dist.get_world_size()) + rank)


def _resume(stage, folder):
    engine = engine_for(seeded(Transformer, seed=5), stage, "AdamW", accumulation=2)
    assert engine.load_checkpoint(folder / str(3 - stage))[1]["stage"] == 3 - stage
    return train(engine, _loss_of_six, range(engine.global_steps, 4))


def test_a_checkpoint_resumes_on_another_rank_count_and_stage(tmp_path):
    run_ranks(2, _train_and_save, tmp_path)
    loss_of = functools.partial(_loss_of_six, ranks=1)
    expected = train_plainly(seeded(Transformer), loss_of, "AdamW", ranks=1, steps=4, accumulation=6)
    for results in at_every_stage(_resume, tmp_path, world_size=3):
        for result in results:
            assert len(result[1]) == 2
            assert_same(result, expected)


def _draw():
    return ms.ops.dropout(ms.ops.ones(64)).tolist(), ms.ops.randn(3).tolist(), ms.initial_seed()


def _draw_after_saving(folder):
    ms.set_seed(1 + dist.get_rank())
    ms.manual_seed(5 + dist.get_rank())
    engine = engine_for(ms.nn.Dense(2, 2), 3)
    before = _draw()
    engine.save_checkpoint(folder)
    return before, _draw()


def _draw_after_loading(folder):
    engine_for(ms.nn.Dense(2, 2), 3).load_checkpoint(folder)
    return _draw()


def test_each_rank_resumes_its_random_numbers(tmp_path):
    before, after = zip(*run_ranks(2, _draw_after_saving, tmp_path), strict=True)
    assert before[0] != after[0] != after[1]
    assert run_ranks(2, _draw_after_loading, tmp_path) == list(after)


def _save_with_mindspore(stage, folder):
    engine, path = engine_for(seeded(Transformer), stage), str(folder / f"{stage}-{dist.get_rank()}.ckpt")
    result = train(engine)
    ms.save_checkpoint(engine.module, path)
    plain = Transformer()
    ms.load_param_into_net(plain, ms.load_checkpoint(path))
    np.testing.assert_equal(weights_of(plain), result[0])

    engine = engine_for(seeded(Transformer, seed=7), stage)
    engine.module.load_state_dict(seeded(Transformer).state_dict())
    return train(engine)


def test_mindspore_can_save_and_load_the_weights(tmp_path):
    for result in at_every_stage(_save_with_mindspore, tmp_path)[0]:
        assert_same(result, _expected(ranks=2))


def _unfrozen(stage):
    cell = seeded(Transformer)
    for weight in (frozen := cell.trainable_params()[::2]):
        weight.requires_grad = False
    engine = engine_for(cell, stage)
    for weight in frozen:
        weight.requires_grad = True
    return train(engine)


def test_parameters_can_be_unfrozen_after_initialize():
    for results in at_every_stage(_unfrozen):
        for result in results:
            assert_same(result, _expected())

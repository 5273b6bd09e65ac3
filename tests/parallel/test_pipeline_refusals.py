"""What a pipeline refuses, how it fails, and its plain arithmetic."""

import itertools

import pytest
import torch
import torch.distributed as dist
from pipelines import Block, Job, layers, loss_fn, micro_batch
from ranks import run_ranks
from torch import nn
from twin import Mlp, config_for, sgd

import shardwise
from shardwise import ConfigError, LayerSpec, PipelineModule, RankLostError, RankMismatchError, UsageError
from shardwise.integrations.alias.pipelines import PipeDataParallelTopology, PipeModelDataParallelTopology
from shardwise.parallel.pipeline.partition import balanced, partition
from shardwise.parallel.pipeline.schedule import training_ticks


def test_layers_are_balanced_by_each_method():
    specs = [LayerSpec(nn.Embedding, 90, 6), *(LayerSpec(Block) for _ in range(4)), torch.tanh, nn.Tanh()]
    assert partition(specs, 2, "uniform") == [0, 4, 7]
    assert partition(specs, 2, "parameters") == [0, 2, 7]
    assert partition(specs, 2, "type:^block") == [0, 3, 7]
    assert balanced([9, 0, 0], 3) == [0, 1, 2, 3]


@pytest.mark.parametrize(("stages", "count"), [(2, 1), (3, 2), (4, 9)])
def test_1f1b_keeps_one_micro_batch_for_each_later_stage(stages, count):
    for stage in range(stages):
        passes = [tick.work for tick in training_ticks("1F1B", range(stages), count, stage) if tick.work]
        assert sorted(passes) == [(stage, number, way) for number in range(count) for way in (False, True)]
        held = max(itertools.accumulate(-1 if each.is_backward else 1 for each in passes))
        assert held == (count if count < stages else stages - stage)


def _start(model, count=2, mpu=None, **settings):
    return shardwise.initialize(model=model, optimizer=sgd, mpu=mpu, config=config_for(1, count, **settings))[0]


def _refusals():
    for message, arguments in {
        "needs num_stages or topology": {},
        "num_stages 3 does not divide the 2 rank": {"num_stages": 3},
        "cannot be cut into 8 parts": {"num_stages": 2, "chunks_per_stage": 4},
        "partition_method must be": {"num_stages": 2, "partition_method": "profile"},
        "matches none of": {"num_stages": 2, "partition_method": "type:conv"},
        "tensor_parallel section": {"topology": PipeModelDataParallelTopology(1, 2, 1)},
    }.items():
        with pytest.raises(ConfigError, match=message):
            PipelineModule(layers(), **arguments)
    plain, looped = (PipelineModule(layers(), 2, chunks_per_stage=chunks) for chunks in (1, 2))
    half_frozen = PipelineModule(layers(), topology=PipeDataParallelTopology(2, 1))
    half_frozen.tied_modules.requires_grad_(dist.get_rank() == 0)
    for message, (model, settings) in {
        "pipeline.stages is 2, but the model is no PipelineModule": (Mlp(), {"pipeline": {"stages": 2}}),
        "pipeline.stages is 1, but the model has num_stages 2": (plain, {"pipeline": {"stages": 1}}),
        "must be the whole model": (nn.Sequential(plain), {}),
        "DualPipeV needs a PipelineModule that is built with v_shape": (plain, {"pipeline": {"schedule": "dualpipev"}}),
        "GPipe needs a PipelineModule that is built with neither": (looped, {"pipeline": {"schedule": "GPipe"}}),
        "Interleaved1F1B cannot run gradient_accumulation_steps 5": (looped, {"count": 5}),
        "stage 1 has no parameters": (PipelineModule([Block(), nn.Tanh()], 2), {}),
        "share tied_modules.words.weight must keep it alike": (half_frozen, {}),
    }.items():
        with pytest.raises(ConfigError, match=message):
            _start(model, **settings)
    with pytest.raises(RankMismatchError, match="ranks differ in their pipeline"):
        _start(PipelineModule(layers(), 2, partition_method=["uniform", "type:embedding"][dist.get_rank()]))
    with pytest.raises(UsageError, match="needs a PipelineModule"):
        _start(Mlp()).train_batch()

    job = Job(2, 1, pipeline={"stages": "auto", "pipe_partitioned": True})
    engine, batches = job.engine, [micro_batch(0, number) for number in range(3)]
    for call in (lambda: engine(batches[0][0]), lambda: engine.backward(torch.ones(())), engine.step, engine.flush):
        with pytest.raises(UsageError, match="call train_batch or eval_batch"):
            call()
    with pytest.raises(UsageError, match="needs data_iter on the first and last stages"):
        engine.train_batch()
    with pytest.raises(UsageError, match="pass iter"):
        engine.train_batch(batches)
    with pytest.raises(StopIteration, match="rank 1 has fewer"):
        engine.train_batch(iter(batches[dist.get_rank() :]))
    with pytest.raises(RankMismatchError, match=r"rank 0: in train_batch.*rank 1: in eval_batch"):
        [engine.train_batch, engine.eval_batch][dist.get_rank()](iter(batches))
    job.assert_trains_alike()

    job = Job(
        2, 1, module={"loss_fn": lambda *pair: loss_fn(*pair) * torch.nan}, shardwise={"max_consecutive_skips": 1}
    )
    with pytest.raises(shardwise.NonFiniteGradientsError, match=r"already non-finite on rank\(s\) 1"):
        job.engine.train_batch(iter(batches))


def test_refusals_reach_every_rank_and_leave_it_able_to_go_on():
    run_ranks(2, _refusals)


def _error_of(job):
    """Every rank stays alive afterwards, so no wait is ended by an exit."""
    with pytest.raises((RuntimeError, shardwise.ShardwiseError)) as caught:
        job.engine.train_batch(job.next_batches()[0])
    dist.barrier()
    return caught.type, str(caught.value)


def _fail(*_):
    raise RuntimeError("a layer has failed")


def _one_rank_fails():
    job = Job(2, 3)
    job.assert_trains_alike(steps=1)
    if dist.get_rank() == 3:
        job.module.get_submodule("4").register_forward_hook(_fail)
    return _error_of(job)[0]


def test_a_failure_on_one_rank_ends_the_waits_of_all():
    assert run_ranks(4, _one_rank_fails) == [RankLostError] * 3 + [RuntimeError]


def _one_stage_stalls():
    job = Job(2, 0, shardwise={"timeout_seconds": 5})
    if dist.get_rank() == 0:
        return _error_of(job)
    job.module.get_submodule("4").register_forward_hook(lambda *_: dist.barrier() or _fail())
    with pytest.raises(RuntimeError, match="a layer has failed"):
        job.engine.train_batch(job.next_batches()[0])
    return None


def test_the_timeout_covers_a_wait_for_another_stage():
    kind, message = run_ranks(2, _one_stage_stalls)[0]
    assert kind is RankLostError and "rank 1 did not answer rank 0 within 5 s" in message and "<lambda>" in message


def _tied_copies_part(zero, how):
    job = Job(2, zero)
    job.assert_trains_alike(steps=1)
    weight = job.module.tied_modules["words"].weight
    with torch.no_grad():
        for tensor in (weight, job.twin.model.tied_modules["words"].weight):
            tensor.mul_(0.9)
    job.assert_trains_alike(steps=1)
    if job.engine.is_last_stage() and how == "edit":
        weight.data.add_(1)
    elif job.engine.is_last_stage():
        job.engine.optimizer.param_groups[0]["lr"] = 1.0
    return _error_of(job)[1]


@pytest.mark.parametrize(
    ("zero", "how", "message"),
    [(1, "edit", "written different values"), (3, "edit", "written different values"), (2, "rate", "differently")],
)
def test_tied_copies_cannot_part_in_silence(zero, how, message):
    assert any(message in error for error in run_ranks(4, _tied_copies_part, zero, how))

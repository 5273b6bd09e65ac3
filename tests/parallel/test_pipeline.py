"""A pipeline trains as one plain process does."""

import contextlib
import copy
import io
import math
import runpy
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from pipelines import WIDTH, WORDS, Block, Job, Plain, head, layers, loss_fn, micro_batch
from ranks import run_ranks
from torch import nn
from twin import STAGES, adamw, config_for, gathered_units, sgd

import shardwise
from shardwise import LayerSpec, PipelineModule, TiedLayerSpec

FP16 = {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}


def _beside_data_parallelism():
    for zero in STAGES:
        job = Job(2, zero)
        own = {name.split(".")[0] for name, _ in job.module.named_parameters()}
        assert own == {"tied_modules", *[("1", "2", "3"), ("4",)][dist.get_rank() // 2]}
        job.assert_trains_alike()
        job.assert_ties_are_equal()
        engine = job.engine
        assert (engine.global_rank, engine.world_size, engine.dp_world_size) == (dist.get_rank(), 4, 2)
        assert (engine.global_steps, engine.micro_steps, engine.global_samples) == (2, 6, 48)
        assert gathered_units(engine) == []
        job.assert_evaluates_alike()

        job = Job(2, zero, fp16=FP16)
        job.assert_skips_an_overflow(rank=zero)
        job.assert_trains_alike(tolerance=2e-3)
        job.assert_ties_are_equal()
    for zero, settings, tolerance in (
        (3, {"shardwise": {"recompute_activations": True}}, 1e-5),
        (3, {"zero_options": {"offload_optimizer": {"device": "cpu"}, "stage3_param_persistence_threshold": 20}}, 1e-5),
        (2, {"pipeline": {"activation_checkpoint_interval": 2}, "optimizer": adamw}, 1e-5),
        (1, {"bf16": {"enabled": True}}, 2e-2),
        (1, {"shardwise": {"rank_agreement": False}}, 1e-5),
    ):
        job = Job(2, zero, **settings)
        job.assert_trains_alike(tolerance=tolerance)
        job.assert_ties_are_equal()


def test_two_stages_beside_data_parallelism_match_the_twin_at_every_zero_stage():
    run_ranks(4, _beside_data_parallelism)


def _tied_thrice():
    again = TiedLayerSpec("block", Block)
    return [*layers(2)[:-2], again, LayerSpec(Block), again, LayerSpec(Block), again, *layers(0)[-2:]]


def _schedules():
    looped, v_shaped = {"chunks_per_stage": 2}, {"v_shape": True}
    for stages, zero, count, schedule, module in (
        (4, 0, 5, None, {}),
        (4, 1, 2, "1f1b", {}),
        (4, 3, 1, "GPipe", {}),
        (2, 3, 3, "GPipe", {}),
        (2, 1, 4, "Interleaved1F1B", looped),
        (4, 2, 4, None, looped),
        (2, 0, 3, "LoopedBFS", looped),
        (2, 2, 2, "InterleavedZeroBubble", looped),
        (2, 3, 4, None, v_shaped),
        (4, 0, 3, "ZBVZeroBubble", v_shaped),
        (1, 3, 2, None, {}),
        (1, 1, 2, None, looped),
    ):
        job = Job(stages, zero, _tied_thrice, count, module, pipeline={"schedule": schedule})
        job.assert_trains_alike()
        job.assert_ties_are_equal()
        assert job.engine.global_samples == 2 * job.engine.train_batch_size()
        job.assert_evaluates_alike()


def test_every_schedule_matches_the_twin():
    run_ranks(4, _schedules)


class _Attending(Block):
    def __init__(self):
        super().__init__()
        self.attention = shardwise.sequence_parallel(nn.functional.scaled_dot_product_attention)

    def forward(self, x):
        heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
        return super().forward(x + self.attention(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2))


def _with_sequences():
    def even(data_rank, number):
        return tuple(tensor.repeat(1, 2) for tensor in micro_batch(data_rank, number))

    for zero in (1, 3):
        job = Job(2, zero, lambda: layers(block=_Attending), data=even, sequence_parallel_size=2)
        cut = job.engine.sequence_group.cut
        job.engine.set_batch_fn(lambda batch, cut=cut: tuple(map(cut, batch)))
        job.assert_trains_alike()


def test_a_pipeline_combines_with_sequence_parallelism():
    run_ranks(4, _with_sequences)


class _Spread(nn.Module):
    """Hands on what real models do: masks, numbers, and results that nothing uses."""

    def __init__(self):
        super().__init__()
        self.used, self.unused = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)

    def forward(self, x):
        return self.used(x).transpose(0, 1), x.sum(-1) > 0, None, {"scale": 0.5, "idle": self.unused(x), "skip": [x]}


class _Join(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, inputs):
        x, mask, _, more = inputs
        return self.linear(x.relu_().transpose(0, 1) * mask[..., None] * more["scale"]) + more["skip"][0]


class _Noisy(nn.Embedding):
    def __init__(self):
        super().__init__(WORDS, WIDTH)
        self.register_buffer("noise", torch.rand(WIDTH))

    def forward(self, tokens):
        return super().forward(tokens) + self.noise


def _any_layers():
    def nested():
        noisy_head = TiedLayerSpec("words", _Noisy, forward_fn=lambda module, x: head(module, x * module.noise))
        return [TiedLayerSpec("words", _Noisy), LayerSpec(_Spread), LayerSpec(_Join), noisy_head]

    def ready_made():
        first, last = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        last.weight = first.weight
        return [first, Block(), Block(), last]

    def frozen_start():
        return [nn.Embedding(WORDS, WIDTH).requires_grad_(False), torch.tanh, Block(), nn.Linear(WIDTH, WORDS)]

    def unused_copy():
        return [
            *layers(2)[:-1],
            TiedLayerSpec("words", nn.Embedding, WORDS, WIDTH, forward_fn=lambda _, x: x),
            nn.Linear(WIDTH, WORDS),
        ]

    for zero in (0, 3):
        for specs in (nested, ready_made, frozen_start, unused_copy):
            Job(2, zero, specs).assert_trains_alike()

    module = PipelineModule(frozen_start(), 2, loss_fn=loss_fn, partition_method="uniform")
    trained = [tensor for tensor in module.parameters() if tensor.requires_grad]
    engine = shardwise.initialize(model=module, model_parameters=trained, optimizer=sgd, config=config_for(1))[0]
    first, second = (engine.train_batch(iter([micro_batch(0, 0)])) for _ in range(2))
    assert second < first


def _recomputes():
    for settings, expected in (({}, 3), ({"shardwise": {"recompute_activations": True}}, 6)):
        job, calls = Job(2, 1, **settings), []
        job.module.get_submodule("14"[dist.get_rank()]).register_forward_pre_hook(lambda *_, seen=calls: seen.append(1))
        job.assert_trains_alike(steps=1)
        assert len(calls) == expected


def _seeded_layers():
    losses = []
    for stages, interval in ((1, 0), (2, 0), (2, 2)):
        specs = [*layers(2)[:-2], nn.Dropout(), LayerSpec(Block), nn.Dropout(), *layers(0)[-2:]]
        module = PipelineModule(
            specs, stages, loss_fn=loss_fn, seed_layers=True, activation_checkpoint_interval=interval
        )
        engine = shardwise.initialize(model=module, optimizer=sgd, config=config_for(0, 2))[0]
        batches = (micro_batch(0, number) for number in range(6))
        losses.append(torch.stack([engine.train_batch(batches) for _ in range(3)]))
    torch.testing.assert_close(losses[1:], [losses[0]] * 2)


def _builds_only_its_own():
    built = []

    class Counted(Block):
        def __init__(self):
            super().__init__()
            built.append(self.up.weight.device.type)

    module = PipelineModule([LayerSpec(Counted) for _ in range(6)], 2)
    assert built.count("cpu") == 3 and module.parts == [0, 3, 6]


def _evaluation():
    job = Job(2, 3)
    engine, is_last = job.engine, dist.get_rank() == 1
    assert (engine.is_first_stage(), engine.is_last_stage()) == (not is_last, is_last)
    assert (engine.grid.get_pipe_parallel_rank(), engine.grid.get_data_parallel_rank()) == (dist.get_rank(), 0)
    batches = [micro_batch(0, number) for number in range(7)]
    with torch.no_grad():
        outputs = [job.twin.model(inputs) for inputs, _ in batches]
        losses = [job.plain_loss([batch]) for batch in batches]
    for options, expected in (
        ({"num_micro_batches": 7}, (sum(losses) / 7,) * 2),
        ({"bcast_loss": False}, (None, sum(losses[:3]) / 3)),
        ({"reduce_output": None}, (None, losses[:3])),
        ({"reduce_output": None, "compute_loss": False}, (None, outputs[:3])),
        ({"return_logits": True, "num_micro_batches": 1}, ((losses[0], None), (losses[0], outputs[0]))),
    ):
        torch.testing.assert_close(engine.eval_batch(iter(batches), **options), expected[is_last])
    assert not job.module.training
    engine.set_train_batch_size(20)
    job.assert_trains_alike()
    assert job.module.training and engine.micro_steps == 10


def _own_loader():
    samples = [tuple(tensor[0, :3] for tensor in micro_batch(0, number)) for number in range(12)]
    module, seen = PipelineModule(layers(), 2, loss_fn=loss_fn), []
    engine = shardwise.initialize(model=module, optimizer=sgd, training_data=samples, config=config_for(1, 2))[0]
    engine.set_batch_fn(lambda batch: seen.append(batch[0]) or batch)
    assert all(math.isfinite(engine.train_batch()) for _ in range(3))
    both = [None, None]
    dist.all_gather_object(both, torch.cat(seen).tolist())
    assert both[0] == both[1] and sorted(both[0]) == sorted(2 * [inputs.tolist() for inputs, _ in samples])


def _state_dicts():
    job = Job(2, 3)
    other = copy.deepcopy(Plain(layers()).state_dict())
    dist.broadcast_object_list(held := [other])
    shardwise.load_full_state_dict(job.module, held[0])
    job.twin.model.load_state_dict(held[0])
    job.assert_trains_alike()
    on_first = shardwise.full_state_dict(job.module, rank0_only=True)
    assert set(on_first) == (set() if dist.get_rank() else set(other))
    del other["4.up.bias"]
    with pytest.raises(shardwise.UsageError, match=r"missing \['4.up.bias'\], unexpected \['9.bias'\]"):
        shardwise.load_full_state_dict(job.module, other | {"9.bias": torch.zeros(1)})


def _large_tied_table():
    """Its gradient is kept as rows on the first stage, and is summed in several pieces."""
    table = (nn.Embedding, 800_000, WIDTH)
    specs = [TiedLayerSpec("words", *table), *layers(2)[1:-1], TiedLayerSpec("words", *table, forward_fn=_every_nth)]
    job = Job(2, 1, lambda: specs, count=2)
    job.assert_trains_alike(steps=1)
    job.assert_ties_are_equal()


def _every_nth(embedding, x):
    return x @ embedding.weight[::40_000].T


def _one_stage_asks_to_save(folder):
    saving = {"auto_save": {"path": str(folder), "on_signals": True}}
    job, printed = Job(2, 1, shardwise=saving, steps_per_print=1), io.StringIO()
    with contextlib.redirect_stdout(printed):
        job.assert_trains_alike(steps=1)
        if job.engine.is_last_stage():
            signal.raise_signal(signal.SIGUSR1)
        job.assert_trains_alike(steps=2)
    assert [path.name for path in folder.glob("global_step*")] == ["global_step2"]
    assert printed.getvalue().count("tokens/s") == (0 if dist.get_rank() else 3)


def _example():
    example = Path(__file__).parents[2] / "examples" / "pipeline_parallel.py"
    assert runpy.run_path(str(example))["loss"] < 1  # it starts above 5


def _on_two_ranks(folder):
    for check in (
        _any_layers,
        _recomputes,
        _seeded_layers,
        _builds_only_its_own,
        _evaluation,
        _own_loader,
        _state_dicts,
        _large_tied_table,
        _example,
    ):
        check()
    _one_stage_asks_to_save(folder)


def test_what_scripts_do_with_a_pipeline(tmp_path):
    run_ranks(2, _on_two_ranks, tmp_path)

"""The order of gathers, read from real profiler traces, and the scheduler on a transport that hides no race."""

import contextlib
import io
import json
import os
import random
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from random_models import random_case
from ranks import run_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint
from twin import (
    Mlp,
    Twin,
    assert_trains_like_twin,
    at_every_stage,
    config_for,
    engine_for,
    gathered_units,
    inputs,
    plain_loss,
    profiled_ranges,
    seeded,
    train_step,
)

from shardwise.distributed.groups import ProcessGroups
from shardwise.distributed.pool import BufferPool
from shardwise.distributed.streams import Streams, finish
from shardwise.distributed.transports import CollectiveTransport
from shardwise.torch_internals import has_views

BLOCK = 224  # elements, with padding


def warmed_up(zero=None, **settings):
    engine = engine_for(seeded(Mlp, depth=4), config_for(3, zero=zero, **settings))
    train_step(engine, plain_loss, 0)
    return engine


def _ranges(zero):
    engine = warmed_up(zero)
    return profiled_ranges(lambda: train_step(engine, plain_loss, 1))


def test_each_unit_is_unsharded_before_the_next_is_prefetched():
    ranges = run_ranks(2, _ranges, {})[0]
    units = ["first", "blocks.0", "blocks.1", "blocks.2", "blocks.3", "last"]
    expected = []
    for phase, order in (("pre_forward", units), ("pre_backward", units[::-1])):
        for unit, following in zip(order, [*order[1:], None], strict=True):
            expected += [f"{phase} unshard:{unit}"] + [f"{phase} prefetch:{following}"] * bool(following)
    assert [name for name in ranges if name.startswith("pre_")] == ["pre_forward prefetch:first", *expected]
    assert ranges.index("pre_backward prefetch:blocks.1") < ranges.index("reduce:blocks.3") < ranges.index("update")
    assert (ranges.count("reshard:blocks.3"), ranges.count("reshard:last")) == (2, 1)


def test_replicated_parameters_are_never_gathered():
    ranges = run_ranks(2, _ranges, {"stage3_param_persistence_threshold": 100})[0]
    assert {name.partition(":")[2] for name in ranges if name.startswith("pre_")} == {f"blocks.{n}" for n in range(4)}


def _gathered_during_second_block(zero):
    engine, seen = warmed_up(zero), []
    engine.module.blocks[1][0].register_forward_hook(lambda *_: seen.extend(gathered_units(engine)))
    train_step(engine, plain_loss, 1)
    return seen


def _budgets():
    for zero, expected in (
        ({"stage3_prefetch_bucket_size": 0}, "blocks.1"),
        ({}, "blocks.1 blocks.2"),
        ({"stage3_prefetch_bucket_size": 2 * BLOCK}, "blocks.1 blocks.2 blocks.3"),
        ({"stage3_prefetch_bucket_size": 1e9}, "blocks.1 blocks.2 blocks.3 last"),
        ({"stage3_prefetch_bucket_size": 1e9, "stage3_max_live_parameters": 2 * BLOCK}, "blocks.1 blocks.2"),
        ({"stage3_prefetch_bucket_size": 0, "stage3_max_reuse_distance": 7 * BLOCK}, "blocks.0 blocks.1"),
        ({"stage3_prefetch_bucket_size": 0, "stage3_max_reuse_distance": 1e9}, "first blocks.0 blocks.1"),
        ({"stage3_max_reuse_distance": 1e9, "stage3_max_live_parameters": 0}, "blocks.1"),
    ):
        assert _gathered_during_second_block(zero) == expected.split(), zero


def test_the_stage3_sizes_bound_what_is_gathered():
    run_ranks(2, _budgets)


def _gathered_under_checkpoints(reentrant):
    model = seeded(Mlp, depth=8)
    engine, counts = engine_for(model, config_for(3)), []
    for _ in range(2):
        x = model.first(torch.ones(5))
        for block in model.blocks:
            x.register_hook(lambda _: counts.append(len(gathered_units(engine))))
            x = checkpoint(block, x, use_reentrant=reentrant)
        engine.backward(x.sum())
        engine.step()
    return max(counts)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputed_units_are_freed_as_backward_passes_them(reentrant):
    assert max(run_ranks(2, _gathered_under_checkpoints, reentrant)) <= 2


def _buffers_are_reused(stage):
    engine = engine_for(seeded(Mlp), config_for(stage, 2, bf16={"enabled": True, "auto_cast": True}))
    pool = engine._sharded.groups.pool
    for batch in range(4):
        train_step(engine, plain_loss, batch)
    before = {id(buffer): buffer for idle in pool._idle.values() for buffer in idle}
    for batch in range(4):
        train_step(engine, plain_loss, batch)
    assert before
    assert {id(buffer) for idle in pool._idle.values() for buffer in idle} == before.keys()
    assert pool._lent_bytes == 0


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_a_steady_step_allocates_no_buffer_and_returns_all(stage):
    run_ranks(2, _buffers_are_reused, stage)


def _tiny_layers():
    def loss_of(model, rank, batch):
        pick, x = random.Random(10 * batch + rank), model.first(inputs(rank, batch))
        for block in pick.choices(model.blocks, k=30):
            way = pick.choice([None, False, True])
            x = x + (block(x) if way is None else checkpoint(block, x, use_reentrant=way)) / 10
        return model.last(x).square().mean()

    def shuffled(model, rank, batch):
        return (model(inputs(rank, batch), random.Random(10 * batch + rank).sample(range(96), 40)) / 50).square().mean()

    assert_trains_like_twin(seeded(Mlp, depth=96), config_for(3, 2), shuffled)
    assert_trains_like_twin(seeded(Mlp, depth=96), config_for(3), lambda m, *a: loss_of(getattr(m, "module", m), *a))
    engine = engine_for(seeded(Mlp, depth=96), config_for(3))
    train_step(engine, plain_loss, 0)
    ranges = profiled_ranges(lambda: train_step(engine, plain_loss, 1))
    return [sum(name.startswith(kind) for name in ranges) for kind in ("pre_forward prefetch", "reshard", "reduce")]


def test_tiny_layers_share_their_gathers():
    gathers, reshards, reductions = run_ranks(2, _tiny_layers)[0]
    assert gathers == reductions == 7
    assert reshards == 2 * gathers - 1


class SharedGradient(nn.Module):
    """Autograd hands both tables the same memory as their gradient."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(4, 12) for _ in range(2))

    def forward(self, scale):
        return ((self.tables[0].weight.view(-1) + self.tables[1].weight.view(-1)) * scale).sin().sum()


def _gradients_sent_uncopied(stage):
    def loss_of(model, rank, batch):
        return model(1.0 + rank + batch / 4)

    config = config_for(stage, 2, {"reduce_bucket_size": 1})
    engine = engine_for(seeded(SharedGradient), config)
    twin = Twin(seeded(SharedGradient))
    for tensor in twin.model.parameters():
        tensor.grad = torch.zeros_like(tensor)  # or it would add to the shared memory twice
    for batch in range(2):
        train_step(engine, loss_of, batch)
    twin.step(loss_of, range(2))
    twin.assert_matches(engine)
    assert engine._sharded.groups.pool._lent_bytes == 0


def test_a_gradient_that_fills_its_buffer_is_only_read():
    at_every_stage(_gradients_sent_uncopied)


def _large_table(stage):
    def loss_of(model, rank, batch):
        return model(torch.tensor([rank, batch, 4100])).square().mean()

    def build():
        return nn.Sequential(nn.Sequential(nn.Embedding(4101, 1024), nn.Linear(1024, 1024)), nn.Linear(1024, 5200))

    engine, _ = assert_trains_like_twin(seeded(build), config_for(stage), loss_of, steps=2)
    sizes = [size for size, _ in engine._sharded.groups.pool._idle]
    assert ["0.0.weight"] in [[p.name for p in buffer.parameters] for buffer in engine._sharded.buffers]
    return sizes


def test_a_large_table_has_no_second_gradient_buffer():
    assert 4101 * 1024 not in run_ranks(2, _large_table, 2)[0]


def _network_threads():
    def policies():
        tasks = Path("/proc/self/task").iterdir()
        return {task.name: os.sched_getscheduler(int(task.name)) for task in tasks}

    before = policies()
    engine_for(seeded(Mlp), config_for(3))
    after = policies()
    assert all(after.get(task, policy) == policy for task, policy in before.items())
    return list(after.values()).count(os.SCHED_BATCH)


def test_only_our_own_network_threads_are_made_patient():
    # Agreement, gathers, reductions and the side channel. Without names they cannot be told from other threads.
    assert run_ranks(2, _network_threads) == ([0, 0] if torch.__version__.startswith("2.11.") else [4, 4])


class LateTransport:
    """As on a GPU's side stream, the result appears only when it is waited for, and the input is in use until then."""

    def __init__(self, real):
        self._real = real
        self.size, self.index = real.size, real.index

    def gather(self, full):
        copy, own = full.clone(), full.view(self.size, -1)[self.index].clone()
        finish(self._real.gather(copy))
        _poison(full).view(self.size, -1)[self.index] = own
        yield
        assert torch.equal(_bits(full.view(self.size, -1)[self.index]), _bits(own)), "changed while in flight"
        full.copy_(copy)

    def gather_parts(self, full, parts):
        return self._real.gather_parts(full, parts)

    def ends_at_once(self, size):
        return False

    def exchange(self, messages):
        return self._real.exchange(messages)

    def reduce_scatter(self, full, mean):
        sent, result = full.clone(), torch.empty_like(mean)
        finish(self._real.reduce_scatter(full.clone(), result))
        _poison(mean)
        yield
        assert torch.equal(_bits(full), _bits(sent)), "changed while in flight"
        mean.copy_(result)


def _bits(tensor):
    return tensor.view(torch.uint8)


def _poison(buffer):
    _bits(buffer).fill_(0xFF)  # NaN in every floating format
    return buffer


def _on_a_hostile_transport(seeds, collectives):
    connect, give_back = ProcessGroups.transport, BufferPool.give_back

    def transport(self, purpose, groups):
        real = connect(self, purpose, groups)
        if real is None or purpose == "agree":
            return real
        return LateTransport(CollectiveTransport(real._group, self.streams) if collectives else real)

    ProcessGroups.transport = transport
    BufferPool.give_back = lambda self, buffer: give_back(self, buffer if has_views(buffer) else _poison(buffer))
    for seed in seeds:
        random_case(seed)


@pytest.mark.parametrize(("world_size", "collectives"), [(2, False), (4, True)])
def test_random_models_on_a_transport_that_completes_late(world_size, collectives):
    """`collectives` runs the code that NCCL uses."""
    run_ranks(world_size, _on_a_hostile_transport, range(100 * world_size, 100 * world_size + 12), collectives)


def _fp16_mean(value):
    transport = CollectiveTransport(dist.group.WORLD, Streams(torch.device("cpu")))
    mean = torch.empty(1, dtype=torch.float16)
    finish(transport.reduce_scatter(torch.full((4,), value, dtype=torch.float16), mean))
    return mean.item()


@pytest.mark.parametrize("value", [30000.0, 2.0**-23])
def test_a_native_fp16_mean_survives_values_that_dividing_first_or_last_would_lose(value):
    assert run_ranks(4, _fp16_mean, value) == [value] * 4


def _traced(folder):
    engine = warmed_up(
        shardwise={"trace": {"path": str(folder), "first_step": 2, "steps": 2}}, wall_clock_breakdown=True
    )
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        for batch in range(4):
            train_step(engine, plain_loss, batch)
    return printed.getvalue()


def test_the_trace_switch_and_the_breakdown(tmp_path):
    first, second = run_ranks(2, _traced, tmp_path / "traces")
    pattern = r"forward (\S+), backward (\S+), update (\S+), .* waiting on communication (\S+)"
    rows = [list(map(float, row)) for row in re.findall(pattern, first)]
    assert (len(rows), second) == (4, "")
    assert all(0 < waited < sum(phases) for *phases, waited in rows)
    for rank in range(2):
        events = json.loads((tmp_path / "traces" / f"rank{rank}.json").read_text())["traceEvents"]
        names = [event["name"] for event in events if event["ph"] == "X"]
        assert names.count("update") == names.count("pre_forward unshard:blocks.2") == 2

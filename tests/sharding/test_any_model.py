"""Ranks that take different paths, and models that use their weights in unusual ways."""

import copy
import io
import logging.handlers
import types

import pytest
import torch
import torch.distributed as dist
from random_models import random_case, routed
from ranks import run_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint
from twin import (
    Mlp,
    Twin,
    adamw,
    assert_trains_like_twin,
    at_every_stage,
    config_for,
    engine_for,
    gathered_units,
    inputs,
    plain_loss,
    seeded,
    sgd,
    train_step,
)

import shardwise


def _routes(stage, routes):
    loss_of = routed(lambda rank, batch: routes[(rank + batch // 3) % 2])
    for make_optimizer, accumulation in ((sgd, 1), (adamw, 2)):
        assert_trains_like_twin(seeded(Mlp), config_for(stage, accumulation), loss_of, make_optimizer, steps=4)


@pytest.mark.parametrize(
    "routes", [([0, 1, 2], [0, 2]), ([1], [1, 1, 1]), ([0, 1, 2], [2, 1, 0]), ([], [0, 1])], ids=str
)
def test_ranks_take_different_routes(routes):
    at_every_stage(_routes, routes)


class Spare(Mlp):
    def __init__(self):
        super().__init__()
        self.never, self.once = nn.Parameter(torch.ones(7)), nn.Parameter(torch.ones(1))

    def forward(self, x, use):
        return super().forward(x) * (self.once if use else 1)


def _unused(stage):
    loss_of = routed(lambda rank, batch: (rank, batch) in ((1, 1), (0, 9)))
    engine, _ = assert_trains_like_twin(seeded(Spare), config_for(stage, 4), loss_of, adamw)
    assert shardwise.safe_get_full_fp32_param(engine.module.never).tolist() == [1] * 7
    assert shardwise.safe_get_full_optimizer_state(engine.module.never, "exp_avg") is None
    assert shardwise.safe_get_full_optimizer_state(engine.module.once, "step") == 2


def test_an_unused_parameter_gets_no_decay_and_no_step():
    at_every_stage(_unused)


def _uneven_data(stage, accumulation, counts, weighted):
    twin, rank = Twin(seeded(Mlp), adamw), dist.get_rank()
    engine = engine_for(seeded(Mlp), config_for(stage, accumulation), adamw)
    with engine.join():
        for batch in range(counts[rank]):
            engine.optimizer.param_groups[0]["lr"] = 0.01 / (1 + batch // accumulation)
            engine.backward(plain_loss(engine, rank, batch), weight=5 if weighted else None)
            engine.step()
    for step, start in enumerate(range(0, max(counts), accumulation)):
        twin.optimizer.param_groups[0]["lr"] = 0.01 / (1 + step)
        pairs = [(r, b) for r in range(2) for b in range(start, min(start + accumulation, counts[r]))]
        twin.step_on(plain_loss, pairs)
    assert engine.global_steps == step + 1
    twin.assert_matches(engine)


@pytest.mark.parametrize(
    ("accumulation", "counts", "weighted"), [(1, (4, 6), False), (2, (7, 3), False), (2, (0, 3), True)], ids=str
)
def test_join_lets_ranks_run_out_of_data_at_different_times(accumulation, counts, weighted):
    at_every_stage(_uneven_data, accumulation, counts, weighted)


class Tiny(nn.Module):
    """A language model with a tied head."""

    def __init__(self):
        super().__init__()
        self.unrelated = nn.Parameter(torch.ones(3))
        self.embedding = nn.Embedding(23, 6)
        self.blocks = nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 6)])
        self.head = nn.Linear(6, 23, bias=False)
        self.head.weight = self.embedding.weight

    def reset_parameters(self):
        nn.init.ones_(self.unrelated)

    def forward(self, ids):
        return self.head(self.blocks[1](self.blocks[0](self.embedding(ids)).tanh()))

    @torch.no_grad()
    def decode(self, count):
        tokens = [1]
        for _ in range(count):
            tokens.append(int(self.head(self.blocks[0](self.embedding.weight[tokens[-1]])).argmin()))
        return tokens


def next_token_loss(model, rank, batch):
    ids = torch.randint(23, (5,), generator=torch.Generator().manual_seed(10 * batch + rank))
    return nn.functional.cross_entropy(model(ids[:-1]), ids[1:])


def _generation(stage):
    twin, engine = Twin(seeded(Tiny)), engine_for(seeded(Tiny), config_for(stage))
    count = (3, 7)[dist.get_rank()]
    for batch, model in enumerate((engine, engine.module)):
        assert model.decode(count) == twin.model.decode(count)
        if model is engine:
            dist.barrier()  # the rank that stopped early has served the other to the end
        train_step(engine, next_token_loss, batch)
        twin.step(next_token_loss, [batch])
    with engine.join(), torch.inference_mode():
        for _ in range(count):
            engine(torch.tensor([1]))
    dist.barrier()
    train_step(engine, next_token_loss, 2)
    twin.step(next_token_loss, [2])
    twin.assert_matches(engine)


def test_ranks_generate_different_lengths():
    at_every_stage(_generation)


def _ties(stage):
    for device in ("cpu", "meta"):
        with torch.device(device):
            model = seeded(Tiny)
        engine, twin = engine_for(model, config_for(stage), adamw), Twin(Tiny(), adamw)
        twin.model.load_state_dict(shardwise.full_state_dict(model))
        for batch in range(2):
            train_step(engine, next_token_loss, batch)
            twin.step(next_token_loss, [batch])
        twin.assert_matches(engine)
        state = shardwise.full_state_dict(model)
        assert state["head.weight"] is state["embedding.weight"]
        assert shardwise.safe_get_full_optimizer_state(model.head.weight, "step") == 2


def test_tied_weights_are_one_parameter():
    at_every_stage(_ties)


def _changing_order():
    log = logging.handlers.BufferingHandler(100)
    logging.getLogger().addHandler(log)
    model = seeded(Mlp, depth=6)
    config = config_for(3, zero={"stage3_prefetch_bucket_size": 500}, gradient_clipping=0.1)  # or it diverges
    twin, engine = Twin(model, clip=0.1), engine_for(model, config)
    loss_of = routed(lambda _, batch: [number for number in range(6) if number != batch % 6])
    for batch in range(8):
        train_step(engine, loss_of, batch)
        twin.step(loss_of, [batch])
        if batch % 2:
            with torch.no_grad():
                torch.testing.assert_close(engine(inputs(0, 0)), twin.model(inputs(0, 0)))
        assert gathered_units(engine) == []
    twin.assert_matches(engine)
    return log.buffer


def test_a_changing_order_is_quiet_and_leaves_nothing_gathered():
    assert run_ranks(2, _changing_order) == [[], []]


class Recomputed(Mlp):
    def forward(self, x, route, reentrant):
        x = self.first(x)
        for number in route:
            x = x + checkpoint(self.blocks[number], x, use_reentrant=reentrant)
        x = checkpoint(lambda y: self.blocks[2](self.blocks[1](y)), x, use_reentrant=reentrant)
        return self.last(x)


def _checkpointed(stage, reentrant):
    def loss_of(model, rank, batch):
        return sum(model(inputs(rank, batch + 50 * n), [0] * (3 - n * rank), reentrant).square().mean() for n in (0, 1))

    assert_trains_like_twin(seeded(Recomputed), config_for(stage, 2), loss_of)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_shared_block_under_checkpointing_with_two_forwards(reentrant):
    at_every_stage(_checkpointed, reentrant)


class Adapted(nn.Module):
    def __init__(self, base_dtype=torch.float32):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(5).to(base_dtype), requires_grad=False)
        self.codes = nn.Parameter(torch.randint(255, (5,), dtype=torch.uint8), requires_grad=False)
        self.base = nn.Linear(5, 5).to(base_dtype).requires_grad_(False)
        self.down, self.up = nn.Linear(5, 2, bias=False), nn.Linear(2, 5, bias=False)

    def forward(self, x):
        return self.base(x.to(self.scale.dtype) * self.scale).float() + self.up(self.down(x)) * self.codes / 255


class Lora(nn.Module):
    def __init__(self, base_dtype):
        super().__init__()
        self.blocks = nn.ModuleList(Adapted(base_dtype) for _ in range(3))

    def forward(self, x):
        x = checkpoint(self.blocks[0], x, use_reentrant=False)
        return checkpoint(lambda y: self.blocks[2](self.blocks[1](y)), x, use_reentrant=False)


def _lora(stage, base_dtype):
    model = seeded(Lora, base_dtype)
    frozen = {name: tensor.clone() for name, tensor in model.named_parameters() if not tensor.requires_grad}
    config = config_for(stage, shardwise={"cpu_fp32_matmul": False})
    engine, _ = assert_trains_like_twin(model, config, make_optimizer=adamw)
    state = shardwise.full_state_dict(model)
    torch.testing.assert_close({name: state[name] for name in frozen}, frozen, rtol=0, atol=0)
    assert shardwise.safe_get_full_optimizer_state(model.blocks[0].base.weight, "exp_avg") is None
    assert ("sharded" in repr(model.blocks[0].base.weight)) == (stage == 3)
    assert set(engine.module_state_dict(exclude_frozen_parameters=True)) == state.keys() - frozen.keys()


@pytest.mark.parametrize("base_dtype", [torch.float32, torch.bfloat16])
def test_frozen_and_integer_weights_beside_adapters_under_checkpointing(base_dtype):
    at_every_stage(_lora, base_dtype)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).sum(0)


class Secretive(nn.Linear):
    """Returns its result where no hook can find it, and a view of its own weight."""

    def forward(self, x):
        return types.SimpleNamespace(value=super().forward(x), row=self.weight[0])


class Nosy(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.uncalled, self.norm = nn.Linear(5, 6), nn.Linear(6, 6), nn.LayerNorm(6)
        self.attention, self.recurrent = nn.MultiheadAttention(6, 2), nn.GRU(6, 6)
        self.blocks = nn.ModuleList([nn.Sequential(nn.ReLU(inplace=True), nn.Linear(6, 6)), Secretive(6, 6)])
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(6, 6))
        self.sparse = nn.Embedding(4, 6)
        self.cached = [self.uncalled.bias]

    def forward(self, x):
        x = self.blocks[0](self.first(x[None]))[0]
        x += self.sparse(torch.arange(4))
        hidden = self.blocks[1](x)
        x = Scale.apply(hidden.value @ self.uncalled.weight.T + self.cached[0], self.norm.weight)
        x = self.recurrent(self.attention(x, x, x)[0])[0]
        return self.normed(x) * hidden.row


def _nosy(stage):
    def loss_of(model, rank, batch):
        return plain_loss(model, rank, batch) + 0.01 * sum(p.square().sum() for p in model.parameters())

    assert_trains_like_twin(seeded(Nosy), config_for(stage), loss_of)
    twin, model = Twin(seeded(Nosy)), seeded(Nosy)
    model.sparse.sparse = True
    engine = engine_for(model, config_for(stage))
    assert [p.shape for p in model.parameters()] == [p.shape for p in twin.model.parameters()]
    averages = [copy.deepcopy(model), copy.deepcopy(twin.model)]
    for batch in range(2):
        train_step(engine, plain_loss, batch)
        twin.step(plain_loss, [batch])
        for average, source in zip(averages, (model, twin.model), strict=True):
            for kept, current in zip(average.parameters(), source.parameters(), strict=True):
                kept.data.lerp_(current.data, 0.1)
    torch.testing.assert_close(averages[0].state_dict(), averages[1].state_dict())
    torch.testing.assert_close(averages[0](inputs(0, 0)), averages[1](inputs(0, 0)))
    torch.testing.assert_close(model.state_dict(), twin.model.state_dict())


def test_weights_read_from_anywhere_have_their_true_shapes_and_values():
    at_every_stage(_nosy)


def _second_order(stage):
    def loss_of(model, rank, batch):
        x = inputs(rank, batch).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return 0.1 * slope.square().mean()

    assert_trains_like_twin(seeded(Mlp), config_for(stage), loss_of)
    twin, engine = Twin(seeded(Mlp)), engine_for(seeded(Mlp), config_for(stage))
    loss = plain_loss(engine, dist.get_rank(), 0) / 2
    engine.backward(loss, retain_graph=True)
    engine.backward(loss, retain_graph=True)
    engine.step()
    twin.step(plain_loss, [0])
    twin.assert_matches(engine)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        engine.backward(loss)
    saved = io.BytesIO()
    torch.save(engine.module, saved)
    plain = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    torch.testing.assert_close(plain(inputs(0, 0)), twin.model(inputs(0, 0)))


def test_gradient_penalties_retained_graphs_and_pickling():
    at_every_stage(_second_order)


def _random_cases(seeds):
    for seed in seeds:
        random_case(seed)


@pytest.mark.parametrize(
    ("world_size", "seeds"), [(1, range(5)), (2, range(5, 35)), (3, range(35, 50)), (4, range(50, 65))]
)
def test_random_models_routes_and_layouts(world_size, seeds):
    run_ranks(world_size, _random_cases, seeds)

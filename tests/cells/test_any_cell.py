"""Cells that use their weights in unusual ways give the numbers of one plain process too."""

import copy
import dataclasses
import functools
import gc
from unittest import mock

import mindspore as ms
import numpy as np
import pytest
import torch
import torch.distributed as dist
from mindspore import nn, ops
from ranks import run_ranks
from twin import at_every_stage, gathered_units

import shardwise
from cells.plain import assert_same, engine_for, seeded, train, train_plainly, weights_of
from shardwise.sharding.flat_gradients import FlatGradients


class Layer(nn.Cell):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Dense(5, 7), nn.Dense(7, 5)

    def construct(self, x):
        return self.outer(self.inner(x).tanh())


class Net(nn.Cell):
    def __init__(self, layer=Layer):
        super().__init__()
        self.layers = nn.CellList([layer() for _ in range(3)])

    def construct(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x


class ReadsItsChildren(Net):
    def __init__(self):
        super().__init__()
        self.aliases = {"weight": self.layers[1].inner.weight}

    def construct(self, x):
        x = ops.dense(x, self.aliases["weight"]) @ self.layers[2].outer.weight.T
        joined = ops.cat([self.layers[0].outer.bias, self.layers[1].outer.bias])
        return super().construct(x) * self.layers[0].inner.weight[2] + joined[3:8]


class ReadsThemInEveryWay(Net):
    """Each of these reaches a resting parameter by another route through MindSpore."""

    def __init__(self):
        super().__init__()
        self.gain = ms.Parameter(ops.ones(5))

    def construct(self, x):
        first, second, third = (layer.outer.bias for layer in self.layers)
        x = (x * first).add(second) + self.gain / (2 - third) + (self.gain - third)
        x += ops.addn([first, second])
        x[0] = third
        return super().construct(x)


class LeavesALoss(Layer):
    """Backward enters it before it reaches its output."""

    def construct(self, x):
        output = super().construct(x)
        self.extra = self.inner(output).square().mean()
        return output


class CollectsLosses(Net):
    def __init__(self):
        super().__init__(LeavesALoss)

    def construct(self, x):
        return super().construct(x) + sum(layer.extra for layer in self.layers)


class Recomputed(Net):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.layers[0].recompute(use_reentrant=reentrant)
        self.layers[1].inner.weight.requires_grad = False

    def construct(self, x):
        x = ms.recompute(self.layers[1], self.layers[0](x), use_reentrant=self.reentrant)
        return self.layers[2](x)


class OwnBackward(nn.Cell):
    def __init__(self):
        super().__init__()
        self.weight = ms.Parameter(ops.zeros((5, 5)), requires_grad=False)

    def construct(self, x):
        return x @ self.weight

    def bprop(self, x, output, gradient):
        return (2 * gradient @ self.weight.T,)


class WithOwnBackward(Net):
    def __init__(self):
        super().__init__()
        self.layers.append(OwnBackward())


class WritesInForward(Layer):
    def construct(self, x):
        ops.assign(self.inner.weight, ops.stop_gradient(self.inner.weight).clip(-0.1, 0.1))
        return super().construct(x)


def inputs(rank, batch):
    return ms.Tensor(np.random.default_rng(1000 * batch + rank).normal(size=(4, 5)), ms.float32)


def plain_loss(model, rank, batch):
    return (model(inputs(rank, batch)).float() - 1).square().mean()


def penalised_loss(model, rank, batch):
    slope = ms.grad(lambda x: model(x).square().mean())(inputs(rank, batch))
    return plain_loss(model, rank, batch) + slope.square().sum()


def decayed_loss(model, rank, batch):
    return plain_loss(model, rank, batch) + sum(weight.square().sum() for weight in model.trainable_params()) / 10


def hooked_loss(model, rank, batch):
    if (rank, batch) == (0, 0) or (batch == 0 and isinstance(model, shardwise.Engine)):
        model.layers[1].inner.weight.register_hook(lambda gradient: 3 * gradient)
    return plain_loss(model, rank, batch)


CASES = {
    "weights on the right and in older operators": (ReadsThemInEveryWay, plain_loss),
    "a gradient hook is added after initialize": (Net, hooked_loss),
    "a parent reads its children's weights": (ReadsItsChildren, plain_loss),
    "a loss leaves by the side": (CollectsLosses, plain_loss),
    "reentrant recomputation": (functools.partial(Recomputed, True), plain_loss),
    "recomputation by hooks": (functools.partial(Recomputed, False), plain_loss),
    "bprop": (WithOwnBackward, plain_loss),
    "a weight is written in forward": (functools.partial(Net, WritesInForward), plain_loss),
    "gradient penalty": (Net, penalised_loss),
    "the loss reads weights": (Net, decayed_loss),
}


def _train_case(stage, case):
    build, loss_of = CASES[case]
    engine = engine_for(seeded(build), stage)
    result = train(engine, loss_of)
    assert gathered_units(engine) == []
    return result


@pytest.mark.parametrize("case", CASES)
def test_matches_one_process(case):
    build, loss_of = CASES[case]
    expected = train_plainly(seeded(build), loss_of)
    for result in at_every_stage(_train_case, case)[1]:
        assert_same(result, expected)


class Square(nn.Cell):
    """Alone in its buffer and without padding, so that its gradient can be sent as it is."""

    def __init__(self):
        super().__init__()
        self.weight = ms.Parameter(ops.zeros((64, 64)))

    def construct(self, x):
        return x @ self.weight


def _keep_gradients(stage, through_scratch):
    engine = engine_for(nn.SequentialCell([Square() for _ in range(3)]), stage, accumulation=2)
    scratch, kept = ops.zeros((64, 64)), []
    for square in engine.module if through_scratch else ():
        square.weight.register_hook(scratch.copy_)
    add = FlatGradients.add

    def watched(self, index, gradient, factor):
        add(self, index, gradient, factor)
        kept.append((gradient, index in self._borrowed))

    def loss_of(batch):
        return sum(square(ops.ones((1, 64))).sum() * (batch + place) for place, square in enumerate(engine.module))

    with mock.patch.object(FlatGradients, "add", watched):
        for batch in (1, 11):
            engine.forward_backward(loss_of, batch)
            gc.collect()
            [ops.full((64, 64), -1.0).asnumpy() for _ in range(20)]  # takes whatever MindSpore has freed
            engine.step()
    assert stage == 0 or all(as_it_is for _, as_it_is in kept[:3])
    assert [gradient.unique().tolist() for gradient, _ in kept] == [[n / 2] for n in (3, 2, 1, 13, 12, 11)]
    return [weight.unique().item() for weight in shardwise.full_state_dict(engine.module).values()]


@pytest.mark.parametrize("through_scratch", [False, True])
def test_mindspore_neither_frees_nor_overwrites_a_kept_gradient(through_scratch):
    for weights in at_every_stage(_keep_gradients, through_scratch)[0]:
        assert weights == pytest.approx([-0.6, -0.7, -0.8])


class Tiny(Net):
    def __init__(self):
        nn.Cell.__init__(self)
        self.layers = nn.CellList([nn.Dense(5, 5) for _ in range(4)])
        self.spare = nn.CellList([nn.Dense(n, n) for n in [5, *[3] * 22]])  # only a model of many units joins any
        for weight in self.spare.get_parameters():
            weight.requires_grad = False
        self.layers[1].recompute()


def _train_tiny():
    engine = engine_for(seeded(Tiny), 3)
    assert [len(unit.modules) for unit in engine._sharded.units if unit.name.startswith("layers")] == [2, 2]
    return train(engine, plain_loss), gathered_units(engine)


def test_tiny_neighbours_share_a_unit():
    for result, gathered in run_ranks(2, _train_tiny):
        assert_same(result, train_plainly(seeded(Tiny), plain_loss))
        assert gathered == []


def _with_batch_norm():
    return nn.SequentialCell(nn.Dense(5, 6), nn.BatchNorm1d(6), nn.Dense(6, 5))


def _train_batch_norm(stage, folder):
    fp16 = {"enabled": True, "auto_cast": True, "loss_scale": 64}
    engine = engine_for(seeded(_with_batch_norm), stage, fp16=fp16)
    plain = seeded(_with_batch_norm)
    plain(inputs(dist.get_rank(), 0))
    train(engine, plain_loss, range(1))
    norm = engine.module[1]
    assert (engine.module[0].weight.dtype, norm.gamma.dtype, norm.moving_mean.dtype) == (ms.float16, *[ms.float32] * 2)
    np.testing.assert_allclose(norm.moving_mean.asnumpy(), plain[1].moving_mean.asnumpy(), atol=1e-3)

    engine.save_checkpoint(folder / str(stage))
    resumed = engine_for(_with_batch_norm(), stage, fp16=fp16)
    resumed.load_checkpoint(folder / str(stage))
    np.testing.assert_equal(weights_of(resumed.module), weights_of(engine.module))
    assert not engine.eval().module[1].training
    assert engine.train().module[1].training


def test_batch_norm_keeps_each_ranks_statistics_in_fp32(tmp_path):
    at_every_stage(_train_batch_norm, tmp_path)


def _replace_a_buffer():
    cell = Layer()
    cell.register_buffer("seen", ms.Tensor([1.0]))
    engine = engine_for(cell, 0)
    cell.seen.assign_value(ms.Tensor([2.0]))
    state = copy.deepcopy(engine.state_dict())
    cell.seen.assign_value(ms.Tensor([3.0]))
    engine.load_state_dict(state)
    return state["module.seen"].item(), cell.seen.item()


def test_the_engines_state_dict_follows_a_buffer_that_is_replaced():
    assert run_ranks(1, _replace_a_buffer) == [(2, 2)]


@dataclasses.dataclass(frozen=True)
class Batch:
    values: dict
    ids: ms.Tensor


class Movable:
    def __init__(self, *tensors):
        self.tensors = list(tensors)

    def to(self, dtype):
        return Movable(*(tensor.to(dtype) for tensor in self.tensors))


class SeesDtypes(Net):
    def construct(self, batch, extra, movable=None):
        self.seen = [t.dtype for t in (batch.values["x"][0], batch.ids, extra, *movable.tensors)]
        return super().construct(batch.values["x"][0])


def _cast_inputs():
    half, single, whole = ms.float16, ms.float32, ms.int32
    x, ids = inputs(0, 0), ms.Tensor([4097], whole)
    batch, movable = Batch({"x": [x]}, ids), Movable(x, ids)
    engine = engine_for(SeesDtypes(), 3, fp16={"enabled": True, "auto_cast": True})
    assert engine(batch, x, movable=movable).dtype == half
    assert engine.seen == [half, whole, half, half, whole]
    assert (batch.values["x"][0].dtype, movable.tensors[0].dtype) == (single, single)

    kept = {"keep_in_fp32_modules": ["layers.1"]}
    engine = engine_for(SeesDtypes(), 3, fp16={"enabled": True}, data_types=kept, options={"inputs_to_half": ["batch"]})
    assert engine(batch, x, movable).dtype == half
    assert engine.seen == [half, whole, single, single, whole]
    assert [layer.inner.weight.dtype for layer in engine.layers] == [half, single, half]


def test_nested_inputs_are_cast():
    run_ranks(1, _cast_inputs)


def _edit_and_copy(stage):
    engine = engine_for(seeded(Net), stage)
    weight, plain = engine.module.layers[1].inner.weight, seeded(Net)
    assert weight.shape == (7, 5)
    assert weight.tolist() == plain.layers[1].inner.weight.tolist()

    duplicate = copy.deepcopy(engine.module)
    kept = weight.data
    weight.set_data(ops.ones((7, 5)))
    assert shardwise.safe_get_full_fp32_param(weight).eq(1).all()
    engine(inputs(0, 0))
    weight.set_data(kept)  # as after an evaluation with a moving average
    result = train(engine, plain_loss)
    np.testing.assert_equal(duplicate(inputs(0, 0)).asnumpy(), plain(inputs(0, 0)).asnumpy())

    with shardwise.zero.GatheredParameters(weight, modifier_rank=1):
        ops.assign(weight, ops.full((7, 5), float(dist.get_rank()), dtype=ms.float32))
    assert weight.asnumpy().min() == 1
    shardwise.load_full_state_dict(engine.module, {k: torch.tensor(v) for k, v in weights_of(plain).items()})
    return result, train(engine_for(engine.module, 3 - stage), plain_loss)


def test_weights_can_be_read_written_copied_and_sharded_again():
    expected = train_plainly(seeded(Net), plain_loss)
    for results in at_every_stage(_edit_and_copy)[0]:
        for result in results:
            assert_same(result, expected)


def _distilled_loss(teacher, model, rank, batch):
    return (teacher(model(inputs(rank, batch))) - 1).square().mean()


def _train_through_another_engine(stage):
    teacher = engine_for(seeded(Net, seed=1), stage)
    return train(engine_for(seeded(Net), stage), functools.partial(_distilled_loss, teacher))


def test_backward_passes_through_another_engines_cell():
    expected = train_plainly(seeded(Net), functools.partial(_distilled_loss, seeded(Net, seed=1)))
    for result in at_every_stage(_train_through_another_engine)[0]:
        assert_same(result, expected)

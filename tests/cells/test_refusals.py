"""What cannot work with a Cell says why."""

import mindspore as ms
import pytest
import torch
from mindspore import nn
from mindspore.experimental import optim
from ranks import run_ranks

from cells.plain import engine_for, weights_of
from cells.test_any_cell import Layer, Net, inputs, plain_loss
from shardwise import ConfigError, UsageError


class Jitted(Layer):
    @ms.jit
    def construct(self, x):
        return self.inner(x)


def _refuse_at_start():
    cell = Net()
    sgd = nn.SGD(cell.trainable_params())
    before = weights_of(cell)
    for reason, settings in {
        "cannot multiply bfloat16": {"bf16": {"enabled": True}},
        "torch_autocast acts on torch's": {"torch_autocast": {"enabled": True}},
        "compile: a compiled graph": {"compile": {"enabled": True, "backend": "eager"}},
        "cpu_fp32_matmul acts on torch's": {"shardwise": {"cpu_fp32_matmul": True}},
        r"call recompute\(\)": {"shardwise": {"recompute_activations": True}},
        "SGD is MindSpore's": {"options": {"optimizer": sgd}},
        "AdamW is MindSpore's": {"options": {"optimizer": optim.AdamW(cell.trainable_params())}},
        "WarmUpLR is MindSpore's": {"options": {"lr_scheduler": nn.WarmUpLR(0.1, 5)}},
        "order_params": {"options": {"model_parameters": [{"order_params": cell.trainable_params()}]}},
        "not parameters of the model": {"options": {"model_parameters": Net().trainable_params()}},
    }.items():
        with pytest.raises(ConfigError, match=reason):
            engine_for(cell, 3, **settings)
    assert all((values == before[name]).all() for name, values in weights_of(cell).items())
    assert "construct" not in vars(cell)

    for reason, model in {
        "weight is bfloat16": nn.Dense(2, 2, "zeros", "zeros", dtype=ms.bfloat16),
        "layers.0 is compiled": Net(Jitted),
        "optimizer is an optimizer": nn.TrainOneStepCell(cell, sgd),
    }.items():
        with pytest.raises(ConfigError, match=reason):
            engine_for(model, 3)

    with pytest.MonkeyPatch.context() as patch:  # MindSpore does not let a machine without one choose it
        patch.setattr(ms, "get_context", {"mode": ms.PYNATIVE_MODE, "device_target": "Ascend"}.get)
        with pytest.raises(ConfigError, match="device is Ascend"):
            engine_for(cell, 3)
    ms.set_context(mode=ms.GRAPH_MODE)
    with pytest.raises(ConfigError, match="graph mode"):
        engine_for(cell, 3)


def test_what_cannot_work_is_refused_before_the_cell_is_changed():
    run_ranks(2, _refuse_at_start)


@ms.jit
def _jitted_sum(values):
    values[0] = 0
    return values.sum()


def _misuse():
    cell = Net()
    engine = engine_for(cell, 3)
    with pytest.raises(UsageError, match="forward_backward"):
        engine.backward(plain_loss(engine, 0, 0))
    with pytest.raises(UsageError, match=r"one element, not shape \[4, 5\]"):
        engine.forward_backward(engine, inputs(0, 0))
    with pytest.raises(UsageError, match="must be a MindSpore tensor"):
        engine.forward_backward(torch.ones, ())
    with pytest.raises(UsageError, match="inside another"):
        engine.forward_backward(engine.forward_backward, plain_loss, engine, 0, 0)
    with pytest.raises(UsageError, match="cannot be compiled"):
        engine.compile()
    assert _jitted_sum(ms.ops.ones(3)) == 2
    with pytest.raises(UsageError, match="jit was given a trained weight"):
        engine.forward_backward(_jitted_sum, cell.layers[1].inner.bias)
    with pytest.raises(UsageError, match=r"cannot become \[2\]"):
        cell.layers[0].inner.weight.set_data(ms.Tensor([1.0, 2.0]))
    with pytest.raises(UsageError, match="in place of value_and_grad"):
        ms.value_and_grad(lambda: plain_loss(engine, 0, 0), None, cell.trainable_params())()

    engine.forward_backward(plain_loss, engine, 0, 0)
    engine.step()
    assert engine.was_step_applied()


def test_misuse_raises_and_leaves_the_engine_usable():
    run_ranks(2, _misuse)

"""Activation checkpointing and `compile` change no number."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from ranks import run_ranks
from torch import nn
from torch._dynamo.backends.debugging import aot_eager
from twin import STAGES, Mlp, assert_trains_like_twin, config_for, engine_for, inputs, plain_loss, seeded, train_step

import shardwise

RECOMPUTE = {"recompute_activations": True}


def _count_calls(module):
    calls = []
    module.register_forward_pre_hook(lambda module, _: calls.append(module))
    return lambda: calls.count(module)  # the twin is a copy, and shares the hook


class Checkpointed(Mlp):
    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = shardwise.checkpointing.checkpoint(lambda block, debug: debug + block(debug), block, debug=x)
        return self.last(x)


def _llama_loss(model, rank, batch):
    tokens = (inputs(rank, batch).abs() * 5).long() % 20
    return model(tokens, labels=tokens).loss


def _recompute():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 20}
    for stage in STAGES:
        for build, options in ((Checkpointed, {}), (Mlp, RECOMPUTE)):
            calls = _count_calls((model := seeded(build)).blocks[1][0])
            config = config_for(stage, shardwise=options, activation_checkpointing={"cpu_checkpointing": stage > 1})
            assert_trains_like_twin(model, config, steps=2)
            assert calls() == 4
    for on_host in (False, True):
        model = seeded(transformers.LlamaForCausalLM, transformers.LlamaConfig(num_hidden_layers=3, **sizes))
        calls = _count_calls(model.model.layers[0].self_attn)
        config = config_for(3, shardwise=RECOMPUTE, activation_checkpointing={"cpu_checkpointing": on_host})
        assert_trains_like_twin(model, config, _llama_loss, steps=2)
        assert calls() == 4
    with pytest.raises(shardwise.ConfigError, match="finds no blocks"):
        engine_for(nn.Sequential(nn.Sequential(nn.BatchNorm1d(2))), config_for(0, shardwise=RECOMPUTE))


def test_checkpointed_blocks_run_twice_and_train_the_same():
    run_ranks(2, _recompute)


def _configure():
    assert not shardwise.checkpointing.is_configured()
    shardwise.checkpointing.configure(None, deepspeed_config={"activation_checkpointing": {"cpu_checkpointing": True}})
    with ThreadPoolExecutor() as other_thread:  # as backward is, on a GPU
        assert other_thread.submit(shardwise.checkpointing.is_configured).result()


def test_configure_holds_for_every_thread():
    run_ranks(1, _configure)


def _gentle_sgd(parameters):
    """At the usual rate ten blocks diverge, which magnifies rounding."""
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.9)


def _compile():
    # torch.compile causes this warning and hides it, which does not work where warnings are errors.
    warnings.filterwarnings("ignore", "The .grad attribute of a Tensor that is not a leaf")
    runs = []

    def backend(graph, example):
        compiled = aot_eager(graph, example)
        return lambda *args: runs.append(graph) or compiled(*args)

    torch._dynamo.register_backend(backend, "counting")
    on = {"disable": False, "backend": "counting", "fullgraph": True}
    for stage in STAGES:
        runs.clear()
        # At stage 3, more blocks than torch will compile one function for.
        model = seeded(Mlp, depth=10 if stage == 3 else 1)
        engine, twin = assert_trains_like_twin(model, config_for(stage, compile=on), make_optimizer=_gentle_sgd)
        assert len(runs) == 3 * (12 if stage == 3 else 1) and len(set(runs)) <= 3
        frozen, before = copy.deepcopy(model), twin.model(inputs(0, 9))
        train_step(engine, plain_loss, 7)
        torch.testing.assert_close(frozen(inputs(0, 9)), before)

    runs.clear()
    assert_trains_like_twin(seeded(Mlp), config_for(3, compile={**on, "enabled": False}), steps=1)
    slow_halves = {"bf16": {"enabled": True, "auto_cast": True}, "shardwise": {"cpu_fp32_matmul": True}}
    engine = engine_for(seeded(Mlp), config_for(3, compile=on, **slow_halves))
    with pytest.warns(RuntimeWarning, match="cpu_fp32_matmul"):
        train_step(engine, plain_loss, 0)
    assert engine.was_step_applied() and not runs
    with pytest.raises(shardwise.ConfigError, match=r"compile: .*nonesuch"):
        engine_for(model := Mlp(), config_for(3, compile={"backend": "nonesuch"}))
    assert type(model.first.weight) is nn.Parameter


def test_compiled_units_train_the_same_at_every_stage():
    run_ranks(2, _compile)

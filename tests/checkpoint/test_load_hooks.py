"""A module's own code for loading runs when a checkpoint is loaded."""

import torch
from loops import Loop
from ranks import run_ranks
from torch import nn
from twin import Mlp, adamw, config_for, inputs

import shardwise


class Caching(nn.Linear):
    """It keeps a number that follows from its weights."""

    def __init__(self):
        super().__init__(13, 1)
        self.norm, self.calls = None, []
        self.register_load_state_dict_post_hook(lambda module, _: module.calls.append("after"))
        self.register_load_state_dict_pre_hook(lambda module, state, prefix, *_: module.calls.append("before"))

    def _load_from_state_dict(self, state, prefix, *args):
        super()._load_from_state_dict(state, prefix, *args)
        self.norm = state[f"{prefix}weight"].float().norm().item()


def _with_hooks():
    model = Mlp()
    model.last = Caching()
    return model


def _resume(folder):
    bf16 = config_for(3, bf16={"enabled": True, "auto_cast": True})
    for number, layout in enumerate((1, 3, bf16)):
        first, second = (Loop(layout, _with_hooks, adamw) for _ in range(2))
        first.train()
        first.engine.save_checkpoint(folder / str(number))
        second.engine.load_checkpoint(folder / str(number))
        assert second.model.last.calls == ["before", "after"]
        assert second.model.last.norm == first.model.last.weight.data.float().norm().item()
        states = [shardwise.full_state_dict(loop.model) for loop in (first, second)]
        torch.testing.assert_close(*states, rtol=0, atol=0)
        assert torch.equal(first.engine(inputs(0, 0)), second.engine(inputs(0, 0)))


def test_hooks_and_overrides_run_once_and_masters_keep_their_precision(tmp_path):
    run_ranks(2, _resume, tmp_path)

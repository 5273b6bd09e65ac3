"""DeepSpeed's `MoE` layer, whose twin has all the experts. tests/frameworks compares its routing with DeepSpeed's."""

import re

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from torch import nn
from twin import STAGES, Twin, config_for, engine_for, seeded

import shardwise
from shardwise.errors import ConfigError, UsageError
from shardwise.integrations.alias.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from shardwise.parallel.experts.layer import MoE

EXPERTS = 4


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.gain = nn.Linear(6, 6), nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return self.gain * self.inner(x).tanh(), None


class Net(nn.Module):
    def __init__(self, ep_size, other_size=None):
        super().__init__()
        self.first = nn.Linear(5, 6)
        self.layers = nn.ModuleList(
            [
                MoE(6, Expert(), EXPERTS, ep_size, k=2, min_capacity=0, top2_2nd_expert_sampling=False),
                MoE(6, Expert(), EXPERTS, other_size or ep_size, min_capacity=0, use_rts=False, use_residual=True),
            ]
        )

    def forward(self, x):
        x, total = self.first(x), 0
        for layer in self.layers:
            output, balance, _ = layer(x)
            x, total = x + output, total + balance
        return (x - 1).square().mean() + 0.1 * total


def loss_of(model, rank, batch):
    """So few tokens that some experts get none."""
    return model(torch.randn(1 + rank + batch, 5, generator=torch.Generator().manual_seed(10 * batch + rank)))


def all_experts():
    model = seeded(Net, 1)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def own_part(whole, size):
    """Of a state dict that has all the experts."""
    count = EXPERTS // size

    def global_name(name):
        return re.sub(r"(?<=deepspeed_experts\.)\d", lambda n: str(int(n[0]) + dist.get_rank() % size * count), name)

    return {name: whole[global_name(name)] for name in Net(size).state_dict()}


def start(whole, size, stage, **settings):
    (model := Net(size)).load_state_dict(own_part(whole.state_dict(), size))
    return engine_for(model, config_for(stage, gradient_clipping=0.5, **settings))


def train(engine, twin, size, batches):
    for batch in batches:
        engine.backward(loss_of(engine, dist.get_rank(), batch))
        engine.step()
        assert float(engine.get_global_grad_norm()) == pytest.approx(twin.step(loss_of, [batch]), rel=1e-4)
    ours = {name: shardwise.safe_get_full_fp32_param(p) for name, p in engine.module.named_parameters()}
    torch.testing.assert_close(ours, own_part(twin.model.state_dict(), size), rtol=0, atol=1e-5)


def _train_and_resume(folder):
    for stage, size, later_size in zip(STAGES, (2, 4, 2, 2), (4, 2, 1, 4), strict=True):
        twin = Twin(whole := all_experts(), clip=0.5)
        engine = start(whole, size, stage, shardwise={"recompute_activations": stage == 2})
        train(engine, twin, size, range(2))
        engine.save_checkpoint(folder / str(stage))
        exported = get_fp32_state_dict_from_zero_checkpoint(folder / str(stage))
        torch.testing.assert_close(exported, dict(twin.model.state_dict()), rtol=0, atol=1e-5)
        (later := start(whole, later_size, 3 - stage)).load_checkpoint(folder / str(stage))
        train(later, twin, later_size, range(2, 4))  # with the momentum of each expert

    with pytest.raises(ConfigError, match=r"layers\.0 has ep_size 2, but experts are dealt out to groups of 4"):
        engine_for(Net(2, 4), config_for(1))


def test_it_matches_the_twin_at_every_stage_and_resumes_with_another_ep_size(tmp_path):
    run_ranks(4, _train_and_resume, tmp_path)


def test_it_refuses_what_it_cannot_do():
    with pytest.raises(UsageError, match="has 2 of its 4 experts"):
        loss_of(Net(2), 0, 0)
    for options, message in (
        ({"ep_size": 3}, "does not divide"),
        ({"k": 5}, "k=5 of 4"),
        ({"noisy_gate_policy": "jitter"}, "not 'jitter'"),
        ({"enable_expert_tensor_parallelism": True}, "not supported"),
    ):
        with pytest.raises(ConfigError, match=message):
            MoE(6, Expert(), EXPERTS, **options)

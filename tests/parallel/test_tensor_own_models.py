"""Tensor parallelism for a script's own modules, by the config's rules."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from split_layers import assert_trains_split, tensor_config
from torch import nn
from twin import engine_for, inputs, seeded

import shardwise


def _config(**of_up):
    rules = [
        {"patterns": [r".*up\.weight"], "partition_type": "column", **of_up},
        {"patterns": [r".*down\.weight"], "partition_type": "row"},
        {"patterns": [r"head\.weight"], "partition_type": "column", "gather_output": True},
    ]
    return tensor_config(1, section={"partition_config": {"layer_specs": rules}})


class Gated(nn.Module):
    """It starts as the identity, whatever comes before `down`."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 16), nn.Linear(8, 5)
        nn.init.zeros_(self.down.weight)

    def forward(self, x):
        values, gates = self.up(x).chunk(2, -1)
        return x + self.down(values * gates.sigmoid())


def _loss(model, batch):
    return model(batch).square().mean()


def _fused():
    assert_trains_split(seeded(Gated), _config(shape=[2, -1]), ["up.weight"], inputs, _loss)
    with pytest.raises(shardwise.UsageError, match="does not compute the same"):
        engine_for(seeded(Gated), _config())(inputs(0, 0))


def test_a_residual_connection_does_not_hide_a_fused_weight_without_a_shape():
    run_ranks(2, _fused)


@dataclass
class Batch:
    features: torch.Tensor


class TakesBatches(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head = Gated(), nn.Linear(5, 5)

    def forward(self, batch):
        return self.head(self.block(batch.features))


def _fed_back(kind):
    def loss_of(model, batch):
        return model(kind(features=model(kind(features=batch)))).square().mean()

    assert_trains_split(seeded(TakesBatches), _config(shape=[2, -1]), ["head.weight"], inputs, loss_of)


@pytest.mark.parametrize("kind", [Batch, SimpleNamespace])
def test_an_output_that_is_fed_back_inside_an_object_gets_its_true_gradient(kind):
    run_ranks(2, _fed_back, kind)


class InContainer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.ModuleDict({"up": nn.Linear(5, 16), "down": nn.Linear(8, 5)})

    def forward(self, x):
        values, gates = self.mlp.up(x).chunk(2, -1)
        return self.mlp.down(values * gates.sigmoid())


def _in_container():
    assert_trains_split(seeded(InContainer), _config(), ["mlp.up.weight", "mlp.down.weight"], inputs, _loss)


def test_layers_in_a_container_are_right_without_a_shape():
    run_ranks(2, _in_container)


def _one_hot():
    engine = engine_for(seeded(Gated), _config(shape=[2, -1]))
    with pytest.raises(shardwise.RankMismatchError, match="different batches"):
        engine(nn.functional.one_hot(torch.tensor([[0, 1, 2]]).roll(dist.get_rank()), 5).float())


def test_different_one_hot_batches_are_noticed():
    run_ranks(2, _one_hot)

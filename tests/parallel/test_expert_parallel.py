"""The experts of transformers' models, dealt out to the ranks."""

import pytest
import torch
import torch.distributed as dist
from long_sequences import awkward_batch, batch_of, loss_on
from mixtures import assert_mixture_trains_like_twin, assert_same_on_all_ranks, mixture, one_sided, split
from ranks import run_ranks
from twin import STAGES, Twin, engine_for

import shardwise

RECOMPUTE = {"shardwise": {"recompute_activations": True}}
HOST = {"device": "cpu"}


def _beside_data():
    for stage, kind in zip(STAGES, ("GptOss", "Qwen3Moe", "Mixtral", "Mixtral"), strict=True):
        engine, twin = assert_mixture_trains_like_twin(mixture(kind), split(stage, accumulation=1 + stage % 2))
        shapes = [{name: p.shape for name, p in model.named_parameters()} for model in (engine.module, twin.model)]
        assert shapes[0] == shapes[1]
        assert_mixture_trains_like_twin(one_sided(), split(stage, **RECOMPUTE if stage % 2 else {}))
    held = [p.spec.local_shape[0] for p in engine._sharded.parameters if ".experts." in p.name]
    assert held == [2] * 4
    offload = {"offload_optimizer": HOST, "offload_param": HOST}
    assert_mixture_trains_like_twin(mixture("Qwen3Moe"), split(3, 4, zero=offload))
    assert_mixture_trains_like_twin(mixture(), split(2, 4, sequence_parallel_size=2, **RECOMPUTE))
    assert_mixture_trains_like_twin(mixture(), split(3, 2, sequence_parallel_size=2))


def test_experts_by_data_match_the_twin_at_every_stage():
    run_ranks(4, _beside_data, timeout=280)

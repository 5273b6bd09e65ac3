"""Split layers on GPUs."""

import pytest
import torch
import torch.distributed as dist
from gpus import on_gpus
from long_sequences import batch_of, decoder, loss_on
from split_layers import assert_trains_split, tensor_config
from twin import engine_for

pytestmark = pytest.mark.gpu


def _split():
    host = {"device": "cpu", "pin_memory": True}
    for stage, zero, settings, tolerance in (
        (1, {}, {}, 1e-4),
        (3, {"offload_optimizer": host, "offload_param": host}, {"shardwise": {"recompute_activations": True}}, 1e-4),
        (2, {}, {"bf16": {"enabled": True}}, 0.05),
    ):
        model = decoder("Qwen3", 6, 3, tie_word_embeddings=True).bfloat16().float()
        config = tensor_config(stage, zero=zero, **settings)
        engine, _ = assert_trains_split(model, config, ("q_proj.weight", "embed_tokens.weight"), tolerance=tolerance)
        assert engine.device.type == "cuda"

    engine = engine_for(decoder("Llama", attention="eager", attention_dropout=0.5).train(), tensor_config(2))
    torch.manual_seed(dist.get_rank())
    losses = [loss_on(engine, batch_of("plain", 9, 0)).item() for _ in range(2)]
    return *losses, torch.rand((), device="cuda").item()


def test_two_tensor_ranks_by_two_data_ranks_match_one_cpu_process():
    results = on_gpus(4, _split)
    assert results[0] == results[1] != results[2] == results[3] and results[0][0] != results[0][1]

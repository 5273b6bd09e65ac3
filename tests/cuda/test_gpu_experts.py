"""Split experts on GPUs."""

import pytest
from gpus import on_gpus
from mixtures import assert_mixture_trains_like_twin, mixture, one_sided, split

pytestmark = pytest.mark.gpu


def _split():
    host = {"device": "cpu", "pin_memory": True}
    offload, recompute = {"offload_optimizer": host, "offload_param": host}, {"recompute_activations": True}
    plain = {"output_router_logits": False}  # the simulated device lacks the balancing loss's histogram of integers
    every_expert = mixture(num_experts_per_tok=4, intermediate_size=24, **plain)  # so that rounding changes no choice
    for model, config, tolerance in (
        (mixture("GptOss", **plain), split(1, shardwise={"offload_activations": True}), 1e-4),
        (one_sided(), split(3, zero=offload, shardwise=recompute), 1e-4),
        (every_expert.bfloat16().float(), split(2, bf16={"enabled": True}), 0.05),
    ):
        engine, _ = assert_mixture_trains_like_twin(model, config, tolerance=tolerance)
        assert engine.device.type == "cuda"


def test_two_expert_ranks_by_two_data_ranks_match_one_cpu_process():
    on_gpus(4, _split)

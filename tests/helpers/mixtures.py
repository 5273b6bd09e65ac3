"""Tiny mixtures of experts, trained with their experts split beside the twin."""

from long_sequences import assert_split_trains_like_twin, awkward_batch, decoder
from twin import config_for

_BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
_SETTINGS = {
    "Mixtral": {"num_local_experts": 4, **_BALANCED},
    "Qwen3Moe": {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 6, **_BALANCED},
    "GptOss": {"num_local_experts": 4, "num_experts_per_tok": 2, "attention": "eager", **_BALANCED},
    "DeepseekV3": {
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "moe_intermediate_size": 6,
        "first_k_dense_replace": 0,
        "kv_lora_rank": 4,
        "q_lora_rank": 4,
        "key_heads": 4,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 4,
    },
}


def mixture(kind="Mixtral", **settings):
    """With transformers' own loop over the experts, which takes any size."""
    return decoder(kind, **{"experts_implementation": "eager", **_SETTINGS[kind], **settings})


def one_sided():
    """All tokens choose among the last four experts in the first layer, and the first four in the second."""
    model = mixture("DeepseekV3")
    for layer, favoured in zip(model.model.layers, (slice(4, 8), slice(4)), strict=True):
        layer.mlp.gate.e_score_correction_bias[favoured] = 10
    return model


def split(stage, size=2, accumulation=1, zero=None, **settings):
    section = {"enabled": True, "autoep_size": size}
    return config_for(stage, accumulation, zero, expert_parallel=section, gradient_clipping=0.5, **settings)


def assert_mixture_trains_like_twin(model, config, **options):
    try:
        return assert_split_trains_like_twin(model, config, awkward_batch, **options)
    except Exception as error:
        raise AssertionError(f"{type(model).__name__}, {config}") from error

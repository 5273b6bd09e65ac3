"""Real architectures, built tiny, at stage 3."""

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from ranks import run_ranks
from twin import assert_trains_like_twin, config_for, seeded

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
TOKENS = {"vocab_size": 37, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(
            n_embd=16, n_layer=2, n_head=2, n_positions=32, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, **TOKENS
        )
    ),
    "roberta": lambda: hf.RobertaForMaskedLM(
        hf.RobertaConfig(max_position_embeddings=32, **SIZES, **NO_DROPOUT, **TOKENS)
    ),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, **TOKENS)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2, dropout_rate=0.0, decoder_start_token_id=0, **TOKENS
        )
    ),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, **SIZES, **NO_DROPOUT)),
    "mixtral": lambda: hf.MixtralForCausalLM(
        hf.MixtralConfig(num_local_experts=6, num_key_value_heads=2, **SIZES, **TOKENS)
    ),
}


def _loss(model, rank, batch):
    generator = torch.Generator().manual_seed(10 * batch + rank)
    if model.main_input_name == "pixel_values":
        return model(pixel_values=torch.randn(2, 3, 8, 8, generator=generator), labels=torch.tensor([0, 1])).loss
    ids = torch.randint(3, 37, (2, 3 + rank), generator=generator)
    return model(input_ids=ids, labels=ids).loss


def _train_and_generate(name):
    hf.logging.set_verbosity_error()
    for reentrant in (None, False, True):
        model = seeded(MODELS[name])
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        engine, twin = assert_trains_like_twin(model, config_for(3, gradient_clipping=1.0), _loss, steps=2)
    if model.can_generate():
        length = 2 + 4 * dist.get_rank()
        options = {"min_new_tokens": length, "max_new_tokens": length, "do_sample": False}
        prompt = torch.tensor([[5, 6]])
        assert torch.equal(model.eval().generate(prompt, **options), twin.model.eval().generate(prompt, **options))
        dist.barrier()
    return sum(unit.reshards and bool(unit.buffers) for unit in engine._sharded.units)


@pytest.mark.parametrize("name", MODELS)
def test_trains_and_generates_like_one_process(name):
    assert min(run_ranks(2, _train_and_generate, name)) >= 4  # cut into units, not gathered as one

"""The peak memory that `shardwise plan` gives, against what the device allocates."""

import dataclasses
import gc

import pytest
import torch
import torch.distributed as dist
import transformers
from gpus import needs_counts, on_gpus

import shardwise
from shardwise.config.validation import validate_config
from shardwise.finetune.job import Lora
from shardwise.finetune.lora import four_bit, loading
from shardwise.finetune.lora.targets import linear_layers
from shardwise.optim.kernels import foreach
from shardwise.planning.estimate import Job, estimate_for
from shardwise.planning.models import outline_of_model, with_adapters

pytestmark = pytest.mark.gpu

SIZES = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 6, "vocab_size": 2048}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False}
RECOMPUTE = {"recompute_activations": True}
TILED = {"tiled_loss": True, "tiled_mlp": True, "tile_size": 128}
HOST = {"device": "cpu", "pin_memory": True, "buffer_size": 1 << 16}


def case(stage, tokens, own=None, zero=None, lora=None, **settings):
    # In proportion to the model, as the defaults are to one of billions.
    tuning = {"stage3_prefetch_bucket_size": 1e5, "stage3_param_persistence_threshold": 1000, "reduce_bucket_size": 5e5}
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "optimizer": {"type": "AdamW"}}
    config |= {"zero_optimization": {"stage": stage, **tuning, **(zero or {})}, "shardwise": own or {}}
    return config | settings, tokens, lora


ON_ONE = {
    "activations": case(2, 512),
    "state": case(0, 32),
    "LoRA": case(2, 256, lora=Lora(16, 32)),
    "QLoRA": case(2, 256, RECOMPUTE, lora=Lora(16, 32, four_bit=True)),
}
ON_TWO = {
    "stage 1, accumulating": case(1, 128, gradient_accumulation_steps=2),
    "stage 2, fp32": case(2, 256, bf16={"enabled": False}),
    "stage 3, state": case(3, 32),
    "stage 3, recomputed": case(3, 1024, RECOMPUTE),
    "tiled": case(3, 1024, TILED),
    "split": case(3, 1024, sequence_parallel_size=2),
    "optimizer on the host": case(2, 256, zero={"offload_optimizer": HOST}),
    "all on the host": case(
        3, 512, {**RECOMPUTE, "offload_activations": True}, {"offload_optimizer": HOST, "offload_param": HOST}
    ),
}


def _planned_and_allocated(config, tokens, lora):
    gc.collect()
    before = torch.cuda.memory_allocated()
    with torch.device("meta"):
        outline = outline_of_model("llama", transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)))
    job = Job(outline, dist.get_world_size(), 8, tokens)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    if lora:
        job = dataclasses.replace(job, outline=with_adapters(outline, lora.rank, four_bit=lora.four_bit))
        layers = set(linear_layers(model).values())
        loading._add_adapters(model, lora, 0)
        for layer, weight in loading._replace_with_four_bit(model, layers if lora.four_bit else set()).items():
            layer.weight.data, layer.scales.data = layer.quantised(weight.detach())
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    engine = shardwise.initialize(model=model, model_parameters=trained, config=config)[0]
    batch = torch.arange(tokens, device="cuda")[None]
    for _ in range(2):  # the first makes the optimizer's state
        torch.cuda.reset_peak_memory_stats()
        for _ in range(engine.gradient_accumulation_steps()):
            engine.backward(engine(batch, labels=batch).loss)
            engine.step()
    allocated = torch.cuda.max_memory_allocated() - before
    engine.destroy()
    return estimate_for(job, validate_config(config)).device, allocated


def _with_a_real_gpus_kernels():
    """The simulated device has no flash attention, no fused update and no bitsandbytes, so it would need more room."""

    def attention(query, key, value, attn_mask=None, is_causal=False, scale=None, **_):
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return flash(query, key, value, is_causal=is_causal, attn_mask=attn_mask, scale=scale)[0]

    restored = four_bit._restored
    torch.nn.functional.scaled_dot_product_attention = attention
    four_bit._restored = lambda packed, scales, *form: restored(packed.cpu(), scales.cpu(), *form).cuda()
    foreach._BATCH = 1 << 16


def _ratios(cases):
    _with_a_real_gpus_kernels()
    figures = {name: _planned_and_allocated(*each) for name, each in cases.items()}
    return {name: round(planned / allocated, 3) for name, (planned, allocated) in figures.items()}


@needs_counts
@pytest.mark.parametrize(("ranks", "cases"), [(1, ON_ONE), (2, ON_TWO)], ids=["1 rank", "2 ranks"])
def test_the_planned_peak_is_within_a_tenth_of_what_is_allocated(ranks, cases):
    for ratios in on_gpus(ranks, _ratios, cases):
        assert ratios == pytest.approx(dict.fromkeys(cases, 1), abs=0.1)

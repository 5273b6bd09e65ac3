"""PEFT under Trainer."""

import peft
import pytest
import torch
import torch.distributed as dist
from oracle import (
    arguments,
    assert_same_update,
    assert_same_weights,
    auto_config,
    classifier_trainer,
    mean_over_batches,
    samples,
    snapshot,
    train_plainly,
    watch,
    windows,
)
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig, Trainer
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import shardwise

OFFLOAD = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}


def with_lora(model, task="CAUSAL_LM"):
    torch.manual_seed(1)
    config = peft.LoraConfig(task_type=task, r=3, target_modules=["dense"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize(
    ("stage", "zero", "dtype", "reentrant"),
    [
        (2, {}, torch.float32, False),
        (3, {}, torch.float32, True),
        (1, {}, torch.float16, True),
        (3, OFFLOAD, torch.bfloat16, False),
    ],
)
def test_lora_with_fp32_adapters_and_gradient_checkpointing(pretrained, folder, stage, zero, dtype, reentrant):
    path = pretrained("neox")
    plain = with_lora(AutoModelForCausalLM.from_pretrained(path))
    settings = {"fp16": dtype == torch.float16, "bf16": dtype == torch.bfloat16, "learning_rate": 0.2}
    settings |= {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": reentrant}}
    args = arguments(folder, auto_config(stage, zero), **settings)
    model = with_lora(AutoModelForCausalLM.from_pretrained(path, dtype=dtype))
    assert {tensor.dtype for tensor in model.parameters() if tensor.requires_grad} == {torch.float32}
    plain.load_state_dict(shardwise.full_state_dict(model))  # PEFT has rounded the adapters on their way
    trainer = Trainer(model, args, train_dataset=samples(20))
    seen, before, calls = watch(trainer), snapshot(plain), []
    model.base_model.gpt_neox.layers[0].attention.register_forward_pre_hook(lambda *_: calls.append(1))
    trainer.train()
    assert len(calls) == 2 * len(seen)
    train_plainly(plain, torch.optim.SGD(plain.parameters(), 0.2), windows(seen))
    if dtype == torch.float32:
        assert_same_weights(model, plain, before)
    else:
        assert_same_update(model, plain, before, 0.01 if dtype == torch.float16 else 0.05)


@pytest.mark.parametrize("stage", [2, 3])
def test_an_adapter_with_a_head_of_its_own_is_saved_resumed_and_loaded(pretrained, folder, stage):
    path = pretrained("bert", id2label={0: "no", 1: "yes"})
    data = [{"input_ids": sample["input_ids"], "labels": number % 2} for number, sample in enumerate(samples(20))]

    def base():
        return AutoModelForSequenceClassification.from_pretrained(path)

    plain, updates = with_lora(base(), "SEQ_CLS"), None
    before = snapshot(plain)
    for start in (None, str(folder / "checkpoint-2")):
        settings = {"save_strategy": "steps", "save_steps": 2}
        args = arguments(folder, auto_config(stage), **settings)
        trainer = classifier_trainer(with_lora(base(), "SEQ_CLS"), args, data)
        seen = watch(trainer)
        trainer.train(resume_from_checkpoint=start)
        if updates is None:
            updates = windows(seen)
            train_plainly(plain, torch.optim.SGD(plain.parameters(), 0.5), updates, mean_over_batches)
        assert_same_weights(trainer.model, plain, before)
    assert len(windows(seen)) == 1
    trainer.save_model()
    dist.barrier()
    wanted = peft.get_peft_model_state_dict(plain)
    for _ in ("under the config", "without DeepSpeed"):
        loaded = peft.PeftModel.from_pretrained(base(), folder)
        weights = peft.get_peft_model_state_dict(loaded, shardwise.full_state_dict(loaded))
        torch.testing.assert_close(weights, wanted, rtol=0, atol=1e-5)
        unset_hf_deepspeed_config()


@pytest.mark.parametrize(("stage", "bits"), [(2, 4), (2, 8), (3, 4), (3, 8)])
def test_lora_over_quantised_weights(pretrained, folder, stage, bits):
    path, packing = pretrained("neox"), {"load_in_4bit": True, "bnb_4bit_quant_storage": torch.float32}

    def quantised():
        settings = BitsAndBytesConfig(**packing if bits == 4 else {"load_in_8bit": True})
        return with_lora(AutoModelForCausalLM.from_pretrained(path, quantization_config=settings, device_map="cpu"))

    plain = quantised().train()
    before = {name: tensor.detach().clone() for name, tensor in plain.named_parameters()}
    trainer = Trainer(quantised(), arguments(folder, auto_config(stage)), train_dataset=samples(12))
    assert any(type(module).__name__.startswith(f"Linear{bits}bit") for module in trainer.model.modules())
    seen = watch(trainer)
    trainer.train()
    train_plainly(plain, torch.optim.SGD([t for t in plain.parameters() if t.requires_grad], 0.5), windows(seen))
    assert_same_update(trainer.model, plain, before, 1e-3)

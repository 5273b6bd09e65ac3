import datasets
import peft
import pytest
import torch
import torch.distributed as dist
import trl
from oracle import (
    arguments,
    assert_same_update,
    assert_same_weights,
    auto_config,
    snapshot,
    train_plainly,
    watch,
    windows,
)
from tiny_pretrained import sentences
from transformers import AutoModelForCausalLM

import shardwise


def texts(count=20):
    return datasets.Dataset.from_dict({"text": [f"w0 {sentence}" for sentence in sentences(count, 0)]})


@pytest.mark.parametrize(("stage", "tied"), [(2, True), (3, True), (3, False)])
def test_sft_trainer(pretrained, folder, stage, tied):
    path = pretrained("neox", tie_word_embeddings=tied)
    plain = AutoModelForCausalLM.from_pretrained(path)
    args = arguments(folder, auto_config(stage), trl.SFTConfig, bf16=False)
    trainer = trl.SFTTrainer(str(path), args, train_dataset=texts(), eval_dataset=texts(4))
    seen, before = watch(trainer), snapshot(plain)
    trainer.train()
    assert isinstance(trainer.model_wrapped, shardwise.Engine)
    train_plainly(plain, torch.optim.SGD(plain.parameters(), 0.5), windows(seen))
    assert_same_weights(trainer.model, plain, before)
    assert 0 < trainer.evaluate()["eval_loss"] < 10


def test_sft_trainer_with_lora_and_its_defaults_of_bf16_and_checkpointing(pretrained, folder):
    path = pretrained("neox")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=3, target_modules=["dense"], init_lora_weights=False)
    plain = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(path), lora)
    args = arguments(folder, auto_config(3), trl.SFTConfig, learning_rate=0.2)
    trainer = trl.SFTTrainer(str(path), args, train_dataset=texts(), peft_config=lora)
    state = shardwise.full_state_dict(trainer.model)
    states = [state]
    dist.broadcast_object_list(states)
    plain.load_state_dict(states[0])
    seen, before = watch(trainer), snapshot(plain)
    trainer.train()
    assert trainer.model.dtype == torch.bfloat16
    train_plainly(plain, torch.optim.SGD(plain.parameters(), 0.2), windows(seen))
    assert_same_update(trainer.model, plain, before, 0.05)
    trainer.save_model()
    dist.barrier()
    assert (folder / "adapter_model.safetensors").exists()


def test_dpo_with_its_reference_model_is_alike_at_stages_0_and_3(pretrained, folder):
    path, ends = pretrained("gpt2"), []
    columns = {name: sentences(8, seed) for seed, name in enumerate(["prompt", "chosen", "rejected"])}
    data = datasets.Dataset.from_dict({name: [f" {text}" for text in column] for name, column in columns.items()})
    plain = AutoModelForCausalLM.from_pretrained(path)
    before = snapshot(plain)
    for stage in (0, 3):
        trainer = trl.DPOTrainer(
            str(path), args=arguments(folder, auto_config(stage), trl.DPOConfig, bf16=False), train_dataset=data
        )
        trainer.train()
        ends.append(trainer.model)
    plain.load_state_dict(shardwise.full_state_dict(ends[0]))
    assert_same_weights(ends[1], plain, before)


def test_grpo_generates_and_trains_alike_at_stages_0_and_3(pretrained, folder):
    path, ends = pretrained("gpt2"), []
    data = datasets.Dataset.from_dict({"prompt": sentences(8, 0)})
    plain = AutoModelForCausalLM.from_pretrained(path)
    before = snapshot(plain)

    def length(completions, **_):
        return [float(len(text)) for text in completions]

    for stage in (0, 3):
        settings = {"bf16": False, "num_generations": 2, "max_completion_length": 6, "learning_rate": 0.1}
        args = arguments(folder, auto_config(stage), trl.GRPOConfig, **settings)
        trainer = trl.GRPOTrainer(str(path), length, args, train_dataset=data)
        trainer.train()
        ends.append(trainer.model)
    plain.load_state_dict(shardwise.full_state_dict(ends[0]))
    assert_same_weights(ends[1], plain, before)

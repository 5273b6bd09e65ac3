import pytest
import torch
import transformers
from oracle import (
    arguments,
    assert_same_update,
    classifier_trainer,
    mean_over_batches,
    samples,
    snapshot,
    train_plainly,
    watch,
    windows,
)


def test_the_published_fp16_config_runs_as_it_stands(shared, folder):
    sizes = {"hidden_size": 16, "intermediate_size": 19, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.RobertaConfig(vocab_size=32, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    torch.manual_seed(0)
    model, plain = (transformers.RobertaForSequenceClassification(config) for _ in range(2))
    plain.load_state_dict(before := snapshot(model))
    settings = {"fp16": True, "learning_rate": 1e-3, "adam_epsilon": 1e-4, "weight_decay": 0.1, "warmup_steps": 2}
    settings |= {"max_steps": 10}
    args = arguments(folder, str(shared / "configs" / "roberta_fp16_zero1.json"), **settings)
    data = [{"input_ids": sample["input_ids"], "labels": int(sample["input_ids"][0] > 17)} for sample in samples(80)]
    trainer = classifier_trainer(model, args, data)
    seen, applied = watch(trainer), []

    class Note(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            applied.append(trainer.model_wrapped.was_step_applied())

    trainer.add_callback(Note())
    trainer.train()
    assert model.dtype == torch.float16 and trainer.model_wrapped.zero_optimization_stage() == 1 and sum(applied) > 5
    updates = [batches for batches, counts in zip(windows(seen), applied, strict=True) if counts]
    optimizer = torch.optim.AdamW(plain.parameters(), eps=1e-4, weight_decay=0.1)
    # The config has no gradient_clipping, so its default applies, whatever max_grad_norm says.
    train_plainly(plain, optimizer, updates, mean_over_batches, clip=1, rates=[0, 0, *[1e-3] * 8])
    assert_same_update(model, plain, before, 0.01)


@pytest.mark.parametrize("name", ["deepspeed_rl", "zero_config.42d9a5f"])
def test_laion_s_configs_with_numbers_and_flags_as_text(shared, pretrained, folder, name):
    path = pretrained("neox")
    plain = transformers.AutoModelForCausalLM.from_pretrained(path)
    config = str(shared / "configs" / f"LAION-AI__Open-Assistant__{name}.json")
    args = arguments(folder, config, fp16=True, gradient_accumulation_steps=8, per_device_train_batch_size=1)
    args.hf_deepspeed_config.config["fp16"]["initial_scale_power"] = 8  # so that no step is skipped
    trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(path), args, train_dataset=samples(32)
    )
    seen, before = watch(trainer), snapshot(plain)
    trainer.train()
    assert list(map(len, windows(seen))) == [16, 16] and trainer.model_wrapped.fp16_enabled()
    train_plainly(plain, torch.optim.SGD(plain.parameters(), 0.5), windows(seen))
    assert_same_update(trainer.model, plain, before, 0.01)

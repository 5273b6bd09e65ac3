import copy
import re
import weakref

import pytest
import torch
import torch.distributed as dist
import transformers
from oracle import (
    arguments,
    assert_same_update,
    assert_same_weights,
    auto_config,
    classifier_trainer,
    from_all_ranks,
    mean_over_batches,
    mean_over_tokens,
    samples,
    snapshot,
    train_plainly,
    watch,
    windows,
)
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, Trainer

import shardwise
from shardwise.sharding.unit import Unit

ADAMW = {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")}
DECAY = {
    "type": "WarmupDecayLR",
    "params": dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"),
}
ADAM_SETTINGS = {"learning_rate": 0.01, "adam_epsilon": 1e-4, "weight_decay": 0.1, "adam_beta2": 0.9}
CPU = {"device": "cpu"}


def prepared(path, folder, config, data=None, **settings):
    """A trainer, the batches that it will see, and a plain model with its first weights."""
    plain = AutoModelForCausalLM.from_pretrained(path)
    args = arguments(folder, config, **settings)
    trainer = Trainer(AutoModelForCausalLM.from_pretrained(path), args, train_dataset=data or samples(20))
    return trainer, watch(trainer), plain, snapshot(plain)


@pytest.mark.parametrize(
    ("stage", "zero"), [(0, {}), (1, {}), (2, {}), (3, {}), (3, {"offload_optimizer": CPU, "offload_param": CPU})]
)
def test_sgd_follows_the_mean_over_all_tokens_also_in_a_short_last_window(pretrained, folder, stage, zero):
    trainer, seen, plain, before = prepared(pretrained("gpt2"), folder, auto_config(stage, zero), logging_steps=1)
    trainer.train()
    updates = windows(seen)
    assert isinstance(trainer.model_wrapped, shardwise.Engine) and trainer.args.world_size == 2
    assert [len(batches) for batches in updates] == [4, 4, 2]
    assert len({tuple(row.tolist()) for batches in updates for batch in batches for row in batch["input_ids"]}) == 20
    norms = train_plainly(plain, torch.optim.SGD(plain.parameters(), 0.5), updates)
    assert_same_weights(trainer.model, plain, before)
    assert [entry["grad_norm"] for entry in trainer.state.log_history[:3]] == pytest.approx(norms, rel=1e-4)


@pytest.mark.parametrize("stage", [1, 3])
def test_auto_values_reach_the_optimizer_the_schedule_and_the_clipping(pretrained, folder, stage):
    config = auto_config(stage, optimizer=ADAMW, scheduler=DECAY)
    settings = {**ADAM_SETTINGS, "max_grad_norm": 0.1, "warmup_steps": 2, "num_train_epochs": 2}
    trainer, seen, plain, before = prepared(pretrained("gpt2"), folder, config, **settings)
    trainer.train()
    optimizer = torch.optim.AdamW(plain.parameters(), betas=(0.9, 0.9), eps=1e-4, weight_decay=0.1)
    norms = train_plainly(plain, optimizer, windows(seen), clip=0.1, rates=[0, 0, 0.01, 0.01, 0.0075, 0.005])
    assert min(norms) > 0.1
    assert_same_weights(trainer.model, plain, before)


@pytest.mark.parametrize(("stage", "in_config"), [(2, False), (3, False), (3, True)])
def test_each_train_starts_its_own_schedule_also_after_evaluate(pretrained, folder, stage, in_config):
    config = auto_config(stage, **({"optimizer": ADAMW, "scheduler": DECAY} if in_config else {}))
    settings = {**ADAM_SETTINGS, "warmup_steps": 2} if in_config else {"lr_scheduler_type": "linear"}
    trainer, seen, plain, _ = prepared(pretrained("gpt2"), folder, config, samples(32), **settings)
    for _ in range(2):
        if stage == 3:  # below it, Trainer refuses to evaluate before it has trained
            trainer.evaluate(samples(4))
        seen.clear()
        trainer.train()
        before = snapshot(plain)
        if in_config:
            optimizer = torch.optim.AdamW(plain.parameters(), betas=(0.9, 0.9), eps=1e-4, weight_decay=0.1)
            train_plainly(plain, optimizer, windows(seen), rates=[0, 0, 0.01, 0.01])
        else:
            train_plainly(plain, torch.optim.SGD(plain.parameters()), windows(seen), rates=[0.5, 0.375, 0.25, 0.125])
        assert_same_weights(trainer.model, plain, before)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_experts_that_the_ranks_choose_differently_at_stage_3(folder, checkpointing):
    sizes = {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_heads": 2, "num_experts": 16}
    layers = {"num_layers": 2, "num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
    config = transformers.SwitchTransformersConfig(
        **sizes, **layers, dropout_rate=0, router_jitter_noise=0, decoder_start_token_id=0
    )
    torch.manual_seed(0)
    plain = transformers.SwitchTransformersForConditionalGeneration(config)
    model, before, called = copy.deepcopy(plain), snapshot(plain), []
    for name, module in model.named_modules():
        if re.search(r"expert_\d+$", name):
            module.register_forward_pre_hook(lambda *_, name=name: called.append(name))
    args = arguments(folder, auto_config(3), learning_rate=0.05, gradient_checkpointing=checkpointing)
    trainer = classifier_trainer(model, args, samples(16))
    seen = watch(trainer)
    trainer.train()
    assert len(set(map(tuple, from_all_ranks(called)))) == 2
    train_plainly(plain, torch.optim.SGD(plain.parameters(), 0.05), windows(seen), mean_over_batches)
    assert_same_weights(model, plain, before)


@pytest.mark.parametrize(("half", "tolerance"), [("fp16", 0.01), ("bf16", 0.05)])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_half_precision(pretrained, folder, stage, half, tolerance):
    settings = {half: True, "learning_rate": 0.05}
    trainer, seen, plain, before = prepared(pretrained("gpt2"), folder, auto_config(stage), **settings)
    trainer.train()
    assert trainer.model.dtype == {"fp16": torch.float16, "bf16": torch.bfloat16}[half]
    train_plainly(plain, torch.optim.SGD(plain.parameters(), 0.05), windows(seen))
    assert_same_update(trainer.model, plain, before, tolerance)


def test_an_overflow_skips_the_update_and_holds_trainer_s_own_schedule(pretrained, folder):
    config = auto_config(2, fp16={"enabled": "auto", "initial_scale_power": 20, "hysteresis": 1})
    settings = {"fp16": True, "learning_rate": 0.05, "lr_scheduler_type": "linear", "max_steps": 10}
    trainer, seen, plain, before = prepared(pretrained("gpt2"), folder, config, **settings)
    applied = []

    class Note(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            applied.append(trainer.model_wrapped.was_step_applied())

    trainer.add_callback(Note())
    trainer.train()
    assert not applied[0] and sum(applied) >= 3
    updates = [batches for batches, counts in zip(windows(seen), applied, strict=True) if counts]
    rates = [0.05 * (1 - number / 10) for number in range(10)]
    train_plainly(plain, torch.optim.SGD(plain.parameters()), updates, rates=rates)
    assert_same_update(trainer.model, plain, before, 0.01)


@pytest.mark.parametrize("kind", ["gpt2", "neox", "mixtral"])
def test_from_pretrained_at_stage_3_never_holds_the_model_whole(pretrained, folder, kind, monkeypatch):
    path = pretrained(kind, num_hidden_layers=8)
    plain = AutoModelForCausalLM.from_pretrained(path)
    args = arguments(folder, auto_config(3))
    units, held, gather = weakref.WeakSet(), [], Unit.start_gather

    def start_gather(unit, *args, **kwargs):
        units.add(unit)
        held.append(unit.policy.size + sum(other.policy.size for other in units if other.present))
        return gather(unit, *args, **kwargs)

    monkeypatch.setattr(Unit, "start_gather", start_gather)
    model = AutoModelForCausalLM.from_pretrained(path)
    assert 0 < max(held) < plain.num_parameters() / 4
    monkeypatch.undo()
    assert model.num_parameters() == plain.num_parameters()
    torch.testing.assert_close(shardwise.full_state_dict(model), dict(plain.state_dict()), rtol=0, atol=0)
    trainer = Trainer(model, args, train_dataset=samples(8))
    seen, before = watch(trainer), snapshot(plain)
    trainer.train()
    train_plainly(plain, torch.optim.SGD(plain.parameters(), 0.5), windows(seen))
    assert_same_weights(model, plain, before)


def test_a_new_head_at_stage_3_is_initialised_alike_on_all_ranks_and_trains(pretrained, folder):
    path = pretrained("bert")
    plain = AutoModelForSequenceClassification.from_pretrained(path, num_labels=16)
    args = arguments(folder, auto_config(3))
    torch.manual_seed(dist.get_rank())
    model = AutoModelForSequenceClassification.from_pretrained(path, num_labels=16)
    before = shardwise.full_state_dict(model)
    assert 0.015 < before["classifier.weight"].std() < 0.025 and not before["classifier.bias"].any()
    plain.classifier.weight.data.copy_(before["classifier.weight"])
    torch.testing.assert_close(before, dict(plain.state_dict()), rtol=0, atol=0)
    data = [{"input_ids": sample["input_ids"], "labels": number % 16} for number, sample in enumerate(samples(20))]
    trainer = classifier_trainer(model, args, data)
    seen = watch(trainer)
    trainer.train()
    train_plainly(plain, torch.optim.SGD(plain.parameters(), 0.5), windows(seen), mean_over_batches)
    assert_same_weights(model, plain, before)


@pytest.mark.parametrize("kind", ["gpt2", "neox"])
def test_from_config_and_more_tokens_at_stage_3(pretrained, folder, kind):
    config = transformers.AutoConfig.from_pretrained(pretrained(kind))
    args = arguments(folder, auto_config(3))
    model = AutoModelForCausalLM.from_config(config)
    first = model.get_input_embeddings().weight.detach().clone()
    assert 0.015 < first.std() < 0.025
    model.resize_token_embeddings(37)
    plain = type(model)(model.config)
    plain.load_state_dict(from_all_ranks(shardwise.full_state_dict(model))[0])
    assert torch.equal(plain.get_input_embeddings().weight[:32], first)
    trainer = Trainer(model, args, train_dataset=samples(8))
    seen, before = watch(trainer), snapshot(plain)
    trainer.train()
    train_plainly(plain, torch.optim.SGD(plain.parameters(), 0.5), windows(seen))
    assert_same_weights(model, plain, before)


@pytest.mark.parametrize(("stage", "trained", "beams"), [(2, True, 1), (3, True, 2), (3, False, 1)])
def test_evaluation_with_generation(folder, stage, trained, beams):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 19, "num_layers": 2, "num_heads": 2, "dropout_rate": 0}
    config = transformers.T5Config(vocab_size=32, decoder_start_token_id=0, initializer_factor=2.0, **sizes)
    torch.manual_seed(0)
    model, plain = (transformers.T5ForConditionalGeneration(config).eval() for _ in range(2))
    settings = {"predict_with_generate": True, "generation_max_length": 9, "generation_num_beams": beams}
    settings |= {"per_device_eval_batch_size": 1, "learning_rate": 0.02, "num_train_epochs": 6}
    args = arguments(folder, auto_config(stage), transformers.Seq2SeqTrainingArguments, **settings)
    # The first token says where the answer ends, so ranks stop at different times.
    data = [
        {"input_ids": torch.full((4,), 3 + n % 3), "labels": torch.tensor([7] * (n % 3) + [1] + [-100] * (2 - n % 3))}
        for n in range(12)
    ]
    trainer = transformers.Seq2SeqTrainer(model, args, train_dataset=data)
    if trained:
        trainer.train()
    result = trainer.predict(data[:6])
    plain.load_state_dict(shardwise.full_state_dict(model))
    wanted = [plain.generate(s["input_ids"][None], max_length=9, num_beams=beams)[0].tolist() for s in data[:6]]
    assert [row[: len(tokens)].tolist() for row, tokens in zip(result.predictions, wanted, strict=True)] == wanted
    assert not trained or len(set(map(len, wanted))) > 1
    losses = [plain(sample["input_ids"][None], labels=sample["labels"][None]).loss.item() for sample in data[:6]]
    assert min(losses) - 1e-4 <= result.metrics["test_loss"] <= max(losses) + 1e-4


@pytest.mark.parametrize("stage", [2, 3])
def test_evaluation_during_training_and_the_best_model_at_the_end(pretrained, folder, stage):
    every_step = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    settings = {**every_step, "load_best_model_at_end": True, "per_device_eval_batch_size": 2, "learning_rate": 3.0}
    # Trainer counts GPT-2's first label, which nothing predicts, unless it is masked.
    path, held_out = pretrained("gpt2"), samples(20, seed=1)[::5]
    plain = AutoModelForCausalLM.from_pretrained(path)
    args = arguments(folder, auto_config(stage), **settings)
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(path), args, train_dataset=samples(20), eval_dataset=held_out
    )
    seen, before = watch(trainer), snapshot(plain)
    trainer.train()
    assert trainer.state.best_global_step < 3
    train_plainly(plain, torch.optim.SGD(plain.parameters(), 3.0), windows(seen)[: trainer.state.best_global_step])
    assert_same_weights(trainer.model, plain, before)
    loss = mean_over_tokens(plain, [transformers.default_data_collator(held_out)]).item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize(("stage", "kind"), [(1, "gpt2"), (3, "gpt2"), (3, "mixtral")])
def test_the_saved_model_loads_without_deepspeed(pretrained, folder, stage, kind):
    trainer, _, plain, _ = prepared(pretrained(kind), folder, auto_config(stage), samples(8))
    trainer.train()
    trainer.save_model()
    dist.barrier()
    weights = shardwise.full_state_dict(trainer.model)
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    torch.testing.assert_close(dict(type(plain).from_pretrained(folder).state_dict()), weights, rtol=0, atol=0)


def test_without_the_gather_flag_the_saved_model_is_a_checkpoint(pretrained, folder):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    config = auto_config(3, {"stage3_gather_16bit_weights_on_model_save": False})
    trainer, *_ = prepared(pretrained("gpt2"), folder, config, samples(8), bf16=True)
    trainer.train()
    trainer.save_model()
    assert not (folder / "model.safetensors").exists()
    saved = get_fp32_state_dict_from_zero_checkpoint(folder)
    torch.testing.assert_close(saved, shardwise.full_state_dict(trainer.model), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("stage", "blocks", "half"),
    [(1, {"optimizer": ADAMW, "scheduler": DECAY}, "fp16"), (2, {"optimizer": ADAMW}, "bf16"), (3, {}, "fp16")],
)
def test_a_resumed_run_ends_with_the_same_bits(pretrained, folder, stage, blocks, half):
    path = pretrained("gpt2", dropout=0.1)
    settings = {**ADAM_SETTINGS, half: True, "optim": "adamw_torch", "lr_scheduler_type": "cosine", "warmup_steps": 2}
    settings |= {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 4}
    ends = []
    for start in (None, str(folder / "checkpoint-4")):
        args = arguments(folder, auto_config(stage, **blocks), **settings)
        trainer = Trainer(AutoModelForCausalLM.from_pretrained(path), args, train_dataset=samples(20))
        seen = watch(trainer)
        trainer.train(resume_from_checkpoint=start)
        ends.append(shardwise.full_state_dict(trainer.model))
    assert len(windows(seen)) == 2
    torch.testing.assert_close(*ends, rtol=0, atol=0)

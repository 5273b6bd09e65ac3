"""Notes the batches that a framework feeds each rank, and trains one plain model on them all."""

import torch
import torch.distributed as dist
import transformers
from torch import nn

import shardwise


def samples(count, length=8, seed=0):
    """Each has another number of labelled tokens, so that a mean of means would be wrong."""
    tokens = torch.randint(3, 32, (count, length), generator=torch.Generator().manual_seed(seed))
    labels = [row.masked_fill(torch.arange(length) <= number % 5, -100) for number, row in enumerate(tokens)]
    return [{"input_ids": row, "labels": wanted} for row, wanted in zip(tokens, labels, strict=True)]


def auto_config(stage, zero=None, **blocks):
    """As transformers' manual writes them, but with every parameter sharded at stage 3."""
    zero = {"stage": stage, "reduce_bucket_size": "auto", **(zero or {})}
    if stage == 3:
        zero = {
            "stage3_prefetch_bucket_size": "auto",
            "stage3_param_persistence_threshold": 0,
            "stage3_gather_16bit_weights_on_model_save": True,
            **zero,
        }
    keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    halves = {"fp16": {"enabled": "auto", "initial_scale_power": 8}, "bf16": {"enabled": "auto"}}
    return {**dict.fromkeys(keys, "auto"), **halves, "zero_optimization": zero, **blocks}


def arguments(folder, config, kind=transformers.TrainingArguments, **settings):
    """SGD, since Adam would hide a wrong scale."""
    usual = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 1,
        "optim": "sgd",
        "learning_rate": 0.5,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return kind(str(folder), deepspeed=config, **usual | settings)


def classifier_trainer(model, args, data):
    trainer = transformers.Trainer(model, args, train_dataset=data)
    # Trainer takes BERT's `**kwargs` to mean that it divides its loss by the size of the window, which it does not.
    trainer.model_accepts_loss_kwargs = False
    return trainer


def watch(trainer):
    """Returns a list that fills with (number of the update, batch)."""
    seen, step = [], trainer.training_step

    def training_step(model, inputs, *args):
        seen.append((trainer.state.global_step, dict(inputs)))
        return step(model, inputs, *args)

    trainer.training_step = training_step
    return seen


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def windows(seen):
    """For each update, the batches of all ranks."""
    pairs = [pair for theirs in from_all_ranks(seen) for pair in theirs]
    return [[batch for step, batch in pairs if step == update] for update in sorted({step for step, _ in pairs})]


def mean_over_tokens(model, batches):
    total = count = 0
    for batch in batches:
        logits = model(input_ids=batch["input_ids"], attention_mask=batch.get("attention_mask")).logits
        total += nn.functional.cross_entropy(logits[:, :-1].mT.float(), batch["labels"][:, 1:], reduction="sum")
        count += (batch["labels"][:, 1:] != -100).sum()
    return total / count


def mean_over_batches(model, batches):
    return sum(model(**batch).loss for batch in batches) / len(batches)


def train_plainly(model, optimizer, updates, loss_of=mean_over_tokens, clip=0, rates=None):
    """Returns the gradient norms."""
    norms = []
    for number, batches in enumerate(updates):
        for group in optimizer.param_groups if rates else ():
            group["lr"] = rates[number]
        loss_of(model, batches).backward()
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), clip or float("inf"))))
        optimizer.step()
        optimizer.zero_grad()
    return norms


def snapshot(model):
    return {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}


def assert_same_weights(model, plain, before, atol=1e-5):
    """And that training moved them by far more."""
    torch.testing.assert_close(shardwise.full_state_dict(model), dict(plain.state_dict()), rtol=0, atol=atol)
    assert max((tensor - before[name]).abs().max() for name, tensor in plain.state_dict().items()) > 30 * atol


def assert_same_update(model, plain, before, tolerance):
    """For half precision: the error, relative to the length of the whole update."""
    ours, theirs = shardwise.full_state_dict(model), plain.state_dict()
    names = [name for name, tensor in plain.named_parameters() if tensor.requires_grad]
    error = torch.cat([(ours[name] - theirs[name]).flatten() for name in names]).norm()
    assert error < tolerance * torch.cat([(theirs[name] - before[name]).flatten() for name in names]).norm()

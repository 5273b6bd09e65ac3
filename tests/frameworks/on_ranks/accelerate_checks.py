import functools

import peft
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from accelerate.utils import DummyOptim, DummyScheduler
from offline_bitsandbytes import bnb
from oracle import assert_same_update, assert_same_weights, samples, snapshot, train_plainly, windows
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForCausalLM
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from twin import Mlp, adamw, seeded, sgd

import shardwise


def loader(count=20):
    points = torch.randn(count, 5, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(points, points.sum(1, keepdim=True).sin()), batch_size=2)


def plugin_for(stage, zero=None, **blocks):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, **(zero or {})}
    keys = dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
    return DeepSpeedPlugin(hf_ds_config={**keys, "gradient_clipping": 0, "zero_optimization": zero, **blocks})


def train(accelerator, model, optimizer, batches, scheduler=None):
    """The loop of Accelerate's manual. Returns (number of the update, batch) for each batch."""
    seen, update = [], 0
    for inputs, wanted in batches:
        with accelerator.accumulate(model):
            seen.append((update, (inputs, wanted)))
            outputs = model(inputs.to(next(model.parameters()).dtype))
            accelerator.backward(nn.functional.mse_loss(outputs.float(), wanted))
            optimizer.step()
            if scheduler:
                scheduler.step()
            optimizer.zero_grad()
        update += accelerator.sync_gradients
    return seen


def loss_over(divisor, model, batches):
    """Accelerate divides a short last window like a full one, with any backend."""
    return sum(nn.functional.mse_loss(model(inputs), wanted) for inputs, wanted in batches) / divisor


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_accumulate_with_sgd_and_a_short_last_window(stage):
    plugin = DeepSpeedPlugin(zero_stage=stage, gradient_accumulation_steps=2, gradient_clipping=0.9)
    accelerator = Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=2)
    model, plain = seeded(Mlp), seeded(Mlp)
    before = snapshot(plain)
    model, optimizer, batches = accelerator.prepare(model, sgd(model.parameters()), loader())
    assert isinstance(model, shardwise.Engine) and isinstance(accelerator.unwrap_model(model), Mlp)
    updates = windows(train(accelerator, model, optimizer, batches))
    assert [len(window) for window in updates] == [4, 4, 2]
    assert len(torch.cat([inputs for window in updates for inputs, _ in window]).unique(dim=0)) == 20
    norms = train_plainly(plain, sgd(plain.parameters()), updates, functools.partial(loss_over, 4), clip=0.9)
    assert accelerator.clip_grad_norm_(model.parameters(), 1) == pytest.approx(norms[-1], rel=1e-4)
    assert_same_weights(model.module, plain, before)


def test_ranks_are_counted_if_the_script_asks_before_it_has_a_plugin():
    assert PartialState().num_processes == 2
    assert Accelerator(deepspeed_plugin=plugin_for(2)).gather(torch.tensor([dist.get_rank()])).tolist() == [0, 1]


@pytest.mark.parametrize("stage", [2, 3])
def test_dummies_stand_for_the_config_s_optimizer_and_scheduler(stage):
    schedule = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto")
    plugin = plugin_for(
        stage,
        optimizer={"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "eps": 1e-4}},
        scheduler={"type": "WarmupDecayLR", "params": schedule},
    )
    accelerator = Accelerator(deepspeed_plugin=plugin)
    model, plain = seeded(Mlp), seeded(Mlp)
    before = snapshot(plain)
    optimizer = DummyOptim(model.parameters(), lr=0.01, weight_decay=0.1)
    scheduler = DummyScheduler(optimizer, total_num_steps=12, warmup_num_steps=2)
    model, optimizer, batches, scheduler = accelerator.prepare(model, optimizer, loader(24), scheduler)
    updates = windows(train(accelerator, model, optimizer, batches, scheduler))
    rates = [0, 0, 0.01, 0.01, 0.0075, 0.005]
    train_plainly(plain, adamw(plain.parameters()), updates, functools.partial(loss_over, 2), rates=rates)
    assert_same_weights(model.module, plain, before)


@pytest.mark.parametrize(
    "make",
    [
        sgd,
        adamw,
        functools.partial(torch.optim.RMSprop, eps=1e-3),
        functools.partial(torch.optim.Adagrad, eps=1e-3),
        functools.partial(bnb.optim.Lion, lr=0.01, weight_decay=0.1),
    ],
    ids=["SGD", "AdamW", "RMSprop", "Adagrad", "Lion"],
)
def test_offload_keeps_the_algorithm_and_the_script_s_scheduler(make):
    accelerator = Accelerator(deepspeed_plugin=plugin_for(2, {"offload_optimizer": {"device": "cpu"}}))
    model, plain = seeded(Mlp), seeded(Mlp)
    before, optimizer, reference = snapshot(plain), make(model.parameters()), make(plain.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model, optimizer, batches, scheduler = accelerator.prepare(model, optimizer, loader(12), scheduler)
    updates = windows(train(accelerator, model, optimizer, batches, scheduler))
    rates = [reference.defaults["lr"] / 4**number for number in range(3)]  # Accelerate steps it once for each rank
    train_plainly(plain, reference, updates, functools.partial(loss_over, 2), rates=rates)
    assert_same_weights(model.module, plain, before)


@pytest.mark.parametrize(("half", "tolerance"), [("fp16", 0.01), ("bf16", 0.05)])
def test_mixed_precision(half, tolerance):
    blocks = {"fp16": {"enabled": "auto", "initial_scale_power": 8}} if half == "fp16" else {}
    accelerator = Accelerator(deepspeed_plugin=plugin_for(3, **blocks), mixed_precision=half)
    model, plain = seeded(Mlp), seeded(Mlp)
    before = snapshot(plain)
    model, optimizer, batches = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.003), loader())
    assert model.first.weight.dtype == {"fp16": torch.float16, "bf16": torch.bfloat16}[half]
    updates = windows(train(accelerator, model, optimizer, batches))
    train_plainly(plain, torch.optim.SGD(plain.parameters(), 0.003), updates, functools.partial(loss_over, 2))
    assert_same_update(model.module, plain, before, tolerance)


@pytest.mark.parametrize(("saved_at", "loaded_at"), [(2, 2), (3, 1)])
def test_save_state_and_load_state(folder, saved_at, loaded_at):
    ends = []
    for resumed, stage in enumerate([saved_at, loaded_at]):
        accelerator = Accelerator(deepspeed_plugin=plugin_for(stage), gradient_accumulation_steps=2)
        model = seeded(Mlp, seed=resumed)
        optimizer = adamw(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        model, optimizer, batches, scheduler = accelerator.prepare(model, optimizer, loader(), scheduler)
        if resumed:
            accelerator.load_state(str(folder))
        else:
            train(accelerator, model, optimizer, batches, scheduler)
            accelerator.save_state(str(folder))
            accelerator.wait_for_everyone()
        train(accelerator, model, optimizer, batches, scheduler)
        ends.append(shardwise.full_state_dict(model.module))
        accelerator.free_memory()
        accelerator.state._reset_state(reset_partial_state=True)
    torch.testing.assert_close(*ends, rtol=0, atol=0 if saved_at == loaded_at else 1e-6)


@pytest.mark.parametrize(("stage", "lora"), [(2, False), (3, False), (3, True)])
def test_save_pretrained_as_accelerate_s_manual_calls_it(pretrained, folder, stage, lora):
    path = pretrained("gpt2")
    accelerator = Accelerator(deepspeed_plugin=plugin_for(stage, {"stage3_gather_16bit_weights_on_model_save": True}))
    model = AutoModelForCausalLM.from_pretrained(path)
    model = peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=True)) if lora else model
    model, _, batches = accelerator.prepare(model, sgd(model.parameters()), DataLoader(samples(8), 2))
    for batch in batches:
        accelerator.backward(model(**batch).loss)
    accelerator.unwrap_model(model).save_pretrained(
        folder, is_main_process=accelerator.is_main_process, state_dict=accelerator.get_state_dict(model)
    )
    accelerator.wait_for_everyone()
    unset_hf_deepspeed_config()
    loaded = AutoModelForCausalLM.from_pretrained(path if lora else folder)
    loaded = peft.PeftModel.from_pretrained(loaded, folder) if lora else loaded
    torch.testing.assert_close(dict(loaded.state_dict()), shardwise.full_state_dict(model.module), rtol=0, atol=0)

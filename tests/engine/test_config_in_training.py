"""What configs do to a running engine."""

import copy
import json
import logging
import math
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from twin import Mlp, Twin, adamw, config_for, engine_for, inputs, plain_loss, seeded, sgd, train_step

import shardwise
from shardwise.config.auto import auto_keys, flattened
from shardwise.config.named import ARGUMENTS
from shardwise.config.reading import read_config
from shardwise.config.validation import review_config

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
SCRIPT_VALUES = {"train_micro_batch_size_per_gpu": 4, "lr": 1e-2, "warmup_num_steps": 2, "total_num_steps": 100}


def _fitted(raw, folder):
    """A real config with its batch sizes, group sizes and paths made to fit this test."""
    raw = {key: value for key, value in raw.items() if key not in BATCH_KEYS or value == "auto"}
    for name, value in list(flattened(raw)):
        *path, key = name.split(".")
        block = raw
        for part in path:
            block = block[part]
        if key.endswith("_path"):
            block[key] = str(folder)
        elif key in ("mics_shard_size", "zero_hpz_partition_size"):
            block[key] = min(value, dist.get_world_size())
        elif name == "compile.backend":  # the default needs a C++ compiler, and a minute
            block[key] = "aot_eager"
    if "tensor_parallel" in raw:  # the model has no plan of its own
        raw["tensor_parallel"]["partition_config"] = {"layer_specs": [{"patterns": [r"first\.weight"]}]}
    return raw


def _train_or_refuse(paths, folder):
    logging.disable(logging.WARNING)
    refusals = {}
    for path in paths:
        raw, model = _fitted(read_config(path), folder), seeded(Mlp, depth=1)
        optimizer = None if "optimizer" in raw else adamw
        try:
            engine = shardwise.initialize(model=model, optimizer=optimizer, config=raw, auto=SCRIPT_VALUES)[0]
        except shardwise.ConfigError as error:
            refusals[path.name] = str(error)
            continue
        before, updates = shardwise.full_state_dict(model), 0
        # Steps that the first loss scales skip, or that a warm-up gives a rate of zero, do not count.
        while updates < 2:
            assert engine.micro_steps < 50, path.name
            rate = engine.get_lr()[0]
            x = inputs(dist.get_rank() % engine.dp_world_size, engine.micro_steps).to(model.first.weight.dtype)
            engine.backward((engine(x).float() - 1).square().mean())
            engine.step()
            updates += engine.was_step_applied() and rate > 0
        after = shardwise.full_state_dict(model)
        assert all(tensor.isfinite().all() for tensor in after.values()), path.name
        assert any(not torch.equal(before[name], after[name]) for name in before), path.name
        engine.destroy()
    return refusals


def test_every_real_config_trains_or_is_refused_by_name(shared, tmp_path):
    paths = sorted((shared / "configs").glob("*.json"))
    refusals = run_ranks(2, _train_or_refuse, paths, tmp_path, timeout=280)[0]
    errors = {path.name: review_config(read_config(path)).errors for path in paths}
    assert refusals.keys() == {name for name, found in errors.items() if found}
    for name, message in refusals.items():
        for error in errors[name]:
            assert "is not supported; " in error.message and error.key in message and error.message in message


TRAINER_STYLE = {
    **dict.fromkeys([*BATCH_KEYS, "gradient_clipping"], "auto"),
    "fp16": {"enabled": "auto"},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"),
    },
    "zero_optimization": {
        "stage": 3,
        **dict.fromkeys(["reduce_bucket_size", "stage3_prefetch_bucket_size"], "auto"),
        "stage3_param_persistence_threshold": "auto",
    },
}


def _auto_without_trainer(path):
    model = seeded(Mlp)
    with pytest.raises(shardwise.ConfigError) as caught:
        shardwise.initialize(model=model, config=path)
    assert all(f'"{name}": ...' in str(caught.value) for name in SCRIPT_VALUES)

    twin = Twin(model, lambda parameters: torch.optim.AdamW(parameters, eps=1e-4, weight_decay=0), clip=1.0)
    supplied = {**SCRIPT_VALUES, "hidden_size": 4096, "optimizer.params.eps": 1e-4}
    engine = shardwise.initialize(model=model, config=path, auto=supplied)[0]
    assert not list(auto_keys(engine.config))
    assert {type(key) for key in engine.config} == {str}
    assert [engine.config[key] for key in BATCH_KEYS] == [8, 4, 1]
    assert list(engine.config["zero_optimization"].values()) == [3, 4096**2, 15099494, 40960]
    for step, rate in enumerate([0, 0, 1e-2, 1e-2]):
        twin.optimizer.param_groups[0]["lr"] = rate
        train_step(engine, plain_loss, step)
        twin.step(plain_loss, [step])
    twin.assert_matches(engine)


def test_auto_is_resolved_up_front_or_listed(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TRAINER_STYLE))
    run_ranks(2, _auto_without_trainer, tmp_path / "config.json")


def _auto_from_model_and_optimizer():
    def make_optimizer(parameters):
        return torch.optim.SGD([{"params": parameters[:2], "lr": 0.5}, {"params": parameters[2:]}], lr=0.25)

    model = seeded(Mlp).bfloat16()
    model.config = SimpleNamespace(text_config=SimpleNamespace(hidden_sizes=[7, 13]))
    supplied = {"train_batch_size": 8, "warmup_num_steps": 2, "total_num_steps": 10}
    engine = shardwise.initialize(model=model, optimizer=make_optimizer, config=TRAINER_STYLE, auto=supplied)[0]
    assert engine.bfloat16_enabled() and not engine.fp16_enabled()
    assert engine.config["zero_optimization"]["reduce_bucket_size"] == 169
    engine.lr_scheduler.step(1)
    assert engine.get_lr() == [0.5, 0.25]

    optimizer = sgd((model := seeded(Mlp)).parameters())
    schedule = torch.optim.lr_scheduler.ConstantLR(optimizer)
    options = {"optimizer": optimizer, "lr_scheduler": schedule, "auto": {"train_batch_size": 8}}
    assert shardwise.initialize(model=model, config=TRAINER_STYLE, **options)[3] is schedule


def test_auto_asks_the_model_and_the_optimizer():
    run_ranks(1, _auto_from_model_and_optimizer)


def test_a_real_trainer_config_without_trainer(shared):
    raw = read_config(shared / "configs" / "huggingface__transformers__ds_config_zero3.json")
    assert review_config(raw).awaited == [
        "train_micro_batch_size_per_gpu",
        "optimizer.params.lr",
        "scheduler.params.warmup_max_lr",
        "scheduler.params.warmup_num_steps",
    ]
    raw["zero_optimization"]["stage3_prefetch_bucket_size"] = 15099494.4
    assert review_config(raw).config.zero_optimization.stage3_prefetch_bucket_size == 15099494


def _every_named_type():
    values = {"milestones": ["1"], "total_steps": "9"}
    for block, kinds in ARGUMENTS.items():
        for kind, arguments in kinds.items():
            params = {name: values.get(name, "1") for name, required in arguments.items() if required or name in values}
            config = config_for(0, optimizer={"type": "Adam"}) | {block: {"type": kind.upper(), "params": params}}
            if not review_config(config).errors:
                engine = shardwise.initialize(model=seeded(Mlp, depth=1), config=copy.deepcopy(config))[0]
                engine.backward(plain_loss(engine, 0, 0))
                engine.step({"metrics": 1.0} if kind == "ReduceLROnPlateau" else None)
                assert engine.was_step_applied() and math.isfinite(engine.get_lr()[0]), kind


def test_every_type_that_check_accepts_can_be_built():
    run_ranks(1, _every_named_type)


def _amp(stage):
    model = seeded(Mlp)
    twin = Twin(model)

    def autocast_loss(model, rank, batch):
        with torch.autocast("cpu", torch.float16):
            return plain_loss(model, rank, batch)

    amp = {"enabled": True, "opt_level": "O1", "loss_scale": 1}
    engine = engine_for(model, config_for(stage, amp=amp, shardwise={"cpu_fp32_matmul": False}))
    assert engine(inputs(0, 0)).dtype == torch.float16 and model.first.weight.dtype == torch.float32
    train_step(engine, plain_loss, 0)
    twin.step(autocast_loss, [0])
    twin.assert_matches(engine, atol=1e-4)
    scaler = engine_for(seeded(Mlp), config_for(stage, amp={"enabled": True})).optimizer.scaler
    assert scaler.dynamic and scaler.scale == 2**16
    assert (
        engine_for(seeded(Mlp), config_for(stage, amp={**amp, "opt_level": "O0"}))(inputs(0, 0)).dtype == torch.float32
    )


@pytest.mark.parametrize("stage", [1, 3])
def test_amp_is_autocast(stage):
    run_ranks(2, _amp, stage)

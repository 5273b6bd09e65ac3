"""Uses the alias as a script for DeepSpeed would. `test_alias.py` runs it on two ranks."""

import argparse
import copy
import importlib
import pickle
from pathlib import Path

import deepspeed
import deepspeed.comm as dist
import pytest
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.lamb import FusedLamb
from deepspeed.ops.lion import DeepSpeedCPULion, FusedLion
from deepspeed.runtime.fp16.onebit import OnebitAdam
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils.zero_to_fp32 import load_state_dict_from_zero_checkpoint
from torch.optim import Adagrad, Adam, AdamW
from twin import Mlp, Twin, plain_loss, seeded, train_step

from shardwise.integrations.alias.names import MODULES
from shardwise.optim.plain import Lamb, Lion

for module, names in MODULES.items():
    for name in names:
        getattr(importlib.import_module(module), name)

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, required=True)
args = deepspeed.add_config_arguments(parser).parse_args()
accelerator = get_accelerator()
accelerator.set_device(args.local_rank)
deepspeed.init_distributed(accelerator.communication_backend_name())
assert args.local_rank == dist.get_local_rank() == dist.get_rank()
total = torch.tensor(dist.get_rank() + 1.0).to(accelerator.current_device_name())
dist.all_reduce(total, dist.ReduceOp.SUM, dist.get_world_group())
dist.all_gather_into_tensor(output_tensor=(ranks := torch.empty(2)), tensor=torch.full([1], 1.0 * dist.get_rank()))
assert ranks.tolist() == [0, 1]
accelerator.synchronize(device_index=0)
accelerator.empty_cache()
assert total == 3 and accelerator.on_accelerator(total)
assert 0 < accelerator.memory_allocated(device_index=0) < accelerator.total_memory()

adam = {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}
lion = {"lr": 0.01, "weight_decay": 0.1}
for theirs, options, plain, plain_options in [
    (FusedAdam, adam, AdamW, adam),
    (FusedAdam, {**adam, "adam_w_mode": False}, Adam, adam),
    (DeepSpeedCPUAdam, {"eps": 1e-4}, AdamW, {"eps": 1e-4, "weight_decay": 0}),
    (DeepSpeedCPUAdam, {**adam, "adamw_mode": False}, Adam, adam),
    (DeepSpeedCPUAdagrad, adam, Adagrad, adam),
    (DeepSpeedCPULion, lion, Lion, lion),
    (FusedLion, lion, Lion, lion),
    (FusedLamb, adam, Lamb, adam),
]:
    twin = Twin(seeded(Mlp), lambda parameters: plain(parameters, **plain_options))  # noqa: B023
    with deepspeed.zero.Init(config_dict_or_path=args.deepspeed_config):
        model = seeded(Mlp)
    engine, *_ = deepspeed.initialize(args, model, theirs(model.parameters(), **options))
    assert isinstance(engine, deepspeed.DeepSpeedEngine)
    for batch in range(3):
        train_step(engine, plain_loss, batch)
        twin.step(plain_loss, [batch])
    twin.assert_matches(engine)
with pytest.raises(ValueError, match="no 1-bit optimizers"):
    OnebitAdam(model.parameters())

weight = model.first.weight
assert (weight.ds_numel, weight.ds_shape, weight.partition_numel()) == (65, (13, 5), 33)
assert len({parameter.ds_id for parameter in model.parameters()}) == len(list(model.parameters()))
assert weight.ds_status == ZeroParamStatus.NOT_AVAILABLE
with deepspeed.zero.GatheredParameters([weight]):
    assert weight.ds_status == ZeroParamStatus.AVAILABLE
assert not hasattr(twin.model.first.weight, "ds_id") and not hasattr(copy.deepcopy(weight), "ds_id")
with pytest.raises(AttributeError, match=r"all_gather: use zero.GatheredParameters"):
    weight.all_gather()
assert not weight.ds_active_sub_modules

held = weight.ds_tensor  # it follows updates, and each rank may write its own part
train_step(engine, plain_loss, 3)
twin.step(plain_loss, [3])
own = torch.nn.functional.pad(twin.model.first.weight.detach().flatten(), (0, 1)).view(2, 33)[dist.get_rank()]
torch.testing.assert_close([held.clone(), held.data[3:9] * 1], [own, own[3:9]], rtol=0, atol=1e-5)
held[:2] = dist.get_rank()
held.data.mul_(2)
held.data = held.data.to("cpu", copy=True)
held.data = held + 1
with torch.no_grad():
    twin.model.first.weight.view(-1)[[0, 1, 33, 34]] = torch.tensor([0.0, 0, 1, 1])
    twin.model.first.weight.mul_(2).add_(1)
twin.assert_matches(engine)
with pytest.raises(RuntimeError, match="pass a clone"):
    dist.all_reduce(held)
for parameter in (weight, torch.nn.Parameter(torch.ones(1))):
    parameter.ds_numel, parameter.partition = 7, "theirs"
    assert (parameter.ds_numel, parameter.partition) == (7, "theirs")
assert deepspeed.utils.set_z3_leaf_modules(model, ["Sequential"]) == list(model.blocks)

engine.save_checkpoint("saves")
loaded = load_state_dict_from_zero_checkpoint(Mlp(), "saves")
torch.testing.assert_close(loaded.state_dict(), twin.model.state_dict(), rtol=0, atol=1e-5)
assert Path("saves/zero_to_fp32.py").exists()
if dist.get_rank() == 0:
    Path("optimizer.pickle").write_bytes(pickle.dumps(FusedAdam(loaded.parameters())))
print("all checks passed")

"""Calls DeepSpeed's lesser names, on the real one or under the alias, and saves what they gave."""

import inspect
import itertools
import sys

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import utils
from deepspeed.accelerator import get_accelerator
from deepspeed.compression.helper import recursive_getattr
from deepspeed.profiling import flops_profiler
from deepspeed.runtime.torch_autocast import get_default_autocast_lower_precision_modules
from deepspeed.runtime.zero.offload_config import OffloadDeviceEnum, OffloadStateTypeEnum
from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict
from twin import Mlp, config_for, plain_loss, seeded

from shardwise.integrations.alias import accelerator, names

name, facts, tensors = sys.argv[1], {}, {}
deepspeed.init_distributed("gloo")
rank = dist.get_rank()


def arguments(function):
    kept = inspect.signature(function).parameters.values()
    return [each.name for each in kept if each.name != "self" and each.kind == each.POSITIONAL_OR_KEYWORD]


model = seeded(Mlp)
facts["leaves"] = [
    len(utils.set_z3_leaf_modules(model, ["Sequential"])),
    utils.set_z3_leaf_modules_by_suffix(model, ["last", "none"], raise_if_not_found=False)[1],
    len(utils.set_z3_leaf_modules_by_name(model, ["blocks.0"], flag=False)[0]),
    [path for path, module in model.named_modules() if module in utils.get_z3_leaf_modules(model)],
    len(utils.unset_z3_leaf_modules(model, [torch.nn.Sequential])),
    utils.z3_leaf_module(recursive_getattr(model, "last")),
]
facts["profile"] = flops_profiler.get_model_profile(seeded(Mlp), (4, 5), print_profile=False)[1:]
facts["texts"] = [flops_profiler.flops_to_string(3.14159e12), flops_profiler.params_to_string(7e9)]
facts["repeats"] = list(itertools.islice(utils.RepeatingLoader([1, 2]), 5))
facts["constants"] = [deepspeed.version, get_default_autocast_lower_precision_modules()]
facts["enums"] = [member.value for member in (*OffloadDeviceEnum, *OffloadStateTypeEnum)]
tiled = deepspeed.zero.TiledLinear(5, 13, in_splits=2, out_splits=3, init_linear=model.first)
tensors["tiled"] = [dict(tiled.state_dict()), tiled(torch.ones(2, 5)).detach()]
(tracker := deepspeed.checkpointing.get_cuda_rng_tracker()).add("mine", 3)
with tracker.fork("mine"):
    tensors["stream"] = torch.rand(3)

adam = {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-4, "torch_adam": True}}
config = config_for(3, zero={"stage3_gather_16bit_weights_on_model_save": True}, optimizer=adam)
engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
weight = model.first.weight
for batch in range(3):
    engine.scale(plain_loss(engine, rank, batch)).backward()
    tensors[f"gradient {batch}"] = (gradient := utils.safe_get_local_grad(weight)).clone()
    utils.safe_set_local_grad(weight, gradient * (1 + rank))
    engine.optimizer.check_overflow()
    facts[f"overflow {batch}"] = engine.optimizer.overflow, engine.optimizer.loss_scaler.cur_scale
    engine.step()
    tensors[f"moment {batch}"] = (moment := utils.safe_get_local_optimizer_state(weight, "exp_avg")).clone()
    utils.safe_set_local_optimizer_state(weight, moment / (2 + rank), "exp_avg")
    tensors[f"master {batch}"] = utils.safe_get_local_fp32_param(weight).clone()
    tensors[f"partition {batch}"] = weight.ds_tensor.clone()
    engine.empty_partition_cache()
engine.set_train_batch_size(24)
engine.tput_timer.update_epoch_count()
facts["sizes"] = engine.gradient_accumulation_steps(), engine.dp_world_size, weight.ds_tensor.ds_numel
facts["timer"] = engine.tput_timer.epoch_count, engine.tput_timer.global_step_count
tensors["consolidated"] = dict(engine._consolidated_16bit_state_dict() or {})
engine.save_checkpoint(name)
dist.barrier()
if rank == 0:
    convert_zero_checkpoint_to_fp32_state_dict(name, f"{name}-plain")
    tensors["converted"] = dict(torch.load(f"{name}-plain/pytorch_model.bin"))

# Every keyword of DeepSpeed's must be one of ours too.
signatures = facts["arguments"] = {}
for method in (m for m in dir(accelerator.Accelerator) if m[0] != "_" and hasattr(get_accelerator(), m)):
    signatures[f"get_accelerator().{method}"] = arguments(getattr(get_accelerator(), method))
for method in ("check_overflow", "offload_states", "reload_states"):
    signatures[f"optimizer.{method}"] = arguments(getattr(engine.optimizer, method))
for method in ("offload_states", "reload_states", "scale", "set_train_batch_size", "set_train_micro_batch_size"):
    signatures[f"engine.{method}"] = arguments(getattr(engine, method))
for module, table in names.MODULES.items():
    if module.startswith(("deepspeed.utils", "deepspeed.profiling", "deepspeed.runtime.zero.stage")):
        for each in (each for each in table if each not in ("logger", "log_dist", "groups")):
            signatures[f"{module}.{each}"] = arguments(getattr(__import__(module, fromlist=[each]), each))
torch.save({"facts": facts, "tensors": tensors}, f"{name}{rank}.pt")

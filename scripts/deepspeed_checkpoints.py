"""Write tests/data/deepspeed with real DeepSpeed: a checkpoint after 3 steps, and the weights then and 3 steps later.

    DS_ACCELERATOR=cpu torchrun --standalone --nproc-per-node 2 scripts/deepspeed_checkpoints.py [RUN ...]

It needs Shardwise, deepspeed 0.20.3, ninja and a C++ compiler, in an environment of their own.
"""

import copy
import shutil
import sys
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import safe_get_full_fp32_param
from safetensors.torch import save_file

TESTS = Path(__file__).parents[1] / "tests"
sys.path.insert(0, str(TESTS / "helpers"))

from checkpointed import DEEPSPEED_RUNS, loss_on, tied, two_groups  # noqa: E402


def masters(engine, prefix):
    """The accessor gives nothing at stage 0, and with `round_robin_gradients` another parameter's values."""
    weights = {}
    for name, parameter in engine.module.named_parameters():
        if parameter.requires_grad:
            is_master = parameter.dtype == torch.float32 and engine.zero_optimization_stage() < 3
            master = None if is_master else safe_get_full_fp32_param(parameter)
            weights[f"{prefix}/{name}"] = (parameter if master is None else master).detach().clone()
    return weights


def write(folder, config):
    model = tied()
    engine, *_ = deepspeed.initialize(model=model, model_parameters=two_groups(model), config=copy.deepcopy(config))
    for batch in range(6):
        if batch == 3:
            engine.save_checkpoint(str(folder), client_state={"epoch": 1, "seen": [0, 1, 2]})
            saved = masters(engine, "saved")
        engine.backward(loss_on(engine, batch, dist.get_rank(), dist.get_world_size()))
        engine.step()
    continued = masters(engine, "continued")
    if dist.get_rank() == 0:
        facts = {"lr": engine.get_lr()[0], "loss_scale": getattr(engine.optimizer, "cur_scale", 1)}
        save_file(saved | continued, folder / "expected.safetensors", {key: str(value) for key, value in facts.items()})
        for script in folder.glob("*.py"):  # DeepSpeed's own converters, which are not ours to ship
            script.unlink()


def main():
    deepspeed.init_distributed("gloo")
    get_accelerator().is_fp16_supported = lambda: True  # it works on any CPU, only slowly
    for name in sys.argv[1:] or DEEPSPEED_RUNS:
        folder = TESTS / "data" / "deepspeed" / name
        if dist.get_rank() == 0:
            shutil.rmtree(folder, ignore_errors=True)
        dist.barrier()
        write(folder, DEEPSPEED_RUNS[name])


if __name__ == "__main__":
    main()

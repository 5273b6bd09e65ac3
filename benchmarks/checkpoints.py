"""Time saving and loading beside DeepSpeed and PyTorch's distributed checkpoint, on the same model and disk.

    torchrun --standalone --nproc-per-node 2 benchmarks/checkpoints.py [--width 1024] [--layers 32] [--folder DIR]

All three shard fp32 weights and AdamW state fully. DeepSpeed is left out if it is not installed.
Shardwise and PyTorch flush their files to the disk and DeepSpeed does not, so "durable" adds a flush to each save.
Only Shardwise verifies checksums. Loads come from the page cache.
"""

import argparse
import importlib.util
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardwise

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}},
    "zero_optimization": {"stage": 3},
}


class OnEngine:
    def __init__(self, library, model, batch, **config):
        self.engine = library.initialize(model=model, config=CONFIG | config)[0]
        self.engine.backward(self.engine(batch).square().mean())
        self.engine.step()

    def save(self, folder):
        self.engine.save_checkpoint(str(folder))

    def wait(self):
        getattr(self.engine, "wait_for_checkpoint", lambda: None)()

    def load(self, folder):
        path, _ = self.engine.load_checkpoint(str(folder))
        assert path


class OnFsdp:
    def __init__(self, model, batch, background=False):
        mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        self.model, self.optimizer = model, torch.optim.AdamW(model.parameters())
        model(batch).square().mean().backward()
        self.optimizer.step()
        self.group, self.pending = dist.new_group(backend="gloo") if background else None, None

    def state(self):
        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))

    def save(self, folder):
        if self.group:
            self.pending = dcp.async_save(self.state(), checkpoint_id=folder, process_group=self.group)
        else:
            dcp.save(self.state(), checkpoint_id=folder)

    def wait(self):
        if self.pending:
            self.pending.result()

    def load(self, folder):
        state = self.state()
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def seconds(action, *arguments):
    """Of the slowest rank."""
    dist.barrier()
    start = time.perf_counter()
    action(*arguments)
    torch.get_device_module(DEVICE).synchronize()
    taken = torch.tensor(time.perf_counter() - start, device=DEVICE)
    dist.all_reduce(taken, dist.ReduceOp.MAX)
    return float(taken)


def flush(folder):
    for path in sorted(folder.rglob("*"))[dist.get_rank() :: dist.get_world_size()]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def one_round(trainer, folder):
    start = time.perf_counter()
    blocked = seconds(trainer.save, folder)
    seconds(trainer.wait)
    seconds(flush, folder)
    figures = {"save": blocked, "durable": time.perf_counter() - start, "load": seconds(trainer.load, folder)}
    figures["MB"] = sum(path.stat().st_size for path in folder.rglob("*")) / 1e6
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder)
    dist.barrier()
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", help="on the disk to measure, which all ranks must see")
    args = parser.parse_args()
    shardwise.init_distributed()
    batch = torch.ones(1, args.width, device=DEVICE)

    def model():
        return nn.Sequential(*(nn.Linear(args.width, args.width) for _ in range(args.layers))).to(DEVICE)

    trainers = {
        "Shardwise": OnEngine(shardwise, model(), batch),
        "Shardwise, background": OnEngine(shardwise, model(), batch, shardwise={"background_save": True}),
        "PyTorch DCP": OnFsdp(model(), batch),
        "PyTorch DCP, async": OnFsdp(model(), batch, background=True),
    }
    if importlib.util.find_spec("deepspeed"):
        trainers["DeepSpeed"] = OnEngine(importlib.import_module("deepspeed"), model(), batch)
    root = [tempfile.mkdtemp(dir=args.folder) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(root)
    # In turns, so that a slow spell of the disk falls on all. The first round warms up.
    rounds = [
        {name: one_round(trainer, Path(root[0]) / "saved") for name, trainer in trainers.items()}
        for _ in range(args.repeats + 1)
    ][1:]
    if dist.get_rank() == 0:
        os.rmdir(root[0])
        print(f"{args.layers} x Linear({args.width}, {args.width}), {dist.get_world_size()} rank(s) on {DEVICE}")
        print(f"median seconds of {args.repeats} (and their ratio to Shardwise)")
        print(f"{'':22}{'save blocks':>18}{'durable after':>18}{'load':>18}{'MB':>9}")
        medians = {
            name: {what: statistics.median(each[name][what] for each in rounds) for what in rounds[0][name]}
            for name in trainers
        }
        for name, own in medians.items():
            cells = [f"{own[w]:.3f} ({own[w] / medians['Shardwise'][w]:.2f}x)" for w in ("save", "durable", "load")]
            print(f"{name:22}{''.join(cell.rjust(18) for cell in cells)}{own['MB']:9.1f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

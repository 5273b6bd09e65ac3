"""Kill a job that saves after every step, at random times, and check that no save that had returned is ever lost.

    python scripts/checkpoint_kills.py [--kills 100] [--ranks 2] [--seed 0] [--folder DIR]

Each job resumes from the one before. What it loads must equal, to the bit, a run that was never stopped.
"""

import argparse
import collections
import faulthandler
import hashlib
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch._dynamo  # the first optimizer imports it, which every rank would otherwise wait for
import torch.distributed as dist
from torch import nn

import shardwise
import shardwise.engine.initialize

# The ranks fork from this process, which has imported torch and never runs it.
FORK = multiprocessing.get_context("fork")
WAYS = {
    "new tags": (None, {"keep_last_checkpoints": 2}),
    "one tag": ("only", {}),
    "background": (None, {"keep_last_checkpoints": 1, "background_save": True}),
    "one tag, background": ("only", {"background_save": True}),
}


def build(options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 257), nn.Dropout(0.1), nn.Tanh(), nn.Linear(257, 128))
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 10_000}},
        "zero_optimization": {"stage": 2},
        "shardwise": {"fused_step": False, **options},  # the fused kernels take longer to load than a job lives
    }
    torch.manual_seed(dist.get_rank())
    return shardwise.initialize(model=model, config=config)[0]


def train_step(engine):
    batch = torch.randn(2, 128)
    engine.backward((engine(batch) - batch).square().mean())
    engine.step()


def fingerprint(engine):
    tensors = []
    for parameter in engine.module.parameters():
        tensors.append(shardwise.safe_get_full_fp32_param(parameter))
        tensors += [shardwise.safe_get_full_optimizer_state(parameter, key) for key in ("exp_avg", "exp_avg_sq")]
    content = b"".join(tensor.numpy().tobytes() for tensor in [*tensors, torch.get_rng_state()] if tensor is not None)
    return hashlib.sha256(content + repr(engine.get_lr()).encode()).hexdigest()


def keep_saving(report, folder, way, saved, saving):
    tag, options = WAYS[way]
    engine = build(options)
    engine.load_checkpoint(folder)
    report((engine.global_steps, fingerprint(engine)))
    train_step(engine)
    report("warm")
    while True:
        step, saving.value = engine.global_steps, True
        engine.save_checkpoint(folder, tag)
        if options.get("background_save"):
            train_step(engine)
            engine.wait_for_checkpoint()
        saved.value, saving.value = step, False
        train_step(engine)


def never_stopped(report, steps):
    engine, fingerprints = build({}), {}
    while True:
        if engine.global_steps in steps:
            fingerprints[engine.global_steps] = fingerprint(engine)
        if engine.global_steps == max(steps):
            return report(fingerprints)
        train_step(engine)


def rank_main(rank, ranks, store, pipe, work, arguments):
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    logging.disable()  # the first job finds nothing to load, and the survivors of a kill say so
    faulthandler.register(signal.SIGUSR1)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)
    try:
        work(pipe.send if rank == 0 else lambda _: None, *arguments)
    except shardwise.RankLostError:
        os._exit(0)


class Job:
    def __init__(self, ranks, work, *arguments):
        self._scratch = tempfile.TemporaryDirectory()
        self._pipe, theirs = FORK.Pipe(duplex=False)
        common = (ranks, f"{self._scratch.name}/store", theirs, work, arguments)
        self.ranks = [FORK.Process(target=rank_main, args=(rank, *common), daemon=True) for rank in range(ranks)]
        for process in self.ranks:
            process.start()
        theirs.close()

    def hear(self):
        if not self._pipe.poll(600):
            sys.exit("FAILED: the job hangs")
        try:
            return self._pipe.recv()
        except EOFError:
            sys.exit("FAILED: the job stopped with the error above")

    def end(self, victims):
        for process in victims:
            process.kill()
        for process in self.ranks:
            process.join(60)
            if process.exitcode is None:
                os.kill(process.pid, signal.SIGUSR1)  # it prints where it is
                time.sleep(1)
            if process.exitcode not in (0, -9):
                sys.exit(f"FAILED: a rank {'hangs' if process.exitcode is None else 'raised the error above'}")
        self._scratch.cleanup()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", help="where to save, to try another file system")
    args = parser.parse_args()
    dice, loaded, counts = random.Random(args.seed), [], collections.Counter()
    saved, saving = FORK.RawValue("q", 0), FORK.RawValue("b", False)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        for number in range(args.kills + 1):
            promised, saving.value = saved.value, False
            job = Job(args.ranks, keep_saving, Path(folder), dice.choice(list(WAYS)), saved, saving)
            loaded.append(job.hear())
            if loaded[-1][0] < promised:
                sys.exit(f"FAILED: step {promised} had been saved, and step {loaded[-1][0]} was loaded")
            job.hear()
            if number < args.kills:
                time.sleep(dice.uniform(0, 0.3))
            victims = job.ranks if dice.random() < 0.5 else [dice.choice(job.ranks)]
            if number < args.kills:
                counts.update({"inside a save": saving.value, "of all ranks at once": victims is job.ranks})
            job.end(victims)
    job = Job(args.ranks, never_stopped, {step for step, _ in loaded})
    expected = job.hear()
    job.end([])
    if wrong := [step for step, found in loaded if found != expected[step]]:
        sys.exit(f"FAILED: steps {wrong} differ from the run that was never stopped")
    print(f"{args.kills} kills on {args.ranks} rank(s): {', '.join(f'{n} {what}' for what, n in counts.items())}")
    print(f"nothing lost: resumed at {len(expected)} different steps up to {max(expected)}, each exact to the bit")


if __name__ == "__main__":
    main()

"""Memory over 1,000 steps at each stage, in bf16 on 2 ranks. Fails if it grows by over 2% after the first 100."""

import sys

import torch
import torch.distributed as dist
from engines import prepare
from jobs import JOBS
from measure import memory, on_ranks, report

import shardwise

READ_AT = (100, 500, 1000)


def rank_main(stage: str) -> None:
    shardwise.init_distributed("gloo")
    job, device, readings = JOBS["small"], torch.device("cpu"), []
    step = prepare(f"shardwise-{stage}", job.build(), job, "bf16", device)
    for number in range(1, READ_AT[-1] + 1):
        step(job.batch(number, dist.get_rank(), device))
        if number in READ_AT:
            readings.append(memory("RssAnon"))
    report(readings)


def main() -> None:
    print(f"MiB of both ranks after {', '.join(map(str, READ_AT))} steps")
    growth = []
    for stage in "123":
        totals = [sum(readings) for readings in zip(*on_ranks(__file__, stage), strict=True)]
        print(f"stage {stage}", *(f"{total / 2**20:9.1f}" for total in totals), flush=True)
        growth.append(totals[-1] / totals[0])
    if max(growth) > 1.02:
        sys.exit("memory grew")


if __name__ == "__main__":
    rank_main(*sys.argv[2:]) if sys.argv[1:2] == ["--rank"] else main()

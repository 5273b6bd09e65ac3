"""Step time and peak memory beside DeepSpeed, FSDP2 and DDP. Writes build/bench/training.json and training.png."""

import argparse
import cProfile
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from engines import prepare
from jobs import JOBS
from measure import on_ranks, proportional, report, reset_peak_memory

import shardwise

WARM_UP, TIMED = 3, 5
ALL = [
    "floor",
    "ddp",
    "fsdp2",
    "fsdp2+kept",
    *(f"{engine}-{stage}" for stage in (1, 2, 3) for engine in ("deepspeed", "shardwise")),
]
HALF = [engine for engine in ALL if engine != "ddp"]  # DDP keeps no masters
STAGE_3 = ["floor", "fsdp2", "deepspeed-3", "shardwise-3"]
BY_MESSAGES = ["shardwise-2+messages", "shardwise-3+messages"]
OFFLOADED = ["deepspeed-3+offload", "shardwise-3+offload"]
SLOW_LINK = [f"shardwise-3+slow-link{more}" for more in ("", "+no-prefetch", "+prefetch-first")]
SUITES = {
    "main": [("roberta", "fp32", [*ALL, *BY_MESSAGES]), ("roberta", "bf16", HALF)],
    "language-model": [(job, "fp32", [*STAGE_3, *OFFLOADED, BY_MESSAGES[-1]]) for job in ("smol", "smol-lora")],
    "shapes": [("roberta-heavy", "bf16", STAGE_3), ("llama", "bf16", STAGE_3)],
    "overhead": [("100-layers", "fp32", STAGE_3), ("1000-layers", "fp32", STAGE_3)],
    "host": [("llama-tiny", "fp32", ["floor", "fsdp2", "fully_shard", "shardwise-3"])],
    "scaling": [("20-million", "fp32", ["shardwise-3"]), ("200-million", "fp32", ["shardwise-3"])],
    "switches": [
        ("roberta", "fp16", ["shardwise-1", "shardwise-1+unfused", "shardwise-1+native-matmul"]),
        ("roberta", "bf16", ["shardwise-3", "shardwise-3+disk", *SLOW_LINK]),
    ],
}
# The functions, as cProfile names them, behind each part of a step's time on the CPU.
PARTS = {
    "messages": ("c10d.wait", "c10d.send", "c10d.recv"),
    "copies": ("'copy_'",),
    "averaging": ("lerp",),
    "update": ("_adam", "_sum_of_squares"),
}


def rank_main(job_name: str, precision: str, engine: str) -> None:
    if engine.startswith("deepspeed"):
        import deepspeed  # noqa: F401  (before the baseline, like every other import)
    # FSDP2 takes the norm of offloaded gradients on the host.
    shardwise.init_distributed("cpu:gloo,cuda:nccl" if engine == "fsdp2+offload" and dist.is_nccl_available() else None)
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    job = JOBS[job_name]
    JOBS["100-layers"].build(), shardwise.initialize, torch.optim.AdamW([torch.zeros(1)])  # lazy imports
    baseline = proportional("VmRSS")
    torch.manual_seed(0)
    model = job.build()
    parameters = sum(tensor.numel() for tensor in model.parameters())
    step = prepare(engine, model, job, precision, device)
    seconds, losses = [], []
    reset_peak_memory()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    for number in range(WARM_UP + TIMED):
        batch = job.batch(number, dist.get_rank(), device)
        dist.barrier()
        start = time.perf_counter()
        losses.append(step(batch).item())
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else proportional("VmHWM") - baseline
    parts = profile(lambda: step(batch)) if engine.startswith("shardwise") and device.type == "cpu" else None
    report({"seconds": seconds[WARM_UP:], "losses": losses, "bytes_per_parameter": peak / parameters, "profile": parts})


def profile(step: Callable[[], object]) -> dict[str, float]:
    """Seconds of one more step. The rest is the model itself, and Python."""
    dist.barrier()
    start = time.perf_counter()
    with cProfile.Profile() as profiler:
        step()
    total = time.perf_counter() - start
    seconds = [(getattr(entry.code, "co_name", entry.code), entry.inlinetime) for entry in profiler.getstats()]
    parts = {part: sum(t for name, t in seconds if any(m in name for m in marks)) for part, marks in PARTS.items()}
    return {**parts, "rest": total - sum(parts.values())}


def compare(job: str, precision: str, engines: list[str], rounds: int, ranks: int | None = None) -> dict[str, Any]:
    """Engines take turns, so that a machine whose speed drifts is unfair to none."""
    runs: dict[str, list[Any]] = {engine: [] for engine in engines}
    for _ in range(rounds):
        for engine in engines:
            runs[engine].append(on_ranks(__file__, job, precision, engine, ranks=ranks))
    rows = {}
    for engine, results in runs.items():
        steps = [max(times) for each in results for times in zip(*(rank["seconds"] for rank in each), strict=True)]
        rows[engine] = {
            "seconds": statistics.median(steps),
            "range": [min(steps), max(steps)],
            "profile": results[0][0]["profile"],
            "bytes_per_parameter": max(sum(rank["bytes_per_parameter"] for rank in each) for each in results),
            "losses": results[0][0]["losses"],
        }
    reference = rows[next(engine for engine in engines if engine != "floor")]["losses"]
    print(f"\n{job}, {precision}\n{'':38}{'s a step':>9}{'bytes/param':>13}{'loss differs by':>17}")
    for engine, row in rows.items():
        differences = [abs(ours / theirs - 1) for ours, theirs in zip(row["losses"], reference, strict=True)]
        row["loss_difference"] = differences[0] if engine == "floor" else max(differences)  # the floor never updates
        row["loss_agrees"] = row["loss_difference"] < (1e-3 if precision == "fp32" else 5e-2)
        print(
            f"{engine:38}{row['seconds']:9.3f}{row['bytes_per_parameter']:13.1f}{row['loss_difference']:17.1e}",
            flush=True,
        )
    return rows


def draw(results: dict[str, dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 0.8 + sum(0.3 * len(rows) + 0.5 for rows in results.values())), layout="constrained")
    heights = [len(rows) for rows in results.values()]
    grid = figure.subplots(len(results), 2, squeeze=False, sharey="row", height_ratios=heights)
    for (title, rows), pair in zip(results.items(), grid, strict=True):
        colours = ["tab:blue" if engine.startswith("shardwise") else "silver" for engine in rows]
        for axes, key, label in zip(
            pair, ("seconds", "bytes_per_parameter"), ("s a step", "bytes a parameter"), strict=True
        ):
            axes.bar_label(axes.barh(list(rows), [row[key] for row in rows.values()], color=colours), fmt=" %.3g")
            axes.set(title=f"{title}: {label}", xmargin=0.15)
        pair[0].invert_yaxis()
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=list(SUITES), help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    results = {
        f"{job}, {precision} ({suite})": compare(
            job, precision, engines, options.rounds, 1 if suite == "host" else None
        )
        for suite in options.suites
        for job, precision, engines in SUITES[suite]
    }
    folder = Path("build/bench")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "training.json").write_text(json.dumps(results, indent=1))
    draw(results, folder / "training.png")
    if wrong := [
        f"{title}: {name}" for title, rows in results.items() for name, row in rows.items() if not row["loss_agrees"]
    ]:
        sys.exit(f"losses disagree in {'; '.join(wrong)}")


if __name__ == "__main__":
    rank_main(*sys.argv[2:]) if sys.argv[1:2] == ["--rank"] else main()

"""For anyone who has a GPU: the GPU tests, a Llama of 1B beside its peers, and a report in build/gpu-check.md."""

import argparse
import importlib.util
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from training import compare

from shardwise.offload.pipeline import OffloadPipeline
from shardwise.offload.stores import Store
from shardwise.optim.clipping import sum_of_squares
from shardwise.optim.kernels.choice import kernels_for
from shardwise.optim.mapping import algorithm_of
from shardwise.optim.rules import Fused, Row

ENGINES = ["plain", "fsdp2", "shardwise-3", "fully_shard", "fsdp2+offload", "shardwise-3+offload"]
GOALS = {"shardwise-3": ("fsdp2", 0.95), "shardwise-3+offload": ("fsdp2+offload", 0.5)}
BANDWIDTH_GOAL = 0.8
UPDATE_BYTES = 32
"""For each element, with bf16 weights and gradients: two reads of the gradient, and a read and write of the rest."""


def seconds_for(action: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(1 + repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        action()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def update_bandwidth(size: int, repeats: int) -> str:
    """Beside that of a plain copy on the same device."""
    masters = [torch.nn.Parameter(torch.ones(size, device="cuda")) for _ in range(16)]
    device, optimizer = masters[0].device, torch.optim.AdamW(masters)
    rows = [
        (Row(master, 0, master.detach().bfloat16(), Store(device)), master.detach().bfloat16()) for master in masters
    ]
    rule = Fused(optimizer, algorithm_of(optimizer), torch.float32, OffloadPipeline())

    def update() -> None:
        sum_of_squares([gradient for _, gradient in rows], device, OffloadPipeline())
        rule.apply(rows, 1.0)

    source, target = torch.ones(2, 16 * size, device=device)
    copying = 2 * source.nbytes / seconds_for(lambda: target.copy_(source), repeats)
    updating = UPDATE_BYTES * 16 * size / seconds_for(update, repeats)
    kernels = kernels_for(device, frozenset([torch.float32])).__name__.rpartition(".")[2]
    return (
        f"The update, on the `{kernels}` kernels, moves {updating / 1e9:.0f} GB/s: {updating / copying:.2f} of a "
        f"copy's {copying / 1e9:.0f} GB/s. The goal is {BANDWIDTH_GOAL}."
    )


def step_times(job: str) -> tuple[list[str], bool]:
    """Each engine runs apart, so that one that fails leaves the others' figures."""
    engines = ENGINES + ["deepspeed-3", "deepspeed-3+offload"] * bool(importlib.util.find_spec("deepspeed"))
    rows, lines = (
        {},
        ["| Engine | Step, s | Device bytes a parameter | Last loss | Of the peer's time |", "|---" * 5 + "|"],
    )
    for engine in engines:
        try:
            rows[engine] = row = compare(job, "bf16", [engine], rounds=1, ranks=1)[engine]
        except (SystemExit, subprocess.TimeoutExpired) as error:
            print(error, file=sys.stderr)
            lines.append(f"| {engine} | failed: {str(error).strip().splitlines()[-1]} | | | |")
            continue
        peer, goal = GOALS.get(engine, (None, None))
        ratio = f"{row['seconds'] / rows[peer]['seconds']:.2f} (goal {goal})" if peer in rows else ""
        figures = f"{row['seconds']:.3f} | {row['bytes_per_parameter']:.1f} | {row['losses'][-1]:.4f}"
        lines.append(f"| {engine} | {figures} | {ratio} |")
    losses = [row["losses"][-1] for row in rows.values()]
    return lines, set(ENGINES) <= set(rows) and max(losses) < 1.05 * min(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="a tiny model and one test, to rehearse the command")
    toy = parser.parse_args().toy
    if not torch.cuda.is_available():
        sys.exit("gpu-check needs a GPU, and a CUDA build of torch")
    os.environ["USE_HUB_KERNELS"] = "0"  # transformers would fetch them from the network
    os.chdir(Path(__file__).parents[1])
    command = [sys.executable, "-m", "pytest", "-q", "tests/cuda", *["-k", "host_wait_once"] * toy]
    tests = subprocess.run(command, capture_output=True, text=True)
    print(tests.stdout[-6000:], tests.stderr[-2000:], flush=True)
    table, ran_alike = step_times("llama-toy" if toy else "llama-1b")
    lines = [
        f"# {torch.cuda.get_device_name()}, torch {torch.__version__}{', at toy size' * toy}",
        f"Tests: {(tests.stdout.strip().splitlines() or ['they did not start'])[-1]}",
        "\n".join(table),
        update_bandwidth(*(64, 1) if toy else (1 << 24, 9)),
    ]
    Path("build").mkdir(exist_ok=True)
    Path("build/gpu-check.md").write_text(report := "\n\n".join(lines) + "\n")
    print(f"\n{report}")
    if tests.returncode or not ran_alike:
        sys.exit("a test or an engine failed, or the losses differ")


if __name__ == "__main__":
    main()

"""Tensor, expert and pipeline parallelism beside DeepSpeed's, on 2 ranks. The scripts in axes/ are the jobs."""

import json
import math
import os
import statistics
import subprocess
import sys
from pathlib import Path

ENGINES, ROUNDS = ("deepspeed", "shardwise"), 2


def run(axis: str, engine: str) -> dict[str, float]:
    script = Path(__file__).parent / "axes" / f"{axis}.py"
    command = [sys.executable, "-m", "shardwise", "run", "--nproc", "2", str(script), "--engine", engine]
    done = subprocess.run(
        command, env={**os.environ, "OMP_NUM_THREADS": "1"}, capture_output=True, text=True, timeout=900
    )
    if done.returncode:
        sys.exit(f"{axis} on {engine} failed:\n{done.stderr[-4000:]}")
    return json.loads(next(line[line.index("{") :] for line in done.stdout.splitlines() if "step_seconds" in line))


def main(axes: list[str]) -> None:
    for axis in axes:
        rounds = [[run(axis, engine) for engine in ENGINES] for _ in range(ROUNDS)]
        theirs, ours = (
            {key: statistics.median(r[key] for r in runs) for key in runs[0]} for runs in zip(*rounds, strict=True)
        )
        for key, value in ours.items():
            print(
                f"{axis:9}{key:13} DeepSpeed {theirs[key]:9.4f}, Shardwise {value:9.4f} ({value / theirs[key]:.2f})",
                flush=True,
            )
        if not math.isclose(ours["loss"], theirs["loss"], rel_tol=1e-3):
            sys.exit(f"losses disagree in {axis}")


if __name__ == "__main__":
    main(sys.argv[1:] or ["tensor", "experts", "pipeline"])

"""What every benchmark's ranks share: how they are started, and how memory is read. Linux only."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist


def memory(field: str, source: str = "status") -> int:
    """Bytes: VmRSS is now, and VmHWM the peak."""
    line = next(line for line in Path("/proc/self", source).read_text().splitlines() if line.startswith(field))
    return 1024 * int(line.split()[1])


def proportional(field: str) -> int:
    """As PSS, which counts shared pages once among their users. The kernel keeps a peak only for RSS."""
    return memory(field) - memory("Rss:", "smaps_rollup") + memory("Pss:", "smaps_rollup")


def reset_peak_memory() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def on_ranks(script: str, *arguments: str, ranks: int | None = None, timeout: float = 900) -> list[Any]:
    """Run `script --rank ARGUMENTS` on ranks of one thread each, and return what each passed to `report`.

    By default there is one for each GPU, or else two.
    """
    ranks = ranks or torch.cuda.device_count() or 2
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "BENCHMARK_RESULTS": f"{folder}/results.json"}
        command = [sys.executable, "-m", "shardwise", "run", "--nproc", str(ranks), script, "--rank", *arguments]
        run = subprocess.run(command, env=environment, timeout=timeout, capture_output=True, text=True)
        if run.returncode:
            sys.exit(f"{' '.join(arguments)} failed:\n{run.stdout[-2000:]}{run.stderr[-4000:]}")
        return json.loads(Path(environment["BENCHMARK_RESULTS"]).read_text())


def report(result: Any) -> None:
    results = [None] * dist.get_world_size()
    dist.all_gather_object(results, result)
    if dist.get_rank() == 0:
        Path(os.environ["BENCHMARK_RESULTS"]).write_text(json.dumps(results))
    dist.barrier()

"""Start a script as a user would: through the real launcher, in new interpreters, on loopback."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil

TESTS = Path(__file__).parents[1]
EXAMPLES = TESTS.parent / "examples"


def run_job(folder, script, *arguments, nproc=2, as_deepspeed=True, env=None, timeout=280):
    """Run it in `folder`, and return all that it printed. A failure or a hang fails the test."""
    status, output = try_job(folder, script, *arguments, nproc=nproc, alias=as_deepspeed, env=env, timeout=timeout)
    assert status == 0, output
    return output


def try_job(folder, script, *arguments, nproc=2, alias=True, env=None, timeout=280):
    command = [sys.executable, "-m", "shardwise", "run", "--grace", 0, "--nproc", nproc, *["--as-deepspeed"] * alias]
    return try_command(folder, *command, script, *arguments, env=env, timeout=timeout)


def try_command(folder, *command, env=None, timeout=280):
    variables = {
        **os.environ,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),  # DeepSpeed looks for ninja
        "PYTHONPATH": os.pathsep.join([str(TESTS / "frameworks"), os.environ["PYTHONPATH"]]),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "CUDA_VISIBLE_DEVICES": "",
        **(env or {}),
    }
    with subprocess.Popen(
        list(map(str, command)),
        cwd=folder,
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as job:
        try:
            output = job.communicate(timeout=timeout)[0]
        except subprocess.TimeoutExpired:
            for process in [*psutil.Process(job.pid).children(recursive=True), job]:  # not every launcher passes it on
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.terminate()
            output = f"{job.communicate()[0]}\nstill running after {timeout} s: a hang"
        finally:
            job.kill()
    return job.returncode, output

"""Kill ranks at random under `shardwise run --max-restarts`. The job must end, to the bit, as an unbroken one does.

python scripts/restart_kills.py [--kills 20] [--ranks 2] [--seed 0]
"""

import argparse
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

JOB = Path(__file__).with_name("restart_job.py")
LONGEST_RUN = 0.4
STEPS_PER_KILL = 40  # more than fit into LONGEST_RUN


def wait_until(condition, job, log):
    deadline = time.monotonic() + 300
    while not (result := condition()):
        if job.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"FAILED: the job hangs or has ended too soon:\n{log.read_text()}")
        time.sleep(0.01)
    return result


def kill_once(job, log, ranks, dice, known):
    """A quarter of the kills come while the ranks start, connect or load. The rest come after a save or more."""

    def new_ranks():
        found = [child for child in psutil.Process(job.pid).children() if child not in known]
        return found if len(found) == ranks else None

    def last_save():
        latest = log.with_suffix("") / "latest"
        return latest.exists() and latest.read_text()

    processes = wait_until(new_ranks, job, log)
    resumed_from = last_save()
    known.update(processes)
    delay = dice.uniform(0, LONGEST_RUN)
    patience = time.monotonic() + (dice.uniform(0, 5) if dice.random() < 0.25 else 300)
    wait_until(lambda: last_save() != resumed_from or time.monotonic() > patience, job, log)
    time.sleep(delay)
    for victim in processes if dice.random() < 0.25 else [dice.choice(processes)]:
        victim.kill()


def run(folder, ranks, steps, kills, dice):
    log = folder.with_suffix(".log")
    flags = ["--nproc", ranks, "--max-restarts", kills, JOB, folder, steps]
    with log.open("w") as output:
        command = [sys.executable, "-m", "shardwise", "run", *map(str, flags)]
        job, known = subprocess.Popen(command, stdout=output, stderr=output), set()
    try:
        for _ in range(kills):
            kill_once(job, log, ranks, dice, known)
        if job.wait(900):
            sys.exit(f"FAILED:\n{log.read_text()}")
    finally:
        job.terminate()
    return log.read_text()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--ranks", type=int, default=2, choices=[1, 2, 4])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    dice, steps = random.Random(args.seed), STEPS_PER_KILL * (args.kills + 1)
    with tempfile.TemporaryDirectory() as name:
        unbroken = run(Path(name, "unbroken"), args.ranks, steps, 0, dice)
        broken = run(Path(name, "broken"), args.ranks, steps, args.kills, dice)
    expected, found = (sorted(re.findall(r"rank \d+ ends with \w+", output)) for output in (unbroken, broken))
    if len(expected) != args.ranks or found != expected or broken.count("killed by signal 9") != args.kills:
        sys.exit(f"FAILED: expected {expected} after {args.kills} kills:\n{broken}")
    resumed = re.findall(r"rank 0 of \d+ resumes at step (\d+)", broken)
    print(f"{args.kills} kills on {args.ranks} ranks; resumed at steps {', '.join(resumed)}")
    print(f"after {steps} steps, weights, moments and random state equal the unbroken job's to the bit")


if __name__ == "__main__":
    main()

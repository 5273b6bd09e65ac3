"""Run the `shardwise` command in a process of its own, forked from one that has already imported torch."""

import contextlib
import os
import sys
import time

import psutil
from ranks import _CONTEXT


class Command:
    """Use it in a `with` block, which kills whatever it leaves running."""

    def __init__(self, folder, *arguments, env=None):
        self._log = folder / f"output-{time.monotonic_ns()}.txt"
        self._log.touch()
        self._process = _CONTEXT.Process(target=_main, args=(folder, self._log, list(map(str, arguments)), env or {}))
        self._process.start()
        self.process = psutil.Process(self._process.pid)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*self.process.children(recursive=True), self.process]:
                process.kill()

    @property
    def output(self):
        return self._log.read_text()

    def wait(self, timeout=200):
        self._process.join(timeout)
        assert self._process.exitcode is not None, f"still running after {timeout} s:\n{self.output}"
        return self._process.exitcode

    def wait_for(self, text, count=1, timeout=200):
        deadline = time.monotonic() + timeout
        while self.output.count(text) < count:
            assert self._process.is_alive() and time.monotonic() < deadline, f"no {text!r} in:\n{self.output}"
            time.sleep(0.02)


def shardwise(folder, *arguments, env=None):
    """The exit status, and all that was printed."""
    with Command(folder, *arguments, env=env) as command:
        return command.wait(), command.output


def assert_all_end(processes):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while any(map(running, processes)):
        assert time.monotonic() < deadline, [process for process in processes if running(process)]
        time.sleep(0.05)


def _main(folder, log, arguments, env):
    from shardwise.cli import main

    os.chdir(folder)
    os.environ.pop("OMP_NUM_THREADS", None)
    os.environ.update(env)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.argv = ["shardwise", *arguments]
    main()

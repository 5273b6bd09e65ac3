"""What ssh starts on each host. It runs the job that standard input brings, and stops it when told to or cut off."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil


def main() -> None:
    job = json.loads(sys.stdin.readline())
    command = [sys.executable, "-m", "shardwise", "run", *job["arguments"]]
    variables = os.environ | job["variables"]
    try:
        launcher = subprocess.Popen(command, cwd=job["folder"], env=variables, stdin=subprocess.DEVNULL)
    except OSError as error:
        sys.exit(f"error: {error.filename} on {socket.gethostname()}: {error.strerror}")
    threading.Thread(target=_pass_on_signals, args=(psutil.Process(launcher.pid),), daemon=True).start()
    status = launcher.wait()
    os._exit(status if status >= 0 else 128 - status)  # Python would wait for the thread that holds standard input


def _pass_on_signals(launcher: psutil.Process) -> None:
    for name in sys.stdin:
        _stop(launcher, signal.Signals[name.strip()])
    _stop(launcher, signal.SIGTERM)


def _stop(launcher: psutil.Process, number: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        launcher.send_signal(number)
    threading.Thread(target=_kill_once_idle, args=(launcher,), daemon=True).start()


def _kill_once_idle(launcher: psutil.Process) -> None:
    """A launcher that waits for other machines to connect is deaf to signals."""
    with contextlib.suppress(psutil.NoSuchProcess):
        while launcher.children():
            time.sleep(0.1)
        time.sleep(2)
        launcher.kill()


if __name__ == "__main__":
    main()

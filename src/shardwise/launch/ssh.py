"""Start `shardwise run` on each host over ssh, and end them together."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from types import FrameType

from shardwise.errors import ConfigError
from shardwise.launch.hosts import Host
from shardwise.launch.variables import variables_for_hosts

# ssh keeps the first value that it is given for an option, so the user's go before these.
_OPTIONS = ["-T", "-oBatchMode=yes", "-oStrictHostKeyChecking=yes", "-oConnectTimeout=30", "-oServerAliveInterval=15"]
_SSH_FAILED = 255
_SECONDS_TO_REPORT = 3
_SECONDS_PAST_GRACE = 15


def run_over_ssh(
    hosts: Sequence[Host], arguments: Sequence[str], *, address: str | None, options: Sequence[str], grace: float
) -> int:
    """`arguments` are those of `shardwise run` that all hosts share. Returns the job's exit status."""
    ssh = ["ssh", *options, *_OPTIONS, "--"]
    variables = variables_for_hosts()
    try:
        address = address or _address_of(hosts[0].name, ssh)
        with _Sessions(grace) as sessions:
            for number, host in enumerate(hosts):
                gpus = ",".join(map(str, host.gpus or ()))
                slots = f"--include=localhost:{gpus}" if gpus else f"--num_gpus={host.ranks}"
                place = [f"--nnodes={len(hosts)}", f"--node-rank={number}", f"--master-addr={address}", slots]
                sessions.start(ssh, host.name, [*place, *arguments], variables)
            return sessions.wait()
    except OSError as error:
        raise ConfigError(f"cannot start ssh: {error.strerror}") from None


def _address_of(host: str, ssh: Sequence[str]) -> str:
    """The name may be one that only ssh's configuration knows."""
    shown = subprocess.run([ssh[0], "-G", *ssh[1:], host], capture_output=True, text=True, check=False)
    for line in shown.stdout.splitlines():
        if line.startswith("hostname "):
            return line.split()[1]
    raise ConfigError(f"ssh cannot be used for {host}: {shown.stderr.strip()}")


class _Sessions:
    """Each session's standard input carries its job and then signals. If it closes, the host stops its ranks."""

    def __init__(self, grace: float) -> None:
        self._sessions: dict[str, subprocess.Popen[bytes]] = {}
        self._grace = grace
        self._status = 0
        self._deadline = float("inf")

    def __enter__(self) -> "_Sessions":
        stops = [number for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if not _is_nohup(number)]
        self._handlers = {number: signal.signal(number, self._on_signal) for number in stops}
        return self

    def __exit__(self, *_: object) -> None:
        for session in self._sessions.values():
            session.kill()
            session.wait()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def start(self, ssh: Sequence[str], host: str, arguments: Sequence[str], variables: dict[str, str]) -> None:
        if self._status:
            return
        # Only this line passes through the host's shell, or shows in its list of processes.
        python = ["env", f"PYTHONPATH={variables['PYTHONPATH']}", sys.executable, "-m", "shardwise.launch.remote"]
        # In a session of its own, or Ctrl-C would end ssh before the ranks had heard of it.
        session = subprocess.Popen(
            [*ssh, host, shlex.join(python)], stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        )
        _send(session, json.dumps({"folder": os.getcwd(), "variables": variables, "arguments": arguments}))
        self._sessions[host] = session

    def wait(self) -> int:
        while running := [host for host, session in self._sessions.items() if session.poll() is None]:
            if time.monotonic() > self._deadline:
                print(f"no answer from {', '.join(running)}; ranks may still be running there", file=sys.stderr)
                break
            if not self._status and self._note_failure():
                time.sleep(_SECONDS_TO_REPORT)  # the first host to end need not be the one that has the cause
                self._stop(signal.SIGTERM)
            time.sleep(0.05)
        return self._status or self._note_failure()

    def _note_failure(self) -> int:
        for host, session in self._sessions.items():
            if status := session.returncode:
                how = "ssh failed, or lost its connection" if status == _SSH_FAILED else f"ended with status {status}"
                print(f"{host}: {how}", file=sys.stderr)
                self._status = status if status > 0 else 128 - status
                break
        return self._status

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        self._status = self._status or 128 + number
        self._stop(signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)

    def _stop(self, number: signal.Signals) -> None:
        self._deadline = min(self._deadline, time.monotonic() + self._grace + _SECONDS_PAST_GRACE)
        for session in self._sessions.values():
            _send(session, number.name)


def _is_nohup(number: int) -> bool:
    return number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN


def _send(session: "subprocess.Popen[bytes]", line: str) -> None:
    assert session.stdin is not None
    with contextlib.suppress(BrokenPipeError):  # it has ended, and its status will say how
        session.stdin.write(f"{line}\n".encode())

"""Runs the user's script in a rank, and hands its error to the launcher, which prints only the first rank's."""

import os
import re
import runpy
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

from shardwise.errors import RankLostError
from shardwise.launch.endings import Ending, note_start

# How the script's own torch.distributed calls report a peer that has gone.
_PEER_GONE = re.compile(r"Connection (closed|reset) by peer|gloo.*Broken pipe|remote process exited")


def main(folder: str, launcher: str, *command: str) -> None:
    threading.Thread(target=_die_with, args=(int(launcher),), daemon=True).start()
    note_start(Path(folder))
    rank_pid = os.getpid()
    try:
        _run_as_python_would(*command)
        ending = Ending(0)
    except BaseException as error:
        if os.getpid() != rank_pid:  # a child that the script forked
            raise
        ending = _ending_for(error)
        sys.last_value = error  # as after any uncaught error: this rank then does not stay for the others
    try:
        ending.write(Path(folder))
    except OSError:
        print(ending.text, end="", file=sys.stderr)
    sys.exit(ending.status)


def _run_as_python_would(script: str, *arguments: str) -> None:
    if script == "-m":
        sys.argv = list(arguments)
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [script, *arguments]
        sys.path[0] = str(Path(script).resolve().parent)
        runpy.run_path(os.path.abspath(script), run_name="__main__")


def _ending_for(error: BaseException) -> Ending:
    if isinstance(error, KeyboardInterrupt):
        return Ending(128 + signal.SIGINT)
    if isinstance(error, SystemExit):
        return Ending(error.code or 0) if isinstance(error.code, int | None) else Ending(1, f"{error.code}\n")
    frames = error.__traceback__
    while frames and any(frames.tb_frame.f_globals is ours for ours in (globals(), vars(runpy))):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    return Ending(1, text, follows=f"{RankLostError.__name__}: " in text or bool(_PEER_GONE.search(text)))


def _die_with(launcher: int) -> None:
    """A launcher that is killed outright cannot stop its ranks."""
    while os.getppid() == launcher:
        time.sleep(1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])

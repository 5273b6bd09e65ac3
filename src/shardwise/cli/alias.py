import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from shardwise.errors import ConfigError
from shardwise.integrations.alias import alias_in_child_processes

CONTEXT_SETTINGS = {"allow_interspersed_args": False}
_COMMANDS = Path(__file__).parents[1] / "launch" / "bin"


def command(
    program: Annotated[str, typer.Argument(help="A launcher, such as deepspeed, accelerate, torchrun or bash.")],
    args: Annotated[list[str] | None, typer.Argument(help="Passed to it.")] = None,
) -> None:
    """Run another launcher, so that `import deepspeed` and the `deepspeed` command give Shardwise in it."""
    alias_in_child_processes()
    os.environ["PATH"] = os.pathsep.join([str(_COMMANDS), *os.get_exec_path()])
    os.environ["SHARDWISE_PYTHON"] = sys.executable
    if os.path.basename(program) in os.listdir(_COMMANDS):  # DeepSpeed's own cannot run on Shardwise
        program = os.path.basename(program)
    try:
        os.execvp(program, [program, *(args or [])])
    except OSError as error:
        advice = "; put `python` or a launcher before a script" if program.endswith(".py") else ""
        raise ConfigError(f"cannot start {program}: {error.strerror}{advice}") from None

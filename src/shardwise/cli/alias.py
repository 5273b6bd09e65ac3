import os
from typing import Annotated

import typer

from shardwise.errors import ConfigError
from shardwise.integrations.alias import alias_in_child_processes

CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def command(
    program: Annotated[str, typer.Argument(help="A launcher, such as accelerate, torchrun or python.")],
    args: Annotated[list[str] | None, typer.Argument(help="Passed to it.")] = None,
) -> None:
    """Run another launcher, so that `import deepspeed` gives Shardwise in it and in its ranks."""
    if os.path.basename(program) in ("deepspeed", "ds"):
        raise ConfigError("DeepSpeed's launcher needs DeepSpeed; give its flags to `shardwise run --as-deepspeed`")
    alias_in_child_processes()
    try:
        os.execvp(program, [program, *(args or [])])
    except OSError as error:
        advice = "; put `python` or a launcher before a script" if program.endswith(".py") else ""
        raise ConfigError(f"cannot start {program}: {error.strerror}{advice}") from None

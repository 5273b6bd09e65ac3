"""The `shardwise` command. Each module here is one subcommand, named after it, and must not import torch at the top."""

import importlib
import pkgutil
import sys

import typer

from shardwise.errors import ShardwiseError


def main() -> None:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback(help="Mixed-precision, sharded PyTorch training from a DeepSpeed config.")(lambda: None)
    for found in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{found.name}")
        app.command(found.name, context_settings=getattr(module, "CONTEXT_SETTINGS", None))(module.command)
    try:
        app(prog_name="shardwise")
    except ShardwiseError as error:
        sys.exit(f"error: {error}")

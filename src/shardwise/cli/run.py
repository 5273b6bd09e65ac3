import re
from pathlib import Path
from typing import Annotated, Any

import typer

from shardwise.errors import ConfigError

# Whatever follows the script is the script's, even `--help`.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def _torchrun_flag(name: str, meaning: str, **limits: Any) -> Any:
    spellings = dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"])
    return typer.Option(*spellings, help=meaning, rich_help_panel="Several machines, as in torchrun", **limits)


def command(
    script: Annotated[str, typer.Argument(help="A Python file, or with -m a module.")],
    args: Annotated[list[str] | None, typer.Argument(help="Passed to the script.")] = None,
    nproc: Annotated[
        int | None,
        typer.Option(
            "--nproc", "--nproc-per-node", "--nproc_per_node", min=1, help="Ranks here. Default: one a GPU, or 1."
        ),
    ] = None,
    module: Annotated[bool, typer.Option("--module", "-m", help="Run a module, as python -m does.")] = False,
    grace: Annotated[float, typer.Option(min=0, help="Seconds for ranks to finish after Ctrl-C or SIGTERM.")] = 30,
    nnodes: Annotated[str, _torchrun_flag("nnodes", "How many machines, or MIN:MAX.")] = "1",
    node_rank: Annotated[int | None, _torchrun_flag("node-rank", "This machine's number, from 0.", min=0)] = None,
    master_addr: Annotated[str | None, _torchrun_flag("master-addr", "The address of machine 0.")] = None,
    master_port: Annotated[int | None, _torchrun_flag("master-port", "Its port.", min=1, max=65535)] = None,
    rdzv_backend: Annotated[str | None, _torchrun_flag("rdzv-backend", "Such as c10d.")] = None,
    rdzv_endpoint: Annotated[str | None, _torchrun_flag("rdzv-endpoint", "HOST:PORT to meet at.")] = None,
    rdzv_id: Annotated[str | None, _torchrun_flag("rdzv-id", "The job's name.")] = None,
    rdzv_conf: Annotated[str | None, _torchrun_flag("rdzv-conf", "KEY=VALUE,... for the backend.")] = None,
    local_addr: Annotated[str | None, _torchrun_flag("local-addr", "This machine's address.")] = None,
) -> None:
    """Run a script on several ranks."""
    if not module and not Path(script).exists():
        raise ConfigError(f"there is no script {script}")
    counts = re.fullmatch(r"([1-9]\d*)(?::([1-9]\d*))?", nnodes)
    if not counts or int(counts[1]) > (machines := int(counts[2] or counts[1])):
        raise ConfigError(f"--nnodes must be a number of machines, or MIN:MAX, not {nnodes!r}")
    if (node_rank or 0) >= machines:
        raise ConfigError(f"--node-rank is {node_rank}, but --nnodes is {nnodes}, and machines count from 0")
    if machines > 1 and not (master_addr or rdzv_endpoint):
        raise ConfigError("several machines need --master-addr or --rdzv-endpoint")
    flags = {
        "nnodes": nnodes,
        "node-rank": node_rank,
        "master-addr": master_addr,
        "rdzv-backend": rdzv_backend,
        "rdzv-endpoint": rdzv_endpoint,
        "rdzv-id": rdzv_id,
        "rdzv-conf": rdzv_conf,
        "local-addr": local_addr,
    }

    from shardwise.launch.torchrun import launch, rank_count

    launch(
        [*(["-m"] if module else []), script, *(args or [])],
        rank_count(nproc),
        grace_seconds=grace,
        port=master_port,
        cluster={name: value for name, value in flags.items() if value is not None} if machines > 1 else None,
    )

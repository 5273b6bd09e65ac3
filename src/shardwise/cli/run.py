import os
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from shardwise.errors import ConfigError
from shardwise.integrations.alias import alias_in_child_processes
from shardwise.launch.slots import NO_SSH, use_only

# Whatever follows the script is the script's, even `--help`.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def _torchrun_flag(name: str, meaning: str, **limits: Any) -> Any:
    spellings = dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"])
    return typer.Option(*spellings, help=meaning, rich_help_panel="Several machines, as in torchrun", **limits)


def _deepspeed_flag(*spellings: str, meaning: str, **limits: Any) -> Any:
    return typer.Option(*spellings, help=meaning, rich_help_panel="As in DeepSpeed's launcher", **limits)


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
    max_restarts: Annotated[
        int, typer.Option("--max-restarts", "--max_restarts", min=0, help="Start the ranks again after a failure.")
    ] = 0,
    as_deepspeed: Annotated[
        bool, typer.Option("--as-deepspeed", help="Make `import deepspeed` give Shardwise in this job.")
    ] = False,
    nnodes: Annotated[str, _torchrun_flag("nnodes", "How many machines, or MIN:MAX.")] = "1",
    node_rank: Annotated[int | None, _torchrun_flag("node-rank", "This machine's number, from 0.", min=0)] = None,
    master_addr: Annotated[str | None, _torchrun_flag("master-addr", "The address of machine 0.")] = None,
    master_port: Annotated[int | None, _torchrun_flag("master-port", "Its port.", min=1, max=65535)] = None,
    rdzv_backend: Annotated[str | None, _torchrun_flag("rdzv-backend", "Such as c10d.")] = None,
    rdzv_endpoint: Annotated[str | None, _torchrun_flag("rdzv-endpoint", "HOST:PORT to meet at.")] = None,
    rdzv_id: Annotated[str | None, _torchrun_flag("rdzv-id", "The job's name.")] = None,
    rdzv_conf: Annotated[str | None, _torchrun_flag("rdzv-conf", "KEY=VALUE,... for the backend.")] = None,
    local_addr: Annotated[str | None, _torchrun_flag("local-addr", "This machine's address.")] = None,
    num_gpus: Annotated[
        int | None, _deepspeed_flag("--num_gpus", "--num_accelerators", meaning="Ranks here.", min=1)
    ] = None,
    num_nodes: Annotated[int | None, _deepspeed_flag("--num_nodes", meaning="How many machines.", min=1)] = None,
    include: Annotated[str | None, _deepspeed_flag("--include", "-i", meaning="GPUs, as in localhost:0,1.")] = None,
    no_local_rank: Annotated[
        bool, _deepspeed_flag("--no_local_rank", meaning="Do not pass --local_rank to the script.")
    ] = False,
    hostfile: Annotated[str | None, _deepspeed_flag("--hostfile", "-H", meaning="", hidden=True)] = None,
) -> None:
    """Run a script on several ranks."""
    if hostfile is not None:
        raise ConfigError(f"--hostfile cannot be used. {NO_SSH}")
    if (num_nodes or 1) > 1 and node_rank is None and not rdzv_endpoint:
        raise ConfigError(f"--num_nodes needs --node_rank. {NO_SSH}")
    if num_nodes and nnodes != "1":
        raise ConfigError("--nnodes and --num_nodes say the same; give one")
    if sum(flag is not None for flag in (nproc, num_gpus, include)) > 1:
        raise ConfigError("--nproc, --num_gpus and --include each say how many ranks to start; give one")
    # A command line that was DeepSpeed's goes with a script that expects the argument. One like torchrun's does not.
    pass_local_rank = bool(as_deepspeed or num_gpus or num_nodes or include) and not (nproc or no_local_rank)
    nnodes = str(num_nodes or nnodes)
    nproc = use_only(include) if include is not None else nproc or num_gpus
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

    nproc = rank_count(nproc)
    if as_deepspeed:
        alias_in_child_processes()
        os.environ["LOCAL_SIZE"] = str(nproc)
    # torchrun fills in the rank.
    local_rank = ["--local_rank=${local_rank}"] if pass_local_rank else []
    launch(
        [*(["-m"] if module else []), script, *local_rank, *(args or [])],
        nproc,
        grace_seconds=grace,
        max_restarts=max_restarts,
        port=master_port,
        cluster={name: value for name, value in flags.items() if value is not None} if machines > 1 else None,
    )

import os
import re
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from shardwise.errors import ConfigError
from shardwise.integrations.alias import alias_in_child_processes
from shardwise.launch.hosts import Host, choose_hosts, is_this_machine, read_hostfile
from shardwise.launch.slots import local_gpus, use_only
from shardwise.launch.ssh import run_over_ssh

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
    hostfile: Annotated[
        str | None, _deepspeed_flag("--hostfile", "-H", meaning="Lines of `HOST slots=N`, to start over ssh.")
    ] = None,
    include: Annotated[str | None, _deepspeed_flag("--include", "-i", meaning="Hosts and GPUs, as in a@b:0,1.")] = None,
    exclude: Annotated[str | None, _deepspeed_flag("--exclude", "-e", meaning="Those to leave out.")] = None,
    no_ssh: Annotated[bool, _deepspeed_flag("--no_ssh", meaning="Start only the host that --node_rank gives.")] = False,
    ssh_port: Annotated[int | None, _deepspeed_flag("--ssh_port", meaning="Of sshd.", min=1, max=65535)] = None,
    launcher_args: Annotated[str, _deepspeed_flag("--launcher_args", meaning="Options for ssh.")] = "",
    force_multi: Annotated[bool, _deepspeed_flag("--force_multi", meaning="Use ssh even for this machine.")] = False,
    no_local_rank: Annotated[
        bool, _deepspeed_flag("--no_local_rank", meaning="Do not pass --local_rank to the script.")
    ] = False,
    launcher: Annotated[str, _deepspeed_flag("--launcher", meaning="", hidden=True)] = "pdsh",
    no_ssh_check: Annotated[bool, _deepspeed_flag("--no_ssh_check", meaning="", hidden=True)] = False,
) -> None:
    """Run a script on several ranks."""
    if launcher.lower() != "pdsh":
        raise ConfigError(f"--launcher {launcher} is not offered; start the script itself with srun or mpirun")
    if num_nodes and nnodes != "1":
        raise ConfigError("--nnodes and --num_nodes say the same; give one")
    if sum(map(bool, (nproc, num_gpus, include, exclude))) > 1:
        raise ConfigError("--nproc, --num_gpus, --include and --exclude each say how many ranks to start; give one")
    # A command line that was DeepSpeed's goes with a script that expects the argument. One like torchrun's does not.
    like_deepspeed = any((as_deepspeed, num_gpus, num_nodes, hostfile, include, exclude))
    pass_local_rank = like_deepspeed and not (nproc or no_local_rank)
    nproc = nproc or num_gpus
    if hostfile:
        if nnodes != "1" or any((rdzv_backend, rdzv_endpoint, rdzv_id, rdzv_conf, local_addr)):
            raise ConfigError("--hostfile says where the job runs, so leave out --nnodes, --local-addr and --rdzv-*")
        listed = read_hostfile(Path(hostfile))
        hosts = choose_hosts(listed, include=include, exclude=exclude, machines=num_nodes, ranks_each=nproc)
        _require_a_way_to_meet(hosts, master_addr, node_rank, no_ssh=no_ssh)
        if not no_ssh and (force_multi or len(hosts) > 1 or not is_this_machine(hosts[0].name)):
            shared = [f"--grace={grace}", f"--max-restarts={max_restarts}"]
            shared += [f"--master-port={master_port}"] if master_port else []
            switches = {"--module": module, "--as-deepspeed": as_deepspeed, "--no_local_rank": not pass_local_rank}
            shared += [*(switch for switch, is_on in switches.items() if is_on), "--", script, *(args or [])]
            options = [*([f"-p{ssh_port}"] if ssh_port else []), *_split_words(launcher_args)]
            raise typer.Exit(run_over_ssh(hosts, shared, address=master_addr, options=options, grace=grace))
        here = hosts[node_rank or 0]
        nnodes, master_addr = str(len(hosts)), master_addr or hosts[0].name.rpartition("@")[2]
        nproc, gpus = here.ranks, here.gpus
    else:
        if (num_nodes or 1) > 1 and node_rank is None and not rdzv_endpoint:
            raise ConfigError("--num_nodes needs --node_rank on each machine, or a --hostfile to start them over ssh")
        nnodes, gpus = str(num_nodes or nnodes), local_gpus(include, exclude) if include or exclude else None
    nproc = use_only(gpus) if gpus else nproc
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


def _require_a_way_to_meet(hosts: list[Host], master_addr: str | None, node_rank: int | None, *, no_ssh: bool) -> None:
    if len(hosts) > 1 and not master_addr and hosts[0].name in ("localhost", "127.0.0.1"):
        raise ConfigError(f"the other hosts cannot reach the first as {hosts[0].name}; give --master_addr")
    if len(hosts) > 1 and no_ssh and node_rank is None:
        raise ConfigError("--no_ssh needs --node_rank: this machine's place in the hostfile, from 0")
    if len(hosts) > 1 and not no_ssh and node_rank:
        raise ConfigError("--hostfile starts every host over ssh; to start each by its --node_rank, add --no_ssh")
    if (node_rank or 0) >= len(hosts):
        raise ConfigError(f"--node_rank is {node_rank}, but there are {len(hosts)} host(s), counted from 0")


def _split_words(launcher_args: str) -> list[str]:
    try:
        return shlex.split(launcher_args)
    except ValueError as error:
        raise ConfigError(f"--launcher_args cannot be read: {error}") from None

"""DeepSpeed's hostfile, and the flags that choose machines and GPUs from it."""

import re
import socket
from dataclasses import dataclass
from pathlib import Path

from shardwise.errors import ConfigError
from shardwise.launch.lines import meaningful_lines

_ENTRY = re.compile(r"(\w[\w.:@-]*)\s+slots\s*=\s*([0-9]{1,4})(\s+max[_-]slots=[0-9]+)?\s*(#.*)?")


@dataclass(frozen=True)
class Host:
    name: str
    ranks: int
    gpus: tuple[int, ...] | None = None
    """None if they were not chosen one by one."""


def is_this_machine(name: str) -> bool:
    return name in ("localhost", "127.0.0.1", socket.gethostname())


def read_hostfile(path: Path) -> list[Host]:
    hosts: dict[str, Host] = {}
    for where, line in meaningful_lines(path):
        if not (entry := _ENTRY.fullmatch(line)):
            raise ConfigError(f"{where}: expected a line like `worker-0 slots=8`, not {line[:80]!r}")
        if entry[1] in hosts:
            raise ConfigError(f"{where}: {entry[1]} is listed twice")
        hosts[entry[1]] = Host(entry[1], int(entry[2]))
    if not any(host.ranks for host in hosts.values()):
        raise ConfigError(f"{path} lists no host that has a slot")
    return list(hosts.values())


def read_selection(flag: str, text: str) -> dict[str, tuple[int, ...] | None]:
    """From `a@b:0,2`, which is all of one host and two GPUs of another."""
    selection: dict[str, tuple[int, ...] | None] = {}
    for part in text.split("@"):
        name, colon, listed = part.partition(":")
        are_numbers = re.fullmatch(r"[0-9]+(,[0-9]+)*", listed)
        gpus = (*(selection.get(name) or ()), *map(int, listed.split(","))) if are_numbers else None
        if colon and (not gpus or len(set(gpus)) < len(gpus)):
            raise ConfigError(f"{flag} must list each GPU once, as localhost:0,1 does, not {text!r}")
        selection[name] = gpus
    return selection


def choose_hosts(
    listed: list[Host], *, include: str | None, exclude: str | None, machines: int | None, ranks_each: int | None
) -> list[Host]:
    """In the hostfile's order."""
    flag, text = ("--include", include) if include else ("--exclude", exclude)
    selection = read_selection(flag, text) if text else {}
    slots = {host.name: range(host.ranks) for host in listed}
    for name, gpus in selection.items():
        if name not in slots:
            raise ConfigError(f"{flag} names {name!r}, but the hostfile lists {', '.join(slots)}")
        if gpus and max(gpus) not in slots[name]:
            raise ConfigError(f"{flag} names slot {max(gpus)} of {name}, which has {len(slots[name])}, counted from 0")
    chosen = []
    for host in listed:
        if gpus := selection.get(host.name):
            kept = gpus if include else tuple(slot for slot in slots[host.name] if slot not in gpus)
            chosen += [Host(host.name, len(kept), kept)] if kept else []
        elif host.ranks and (host.name in selection) == bool(include):
            chosen.append(Host(host.name, ranks_each or host.ranks))
    if not chosen:
        raise ConfigError(f"{flag} {text} leaves no slot")
    if machines and machines > len(chosen):
        raise ConfigError(f"--num_nodes is {machines}, but the hostfile has only {len(chosen)} to use")
    return chosen[:machines]

"""Choose gloo's network interface where its own choice cannot work.

gloo listens on the address of the host's name, which Debian and many containers make a loopback address. NCCL never
looks at that name, so a job whose NCCL works would fail only in the gloo groups beside it.
"""

import ipaddress
import logging
import os
import socket

import psutil

logger = logging.getLogger(__name__)

_ONLY_FOR_GUESTS = ("docker", "virbr")


def keep_gloo_off_loopback() -> None:
    """In a job of several machines, set GLOO_SOCKET_IFNAME if it is needed and the user has not."""
    if "GLOO_SOCKET_IFNAME" in os.environ or not _spans_machines():
        return
    if (own := _address_of(socket.gethostname())) and not own.is_loopback:
        return
    if name := _interface():
        logger.info("%s does not resolve to an address on the network, so gloo uses %s", socket.gethostname(), name)
        os.environ["GLOO_SOCKET_IFNAME"] = name


def _spans_machines() -> bool:
    """By what MASTER_ADDR says and not by what it resolves to, since on the first machine that may be loopback."""
    first, ranks = os.environ.get("MASTER_ADDR", "localhost"), os.environ.get("WORLD_SIZE", "1")
    is_local = first in ("localhost", "::1") or first.startswith("127.")
    return not is_local and ranks not in ("1", os.environ.get("LOCAL_WORLD_SIZE"))


def _address_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
    except (OSError, ValueError):
        return None


def _interface() -> str | None:
    """One that NCCL is told to use; of those, one beside the first machine; and otherwise in NCCL's order."""
    states, first = psutil.net_if_stats(), _address_of(os.environ["MASTER_ADDR"])
    networks = [
        (name, ipaddress.ip_network(f"{held.address}/{held.netmask}", strict=False))
        for name, addresses in psutil.net_if_addrs().items()
        for held in addresses
        if held.family == socket.AF_INET and held.netmask and name in states and states[name].isup
    ]
    ranked = [
        (not _nccl_may_use(name), not (first and first in network), name.startswith(_ONLY_FOR_GUESTS), name[:2] != "ib")
        for name, network in networks
    ]
    usable = [place for place, (_, network) in enumerate(networks) if not network.is_loopback]
    return networks[min(usable, key=ranked.__getitem__)][0] if usable else None


def _nccl_may_use(name: str) -> bool:
    """NCCL_SOCKET_IFNAME lists prefixes. A leading `^` excludes them, and `=` makes them whole names."""
    wanted = os.environ.get("NCCL_SOCKET_IFNAME", "")
    listed = wanted.removeprefix("^")
    words = tuple(word.partition(":")[0] for word in listed.removeprefix("=").split(","))
    return (name in words if listed.startswith("=") else name.startswith(words)) != wanted.startswith("^")

"""The choice of gloo's interface, on made-up hosts. scripts/loopback_names.sh runs a real job."""

import os
import socket
from types import SimpleNamespace

import psutil
import pytest

from shardwise.distributed.interfaces import keep_gloo_off_loopback

INTERFACES = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth0": "192.0.2.2", "eth1": "198.51.100.2"}
NAMES = {"debian": "127.0.1.1", "sound": "192.0.2.2", "first": "198.51.100.1", "far": "203.0.113.1"}


def resolve(host, *_, **__):
    if host not in NAMES:
        raise socket.gaierror
    return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (NAMES[host], 0))]


@pytest.mark.parametrize(
    ("host", "variables", "chosen"),
    [
        ("debian", "MASTER_ADDR=first", "eth1"),
        ("unknown", "MASTER_ADDR=first", "eth1"),
        ("debian", "MASTER_ADDR=far", "eth0"),
        ("debian", "MASTER_ADDR=debian", "eth0"),
        ("debian", "MASTER_ADDR=debian NCCL_SOCKET_IFNAME=^docker,eth0", "eth1"),
        ("debian", "MASTER_ADDR=first NCCL_SOCKET_IFNAME==eth0", "eth0"),
        ("debian", "MASTER_ADDR=first NCCL_SOCKET_IFNAME=bond,eth", "eth1"),
        ("debian", "MASTER_ADDR=first GLOO_SOCKET_IFNAME=mine", "mine"),
        ("sound", "MASTER_ADDR=first", None),
        ("debian", "MASTER_ADDR=debian LOCAL_WORLD_SIZE=4", None),
        ("debian", "MASTER_ADDR=127.0.0.1", None),
        ("debian", "", None),
    ],
)
def test_gloo_leaves_loopback_only_in_a_job_of_several_machines(monkeypatch, host, variables, chosen):
    held = {
        name: [SimpleNamespace(family=socket.AF_INET, address=address, netmask="255.255.255.0")]
        for name, address in INTERFACES.items()
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: held)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: dict.fromkeys(held, SimpleNamespace(isup=True)))
    monkeypatch.setattr(socket, "gethostname", lambda: host)
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(os, "environ", dict(pair.split("=", 1) for pair in f"WORLD_SIZE=4 {variables}".split()))
    keep_gloo_off_loopback()
    assert os.environ.get("GLOO_SOCKET_IFNAME") == chosen

"""Keep a job of one machine off the network."""

import os
import socket

import psutil
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from shardwise.errors import ConfigError

LOOPBACK = "127.0.0.1"


def listen_on_loopback(port: int) -> TCPStore:
    """torch's store would listen on every address. Started first, on our socket, it is the one that torchrun uses."""
    interface = next(name for name, held in psutil.net_if_addrs().items() if LOOPBACK in (a.address for a in held))
    # Clusters set these for every job, so a value from the environment does not mean that this one needs the network.
    os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface, TP_SOCKET_IFNAME=interface)
    try:
        listener = socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise ConfigError(f"cannot listen on port {port}: {os.strerror(error.errno or 0)}") from None
    port = listener.getsockname()[1]
    return TCPStore(LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())

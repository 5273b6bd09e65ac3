"""Ports for jobs that must be told one before they start."""

import socket

_RESERVED = []


def reserved_port():
    """A port that stays free until the caller's job listens on it.

    It lies below those that the system hands to outgoing connections and to gloo. A UDP socket with the same number,
    held until this process ends, keeps other test processes from choosing it.
    """
    for port in range(12000, 14000):
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            claim.close()
        else:
            _RESERVED.append(claim)
            return port
    raise RuntimeError("no port from 12000 to 13999 is free")

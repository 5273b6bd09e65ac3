"""Random numbers in a tensor group: shared for whole activations, and each member's own for split ones."""

import zlib

import torch

from shardwise.parallel.peers import PeerGroup


def _state(device: torch.device) -> torch.Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _set_state(device: torch.device, state: torch.Tensor) -> None:
    if device.type == "cuda":
        torch.cuda.set_rng_state(state, device)
    else:
        torch.set_rng_state(state)


def follow_first_member(group: PeerGroup, gpu: torch.device | None) -> None:
    """Give all members the first one's generators. The host's counts on a GPU too, since it drops layers."""
    devices = [torch.device("cpu"), *([gpu] if gpu else [])]
    states = [_state(device) for device in devices]
    table = group.share("the random state", [zlib.crc32(state.numpy().data) for state in states])
    for device, state, column in zip(devices, states, zip(*table, strict=True), strict=True):
        if len(set(column)) > 1:
            first = group.share("the random state", state.tolist())[0]
            _set_state(device, torch.tensor(first, dtype=torch.uint8, device="cpu"))


class OwnNumbers:
    """Members may draw different amounts for their parts, which must not move the shared generator apart.

    Their seeds come from its state, so recomputation and a resumed run draw the same again.
    """

    def __init__(self, member: int) -> None:
        self._member = member
        self._open: tuple[torch.device, torch.Tensor, torch.Tensor] | None = None

    def begin(self, device: torch.device) -> None:
        if self._open is None:
            shared = _state(device)
            own = torch.Generator(device).manual_seed(zlib.crc32(shared.numpy().data, self._member)).get_state()
            _set_state(device, own)
            self._open = device, shared, own

    def end(self) -> None:
        if self._open:
            (device, shared, own), self._open = self._open, None
            drew = not torch.equal(_state(device), own)
            _set_state(device, shared)
            if drew:
                torch.rand((), device=device)  # for another seed next time

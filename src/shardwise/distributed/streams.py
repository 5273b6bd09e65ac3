"""The streams of a rank's device, besides the one that it computes on."""

import functools
from typing import Any

import torch


class Streams:
    """Made on first use. On a CPU they are torch's stand-ins, which run everything at once."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @functools.cached_property
    def _module(self) -> Any:
        return torch.get_device_module(self.device)

    @functools.cached_property
    def _download(self) -> Any:
        """Brings the next chunk to the host while the host updates this one."""
        return self._module.Stream()

    @functools.cached_property
    def _upload(self) -> Any:
        """Takes the last chunk back meanwhile."""
        return self._module.Stream()

    def downloads_wait_for_compute(self) -> None:
        self._download.wait_stream(self._module.current_stream())

    def download(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """Start a copy to the host. Returns it, and the event after which it is valid."""
        # torch caches pinned blocks, and reuses one only when the copies that involve it have ended.
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        arrived = self._module.Event()
        with self._module.stream(self._download):
            copy.copy_(tensor, non_blocking=True)
            arrived.record()
        return copy, arrived

    def upload(self, copy: torch.Tensor, tensor: torch.Tensor) -> None:
        with self._module.stream(self._upload):
            tensor.copy_(copy, non_blocking=True)

    def compute_waits_for_uploads(self) -> None:
        self._module.current_stream().wait_stream(self._upload)

    def host_waits_for_compute(self) -> None:
        """Call it before the host reads what the compute stream copies to it."""
        if self.device.type != "cpu":
            self._module.current_stream().synchronize()

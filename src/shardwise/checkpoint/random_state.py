"""The global random generators."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from shardwise.checkpoint.values import Encoder


def generators(device: torch.device) -> dict[str, tuple[Callable[[], Any], Callable[[Any], object]]]:
    """How to get and set each, by the name of its record."""
    found: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
        "random_python": (random.getstate, random.setstate),
        "random_numpy": (lambda: np.random.get_state(legacy=False), np.random.set_state),
        "random_torch": (torch.get_rng_state, torch.set_rng_state),
    }
    if device.type != "cpu":
        module = torch.get_device_module(device)
        found[f"random_{device.type}"] = (
            lambda: module.get_rng_state(device),
            lambda state: module.set_rng_state(state, device),
        )
    return found


def fingerprints(device: torch.device) -> dict[str, str]:
    """From which ranks can tell whether they share a stream."""
    found = {}
    for name, (get_state, _) in generators(device).items():
        encoder = Encoder()
        found[name] = encoder.digest(repr(encoder.encode(get_state())).encode())
    return found

"""The global random generators."""

import random

import numpy as np
import torch

from shardwise.checkpoint.encoding import Encoder
from shardwise.platforms.interface import Generator, HasGenerators
from shardwise.sharding.model import ShardedModel


def generators(model: ShardedModel) -> dict[str, Generator]:
    """By the name of their record."""
    found: dict[str, Generator] = {
        "random_python": (random.getstate, random.setstate),
        "random_numpy": (lambda: np.random.get_state(legacy=False), np.random.set_state),
        "random_torch": (torch.get_rng_state, torch.set_rng_state),
    }
    if isinstance(model.platform, HasGenerators):
        found.update(model.platform.generators())
    if (device := model.groups.device).type != "cpu":
        module = torch.get_device_module(device)
        found[f"random_{device.type}"] = (
            lambda: module.get_rng_state(device),
            lambda state: module.set_rng_state(state, device),
        )
    return found


def fingerprints(model: ShardedModel) -> dict[str, str]:
    """From which ranks can tell whether they share a stream."""
    found = {}
    for name, (get_state, _) in generators(model).items():
        encoder = Encoder()
        found[name] = encoder.digest(repr(encoder.encode(get_state())).encode())
    return found

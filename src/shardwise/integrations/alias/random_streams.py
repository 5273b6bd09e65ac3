"""Megatron's named streams of random numbers, and activation checkpointing that replays them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from shardwise import checkpointing
from shardwise.engine.activations import configured_mpu
from shardwise.errors import UsageError
from shardwise.integrations.alias.accelerator import get_accelerator
from shardwise.parallel.script_groups import tensor_rank_of

T = TypeVar("T")

_MODEL_PARALLEL = "model-parallel-rng"
_MODEL_PARALLEL_OFFSET = 2718  # Megatron's, so that one seed gives the same dropout


class CudaRNGStatesTracker:
    """States of the device's generator, by name."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.states_: dict[str, torch.Tensor] = {}
        self.seeds_: set[int] = set()

    def get_states(self) -> dict[str, torch.Tensor]:
        return dict(self.states_)

    def set_states(self, states: dict[str, torch.Tensor]) -> None:
        self.states_ = dict(states)

    def add(self, name: str, seed: int) -> None:
        if name in self.states_ or seed in self.seeds_:
            raise UsageError(f"a random stream has the name {name!r} or the seed {seed} already")
        self.seeds_.add(seed)
        self.states_[name] = torch.Generator(get_accelerator().current_device_name()).manual_seed(seed).get_state()

    @contextlib.contextmanager
    def fork(self, name: str = _MODEL_PARALLEL) -> Iterator[None]:
        """Inside, random numbers come from this stream."""
        if name not in self.states_:
            raise UsageError(f"there is no random stream {name!r}; call model_parallel_cuda_manual_seed or add first")
        device = get_accelerator()
        outside = device.get_rng_state()
        device.set_rng_state(self.states_[name])
        try:
            yield
        finally:
            self.states_[name] = device.get_rng_state()
            device.set_rng_state(outside)


@functools.cache
def get_cuda_rng_tracker() -> CudaRNGStatesTracker:
    return CudaRNGStatesTracker()


def model_parallel_cuda_manual_seed(seed: int) -> None:
    """Seed the device, and the stream that `fork` uses by default, which differs within a model-parallel group."""
    get_accelerator().manual_seed(seed)
    get_cuda_rng_tracker().reset()
    get_cuda_rng_tracker().add(_MODEL_PARALLEL, seed + _MODEL_PARALLEL_OFFSET + tensor_rank_of(configured_mpu()))


def checkpoint(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """torch puts the device's own generator back for the second run. This does so for the named streams too."""
    tracker = get_cuda_rng_tracker()
    if not (at_first := tracker.get_states()):
        return checkpointing.checkpoint(function, *args, **kwargs)
    has_run = False

    def run(*args: Any, **kwargs: Any) -> T:
        nonlocal has_run
        with contextlib.ExitStack() as afterwards:
            if has_run:
                afterwards.callback(tracker.set_states, tracker.get_states())
                tracker.set_states(at_first)
            has_run = True
            return function(*args, **kwargs)

    return checkpointing.checkpoint(run, *args, **kwargs)


class CheckpointFunction:
    @staticmethod
    def apply(run_function: Callable[..., Any], all_outputs: list[Any], *args: Any) -> Any:
        """Adds every output to `all_outputs`, and returns the tensors among them."""
        output = checkpoint(run_function, *args)
        all_outputs += [output] if torch.is_tensor(output) else output
        return output if torch.is_tensor(output) else tuple(filter(torch.is_tensor, output))

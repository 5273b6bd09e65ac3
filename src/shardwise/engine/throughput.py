"""How fast a job trains: what each rank counts, and the rates over all of them between two updates."""

import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import nn

from shardwise.config.schema import Config
from shardwise.engine.utilisation import TokenCost, peak_flops
from shardwise.sharding.model import ShardedModel

_WARM_UP_STEPS = 2


class ThroughputTimer:
    """The engine's `tput_timer`. It reads this rank's clock once an update, and never waits for the device."""

    def __init__(self) -> None:
        self.epoch_count = self.micro_step_count = self.global_step_count = 0
        self.total_elapsed_time = 0.0
        """In seconds. The first two updates are left out, since they warm caches up."""
        self._samples = 0
        self._last = time.perf_counter()

    def update_epoch_count(self) -> None:
        """Note that an epoch has ended."""
        self.epoch_count += 1
        self.micro_step_count = 0

    def avg_samples_per_sec(self) -> float:
        """Over all ranks, since the second update. Until there is a third, it is minus infinity."""
        return self._samples / self.total_elapsed_time if self.total_elapsed_time else float("-inf")

    def count_update(self, samples: int) -> None:
        now, self.global_step_count = time.perf_counter(), self.global_step_count + 1
        if self.global_step_count > _WARM_UP_STEPS:
            self.total_elapsed_time += now - self._last
            self._samples += samples
        self._last = now


@dataclass(frozen=True)
class Reading:
    """The totals of all ranks at one moment."""

    seconds: float
    waited: Sequence[float]
    """By rank."""
    tokens: float = 0
    flops: float = 0
    peak_memory: float = 0
    """Of the rank that has needed most."""


@dataclass(frozen=True)
class Rates:
    samples_per_second: float
    tokens_per_second: float | None
    peak_memory_gb: float
    waiting_share: float | None
    slowest_rank: int | None
    """The one that has waited least."""
    flop_utilisation: float | None

    def __str__(self) -> str:
        parts = {
            "{:,.1f} samples/s": self.samples_per_second,
            "{:,.0f} tokens/s": self.tokens_per_second,
            "{:.1%} of peak FLOP/s": self.flop_utilisation,
            "peak memory {:.2f} GB": self.peak_memory_gb,
            "waiting {:.0%}": self.waiting_share,
            "slowest rank {}": self.slowest_rank,
        }
        return ", ".join(form.format(value) for form, value in parts.items() if value is not None)


class Meter:
    def __init__(self, config: Config, model: ShardedModel) -> None:
        self._model = model
        self._tokens = self._flops = 0
        self._cost: TokenCost | None = None
        self._peak = peak_flops(config, model.groups.device)
        if self._peak and model.job is model.coordinator and isinstance(module := model.platform.module, nn.Module):
            self._cost = TokenCost.of(module)
        self._waited_before = model.timeline.waited
        self.start = Reading(time.perf_counter(), [0.0] * model.job.size)

    def count_inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Tokens are `input_ids`, or a first argument of integers with two dimensions. Padding counts."""
        ids = kwargs.get("input_ids", args[0] if args else None)
        if isinstance(ids, torch.Tensor) and ids.dim() == 2 and ids.dtype in (torch.int32, torch.int64):
            self._tokens += ids.numel()
            if self._cost:
                self._flops += self._cost.of_batch(ids.shape, kwargs)

    def read(self) -> Reading:
        """One small exchange. All ranks must be here."""
        model = self._model
        own = [model.timeline.waited - self._waited_before, self._tokens, self._flops, peak_memory(model.groups.device)]
        table = model.job.share(torch.tensor(own, dtype=torch.float64, device="cpu"))
        waited, tokens, flops, memory = table.T.tolist()
        return Reading(time.perf_counter(), waited, sum(tokens), sum(flops), max(memory))

    def rates(self, earlier: Reading, later: Reading, samples: int) -> Rates:
        seconds, ranks = later.seconds - earlier.seconds, self._model.job_groups.ranks
        waited = [after - before for before, after in zip(earlier.waited, later.waited, strict=True)]
        flops = (later.flops - earlier.flops) / seconds / len(ranks)
        return Rates(
            samples_per_second=samples / seconds,
            tokens_per_second=(later.tokens - earlier.tokens) / seconds or None,
            peak_memory_gb=later.peak_memory / 1e9,
            waiting_share=min(1.0, sum(waited) / len(ranks) / seconds) if len(ranks) > 1 else None,
            slowest_rank=ranks[waited.index(min(waited))] if len(ranks) > 1 else None,
            flop_utilisation=flops / self._peak if flops and self._peak else None,
        )


def peak_memory(device: torch.device) -> int:
    """The most bytes that tensors have held on a GPU, or that this process has had resident."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

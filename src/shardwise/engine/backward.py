"""Runs backward for the engine: what the loss is multiplied by, and how far gradients travel."""

import logging
import math

import torch

from shardwise.config.schema import Config
from shardwise.errors import UsageError
from shardwise.optim.sharded import ShardedOptimizer
from shardwise.optim.window import Tally
from shardwise.sharding.executor import Sync
from shardwise.sharding.model import ShardedModel

logger = logging.getLogger(__name__)

FIRST_WEIGHT = "the first backward with a weight"


class BackwardDriver:
    def __init__(self, model: ShardedModel, optimizer: ShardedOptimizer, config: Config, accumulation: int) -> None:
        self.optimizer = optimizer
        self.in_no_sync = False
        self.boundary_override: bool | None = None if config.managed_gradient_accumulation else True
        self.usual_weight: float | None = None
        """Weights count relative to this, so that they do not eat into the range of fp16. The same on all ranks."""
        self._model = model
        self._accumulation = accumulation
        self._within_window = Sync.SHARDS if config.zero_optimization.stage >= 2 else Sync.NONE
        self._running = False
        self._bare_gradient_seen = False

    @property
    def at_boundary(self) -> bool:
        if self.boundary_override is not None:
            return self.boundary_override
        return self.optimizer.window.position + 1 >= self._accumulation

    def run(self, loss: torch.Tensor, retain_graph: bool, scale_wrt_gas: bool, weight: float | None) -> None:
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            given = f"shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise UsageError(f"backward needs the loss as a tensor with one element, not {given}")
        share = 1 / self._accumulation if scale_wrt_gas else 1.0
        if weight is not None:
            share = self._relative(weight) / self._accumulation
        self._running = True
        try:
            with self._model.platform.backward():
                if share:  # a mean over no tokens is NaN, and must count for nothing
                    wide = loss.to(torch.promote_types(loss.dtype, torch.float32))
                    (wide * (share * self.optimizer.cur_scale)).backward(retain_graph=retain_graph)
                    self.optimizer.window.add_loss(loss, share)
        finally:
            self._running = False
        self._count(share, weighted=weight is not None)

    def agree_on_usual_weight(self, weight: float | None) -> None:
        weights = self._model.agreement.share(torch.tensor([weight or 0.0], dtype=torch.float64, device="cpu"))
        self.usual_weight = _nearest_power_of_two(float(weights.max()) or 1.0)

    def follow_weights(self, totals: Tally) -> None:
        if self.usual_weight and totals.mean_share:
            self.usual_weight *= _nearest_power_of_two(totals.mean_share * self._accumulation)

    def backward_started(self) -> None:
        reach = Sync.REPLICAS if self.at_boundary and not self.in_no_sync else self._within_window
        self._model.executor.sync = [reach] * len(self._model.units)
        self._bare_gradient_seen = False

    def gradient_factor(self) -> float:
        if self._running:
            return 1.0
        self._bare_gradient_seen = True
        return 1 / self._accumulation

    def backward_ended(self, *, failed: bool) -> None:
        if failed:
            logger.warning("backward raised, so all gradients since the last update are dropped")
            self.optimizer.discard_window()
        elif self._bare_gradient_seen:
            self._count(1 / self._accumulation, weighted=False)
            # No error yet: they may be a by-product of another model's backward, which `zero_grad` will drop.
            self.optimizer.window.unscaled |= self.optimizer.cur_scale != 1

    def _count(self, share: float, *, weighted: bool) -> None:
        window = self.optimizer.window
        window.share += share
        window.weighted += weighted
        window.unweighted += not weighted
        window.awaiting_step = True

    def _relative(self, weight: float) -> float:
        if not 0 <= weight < math.inf:
            raise UsageError(f"weight must be finite and not negative, not {weight}")
        if self.usual_weight is None:
            self._model.meet(FIRST_WEIGHT, open_to_joined=True)
            self.agree_on_usual_weight(weight)
        assert self.usual_weight
        return weight / self.usual_weight


def _nearest_power_of_two(value: float) -> float:
    """Dividing by it is exact."""
    return math.ldexp(1.0, round(math.log2(value)))

"""Runs backward for the engine: what the loss is multiplied by, and how far gradients travel."""

import logging
import math
from dataclasses import dataclass

import torch

from shardwise.config.schema import Config
from shardwise.errors import UsageError
from shardwise.optim.sharded import ShardedOptimizer
from shardwise.optim.window import Tally
from shardwise.platforms.pytorch import graph
from shardwise.sharding.executor import Sync
from shardwise.sharding.model import ShardedModel

logger = logging.getLogger(__name__)

FIRST_WEIGHT = "the first backward with a weight"


@dataclass(frozen=True)
class _Scaling:
    """What the loss of a backward was multiplied by, and by which engine, if any."""

    driver: "BackwardDriver | None"
    share: float
    loss_scale: float = 1.0
    weighted: bool = False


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
        self._uninvited: _Scaling | None = None
        self.backward_count = 0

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
        scaling = _Scaling(self, share, self.optimizer.cur_scale, weighted=weight is not None)
        with self._model.platform.backward(), graph.announcing(scaling):
            if share:  # a mean over no tokens is NaN, and must count for nothing
                wide = loss.to(torch.promote_types(loss.dtype, torch.float32))
                (wide * (share * scaling.loss_scale)).backward(retain_graph=retain_graph)
                self.optimizer.window.add_loss(loss, share)
        self._count(scaling)

    def agree_on_usual_weight(self, weight: float | None) -> None:
        weights = self._model.agreement.share(torch.tensor([weight or 0.0], dtype=torch.float64, device="cpu"))
        self.usual_weight = _nearest_power_of_two(float(weights.max()) or 1.0)

    def follow_weights(self, totals: Tally) -> None:
        if self.usual_weight and totals.mean_share:
            self.usual_weight *= _nearest_power_of_two(totals.mean_share * self._accumulation)

    def backward_started(self) -> None:
        reach = Sync.REPLICAS if self.at_boundary and not self.in_no_sync else self._within_window
        self._model.executor.sync = [reach] * len(self._model.units)
        self._uninvited = None

    def gradient_factor(self) -> float:
        """Gradients also arrive from a bare `loss.backward()`, and from another engine's backward."""
        scaling: _Scaling | None = graph.announcement()
        if scaling and scaling.driver is self:
            return 1.0
        self._uninvited = scaling or _Scaling(None, 1 / self._accumulation)
        return self.optimizer.cur_scale / scaling.loss_scale if scaling else self._uninvited.share

    def backward_ended(self, *, failed: bool) -> None:
        window = self.optimizer.window
        if failed:
            logger.warning("backward raised, so all gradients since the last update are dropped")
            self.optimizer.discard_window()
        elif self._uninvited:
            self._count(self._uninvited)
            # No errors yet: they may be a by-product, which `zero_grad` will drop.
            window.unscaled |= self._uninvited.driver is None and self.optimizer.cur_scale != 1
            window.from_other_engine |= self._uninvited.driver is not None

    def _count(self, scaling: _Scaling) -> None:
        window = self.optimizer.window
        self.backward_count += 1
        # Where `step` follows each micro-batch, more backwards before it belong to the same one.
        if scaling.weighted or not (window.awaiting_step and window.unweighted) or self.boundary_override is not None:
            window.share += scaling.share
            window.weighted += scaling.weighted
            window.unweighted += not scaling.weighted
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

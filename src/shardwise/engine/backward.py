"""Runs backward for the engine: what the loss is multiplied by, and how far gradients travel."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch

from shardwise.config.schema import Config
from shardwise.errors import UsageError
from shardwise.optim.sharded import ShardedOptimizer
from shardwise.optim.window import StepStatistics
from shardwise.parallel.peers import PeerGroup
from shardwise.platforms.interface import Framework
from shardwise.sharding.driver import Driver
from shardwise.sharding.model import ShardedModel
from shardwise.sharding.parameter import ShardedParameter
from shardwise.sharding.unit import Sync
from shardwise.torch_internals import announcement, announcing

logger = logging.getLogger(__name__)

T = TypeVar("T")

FIRST_WEIGHT = "the first backward with a weight"


@dataclass(frozen=True)
class _Scaling:
    """What the loss of a backward was multiplied by, and by which engine, if any."""

    driver: "BackwardDriver | None"
    share: float
    loss_scale: float = 1.0
    weighted: bool = False


class BackwardDriver(Driver):
    def __init__(self, model: ShardedModel, optimizer: ShardedOptimizer, config: Config, accumulation: int) -> None:
        super().__init__(model)
        self.optimizer = optimizer
        self.in_no_sync = False
        self.boundary_override: bool | None = None if config.managed_gradient_accumulation else True
        self.usual_weight: float | None = None
        """Weights count relative to this, so that they do not eat into the range of fp16. The same on all ranks."""
        self.in_join = self.has_joined = False
        self._framework = cast(Framework, model.platform)
        self._accumulation = accumulation
        self._within_window = Sync.SHARDS if config.zero_optimization.stage >= 2 else Sync.NONE
        self._uninvited: _Scaling | None = None
        self.backward_count = 0
        self.peer_groups: list[PeerGroup] = []
        self.ranks_sharing_loss = 1
        """How many have the same loss, and so report the same weight."""
        # Reductions take the mean over all ranks. A script that cuts sequences expects a sum over each group, and
        # "sum" is to count a group once.
        members = config.sequence_parallel_size
        self._weighted_factor = (
            1 / (members * config.tensor_parallel.size) if config.gradient_allreduce_op == "sum" else 1.0
        )
        self._plain_factor = self._weighted_factor * (members if config.script_cuts_sequences else 1)

    @property
    def at_boundary(self) -> bool:
        if self.boundary_override is not None:
            return self.boundary_override
        return self.optimizer.window.position + 1 >= self._accumulation

    def run(self, loss: torch.Tensor, retain_graph: bool, scale_wrt_gas: bool, weight: float | None) -> None:
        if self._framework.to_torch(loss) is not loss:
            raise UsageError("this framework runs backward only together with forward; call engine.forward_backward")
        _require_loss(loss, "backward")
        self._differentiate(lambda: loss, self._scaling(scale_wrt_gas, weight), contextlib.nullcontext, retain_graph)

    def run_with_forward(
        self, forward: Callable[[], T], weight: float | None, around: Callable[[], AbstractContextManager[object]]
    ) -> T:
        """`around` is entered for the backward alone."""
        outputs: list[T] = []

        def loss_of() -> Any:
            outputs.append(output := forward())
            return output[0] if isinstance(output, tuple) and output else output

        self._differentiate(loss_of, self._scaling(True, weight), around, retain_graph=False)
        return outputs.pop()

    def resume(
        self, outputs: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor | None], *, counts: bool
    ) -> None:
        """Go on with a backward that a later pipeline stage has begun and scaled. A micro-batch `counts` only once."""
        scaling = self._scaling(True, None)
        pairs = [(output, given) for output, given in zip(outputs, gradients, strict=True) if given is not None]
        with self._framework.backward(), announcing(scaling):
            if counts:
                self._count(scaling)
            if pairs:
                torch.autograd.backward([output for output, _ in pairs], [gradient for _, gradient in pairs])

    def agree_on_usual_weight(self, weight: float | None) -> None:
        weights = self._model.coordinator.share(torch.tensor([weight or 0.0], dtype=torch.float64, device="cpu"))
        self.usual_weight = _nearest_power_of_two(float(weights.max()) or 1.0)

    def follow_weights(self, totals: StepStatistics) -> None:
        if self.usual_weight and totals.mean_share:
            self.usual_weight *= _nearest_power_of_two(totals.mean_share * self._accumulation)

    @contextlib.contextmanager
    def joining(self) -> Iterator[None]:
        self.in_join = True
        try:
            yield
        finally:
            self.in_join = self.has_joined = False

    def run_out_of_data(self) -> None:
        self.has_joined = True
        self._model.gradients.send()

    def trains(self, parameter: ShardedParameter) -> bool:
        return self.optimizer.shards.holds(parameter)

    @property
    def unscaling_is_collective(self) -> bool:
        """What the mean must be divided by then depends on the other ranks' windows."""
        return self.usual_weight is not None or self.in_join

    def unscaling(self) -> float:
        totals = self.optimizer.measure(norm=False, joined=self.has_joined) if self.unscaling_is_collective else None
        return self.optimizer.unscaling(totals.divisor if totals else 1.0)

    def may_drop_gradients(self) -> bool:
        """As with `zero_grad`, what `engine.step` has accepted into the window is the engine's."""
        return self.optimizer.window.awaiting_step

    def gradient_assigned(self) -> None:
        self.optimizer.window.awaiting_step = True

    def backward_started(self) -> None:
        reach = Sync.REPLICAS if self.at_boundary and not self.in_no_sync else self._within_window
        for unit in self._model.units:
            unit.sync = reach
        self._uninvited = None

    def gradient_factor(self) -> float:
        """Gradients also arrive from a bare `loss.backward()`, and from another engine's backward."""
        scaling: _Scaling | None = announcement()
        if scaling and scaling.driver is self:
            return 1.0
        self._uninvited = scaling or _Scaling(None, 1 / self._accumulation)
        if scaling and scaling.driver:
            return self.optimizer.cur_scale / scaling.loss_scale  # the other engine's loss has the factor for groups
        return self._uninvited.share * self._plain_factor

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

    def _scaling(self, scale_wrt_gas: bool, weight: float | None) -> _Scaling:
        share = 1 / self._accumulation if scale_wrt_gas else 1.0
        if weight is not None:
            share = self._relative(weight / self.ranks_sharing_loss) / self._accumulation
        return _Scaling(self, share, self.optimizer.cur_scale, weighted=weight is not None)

    def _differentiate(
        self,
        loss_of: Callable[[], Any],
        scaling: _Scaling,
        around: Callable[[], AbstractContextManager[object]],
        retain_graph: bool,
    ) -> None:
        framework = self._framework

        def scaled_loss() -> Any:
            """Backward begins as this returns, so what it enters is left open."""
            loss = loss_of()
            value = _require_loss(framework.to_torch(loss), "forward_backward")
            for context in (self._model.timeline.phase("backward"), around(), framework.backward()):
                backward.enter_context(context)
            backward.enter_context(announcing(scaling))
            self._count(scaling)
            if scaling.share:
                self.optimizer.window.add_loss(value, scaling.share)
            elif self.peer_groups and value.requires_grad:
                backward.enter_context(max(self.peer_groups, key=lambda g: g.node_after_exchanges).silencing(value))
            else:  # a mean over no tokens is NaN, and must count for nothing
                return None
            wide = framework.cast(loss, torch.promote_types(value.dtype, torch.float32))
            factor = self._weighted_factor if scaling.weighted else self._plain_factor
            return wide * (scaling.share * scaling.loss_scale * factor)

        with contextlib.ExitStack() as backward:
            framework.differentiate(scaled_loss, retain_graph=retain_graph)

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
            self._model.barrier(FIRST_WEIGHT, open_to_joined=True)
            self.agree_on_usual_weight(weight)
        assert self.usual_weight
        return weight / self.usual_weight


def _require_loss(loss: object, call: str) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        given = f"shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise UsageError(f"{call} needs the loss as a tensor with one element, not {given}")
    return loss


def _nearest_power_of_two(value: float) -> float:
    """Dividing by it is exact."""
    return math.ldexp(1.0, round(math.log2(value)))

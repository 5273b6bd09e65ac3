"""The optimizer that `initialize` returns."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise.config.schema import Config
from shardwise.errors import NonFiniteGradientsError, ShardwiseError, UsageError
from shardwise.offload.plan import OffloadPlan
from shardwise.optim.masters import optimizers_in, put_in_place
from shardwise.optim.rules import Rule, keep_state_in_store, sum_of_squares
from shardwise.optim.whole import ShardRow, WholeStep, choose_owner, row_for
from shardwise.optim.window import StepStatistics, Window, gather_statistics
from shardwise.optim.wrapper import OptimizerWrapper
from shardwise.platforms.pytorch.parameter import link_of
from shardwise.precision.loss_scaler import LossScaler
from shardwise.sharding.model import ShardedModel

STEP, FLUSH = "step", "flush"
_NAMES_SHOWN = 5


class ShardedOptimizer(OptimizerWrapper):
    def __init__(
        self,
        optimizer: Optimizer,
        model: ShardedModel,
        rule: Rule,
        offload: OffloadPlan,
        scaler: LossScaler,
        config: Config,
    ) -> None:
        super().__init__(optimizer)
        self.scaler = scaler
        self.window = Window()
        self.overflow = False
        self.gradient_norm: float | None = None
        self.consecutive_skips = 0
        self._model = model
        self._rule = rule
        self._offload = offload
        self._config = config
        self._frozen: list[nn.Parameter] = []
        self._trained: list[nn.Parameter] = []
        self.rows = self._put_masters_in_place()
        self._group_count = len(optimizer.param_groups)

    @property
    def cur_scale(self) -> float:
        return self.scaler.scale

    loss_scale = cur_scale

    def state_dict(self) -> dict[str, Any]:
        """This rank's share of the optimizer's state."""
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        masters = [master for group in self.param_groups for master in group["params"]]
        for number, state in state_dict["state"].items():
            shapes = {value.shape for value in state.values() if isinstance(value, torch.Tensor) and value.dim()}
            if (
                number < len(masters)
                and not isinstance(self._rule, WholeStep)
                and masters[number].dim() == 1
                and shapes - {masters[number].shape}
            ):
                raise UsageError("this optimizer state was saved by another rank, or with another stage or rank count")
        self.optimizer.load_state_dict(state_dict)
        for row in self.rows:
            keep_state_in_store(self.optimizer, row)

    def add_param_group(self, param_group: dict[str, Any]) -> NoReturn:
        raise UsageError("parameter groups are fixed once the model is sharded; call initialize again with all of them")

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the window if a backward awaits its `engine.step`. What that call has accepted is the engine's."""
        self._model.platform.recover()
        if self.window.awaiting_step and self.window.from_other_engine and self.window.position:
            raise UsageError(
                "another engine's backward has added to this one's accumulated gradients, and zero_grad cannot take "
                "that out again; call requires_grad_(False) on this model while the other's loss is computed"
            )
        if self.window.awaiting_step:
            self.discard_window()

    def discard_window(self) -> None:
        self._model.clear_gradients()
        self.window = Window(discards=self.window.discards + 1)

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """One update from the gradients so far. Scripts call `engine.step`, which also counts and schedules."""
        loss = closure() if closure else None
        self.barrier(STEP)
        self.update()
        self.check_disk()
        return loss

    def barrier(self, call: str) -> None:
        """Complete every reduction, together with the other ranks."""
        self._model.platform.recover()
        self._model.send_gradients()
        self._model.barrier(call, open_to_joined=call in (STEP, FLUSH))

    def measure(self, *, norm: bool = True, short: bool = False, joined: bool = False) -> StepStatistics:
        """The first pass over the gradients. The ranks must have met."""
        squares = torch.zeros((), dtype=torch.float64, device=self._model.groups.device)
        by_copies: dict[int, list[torch.Tensor]] = {}
        for row, gradient in self._with_gradients(self.rows if norm else ()):
            by_copies.setdefault(row.slot.buffer.placement.replicas, []).append(gradient)
        for copies, gradients in by_copies.items():
            squares += sum_of_squares(gradients, squares.device, self._offload.pipeline) / copies
        return gather_statistics(
            self._model.coordinator,
            self.window,
            sum_of_squares=squares,
            used=[row.slot.index in row.slot.buffer.gradients.used for row in self.rows],
            rates=[math.nan if group.get("lr") is None else float(group["lr"]) for group in self.param_groups],
            short=short,
            joined=joined,
        )

    def unscaling(self, totals: StepStatistics) -> float:
        """The factor from the gradients as they are stored to the true ones."""
        ranks = self._model.coordinator.size if self._config.gradient_allreduce_op == "sum" else 1
        return ranks / (self.scaler.scale * totals.divisor)

    @torch.no_grad()
    def update(self, *, short: bool = False, joined: bool = False) -> StepStatistics:
        """Check, clip, update and clear. The ranks must have met. A `short` window that is empty is no step."""
        with self._model.timeline.range("update"):
            self._check_nothing_was_changed_behind_us()
            try:
                totals = self.measure(short=short, joined=joined)
                if totals.micro_batches or not short:
                    self._apply(totals, joined=joined)
            except ShardwiseError:
                self._start_new_window()
                raise
            self._start_new_window()
        return totals

    def check_disk(self) -> None:
        """After an update, which a full disk does not interrupt: what finds no room stays in memory."""
        self._offload.check(self._model.coordinator.share_json)

    def _apply(self, totals: StepStatistics, *, joined: bool) -> None:
        factor = self.unscaling(totals)
        norm = math.sqrt(totals.sum_of_squares) * factor
        unchecked = self._config.bf16.enabled and not self._config.bf16.check_grad_overflow
        self.overflow = not math.isfinite(norm) and not unchecked
        self.gradient_norm = math.inf if self.overflow else norm
        self.consecutive_skips = self.consecutive_skips + 1 if self.overflow else 0
        if self.overflow:
            self._stop_if_hopeless(totals)
        else:
            if self._config.gradient_clipping > 0:
                factor *= min(1.0, self._config.gradient_clipping / (norm + 1e-6))
            for group, rate in zip(self.param_groups, totals.rates, strict=True):
                if joined and not math.isnan(rate):  # a schedule that the script steps itself has stopped on this rank
                    group["lr"] = rate
            self._model.scheduler.release_idle()
            used = [row for row, used in zip(self.rows, totals.used, strict=True) if used]
            self._rule.apply(self._with_gradients(used), factor)
            self._model.publish()
            # As after any in-place update, a graph from before it must refuse to run backward.
            torch.autograd.graph.increment_version(self._trained)
        self._note_step()
        self.scaler.update(overflow=self.overflow)

    def _start_new_window(self) -> None:
        self._model.clear_gradients()
        self.window = Window()

    def _stop_if_hopeless(self, totals: StepStatistics) -> None:
        if self.scaler.exhausted:
            cause = f"gradients overflow even at the minimum loss scale, {self.scaler.scale:g}"
        elif not self.scaler.dynamic and self.consecutive_skips >= self._config.shardwise.max_consecutive_skips:
            cause = f"gradients were not finite in {self.consecutive_skips} steps in a row"
        else:
            return
        broken_here = [row.slot.parameter.name for row, g in self._with_gradients(self.rows) if not g.isfinite().all()]
        broken = {name for names in self._model.coordinator.share_json(broken_here) for name in names}
        names = [row.slot.parameter.name for row in self.rows if row.slot.parameter.name in broken]
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        ranks = ", ".join(map(str, totals.ranks_with_bad_loss))
        origin = (
            f"The loss itself was already non-finite on rank(s) {ranks}, so look at the forward pass and the data"
            if ranks
            else "The loss was finite, so the values arose in backward"
        )
        raise NonFiniteGradientsError(f"{cause}. {origin}. Affected: {', '.join(names[:_NAMES_SHOWN])}{more}.")

    def _check_nothing_was_changed_behind_us(self) -> None:
        if self._model.scheduler.has_pins:
            raise UsageError("an update cannot run inside GatheredParameters")
        if len(self.param_groups) != self._group_count:
            self.add_param_group({})
        for link in (link_of(tensor) for tensor in self._frozen if tensor.requires_grad):
            raise UsageError(
                f"{link.name if link else 'a parameter'} was frozen when the model was sharded, and has no masters; "
                "to train it, call initialize again with a new optimizer"
            )
        for row in self.rows:
            row.slot.parameter.reclaim()

    @staticmethod
    def _with_gradients(rows: Sequence[ShardRow]) -> list[tuple[ShardRow, torch.Tensor]]:
        return [(row, g) for row in rows if (g := row.slot.gradient()) is not None]

    def _put_masters_in_place(self) -> list[ShardRow]:
        rows, burden = [], Counter[int]()
        optimizers = optimizers_in(self.optimizer)
        for number, group in enumerate(self.optimizer.param_groups):
            for tensor in group["params"]:
                link = link_of(tensor)
                assert link is not None
                states = [optimizer.state.pop(tensor, {}) for optimizer in optimizers]
                if not link.trainable:
                    self._frozen.append(tensor)
                    continue
                slot = self._model.slots[link]
                row = row_for(slot, number, choose_owner(slot, burden) if isinstance(self._rule, WholeStep) else None)
                rows.append(row)
                self._trained.append(tensor)
                for optimizer, state in zip(optimizers, states, strict=True):
                    for key, value in state.items() if row.master.numel() else ():
                        if key != "step" and isinstance(value, torch.Tensor) and value.shape == link.shape:
                            value = row.part_of(value)
                            value = value.to(row.master.dtype if value.dtype == link.dtype else value.dtype, copy=True)
                        optimizer.state[row.master][key] = value
                    keep_state_in_store(optimizer, row)
        put_in_place(self.optimizer, {tensor: row.master for tensor, row in zip(self._trained, rows, strict=True)})
        return rows

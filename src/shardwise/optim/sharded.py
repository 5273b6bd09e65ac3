"""The optimizer that `initialize` returns."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from shardwise.config.schema import Config
from shardwise.distributed.coordinator import digest
from shardwise.errors import NonFiniteGradientsError, RankMismatchError, ShardwiseError, UsageError
from shardwise.offload.plan import OffloadPlan
from shardwise.optim import hooks
from shardwise.optim.clipping import clip_coefficient, sum_of_squares
from shardwise.optim.rows import ShardRow
from shardwise.optim.schedules import set_rate
from shardwise.optim.shards import OptimizerShards
from shardwise.optim.window import StepStatistics, Window, add_up, own_numbers
from shardwise.optim.zero_calls import ZeroCalls
from shardwise.platforms.pytorch.methods import WrappedMethod
from shardwise.precision.loss_scaler import LossScaler
from shardwise.sharding.flat_buffer import FlatBuffer
from shardwise.sharding.model import ShardedModel
from shardwise.sharding.parameter import note_update
from shardwise.torch_internals import TRACKED_BY_SCHEDULER

STEP, FLUSH = "step", "flush"
_NAMES_SHOWN = 5


class ShardedOptimizer(ZeroCalls):
    """It shares its groups and state with the script's optimizer, whose `step` and `zero_grad` become this one's."""

    def __init__(
        self,
        optimizer: Optimizer,
        model: ShardedModel,
        shards: OptimizerShards,
        offload: OffloadPlan,
        scaler: LossScaler,
        config: Config,
    ) -> None:
        super().__init__(optimizer)
        self.scaler = scaler
        self.shards = shards
        self.window = Window()
        self.overflow = False
        self.gradient_norm: float | None = None
        self.consecutive_skips = 0
        self.add_stages: Callable[[StepStatistics], StepStatistics] | None = None
        """From the statistics of one pipeline stage to those of the job."""
        self._model = model
        self._table: Any = None
        """Every rank's numbers, if they came with the barrier before this update."""
        self._offload = offload
        self._config = config
        self._redirect("step", lambda _, *args, **kwargs: ShardedOptimizer.step(self, *args, **kwargs))
        self._redirect("zero_grad", lambda _, *args, **kwargs: self.zero_grad(*args, **kwargs))
        self._redirect("load_state_dict", shards.load_state_dict)
        setattr(optimizer.step, TRACKED_BY_SCHEDULER, True)

    @property
    def cur_scale(self) -> float:
        return self.scaler.scale

    loss_scale = cur_scale

    def state_dict(self) -> dict[str, Any]:
        """The state of the whole model, on the CPU if it is sharded. All ranks call it."""
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take this rank's part of `state_dict`, which a plain optimizer may have given. All ranks call it."""
        self.optimizer.load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Train more of the model's parameters, from the next backward on. All ranks call it."""
        self.optimizer.add_param_group(param_group)
        try:
            self.shards.refresh()
        except ShardwiseError:
            self.param_groups.pop()
            raise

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
        self._model.gradients.clear()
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
        self._model.check_open()
        self._model.platform.recover()
        self.shards.refresh()
        self._model.gradients.send()
        model, updates, numbers = self._model, call in (STEP, FLUSH), list[float]()
        if updates and model.coordinator.can_carry_numbers and not model.executor.is_reducing:  # it saves an exchange
            model.groups.streams.host_waits_for_copies()
            with torch.no_grad(), self._offload.on_host_cores():
                numbers = self._own_numbers(norm=True, joined=False)
        model.barrier(call, open_to_joined=updates, numbers=numbers)
        self._table = model.coordinator.numbers_heard

    def measure(
        self, *, norm: bool = True, short: bool = False, joined: bool = False, table: Any = None
    ) -> StepStatistics:
        """The first pass over the gradients. All ranks must be past a barrier."""
        coordinator = self._model.coordinator
        if table is None:
            own = torch.tensor(self._own_numbers(norm=norm, joined=joined), dtype=torch.float64, device="cpu")
            table = coordinator.share(own).numpy()
        return add_up(coordinator, table, self.shards.rates(), short=short)

    def _own_numbers(self, *, norm: bool, joined: bool) -> list[float]:
        squares = torch.zeros((), dtype=torch.float64, device=self._model.groups.device)
        for copies, gradients in self._gradients_by_copies().items() if norm else ():
            squares += sum_of_squares(gradients, squares.device, self._offload.pipeline) / copies
        return own_numbers(
            self.window,
            sum_of_squares=squares + math.inf if self._model.gradients.overflow_was_edited else squares,
            options=self.shards.options_digest(),
            membership=digest(
                [self.shards.membership_digest, self._model.gradients.used(), self._model.edits.fingerprint()]
            ),
            rates=self.shards.rates(),
            joined=joined,
        )

    def _gradients_by_copies(self) -> dict[int, list[torch.Tensor]]:
        used: dict[FlatBuffer, list[int]] = {}
        for parameter in (row.parameter for row in self.shards.rows if row.parameter.has_gradient):
            used.setdefault(parameter.buffer, []).append(parameter.index)
        by_copies: dict[int, list[torch.Tensor]] = {}
        for buffer, indices in used.items():
            if runs := buffer.gradient_runs(indices):
                by_copies.setdefault(buffer.placement.replicas, []).extend(runs)
        return by_copies

    def unscaling(self, divisor: float) -> float:
        """The factor from the gradients as they are stored to the true ones."""
        ranks = self._model.coordinator.size if self._config.gradient_allreduce_op == "sum" else 1
        return ranks / (self.scaler.scale * divisor)

    @torch.no_grad()
    def update(self, *, short: bool = False, joined: bool = False) -> StepStatistics:
        """Check, clip, update and clear, after a barrier. A `short` window that is empty is no step."""
        with self._model.timeline.range("update"), self._model.edits.changing(), self._offload.on_host_cores():
            table, self._table = self._table, None
            self._check_nothing_was_changed_behind_us()
            if joined:  # the ranks that still have data may have unfrozen a parameter
                self.shards.refresh()
            try:
                totals = self.measure(short=short, joined=joined, table=table)
                if not totals.ranks_agree:
                    self._name_the_difference()
                if self.add_stages:
                    totals = self.add_stages(totals)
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
        factor = self.unscaling(totals.divisor)
        self._model.gradients.mark_settled(factor)
        norm = math.sqrt(totals.sum_of_squares) * factor
        unchecked = self._config.bf16.enabled and not self._config.bf16.check_grad_overflow
        self.overflow = not math.isfinite(norm) and not unchecked
        self.gradient_norm = math.inf if self.overflow else norm
        self.consecutive_skips = self.consecutive_skips + 1 if self.overflow else 0
        if self.overflow:
            self._stop_if_hopeless(totals)
        else:
            for place, rate in zip(self.shards.order, totals.rates, strict=True):
                if joined and not math.isnan(rate):  # a schedule that the script steps itself has stopped on this rank
                    set_rate(self.param_groups[place], rate)
            limit = self._config.gradient_clipping
            self._step(factor, clip_coefficient(norm, limit) if limit > 0 else 1.0)
        self._note_step()
        self.scaler.update(overflow=self.overflow)

    def _step(self, unscaling: float, clipping: float) -> None:
        """Step hooks run outside the update itself, and so see whole parameters and their clipped gradients."""
        model, shards = self._model, self.shards
        if hooked := hooks.has_step_hooks(shards.optimizers):
            model.gradients.clipping = clipping
            hooks.run_pre_hooks(shards.optimizers)
            model.gradients.settle()
        else:
            model.gradients.release()
        model.adopt_edits([buffer for buffer in model.buffers if buffer.weights.mirror_is_remote])
        rows = (
            [(row, gradient.clone()) for row, gradient in self._with_gradients()] if hooked else self._with_gradients()
        )
        with hooks.hooks_silenced(shards.optimizers), model.coordinator.counted_on():
            shards.apply(rows, unscaling * clipping)
        model.publish()
        note_update([row.parameter for row in shards.rows])
        if hooked:
            hooks.run_post_hooks(shards.optimizers)

    def _name_the_difference(self) -> None:
        self._model.edits.compare()
        having = {f"the gradient of {row.parameter.name}": "set" for row, _ in self._with_gradients()}
        self._model.coordinator.require_same("optimizers", {**self.shards.facts(), **having})
        raise RankMismatchError("ranks differ in which parameters have gradients; set `grad` alike on all of them")

    def _redirect(self, name: str, method: Callable[..., Any]) -> None:
        """Make a method of the script's optimizer call `method`, which is given the original first."""
        if isinstance(earlier := vars(self.optimizer).get(name), WrappedMethod):  # that of a former engine
            earlier.remove()

        def around(original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return original(*args, **kwargs) if self.shards.are_in_place else method(original, *args, **kwargs)

        WrappedMethod(self.optimizer, name, around)

    def _start_new_window(self) -> None:
        self._model.gradients.clear()
        self.window = Window()

    def _stop_if_hopeless(self, totals: StepStatistics) -> None:
        if self.scaler.exhausted:
            cause = f"gradients overflow even at the minimum loss scale, {self.scaler.scale:g}"
        elif not self.scaler.dynamic and self.consecutive_skips >= self._config.shardwise.max_consecutive_skips:
            cause = f"gradients were not finite in {self.consecutive_skips} steps in a row"
        else:
            return
        broken_here = [row.parameter.name for row, g in self._with_gradients() if not g.isfinite().all()]
        broken = {name for names in self._model.coordinator.share_json(broken_here) for name in names}
        names = [row.parameter.name for row in self.shards.rows if row.parameter.name in broken]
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
        for row in self.shards.rows:
            row.parameter.reclaim()

    def _with_gradients(self) -> list[tuple[ShardRow, torch.Tensor]]:
        rows = (row for row in self.shards.rows if row.parameter.has_gradient)
        return [(row, gradient) for row in rows if (gradient := row.parameter.gradient()) is not None]

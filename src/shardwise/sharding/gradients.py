"""A model's gradients as the script sees them: `grad`, hooks, and which parameters have one."""

from typing import TYPE_CHECKING, Protocol

import torch

from shardwise.errors import RankMismatchError, UsageError
from shardwise.sharding.parameter import ShardedParameter
from shardwise.sharding.tensors.checksums import checksum
from shardwise.sharding.tensors.sharded import ShardedTensor, as_plain
from shardwise.sharding.unit import Sync

if TYPE_CHECKING:
    from shardwise.sharding.model import ShardedModel


class GradientObserver(Protocol):
    def see(self, parameter: ShardedParameter, gradient: torch.Tensor) -> None:
        """This rank's own, before any average."""

    def backward_ended(self, *, failed: bool) -> None:
        """On all ranks."""


class Gradients:
    """Nothing here communicates for a script that touches no gradient, and whose ranks use the same parameters."""

    def __init__(self, model: "ShardedModel") -> None:
        self._model = model
        self.clipping = 1.0
        """The share of them that the update will use, while step hooks look at them."""
        self.overflow_was_edited = False
        """The script has written over scaled values that were not finite, which must still skip the step."""
        self.lack_their_graph = False
        """They came from a backward with `create_graph`."""
        self.shown: set[ShardedParameter] = set()
        """Those whose gradients the script may hold."""
        self._grads: dict[ShardedParameter, ShardedTensor] = {}
        """What `grad` has given. These are let go before a release, which copies whatever is still held."""
        self._unscaling: float | None = None
        self._assigned: dict[ShardedParameter, torch.Tensor] = {}
        self._awaiting_hooks: dict[ShardedParameter, torch.Tensor] = {}
        self._of_all_boxes: dict[ShardedParameter, torch.Tensor] = {}
        """From a use of a parameter's whole tensor. The other boxes' holders have yet to hear of them."""
        self._awaiting_post_hooks: dict[ShardedParameter, None] = {}
        self._not_kept: set[ShardedParameter] = set()
        self._hook_error: Exception | None = None
        self.observer: GradientObserver | None = None

    def receive(self, parameter: ShardedParameter, gradient: torch.Tensor, *, of_all_boxes: bool = False) -> None:
        """Take this rank's own gradient from backward."""
        model = self._model
        if not parameter.trainable:
            if not model.driver.trains(parameter):
                self._not_kept.add(parameter)
                return
            self.start_keeping(parameter)
        if self.observer:
            self.observer.see(parameter, gradient)
        factor = model.driver.gradient_factor() * parameter.unit.gradient_factor
        factor *= 1.0 if of_all_boxes else parameter.spec.division.gradient_factor
        if of_all_boxes or parameter.hooks or parameter.post_hooks:
            gradient = gradient.to(torch.promote_types(gradient.dtype, parameter.spec.storage.dtypes.master)) * factor
            waiting = self._of_all_boxes if of_all_boxes else self._awaiting_hooks
            waiting[parameter] = waiting[parameter] + gradient if parameter in waiting else gradient
        else:
            parameter.buffer.gradients.add(parameter.index, gradient, factor)
        model.scheduler.gradient_ready(parameter.unit.number, parameter)

    def start_keeping(self, parameter: ShardedParameter) -> None:
        """Train a parameter that was frozen. It needs no other rank."""
        if not parameter.trainable:
            self.release_one(parameter)
            parameter.buffer.start_training()
            parameter.trainable = True
            parameter.unit.policy.gradient_count += 1

    def was_dropped(self, parameter: ShardedParameter) -> bool:
        """Backward gave it a gradient when nothing was training it."""
        return parameter in self._not_kept

    def has(self, parameter: ShardedParameter) -> bool:
        return (
            parameter.has_gradient
            or parameter in self._assigned
            or (parameter in self._not_kept and not parameter.trainable)
        )

    def get(self, parameter: ShardedParameter) -> torch.Tensor | None:
        """Its `grad`. Only using the values may communicate."""
        if not self.has(parameter):
            return None
        if torch.is_inference_mode_enabled():  # one that is made in that mode is of no use outside it
            return ShardedTensor.of(parameter.gradient_shard())
        if (grad := self._grads.get(parameter)) is None:
            grad = self._grads[parameter] = ShardedTensor.of(parameter.gradient_shard())
        return grad

    def set(self, parameter: ShardedParameter, value: torch.Tensor | None) -> None:
        """Assign its `grad`. A plain tensor is this rank's own, and is averaged with those of the others."""
        driver = self._model.driver
        if value is None:
            self._not_kept.discard(parameter)
            if (parameter.has_gradient or parameter in self._assigned) and driver.may_drop_gradients():
                self._drop(parameter)
            return
        if isinstance(value, ShardedTensor) and value.shard is parameter.gradient_shard() and value.geometry is None:
            return  # as after `grad *= 2`
        if not isinstance(value, torch.Tensor) or value.shape != parameter.shape:
            given = list(value.shape) if isinstance(value, torch.Tensor) else type(value).__name__
            raise UsageError(f"{parameter.name} has shape {list(parameter.shape)}, so its grad cannot be {given}")
        if not parameter.trainable and not driver.trains(parameter):
            raise UsageError(f"{parameter.name} cannot be given a grad, because no optimizer of an engine holds it")
        self.start_keeping(parameter)
        if isinstance(value, ShardedTensor) and (
            value.geometry is not None or value.shard.cut != parameter.state_cut()
        ):
            value = value.full_tensor()
        elif isinstance(value, ShardedTensor):
            value = value.clone() if getattr(value.shard, "parameter", None) else value
        if isinstance(value, ShardedTensor):
            parameter.gradient_shard().note_operands(value)
        self._drop(parameter)
        self._assigned[parameter] = value.detach()  # and read only when it is needed, since it may yet be edited
        driver.gradient_assigned()

    @property
    def is_settled(self) -> bool:
        """Each rank's shard holds the mean, and the factor for it is known."""
        if self._unscaling is not None and not self._assigned:
            return True
        waiting = any(buffer.gradients.await_reduction for buffer in self._model.buffers)
        return not (waiting or self._assigned or self._model.driver.unscaling_is_collective)

    def settle(self, *, all_are_here: bool = False) -> float:
        """Finish averaging, which is collective if backward has not. Returns the factor from stored values to true."""
        if not all_are_here and not self.is_settled:
            self.send()
            self._model.barrier("a use of gradients that are not yet averaged, which needs every rank")
        return self._factor() * self.clipping

    def mark_settled(self, unscaling: float) -> None:
        self._unscaling = unscaling

    def store(self, stored: torch.Tensor, local: torch.Tensor) -> None:
        """Write true values over this rank's shard of one parameter's."""
        factor = self.settle()
        if factor != 1:
            self.overflow_was_edited |= not bool(stored.isfinite().all())
            stored.copy_(local / factor if factor else local)
        elif local.data_ptr() != stored.data_ptr():
            stored.copy_(local)

    def send(self) -> None:
        """Start reducing all that is still local, whatever `no_sync` said. A barrier completes it."""
        self._take_assigned()
        self._model.executor.reduce(range(len(self._model.units)), Sync.REPLICAS)

    def release(self) -> None:
        """Their memory is about to be used up. Those that the script still holds keep their values."""
        self.forget_grads()
        while self.shown:
            self.shown.pop().release_gradient()

    def forget_grads(self) -> None:
        self._grads.clear()

    def release_one(self, parameter: ShardedParameter) -> None:
        self._grads.pop(parameter, None)
        parameter.release_gradient()

    def clear(self) -> None:
        self.release()
        for buffer in self._model.buffers:
            buffer.gradients.clear()
        self._unscaling, self.clipping = None, 1.0
        self.overflow_was_edited = self.lack_their_graph = False
        waiting = self._awaiting_hooks, self._of_all_boxes, self._awaiting_post_hooks
        for table in (self._assigned, *waiting, self._not_kept):
            table.clear()

    def before_backward(self) -> None:
        self._take_assigned()
        self._unscaling = self._hook_error = None

    def used(self) -> list[list[int]]:
        """For each buffer, the parameters that have a gradient. After a backward, all ranks agree on it."""
        return [sorted(buffer.gradients.used) for buffer in self._model.buffers]

    @property
    def await_hooks(self) -> bool:
        return bool(self._awaiting_hooks or self._of_all_boxes)

    def confer(self) -> None:
        """Learn which parameters the other ranks have used, and run the script's hooks. All ranks must be here."""
        model = self._model
        waiting = [parameter.number for parameter in (*self._awaiting_hooks, *self._of_all_boxes)]
        all_used, all_waiting = zip(*model.coordinator.share_json([self.used(), waiting]), strict=True)
        for buffer, theirs in zip(model.buffers, zip(*all_used, strict=True), strict=True):
            for index in {index for used in theirs for index in used} - buffer.gradients.used:
                self.start_keeping(buffer.parameters[index])
                buffer.gradients.used.add(index)
        if parameters := [model.parameters[number] for number in sorted({n for ns in all_waiting for n in ns})[::-1]]:
            self._run_hooks(parameters)

    def raise_hook_error(self) -> None:
        error, self._hook_error = self._hook_error, None
        if error:
            raise error

    def run_post_hooks(self) -> None:
        parameters, self._awaiting_post_hooks = self._awaiting_post_hooks, {}
        for parameter in parameters:
            for hook in list(parameter.post_hooks.values()):
                hook(parameter.tensor)

    def _run_hooks(self, parameters: list[ShardedParameter]) -> None:
        model, unscaling = self._model, self._model.driver.unscaling()
        hooked = model.coordinator.share(
            torch.tensor([bool(p.hooks or p.post_hooks) for p in parameters], device="cpu")
        )
        changed = []
        for parameter, column in zip(parameters, hooked.T.tolist(), strict=True):
            self.start_keeping(parameter)
            own, gradients = self._awaiting_hooks.pop(parameter, None), parameter.buffer.gradients
            if all(column) or not any(column):
                self._add_hooked_mean(parameter, own, unscaling)
            elif parameter.spec.boxes:
                self._of_all_boxes.pop(parameter, None)
                self._hook_error = RankMismatchError(
                    f"{parameter.name} is split among ranks, so all of them must register a hook on its gradient"
                )
            elif own is not None:  # the other ranks have sent theirs, so such a hook can only watch
                seen = own * unscaling
                changed += [parameter.name] * (
                    not torch.allclose(self._hooked(parameter, seen.clone(), otherwise=seen), seen, 0, 0, True)
                )
                gradients.add(parameter.index, own, 1.0)
            gradients.used.add(parameter.index)
            self._awaiting_post_hooks[parameter] = None
        if (hooked != hooked[0]).any():
            for name in (name for names in model.coordinator.share_json(changed) for name in names):
                raise RankMismatchError(
                    f"a hook changes the gradient of {name}, but only some ranks have registered it"
                )
            model.executor.reduce_on_all_ranks(dict.fromkeys(parameter.buffer for parameter in parameters))

    def _add_hooked_mean(self, parameter: ShardedParameter, own: torch.Tensor | None, unscaling: float) -> None:
        dtypes, cut = parameter.spec.storage.dtypes, parameter.state_cut()
        if own is None:
            dtype = torch.promote_types(dtypes.compute, dtypes.master)
            own = torch.zeros(parameter.spec.local_shape, dtype=dtype, device=self._model.groups.device)
        if boxes := parameter.spec.division.boxes:
            whole = boxes.among_zeros(own.contiguous()) * len(boxes.ranges)
            mean = self._model.groups.mean(whole + self._of_all_boxes.pop(parameter, 0))
            mean = mean if parameter.spec.boxes else boxes.box_of(mean)
        else:
            mean = cut.whole_from(self._model.groups.mean(own))
        self.overflow_was_edited |= unscaling != 1 and not bool(mean.isfinite().all())
        part = cut.part_of(self._hooked(parameter, mean * unscaling, otherwise=mean * torch.nan)) / unscaling
        parameter.buffer.gradients.add_reduced(parameter.index, part)

    def _hooked(self, parameter: ShardedParameter, gradient: torch.Tensor, otherwise: torch.Tensor) -> torch.Tensor:
        """A hook's error is kept for `raise_hook_error`, since the other ranks cannot go on without this one."""
        try:
            return as_plain(parameter.run_hooks(gradient)).to(gradient).view_as(gradient)
        except Exception as error:
            self._hook_error = self._hook_error or error
            return otherwise

    def _factor(self) -> float:
        if self._unscaling is None:
            self._unscaling = self._model.driver.unscaling()
        return self._unscaling

    def _take_assigned(self) -> None:
        if not self._assigned:
            return
        if self._model.driver.unscaling_is_collective and self._unscaling is None:
            self._model.barrier("an assignment to grad")
        factor, assigned, self._assigned = self._factor() * self.clipping or 1.0, self._assigned, {}
        for parameter, value in assigned.items():
            gradients = parameter.buffer.gradients
            if isinstance(value, ShardedTensor):
                gradients.add_reduced(parameter.index, value.shard.read() / factor)
            else:
                whole = as_plain(value).to_dense().to(self._model.groups.device)
                if parameter.spec.boxes:  # each rank keeps only its own box of it
                    self._model.edits.note_operands(f"{parameter.name}.grad", checksum(whole))
                gradients.add(parameter.index, parameter.spec.box_of(whole) / factor, 1.0)
        self._unscaling = None if self.clipping == 1 else self._unscaling

    def _drop(self, parameter: ShardedParameter) -> None:
        self.release_one(parameter)
        self._assigned.pop(parameter, None)
        parameter.buffer.gradients.drop(parameter.index)

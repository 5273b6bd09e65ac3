"""Decides when units are gathered, freed and reduced. Events in, actions out, and no framework in between.

A unit's weights stay gathered while something holds them: a running forward or backward, a prefetch, a decision to
keep them until backward, a pin, or a borrower. Only speed and memory rest on these decisions, since a weight that is
needed while it is sharded is fetched on demand, and reductions add up.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from shardwise.sharding.prefetch import RecordedOrder

Phase = Literal["pre_forward", "pre_backward", "pinned", "on_demand"]
Ending = Literal["forward", "method"]


class Actions(Protocol):
    def unshard(self, unit: int, phase: Phase) -> None:
        """Wait until the unit's weights are whole. Except on demand, bind the model's parameters to them."""

    def prefetch(self, units: Sequence[int], phase: Phase) -> None: ...

    def adopt_edits(self, unit: int) -> None:
        """Carry what was written to its gathered weights into the shards."""

    def unbind(self, unit: int) -> None:
        """Make the parameters look sharded again, while the weights stay gathered."""

    def reshard(self, unit: int) -> None: ...

    def reduce(self, units: Sequence[int]) -> None: ...

    def is_viewed(self, unit: int) -> bool:
        """Whether a borrower still has a view of the weights."""

    def serve_others(self, ending: Ending) -> None:
        """This rank is done. Others may not be, and cannot go on without it."""


@dataclass(eq=False)
class UnitPolicy:
    size: int
    reshards: bool
    gradient_count: int
    has_several_modules: bool = False
    reshard_after_forward: bool | None = None
    """None leaves it to the reuse distance."""
    reshard_after_backward: bool = True
    unshard_in_backward: bool = True
    forward_prefetch: Sequence["UnitPolicy"] | None = None
    backward_prefetch: Sequence["UnitPolicy"] | None = None


@dataclass(frozen=True)
class Budgets:
    """In elements."""

    prefetch: int = 1
    max_live: int = 10**9
    reuse_distance: int = 0


@dataclass(eq=False)
class Visit:
    """One call of a unit's forward, or of a method of the model, which has no unit."""

    unit: int | None
    parent: "Visit | None"
    recomputed: bool
    backward_pass: int = -1

    def lies_within(self, other: "Visit") -> bool:
        return self.parent is not None and (self.parent is other or self.parent.lies_within(other))


class Scheduler:
    def __init__(self, budgets: Budgets, actions: Actions) -> None:
        self.policies: list[UnitPolicy] = []
        policies = self.policies
        self._budgets = budgets
        self._actions = actions
        self._forward_order, self._backward_order = (RecordedOrder(lambda unit: policies[unit].size) for _ in range(2))
        self._forwards: list[Visit] = []
        self._backwards: list[Visit] = []
        self._backward_pass = 0
        self._predicted: list[int] = []
        self._kept: set[int] = set()
        self._kept_size = 0
        self._retained: set[int] = set()
        """Kept from one backward to the next forward."""
        self._asked_for: set[int] = set()
        self._pins: Counter[int] = Counter()
        self._borrowed: set[int] = set()
        self._arrived: dict[int, set[object]] = {}
        self._awaiting_reduce: dict[int, None] = {}
        self._others_may_need_serving = False

    @property
    def in_forward(self) -> bool:
        return bool(self._forwards)

    @property
    def in_backward(self) -> bool:
        return bool(self._backwards)

    @property
    def has_pins(self) -> bool:
        return bool(self._pins)

    def is_pinned(self, unit: int) -> bool:
        return unit in self._pins

    def before_forward(self, unit: int | None, *, recomputing: bool) -> Visit:
        if not self._forwards and not recomputing:
            self._release_after_pass()
        visit = Visit(unit, self._forwards[-1] if self._forwards else None, recomputing)
        self._forwards.append(visit)
        return visit

    def unshard_for_forward(self, visit: Visit) -> None:
        """Apart from `before_forward`, so that a failure here still leads to `after_forward`."""
        if visit.unit is None:
            return
        self._others_may_need_serving = True
        self._unshard(visit.unit, "pre_forward")
        if not visit.recomputed:
            self._forward_order.enter(visit.unit)
            explicit = self.policies[visit.unit].forward_prefetch
            self._prefetch(visit.unit, explicit, self._forward_order, "pre_forward")

    def after_forward(self, visit: Visit, *, backward_follows: bool, serve_others: bool = True) -> None:
        self._forwards.remove(visit)  # not the last, if forward has several threads
        if visit.unit is not None:
            outermost = all(other.unit is None for other in self._forwards)
            if visit.recomputed:
                if all(other.unit != visit.unit for other in self._backwards):  # its own backward is still to come
                    self._keep(visit.unit)
            elif backward_follows and self._worth_keeping(visit.unit, outermost):
                self._keep(visit.unit)
            elif self.policies[visit.unit].has_several_modules and visit.unit not in self._predicted:
                self._predicted.append(visit.unit)  # another of them is likely to run next
            self._release([visit.unit])
            if not visit.recomputed:
                self._forward_order.leave(visit.unit)
                if outermost:
                    self._forward_order.end_pass()
        if not self._forwards and not visit.recomputed and serve_others:
            self._drop_prefetches()
            self._return_borrowed()
            self._unbind_idle()
            if self._others_may_need_serving:
                self._others_may_need_serving = False
                self._actions.serve_others("method" if visit.unit is None else "forward")

    def before_backward(self, visit: Visit) -> None:
        """Autograd runs the latest operation first, so the start of one backward marks the end of those after it."""
        if visit.parent:
            self.before_backward(visit.parent)
        if visit.unit is None or visit.backward_pass == self._backward_pass:
            return
        visit.backward_pass = self._backward_pass
        ended = [v for v in self._backwards if not (visit.lies_within(v) or (visit.recomputed and not v.recomputed))]
        self._backwards = [*(v for v in self._backwards if v not in ended), visit]
        self._stop_keeping(visit.unit)
        self._release(v.unit for v in ended if v.unit is not None)
        policy = self.policies[visit.unit]
        (self._retained.discard if policy.reshard_after_backward else self._retained.add)(visit.unit)
        if policy.unshard_in_backward:
            self._unshard(visit.unit, "pre_backward")
            self._backward_order.enter(visit.unit)
            self._prefetch(visit.unit, policy.backward_prefetch, self._backward_order, "pre_backward")
        if finished := [unit for unit in self._awaiting_reduce if all(v.unit != unit for v in self._backwards)]:
            for unit in finished:
                del self._awaiting_reduce[unit]
            self._actions.reduce(finished)

    def gradient_ready(self, unit: int, parameter: object) -> None:
        if self.policies[unit].reshards:
            self._awaiting_reduce[unit] = None
            return
        arrived = self._arrived.setdefault(unit, set())
        arrived.add(parameter)
        if len(arrived) == self.policies[unit].gradient_count:
            del self._arrived[unit]
            self._actions.reduce([unit])

    def after_backward(self) -> None:
        """The sweep: whatever no event has dealt with is dealt with here."""
        ended, self._backwards = self._backwards, []
        self._backward_pass += 1
        self._backward_order.end_pass()
        self._arrived.clear()
        self._awaiting_reduce.clear()
        self._release(visit.unit for visit in ended if visit.unit is not None)
        self._release_after_pass()
        self._unbind_idle()
        self._others_may_need_serving = self.in_forward
        self._actions.reduce(range(len(self.policies)))

    def borrow(self, units: Sequence[int], *, in_backward: bool) -> None:
        """Make weights whole for code outside their unit's forward, until its views of them are gone."""
        self._return_borrowed(keep=units)
        self._borrowed.update(set(units) - {visit.unit for visit in self._forwards + self._backwards})
        for unit in units:
            self._actions.unshard(unit, "on_demand")
        self.serve_after_fetch(in_backward=in_backward)

    def serve_after_fetch(self, *, in_backward: bool) -> None:
        """Other ranks may fetch more than this one did. It serves them now, or when its pass ends."""
        if self._forwards:
            self._others_may_need_serving = True
        elif not in_backward:
            self._actions.serve_others("forward")

    def pin(self, units: Sequence[int], *, wait: bool = True) -> None:
        self._pins.update(units)
        self._actions.prefetch(units, "pinned")
        for unit in units if wait else ():
            self._actions.unshard(unit, "pinned")

    def unpin(self, units: Sequence[int]) -> None:
        for unit in units:
            self._actions.adopt_edits(unit)  # while they still count as made under a pin
        self._pins -= Counter(units)
        self._release(units)
        if not self._forwards and not self._backwards:
            self._unbind_idle()

    def release_idle(self) -> None:
        """Free all that is not running or pinned. It could be out of date after the next update."""
        if self._retained or self._kept or self._borrowed or self._predicted or self._asked_for:
            retained, self._retained = self._retained, set()
            self._release_after_pass()
            self._release(retained)

    def release(self, units: Sequence[int]) -> None:
        """Free these, unless they are running or pinned."""
        for unit in units:
            self._stop_keeping(unit)
            self._retained.discard(unit)
        self._release(units)

    def _unbind_idle(self) -> None:
        """Between passes, only a pin lets the script see gathered weights."""
        for unit in self._kept | self._retained:
            if unit not in self._pins and all(visit.unit != unit for visit in self._forwards + self._backwards):
                self._actions.unbind(unit)

    def _release_after_pass(self) -> None:
        idle = [*self._kept, *self._borrowed]
        self._kept, self._kept_size, self._borrowed = set(), 0, set()
        self._release(idle)
        self._drop_prefetches()

    def _unshard(self, unit: int, phase: Phase) -> None:
        self._asked_for.discard(unit)
        self._return_borrowed()
        self._actions.unshard(unit, phase)

    def _prefetch(self, unit: int, chosen: Sequence[UnitPolicy] | None, order: RecordedOrder, phase: Phase) -> None:
        explicit = None if chosen is None else [self.policies.index(p) for p in chosen if p in self.policies]
        room = self._budgets.max_live - self._kept_size - self.policies[unit].size
        outdated = self._predicted
        self._predicted = order.upcoming(unit, min(self._budgets.prefetch, room)) if explicit is None else []
        self._asked_for.update(explicit or ())
        self._release(outdated)
        if wanted := explicit or self._predicted:
            self._actions.prefetch(wanted, phase)

    def _drop_prefetches(self) -> None:
        unused, self._predicted, self._asked_for = [*self._predicted, *self._asked_for], [], set()
        self._release(unused)

    def _return_borrowed(self, keep: Sequence[int] = ()) -> None:
        if not self._borrowed:
            return
        returned = [unit for unit in self._borrowed if unit not in keep and not self._actions.is_viewed(unit)]
        self._borrowed.difference_update(returned)
        self._release(returned)

    def _worth_keeping(self, unit: int, outermost: bool) -> bool:
        policy = self.policies[unit]
        if policy.reshard_after_forward is not None:
            return not policy.reshard_after_forward
        remaining = 0 if outermost else self._forward_order.remaining_after(unit)
        # What follows in forward is passed again on the way back.
        needed_soon = remaining is not None and 2 * remaining <= self._budgets.reuse_distance
        return needed_soon and self._kept_size + policy.size <= self._budgets.max_live

    def _keep(self, unit: int) -> None:
        if unit not in self._kept:
            self._kept.add(unit)
            self._kept_size += self.policies[unit].size

    def _stop_keeping(self, unit: int) -> None:
        if unit in self._kept:
            self._kept.remove(unit)
            self._kept_size -= self.policies[unit].size

    def _release(self, units: Iterable[int]) -> None:
        for unit in dict.fromkeys(units):
            if unit in self._predicted or unit in self._kept or unit in self._asked_for or unit in self._retained:
                continue
            running = [visit.unit for visit in self._forwards + self._backwards]
            if unit not in running and unit not in self._borrowed and unit not in self._pins:
                self._actions.reshard(unit)

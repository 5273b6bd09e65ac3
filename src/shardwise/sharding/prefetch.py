"""Predict which units come next from the order that they came in last time."""

from collections.abc import Callable


class RecordedOrder:
    """Remembers what followed each unit. A wrong guess costs one wasted gather, and is put right at once."""

    def __init__(self, size_of: Callable[[int], int]) -> None:
        self._size_of = size_of
        self._successor: dict[int, int | None] = {}
        self._latest: int | None = None
        self._entered = 0
        self._entered_before_leaving: dict[int, int] = {}
        self._remaining_after: dict[int, int] = {}

    def enter(self, unit: int) -> None:
        if self._latest is not None and self._latest != unit:
            self._successor[self._latest] = unit
        self._latest = unit
        self._entered += self._size_of(unit)

    def leave(self, unit: int) -> None:
        self._entered_before_leaving[unit] = self._entered

    def end_pass(self) -> None:
        if self._latest is not None:
            self._successor[self._latest] = None
        for unit, entered in self._entered_before_leaving.items():
            self._remaining_after[unit] = self._entered - entered
        self._latest, self._entered, self._entered_before_leaving = None, 0, {}

    def upcoming(self, unit: int, budget: int) -> list[int]:
        """The units expected next, up to `budget` elements. Any positive budget allows one, however large."""
        found: dict[int, None] = {}
        following = self._successor.get(unit) if budget > 0 else None
        while following is not None and following != unit and following not in found:
            budget -= self._size_of(following)
            if budget < 0 and found:
                break
            found[following] = None
            following = self._successor.get(following)
        return list(found)

    def remaining_after(self, unit: int) -> int | None:
        """How many elements the last pass still needed once it had left this unit."""
        return self._remaining_after.get(unit)

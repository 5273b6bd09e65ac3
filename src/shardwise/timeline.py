"""Where a step's time goes: profiler ranges, and the totals behind `wall_clock_breakdown`."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

_PHASES = ("forward", "backward", "update")


class _Stopwatch:
    """Adds up the time inside its blocks, which may nest. It is a class because a step enters it many times."""

    def __init__(self) -> None:
        self.seconds = self._start = 0.0
        self._depth = 0

    def __enter__(self) -> None:
        if not self._depth:
            self._start = time.perf_counter()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self.seconds += time.perf_counter() - self._start


class Timeline:
    def __init__(
        self, profiler_range: Callable[[str], AbstractContextManager[object]], settle: Callable[[], None] | None = None
    ) -> None:
        """Phases are timed only if `settle` is given, which must wait for the device."""
        self.range = profiler_range
        self._settle = settle
        self._seconds: dict[str, float] = defaultdict(float)
        self._running: set[str] = set()
        self._since = time.perf_counter()
        self._waits = _Stopwatch()

    def phase(self, name: str) -> AbstractContextManager[None]:
        return self._timed(name) if self._settle and name not in self._running else contextlib.nullcontext()

    def waiting(self) -> AbstractContextManager[None]:
        return self._waiting_for_device() if self._settle else self._waits

    @property
    def waited(self) -> float:
        """Seconds in `waiting` so far. Without `settle`, only those in which the host itself stood still."""
        return self._waits.seconds

    def report(self, steps: int) -> str:
        """Milliseconds a step since the last report."""
        now = time.perf_counter()
        spent = {name: self._seconds[name] for name in _PHASES}
        spent["outside the engine"] = now - self._since - sum(spent.values())
        parts = ", ".join(f"{name} {1000 * seconds / steps:.1f}" for name, seconds in spent.items())
        waited = 1000 * self._seconds["communication"] / steps
        self._seconds.clear()
        self._since = now
        return f"ms a step: {parts}; of all that, waiting on communication {waited:.1f}"

    @contextlib.contextmanager
    def _waiting_for_device(self) -> Iterator[None]:
        assert self._settle
        with self.phase("communication"), self._waits:
            yield
            self._settle()

    @contextlib.contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        assert self._settle
        self._settle()
        start = time.perf_counter()
        self._running.add(name)
        try:
            yield
            self._settle()
        finally:
            self._running.discard(name)
            self._seconds[name] += time.perf_counter() - start

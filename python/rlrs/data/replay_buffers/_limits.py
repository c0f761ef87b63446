"""Rate limits, and the only waits that a buffer makes."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlrs.data.replay_buffers._backend import Backend, Counts
from rlrs.data.replay_buffers._engine import EngineBackend, NothingToSampleError, QueueFull


def check_ratio(samples_per_insert: float) -> float:
    if not 0 < samples_per_insert < math.inf:
        raise ValueError(f"samples_per_insert must be finite and positive, but got {samples_per_insert!r}.")
    return float(samples_per_insert)


@dataclass(frozen=True)
class RateLimiter:
    """Makes samplers wait for writers, and writers for samplers.

    With ``d = samples_per_insert * (written - min_size) - sampled``, in rows, writers wait while
    ``d > slack`` and samplers while ``d < -slack``. Until ``min_size`` rows are stored, only samplers wait.
    The test comes before the call, which may then overshoot.
    """

    samples_per_insert: float
    min_size: int = 1
    slack: float = 0.0

    def __post_init__(self) -> None:
        check_ratio(self.samples_per_insert)
        is_count = 0 <= self.min_size < math.inf and self.min_size == int(self.min_size)
        if not (is_count and 0 <= self.slack < math.inf):
            raise ValueError(
                f"min_size must be a whole number and slack finite, and neither negative: {self}."
            )


def wait_until(ready: Callable[[], bool], timeout: float | None, cancel_event: Any = None) -> bool:
    """Whether ``ready`` came true before the timeout or the event.

    It polls, because a process that is killed while it owes a wake-up would leave a sleeper asleep.
    """
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout must not be negative, but got {timeout!r}.")
    deadline, pause = math.inf if timeout is None else time.monotonic() + timeout, 5e-5
    while not ready():
        left = deadline - time.monotonic()
        if left <= 0 or (cancel_event is not None and cancel_event.is_set()):
            return False
        time.sleep(min(pause, left))
        pause = min(2 * pause, 2e-3)
    return True


def write_when_room(backend: Backend, count: int, timeout: float | None, *write: Any) -> Any:
    """Makes a write of ``count`` rows that has found its queue full."""
    slots: list[Any] = []

    def attempt() -> bool:
        with contextlib.suppress(QueueFull):  # Another writer was first.
            if backend.has_room(count):
                slots.append(backend.write(*write))
        return bool(slots)

    if wait_until(attempt, timeout):
        return slots[0]
    raise TimeoutError(f"The queue had no room for {count} rows within {timeout} s. Nothing was written.")


def _only_writes(backend: Backend) -> bool:
    """Whether it is a handle on a queue of groups that has no ``QueueSampler``, and so cannot draw."""
    rules = backend.settings().consumption if backend.options.uses and not backend.options.queue else None
    return rules is not None and rules.group_key is not None


def holds_up_writer(backend: Backend) -> bool:
    """Writers that wait for room in a queue cannot catch up."""
    return (
        bool(backend.options.uses) and isinstance(backend, EngineBackend) and backend.table.holds_up_writer()
    )


@dataclass
class Gate:
    """When a buffer may write and draw. The counts are the backend's, so all processes obey the same ones."""

    limiter: RateLimiter | None = None
    #: The most rows sampled for each one written. They are counted before they are drawn.
    cap: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.limiter, RateLimiter | None):
            raise TypeError(f"rate_limiter must be a RateLimiter, but got {self.limiter!r}.")

    def check(self, capacity: int, prefetch: int) -> None:
        if prefetch and self != Gate():
            raise ValueError("prefetch cannot be combined with a rate limit: it would sample ahead of it.")
        if self.limiter is not None and (least := self.limiter.min_size) > capacity:
            raise ValueError(f"The rate limiter's min_size, {least}, is over the capacity, {capacity}.")

    def limits(self) -> list[float] | None:
        """The limiter's arguments, as JSON."""
        if (given := self.limiter) is None:
            return None
        return [float(given.samples_per_insert), int(given.min_size), float(given.slack)]

    def _lead(self, limiter: RateLimiter, counts: Counts) -> float:
        return limiter.samples_per_insert * (counts.written - limiter.min_size) - counts.sampled

    def may_write(self, backend: Backend) -> bool:
        if (limiter := self.limiter) is None:
            return True
        counts = backend.counts()
        if self._lead(limiter, counts) <= limiter.slack or counts.rows < max(limiter.min_size, 1):
            return True
        # Samplers that have no complete window to draw cannot catch up.
        return counts.starved or not (_only_writes(backend) or backend.can_draw(backend.options.any_size()))

    def wait_for_rows(self, backend: Backend, count: int, timeout: float | None, cancel_event: Any) -> bool:
        def ready() -> bool:
            has_batch = len(backend) >= count and backend.can_draw(backend.options.any_size())
            return has_batch or self.ask_for_rows(backend)

        return wait_until(ready, timeout, cancel_event)

    def may_draw(self, backend: Backend, size: int) -> bool:
        if (limiter := self.limiter) is not None:
            counts = backend.counts()
            is_early = self._lead(limiter, counts) < -limiter.slack or counts.rows < limiter.min_size
            if is_early and not holds_up_writer(backend):
                return False
        elif self.cap is not None:
            counts = backend.counts()
            if counts.sampled + size > self.cap * counts.written and not holds_up_writer(backend):
                return False
        return backend.can_draw(size) or self.ask_for_rows(backend)

    def ask_for_rows(self, backend: Backend) -> bool:
        """Tells writers that the limiter must not hold them back, as there is no batch. Returns False."""
        if self.limiter is not None:
            backend.starve()
        return False

    def _within_cap(self, backend: Backend, size: int, draw: Callable[[], Any]) -> Any:
        if self.cap is None:
            return draw()
        if holds_up_writer(backend):
            backend.count_sampled(size)
        elif not backend.count_sampled(size, self.cap * (written := backend.counts().written)):
            raise NothingToSampleError(
                f"Sampling {size} more rows would pass {self.cap} for each of the {written} written. "
                "Write more, or pass wait=True."
            )
        drawn = None
        try:
            drawn = draw()
            return drawn
        finally:
            # Give back what was counted and not delivered.
            backend.count_sampled((0 if drawn is None else math.prod(drawn[1]["index"].shape)) - size)

    def draw(
        self,
        backend: Backend,
        size: int,
        ready: Callable[[int], bool],
        draw: Callable[[], Any],
        wait: bool = False,
        timeout: float | None = None,
        cancel_event: Any = None,
    ) -> Any:
        """The result of ``draw``. With ``wait`` or a limiter, once ``ready`` says that there is a batch."""
        if not wait and self.limiter is None:
            return self._within_cap(backend, size, draw)
        drawn: list[Any] = []

        def attempt() -> bool:
            if not ready(size):
                return False
            try:
                drawn.append(self._within_cap(backend, size, draw))
            except NothingToSampleError:  # The rows have gone since, or another process has taken them.
                return self.ask_for_rows(backend)
            return True

        if wait_until(attempt, timeout, cancel_event):
            return drawn[0]
        if cancel_event is not None and cancel_event.is_set():
            raise RuntimeError("The wait for a batch was cancelled.")
        raise TimeoutError(f"No batch could be sampled within {timeout} s.")

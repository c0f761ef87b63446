"""The rate limiter, and the only waits that a buffer makes."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

__all__ = ["RateLimiter", "check_ratio", "wait_until"]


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
        if not (
            0 <= self.min_size < math.inf
            and self.min_size == int(self.min_size)
            and 0 <= self.slack < math.inf
        ):
            raise ValueError(
                f"min_size must be a whole number and slack finite, and neither negative: {self}."
            )

    def _limits(self) -> tuple[float, int, float]:
        return float(self.samples_per_insert), int(self.min_size), float(self.slack)


def wait_until(ready: Callable[[], bool], timeout: float | None, cancel_event: Any = None) -> bool:
    """Whether ``ready`` came true before the timeout or the event.

    It polls, because a process that is killed while it owes a wake-up would leave a sleeper asleep.
    """
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout must not be negative, but got {timeout!r}.")
    if ready():
        return True
    deadline, pause = math.inf if timeout is None else time.monotonic() + timeout, 5e-5
    while True:
        left = deadline - time.monotonic()
        if left <= 0 or (cancel_event is not None and cancel_event.is_set()):
            return False
        time.sleep(min(pause, left))
        pause = min(2 * pause, 2e-3)
        if ready():
            return True

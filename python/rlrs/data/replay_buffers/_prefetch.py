"""Sampling ahead in background threads."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

__all__ = ["Prefetcher"]


class Prefetcher:
    """Keeps ``depth`` batches on their way. Threads do not survive a fork, so a child starts its own."""

    def __init__(self, depth: int, ordered: bool) -> None:
        self._depth, self._ordered = depth, ordered
        self._pid: int | None = None
        self._pending: deque[Future[Any]] = deque()

    def take(self, prepare: Callable[[], Callable[[], Any]]) -> Any:
        """The oldest batch. ``prepare`` runs in the caller's thread, so that seeds are drawn in order."""
        if self._pid != os.getpid():
            self._pool = ThreadPoolExecutor(1 if self._ordered else self._depth, "rlrs-prefetch")
            self._pending, self._pid = deque(), os.getpid()
        mine = self._pool.submit(prepare())
        self._pending.append(mine)
        while len(self._pending) <= self._depth:
            self._pending.append(self._pool.submit(prepare()))
        oldest = self._pending.popleft()
        if oldest is mine or oldest.exception() is None:
            return oldest.result()
        # That failure is old news: the buffer may have been filled since.
        self.discard()
        return prepare()()

    def discard(self) -> None:
        """Drops the batches that are waiting, and lets those being drawn finish."""
        pending, self._pending = self._pending, deque()
        if self._pid == os.getpid():
            for future in [future for future in pending if not future.cancel()]:
                future.exception()

    def __reduce__(self) -> tuple[Any, ...]:
        return Prefetcher, (self._depth, self._ordered)

"""Sampling ahead in background threads."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from rlrs.data.replay_buffers._seeds import Seeds

#: Called just before a draw, it returns what undoes that draw and all later ones.
Bookmark = Callable[[], Callable[[], Any]]


class Prefetcher:
    """Keeps ``depth`` batches on their way. Threads do not survive a fork, so a child starts its own."""

    def __init__(self, depth: int, ordered: bool, bookmark: Bookmark | None = None) -> None:
        self._depth, self._ordered, self._bookmark = depth, ordered, bookmark
        self._pid: int | None = None
        # Each draw's seed, its batch, and what undoes it once it has begun.
        self._pending: deque[tuple[int, Future[Any], list[Callable[[], Any]]]] = deque()

    def pending(self) -> int:
        return len(self._pending) if self._pid == os.getpid() else 0

    def _submit(self, draw: Callable[[int], Any], seed: int) -> Future[Any]:
        undo: list[Callable[[], Any]] = []

        # A thread has a current GPU and stream of its own.
        stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

        def work() -> Any:
            if self._bookmark is not None:
                undo.append(self._bookmark())
            if stream is None:
                return draw(seed), None
            torch.cuda.set_stream(stream)
            return draw(seed), stream

        self._pending.append((seed, future := self._pool.submit(work), undo))
        return future

    def take(self, draw: Callable[[int], Any], seeds: Seeds) -> Any:
        """The oldest batch. Seeds are taken in the caller's thread, and so in order."""
        if self._pid != os.getpid():
            self._pool = ThreadPoolExecutor(1 if self._ordered else self._depth, "rlrs-prefetch")
            self._pending, self._pid = deque(), os.getpid()
        mine = self._submit(draw, seeds.next())
        while len(self._pending) <= self._depth:
            self._submit(draw, seeds.next())
        _, oldest, _ = self._pending.popleft()
        if oldest is mine or oldest.exception() is None:
            batch, stream = oldest.result()
            if torch.cuda.is_initialized():
                stream, current = stream or torch.cuda.default_stream(), torch.cuda.current_stream()
                if stream != current:
                    current.wait_stream(stream)
            return batch
        # That failure is old news: the buffer may have been filled since.
        self.discard()
        return draw(seeds.next())

    def discard(self) -> list[int]:
        """Drops the batches that are waiting, as if they had not been drawn, and returns their seeds."""
        pending, self._pending = self._pending, deque()
        if self._pid != os.getpid() or not pending:
            return []
        for future in [future for _, future, _ in reversed(pending) if not future.cancel()]:
            future.exception()
        for undo in pending[0][2]:
            undo()
        return [seed for seed, _, _ in pending]

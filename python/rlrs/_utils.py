"""Timers, the package's logger, and some shortcuts. Private in name only: scripts import them."""

from __future__ import annotations

import functools
import itertools
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from math import prod
from typing import Any, ClassVar

import numpy as np
import torch

__all__ = [
    "VERBOSE",
    "compile_with_warmup",
    "get_available_device",
    "logger",
    "prod",
    "seed_generator",
    "timeit",
]

#: Whether the environment variable of this name asks a script to say more. rlrs itself does not read it.
VERBOSE = os.environ.get("VERBOSE", "").lower() in ("1", "on", "t", "true", "y", "yes")


class _Console(logging.Handler):
    """Prints a record, unless the application has set up logging, which then gets it."""

    def emit(self, record: logging.LogRecord) -> None:
        if logging.root.handlers:
            return
        try:
            stream = sys.stdout if record.levelno < logging.WARNING else sys.stderr
            print(self.format(record), file=stream, flush=True)
        except Exception:  # As in logging's own handlers: a bad message or a closed pipe does not end a run.
            self.handleError(record)


logger = logging.getLogger("rlrs")
if not logger.handlers:
    logger.addHandler(_Console())
    logger.handlers[0].setFormatter(logging.Formatter("%(asctime)s [rlrs][%(levelname)s] %(message)s"))
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


class timeit:
    """Adds up the time spent under a name, as a context or a decorator.

    Args:
        name: Timers of one name share their totals.
        sync: Wait for CUDA before reading the clock.

    >>> with timeit("sum"):
    ...     total = sum(range(10))
    >>> "time/sum" in timeit.todict(prefix="time")
    True
    """

    #: For each name: the seconds a call, the seconds in all, and the calls.
    _REG: ClassVar[dict[str, list[float]]] = {}
    _marks: ClassVar[dict[str, float]] = {}
    _lock = threading.Lock()
    _printevery_calls = 0

    def __init__(self, name: str, *, sync: bool = False) -> None:
        self.name, self._sync = name, sync

    def _now(self) -> float:
        if self._sync and torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    def start(self) -> timeit:
        """Start the clock that ``elapsed`` reads. Nothing is recorded."""
        self.t0 = self._now()
        return self

    __enter__ = start

    def elapsed(self) -> float:
        """The seconds since the start."""
        return self._now() - self.t0

    def __exit__(self, *exception: object) -> None:
        self._add(self.name, self.elapsed())

    def __call__(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(fn)
        def timed(*args: Any, **kwargs: Any) -> Any:
            # A clock for each call, since calls can nest or overlap.
            with timeit(self.name, sync=self._sync):
                return fn(*args, **kwargs)

        return timed

    @staticmethod
    def _add(name: str, seconds: float) -> None:
        with timeit._lock:
            _, total, calls = timeit._REG.get(name, (0.0, 0.0, 0))
            timeit._REG[name] = [(total + seconds) / (calls + 1), total + seconds, calls + 1]

    @classmethod
    def mark_start(cls, name: str) -> None:
        """Start an interval that ``mark_end`` records."""
        cls._marks[name] = time.perf_counter()

    @classmethod
    def mark_end(cls, name: str) -> None:
        if name not in cls._marks:
            raise KeyError(f"No interval {name!r} is open. Call timeit.mark_start first.")
        cls._add(name, time.perf_counter() - cls._marks.pop(name))

    @classmethod
    def todict(cls, percall: bool = True, prefix: str | None = None) -> dict[str, float]:
        """The seconds a call, or in all, by ``prefix/name``."""
        start = f"{prefix}/" if prefix else ""
        return {start + name: entry[0 if percall else 1] for name, entry in list(cls._REG.items())}

    @staticmethod
    def print(prefix: str | None = None) -> str:
        """Log a line for each name, and return the lines."""
        start = f"{prefix} -- " if prefix else ""
        lines = [
            f"{start}{name} took {mean * 1000:.4f} ms a call, {total:.4f} s in all"
            for name, (mean, total, _) in sorted(timeit._REG.items())
        ]
        for line in lines:
            logger.info(line)
        return "\n".join(lines)

    @classmethod
    def printevery(
        cls, num_prints: int, total_count: int, *, prefix: str | None = None, erase: bool = False
    ) -> None:
        """Called ``total_count`` times, it prints about ``num_prints`` times, and each time may ``erase``."""
        due = cls._printevery_calls % max(total_count // num_prints, 1) == 0
        cls._printevery_calls += 1
        if due:
            cls.print(prefix)
            if erase:
                cls.erase()

    @staticmethod
    def erase() -> None:
        """Set all totals to zero. The names stay."""
        with timeit._lock:
            timeit._REG.update({name: [0.0, 0.0, 0] for name in timeit._REG})

    reset = erase


def get_available_device(return_str: bool = False) -> torch.device | str:
    """The first CUDA, NPU or MPS device, in that order, or else the CPU."""
    backends = {kind: getattr(torch, kind, None) for kind in ("cuda", "npu", "mps")}
    found = (f"{kind}:0" for kind, backend in backends.items() if backend and backend.is_available())
    name = next(found, "cpu")
    return name if return_str else torch.device(name)


def seed_generator(seed: int) -> int:
    """The seed that follows ``seed``, as the environments of a batch get them."""
    return int.from_bytes(np.random.default_rng(seed).bytes(8), "big") % (2**32 - 1)


def compile_with_warmup(model: Callable[..., Any] | None = None, *, warmup: int = 1, **kwargs: Any) -> Any:
    """``torch.compile(model, **kwargs)``, after ``warmup`` eager calls. Without ``model``, a decorator."""
    if model is None:
        return functools.partial(compile_with_warmup, warmup=warmup, **kwargs)
    calls, compiled = itertools.count(), functools.cache(lambda: torch.compile(model, **kwargs))

    @functools.wraps(model)
    def call(*args: Any, **keywords: Any) -> Any:
        return (model if next(calls) < warmup else compiled())(*args, **keywords)

    return call

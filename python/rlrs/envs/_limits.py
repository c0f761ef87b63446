"""Sizes that are refused at once, since trying them would hang or exhaust the machine."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
from pathlib import Path
from typing import Any

__all__: list[str] = []

MOST_ENVIRONMENTS = 2**16
MOST_PROCESSES = 2**10


def check_count(name: str, value: Any, most: int) -> int:
    if not hasattr(value, "__index__") or not 1 <= value <= most:
        raise ValueError(f"{name} must be an integer of at least 1 and at most {most:,}, but got {value!r}.")
    return operator.index(value)


@functools.cache
def _memory() -> int:
    """The bytes of this machine's memory, or of its container's."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(Path(file).read_text()))
    return total


def check_batch_fits(steps: int, step_bytes: int) -> None:
    if steps * step_bytes > _memory():
        raise MemoryError(
            f"{steps:,} steps of {step_bytes:,} bytes do not fit in {_memory() / 2**30:.1f} GiB of memory. "
            "Lower max_steps or frames_per_batch."
        )

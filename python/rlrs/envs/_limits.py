"""Sizes that are refused at once, since trying them would hang or exhaust the machine."""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path

MOST_ENVIRONMENTS = 2**16
MOST_PROCESSES = 2**10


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

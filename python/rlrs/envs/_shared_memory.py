"""Blocks of memory, private or shared between processes, and the layout of arrays in them."""

from __future__ import annotations

import contextlib
import fcntl
import math
import mmap
import os
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from multiprocessing import reduction
from typing import Any

import numpy as np

from rlrs._core import memory_file
from rlrs.envs._frames import Frame, Key

_CACHE_LINE = 64


def _aligned(size: int) -> int:
    return -(-size // _CACHE_LINE) * _CACHE_LINE


@dataclass(frozen=True)
class Layout:
    """The shapes and dtypes of arrays that lie one after another."""

    fields: dict[Key, tuple[tuple[int, ...], np.dtype]]

    @classmethod
    def of(cls, arrays: Mapping[Key, np.ndarray]) -> Layout:
        return cls({key: (array.shape, array.dtype) for key, array in arrays.items()})

    def repeated(self, count: int) -> Layout:
        """With a leading dimension of ``count`` in every array."""
        return Layout({key: ((count, *shape), dtype) for key, (shape, dtype) in self.fields.items()})

    @property
    def size(self) -> int:
        return sum(_aligned(math.prod(shape) * dtype.itemsize) for shape, dtype in self.fields.values())

    def view(self, memory: np.ndarray) -> Frame:
        """The arrays, over the bytes of ``memory``. Each keeps it alive."""
        arrays, offset = {}, 0
        for key, (shape, dtype) in self.fields.items():
            array = arrays[key] = np.ndarray(shape, dtype, memory, offset)
            offset += _aligned(array.nbytes)
        return arrays


class Block:
    """Memory that knows whether anything still uses it, so that it can be reused without page faults."""

    def __init__(self, size: int, descriptor: int = -1) -> None:
        self.size, self.descriptor = max(size, 1), descriptor
        if descriptor < 0:
            self._memory = mmap.mmap(-1, self.size, mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # Only Linux has huge pages.
                self._memory.madvise(mmap.MADV_HUGEPAGE)
        else:
            weakref.finalize(self, os.close, descriptor).atexit = False
            self._memory = mmap.mmap(descriptor, self.size)
        self._lease: Any = lambda: None

    @classmethod
    def shared(cls, size: int) -> Block:
        descriptor = memory_file()
        os.ftruncate(descriptor, max(size, 1))
        return cls(size, descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.size, reduction.DupFd(self.descriptor))

    def lease(self) -> np.ndarray:
        """The bytes. The block is in use for as long as an array or a tensor over them is alive."""
        memory = np.frombuffer(self._memory, np.uint8)
        self._lease = weakref.ref(memory)
        return memory

    @property
    def in_use(self) -> bool:
        return self._lease() is not None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Exclude other processes. The kernel releases the lock of one that dies."""
        fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self.descriptor, fcntl.LOCK_UN)


def _received(size: int, descriptor: Any) -> Block:
    return Block(size, descriptor.detach())

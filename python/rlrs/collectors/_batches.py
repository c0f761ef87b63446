"""The memory of batches, their trajectory ids, and the count of their frames in a buffer."""

from __future__ import annotations

import contextlib
import math
import warnings
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection

from rlrs.data import ReplayBuffer
from rlrs.envs._frames import Frame, Key, dense_leaves, path
from rlrs.envs._shared_memory import Block

TRAJECTORY_KEY = ("collector", "traj_ids")

# Smaller arrays come from the allocator's own heap, whose pages are mapped already.
_LARGE = 1 << 17
# Enough for a loop that still holds the last batch, and a view of the one before, while it gets the next.
KEPT_BLOCKS = 3


class Recycler:
    """Gives a large column the memory of an earlier batch that nobody holds any more.

    The page faults of fresh memory cost several times as much as writing an image into it.
    """

    def __init__(self) -> None:
        self._blocks: dict[Key, list[Block]] = {}

    def __call__(self, key: Key, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size < _LARGE:
            return np.empty(shape, dtype)
        blocks = self._blocks.setdefault(key, [])
        block = next((block for block in blocks if block.size == size and not block.in_use), None)
        if block is None:
            block = Block(size)
            blocks[:] = [*blocks, block][-KEPT_BLOCKS:]
        return np.ndarray(shape, dtype, block.lease())


def as_arrays(batch: TensorDictBase) -> Frame | None:
    """The batch's entries as arrays, if it can be built again from them and its batch size alone."""
    tensors = dense_leaves(batch)
    if tensors is None or any(value.shape != batch.shape for value in _groups(batch)):
        return None
    try:
        return {key: value.numpy() for key, value in tensors.items()}
    except (RuntimeError, TypeError):  # They are on a GPU, or of a dtype that NumPy lacks.
        return None


def _groups(batch: TensorDictBase) -> list[TensorDictBase]:
    found = [value for value in batch.values() if type(value) is TensorDict]
    return found + [inner for group in found for inner in _groups(group)]


def fields_of_emptied(buffer: Any) -> set[tuple[Any, ...]]:
    """What a buffer can hold, if it was given a row only to fix that, and then emptied."""
    if not isinstance(buffer, ReplayBuffer) or len(buffer) or buffer.transform.on_write:
        return set()
    return set(buffer._backend.fields(False))


def fitted(batch: TensorDictBase, fields: set[tuple[Any, ...]]) -> TensorDictBase:
    extra = [key for key in batch.keys(True, True) if path(key) not in fields]
    if extra:
        warnings.warn(
            f"The replay buffer's fields were fixed before it was emptied, so {extra} are not stored. To "
            "keep them, leave out that first write: an empty buffer can be shared.",
            stacklevel=2,
        )
    return batch.select(*fields, strict=False) if extra else batch


def frames_written(buffer: Any) -> int:
    """The frames ever written to ``buffer``. A row of a TensorDict with dimensions of its own is several."""
    rows, storage = getattr(buffer, "write_count", 0), getattr(buffer, "storage", None)
    # Only our storages give one row for an index whatever their ndim.
    if rows and (isinstance(buffer, ReplayBuffer) or getattr(storage, "ndim", None) == 1):
        with contextlib.suppress(IndexError):  # The slot is empty, or being written.
            row = storage[0]  # type: ignore[index]
            return rows * (row.numel() if is_tensor_collection(row) else 1)
    return rows


class TrajectoryIds:
    """Numbers episodes ``first``, ``first + stride`` and so on, in the order in which they start.

    Args:
        first: The first id; a worker's index.
        stride: The number of workers.
        issued: An int64 array of no dimensions that counts the ids given out. In shared memory, it lets a
            worker's replacement go on where it stopped.
    """

    def __init__(self, first: int = 0, stride: int = 1, issued: np.ndarray | None = None) -> None:
        self._first, self._stride = first, stride
        self._issued: Any = np.zeros((), np.int64) if issued is None else issued
        self._is_shared = issued is not None
        # The ids that a device has given out since the host last asked.
        self._uncounted: torch.Tensor | None = None
        self._running: Any = None

    def _count(self) -> None:
        if self._uncounted is not None:
            self._issued += int(self._uncounted)
            self._uncounted = None

    @property
    def issued(self) -> np.ndarray:
        self._count()
        return self._issued

    def restart(self) -> None:
        """New episodes begin in all environments."""
        self._running = None

    def _label_on_device(self, done: torch.Tensor) -> torch.Tensor:
        ends = done.reshape(-1, done.shape[-1]).T
        steps, count = ends.shape
        known = int(self._issued)
        uncounted = done.new_zeros((), dtype=torch.int64) if self._uncounted is None else self._uncounted
        if self._running is None:
            self._running = torch.arange(known, known + count, device=done.device) + uncounted
            uncounted = uncounted + count
        order = ends.flatten().cumsum(0)
        started = (order.view(steps, count) + (uncounted + (known - 1))) * ends
        numbers = torch.cat([self._running[None], started])
        numbers = numbers.cummax(0).values
        self._running, self._uncounted = numbers[-1], uncounted + order[-1]
        if self._is_shared:
            self._count()
        return (numbers[:-1] * self._stride + self._first).T.contiguous().view(done.shape)

    def label(self, done: np.ndarray | torch.Tensor) -> torch.Tensor:
        """The id of each step, from its ``done`` flag. Both are ``[*environments, time]``, on one device."""
        if not isinstance(done, np.ndarray):
            return self._label_on_device(done)
        self._count()
        ends = done.reshape(-1, done.shape[-1]).T
        steps, count = ends.shape
        if self._running is None:
            self._running = self._issued + np.arange(count)
            self._issued += count
        if 1 not in done.tobytes():
            running = [number * self._stride + self._first for number in self._running.tolist()]
            return torch.from_numpy(np.array(running, np.int64).repeat(steps).reshape(done.shape))
        numbers = np.empty((steps + 1, count), np.int64)
        numbers[0] = self._running
        order = ends.cumsum()
        numbers[1:] = (order.reshape(steps, count) + (self._issued - 1)) * ends
        numbers = np.maximum.accumulate(numbers)
        self._issued += order[-1]
        self._running = numbers[-1].copy()
        ids = np.ascontiguousarray(numbers[:-1].T).reshape(done.shape)
        return torch.from_numpy(ids * self._stride + self._first)

"""A batch that is filled from frames, a step at a time."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from rlrs.envs._casts import cast
from rlrs.envs._frames import FALSE, Frame, Key, nest, path, stack, to_tensor
from rlrs.envs._groups import blank, describes_group, unflatten, write

# Gives the memory for one entry of a batch, from its key, shape and dtype.
Allocator = Callable[[Key, tuple[int, ...], np.dtype], np.ndarray]

# A rollout that may stop early starts with room for this many steps, and doubles it when it is full.
_FIRST_ROOM = 1024
# An entry of this many bytes is quicker to copy while it is in the cache than with its whole column later.
_COPIED_AT_ONCE = 4096
_SHAPE, _NBYTES = operator.attrgetter("shape"), operator.attrgetter("nbytes")


@functools.cache
def _memory() -> int:
    """The bytes of this machine's memory, or of its container's."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(Path(file).read_text()))
    return total


def check_batch_fits(steps: int, step_bytes: int) -> None:
    """Refuse at once a batch that would exhaust the machine."""
    if steps * step_bytes > _memory():
        raise MemoryError(
            f"{steps:,} steps of {step_bytes:,} bytes do not fit in {_memory() / 2**30:.1f} GiB of memory. "
            "Lower max_steps or frames_per_batch."
        )


def allocate_fresh(key: Key, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.empty(shape, dtype)


class Columns:
    """An array ``[*size, time, ...]`` for each entry of the frames, with the first step's shape and dtype.

    Args:
        size: The environment's batch size.
        steps: The most steps.
        may_stop: There may be far fewer.
        allocate: Gives the arrays.
        used_up: If no policy sees the steps, the keys of their actions and rewards. The root's other entries
            then repeat the ``"next"`` before them within an episode, and are copied a column at a time.
    """

    def __init__(
        self, size: torch.Size, steps: int, may_stop: bool, allocate: Allocator, used_up: list[Key] | None
    ) -> None:
        self._size, self._steps, self._may_stop = size, steps, may_stop
        self._allocate, self._used_up = allocate, used_up
        self._arrays: Frame = {}
        self._room, self._ended = 0, True
        # The roots of the steps that repeat nothing: the first, and those after a reset.
        self._starts: list[tuple[int, Frame]] = []
        #: For each step, the entries that are not in its frames.
        self.others: list[dict[Key, Any]] = []

    def _add(self, frame: Frame, prefix: tuple[str, ...]) -> list[tuple[Key, np.ndarray, np.dtype]]:
        """Add a column for each entry of ``frame``. Return views that have time first."""
        size = self._size
        ndim, views = len(size), []
        for key, value in frame.items():
            if value.shape[:ndim] != size:
                raise RuntimeError(
                    f"{key!r} has shape {list(value.shape)}, but the batch size is {list(size)}."
                )
            name = (*prefix, *path(key)) if prefix else key
            shape = (*size, self._room, *value.shape[ndim:])
            column = self._arrays[name] = self._allocate(name, shape, value.dtype)
            if value.dtype == bool:
                column[...] = False  # So that FALSE need not be written.
            if ndim:
                column = column.transpose(ndim, *range(ndim), *range(ndim + 1, column.ndim))
            views.append((key, column, value.dtype))
        return views

    def _until(self, steps: int) -> tuple[slice, ...]:
        return (*[slice(None)] * len(self._size), slice(steps))

    def _make_room(self, now: Frame, after: Frame) -> None:
        full, earlier, self._arrays = self._room, self._arrays, {}
        if not full:
            self._first = {**now}, after
        now, after = self._first
        self._room = min(self._steps, max(_FIRST_ROOM, 2 * full)) if self._may_stop else self._steps
        check_batch_fits(self._room, sum(map(_NBYTES, (*now.values(), *after.values()))))
        self._roots, self._nexts, self._shifted = self._add(now, ()), self._add(after, ("next",)), []
        if self._used_up is not None:
            small = {key for key, value in after.items() if value.nbytes < _COPIED_AT_ONCE}
            small.difference_update(self._used_up)
            self._shifted = [each for each in self._roots if each[0] in small]
            self._roots = [each for each in self._roots if each[0] not in small]
        for name in earlier:
            self._arrays[name][self._until(full)] = earlier[name]

    def write(self, t: int, now: Frame, after: Frame) -> bool:
        """Write step ``t``, and say whether it ends an episode."""
        if t == self._room:
            self._make_room(now, after)
        if self._ended and self._shifted:
            self._starts.append((t, {**now}))
        for key, column, dtype in self._roots:
            if (value := now[key]) is not FALSE:
                column[t] = value if value.dtype is dtype else cast(key, value, dtype)
        for key, column, dtype in self._nexts:
            if (value := after[key]) is not FALSE:
                column[t] = value if value.dtype is dtype else cast(key, value, dtype)
        self._ended = ended = (value := after["done"]) is not FALSE and 1 in value.tobytes()
        return ended

    def _shift(self, taken: int) -> None:
        following = {key: column for key, column, _ in self._nexts}
        for key, column, dtype in self._shifted:
            value = following[key][: taken - 1]
            column[1:taken] = value if value.dtype == dtype else cast(key, value, dtype)
            for start, frame in self._starts:
                value = frame[key]
                column[start] = value if value.dtype is dtype else cast(key, value, dtype)

    def finish(self, taken: int, device: Any) -> TensorDictBase:
        """The ``taken`` steps that have been written."""
        size, batch, others = self._size, self._arrays, self.others
        if self._shifted:
            self._shift(taken)
        if taken < self._room:
            batch = {key: column[self._until(taken)].copy() for key, column in batch.items()}
        tensors: dict[Key, Any] = {key: torch.from_numpy(column) for key, column in batch.items()}
        ragged: dict[Key, list[Any]] = {}
        keys = {key: None for row in others for key in row}
        for key in keys:
            if key in tensors and path(key)[0] == "next":
                continue  # What the environment returned has precedence.
            values: list[Any] = list(map(dict.get, others, itertools.repeat(key)))
            if set(map(type, values)) == {np.ndarray} and len(set(map(_SHAPE, values))) == 1:
                column = np.array(values)
                tensors[key] = torch.from_numpy(np.moveaxis(column, 0, len(size)).copy() if size else column)
                continue
            values = [to_tensor(each) if type(each) is np.ndarray else each for each in values]
            if any(value is None for value in values):
                # Where the policy wrote nothing, the step holds the environment's value, if there is one.
                absent = (
                    tensors[key].unbind(len(size))
                    if key in tensors
                    else [blank(next(value for value in values if value is not None))] * taken
                )
                values = [absent[t] if value is None else value for t, value in enumerate(values)]
            if len(set(map(_SHAPE, values))) == 1:
                tensors[key] = torch.stack(values, len(size))
            else:
                ragged[key] = values
                tensors.pop(key, None)
        shape, has_marks = torch.Size((*size, taken)), any(map(describes_group, keys))
        whole = unflatten(tensors, shape, device, len(size)) if has_marks else nest(tensors, shape, device)
        if not ragged:
            return whole
        rows = enumerate(whole.unbind(-1))
        steps = [write(row, {key: each[t] for key, each in ragged.items()}) for t, row in rows]
        return stack(steps, len(size))

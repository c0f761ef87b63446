"""Which environment took each step of a collector's batch, and when.

A batch has TorchRL's keys, and those do not say which environment goes on after a reset. So the collector
leaves a note on the memory of two entries, where every view of the batch finds it again: reshaped, sliced or
with other keys. A copy has none, and is judged by its rows alone. So is a batch in which both entries have
been written since, as by a shuffle in place.
"""

from __future__ import annotations

import functools
import math
import secrets
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from rlrs._tensordict import top_level
from rlrs._torch import version

_IDS = ("collector", "traj_ids")
_CARRIERS = (_IDS, ("next", "done"))
_NOTE = "rlrs_clocks"
#: The streams that a copy of rows is being written with, and each row's number among the steps of its stream.
COPYING: ContextVar[tuple[Any, Any]] = ContextVar("copying", default=(None, None))


class Tick(NamedTuple):
    """One batch of some environments: the number that names the first of them, and the batches before it."""

    name: int
    batch: int

    def rows(self, shape: Sequence[int]) -> np.ndarray:
        """Each row's environment and step, ``[2, *envs, time]``."""
        envs = self.name + np.arange(math.prod(shape[:-1])).reshape(*shape[:-1], 1)
        return np.stack(np.broadcast_arrays(envs, self.batch * shape[-1] + np.arange(shape[-1])))


class Clock:
    """Counts the batches of some environments, also those that fail or are dropped."""

    def __init__(self) -> None:
        self._name, self._batches = secrets.randbits(62), 0

    def tick(self) -> Tick:
        self._batches += 1
        return Tick(self._name, self._batches - 1)


class _Note:
    """The batches that a tensor's memory holds, and how they are joined."""

    def __init__(self, parts: Sequence[tuple[Tick, Sequence[int]]], dim: int | None, size: int) -> None:
        self._parts, self._dim, self._size = parts, dim, size

    @functools.cached_property
    def table(self) -> torch.Tensor:
        """The environment and step of each element of the memory, ``[2, size]``."""
        parts, dim = [tick.rows(shape) for tick, shape in self._parts], self._dim
        rows = np.stack(parts, 1) if dim is None else np.concatenate(parts, dim + (dim >= 0))
        return torch.from_numpy(rows.reshape(2, -1).repeat(2 * self._size // rows.size, 1))


def _carrier(batch: Any, key: tuple[str, str]) -> torch.Tensor | None:
    for part in key:
        # A lazy stack's entries are copies.
        batch = top_level(batch).get(part) if isinstance(batch, TensorDict) else None
    return batch if isinstance(batch, torch.Tensor) and not batch.is_nested else None


def _note(carrier: torch.Tensor | None) -> _Note | None:
    if carrier is None:
        return None
    note, left_at = getattr(carrier.untyped_storage(), _NOTE, (None, None))
    return note if left_at == version(carrier) else None


def _leave(note: _Note, batch: TensorDictBase, key: tuple[str, str], carrier: torch.Tensor) -> None:
    if carrier.is_inference():  # It would not show that it has been written.
        if batch.is_locked:
            return
        with torch.inference_mode(False):
            batch.set(key, carrier := carrier.clone(memory_format=torch.contiguous_format))
    memory = carrier.untyped_storage()
    if carrier.is_contiguous() and memory.nbytes() == carrier.nbytes:
        setattr(memory, _NOTE, (note, version(carrier)))


def mark(batch: TensorDictBase, parts: Sequence[tuple[Tick, Sequence[int]]], dim: int | None = None) -> None:
    """Notes that ``batch`` is these batches, with these shapes: stacked, or concatenated along ``dim``."""
    for key in _CARRIERS:
        if (carrier := _carrier(batch, key)) is not None:
            _leave(_Note(parts, dim, carrier.numel()), batch, key, carrier)


def pass_on(batch: Any, change: Callable[[Any], Any], is_move: bool = False) -> Any:
    """``change(batch)``, with the notes of ``batch`` if it is a move or has left the ids as they were."""
    keys = _CARRIERS if is_move else [_IDS]
    carriers = [_carrier(batch, key) for key in keys]
    changed = change(batch)
    for key, before in zip(keys, carriers, strict=True):
        note, after = _note(before), _carrier(changed, key)
        if before is None or note is None or after is None or _note(after) is not None:
            continue
        is_comparable = (after.device, after.dtype) == (before.device, before.dtype)
        if is_move or (is_comparable and torch.equal(before.flatten(), after.flatten())):
            _leave(note, changed, key, after)
    return changed


def clocks_of(stream: Any) -> torch.Tensor | None:
    streams, clocks = COPYING.get()
    return clocks if streams is stream else None


def streams_of(rows: Any, batch_dims: int) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The environment and step of each row, if the rows are single steps of a collector's."""
    if batch_dims and type(rows) is list:
        each = [found for row in rows if (found := streams_of(row, 0)) is not None]
        if not rows or len(each) < len(rows):
            return None
        return torch.cat([envs for envs, _ in each]), torch.cat([steps for _, steps in each])
    for carrier in (_carrier(rows, key) for key in _CARRIERS):
        if carrier is not None and (note := _note(carrier)) and rows.ndim == batch_dims and carrier.numel():
            table, strides = note.table, carrier.stride()[:batch_dims]
            placed = table.as_strided((2, *rows.shape), (table.stride(0), *strides), carrier.storage_offset())
            return placed[0].flatten(), placed[1].flatten()
    return None

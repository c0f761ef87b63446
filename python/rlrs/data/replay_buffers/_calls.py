"""A buffer's call, as a storage meets it again on the far side of a user's methods.

A storage is told only ``get(index)`` and ``set(cursor, rows)``. So that ``super()`` keeps all that a table
promises, the buffer leaves the rest here: the rows that it has drawn, or the streams of those that it writes.
"""

from __future__ import annotations

import copy
import os
from collections import Counter
from contextvars import ContextVar
from multiprocessing import reduction
from typing import Any, NoReturn

import numpy as np
import torch

from rlrs.data.replay_buffers._backend import Feature, require
from rlrs.data.replay_buffers._engine import EngineBackend, Table
from rlrs.data.replay_buffers._indexing import count_rows, entry, is_batch, is_key, slots_of
from rlrs.data.replay_buffers._objects import split_rows
from rlrs.data.replay_buffers._sharing import is_starting_process

PLACED = "needs rows in the order of their writing, so a writer that leaves the slots to RoundRobinWriter."
_ONE_PROCESS = (
    "A storage that keeps its own rows, or whose writer chooses its own slots, lives in one process. Send "
    "rows to that process, or subclass one of rlrs's storages and RoundRobinWriter and call super()."
)


class Home:
    """What a storage has once Python keeps or places its rows. That ties it to one process."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        #: Stands in for rows that the storage keeps itself: a blank row in each slot, which samplers draw.
        self.ledger: Table | None = None
        #: How often a writer has put a new row in each slot out of turn.
        self.replaced: Counter[int] = Counter()

    @staticmethod
    def of(storage: Any) -> Home:
        home = vars(storage).get("_home") or vars(storage).setdefault("_home", Home())
        if home._pid != os.getpid():
            home._refuse()
        return home

    @staticmethod
    def replacements(storage: Any) -> Counter[int] | None:
        return Home.of(storage).replaced if "_home" in vars(storage) else None

    def _refuse(self) -> NoReturn:
        raise RuntimeError(_ONE_PROCESS)

    def __getstate__(self) -> dict[str, Any]:
        return self._refuse() if is_starting_process() else vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _pid=os.getpid())


reduction.register(Home, Home._refuse)


def blanks(count: int) -> np.ndarray:
    return np.zeros(count, np.uint8)


def follow(ledger: EngineBackend, length: int) -> None:
    """Gives a ledger as many rows as its storage has, whoever put them there."""
    if length > ledger.capacity:
        raise ValueError(f"The storage has {length} rows, which is over its max_size, {ledger.capacity}.")
    if length < ledger.used():
        ledger.clear(False)
    if length > (used := ledger.used()):
        ledger.write(blanks(length - used), 1, None, None, 0)


def carried_priorities(backend: EngineBackend, rows: Any, batch_dims: int) -> np.ndarray | None:
    """The checked priority at each row's priority key, NaN where there is none. None if no row has one."""
    if backend.options.priority_key is None or backend.priorities() is None:
        return None
    if batch_dims and isinstance(rows, list):
        each = [carried_priorities(backend, row, 0) for row in rows]
        found = np.array([np.nan if one is None else one[0] for one in each], np.float32)
        return None if np.isnan(found).all() else found
    try:
        values = entry(rows, backend.options.priority_key)
    except KeyError:
        return None
    return backend.port.check_priorities(values, count_rows(rows, batch_dims))


class Call:
    """Reads and changes the rows of ``storage``, through a handle on its table or on its ledger."""

    def __init__(self, storage: Any, backend: Any, is_ledger: bool = False) -> None:
        self.storage, self.backend, self.is_ledger = storage, backend, is_ledger

    def get(self, index: Any) -> Any:
        return self.backend.get(index)[0]

    def set(self, cursor: Any, rows: Any) -> None:
        self.backend.set(cursor, rows)


CALL: ContextVar[Call | None] = ContextVar("call", default=None)


def call_on(storage: Any) -> Call | None:
    call = CALL.get()
    return call if call is not None and call.storage is storage else None


class Reading(Call):
    """The rows were read whole when they were drawn. By now a writer may have taken their slots."""

    def __init__(self, storage: Any, backend: EngineBackend, slots: Any, rows: Any) -> None:
        super().__init__(storage, backend)
        self._slots, self._rows = np.asarray(slots), rows

    def get(self, index: Any) -> Any:
        if not is_key(index) and np.array_equal(slots_of(index, self.backend.used())[0], self._slots):
            # The caller may change what it gets, and then ask again.
            return self._rows.clone() if is_batch(self._rows) else copy.deepcopy(self._rows)
        return super().get(index)


class Writing(Call):
    """Whatever is set is a new row."""

    def __init__(self, storage: Any, backend: Any, is_ledger: bool, stream: Any = None, source: int = 0):
        super().__init__(storage, backend, is_ledger)
        self._stream, self._source = stream, source
        self._offered, self._batch_dims = np.zeros(0, np.int64), 0
        #: Where the rows have gone.
        self.slots: list[int] = []

    def _ahead(self, count: int) -> np.ndarray:
        return (self.backend.table.cursor() + np.arange(count)) % self.backend.capacity

    def offer(self, rows: Any, batch_dims: int) -> Any:
        """The ring's next slots. Rows that are set there are appended, even if the ring has moved on."""
        self._offered, self._batch_dims = self._ahead(count_rows(rows, batch_dims)), batch_dims
        return torch.tensor(self._offered) if batch_dims else int(self._offered[0])

    def set(self, cursor: Any, rows: Any) -> None:
        backend, slots = self.backend, slots_of(cursor, self.backend.capacity)[0]
        whole = slots.ndim and np.array_equal(slots, self._offered)
        dims, slots = self._batch_dims if whole else slots.ndim, slots.ravel()
        if (count := count_rows(rows, dims)) != len(slots):
            raise ValueError(f"Got {count} rows for {len(slots)} indices. Nothing was written.")
        if whole or self._is_in_turn(slots):
            self._append(rows, dims, count)
            return
        require([Feature.SLICES] if backend.settings().links else [], {Feature.SLICES: PLACED})
        if self.is_ledger or (slots < backend.used()).all():
            self._replace(slots, rows, dims)
        elif count > 1:
            each = rows if type(rows) is list else split_rows(rows, dims)[0]
            for slot, row in zip(slots, each, strict=True):
                self.set(slot, row)
        else:
            raise IndexError(f"Slots are filled in order: the next is {backend.used()}, but got {slots[0]}.")

    def _is_in_turn(self, slots: np.ndarray) -> bool:
        """Whether these are the ring's next slots, or some of those on offer in their order."""
        is_some = np.array_equal(slots, self._offered[np.isin(self._offered, slots)][: len(slots)])
        return is_some or np.array_equal(slots, self._ahead(len(slots)))

    def _append(self, rows: Any, dims: int, count: int) -> None:
        if not self.is_ledger:
            written = self.backend.write(rows, dims, None, self._stream, self._source)
        else:
            priorities = carried_priorities(self.backend, rows, dims)
            written = self.backend.write(blanks(count), 1, None, None, 0)
            self._prioritize(np.asarray(written), priorities)
        self.slots += [] if written is None else np.ravel(written).tolist()

    def _replace(self, slots: np.ndarray, rows: Any, dims: int) -> None:
        backend, home = self.backend, Home.of(self.storage)
        priorities, default, used = carried_priorities(backend, rows, dims), None, backend.used()
        if backend.priorities() is not None:
            default = backend.default_priority()
        if self.is_ledger:
            follow(backend, max(len(self.storage), int(slots.max()) + 1))
        else:
            backend.rewrite(slots, rows, dims)
        home.replaced.update(slots.tolist())
        backend.table.count_written(len(slots) - min(backend.used() - used, len(slots)))
        if default is not None:
            backend.update_priority(slots, default, None)
        self._prioritize(slots, priorities)
        self.slots += slots.tolist()

    def _prioritize(self, slots: np.ndarray, priorities: np.ndarray | None) -> None:
        if priorities is not None:
            given = ~np.isnan(priorities)
            self.backend.update_priority(slots[given], priorities[given], None)

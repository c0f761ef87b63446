"""Writers. They choose the slots of new rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import torch

from rlrs.data.replay_buffers._calls import CALL, Writing, call_on
from rlrs.data.replay_buffers._context import holding
from rlrs.data.replay_buffers._storage import Stateful, Storage, backend_of, keeps_own_rows

__all__ = ["RoundRobinWriter", "TensorDictRoundRobinWriter", "Writer"]


class Writer(Stateful, ABC):
    """The base of writers. A subclass needs ``add`` and ``extend``; the buffer also calls the other methods.

    It stores rows with ``self._storage.set(slots, rows)``, and fills unused slots in order.
    """

    _storage: Any = None

    def __init__(self, compilable: bool = False) -> None:
        """``compilable`` has no effect."""

    def register_storage(self, storage: Storage) -> None:
        self._storage = storage

    @abstractmethod
    def add(self, data: Any) -> Any:
        """Stores one row and returns its slot, or None if the row is left out."""

    @abstractmethod
    def extend(self, data: Any) -> Any:
        """Stores a batch or a list of rows and returns a slot for each, -1 for one that is left out."""

    def _empty(self, empty_write_count: bool = True) -> None:
        """Called after the buffer has been emptied."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class RoundRobinWriter(Writer):
    """Overwrites the oldest row. All processes share its cursor, and generations are always tracked."""

    def __init__(self, compilable: bool = False, *, track_generations: bool = False) -> None:
        pass

    def add(self, data: Any) -> Any:
        return next(iter(self._write(data, 0)), None)

    def extend(self, data: Any) -> Any:
        batch_dims = min(self._storage.ndim, max(getattr(data, "batch_dims", self._storage.ndim), 1))
        return torch.tensor(self._write(data, batch_dims), dtype=torch.int64)

    def _write(self, rows: Any, batch_dims: int) -> list[int]:
        if "_cursor" in vars(self):
            raise NotImplementedError(
                "RoundRobinWriter follows the table's cursor, so setting _cursor cannot move it. "
                "To choose slots, call self._storage.set(slots, rows). Nothing was written."
            )
        storage, call = self._storage, call_on(self._storage)
        if not isinstance(call, Writing):
            call = Writing(storage, backend_of(storage), keeps_own_rows(storage))
        before, cursor = len(call.slots), call.offer(rows, batch_dims)
        with holding(CALL, call):
            storage.set(cursor, rows)
        if call.is_ledger:
            call.set(cursor, rows)
        return call.slots[before:]


class TensorDictRoundRobinWriter(RoundRobinWriter):
    """The same, under the name that TensorDict buffers use."""

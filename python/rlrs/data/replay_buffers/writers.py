"""Writers. They choose the slots of new rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import torch

from rlrs.data.replay_buffers._backend import check_reduction
from rlrs.data.replay_buffers._calls import CALL, Writing, call_on
from rlrs.data.replay_buffers._context import holding
from rlrs.data.replay_buffers._indexing import Key, KeyPath, as_key, as_numbers, as_path
from rlrs.data.replay_buffers._storage import Stateful, Storage, backend_of, keeps_own_rows

__all__ = ["RoundRobinWriter", "TensorDictMaxValueWriter", "TensorDictRoundRobinWriter", "Writer"]


class Writer(Stateful, ABC):
    """The base of writers. A subclass needs ``add`` and ``extend``; the buffer also calls the other methods.

    It stores rows with ``self._storage.set(slots, rows)``, and fills unused slots in order.
    """

    _storage: Any = None
    _tracks_generations = False

    def __init__(self, compilable: bool = False) -> None:
        """``compilable`` has no effect."""

    @property
    def tracks_generations(self) -> bool:
        return self._tracks_generations

    def generations_of(self, index: Any) -> torch.Tensor:
        """The generation of the row in each slot, or -1 where there is none."""
        slots = torch.as_tensor(as_numbers(index))
        found = (
            backend_of(self._storage).generations(slots.cpu().numpy().ravel())
            if self._storage is not None
            else -1
        )
        return torch.as_tensor(found).expand(slots.numel()).reshape(slots.shape).to(slots.device)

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


class TableWriter(Writer):
    """A writer that leaves the slots to the table, so that all processes share it."""

    def __init__(self, compilable: bool = False, *, track_generations: bool = False) -> None:
        self._tracks_generations = bool(track_generations)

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


class RoundRobinWriter(TableWriter):
    """Overwrites the oldest row.

    Args:
        track_generations: every batch carries ``index_generation``, as one drawn by priority always does.
    """


class TensorDictRoundRobinWriter(RoundRobinWriter):
    """The same, under the name that TensorDict buffers use."""


class TensorDictMaxValueWriter(TableWriter):
    """Keeps the best rows: in a full table a new row replaces the worst, if it is better.

    ``extend`` returns -1 for a row that is not kept, and ``add`` None. The rule belongs to the table, so it
    holds for every buffer on that storage.

    Args:
        rank_key: the entry that rows are ranked by; by default ``("next", "reward")``.
        reduction: how its several values become one: max, min, mean, median or sum.
        kwargs: as in ``RoundRobinWriter``.
    """

    def __init__(self, rank_key: Key | None = None, reduction: str = "sum", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if hasattr(self, "get_insert_index"):
            raise NotImplementedError(
                "The table chooses the slots, so get_insert_index would not be called. Subclass Writer."
            )
        self._ranking = (
            as_path(("next", "reward") if rank_key is None else rank_key),
            check_reduction(reduction),
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}(rank_key={as_key(self._ranking[0])!r}, reduction={self._ranking[1]!r})"


def ranking_of(writer: Writer) -> tuple[KeyPath, str] | None:
    return writer._ranking if isinstance(writer, TensorDictMaxValueWriter) else None

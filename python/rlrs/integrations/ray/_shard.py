"""One node's table. Processes on the node use it directly, and the others through an actor."""

from __future__ import annotations

import functools
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlrs._core import DamagedTableError, NothingToSampleError, Port, Table
from rlrs.data.replay_buffers._indexing import _entry
from rlrs.data.replay_buffers._objects import CODEC
from rlrs.integrations.ray._wire import pack, unpack

__all__ = ["Handle", "Shard", "State", "admit"]

#: A port's name, which keeps its episodes apart from other writers', and its options as JSON.
Handle = tuple[str, str]

# Beyond this many, the port that has been idle longest is dropped, and its open episodes end.
_PORTS = 1024
# A draw is made again, up to this many times in all, if the least priority changed while it was made.
_DRAWS = 4
# The engine's limit on a row's mass, less what its rounding to float32 can add.
_MAX_MASS = 1e28 * (1 - 1e-6)


def admit(priority: float, alpha: float, eps: float) -> None:
    """Refuses a priority that the engine would, so that the shards which do not get it can refuse too."""
    with np.errstate(over="ignore"):
        base = np.float32(priority) + np.float32(eps)
        mass = np.float64(base) ** np.float64(np.float32(alpha))
    if np.isinf(base) or mass >= _MAX_MASS:
        raise ValueError(
            f"The priority {priority:g} is too large: (p + eps) ** alpha must be under 1e28. "
            "Nothing was changed."
        )


class State(NamedTuple):
    rows: int
    used: int
    written: int
    priorities: tuple[float, float, float, float | None, float | None] | None

    def least_mass(self) -> float:
        """The smallest ``(p + eps) ** alpha`` that can be drawn."""
        if self.priorities is None or self.priorities[3] is None:
            return np.inf
        alpha, eps, _, least, _ = self.priorities
        return (least + eps) ** alpha  # type: ignore[operator]


class Shard:
    """All that it knows is in its directory, so an actor that restarts has lost no row.

    A relative ``directory`` is in the node's temporary folder.
    """

    def __init__(self, directory: str) -> None:
        self._directory = Path(tempfile.gettempdir(), directory)
        self._port = functools.lru_cache(_PORTS)(self._new_port)

    @functools.cached_property
    def _table(self) -> Table:
        return Table.open(self._directory, True)[0]

    def _new_port(self, handle: Handle) -> Port:
        return Port(self._table, CODEC, handle[1], None)

    def serve(self, request: bytes) -> bytes:
        """Runs a method for another node. An error travels as a value, so that it arrives as itself."""
        try:
            method, arguments = unpack(request)
            return pack((getattr(self, method)(*arguments), None))
        except Exception as error:
            return pack((None, error))

    def create(self, capacity: int, blank: bytes) -> str:
        Table.in_directory(capacity, self._directory, False).imitate(Table.from_bytes(blank))
        return str(self._directory)

    def remove(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)

    def state(self) -> State:
        table = self._table
        return State(table.len(), table.used(), table.written(), table.priorities())

    def table(self, method: str, *arguments: Any) -> Any:
        return getattr(self._table, method)(*arguments)

    def port(self, handle: Handle, method: str, *arguments: Any) -> Any:
        return getattr(self._port(handle), method)(*arguments)

    def update_priority(self, handle: Handle, greatest: float, *part: Any) -> None:
        """Applies this shard's part of an update, whose ``greatest`` priority may be in another's."""
        if (known := self._table.priorities()) is not None:
            admit(greatest, *known[:2])
        self._port(handle).update_priority(*part)

    def sample(self, handle: Handle, size: int, seed: int, beta: float, layout: Any) -> Any:
        """Rows, their info, and the mass that their weights are relative to; None with nothing to draw."""
        least = self.state().least_mass()
        for _ in range(_DRAWS):
            try:
                rows, info, _ = self.port(handle, "sample", size, seed, beta, None, layout, None, True)
            except NothingToSampleError:
                return None
            before, least = least, self.state().least_mass()
            if least == before:
                break
        return rows, {key: np.asarray(value) for key, value in info.items()}, least

    def read(self, handle: Handle, slots: np.ndarray, skip: bool, layout: Any, only: str | None) -> Any:
        """Rows and their slots. None if all were skipped."""
        slots = slots[slots < self._table.used()] if skip else slots
        if not len(slots):
            return None
        rows, info, _ = self._port(handle).read(slots, skip, False, layout, None, only)
        if only is not None and not isinstance(rows, list):
            # Leave out the placeholders of the other entries.
            path = json.loads(only)
            rows = functools.reduce(lambda inner, key: {key: inner}, reversed(path), _entry(rows, path))
        return (rows, np.asarray(info["index"])) if len(info["index"]) else None

    def save(self, directory: Path, notes: str) -> None:
        self._table.save(directory, notes)

    def check(self, directory: Path) -> None:
        faults = json.loads(Table.open(directory, False)[0].verify())["faults"]
        if faults:
            raise DamagedTableError(f"{directory} is damaged: {faults[0]}. Nothing was changed.")

    def holds_pickles(self, directory: Path) -> bool:
        return Table.open(directory, False)[0].holds_pickles()

    def restore(self, directory: Path) -> None:
        self._table.restore(Table.open(directory, False)[0])

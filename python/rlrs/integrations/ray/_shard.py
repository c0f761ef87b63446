"""One node's table. Processes on the node use it directly, and the others through an actor."""

from __future__ import annotations

import contextlib
import functools
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlrs.data.replay_buffers._backend import Counts, Options, Priorities, Settings
from rlrs.data.replay_buffers._engine import DamagedTableError, EngineBackend, NothingToSampleError, Table
from rlrs.data.replay_buffers._indexing import KeyPath, entry
from rlrs.integrations.ray._wire import pack, unpack

#: A name, which keeps a writer's episodes apart from others', and its options.
Handle = tuple[str, Options]

# Beyond this many, the handle that has been idle longest is dropped, and its open episodes end.
_HANDLES = 1024
# A draw is made again, up to this many times in all, if the least priority changed while it was made.
_DRAWS = 4
# A cluster's buffer has one sampler, and so one epoch.
_EPOCH = 0


class State(NamedTuple):
    counts: Counts
    used: int
    priorities: Priorities | None
    #: The id of the current epoch, its slots, and how many of them are left.
    epoch: tuple[int, int, int]

    def least_mass(self) -> float:
        """The smallest ``(p + eps) ** alpha`` that can be drawn."""
        known = self.priorities
        return np.inf if known is None or known.least is None else (known.least + known.eps) ** known.alpha


class Part(NamedTuple):
    """A shard's part of a batch."""

    rows: Any
    info: dict[str, np.ndarray]
    lengths: list[int] | None
    #: Just after the draw. Its least mass is the one that the weights are relative to.
    state: State


class Shard:
    """All that it knows is in its directory, so an actor that restarts has lost no row.

    A relative ``directory`` is in the node's temporary folder.
    """

    def __init__(self, directory: str) -> None:
        self._directory = Path(tempfile.gettempdir(), directory)
        self._backend = functools.lru_cache(_HANDLES)(lambda handle: EngineBackend(self._table, handle[1]))

    @functools.cached_property
    def _table(self) -> Table:
        return Table.open(self._directory, True)[0]

    @functools.cached_property
    def _plain(self) -> EngineBackend:
        return EngineBackend(self._table, Options())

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
        plain = self._plain
        return State(plain.counts(), plain.used(), plain.priorities(), self._table.progress(_EPOCH))

    def call(self, handle: Handle | None, method: str, *arguments: Any) -> Any:
        """Runs a method of the shard's own backend."""
        return getattr(self._plain if handle is None else self._backend(handle), method)(*arguments)

    def update_priority(self, greatest: float, *part: Any) -> None:
        """Applies this shard's part of an update, whose ``greatest`` priority may be in another's."""
        self._plain.port.check_priorities(greatest, 1)
        self._plain.update_priority(*part)

    def draw(self, handle: Handle, size: int, seed: int, beta: float, epoch: int | None, count: bool) -> Any:
        """A ``Part``; None if ``epoch`` has ended; or the error that says why there is nothing to draw."""
        backend, state = self._backend(handle), self.state()
        for _ in range(_DRAWS):
            try:
                drawn = backend.draw(size, seed, beta, epoch, backend.layout, None, False)
            except NothingToSampleError as error:
                return error
            if drawn is None:
                return None
            before, state = state, self.state()
            if handle[1].priorities is None or state.least_mass() == before.least_mass():
                break
        assert drawn is not None
        rows, info, lengths = drawn
        backend.count_sampled(len(info["index"]) * count)
        return Part(rows, {key: np.asarray(value) for key, value in info.items()}, lengths, state)

    def survey(self, handle: Handle, probes: int | None, seed: int) -> float:
        return self._backend(handle).port.survey(probes, seed)

    def begin_epoch(self, ended: int, key: int) -> State:
        self._table.begin_epoch(_EPOCH, ended, key)
        return self.state()

    def join_epoch(self, key: int, worker: int) -> int | None:
        with contextlib.suppress(NothingToSampleError):
            return self._table.join_epoch(_EPOCH, key, 1, worker)
        return None

    def read(self, handle: Handle, slots: np.ndarray, skip: bool, only: KeyPath | None) -> Any:
        """Rows and their slots. None if all were skipped."""
        backend, slots = self._backend(handle), slots[slots < self._table.used()] if skip else slots
        if not len(slots):
            return None
        rows, info, _ = backend.read(slots, skip, backend.layout, only)
        if only is not None and not isinstance(rows, list):
            # Leave out the placeholders of the other entries.
            rows = functools.reduce(lambda inner, key: {key: inner}, reversed(only), entry(rows, only))
        return (rows, np.asarray(info["index"])) if len(info["index"]) else None

    def save(self, directory: Path | None, notes: str | None) -> Any:
        return self._plain.save(directory, notes)

    def check(self, source: Any) -> tuple[Settings, bool, list[KeyPath]]:
        """The settings of a checkpoint that it can load, whether it holds pickles, and its paths."""
        saved = self._plain.open_saved(source)
        try:
            saved.check()
        except DamagedTableError as error:
            name = source if isinstance(source, Path) else "a shard's state"
            raise DamagedTableError(f"In {name}: {error}") from None
        return saved.settings, saved.holds_pickles, saved.paths

    def restore(self, source: Any) -> None:
        self._plain.open_saved(source).restore([_EPOCH, _EPOCH])

"""The backend on the Rust table. A write, a draw and a priority update each cross into Rust once.

The other files of the replay buffers, but for ``_objects``, reach the extension through this one.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from rlrs._core import (  # noqa: F401
    FILE_NAME,
    MAX_BATCH,
    MAX_USES,
    Choice,
    Claim,
    Cutoff,
    DamagedTableError,
    Grid,
    Lease,
    NeedsRows,
    NothingToSampleError,
    OnDevice,
    Port,
    QueueFull,
    Selector,
    Table,
)
from rlrs._transfer import CPU, to_host
from rlrs.data.replay_buffers import _objects
from rlrs.data.replay_buffers._backend import (
    Backend,
    Compression,
    Consumption,
    Counts,
    Drawn,
    Layout,
    Links,
    Options,
    Priorities,
    Saved,
    Settings,
)
from rlrs.data.replay_buffers._clocks import clocks_of, streams_of
from rlrs.data.replay_buffers._indexing import KeyPath, copy_into, grid_slots, trim

_SETTINGS = {"links": Links, "compress": Compression, "consumption": Consumption}
_Made = TypeVar("_Made")
# For how many seconds a full queue takes no row before a writer looks for the cause.
_STALL = 0.5


def _despite_garbage(make: Callable[[], _Made]) -> _Made:
    """What is in the way may belong to a buffer or a sampler that is garbage already."""
    try:
        return make()
    except RuntimeError:
        gc.collect()
        return make()


def blank_table(capacity: int, on_disk: bool = False, settings: Settings | None = None) -> Table:
    table = Table.in_temporary_file(capacity, tempfile.gettempdir()) if on_disk else Table.in_memory(capacity)
    if settings is not None:
        table.configure(settings)
    return table


def new_table(capacity: int, directory: Any, replace: bool, on_disk: bool, settings: Settings) -> Table:
    """A table in ``directory``, or without one a table that has no name."""
    if directory is None:
        return blank_table(capacity, on_disk, settings)
    return _despite_garbage(
        lambda: Table.in_directory(capacity, Path(directory).absolute(), replace, settings)
    )


def settings_of(table: Table) -> Settings:
    found = table.settings()
    parts = {name: kind(*found[name]) for name, kind in _SETTINGS.items() if found.get(name)}
    return Settings(**found | parts)


class TableEpoch:
    """One of a table's epochs, which no other sampler is given while this lives."""

    def __init__(self, table: Table, number: int, lease: Lease | None = None) -> None:
        self._table, self.number, self._lease = table, number, lease or Lease(table, number)

    def __reduce__(self) -> tuple[Any, ...]:
        return TableEpoch, (self._table, self.number)

    def progress(self) -> tuple[int, int]:
        return self._table.progress(self.number)[1:]

    def join(self, key: int, needed: int, worker: int | None) -> int:
        return self._table.join_epoch(self.number, key, needed, worker)

    def bookmark(self) -> Callable[[], None]:
        return functools.partial(self._table.rewind, self.number, self._table.bookmark(self.number))


class EngineBackend(Backend):
    """It goes on with the episodes that the handle ``after`` has open."""

    def __init__(self, table: Table, options: Options, after: Backend | None = None) -> None:
        earlier = after.port if isinstance(after, EngineBackend) and after.table is table else None
        self.table: Table = table
        self.port: Port = Port(table, _objects.CODEC, options, CPU, earlier)
        self.options, self.capacity, self.heterogeneous = options, table.capacity, self.port.heterogeneous
        self.layout = options.layout(self.heterogeneous)
        # The flags that mark slices are made after the rows have been gathered.
        self._marks = options.slices is not None and (options.own_keys or options.slices.across)
        # Whether episodes are linked to each other. None until a write has fixed that.
        self._crosses: bool | None = None
        # The count of written rows when the queue was last found full, and since when it has been that.
        self._stall = -1, 0.0

    def settings(self) -> Settings:
        return settings_of(self.table)

    def configure(self, settings: Settings) -> bool:
        return self.table.configure(settings)

    def require_links(self, links: Links) -> None:
        self.table.require_links(links)

    def __len__(self) -> int:
        return self.table.len()

    def used(self) -> int:
        return self.table.used()

    def counts(self) -> Counts:
        return Counts._make(self.table.counts())

    def starve(self) -> None:
        self.table.starve()

    def count_sampled(self, rows: int, most: float = np.inf) -> bool:
        return self.table.count_sampled(rows, most)

    def write(
        self, rows: Any, batch_dims: int, priority: Any, stream: Any, source: int, clocks: Any = None
    ) -> Any:
        if stream is None and self._crosses is not False and self._is_across():
            rows = to_host(rows)
            stream, clocks = streams_of(rows, batch_dims) or (None, None)
        elif stream is not None and clocks is None:
            clocks = clocks_of(stream)
        try:
            return self.port.write(rows, batch_dims, priority, stream, None, source, clocks, True)
        except OnDevice:
            rows, priority, stream = to_host((rows, priority, stream))
            with contextlib.suppress(NeedsRows):
                return self.port.write(rows, batch_dims, priority, stream, None, source, clocks)
        except NeedsRows:
            pass
        rows, count = _objects.split_rows(rows, batch_dims)
        steps = count if batch_dims > 1 else None
        try:
            return self.port.write(rows, 1, priority, stream, steps, source, clocks, True)
        except OnDevice:
            rows, priority, stream = to_host((rows, priority, stream))
        return self.port.write(rows, 1, priority, stream, steps, source, clocks)

    def _is_across(self) -> bool:
        if self._crosses is not None:
            return self._crosses
        settings = self.settings()
        is_across = settings.links is not None and settings.links.across
        self._crosses = is_across if settings.sealed else None
        return is_across

    def has_room(self, rows: int) -> bool:
        if self.table.has_room(rows):
            return True
        written, now = self.counts().written, time.monotonic()
        if written != self._stall[0]:
            self._stall = written, now
        elif now - self._stall[1] >= _STALL:
            self._stall = written, now
            if unfinished := self.table.unjam(rows):
                warnings.warn(
                    f"A write of {rows} rows is waiting, and no reader can make room: {unfinished} of the "
                    f"queue's {self.capacity} slots hold unfinished groups of live writers. Check group_key "
                    "and group_size, write whole groups, or use a larger storage.",
                    stacklevel=2,
                )
        return False

    def rewrite(self, slots: np.ndarray, rows: Any, batch_dims: int, generation: Any = None) -> None:
        rows, generation = to_host((rows, generation))
        try:
            return self.port.rewrite(slots, rows, batch_dims, generation)
        except NeedsRows:
            rows = _objects.split_rows(rows, batch_dims)[0]
        return self.port.rewrite(slots, rows, 1, generation)

    def patch(
        self, slots: Any, generation: Any, rows: Any, version: tuple[KeyPath, bool] | None
    ) -> np.ndarray:
        slots, generation, rows = to_host((slots, generation, rows))
        return self.port.patch(slots, generation, rows, version)

    def generations(self, slots: np.ndarray) -> np.ndarray:
        return self.table.generations(slots.tolist())

    def has_moved_past(self, slots: np.ndarray) -> bool:
        generations = self.table.generations(slots.ravel().tolist())
        tickets = (generations * self.capacity + slots.ravel())[generations > 0]
        settings = self.settings()
        is_in_turn = not (settings.ranking or (settings.consumption and settings.consumption.reuses_slots))
        return is_in_turn and int(tickets.max(initial=-1)) >= self.port.last_read()

    def fields(self, scan: bool) -> dict[KeyPath, str]:
        return self.table.forms(scan)

    def own_stats(self) -> dict[str, Any]:
        own, rules = {"bytes": self.table.allocated_bytes()}, self.settings().consumption
        skipped = dict(zip(("stale_count", "dropped_count"), self.table.skipped(), strict=True))
        return own | skipped if rules and rules.is_queue else own

    def stored(self) -> int:
        return self.table.stored()

    @functools.cached_property
    def _grid(self) -> Grid:
        return Grid(self.table)

    def slots(self, index: Any) -> tuple[np.ndarray, bool]:
        if not (isinstance(index, tuple) and len(index) > 1 and self.options.ndim == 2):
            return super().slots(index)
        return grid_slots(index, *self._grid.shape(), self._grid.locate), False

    def end_episodes(self, streams: list[int] | None, source: int) -> None:
        self.port.end_episodes(streams, source)

    def read(self, slots: Any, skip: bool, layout: Layout | None, only: KeyPath | None = None) -> Drawn:
        return self.port.read(slots, skip, False, layout, None, only)

    def can_draw(self, size: int) -> bool:
        return self.port.can_sample(size)

    def draw(
        self, size: int, seed: int, beta: float, epoch: Any, layout: Layout | None, out: Any, count: bool
    ) -> Drawn | None:
        if out is None or not self._marks:
            return self.port.sample(size, seed, beta, epoch, layout, out, count)
        drawn = self.port.sample(size, seed, beta, epoch, layout, None, count)
        if drawn is not None:
            self.port.check_destination(out)
            copy_into(trim(out, len(drawn[1]["index"])), drawn[0])
        return drawn

    def new_epoch(self, is_first: bool) -> TableEpoch:
        # Epoch 0 is left to the storage's first sampler, which `rlrs.open` builds again.
        lease = _despite_garbage(lambda: Lease(self.table, None, 0 if is_first else 1))
        if lease.number or not is_first:
            lease.reset()
        return TableEpoch(self.table, lease.number, lease)

    def priorities(self) -> Priorities | None:
        known = self.table.priorities()
        return known and Priorities(*known)

    def all_priorities(self) -> np.ndarray:
        return self.table.all_priorities()

    def prioritize(self, alpha: float, eps: float) -> None:
        self.table.prioritize(alpha, eps)

    def default_priority(self) -> float:
        return self.port.default_priority()

    def update_priority(self, index: Any, priority: Any, generation: Any) -> None:
        if isinstance(priority, torch.Tensor) and not priority.is_cpu:
            index, priority, generation = to_host((index, priority, generation))
        self.port.update_priority(index, priority, generation)

    def clear(self, counts: bool) -> None:
        self.table.clear(counts)

    def flush(self) -> None:
        self.table.flush()

    def save(self, directory: Path | None, notes: str | None) -> Any:
        if directory is None:
            return torch.frombuffer(bytearray(self.table.to_bytes(notes)), dtype=torch.uint8)
        return self.table.save(directory, notes or self.settings().notes)

    @staticmethod
    def saved_table(source: Any) -> Table:
        if isinstance(source, list):
            raise ValueError("This is the state of a RayReplayBuffer. Load it into one with as many shards.")
        if isinstance(source, torch.Tensor):
            return Table.from_bytes(source.cpu().numpy().tobytes())
        return source if isinstance(source, Table) else Table.open(source, False)[0]

    def open_saved(self, source: Any) -> Saved:
        saved = self.saved_table(source)
        settings = settings_of(saved) if saved.used() else dataclasses.replace(settings_of(saved), links=None)
        restore, check = (
            functools.partial(call, saved) for call in (self.table.restore, self.table.check_restore)
        )
        return Saved(settings, saved.holds_pickles(), list(saved.forms(False)), restore, check)

    def view(self, path: tuple[Any, ...]) -> Any:
        """One field of the slots used so far, over the table's own memory."""
        body = self.table.body()
        if self.heterogeneous or body is None:
            raise ValueError("Only a storage of fixed fields has views, and only after its first write.")
        fields, data = body
        if path not in fields:
            raise KeyError(
                f"No field {path!r} is stored uncompressed in every row. These are: {list(fields)}."
            )
        rows, (dtype, shape, width, offset, stride) = self.used(), fields[path]
        data = data[offset:][: max(0, (rows - 1) * stride + width)]
        flat = _objects.as_dtype(data, dtype, self.options.numpy)
        if not rows * width:
            return flat[:0].reshape(rows, *shape)
        steps = [stride // flat.itemsize, *torch.empty(shape, device="meta").stride()]
        if isinstance(flat, torch.Tensor):
            return flat.as_strided((rows, *shape), steps)
        strides = [step * flat.itemsize for step in steps]
        return np.lib.stride_tricks.as_strided(flat, (rows, *shape), strides, writeable=False)


class Collator(threading.local):
    """Makes one batch of rows from elsewhere exactly as a table would: through a small one."""

    def __init__(self, options: Options, heterogeneous: bool) -> None:
        self._options = Options(numpy=options.numpy, allow_pickle=options.allow_pickle)
        self._settings = Settings(heterogeneous)
        self._kept: EngineBackend | None = None

    def __call__(self, parts: list[Any], order: Any, layout: Layout | None, out: Any, keep: bool) -> Any:
        """The rows of ``parts``, in ``order``. With ``keep``, the next batch has the same fields."""
        scratch = self._kept if keep else None
        if scratch is None or scratch.capacity < len(order):
            scratch = EngineBackend(blank_table(len(order), False, self._settings), self._options)
            self._kept = scratch if keep else self._kept
        try:
            slots = np.concatenate([scratch.write(part, 1, None, None, 0) for part in parts])
        except ValueError as error:
            if self._settings.heterogeneous:
                raise
            raise ValueError(
                f"The shards hold rows of different fields, which make no one batch: {error}"
            ) from None
        return scratch.port.read(slots[order], False, False, layout, out)[0]

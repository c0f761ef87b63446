"""The backend on a user's storage, writer and sampler.

It calls the methods that they have of their own, and leaves the rest to a table. That is the storage's, or
for a storage that keeps its own rows a ledger, in which the engine still draws slots and keeps priorities.
"""

from __future__ import annotations

import copy
import itertools
from collections import Counter
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from rlrs.data.replay_buffers._backend import (
    OWN_KEYS,
    ROWS,
    Counts,
    Drawn,
    Feature,
    Layout,
    Outcome,
    Unsupported,
)
from rlrs.data.replay_buffers._calls import (
    CALL,
    PLACED,
    Call,
    Home,
    Reading,
    Writing,
    blanks,
    carried_priorities,
    follow,
)
from rlrs.data.replay_buffers._context import ANY_ROW, CHOICES, UPDATE, holding, overrides
from rlrs.data.replay_buffers._engine import Collator, EngineBackend, NothingToSampleError
from rlrs.data.replay_buffers._indexing import (
    KeyPath,
    as_numbers,
    copy_into,
    count_rows,
    entry,
    is_batch,
    is_key,
    leaves_of,
    map_tensors,
    reshape,
    slots_of,
    stack_lazily,
    trim,
)
from rlrs.data.replay_buffers._objects import split_rows
from rlrs.data.replay_buffers._storage import Storage, TableStorage, keeps_own_rows
from rlrs.data.replay_buffers.samplers._base import Sampler, is_native, sampler_overrides
from rlrs.data.replay_buffers.writers import TableWriter, Writer

_TRIES = 100


def _storage_overrides(storage: Storage, *names: str) -> bool:
    return keeps_own_rows(storage) or overrides(storage, TableStorage, *names)


def calls_writer(storage: Storage, writer: Writer) -> bool:
    return overrides(writer, TableWriter, "add", "extend") or _storage_overrides(storage, "set")


def has_own_methods(storage: Storage, writer: Writer, sampler: Sampler) -> bool:
    return (
        calls_writer(storage, writer)
        or overrides(writer, Writer, "_empty")
        or _storage_overrides(storage, "get", "__getitem__", "__setitem__", "_empty")
        or not is_native(sampler)
        or sampler_overrides(sampler, "can_sample", "add", "extend", "mark_update", "_empty")
        or sampler_overrides(sampler, "update_priority", "default_priority")
    )


def lacks(storage: Storage, writer: Writer) -> dict[Feature, str]:
    """What these parts rule out, beyond what their table lacks."""
    linked = (
        Feature.SLICES,
        Feature.STEPS,
        Feature.HINDSIGHT,
        Feature.NDIM,
        Feature.RECENCY,
        Feature.CONSUMPTION,
    )
    if keeps_own_rows(storage):
        way_out = "needs rows in a table. Subclass one of rlrs's storages, and leave __len__ as it is."
        tabled = Feature.NUMPY, Feature.COMPRESS, Feature.SELECTION, Feature.RANKING
        return dict.fromkeys((*linked, *tabled), way_out)
    return {} if isinstance(writer, TableWriter) else dict.fromkeys(linked, PLACED)


def _index(slots: Any) -> Any:
    """As a storage is given it."""
    return torch.as_tensor(slots).clone() if slots.ndim else int(slots)


class PythonBackend(EngineBackend):
    is_untouched = False

    def __init__(self, base: EngineBackend, storage: Storage, writer: Writer, sampler: Sampler) -> None:
        super().__init__(base.table, base.options, base)
        self._base, self._storage, self._writer, self._sampler = base, storage, writer, sampler
        self._is_ledger, self._calls_writer = keeps_own_rows(storage), calls_writer(storage, writer)
        self._calls_get = _storage_overrides(storage, "get", "__getitem__")
        self._chooses, self._hears = not is_native(sampler), sampler_overrides(sampler, "update_priority")
        self._has_default = base.options.priorities and sampler_overrides(sampler, "default_priority")
        if self._is_ledger:
            self.heterogeneous, self.layout = True, ROWS if base.options.as_list else None
            self._collate = Collator(base.options, heterogeneous=True)
        if not isinstance(writer, TableWriter):
            Home.of(storage)

    def _follow(self) -> None:
        """Refuses a process that cannot see the rows, and catches up with a storage that keeps its own."""
        if Home.replacements(self._storage) is not None and self._is_ledger:
            follow(self._base, len(self._storage))

    def __len__(self) -> int:
        return self.counts().rows

    def counts(self) -> Counts:
        self._follow()
        return super().counts()

    def write(
        self, rows: Any, batch_dims: int, priority: Any, stream: Any, source: int, clocks: Any = None
    ) -> Any:
        is_needed = priority is None and (self._has_default or self._hears)
        carried = carried_priorities(self, rows, batch_dims) if is_needed else None
        if priority is None and carried is None and self._has_default:
            priority = self.default_priority()
        if self._calls_writer:
            index = self._write_through(rows, batch_dims, priority, stream, source)
        else:
            index = super().write(rows, batch_dims, priority, stream, source, clocks)
        if not batch_dims and index is not None:
            self._sampler.add(index)
        elif batch_dims and len(kept := index[index >= 0]):
            self._sampler.extend(kept)
        if self._hears and carried is not None and index is not None:
            self._tell_priorities(np.ravel(index), carried)
        return index

    def _tell_priorities(self, slots: np.ndarray, given: Any) -> None:
        """The sampler may want to change those that the rows have carried."""
        if len(given) != len(slots):  # The writer has left out rows without saying which.
            given = self.all_priorities()[slots]
        if (told := (slots >= 0) & ~np.isnan(given)).any():
            index, priority = torch.from_numpy(slots[told]), torch.from_numpy(given[told])
            self._sampler.update_priority(index, priority, storage=self._storage)

    def _write_through(self, rows: Any, batch_dims: int, priority: Any, stream: Any, source: int) -> Any:
        self._follow()
        count = count_rows(rows, batch_dims)
        carried = carried_priorities(self, rows, batch_dims)
        if priority is not None:
            if self.priorities() is None:
                raise ValueError(
                    "Got priorities, but this buffer has no prioritized sampler. Nothing was written."
                )
            priority = self.port.check_priorities(priority, count)
        if self._is_ledger and self.options.own_keys and isinstance(rows, TensorDictBase):
            rows = rows.exclude(*OWN_KEYS)
        with holding(CALL, Writing(self._storage, self._base, self._is_ledger, stream, source)) as call:
            index = self._writer.extend(rows) if batch_dims else self._writer.add(rows)
        slots = np.array(
            call.slots if index is None else torch.as_tensor(index).cpu().tolist(), np.int64
        ).ravel()
        kept = slots[slots >= 0]
        if self._is_ledger and not call.slots and len(kept):
            # The writer has been to the storage by itself, so only its answer says where the rows are.
            stored = blanks(len(kept)) if carried is None else self._storage.get(_index(kept))
            call.set(kept, stored)
        if priority is not None and len(kept):
            if len(slots) != count and (priority != priority[0]).any():
                raise ValueError(
                    f"The writer returned {len(slots)} slots for {count} rows, so their priorities were not "
                    "set. It must return one for each row, and -1 for a row that it leaves out."
                )
            self._base.update_priority(
                kept, priority[slots >= 0] if len(slots) == count else priority[:1], None
            )
        if not batch_dims:
            return int(kept[0]) if len(kept) else None
        return slots if self.options.numpy else torch.from_numpy(slots)

    def set(self, index: Any, rows: Any) -> None:
        self._follow()
        with holding(CALL, None if self._is_ledger else Call(self._storage, self._base)):
            self._storage[_index(slots_of(index, self.used())[0]) if self._is_ledger else index] = rows
        self._sampler.mark_update(index, storage=self._storage)

    def generations(self, slots: np.ndarray) -> np.ndarray:
        found = super().generations(slots)
        return np.where(found < 0, found, found + self._out_of_turn(slots))

    def _fresh(self, slots: Any, generation: Any) -> np.ndarray:
        slots, meant = (
            torch.as_tensor(as_numbers(each)).cpu().flatten().numpy() for each in (slots, generation)
        )
        if slots.size != meant.size:
            raise ValueError(f"There must be one generation for each of the {slots.size} indices.")
        now = self.generations(slots)
        return (meant == ANY_ROW) | ((now >= 0) & (now == meant))

    def _in_table(self, slots: Any, generation: Any) -> Any:
        """The generations as the table knows them."""
        if generation is None or not Home.replacements(self._storage):
            return generation
        return np.where(self._fresh(slots, generation), ANY_ROW, -1)

    def rewrite(self, slots: np.ndarray, rows: Any, batch_dims: int, generation: Any = None) -> None:
        if not _storage_overrides(self._storage, "set", "__setitem__"):
            super().rewrite(slots, rows, batch_dims, self._in_table(slots, generation))
            return self._sampler.mark_update(_index(slots), storage=self._storage)
        fresh = np.ones(slots.size, bool) if generation is None else self._fresh(slots, generation)
        if not fresh.all():
            each = rows if type(rows) is list else split_rows(rows, batch_dims)[0] if batch_dims else [rows]
            rows, slots = list(itertools.compress(each, fresh)), slots.ravel()[fresh]
            rows = torch.stack(rows) if rows and is_batch(rows[0]) else rows
        return self.set(_index(slots), rows) if slots.size else None

    def patch(self, slots: Any, generation: Any, rows: Any, version: Any) -> np.ndarray:
        if _storage_overrides(self._storage, "set", "__setitem__", "get", "__getitem__"):
            raise Unsupported(
                "Entries cannot be updated in a storage with get or set of its own, which may keep them in "
                "any form. Read the rows, change them, and set rb[index] = rows."
            )
        outcomes = super().patch(slots, self._in_table(slots, generation), rows, version)
        changed = torch.as_tensor(slots).cpu()[torch.from_numpy(outcomes == Outcome.UPDATED)]
        self._sampler.mark_update(changed, storage=self._storage)
        return outcomes

    def fields(self, scan: bool) -> dict[KeyPath, str]:
        if not self._is_ledger:
            return super().fields(scan)
        rows = map(self._storage.get, range(len(self._storage) if scan else 0))
        return {path: "" for row in rows if hasattr(row, "keys") for path, _ in leaves_of(row)}

    def own_stats(self) -> dict[str, Any]:
        return {} if self._is_ledger else super().own_stats()

    def get(self, index: Any) -> tuple[Any, Any]:
        self._follow()
        if not self._calls_get:
            return self._base.get(index)
        if is_key(index):
            return entry(self.get(slice(None))[0], index), None
        rows, slots = self._base.get(index)
        if slots.ndim and not len(slots):
            return [] if self._is_ledger else rows, slots
        return self._fetch(self._storage.__getitem__, slots, rows, self.layout), slots

    def _fetch(self, get: Any, slots: Any, rows: Any, layout: Layout | None) -> Any:
        """What the storage makes of these slots, in which the table had ``rows``."""
        if not self._is_ledger:
            with holding(CALL, Reading(self._storage, self._base, slots, rows)):
                return get(_index(slots))
        rows = get(_index(slots.flatten() if slots.ndim else slots))
        if slots.ndim and type(rows) is list and layout != ROWS:
            device = getattr(rows[0], "device", None)
            rows = stack_lazily(self._collate([rows], np.arange(len(rows)), layout, None, keep=False))
            if isinstance(device, torch.device) and device.type != "cpu":
                rows = map_tensors(lambda each: each.to(device), rows)
        elif layout not in (None, ROWS):
            raise ValueError(f"layout collates a list of rows, but get returned a {type(rows).__name__}.")
        elif is_batch(rows) or type(rows) is dict:
            rows = copy.copy(rows)  # The buffer adds its keys, and not to what is stored.
        return reshape(rows, slots.shape) if slots.ndim > 1 and type(rows) is not list else rows

    def can_draw(self, size: int) -> bool:
        if not len(self) or not (self._chooses or super().can_draw(size)):
            return False
        asks = self._chooses or sampler_overrides(self._sampler, "can_sample")
        return not asks or self._sampler.can_sample(self._storage, size)

    def draw(
        self, size: int, seed: int, beta: float, epoch: Any, layout: Layout | None, out: Any, count: bool
    ) -> Drawn | None:
        self._follow()
        is_remade = self._calls_get or (self._chooses and self.options.slices is not None)
        own_layout, own_out = None if self._is_ledger else layout, None if is_remade else out
        if self._chooses:
            drawn: Drawn | None = self._ask_sampler(size, seed, own_layout, own_out, count)
        else:
            drawn = super().draw(size, seed, beta, epoch, own_layout, own_out, count)
        if drawn is None:
            return None
        rows, info, lengths = drawn
        index = info["index"]
        if self._hears and "index_generation" not in info:
            info["index_generation"] = self._like(index, self.table.generations(np.ravel(index).tolist()))
        if "index_generation" in info and Home.replacements(self._storage):
            info["index_generation"] = info["index_generation"] + self._like(index, self._out_of_turn(index))
        if self._calls_get:
            if self.heterogeneous and not self.options.as_list:
                rows = stack_lazily(rows, index.shape)
            rows = self._fetch(self._storage.get, index, rows, layout)
        if is_remade and out is not None:
            copy_into(trim(out, len(index)), rows)
        return rows, info, lengths

    def _like(self, index: Any, values: np.ndarray) -> Any:
        return (values if self.options.numpy else torch.from_numpy(values)).reshape(index.shape)

    def _out_of_turn(self, index: Any) -> np.ndarray:
        """What a row's generation has beyond the table's, which looks at the lower 32 bits alone."""
        replaced = Home.replacements(self._storage) or Counter()
        return np.array([replaced[slot] << 32 for slot in np.ravel(index).tolist()], np.int64)

    def _ask_sampler(self, size: int, seed: int, layout: Layout | None, out: Any, count: bool) -> Drawn:
        origin = self.table.origin()
        for tries in itertools.count(1):
            if not self.used():
                raise NothingToSampleError(
                    "Cannot sample from an empty buffer. Write rows first, or pass wait=True."
                )
            index = None
            try:
                with holding(CHOICES, []) as choices:
                    chosen, info = self._sampler.sample(self._storage, size)
                chosen = chosen[0] if isinstance(chosen, tuple) and len(chosen) == 1 else chosen
                index = torch.as_tensor(chosen).reshape(-1)
                rows, found, _ = self.port.read(index, False, True, layout, out, seed=seed)
                if not all(choice.holds(index.tolist()) for choice in choices):
                    raise IndexError("Rows are overwritten before they can be read. Use a larger table.")
                break
            except (IndexError, RuntimeError, ValueError) as error:
                if self.table.origin() != origin:
                    raise NothingToSampleError(
                        "The buffer was emptied while it was being sampled."
                    ) from error
                # Only a slot that is empty for now is worth another try.
                if not isinstance(error, IndexError) or index is None or tries == _TRIES:
                    raise
                if not 0 <= index.min() <= index.max() < self.used():
                    raise
        if count:
            self.count_sampled(len(found["index"]))
        slices, shape = self.options.slices, torch.as_tensor(chosen).shape
        if slices is not None and slices.batch_time and len(shape) == 2:
            rows, found = rows if type(rows) is list else reshape(rows, shape), reshape(found, shape)
        # The generations are those of the rows that were read, whatever a subclass has done to its slots.
        return rows, {**info, **found}, None

    def takes_priorities(self) -> bool:
        return self._hears or super().takes_priorities()

    def default_priority(self) -> float:
        return self._sampler.default_priority if self._has_default else super().default_priority()  # type: ignore[attr-defined]

    def update_priority(self, index: Any, priority: Any, generation: Any) -> None:
        self._follow()
        if generation is not None and (self._hears or Home.replacements(self._storage)):
            index, priority, generation = self._without_stale(index, priority, generation)
            if not torch.as_tensor(index).numel():
                return
        if not self._hears:
            return super().update_priority(index, priority, generation)
        with holding(UPDATE, (index, generation)):
            self._sampler.update_priority(index, priority, storage=self._storage)

    def _without_stale(self, index: Any, priority: Any, generation: Any) -> tuple[Any, Any, Any]:
        slots, given = (torch.as_tensor(as_numbers(each)).cpu() for each in (index, generation))
        fresh = torch.from_numpy(self._fresh(slots, given))
        if fresh.all():
            return index, priority, generation
        priority = torch.as_tensor(priority)
        if priority.numel() > 1 or len(fresh) == 1:
            priority = priority.reshape(len(fresh), *priority.shape[slots.ndim :])[fresh.to(priority.device)]
        return slots.flatten()[fresh], priority, given.flatten()[fresh]

    def clear(self, counts: bool) -> None:
        if _storage_overrides(self._storage, "_empty"):
            self._storage._empty()
        super().clear(counts)
        self._writer._empty(empty_write_count=counts)
        self._sampler._empty()

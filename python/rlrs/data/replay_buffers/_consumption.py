"""What a buffer asks of a table that consumes its rows, and what a process owes it as it ends."""

from __future__ import annotations

import dataclasses
import sys
import weakref
from collections.abc import Iterator
from multiprocessing import util
from typing import Any, NamedTuple

from rlrs._arguments import positive
from rlrs.data.replay_buffers._backend import Consumption, Options, Settings, Unsupported
from rlrs.data.replay_buffers._engine import MAX_USES

_watched: weakref.WeakSet[Any] = weakref.WeakSet()


def check_uses(name: str, uses: Any) -> int:
    if isinstance(uses, bool):
        raise TypeError(f"{name} must be a whole number, but got {uses!r}.")
    return positive(name, uses, MAX_USES)


def _describe(rules: Consumption) -> str:
    if rules.group_key is not None:
        return f"a queue of groups of {rules.group_size} by {list(rules.group_key)}"
    return "a queue" if rules.is_queue else f"consumed after {rules.uses} sample(s)"


def _join(found: Settings, wanted: Consumption | None) -> Consumption | None:
    known = found.consumption
    if known is None and wanted is not None and found.sealed:
        raise ValueError(
            "This storage's rows were written without a count of their uses, which consume_after_n_samples, "
            "ConsumingSampler and QueueSampler need. Build this buffer before the first write, or build it "
            "on a new storage and extend it with these rows."
        )
    if known is None or wanted is None:
        return known or wanted
    groups = [(rules.group_key, rules.group_size) for rules in (known, wanted)]
    has_other_groups = wanted.group_key is not None and groups[0] != groups[1]
    if known.uses != wanted.uses or wanted.is_queue > known.is_queue or has_other_groups:
        raise ValueError(
            f"This storage is {_describe(known)}, so it cannot be {_describe(wanted)}. Use a new storage."
        )
    return known


class Use(NamedTuple):
    """What one buffer wants of a table."""

    consumption: Consumption | None
    options: Options
    follows_links: bool
    prefetches: bool
    #: The engine chooses its rows.
    is_native: bool
    #: It tells newer rows from older ones by their place in the ring.
    needs_order: bool

    def draws_its_own_way(self) -> bool:
        """False for the default sampler, which is also that of a handle that only writes."""
        own = self.options
        return self.is_native and bool(self.consumption or own.priorities or own.epochs or own.selector)


def _clashes(found: Settings, rules: Consumption, use: Use) -> Iterator[str]:
    if use.consumption and not use.is_native:
        yield "a sampler with a sample or ran_out method of its own: rows are used up as they are copied"
    if found.ranking:
        yield "TensorDictMaxValueWriter: both choose the slots"
    if use.prefetches:
        yield "prefetch: it would use up rows that nobody gets"
    if use.consumption and use.options.epochs:
        yield "a sampler without replacement, which has epochs of its own"
    if rules.is_queue and use.options.slices:
        yield "a slice sampler, which would leave rows unread for ever. Use consume_after_n_samples"
    if rules.group_key is not None and use.options.queue is None and use.draws_its_own_way():
        yield "another sampler where it has a group_key: that would not give whole groups"
    if use.options.slices and use.options.slices.span[0]:
        yield "a left span, with which two slices start at one row. Use span=(False, True)"
    if rules.is_queue and found.max_bytes:
        yield "max_bytes, which would evict unread rows. Limit max_size instead"
    is_out_of_turn = rules.group_key is not None or (rules.reuses_slots and found.sealed)
    if is_out_of_turn and (found.links or use.follows_links):
        yield (
            "slices, n_step, store_once, frame_stack or hindsight, where it has a group_key or was written "
            "without them: its rows are then not in the order of their writing"
        )
    if use.needs_order and rules.reuses_slots and not found.links and not found.max_bytes:
        yield (
            "strategy='recency' where new rows take the slots of consumed ones, out of turn. Give the buffer "
            "that has this strategy consume_after_n_samples, and a new storage"
        )


def agree_on_consumption(found: Settings, use: Use, capacity: int) -> Consumption | None:
    """The table's consumption once this buffer has had its say. Raises where the two cannot agree."""
    rules = _join(found, use.consumption)
    if rules is None:
        return None
    for clash in _clashes(found, rules, use):
        name = "A QueueSampler's queue" if rules.is_queue else "consume_after_n_samples or ConsumingSampler"
        raise Unsupported(f"{name} cannot be combined with {clash}.")
    frames = max((count for _, count in use.options.frame_stack), default=1)
    if rules.group_size > capacity:
        raise ValueError(f"group_size is {rules.group_size}, but the storage holds only {capacity} rows.")
    if rules.is_queue and frames > (rules.history + 1 if found.sealed else capacity):
        raise ValueError(
            f"frame_stack needs {frames} frames, but this queue keeps only "
            f"{rules.history + 1 if found.sealed else capacity}. Build this buffer on a new, larger storage."
        )
    if found.sealed:
        return rules
    return dataclasses.replace(
        rules,
        reuses_slots=rules.reuses_slots and not found.links and not found.max_bytes,
        history=max(rules.history, frames - 1) if rules.is_queue else 0,
    )


def _hand_over(table: Any) -> None:
    error = sys.exc_info()[1] or (getattr(sys, "last_value", None) if util.is_exiting() else None)
    if error is None or (isinstance(error, SystemExit) and not error.code):
        table.hand_over_groups()


def _watch(storage: Any) -> None:
    util.Finalize(storage, _hand_over, (storage._table,), exitpriority=0)


def hand_over_groups_at_the_end(storage: Any) -> None:
    """A process that ends well, or closes the queue, leaves its unfinished groups for others to finish."""
    if storage not in _watched:
        _watched.add(storage)
        _watch(storage)
        util.register_after_fork(storage, _watch)

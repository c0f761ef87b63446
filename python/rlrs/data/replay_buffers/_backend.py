"""The seam under a buffer: what it needs of whatever keeps its rows, and the options that it asks with.

There are four backends: the Rust table (``_engine``), a user's storage, writer and sampler (``_python``),
a device's memory (``_device``), and a Ray cluster's shards (``rlrs.integrations.ray``).
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from rlrs.data.replay_buffers._goals import Hindsight
from rlrs.data.replay_buffers._indexing import (
    KeyPath,
    as_path,
    count_rows,
    entry,
    is_key,
    reshape,
    slots_of,
    stack_lazily,
)

#: The keys that a TensorDict buffer adds to its batches, and does not store.
OWN_KEYS = ("index", "index_generation", "priority_weight")


@dataclass(frozen=True)
class Links:
    """How rows are linked into episodes."""

    id_keys: tuple[KeyPath, ...] = (("collector", "traj_ids"), ("episode",))
    end_keys: tuple[KeyPath, ...] = (("next", "done"), ("next", "terminated"), ("next", "truncated"))
    init_key: KeyPath = ("is_init",)
    required: tuple[KeyPath, ...] = ()
    store_once: tuple[KeyPath, ...] = ()
    #: An episode's last row is linked to the first of its stream's next one.
    across: bool = False


@dataclass(frozen=True)
class Compression:
    #: Each stands for all that is under it, and under its twin in ``next``.
    keys: tuple[KeyPath, ...]
    level: int


@dataclass(frozen=True)
class Consumption:
    #: How many batches a row is in before it is used up.
    uses: int
    #: New rows take the slots of used-up ones, and not the ring's next.
    reuses_slots: bool
    is_queue: bool = False
    #: How many earlier steps a queue keeps for an unread row.
    history: int = 0
    group_key: KeyPath | None = None
    group_size: int = 1


@dataclass(frozen=True)
class Settings:
    """What all handles on the same rows have in common."""

    heterogeneous: bool = False
    max_bytes: int | None = None
    links: Links | None = None
    #: JSON, from which ``rlrs.open`` builds a buffer.
    notes: str = "null"
    #: Whether the first write has fixed the others.
    sealed: bool = False
    compress: Compression | None = None
    #: The key by which a full table keeps its best rows, and how its values become one.
    ranking: tuple[KeyPath, str] | None = None
    #: Rows keep their environment and time.
    positions: bool = False
    consumption: Consumption | None = None


@dataclass(frozen=True)
class Slicing:
    num_slices: int | None
    slice_len: int | None
    strict: bool
    pad: bool
    batch_time: bool
    time_name: str | None
    #: Where to flag each slice's last step as truncated, its first step, its last, and its real steps.
    truncated_key: KeyPath | None
    init_key: KeyPath | None
    slice_end_key: KeyPath | None
    mask_key: KeyPath | None
    #: By how many steps a slice may hang over the start of an episode, and over its end.
    span: tuple[int, int] = (0, 0)
    across: bool = False

    @property
    def may_be_short(self) -> bool:
        return not self.strict or any(self.span)


@dataclass(frozen=True)
class Epochs:
    #: Which of the table's epochs.
    number: int
    shuffle: bool
    drop_last: bool


def check_reduction(name: str) -> str:
    if name not in (known := ("max", "min", "mean", "median", "sum")):
        raise ValueError(f"reduction must be one of {known}, but got {name!r}.")
    return name


@dataclass(frozen=True)
class Prioritizing:
    reduction: str
    #: A row without a priority gets the largest ever given, not the largest now stored.
    largest_ever: bool


@dataclass(frozen=True)
class Queueing:
    version_key: KeyPath
    #: The extension's ``Cutoff``: the least version that is not stale.
    cutoff: Any
    group_size: int


@dataclass(frozen=True)
class Options:
    """What stays the same from one of a handle's calls to the next."""

    epochs: Epochs | None = None
    priorities: Prioritizing | None = None
    slices: Slicing | None = None
    #: The extension's ``Selector``, which chooses rows by what they hold.
    selector: Any = None
    queue: Queueing | None = None
    #: The ``consume_after_n_samples`` that is asked for; in a backend, that of its table.
    uses: int | None = None
    #: The most steps in a return, and their discount.
    n_step: tuple[int, float] | None = None
    frame_stack: tuple[tuple[KeyPath, int], ...] = ()
    #: The keys that the table must compress.
    compress: tuple[KeyPath, ...] = ()
    hindsight: Hindsight | None = None
    priority_key: KeyPath | None = None
    batch_size: int | None = None
    #: How many leading dimensions of a batch count rows.
    ndim: int = 1
    #: What to link rows by that were written without links.
    links: Links | None = None
    #: Batches carry ``index`` and its like, which are not stored, and the flags of their slices.
    own_keys: bool = False
    #: Batches carry ``index_generation`` even without priorities.
    generations: bool = False
    numpy: bool = False
    allow_pickle: bool = True
    #: Heterogeneous rows come as a list, or as a lazy stack, even where they agree.
    as_list: bool = False
    lazy: bool = False

    def units(self, size: int) -> int:
        """The rows or slices in a batch of ``size`` rows."""
        if self.queue is not None and size % (group := self.queue.group_size):
            raise ValueError(
                f"The batch size, {size}, counts rows, so it must be a multiple of group_size, {group}."
            )
        if self.slices is None:
            return size
        name = "num_slices" if self.slices.slice_len is None else "slice_len"
        if size % (given := getattr(self.slices, name)):
            raise ValueError(f"The batch size, {size}, must be a multiple of {name}, {given}.")
        return self.slices.num_slices or size // given

    def layout(self, heterogeneous: bool) -> Layout | None:
        return ROWS if heterogeneous and (self.as_list or self.lazy) else None

    def any_size(self) -> int:
        """The batch size, or else the least that can be drawn."""
        return self.batch_size or (self.slices and (self.slices.slice_len or self.slices.num_slices)) or 1


class Layout(NamedTuple):
    """How heterogeneous rows become a batch: ``"rows"``, ``"padded"`` or ``"jagged"``."""

    kind: str
    padding: Any = 0
    left: bool = False


ROWS = Layout("rows")

#: Rows; their ``index`` and whatever else is known of them; and the real steps in each slice.
Drawn = tuple[Any, dict[Any, Any], list[int] | None]


class Outcome(enum.IntEnum):
    """What became of the change to one row."""

    UPDATED = 0
    STALE = 1
    OUTDATED = 2


class Counts(NamedTuple):
    rows: int
    written: int
    sampled: int
    #: A sampler has found no batch since the last write.
    starved: bool


class Priorities(NamedTuple):
    alpha: float
    eps: float
    #: The sum of ``(p + eps) ** alpha``.
    mass: float
    #: None with nothing to draw.
    least: float | None
    greatest: float | None


class Saved(NamedTuple):
    """A checkpoint that has been opened."""

    #: Its links are None if it has no rows.
    settings: Settings
    holds_pickles: bool
    #: Of its fixed fields.
    paths: list[KeyPath]
    #: Checks all of it, and then replaces the rows. The first epoch given gets the state of the second.
    restore: Callable[[list[int]], Any]
    #: Makes the checks of ``restore`` that opening has not, and changes nothing.
    check: Callable[[], Any] = lambda: None


class Epoch(Protocol):
    """One sampler's pass over the rows, which its copies in other processes share."""

    @property
    def number(self) -> int: ...

    def progress(self) -> tuple[int, int]:
        """The slots in the current pass, and how many of them are left."""

    def join(self, key: int, needed: int, worker: int | None) -> Any:
        """Names the current pass if it has ``needed`` slots left, and otherwise a new one, for ``draw``."""

    def bookmark(self) -> Callable[[], None]:
        """What gives back the slots that this process draws from now on."""


class Feature(enum.Enum):
    """What some backend lacks."""

    SLICES = "A slice sampler"
    STEPS = "n_step, store_once or frame_stack"
    STORE_ONCE = "store_once"
    COMPRESS = "compress"
    HINDSIGHT = "HERReplayBuffer"
    SELECTION = "A PromptGroupSampler or StalenessAwareSampler"
    RECENCY = "strategy='recency'"
    NDIM = "A storage with ndim over 1"
    NUMPY = "output='numpy'"
    OWN_PARTS = "A storage, writer or sampler with methods of your own"
    RANKING = "TensorDictMaxValueWriter"
    CONSUMPTION = "consume_after_n_samples, ConsumingSampler or QueueSampler"
    PREFETCHED_EPOCHS = "prefetch with a sampler without replacement"


class Unsupported(NotImplementedError, ValueError):
    """A combination that a backend lacks."""


def require(needed: Iterable[Feature], lacks: Mapping[Feature, str]) -> None:
    for feature in needed:
        if feature in lacks:
            raise Unsupported(f"{feature.value} {lacks[feature]}")


class Backend(Protocol):
    """One handle on some rows. A row is named by its slot, and with its generation for good."""

    options: Options
    capacity: int
    heterogeneous: bool
    #: That of a call which names none.
    layout: Layout | None
    #: No method of the user's sees the rows or their info, so the two are known to fit.
    is_untouched: bool = True
    #: It gathers rows in host memory.
    is_on_host: bool = True

    def lacks(self) -> dict[Feature, str]:
        """Each feature that it lacks, with the rest of a sentence that gives the way out."""
        needs = "needs a storage of fixed fields, like LazyTensorStorage."
        return {Feature.STEPS: needs} if self.heterogeneous else {}

    def settings(self) -> Settings: ...

    def configure(self, settings: Settings) -> bool:
        """False if a write has fixed them."""

    def require_links(self, links: Links) -> None:
        """Refuses stored rows that neither have these links nor decide them."""
        raise ValueError(
            "This buffer was built without links between the steps of an episode. Build a new one."
        )

    def __len__(self) -> int: ...

    def used(self) -> int:
        """One more than the last slot that has been used."""

    def counts(self) -> Counts: ...

    def starve(self) -> None:
        """Sets ``Counts.starved``."""

    def count_sampled(self, rows: int, most: float = np.inf) -> bool:
        """Adds to the rows sampled, unless that makes more than ``most``."""

    def write(self, rows: Any, batch_dims: int, priority: Any, stream: Any, source: int) -> Any:
        """Stores new rows, and returns their slots: one number if ``batch_dims`` is zero."""

    def has_room(self, rows: int) -> bool:
        """False while a queue could not take so many."""
        return True

    def rewrite(self, slots: np.ndarray, rows: Any, batch_dims: int, generation: Any = None) -> None:
        """Changes stored rows, which keep their generation, priority and links, unless they have gone."""

    def patch(
        self, slots: Any, generation: Any, rows: Any, version: tuple[KeyPath, bool] | None
    ) -> np.ndarray:
        """Changes the entries that a flat batch or a list of dicts has, and gives each row's ``Outcome``.

        ``version`` names an entry that must not fall, and says whether it must grow.
        """

    def generations(self, slots: np.ndarray) -> np.ndarray:
        """That of the row in each of the flat ``slots``, or -1."""

    def has_moved_past(self, slots: np.ndarray) -> bool:
        """Whether one of these rows is known to be newer than all that this handle has read."""
        return False

    def fields(self, scan: bool) -> dict[KeyPath, str]:
        """Each field's dtype and shape. With ``scan``, also where any heterogeneous row has an entry."""

    def stored(self) -> int:
        """The rows that it holds, whether or not they can still be drawn."""
        return len(self)

    def own_stats(self) -> dict[str, Any]:
        """What it adds to a buffer's ``stats``."""
        return {}

    def slots(self, index: Any) -> tuple[np.ndarray, bool]:
        """The slots that a user's index names, in its shape, and whether empty ones are to be left out."""
        return slots_of(index, self.used())

    def end_episodes(self, streams: list[int] | None, source: int) -> None: ...

    def read(self, slots: Any, skip: bool, layout: Layout | None, only: KeyPath | None = None) -> Drawn:
        """Copies of rows, or of ``only`` one entry. An empty slot is an error, or with ``skip`` left out."""

    def can_draw(self, size: int) -> bool: ...

    def draw(
        self, size: int, seed: int, beta: float, epoch: Any, layout: Layout | None, out: Any, count: bool
    ) -> Drawn | None:
        """A batch, in ``out`` if that is given. None if ``epoch`` has ended. With ``count`` it is counted.

        Where rows are consumed, ``epoch`` may be a ``Claim``, and the rows stay unread until its commit.
        """

    def new_epoch(self, is_first: bool) -> Epoch:
        """A storage's first sampler goes on with the epoch that its rows were left in."""

    def priorities(self) -> Priorities | None: ...

    def all_priorities(self) -> np.ndarray: ...

    def prioritize(self, alpha: float, eps: float) -> None: ...

    def default_priority(self) -> float: ...

    def update_priority(self, index: Any, priority: Any, generation: Any) -> None:
        """With ``generation``, an update for a row that has gone is dropped."""

    def takes_priorities(self) -> bool:
        return self.options.priorities is not None or self.priorities() is not None

    def clear(self, counts: bool) -> None: ...

    def flush(self) -> None: ...

    def save(self, directory: Path | None, notes: str | None) -> Any:
        """Saves a checkpoint in ``directory``, or without one returns it as tensors."""

    def open_saved(self, source: Any) -> Saved:
        """``source`` is the directory that ``save`` was given, or what it returned."""

    def get(self, index: Any) -> tuple[Any, Any]:
        """Copies of the rows at a user's index, and their slots; or of one entry of every row."""
        used = self.used()
        if is_key(index):
            if not used:
                raise KeyError(f"The buffer is empty, so it has no key {index!r}.")
            return entry(self.read(np.arange(used), True, None, as_path(index))[0], index), None
        slots, skip = self.slots(index)
        if not slots.size and not used:
            return [], torch.zeros(0, dtype=torch.int64)
        rows, info, _ = self.read(slots, skip, self.layout if slots.ndim else ROWS)
        if self.heterogeneous and slots.ndim == 0:
            return rows[0], info["index"][0]
        if self.heterogeneous and not self.options.as_list:
            rows = stack_lazily(rows)
        if slots.ndim == 1 or (self.heterogeneous and type(rows) is list):
            return rows, info["index"]
        return reshape(rows, slots.shape), info["index"].reshape(slots.shape)

    def set(self, index: Any, rows: Any) -> None:
        """Replaces stored rows, or appends if ``index`` names the first slots that have not been used."""
        used = self.used()
        beyond = isinstance(index, slice) and (not used or (index.start or 0) >= used)
        slots, _ = slots_of(index, self.capacity) if beyond else self.slots(index)
        unused = np.arange(used, min(used + slots.size, self.capacity))
        if not (slots.size and np.array_equal(slots.ravel(), unused)):
            return self.rewrite(slots, rows, slots.ndim)
        if (count := count_rows(rows, min(slots.ndim, 1))) != len(np.atleast_1d(slots)):
            raise ValueError(f"Got {count} rows for {len(slots)} indices. Nothing was written.")
        self.write(rows, slots.ndim, None, None, 0)

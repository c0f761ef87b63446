"""Samplers of single rows."""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from rlrs._arguments import positive, require_defaults
from rlrs._core import MAX_BATCH, Lease, Table
from rlrs.data.replay_buffers._keys import as_numbers
from rlrs.data.replay_buffers._seeds import Seeds
from rlrs.data.replay_buffers.storages import Storage

_REDUCTIONS = ("max", "min", "mean", "median", "sum")
# As a generation: whichever row is in the slot.
_ANY_ROW = -(2**63)
# The slots and generations of the update that a buffer is handing to a sampler of the user's.
_update: ContextVar[tuple[Any, Any]] = ContextVar("update", default=(None, None))


@contextlib.contextmanager
def updating(index: Any, generation: Any) -> Iterator[None]:
    """In this block, priorities for these slots are for these rows, whatever a subclass does to them."""
    token = _update.set((index, generation))
    try:
        yield
    finally:
        _update.reset(token)


def _generations(index: torch.Tensor) -> torch.Tensor | None:
    slots, generations = _update.get()
    if generations is None:
        return None
    slots, generations = (torch.as_tensor(as_numbers(each)).cpu().flatten() for each in (slots, generations))
    wanted = index.flatten().tolist()
    if slots.tolist() == wanted:
        return generations
    # Of two rows that had one slot, the older decides. Padding has a negative generation.
    pairs = sorted(
        zip(slots.tolist(), generations.tolist(), strict=True), key=lambda pair: (pair[1] >= 0, -pair[1])
    )
    known = dict(pairs)
    return torch.tensor([known.get(slot, _ANY_ROW) for slot in wanted], dtype=torch.int64)


class Sampler(ABC):
    """The base of samplers. A subclass needs only ``sample``; the buffer also calls the other methods."""

    @abstractmethod
    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, dict[str, Any]]:
        """Slots below ``len(storage)``, and information about them. It is asked again if one holds no row."""

    def can_sample(self, storage: Storage, batch_size: int) -> bool:
        return len(storage) > 0

    @property
    def ran_out(self) -> bool:
        """Whether the last batch ended an epoch, and so an iteration."""
        return False

    def add(self, index: int) -> None:  # noqa: B027
        """Called after this handle has written a row."""

    def extend(self, index: torch.Tensor) -> None:  # noqa: B027
        """Called after this handle has written rows."""

    def mark_update(self, index: Any, *, storage: Storage | None = None) -> None:  # noqa: B027
        """Called after this handle has changed stored rows."""

    def update_priority(self, index: Any, priority: Any, *, storage: Storage | None = None) -> None:  # noqa: B027
        """Called with the priorities that the buffer is given."""

    def _empty(self) -> None:  # noqa: B027
        """Called after the buffer has been emptied."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:  # noqa: B027
        """Takes what ``state_dict`` gave."""

    def dumps(self, path: str | os.PathLike[str]) -> None:  # noqa: B027
        """Saves whatever ``state_dict`` does not hold."""

    def loads(self, path: str | os.PathLike[str]) -> None:  # noqa: B027
        """Reads what ``dumps`` saved."""


class EngineSampler(Sampler):
    """A sampler that the engine runs. Its state is in the table, so every process shares it."""

    _table: Table | None = None
    _seeds: Seeds | None = None
    _beta = 0.0
    #: The rows or slices in the buffer's batch.
    _batch_units = 1
    #: The options of its buffer's port, which say what can be drawn.
    _drawing: dict[str, Any] = {}  # noqa: RUF012

    def _units(self, batch_size: int) -> int:
        """The rows or slices in a batch of this size."""
        return batch_size

    def _arguments(self) -> dict[str, Any]:
        """What builds it again, as JSON."""
        return {}

    def _recipe(self, marks: bool) -> dict[str, Any]:
        """Its part of the engine's recipe. With ``marks``, batches get flags where slices start and end."""
        return {}

    def _write_options(self) -> dict[str, Any]:
        return {}

    def _episodes(self) -> dict[str, Any] | None:
        """The keys by which it needs rows linked, if it does."""
        return None

    def _check(self, storage: Storage) -> None:
        """Raises if it cannot be bound to ``storage``."""
        if self._table is not None and self._table is not storage._table:
            raise ValueError(f"This {type(self).__name__} already samples another storage. Build a new one.")

    def _reserve(self, storage: Storage) -> None:
        """Takes what it needs of ``storage``, or raises. This changes nothing that others see."""

    def _bind(self, storage: Storage) -> None:
        self._table = storage._table

    def _own_port(self, storage: Storage) -> Any:
        self._check(storage)
        self._reserve(storage)
        self._bind(storage)
        storage._fill()
        return storage._port(recipe=self._recipe(False))

    def can_sample(self, storage: Storage, batch_size: int) -> bool:
        return self._own_port(storage).can_sample(positive("batch_size", batch_size, MAX_BATCH))

    def _slice_info(self, lengths: list[int], index: Any) -> dict[Any, Any]:
        return {}

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, dict[str, Any]]:
        drawn = self._own_port(storage).sample(
            positive("batch_size", batch_size, MAX_BATCH),
            (self._seeds or Seeds(None)).next(),
            self._beta,
            None,
            None,
            None,
            False,
        )
        assert drawn is not None
        _, info, lengths = drawn
        index = info.pop("index")
        return index, info | (self._slice_info(lengths, index) if lengths else {})

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self._arguments().items())})"


class RandomSampler(EngineSampler):
    """Draws every stored row with the same probability, with replacement."""

    def _bind(self, storage: Storage) -> None:
        """It has no state, so it can serve any number of storages."""


class SamplerWithoutReplacement(EngineSampler):
    """Draws each stored row once an epoch. Processes that share the buffer split the epoch between them.

    Args:
        drop_last: leave out an epoch's last batch if it is short.
        shuffle: draw in a new random order each epoch, and otherwise by slot.
    """

    _lane = 0
    _lease: Lease | None = None

    def __init__(self, drop_last: bool = False, shuffle: bool = True) -> None:
        self._drop_last, self._shuffle = bool(drop_last), bool(shuffle)

    @property
    def drop_last(self) -> bool:
        return self._drop_last

    @property
    def shuffle(self) -> bool:
        return self._shuffle

    @property
    def ran_out(self) -> bool:
        size, left = (0, 0) if self._table is None else self._table.progress(self._lane)
        return size > 0 and left < (self._batch_units if self._drop_last else 1)

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"drop_last": self._drop_last, "shuffle": self._shuffle}

    def _recipe(self, marks: bool) -> dict[str, Any]:
        order = {"kind": "epoch", "lane": self._lane, "shuffle": self._shuffle, "drop_last": self._drop_last}
        return super()._recipe(marks) | {"order": order}

    def _reserve(self, storage: Storage) -> None:
        if self._lease is None:
            # Lane 0 is left to the storage's first sampler, which `rlrs.open` builds again.
            take = functools.partial(Lease, storage._table, None, min(storage._lanes, 1))
            try:
                self._lease = take()
            except RuntimeError:
                gc.collect()  # Some of the others may be garbage already.
                self._lease = take()
            self._lane = self._lease.lane
            # A storage's first sampler goes on with the epoch that its table was left in.
            if storage._lanes or self._lane:
                self._lease.reset()
        storage._lanes = 1

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lease"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._table is not None:
            self._lease = Lease(self._table, self._lane)


def _not_negative(name: str, value: float) -> float:
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and not negative, but got {value!r}.")
    return float(value)


class PrioritizedSampler(EngineSampler):
    """Draws a row of priority ``p`` in proportion to ``(p + eps) ** alpha``.

    Its weight in the batch is ``((p + eps) / (p_min + eps)) ** (-alpha * beta)``.

    Args:
        max_capacity: at least the storage's ``max_size``.
        alpha: belongs to the table, so setting it changes every process's draws.
        beta: belongs to this handle.
        eps: keeps a row of priority zero drawable.
        reduction: how a row's several priorities become one: max, min, mean, median or sum.
        max_priority_within_buffer: a row written without a priority gets the largest now stored. With
            False it gets the largest ever given.
    """

    def __init__(
        self,
        max_capacity: int,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        dtype: torch.dtype = torch.float32,
        reduction: str = "max",
        max_priority_within_buffer: bool = True,
        device: torch.device | str | None = None,
    ) -> None:
        require_defaults(type(self).__name__, dtype=(dtype, torch.float32))
        if device is not None and torch.device(device).type != "cpu":
            require_defaults(type(self).__name__, device=(device, None))
        if reduction not in _REDUCTIONS:
            raise ValueError(f"reduction must be one of {_REDUCTIONS}, but got {reduction!r}.")
        self.max_size = positive("max_capacity", max_capacity)
        self._shaping = _not_negative("alpha", alpha), _not_negative("eps", eps)
        self._reduction, self._within_buffer = reduction, bool(max_priority_within_buffer)
        self.beta = beta

    def _alpha_and_eps(self) -> tuple[float, float]:
        priorities = None if self._table is None else self._table.priorities()
        return self._shaping if priorities is None else priorities[:2]

    @property
    def alpha(self) -> float:
        return self._alpha_and_eps()[0]

    @alpha.setter
    def alpha(self, value: float) -> None:
        shaping = _not_negative("alpha", value), self.eps
        if self._table is not None:
            self._table.prioritize(*shaping)
        self._shaping = shaping

    @property
    def beta(self) -> float:
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = _not_negative("beta", value)

    @property
    def eps(self) -> float:
        return self._alpha_and_eps()[1]

    @property
    def default_priority(self) -> float:
        """The priority that the next row gets if it is written without one."""
        if self._table is None:
            return 1.0
        return self._storage._port(**{"write": self._write_options()} | self._drawing).default_priority()

    @property
    def priorities(self) -> torch.Tensor:
        """A copy of the priority of each used slot, NaN where the slot holds no row."""
        return torch.zeros(0) if self._table is None else torch.from_numpy(self._table.all_priorities())

    def update_priority(self, index: Any, priority: Any, *, storage: Storage | None = None) -> None:
        if self._table is None:
            raise RuntimeError("This sampler belongs to no buffer yet, so it has no rows to give priorities.")
        index = torch.as_tensor(as_numbers(index))
        port = self._storage._port(write=self._write_options())
        port.update_priority(index, torch.as_tensor(as_numbers(priority)), _generations(index))

    def state_dict(self) -> dict[str, Any]:
        return {"beta": self._beta}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.beta = state_dict.get("beta", self._beta)

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {
            "max_capacity": self.max_size,
            "alpha": self.alpha,
            "beta": self._beta,
            "eps": self.eps,
            "reduction": self._reduction,
            "max_priority_within_buffer": self._within_buffer,
        }

    def _recipe(self, marks: bool) -> dict[str, Any]:
        return super()._recipe(marks) | {"order": {"kind": "prioritized"}}

    def _write_options(self) -> dict[str, Any]:
        return {"reduction": self._reduction, "largest_ever": not self._within_buffer}

    def _check(self, storage: Storage) -> None:
        super()._check(storage)
        if self.max_size < storage.max_size:
            raise ValueError(
                f"The sampler's max_capacity, {self.max_size}, is under the storage's {storage.max_size}."
            )
        known = storage._table.priorities()
        if self._table is None and known is not None and known[:2] != self._shaping:
            raise ValueError(
                f"A storage has one set of priorities, and this one's alpha and eps are {known[:2]}, not "
                f"{self._shaping}. To change them for every buffer, set sampler.alpha."
            )

    def _bind(self, storage: Storage) -> None:
        if storage._table.priorities() is None:
            storage._table.prioritize(*self._shaping)
        self._storage = storage
        super()._bind(storage)

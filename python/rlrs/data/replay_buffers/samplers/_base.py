"""The base of all samplers, and the base of those that the engine runs."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase

from rlrs._arguments import positive
from rlrs.data.replay_buffers._backend import Backend, Consumption, Epoch, Feature, Options
from rlrs.data.replay_buffers._batches import slice_flags, slice_marks
from rlrs.data.replay_buffers._context import overrides
from rlrs.data.replay_buffers._engine import MAX_BATCH
from rlrs.data.replay_buffers._indexing import stack_lazily
from rlrs.data.replay_buffers._seeds import Seeds
from rlrs.data.replay_buffers._storage import Stateful, Storage, backend_of


class Sampler(Stateful, ABC):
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

    def add(self, index: int) -> None:
        """Called after this handle has written a row."""

    def extend(self, index: torch.Tensor) -> None:
        """Called after this handle has written rows."""

    def mark_update(self, index: Any, *, storage: Storage | None = None) -> None:
        """Called after this handle has changed stored rows."""

    def update_priority(self, index: Any, priority: Any, *, storage: Storage | None = None) -> None:
        """Called with the priorities that the buffer is given."""

    def _empty(self) -> None:
        """Called after the buffer has been emptied."""


class EngineSampler(Sampler):
    """A sampler that the engine runs. Its state is in the table, so every process shares it.

    Its members with an underscore are what ``_assembly`` and ``_sampling`` ask of it.
    """

    #: The nearest class of ours, which ``rlrs.open`` builds.
    _kind: str
    _storage: Storage | None = None
    _epoch: Epoch | None = None
    _seeds: Seeds | None = None
    _beta = 0.0
    #: Those of its buffer, which say what can be drawn.
    _buffer_options: Options | None = None

    def _arguments(self) -> dict[str, Any]:
        """What builds it again, as JSON."""
        return {}

    def _options(self, options: Options) -> Options:
        """With its own way of drawing."""
        return options

    def _needs(self) -> Iterator[Feature]:
        """What it needs of a backend, beyond what its options show."""
        return iter(())

    def _terms(self) -> Any:
        """What a user may change between draws, after which a batch that was drawn ahead would be wrong."""

    def _consumption(self, uses: int | None) -> Consumption | None:
        """How it needs the table to consume, given the buffer's ``consume_after_n_samples``."""
        # A selector follows new rows by their place in the ring.
        return None if uses is None else Consumption(uses, reuses_slots=not self._options(Options()).selector)

    def _links(self) -> dict[str, Any] | None:
        """The keys by which it needs rows linked, if it does."""
        return None

    def _reserve(self, storage: Storage, moves: bool) -> None:
        """Takes what it needs of ``storage``, or raises. This changes nothing that others see."""
        if self._storage is not None and self._storage is not storage and not moves:
            raise ValueError(f"This {type(self).__name__} already samples another storage. Build a new one.")

    def _bind(self, storage: Storage) -> None:
        self._storage = storage

    def _backend(self, storage: Storage) -> Backend:
        if storage is not self._storage:
            self._reserve(storage, False)
            self._bind(storage)
        len(storage)  # It writes the rows that it was built from.
        own = self._buffer_options
        options = dataclasses.replace(own, numpy=False) if own and own.slices else self._options(Options())
        return backend_of(storage, options)

    def can_sample(self, storage: Storage, batch_size: int) -> bool:
        return self._backend(storage).can_draw(positive("batch_size", batch_size, MAX_BATCH))

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, dict[str, Any]]:
        backend, size = self._backend(storage), positive("batch_size", batch_size, MAX_BATCH)
        seed = (self._seeds or Seeds(None)).next()
        drawn = backend.draw(size, seed, self._beta, None, backend.layout, None, False)
        assert drawn is not None
        (rows, info, lengths), slices = drawn, backend.options.slices
        index = info.pop("index")
        rows = (
            stack_lazily(rows, index.shape)
            if slices and (backend.options.own_keys or slices.across)
            else None
        )
        if slices and isinstance(rows, TensorDictBase):
            info |= slice_marks(slices, rows)
        return index, info | slice_flags(slices, lengths, index)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self._arguments().items())})"


def sampler_overrides(sampler: Sampler, *names: str) -> bool:
    """Whether one of these members comes from a class of the user's."""
    if "_kind" in vars(type(sampler)):
        return False
    ours = next((cls for cls in type(sampler).__mro__ if "_kind" in vars(cls)), Sampler)
    return any(overrides(sampler, ours, name) for name in names if hasattr(ours, name))


def is_native(sampler: Sampler) -> bool:
    """Whether the engine chooses its rows."""
    return isinstance(sampler, EngineSampler) and not sampler_overrides(sampler, "sample", "ran_out")

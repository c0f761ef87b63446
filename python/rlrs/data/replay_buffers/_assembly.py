"""Putting a storage, a writer and a sampler together as one backend."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rlrs.data.replay_buffers import _python
from rlrs.data.replay_buffers._backend import Backend, Feature, Options, require
from rlrs.data.replay_buffers._engine import EngineBackend
from rlrs.data.replay_buffers._episodes import Steps, merge_links
from rlrs.data.replay_buffers._storage import Storage, backend_of, is_opened
from rlrs.data.replay_buffers.samplers import RandomSampler, Sampler
from rlrs.data.replay_buffers.samplers._base import Choosing
from rlrs.data.replay_buffers.writers import Writer, written_storage


def build_part(name: str, given: Any, base: type, default: Callable[[], Any]) -> Any:
    """A storage, sampler or writer, from itself or from a function that makes it."""
    part = (
        default() if given is None else given() if callable(given) and not isinstance(given, base) else given
    )
    if not isinstance(part, base):
        raise TypeError(
            f"{name} must be an rlrs {base.__name__}, but got {type(part).__module__}.{type(part).__name__}."
        )
    return part


class Parts(NamedTuple):
    storage: Storage
    writer: Writer
    sampler: Sampler

    def choosing(self) -> Choosing:
        return Choosing(self.sampler, RandomSampler())

    def needs(self, options: Options, steps: Steps, prefetch: int) -> Iterator[Feature]:
        options = self.choosing().options(options)
        wanted = {
            Feature.OWN_PARTS: _python.has_own_methods(*self),
            Feature.SLICES: options.slices,
            Feature.STEPS: steps,
            Feature.NDIM: self.storage.ndim > 1,
            Feature.NUMPY: options.numpy,
            Feature.PREFETCHED_EPOCHS: prefetch and options.epochs,
        }
        return (feature for feature, is_wanted in wanted.items() if is_wanted)

    def agree(
        self, options: Options, steps: Steps, prefetch: int, notes: dict[str, Any], moves: bool
    ) -> None:
        """Settles links and priorities with the storage. Nothing changes if they cannot agree.

        With ``moves``, the writer and the sampler leave the storage that they had.
        """
        storage, writer, choosing = self.storage, self.writer, self.choosing()
        table = backend_of(storage)
        require(self.needs(options, steps, prefetch), table.lacks() | _python.lacks(storage, writer))
        former = written_storage(writer)
        if (
            former is not None
            and former is not storage
            and not moves
            and _python.calls_writer(storage, writer)
        ):
            raise ValueError(f"This {type(writer).__name__} already writes another storage. Build a new one.")
        if options.batch_size is not None:
            choosing.options(options).units(options.batch_size)
        found, wanted = table.settings(), steps.links(choosing.links())
        links = found.links if wanted is None else merge_links(found.links, wanted, found.sealed)
        choosing.reserve(storage, moves)
        # A buffer that has only opened the table must not describe it: its creator may be about to.
        describes = not (json.loads(found.notes) or is_opened(storage))
        settings = dataclasses.replace(
            found, links=links, notes=json.dumps(notes) if describes else found.notes
        )
        if not found.sealed and settings != found and not table.configure(settings) and wanted:
            merge_links(table.settings().links, wanted, True)

    def open(self, options: Options, after: Backend | None) -> Backend:
        """A handle that goes on with the episodes of ``after``."""
        if written_storage(self.writer) is not self.storage:
            self.writer.register_storage(self.storage)
        backend = backend_of(self.storage, self.choosing().options(options), after)
        if isinstance(backend, EngineBackend) and _python.has_own_methods(*self):
            return _python.PythonBackend(backend, *self)
        return backend

"""Putting a storage, a writer and a sampler together as one backend."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rlrs.data.replay_buffers import _python
from rlrs.data.replay_buffers._backend import Backend, Feature, Links, Options, Settings, Unsupported, require
from rlrs.data.replay_buffers._compression import merge_compression
from rlrs.data.replay_buffers._consumption import Use, agree_on_consumption
from rlrs.data.replay_buffers._engine import EngineBackend
from rlrs.data.replay_buffers._episodes import Steps, agree_on_links, require_ends
from rlrs.data.replay_buffers._indexing import KeyPath
from rlrs.data.replay_buffers._seeds import Seeds
from rlrs.data.replay_buffers._storage import Storage, backend_of
from rlrs.data.replay_buffers.samplers import RandomSampler, Sampler
from rlrs.data.replay_buffers.samplers._base import EngineSampler, is_native
from rlrs.data.replay_buffers.storages import storage_notes
from rlrs.data.replay_buffers.writers import Writer, ranking_of


def build_part(name: str, given: Any, base: type, default: Callable[[], Any]) -> Any:
    """A storage, sampler or writer, from itself or from a function that makes it."""
    part = default() if given is None else given
    if callable(part) and not isinstance(part, base):
        part = part()
    if not isinstance(part, base):
        raise TypeError(
            f"{name} must be an rlrs {base.__name__}, but got {type(part).__module__}.{type(part).__name__}."
        )
    return part


class Parts(NamedTuple):
    storage: Storage
    writer: Writer
    sampler: Sampler

    @property
    def chooser(self) -> EngineSampler:
        """The sampler as the engine sees it. One of the user's needs no more of it than a uniform one."""
        return self.sampler if isinstance(self.sampler, EngineSampler) else RandomSampler()

    def notes(self) -> dict[str, Any]:
        """What ``rlrs.open`` builds them again from."""
        sampler = {"class": self.chooser._kind, "arguments": self.chooser._arguments()}
        writer = {"writer": {"track_generations": True}} if self.writer.tracks_generations else {}
        return {"storage": storage_notes(self.storage), "sampler": sampler} | writer

    def needs(self, options: Options, steps: Steps, prefetch: int) -> Iterator[Feature]:
        options = self.chooser._options(options)
        wanted = {
            Feature.OWN_PARTS: _python.has_own_methods(*self),
            Feature.SLICES: options.slices,
            Feature.STEPS: steps,
            Feature.STORE_ONCE: steps.store_once,
            Feature.COMPRESS: options.compress,
            Feature.HINDSIGHT: options.hindsight,
            Feature.NDIM: self.storage.ndim > 1,
            Feature.NUMPY: options.numpy,
            Feature.RANKING: ranking_of(self.writer),
            Feature.CONSUMPTION: self.chooser._consumption(options.uses),
            Feature.PREFETCHED_EPOCHS: prefetch and options.epochs,
        }
        yield from (feature for feature, is_wanted in wanted.items() if is_wanted)
        yield from self.chooser._needs()

    def agree(
        self, options: Options, steps: Steps, prefetch: int, notes: dict[str, Any], moves: bool
    ) -> None:
        """Settles links and priorities with the storage. Nothing changes if they cannot agree.

        With ``moves``, the writer and the sampler leave the storage that they had.
        """
        storage, writer, chooser = self.storage, self.writer, self.chooser
        table = backend_of(storage)
        require(self.needs(options, steps, prefetch), table.lacks() | _python.lacks(storage, writer))
        is_taken = writer._storage is not None and writer._storage is not storage
        if is_taken and not moves and _python.calls_writer(storage, writer):
            raise ValueError(f"This {type(writer).__name__} already writes another storage. Build a new one.")
        if options.batch_size is not None:
            own = chooser._options(options)
            own.units(own.batch_size or options.batch_size)
        chosen = options.hindsight.links(chooser._links()) if options.hindsight else chooser._links()
        found, wanted = table.settings(), steps.links(chosen)
        ranking = self._ranking(found, bool(found.links) or wanted is not None)
        if found.sealed and wanted is not None:
            require_ends(table.fields(False), found.links or Links(**wanted), steps.n_step)
        links, compress = agree_on_links(table, found, wanted), merge_compression(found, options.compress)
        # A buffer that has only opened the table must not describe it: its creator may be about to.
        described = found.notes if json.loads(found.notes) or storage._opened else json.dumps(notes)
        positions = found.positions or (storage.ndim == 2 and not found.sealed)
        settings = dataclasses.replace(
            found, links=links, ranking=ranking, compress=compress, notes=described, positions=positions
        )
        asked = chooser._consumption(options.uses)
        way = is_native(self.sampler), Feature.RECENCY in chooser._needs()
        use = Use(asked, chooser._options(options), wanted is not None, bool(prefetch), *way)
        consumption = agree_on_consumption(settings, use, table.capacity)
        chooser._reserve(storage, moves)
        if consumption != found.consumption:
            settings = dataclasses.replace(settings, consumption=consumption)
        if not found.sealed and settings != found and not table.configure(settings):
            self._ranking(table.settings(), False)
            merge_compression(table.settings(), options.compress)
            agree_on_links(table, dataclasses.replace(table.settings(), sealed=True), wanted)
            agree_on_consumption(dataclasses.replace(table.settings(), sealed=True), use, table.capacity)

    def _ranking(self, found: Settings, is_linked: bool) -> tuple[KeyPath, str] | None:
        """The table's, after this writer has chosen."""
        wanted = ranking_of(self.writer) or found.ranking
        if wanted != found.ranking and (found.sealed or found.ranking):
            kept = "newest rows" if found.ranking is None else f"best rows by {found.ranking}"
            raise ValueError(f"This storage already keeps its {kept}. Give this writer a new storage.")
        clashes = {
            "slices, n_step, frame_stack, store_once or hindsight": is_linked,
            "ndim": self.storage.ndim > 1,
            "max_bytes": found.max_bytes,
        }
        clashes["strategy='recency'"] = Feature.RECENCY in self.chooser._needs()
        for name in (name for name, is_asked in clashes.items() if wanted and is_asked):
            raise Unsupported(f"TensorDictMaxValueWriter replaces rows in any order, so it rules out {name}.")
        return wanted

    def open(self, options: Options, seeds: Seeds, after: Backend | None) -> Backend:
        """Binds the parts, and gives a handle that goes on with the episodes of ``after``."""
        storage, writer, chooser = self.storage, self.writer, self.chooser
        if writer._storage is not storage:
            writer.register_storage(storage)
        rules = backend_of(storage).settings().consumption
        uses, generations = rules.uses if rules else None, writer.tracks_generations
        if (storage.ndim, generations, uses) != (options.ndim, options.generations, options.uses):
            options = dataclasses.replace(options, ndim=storage.ndim, generations=generations, uses=uses)
        options = chooser._options(options)
        if options.hindsight:
            options = dataclasses.replace(options, links=Links(**options.hindsight.links(chooser._links())))
        backend = backend_of(storage, options, after)
        chooser._bind(storage)
        # By itself a sampler only chooses rows.
        own = dataclasses.replace(backend.options, hindsight=None) if options.hindsight else backend.options
        chooser._buffer_options, chooser._seeds = own, None if is_native(self.sampler) else seeds
        if isinstance(backend, EngineBackend) and _python.has_own_methods(*self):
            return _python.PythonBackend(backend, *self)
        return backend

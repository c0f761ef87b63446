"""The backend on a cluster's shards. Slot ``s`` of shard ``k`` has the index ``k * shard_capacity + s``."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import random
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlrs._torch import tree_map
from rlrs.data.replay_buffers._backend import (
    ROWS,
    Backend,
    Counts,
    Drawn,
    Feature,
    Layout,
    Options,
    Outcome,
    Priorities,
    Saved,
    Settings,
)
from rlrs.data.replay_buffers._clocks import clocks_of, streams_of
from rlrs.data.replay_buffers._context import ANY_ROW
from rlrs.data.replay_buffers._engine import Collator, EngineBackend, blank_table
from rlrs.data.replay_buffers._indexing import KeyPath, copy_into, is_batch, reshape, slots_of, trim
from rlrs.data.replay_buffers._objects import split_rows
from rlrs.integrations.ray._cluster import Cluster, shard_directory
from rlrs.integrations.ray._drawing import Draw, ShardedEpoch
from rlrs.integrations.ray._shard import Handle, Part

LACKS = {
    Feature.CONSUMPTION: "is not implemented by RayReplayBuffer. Use a table on one machine.",
    Feature.HINDSIGHT: "cannot be spread over a cluster. Give it a storage of one machine.",
    Feature.OWN_PARTS: "cannot be spread over a cluster. Give RayReplayBuffer rlrs's own classes.",
    Feature.SELECTION: "is not implemented by RayReplayBuffer. Use a table on one machine.",
    Feature.RANKING: "cannot compare rows across a cluster's shards. Use a local buffer.",
    Feature.PREFETCHED_EPOCHS: "is not implemented by RayReplayBuffer. Leave prefetch out.",
}


def _array(values: Any) -> np.ndarray:
    return np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values).reshape(-1)


def _take(rows: Any, positions: np.ndarray) -> Any:
    if isinstance(rows, list):
        return [rows[at] for at in positions]
    at = torch.from_numpy(positions)  # NumPy would take a tensor of one position for a number.
    return tree_map(
        lambda leaf: leaf[positions if isinstance(leaf, np.ndarray) else at], rows, is_leaf=is_batch
    )


class ShardedBackend(Backend):
    def __init__(self, cluster: Cluster, options: Options) -> None:
        self.options, self.capacity = options, cluster.shard_capacity * len(cluster.nodes)
        self.heterogeneous = cluster.settings.heterogeneous
        self.layout = options.layout(self.heterogeneous)
        self._cluster, self._linked = cluster, cluster.settings.links is not None
        self._shard_size = cluster.shard_capacity
        # Rows that may differ cross as a list, and are collated here.
        self._reader: Handle = ("", dataclasses.replace(options, as_list=True))
        self._writer: Handle = (uuid.uuid4().hex, self._reader[1])
        self._collate = Collator(options, self.heterogeneous)
        self._turn = random.SystemRandom().randrange(len(cluster.nodes))
        #: The shard to write to; by default that of this node, or where there is none each in turn.
        self.home: int | None = None

    def lacks(self) -> dict[Feature, str]:
        return super().lacks() | LACKS

    def _all(self, handle: Handle | None, method: str, *arguments: Any) -> dict[int, Any]:
        return self._cluster.ask_all("call", handle, method, *arguments)

    def settings(self) -> Settings:
        return self._cluster.settings

    def configure(self, settings: Settings) -> bool:
        return False

    def __len__(self) -> int:
        return self.counts().rows

    def used(self) -> int:
        states = self._cluster.states()
        return max(
            (at * self._shard_size + state.used for at, state in states.items() if state.used), default=0
        )

    def counts(self) -> Counts:
        each = [state.counts for state in self._cluster.states().values()]
        rows, written, sampled, starved = zip(*each, strict=True)
        return Counts(sum(rows), sum(written), sum(sampled), all(starved))

    def starve(self) -> None:
        self._all(None, "starve")

    def count_sampled(self, rows: int, most: float = np.inf) -> bool:
        """One shard keeps this count, so that two samplers cannot both take the last of the allowance."""
        (keeper, _), *others = self._cluster.states().items()
        most -= sum(state.counts.sampled for _, state in others)
        return self._cluster.write(keeper, "call", None, "count_sampled", rows, most)

    def _destination(self) -> int:
        live = self._cluster.live()
        if self.home is not None:
            if self.home not in live:
                raise ConnectionError(f"Shard {self.home} does not answer. Nothing was written.")
            return self.home
        if self._cluster.local:
            return next(iter(self._cluster.local))
        if not live:
            raise ConnectionError("None of this buffer's shards answers. Nothing was written.")
        # The steps of an episode are linked only within a shard, so they must stay in one.
        first = self._turn if self._linked else self._turn + 1
        self._turn = next((shard for shard in live if shard >= first), live[0])
        if self._linked and self._turn != first:
            # A new name starts new episodes, so that none is continued there over the steps that it missed.
            self._writer = (uuid.uuid4().hex, self._writer[1])
        return self._turn

    def write(self, rows: Any, batch_dims: int, priority: Any, stream: Any, source: int) -> Any:
        shard, links, clocks = self._destination(), self._cluster.settings.links, clocks_of(stream)
        if stream is None and links is not None and links.across:  # Another node gets a copy.
            stream, clocks = streams_of(rows, batch_dims) or (None, None)
        request = self._writer, "write", rows, batch_dims, priority, stream, source, clocks
        return self._cluster.write(shard, "call", *request) + shard * self._shard_size

    def end_episodes(self, streams: list[int] | None, source: int) -> None:
        if self._linked:
            self._all(self._writer, "end_episodes", streams, source)

    def _info(self, columns: dict[str, np.ndarray]) -> dict[str, Any]:
        return (
            columns if self.options.numpy else {key: torch.from_numpy(each) for key, each in columns.items()}
        )

    def _drawer(self, length: int) -> Handle:
        """A shard draws any number of flat slices, and leaves it to this handle to drop a short batch."""
        options = self._reader[1]
        if (slices := options.slices) is not None:
            pad = slices.pad or slices.batch_time
            slices = dataclasses.replace(slices, num_slices=None, slice_len=length, pad=pad, batch_time=False)
        epochs = options.epochs and dataclasses.replace(options.epochs, drop_last=False)
        return "", dataclasses.replace(options, slices=slices, epochs=epochs, batch_size=None)

    def can_draw(self, size: int) -> bool:
        length, epochs = size // self.options.units(size), self.options.epochs
        if epochs and epochs.drop_last and len(self) < size // length:
            return False
        return any(self._all(self._drawer(length), "can_draw", length).values())

    def draw(
        self, size: int, seed: int, beta: float, epoch: Any, layout: Layout | None, out: Any, count: bool
    ) -> Drawn | None:
        units, epochs, slices = self.options.units(size), self.options.epochs, self.options.slices
        timed = slices is not None and slices.batch_time
        if timed and layout not in (None, ROWS):
            raise NotImplementedError(
                "RayReplayBuffer collates flat slices. Leave out layout or output_layout."
            )
        length, generator = size // units, np.random.default_rng(seed)
        draw = Draw(self._cluster, self._drawer(length), units, length, beta, count, generator)
        parts = draw.of_epoch(epoch, epochs.shuffle, epochs.drop_last) if epochs else draw.with_replacement()
        if parts is None:
            return None
        for shard, part in parts:
            part.info["index"] = part.info["index"] + shard * self._shard_size
        order, lengths = self._order([part for _, part in parts], draw)
        columns = {
            key: np.concatenate([part.info[key] for _, part in parts])[order] for key in parts[0][1].info
        }
        rows = self._collate(
            [part.rows for _, part in parts], order, layout, None if slices else out, keep=True
        )
        if timed:
            columns = reshape(columns, (-1, length))
            rows = rows if type(rows) is list else reshape(rows, columns["index"].shape)
        if slices and out is not None:
            copy_into(trim(out, len(columns["index"])), rows)
        return rows, self._info(columns), lengths

    def _order(self, parts: list[Part], draw: Draw) -> tuple[np.ndarray, list[int] | None]:
        """The shards' rows with their units shuffled, and the lengths of the slices in that order."""
        epochs, slices = self.options.epochs, draw.handle[1].slices
        units = sum(len(part.lengths or part.info["index"]) for part in parts)
        order = draw.random.permutation(units) if epochs is None or epochs.shuffle else np.arange(units)
        if slices is None:
            return order, None
        lengths = np.concatenate([part.lengths or [] for part in parts])
        sizes = np.full(units, draw.length) if slices.pad else lengths
        moved = (sizes.cumsum() - sizes)[order] - (sizes[order].cumsum() - sizes[order])
        return np.arange(sizes.sum()) + moved.repeat(sizes[order]), lengths[order].tolist()

    def new_epoch(self, is_first: bool) -> ShardedEpoch:
        return ShardedEpoch(self._cluster)

    def _route(self, index: np.ndarray) -> tuple[dict[int, np.ndarray], np.ndarray]:
        """The positions in ``index`` that belong to each shard, and each position's slot there."""
        outside = index[(index < 0) | (index >= self.capacity)]
        if outside.size:
            raise IndexError(f"Index {outside[0]} is not among the {self.capacity} slots of this buffer.")
        shards, slots = np.divmod(index, self._shard_size)
        return {int(shard): np.flatnonzero(shards == shard) for shard in np.unique(shards)}, slots

    def _require_used(self, routes: dict[int, np.ndarray], slots: np.ndarray, lost_too: bool) -> None:
        states = self._cluster.states()
        for shard, positions in routes.items():
            last = slots[positions].max()
            if last >= states[shard].used if shard in states else lost_too:
                index = shard * self._shard_size + last
                raise IndexError(f"Index {index} names no row of shard {shard}. Nothing was changed.")

    def slots(self, index: Any) -> tuple[np.ndarray, bool]:
        if isinstance(index, tuple) and len(index) > 1 and self.options.ndim == 2:
            raise IndexError("rb[env, time] needs one table, and these rows are on shards. Use flat indices.")
        return super().slots(index)

    def read(self, slots: Any, skip: bool, layout: Layout | None, only: KeyPath | None = None) -> Drawn:
        index = slots
        routes, slots = self._route(index.reshape(-1))
        answers = self._cluster.ask(
            {shard: ("read", self._reader, slots[at], skip, only) for shard, at in routes.items()}
        )
        if not skip and len(answers) < len(routes):
            raise IndexError(
                f"These rows are on shards {sorted(routes.keys() - answers)}, which do not answer."
            )
        found = {shard: answer for shard, answer in answers.items() if answer is not None}
        if not found:
            return [], self._info({"index": np.zeros(0, np.int64)}), None
        indices = np.concatenate([at + shard * self._shard_size for shard, (_, at) in found.items()])
        ascending = np.argsort(indices)
        order = ascending[indices[ascending].searchsorted(index[np.isin(index, indices)])]
        rows = self._collate([part for part, _ in found.values()], order, layout, None, keep=False)
        return rows, self._info({"index": indices[order]}), None

    def set(self, index: Any, rows: Any) -> None:
        """It cannot append, since the next slot depends on the shard that is written to."""
        used = self.used()
        slots = slots_of(index, used)[0]
        if not (slots < used).any():
            raise IndexError(f"No row is stored at {index!r}. Write new rows with add or extend.")
        self.rewrite(slots, rows, slots.ndim)

    def rewrite(self, slots: np.ndarray, rows: Any, batch_dims: int, generation: Any = None) -> None:
        routes, slots = self._route(slots.reshape(-1))
        self._require_used(routes, slots, lost_too=True)
        generation = np.full(len(slots), ANY_ROW) if generation is None else generation
        if len(routes) > 1:
            flat = batch_dims == 1 and (isinstance(rows, list) or is_batch(rows))
            rows, batch_dims = rows if flat else split_rows(rows, batch_dims)[0], 1
            if len(rows) != len(slots):
                raise ValueError(f"Got {len(rows)} rows for {len(slots)} indices. Nothing was changed.")
        parts = {shard: _take(rows, at) if len(routes) > 1 else rows for shard, at in routes.items()}
        # Only a shard can tell whether it takes its part. If one does not, those before it are put back.
        with contextlib.ExitStack() as undo:
            for shard, at in routes.items():
                read = ("read", self._reader, slots[at], False, None)
                before = None if shard == max(routes) else self._cluster.write(shard, *read)[0]
                self._rewrite(shard, slots[at], parts[shard], batch_dims, generation[at])
                if before is not None:
                    undo.callback(self._rewrite, shard, slots[at], before, 1, generation[at])
            undo.pop_all()

    def _rewrite(self, shard: int, slots: np.ndarray, rows: Any, batch_dims: int, generation: Any) -> None:
        self._cluster.write(shard, "call", self._reader, "rewrite", slots, rows, batch_dims, generation)

    def patch(
        self, slots: Any, generation: Any, rows: Any, version: tuple[KeyPath, bool] | None
    ) -> np.ndarray:
        """Rows on a lost shard count as stale. Shards of fixed rows all check their part first."""
        routes, slots = self._route(_array(slots))
        if generation is None:
            self._require_used(routes, slots, lost_too=True)
        generation = np.full(len(slots), ANY_ROW) if generation is None else _array(generation)
        if generation.size != slots.size:
            raise ValueError(f"There must be one generation for each of the {slots.size} indices.")
        outcomes = np.full(len(slots), Outcome.STALE, np.uint8)
        for meant in [np.full(len(slots), -1)] * (len(routes) > 1) + [generation]:
            parts = {shard: (slots[at], meant[at], _take(rows, at), version) for shard, at in routes.items()}
            requests = {shard: ("call", self._reader, "patch", *part) for shard, part in parts.items()}
            for shard, answer in self._cluster.ask(requests).items():
                outcomes[routes[shard]] = answer
        return outcomes

    def generations(self, slots: np.ndarray) -> np.ndarray:
        (routes, own), found = self._route(slots), np.full(len(slots), -1)
        requests = {shard: ("call", None, "generations", own[at]) for shard, at in routes.items()}
        for shard, answer in self._cluster.ask(requests).items():
            found[routes[shard]] = answer
        return found

    def fields(self, scan: bool) -> dict[KeyPath, str]:
        return {path: form for own in self._all(None, "fields", scan).values() for path, form in own.items()}

    def own_stats(self) -> dict[str, Any]:
        each = list(self._all(None, "own_stats").values())
        return {name: sum(own[name] for own in each) for name in (each[0] if each else ())}

    def priorities(self) -> Priorities | None:
        known = [state.priorities for state in self._cluster.states().values() if state.priorities]
        if not known:
            return None
        least = min((each.least for each in known if each.least is not None), default=None)
        greatest = max((each.greatest for each in known if each.greatest is not None), default=None)
        return known[0]._replace(mass=math.fsum(each.mass for each in known), least=least, greatest=greatest)

    def all_priorities(self) -> np.ndarray:
        parts = {
            at * self._shard_size: part for at, part in self._all(None, "all_priorities").items() if part.size
        }
        end = max((start + part.size for start, part in parts.items()), default=0)
        joined = np.full(end, np.nan, np.float32)
        for start, part in parts.items():
            joined[start : start + part.size] = part
        return joined

    def prioritize(self, alpha: float, eps: float) -> None:
        """A table here refuses first what any shard would."""
        if (known := self.priorities()) is not None and known.greatest is not None:
            trial = EngineBackend(blank_table(1), Options())
            trial.prioritize(alpha, eps)
            trial.port.check_priorities(known.greatest, 1)
        self._all(None, "prioritize", alpha, eps)

    def default_priority(self) -> float:
        return max(self._all(self._reader, "default_priority").values())

    @functools.cached_property
    def _checker(self) -> EngineBackend:
        return EngineBackend(blank_table(1), Options(priorities=self.options.priorities))

    def update_priority(self, index: Any, priority: Any, generation: Any) -> None:
        """It is checked before any shard is told. Updates for a lost shard are dropped with its rows."""
        if not (index := _array(index)).size:
            return
        if index.dtype.kind not in "iu":
            raise TypeError(f"index must hold integers, but got {index.dtype}. No priority was changed.")
        priority = self._checker.port.check_priorities(priority, index.size)
        routes, slots = self._route(index.astype(np.int64))
        if generation is None:
            self._require_used(routes, slots, lost_too=False)
        elif (generation := _array(generation)).size != index.size:
            raise ValueError(f"There must be one generation for each of the {index.size} indices.")
        request, columns = ("update_priority", float(priority.max())), (slots, priority, generation)
        self._cluster.ask(
            {shard: (*request, *(c if c is None else c[at] for c in columns)) for shard, at in routes.items()}
        )

    def clear(self, counts: bool) -> None:
        self._all(None, "clear", counts)

    def flush(self) -> None:
        self._all(None, "flush")

    def _directories(self, directory: Path | None) -> list[Path | None]:
        shards = range(len(self._cluster.nodes))
        return [directory and shard_directory(directory.absolute(), at) for at in shards]

    def save(self, directory: Path | None, notes: str | None) -> Any:
        return self._cluster.on_checkpoint("save", self._directories(directory), notes)

    def open_saved(self, source: Any) -> Saved:
        """Every shard has found its part whole before any loads."""
        count = len(self._cluster.nodes)
        if isinstance(source, Path) and not shard_directory(source, count).exists():
            source = self._directories(source)
        if not isinstance(source, list) or len(source) != count:
            raise ValueError(f"The checkpoint has more shards than this buffer's {count}, or fewer.")
        settings, pickles, paths = zip(*self._cluster.on_checkpoint("check", source), strict=True)
        linked = next((each for each in settings if each.links), settings[0])
        return Saved(
            linked,
            any(pickles),
            max(paths, key=len),
            lambda _: self._cluster.on_checkpoint("restore", source),
        )

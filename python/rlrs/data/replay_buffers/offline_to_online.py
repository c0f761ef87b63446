"""Going on from recorded data: a share of it in every batch, or a copy of it in the buffer."""

from __future__ import annotations

import math
import secrets
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from rlrs._arguments import positive
from rlrs.data.replay_buffers._backend import Links, Unsupported
from rlrs.data.replay_buffers._buffer import ReplayBuffer, backend_under
from rlrs.data.replay_buffers._clocks import COPYING
from rlrs.data.replay_buffers._context import holding
from rlrs.data.replay_buffers._engine import EngineBackend
from rlrs.data.replay_buffers._ensemble_parts import StorageEnsemble
from rlrs.data.replay_buffers._episodes import writing_as
from rlrs.data.replay_buffers._indexing import Key
from rlrs.data.replay_buffers._member import Member
from rlrs.data.replay_buffers._mixed import MemberSampler
from rlrs.data.replay_buffers._mixture import Mixture, require_member
from rlrs.data.replay_buffers._presets import TensorDictReplayBuffer
from rlrs.data.replay_buffers._storage import Storage
from rlrs.data.replay_buffers._transforms import Transform
from rlrs.data.replay_buffers.storages import LazyTensorStorage
from rlrs.data.replay_buffers.writers import TensorDictRoundRobinWriter, Writer

__all__ = ["OfflineToOnlineReplayBuffer", "prefill_replay_buffer"]

_OFFLINE, _ONLINE = 0, 1
# An online buffer that holds this many batches, and still cannot give one, probably never will.
_PATIENCE = 100


def _dataset(name: str, dataset: Any) -> ReplayBuffer:
    if isinstance(dataset, str):
        raise NotImplementedError(
            f"{name} must be a buffer, but got the name {dataset!r}. Load the data first, as with "
            "rlrs.integrations.minari.load_replay_buffer."
        )
    return require_member(name, dataset)


class _Split(MemberSampler):
    """The offline rows of a batch, and then the online ones."""

    stacks = False

    def __init__(self, fraction: float) -> None:
        self.first = self.fraction = fraction
        self._has_warned = False

    def state_dict(self) -> dict[str, Any]:
        return {"first": self.first, "fraction": self.fraction}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.first, self.fraction = state_dict["first"], state_dict["fraction"]

    def check(self, members: Sequence[Member], size: int | None) -> None:
        for member in members:
            if (slices := member.options.slices) and slices.slice_len is None:
                raise Unsupported(
                    f"With num_slices, the length of the slices of {member.name} would follow its share of "
                    "the batch. Give its sampler slice_len."
                )
            if size is not None:
                member.options.units(size)

    def is_ready(self, members: Sequence[Member], size: int) -> bool:
        return all(members[number].can_draw(rows) for number, rows in self.shares(members, size, 0))

    def shares(self, members: Sequence[Member], size: int, seed: int) -> list[tuple[int, int]]:
        self.check(members, size)
        unit = math.lcm(*[each.options.slices.slice_len or 1 for each in members if each.options.slices])
        offline = round(self.fraction * size / unit) * unit
        if offline == size or not self._has_begun(members[_ONLINE], size - offline):
            return [(_OFFLINE, size)]
        return [(_OFFLINE, offline), (_ONLINE, size - offline)] if offline else [(_ONLINE, size)]

    def _has_begun(self, online: Member, rows: int) -> bool:
        """A queue or a rate limit that has once had rows is waited for. Any other buffer must be ready."""
        if online.can_draw(rows) or (
            not online.is_repeatable and backend_under(online.buffer).counts().sampled
        ):
            return True
        stored = len(online.buffer)
        if stored >= min(_PATIENCE * rows, online.buffer.storage.max_size) and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The online buffer holds {stored} rows but cannot give {rows}, so batches are all offline. "
                f"rb.online_buffer.sample({rows}) says why.",
                stacklevel=2,
            )
        return False


class OfflineToOnlineReplayBuffer(Mixture):
    """Draws ``round(offline_fraction * batch_size)`` rows from a dataset, and the rest from what is written.

    A batch is flat, with the offline rows first, and all offline until the online buffer is ready.
    ``("index", "buffer_ids")`` is 0 for an offline row and 1 for an online one, and updates go back there.

    Args:
        offline_dataset: a buffer of recorded rows.
        online_storage: where written rows live.
        online_capacity: the size of a ``LazyTensorStorage`` for them.
        online_buffer: a whole buffer for them, such as a prioritized one. Give one of these three.
        offline_fraction: between 0 and 1. With slices, the share is rounded to whole ones.
        batch_size: the rows in a batch, unless ``sample`` is told otherwise.
        transform: applied to the whole batch, after each buffer's own. It never sees what is written.
        generator: the source of seeds, for both buffers' draws.
        exclude_keys: entries to leave out of batches, such as the policy's outputs, which a dataset lacks.
    """

    _kind = "OfflineToOnlineReplayBuffer"

    def __init__(
        self,
        offline_dataset: ReplayBuffer,
        *,
        online_storage: Storage | None = None,
        online_capacity: int | None = None,
        offline_fraction: float = 0.5,
        batch_size: int | None = None,
        transform: Transform | None = None,
        online_buffer: ReplayBuffer | None = None,
        generator: torch.Generator | None = None,
        exclude_keys: Iterable[Key] = (),
    ) -> None:
        offline = _dataset("offline_dataset", offline_dataset)
        if sum(each is not None for each in (online_storage, online_capacity, online_buffer)) != 1:
            raise ValueError("Give exactly one of online_storage, online_capacity and online_buffer.")
        if not 0 < offline_fraction < 1:
            raise ValueError(f"offline_fraction must be above 0 and below 1, but got {offline_fraction!r}.")
        if online_capacity is not None:
            online_storage = LazyTensorStorage(
                positive("online_capacity", online_capacity), device=offline.storage.device
            )
        if online_buffer is None:
            online_buffer = TensorDictReplayBuffer(
                storage=online_storage,
                writer=TensorDictRoundRobinWriter(track_generations=True),
                output="numpy" if backend_under(offline).options.numpy else "torch",
            )
        online = require_member("online_buffer", online_buffer)
        if online.storage is offline.storage:
            raise ValueError("The online rows need a storage of their own: they would overwrite the dataset.")
        super().__init__(
            {"the offline buffer": offline, "the online buffer": online},
            exclude_keys,
            storage=StorageEnsemble(offline.storage, online.storage),
            sampler=_Split(float(offline_fraction)),
            batch_size=batch_size,
            transform=transform,
            generator=generator,
        )

    @property
    def offline_buffer(self) -> ReplayBuffer:
        return self._members[_OFFLINE].buffer

    @property
    def online_buffer(self) -> ReplayBuffer:
        return self._members[_ONLINE].buffer

    @property
    def offline_fraction(self) -> float:
        """As ``anneal`` has left it."""
        return self._sampler.fraction

    def anneal(self, step: int, total_steps: int) -> None:
        """Moves this handle's ``offline_fraction`` on the line from its first value, at step 0, to zero."""
        if not (step >= 0 and total_steps > 0):
            raise ValueError(
                f"anneal needs step >= 0 and total_steps > 0, but got {step!r} and {total_steps!r}."
            )
        self._sampler.fraction = self._sampler.first * max(0.0, 1 - float(step) / float(total_steps))

    # To a writer, such as a collector, it is the online buffer.
    @property
    def storage(self) -> Storage:
        return self.online_buffer.storage

    @property
    def writer(self) -> Writer:
        return self.online_buffer.writer

    @property
    def write_count(self) -> int:
        """The online rows written by all processes."""
        return self.online_buffer.write_count

    def add(self, data: Any, **options: Any) -> Any:
        """The online buffer's ``add``."""
        return self.online_buffer.add(data, **options)

    def extend(self, data: Any, *, timeout: float | None = None, **options: Any) -> Any:
        """The online buffer's ``extend``."""
        if timeout is not None:
            options["timeout"] = timeout
        return self.online_buffer.extend(data, **options)

    def stats(self) -> dict[str, Any]:
        sizes = {"offline_size": len(self.offline_buffer), "online_size": len(self.online_buffer)}
        return (
            super().stats()
            | sizes
            | {"write_count": self.write_count, "offline_fraction": self.offline_fraction}
        )

    def _written(self) -> list[Member]:
        return [self._members[_ONLINE]]

    def insert_transform(self, index: int, transform: Transform, *, invert: bool = False) -> ReplayBuffer:
        if invert:
            self._refuse("transform what is written")
        return super().insert_transform(index, transform)

    def __getitem__(self, index: Any) -> NoReturn:
        self._refuse("be indexed, as a slot is in its offline_buffer or in its online_buffer")

    def __repr__(self) -> str:
        sizes = f"offline={len(self.offline_buffer)} rows, online={len(self.online_buffer)} rows"
        settings = f"offline_fraction={self.offline_fraction:.3g}, batch_size={self.batch_size}"
        return f"{type(self).__name__}({sizes}, {settings})"


def _places(source: ReplayBuffer, links: Links | None) -> torch.Tensor | None:
    """Each slot's stream and step there, by the links that the rows have or decide, if that can be known."""
    table = backend_under(source)
    if links is None or not isinstance(table, EngineBackend):
        return None
    if links.across and not (table.settings().links or Links()).across:
        return None
    return torch.from_numpy(table.table.places_in_episodes(links)).view(-1, 2)


def prefill_replay_buffer(
    rb: ReplayBuffer, dataset: ReplayBuffer, n_samples: int | None = None, chunk_size: int = 1000
) -> ReplayBuffer:
    """Copies a dataset's rows into ``rb``, each once and oldest first, and returns ``rb``.

    Args:
        n_samples: copy at most this many. They are a random choice, or the oldest if ``rb`` links episodes.
        chunk_size: the rows in one write.
    """
    source, chunk_size = _dataset("dataset", dataset), positive("chunk_size", chunk_size)
    target = rb.online_buffer if isinstance(rb, OfflineToOnlineReplayBuffer) else require_member("rb", rb)
    laps = backend_under(source).generations(np.arange(len(source.storage)))
    order = torch.from_numpy(laps.argsort(kind="stable")[(laps < 0).sum() :])
    count = len(order) if n_samples is None else n_samples and positive("n_samples", n_samples)
    links = backend_under(target).settings().links
    if count < len(order):
        order = order[:count] if links else order[torch.randperm(len(order))[:count].sort().values]
    places = _places(source, links)
    # They continue no episode of the caller's, and none of the caller's continues theirs.
    with writing_as(secrets.randbits(63) + 1):
        for slots in order.split(chunk_size) if len(order) else ():
            rows, ndim = source[slots], target.storage.ndim
            rows = rows if ndim == 1 else rows.reshape(*[1] * (ndim - 1), -1)
            if places is None:
                target.extend(rows)
                continue
            if (backend_under(source).generations(slots.numpy()) != laps[slots.numpy()]).any():
                raise RuntimeError(
                    "The dataset's rows were overwritten while they were copied, and only the earlier ones "
                    "are in rb. Stop the dataset's writers first."
                )
            streams, steps = places[slots].T.contiguous()
            with holding(COPYING, (streams, steps)):
                target.extend(rows, stream=streams)
        target.end_episode()
    return rb

"""Samplers that use their rows up. That belongs to the table, so every process and handle takes part."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from rlrs._arguments import positive
from rlrs.data.replay_buffers._backend import Backend, Consumption, Options, Queueing
from rlrs.data.replay_buffers._consumption import check_uses
from rlrs.data.replay_buffers._engine import Cutoff
from rlrs.data.replay_buffers._indexing import Key, as_key, as_path
from rlrs.data.replay_buffers._storage import Storage, backend_of
from rlrs.data.replay_buffers.samplers._base import EngineSampler
from rlrs.data.replay_buffers.samplers._selecting import _limit, _whole


class _Consuming(EngineSampler):
    def _backend(self, storage: Storage) -> Backend:
        if backend_of(storage).settings().consumption is None:
            raise ValueError(
                f"A {type(self).__name__} needs a storage that counts its rows' uses. Give both to a buffer "
                "before the first write."
            )
        return super()._backend(storage)

    @property
    def ran_out(self) -> bool:
        """Whether every row that has been written is used up."""
        backend = None if self._storage is None else backend_of(self._storage)
        return backend is not None and backend.used() > 0 and len(backend) == 0


class ConsumingSampler(_Consuming):
    """Draws uniformly among the rows that have uses left, none twice in a batch, which may come short.

    ``len(rb)`` counts those rows. New rows take the slots of used-up ones first.

    Args:
        max_sample_count: how many batches a row is in before it is used up.
    """

    _kind = "ConsumingSampler"

    def __init__(self, max_sample_count: int = 1) -> None:
        self._uses = check_uses("max_sample_count", max_sample_count)

    @property
    def max_sample_count(self) -> int:
        return self._uses

    def _arguments(self) -> dict[str, Any]:
        return {"max_sample_count": self._uses}

    def _consumption(self, uses: int | None) -> Consumption:
        if uses not in (None, self._uses):
            raise ValueError(
                f"consume_after_n_samples is {uses}, which conflicts with the sampler's max_sample_count, "
                f"{self._uses}. Give one of the two."
            )
        return Consumption(self._uses, reuses_slots=True)


class QueueSampler(_Consuming):
    """Gives each row once, oldest first. Writers wait for room, and never overwrite an unread row.

    ``sample()`` gives what there is, up to a batch. With ``wait=True`` it waits for a whole batch, and gives
    a short one only when the timeout has passed or writers cannot go on before those rows have gone.

    Args:
        group_key: give only whole groups: ``group_size`` rows that have one value here, side by side.
        group_size: the rows in a group. The batch size counts rows, and must be a multiple of it.
        max_staleness: skip a row, with its group, if its version is more than this behind
            ``consumer_version``. -1 or None for no limit.
        version_key: where a row has the version of the policy that made it.
    """

    _kind = "QueueSampler"

    def __init__(
        self,
        *,
        group_key: Key | None = None,
        group_size: int | None = None,
        max_staleness: int | None = -1,
        version_key: Key = "policy_version",
    ) -> None:
        if (group_key is None) != (group_size is None):
            raise TypeError(f"Give both group_key and group_size, but got {group_key!r} and {group_size!r}.")
        self._group_key = None if group_key is None else as_key(group_key)
        self._group_size = None if group_size is None else positive("group_size", group_size)
        self._version_key, self._cutoff, self._consumer_version = as_key(version_key), Cutoff(), 0
        self.max_staleness = max_staleness

    @property
    def group_key(self) -> Key | None:
        return self._group_key

    @property
    def group_size(self) -> int | None:
        return self._group_size

    @property
    def version_key(self) -> Key:
        return self._version_key

    @property
    def max_staleness(self) -> int:
        return self._max_staleness

    @max_staleness.setter
    def max_staleness(self, value: int | None) -> None:
        if (limit := _limit(value)) < -1:
            raise ValueError(f"max_staleness must be 0 or more, or -1 for no limit, but got {value!r}.")
        self._max_staleness = limit
        self.consumer_version = self._consumer_version

    @property
    def consumer_version(self) -> int:
        """The version of the policy that is learning. It belongs to this handle, in this process."""
        return self._consumer_version

    @consumer_version.setter
    def consumer_version(self, value: int) -> None:
        self._consumer_version = version = _whole("consumer_version", value)
        self._cutoff.set(version - self._max_staleness if self._max_staleness >= 0 else -math.inf)

    def increment_consumer_version(self) -> None:
        self.consumer_version += 1

    def state_dict(self) -> dict[str, Any]:
        return {"consumer_version": self._consumer_version}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.consumer_version = state_dict.get("consumer_version", self._consumer_version)

    def _arguments(self) -> dict[str, Any]:
        names = "group_key", "group_size", "max_staleness", "version_key"
        return {name: getattr(self, name) for name in names}

    def _options(self, options: Options) -> Options:
        queue = Queueing(as_path(self._version_key), self._cutoff, self._group_size or 1)
        return dataclasses.replace(options, queue=queue)

    def _consumption(self, uses: int | None) -> Consumption:
        if uses not in (None, 1):
            raise ValueError(f"A QueueSampler gives each row once, but consume_after_n_samples is {uses}.")
        key = None if self._group_key is None else as_path(self._group_key)
        return Consumption(1, key is not None, is_queue=True, group_key=key, group_size=self._group_size or 1)

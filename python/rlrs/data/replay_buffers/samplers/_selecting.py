"""Samplers that choose rows by what they hold: by their group, or by their policy's version."""

from __future__ import annotations

import dataclasses
import functools
import operator
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from rlrs._arguments import positive
from rlrs.data.replay_buffers._backend import Backend, Feature, Options, require
from rlrs.data.replay_buffers._context import CHOICES
from rlrs.data.replay_buffers._engine import MAX_BATCH, Choice, EngineBackend, Selector
from rlrs.data.replay_buffers._indexing import Key, as_key, as_path
from rlrs.data.replay_buffers._seeds import Seeds
from rlrs.data.replay_buffers._storage import Storage, backend_of, keeps_own_rows
from rlrs.data.replay_buffers.samplers._base import EngineSampler

_STRATEGIES = ("random", "recency", "reward", "variance")
#: In a table's notes, for a function of the user's.
_NOT_STORED = "not stored"


class SelectingSampler(EngineSampler):
    """It has an index of the rows in this process's memory, which the engine keeps up to date."""

    @abstractmethod
    def _new_selector(self) -> Selector: ...

    @functools.cached_property
    def _selector(self) -> Selector:
        return self._new_selector()

    def __getstate__(self) -> dict[str, Any]:
        # A copy builds its own index, and its buffer gives it the options again.
        return {
            name: each for name, each in vars(self).items() if name not in ("_selector", "_buffer_options")
        }

    def _options(self, options: Options) -> Options:
        return dataclasses.replace(super()._options(options), selector=self._selector)

    def _needs(self) -> Iterator[Feature]:
        yield Feature.SELECTION

    def _bind(self, storage: Storage) -> None:
        if storage is not self._storage:
            self._selector.forget()
        super()._bind(storage)

    def _backend(self, storage: Storage) -> Backend:
        if keeps_own_rows(storage):
            require(self._needs(), {Feature.SELECTION: "needs rows in a table. Use one of rlrs's storages."})
        backend = super()._backend(storage)
        return backend if self._buffer_options is None else backend_of(storage, self._buffer_options)

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, dict[str, Any]]:
        backend, size = self._backend(storage), positive("batch_size", batch_size, MAX_BATCH)
        assert isinstance(backend, EngineBackend)
        choice = Choice(backend.table, backend.options, size, (self._seeds or Seeds(None)).next())
        if (choices := CHOICES.get()) is not None:
            choices.append(choice)
        stalenesses = choice.stalenesses()
        info = {} if stalenesses is None else {"staleness": torch.from_numpy(stalenesses)}
        return torch.from_numpy(choice.slots()), info


class PromptGroupSampler(SelectingSampler):
    """Draws groups of rows that have the same value at ``group_key``, one group after another in the batch.

    Every group is as likely as any other, whatever its size. Where there are too few groups, or a group has
    too few rows, the batch has them all and is completed with replacement; that warns once.

    Args:
        num_groups: the groups in a batch. Give this or ``samples_per_group``; the batch size gives the other.
        samples_per_group: the rows of each group.
        group_key: holds a number, a tensor or a string.
        strategy: which rows a group gives: any (``"random"``), the newest (``"recency"``), those of the
            highest rewards (``"reward"``), or those whose rewards vary most (``"variance"``).
        reward_key: for the last two strategies. A row's reward is the mean of what it has there.
        cache_groups: has no effect, since the index follows every write and update.
    """

    _kind = "PromptGroupSampler"

    def __init__(
        self,
        *,
        num_groups: int | None = None,
        samples_per_group: int | None = None,
        group_key: Key = "query",
        strategy: str = "random",
        reward_key: Key = ("next", "reward"),
        cache_groups: bool = True,
    ) -> None:
        if (num_groups is None) == (samples_per_group is None):
            raise TypeError(
                f"Give either num_groups or samples_per_group, and the batch size decides the other. "
                f"Got {num_groups!r} and {samples_per_group!r}."
            )
        if not isinstance(strategy, str) or strategy.lower() not in _STRATEGIES:
            raise ValueError(f"strategy must be one of {_STRATEGIES}, but got {strategy!r}.")
        self._side = "num_groups" if samples_per_group is None else "samples_per_group"
        self._count = positive(self._side, samples_per_group if num_groups is None else num_groups, MAX_BATCH)
        self._group_key, self._reward_key = as_key(group_key), as_key(reward_key)
        self._strategy, self.cache_groups = strategy.lower(), bool(cache_groups)

    @property
    def num_groups(self) -> int | None:
        return self._count if self._side == "num_groups" else None

    @property
    def samples_per_group(self) -> int | None:
        return self._count if self._side == "samples_per_group" else None

    @property
    def group_key(self) -> Key:
        return self._group_key

    @property
    def strategy(self) -> str:
        return self._strategy

    @property
    def reward_key(self) -> Key:
        return self._reward_key

    def _arguments(self) -> dict[str, Any]:
        keys = {"group_key": self._group_key, "strategy": self._strategy, "reward_key": self._reward_key}
        return super()._arguments() | {self._side: self._count} | keys

    def _new_selector(self) -> Selector:
        group, reward = as_path(self._group_key), as_path(self._reward_key)
        return Selector.of_groups(group, self._count, self.num_groups is None, self._strategy, reward)

    def _options(self, options: Options) -> Options:
        if (size := options.batch_size) and size % self._count:
            raise ValueError(f"The batch size, {size}, must be a multiple of {self._side}, {self._count}.")
        return super()._options(options)

    def _needs(self) -> Iterator[Feature]:
        yield from super()._needs()
        if self._strategy == "recency":
            yield Feature.RECENCY


def _whole(name: str, value: Any) -> int:
    number: Any = value.item() if isinstance(value, (torch.Tensor, np.ndarray, np.generic)) else value
    try:
        number = int(number) if isinstance(number, float) and number.is_integer() else operator.index(number)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, but got {value!r}.") from None
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{name} must fit an int64, but got {value!r}.")
    return number


def _limit(max_staleness: Any) -> int:
    return -1 if max_staleness in (None, np.inf) else _whole("max_staleness", max_staleness)


def _weights(sampler: weakref.ref[StalenessAwareSampler], stalenesses: np.ndarray) -> np.ndarray:
    """The engine has only a weak reference, since the garbage collector could not see a cycle through it."""
    function = getattr(sampler(), "_weight_fn", None)
    if not callable(function):
        raise ValueError(
            "This table's sampler had a staleness_weight_fn, and a table stores no code. "
            "To sample it, pass sampler=StalenessAwareSampler(...) to rlrs.open."
        )
    with torch.no_grad():
        weights = function(torch.from_numpy(stalenesses))
    try:
        return torch.as_tensor(weights, dtype=torch.float64).detach().cpu().reshape(-1).numpy()
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"staleness_weight_fn must return a tensor of weights, but gave {weights!r}."
        ) from None


class StalenessAwareSampler(SelectingSampler):
    """Draws fresh rows more often, and stale ones never. ``staleness = consumer_version - row[version_key]``.

    A batch has no row twice, unless there are too few rows for that. Its info has each row's ``staleness``.
    Set ``consumer_version`` whenever the policy changes.

    Args:
        max_staleness: the greatest staleness that is drawn, or -1 for no limit.
        staleness_weight_fn: gives the weights of a float32 tensor of stalenesses; by default
            ``1 / (staleness + 1)``. Each draw calls it with the distinct stalenesses within the limit.
        version_key: holds the version of the policy that made the row.
    """

    _kind = "StalenessAwareSampler"

    def __init__(
        self,
        max_staleness: int | None = -1,
        staleness_weight_fn: Callable[[torch.Tensor], Any] | None = None,
        version_key: Key = "policy_version",
    ) -> None:
        if not (
            staleness_weight_fn is None or callable(staleness_weight_fn) or staleness_weight_fn == _NOT_STORED
        ):
            raise TypeError(f"staleness_weight_fn must be a function, but got {staleness_weight_fn!r}.")
        self._weight_fn, self._version_key = staleness_weight_fn, as_key(version_key)
        self._set(0, max_staleness)

    def _set(self, consumer_version: Any, max_staleness: Any) -> None:
        limit = _limit(max_staleness)
        self._consumer_version, self._max_staleness = _whole("consumer_version", consumer_version), limit
        self._inform(self._selector)

    def _inform(self, selector: Selector) -> Selector:
        selector.set_freshness(
            self._consumer_version, None if self._max_staleness < 0 else self._max_staleness
        )
        return selector

    @property
    def consumer_version(self) -> int:
        """The version of the policy that is being trained. Each process has its own."""
        return self._consumer_version

    @consumer_version.setter
    def consumer_version(self, value: int) -> None:
        self._set(value, self._max_staleness)

    def increment_consumer_version(self) -> None:
        self.consumer_version += 1

    @property
    def max_staleness(self) -> int:
        return self._max_staleness

    @max_staleness.setter
    def max_staleness(self, value: int) -> None:
        self._set(self._consumer_version, value)

    @property
    def version_key(self) -> Key:
        return self._version_key

    def state_dict(self) -> dict[str, Any]:
        return {"consumer_version": self._consumer_version, "max_staleness": self._max_staleness}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        version = state_dict.get("consumer_version", self._consumer_version)
        self._set(version, state_dict.get("max_staleness", self._max_staleness))

    def _terms(self) -> Any:
        return self._consumer_version, self._max_staleness

    def _arguments(self) -> dict[str, Any]:
        function = {} if self._weight_fn is None else {"staleness_weight_fn": _NOT_STORED}
        return (
            super()._arguments()
            | {"max_staleness": self._max_staleness, "version_key": self._version_key}
            | function
        )

    def _new_selector(self) -> Selector:
        weigh = None if self._weight_fn is None else functools.partial(_weights, weakref.ref(self))
        return self._inform(Selector.of_staleness(as_path(self._version_key), weigh))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v}' for k, v in self.state_dict().items())})"

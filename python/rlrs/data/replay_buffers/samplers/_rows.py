"""Samplers of single rows."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch

from rlrs._arguments import positive, require_defaults
from rlrs.data.replay_buffers._backend import Epochs, Options, Prioritizing, check_reduction
from rlrs.data.replay_buffers._context import pending_generations
from rlrs.data.replay_buffers._engine import TableEpoch
from rlrs.data.replay_buffers._indexing import as_numbers
from rlrs.data.replay_buffers._storage import Storage, backend_of
from rlrs.data.replay_buffers.samplers._base import EngineSampler, Sampler  # noqa: F401 (pickles name it here)


class RandomSampler(EngineSampler):
    """Draws every stored row with the same probability, with replacement."""

    _kind = "RandomSampler"

    def _bind(self, storage: Storage) -> None:
        """It has no state, so it can serve any number of storages."""


class SamplerWithoutReplacement(EngineSampler):
    """Draws each stored row once an epoch. Processes that share the buffer split the epoch between them.

    Args:
        drop_last: leave out an epoch's last batch if it is short.
        shuffle: draw in a new random order each epoch, and otherwise by slot.
    """

    _kind = "SamplerWithoutReplacement"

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
        size, left = (0, 0) if self._epoch is None else self._epoch.progress()
        options = self._buffer_options
        whole = options.units(options.batch_size) if options and options.batch_size and self._drop_last else 1
        return size > 0 and left < whole

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"drop_last": self._drop_last, "shuffle": self._shuffle}

    def _options(self, options: Options) -> Options:
        epochs = Epochs(0 if self._epoch is None else self._epoch.number, self._shuffle, self._drop_last)
        return dataclasses.replace(super()._options(options), epochs=epochs)

    def _reserve(self, storage: Storage, moves: bool) -> None:
        super()._reserve(storage, moves)
        if storage is not self._storage:
            self._epoch = backend_of(storage).new_epoch(is_first=not storage._lanes)
            storage._lanes = 1

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if (table := vars(self).pop("_table", None)) is not None:  # As the first release pickled it.
            self._epoch = TableEpoch(table, state["_lane"])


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

    _kind = "PrioritizedSampler"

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
        self.max_size = positive("max_capacity", max_capacity)
        self._shaping = _not_negative("alpha", alpha), _not_negative("eps", eps)
        self._reduction, self._within_buffer = check_reduction(reduction), bool(max_priority_within_buffer)
        self.beta = beta

    def _alpha_and_eps(self) -> tuple[float, float]:
        priorities = None if self._storage is None else backend_of(self._storage).priorities()
        return self._shaping if priorities is None else priorities[:2]

    @property
    def alpha(self) -> float:
        return self._alpha_and_eps()[0]

    @alpha.setter
    def alpha(self, value: float) -> None:
        shaping = _not_negative("alpha", value), self.eps
        if self._storage is not None:
            backend_of(self._storage).prioritize(*shaping)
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
        if self._storage is None:
            return 1.0
        return backend_of(self._storage, self._buffer_options or self._options(Options())).default_priority()

    @property
    def priorities(self) -> torch.Tensor:
        """A copy of the priority of each used slot, NaN where the slot holds no row."""
        if self._storage is None:
            return torch.zeros(0)
        return torch.from_numpy(backend_of(self._storage).all_priorities())

    def update_priority(self, index: Any, priority: Any, *, storage: Storage | None = None) -> None:
        if self._storage is None:
            raise RuntimeError("This sampler belongs to no buffer yet, so it has no rows to give priorities.")
        index, priority = torch.as_tensor(as_numbers(index)), torch.as_tensor(as_numbers(priority))
        self._backend(self._storage).update_priority(index, priority, pending_generations(index))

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

    def _options(self, options: Options) -> Options:
        priorities = Prioritizing(self._reduction, not self._within_buffer)
        return dataclasses.replace(super()._options(options), priorities=priorities)

    def _reserve(self, storage: Storage, moves: bool) -> None:
        super()._reserve(storage, moves)
        if storage is self._storage:
            return
        if self.max_size < storage.max_size and not moves:
            raise ValueError(
                f"The sampler's max_capacity, {self.max_size}, is under the storage's {storage.max_size}."
            )
        known, self._shaping = backend_of(storage).priorities(), self._alpha_and_eps()
        if known is not None and known[:2] != self._shaping:
            raise ValueError(
                f"A storage has one set of priorities, and this one's alpha and eps are {known[:2]}, not "
                f"{self._shaping}. To change them for every buffer, set sampler.alpha."
            )

    def _bind(self, storage: Storage) -> None:
        if storage is not self._storage and (backend := backend_of(storage)).priorities() is None:
            backend.prioritize(*self._shaping)
        super()._bind(storage)

"""The other buffers: thin presets of ``ReplayBuffer``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from torch.compiler import is_dynamo_compiling

from rlrs._arguments import require_defaults
from rlrs._tensordict import entries as entries_of
from rlrs.data.replay_buffers._assembly import build_part
from rlrs.data.replay_buffers._buffer import ReplayBuffer
from rlrs.data.replay_buffers._context import eagerly
from rlrs.data.replay_buffers._indexing import Key, as_key, as_path
from rlrs.data.replay_buffers._limits import check_ratio
from rlrs.data.replay_buffers.samplers import PrioritizedSampler
from rlrs.data.replay_buffers.storages import ListStorage, Storage


class TensorDictReplayBuffer(ReplayBuffer):
    """Its batches carry ``index`` and, with priorities, ``index_generation`` and ``priority_weight``.

    Those three keys are never stored. A row that has ``priority_key`` is born with that priority, and any row
    may go without it. The other arguments are those of ``ReplayBuffer``.
    """

    _kind = "TensorDictReplayBuffer"
    _adds_keys = True
    _priority_key: Key

    def __init__(self, *, priority_key: Key = "td_error", **kwargs: Any) -> None:
        self._priority_key, self._priority_path = as_key(priority_key), as_path(priority_key)
        super().__init__(**kwargs)

    @property
    def priority_key(self) -> Key:
        return self._priority_key

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"priority_key": self._priority_key}

    def update_tensordict_priority(self, data: Any) -> None:
        """Gives the rows of a sampled batch the priorities at its ``priority_key``, unless they have gone."""
        if is_dynamo_compiling():
            return eagerly(self.update_tensordict_priority, data)
        if not self._backend.takes_priorities():
            return None
        entries = priority = entries_of(data) if type(data) is TensorDict else data
        for part in self._priority_path:
            priority = None if priority is None else priority.get(part, None)
        index, generation = entries.get("index", None), entries.get("index_generation", None)
        if index is None:
            raise KeyError(
                "The batch has no 'index', so no priority was changed. Where rows have no place for it, as a "
                "tensorclass has not, sample with return_info=True and call update_priority."
            )
        if priority is None:
            raise KeyError(f"The batch has no {self._priority_key!r}, so no priority was changed.")
        if index.ndim > 1 and isinstance(index, torch.Tensor):
            # The index of a row that has batch dimensions of its own is expanded along them.
            while index.ndim > 1 and (index == index[..., :1]).all():
                index, generation = index[..., 0], None if generation is None else generation[..., 0]
        return self._update_drawn(index, priority, generation)


def _prioritized(
    owner: str, storage: Any, sampler_device: Any, sync: bool, *settings: Any
) -> dict[str, Storage | PrioritizedSampler]:
    on_cpu = sampler_device is None or torch.device(sampler_device).type == "cpu"
    require_defaults(owner, sampler_device=(None if on_cpu else sampler_device, None), sync=(sync, True))
    storage = build_part("storage", storage, Storage, lambda: ListStorage(1000))
    return {"storage": storage, "sampler": PrioritizedSampler(storage.max_size, *settings)}


class PrioritizedReplayBuffer(ReplayBuffer):
    """A ``ReplayBuffer`` with a ``PrioritizedSampler``, whose arguments it takes."""

    _kind = "PrioritizedReplayBuffer"

    def __init__(
        self,
        *,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        dtype: torch.dtype = torch.float32,
        storage: Storage | Callable[[], Storage] | None = None,
        sampler: PrioritizedSampler | None = None,
        sampler_device: torch.device | str | None = None,
        sync: bool = True,
        **kwargs: Any,
    ) -> None:
        parts = _prioritized(type(self).__name__, storage, sampler_device, sync, alpha, beta, eps, dtype)
        if sampler is not None:
            if not isinstance(sampler, PrioritizedSampler) or (sampler.alpha, sampler.beta) != (alpha, beta):
                raise ValueError(f"sampler must be a PrioritizedSampler with alpha={alpha} and beta={beta}.")
            parts["sampler"] = sampler
        super().__init__(**parts, **kwargs)  # type: ignore[arg-type]


class TensorDictPrioritizedReplayBuffer(TensorDictReplayBuffer):
    """A ``TensorDictReplayBuffer`` with a ``PrioritizedSampler``, whose arguments it takes."""

    _kind = "TensorDictPrioritizedReplayBuffer"

    def __init__(
        self,
        *,
        alpha: float,
        beta: float,
        priority_key: Key = "td_error",
        eps: float = 1e-8,
        storage: Storage | Callable[[], Storage] | None = None,
        sampler_device: torch.device | str | None = None,
        sync: bool = True,
        reduction: str = "max",
        max_priority_within_buffer: bool = True,
        **kwargs: Any,
    ) -> None:
        settings = (alpha, beta, eps, torch.float32, reduction, max_priority_within_buffer)
        parts = _prioritized(type(self).__name__, storage, sampler_device, sync, *settings)
        super().__init__(priority_key=priority_key, **parts, **kwargs)

    @property
    def prioritized_sampler(self) -> PrioritizedSampler:
        return self.sampler


class RateLimitedReplayBuffer(ReplayBuffer):
    """Lets all processes together sample at most ``samples_per_insert`` rows for each one written.

    Writers never wait. Past the limit ``sample`` raises, or with ``wait=True`` waits. To hold back writers
    too, give any buffer a ``RateLimiter``.
    """

    _kind = "RateLimitedReplayBuffer"

    def __init__(self, *, samples_per_insert: float, **kwargs: Any) -> None:
        self._cap = check_ratio(samples_per_insert)
        require_defaults(type(self).__name__, rate_limiter=(kwargs.get("rate_limiter"), None))
        super().__init__(**kwargs)

    @property
    def samples_per_insert(self) -> float | None:
        return self._gate.cap

    @samples_per_insert.setter
    def samples_per_insert(self, value: float) -> None:
        if self._gate.cap is None:
            raise AttributeError("Only a buffer that was built with samples_per_insert can change it.")
        self._gate.cap = check_ratio(value)

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"samples_per_insert": self.samples_per_insert}


#: The presets that only build a sampler, and the buffers that they give it to.
UNDER: dict[type[ReplayBuffer], type[ReplayBuffer]] = {
    PrioritizedReplayBuffer: ReplayBuffer,
    TensorDictPrioritizedReplayBuffer: TensorDictReplayBuffer,
}
_ALL: list[type[ReplayBuffer]] = [ReplayBuffer, TensorDictReplayBuffer, RateLimitedReplayBuffer, *UNDER]
#: Our buffers, by the names that a table's notes have for them.
BUFFERS = {cls._kind: cls for cls in _ALL}

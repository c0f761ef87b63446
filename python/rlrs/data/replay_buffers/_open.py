"""Attaching to a table in a directory. Its notes are data: they choose among our classes, and run nothing."""

from __future__ import annotations

import json
import os
import warnings
from pathlib import Path
from typing import Any

from rlrs._arguments import positive
from rlrs._core import DamagedTableError, Lease, Table
from rlrs.data.replay_buffers import _presets, samplers, storages
from rlrs.data.replay_buffers._buffer import ReplayBuffer
from rlrs.data.replay_buffers._keys import as_key
from rlrs.data.replay_buffers._limits import RateLimiter
from rlrs.data.replay_buffers._objects import PICKLE_REFUSAL

__all__ = ["open_buffer"]

_BUFFERS = {"ReplayBuffer": ReplayBuffer} | {name: getattr(_presets, name) for name in _presets.__all__}
_SAMPLERS = {name: getattr(samplers, name) for name in samplers.__all__}
_SAVED = {
    "batch_size",
    "output",
    "rate_limiter",
    "n_step",
    "gamma",
    "frame_stack",
    "priority_key",
    "samples_per_insert",
}


def _saved_arguments(notes: dict[str, Any]) -> dict[str, Any]:
    arguments = {name: value for name, value in notes.get("arguments", {}).items() if name in _SAVED}
    limits = arguments.get("rate_limiter")
    arguments["rate_limiter"] = None if limits is None else RateLimiter(*limits)
    arguments["frame_stack"] = {as_key(key): frames for key, frames in arguments.get("frame_stack", [])}
    return arguments


def _saved_sampler(notes: dict[str, Any], table: Table) -> samplers.Sampler:
    cls, arguments = _SAMPLERS[notes.get("class", "RandomSampler")], notes.get("arguments", {})
    priorities = table.priorities()
    if priorities is not None and "alpha" in arguments:
        arguments = arguments | {"alpha": priorities[0], "eps": priorities[1]}
    sampler = cls(**arguments)
    if isinstance(sampler, samplers.SamplerWithoutReplacement):
        # It is the first buffer's sampler again, so it shares that one's epoch.
        sampler._lease = Lease(table, 0)
    return sampler


def open_buffer(
    path: str | os.PathLike[str], allow_pickle: bool, device: Any, given: dict[str, Any]
) -> ReplayBuffer:
    table, dropped = Table.open(Path(path).absolute(), True)
    if dropped:
        warnings.warn(
            f"{dropped} rows of the table in {str(path)!r} were torn by a power loss, and are dropped.",
            stacklevel=3,
        )
    if table.holds_pickles() and not allow_pickle:
        raise ValueError(PICKLE_REFUSAL)
    settings = json.loads(table.settings())
    try:
        notes = settings["notes"] or {}
        cls = _BUFFERS[notes.get("buffer", {}).get("class", "ReplayBuffer")]
        arguments = _saved_arguments(notes.get("buffer", {}))
        if "sampler" not in given:
            arguments["sampler"] = _saved_sampler(notes.get("sampler", {}), table)
        lazy = notes.get("storage", {}).get("class") == "LazyStackStorage"
        ndim = positive("ndim", notes.get("storage", {}).get("ndim", 1))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DamagedTableError(
            f"The table's notes describe no buffer that this rlrs knows: {error!r}."
        ) from error
    heterogeneous = storages.LazyStackStorage if lazy else storages.ListStorage
    storage = object.__new__(heterogeneous if settings["heterogeneous"] else storages.LazyMemmapStorage)
    storage._attach(table, device, ndim, allow_pickle)
    storage._opened = True
    if "state" in notes:
        warnings.warn(
            f"{str(path)!r} is a checkpoint, with only {table.capacity} slots, and writes will change it. "
            "To go on from it, build a buffer and call loads.",
            stacklevel=3,
        )
    if "n_step" in given and given["n_step"] is None:
        arguments["gamma"] = None
    # The prioritized presets only build a sampler, and that is at hand.
    buffer = object.__new__(cls)
    base: Any = next(base for base in cls.__mro__ if "Prioritized" not in base.__name__)
    base.__init__(buffer, storage=storage, **arguments | given)
    return buffer

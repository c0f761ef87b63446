"""Attaching to a table in a directory. Its notes are data: they choose among our classes, and run nothing."""

from __future__ import annotations

import json
import os
import warnings
from pathlib import Path
from typing import Any

import torch

from rlrs._arguments import positive
from rlrs.data.replay_buffers import _presets, her, samplers, storages, writers
from rlrs.data.replay_buffers._buffer import ReplayBuffer
from rlrs.data.replay_buffers._engine import DamagedTableError, Table, TableEpoch, settings_of
from rlrs.data.replay_buffers._indexing import as_key
from rlrs.data.replay_buffers._limits import RateLimiter
from rlrs.data.replay_buffers._objects import PICKLE_REFUSAL

_SAMPLERS = {name: getattr(samplers, name) for name in samplers.__all__}
_SAVED = {"batch_size", "output", "n_step", "gamma", "priority_key", "samples_per_insert", *her.SAVED}
_BUFFERS = _presets.BUFFERS | {her.HERReplayBuffer._kind: her.HERReplayBuffer}


def _saved_arguments(notes: dict[str, Any]) -> dict[str, Any]:
    saved = notes.get("arguments", {})
    arguments = {name: value for name, value in saved.items() if name in _SAVED}
    limits = saved.get("rate_limiter")
    arguments["rate_limiter"] = None if limits is None else RateLimiter(*limits)
    arguments["frame_stack"] = {as_key(key): frames for key, frames in saved.get("frame_stack", [])}
    return arguments


def _saved_sampler(notes: dict[str, Any], storage: storages.Storage, table: Table) -> samplers.Sampler:
    cls, arguments = _SAMPLERS[notes.get("class", "RandomSampler")], notes.get("arguments", {})
    priorities = table.priorities()
    if priorities is not None and "alpha" in arguments:
        arguments = arguments | {"alpha": priorities[0], "eps": priorities[1]}
    sampler = cls(**arguments)
    if isinstance(sampler, samplers.SamplerWithoutReplacement):
        # It is the first sampler of the table again, whose epoch it shares.
        sampler._storage, sampler._epoch, storage._lanes = storage, TableEpoch(table, 0), 1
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
    settings = settings_of(table)
    device = device if device in (None, "auto") else torch.device(device)
    try:
        notes = json.loads(settings.notes) or {}
        cls = _BUFFERS[notes.get("buffer", {}).get("class", "ReplayBuffer")]
        arguments = _saved_arguments(notes.get("buffer", {}))
        kind, ndim = notes.get("storage", {}).get("class"), notes.get("storage", {}).get("ndim", 1)
        varied = storages.LazyStackStorage if kind == "LazyStackStorage" else storages.ListStorage
        storage = object.__new__(varied if settings.heterogeneous else storages.LazyMemmapStorage)
        storage._attach(table, device, positive("ndim", ndim), allow_pickle)
        storage._opened = True
        if settings.ranking:
            arguments["writer"] = writers.TensorDictMaxValueWriter(
                *settings.ranking, **notes.get("writer", {})
            )
        elif "writer" in notes:
            arguments["writer"] = writers.TensorDictRoundRobinWriter(**notes["writer"])
        if "sampler" not in given:
            arguments["sampler"] = _saved_sampler(notes.get("sampler", {}), storage, table)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DamagedTableError(
            f"The table's notes describe no buffer that this rlrs knows: {error!r}."
        ) from error
    if kind == "Storage":
        raise ValueError(
            "This checkpoint's rows are in a storage of the user's own. Build it, and call loads."
        )
    if cls is her.HERReplayBuffer and "reward_fn" not in given:
        raise TypeError(
            "This table is a HERReplayBuffer's, and a table stores no code. Pass reward_fn= to rlrs.open."
        )
    if "state" in notes:
        warnings.warn(
            f"{str(path)!r} is a checkpoint, with only {table.capacity} slots, and writes will change it. "
            "To go on from it, build a buffer and call loads.",
            stacklevel=3,
        )
    if "n_step" in given and given["n_step"] is None:
        arguments["gamma"] = None
    # The sampler that a prioritized preset would build is at hand.
    buffer = object.__new__(cls)
    _presets.UNDER.get(cls, cls).__init__(buffer, storage=storage, **arguments | given)
    return buffer

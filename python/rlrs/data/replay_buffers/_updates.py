"""Changing some entries of stored rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorClass

from rlrs.data.replay_buffers._backend import OWN_KEYS, ROWS, Backend, Outcome
from rlrs.data.replay_buffers._indexing import (
    Key,
    KeyPath,
    as_key,
    as_numbers,
    as_path,
    entry,
    is_batch,
    leaves_of,
)


class ConditionalUpdateResult(TensorClass["nocast"]):  # type: ignore[name-defined]
    """What ``update_if_present`` did to each row. Without versions, ``version_rejected`` is None."""

    updated: torch.Tensor
    version_rejected: torch.Tensor | None = None

    @property
    def updated_count(self) -> int:
        return int(self.updated.sum())

    @property
    def version_rejected_count(self) -> int:
        return 0 if self.version_rejected is None else int(self.version_rejected.sum())

    @property
    def stale_count(self) -> int:
        return self.updated.numel() - self.updated_count - self.version_rejected_count


def _nested(leaves: Iterable[tuple[KeyPath, Any]]) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for path, value in leaves:
        level = functools.reduce(lambda level, name: level.setdefault(name, {}), path[:-1], root)
        if not isinstance(level, dict) or level.setdefault(path[-1], value) is not value:
            raise ValueError(f"The patch has {as_key(path)!r} twice. Nothing was changed.")
    return root


def _numbers(values: Any) -> Any:
    if is_batch(values):
        raise TypeError("This index is an ensemble's. Give it to the ensemble that drew the batch.")
    return values if isinstance(values, torch.Tensor | np.ndarray) else torch.as_tensor(as_numbers(values))


def _dense(backend: Backend, path: KeyPath, value: Any) -> Any:
    """Nested lists as an array, if they are for one fixed field."""
    is_nested = isinstance(value, list) and all(isinstance(each, list | int | float) for each in value)
    return (
        np.array(value)
        if is_nested and not backend.heterogeneous and path in backend.fields(False)
        else value
    )


def _for_rows(path: KeyPath, value: Any, shape: tuple[int, ...]) -> Any:
    """``value`` with one leading dimension for rows of this ``shape``. A list has one item for each row."""
    count = math.prod(shape)
    if getattr(value, "is_nested", False):
        value = list(value.unbind())
    elif not shape:
        value = value[None] if isinstance(value, torch.Tensor | np.ndarray) else [value]
    if isinstance(value, list) and len(value) == count:
        return value
    if isinstance(value, torch.Tensor | np.ndarray):
        if value.shape[:1] == (count,):
            return value
        if value.shape[: len(shape)] == shape:
            return value.reshape(count, *value.shape[len(shape) :])
    got = f"shape {list(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
    raise ValueError(
        f"Cannot update {as_key(path)!r}: got {got} for indices of shape {list(shape)}. Nothing was changed."
    )


def _apply(
    backend: Backend, slots: Any, generation: Any, leaves: list[tuple[KeyPath, Any]], version: Any = None
) -> np.ndarray:
    """``leaves`` are given for each of the flat ``slots``."""
    if not leaves:
        raise ValueError("The patch has no entries. Nothing was changed.")
    rows: Any = _nested(leaves)
    if any(isinstance(value, list) for _, value in leaves):
        rows = [_nested((path, value[row]) for path, value in leaves) for row in range(len(slots))]
    return backend.patch(slots, generation, rows, version)


def update_if_present(
    backend: Backend, index: Any, generation: Any, patch: Any, key: Key | None, version: Any, newer: bool
) -> ConditionalUpdateResult:
    if (key is None) != (version is None) or (newer and key is None):
        raise ValueError("version_key and version go together, and require_newer needs both.")
    if generation is None:
        raise TypeError(
            "generation is the 'index_generation' of a sampled batch. Batches have it with priorities, or "
            "with writer=TensorDictRoundRobinWriter(track_generations=True)."
        )
    if not (isinstance(patch, Mapping) or is_batch(patch)):
        raise TypeError(f"patch must map keys to their new values, but got {type(patch).__name__}.")
    index, generation = _numbers(index), _numbers(generation)
    shape, slots = tuple(index.shape), index.reshape(-1)
    leaves = [(path, _for_rows(path, _dense(backend, path, own), shape)) for path, own in leaves_of(patch)]
    if key is not None:
        version = _numbers(version if not isinstance(version, float) else [version])
        if len(version.reshape(-1)) == 1:
            version = torch.as_tensor(version).reshape(()).expand(shape)
        leaves.append((as_path(key), _for_rows(as_path(key), version, shape)))
    rule = None if key is None else (as_path(key), bool(newer))
    outcomes = _apply(backend, slots, generation.reshape(-1), leaves, rule).reshape(shape)
    updated = torch.as_tensor(outcomes == Outcome.UPDATED.value)
    rejected = None if key is None else torch.as_tensor(outcomes == Outcome.OUTDATED.value)
    return ConditionalUpdateResult(updated=updated, version_rejected=rejected, batch_size=shape)


def _like(path: KeyPath, value: Any, stored: Any, shape: tuple[int, ...]) -> Any:
    """``value`` for each of the rows that have ``stored``, which it is broadcast to as in an assignment."""
    if isinstance(stored, list):  # The rows differ here, or hold text.
        is_one = isinstance(value, str | bytes) and shape
        return [value] * len(stored) if is_one else _for_rows(path, value, shape)
    like = torch.as_tensor(stored)
    if isinstance(value, list) and value and isinstance(value[0], torch.Tensor):
        value = torch.stack(value)
    elif not isinstance(value, torch.Tensor):
        # A Python float has no dtype of its own.
        rounds = like.is_floating_point() and not isinstance(value, np.ndarray | np.generic)
        value = torch.tensor(np.array(value), dtype=like.dtype if rounds else None)
    wanted = (*shape, *like.shape[1:])
    if value.shape == shape and like.numel() == value.numel():
        return value.reshape(like.shape)
    try:
        return value.broadcast_to(wanted).reshape(like.shape)
    except RuntimeError:
        raise ValueError(
            f"Cannot update {as_key(path)!r}: got shape {list(value.shape)}, but these rows have "
            f"{list(wanted)}. Nothing was changed."
        ) from None


def set_entries(backend: Backend, index: Any, values: Any, only: Iterable[Key] | None = None) -> None:
    """Gives the rows at a user's ``index`` these entries, or ``only`` some of them."""
    leaves = list(leaves_of(values))
    if only is not None:
        starts = [as_path(key) for key in ([only] if isinstance(only, str) else only)]
        leaves = [(path, value) for path, value in leaves if any(path[: len(s)] == s for s in starts)]
    if backend.options.own_keys and len(leaves) > 1:
        leaves = [(path, value) for path, value in leaves if path[0] not in OWN_KEYS]
    (slots, skip), fitted, found = backend.slots(index), [], None
    for path, value in leaves:
        if found is None or not backend.heterogeneous:
            rows, found, _ = backend.read(slots.ravel(), skip, ROWS if backend.heterogeneous else None, path)
            slots, skip = np.asarray(found["index"]).reshape(-1 if skip else slots.shape), False
        if slots.size:
            fitted.append((path, _like(path, value, entry(rows, path), slots.shape)))
    if fitted:
        _apply(backend, slots.ravel(), None, fitted)

"""Storing a sampled batch in the rows that it came from, without what the sampler has made of them."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDictBase

from rlrs.data.replay_buffers._backend import ROWS, Backend, Options
from rlrs.data.replay_buffers._context import ANY_ROW
from rlrs.data.replay_buffers._indexing import KeyPath, count_rows, is_batch
from rlrs.data.replay_buffers._objects import split_rows
from rlrs.data.replay_buffers._slice_priority import ORIGINS

_PLANTED = (
    "Some of these rows have been overwritten since this buffer last read them, so old rows now stand among "
    "new ones. To drop such rows, use writer=TensorDictRoundRobinWriter(track_generations=True)."
)
#: As a generation: that of no row.
_NO_ROW = -1


class _ReadIndex(np.ndarray):
    """An array, unlike a tensor, takes an attribute only from its class."""

    rlrs_as_stored = True


def _get(rows: Any, path: KeyPath) -> Any:
    for name in path:
        rows = rows.get(name, None) if isinstance(rows, dict) or is_batch(rows) else None
    return rows


def _with(rows: Any, path: KeyPath, value: Any) -> Any:
    """A shallow copy with another value at ``path``. None removes it, and the groups that this empties."""
    if len(path) > 1:
        value = _with(rows[path[0]], path[1:], value)
        value = value if list(value.keys()) else None
    rows = rows.copy()
    if value is None:
        del rows[path[0]]
        return rows
    return rows | {path[0]: value} if isinstance(rows, dict) else rows.set(path[0], value)


def _token(rows: Any) -> Any:
    """What stays the same object while entries of ``rows`` change."""
    return rows if isinstance(rows, LazyStackedTensorDict) else _get(rows, ("index",))


def note_read(options: Options, rows: Any) -> Any:
    """Marks rows that no sampler has touched, as their keys may be a sampled batch's, and returns them."""
    if options.own_keys and (options.slices or options.hindsight):
        token = _token(rows)
        if isinstance(token, np.ndarray):
            rows["index"] = token.view(_ReadIndex)
        elif isinstance(token, torch.Tensor | LazyStackedTensorDict):
            vars(token)["rlrs_as_stored"] = True
    return rows


def _each(rows: Any, path: KeyPath, count: int) -> np.ndarray | None:
    """One value for each row. A buffer's keys are expanded along the batch dimensions that a row has."""
    if isinstance(rows, list):
        found = [own for row in rows if (own := _each(row, path, 1)) is not None]
        return np.concatenate(found) if len(found) == len(rows) == count else None
    if (values := _get(rows, path)) is None:
        return None
    values = values.cpu().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)
    return values.reshape(count, -1)[:, 0] if values.size and not values.size % count else None


def _without_marks(rows: Any, stored: Callable[[KeyPath], Any], options: Options) -> Any:
    """``rows`` without the entries that a sampler has added, and with no flag that is not ``stored``."""
    flags: list[KeyPath | None] = []
    added: list[KeyPath | None] = [("staleness",)] if options.selector else []
    done = terminated = None
    if (slices := options.slices) is not None:
        added += [(key,) for key in ORIGINS.values()]
        flags += [slices.init_key, slices.slice_end_key, slices.mask_key, slices.truncated_key]
        if slices.truncated_key is not None:
            done, terminated = ((*slices.truncated_key[:-1], name) for name in ("done", "terminated"))
    for path in filter(None, dict.fromkeys([*flags, done, terminated, *added])):
        if (given := _get(rows, path)) is None:
            continue
        if (own := stored(path)) is None:
            rows = _with(rows, path, None)
        elif path in (*flags, done):
            allowed = torch.as_tensor(own).cpu().bool().reshape(np.shape(given))
            if terminated and path == done and (ended := _get(rows, terminated)) is not None:
                allowed = allowed | torch.as_tensor(ended).cpu().bool().reshape(allowed.shape)
            is_tensor = isinstance(given, torch.Tensor)
            rows = _with(rows, path, given * (allowed.to(given.device) if is_tensor else allowed.numpy()))
    return rows


def _store_unmarked(backend: Backend, slots: np.ndarray, rows: Any, generation: Any) -> None:
    options, shape, slots = backend.options, slots.shape, slots.ravel()
    if backend.heterogeneous and not isinstance(rows, list):
        rows = split_rows(rows, len(shape))[0]
    is_named = generation is not None
    if not is_named:  # Otherwise padding has the generation of no row.
        mask_key = None if options.slices is None else options.slices.mask_key
        real = None if mask_key is None else _each(rows, mask_key, len(slots))
        generation = np.full(len(slots), ANY_ROW) if real is None else np.where(real, ANY_ROW, _NO_ROW)
    wanted = np.unique(slots[backend.generations(slots) >= 0] if is_named else slots)
    if not wanted.size:
        return
    stored, info, _ = backend.read(wanted, is_named, ROWS if backend.heterogeneous else None)
    if not (found := np.asarray(info["index"])).size:
        return
    # A row that was not found is given another's flags, and is not stored.
    places = np.searchsorted(found, slots).clip(max=len(found) - 1)
    generation = np.where(found[places] == slots, generation, _NO_ROW)

    def at(place: Any) -> Callable[[KeyPath], Any]:
        if backend.heterogeneous:
            return lambda path: _get(stored[place], path)
        return lambda path: None if (own := _get(stored, path)) is None else own[place]

    if isinstance(rows, list):
        rows = [_without_marks(row, at(place), options) for row, place in zip(rows, places, strict=True)]
        return backend.rewrite(slots, rows, 1, generation)
    rows = _without_marks(rows, at(places), options)
    return backend.rewrite(slots.reshape(shape), rows, len(shape), generation)


def _refuse_made_up(options: Options, rows: Any, has_generation: bool) -> None:
    has_steps = has_generation or _get(rows, ("steps_to_next_obs",)) is not None
    if options.hindsight:
        made = "goals and rewards that were made in hindsight"
    elif options.n_step and options.n_step[0] > 1 and has_steps:
        made = "the rewards and next steps of n-step transitions"
    else:
        return
    raise ValueError(
        f"A sampled batch has {made}, so it cannot be stored. "
        "Use update_if_present; or, if these rows were read by index, leave out their 'index'."
    )


def set_rows(backend: Backend, index: Any, given: Any, invert: Callable[[Any], Any]) -> None:
    """``buffer[index] = given``."""
    options = backend.options
    is_as_stored, rows = options.own_keys and hasattr(_token(given), "rlrs_as_stored"), invert(given)
    first = rows[0] if isinstance(rows, list) and rows else rows
    has_index = isinstance(first, TensorDictBase | dict) and _get(first, ("index",)) is not None
    if not (options.own_keys and has_index) or isinstance(index, slice):
        return backend.set(index, rows)
    slots = backend.slots(index)[0]
    if not slots.size or (slots.ndim and count_rows(rows, slots.ndim) != slots.size):
        return backend.set(index, rows)
    own, generation = (_each(rows, (name,), slots.size) for name in ("index", "index_generation"))
    # Only sampled rows have a generation, and their slots do not come as Python's numbers.
    is_sampled = generation is not None or not (is_as_stored or type(index) is int)
    if is_sampled:
        _refuse_made_up(options, first, generation is not None)
    # Rows that are put into other slots than their own are copies, and no update.
    if own is None or not np.array_equal(own, slots.ravel()):
        generation = None
    elif generation is None and backend.has_moved_past(slots):
        warnings.warn(_PLANTED, stacklevel=3)
    if is_sampled and (options.slices or (options.selector and _get(first, ("staleness",)) is not None)):
        return _store_unmarked(backend, np.atleast_1d(slots), rows if slots.ndim else [rows], generation)
    if generation is None:
        return backend.set(index, rows)
    return backend.rewrite(slots, rows, slots.ndim, generation)

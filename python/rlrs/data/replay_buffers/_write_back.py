"""Storing a sampled batch in the rows that it came from, without what the sampler has made of them."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from rlrs.data.replay_buffers._backend import ROWS, Backend, Slicing

_PLANTED = (
    "Some of these rows have been overwritten since this buffer last read them, so old rows now stand among "
    "new ones. To drop such rows, use writer=TensorDictRoundRobinWriter(track_generations=True)."
)


def _each(values: Any, rows: int) -> np.ndarray | None:
    """One value for each row. A buffer's keys are expanded along the batch dimensions that a row has."""
    values = torch.as_tensor(values).cpu()
    return values.reshape(rows, -1)[:, 0].numpy() if values.numel() and not values.numel() % rows else None


def _without_marks(rows: Any, stored: Any, slices: Slicing) -> Any:
    """``rows`` with the flags that a slice sampler may have raised as they are ``stored``."""
    rows = rows.copy()
    marks = [slices.init_key, slices.slice_end_key, slices.mask_key]
    made = [slices.slice_end_key, slices.mask_key]
    if slices.truncated_key is not None:
        done, terminated = ((*slices.truncated_key[:-1], name) for name in ("done", "terminated"))
        marks += [slices.truncated_key, done]
        made += [terminated]
    for path in filter(None, dict.fromkeys(marks + made)):
        given, own = rows.get(path, None), stored.get(path, None)
        if given is not None and own is None:
            rows = rows.exclude(path)
            if len(path) > 1 and stored.get(path[:-1], None) is None and rows.get(path[:-1]).is_empty():
                rows = rows.exclude(path[:-1])
        elif given is not None and path in marks:
            allowed = own.to(given.device).bool().reshape(given.shape)
            if slices.truncated_key is not None and path == done and terminated in rows.keys(True):
                allowed = allowed | rows.get(terminated).bool().reshape(given.shape)
            rows.set(path, given * allowed)
    return rows


def _store_slices(backend: Backend, slices: Slicing, slots: np.ndarray, rows: Any, generation: Any) -> None:
    rows = rows.reshape(-1, *rows.batch_size[slots.ndim :]) if slots.ndim > 1 else rows
    slots = slots.ravel()
    keep = np.ones(len(slots), bool) if generation is None else backend.generations(slots) == generation
    if slices.mask_key is not None and (mask := rows.get(slices.mask_key, None)) is not None:
        keep = np.logical_and(keep, _each(mask, len(slots)))  # type: ignore[arg-type]
    if not keep.any():
        return
    stored, info, _ = backend.read(
        slots[keep], generation is not None, ROWS if backend.heterogeneous else None
    )
    if len(info["index"]) < keep.sum():  # Writers have come meanwhile.
        kept = np.flatnonzero(keep & np.isin(slots, info["index"]))
        return _store_slices(backend, slices, slots[kept], rows[torch.from_numpy(kept)], generation[kept])
    rows = rows[torch.from_numpy(np.flatnonzero(keep))]
    if isinstance(stored, list):
        rows = [_without_marks(*pair, slices) for pair in zip(rows.unbind(0), stored, strict=True)]
    else:
        rows = _without_marks(rows, stored, slices)
    backend.rewrite(slots[keep], rows, 1, None if generation is None else generation[keep])


def write_back(backend: Backend, index: Any, rows: Any) -> bool:
    """False, and nothing is done, if ``rows`` can be stored at ``index`` just as they are."""
    options = backend.options
    if not (options.own_keys and isinstance(rows, TensorDictBase | dict) and "index" in rows.keys()):  # noqa: SIM118
        return False
    if isinstance(index, slice) or not (slots := backend.slots(index)[0]).size:
        return False
    if options.hindsight and slots.ndim:
        raise ValueError(
            "A sampled batch has goals and rewards that were made in hindsight, so it cannot be stored. "
            "Use update_if_present; or, if these rows were read by index, leave out their 'index'."
        )
    # Rows that are put into other slots than their own are copies, and no update.
    is_home = np.array_equal(_each(rows["index"], slots.size), slots.ravel())  # type: ignore[arg-type]
    generation = rows.get("index_generation", None) if is_home else None
    generation = None if generation is None else _each(generation, slots.size)
    if is_home and generation is None and backend.has_moved_past(slots):
        warnings.warn(_PLANTED, stacklevel=3)
    if isinstance(rows, TensorDictBase) and options.slices is not None and slots.ndim:
        _store_slices(backend, options.slices, slots, rows, generation)
    elif (
        isinstance(rows, TensorDictBase) and options.selector and ("staleness",) not in backend.fields(False)
    ):
        backend.rewrite(slots, rows.exclude("staleness"), slots.ndim, generation)
    elif generation is not None:
        backend.rewrite(slots, rows, slots.ndim, generation)
    else:
        return False
    return True

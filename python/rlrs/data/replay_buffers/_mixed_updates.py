"""Priorities and field updates for a mixture's batch. Every member's part is checked before any is made."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rlrs.data.replay_buffers._backend import Slicing
from rlrs.data.replay_buffers._buffer import ReplayBuffer
from rlrs.data.replay_buffers._context import UPDATE, holding
from rlrs.data.replay_buffers._indexing import as_key
from rlrs.data.replay_buffers._member import Member
from rlrs.data.replay_buffers._mixed import UNTRACKED
from rlrs.data.replay_buffers._routing import Routes, as_array, lookup, row_dims, split_index
from rlrs.data.replay_buffers._slice_priority import slice_priorities
from rlrs.data.replay_buffers._updates import ConditionalUpdateResult


def _marks(index: Any, generation: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows' members, slots and generations, in one shape."""
    ids, slots = split_index(index)
    if generation is None:
        return ids, slots, np.full(ids.shape, UNTRACKED)
    generation = as_array("generation", generation)
    if generation.size != ids.size:
        raise ValueError(
            f"Got generations of shape {list(generation.shape)} for rows of shape {list(ids.shape)}. "
            "Nothing was changed."
        )
    return ids, slots, generation.reshape(ids.shape)


def _once_a_row(*marks: np.ndarray) -> list[np.ndarray]:
    at: Any = (..., *[0] * (marks[0].ndim - row_dims(*marks)))
    return [each[at] for each in marks]


def _send(
    member: Member, slots: torch.Tensor, priority: torch.Tensor, generation: torch.Tensor | None
) -> None:
    if type(member.buffer).update_priority is ReplayBuffer.update_priority:
        return member.buffer.update_priority(slots, priority, generation=generation)
    with holding(UPDATE, (slots, generation)):  # A subclass need not take `generation`.
        return member.buffer.update_priority(slots, priority)


def update_priority(members: Sequence[Member], index: Any, priority: Any, generation: Any) -> None:
    ids, slots, generation = _marks(index, generation)
    priority = as_array("priority", priority, "biuf")
    if priority.shape[: ids.ndim] == ids.shape:
        ids, slots, generation = _once_a_row(ids, slots, generation)
    routes = Routes(members, ids)
    slots, generation, priority = (
        slots.ravel(),
        generation.ravel(),
        routes.numbers("priorities", priority, "biuf"),
    )
    updates = [(member, rows, priority[rows]) for member, rows in routes if member.takes_priorities()]
    for member, _, values in updates[1:]:
        if not 0 <= values.min() <= values.max() < np.inf:
            raise ValueError(
                f"A priority must be finite and not negative, but those for {member.name} are from "
                f"{values.min()} to {values.max()}. Nothing was changed."
            )
    for member, rows, values in updates:
        own = None if generation[rows[0]] == UNTRACKED else torch.from_numpy(generation[rows])
        _send(member, torch.from_numpy(slots[rows]), torch.from_numpy(values), own)


def _slice_length(member: Member, slices: Slicing, shape: tuple[int, ...]) -> int:
    if slices.slice_len is not None:
        return slices.slice_len
    if slices.batch_time and len(shape) > 1:
        return shape[-1]
    raise ValueError(
        f"A mixed batch does not show how long the slices of {member.name} are. Give its sampler slice_len, "
        "or output_layout='batch_time'. No priority was changed."
    )


def _last_steps(error: np.ndarray, shape: tuple[int, ...], length: int) -> np.ndarray:
    """The error of each slice's last steps, as ``[slices, steps, ...]``."""
    count = math.prod(shape) // length
    if len(shape) > 1 and shape[-1] == length and error.shape[: len(shape) - 1] == shape[:-1]:
        return error.reshape(count, *error.shape[len(shape) - 1 :] or [1])
    for dims in range(max(error.ndim - 1, 1), 0, -1):
        if math.prod(error.shape[:dims]) == count:
            return error.reshape(count, *error.shape[dims:] or [1])
    is_flat = error.shape[: len(shape) - 1] == shape[:-1] and math.prod(error.shape[len(shape) :]) == 1
    if (error.ndim == 1 or is_flat) and error.size and not error.size % count:
        return error.reshape(count, -1)
    raise ValueError(
        f"error has the shape {list(error.shape)}, but the batch has {count} slices of {length} steps. Give "
        "[slices, steps], for all the steps or the last ones. No priority was changed."
    )


def update_slice_priority(members: Sequence[Member], batch: Any, error: Any, eta: float) -> None:
    index, generation = lookup(batch, ("index",)), lookup(batch, ("index_generation",))
    if index is None or generation is None:
        raise KeyError("The batch has no 'index' and 'index_generation', so no priority was changed.")
    ids, slots, generation = _marks(index, generation)
    sliced = [member.options.slices for member in members if member.options.slices]
    if all(each.slice_len != 1 for each in sliced):
        ids, slots, generation = _once_a_row(ids, slots, generation)
    error, routes, updates = as_array("error", error, "biuf"), Routes(members, ids), []
    for member, rows in routes:
        if not member.takes_priorities():
            continue
        if (slices := member.options.slices) is None:
            raise ValueError(f"{member.name} has priorities for rows, not slices. No priority was changed.")
        own = {"index": slots.ravel()[rows], "index_generation": generation.ravel()[rows]}
        if member.is_exact:
            length = _slice_length(member, slices, ids.shape)
            own_error = _error_of_slices(member, error, ids.shape, rows, length)
            own = {key: value.reshape(-1, length) for key, value in own.items()}
        else:  # Only its flags show where each slice ends.
            own_error, key = routes.flat("error", error)[rows], slices.slice_end_key or slices.truncated_key
            if key is not None and (ends := lookup(batch, key)) is not None:
                own[as_key(key)] = routes.numbers("flags", ends, "b")[rows]  # type: ignore[index]
        updates.append((member, *slice_priorities(member.options, own, own_error, eta)))
    for update in updates:
        _send(*update)


def _error_of_slices(
    member: Member, error: np.ndarray, shape: tuple[int, ...], rows: np.ndarray, length: int
) -> np.ndarray:
    """The error as ``[slices, steps, ...]``, for the slices that these of the batch's rows make."""
    starts, total = rows[::length], math.prod(shape)
    is_whole = len(rows) == len(starts) * length and (rows[length - 1 :: length] - starts == length - 1).all()
    is_by_row = error.shape[: len(shape)] == shape or error.shape == (total,)
    if not is_whole or (len(shape) > 1 and shape[-1] % length) or (not is_by_row and (starts % length).any()):
        raise ValueError(
            f"The rows of {member.name} are not whole slices of {length} steps along the last dimension of "
            f"this batch of {list(shape)}. No priority was changed."
        )
    if is_by_row:
        return error.reshape(total, -1)[rows].reshape(len(starts), length, -1)
    return _last_steps(error, shape, length)[starts // length]


def update_if_present(
    members: Sequence[Member], index: Any, generation: Any, patch: Any, version: Any, rule: dict[str, Any]
) -> ConditionalUpdateResult:
    ids, slots, generation = _marks(index, generation)
    routes, slots, generation = Routes(members, ids), slots.ravel(), generation.ravel()
    leaves = routes.patch(patch)
    version = None if version is None else routes.numbers("version", version, "biuf")
    calls = []
    for member, rows in routes:
        if generation[rows[0]] == UNTRACKED:
            raise ValueError(
                f"The rows of {member.name} came with no generation. Give it priorities, or "
                "writer=TensorDictRoundRobinWriter(track_generations=True). Nothing was changed."
            )
        own = {path: _taken(value, rows) for path, value in leaves.items()}
        given = {"index": slots[rows], "patch": own, "version": None if version is None else version[rows]}
        calls.append((member, rows, given | rule))
    for member, rows, given in calls[1:]:  # No row has a negative generation, so this only checks.
        member.buffer.update_if_present(generation=np.full(len(rows), -1), **given)
    updated, rejected = np.zeros((2, ids.size), bool)
    for member, rows, given in calls:
        result = member.buffer.update_if_present(generation=generation[rows], **given)
        updated[rows] = result.updated.numpy()
        if result.version_rejected is not None:
            rejected[rows] = result.version_rejected.numpy()
    masks = [torch.from_numpy(each).reshape(ids.shape) for each in (updated, rejected)]
    return ConditionalUpdateResult(
        updated=masks[0], version_rejected=None if version is None else masks[1], batch_size=ids.shape
    )


def _taken(values: Any, rows: np.ndarray) -> Any:
    if isinstance(values, list):
        return [values[row] for row in rows]
    # A member's rows are often neighbours, which need no copy.
    return values[rows[0] : rows[-1] + 1] if rows[-1] - rows[0] == len(rows) - 1 else values[rows]

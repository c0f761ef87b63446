"""Sending each row of a batch to the member that it belongs to, whatever order and shape the batch has."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from rlrs._tensordict import entries
from rlrs.data.replay_buffers._indexing import KeyPath, as_key, as_numbers, is_batch, leaves_of


def lookup(batch: Any, path: tuple[str, ...]) -> Any:
    """An entry of a TensorDict or of dicts, or None."""
    for name in path:
        if not isinstance(batch, (TensorDictBase, Mapping)):
            return None
        batch = (entries(batch) if type(batch) is TensorDict else batch).get(name, None)
    return batch


def as_array(name: str, values: Any, kinds: str = "iu") -> np.ndarray:
    values = as_numbers(values)
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    array = np.asarray(values)
    if array.dtype.kind not in kinds and array.size:
        wanted = "integers" if kinds == "iu" else "real numbers"
        raise TypeError(f"{name} must be {wanted}, but is {array.dtype}. Nothing was changed.")
    return array


class Routes:
    """Whose each row of a batch is. Iterating gives each member that has some, and their flat positions."""

    def __init__(self, members: Sequence[Any], ids: np.ndarray, name: str = "buffer_ids") -> None:
        self.shape, self.ids = ids.shape, ids.ravel().astype(np.int64, copy=False)
        order = self.ids.argsort(kind="stable")
        ordered = self.ids[order]
        if ordered.size and not 0 <= ordered[0] <= ordered[-1] < len(members):
            raise ValueError(
                f"{name} must be from 0 to {len(members) - 1}, but got "
                f"{ordered[0] if ordered[0] < 0 else ordered[-1]}. Nothing was changed."
            )
        ends = ordered.searchsorted(np.arange(len(members) + 1)).tolist()
        self._routes = [
            (member, order[start:end])
            for member, start, end in zip(members, ends, ends[1:], strict=False)
            if start < end
        ]

    def __iter__(self) -> Iterator[tuple[Any, np.ndarray]]:
        return iter(self._routes)

    def flat(self, name: str, values: Any) -> Any:
        """``values`` with one first dimension for the rows."""
        shape, rows = tuple(values.shape), self.ids.size
        if shape[: len(self.shape)] == self.shape:
            return values.reshape(rows, *shape[len(self.shape) :])
        if shape[:1] == (rows,):
            return values
        raise ValueError(
            f"Got {name} of shape {list(shape)} for rows of shape {list(self.shape)}. Nothing was changed."
        )

    def numbers(self, name: str, values: Any, kinds: str = "iu") -> np.ndarray:
        """``flat``, of numbers. A single one stands for all rows."""
        array = as_array(name, values, kinds)
        return np.full(self.ids.size, array.ravel()[0]) if array.size == 1 else self.flat(name, array)

    def patch(self, patch: Any) -> dict[KeyPath, Any]:
        """The entries of a TensorDict or of dicts, each ``flat``, or a list with an item for each row."""
        if not (isinstance(patch, Mapping) or is_batch(patch)):
            raise TypeError(f"patch must map keys to their new values, but got {type(patch).__name__}.")
        return {path: self._for_rows(repr(as_key(path)), value) for path, value in leaves_of(patch)}

    def _for_rows(self, name: str, value: Any) -> Any:
        if getattr(value, "is_nested", False):
            value = list(value.unbind())
        if isinstance(value, (torch.Tensor, np.ndarray)):
            return self.flat(name, value)
        items = [value]
        if self.shape and isinstance(value, list):
            items = value
            for dim, size in enumerate(self.shape[1:], 1):  # The lists may be nested as the batch is.
                are_lines = all(isinstance(line, list) and len(line) == size for line in items)
                if are_lines and len(items) == math.prod(self.shape[:dim]):
                    items = [item for line in items for item in line]
        if len(items) != self.ids.size:
            raise ValueError(
                f"Got {len(items)} of {name} for rows of shape {list(self.shape)}. Nothing was changed."
            )
        return items


def split_index(index: Any) -> tuple[np.ndarray, np.ndarray]:
    """The members and the slots in a mixture's ``index``."""
    ids, slots = lookup(index, ("buffer_ids",)), lookup(index, ("index",))
    if ids is None or slots is None:
        raise TypeError(
            "A slot alone does not say whose row it is. Give the whole of batch['index'], which has "
            f"'index' and 'buffer_ids', but got {type(index).__name__}. Nothing was changed."
        )
    ids, slots = as_array("buffer_ids", ids), as_array("index", slots)
    if ids.shape != slots.shape:
        if ids.shape != slots.shape[: ids.ndim]:
            raise ValueError(
                f"Got buffer_ids of shape {list(ids.shape)} for slots of shape {list(slots.shape)}."
            )
        ids = np.broadcast_to(ids.reshape(ids.shape + (1,) * (slots.ndim - ids.ndim)), slots.shape)
    return ids, slots


def row_dims(ids: np.ndarray, slots: np.ndarray, generation: np.ndarray | None) -> int:
    """How many dimensions count rows. A row's marks are repeated along dimensions of its own."""
    marks, dims = [slots, ids] if generation is None else [slots, ids, generation], ids.ndim
    while dims > 1 and math.prod(ids.shape) and all((each == each[..., :1]).all() for each in marks):
        marks, dims = [each[..., 0] for each in marks], dims - 1
    return dims

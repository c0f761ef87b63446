"""Reading and changing rows by index or key, for storages and buffers alike."""

from __future__ import annotations

import functools
import json
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDictBase, is_tensorclass
from torch.utils import _pytree

from rlrs._core import NeedsRows, Port
from rlrs.data.replay_buffers._keys import as_path
from rlrs.data.replay_buffers._objects import split_rows

if TYPE_CHECKING:
    from rlrs.data.replay_buffers.storages import Storage

__all__ = ["ROWS", "is_batch", "map_tensors", "read", "read_key", "rewrite", "stack_lazily"]

#: The layout that leaves heterogeneous rows as a list.
ROWS = ("rows", 0, False)


def is_batch(value: Any) -> bool:
    return isinstance(value, TensorDictBase) or is_tensorclass(value)


def map_tensors(function: Any, value: Any) -> Any:
    """Applies ``function`` to each tensor and TensorDict in ``value``."""
    if is_batch(value):
        return function(value)
    convert = lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) or is_batch(leaf) else leaf  # noqa: E731
    return _pytree.tree_map(convert, value, is_leaf=is_batch)


def stack_lazily(rows: Any) -> Any:
    """A lazy stack of a list of rows that allow one, and anything else as it is."""
    if type(rows) is not list or not rows or not all(map(is_batch, rows)):
        return rows
    if any(row.batch_size != rows[0].batch_size for row in rows):
        return rows
    if is_tensorclass(rows[0]):
        return LazyStackedTensorDict.lazy_stack(rows) if len(set(map(type, rows))) == 1 else rows
    return rows if any(map(is_tensorclass, rows)) else LazyStackedTensorDict(*rows)


def _slots(index: Any, used: int) -> tuple[np.ndarray, bool]:
    """The slots that ``index`` names, in its shape, and whether empty ones are to be left out."""
    if isinstance(index, tuple):
        if len(index) != 1:
            raise IndexError(f"An index is a slot, or several, but got {len(index)} dimensions.")
        index = index[0]
    if index is Ellipsis or isinstance(index, slice):
        return np.arange(*(slice(None) if index is Ellipsis else index).indices(used)), True
    slots = index.cpu().numpy() if isinstance(index, torch.Tensor) else np.asarray(index)
    if slots.dtype == bool and slots.shape == (used,):
        return np.flatnonzero(slots), False
    if slots.dtype.kind not in "iu" and slots.size:
        raise IndexError(
            f"An index is an integer, a slice, integers, or a mask of {used} slots; got {index!r}."
        )
    slots = slots.astype(np.int64)
    return np.where((slots < 0) & (slots >= -used), slots + used, slots), False


def _reshape(value: Any, shape: tuple[int, ...]) -> Any:
    """Turns the leading dimension of a batch into ``shape``."""

    def reshape(leaf: Any) -> Any:
        if not (isinstance(leaf, (torch.Tensor, np.ndarray)) or is_batch(leaf)):
            return leaf
        return leaf.reshape(*shape, *leaf.shape[1:]) if shape else leaf[0, ...]

    return reshape(value) if is_batch(value) else _pytree.tree_map(reshape, value, is_leaf=is_batch)


def read(storage: Storage, port: Port, index: Any, as_list: bool = False) -> tuple[Any, Any]:
    """Copies of the rows at ``index``, and their slots."""
    slots, skip = _slots(index, storage._table.used())
    if not slots.size and not storage._table.used():
        return [], torch.zeros(0, dtype=torch.int64)
    layout = ROWS if as_list or slots.ndim == 0 else storage._layout
    rows, info, _ = port.read(slots, skip, layout=layout)
    if storage._heterogeneous and slots.ndim == 0:
        return rows[0], info["index"][0]
    if storage._heterogeneous and not as_list:
        rows = stack_lazily(rows)
    if slots.ndim == 1 or (storage._heterogeneous and type(rows) is list):
        return rows, info["index"]
    return _reshape(rows, slots.shape), info["index"].reshape(slots.shape)


def _entry(row: Any, key: Any) -> Any:
    try:
        for part in as_path(key):
            row = getattr(row, part) if is_tensorclass(row) else row[part]
    except (KeyError, AttributeError, IndexError, TypeError):
        raise KeyError(f"The rows have no key {key!r}.") from None
    return row


def read_key(storage: Storage, port: Port, key: Any) -> Any:
    """A copy of one entry of every stored row; a list where the entries do not stack."""
    slots = np.arange(storage._table.used())
    if not slots.size:
        raise KeyError(f"The buffer is empty, so it has no key {key!r}.")
    rows, _, _ = port.read(slots, True, only=json.dumps(as_path(key)))
    if storage._heterogeneous and type(rows) is list:
        entries = [_entry(row, key) for row in rows]
        tensors = all(isinstance(entry, torch.Tensor) for entry in entries)
        return (
            torch.stack(entries) if tensors and len({(e.shape, e.dtype) for e in entries}) == 1 else entries
        )
    return _entry(rows, key)


def rewrite(storage: Storage, port: Port, index: Any, rows: Any) -> None:
    """Replaces stored rows, or appends if ``index`` names the first slots that have not been used."""
    used = storage._table.used()
    beyond = isinstance(index, slice) and (not used or (index.start or 0) >= used)
    slots, _ = _slots(index, storage.max_size if beyond else used)
    unused = np.arange(used, min(used + slots.size, storage.max_size))
    if slots.size and np.array_equal(slots.ravel(), unused):
        first = (
            rows
            if is_batch(rows) or isinstance(rows, list) or not slots.ndim
            else _pytree.tree_leaves(rows)[0]
        )
        if slots.ndim and len(first) != len(slots):
            raise ValueError(f"Got {len(first)} rows for {len(slots)} indices. Nothing was written.")
        write = port.write
    else:
        write = functools.partial(port.rewrite, slots)
    try:
        write(rows, slots.ndim)
    except NeedsRows:
        write(split_rows(rows, slots.ndim)[0], 1)

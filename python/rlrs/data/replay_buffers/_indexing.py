"""Keys and indices as users give them, and batches of any structure."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDictBase, is_tensorclass

from rlrs._torch import tree_leaves, tree_map
from rlrs._transfer import is_batch

Key: TypeAlias = "str | tuple[Any, ...]"
KeyPath: TypeAlias = tuple[str, ...]


def is_key(index: Any) -> bool:
    return isinstance(index, str) or (isinstance(index, tuple) and bool(index) and all(map(is_key, index)))


def as_path(key: Any) -> KeyPath:
    """A key, nested or not, as the engine takes it."""
    if isinstance(key, str):
        return (key,)
    if isinstance(key, (tuple, list)) and key:
        return tuple(part for each in key for part in as_path(each))
    raise TypeError(f"A key is a string or a tuple of strings, but got {key!r}.")


def as_key(key: Any) -> Key:
    path = as_path(key)
    return path[0] if len(path) == 1 else path


def as_numbers(values: Any) -> Any:
    """A sequence of numbers as a tensor, and anything else as it is."""
    if not isinstance(values, (list, tuple, range)):
        return values
    if len(values) == 1 and isinstance(values[0], torch.Tensor):
        return values[0]
    if isinstance(values, range):
        return torch.arange(len(values)) * values.step + values.start
    return torch.as_tensor(values, dtype=torch.float64 if any(isinstance(v, float) for v in values) else None)


def map_tensors(function: Any, value: Any) -> Any:
    """Applies ``function`` to each tensor and TensorDict in ``value``."""
    if is_batch(value):
        return function(value)
    convert = lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) or is_batch(leaf) else leaf  # noqa: E731
    return tree_map(convert, value, is_leaf=is_batch)


def leaves_in(value: Any) -> list[torch.Tensor]:
    """The tensors of a batch of any structure."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict) or is_batch(value):
        parts: Any = value.values()
    else:
        parts = value if isinstance(value, (list, tuple)) else ()
    return [leaf for each in parts for leaf in leaves_in(each)]


def stack_lazily(rows: Any, shape: tuple[int, ...] = ()) -> Any:
    """A lazy stack of a list of rows that allow one, and anything else as it is."""
    if type(rows) is list and len(shape) == 2 and len(rows) == shape[0] * shape[1]:
        rows = [stack_lazily(rows[start : start + shape[1]]) for start in range(0, len(rows), shape[1])]
    if type(rows) is not list or not rows or not all(map(is_batch, rows)):
        return rows
    if any(row.batch_size != rows[0].batch_size for row in rows):
        return rows
    if is_tensorclass(rows[0]):
        return LazyStackedTensorDict.lazy_stack(rows) if len(set(map(type, rows))) == 1 else rows
    return rows if any(map(is_tensorclass, rows)) else LazyStackedTensorDict(*rows)


def slots_of(index: Any, used: int) -> tuple[np.ndarray, bool]:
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


def grid_slots(index: tuple[Any, ...], envs: int, times: int, locate: Any) -> np.ndarray:
    """The slots at ``[env, time]``. A range of times leaves out those at which one of the rows has gone."""
    index = tuple(each.cpu().numpy() if isinstance(each, torch.Tensor) else each for each in index)
    env = np.broadcast_to(np.arange(envs)[:, None], (envs, times))[index]
    cells = np.array(np.broadcast_to(np.arange(times), (envs, times))[index] * envs + env, np.int64)
    slots = locate(cells.ravel()).reshape(cells.shape)
    if (slots < 0).any() and (index[-1] is Ellipsis or isinstance(index[-1], slice)):
        slots = slots[..., (slots >= 0).reshape(-1, slots.shape[-1]).all(0)]
    if (slots < 0).any():
        time, env = divmod(int(cells[slots < 0][0]), envs)
        raise IndexError(
            f"Environment {env} has no row at time {time}: it has been overwritten, or is being written."
        )
    return slots


def leaves_of(values: Any, above: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """The paths and values in a mapping, whose keys may be nested. Non-tensor entries come as lists."""
    for key in values.keys():  # noqa: SIM118
        value, path = values.get(key), (*above, *as_path(key))
        if isinstance(value, NonTensorData | NonTensorStack):
            yield path, value.reshape(-1).tolist() if value.ndim else value.data
        elif isinstance(value, Mapping) or is_batch(value):
            yield from leaves_of(value, path)
        else:
            yield path, value


def reshape(value: Any, shape: tuple[int, ...]) -> Any:
    """Turns the leading dimension of a batch into ``shape``."""

    def one(leaf: Any) -> Any:
        if not (isinstance(leaf, (torch.Tensor, np.ndarray)) or is_batch(leaf)):
            return leaf
        return leaf.reshape(*shape, *leaf.shape[1:]) if shape else leaf[0, ...]

    return one(value) if is_batch(value) else tree_map(one, value, is_leaf=is_batch)


def count_rows(rows: Any, batch_dims: int) -> int:
    """The rows in a list, or along a batch's first dimensions."""
    if not batch_dims:
        return 1
    if isinstance(rows, (list, range)):
        return len(rows)
    leaves = tree_leaves(rows, is_leaf=lambda each: is_batch(each) or isinstance(each, list))
    shapes = [each.shape for each in leaves if hasattr(each, "shape")]
    shapes += [[len(each)] for each in leaves if isinstance(each, list)]
    if not (shapes and shapes[0]):
        raise ValueError(f"This {type(rows).__name__} is no batch of rows. For a single row, use add.")
    return math.prod(shapes[0][:batch_dims])


def entry(rows: Any, key: Any) -> Any:
    """One entry of a row, of a batch or of a list of rows: a list where those do not stack."""
    if type(rows) is list:
        entries = [entry(row, key) for row in rows]
        tensors = all(isinstance(each, torch.Tensor) for each in entries)
        alike = tensors and len({(each.shape, each.dtype) for each in entries}) == 1
        return torch.stack(entries) if alike else entries
    try:
        for part in as_path(key):
            rows = getattr(rows, part) if is_tensorclass(rows) else rows[part]
    except (KeyError, AttributeError, IndexError, TypeError):
        raise KeyError(f"The rows have no key {key!r}.") from None
    return rows


def trim(out: Any, rows: int) -> Any:
    """``out``, or its start where the batch is shorter."""
    if all(len(leaf) == rows for leaf in tree_leaves(out, is_leaf=is_batch)):
        return out
    return tree_map(lambda leaf: leaf[:rows], out, is_leaf=is_batch)


def copy_into(out: Any, batch: Any) -> None:
    if isinstance(batch, (dict, TensorDictBase, tuple, list)):
        for key, value in enumerate(batch) if isinstance(batch, (tuple, list)) else batch.items():
            copy_into(out[key], value)
    elif (out.shape, out.dtype) != (batch.shape, batch.dtype):
        raise ValueError(
            f"out has {out.dtype} of shape {out.shape} where the batch has {batch.dtype} of {batch.shape}."
        )
    else:
        out[...] = batch

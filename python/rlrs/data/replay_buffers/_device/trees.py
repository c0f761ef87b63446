"""Taking rows of any structure apart into tensors, and putting tensors together in such a structure."""

from __future__ import annotations

import json
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    MetaData,
    NonTensorData,
    TensorDict,
    TensorDictBase,
    UnbatchedTensor,
    is_tensorclass,
)
from torch import Tensor

from rlrs import _tensordict
from rlrs._transfer import CPU
from rlrs.data.replay_buffers._backend import OWN_KEYS
from rlrs.data.replay_buffers._objects import split_rows

#: Keys and positions.
Path = tuple[Any, ...]
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}


def shown(path: Path) -> str:
    if len(path) == 1:
        return f"item {path[0]}" if isinstance(path[0], int) else json.dumps(path[0], ensure_ascii=False)
    return f"({json.dumps(path, ensure_ascii=False)[1:-1]})" if path else "the row"


def refusal(path: Path, why: str, way_out: str = "") -> ValueError:
    return ValueError(f"Cannot store {shown(path)}: {why}. Nothing was written. {way_out}".strip())


class Part(NamedTuple):
    """A batch, or one row, whose ``batch`` is then empty."""

    given: Any
    batch: tuple[int, ...]
    leaves: dict[Path, Tensor]
    #: Where it has None (True), or an empty container (False).
    blanks: dict[Path, bool]

    @property
    def rows(self) -> int:
        return math.prod(self.batch)


class _NoBatch(Exception):
    """Something in it has no batch dimension, so it must be split into rows."""


def _items(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """A container's entries. None for what is no container, or one that fixed rows cannot have."""
    if type(value) is TensorDict:
        return _tensordict.entries(value).items()
    if type(value) in (dict, OrderedDict):
        return value.items() if all(type(key) in (str, int) for key in value) else None
    if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return list(enumerate(value))
    if isinstance(value, (LazyStackedTensorDict, NonTensorData, MetaData, UnbatchedTensor)):
        return None
    if isinstance(value, TensorDictBase):
        return [(key, value.get(key)) for key in value.keys()]  # noqa: SIM118
    return _items(_tensordict.fields_of(value)) if is_tensorclass(value) else None


def _tensor(value: Any, path: Path, is_batched: bool) -> Tensor:
    """An uncommon leaf as a plain tensor."""
    if isinstance(value, UnbatchedTensor):
        raise refusal(path, "an UnbatchedTensor belongs to no row. Expand it to the batch, or leave it out")
    if isinstance(value, Tensor) and not value.is_nested:
        if value.is_meta or value.is_quantized or isinstance(value, torch.nn.UninitializedParameter):
            raise refusal(path, "it is a meta, quantized or uninitialized tensor")
        return value.detach().to_dense().as_subclass(Tensor)
    is_array = isinstance(value, (np.ndarray, np.generic)) and not isinstance(value, np.ma.MaskedArray)
    if is_array and value.dtype.kind in "biufc":
        if not hasattr(torch, value.dtype.name):
            raise refusal(path, f"torch has no {value.dtype.name}")
        # Torch takes no read-only memory, negative strides or foreign byte order.
        return torch.from_numpy(np.require(value, value.dtype.name, ["C", "A", "W", "E"]))
    if is_batched:
        raise _NoBatch
    if type(value) in _NUMBERS and (type(value) is float or -(2**63) <= value < 2**63):
        return torch.from_numpy(np.array(value)).to(_NUMBERS[type(value)])
    way_out = "For strings and other objects, use ListStorage or LazyStackStorage."
    raise refusal(path, "this storage holds only tensors, arrays and numbers", way_out)


def part_of(given: Any, batch_dims: int, dropped: tuple[str, ...] = ()) -> Part:
    leaves: dict[Path, Tensor] = {}
    blanks: dict[Path, bool] = {}
    shapes: list[tuple[Path, Any]] = []

    def visit(value: Any, path: Path) -> None:
        if type(value) is Tensor and value.layout is torch.strided and not (value.is_nested or value.is_meta):
            leaves[path] = value.detach() if value.requires_grad else value
        elif value is None:
            blanks[path] = True
            return
        elif (items := _items(value)) is None:
            leaves[path] = value = _tensor(value, path, batch_dims > 0)
        else:
            found = len(leaves) + len(blanks)
            for key, each in items:
                if path or key not in dropped:
                    visit(each, (*path, key))
            if found == len(leaves) + len(blanks):
                blanks[path] = False
            if isinstance(value, (dict, tuple, list)):
                return
        shapes.append((path, value.shape))

    visit(given, ())
    if batch_dims and not shapes:
        raise _NoBatch
    batch = shapes[0][1][:batch_dims] if batch_dims else ()
    for path, shape in shapes if batch_dims else ():
        if len(shape) < batch_dims or shape[:batch_dims] != batch:
            why = f"it has the shape {list(shape)}, in a batch of {list(batch)}"
            if len(shape) < batch_dims:
                why = f"its shape, {list(shape)}, lacks the batch's {batch_dims} leading dimensions"
            raise refusal(path, why, "For a single row, use add.")
    return Part(given, tuple(batch), leaves, blanks)


def parts_of(rows: Any, batch_dims: int, own_keys: bool) -> tuple[list[Part], int | None]:
    """Those that have rows; and in an ``[envs, time]`` batch, ``time``. A list is rows."""
    dropped, steps = OWN_KEYS if own_keys else (), None
    if not (batch_dims and isinstance(rows, list)):
        try:
            whole = part_of(rows, batch_dims, dropped)
            return [whole] if whole.rows else [], whole.batch[-1] if batch_dims > 1 else None
        except _NoBatch:
            rows, steps = split_rows(rows, batch_dims)
    return [part_of(row, 0, dropped) for row in rows], steps if batch_dims > 1 else None


def remade(
    like: Any,
    leaf: Callable[[Path, Any], Any],
    dims: int,
    batch: tuple[int, ...],
    device: torch.device = CPU,
    path: Path = (),
) -> Any:
    """``like`` with ``leaf`` of each tensor and array, and ``batch`` in place of its first ``dims`` sizes.

    A TensorDict goes without the entries for which ``leaf`` gives None.
    """
    if isinstance(like, (Tensor, np.ndarray)):
        return leaf(path, like)
    if (items := _items(like)) is None:
        return like
    entries = {key: remade(each, leaf, dims, batch, device, (*path, key)) for key, each in items}
    if isinstance(like, dict):
        return type(like)(entries)
    if isinstance(like, (list, tuple)):
        return getattr(like, "_make", type(like))(entries.values())
    is_plain = type(like) is TensorDict
    names = _tensordict.names_of(like) if is_plain else like.names
    names = [None] * len(batch) + list(names[dims:]) if names and any(names[dims:]) else None
    entries = {key: each for key, each in entries.items() if each is not None}
    made = _tensordict.make(entries, (*batch, *like.batch_size[dims:]), device, names)
    return made if is_plain or isinstance(like, TensorDictBase) else type(like).from_tensordict(made)


def insert(batch: Any, path: Path, value: Tensor) -> bool:
    """Puts ``value`` into dicts and TensorDicts. False if something else is in the way."""
    for depth, key in enumerate(path):
        if type(batch) is TensorDict:
            batch.set(path[depth:], value)
            return True
        if type(batch) is not dict:
            return False
        if depth + 1 == len(path):
            batch[key] = value
        else:
            batch = batch.setdefault(key, {})
    return True

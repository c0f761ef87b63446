"""Translation between a simulator's values and frames. Each codec handles one space, and knows its spec."""

from __future__ import annotations

import abc
import copy
import functools
import reprlib
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict.utils import is_non_tensor

from rlrs.data.tensor_specs import (
    Binary,
    Bounded,
    Categorical,
    MultiCategorical,
    MultiOneHot,
    NonTensor,
    OneHot,
    Unbounded,
)
from rlrs.data.tensor_specs._base import as_size
from rlrs.envs._casts import cast, holds_indices, shaped
from rlrs.envs._frames import Frame, Key, path, to_non_tensor

Shape = tuple[int, ...]

# torch cannot compare these types with bounds, so bounded values are stored in a signed one.
_COMPARABLE = {"uint16": np.int32, "uint32": np.int64, "uint64": np.int64}
_INDEX = np.dtype(np.int64)


class Codec(abc.ABC):
    @abc.abstractmethod
    def specs(self) -> dict[Key, Any]:
        """The spec of each key that this codec writes, for one environment."""

    @abc.abstractmethod
    def write(self, value: Any, frame: Frame) -> None:
        """Put a copy of the simulator's ``value`` in ``frame``."""

    @abc.abstractmethod
    def read(self, frame: Frame) -> Any:
        """A value for the simulator, which shares no memory with ``frame``."""


class _Leaf(Codec):
    def __init__(self, key: Key, spec: Any, batch: Shape) -> None:
        self.key, self.spec, self.shape = key, spec, (*batch, *spec.shape)

    def specs(self) -> dict[Key, Any]:
        return {self.key: self.spec}


class Numbers(_Leaf):
    """An array that is stored as it is, in its spec's dtype."""

    def __init__(self, key: Key, spec: Any, batch: Shape, dtype: Any, native_shape: Shape) -> None:
        super().__init__(key, spec, batch)
        self._dtype, self._native_shape = np.dtype(dtype), (*batch, *native_shape)
        self._stored = torch.empty(0, dtype=spec.dtype).numpy().dtype

    def write(self, value: Any, frame: Frame) -> None:
        if type(value) is np.ndarray and value.dtype is self._stored:
            array = value.copy()
        else:
            array = cast(self.key, value, self._stored)
        frame[self.key] = array if array.shape == self.shape else shaped(self.key, array, self.shape)

    def read(self, frame: Frame) -> Any:
        array = frame[self.key]
        if array.shape != self._native_shape:
            array = shaped(self.key, array, self._native_shape)
        if array.dtype is self._dtype:
            return array.copy()
        # A network's floats are rounded to the precision at which the simulator takes them.
        rounds = array.dtype.kind == self._dtype.kind == "f"
        return array.astype(self._dtype) if rounds else cast(self.key, array, self._dtype)


def numbers(key: Key, low: Any, high: Any, shape: Shape, dtype: Any, batch: Shape = ()) -> Numbers:
    """The codec of numbers between two bounds. A scalar is given the shape ``[1]``."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        unbounded = np.isinf(low).all() and np.isinf(high).all()
    else:
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        unbounded = np.all(low <= least) and np.all(high >= most)
    size = shape or (1,)
    if unbounded:
        return Numbers(key, Unbounded(size, dtype=dtype), batch, dtype, shape)
    stored: Any = _COMPARABLE.get(dtype.name)
    if stored is not None:
        top = dtype.type(min(np.iinfo(dtype).max, np.iinfo(stored).max))
        low, high = (np.minimum(bound, top).astype(stored) for bound in (low, high))
    return Numbers(key, Bounded(low, high, size, dtype=stored or dtype), batch, dtype, shape)


class _Choices(_Leaf):
    """One choice or an array of choices, stored as indices from zero or one-hot."""

    def __init__(self, key: Key, counts: Any, start: Any, dtype: Any, batch: Shape, indices: bool) -> None:
        counts = np.asarray(counts)
        self._uneven, self._indices = len(np.unique(counts)) > 1, indices
        spec: Any
        if self._uneven and indices:
            spec = MultiCategorical(counts.tolist(), dtype=dtype)
        elif self._uneven:
            spec = MultiOneHot(counts.ravel().tolist(), dtype=torch.int64)
        elif indices:
            spec = Categorical(int(counts.flat[0]), counts.shape, dtype=dtype)
        else:
            spec = OneHot(int(counts.flat[0]), (*counts.shape, int(counts.flat[0])), dtype=torch.int64)
        super().__init__(key, spec, batch)
        self._counts, self._start, self._dtype = counts, np.asarray(start, _INDEX), np.dtype(dtype)
        self._native_shape = (*batch, *counts.shape)
        # A single choice of a single environment is a Python integer.
        self._first = None if self._native_shape else int(start)

    def write(self, value: Any, frame: Frame) -> None:
        index = shaped(self.key, cast(self.key, value, _INDEX), self._native_shape) - self._start
        if (index < 0).any() or (index >= self._counts).any():
            raise ValueError(f"The simulator returned {value} for {self.key!r}, which is outside its space.")
        if self._indices:
            frame[self.key] = np.asarray(index, self._dtype)
        elif self._uneven:
            index = index.reshape(*self.shape[:-1], -1)
            parts = [index[..., [i]] == np.arange(count) for i, count in enumerate(self._counts.flat)]
            frame[self.key] = np.concatenate(parts, -1).astype(np.int64)
        else:
            frame[self.key] = (index[..., None] == np.arange(self.shape[-1])).astype(np.int64)

    def read(self, frame: Frame) -> Any:
        array = frame[self.key]
        if array.shape != self.shape:
            is_one_vector = not (self._indices or self._counts.ndim)
            if is_one_vector and holds_indices(self.key, array, self._native_shape, self.shape[-1]):
                return self.read({self.key: array[..., None] == np.arange(self.shape[-1])})
            other = "one-hot" if self._indices else "index"
            hint = f" For {other} actions, pass categorical_action_encoding={not self._indices}."
            array = shaped(self.key, array, self.shape, hint)
        if self._indices:
            array = array if array.dtype is _INDEX else cast(self.key, array, _INDEX)
        elif self._uneven:
            parts = np.split(array, np.cumsum(self._counts)[:-1], -1)
            array = np.stack([part.argmax(-1) for part in parts], -1).reshape(self._native_shape)
        elif self._first is not None and array.dtype.kind == "i":
            entries = array.tolist()  # For one short vector, a list is quicker than argmax.
            return entries.index(max(entries)) + self._first
        else:
            array = array.argmax(-1)
        if self._first is not None:
            return int(array) + self._first
        array = array + self._start
        return array if array.dtype is self._dtype else cast(self.key, array, self._dtype)


def _strings(key: Key, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = np.array(value, object)
    if array.shape != shape or not all(isinstance(item, (str, bytes)) for item in array.flat):
        raise ValueError(f"{key!r} must be text of shape {list(shape)}, but got {reprlib.repr(value)}.")
    return array


class Text(NonTensor):
    """Strings. ``space`` is the simulator's."""

    example_data = ""

    def __init__(self, space: Any, shape: Any = None) -> None:
        super().__init__(as_size(shape), "cpu", example_data="", batched=True)
        self.space, self.domain = space, "text"

    def rand(self, shape: Any = None) -> Any:
        if not hasattr(self.space, "sample"):
            return self.zero(shape)
        size, space = as_size(shape) + self.shape, copy.copy(self.space)
        space.seed(int(torch.randint(2**31, ())))
        return to_non_tensor(np.array([space.sample() for _ in range(size.numel())], object).reshape(size))

    def is_in(self, val: Any) -> bool:
        items = np.array(val.tolist() if is_non_tensor(val) else val, object)
        return all(isinstance(item, (str, bytes)) for item in items.flat)


class Strings(Codec):
    """Text. A frame holds it in an array of objects, and a TensorDict as non-tensor data."""

    def __init__(self, key: Key, space: Any, batch: Shape = ()) -> None:
        self._key, self._spec = key, Text(space, space.shape)
        self._shape = (*batch, *self._spec.shape)

    def specs(self) -> dict[Key, Any]:
        return {self._key: self._spec}

    def write(self, value: Any, frame: Frame) -> None:
        frame[self._key] = _strings(self._key, value, self._shape)

    def read(self, frame: Frame) -> Any:
        array = _strings(self._key, frame[self._key], self._shape)
        return tuple(array.tolist()) if array.ndim else array.item()


class _Stacked(_Leaf):
    """A tuple of equal spaces, stored as one array."""

    def __init__(self, part: _Leaf, count: int, batch: Shape) -> None:
        super().__init__(part.key, part.spec.expand(count, *part.spec.shape), batch)
        self._part, self._axis = part, len(batch)

    def write(self, value: Any, frame: Frame) -> None:
        parts = []
        for item in value:
            self._part.write(item, frame)
            parts.append(frame[self.key])
        frame[self.key] = shaped(self.key, np.stack(parts, self._axis), self.shape)

    def read(self, frame: Frame) -> Any:
        parts = np.moveaxis(shaped(self.key, frame[self.key], self.shape), self._axis, 0)
        return tuple(self._part.read({self.key: np.asarray(part)}) for part in parts)


class Group(Codec):
    """A dict or a tuple of spaces, each under its own key."""

    def __init__(self, parts: dict[Any, Codec], as_tuple: bool = False) -> None:
        self._parts, self._as_tuple = parts, as_tuple

    def specs(self) -> dict[Key, Any]:
        return {key: spec for part in self._parts.values() for key, spec in part.specs().items()}

    def write(self, value: Any, frame: Frame) -> None:
        for name, part in self._parts.items():
            part.write(value[name], frame)

    def read(self, frame: Frame) -> Any:
        values = {name: part.read(frame) for name, part in self._parts.items()}
        return tuple(values.values()) if self._as_tuple else values


def gym_codec(space: spaces.Space, key: Key, batch: Shape, indices: bool, *, root: bool = True) -> Codec:
    """The codec of one environment's ``space``, for values with leading dimensions ``batch``.

    The entries of a Dict at the root keep their own names; anything else is stored under ``key``.
    """
    if isinstance(space, spaces.Box):
        return numbers(key, space.low, space.high, space.shape, space.dtype, batch)
    if isinstance(space, spaces.Discrete):
        return _Choices(key, space.n, space.start, space.dtype, batch, indices)
    if isinstance(space, spaces.MultiDiscrete):
        return _Choices(key, space.nvec, space.start, space.dtype, batch, indices)
    if isinstance(space, spaces.MultiBinary):
        spec = Binary(space.shape[-1], space.shape, dtype=torch.int8)
        return Numbers(key, spec, batch, np.int8, space.shape)
    if space.dtype is not None and space.dtype.kind == "U":
        return Strings(key, space, batch)
    inner = functools.partial(gym_codec, batch=batch, indices=indices, root=False)
    if isinstance(space, spaces.Dict):
        names = {name: str(name) for name in space.spaces}
        if "state" in names and "observation" not in names and key != "action":
            names["state"] = "observation"
        keys = {name: ours if root else (*path(key), ours) for name, ours in names.items()}
        return Group({name: inner(space[name], keys[name]) for name in keys})
    if isinstance(space, spaces.Tuple):
        first = inner(space[0], key) if len(space) else None
        if isinstance(first, _Leaf) and all(part == space[0] for part in space):
            return _Stacked(first, len(space), batch)
        return Group({i: inner(part, (*path(key), str(i))) for i, part in enumerate(space)}, as_tuple=True)
    raise NotImplementedError(
        f"{key!r} is a {type(space).__name__} space. The spaces that work are Box, Discrete, MultiDiscrete, "
        "MultiBinary, Text, Dict and Tuple."
    )

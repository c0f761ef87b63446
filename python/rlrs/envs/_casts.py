"""The rules for changes of dtype and shape between a simulator and a batch. Dtypes follow the buffer's."""

from __future__ import annotations

import functools
import reprlib
from typing import Any

import numpy as np

_BOOL, _FLOAT32, _FLOAT64 = np.dtype(bool), np.dtype(np.float32), np.dtype(np.float64)
# So many integers, such as a step's rewards, are quicker to compare as lists.
_FEW = 64


@functools.cache
def _is_always_allowed(source: np.dtype, target: np.dtype) -> bool:
    if source == target or (source == _FLOAT64 and target == _FLOAT32):
        return True
    # NumPy calls int64 to float64 safe, which it is not above 2**53.
    return np.can_cast(source, target) and (source.kind == "b" or source.itemsize < target.itemsize)


def _changed(array: np.ndarray, result: np.ndarray) -> np.ndarray:
    # A mixed comparison rounds, and a round trip wraps around, so each finds what the other misses.
    same = (result == array) & (result.astype(array.dtype) == array)
    return ~(same | ((result != result) & (array != array)))


def cast(key: Any, value: Any, dtype: np.dtype) -> np.ndarray:
    """``value`` as a new array of ``dtype``. No number may change, except from float64 to float32."""
    array = np.asarray(value)
    if _is_always_allowed(array.dtype, dtype):
        return array.astype(dtype, order="C")
    if array.dtype.kind in "iu" and array.size <= _FEW and dtype != np.float16:
        result = array.astype(dtype, order="C")
        if result.tolist() == array.tolist():
            return result
    if array.dtype.hasobject:
        array = np.array(array.tolist())
        if not array.dtype.hasobject:
            return cast(key, array, dtype)
    if array.dtype.kind not in "biuf" and not np.can_cast(array.dtype, _FLOAT64):
        raise ValueError(f"{key!r} must hold numbers that fit {dtype}, but got {reprlib.repr(value)}.")
    with np.errstate(all="ignore"):
        result = array.astype(dtype, order="C")
        changed = _changed(array, result)
    if changed.any():
        holds = {"b": "0 or 1", "f": "numbers of its precision"}.get(dtype.kind, "whole numbers in its range")
        raise ValueError(
            f"{key!r} got {array[changed][0]} ({array.dtype}), but it is {dtype}, which holds {holds}. "
            "Declare the dtype that the values have, or convert them where they are made."
        )
    return result


def wrong_shape(key: Any, shape: Any, expected: Any) -> str:
    return f"{key!r} has shape {list(shape)}, but its spec says {list(expected)}."


@functools.cache
def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def shaped(key: Any, value: np.ndarray, shape: tuple[int, ...], hint: str = "") -> np.ndarray:
    """``value`` in ``shape``, from which it may differ only by dimensions of size 1."""
    if value.squeeze().shape != _squeezed(shape):
        raise ValueError(wrong_shape(key, value.shape, shape) + hint)
    return value.reshape(shape)


def holds_indices(key: Any, value: np.ndarray, batch: tuple[int, ...], n: int) -> bool:
    """Whether ``value`` has an index for each environment, and could not be one vector of ``n`` options."""
    if value.dtype.kind not in "iu" or value.shape != batch or n in (value.size, *batch[-1:]):
        return False
    if ((value < 0) | (value >= n)).any():
        raise ValueError(f"{key!r} got the indices {value.tolist()}, but its options are 0 to {n - 1}.")
    return True


def flag(key: str, value: Any) -> bool:
    """One end flag. None is false."""
    return value is not None and bool(cast(key, value, _BOOL))

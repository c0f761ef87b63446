"""Checks and conversions of the keys and numbers that buffers take as arguments."""

from __future__ import annotations

from typing import Any, TypeAlias

import torch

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

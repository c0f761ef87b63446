"""Strings from and for a simulator. A frame holds them in arrays of objects."""

from __future__ import annotations

import copy
import reprlib
from typing import Any

import numpy as np
import torch
from tensordict.utils import is_non_tensor

from rlrs.data.tensor_specs import TensorSpec
from rlrs.data.tensor_specs._base import Shape, as_size
from rlrs.envs._frames import Key, to_non_tensor


def strings(key: Key, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = np.array(value, object)
    if array.shape != shape or not all(isinstance(item, (str, bytes)) for item in array.flat):
        raise ValueError(f"{key!r} must be text of shape {list(shape)}, but got {reprlib.repr(value)}.")
    return array


class Text(TensorSpec):
    """Strings, which a TensorDict holds as non-tensor data. ``space`` is the simulator's."""

    def __init__(self, space: Any, shape: Shape | None = None) -> None:
        super().__init__(shape, space, domain="text")
        self.dtype = None

    def rand(self, shape: Shape | None = None) -> Any:
        if not hasattr(self.space, "sample"):
            return self.zero(shape)
        size, space = as_size(shape) + self.shape, copy.copy(self.space)
        space.seed(int(torch.randint(2**31, ())))
        return to_non_tensor(np.array([space.sample() for _ in range(size.numel())], object).reshape(size))

    def zero(self, shape: Shape | None = None) -> Any:
        return to_non_tensor(np.full(as_size(shape) + self.shape, "", object))

    def project(self, val: Any) -> Any:
        return val

    def is_in(self, val: Any) -> bool:
        items = np.array(val.tolist() if is_non_tensor(val) else val, object)
        return all(isinstance(item, (str, bytes)) for item in items.flat)

    def to(self, dest: Any) -> Text:
        return self if isinstance(dest, torch.dtype) else super().to(dest)

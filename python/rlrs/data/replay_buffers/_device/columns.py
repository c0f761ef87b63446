"""The rows' memory: one tensor for each field."""

from __future__ import annotations

import copy
from collections.abc import Mapping

import torch
from torch import Tensor

from rlrs._torch import foreach_copy_
from rlrs.data.replay_buffers._device.form import Field, Values
from rlrs.data.replay_buffers._device.trees import Path

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Every kernel takes these. Other types move as the integers of their size.
_COMMON = {torch.bool, torch.int8, torch.float16, torch.bfloat16, torch.float32, torch.float64}
_COMMON |= {torch.complex64, torch.complex128, *_INTEGERS.values()}


class Columns:
    """Nothing here makes the host wait, and no slot is checked."""

    def __init__(self, fields: Mapping[Path, Field], capacity: int, device: torch.device) -> None:
        self._capacity = capacity
        self._rare = {path: dtype for path, (dtype, _) in fields.items() if dtype not in _COMMON}
        self.tensors: Values = {}
        alike: dict[torch.dtype, list[Path]] = {}
        # Otherwise they could be written only in the mode that the first write came in.
        with torch.inference_mode(False):
            for path, (dtype, shape) in fields.items():
                dtype = _INTEGERS[dtype.itemsize] if path in self._rare else dtype
                self.tensors[path] = torch.empty(capacity, *shape, dtype=dtype, device=device)
                if shape.numel():
                    alike.setdefault(dtype, []).append(path)
        # One launch copies all the fields of a dtype.
        self._groups = list(alike.values())

    def clone(self) -> Columns:
        clone = copy.copy(self)
        with torch.inference_mode(False):
            clone.tensors = {path: column.clone() for path, column in self.tensors.items()}
        return clone

    def _as_stored(self, values: Values) -> Values:
        rare = (path for path in self._rare if path in values)
        return values | {path: values[path].resolve_conj().view(self.tensors[path].dtype) for path in rare}

    def take(self, path: Path, slots: Tensor) -> Tensor:
        taken = self.tensors[path].index_select(0, slots)
        return taken.view(self._rare[path]) if path in self._rare else taken

    def append(self, start: int, count: int, values: Values) -> None:
        """Writes ``count`` rows round the ring. Where they are more than it holds, the last ones stay."""
        values, done = self._as_stored(values) if self._rare else values, max(count - self._capacity, 0)
        while done < count:
            slot = (start + done) % self._capacity
            size = min(count - done, self._capacity - slot)
            for group in self._groups:
                sources = [
                    values[path] if size == count else values[path][done : done + size] for path in group
                ]
                foreach_copy_([self.tensors[path][slot : slot + size] for path in group], sources)
            done += size

    def put(self, slots: Tensor, values: Values, chosen: Tensor | None = None) -> None:
        """Changes some fields, to all ``values`` or the ``chosen``. The slots must differ from each other."""
        for path, own in self._as_stored(values).items():
            self.tensors[path].index_copy_(0, slots, own if chosen is None else own.index_select(0, chosen))

"""One buffer in a mixture of them, which draws its share of a batch as it would by itself."""

from __future__ import annotations

import math
import os
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase

from rlrs._tensordict import entries, make_like
from rlrs.data.replay_buffers._backend import Backend, Options
from rlrs.data.replay_buffers._buffer import ReplayBuffer, backend_under, gate_of
from rlrs.data.replay_buffers._engine import NothingToSampleError
from rlrs.data.replay_buffers._indexing import as_key
from rlrs.data.replay_buffers.samplers import PrioritizedSampler, RandomSampler, SliceSampler
from rlrs.data.replay_buffers.samplers._base import is_native

#: What a buffer says of the rows that it draws.
MARKS = ("index", "index_generation", "priority_weight")


class Part(NamedTuple):
    """One draw from one member."""

    member: Member
    rows: Any
    #: Its ``index`` and whatever else is known of each row.
    marks: dict[Any, Any]


class Member:
    def __init__(self, buffer: ReplayBuffer, number: int, name: str) -> None:
        self.buffer, self.number, self.name = buffer, number, name
        self._backend: Backend | None = None
        self.refresh()

    def refresh(self) -> None:
        """Follows a buffer that has been loaded, or given other parts."""
        if (backend := backend_under(self.buffer)) is self._backend:
            return
        self._backend, self.options, self.heterogeneous = backend, backend.options, backend.heterogeneous
        gate, sampler, slices = gate_of(self.buffer), self.buffer.sampler, backend.options.slices
        self.waits = gate.limiter is not None
        is_random = is_native(sampler) and isinstance(
            sampler, (RandomSampler, PrioritizedSampler, SliceSampler)
        )
        #: A draw that is thrown away costs it nothing.
        self.is_repeatable = is_random and not (self.waits or gate.cap or backend.options.epochs)
        #: It gives as many rows as it is asked for, or else has come to the end of an epoch.
        self.is_exact = slices is None or slices.strict or slices.pad or slices.batch_time
        self._is_divisible = self.is_exact and (slices is None or slices.slice_len is not None)
        #: Draws that were made for a batch which another member could not complete, and the process's id.
        self._kept: list[tuple[int, int, list[Part]]] = []

    def takes_priorities(self) -> bool:
        return backend_under(self.buffer).takes_priorities()

    def pools(self) -> bool:
        """Whether one draw can stand for several smaller ones."""
        is_plain = not (self.buffer.transform.on_read or self.options.as_list)
        return self.is_repeatable and self._is_divisible and is_plain

    def can_draw(self, size: int) -> bool:
        return self._find_kept(size) is not None or self.buffer.can_sample(size)

    def keep(self, size: int, parts: list[Part]) -> None:
        if not self.is_repeatable and parts:
            self._kept.append((os.getpid(), size, parts))

    def forget(self) -> None:
        self._kept.clear()

    def _find_kept(self, size: int) -> int | None:
        if not self._kept:
            return None
        return next((at for at, kept in enumerate(self._kept) if kept[:2] == (os.getpid(), size)), None)

    def draw(self, size: int) -> list[Part]:
        """``size`` rows. Where an epoch ends short of that, the next one gives the rest."""
        if (at := self._find_kept(size)) is not None:
            return self._kept.pop(at)[2]
        parts: list[Part] = []
        while size > 0:
            try:
                # The whole batch waits, with the caller's timeout.
                rows, info = (
                    self.buffer.sample(size, True, timeout=0)
                    if self.waits
                    else self.buffer.sample(size, True)
                )
            except (NothingToSampleError, TimeoutError) as error:
                raise NothingToSampleError(f"Cannot draw {size} rows from {self.name}: {error}") from None
            parts.append(self._part(rows, info))
            if self.options.epochs is None or not self._is_divisible:
                break
            size -= math.prod(info["index"].shape)
        return parts

    def _part(self, rows: Any, info: dict[Any, Any]) -> Part:
        """Takes the marks out of the rows. Those have gone through the member's transforms, so they count."""
        if type(rows) is dict:
            rows = dict(rows)
            return Part(self, rows, {key: rows.pop(key, value) for key, value in info.items()})
        if not isinstance(rows, TensorDictBase):
            return Part(self, rows, info)
        if type(rows) is TensorDict:
            rest = dict(entries(rows))
            marks = {key: rest.pop(key) for key in MARKS if key in rest}
            rows = make_like(rows, rest)
        else:
            marks = {key: found for key in MARKS if (found := rows.get(key, None)) is not None}
            rows = rows.exclude(*marks)
        if not self.options.own_keys or marks.keys() != info.keys():
            marks = self._marks_from(info, rows, marks if self.options.own_keys else {})
        return Part(self, rows, marks)

    def _marks_from(self, info: dict[Any, Any], rows: Any, marks: dict[Any, Any]) -> dict[Any, Any]:
        """Adds what only the info has. Flags go into the rows too, as a TensorDict buffer puts them there."""
        drawn, shape = info["index"].shape, rows.batch_size
        if shape[: len(drawn)] != drawn and shape.numel() != drawn.numel():
            if "index" in marks:
                return marks
            raise ValueError(
                f"The transform of {self.name} made a batch of size {list(shape)} from {drawn.numel()} rows, "
                "and kept no 'index' to say which they are. Give the transform to the whole mixture."
            )
        for key, value in info.items():
            if key in marks or not isinstance(value, torch.Tensor) or value.shape[: len(drawn)] != drawn:
                continue
            rest = value.shape[len(drawn) :]
            if shape[: len(drawn)] == drawn and len(shape) > len(drawn):
                value = value.reshape(*drawn, *[1] * (len(shape) - len(drawn)), *rest).expand(*shape, *rest)
            marks[key] = value = value.reshape(*shape, *rest).to(rows.device)
            if key not in MARKS and not self.options.own_keys:
                _flag(rows, key, value, self.options)
        return marks


def _flag(rows: Any, key: Any, value: torch.Tensor, options: Options) -> None:
    cut = options.slices and options.slices.truncated_key
    if not cut or as_key(cut) != key:
        rows.set(key, value)
        return
    done, terminated = ((*cut[:-1], name) for name in ("done", "terminated"))
    if rows.get(terminated, None) is None:
        rows.set(terminated, rows.get(done, torch.zeros_like(value)).clone())
    for each in (cut, done):
        stored = rows.get(each, None)
        rows.set(each, value if stored is None else stored | value.reshape(stored.shape))

"""One buffer in a mixture of them, which draws its share of a batch as it would by itself."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase

from rlrs._tensordict import entries, make_like
from rlrs.data.replay_buffers._backend import Backend, Options
from rlrs.data.replay_buffers._buffer import ReplayBuffer, backend_under, gate_of
from rlrs.data.replay_buffers._engine import NothingToSampleError
from rlrs.data.replay_buffers._indexing import KeyPath, as_key
from rlrs.data.replay_buffers._limits import holds_up_writer
from rlrs.data.replay_buffers.samplers._base import is_native

#: What a buffer says of the rows that it draws.
MARKS = ("index", "index_generation", "priority_weight")


class Part(NamedTuple):
    """One draw from one member."""

    member: Member
    rows: Any
    #: Its ``index`` and whatever else is known of each row.
    marks: dict[Any, Any]
    #: The rows that were drawn for it, before any transform.
    drawn: int = 0


@dataclass(eq=False)
class _Kept:
    #: A forked process must not give them again.
    pid: int
    size: int
    parts: list[Part]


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
        options, is_own = backend.options, not is_native(sampler)
        #: A draw that is thrown away costs it nothing.
        self.is_repeatable = not (is_own or self.waits or gate.cap or options.epochs or options.uses)
        #: Its slices are not short, or else padded.
        self.is_exact = slices is None or not slices.may_be_short or slices.pad or slices.batch_time
        #: Two draws give what one of both their sizes would.
        self._adds_up = self.is_exact and not options.selector and (slices is None or bool(slices.slice_len))
        #: Shares, whole or not, that were drawn for batches which could not be completed.
        self._kept: list[_Kept] = []

    def takes_priorities(self) -> bool:
        return backend_under(self.buffer).takes_priorities()

    def takes(self, rows: int) -> bool:
        """Whether a write of so many rows would not have to wait now."""
        backend = backend_under(self.buffer)
        has_room = not self.options.uses or rows > backend.capacity or backend.has_room(rows)
        return has_room and gate_of(self.buffer).may_write(backend)

    def pools(self) -> bool:
        """Whether one draw can stand for several smaller ones."""
        is_plain = not (self.buffer.transform.on_read or self.options.as_list)
        return self.is_repeatable and self._adds_up and is_plain

    def can_draw(self, size: int) -> bool:
        if self._kept and (kept := self._find_kept(size)) and not (size := self._lacking(size, kept.parts)):
            return True
        return self.buffer.can_sample(size) and not self._is_short(size)

    def _is_short(self, size: int) -> bool:
        """Rows that are used up are not taken before there are enough, unless no more can come till then."""
        if not self.options.uses or self.options.slices is not None or len(self.buffer) >= size:
            return False
        gate_of(self.buffer).ask_for_rows(backend := backend_under(self.buffer))
        return not holds_up_writer(backend)

    def keep(self, size: int, parts: list[Part]) -> None:
        """They come before those that it has kept already: put the newest back first."""
        if not self.is_repeatable and parts:
            self._kept.insert(0, _Kept(os.getpid(), size, parts))

    def forget(self) -> None:
        self._kept.clear()

    def _find_kept(self, size: int) -> _Kept | None:
        return next((kept for kept in self._kept if (kept.pid, kept.size) == (os.getpid(), size)), None)

    def _lacking(self, size: int, parts: list[Part]) -> int:
        """The end of an epoch or of a queue may cut a draw short, and then the next gives the rest."""
        goes_on = not parts or ((self.options.epochs or self.options.uses) and self._adds_up)
        return max(size - sum(part.drawn for part in parts), 0) if goes_on else 0

    def draw(self, size: int) -> list[Part]:
        parts: list[Part] = []
        try:
            if self.is_repeatable:
                return [self._part(*self.buffer.sample(size, True))]
            if self._kept and (kept := self._find_kept(size)):
                self._kept.remove(kept)
                parts = kept.parts
            while rest := self._lacking(size, parts):
                if self._is_short(rest):
                    raise NothingToSampleError("It has too few unread rows. Write more, or pass wait=True.")
                # It is the whole batch that waits, with the caller's timeout.
                drawn = (
                    self.buffer.sample(rest, True, timeout=0)
                    if self.waits
                    else self.buffer.sample(rest, True)
                )
                parts.append(self._part(*drawn))
            return parts
        except BaseException as error:
            self.keep(size, parts)
            if isinstance(error, NothingToSampleError) or (self.waits and isinstance(error, TimeoutError)):
                raise NothingToSampleError(f"Cannot draw {size} rows from {self.name}: {error}") from None
            raise

    def _part(self, rows: Any, info: dict[Any, Any]) -> Part:
        """Takes the marks out of the rows. Those have gone through the member's transforms, so they count."""
        drawn = math.prod(info["index"].shape)
        if type(rows) is dict:
            rows = dict(rows)
            return Part(self, rows, {key: rows.pop(key, value) for key, value in info.items()}, drawn)
        if not isinstance(rows, TensorDictBase):
            return Part(self, rows, info, drawn)
        if type(rows) is TensorDict:
            rest = dict(entries(rows))
            marks = {key: rest.pop(key) for key in MARKS if key in rest}
            rows = make_like(rows, rest)
        else:
            marks = {key: found for key in MARKS if (found := rows.get(key, None)) is not None}
            rows = rows.exclude(*marks)
        if not self.options.own_keys or marks.keys() != info.keys():
            marks = self._marks_from(info, rows, marks if self.options.own_keys else {})
        return Part(self, rows, marks, drawn)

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


def add_end_flags(rows: Any, truncated: KeyPath, no: torch.Tensor) -> None:
    """Gives rows all three end flags, as a slice sampler does. Each says what the stored ones imply."""
    keys = (*truncated[:-1], "done"), (*truncated[:-1], "terminated"), truncated
    done, terminated, cut = stored = [rows.get(key, None) for key in keys]
    if all(each is not None for each in stored):
        return
    no = next((torch.zeros_like(each) for each in stored if each is not None), no)
    if done is None:
        done = (no if terminated is None else terminated) | (no if cut is None else cut)
    terminated = done & ~(no if cut is None else cut) if terminated is None else terminated
    rows.update(dict(zip(keys, (done, terminated, done & ~terminated if cut is None else cut), strict=True)))


def _flag(rows: Any, key: Any, value: torch.Tensor, options: Options) -> None:
    cut = options.slices and options.slices.truncated_key
    if not cut or as_key(cut) != key:
        rows.set(key, value)
        return
    add_end_flags(rows, cut, torch.zeros_like(value))
    for each in (cut, (*cut[:-1], "done")):
        rows.set(each, rows.get(each) | value.reshape(rows.get(each).shape))

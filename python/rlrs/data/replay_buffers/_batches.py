"""From the rows that a backend gives to the batch that a user gets."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from rlrs._tensordict import batch_size_of, entries
from rlrs.data.replay_buffers._backend import Backend, Drawn, Layout, Slicing
from rlrs.data.replay_buffers._context import holding
from rlrs.data.replay_buffers._indexing import as_key, leaves_in, map_tensors, stack_lazily, trim
from rlrs.data.replay_buffers._storage import Storage, deliver, is_away
from rlrs.data.replay_buffers._transforms import DRAWN, Order, Transforms


def slice_flags(slices: Slicing | None, lengths: list[int] | None, index: Any) -> dict[Any, Any]:
    """The slices' ends and padding, for callers whose batches have no place for them."""
    if slices is None or not lengths:
        return {}
    real, padded = torch.tensor(lengths)[:, None], slices.batch_time or slices.pad
    steps = torch.arange(torch.Size(index.shape).numel() // len(lengths) if padded else max(lengths))
    mask, last = steps < real, steps == real - 1
    ends = (last if padded else last[mask]).reshape(*index.shape, 1)
    flags = {slices.truncated_key: ends}
    if slices.slice_end_key is not None:
        flags[slices.slice_end_key] = ends
    if padded:
        flags[slices.mask_key] = mask.reshape(index.shape)
    return {as_key(key): each for key, each in flags.items() if key is not None}


def slice_marks(slices: Slicing, rows: Any) -> dict[Any, Any]:
    """The stored flags that the engine has raised where these slices start and end."""
    paths = [slices.init_key]
    if slices.truncated_key is not None:
        paths += [(*slices.truncated_key[:-1], name) for name in ("done", "terminated")]
    marks = {as_key(path): rows.get(path, None) for path in paths if path is not None}
    return {key: flags for key, flags in marks.items() if flags is not None}


def _add_keys(batch: Any, info: dict[Any, Any]) -> None:
    if type(batch) is dict:
        batch.update(info)
    elif isinstance(batch, TensorDictBase):
        rows = info["index"].shape
        for key, value in info.items():
            value = torch.as_tensor(value)
            if value.shape[: len(rows)] != rows or batch.batch_size[: len(rows)] != rows:
                continue
            extra = batch.batch_size[value.ndim :]
            value = value.reshape(value.shape + (1,) * len(extra)).expand(value.shape + extra)
            with batch.unlock_():
                batch.set(key, value)


@dataclass(frozen=True, slots=True)
class Delivery:
    """Collates, adds the buffer's keys, moves to the device and transforms."""

    backend: Backend
    storage: Storage
    collate_fn: Callable[[Any], Any] | None
    pin_memory: bool
    transforms: Transforms
    #: The engine chose the rows, so their order is known.
    is_native: bool

    def layout(self, layout: str | None, padding_value: float, padding_side: str) -> Layout:
        if layout not in ("padded", "jagged") or padding_side not in ("left", "right"):
            raise ValueError(
                f"layout must be 'padded' or 'jagged' and padding_side 'left' or 'right', "
                f"but got {layout!r} and {padding_side!r}."
            )
        if not self.backend.heterogeneous or self.collate_fn is not None:
            raise ValueError(
                "layout collates the rows of a ListStorage or LazyStackStorage that has no collate_fn."
            )
        if layout == "jagged" and (padding_value != 0 or padding_side != "right"):
            raise ValueError("padding_value and padding_side need layout='padded'.")
        return Layout(layout, padding_value, padding_side == "left")

    def of_drawn(self, drawn: Drawn, out: Any) -> tuple[Any, dict[Any, Any]]:
        (batch, info, lengths), collate = drawn, self.collate_fn
        if out is not None:
            batch = trim(out, len(info["index"]))
        if collate is not None:
            batch = collate(batch)
        elif self.backend.heterogeneous:
            batch = stack_lazily(batch, info["index"].shape)
        if self.backend.options.slices is not None:
            self._describe_slices(batch, info, lengths)
        # Where the rows are on the device already, only the flags of slices have been made on the host.
        if is_away(self.storage) and (self.backend.is_on_host or lengths):
            delivered, info = deliver(self.storage, (batch, info))
            batch = delivered if all(each.is_cpu for each in leaves_in(out)) else batch
        if self.backend.options.own_keys:
            flat = type(batch) is TensorDict and len(batch_size_of(batch)) == 1
            if flat and collate is None and out is None and self.backend.is_untouched:
                entries(batch).update(info)
            else:
                _add_keys(batch, info)
        if self.pin_memory and out is None and not is_away(self.storage):
            batch = map_tensors(lambda each: each.pin_memory(), batch)
        if self.transforms.on_read:
            with holding(DRAWN, self._order(lengths, info["index"])):
                batch = self.transforms(batch)
        return batch, info

    def of_indexed(self, rows: Any, slots: Any) -> Any:
        if self.collate_fn is not None and slots.ndim:
            rows = self.collate_fn(rows)
        if self.backend.options.own_keys:
            _add_keys(rows, {"index": slots})
        return self.transforms(deliver(self.storage, rows))

    def _describe_slices(self, batch: Any, info: dict[Any, Any], lengths: list[int] | None) -> None:
        slices = self.backend.options.slices
        if not self.backend.options.own_keys:
            info.update(slice_flags(slices, lengths, info["index"]))
        if slices and info["index"].ndim == 2 and (name := slices.time_name) and type(batch) is TensorDict:
            batch.names = [None, name, *(None if own == name else own for own in batch.names[2:])]

    def _order(self, lengths: list[int] | None, index: Any) -> Order | None:
        rows, epochs = torch.Size(index.shape).numel(), self.backend.options.epochs
        if lengths is not None:  # Padding makes them equal.
            return Order(rows, lengths if sum(lengths) == rows else [rows // len(lengths)] * len(lengths))
        return Order(rows, [rows] if epochs and not epochs.shuffle else None) if self.is_native else None

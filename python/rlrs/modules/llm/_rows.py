"""Texts and sequences of any length, moved between a TensorDict of any batch shape and a flat batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from tensordict import (
    LazyStackedTensorDict,
    NestedKey,
    NonTensorData,
    NonTensorStack,
    TensorDictBase,
    unravel_key,
)
from tensordict.utils import is_non_tensor
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Side = Literal["left", "right"]

# Of prompts in an environment, or of responses in one generation.
MOST_ROWS = 2**20


class Padded(NamedTuple):
    """Sequences ``[rows, length, ...]``, and a mask ``[rows, length]`` that is false at padding."""

    values: Tensor
    mask: Tensor

    @classmethod
    def of(cls, rows: Sequence[Any]) -> Padded:
        """From tensors or lists of tokens, padded on the right."""
        tensors = [row if isinstance(row, Tensor) else _tokens(row) for row in rows]
        values = pad_sequence(tensors, batch_first=True)
        return cls(values, span(torch.tensor([len(row) for row in tensors], device=values.device)))

    @property
    def lengths(self) -> Tensor:
        return self.mask.sum(-1)

    def moved(self, mask: Tensor, fill: float = 0) -> Padded:
        """The same sequences, at the true places of another mask."""
        values = self.values.new_full((*mask.shape, *self.values.shape[2:]), fill)
        return Padded(values.index_put((mask,), self.values[self.mask]), mask)

    def padded(self, side: Side, fill: float = 0) -> Padded:
        """The same sequences, with as little padding as possible, all on one side."""
        mask = span(self.lengths)
        return self.moved(mask.flip(-1) if side == "left" else mask, fill)

    def followed_by(self, other: Padded) -> Padded:
        return Padded(torch.cat([self.values, other.values], 1), torch.cat([self.mask, other.mask], 1))

    def repeated(self, times: int) -> Padded:
        return Padded(*(part.repeat_interleave(times, 0) for part in self))

    def to(self, device: torch.device) -> Padded:
        return Padded(self.values.to(device), self.mask.to(device))

    def rows(self) -> tuple[Tensor, ...]:
        return self.values[self.mask].split(self.lengths.tolist())


def home_of(tensordict: TensorDictBase) -> torch.device:
    """Where the tokens of a batch's texts belong: on its device, or else with its tensors."""
    return _device_within(tensordict) or torch.device("cpu")


def _device_within(value: Any) -> torch.device | None:
    if isinstance(value, Tensor):
        return value.device
    if not isinstance(value, TensorDictBase) or is_non_tensor(value):
        return None
    if value.device is not None:
        return value.device
    parts = value.tensordicts[:1] if isinstance(value, LazyStackedTensorDict) else value.values()
    devices = [device for part in parts if (device := _device_within(part)) is not None]
    return next((device for device in devices if device.type != "cpu"), None)


def _tokens(row: Any) -> Tensor:
    if isinstance(row, str) or is_chat(row):
        raise TypeError(f"Expected tokens, but got the text {row!r}. Choose the module's text mode.")
    return torch.as_tensor(row, dtype=None if len(row) else torch.int64)


def span(lengths: Tensor, width: int | None = None) -> Tensor:
    """A mask that is true at the first ``lengths[i]`` places of row ``i``."""
    width = int(lengths.max()) if width is None else width
    return torch.arange(width, device=lengths.device) < lengths.unsqueeze(-1)


def is_chat(value: Any) -> bool:
    return (
        isinstance(value, (list, tuple))
        and len(value) > 0
        and all(isinstance(message, Mapping) and "role" in message for message in value)
    )


def path(key: NestedKey) -> tuple[str, ...]:
    key = unravel_key(key)
    return (key,) if isinstance(key, str) else key


def has(tensordict: TensorDictBase, key: NestedKey) -> bool:
    *parents, name = path(key)
    for parent in parents:
        tensordict = tensordict.get(parent, None)
        if not isinstance(tensordict, TensorDictBase) or is_non_tensor(tensordict):
            return False
    return name in tensordict


def _whole(tensordict: TensorDictBase, key: NestedKey) -> Any:
    """The entry, or None where a lazy stack holds it in pieces."""
    if not has(tensordict, key):
        raise KeyError(f"The batch has no entry {key!r}. It has {list(tensordict.keys(True))}.")
    value = tensordict
    for name in path(key):
        if isinstance(value, LazyStackedTensorDict):
            return None
        value = value.get(name)
    return value


def is_dense(tensordict: TensorDictBase, key: NestedKey) -> bool:
    value = _whole(tensordict, key)
    return isinstance(value, Tensor) and not value.is_nested


def read_rows(tensordict: TensorDictBase, key: NestedKey) -> list[Any]:
    """The entry of each row, in row-major order."""
    value = _whole(tensordict, key)
    if value is None:
        if tensordict.ndim == 0:
            raise TypeError(f"{key!r} must hold one text or one sequence for each row.")
        return [row for part in tensordict.unbind(0) for row in read_rows(part, key)]
    rows = [value if isinstance(value, Tensor) else value.tolist()]
    for _ in tensordict.batch_size:
        rows = [row for part in rows for row in (part.unbind(0) if isinstance(part, Tensor) else part)]
    return rows


def _read_unmasked(tensordict: TensorDictBase, key: NestedKey) -> Padded:
    if not tensordict.batch_size.numel():
        raise ValueError(f"The batch is empty: its size is {list(tensordict.batch_size)}.")
    if is_dense(tensordict, key):
        values = tensordict.get(key)
        if values.ndim == tensordict.ndim + 1:
            values = values.reshape(tensordict.batch_size.numel(), values.shape[-1])
            return Padded(values, torch.ones_like(values, dtype=torch.bool))
    else:
        rows = read_rows(tensordict, key)
        if all(getattr(row, "ndim", 1) == 1 for row in rows):
            return Padded.of(rows) if isinstance(rows[0], Tensor) else Padded.of(rows).to(home_of(tensordict))
    raise ValueError(
        f"{key!r} must have one dimension more than the batch, whose size is {list(tensordict.batch_size)}. "
        "Give the TensorDict its batch size."
    )


def table_mask_key(key: NestedKey) -> tuple[str, ...]:
    """Where a replay buffer's padded layout puts the mask of ``key``."""
    return ("masks", *path(key))


def read(
    tensordict: TensorDictBase,
    key: NestedKey,
    mask_key: NestedKey | None = None,
    infer_mask: Callable[[Tensor], Tensor] | None = None,
) -> Padded:
    """The sequences of an entry, where they lie in it; ragged ones are padded on the right.

    Padding is whatever ``mask_key`` or a replay buffer's mask marks. With neither, ``infer_mask`` finds it in
    a dense tensor.
    """
    values, mask = _read_unmasked(tensordict, key)
    marks = [name for name in (mask_key, table_mask_key(key)) if name is not None and has(tensordict, name)]
    for name in marks:
        marked = _read_unmasked(tensordict, name).values
        if marked.shape != mask.shape:
            raise ValueError(
                f"{name!r} has length {marked.shape[-1]}, but {key!r} has length {mask.shape[-1]}. "
                "A mask needs one entry for each token."
            )
        mask = mask & marked.bool()
    if not marks and infer_mask is not None and is_dense(tensordict, key):
        mask = infer_mask(values)
    return Padded(values, mask)


def arrange(rows: Sequence[Any], shape: Sequence[int], stack: Callable[[list[Any]], Any]) -> Any:
    """Stack a flat list into ``shape``, a dimension at a time."""
    for size in reversed(shape):
        rows = [stack(list(rows[start : start + size])) for start in range(0, len(rows), size)]
    return rows[0]


def objects(rows: Sequence[Any], shape: Sequence[int]) -> Any:
    """Texts or chats as an entry of a TensorDict of this batch size."""
    return arrange([NonTensorData(row) for row in rows], shape, lambda parts: NonTensorStack(*parts))


def dense(values: Tensor, shape: Sequence[int]) -> Tensor:
    """``[rows, ...]`` as ``[*shape, ...]``."""
    return values.reshape((*shape, *values.shape[1:]))


def with_samples(tensordict: TensorDictBase, samples: int) -> TensorDictBase:
    """A new TensorDict with each row ``samples`` times, along a new last batch dimension."""
    return TensorDictBase.maybe_dense_stack([tensordict.copy() for _ in range(samples)], tensordict.ndim)


def forget_table_mask(tensordict: TensorDictBase, key: NestedKey) -> None:
    """Drop a replay buffer's mask of an entry that is being replaced."""
    if has(tensordict, table_mask_key(key)):
        tensordict.del_(table_mask_key(key))

"""Prompts, one at a time, from an iterable of prompts or of batches of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor
from torch.utils.data import default_collate

from rlrs.modules.llm._rows import is_chat

# A prompt, and the other fields of its record.
Record = tuple[Any, dict[str, Any]]


def _is_prompt(value: Any) -> bool:
    if isinstance(value, str) or is_chat(value):
        return True
    if hasattr(value, "ndim"):
        # A NumPy array of strings or objects is a batch.
        return value.ndim == 1 and getattr(value.dtype, "kind", None) not in ("U", "O")
    return isinstance(value, (list, tuple)) and all(isinstance(token, int) for token in value)


def _uncollate(batch: Any) -> list[Any]:
    """The inverse of torch's ``default_collate``, which turns a batch of lists into a list of batches."""
    if isinstance(batch, Tensor):
        return batch.tolist() if batch.ndim == 1 else list(batch)
    if isinstance(batch, Mapping):
        return [
            dict(zip(batch, row, strict=True)) for row in zip(*map(_uncollate, batch.values()), strict=True)
        ]
    if all(isinstance(item, (str, bytes)) for item in batch):
        return list(batch)
    return [list(row) for row in zip(*map(_uncollate, batch), strict=True)]


def _entries(item: Any) -> dict[str, Any]:
    return {key: item[key] for key in item.keys()}  # noqa: SIM118


def _rows(column: Any) -> Iterable[Any]:
    """The rows of a batch's column, or of a mapping of columns."""
    if isinstance(column, Mapping):
        rows = zip(*map(_rows, column.values()), strict=True)
        return [dict(zip(column, row, strict=True)) for row in rows]
    if isinstance(column, str) or not isinstance(column, Iterable):
        raise TypeError(f"A batch of records needs a list of values under each key, but got {column!r}.")
    return column


def _find_prompt(record: Mapping[str, Any], name: tuple[str, ...]) -> tuple[str, Any]:
    """The record's key that holds the prompt, or its group, and the prompt or batch of prompts."""
    key = next((key for key in (name[0], "prompt", "input_ids") if key in record), None)
    if key is None:
        raise KeyError(f'A record needs its prompt under {name[0]!r} or "prompt", but has {list(record)}.')
    value = record[key]
    if isinstance(value, (Mapping, TensorDictBase)):
        value = _find_prompt(_entries(value), name[1:] or ("prompt",))[1]
    return key, value


def _records(item: Any, name: tuple[str, ...]) -> Iterator[Record]:
    if isinstance(item, TensorDictBase):
        for row in item.unbind(0) if item.ndim else [_entries(item)]:
            yield from _records(row, name)
    elif isinstance(item, Mapping):
        key, prompt = _find_prompt(item, name)
        if _is_prompt(prompt):
            yield prompt, {other: value for other, value in item.items() if other != key}
        else:
            for row in _rows(item):
                yield from _records(row, name)
    elif _is_prompt(item):
        yield item, {}
    elif isinstance(item, Iterable) and getattr(item, "ndim", None) != 0:
        for part in item:
            yield from _records(part, name)
    else:
        raise TypeError(
            f"Expected text, chat messages, tokens, or a dict or batch of them, but got {item!r}."
        )


def records(source: Iterable[Any], name: tuple[str, ...]) -> Iterator[Record]:
    """The records of ``source``, over and over for as long as it can be iterated again."""
    collated = getattr(source, "collate_fn", None) is default_collate
    empty = False
    while not empty:
        empty = True
        for item in source:
            for part in _uncollate(item) if collated else [item]:
                for record in _records(part, name):
                    empty = False
                    yield record

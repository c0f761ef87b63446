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
        return value.ndim == 1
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


def _records(item: Any, name: str) -> Iterator[Record]:
    if isinstance(item, TensorDictBase):
        for row in item.unbind(0) if item.ndim else [{key: item[key] for key in item.keys()}]:  # noqa: SIM118
            yield from _records(row, name)
    elif isinstance(item, Mapping):
        key = next((key for key in (name, "prompt", "input_ids") if key in item), None)
        if key is None:
            raise KeyError(f'A record needs its prompt under {name!r} or "prompt", but has {list(item)}.')
        if _is_prompt(item[key]):
            yield item[key], {other: value for other, value in item.items() if other != key}
        else:
            for row in zip(*item.values(), strict=True):
                yield from _records(dict(zip(item, row, strict=True)), name)
    elif _is_prompt(item):
        yield item, {}
    elif isinstance(item, Iterable) and getattr(item, "ndim", None) != 0:
        for part in item:
            yield from _records(part, name)
    else:
        raise TypeError(
            f"Expected text, chat messages, tokens, or a dict or batch of them, but got {item!r}."
        )


def records(source: Iterable[Any], name: str) -> Iterator[Record]:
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

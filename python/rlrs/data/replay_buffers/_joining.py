"""One batch from the batches of several buffers. Nothing is cast, and what does not fit is named."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_tensorclass, lazy_stack
from tensordict.utils import is_non_tensor

from rlrs._tensordict import batch_size_of, device_of, entries, fields_of, make, names_of
from rlrs._torch import tree_leaves
from rlrs.data.replay_buffers._indexing import KeyPath, as_key, is_batch, stack_lazily


class Misfit(ValueError):
    """Keys, shapes or kinds that differ, as those of heterogeneous rows may."""


def _named(path: tuple[Any, ...]) -> str:
    return repr(path[0] if len(path) == 1 else path) if path else "the rows"


def length_of(batch: Any, lists_are_rows: bool) -> int:
    """The size of a batch's first dimension."""
    if type(batch) is TensorDict:
        return batch_size_of(batch)[0]
    is_leaf = lambda each: is_batch(each) or (lists_are_rows and type(each) is list)  # noqa: E731
    sized = (each for each in tree_leaves(batch, is_leaf=is_leaf) if is_leaf(each) or np.ndim(each))
    return len(next(sized))


@dataclass(slots=True)
class Joiner:
    """Concatenates batches, and then cuts the result into ``groups`` equal ones along a new dimension."""

    #: Whose each batch is, for messages.
    owners: list[str]
    groups: int | None = None
    #: Which group goes in each place, unless they stay in their order.
    order: list[int] | None = None
    #: Keys that are left out.
    excluded: frozenset[KeyPath] = frozenset()
    #: Keys, and groups of them, that are left out unless every batch has them.
    optional: frozenset[KeyPath] = frozenset()
    lists_are_rows: bool = False

    def __call__(self, values: list[Any], path: tuple[Any, ...] = ()) -> Any:
        first = values[0]
        kind = type(first)
        for at, value in enumerate(values):
            if type(value) is not kind and not (is_non_tensor(first) and is_non_tensor(value)):
                raise Misfit(self._differs(path, "type", kind.__name__, at, type(value).__name__))
        if isinstance(first, (torch.Tensor, np.ndarray)):
            return self._arrays(values, path)
        if kind is TensorDict:
            return self._tensordicts(values, path)
        if isinstance(first, dict):
            return self._entries(values, path)
        if is_non_tensor(first):
            return self.rows(values)
        if is_tensorclass(first):
            return kind.from_tensordict(self([fields_of(each) for each in values], path))
        if kind is list and self.lists_are_rows:
            return self.rows(values)
        if isinstance(first, (tuple, list)):
            items = self._entries([dict(enumerate(each)) for each in values], path).values()
            return kind(*items) if hasattr(kind, "_fields") else kind(items)
        if isinstance(first, TensorDictBase):
            return self.rows(values)
        for at, value in enumerate(values):
            if value != first:
                raise Misfit(self._differs(path, "value", first, at, value))
        return first

    def rows(self, batches: list[Any]) -> Any:
        """The rows as they are: a lazy stack, or a list where they allow none."""
        rows = [row for batch in batches for row in _rows_of(batch)]
        if self.excluded:
            rows = [row.exclude(*self.excluded) if isinstance(row, TensorDictBase) else row for row in rows]
        if len({row.device for row in rows if isinstance(row, TensorDictBase)}) > 1:
            rows = [row.copy().clear_device_() if isinstance(row, TensorDictBase) else row for row in rows]
        stack = lazy_stack if is_non_tensor(batches[0]) else stack_lazily
        if self.groups is None:
            return stack(rows)
        size = len(rows) // self.groups
        return stack([stack(rows[at * size : (at + 1) * size]) for at in self.order or range(self.groups)])

    def _differs(self, path: tuple[Any, ...], what: str, first: Any, at: int, other: Any) -> str:
        return (
            f"Cannot mix {_named(path)}: the {what} is {first} in {self.owners[0]}, but {other} in "
            f"{self.owners[at]}. Give one of them a transform that makes them agree"
            + (", or name the key in exclude_keys." if path else ".")
        )

    def _cut(self, shape: Any) -> Any:
        return shape if self.groups is None else (self.groups, shape[0] // self.groups, *shape[1:])

    def _arrays(self, values: list[Any], path: tuple[Any, ...]) -> Any:
        first, is_torch = values[0], isinstance(values[0], torch.Tensor)
        for at, value in enumerate(values):
            if value.dtype != first.dtype:
                raise TypeError(self._differs(path, "dtype", first.dtype, at, value.dtype))
        try:
            joined: Any = torch.cat(values) if is_torch else np.concatenate(values)
        except (RuntimeError, ValueError):
            self._blame(values, path)
            raise
        if self.groups is not None:
            joined = joined.reshape(self._cut(joined.shape))
        return joined if self.order is None else joined[self.order]

    def _blame(self, values: list[Any], path: tuple[Any, ...]) -> None:
        first = values[0]
        for at, value in enumerate(values):
            if value.shape[1:] != first.shape[1:]:
                shapes = list(first.shape[1:]), at, list(value.shape[1:])
                raise Misfit(self._differs(path, "shape of a row", *shapes)) from None
            if isinstance(value, torch.Tensor) and value.device != first.device:
                raise ValueError(self._differs(path, "device", first.device, at, value.device)) from None

    def _tensordicts(self, values: list[Any], path: tuple[Any, ...]) -> Any:
        shape, device, names, rows = batch_size_of(values[0]), device_of(values[0]), names_of(values[0]), 0
        for at, value in enumerate(values):
            if (own := batch_size_of(value))[1:] != shape[1:]:
                raise ValueError(
                    self._differs(
                        path, "batch size after the first dimension", list(shape[1:]), at, list(own[1:])
                    )
                )
            rows += own[0]
            device = device if device_of(value) == device else None
            names = names if names_of(value) == names else None
        if names and self.groups is not None:
            names = [None, *names]
        joined = self._entries([entries(each) for each in values], path)
        return make(joined, self._cut((rows, *shape[1:])), device, names)

    def _entries(self, mappings: list[Any], path: tuple[Any, ...]) -> dict[Any, Any]:
        keys = mappings[0].keys()
        for mapping in mappings:
            if mapping.keys() != keys:
                keys = self._common(mappings, path)
                break
        if self.excluded:
            keys = [key for key in keys if (*path, key) not in self.excluded]
        return {key: self([each[key] for each in mappings], (*path, key)) for key in keys}

    def _common(self, mappings: list[Any], path: tuple[Any, ...]) -> list[Any]:
        common = [key for key in mappings[0] if all(key in each for each in mappings)]
        odd = {key for each in mappings for key in each}.difference(common)
        if all(
            self._may_lack(next(each[key] for each in mappings if key in each), (*path, key)) for key in odd
        ):
            return common
        lacking: dict[str, dict[Any, None]] = {}
        for owner, mapping in zip(self.owners, mappings, strict=True):
            for other in mappings:
                for key in other.keys() - mapping.keys():
                    if not self._may_lack(other[key], (*path, key)):
                        lacking.setdefault(owner, {})[as_key([*map(str, path), str(key)])] = None
        faults = "; ".join(f"{owner} lacks {sorted(keys, key=str)}" for owner, keys in lacking.items())
        raise Misfit(
            f"Cannot mix rows whose keys differ: {faults}. Name those that you do not need in exclude_keys, "
            "and add the others with a transform on the buffer that lacks them."
        )

    def _may_lack(self, value: Any, path: tuple[Any, ...]) -> bool:
        if path in self.excluded or path in self.optional or path[:1] in self.optional:
            return True
        is_group = isinstance(value, (dict, TensorDict))
        return is_group and all(self._may_lack(each, (*path, key)) for key, each in value.items())


def _rows_of(batch: Any) -> list[Any]:
    if type(batch) is list:
        return batch
    if isinstance(batch, dict):
        columns = {key: _rows_of(value) for key, value in batch.items()}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if isinstance(batch, tuple):
        return list(zip(*map(_rows_of, batch), strict=True))
    return list(batch.unbind(0) if is_batch(batch) else batch)

"""The fields that the first write fixes, and fitting later rows to them as a table does."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlrs._transfer import CPU, to_device, to_host
from rlrs.data.replay_buffers._backend import Options
from rlrs.data.replay_buffers._device.casts import cast, has_conversions, name_of
from rlrs.data.replay_buffers._device.trees import Part, Path, part_of, refusal, remade, shown
from rlrs.data.replay_buffers._engine import EngineBackend, Table, blank_table

#: For each field, its values along one dimension of rows.
Values = dict[Path, Tensor]


class Field(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size

    @property
    def width(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


def _misfit(path: Path, why: str, kind: str) -> ValueError:
    return refusal(path, why, f"For rows of different {kind}, use LazyStackStorage or ListStorage.")


class _Casts:
    """The casts of one call. Those that could lose a value are checked together."""

    def __init__(self, is_update: bool) -> None:
        self._is_update, self._doubtful = is_update, list[tuple[Path, Tensor, torch.dtype, Tensor]]()

    def _refusal(self, path: Path, got: str, dtype: torch.dtype) -> ValueError:
        if self._is_update:
            return ValueError(
                f"Cannot update {shown(path)}: got {got}, which the stored {name_of(dtype)} cannot hold "
                "exactly. Nothing was changed."
            )
        why = f"got {got}, which this storage's {name_of(dtype)} cannot hold exactly"
        return _misfit(path, why, "dtypes")

    def make(self, path: Path, values: Tensor, dtype: torch.dtype) -> Tensor:
        if not (has_conversions(values.dtype) and has_conversions(dtype)):
            raise self._refusal(path, name_of(values.dtype), dtype)
        made, kept = cast(values, dtype)
        if kept is not None:
            self._doubtful.append((path, values, dtype, kept))
        return made

    def check(self) -> None:
        verdicts = to_host([kept.all() for *_, kept in self._doubtful]) if self._doubtful else []
        for (path, values, dtype, kept), verdict in zip(self._doubtful, verdicts, strict=True):
            if not verdict:
                first = int(kept.flatten().byte().argmin())
                raise self._refusal(path, f"{name_of(values.dtype)} {values.flatten()[first].item()}", dtype)


def _joined(parts: list[Values], device: torch.device) -> Values:
    if len(parts) == 1:
        return parts[0]
    if any(part[path].device != first.device for part in parts for path, first in parts[0].items()):
        parts = to_device(parts, device)
    return {path: torch.cat([part[path] for part in parts]) for path in parts[0]}


class Form:
    """That of the rows in a sealed ``table``, whose batches show what structure ours must have."""

    def __init__(self, table: Table) -> None:
        self._like = EngineBackend(table, Options()).read(np.zeros(0, np.int64), False, None)[0]
        _, _, leaves, self._blanks = part_of(self._like, 1)
        self.fields = {path: Field(leaf.dtype, leaf.shape[1:]) for path, leaf in leaves.items()}

    @staticmethod
    def of(first: Part, own_keys: bool) -> Form:
        dims, backend = len(first.batch), EngineBackend(blank_table(1), Options(own_keys=own_keys))

        def stand_in(path: Path, leaf: Any) -> Tensor | None:
            known = first.leaves.get(path)
            shape = (1,) * dims + tuple(leaf.shape[dims:])
            return None if known is None else torch.empty(shape, dtype=known.dtype, device=CPU)

        backend.port.seal(remade(first.given, stand_in, dims, (1,) * dims), dims)
        return Form(backend.table)

    def any_row(self) -> Values:
        fields = self.fields.items()
        return {path: torch.empty(1, *shape, dtype=dtype, device=CPU) for path, (dtype, shape) in fields}

    def seal(self, table: Table) -> None:
        """Gives a blank table these fields."""
        EngineBackend(table, Options()).port.seal(self.build(self.any_row(), (1,), CPU), 1)

    def build(self, leaves: Mapping[Path, Tensor], batch: tuple[int, ...], device: torch.device) -> Any:
        """A batch of these leaves, which have the shape ``batch`` in front."""
        return remade(self._like, lambda path, _: leaves.get(path), 1, batch, device)

    def fit(self, parts: list[Part], optional: Path | None, device: torch.device) -> Values:
        """Every field's values, on the devices that they came on. ``optional`` may be absent, or extra."""
        casts = _Casts(False)
        fitted = [self._fit(part, optional, casts) for part in parts]
        casts.check()
        return _joined(fitted, device)

    def _fit(self, part: Part, optional: Path | None, casts: _Casts) -> Values:
        dims, rows, values = len(part.batch), part.rows, {}
        for path, leaf in part.leaves.items():
            if (field := self.fields.get(path)) is None:
                if path == optional:
                    continue
                raise _misfit(path, "this storage has no such field", "keys")
            if leaf.shape[dims:] != field.shape:
                why = f"got shape {list(leaf.shape)}, but this storage holds {[*part.batch, *field.shape]}"
                raise _misfit(path, why, "shapes")
            leaf = leaf if leaf.dtype is field.dtype else casts.make(path, leaf, field.dtype)
            values[path] = leaf if dims == 1 else leaf.reshape(rows, *field.shape)
        for path in () if len(values) == len(self.fields) else [p for p in self.fields if p not in values]:
            if path != optional:
                raise _misfit(path, "this storage has that field, and the row lacks it", "keys")
            (dtype, shape), beside = self.fields[path], next(iter(values.values()), None)
            place = CPU if beside is None else beside.device
            values[path] = torch.zeros(rows, *shape, dtype=dtype, device=place)
        if part.blanks != self._blanks:
            self._match_blanks(part.blanks, optional or ())
        return values

    def _match_blanks(self, given: dict[Path, bool], optional: Path) -> None:
        sides = (given, "the row"), (self._blanks, "this storage")
        for (these, has), (those, lacks) in (sides, sides[::-1]):
            for path, is_none in these.items():
                if those.get(path) != is_none and not (optional and optional[: len(path)] == path):
                    what = "None" if is_none else "an empty container"
                    raise _misfit(path, f"{has} has {what} there, and {lacks} does not", "keys")

    def fit_some(self, parts: list[Part], device: torch.device) -> Values:
        """The values of an update. Their shapes may differ from the stored by sizes of one, or be flat."""
        casts = _Casts(True)

        def fitted(part: Part, path: Path, leaf: Tensor) -> Tensor:
            if (field := self.fields.get(path)) is None:
                raise KeyError(
                    f"Cannot update {shown(path)}: the rows have no such entry. Nothing was changed."
                )
            given = leaf.shape[len(part.batch) :]
            own, stored = ([size for size in shape if size != 1] for shape in (given, field.shape))
            if own not in (stored, [math.prod(stored)]):
                raise ValueError(
                    f"Cannot update {shown(path)}: got shape {list(given)} for a row, which has "
                    f"{list(field.shape)}. Nothing was changed."
                )
            leaf = leaf if leaf.dtype is field.dtype else casts.make(path, leaf, field.dtype)
            return leaf.reshape(part.rows, *field.shape)

        for part in parts:
            for path in part.blanks.keys() | (part.leaves.keys() ^ parts[0].leaves.keys()):
                raise ValueError(
                    f"Cannot update {shown(path)}: a row has no numbers for it. Nothing was changed."
                )
        each = [{path: fitted(part, path, leaf) for path, leaf in part.leaves.items()} for part in parts]
        casts.check()
        return _joined(each, device)

"""What the ledger is told of a row.

Without links that is nothing. With them it is the ids and the flags; and a hash of each entry that has a twin
under ``next``, by which the ledger notices a step that does not start where the one before it stopped.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlrs._transfer import to_device
from rlrs.data.replay_buffers._backend import Links
from rlrs.data.replay_buffers._device.form import Field, Values
from rlrs.data.replay_buffers._device.trees import Path, insert

_BLANK = "rlrs:blank"
# The ledger believes that values could hardly recur by chance if they are floats, or have so many bytes.
_UNLIKELY = 64
_WORDS_AT_ONCE = 1 << 24


def blank(rows: int) -> dict[Any, Any]:
    """The entry that every stub has."""
    return {_BLANK: np.empty((rows, 0), bool)}


def _factors(count: int, device: torch.device) -> Tensor:
    factors = np.random.default_rng(0).integers(-(2**63), 2**63, count, np.int64)
    return to_device(torch.from_numpy(factors), device)


def _hashes(values: Tensor, width: int, factors_of: Callable[[int, torch.device], Tensor]) -> Tensor:
    """For each row, the sum of its words times random factors, modulo 2**64: the same on every device."""
    flat = values.resolve_conj().resolve_neg().contiguous().as_strided((values.numel(),), (1,))
    flat = flat.view(torch.uint8)
    if not width % 4:
        flat = (flat.clone() if flat.storage_offset() % 4 else flat).view(torch.int32)
    words = flat.view(len(values), -1)
    factors, rows = factors_of(words.shape[1], words.device), max(_WORDS_AT_ONCE // words.shape[1], 1)
    sums = [(some * factors).sum(1) for some in words.split(rows)]
    return sums[0] if len(sums) == 1 else torch.cat(sums)


class Stubs:
    def __init__(self, fields: Mapping[Path, Field], links: Links | None) -> None:
        self._fields = {path: field for path, field in fields.items() if links is not None and path}
        named = {*links.id_keys, *links.end_keys, links.init_key} if links is not None else set()
        self._whole: set[Path] = self._fields.keys() & named
        self._hashed: dict[Path, torch.dtype] = {}
        # Its own, since only its holder's work is ordered after their copy to the device.
        self._factors = functools.cache(_factors)
        for path, own in self._fields.items():
            pair, twin = (path, ("next", *path)), self._fields.get(("next", *path))
            if twin is None or twin.dtype is not own.dtype or own.dtype is torch.bool:
                continue
            if not named.isdisjoint(pair) or min(own.width, twin.width) <= 8:
                self._whole.update(pair)
            else:
                is_unlikely = own.dtype.is_floating_point or own.width >= _UNLIKELY
                self._hashed |= dict.fromkeys(pair, torch.float64 if is_unlikely else torch.int64)

    def of(self, values: Values, rows: int) -> dict[Any, Any]:
        """Their tensors are on the devices of ``values``."""
        stubs = blank(rows)
        for path, field in self._fields.items():
            if path in self._whole:
                insert(stubs, path, values[path])
            elif path in self._hashed:
                hashes = _hashes(values[path], field.width, self._factors)
                insert(stubs, path, hashes.view(self._hashed[path]))
            else:  # The ledger checks that rows have the keys which its options name.
                insert(stubs, path, stubs[_BLANK])
        return stubs

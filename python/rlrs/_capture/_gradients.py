"""Giving parameters their new gradients in the memory of their last ones, where nobody could tell.

Each eager call makes new tensors, and whoever kept an old one finds it unchanged. Making and freeing them
costs a tenth of a small update, so a replay writes into its last ones instead, if nothing else refers to
them.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlrs._torch import storage_holders, storage_key, tensor_holders


class _Kept:
    __slots__ = ("address", "key", "owner", "place", "storage", "tensor")

    def __init__(self, owner: int, place: int) -> None:
        self.owner, self.place = owner, place

    def keep(self, tensor: Tensor) -> None:
        self.tensor, self.storage, self.key = tensor, tensor.untyped_storage(), storage_key(tensor)
        self.address = self.storage.data_ptr()

    def holders(self) -> tuple[int, int, int, bool]:
        """Other processes do not count as holders, but the memory moves when it is shared with them."""
        counts = sys.getrefcount(self.tensor), tensor_holders(self.tensor), storage_holders(self.key)
        return *counts, self.storage.data_ptr() == self.address


@functools.cache
def _usual_holders() -> tuple[Any, Any]:
    """Those of a tensor that is only kept, and of one that is a gradient too. They vary by version."""
    with torch.inference_mode(False):
        kept, owner = _Kept(0, 0), torch.zeros(1, device="cpu")
        kept.keep(torch.zeros(1, device="cpu"))
        alone = kept.holders()
        owner.grad = kept.tensor
        return alone, kept.holders()


class Gradients:
    """The gradients of one recording that its replays may write in place.

    Args:
        places: For each, the places of its owner and of itself among a replay's values.
        make: Gives a new tensor for a place.
    """

    def __init__(self, places: list[tuple[int, int]], make: Callable[[int], Tensor]) -> None:
        self._kept, self._make = [_Kept(*each) for each in places], make
        self._alone, self._attached = _usual_holders()
        for kept in self._kept:
            kept.keep(make(kept.place))

    def provide(self, values: list[Any]) -> list[tuple[int, int]]:
        """Puts a tensor for each gradient into ``values``. Returns the places of those not attached yet."""
        loose = []
        for kept in self._kept:
            holders = kept.holders()
            if holders != self._attached or values[kept.owner].grad is not kept.tensor:
                loose.append((kept.owner, kept.place))
                if holders != self._alone:
                    kept.keep(self._make(kept.place))
            values[kept.place] = kept.tensor
        return loose

"""The storage whose rows stay on a device."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from rlrs._arguments import positive
from rlrs.data.replay_buffers._backend import Backend, Options
from rlrs.data.replay_buffers._device.backend import DeviceBackend
from rlrs.data.replay_buffers._device.shelf import Shelf
from rlrs.data.replay_buffers._engine import blank_table
from rlrs.data.replay_buffers._storage import Storage
from rlrs.data.replay_buffers.storages import LazyTensorStorage


class DeviceStorage(LazyTensorStorage):
    """Rows of fixed fields in a device's memory, for one process. The first write allocates all of it.

    With the same seed a buffer draws the rows that it would from a ``LazyTensorStorage``, and either loads
    the other's checkpoints.

    Args:
        max_size: the capacity, in rows.
        device: where the rows are kept, and batches are made. ``"cuda"`` is the GPU that is current now.
        ndim: how many leading dimensions of a batch count rows: 2 for ``[envs, time]``.
    """

    def __init__(self, max_size: int, device: torch.device | str | int, *, ndim: int = 1) -> None:
        max_size, ndim = positive("max_size", max_size), positive("ndim", ndim)
        if device is None or device == "auto" or torch.device(device).type == "meta":
            raise ValueError(f"device must be one that has memory, like 'cuda', but got {device!r}.")
        # The first attribute, so that pickling is refused before it has lent out the ledger.
        self._shelf = Shelf(torch.empty(0, device=device).device)
        self._attach(blank_table(max_size), self._shelf.device, ndim)

    def _backend(self, options: Options, after: Backend | None) -> Backend:
        return DeviceBackend(self._table, self._shelf, options, after)

    def view(self, key: Any = None) -> NoReturn:
        raise NotImplementedError("A DeviceStorage has no views. Use rb[key], which is a copy on the device.")

    def __deepcopy__(self, memo: dict[int, Any]) -> Storage:
        with self._shelf.held():
            return super().__deepcopy__(memo)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, device={str(self.device)!r})"

"""Storages. Each of ours is one table, and chooses only where it lives and whether its rows may differ."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch

from rlrs._arguments import positive, require_defaults
from rlrs._torch import tree_leaves
from rlrs.data.replay_buffers._backend import Compression, Settings
from rlrs.data.replay_buffers._compression import EVERYTHING
from rlrs.data.replay_buffers._engine import blank_table, new_table
from rlrs.data.replay_buffers._indexing import is_batch
from rlrs.data.replay_buffers._storage import Device, Storage, TableStorage, keeps_own_rows

__all__ = [
    "CompressedListStorage",
    "LazyMemmapStorage",
    "LazyStackStorage",
    "LazyTensorStorage",
    "ListStorage",
    "Storage",
    "TensorStorage",
]

Directory = str | os.PathLike[str] | None

# Slots cost nothing until they are used, and no Python list holds this many rows.
_UNLIMITED = 2**28
# A slot takes memory once it has been used, so a table with a budget gets no more than its smallest rows
# could fill. So few slots that they hardly count are left as they are.
_SMALLEST_ROW, _FEW_SLOTS = 9, 2**14
_LEVELS = range(-100, 23)


class TensorStorage(TableStorage):
    """Rows of fixed fields in shared memory, starting with a copy of ``storage``.

    Args:
        storage: a batch of rows, or None to start empty.
        max_size: the capacity; by default the size of the batch.
        device: where batches arrive. Rows are always kept in host memory.
        ndim: how many leading dimensions of a batch count rows: 2 for ``[envs, time]``.
    """

    def __init__(
        self,
        storage: Any,
        max_size: int | None = None,
        *,
        device: Device = "cpu",
        ndim: int = 1,
        compilable: bool = False,
    ) -> None:
        ndim = positive("ndim", ndim)
        if storage is not None:
            first: Any = next(iter(tree_leaves(storage, is_leaf=is_batch)), None)
            if not (isinstance(storage, list) or hasattr(first, "shape")):
                raise TypeError(
                    f"storage must be a batch of rows, but got {storage!r}. "
                    "To start empty, use LazyTensorStorage(max_size)."
                )
            rows = len(storage) if isinstance(storage, list) else torch.Size(first.shape[:ndim]).numel()
            if max_size is not None and max_size < rows:
                raise ValueError(f"max_size is {max_size}, but the storage was given {rows} rows.")
            max_size = rows if max_size is None else max_size
        self._attach(blank_table(positive("max_size", max_size)), device, ndim)
        self._initial = storage


class LazyTensorStorage(TensorStorage):
    """Rows of fixed fields in shared memory. The first write fixes the fields.

    Args:
        max_size: the capacity, in rows.
        device: where batches arrive; ``"auto"`` for the device of the first TensorDict or tensor written.
        ndim: how many leading dimensions of a batch count rows: 2 for ``[envs, time]``.
    """

    def __init__(
        self,
        max_size: int,
        *,
        device: Device = "cpu",
        ndim: int = 1,
        compilable: bool = False,
        consolidated: bool = False,
        shared_init: bool = False,
        cleanup_memmap: bool = True,
    ) -> None:
        require_defaults("LazyTensorStorage", cleanup_memmap=(cleanup_memmap, True))
        self._attach(blank_table(positive("max_size", max_size)), device, positive("ndim", ndim))


class LazyMemmapStorage(LazyTensorStorage):
    """Rows of fixed fields in a file, so that they can exceed the memory.

    Args:
        max_size, device, ndim: as in ``LazyTensorStorage``.
        scratch_dir: the directory of a table that outlives its processes, for ``rlrs.open``. Without it the
            file is temporary and has no name.
        existsok: replace a table that is in ``scratch_dir`` already, unless it is open.
    """

    def __init__(
        self,
        max_size: int,
        *,
        scratch_dir: Directory = None,
        device: Device = "cpu",
        ndim: int = 1,
        existsok: bool = False,
        compilable: bool = False,
        shared_init: bool = False,
        auto_cleanup: bool | None = None,
    ) -> None:
        if auto_cleanup != (scratch_dir is None):
            require_defaults("LazyMemmapStorage", auto_cleanup=(auto_cleanup, None))
        max_size, ndim = positive("max_size", max_size), positive("ndim", ndim)
        self._attach(new_table(max_size, scratch_dir, existsok, True, Settings()), device, ndim)


class ListStorage(TableStorage):
    """Rows whose keys, shapes and types may all differ. A batch is dense where its rows agree.

    Args:
        max_size: the capacity, in rows. In memory it may be left out, and is then 2**28.
        device, ndim, scratch_dir, existsok: as in ``LazyMemmapStorage``.
        max_bytes: evict the oldest rows to keep the stored ones within this many bytes.
    """

    _compression: Compression | None = None

    def __init__(
        self,
        max_size: int | None = None,
        *,
        compilable: bool = False,
        device: Device = None,
        scratch_dir: Directory = None,
        existsok: bool = False,
        max_bytes: int | None = None,
        ndim: int = 1,
    ) -> None:
        if max_size is None and scratch_dir is not None:
            raise ValueError("A storage in a directory reserves its slots on disk, so it needs a max_size.")
        max_size = _UNLIMITED if max_size is None else positive("max_size", max_size)
        budget, ndim = None if max_bytes is None else positive("max_bytes", max_bytes), positive("ndim", ndim)
        if budget is not None:
            max_size = min(max_size, max(budget // _SMALLEST_ROW + 1, _FEW_SLOTS))
        settings = Settings(heterogeneous=True, max_bytes=budget, compress=self._compression)
        self._attach(new_table(max_size, scratch_dir, existsok, False, settings), device, ndim)


class LazyStackStorage(ListStorage):
    """A ``ListStorage`` whose batches of TensorDicts are always lazy stacks."""

    _lazy = True

    def __init__(
        self,
        max_size: int | None = None,
        *,
        compilable: bool = False,
        stack_dim: int = 0,
        device: Device = None,
        scratch_dir: Directory = None,
        existsok: bool = False,
        max_bytes: int | None = None,
        ndim: int = 1,
    ) -> None:
        require_defaults("LazyStackStorage", stack_dim=(stack_dim, 0))
        super().__init__(
            max_size,
            device=device,
            scratch_dir=scratch_dir,
            existsok=existsok,
            max_bytes=max_bytes,
            ndim=ndim,
        )


class CompressedListStorage(ListStorage):
    """A ``ListStorage`` that compresses every tensor, array and string of over 128 bytes, without loss.

    Args:
        max_size, device, ndim, scratch_dir, existsok, max_bytes: as in ``ListStorage``.
        compression_level: zstd's, up to 22. Zero is zstd's default, and a negative one is faster than 1.
        compression_fn, decompression_fn: not implemented, since opening a table runs no code. For a codec of
            your own, give the buffer a transform that has an ``inv``.
    """

    def __init__(
        self,
        max_size: int,
        *,
        compression_fn: Callable[..., Any] | None = None,
        decompression_fn: Callable[..., Any] | None = None,
        compression_level: int = 3,
        device: Device = "cpu",
        compilable: bool = False,
        scratch_dir: Directory = None,
        existsok: bool = False,
        max_bytes: int | None = None,
        ndim: int = 1,
    ) -> None:
        require_defaults(
            "CompressedListStorage",
            compression_fn=(compression_fn, None),
            decompression_fn=(decompression_fn, None),
        )
        if isinstance(compression_level, bool) or compression_level not in _LEVELS:
            raise ValueError(
                f"compression_level must be a whole number from {_LEVELS[0]} to {_LEVELS[-1]}, "
                f"but got {compression_level!r}."
            )
        self._compression = Compression(EVERYTHING, int(compression_level))
        super().__init__(
            max_size,
            device=device,
            scratch_dir=scratch_dir,
            existsok=existsok,
            max_bytes=max_bytes,
            ndim=ndim,
        )

    @property
    def compression_level(self) -> int:
        assert self._compression is not None
        return self._compression.level


def storage_notes(storage: Storage) -> dict[str, Any]:
    """Its nearest class of ours, from which ``rlrs.open`` builds it again."""
    ours = (LazyStackStorage, ListStorage, LazyMemmapStorage, LazyTensorStorage, TensorStorage, Storage)
    cls = Storage if keeps_own_rows(storage) else next(cls for cls in ours if isinstance(storage, cls))
    return {"class": cls.__name__, "ndim": storage.ndim}

"""Storages. Each is one table, and chooses only where it lives and whether its rows may differ."""

from __future__ import annotations

import copy
import gc
import json
import os
import tempfile
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch.utils import _pytree

from rlrs._arguments import positive, require_defaults
from rlrs._core import Port, Table
from rlrs.data.replay_buffers import _indexing
from rlrs.data.replay_buffers._keys import Key, is_key
from rlrs.data.replay_buffers._objects import CODEC, CPU, as_dtype
from rlrs.data.replay_buffers._sharing import copy_table

__all__ = [
    "LazyMemmapStorage",
    "LazyStackStorage",
    "LazyTensorStorage",
    "ListStorage",
    "Storage",
    "TensorStorage",
]

Device = torch.device | str | int | None
Directory = str | os.PathLike[str] | None

# Slots cost nothing until they are used, and no Python list holds this many rows.
_UNLIMITED = 2**28
# A slot takes memory once it has been used, so a table with a budget gets no more than its smallest rows
# could fill. So few slots that they hardly count are left as they are.
_SMALLEST_ROW, _FEW_SLOTS = 9, 2**14


def _in_directory(
    max_size: int, scratch_dir: str | os.PathLike[str], existsok: bool, settings: str = "{}"
) -> Table:
    directory = Path(scratch_dir).absolute()
    try:
        return Table.in_directory(max_size, directory, existsok, settings)
    except RuntimeError:
        # The buffer that has the old table open may be garbage already.
        gc.collect()
        return Table.in_directory(max_size, directory, existsok, settings)


class Storage:
    """The base of the storages. Build one of its subclasses; it cannot be extended in Python."""

    _heterogeneous: ClassVar[bool] = False
    _layout: ClassVar[tuple[str, int, bool] | None] = None
    _opened = False

    def _attach(self, table: Table, device: Device, ndim: int, allow_pickle: bool = True) -> None:
        self._table = table
        self._follows_rows = device == "auto"
        self.device = None if device is None or device == "auto" else torch.device(device)
        self.ndim = ndim
        self._allow_pickle = allow_pickle
        self._output = "torch"
        # Not zero once a sampler without replacement has used it.
        self._lanes = 0
        self._initial: Any = None

    def _port(self, after: Any = None, **options: Any) -> Port:
        options = {"numpy": self._output == "numpy", "allow_pickle": self._allow_pickle, **options}
        return Port(self._table, CODEC, json.dumps(options), None if self._heterogeneous else CPU, after)

    def _settings(self) -> dict[str, Any]:
        return json.loads(self._table.settings())

    def _fill(self) -> None:
        """Writes the rows the storage was built from. That waits for a buffer to say how to link them."""
        if self._initial is not None:
            self._port(own_keys=_indexing.is_batch(self._initial)).write(self._initial, self.ndim)
            self._initial = None

    def _deliver(self, rows: Any, non_blocking: bool = False) -> Any:
        if self.device is None or self.device == CPU:
            return rows
        return _indexing.map_tensors(lambda each: each.to(self.device, non_blocking=non_blocking), rows)

    @property
    def max_size(self) -> int:
        return self._table.capacity

    @property
    def scratch_dir(self) -> Path | None:
        return self._table.directory

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self)])

    def __len__(self) -> int:
        """The slots used so far, some of which may be empty or being written."""
        self._fill()
        return self._table.used()

    def get(self, index: Any) -> Any:
        """Copies of the rows at ``index``, or of one entry of every row if it is a key."""
        self._fill()
        if is_key(index):
            return self._deliver(_indexing.read_key(self, self._port(), index))
        return self._deliver(_indexing.read(self, self._port(), index)[0])

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        """Replaces the stored rows at ``cursor``, or appends rows if it names the first unused slots."""
        require_defaults("Storage.set", set_cursor=(set_cursor, True))
        self._fill()
        _indexing.rewrite(self, self._port(own_keys=_indexing.is_batch(data)), cursor, data)

    def __getitem__(self, index: Any) -> Any:
        return self.get(index)

    def __setitem__(self, index: Any, rows: Any) -> None:
        self.set(index, rows)

    def view(self, key: Key | int | None = None) -> Any:
        """One field of the slots used so far, over the table's own memory: no copy, and no check for writers.

        It is for reading. A row changed through it fails its checksum. ``key`` is None for rows that are bare
        tensors, and a position for tuples.
        """
        self._fill()
        body = self._table.body()
        if self._heterogeneous or body is None:
            raise ValueError("Only a storage of fixed fields has views, and only after its first write.")
        fields, data = json.loads(body[0]), body[1]
        path = [] if key is None else list(key) if isinstance(key, (tuple, list)) else [key]
        field = next((field for field in fields if field["path"] == path), None)
        if field is None or field["follows"] is not None:
            stored = [tuple(field["path"]) for field in fields if field["follows"] is None]
            raise KeyError(f"No field {key!r} is stored in every row. These are: {stored}.")
        rows, width, stride = len(self), field["width"], field["stride"]
        flat = as_dtype(
            data[field["offset"] :][: max(0, (rows - 1) * stride + width)],
            field["dtype"],
            self._output == "numpy",
        )
        shape = (rows, *field["shape"])
        if not rows * width:
            return flat[:0].reshape(shape)
        steps = [stride // flat.itemsize, *torch.empty(field["shape"], device="meta").stride()]
        if isinstance(flat, torch.Tensor):
            return flat.as_strided(shape, steps)
        return np.lib.stride_tricks.as_strided(
            flat, shape, [step * flat.itemsize for step in steps], writeable=False
        )

    def __getstate__(self) -> dict[str, Any]:
        self._fill()
        return self.__dict__

    def __deepcopy__(self, memo: dict[int, Any]) -> Storage:
        state = self.__getstate__()
        if id(self._table) not in memo:
            memo[id(self._table)] = copy_table(self._table)
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__dict__.update(copy.deepcopy(state, memo))
        return clone

    def __repr__(self) -> str:
        place = "" if self.scratch_dir is None else f", scratch_dir={str(self.scratch_dir)!r}"
        return f"{type(self).__name__}(max_size={self.max_size}, len={self._table.used()}{place})"


class TensorStorage(Storage):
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
            first: Any = next(iter(_pytree.tree_leaves(storage, is_leaf=_indexing.is_batch)), None)
            if not (isinstance(storage, list) or hasattr(first, "shape")):
                raise TypeError(
                    f"storage must be a batch of rows, but got {storage!r}. "
                    "To start empty, use LazyTensorStorage(max_size)."
                )
            rows = len(storage) if isinstance(storage, list) else torch.Size(first.shape[:ndim]).numel()
            if max_size is not None and max_size < rows:
                raise ValueError(f"max_size is {max_size}, but the storage was given {rows} rows.")
            max_size = rows if max_size is None else max_size
        self._attach(Table.in_memory(positive("max_size", max_size)), device, ndim)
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
        self._attach(Table.in_memory(positive("max_size", max_size)), device, positive("ndim", ndim))


class LazyMemmapStorage(LazyTensorStorage):
    """Rows of fixed fields in a file, so that they can exceed the memory.

    Args:
        max_size: the capacity, in rows.
        scratch_dir: the directory of a table that outlives its processes, for ``rlrs.open``. Without it the
            file is temporary and has no name.
        device: where batches arrive.
        ndim: how many leading dimensions of a batch count rows.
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
        if scratch_dir is None:
            self._attach(Table.in_temporary_file(max_size, tempfile.gettempdir()), device, ndim)
        else:
            self._attach(_in_directory(max_size, scratch_dir, existsok), device, ndim)


class ListStorage(Storage):
    """Rows whose keys, shapes and types may all differ. A batch is dense where its rows agree.

    Args:
        max_size: the capacity, in rows. In memory it may be left out, and is then 2**28.
        device: where batches arrive.
        scratch_dir: the directory of a table that outlives its processes, for ``rlrs.open``.
        existsok: replace a table that is in ``scratch_dir`` already, unless it is open.
        max_bytes: evict the oldest rows to keep the stored ones within this many bytes.
        ndim: how many leading dimensions of a batch count rows: 2 for ``[envs, time]``.
    """

    _heterogeneous = True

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
        settings = json.dumps({"heterogeneous": True, "max_bytes": budget})
        if scratch_dir is None:
            self._attach(Table.in_memory(max_size), device, ndim)
            self._table.configure(settings)
        else:
            self._attach(_in_directory(max_size, scratch_dir, existsok, settings), device, ndim)


class LazyStackStorage(ListStorage):
    """A ``ListStorage`` whose batches of TensorDicts are always lazy stacks."""

    _layout = _indexing.ROWS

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

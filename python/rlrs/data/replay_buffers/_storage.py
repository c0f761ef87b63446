"""The base of all storages, the base of those that are a table, and how a buffer opens either."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
import pickle
import sys
from pathlib import Path
from typing import Any

import torch

from rlrs import _torchrl
from rlrs._arguments import positive, require_defaults
from rlrs._transfer import to_device
from rlrs.data.replay_buffers._backend import Backend, Options
from rlrs.data.replay_buffers._calls import Call, Home, Writing, call_on, follow
from rlrs.data.replay_buffers._engine import EngineBackend, Table, blank_table
from rlrs.data.replay_buffers._indexing import Key, is_batch
from rlrs.data.replay_buffers._objects import PICKLE_REFUSAL
from rlrs.data.replay_buffers._sharing import copy_table

Device = torch.device | str | int | None


def load_state(file: Any, allow_pickle: bool) -> Any:
    try:
        return torch.load(file, "cpu", weights_only=not allow_pickle)
    except pickle.UnpicklingError:
        raise ValueError(PICKLE_REFUSAL) from None


class Stateful:
    """What a buffer's checkpoint asks of its writer and its sampler."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what ``state_dict`` gave."""

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Saves whatever ``state_dict`` does not hold."""

    def loads(self, path: str | os.PathLike[str]) -> None:
        """Reads what ``dumps`` saved."""


class Storage:
    """The base of storages. One of your own needs ``set``, ``get`` and ``__len__``.

    For checkpoints it also needs ``state_dict`` and ``load_state_dict``, and for ``rb.empty()``, ``_empty``.

    Args:
        max_size: the capacity, in rows.
    """

    max_size: int = 0
    ndim = 1
    #: Where batches arrive, if not where ``get`` gives them.
    device: torch.device | None = None
    scratch_dir: Path | None = None
    # Not zero once a sampler without replacement has used it.
    _lanes = 0
    #: It came from ``rlrs.open``.
    _opened = False

    def __init__(self, max_size: int, checkpointer: Any = None, compilable: bool = False) -> None:
        require_defaults(type(self).__name__, checkpointer=(checkpointer, None))
        self.max_size = positive("max_size", max_size)

    def _lacks(self, method: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} does not define {method}.")

    def __len__(self) -> int:
        """The slots used so far."""
        raise self._lacks("__len__")

    def get(self, index: Any) -> Any:
        """The row in one slot; or for a tensor of slots, a batch or a list of rows."""
        raise self._lacks("get")

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        """Puts a row in one slot, or a batch or a list of rows in a tensor of slots."""
        raise self._lacks("set")

    def _empty(self) -> None:
        """Forgets every row."""
        raise self._lacks("_empty")

    def view(self, key: Key | int | None = None) -> Any:
        raise self._lacks("view")

    def state_dict(self) -> dict[str, Any]:
        raise self._lacks("state_dict")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        raise self._lacks("load_state_dict")

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Saves ``state_dict()`` in a directory."""
        state = self.state_dict()
        Path(path).mkdir(parents=True, exist_ok=True)
        torch.save(state, Path(path, "storage.pt"))

    def loads(self, path: str | os.PathLike[str], *, allow_pickle: bool = False) -> None:
        self.load_state_dict(load_state(Path(path, "storage.pt"), allow_pickle))

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self)])

    def contains(self, item: Any) -> Any:
        """Whether a slot is among those used so far; for a tensor of slots, whether each is."""
        used = len(self)
        return (-used <= item) & (item < used)

    def __getitem__(self, index: Any) -> Any:
        return self.get(index)

    def __setitem__(self, index: Any, rows: Any) -> None:
        self.set(index, rows)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(max_size={self.max_size})"


def is_away(storage: Storage) -> bool:
    """Whether its batches arrive on a device."""
    return storage.device is not None and getattr(storage.device, "type", storage.device) != "cpu"


def deliver(storage: Storage, rows: Any) -> Any:
    return to_device(rows, storage.device) if storage.device is not None and is_away(storage) else rows


class TableStorage(Storage):
    """Its rows are in a table, which a buffer reaches directly unless a subclass overrides the way there."""

    _lazy = False

    def _attach(self, table: Table, device: Device, ndim: int, allow_pickle: bool = True) -> None:
        self._table = table
        self._follows_rows = device == "auto"
        self.device = None if device is None or device == "auto" else torch.device(device)
        self.ndim = ndim
        self._allow_pickle = allow_pickle
        self._output = "torch"
        self._initial: Any = None

    def _backend(self, options: Options, after: Backend | None) -> Backend:
        return EngineBackend(self._table, options, after)

    def _open(self, options: Options | None = None, after: Backend | None = None, **changes: Any) -> Backend:
        options = options or Options(numpy=self._output == "numpy")
        if changes or self._lazy or not self._allow_pickle:
            options = dataclasses.replace(
                options, **changes, allow_pickle=self._allow_pickle, lazy=self._lazy
            )
        return self._backend(options, after)

    @functools.cached_property
    def _plain(self) -> Backend:
        return self._open()

    def _fill(self) -> None:
        """Writes the rows the storage was built from. That waits for a buffer to say how to link them."""
        if self._initial is not None:
            self._open(own_keys=is_batch(self._initial)).write(self._initial, self.ndim, None, None, 0)
            self._initial = None

    def _call(self, **changes: Any) -> Call:
        self._fill()
        call = call_on(self)
        if call is None:
            return Call(self, self._open(**changes))
        # Even a subclass that counts its own rows may keep them in the table.
        return Writing(self, self._open(**changes), False) if call.is_ledger else call

    @property
    def max_size(self) -> int:  # type: ignore[override]
        return self._plain.capacity

    @property
    def scratch_dir(self) -> Path | None:  # type: ignore[override]
        # In TorchRL only a storage in a file has the attribute, and programs remove the directory if it has.
        if self._table.directory is None and _torchrl.FOLDER in sys.path:
            raise AttributeError(f"This {type(self).__name__} has no scratch_dir.")
        return self._table.directory

    def __len__(self) -> int:
        """The slots used so far, some of which may be empty or being written."""
        self._fill()
        return self._plain.used()

    def get(self, index: Any) -> Any:
        """Copies of the rows at ``index``, or of one entry of every row if it is a key."""
        return deliver(self, self._call().get(index))

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        """Replaces the stored rows at ``cursor``, or appends rows if it names the first unused slots."""
        self._call(own_keys=is_batch(data)).set(cursor, data)

    def _empty(self) -> None:
        self._plain.clear(False)

    def view(self, key: Key | int | None = None) -> Any:
        """One field of the slots used so far, over the table's own memory: no copy, and no check for writers.

        It is for reading. A row changed through it fails its checksum. ``key`` is None for rows that are bare
        tensors, and a position for tuples.
        """
        path = () if key is None else tuple(key) if isinstance(key, (tuple, list)) else (key,)
        return self._call().backend.view(path)

    def state_dict(self) -> dict[str, Any]:
        """The rows. Within a buffer's checkpoint, which has them already, it is empty."""
        self._fill()
        return {} if call_on(self) else {"table": self._plain.save(None, None)}

    def load_state_dict(self, state_dict: dict[str, Any], *, allow_pickle: bool = False) -> None:
        if not call_on(self):
            saved = self._plain.open_saved(state_dict["table"])
            if saved.holds_pickles and not allow_pickle:
                raise ValueError(PICKLE_REFUSAL)
            saved.restore([0, 0])
            self._initial = None

    def __getstate__(self) -> dict[str, Any]:
        self._fill()
        return {name: value for name, value in vars(self).items() if name != "_plain"}

    def __deepcopy__(self, memo: dict[int, Any]) -> Storage:
        state = self.__getstate__()
        if id(self._table) not in memo:
            memo[id(self._table)] = copy_table(self._table)
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__dict__.update(copy.deepcopy(state, memo))
        return clone

    def __repr__(self) -> str:
        place = "" if self._table.directory is None else f", scratch_dir={str(self._table.directory)!r}"
        return f"{type(self).__name__}(max_size={self.max_size}, len={self._plain.used()}{place})"


def keeps_own_rows(storage: Storage) -> bool:
    """Whether only its public methods say what it holds, so that a ledger must stand in for its rows."""
    return not isinstance(storage, TableStorage) or type(storage).__len__ is not TableStorage.__len__


def backend_of(storage: Storage, options: Options | None = None, after: Backend | None = None) -> Backend:
    """A handle on the storage's table, or on its ledger. Without ``options`` it is not for reading rows."""
    if isinstance(storage, TableStorage) and not keeps_own_rows(storage):
        return storage._plain if options is None else storage._open(options, after)
    home = Home.of(storage)
    home.ledger = home.ledger or blank_table(positive("A storage's max_size", storage.max_size))
    ledger = EngineBackend(home.ledger, options or Options(), after)
    follow(ledger, len(storage))
    return ledger


def adopt(storage: Storage, output: str, allow_pickle: bool = False) -> Any:
    """Tells a storage of its buffer's choices, and takes the rows that it was built from, if any."""
    if not isinstance(storage, TableStorage):
        return None
    storage._output, storage._allow_pickle = output, storage._allow_pickle or allow_pickle
    initial, storage._initial = storage._initial, None
    return initial


def note_first_rows(storage: Storage, rows: Any) -> None:
    if isinstance(storage, TableStorage) and storage._follows_rows:
        device, storage._follows_rows = getattr(rows, "device", None), False
        storage.device = device if isinstance(device, torch.device) else None

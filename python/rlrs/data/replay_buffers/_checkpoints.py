"""Saving and restoring a buffer. The handle's state goes in the table's file, so one rename saves all."""

from __future__ import annotations

import base64
import copy
import io
import json
import shutil
import uuid
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from rlrs.data.replay_buffers import _torchrl_checkpoint
from rlrs.data.replay_buffers._assembly import Parts
from rlrs.data.replay_buffers._backend import Backend, Saved
from rlrs.data.replay_buffers._calls import CALL, Call
from rlrs.data.replay_buffers._context import ONLY_CHECKING, holding, overrides
from rlrs.data.replay_buffers._engine import EngineBackend
from rlrs.data.replay_buffers._episodes import merge_links, require_ends
from rlrs.data.replay_buffers._objects import PICKLE_REFUSAL
from rlrs.data.replay_buffers._seeds import Seeds
from rlrs.data.replay_buffers._storage import Storage, TableStorage, backend_of, keeps_own_rows, load_state
from rlrs.data.replay_buffers._transforms import Transforms

# A storage's own files are in a new folder each time, which the table's file names.
_STORAGE_FOLDERS = "storage-" + "[0-9a-f]" * 32


@dataclass(frozen=True)
class Handle:
    """What a buffer has beside its rows."""

    parts: Parts
    transforms: Transforms
    seeds: Seeds
    prefetches: bool
    notes: dict[str, Any]
    #: Is told the checkpoint's batch size and ``allow_pickle``, once the rows have been replaced.
    restored: Callable[[int | None, bool], None]

    def epoch_number(self) -> int:
        epoch = self.parts.chooser._epoch
        return 0 if epoch is None else epoch.number

    def state(self) -> dict[str, Any]:
        generator = self.seeds.generator
        return {
            "batch_size": self.notes["buffer"]["arguments"]["batch_size"],
            "sampler": self.parts.sampler.state_dict(),
            "writer": self.parts.writer.state_dict(),
            "transforms": self.transforms.state_dict(),
            "generator": None if generator is None else generator.get_state(),
            "seeds": list(self.seeds.unused),
            "lane": self.epoch_number(),
            "own_rows": keeps_own_rows(self.parts.storage),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.parts.sampler.load_state_dict(state["sampler"])
        if state.get("writer"):
            self.parts.writer.load_state_dict(state["writer"])
        self.transforms.load_state_dict(state["transforms"])
        if state["generator"] is not None and self.seeds.generator is not None:
            self.seeds.generator.set_state(state["generator"].cpu())
        # Where no batch is drawn ahead, they would only get in the way of `torch.manual_seed`.
        is_wanted = self.prefetches or self.seeds.generator is not None
        self.seeds.unused = list(state.get("seeds", []) if is_wanted else [])

    def storage_has_state(self, *methods: str) -> bool:
        return keeps_own_rows(self.parts.storage) or overrides(self.parts.storage, TableStorage, *methods)

    def with_storage(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Calls a method of the storage, whose ``super()`` leaves out the rows of its table."""
        storage = self.parts.storage
        with holding(CALL, None if keeps_own_rows(storage) else Call(storage, backend_of(storage))):
            return method(*arguments, **options)


def _restore(
    backend: Backend,
    handle: Handle,
    saved: Saved,
    state: dict[str, Any],
    allow_pickle: bool,
    folder: Path | None = None,
) -> None:
    """All or nothing, but for what a storage of the user's does. ``folder`` has what ``dumps`` saved."""
    storage, writer, sampler = handle.parts
    if saved.holds_pickles and not allow_pickle:
        raise ValueError(PICKLE_REFUSAL)
    if state.get("own_rows", False) != keeps_own_rows(storage):
        whose = "a storage of the user's own" if state.get("own_rows") else "a table"
        raise ValueError(
            f"The checkpoint's rows are those of {whose}, unlike this buffer's. Nothing was changed."
        )
    if saved.settings.links is not None and (wanted := handle.parts.chooser._links()) is not None:
        # Rows keep the links that they were written with, so those must be the ones that the sampler means.
        merge_links(saved.settings.links, wanted, True, "The checkpoint")
    if (own := backend.options).links is not None:
        require_ends(saved.paths, saved.settings.links or own.links, own.n_step)
    before, restored = copy.deepcopy(handle.state()), list[None]()
    try:
        # The handle first, since that can be undone.
        handle.set_state(state or before)
        if ONLY_CHECKING.get():
            return saved.check()
        if folder is not None:
            sampler.loads(folder / "sampler")
            writer.loads(folder / "writer")
        if "storage" in state and folder is None:
            handle.with_storage(storage.load_state_dict, state["storage"])
        elif "storage" in state and folder is not None:
            options = {} if overrides(storage, Storage, "loads") else {"allow_pickle": allow_pickle}
            handle.with_storage(storage.loads, folder / Path(state["storage"]).name, **options)
        # Ctrl-C is raised between two of Python's instructions, so success is noted within the same one.
        epochs = [handle.epoch_number(), state.get("lane", handle.epoch_number())]
        restored.extend(map(saved.restore, [epochs]))
    finally:
        if restored:
            handle.restored(state.get("batch_size"), allow_pickle)
        else:
            handle.set_state(before)


def state_dict(backend: Backend, handle: Handle) -> dict[str, Any]:
    state = handle.state()
    if handle.storage_has_state("state_dict"):
        state["storage"] = handle.with_storage(handle.parts.storage.state_dict)
    len(backend)  # A ledger catches up.
    return {"table": backend.save(None, json.dumps(handle.notes)), **state}


def load_state_dict(backend: Backend, handle: Handle, state: dict[str, Any], allow_pickle: bool) -> None:
    missing = {"table", "batch_size", "sampler", "transforms", "generator"} - set(state)
    if missing:
        raise ValueError(f"This is not the state_dict of an rlrs buffer: it lacks {sorted(missing)}.")
    _restore(backend, handle, backend.open_saved(state["table"]), state, allow_pickle)


def dumps(backend: Backend, handle: Handle, path: Path) -> None:
    (storage, writer, sampler), state, encoded = handle.parts, handle.state(), io.BytesIO()
    older = list(path.glob(_STORAGE_FOLDERS))
    if handle.storage_has_state("state_dict", "dumps"):
        state["storage"] = f"storage-{uuid.uuid4().hex}"
        (path / state["storage"]).mkdir(parents=True)
        handle.with_storage(storage.dumps, path / state["storage"])
    torch.save(state, encoded)
    len(backend)  # A ledger catches up.
    backend.save(path, json.dumps(handle.notes | {"state": base64.b64encode(encoded.getvalue()).decode()}))
    for folder in older:
        shutil.rmtree(folder)
    sampler.dumps(path / "sampler")
    writer.dumps(path / "writer")


def loads(backend: Backend, handle: Handle, path: Path, allow_pickle: bool) -> None:
    if isinstance(backend, EngineBackend) and _torchrl_checkpoint.is_in(path):
        table, batch_size, beta = _torchrl_checkpoint.read(backend, handle.parts.storage.ndim, path)
        if (path / "transform.t").exists() and handle.transforms.state_dict():
            warnings.warn("The state of TorchRL's transforms is not loaded.", stacklevel=3)
        sampler = handle.parts.sampler
        own = sampler.state_dict() | ({"beta": beta} if beta is not None and hasattr(sampler, "beta") else {})
        state = {"batch_size": batch_size, "sampler": own, "transforms": {}, "generator": None}
        return _restore(backend, handle, backend.open_saved(table), state, allow_pickle)
    saved = backend.open_saved(path)
    encoded = (json.loads(saved.settings.notes) or {}).get("state")
    state = {} if encoded is None else load_state(io.BytesIO(base64.b64decode(encoded)), allow_pickle)
    return _restore(backend, handle, saved, state, allow_pickle, path)

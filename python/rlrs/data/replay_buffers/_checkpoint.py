"""Saving and restoring a buffer. The handle's state goes in the table's file, so one rename saves all."""

from __future__ import annotations

import base64
import copy
import io
import json
import os
import pickle
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from rlrs._core import Table
from rlrs.data.replay_buffers import _torchrl_checkpoint
from rlrs.data.replay_buffers._episodes import merge_links
from rlrs.data.replay_buffers._objects import PICKLE_REFUSAL
from rlrs.data.replay_buffers.samplers import SamplerWithoutReplacement, SliceSampler

if TYPE_CHECKING:
    from rlrs.data.replay_buffers._buffer import ReplayBuffer

__all__ = ["dumps", "load_state_dict", "loads", "state_dict"]


def _lane(buffer: ReplayBuffer) -> int:
    return buffer.sampler._lane if isinstance(buffer.sampler, SamplerWithoutReplacement) else 0


def _handle_state(buffer: ReplayBuffer) -> dict[str, Any]:
    """Take it before the table's: batches that were drawn ahead go back."""
    buffer._discard_prefetched(redraw=True)
    generator = buffer._seeds.generator
    return {
        "batch_size": buffer.batch_size,
        "sampler": buffer.sampler.state_dict(),
        "transforms": buffer.transform.state_dict(),
        "generator": None if generator is None else generator.get_state(),
        "seeds": list(buffer._seeds.unused),
        "lane": _lane(buffer),
    }


def _set_handle_state(buffer: ReplayBuffer, state: dict[str, Any]) -> None:
    buffer.sampler.load_state_dict(state["sampler"])
    buffer.transform.load_state_dict(state["transforms"])
    if state["generator"] is not None and buffer._seeds.generator is not None:
        buffer._seeds.generator.set_state(state["generator"].cpu())
    # Where no batch is drawn ahead, they would only get in the way of `torch.manual_seed`.
    is_wanted = buffer._prefetch or buffer._seeds.generator is not None
    buffer._seeds.unused = list(state.get("seeds", []) if is_wanted else [])


def _restore(
    buffer: ReplayBuffer,
    checkpoint: Table,
    state: dict[str, Any],
    allow_pickle: bool,
    folder: Path | None = None,
) -> None:
    """All or nothing. ``folder`` has what the sampler's ``dumps`` saved."""
    if checkpoint.holds_pickles() and not allow_pickle:
        raise ValueError(PICKLE_REFUSAL)
    links = json.loads(checkpoint.settings())["episodes"]
    if links is not None and checkpoint.used() and isinstance(buffer.sampler, SliceSampler):
        # Rows keep the links that they were written with, so those must be the ones that the sampler means.
        merge_links(links, buffer.sampler._episodes(), True, "The checkpoint")
    before, restored = copy.deepcopy(_handle_state(buffer)), list[None]()
    try:
        # The handle first, since that can be undone.
        _set_handle_state(buffer, state or before)
        if folder is not None:
            buffer.sampler.loads(folder)
        # Ctrl-C is raised between two of Python's instructions, so success is noted within the same one.
        lanes = [_lane(buffer), state.get("lane", _lane(buffer))]
        restored.extend(map(buffer.storage._table.restore, [checkpoint], [lanes]))
    finally:
        if not restored:
            _set_handle_state(buffer, before)
        else:
            buffer._batch_size = buffer._batch_size or state.get("batch_size")
            buffer.storage._allow_pickle |= allow_pickle
            buffer._connect(buffer._port)


def state_dict(buffer: ReplayBuffer) -> dict[str, Any]:
    handle, data = _handle_state(buffer), buffer.storage._table.to_bytes(json.dumps(buffer._notes()))
    return {"table": torch.frombuffer(bytearray(data), dtype=torch.uint8), **handle}


def load_state_dict(buffer: ReplayBuffer, state: dict[str, Any], allow_pickle: bool) -> None:
    missing = {"table", "batch_size", "sampler", "transforms", "generator"} - set(state)
    if missing:
        raise ValueError(f"This is not the state_dict of an rlrs buffer: it lacks {sorted(missing)}.")
    _restore(buffer, Table.from_bytes(state["table"].cpu().numpy().tobytes()), state, allow_pickle)


def dumps(buffer: ReplayBuffer, path: str | os.PathLike[str]) -> None:
    saved = io.BytesIO()
    torch.save(_handle_state(buffer), saved)
    notes = buffer._notes() | {"state": base64.b64encode(saved.getvalue()).decode()}
    buffer.storage._table.save(Path(path), json.dumps(notes))
    buffer.sampler.dumps(Path(path) / "sampler")


def loads(buffer: ReplayBuffer, path: str | os.PathLike[str], allow_pickle: bool) -> None:
    if _torchrl_checkpoint.is_torchrl_checkpoint(Path(path)):
        _restore(buffer, *_torchrl_checkpoint.read(buffer, Path(path)), allow_pickle)
        return
    checkpoint, _ = Table.open(Path(path), False)
    encoded = (json.loads(checkpoint.settings())["notes"] or {}).get("state")
    try:
        state = (
            {}
            if encoded is None
            else torch.load(io.BytesIO(base64.b64decode(encoded)), "cpu", weights_only=not allow_pickle)
        )
    except pickle.UnpicklingError:
        raise ValueError(PICKLE_REFUSAL) from None
    _restore(buffer, checkpoint, state, allow_pickle, Path(path) / "sampler")

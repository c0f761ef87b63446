"""Saving and restoring a mixture: each member's checkpoint, and one small file that makes them count."""

from __future__ import annotations

import copy
import os
import shutil
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from rlrs.data.replay_buffers._context import ONLY_CHECKING, holding
from rlrs.data.replay_buffers._engine import DamagedTableError
from rlrs.data.replay_buffers._member import Member
from rlrs.data.replay_buffers._objects import PICKLE_REFUSAL
from rlrs.data.replay_buffers._storage import load_state

_MANIFEST = "mixture.pt"
_FOLDERS = "members-" + "[0-9a-f]" * 32


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def dumps(members: Sequence[Member], state: dict[str, Any], path: Path) -> None:
    """The members go in a new folder, which the manifest names, so one rename replaces all."""
    older, folder = list(path.glob(_FOLDERS)), path / f"members-{uuid.uuid4().hex}"
    folder.mkdir(parents=True)
    try:
        for member in members:
            member.buffer.dumps(folder / str(member.number))
        torch.save(state | {"folder": folder.name, "members": len(members)}, folder / _MANIFEST)
        for each in (folder / _MANIFEST, folder, path):
            _sync(each)
    except BaseException:
        shutil.rmtree(folder)
        raise
    os.replace(folder / _MANIFEST, path / _MANIFEST)
    _sync(path)
    for each in older:
        shutil.rmtree(each)


def read(path: Path, allow_pickle: bool) -> dict[str, Any]:
    """The saved state, with each member's folder as its checkpoint."""
    if not (path / _MANIFEST).exists():
        raise FileNotFoundError(
            f"{str(path)!r} has no {_MANIFEST}, so it is no checkpoint of a mixture of buffers. Load a "
            "single buffer's checkpoint into a member."
        )
    try:
        state = load_state(path / _MANIFEST, allow_pickle)
        folder = path / Path(state["folder"]).name
        count = min(state["members"], len(list(folder.iterdir())) + 1)
        return state | {"members": [folder / str(number) for number in range(count)]}
    except Exception as error:
        if error.args == (PICKLE_REFUSAL,):
            raise
        raise DamagedTableError(f"The checkpoint in {str(path)!r} is damaged: {error!r}.") from error


def restore(
    members: Sequence[Member],
    state: dict[str, Any],
    load: Callable[[Any, Any], None],
    before: dict[str, Any],
    set_state: Callable[[dict[str, Any]], None],
) -> None:
    """Checks everything, and then loads everything. From there on Ctrl-C is raised only at the end."""
    if missing := {*before, "members"} - set(state):
        raise ValueError(f"This is not the state of a mixture of buffers: it lacks {sorted(missing)}.")
    if (found := (state["kind"], len(state["members"]))) != (before["kind"], len(members)):
        raise ValueError(
            f"The checkpoint has {found[1]} buffers in its {found[0]}, but this {before['kind']} has "
            f"{len(members)}. Nothing was changed."
        )
    pending = list(zip(members, state["members"], strict=True))
    with holding(ONLY_CHECKING, True):
        for member, saved in pending:
            try:
                load(member.buffer, saved)
            except Exception as error:
                error.args = (f"In {member.name}: {error}",)
                raise
    before = copy.deepcopy(before)
    try:
        set_state(state)
    except BaseException:
        set_state(before)
        raise
    try:
        _load_all(pending, load)
    except KeyboardInterrupt:
        _load_all(pending, load)
        raise


def _load_all(pending: list[tuple[Member, Any]], load: Callable[[Any, Any], None]) -> None:
    while pending:
        member, saved = pending[0]
        try:
            load(member.buffer, saved)
        except Exception as error:
            raise RuntimeError(
                f"The checkpoint passed its checks, but {member.name} could not load it, and those before it "
                f"have: {error} Load it again."
            ) from error
        del pending[0]

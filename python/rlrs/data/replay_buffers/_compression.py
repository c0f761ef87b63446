"""Which keys of a table are compressed: what a user may say, and agreeing on it with the table."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from rlrs.data.replay_buffers._backend import Compression, Settings
from rlrs.data.replay_buffers._indexing import Key, KeyPath

Keys: TypeAlias = "bool | str | Iterable[Key | int] | None"

#: On frames, higher levels save a few percent, and slow every write.
_LEVEL = 1
EVERYTHING: tuple[KeyPath, ...] = ((),)


def _path(key: Any) -> tuple[Any, ...]:
    if isinstance(key, (tuple, list)) and key:
        return tuple(part for each in key for part in _path(each))
    if isinstance(key, str):
        return (str(key),)
    if isinstance(key, (int, np.integer)) and not isinstance(key, bool) and key >= 0:
        return (operator.index(key),)
    raise TypeError(f"compress takes True, or a list of keys or positions like ['pixels'], but got {key!r}.")


def compressed_keys(compress: Keys) -> tuple[KeyPath, ...]:
    """The ``compress`` argument, in one spelling for each meaning."""
    if compress is None or isinstance(compress, (bool, np.bool_)):
        return EVERYTHING if compress else ()
    if isinstance(compress, dict):
        raise TypeError(
            f"compress takes a list of keys like ['pixels'], and no options, but got {compress!r}."
        )
    is_one = isinstance(compress, str) or not isinstance(compress, Iterable)
    paths = {_path(key) for key in ([compress] if is_one else compress)}
    return tuple(sorted((path for path in paths if not _is_covered(path, paths - {path})), key=repr))


def _is_covered(path: KeyPath, keys: Iterable[KeyPath]) -> bool:
    twin = path[1:] if path[:1] == ("next",) and len(path) > 1 else path
    return any(key in (path[: len(key)], twin[: len(key)]) for key in keys)


def _shown(keys: tuple[KeyPath, ...]) -> str:
    return "True" if keys == EVERYTHING else repr([path[0] if len(path) == 1 else path for path in keys])


def merge_compression(found: Settings, wanted: tuple[KeyPath, ...]) -> Compression | None:
    """The table's compression after a buffer has asked for ``wanted``. Raises if it cannot have that."""
    if found.compress is not None:
        if all(_is_covered(path, found.compress.keys) for path in wanted):
            return found.compress
        raise ValueError(
            f"This storage already has compress={_shown(found.compress.keys)}, not {_shown(wanted)}. "
            "Leave compress out, or use a new storage."
        )
    if wanted and found.sealed:
        raise ValueError(
            f"This storage's rows were written without compression, so it cannot have "
            f"compress={_shown(wanted)}. Build this buffer on a new storage, and load a checkpoint into it."
        )
    return Compression(wanted, _LEVEL) if wanted else None

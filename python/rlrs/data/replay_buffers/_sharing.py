"""When pickling a table shares it, and when it copies it.

``multiprocessing`` shares: through its own pickler, and through any other while a process is being started.
Everything else copies.
"""

from __future__ import annotations

import copyreg
import os
import weakref
from multiprocessing import context, reduction, resource_sharer
from pathlib import Path
from typing import Any

from rlrs.data.replay_buffers._engine import Table, blank_table

# A process being started may be given each descriptor once, however many pickles mention it.
_passed: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()
_inherited: weakref.WeakValueDictionary[tuple[int, int, int], Table] = weakref.WeakValueDictionary()
_taken: set[tuple[int, int, int]] = set()


def is_starting_process() -> bool:
    return context.get_spawning_popen() is not None


def copy_table(source: Table) -> Table:
    copy = blank_table(source.capacity, source.on_disk)
    copy.imitate(source)
    return copy


def _unpickle(capacity: int, on_disk: bool, data: bytes) -> Table:
    copy = blank_table(capacity, on_disk)
    copy.imitate(Table.from_bytes(data))
    return copy


class _Lent(resource_sharer.DupFd):
    """Sends the table's own descriptor. Closing a duplicate would drop this process's locks on macOS."""

    def __init__(self, table: Table) -> None:
        self._id = resource_sharer._resource_sharer.register(  # type: ignore[attr-defined]
            lambda connection, pid: reduction.send_handle(connection, table.fileno(), pid), lambda: None
        )


def _receive(descriptor: Any, directory: Path | None) -> Table:
    return Table.adopt(descriptor.detach(), directory)


def _inherit(descriptor: Any, identity: tuple[int, int], directory: Path | None) -> Table:
    number = descriptor.detach()
    key = (number, *identity)
    table = _inherited.get(key)
    if table is None:
        if key in _taken:
            raise RuntimeError("This buffer was unpickled again after its last copy here had been deleted.")
        _taken.add(key)
        table = _inherited[key] = Table.adopt(number, directory)
    return table


def _share(table: Table) -> tuple[Any, ...]:
    popen, number = context.get_spawning_popen(), table.fileno()
    if popen is None:
        return _receive, (_Lent(table), table.directory)
    passed = _passed.setdefault(popen, {})
    if number not in passed:
        passed[number] = reduction.DupFd(number)
    status = os.fstat(number)
    return _inherit, (passed[number], (status.st_dev, status.st_ino), table.directory)


def _reduce(table: Table) -> tuple[Any, ...]:
    if is_starting_process():
        return _share(table)
    return _unpickle, (table.capacity, table.on_disk, table.to_bytes(None))


copyreg.pickle(Table, _reduce)
reduction.register(Table, _share)

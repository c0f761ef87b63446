"""Damaging closed tables: changed bytes, cut files and simulated power losses."""

import contextlib
import gc
import json
import types
import warnings

import numpy as np

import rlrs
from rlrs._core import Table
from rlrs.data import DamagedTableError, NothingToSampleError
from tests.data.replay.kinds import Heterogeneous

BOOT = 32
PAGE = 4096


def patch(directory, offset, data):
    with (directory / "table.rlrs").open("r+b") as file:
        file.seek(offset)
        file.write(data)


def fill(kind, rb, start, stop):
    for first in range(start, stop, 5):
        ids = np.arange(first, min(first + 5, stop))
        rb.extend(kind.rows(ids), priority=1.0 + ids % 3)


def reopen(kind, directory):
    return rlrs.open(
        directory, allow_pickle=True, collate_fn=list if isinstance(kind, Heterogeneous) else None
    )


def small_table(kind, directory):
    """A closed table that has wrapped, and the offsets in it that are worth changing."""
    rb = kind.make(12, directory)
    fill(kind, rb, 15, 31)
    ids = sorted(kind.stored_ids(rb))
    del rb
    gc.collect()
    data = (directory / "table.rlrs").read_bytes()
    # Every byte of a word that is in use, but few from the middle of long runs of row data.
    used = np.frombuffer(data, np.uint64) != 0
    deep = np.convolve(used, np.ones(41), "same") > 40
    words = np.flatnonzero(used & (~deep | (np.arange(len(used)) % 101 == 0)))
    offsets = sorted({*range(384), *(words[:, None] * 8 + np.arange(8)).flatten().tolist()})
    return types.SimpleNamespace(kind=kind, directory=directory, data=data, ids=ids, offsets=offsets)


def look(table):
    """Verifies and then uses a table that may be damaged. One that verifies must have the right rows."""
    try:
        reported = json.loads(Table.open(table.directory, False)[0].verify())["fault_count"] > 0
    except DamagedTableError:
        return "reported"
    tolerated = (
        (ValueError, IndexError, KeyError, NothingToSampleError, MemoryError, TypeError) if reported else ()
    )
    with contextlib.suppress(*tolerated), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        rb = reopen(table.kind, table.directory)
        rows, ids, batch = rb[:], sorted(table.kind.stored_ids(rb)), table.kind.sample(rb)[0]
        fill(table.kind, rb, 31, 50)
        if not reported:
            assert ids == table.ids
            table.kind.check(rows)
            table.kind.check(batch)
    return "reported" if reported else "harmless"


def replace(table, data):
    (table.directory / "table.rlrs").unlink()
    (table.directory / "table.rlrs").write_bytes(data)


def flip_and_look(table, offset, chance):
    data = bytearray(table.data)
    data[offset] ^= chance.choice([1, 2, 128, chance.randrange(1, 256)])
    replace(table, data)
    try:
        return look(table)
    except BaseException as error:
        raise AssertionError(f"byte {offset} changed from {table.data[offset]} to {data[offset]}") from error


def lose_power(kind, directory, chance, capacity=100):
    """Flushes, writes more, reverts random pages to what was flushed, and checks what a reboot finds."""
    rb, file = kind.make(capacity, directory), directory / "table.rlrs"
    flushed, written = (first := chance.randrange(20, 150)), first + chance.randrange(60)
    fill(kind, rb, 0, flushed)
    rb.flush()
    old = file.read_bytes()
    fill(kind, rb, flushed, written)
    del rb
    gc.collect()
    new = bytearray(file.read_bytes())
    for page in range(0, len(new), PAGE):
        if chance.random() < 0.3:
            new[page : page + PAGE] = old[page : page + PAGE].ljust(PAGE, b"\0")
    new[BOOT : BOOT + 8] = bytes(8)
    file.write_bytes(new[: chance.choice([len(old), len(new)])])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        rb = reopen(kind, directory)
    kind.check(rb[:])
    assert set(kind.stored_ids(rb)) >= set(range(max(0, written - capacity), flushed)), (
        "a flushed row is lost"
    )
    with contextlib.suppress(NothingToSampleError):
        kind.check(kind.sample(rb)[0])
    fill(kind, rb, 230, 230 + capacity)
    assert len(rb) == capacity
    kind.check(rb[:])
    kind.check(kind.sample(rb)[0])

"""Changed bytes and power losses in tables whose rows have been used up or updated."""

import collections
import contextlib
import gc
import json
import types
import warnings

import numpy as np

import rlrs
from rlrs._core import Table
from rlrs.data import DamagedTableError
from tests.data.replay.consumption_campaign import drain, take
from tests.data.replay.damage import BOOT, PAGE, replace
from tests.data.replay.kinds import EPISODE, STRIDE


def reopen(directory):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return rlrs.open(directory, allow_pickle=True)


def pass_through(kind, rb, start, stop):
    """Writes these ids four at a time, and reads so that the table stays half full. Returns what it got."""
    given = []
    for first in range(start, stop, 4):
        while len(rb) > rb.storage.max_size // 2:
            given += take(kind, rb, {}).tolist()
        try:
            rb.extend(rows := kind.rows(np.arange(first, first + 4)), timeout=0)
        except TimeoutError:
            # An episode that nobody goes on with is in the way, until a reader sees that a writer waits.
            given += drain(kind, rb)
            rb.extend(rows, timeout=0)
    return given


def half_read_table(kind, directory):
    """A closed table that has wrapped, the rows that it still owes, and the offsets that are in use."""
    rb = kind.make(24, directory)
    pass_through(kind, rb, 0, 36)
    rb.end_episode()
    del rb
    gc.collect()
    data = (directory / "table.rlrs").read_bytes()
    used = np.frombuffer(data, np.uint64) != 0
    words = np.flatnonzero(used & (np.convolve(used, np.ones(41), "same") < 41))
    offsets = sorted({*range(640), *(words[:, None] * 8 + np.arange(8)).flatten().tolist()})
    owed = sorted(drain(kind, reopen(directory)))
    return types.SimpleNamespace(kind=kind, directory=directory, data=data, owed=owed, offsets=offsets)


def flip_and_drain(table, offset, chance):
    """A table that verifies gives the rows that it owes, and no others. Any other gives errors at worst."""
    data = bytearray(table.data)
    data[offset] ^= chance.choice([1, 2, 128, chance.randrange(1, 256)])
    gc.collect(0)
    replace(table, data)
    try:
        reported = json.loads(Table.open(table.directory, False)[0].verify())["fault_count"] > 0
    except DamagedTableError:
        return "reported"
    change = f"byte {offset} changed from {table.data[offset]} to {data[offset]}"
    if not reported:
        assert sorted(drain(table.kind, reopen(table.directory))) == table.owed, change
        return "harmless"
    with contextlib.suppress(ValueError, IndexError, KeyError, RuntimeError, MemoryError, TimeoutError):
        rb = reopen(table.directory)
        rb.sample(8)
        rb.extend(table.kind.rows(np.arange(36, 40)), timeout=0)
    return "reported"


def reboot(directory, flushed, chance):
    """Random pages of a closed table go back to what was ``flushed``."""
    gc.collect()
    file = directory / "table.rlrs"
    new = bytearray(file.read_bytes())
    for page in range(0, len(new), PAGE):
        if chance.random() < 0.3:
            new[page : page + PAGE] = flushed[page : page + PAGE].ljust(PAGE, b"\0")
    new[BOOT : BOOT + 8] = bytes(8)
    file.write_bytes(new[: chance.choice([len(flushed), len(new)])])
    return reopen(directory)


def lose_power_while_consuming(kind, directory, chance, capacity=100):
    """What was given before the flush is not given again, and a flushed row that was never given is."""
    rb, flushed = kind.make(capacity, directory), 4 * chance.randrange(5, 60)
    early = collections.Counter(pass_through(kind, rb, 0, flushed))
    rb.flush()
    data = (directory / "table.rlrs").read_bytes()
    late = collections.Counter(pass_through(kind, rb, flushed, flushed + 4 * chance.randrange(10)))
    del rb
    rb = reboot(directory, data, chance)
    after = collections.Counter(drain(kind, rb))
    assert max((early + after).values(), default=0) <= kind.uses, "a row is given again"
    # The last may lack its next step.
    assert all((early + late + after)[row] >= kind.uses for row in range(flushed - 1)), (
        "a flushed row is lost"
    )
    ids = range(STRIDE, STRIDE + 8 * EPISODE)
    given = [row for row in pass_through(kind, rb, ids.start, ids.stop) + drain(kind, rb) if row in ids]
    assert sorted(given) == sorted([*ids] * kind.uses), "the table does not go on"


def lose_power_while_updating(kind, directory, chance, capacity=100):
    """Each row is as it was flushed or as it was updated, and only one that was updated may be lost."""
    rb, ids = kind.make(capacity, directory), np.arange(capacity)

    def update(rows, version):
        patch = kind.patch(rows, version)
        rb.update_if_present(index=rows, generation=0 * rows, patch=patch, version_key="v", version=version)

    kind.extend(rb, ids)
    update(ids, 1)
    rb.flush()
    data = (directory / "table.rlrs").read_bytes()
    update(changed := np.array(chance.sample(range(capacity), 20)), 2)
    rb = None
    rb = reboot(directory, data, chance)
    kind.check(rows := rb[:])
    found = dict(zip(*kind.versions(rows), strict=True))
    assert all(found.get(row) in ((None, 1, 2) if row in changed else (1,)) for row in ids)
    kind.extend(rb, capacity + ids)
    assert sorted(kind.checked_ids(rb)) == list(capacity + ids)

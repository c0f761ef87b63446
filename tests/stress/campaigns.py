"""The long campaign, which ``make stress`` runs. The ordinary tests hold short forms of most of it."""

import collections
import contextlib
import errno
import json
import math
import os
import random
import resource
import shutil
import signal
import subprocess
import time
import warnings

import numpy as np
import pytest

from rlrs.data import LazyTensorStorage, ListStorage, ReplayBuffer
from tests.data.replay.campaign import Campaign, write
from tests.data.replay.combinations import SAMPLERS, combinations
from tests.data.replay.damage import (
    BOOT,
    fill,
    flip_and_look,
    look,
    lose_power,
    patch,
    reopen,
    replace,
    small_table,
)
from tests.data.replay.kinds import KINDS
from tests.data.replay.rows import FORK, Child, buffer, in_child, numbered
from tests.data.replay.strikes import COUNTERS
from tests.data.replay.test_campaigns import CAMPAIGNS, CHANGES, POWER_LOSSES
from tests.data.replay.test_model import check_against_the_model, check_refusals

SCALE = float(os.environ.get("RLRS_STRESS_SCALE", "1"))


@pytest.fixture
def tally(request, capsys):
    counts = collections.Counter()
    yield counts
    with capsys.disabled():
        print(f"\n{request.node.name}: {dict(counts)}", end=" ")


@pytest.mark.parametrize("place", ["memory", "directory"])
@pytest.mark.parametrize("kind", KINDS)
def test_kills_and_stops(kind, place, tmp_path, tally):
    """1,700 strikes on each table."""
    on_disk = {"directory": tmp_path / "table", "saves": tmp_path / "saved"} if place == "directory" else {}
    rows = 10**7 if (kind, place) == ("fixed", "memory") else 0
    kills, stops, rows, aimed = (math.ceil(SCALE * count) for count in (500, 1200, rows, 50))
    tally.update(Campaign(kind, 128, seed=1, **on_disk).run(kills, stops, rows, aimed))
    assert tally["audited"] > 10 * (tally["kills"] + tally["stops"])
    assert tally["kills that met a held slot"] > 0


@pytest.mark.parametrize("place", ["memory", "directory"])
@pytest.mark.parametrize("name", CAMPAIGNS)
def test_kills_and_stops_of_each_feature(name, place, tmp_path, tally):
    on_disk = {"directory": tmp_path / "table", "saves": tmp_path / "saved"} if place == "directory" else {}
    kills, stops, aimed = (math.ceil(SCALE * count) for count in (200, 300, 30))
    tally.update(CAMPAIGNS[name](128, seed=1, **on_disk).run(kills, stops, aimed=aimed))
    assert tally["audited"] > 10 * (tally["kills"] + tally["stops"])
    assert tally["kills that met a held slot"] > 0


@pytest.mark.filterwarnings("ignore:.*(with replacement|staleness is negative)")
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_combinations_against_the_model(sampler):
    check_refusals(combinations(sampler))
    check_against_the_model(sampler, examples=math.ceil(SCALE * 1000))


def test_64_writers(tally):
    tally.update(Campaign("fixed", 64, writers=64).run(kills=4, stops=2))


def test_1024_writers_hold_seats_at_once(tally):
    rb, row = ReplayBuffer(storage=LazyTensorStorage(2000), output="numpy"), np.zeros(1)
    children = []
    try:
        for _ in range(1024):
            children.append(os.fork())
            if not children[-1]:
                with contextlib.suppress(BaseException):
                    rb.add(row)
                    time.sleep(600)
                os._exit(1)
        assert rb.wait_until_sampleable(1024, timeout=120)
        tally["live writers"] = json.loads(rb.storage._table.summary())["live_writers"]
        assert tally["live writers"] == 1024
    finally:
        for child in children:
            os.kill(child, signal.SIGKILL)
        for child in children:
            os.waitpid(child, 0)


def strike(chance, longest, function, *args):
    """Starts ``function`` in a child, and kills or stops that within ``longest`` seconds."""
    started = FORK.Event()
    child = Child(lambda: (started.set(), function(*args), time.sleep(600)))
    assert started.wait(60)
    time.sleep(chance.random() * longest)
    number = chance.choice([signal.SIGKILL, signal.SIGSTOP])
    child.signal(number)
    os.waitid(os.P_PID, child.process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
    return child, "kills" if number == signal.SIGKILL else "stops"


def check(kind, rb):
    assert json.loads(rb.storage._table.verify())["faults"] == []
    kind.check(rb[:])


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_the_first_write_and_arena_growth(kind, tmp_path, tally):
    chance = random.Random(0)
    for round_ in range(30):
        rb = kind.make(200, tmp_path / str(round_) if round_ % 2 else None)
        child, how = strike(chance, 0.002, write, kind, rb, np.zeros(COUNTERS, np.int64), 1)
        fill(kind, rb, 0, 46)
        child.signal(signal.SIGCONT)
        time.sleep(0.002)
        child.kill()
        fill(kind, rb, 46, 246)
        assert len(rb) == 200
        check(kind, rb)
        tally[how] += 1


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_recovery(kind, tmp_path, tally):
    chance, count = random.Random(0), 23 * (20 if kind is KINDS["heterogeneous"] else 400)
    in_child(lambda: fill(kind, kind.make(count, tmp_path), 0, count))

    def use(start):
        rb = reopen(kind, tmp_path)
        assert len(rb) == count
        fill(kind, rb, start, start + 46)

    for round_ in range(20):
        patch(tmp_path, BOOT, bytes(8))
        child, how = strike(chance, 0.006, lambda: len(reopen(kind, tmp_path)))
        in_child(use, count + 46 * round_)
        child.signal(signal.SIGCONT)
        time.sleep(0.01)
        child.kill()
        in_child(lambda: check(kind, reopen(kind, tmp_path)))
        tally[how] += 1


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_every_byte_in_use_changed_and_the_file_cut(kind, tmp_path, tally):
    table, chance = small_table(kind, tmp_path), random.Random(1)
    tally.update(flip_and_look(table, offset, chance) for offset in table.offsets)
    for length in [*range(64), *range(64, len(table.data), 1009)]:
        replace(table, table.data[:length])
        assert look(table) == "reported"
        tally["cuts"] += 1


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_power_losses(kind, tmp_path, tally):
    for seed in range(100):
        lose_power(kind, tmp_path / "table", random.Random(seed))
        shutil.rmtree(tmp_path / "table")
        tally["power losses"] += 1


@pytest.mark.parametrize("name", CHANGES)
def test_every_byte_of_each_feature_changed(name, tmp_path, tally):
    (make, flip), chance = CHANGES[name], random.Random(1)
    table = make(tmp_path)
    tally.update(flip(table, offset, chance) for offset in table.offsets)


@pytest.mark.parametrize("name", POWER_LOSSES)
def test_power_losses_of_each_feature(name, tmp_path, tally):
    for seed in range(100):
        POWER_LOSSES[name](tmp_path / "table", random.Random(seed))
        shutil.rmtree(tmp_path / "table")
        tally["power losses"] += 1


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount a small file system")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_disk_that_fills_mid_run(kind, small_disk, tally):
    rb = kind.make(300, small_disk / "table")
    fill(kind, rb, 0, 23)
    rb.dumps(small_disk / "saved")
    with contextlib.suppress(OSError), (small_disk / "ballast").open("wb", buffering=0) as ballast:
        while True:
            ballast.write(bytes(4096))
    for start in range(23, 23 * 200, 23):
        count = rb.write_count
        try:
            rb.extend(kind.rows(np.arange(start, start + 23)))
            tally["written"] += 1
        except OSError as error:
            tally["refused"] += 1
            failure = error.errno
            assert (failure, rb.write_count) == (errno.ENOSPC, count)
        kind.check(kind.sample(rb)[0])
    with pytest.raises(OSError, match="No space"):
        rb.dumps(small_disk / "saved")
    (small_disk / "ballast").unlink()
    fill(kind, rb, 0, 23)
    check(kind, rb)
    rb.loads(small_disk / "saved")
    assert len(rb) == 23


def test_a_memory_limit_gives_errors():
    def squeeze():
        rb, ragged, row = (
            ReplayBuffer(storage=LazyTensorStorage(10**6)),
            ReplayBuffer(storage=ListStorage(10**4)),
            np.zeros(10**5),
        )
        with open("/proc/self/statm") as status:
            limit = int(status.read().split()[0]) * resource.getpagesize() + (200 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
        with pytest.raises(MemoryError):
            rb.add(row)
        rb.add(row[:10])
        with pytest.raises(MemoryError):
            rb.sample(10**8)
        with pytest.raises(MemoryError):
            [ragged.add(row) for _ in range(10**4)]
        return len(rb), len(ragged) == ragged.write_count > 0, len(ragged.sample(1))

    assert in_child(squeeze) == (1, True, 1)


def test_forks_while_prefetching(tally):
    rb = buffer(10_000, prefetch=4, batch_size=4096)
    rb.extend(numbered(0, 10_000))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        for _ in range(100):
            rb.sample()
            assert in_child(lambda: (len(rb.extend(numbered(0, 2))), len(rb.sample()))) == (2, 4096)
            tally["forks"] += 1

import gc
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

from rlrs.data import LazyTensorStorage, ReplayBuffer
from tests.data.replay.campaign import Campaign
from tests.data.replay.kinds import KINDS
from tests.data.replay.rows import FORK, Child, buffer, in_child, numbered, prioritized
from tests.data.replay.strikes import SEATS


def write_three(rb):
    return rb.extend(numbered(10, 13)).tolist()


class Cloudpickled:
    def __init__(self, function):
        self.function = function

    def __reduce__(self):
        return cloudpickle.loads, (cloudpickle.dumps(self.function),)


def write_to_all(fresh, filled, first, second):
    return [write_three(fresh), write_three(filled), first(), second()]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_buffer_is_shared_before_and_after_its_first_write_and_in_closures(method):
    fresh, filled, hidden = buffer(), prioritized(), buffer()
    filled.extend(numbered(0, 2))
    closure = lambda: hidden.extend(numbered(0, 1)).tolist()  # noqa: E731
    closures = [closure if method == "fork" else Cloudpickled(closure) for _ in range(2)]
    slots = in_child(write_to_all, fresh, filled, *closures, context=multiprocessing.get_context(method))
    assert slots == [[0, 1, 2], [2, 3, 4], [0], [1]]
    assert (fresh["x"].tolist(), filled["x"].tolist(), len(hidden)) == ([10, 11, 12], [0, 1, 10, 11, 12], 2)


def test_a_queue_shares_a_buffer():
    queue = FORK.Queue()
    child = Child(lambda: write_three(queue.get()))
    rb = buffer()
    queue.put(rb)
    assert (child.result(), len(rb)) == ([0, 1, 2], 3)


def test_one_schema_wins_a_race_for_the_first_write():
    for _ in range(10):
        rb, start = ReplayBuffer(storage=LazyTensorStorage(100)), FORK.Barrier(3)

        def write(width, rb=rb, start=start):
            start.wait()
            try:
                return len(rb.extend(np.full((5, width), width)))
            except ValueError:
                return 0

        written = [child.result() for child in [Child(write, width) for width in (1, 200, 3000)]]
        assert sorted(written) == [0, 0, 5]
        assert (rb[:] == rb[:].shape[1]).all()


def test_threads_write_and_sample_one_handle():
    kind = KINDS["heterogeneous"]
    rb = kind.make(64, None)

    def work(name):
        for step in range(100):
            rb.extend(kind.rows(name * 1000 + step + np.arange(3)))
            kind.check(rb.sample(8))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert rb.write_count == 1200


def releases_the_gil(call, prepare=lambda: None):
    """Whether another thread ever runs during ``call``, which must not make or free a tensor: torch lets go
    of the GIL for that."""
    ticks, done = [0], threading.Event()

    def tick():
        while not done.is_set():
            ticks[0] += 1
            time.sleep(1e-5)

    thread, interval = threading.Thread(target=tick), sys.getswitchinterval()
    sys.setswitchinterval(1000)
    gc.disable()
    thread.start()
    try:
        for _ in range(100):
            prepare()
            before = ticks[0]
            call()
            if ticks[0] > before:
                return True
        return False
    finally:
        done.set()
        gc.enable()
        sys.setswitchinterval(interval)
        thread.join()


def test_a_copy_that_holds_the_gil_is_noticed():
    rows = bytes(1 << 22)
    assert not releases_the_gil(lambda: bytearray(rows))


@pytest.mark.parametrize("call", ["write", "sample"])
def test_the_gil_is_released_while_copying(call):
    rb, rows = ReplayBuffer(storage=LazyTensorStorage(16), output="numpy"), np.zeros((16, 1 << 20), np.uint8)
    rb.extend(rows)
    arguments = (rows, 1) if call == "write" else (16, 0, 0, None, None, None, True)
    assert releases_the_gil(lambda: getattr(rb._backend.port, call)(*arguments))


@pytest.mark.parametrize("query", ["len", "priorities"])
def test_the_gil_is_released_while_repairing_after_a_kill(query):
    count = 200_000
    rb = prioritized(count)
    in_child(lambda: len(rb.extend(numbered(0, count))))
    descriptor, flag = rb.storage._table.fileno(), SEATS + 8

    def leave_a_change_unfinished():
        os.pwrite(descriptor, (1 << 40).to_bytes(8, "little"), flag)

    assert releases_the_gil(getattr(rb.storage._table, query), leave_a_change_unfinished)
    assert os.pread(descriptor, 8, flag) == bytes(8), "nothing was repaired"
    assert len(rb) == count


def test_a_dead_parent_does_not_live_on_in_its_child():
    rb, (ours, theirs) = buffer(), FORK.Pipe()

    def parent():
        rb.extend(numbered(0, 1))
        if os.fork() == 0:
            theirs.send(os.getpid())
        time.sleep(600)

    process, orphan = Child(parent), ours.recv()
    try:
        assert json.loads(rb.storage._table.summary())["live_writers"] == 1
        process.signal(signal.SIGKILL)
        os.waitid(os.P_PID, process.process.pid, os.WEXITED | os.WNOWAIT)
        assert json.loads(rb.storage._table.summary())["live_writers"] == 0
    finally:
        os.kill(orphan, signal.SIGKILL)
        process.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_memory_table_goes_with_its_last_reference():
    def held():
        gc.collect()
        return Path("/proc/self/maps").read_text().count("memfd:rlrs"), len(os.listdir("/proc/self/fd"))

    def use():
        before, rb = held(), prioritized()
        rb.extend(numbered(0, 3))
        batch = rb.sample(2)
        assert held() > before
        del rb
        return held() == before and len(batch) == 2

    assert in_child(use)


@pytest.mark.parametrize("place", [pytest.param("memory", marks=pytest.mark.long), "directory"])
@pytest.mark.parametrize("kind", KINDS)
def test_kills_and_stops_tear_lose_and_leak_nothing(kind, place, tmp_path):
    on_disk = {"directory": tmp_path / "table", "saves": tmp_path / "saved"} if place == "directory" else {}
    counts = Campaign(kind, 128, **on_disk).run(kills=12, stops=4, rows=2000)
    assert counts["written"] > 128
    assert counts["audited"] > 128


@pytest.mark.parametrize("kind", ["fixed", "trajectories"])
def test_every_acknowledged_row_outlives_its_writer(kind):
    campaign = Campaign(kind, 2_000_000, samplers=0)
    assert campaign.run(kills=6, stops=0)["written"] <= len(campaign.rb) < 1_000_000

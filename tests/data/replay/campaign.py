"""The kill-and-stop campaign: real processes, self-checking rows, signals at random moments.

Row ``n`` of writer ``w`` is a function of ``(w, n)``, so any process can tell whether a sampled row is whole.
"""

import collections
import json
import mmap
import os
import random
import signal
import time
from functools import partial

import numpy as np
import torch

from rlrs.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    NothingToSampleError,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    ReplayBuffer,
)
from tests.data.replay.rows import Child

EPISODE = 23
# A process's counters. It rests once its progress reaches a limit that is not zero. A writer's end with the
# table's head just before each of its latest rows was written.
PROGRESS, LIMIT, ACKNOWLEDGED, SAMPLED, HEADS = range(5)
LOGGED = 256
COUNTERS = HEADS + LOGGED
# Offsets in a table's file, from docs/format.md.
DESCRIPTION, HEAD, SEATS, HEADER_LEN = 40, 128, 20_480, 151_552


def noise(ids, width):
    return (ids[..., None] * 2654435761 + np.arange(width)).astype(np.int64)


class Fixed:
    """A small field beside the stamp, and a wide one in a column."""

    def __init__(self, compress=None):
        self.compress = compress

    def make(self, capacity, directory):
        sampler = PrioritizedSampler(capacity, 0.7, 0.5)
        storage = self.storage(capacity, directory)
        return ReplayBuffer(storage=storage, sampler=sampler, output="numpy", compress=self.compress)

    def storage(self, capacity, directory):
        return (
            LazyTensorStorage(capacity)
            if directory is None
            else LazyMemmapStorage(capacity, scratch_dir=directory)
        )

    def rows(self, ids):
        return {"id": ids, "small": noise(ids, 9), "wide": noise(ids, 80)}

    def check(self, batch):
        assert (batch["small"] == noise(batch["id"], 9)).all(), "torn row"
        assert (batch["wide"] == noise(batch["id"], 80)).all(), "torn row"

    def stored_ids(self, rb):
        return rb["id"]

    def checked_ids(self, rb):
        rows = rb[:]
        self.check(rows)
        return rows["id"]

    def sample(self, rb):
        return rb.sample(64, return_info=True)


class Heterogeneous(Fixed):
    """Rows from a few bytes to a few segments."""

    def make(self, capacity, directory):
        sampler = PrioritizedSampler(capacity, 0.7, 0.5)
        storage = ListStorage(capacity, scratch_dir=directory)
        return ReplayBuffer(
            storage=storage, sampler=sampler, output="numpy", collate_fn=list, compress=self.compress
        )

    def row(self, number):
        return {
            "id": int(number),
            "data": noise(np.int64(number), 1 << (int(number) * 7 % 15)),
            "text": str(number),
        }

    def rows(self, ids):
        return [self.row(number) for number in ids]

    def check(self, batch):
        for row in batch:
            expected = self.row(row["id"])
            assert row["text"] == expected["text"], "torn row"
            assert np.array_equal(row["data"], expected["data"]), "torn row"

    def checked_ids(self, rb):
        rows = rb[:]
        self.check(rows)
        return np.array([row["id"] for row in rows], np.int64)

    def sample(self, rb):
        return rb.sample(8, return_info=True)


class Trajectories(Fixed):
    """Slices of 2-step transitions, whose frames are stacked and stored once."""

    def make(self, capacity, directory):
        options = {
            "n_step": 2,
            "gamma": 1.0,
            "store_once": ["frame"],
            "frame_stack": {"frame": 2},
            "output": "numpy",
            "compress": self.compress,
        }
        sampler = PrioritizedSliceSampler(capacity, 0.7, 0.5, slice_len=4)
        return ReplayBuffer(storage=self.storage(capacity, directory), sampler=sampler, **options)

    def following(self, ids):
        return noise(np.where(ids % EPISODE == EPISODE - 1, -ids, ids + 1), 80)

    def rows(self, ids):
        after = {
            "frame": self.following(ids),
            "reward": np.ones(len(ids)),
            "done": ids % EPISODE == EPISODE - 1,
        }
        return {"id": ids, "frame": noise(ids, 80), "next": after}

    def check(self, batch):
        ids = batch["id"]
        if "steps_to_next_obs" not in batch:
            assert (batch["frame"] == noise(ids, 80)).all(), "torn row"
            assert (batch["next"]["frame"] == self.following(ids)).all(), "wrong next frame"
            return
        slices, step = ids.reshape(-1, 4), ids % EPISODE
        assert (np.diff(slices) == 1).all(), "a slice mixes streams"
        assert (np.diff(slices // EPISODE) == 0).all(), "a slice crosses an episode's end"
        last = ids + (step < EPISODE - 1)
        assert (batch["next"]["reward"] == last - ids + 1).all(), "wrong return"
        assert (batch["frame"] == noise(np.stack([ids - (step > 0), ids], 1), 80)).all(), "wrong stack"
        assert (batch["next"]["frame"] == np.stack([noise(last, 80), self.following(last)], 1)).all(), (
            "wrong next stack"
        )


KINDS = {"fixed": Fixed(), "heterogeneous": Heterogeneous(), "trajectories": Trajectories()}
KINDS |= {"compressed": Trajectories(["frame"]), "compressed-heterogeneous": Heterogeneous(["data"])}
STRIDE = EPISODE << 24


class File:
    """A table's file, read without the engine."""

    def __init__(self, rb):
        self.table = rb.storage._table
        self.header = np.frombuffer(mmap.mmap(self.table.fileno(), HEADER_LEN), np.uint64)

    def head(self):
        return int(self.header[HEAD // 8])

    def read(self, offset, size):
        return os.pread(self.table.fileno(), size, offset)

    def holders(self, dead):
        """The seats and incarnations in the slots' stamps: of writers known to be dead, or of the others."""
        place = int(self.header[DESCRIPTION // 8])
        if not place >> 63:
            return set()
        start = HEADER_LEN + ((place & 0xFFFF_FFFF) - 1) * 64
        description = json.loads(self.read(start + 16, int.from_bytes(self.read(start, 8), "little")))
        stride, end = description["layout"]["stride"], HEADER_LEN + (place >> 32 & 0x7FFF_FFFF) * 64
        slots = self.read(end + -end % 4096, self.table.used() * stride)
        states = np.frombuffer(slots, np.uint32)[:: stride // 4]
        holders = {(state >> 2 & 0xFFF, state >> 14) for state in states[states & 3 == 1].tolist()}
        current = self.header[SEATS // 8 :: 8]
        return {(seat, own) for seat, own in holders if (own != int(current[seat]) % 2**18) == dead}


def turns(counters):
    """Counts the caller's turns, and holds it back at its limit."""
    while True:
        while 0 < counters[LIMIT] <= counters[PROGRESS]:
            time.sleep(0.001)
        yield
        counters[PROGRESS] += 1


def write(kind, rb, counters, name):
    random.seed(name)
    file = File(rb)
    for _ in turns(counters):
        steps = counters[ACKNOWLEDGED] + np.arange(random.randint(1, 12))
        ids = name * STRIDE + steps
        counters[HEADS + steps % LOGGED] = file.head()
        rb.extend(kind.rows(ids), priority=1.0 + ids % 5)
        counters[ACKNOWLEDGED] += len(steps)


def sample(kind, rb, counters, name):
    for _ in turns(counters):
        try:
            batch, info = kind.sample(rb)
        except NothingToSampleError:
            time.sleep(0.0005)
        else:
            kind.check(batch)
            rb.update_priority(info["index"], 0.5 + info["index"] % 7, generation=info["index_generation"])
            counters[SAMPLED] += len(info["index"])


class Campaign:
    """Writers and samplers on one table. ``saves`` adds a process that saves checkpoints there."""

    def __init__(self, kind, capacity, directory=None, saves=None, writers=2, samplers=1, seed=0):
        self.kind, self.capacity, self.saves = KINDS[kind], capacity, saves
        self.rb = self.kind.make(capacity, directory)
        self.file, self.random = File(self.rb), random.Random(seed)
        self.counters = np.frombuffer(mmap.mmap(-1, 8 * COUNTERS * 4095), np.int64).reshape(-1, COUNTERS)
        self.counts = collections.Counter()
        # The last holds the writers whose rows may still be in the table.
        self.roles, self.live, self.dead_holders, self.authors = [], {}, set(), set()
        for role in [write] * writers + [sample] * samplers + [self.save] * (saves is not None):
            self.start(role)

    def save(self, kind, rb, counters, name):
        for _ in turns(counters):
            rb.dumps(self.saves)

    def start(self, role):
        name = len(self.roles)
        self.roles.append(role)
        self.authors |= {name} if role is write else set()
        self.live[name] = Child(role, self.kind, self.rb, self.counters[name], name)

    def wait_until(self, holds, complaint):
        deadline = time.monotonic() + 60
        while not holds():
            assert time.monotonic() < deadline, complaint
            time.sleep(0.0002)

    def has_reached(self, name, progress):
        """Fails with the process's own error, if it has failed."""
        if not self.live[name].process.is_alive():
            self.live[name].result()
        return self.counters[name, PROGRESS] >= progress

    def advance(self, names):
        """Has each of these finish a turn that it begins from now on, and then rest. Fails if one hangs."""
        limits = self.counters[names, PROGRESS] + 2
        self.counters[names, LIMIT] = limits
        for name, limit in zip(names, limits, strict=True):
            # A saver's turns are slow, so it is waited for only now and then.
            if self.roles[name] != self.save or self.random.random() < 0.1:
                self.wait_until(partial(self.has_reached, name, limit), f"{self.roles[name].__name__} hangs")

    def aim(self, victim):
        """Leaves a writer stopped while it holds a slot, if it can. A blind kill seldom meets one."""
        self.advance([name for name in self.live if name != victim])
        child = self.live[victim]
        for _ in range(500):
            child.signal(signal.SIGSTOP)
            os.waitid(os.P_PID, child.process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
            if self.file.holders(dead=False):
                return
            child.signal(signal.SIGCONT)
            time.sleep(self.random.random() * 0.0002)

    def strike(self, kill, aimed):
        victim = self.random.choice([name for name in self.live if self.roles[name] is write or not aimed])
        progress = self.counters[victim, PROGRESS]
        self.counters[list(self.live), LIMIT] = 0
        if self.roles[victim] != self.save:
            self.wait_until(lambda: self.has_reached(victim, progress + 1), "a woken process hangs")
        time.sleep(self.random.random() * (0.004 if self.roles[victim] == self.save else 0.001))
        self.has_reached(victim, 0)
        if aimed:
            self.aim(victim)
        self.live[victim].signal(signal.SIGKILL if kill else signal.SIGSTOP)
        # The others show that they go on, and rest before they have overwritten the victim's last rows.
        self.advance([name for name in self.live if name != victim])
        if kill:
            self.live.pop(victim).kill()
            self.wait_until(self.len_is_exact, "len is not exact")
            holders = self.file.holders(dead=True)
            self.counts["kills that met a held slot"] += bool(holders - self.dead_holders)
            self.dead_holders |= holders
        self.audit()
        if kill:
            self.start(self.roles[victim])
        else:
            self.live[victim].signal(signal.SIGCONT)
        self.counts["kills" if kill else "stops"] += 1

    def len_is_exact(self):
        return len(self.rb) == json.loads(self.rb.storage._table.summary())["rows"]

    def audit(self):
        """Every row is whole, and every acknowledged row is there unless the head is a lap past it."""
        counts = {name: self.counters[name, ACKNOWLEDGED] for name in self.authors}
        ids = self.kind.checked_ids(self.rb) if any(counts.values()) else []
        oldest = self.file.head() - self.capacity
        for name, count in counts.items():
            steps = np.arange(max(0, count - LOGGED // 2), count)
            due = steps[self.counters[name, HEADS + steps % LOGGED] >= oldest]
            assert np.isin(name * STRIDE + due, ids).all(), "an acknowledged row is lost"
            self.counts["audited"] += len(due)
            if name not in self.live and not len(due):
                self.authors.remove(name)

    def run(self, kills, stops, rows=0, aimed=0):
        """Strikes, goes on until ``rows`` rows have been sampled, and checks what is left. Of the kills,
        ``aimed`` wait for a held slot."""
        strikes = [(True, number < aimed) for number in range(kills)] + [(False, False)] * stops
        self.random.shuffle(strikes)
        try:
            for strike in strikes:
                self.strike(*strike)
            self.advance(list(self.live))
            self.counters[list(self.live), LIMIT] = 0
            while self.counters[:, SAMPLED].sum() < rows:
                self.advance(list(self.live))
                self.counters[list(self.live), LIMIT] = 0
                time.sleep(0.05)
        finally:
            for child in self.live.values():
                child.kill()
        self.check_remains()
        self.counts["written"] = int(self.counters[:, ACKNOWLEDGED].sum())
        self.counts["sampled"] = int(self.counters[:, SAMPLED].sum())
        return self.counts

    def check_rows(self, rb):
        assert json.loads(rb.storage._table.verify())["faults"] == []
        if len(rb):
            self.kind.check(rb[:])

    def check_remains(self):
        rb, kind = self.rb, self.kind
        assert self.len_is_exact(), "len is not exact"
        self.check_rows(rb)
        whole = json.loads(rb.storage._table.verify())["rows"]
        assert whole == (~rb.sampler.priorities.isnan()).sum(), "a priority has no row"
        # The ring overwrites in order, so a writer's remaining rows reach its last acknowledged one.
        ids = np.sort(kind.checked_ids(rb)) if len(rb) else np.zeros(0, np.int64)
        assert len(rb) == len(ids), "a counted row cannot be read"
        lapped = rb.write_count > self.capacity // 2
        for name in (name for name, role in enumerate(self.roles) if role is write):
            own, count = ids[ids // STRIDE == name] % STRIDE, self.counters[name, ACKNOWLEDGED]
            first = min(own.min(initial=count), count) if lapped else 0
            assert np.array_equal(own[own < count], np.arange(first, count)), "an acknowledged row is lost"
        if self.saves is not None and (self.saves / "table.rlrs").exists():
            restored = kind.make(self.capacity, None)
            restored.loads(self.saves)
            self.check_rows(restored)
        if lapped:
            self.check_no_leak()

    def check_no_leak(self):
        rb, arena = self.rb, lambda: json.loads(self.rb.storage._table.summary())["arena_bytes"]
        for start in range(0, self.capacity, 8):
            rb.extend(self.kind.rows(4095 * STRIDE + np.arange(start, min(start + 8, self.capacity))))
        assert len(rb) == self.capacity, "a slot is leaked"
        assert torch.isfinite(rb.sampler.priorities).all()
        self.check_rows(rb)
        live = json.loads(rb.storage._table.summary())["row_bytes"]
        assert arena() <= 2 * live + len(self.live) * 12 * 2**17, "arena space is leaked"

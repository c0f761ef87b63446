"""The kill-and-stop campaign: real processes, self-checking rows, signals at random moments.

Row ``n`` of writer ``w`` is a function of ``(w, n)``, so any process can tell whether a sampled row is whole.
"""

import collections
import json
import mmap
import random
import signal
import time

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
PROGRESS, ACKNOWLEDGED, SAMPLED = range(3)


def noise(ids, width):
    return (ids[..., None] * 2654435761 + np.arange(width)).astype(np.int64)


class Fixed:
    """A small field beside the stamp, and a wide one in a column."""

    def make(self, capacity, directory):
        sampler = PrioritizedSampler(capacity, 0.7, 0.5)
        return ReplayBuffer(storage=self.storage(capacity, directory), sampler=sampler, output="numpy")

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

    def sample(self, rb):
        return rb.sample(64, return_info=True)


class Heterogeneous(Fixed):
    """Rows from a few bytes to a few segments."""

    def make(self, capacity, directory):
        sampler = PrioritizedSampler(capacity, 0.7, 0.5)
        storage = ListStorage(capacity, scratch_dir=directory)
        return ReplayBuffer(storage=storage, sampler=sampler, output="numpy", collate_fn=list)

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
STRIDE = EPISODE << 24


def write(kind, rb, counters, name):
    random.seed(name)
    for_ever = iter(lambda: random.randint(1, 12), None)
    for size in for_ever:
        ids = name * STRIDE + counters[ACKNOWLEDGED] + np.arange(size)
        rb.extend(kind.rows(ids), priority=1.0 + ids % 5)
        counters[ACKNOWLEDGED] += size
        counters[PROGRESS] += 1


def sample(kind, rb, counters, name):
    while True:
        try:
            batch, info = kind.sample(rb)
        except NothingToSampleError:
            time.sleep(0.0005)
        else:
            kind.check(batch)
            rb.update_priority(info["index"], 0.5 + info["index"] % 7, generation=info["index_generation"])
            counters[SAMPLED] += len(info["index"])
        counters[PROGRESS] += 1


class Campaign:
    """Writers and samplers on one table. ``saves`` adds a process that saves checkpoints there."""

    def __init__(self, kind, capacity, directory=None, saves=None, writers=2, samplers=1, seed=0):
        self.kind, self.capacity, self.saves = KINDS[kind], capacity, saves
        self.rb = self.kind.make(capacity, directory)
        self.random = random.Random(seed)
        self.counters = np.frombuffer(mmap.mmap(-1, 8 * 8 * 4096), np.int64).reshape(-1, 8)
        self.counts = collections.Counter()
        self.roles, self.live = [], {}
        for role in [write] * writers + [sample] * samplers + [self.save] * (saves is not None):
            self.start(role)

    def save(self, kind, rb, counters, name):
        while True:
            rb.dumps(self.saves)
            counters[PROGRESS] += 1
            time.sleep(0.002)

    def start(self, role):
        name = len(self.roles)
        self.roles.append(role)
        self.live[name] = Child(role, self.kind, self.rb, self.counters[name], name)

    def wait_for_progress(self, names):
        """Fails if one of these processes hangs or has failed."""
        before, deadline = self.counters[:, PROGRESS].copy(), time.monotonic() + 60
        for name in names:
            while self.counters[name, PROGRESS] < before[name] + 2:
                if not self.live[name].process.is_alive():
                    self.live[name].result()
                assert time.monotonic() < deadline, f"{self.roles[name].__name__} hangs"
                time.sleep(0.0005)

    def strike(self, kill):
        victim = self.random.choice(list(self.live))
        time.sleep(self.random.random() * 0.004)
        if not self.live[victim].process.is_alive():
            self.live[victim].result()
        self.live[victim].signal(signal.SIGKILL if kill else signal.SIGSTOP)
        self.wait_for_progress([name for name in self.live if name != victim])
        if kill:
            self.live.pop(victim).kill()
            self.start(self.roles[victim])
        else:
            self.live[victim].signal(signal.SIGCONT)
        self.counts["kills" if kill else "stops"] += 1

    def run(self, kills, stops, rows=0):
        """Strikes, goes on until ``rows`` rows have been sampled, and checks what is left."""
        strikes = [True] * kills + [False] * stops
        self.random.shuffle(strikes)
        try:
            for kill in strikes:
                self.strike(kill)
            self.wait_for_progress(self.live)
            while self.counters[:, SAMPLED].sum() < rows:
                self.wait_for_progress(self.live)
                time.sleep(0.05)
        finally:
            for child in self.live.values():
                child.kill()
        self.check_remains()
        self.counts["written"] = int(self.counters[:, ACKNOWLEDGED].sum())
        self.counts["sampled"] = int(self.counters[:, SAMPLED].sum())
        return self.counts

    def check_rows(self, rb):
        assert json.loads(rb._table.verify())["faults"] == []
        if len(rb):
            self.kind.check(rb[:])

    def check_remains(self):
        rb, kind = self.rb, self.kind
        assert len(rb) == json.loads(rb._table.summary())["rows"], "len is not exact"
        self.check_rows(rb)
        assert len(rb) == (~rb.sampler.priorities.isnan()).sum(), "a priority has no row"
        # The ring overwrites in order, so a writer's remaining rows reach its last acknowledged one.
        ids = np.sort(kind.stored_ids(rb)) if len(rb) else np.zeros(0, np.int64)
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
        rb, arena = self.rb, lambda: json.loads(self.rb._table.summary())["arena_bytes"]
        for start in range(0, self.capacity, 8):
            rb.extend(self.kind.rows(4095 * STRIDE + np.arange(start, min(start + 8, self.capacity))))
        assert len(rb) == self.capacity, "a slot is leaked"
        assert torch.isfinite(rb.sampler.priorities).all()
        self.check_rows(rb)
        live = json.loads(rb._table.summary())["row_bytes"]
        assert arena() <= 2 * live + len(self.live) * 12 * 2**17, "arena space is leaked"

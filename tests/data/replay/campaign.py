"""The kill-and-stop campaign on tables that keep their rows: none is torn, lost or leaked."""

import json
import random
import time

import numpy as np
import torch

from rlrs.data import NothingToSampleError
from tests.data.replay.kinds import KINDS, STRIDE
from tests.data.replay.strikes import ACKNOWLEDGED, LOGGED, MARKS, SAMPLED, File, Strikes, turns


def write(kind, rb, counters, name):
    """A row's mark is the table's head just before it was written."""
    random.seed(name)
    file = File(rb)
    for _ in turns(counters):
        steps = counters[ACKNOWLEDGED] + np.arange(random.randint(1, 12))
        counters[MARKS + steps % LOGGED] = file.head()
        kind.extend(rb, name * STRIDE + steps)
        counters[ACKNOWLEDGED] += len(steps)


def write_ranked(kind, rb, counters, name):
    """A row's mark is its rank. Ranks rise with time, so that rows go on being replaced."""
    random.seed(name)
    for _ in turns(counters):
        steps = counters[ACKNOWLEDGED] + np.arange(random.randint(1, 12))
        ranks = rb.write_count + np.array([random.randrange(-200, 50) for _ in steps])
        counters[MARKS + steps % LOGGED] = ranks
        rb.extend(kind.rows(name * STRIDE + steps, ranks), priority=1.0 + steps % 5)
        counters[ACKNOWLEDGED] += len(steps)


def sample(kind, rb, counters, name):
    rb = kind.reader(rb)
    for _ in turns(counters):
        try:
            batch, info = kind.sample(rb)
        except NothingToSampleError:
            time.sleep(0.0005)
        else:
            kind.check(batch)
            kind.learn(rb, batch, info)
            counters[SAMPLED] += np.prod(info["index"].shape)


def update(kind, rb, counters, name):
    """Gives drawn rows later versions. None that it has given is ever seen to be undone."""
    given = {}
    for _ in turns(counters):
        try:
            batch, info = kind.sample(rb)
        except NothingToSampleError:
            time.sleep(0.0005)
            continue
        kind.check(batch)
        (ids, seen), version = kind.versions(batch), time.monotonic_ns() // 1000
        assert all(own >= given.get(row, 0) for row, own in zip(ids, seen, strict=True)), "an update is lost"
        rows = {"index": info["index"], "generation": info["index_generation"]}
        result = rb.update_if_present(
            **rows, patch=kind.patch(ids, version), version_key="v", version=version
        )
        given |= dict.fromkeys(ids[result.updated.numpy()], version)
        counters[SAMPLED] += result.updated_count


class Campaign(Strikes):
    """Writers, samplers and updaters on one table. ``saves`` adds a process that saves checkpoints there."""

    write = staticmethod(write)

    def __init__(self, kind, capacity, directory=None, saves=None, writers=2, samplers=1, updaters=0, seed=0):
        kind = KINDS[kind] if isinstance(kind, str) else kind
        self.capacity, self.holding = capacity, (self.write, update)
        # The writers whose rows may still be in the table, and the head when each updater was killed.
        self.authors, self.cut_short = set(), []
        roles = [self.write] * writers + [sample] * samplers + [update] * updaters
        super().__init__(kind, kind.make(capacity, directory), roles, saves, seed)

    def start(self, role):
        self.authors |= {len(self.roles)} if role is self.write else set()
        super().start(role)

    def buried(self, victim):
        self.cut_short += [self.file.head()] * (self.roles[victim] is update)
        self.wait_until(self.len_is_exact, "len is not exact")

    def len_is_exact(self):
        return len(self.rb) == json.loads(self.rb.storage._table.summary())["rows"]

    def at_stake(self):
        """An updater that is killed costs the row that it was changing."""
        return sum(head >= self.file.head() - self.capacity for head in self.cut_short)

    def is_due(self, marks):
        """An acknowledged row is there unless the head is a lap past it."""
        return marks >= self.file.head() - self.capacity

    def audit(self, victim):
        """Every row is whole, and every row that is due is there."""
        counts = {name: self.counters[name, ACKNOWLEDGED] for name in self.authors}
        ids, lost = self.kind.checked_ids(self.rb) if any(counts.values()) else [], 0
        for name, count in counts.items():
            steps = np.arange(max(0, count - LOGGED // 2), count)
            due = steps[self.is_due(self.counters[name, MARKS + steps % LOGGED])] if count else steps
            lost += (~np.isin(name * STRIDE + due, ids)).sum()
            self.counts["audited"] += len(due)
            if name not in self.live and not len(due):
                self.authors.remove(name)
        is_hiding = victim in self.live and self.roles[victim] is update
        assert lost <= self.at_stake() + is_hiding, "an acknowledged row is lost"
        if victim not in self.live and len(ids):
            self.kind.check_reach(self.rb, ids)

    def check_rows(self, rb):
        assert json.loads(rb.storage._table.verify())["faults"] == []
        if len(rb):
            self.kind.check(rb[:])

    def check_remains(self):
        rb, kind = self.rb, self.kind
        for name in self.live:  # The end has killed these too.
            self.buried(name)
        assert self.len_is_exact(), "len is not exact"
        self.check_rows(rb)
        whole = json.loads(rb.storage._table.verify())["rows"]
        if kind.has_priorities:
            assert whole == (~rb.sampler.priorities.isnan()).sum(), "a priority has no row"
        ids = np.sort(kind.checked_ids(rb)) if len(rb) else np.zeros(0, np.int64)
        assert len(rb) == len(ids), "a counted row cannot be read"
        lapped = rb.write_count > self.capacity // 2
        self.check_kept(ids, lapped)
        if self.saves is not None and (self.saves / "table.rlrs").exists():
            restored = kind.make(self.capacity, None)
            restored.loads(self.saves)
            self.check_rows(restored)
        if lapped:
            self.check_no_leak()

    def check_kept(self, ids, lapped):
        """The ring overwrites in order, so a writer's remaining rows reach its last acknowledged one."""
        lost = 0
        for name in (name for name, role in enumerate(self.roles) if role is self.write):
            own, count = ids[ids // STRIDE == name] % STRIDE, self.counters[name, ACKNOWLEDGED]
            first = min(own.min(initial=count), count) if lapped else 0
            assert len(set(own)) == len(own), "a row is stored twice"
            lost += count - first - (own < count).sum()
        assert lost <= self.at_stake(), "an acknowledged row is lost"

    def check_no_leak(self):
        rb, arena = self.rb, lambda: json.loads(self.rb.storage._table.summary())["arena_bytes"]
        for start in range(0, self.capacity, 8):
            rb.extend(self.kind.rows(4095 * STRIDE + np.arange(start, min(start + 8, self.capacity))))
        assert len(rb) == self.capacity, "a slot is leaked"
        assert not self.kind.has_priorities or torch.isfinite(rb.sampler.priorities).all()
        self.check_rows(rb)
        live = json.loads(rb.storage._table.summary())["row_bytes"]
        assert arena() <= 2 * live + len(self.live) * 12 * 2**17, "arena space is leaked"


class RankedCampaign(Campaign):
    """The table keeps its best rows."""

    write = staticmethod(write_ranked)

    def is_due(self, marks):
        # A killed or stopped writer's slot may have gone to a row that is worse than some that have left.
        ranks = np.sort(self.rb["rank"])
        return marks > (ranks[8] if self.rb.write_count > self.capacity // 2 else -np.inf)

    def check_kept(self, ids, lapped):
        assert len(set(ids)) == len(ids), "a row is stored twice"
        self.audit(None)

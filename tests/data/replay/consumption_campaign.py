"""The kill-and-stop campaign on tables that use their rows up: each is given as often as promised.

A killed reader costs at most the batch that it was taking, and rows go on flowing beside any victim.
"""

import collections
import contextlib
import json
import os
import random
import tempfile
import time

import numpy as np

from rlrs import data
from tests.data.replay.kinds import EPISODE, STRIDE, Fixed, Trajectories, noise
from tests.data.replay.strikes import ACKNOWLEDGED, LIMIT, MARKS, SAMPLED, Strikes, turns

BATCH = 8


class Queue(Fixed):
    has_priorities, uses, group, waits = False, 1, 1, True

    def options(self, capacity):
        return {"sampler": data.QueueSampler()}

    def make(self, capacity, directory):
        storage = self.storage(capacity, directory)
        return data.ReplayBuffer(
            storage=storage, output="numpy", compress=self.compress, **self.options(capacity)
        )

    def check_order(self, ids, last):
        """``last`` has the latest id that this reader got from each writer."""
        for number in ids.tolist():
            assert number > last.get(number // STRIDE, -1), "a row has overtaken an older one"
            last[number // STRIDE] = number


class GroupedQueue(Queue):
    """A group may come in several writes."""

    group = 4

    def options(self, capacity):
        return {"sampler": data.QueueSampler(group_key="group", group_size=self.group)}

    def rows(self, ids):
        return super().rows(ids) | {"group": ids // self.group}

    def check_order(self, ids, last):
        groups = ids.reshape(-1, self.group)
        assert (groups == groups[:, :1] // self.group * self.group + range(self.group)).all(), (
            "a broken group"
        )


class LinkedQueue(Trajectories, Queue):
    """2-step transitions with stacked frames. A window that holds up a writer is cut short."""

    make = Queue.make

    def options(self, capacity):
        steps = {"n_step": 2, "gamma": 1.0, "store_once": ["frame"], "frame_stack": {"frame": 2}}
        return super().options(capacity) | steps

    def check(self, batch):
        ids = batch["id"]
        last = ids + batch["steps_to_next_obs"].ravel() - 1
        assert (last // EPISODE == ids // EPISODE).all(), "a window crosses an episode's end"
        assert (batch["next"]["reward"] == last - ids + 1).all(), "wrong return"
        assert (batch["frame"] == noise(np.stack([ids - (ids % EPISODE > 0), ids], 1), 80)).all(), (
            "wrong stack"
        )
        assert (batch["next"]["frame"] == np.stack([noise(last, 80), self.following(last)], 1)).all()


class Consuming(Queue):
    """It would overwrite unread rows, so its writers hold back."""

    uses, waits = 2, False

    def options(self, capacity):
        return {"sampler": data.ConsumingSampler(self.uses)}

    def check_order(self, ids, last):
        assert len(set(ids)) == len(ids), "a row is twice in a batch"


class ConsumingByPriority(Consuming):
    def options(self, capacity):
        return {"sampler": data.PrioritizedSampler(capacity, 0.7, 0.5), "consume_after_n_samples": self.uses}


CONSUMERS = {
    "queue": Queue(),
    "grouped-queue": GroupedQueue(["wide"]),
    "linked-queue": LinkedQueue(["frame"]),
    "consuming": Consuming(["wide"]),
    "consuming-by-priority": ConsumingByPriority(),
}


def take(kind, rb, last):
    """A checked batch's ids, or none."""
    try:
        batch = rb.sample(BATCH)
    except data.NothingToSampleError:
        return np.zeros(0, np.int64)
    kind.check(batch)
    kind.check_order(batch["id"], last)
    return batch["id"]


def drain(kind, rb):
    given, last = [], {}
    while len(ids := take(kind, rb, last)):
        given += ids.tolist()
    return given


def write(kind, rb, counters, name):
    """Its first mark is the end of the write that is in flight."""
    random.seed(name)
    for _ in turns(counters):
        if not kind.waits and len(rb) > rb.storage.max_size // 4:
            time.sleep(0.0005)
            continue
        counters[MARKS] = counters[ACKNOWLEDGED] + random.randint(1, 12)
        with contextlib.suppress(TimeoutError):
            rb.extend(
                kind.rows(name * STRIDE + np.arange(counters[ACKNOWLEDGED], counters[MARKS])), timeout=0.001
            )
            counters[ACKNOWLEDGED] = counters[MARKS]


class ConsumptionCampaign(Strikes):
    holding = (write,)

    def __init__(self, kind, capacity, directory=None, saves=None, seed=0):
        self.capacity, self.log, kind = capacity, tempfile.TemporaryFile("a+b"), CONSUMERS[kind]  # noqa: SIM115
        super().__init__(kind, kind.make(capacity, directory), [write, self.read] * 2, saves, seed)

    def read(self, kind, rb, counters, name):
        """Its first mark says that it may have a batch which is not in the log."""
        last = {}
        for _ in turns(counters):
            counters[MARKS] = True
            os.write(self.log.fileno(), (ids := take(kind, rb, last)).tobytes())
            counters[MARKS] = False
            counters[SAMPLED] += len(ids)
            if not len(ids):
                time.sleep(0.0005)

    def buried(self, victim):
        """It is counted at the end."""

    def audit(self, victim):
        """More than a lap of rows passes beside the victim."""
        others = [name for name in self.live if name != victim and self.roles[name] != self.save]
        goal = self.counters[others][:, [ACKNOWLEDGED, SAMPLED]].sum(0) + self.capacity + 1

        def has_flowed():
            assert all(self.has_reached(name, 0) for name in others)
            return (self.counters[others][:, [ACKNOWLEDGED, SAMPLED]].sum(0) >= goal).all()

        self.counters[others, LIMIT] = 0
        self.wait_until(has_flowed, "the rows have stopped flowing")
        self.advance(others)

    def check_remains(self):
        kind, rb = self.kind, self.rb
        assert json.loads(rb.storage._table.verify())["faults"] == []
        with self.log:
            self.log.seek(0)
            given = collections.Counter(
                [*np.frombuffer(self.log.read(), np.int64).tolist(), *drain(kind, rb)]
            )
        given.update(self.flush_out())
        assert max(given.values()) == kind.uses, "a row is given too often"
        missing, readers = 0, [name for name, role in enumerate(self.roles) if role == self.read]
        for name in (name for name, role in enumerate(self.roles) if role is write):
            count, begun = self.counters[name, [ACKNOWLEDGED, MARKS]].tolist()
            uses = [given.pop(name * STRIDE + step, 0) for step in range(begun)]
            # A write to a queue is all or nothing, and its dead writer's last group is never whole.
            count = begun if kind.waits and any(uses[count:]) else count
            missing += sum(kind.uses - each for each in uses[: count - count % kind.group])
            self.counts["audited"] += count
        assert not given, "a row is given that was never written"
        dropped = rb.stats()["dropped_count"] if isinstance(kind, LinkedQueue) else 0
        assert missing <= BATCH * self.counters[readers, MARKS].sum() + dropped, "an acknowledged row is lost"
        self.counts.update({"missing": missing, "dropped": dropped})
        if self.saves is not None and (self.saves / "table.rlrs").exists():
            restored = kind.make(self.capacity, None)
            restored.loads(self.saves)
            assert max(collections.Counter(drain(kind, restored)).values(), default=0) <= kind.uses

    def flush_out(self):
        """Fills every slot at once, so none is leaked. Returns the older rows that this has made way for."""
        kind, rb, older, is_linked = self.kind, self.rb, [], isinstance(self.kind, LinkedQueue)
        ids = 4095 * STRIDE + np.arange(self.capacity - is_linked)  # One is for a frame.
        # The open ends of dead writers become rows only when they are in a writer's way. One that is in the
        # newest slot may not be until the second lap.
        for _ in range(1 + is_linked):
            for _ in range(20 if is_linked else 0):
                with contextlib.suppress(TimeoutError):
                    rb.extend(kind.rows(ids), timeout=0.01)
                    break
                older += drain(kind, rb)
            else:
                rb.extend(kind.rows(ids), timeout=5)
            rb.end_episode()
            assert sorted(drain(kind, rb)) == sorted([*ids] * kind.uses), "a slot is leaked"
        assert len(rb) == 0
        return older

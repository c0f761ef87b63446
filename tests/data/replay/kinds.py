"""Kinds of table whose rows check themselves.

Row ``n`` of writer ``w`` is a function of ``(w, n)``, so any process can tell whether a sampled row is whole.
"""

import numpy as np

from rlrs.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    ReplayBuffer,
)

EPISODE = 23


def noise(ids, width):
    return (ids[..., None] * 2654435761 + np.arange(width)).astype(np.int64)


class Fixed:
    """A small field beside the stamp, and a wide one in a column."""

    has_priorities = True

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

    def extend(self, rb, ids):
        rb.extend(self.rows(ids), priority=1.0 + ids % 5 if self.has_priorities else None)

    def reader(self, rb):
        """What a process samples from."""
        return rb

    def learn(self, rb, batch, info):
        if self.has_priorities:
            rb.update_priority(info["index"], 0.5 + info["index"] % 7, generation=info["index_generation"])

    def check_reach(self, rb, ids):
        """For a sampler that keeps an index of its own, while ``ids`` are stored and nothing is written."""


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

"""Self-checking tables for updates, ranking, hindsight, late links, groups, staleness and ensembles."""

import warnings

import numpy as np

from rlrs import data
from tests.data.replay.kinds import EPISODE, Fixed, Heterogeneous, Trajectories, noise


class Updated(Fixed):
    """Both fields follow from the row's id and its version, ``v``, so half an update shows."""

    def patch(self, ids, version):
        return {"small": noise(ids + version, 9), "wide": noise(ids - version, 80)}

    def rows(self, ids):
        return {"id": ids, "v": 0 * ids} | self.patch(ids, 0)

    def versions(self, batch):
        return batch["id"], batch["v"]

    def check(self, batch):
        for key, expected in self.patch(*self.versions(batch)).items():
            assert (batch[key] == expected).all(), "torn row"


class UpdatedHeterogeneous(Heterogeneous):
    """An update changes the length of a row's text."""

    def row(self, number, version=0):
        row = super().row(number)
        return row | {"v": version, "data": row["data"] + version, "text": str(number) * (1 + version % 3)}

    def patch(self, ids, version):
        return {key: [self.row(number, version)[key] for number in ids] for key in ("data", "text")}

    def versions(self, batch):
        return (np.array([row[key] for row in batch]) for key in ("id", "v"))

    def check(self, batch):
        for row in batch:
            expected = self.row(row["id"], row["v"])
            assert all(np.array_equal(row[key], expected[key]) for key in ("data", "text")), "torn row"


class Ranked(Fixed):
    def make(self, capacity, directory):
        return data.ReplayBuffer(
            storage=self.storage(capacity, directory),
            sampler=data.PrioritizedSampler(capacity, 0.7, 0.5),
            writer=data.TensorDictMaxValueWriter("rank"),
            output="numpy",
            compress=self.compress,
        )

    def rows(self, ids, ranks=None):
        """Without ``ranks`` the newest rows are the best."""
        ranks = ids if ranks is None else ranks
        return {"id": ids, "rank": ranks, "small": noise(ids + ranks, 9), "wide": noise(ids, 80)}

    def check(self, batch):
        for key, expected in self.rows(batch["id"], batch["rank"]).items():
            assert (batch[key] == expected).all(), "torn row"


def distance(steps):
    return steps["desired_goal"] - steps["achieved_goal"]


class Hindsight(Trajectories):
    """2-step transitions. What a step has achieved is its id, and the stored goal is -1."""

    def make(self, capacity, directory):
        options = {"n_step": 2, "gamma": 1.0, "store_once": ["frame"], "compress": self.compress}
        sampler = data.PrioritizedSampler(capacity, 0.7, 0.5)
        storage = self.storage(capacity, directory)
        return data.HERReplayBuffer(distance, storage=storage, sampler=sampler, output="numpy", **options)

    def rows(self, ids):
        return super().rows(ids) | {"achieved_goal": ids, "desired_goal": np.full(len(ids), -1)}

    def check(self, batch):
        ids, goals = batch["id"], batch["desired_goal"]
        if "steps_to_next_obs" not in batch:
            assert (goals == -1).all(), "a stored row is relabelled"
            return super().check(batch)
        last, is_own = ids + (ids % EPISODE < EPISODE - 1), goals == -1
        assert (batch["frame"] == noise(ids, 80)).all(), "torn row"
        assert (batch["next"]["frame"] == self.following(last)).all(), "wrong next frame"
        assert (is_own | ((goals >= ids) & (goals // EPISODE == ids // EPISODE))).all(), "another's goal"
        rewards = np.where(is_own, last - ids + 1, goals - ids + (last > ids) * (goals - last))
        assert (batch["next"]["reward"] == rewards).all(), "wrong return"

    def check_reach(self, rb, ids):
        if len(ids) > 50:
            self.check(batch := rb.sample(100))
            assert (batch["desired_goal"] != -1).sum() == 80, "a row is not relabelled"
            assert np.isin(batch["desired_goal"], [-1, *ids]).all(), "a goal is from a row that has gone"


class Across(Trajectories):
    """Slices go on through resets, and get their priorities from their last steps."""

    def make(self, capacity, directory):
        sampler = data.PrioritizedSliceSampler(capacity, 0.7, 0.5, slice_len=4, across_episodes=True)
        options = {"store_once": ["frame"], "output": "numpy", "compress": self.compress}
        return data.ReplayBuffer(storage=self.storage(capacity, directory), sampler=sampler, **options)

    def check(self, batch):
        super().check(batch)
        if "is_init" in batch:
            slices = batch["id"].reshape(-1, 4)
            assert (np.diff(slices) == 1).all(), "a slice mixes streams"
            starts = (slices % EPISODE == 0) | (np.arange(4) == 0)
            assert (batch["is_init"].reshape(-1, 4) == starts).all(), "a reset is not flagged"

    def learn(self, rb, batch, info):
        rb.update_slice_priority(info, 0.5 + info["index"].reshape(-1, 4)[:, 2:] % 7)


class Late(Trajectories):
    """The writers make no links. Each reader works them out."""

    has_priorities = False

    def make(self, capacity, directory):
        storage = self.storage(capacity, directory)
        rb = data.ReplayBuffer(storage=storage, output="numpy", compress=self.compress)
        rb.extend(self.rows(np.arange(-EPISODE, 0)))
        return rb

    def rows(self, ids):
        return super().rows(ids) | {"episode": ids // EPISODE, "is_init": ids % EPISODE == 0}

    def reader(self, rb):
        options = {"n_step": 2, "gamma": 1.0, "frame_stack": {"frame": 2}, "output": "numpy"}
        return data.ReplayBuffer(storage=rb.storage, sampler=data.SliceSampler(slice_len=4), **options)


class Selected(Updated):
    """Its sampler follows the key ``k``, which updates change."""

    has_priorities = False

    def make(self, capacity, directory):
        writer = data.RoundRobinWriter(track_generations=True)
        options = {"sampler": self.sampler(), "writer": writer, "output": "numpy", "compress": self.compress}
        return data.ReplayBuffer(storage=self.storage(capacity, directory), **options)

    def patch(self, ids, version):
        return super().patch(ids, version) | {"k": (ids + version) % 5}

    def check_reach(self, rb, ids):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            drawn = rb.sample(6000)["id"]
        assert set(drawn) == set(ids[self.is_drawn(rb["k"])]), "the sampler's index has drifted"


class Groups(Selected):
    def sampler(self):
        return data.PromptGroupSampler(samples_per_group=4, group_key="k")

    def is_drawn(self, keys):
        return keys >= 0

    def sample(self, rb):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            batch, info = rb.sample(16, return_info=True)
        assert not np.diff(batch["k"].reshape(-1, 4)).any(), "a group is mixed"
        return batch, info


class Staleness(Selected):
    def sampler(self):
        sampler = data.StalenessAwareSampler(2, version_key="k")
        sampler.consumer_version = 4
        return sampler

    def is_drawn(self, keys):
        return keys >= 2

    def sample(self, rb):
        batch, info = rb.sample(16, return_info=True)
        assert self.is_drawn(batch["k"]).all(), "a stale row is drawn"
        assert (info["staleness"] == 4 - batch["k"]).all(), "wrong staleness"
        return batch, info


class Mixed(Updated):
    """Readers draw the table together with a data set, whose ids are negative."""

    def reader(self, rb):
        offline = self.make(16, None)
        self.extend(offline, np.arange(-16, 0))
        return data.ReplayBufferEnsemble(offline, rb, num_buffer_sampled=8)

    def learn(self, rb, batch, info):
        index, generation = info["index"], info["index_generation"]
        assert (index["buffer_ids"] == (batch["id"] >= 0)).all(), "a row names another member"
        rb.update_priority(index, 0.5 + index["index"] % 7, generation=generation)
        assert (
            rb[0].sampler.priorities.numpy()[own := index["index"][batch["id"] < 0]] == 0.5 + own % 7
        ).all()

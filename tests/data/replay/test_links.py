"""Two rows are neighbours only if they are consecutive steps of one episode of one environment."""

import itertools

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from rlrs.collectors import Collector
from rlrs.data import (
    LazyTensorStorage,
    NothingToSampleError,
    RandomSampler,
    SliceSampler,
    TensorDictReplayBuffer,
)
from rlrs.envs import GymWrapper, SerialEnv
from tests.data.replay.rows import buffer, episode

_episodes = itertools.count(1)


class Counting(gymnasium.Env):
    """It observes a number that no other episode has, and the step."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=1000):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.state = np.array([next(_episodes), 0], np.float32)
        return self.state, {}

    def step(self, action):
        self.state = self.state + np.float32([0, 1])
        return self.state, 1.0, self.state[1] == self.length, False, {}


def env(length=1000):
    return GymWrapper(Counting(length))


def assert_consecutive(rb, length=2):
    slices = rb.sample(256 * length)["observation"].reshape(256, length, 2)
    assert (slices.diff(dim=1) == torch.tensor([0, 1])).all()


@pytest.mark.parametrize("frames", [1, 5])
@pytest.mark.parametrize("in_turn", [True, False])
def test_two_collectors_that_write_to_one_buffer(in_turn, frames):
    rb = buffer(200, sampler=SliceSampler(slice_len=8))
    both = [Collector(env(), frames_per_batch=frames, replay_buffer=rb) for _ in range(2)]
    for collector in both * 10 if in_turn else [both[0]] * 10 + [both[1]] * 10:
        collector.next()
    assert_consecutive(rb, 8)


def test_two_collectors_whose_batches_are_written_by_hand():
    rb = buffer(200, sampler=SliceSampler(slice_len=2))
    for collector in [Collector(env(), frames_per_batch=3) for _ in range(2)] * 10:
        rb.extend(collector.next())
    assert_consecutive(rb)


@pytest.mark.parametrize("write", ["extend", "list"])
def test_rollouts_that_each_start_anew(write):
    rb, simulator = buffer(200, sampler=SliceSampler(slice_len=2)), env()
    for _ in range(10):
        rb.extend(simulator.rollout(3) if write == "extend" else list(simulator.rollout(3)))
    assert_consecutive(rb)


def test_rollouts_that_are_joined_into_one_write():
    rb, simulator = buffer(200, sampler=SliceSampler(slice_len=2)), SerialEnv(3, env)
    for _ in range(5):
        rb.extend(simulator.rollout(2).reshape(-1))
    assert_consecutive(rb)


def test_an_early_restart_does_not_hide_later_ones():
    rb, simulator = buffer(200, sampler=SliceSampler(slice_len=2)), env()
    for steps in [1] + [4] * 5:
        for row in simulator.rollout(steps):
            rb.add(row)
    rb.empty()
    for _ in range(5):
        rb.extend(simulator.rollout(3))
    assert_consecutive(rb)


def test_a_new_rollout_after_an_emptying_has_all_its_stacks():
    rb, simulator = buffer(200, frame_stack={"observation": 4}), env()
    rb.extend(simulator.rollout(10))
    rb.empty()
    rb.extend(simulator.rollout(3))
    assert len(rb.sample(200)["index"].unique()) == 3


def test_a_batch_that_is_lost_leaves_a_gap():
    calls = itertools.count()

    def postproc(batch):
        if next(calls) % 3 == 2:
            raise ZeroDivisionError
        return batch

    rb = buffer(200, sampler=SliceSampler(slice_len=2))
    collector = Collector(env(), frames_per_batch=3, replay_buffer=rb, postproc=postproc)
    for turn in range(12):
        try:
            collector.next()
        except ZeroDivisionError:
            assert turn % 3 == 2
    assert_consecutive(rb)


def test_rows_whose_next_values_never_repeat_are_linked_by_their_ids_alone():
    rb = buffer(100, sampler=SliceSampler(slice_len=12))
    for start in range(0, 12, 3):
        rb.extend(
            episode(1, start, start + 3).apply(lambda x: torch.rand(x.shape) if x.is_floating_point() else x)
        )
    assert rb.sample(12)["t"].tolist() == list(range(12))


@pytest.mark.parametrize("key", ["state_value", "latent"])
def test_values_that_are_derived_again_for_each_batch_break_no_link(key):
    rb = buffer(100, sampler=SliceSampler(slice_len=12))
    for start in range(0, 12, 3):
        rows = episode(1, start, start + 3)
        rows[key], rows["next", key] = rows["obs"] * start, rows["next", "obs"] * start
        rb.extend(rows)
    assert rb.sample(12)["t"].tolist() == list(range(12))


@pytest.mark.parametrize(
    "interrupt",
    [
        lambda rb: rb.empty(),
        lambda rb: rb.load_state_dict(buffer(50, frame_stack={"obs": 4}).state_dict()),
        lambda rb: rb.extend(episode(9, 0, 5000), stream=torch.arange(1, 5001)),
        lambda rb: rb.set_sampler(RandomSampler()),
    ],
    ids=["empty", "load", "forgotten", "set_sampler"],
)
def test_a_stack_never_takes_the_middle_of_an_episode_for_its_start(interrupt):
    rb = buffer(50, frame_stack={"obs": 4})
    rb.extend(episode(0, 0, 10), stream=0)
    interrupt(rb)
    rb.extend(episode(0, 10, 16), stream=0)
    batch = rb.sample(500)
    batch = batch[(batch["name"] == 0) & (batch["t"] >= 10)]
    assert len(batch)
    assert (batch["obs"].diff(dim=1) == 1).all()


@pytest.mark.parametrize("options", [{"n_step": 2, "gamma": 1.0}, {"frame_stack": {"observation": 2}}])
def test_rows_of_many_steps_are_not_taken_for_steps(options):
    collector = Collector(SerialEnv(2, env), frames_per_batch=6, replay_buffer=buffer(**options))
    with pytest.raises(ValueError, match="ndim=2"):
        collector.next()


def test_a_batch_with_time_first_is_not_linked_across_environments():
    rb = TensorDictReplayBuffer(storage=LazyTensorStorage(10, ndim=2), sampler=SliceSampler(slice_len=2))
    with pytest.raises(ValueError, match="Transpose"):
        rb.extend(SerialEnv(2, env).rollout(3).transpose(0, 1))


class Sharing(RuleBasedStateMachine):
    """Collectors start, stop, reset, reload and share a buffer, which is emptied, saved and loaded."""

    def __init__(self):
        super().__init__()
        self.collectors, self.states, self.saved = [], [], None
        options = {
            "n_step": 2,
            "gamma": 1.0,
            "frame_stack": {"observation": 2},
            "store_once": ["observation"],
        }
        self.rb = TensorDictReplayBuffer(
            storage=LazyTensorStorage(60, ndim=2), sampler=SliceSampler(slice_len=2), **options
        )

    @rule(
        envs=st.integers(1, 2),
        steps=st.integers(1, 4),
        length=st.integers(2, 9),
        ids=st.booleans(),
        resets=st.booleans(),
    )
    def start(self, envs, steps, length, ids, resets):
        def postproc(batch):
            """Without ``ids``, all the episodes of an environment have one."""
            if not ids:
                batch["collector", "traj_ids"] = torch.arange(envs)[:, None].expand(envs, steps)
            return batch

        options = {"frames_per_batch": envs * steps, "reset_at_each_iter": resets, "postproc": postproc}
        self.collectors.append(
            Collector(SerialEnv(envs, lambda: env(length)), replay_buffer=self.rb, **options)
        )

    @precondition(lambda self: self.collectors)
    @rule(data=st.data(), action=st.sampled_from(["next"] * 6 + ["stop", "reset", "seed", "save", "load"]))
    def act(self, data, action):
        collector = self.collectors[data.draw(st.integers(0, len(self.collectors) - 1))]
        if action == "next":
            collector.next()
        elif action == "stop":
            self.collectors.remove(collector)
            collector.shutdown()
        elif action == "reset":
            collector.reset()
        elif action == "seed":
            collector.set_seed(0)
        elif action == "save":
            self.states.append((collector, collector.state_dict()))
        else:
            for state in [state for owner, state in self.states if owner is collector][:1]:
                collector.load_state_dict(state)

    @precondition(lambda self: len(self.rb))
    @rule(action=st.sampled_from(["empty", "save", "load"]))
    def keep(self, action):
        if action == "empty":
            self.rb.empty()
        elif action == "save":
            self.saved = self.rb.state_dict()
        elif self.saved is not None:
            self.rb.load_state_dict(self.saved)

    @invariant()
    def links_are_true(self):
        if len(self.rb):
            assert len(self.rb[:]) == len(self.rb)
        if not self.rb.can_sample(128):
            with pytest.raises(NothingToSampleError):
                self.rb.sample(128)
            return
        batch = self.rb.sample(128)
        before, now = batch["observation"].unbind(1)
        step, taken = torch.tensor([0, 1]), batch["steps_to_next_obs"]
        assert (now.reshape(64, 2, 2).diff(dim=1) == step).all()
        assert (now - before == step * (now[:, 1:] > 0)).all()
        assert (batch["next", "observation"][:, 1] - now == step * taken).all()
        assert (batch["next", "reward"] == taken).all()

    def teardown(self):
        for collector in self.collectors:
            collector.shutdown()


TestSharing = Sharing.TestCase
TestSharing.settings = settings(
    max_examples=40, stateful_step_count=40, derandomize=True, deadline=None, database=None
)

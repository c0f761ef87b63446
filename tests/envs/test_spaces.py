"""Spaces whose values torch cannot hold as they are."""

import functools
import itertools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit, TransformReward

from rlrs.collectors import Collector
from rlrs.envs import (
    Compose,
    DoubleToFloat,
    GymEnv,
    GymWrapper,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    check_env_specs,
)


class Echo(gymnasium.Env):
    """Observes its last action."""

    def __init__(self, space):
        self.observation_space, self.action_space = spaces.Dict(seen=space), space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        return {"seen": action}, 0.0, False, False, {}


@pytest.mark.parametrize(
    ("dtype", "stored"), [(np.uint16, torch.int32), (np.uint32, torch.int64), (np.uint64, torch.int64)]
)
def test_bounded_unsigned_numbers_are_stored_as_signed_ones(dtype, stored):
    env = GymWrapper(Echo(spaces.Box(0, 60_000, (2,), dtype)))
    check_env_specs(env)
    seen = env.rollout(1, actions=[[1, 60_000]])["next", "seen"]
    assert (seen.tolist(), seen.dtype) == ([[1, 60_000]], stored)


def test_an_empty_tuple_has_no_entry():
    env = GymWrapper(Echo(spaces.Dict(x=spaces.Box(0, 1), none=spaces.Tuple([]))))
    assert env.observation_keys == [("seen", "x")]
    check_env_specs(env)


def texts(value):
    return np.array(value.tolist(), object)


TEXT = spaces.Text(5, min_length=1)


@pytest.mark.parametrize(
    "make",
    [
        lambda make: GymWrapper(make()),
        lambda make: TransformedEnv(GymWrapper(make()), Compose(StepCounter(), DoubleToFloat())),
        lambda make: SerialEnv(2, lambda: GymWrapper(make())),
        lambda make: GymWrapper(SyncVectorEnv([make] * 2)),
        lambda make: GymWrapper(SyncVectorEnv([make] * 2, autoreset_mode=AutoresetMode.SAME_STEP)),
    ],
)
def test_text_is_observed_and_acted_as_strings(make):
    lengths = itertools.count(2)
    env = make(lambda: TimeLimit(Echo(TEXT), next(lengths)))
    check_env_specs(env)
    for steps in (env.rollout(7, break_when_any_done=False), Collector(env, frames_per_batch=14).next()):
        before, sent, after = (texts(steps.get(key)) for key in ("seen", "action", ("next", "seen")))
        assert sent.shape == steps.shape
        assert len(set(sent.flat)) > 3
        assert all(text in TEXT for text in before.flat)
        assert (sent == after).all()
        goes_on = ~steps["next", "done"][..., :-1, 0].numpy()
        assert (before[..., 1:] == after[..., :-1])[goes_on].all()


def test_text_may_stand_beside_numbers_and_in_tuples():
    env = GymWrapper(Echo(spaces.Dict(words=spaces.Tuple([TEXT] * 2), x=spaces.Box(0, 1))))
    check_env_specs(env)
    steps = env.rollout(3)
    assert steps["next", "seen", "words", "1"] == steps["words", "1"]
    assert GymWrapper(Echo(TEXT)).rollout(2, actions=["a", "b"])["next", "seen"] == ["a", "b"]


class TwoRewards(Echo):
    reward_space = spaces.Box(-9, 9, (2,))

    def __init__(self):
        super().__init__(spaces.MultiDiscrete([[2, 3]]))

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.array([1.0, 2.0]), *rest


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize("skip", [1, 3])
def test_a_reward_has_the_shape_of_its_space(monkeypatch, skip):
    monkeypatch.setitem(gymnasium.registry, "Two-v0", EnvSpec("Two-v0", TwoRewards))
    make = functools.partial(GymEnv, "Two-v0", frame_skip=skip)
    for env in (make(), make(num_envs=2), SerialEnv(3, make), TransformedEnv(make(), RewardSum())):
        check_env_specs(env)
        rewards = env.rollout(4)["next", "reward"]
        assert torch.equal(rewards, torch.tensor([1.0, 2.0]).expand(*env.batch_size, 4, 2) * skip)


def test_a_wrapper_may_make_one_reward_of_several():
    env = GymWrapper(TransformReward(TwoRewards(), np.sum))
    assert env.rollout(2)["next", "reward"].tolist() == [[3], [3]]

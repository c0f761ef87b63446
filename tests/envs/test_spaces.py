"""Spaces whose values torch cannot hold as they are."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlrs.envs import GymWrapper, check_env_specs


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

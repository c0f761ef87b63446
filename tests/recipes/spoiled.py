"""Environments that go wrong once, as ``SPOIL`` says. ``reward nan 150`` is what, how, and at which step."""

import os

import gymnasium
import numpy as np


class Spoiled(gymnasium.Env):
    """Episodes of 10 steps. An evaluation's environments never take enough steps to go wrong."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float32)

    def __init__(self, action_space):
        self.action_space, self.steps = action_space, 0
        self.what, self.value, self.when = os.environ.get("SPOIL", "nothing 0 0").split()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(2, np.float32), {}

    def step(self, action):
        self.steps += 1
        step = {"observation": self.np_random.random(2, np.float32), "reward": np.ones(())}
        if self.steps == int(self.when):
            step[self.what][...] = float(self.value)
        return step["observation"], float(step["reward"]), False, self.steps % 10 == 0, {}


for name, space in {
    "Index": gymnasium.spaces.Discrete(2),
    "Number": gymnasium.spaces.Box(-1, 1, (1,)),
}.items():
    gymnasium.register(f"Spoiled{name}-v0", Spoiled, kwargs={"action_space": space}, disable_env_checker=True)

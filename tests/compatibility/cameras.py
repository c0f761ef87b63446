"""Cameras that the first release flattened."""

import gymnasium
import numpy as np
from gymnasium import spaces

_GREY, _PLANAR = spaces.Box(0, 255, (3, 4), np.uint8), spaces.Box(0, 255, (3, 2, 2), np.uint8)
SPACES = {
    "Grey": _GREY,
    "Planar": _PLANAR,
    "Entries": spaces.Dict(
        front=spaces.Box(0, 255, (2, 2, 3), np.uint8), grey=_GREY, gear=spaces.Discrete(2)
    ),
}


class Noise(gymnasium.Env):
    """Shows dim noise, and pays the action itself, so that a return tells of the weights."""

    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, name):
        self.observation_space = SPACES[name]

    def _observe(self):
        flat = self.np_random.integers(1, 4, spaces.flatdim(self.observation_space))
        return spaces.unflatten(self.observation_space, flat)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        return self._observe(), float(action[0]), False, False, {}


for name in SPACES:
    gymnasium.register(f"{name}Noise-v0", Noise, max_episode_steps=4, kwargs={"name": name})

"""Small simulators with each kind of observation. Every action changes the return."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple


def _vector(size, dtype=np.float32):
    return Box(-3, 3, (size,), dtype)


def _image():
    return Box(0, 255, (12, 10, 3), np.uint8)


OBSERVATIONS = {
    "doubles": lambda: Box(-3, 3, (2, 2), np.float64),
    "index": lambda: Discrete(7, start=-2),
    "dict": lambda: Dict([("z", _vector(2)), ("a", _vector(2, np.float64)), ("m", Discrete(3))]),
    "tuple": lambda: Tuple([MultiDiscrete([2, 3]), Dict(flags=MultiBinary(2), at=_vector(1))]),
    "image": _image,
    "shades": lambda: Dict(view=Box(0, 1, (12, 10, 3), np.float32)),
    "camera": lambda: Dict([("speed", _vector(2)), ("front", _image()), ("back", _image())]),
    "goal": lambda: Dict(observation=_vector(3), achieved_goal=_vector(2), desired_goal=_vector(2)),
}


class World(gymnasium.Env):
    """Its observations are random, and the reward is the action times a random number."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(self, kind="doubles", discrete=False, length=6, render_mode=None):
        self.observation_space, self.length, self.render_mode = OBSERVATIONS[kind](), length, render_mode
        self.action_space = Discrete(4, start=-1) if discrete else Box(-2, 1, (2,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.steps, self.total = 0, 0.0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = float(np.sum(action * self.np_random.normal(size=np.shape(action))))
        self.steps, self.total = self.steps + 1, self.total + reward
        return (
            self.observation_space.sample(),
            reward,
            False,
            self.steps == self.length,
            {"steps": self.steps},
        )

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.linalg.norm(achieved_goal - desired_goal, axis=-1)

    def render(self):
        """A bar that grows with the steps, over a shade that shows the return so far."""
        image = np.full((16, 1024, 3), np.clip(round(128 + 10 * self.total), 0, 255), np.uint8)
        image[0, : self.steps] = 255, 0, 0
        return image


gymnasium.register("World-v0", World)

"""Small tasks that need a camera, a memory or hindsight. Actors import this module to register them."""

import gymnasium
import numpy as np
from gymnasium import spaces


def _actions(continuous):
    return spaces.Box(-1, 1, (1,), np.float32) if continuous else spaces.Discrete(2)


class Camera(gymnasium.Env):
    """Pays ``pay`` for naming the lit side of a picture, three times. A counter may stand beside it."""

    def __init__(self, continuous=False, beside=True, pay=1.0):
        self.action_space, self.beside, self.pay = _actions(continuous), beside, pay
        camera = spaces.Box(0, 255, (3, 12, 12), np.uint8)
        self.observation_space = spaces.Dict(camera=camera, time=spaces.Discrete(4)) if beside else camera

    def _observe(self):
        self.side, picture = self.np_random.integers(2), np.zeros((3, 12, 12), np.uint8)
        picture[..., 6 * self.side : 6 * self.side + 6] = 255
        return {"camera": picture, "time": self.time} if self.beside else picture

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._observe(), {}

    def step(self, action):
        self.time += 1
        reward = self.pay * ((np.ravel(action)[0] > 0) == self.side)
        return self._observe(), reward, self.time == 3, False, {}


class Recall(gymnasium.Env):
    """Shows a cue at its first step, and asks for it ``wait`` steps later: 1 if right, and else -1."""

    observation_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, continuous=False, wait=5):
        self.action_space, self.wait = _actions(continuous), wait

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.left = self.np_random.choice([-1, 1]), self.wait
        return np.float32([self.cue, 0]), {}

    def step(self, action):
        is_over, self.left = self.left == 0, self.left - 1
        reward = is_over * (1.0 if (np.ravel(action)[0] > 0) == (self.cue > 0) else -1.0)
        return np.float32([0, self.left == 0]), reward, is_over, False, {}


class Bits(gymnasium.Env):
    """Flips at most one bit at each step. The reward is 0 where they are the goal's, and else -1."""

    def __init__(self, bits=4, continuous=False, batched=True):
        self.bits, self.batched = bits, batched
        self.action_space = (
            spaces.Box(-1, 1, (bits + 1,), np.float32) if continuous else spaces.Discrete(bits + 1)
        )
        keys = "observation", "achieved_goal", "desired_goal"
        self.observation_space = spaces.Dict({key: spaces.MultiBinary(bits) for key in keys})

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (achieved ^ desired).any(-1 if self.batched else None)

    def _observe(self):
        return {
            "observation": self.state.copy(),
            "achieved_goal": self.state.copy(),
            "desired_goal": self.goal.copy(),
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.state, self.goal), self.time = self.np_random.integers(0, 2, (2, self.bits), np.int8), 0
        return self._observe(), {}

    def step(self, action):
        self.state ^= np.arange(self.bits) == (np.argmax(action) if np.ndim(action) else action)
        self.time += 1
        reward = self.compute_reward(self.state, self.goal, {})
        return self._observe(), reward, False, self.time == self.bits, {"is_success": reward == 0}


class Counting(gymnasium.Env):
    """Episodes of four steps that each pay ``pay``, with observations far from 0 and actions within ±0.1."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Box(-0.1, 0.1, (1,), np.float32)

    def __init__(self, pay=1.0):
        self.pay = pay

    def _observe(self):
        return np.float32([100 + self.time, self.np_random.normal(-3, 5)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        info = {"time": self.time, "costs": {"fuel": np.float32([0.5])}, "name": "text"}
        return self._observe(), self.pay, False, self.time == 4, info


for task in (Camera, Recall, Bits, Counting):
    gymnasium.register(f"{task.__name__}Task-v0", task, disable_env_checker=True)

"""Small environments whose every step can be predicted, and the comparison of batches."""

import os
import signal
import time

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict

from rlrs.data import Bounded, Composite, Unbounded
from rlrs.envs import EnvBase, GymEnv, GymWrapper, Transform, TransformedEnv

# There is no display, and dm_control chooses its renderer on import.
os.environ.setdefault("MUJOCO_GL", "disable")


def assert_same(ours, theirs, **tolerance):
    """The same batch size, keys, dtypes and values; exactly, unless ``rtol`` and ``atol`` are given."""
    assert ours.batch_size == theirs.batch_size
    torch.testing.assert_close(
        dict(ours.items(True, True)), dict(theirs.items(True, True)), **(tolerance or {"rtol": 0, "atol": 0})
    )


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It did not happen."
        time.sleep(0.01)


def is_gone(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        pass
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


class Counter(gymnasium.Env):
    """Observes ``[episode, step]``, always in the same array. The reward is the action."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}  # noqa: RUF012
    observation_space = spaces.Box(0, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(3)
    render_mode = "rgb_array"

    def __init__(self, length=4, truncates=False, fails_at=None, failure="raise"):
        self.length, self.truncates, self.fails_at, self.failure = length, truncates, fails_at, failure
        self.state, self.steps = np.zeros(2, np.float32), 0
        self.image = np.zeros((6, 8, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        self.state[:] = self.state[0] + 1, 0
        return self.state, {}

    def step(self, action):
        self.steps += 1
        if self.steps == self.fails_at:
            self.fail()
        self.state[1] += 1
        over = bool(self.state[1] >= self.length)
        return self.state, float(action), over and not self.truncates, over and self.truncates, {}

    def fail(self):
        if self.failure == "raise":
            raise ZeroDivisionError("the simulator broke")
        if self.failure == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)

    def render(self):
        self.image.flat[:] = (np.arange(self.image.size) * 7 + 31 * self.state[0] + 13 * self.state[1]) % 256
        return self.image

    def lives(self):
        return 3 - int(self.state[1]) // 2


class Copied(Counter):
    """The same in a new array each time, for peers that keep the one that they are given."""

    def reset(self, *, seed=None, options=None):
        return super().reset()[0].copy(), {}

    def step(self, action):
        observation, *rest = super().step(action)
        return observation.copy(), *rest


def counter(*args, **kwargs):
    return GymWrapper(Counter(*args, **kwargs), categorical_action_encoding=True)


def cartpole():
    return GymEnv("CartPole-v1")


class Screen(Counter):
    """Observes a large image, filled with the number of steps taken in all."""

    observation_space = spaces.Box(0, 255, (128, 128, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset()
        return np.full((128, 128, 3), self.steps, np.uint8), {}

    def step(self, action):
        _, *rest = super().step(action)
        return np.full((128, 128, 3), self.steps, np.uint8), *rest


class Walk(EnvBase):
    """A user's own environment. It hands out its own state, and leaves dimensions off its reward and flag."""

    def __init__(self, length=3):
        super().__init__()
        self.observation_spec = Composite(position=Unbounded((1,)))
        self.action_spec = Bounded(-1, 1, (1,))
        self.length, self.position = length, torch.zeros(1)

    def _reset(self, tensordict):
        self.steps = 0
        return TensorDict(position=self.position.zero_())

    def _step(self, tensordict):
        self.steps += 1
        self.position += tensordict["action"]
        return TensorDict(position=self.position, reward=self.position.sum(), done=self.steps >= self.length)

    def _set_seed(self, seed):
        self.seed = seed


class Chat(EnvBase):
    """Its steps hold a string and a tensor that grows, and it has no observation spec."""

    def __init__(self, length):
        super().__init__()
        self.action_spec, self.length = Bounded(0, 1, (1,)), length

    def _reset(self, tensordict):
        return TensorDict(text="<", tokens=torch.zeros(1))

    def _step(self, tensordict):
        tokens = torch.cat([tensordict["tokens"], tensordict["action"]])
        return TensorDict(
            text=tensordict["text"] + "x", tokens=tokens, reward=0.0, done=len(tokens) > self.length
        )

    def _set_seed(self, seed):
        pass


class Nothing(Transform):
    """A user's own transform."""


def general(env):
    """The same environment, stepped through TensorDicts."""
    env = TransformedEnv(env, Nothing())
    assert not env._has_arrays()
    return env


def seeded_rollout(env, steps, *args, **kwargs):
    env.set_seed(3)
    torch.manual_seed(0)
    return env.rollout(steps, *args, **{"break_when_any_done": False, **kwargs})

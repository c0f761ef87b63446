"""The benchmarks' environments: as rlrs or TorchRL builds them, and bare."""

import importlib
import os

import gymnasium
import numpy as np

os.environ.setdefault("MUJOCO_GL", "disable")

EPISODE = 50


def make_env(package, name, counted=False):
    """``name`` from the package "rlrs" or "torchrl"; if ``counted``, with short episodes."""
    envs = importlib.import_module(f"{package}.envs")
    env = envs.DMControlEnv("cheetah", "run") if name == "cheetah" else envs.GymEnv(name)
    return envs.TransformedEnv(env, envs.StepCounter(EPISODE)) if counted else env


class Bare:
    """The same steps and resets with nothing around them: actions are drawn first, and nothing is kept."""

    def __init__(self, name, counted=False):
        random = np.random.default_rng(0)
        if name == "cheetah":
            self.env = importlib.import_module("dm_control.suite").load("cheetah", "run")
            self.actions = list(random.uniform(-1, 1, (1000, 6)))
        else:
            options = {"frameskip": 1} if name.startswith("ALE") and importlib.import_module("ale_py") else {}
            self.env = gymnasium.make(name, **options)
            space = self.env.action_space
            if isinstance(space, gymnasium.spaces.Box):
                self.actions = list(
                    random.uniform(space.low, space.high, (1000, *space.shape)).astype(space.dtype)
                )
            else:
                self.actions = random.integers(space.n, size=1000).tolist()
        self.is_gym, self.limit, self.age = name != "cheetah", EPISODE if counted else None, 0
        self.env.reset()

    def run(self, steps):
        for index in range(steps):
            outcome = self.env.step(self.actions[index % 1000])
            self.age += 1
            if self.age == self.limit or (outcome[2] or outcome[3] if self.is_gym else outcome.last()):
                self.env.reset()
                self.age = 0


_in_this_process = []


def start_bare(name, counted):
    _in_this_process.append(Bare(name, counted))


def run_bare(steps):
    _in_this_process[0].run(steps)

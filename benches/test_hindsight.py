"""Hindsight beside TorchRL and Stable-Baselines3, on rows like those of the Fetch tasks."""

import functools

import gymnasium
import numpy as np
import pytest
import torch
from replay_rows import LIBRARIES
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv
from tensordict import TensorDict

ROWS, BATCH, ACTIONS = 100_000, 256, 4
SIZES = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}


def sparse_reward(achieved, desired):
    """The same for all, on arrays."""
    return -(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(np.float32)


def reward_fn(steps):
    achieved, desired = steps["next", "achieved_goal"].numpy(), steps["desired_goal"].numpy()
    return torch.from_numpy(sparse_reward(achieved, desired)[:, None])


class Task(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict(
        {key: gymnasium.spaces.Box(-np.inf, np.inf, (size,)) for key, size in SIZES.items()}
    )
    action_space = gymnasium.spaces.Box(-1, 1, (ACTIONS,))

    def compute_reward(self, achieved, desired, infos):
        return sparse_reward(achieved, desired)


def episodes(length):
    states = {key: torch.randn(ROWS + 1, size) for key, size in SIZES.items()}
    done = (torch.arange(ROWS) % length == length - 1)[:, None]
    following = {key: each[1:] for key, each in states.items()} | {
        "reward": torch.zeros(ROWS, 1),
        "done": done,
    }
    own = {key: each[:-1] for key, each in states.items()}
    return TensorDict(own | {"action": torch.randn(ROWS, ACTIONS), "next": following}, [ROWS])


def filled(data, rows):
    storage, arrived = data.LazyTensorStorage(ROWS), ("next", "achieved_goal")
    rb = data.HERReplayBuffer(reward_fn, achieved_goal_key=arrived, storage=storage, batch_size=BATCH)
    rb.extend(rows)
    return rb


def filled_sb3(rows):
    rb = HerReplayBuffer(ROWS, Task.observation_space, Task.action_space, DummyVecEnv([Task]), device="cpu")
    arrays = rows.unsqueeze(1).numpy()
    after = arrays["next"]
    for row in range(ROWS):
        now, then = ({key: side[key][row] for key in SIZES} for side in (arrays, after))
        rb.add(now, then, arrays["action"][row], after["reward"][row, 0], after["done"][row, 0], [{}])
    return rb


@pytest.mark.parametrize(
    ("length", "targets"), [(50, {"torchrl": 5, "sb3": 3}), (1000, {}), (ROWS, {})], ids=["50", "1000", "one"]
)
def test_hindsight(race, length, targets):
    rows = episodes(length)
    contestants = {name: filled(data, rows).sample for name, data in LIBRARIES.items()}
    if length < ROWS:  # Stable-Baselines3 cannot sample an episode that fills its buffer.
        contestants["sb3"] = functools.partial(filled_sb3(rows).sample, BATCH)
    race(f"hindsight, {BATCH} of {ROWS:,} rows, episodes of {length:,} steps", contestants, targets)


def test_hindsight_between_writes(race):
    """TorchRL 0.15 raises when it samples again after such a write."""
    rows = episodes(50)
    rb, episode = filled(LIBRARIES["rlrs"], rows), rows[:50]
    contestants = {"rlrs": lambda: (rb.extend(episode), rb.sample()), "no write": rb.sample}
    race(f"write an episode of 50, then hindsight, {BATCH} of {ROWS:,} rows", contestants)

"""Slices beside TorchRL, and Atari transitions beside cpprb."""

import cpprb
import numpy as np
import pytest
import torch
from replay_rows import LIBRARIES, filled, pixel_rows, state_rows
from tensordict import TensorDict

import rlrs.data


@pytest.mark.parametrize(
    ("kind", "make", "count", "length", "target"),
    [("pixel", pixel_rows, 10_000, 123, 15), ("state", state_rows, 1_000_000, 1000, 50)],
    ids=["pixel", "state"],
)
def test_slices(race, kind, make, count, length, target):
    rows = make(count)
    rows["next", "done"] = (torch.arange(count) % length == length - 1)[:, None]
    sampler = lambda data: data.SliceSampler(num_slices=8, end_key=("next", "done"))  # noqa: E731
    contestants = {name: filled(name, rows, sampler=sampler).sample for name in LIBRARIES}
    race(f"8 slices, {kind} rows, episodes of {length:,} steps", contestants, {"torchrl": target})


def test_atari_transitions(race):
    count, length = 20_000, 1000
    ours = rlrs.data.TensorDictPrioritizedReplayBuffer(
        alpha=0.7,
        beta=0.5,
        storage=rlrs.data.LazyTensorStorage(count),
        n_step=3,
        gamma=0.99,
        store_once=["pixels"],
        frame_stack={"pixels": 4},
    )
    fields = {
        "obs": {"shape": (84, 84, 4), "dtype": np.uint8},
        "act": {"dtype": np.int64},
        "rew": {},
        "done": {},
    }
    # With its own n-step option cpprb gives no next observation beside `next_of`, so it does one step.
    peer = cpprb.PrioritizedReplayBuffer(count, fields, alpha=0.7, next_of="obs", stack_compress="obs")
    done, actions = torch.arange(length) == length - 1, torch.zeros(length, dtype=torch.int64)
    for _ in range(count // length):
        frames = torch.randint(256, (length + 4, 84, 84), dtype=torch.uint8)
        following = {"pixels": frames[4:], "reward": torch.ones(length, 1), "done": done[:, None]}
        ours.extend(TensorDict({"pixels": frames[3:-1], "action": actions, "next": following}, [length]))
        stacks = frames.unfold(0, 4, 1).numpy()
        peer.add(
            obs=stacks[:-1], next_obs=stacks[1:], act=actions.numpy(), rew=np.ones(length), done=done.numpy()
        )
        peer.on_episode_end()
    assert peer.sample(32)["next_obs"].size == ours.sample(32)["next", "pixels"].numel()
    contestants = {"rlrs": lambda: ours.sample(32), "cpprb": lambda: peer.sample(32, 0.5)}
    race("32 Atari transitions: 4-stacks, 3 steps, priorities", contestants, {"cpprb": 1})

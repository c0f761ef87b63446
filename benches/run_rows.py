"""The work of each whole run, the same for every contestant, and the ratios that rlrs aims for."""

from dataclasses import dataclass

CAPACITY = 100_000
TAU = 0.005
DQN_TARGET_EVERY = 25
DQN_EPS_END = 0.04
PPO_ENVS = 8
PPO_EPOCHS = 10
PPO_LAMBDA = 0.9
TD3_ACTOR_EVERY = 2
TD3_NOISE = 0.1


@dataclass(frozen=True, kw_only=True)
class Row:
    label: str
    algorithm: str
    env: str
    #: The cells in each of two hidden layers.
    cells: int
    batch_size: int
    lr: float
    gamma: float
    #: A cycle collects this many frames, and then makes this many updates.
    cycle_frames: int = 1
    cycle_updates: int = 1
    #: The frames of random actions, then those of learning off the clock, then those of each timed round.
    random_frames: int = 1_000
    warm_frames: int
    round_frames: int
    #: The least ratio to each peer that takes part.
    targets: dict[str, float]
    #: The least ratio of two threads to one, where that is timed.
    threads_target: float | None = None

    @property
    def untimed_frames(self):
        return self.random_frames + self.warm_frames

    @property
    def updates_per_frame(self):
        return self.cycle_updates / self.cycle_frames


_CHEETAH = {"env": "HalfCheetah-v5", "cells": 256, "batch_size": 256, "lr": 3e-4, "gamma": 0.99}

ROWS = {
    "dqn-cartpole": Row(
        label="DQN, CartPole-v1",
        algorithm="dqn",
        env="CartPole-v1",
        cells=128,
        batch_size=128,
        lr=2e-3,
        gamma=0.99,
        cycle_frames=40,
        cycle_updates=4,
        warm_frames=2_000,
        round_frames=4_000,
        targets={"sb3": 5, "sbx": 2},
    ),
    "ppo-cartpole": Row(
        label=f"PPO, CartPole-v1, {PPO_ENVS} environments",
        algorithm="ppo",
        env="CartPole-v1",
        cells=64,
        batch_size=256,
        lr=1e-3,
        gamma=0.98,
        cycle_frames=512,
        cycle_updates=PPO_EPOCHS * 512 // 256,
        random_frames=0,
        # Until the episodes are long, resets take much of the time.
        warm_frames=16_384,
        round_frames=8_192,
        targets={"sb3": 5, "sbx": 2.5},
    ),
    "sac-pendulum": Row(
        label="SAC, Pendulum-v1",
        algorithm="sac",
        env="Pendulum-v1",
        cells=64,
        batch_size=128,
        lr=1e-3,
        gamma=0.98,
        warm_frames=200,
        round_frames=400,
        targets={"sb3": 8, "sbx": 1.5, "rltools": 0.8},
    ),
    "sac-halfcheetah": Row(
        label="SAC, HalfCheetah-v5",
        algorithm="sac",
        **_CHEETAH,
        warm_frames=100,
        round_frames=100,
        targets={"sb3": 2, "sbx": 1.1, "rltools": 0.9},
        threads_target=1.4,
    ),
    "td3-halfcheetah": Row(
        label="TD3, HalfCheetah-v5",
        algorithm="td3",
        **_CHEETAH,
        warm_frames=100,
        round_frames=100,
        targets={"sb3": 1.7, "sbx": 1.1},
    ),
}
